"""Compare wav2vec 2.0 or Whisper inference with transformers and faster-whisper, on a quarter of dev-clean-2."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from harness import CACHE_DIRECTORY, SHARED_DATA_DIRECTORY, make_argument_parser, print_metrics, run_baseline

import khumbu
from khumbu.audio.io import Samples, read_audio
from khumbu.base.devices import configure_compute_process
from khumbu.scoring.error_counts import count_total_errors
from khumbu.text.transcripts import read_transcripts

SAMPLE_RATE = 16000
CANDIDATE_BATCH_SIZES = (1, 2, 4, 8)
CALIBRATION_CLIP_COUNT = 8
"""Number of clips of about median duration on which the fastest batch size for transformers is selected."""


class TranscriptionRun(NamedTuple):
    """The wall-clock time of transcribing a list of clips, and one hypothesis per clip."""

    elapsed_seconds: float
    hypotheses: list[str]


def read_utterances(stride: int) -> tuple[list[Samples], list[str]]:
    """Return the (sample_count,) waveforms and the transcripts of one in `4 * stride` utterances of dev-clean-2."""
    utterances = {}
    for transcript_path in (SHARED_DATA_DIRECTORY / "librispeech/dev-clean-2").glob("*/*/*.trans.txt"):
        for utterance_id, text in read_transcripts(transcript_path).items():
            utterances[utterance_id] = (transcript_path.with_name(f"{utterance_id}.opus"), text)
    clips = []
    references = []
    for utterance_id in sorted(utterances)[:: 4 * stride]:
        audio_path, text = utterances[utterance_id]
        clips.append(read_audio(audio_path)[0])
        references.append(text)
    return clips, references


def time_transcription(workload: Callable[[], list[str]]) -> TranscriptionRun:
    """Call `workload` once, and return its wall-clock time and its hypotheses."""
    start_time = time.perf_counter()
    hypotheses = workload()
    return TranscriptionRun(time.perf_counter() - start_time, hypotheses)


def run_pipeline(pipeline: Any, clips: Sequence[Samples], batch_size: int, **options: Any) -> list[str]:
    """Return a transformers pipeline's hypothesis for each clip. Batches are sorted by length to minimize padding."""
    sorted_indices = sorted(range(len(clips)), key=lambda index: len(clips[index]))
    outputs = pipeline([clips[index] for index in sorted_indices], batch_size=batch_size, **options)
    outputs_by_index = dict(zip(sorted_indices, outputs, strict=True))
    return [" ".join(outputs_by_index[index]["text"].split()) for index in range(len(clips))]


def find_fastest_batch_size(pipeline: Any, clips: Sequence[Samples]) -> int:
    """Return the element of CANDIDATE_BATCH_SIZES with which `pipeline` transcribes `clips` fastest."""
    run_pipeline(pipeline, clips[:1], batch_size=1)  # Warm-up.

    def measure_seconds(batch_size: int) -> float:
        return time_transcription(partial(run_pipeline, pipeline, clips, batch_size)).elapsed_seconds

    return min(CANDIDATE_BATCH_SIZES, key=measure_seconds)


def measure_faster_whisper(python_path: Path, model_name: str, clips: Sequence[Samples]) -> TranscriptionRun:
    """Transcribe `clips` with faster-whisper in int8, using the weights of `model_name` converted by CTranslate2."""
    model_directory = CACHE_DIRECTORY / f"{model_name.replace('/', '--')}-ct2"
    clips_path = CACHE_DIRECTORY / "sample.npz"
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    np.savez(clips_path, *clips)
    return TranscriptionRun(*run_baseline(python_path, "run_faster_whisper", model_name, model_directory, clips_path))


def measure_speed(
    model_name: str, clips: list[Samples], references: list[str], baseline_python: Path | None
) -> dict[str, float]:
    """Return each system's RTFx and WER with its default settings. Loading the model and the audio is not timed."""
    pipeline = transformers.pipeline("automatic-speech-recognition", model_name)
    first_index = len(clips) // 2 - CALIBRATION_CLIP_COUNT // 2
    calibration_clips = sorted(clips, key=len)[first_index:][:CALIBRATION_CLIP_COUNT]
    batch_size = find_fastest_batch_size(pipeline, calibration_clips)
    recognizer = khumbu.load(model_name)
    recognizer.transcribe(calibration_clips[0])  # Warm-up.
    runs = {
        "khumbu": time_transcription(lambda: list(map(str, recognizer.transcribe(list(clips))))),
        f"transformers, batch {batch_size}": time_transcription(partial(run_pipeline, pipeline, clips, batch_size)),
    }
    if baseline_python:
        runs["faster-whisper"] = measure_faster_whisper(baseline_python, model_name, clips)
    normalization = "english" if "whisper" in model_name else "basic"
    audio_seconds = sum(map(len, clips)) / SAMPLE_RATE
    metrics = {}
    for system_name, run in runs.items():
        error_counts = count_total_errors(references, run.hypotheses, "word", normalization)
        metrics[f"{system_name}: RTFx"] = audio_seconds / run.elapsed_seconds
        metrics[f"{system_name}: WER, {normalization}"] = error_counts.error_rate
    return metrics


def measure_agreement(model_name: str, clips: list[Samples]) -> dict[str, float]:
    """Count the clips for which khumbu and transformers give equal transcripts.

    Both use greedy search in fp32 without VAD. For Whisper, the language is set to English.
    """
    pipeline_options: dict[str, Any]
    if "whisper" in model_name:
        pipeline_options = {"batch_size": 8, "generate_kwargs": {"num_beams": 1, "language": "en"}}
        khumbu_options = {"method": "attention-greedy", "language": "en"}
    else:
        pipeline_options = {"batch_size": 1}
        khumbu_options = {"method": "ctc-greedy"}
    pipeline = transformers.pipeline("automatic-speech-recognition", model_name)
    baseline_texts = run_pipeline(pipeline, clips, **pipeline_options)
    del pipeline  # Frees its weights before khumbu loads a second copy.
    transcripts = khumbu.load(model_name, precision="fp32").transcribe(list(clips), vad=False, **khumbu_options)
    pairs = zip(transcripts, baseline_texts, strict=True)
    return {"equal transcripts": sum(transcript.text == baseline_text for transcript, baseline_text in pairs)}


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("model", help="Hugging Face model, such as openai/whisper-base or facebook/wav2vec2-base-960h")
    parser.add_argument("--stride", type=int, default=1, help="subsample the utterances further by this factor")
    parser.add_argument("--agreement", action="store_true", help="compare greedy transcripts instead of speed")
    parser.add_argument("--peers", type=Path, help="Python interpreter with faster-whisper, transformers and torch")
    options = parser.parse_args()
    configure_compute_process()
    transformers.logging.set_verbosity_error()
    clips, references = read_utterances(options.stride)
    metrics: dict[str, float] = {"utterances": len(clips)}
    if options.agreement:
        metrics |= measure_agreement(options.model, clips)
    else:
        metrics |= measure_speed(options.model, clips, references, options.peers)
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
