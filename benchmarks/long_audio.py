"""Measure long-form and streaming recognition: WER compared with that of separate clips, time and peak memory."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from concatenated_audio import SAMPLE_RATE, ConcatenatedRecording, read_clips
from harness import compute_wer, make_argument_parser, print_metrics
from measurement import measure_command

import khumbu
from khumbu.base.devices import configure_compute_process

NOISE_LEVEL = 1e-4
"""Standard deviation of the white noise in pauses, which is -80 dBFS."""
CHUNK_SAMPLE_COUNT = SAMPLE_RATE * 320 // 1000
WARMUP_CHUNK_COUNT = 10


def measure_error_rates(model_name: str, manifest_path: Path) -> dict[str, float]:
    """Return the WER on the manifest's clips: separate, concatenated, and also streamed if the encoder is causal."""
    recognizer = khumbu.load(model_name)
    clips, texts = read_clips(manifest_path)
    metrics = {"WER, separate clips": compute_wer(texts, map(str, recognizer.transcribe(list(clips))))}
    for pause_type, noise_level in ("digital silence", 0), ("-80 dBFS noise", NOISE_LEVEL):
        recording = ConcatenatedRecording.from_clips(clips, texts, noise_level)
        reference = " ".join(recording.texts)
        hypothesis = recognizer.transcribe(recording.samples).text
        metrics[f"WER, concatenated with {pause_type}"] = compute_wer([reference], [hypothesis])
        if recognizer.loaded_model.model.encoder.causal:
            stream = recognizer.stream()
            updates = stream.feed(recording.samples) + stream.finish()
            hypothesis = " ".join(update.transcript.text for update in updates if update.final)
            metrics[f"WER, streamed, concatenated with {pause_type}"] = compute_wer([reference], [hypothesis])
    return metrics


def measure_long_recordings(
    model_name: str, recording: ConcatenatedRecording, durations_hours: list[float]
) -> dict[str, float]:
    """Return the time, peak memory and WER of `khumbu transcribe` on `recording` repeated to each duration."""
    metrics = {}
    with TemporaryDirectory() as directory:
        audio_path = Path(directory, "long.wav")
        for duration_hours in durations_hours:
            reference = recording.write_looped_audio(audio_path, min_seconds=3600 * duration_hours)
            measurement = measure_command("transcribe", model_name, audio_path)
            _, _, hypothesis = measurement.stdout.partition(" ")
            metrics[f"{duration_hours:g} h: seconds"] = measurement.elapsed_seconds
            metrics[f"{duration_hours:g} h: GB"] = measurement.peak_gigabytes
            metrics[f"{duration_hours:g} h: WER"] = compute_wer([reference], [hypothesis])
    return metrics


def measure_stream_latency(model_name: str, recording: ConcatenatedRecording) -> dict[str, float]:
    """Stream `recording` in a loop for one hour, and return the mean ms per chunk in the first and last ten minutes."""
    stream = khumbu.load(model_name).stream()
    chunk_count = 3600 * SAMPLE_RATE // CHUNK_SAMPLE_COUNT
    chunks = np.resize(recording.samples, chunk_count * CHUNK_SAMPLE_COUNT).reshape(-1, CHUNK_SAMPLE_COUNT)
    latencies_ms = []
    for chunk in chunks:
        start_time = time.perf_counter()
        stream.feed(chunk)
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    latencies_by_interval = np.array_split(np.array(latencies_ms[WARMUP_CHUNK_COUNT:]), 6)
    return {
        "ms per 320 ms chunk, first ten minutes": float(latencies_by_interval[0].mean()),
        "ms per 320 ms chunk, last ten minutes": float(latencies_by_interval[-1].mean()),
    }


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("model", help="model directory or name")
    parser.add_argument("cuts", type=Path, help="manifest of short clips, such as data/manifests/cuts_test.jsonl.gz")
    parser.add_argument("--hours", type=float, nargs="*", default=[], help="also time recordings of these durations")
    parser.add_argument("--stream", action="store_true", help="also measure chunk latency over a one-hour stream")
    options = parser.parse_args()
    configure_compute_process()
    recording = ConcatenatedRecording.from_clips(*read_clips(options.cuts), NOISE_LEVEL)
    metrics = measure_error_rates(options.model, options.cuts)
    metrics |= measure_long_recordings(options.model, recording, options.hours)
    if options.stream:
        metrics |= measure_stream_latency(options.model, recording)
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
