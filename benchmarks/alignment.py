"""Measure forced alignment: word boundary error, detection of wrong transcripts, and time and memory for one hour."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from concatenated_audio import SAMPLE_RATE, ConcatenatedRecording, read_clips
from harness import make_argument_parser, print_metrics
from measurement import measure_command

import khumbu
from khumbu.audio.io import Samples
from khumbu.audio.vad import detect_speech_spans
from khumbu.base.devices import configure_compute_process
from khumbu.base.errors import UserError
from khumbu.corpus.datasets.synthetic import VOICES_BY_SPLIT, EspeakSynthesizer
from khumbu.inference.alignment.aligner import compute_alignments
from khumbu.inference.recognizer import Recognizer

TOLERANCE_SECONDS = 0.1
SWAPPED_FRACTION = 0.05


def synthesize_trimmed_clips(texts: list[str]) -> list[Samples]:
    """Synthesize `texts` with espeak-ng, and trim leading and trailing samples of at most 1% of the peak amplitude."""
    synthesizer = EspeakSynthesizer()
    voices = VOICES_BY_SPLIT["test"]
    clips = []
    for index, text in enumerate(texts):
        samples = synthesizer.synthesize_speech(text, voices[index % len(voices)], words_per_minute=175, pitch=50)
        amplitudes = np.abs(samples)
        speech_indices = np.flatnonzero(amplitudes > 0.01 * amplitudes.max())
        clips.append(samples[speech_indices[0] : speech_indices[-1] + 1])
    return clips


def _compute_percentage(mask: np.ndarray) -> float:
    return 100 * float(mask.mean())


def measure_boundary_errors(
    recognizer: Recognizer, recording: ConcatenatedRecording, clips_are_trimmed: bool
) -> dict[str, float]:
    """Align `recording`, and compare each clip's first and last word with the clip's speech onset and offset.

    The reference onset and offset are the clip's boundaries if `clips_are_trimmed`, and otherwise come from running
    Silero VAD on the clip alone.
    """
    aligned_words = iter(recognizer.align(recording.samples, " ".join(recording.texts)).words)
    # In seconds. An error is positive if the word extends outside the speech.
    onset_errors = []
    offset_errors = []
    for clip, text, start_time in zip(recording.clips, recording.texts, recording.start_times, strict=True):
        clip_words = [next(aligned_words) for _ in text.split()]
        speech_spans = [(0, len(clip))] if clips_are_trimmed else detect_speech_spans(clip, SAMPLE_RATE)
        onset_seconds = speech_spans[0][0] / SAMPLE_RATE
        offset_seconds = speech_spans[-1][1] / SAMPLE_RATE
        onset_errors.append(start_time + onset_seconds - clip_words[0].start)
        offset_errors.append(clip_words[-1].end - start_time - offset_seconds)
    is_inside_speech = np.array([onset_errors, offset_errors]) <= TOLERANCE_SECONDS
    is_near_onset = np.abs(onset_errors) <= TOLERANCE_SECONDS
    is_near_offset = np.abs(offset_errors) <= TOLERANCE_SECONDS
    return {
        "% of first and last words at most 100 ms outside the speech": _compute_percentage(is_inside_speech),
        "% of first words starting within 100 ms of speech onset": _compute_percentage(is_near_onset),
        "% of last words ending within 100 ms of speech offset": _compute_percentage(is_near_offset),
        "median ms from first word start to speech onset": 1000 * float(np.median(onset_errors)),
        "median ms from speech offset to last word end": 1000 * float(np.median(offset_errors)),
    }


def measure_swap_detection(recognizer: Recognizer, clips: list[Samples], texts: list[str]) -> dict[str, float]:
    """Cyclically permute SWAPPED_FRACTION of `texts`, and measure how many align with a score in the lowest decile."""
    swap_count = round(SWAPPED_FRACTION * len(texts))
    swapped_indices = np.random.default_rng(0).choice(len(texts), swap_count, replace=False)
    corrupted_texts = list(texts)
    for target_index, source_index in zip(swapped_indices, np.roll(swapped_indices, 1), strict=True):
        corrupted_texts[target_index] = texts[source_index]
    alignments = compute_alignments(recognizer, list(zip(clips, corrupted_texts, strict=True)))
    scores = [-np.inf if isinstance(alignment, UserError) else alignment.score for alignment in alignments]
    lowest_decile_indices = np.argsort(scores)[: len(texts) // 10]
    is_detected = np.isin(swapped_indices, lowest_decile_indices)
    return {
        "swapped transcripts": swap_count,
        "% of swapped transcripts in the lowest score decile": _compute_percentage(is_detected),
    }


def measure_one_hour_alignment(model_name: str, recording: ConcatenatedRecording) -> dict[str, float]:
    """Return the time and peak memory of `khumbu align` on `recording`, repeated to last one hour."""
    with TemporaryDirectory() as directory:
        audio_path = Path(directory, "hour.wav")
        text_path = Path(directory, "text")
        transcript = recording.write_looped_audio(audio_path, min_seconds=3600)
        text_path.write_text(transcript)
        measurement = measure_command("align", model_name, audio_path, text_path)
    return {"1 h: seconds": measurement.elapsed_seconds, "1 h: GB": measurement.peak_gigabytes}


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("model", help="model directory or name")
    parser.add_argument(
        "cuts", type=Path, nargs="+", help="cut manifests. Boundary errors use the first, and swap detection uses all."
    )
    parser.add_argument("--synthetic", action="store_true", help="synthesize the transcripts, for exact boundaries")
    parser.add_argument("--hour", action="store_true", help="also measure `khumbu align` on one hour of audio")
    options = parser.parse_args()
    configure_compute_process()
    recognizer = khumbu.load(options.model)
    datasets = [read_clips(path) for path in options.cuts]

    clips, texts = datasets[0]
    noise_level = 1e-4
    if options.synthetic:
        clips = synthesize_trimmed_clips(texts)
        noise_level = 1e-3
    recording = ConcatenatedRecording.from_clips(clips, texts)
    recording.samples += np.random.default_rng(0).normal(0, noise_level, len(recording.samples))
    metrics = measure_boundary_errors(recognizer, recording, clips_are_trimmed=options.synthetic)

    all_clips = [clip for dataset in datasets for clip in dataset.clips]
    all_texts = [text for dataset in datasets for text in dataset.texts]
    metrics |= measure_swap_detection(recognizer, all_clips, all_texts)
    if options.hour:
        metrics |= measure_one_hour_alignment(options.model, recording)
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
