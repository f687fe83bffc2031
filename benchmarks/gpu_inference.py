"""Measure GPU inference from in-memory audio to transcripts: RTFx, and WER at each precision."""

import cProfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import soundfile
import torch
from harness import compute_wer, make_argument_parser, print_metrics
from measurement import measure_median_seconds, synchronize_device

import khumbu
from khumbu.base.batching import batch_in_order
from khumbu.inference.encoding import compute_search_inputs
from khumbu.inference.recognizer import Recognizer

SAMPLE_RATE = 16000
DECODING_METHODS = ("ctc-greedy", "rnnt-greedy", "rnnt-beam", "rnnt-beam-lm")


def read_corpus(directory: Path) -> tuple[list[Any], list[str]]:
    """Return the float32 waveforms, of shape (sample_count,), and the transcripts of a LibriSpeech directory."""
    clips = []
    texts = []
    for transcript_path in sorted(directory.rglob("*.trans.txt")):
        for line in transcript_path.read_text().splitlines():
            utterance_id, _, text = line.partition(" ")
            samples, _ = soundfile.read(transcript_path.parent / f"{utterance_id}.flac", dtype="float32")
            clips.append(samples)
            texts.append(text)
    return clips, texts


def run_encoder(recognizer: Recognizer, encoder_inputs: list[torch.Tensor]) -> None:
    """Compute the transducer's search inputs from the result of `compute_encoder_inputs`, and wait for the GPU."""
    compute_search_inputs(recognizer.loaded_model, encoder_inputs, ["rnnt"])
    synchronize_device("cuda")


def transcribe_clips(recognizer: Recognizer, method: str, clips: list[Any]) -> Any:
    """Return the transcripts of `clips` without VAD, using beam size 4 unless `method` is greedy."""
    beam_size = None if "greedy" in method else 4
    return recognizer.transcribe(clips, vad=False, method=method, beam=beam_size)


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("model", type=Path, help="trained model directory")
    parser.add_argument("corpus", type=Path, help="directory of a LibriSpeech subset")
    parser.add_argument("--hours", type=float, default=8, help="repeat the clips to this duration for the timings")
    parser.add_argument("--profile", type=Path, help="output file for a cProfile profile of rnnt-beam")
    options = parser.parse_args()
    clips, references = read_corpus(options.corpus)
    repeated_clips = next(batch_in_order(cycle(clips), len, options.hours * 3600 * SAMPLE_RATE))
    audio_seconds = sum(map(len, repeated_clips)) / SAMPLE_RATE

    metrics: dict[str, Any] = {"device": torch.cuda.get_device_name(), "audio seconds": audio_seconds}
    for precision in "fp32", "auto":
        recognizer = khumbu.load(options.model, "cuda", precision)
        for method in DECODING_METHODS:
            hypotheses = map(str, transcribe_clips(recognizer, method, clips))
            metrics[f"{precision}, {method}: WER"] = compute_wer(references, hypotheses)
        encoder_inputs = recognizer.compute_encoder_inputs(repeated_clips)
        workloads: dict[str, Callable[[], Any]] = {"encoder": partial(run_encoder, recognizer, encoder_inputs)}
        if precision == "auto":
            for method in DECODING_METHODS:
                workloads[method] = partial(transcribe_clips, recognizer, method, repeated_clips)
        for name, elapsed_seconds in measure_median_seconds(workloads, round_count=1).items():
            metrics[f"{precision}, {name}: RTFx"] = round(audio_seconds / elapsed_seconds)
    if options.profile:
        cProfile.runctx("run_workload()", {"run_workload": workloads["rnnt-beam"]}, {}, str(options.profile))
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
