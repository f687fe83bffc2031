"""`khumbu transcribe`: offline and streaming recognition of audio files, corpora and standard input."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import khumbu
from khumbu.base.errors import UserError
from khumbu.base.files import read_numbered_lines
from khumbu.cli import options
from khumbu.cli.options import PATH_TYPE
from khumbu.cli.outputs import TranscriptWriter, output_options, track_audio_progress

if TYPE_CHECKING:
    from khumbu.inference.inputs import InputUtterance
    from khumbu.inference.recognizer import Recognizer

log = logging.getLogger(__name__)

_WEIGHT_TYPE = click.FloatRange(-100, 100)


def _parse_weights(_context: click.Context, _parameter: click.Parameter, settings: tuple[str, ...]) -> dict[str, float]:
    """Parse the `NAME=VALUE` strings of --weight. This is a Click option callback."""
    weights = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        weights[name] = _WEIGHT_TYPE(value)
    return weights


def _transcribe_utterances(
    recognizer: "Recognizer",
    utterances: list["InputUtterance"],
    writer: TranscriptWriter,
    decoding_options: dict[str, Any],
) -> bool:
    """Write the transcript of each utterance, or log its error and continue. Return whether any utterance failed."""
    has_failures = False
    with track_audio_progress("Transcribing", utterances) as report_progress:
        audio_inputs = [utterance.audio for utterance in utterances]
        results = recognizer.outcomes(audio_inputs, progress_callback=report_progress, **decoding_options)
        for utterance, transcript_or_error in zip(utterances, results, strict=True):
            if isinstance(transcript_or_error, UserError):
                log.error("Error: %s", transcript_or_error)
                has_failures = True
            else:
                writer.write_results(utterance.id, [transcript_or_error])
    return has_failures


@click.command()
@click.argument("model")
@click.argument(
    "input_paths", metavar="INPUT...", nargs=-1, required=True, type=click.Path(allow_dash=True, path_type=Path)
)
@click.option(
    "--method", help="The decoding method, such as ctc-greedy or rnnt-beam-lm. By default, the best on the dev set."
)
@click.option("--lm", type=PATH_TYPE, help="An n-gram LM in ARPA format, for shallow fusion.")
@click.option(
    "--hotwords",
    "hotwords_path",
    type=PATH_TYPE,
    help="A file of words and phrases for contextual biasing, one per line.",
)
@click.option("--beam", type=click.IntRange(1, 1024), help="The beam size. By default, the size used in tuning.")
@click.option(
    "--weight",
    "weights",
    multiple=True,
    callback=_parse_weights,
    metavar="NAME=VALUE",
    help="Override a decoding weight, such as lm_weight=0.6.",
)
@click.option("--language", help="For Whisper: the language code, such as de. By default, it is detected.")
@click.option(
    "--task",
    type=click.Choice(["transcribe", "translate"]),
    default="transcribe",
    help="For Whisper: transcribe, or translate into English.",
)
@click.option("--prompt", default="", help="For Whisper: preceding text that the decoder is conditioned on.")
@click.option("--vad/--no-vad", default=True, help="Skip non-speech audio with voice activity detection (VAD).")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["text", "json", "ctm", "srt", "vtt"]),
    default="text",
    help="The output format.",
)
@output_options
@click.option(
    "--stream",
    "is_streaming",
    is_flag=True,
    help="Decode one INPUT in streaming mode. The INPUT `-` is 16-bit mono PCM on standard input.",
)
@click.option(
    "--rate", "sample_rate", type=int, help="The sample rate of standard input in Hz. By default, the model's."
)
@click.option(
    "--chunk-ms", type=click.IntRange(1), help="The streaming chunk size in milliseconds. By default, the model's."
)
@click.option(
    "--endpoint",
    "endpoint_seconds",
    type=click.FloatRange(0.1),
    default=1.0,
    help="For streaming: the number of seconds without a token after which an utterance ends.",
)
@options.columns_option
@options.device_option
@options.precision_option
def transcribe(
    model: str,
    input_paths: tuple[Path, ...],
    hotwords_path: Path | None,
    format_name: str,
    output_directory: Path | None,
    overwrite: bool,
    is_streaming: bool,
    sample_rate: int | None,
    chunk_ms: int | None,
    endpoint_seconds: float,
    column_settings: tuple[str, ...],
    device: str,
    precision: str,
    **decoding_options: Any,
) -> None:
    """Print `ID words` for each INPUT: an audio or video file of any length, a directory of such files, or a corpus.

    MODEL is a model directory, or the name or directory of a Hugging Face model, such as openai/whisper-base.

    Example: khumbu transcribe exp/default/model talk.mp4 --format srt > talk.srt
    """
    with options.suspend_garbage_collection():
        from khumbu.base.devices import configure_compute_process
        from khumbu.corpus.clips import ReadOptions
        from khumbu.corpus.readers.columns import parse_columns
        from khumbu.inference.inputs import InputUtterance, collect_input_utterances

        reads_stdin = input_paths == (Path("-"),)
        if reads_stdin:
            utterances = [InputUtterance("stdin", "-")]
        else:
            # An empty name for the text column makes transcripts optional.
            columns = parse_columns(column_settings) | {"text": ""}
            utterances = collect_input_utterances(input_paths, ReadOptions(columns))
        if is_streaming and len(utterances) != 1:
            raise click.UsageError(f"--stream requires exactly one input utterance, got {len(utterances)}.")
        if not is_streaming and (reads_stdin or chunk_ms):
            raise click.UsageError("The INPUT `-` and --chunk-ms need --stream.")
        if sample_rate and not reads_stdin:
            raise click.UsageError("--rate applies only to standard input. A file's header specifies its sample rate.")

        utterance_ids = [utterance.id for utterance in utterances]
        writer = TranscriptWriter(format_name, utterance_ids, output_directory, overwrite)
        decoding_options["hotwords"] = []
        if hotwords_path:
            decoding_options["hotwords"] = [line for _, line in read_numbered_lines(hotwords_path)]
        configure_compute_process()
        recognizer = khumbu.load(model, device, precision)
        recognizer.compute_encoder_inputs([])  # Imports the feature extractor while garbage collection is suspended.

    if not is_streaming:
        has_failures = _transcribe_utterances(recognizer, utterances, writer, decoding_options)
        sys.exit(has_failures)

    from khumbu.cli.streaming import read_stdin_samples, transcribe_stream
    from khumbu.inference.audio_input import read_audio_blocks

    (utterance,) = utterances
    stream = recognizer.stream(rate=sample_rate, chunk_ms=chunk_ms, endpoint=endpoint_seconds, **decoding_options)
    audio_chunks = read_stdin_samples() if reads_stdin else read_audio_blocks(utterance.audio, recognizer.sample_rate)
    prints_every_update = format_name == "json" and not output_directory
    transcribe_stream(stream, utterance.id, audio_chunks, None if prints_every_update else writer)
