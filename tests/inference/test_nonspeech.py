"""A transcript does not depend on silence, noise, level or DC offset. The speech is synthetic; the VAD is real."""

import hubs
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_character_tokenizer, make_tiny_model

import khumbu
from khumbu.audio.levels import compute_sliding_energy, measure_level, normalize_level
from khumbu.audio.segmentation import split_into_segments
from khumbu.corpus.datasets.synthetic import EspeakSynthesizer
from khumbu.inference import language_detection
from khumbu.inference.audio_input import read_audio_blocks
from khumbu.inference.decoding.weights import TuningResult
from khumbu.inference.recognizer import Recognizer

SAMPLE_RATE = 16000


def make_noise(seconds, level_db, seed=0):
    """Return white noise whose RMS level is `level_db` relative to full scale."""
    noise = np.random.default_rng(seed).standard_normal(round(seconds * SAMPLE_RATE))
    return (10 ** (level_db / 20) * noise).astype("f4")


def make_silence(seconds):
    return np.zeros(round(seconds * SAMPLE_RATE), "f4")


def get_duration(samples):
    return len(samples) / SAMPLE_RATE


@pytest.fixture(scope="module")
def clip():
    """Three synthesized words with 0.3 s of padding on each side, over noise at -65 dB."""
    speech = EspeakSynthesizer().synthesize_speech("seven green numbers", "m3", 175, 50)
    speech = np.pad(speech, round(0.3 * SAMPLE_RATE))
    return 0.4 * speech / np.abs(speech).max() + make_noise(get_duration(speech), -65)


def get_segments(*waveforms):
    return list(split_into_segments([np.concatenate(waveforms)], SAMPLE_RATE))


@settings(max_examples=12)
@given(
    leading_seconds=st.floats(0, 5),
    trailing_seconds=st.sampled_from([0, 1, 4, 40]),
    noise_db=st.sampled_from([-np.inf, -80, -60, -50]),
    gain=st.sampled_from([1, 0.03, 0.01]),
    dc_offset=st.sampled_from([0, 0.05]),
)
def test_trimming_is_invariant_to_padding_gain_and_dc_offset(
    clip, leading_seconds, trailing_seconds, noise_db, gain, dc_offset
):
    (expected,) = get_segments(clip)
    leading_noise = make_noise(leading_seconds, noise_db, seed=1)
    trailing_noise = make_noise(trailing_seconds, noise_db, seed=2)
    (actual,) = get_segments(gain * np.concatenate([leading_noise, clip, trailing_noise]) + dc_offset)
    assert actual.start - get_duration(leading_noise) == pytest.approx(expected.start, abs=1e-3)
    assert len(actual.samples) == pytest.approx(len(expected.samples), abs=16)


def test_model_that_averages_over_all_frames_is_invariant_to_padding_level_and_dc_offset(tmp_path, clip):
    recognizer = Recognizer(make_tiny_model(make_character_tokenizer("ab ")), tmp_path)
    recognizer.target_level = measure_level(get_segments(clip)[0].samples)
    assert not recognizer.loaded_model.model.encoder.speech_mean
    padded_clip = np.concatenate([make_silence(1), clip, make_silence(1)])
    variants = [padded_clip, np.concatenate([clip, make_noise(4, -60)]), clip / 32, clip / 100 + 0.05]
    expected, *transcripts = recognizer.transcribe([clip, *variants], method="ctc-greedy")
    assert expected.text
    assert [transcript.text for transcript in transcripts] == [expected.text] * len(variants)
    assert transcripts[0].words[0].start == pytest.approx(expected.words[0].start + 1, abs=2e-3)
    assert len(recognizer.transcribe(padded_clip, method="ctc-beam").nbest) > 1


def test_long_pause_is_excluded_from_segments(clip):
    first_segment, second_segment = get_segments(clip, make_silence(6), clip)
    assert np.array_equal(first_segment.samples, second_segment.samples)
    assert len(get_segments(clip, make_noise(0.5, -65), clip)) == 1


def test_much_quieter_second_speaker_is_not_trimmed(clip):
    (segment,) = get_segments(clip, clip / 25)
    assert segment.start + get_duration(segment.samples) > 2 * get_duration(clip) - 0.7


@pytest.mark.parametrize("pause_seconds", [3, 10])
def test_quiet_noises_between_sentences_give_no_segment(clip, pause_seconds):
    rng = np.random.default_rng(0)
    times = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    waveforms = [clip]
    for frequency in 110, 170, 240:
        phase = frequency * (times + 0.03 * np.sin(10 * times))
        sawtooth = np.convolve(phase % 1 - 0.5, np.hanning(12), "same")
        lowpass_noise = np.convolve(rng.standard_normal(len(times)), np.hanning(8000 // frequency), "same")
        for noise in sawtooth, lowpass_noise:
            waveforms.append(make_silence(pause_seconds / 2))
            waveforms.append(0.012 * np.hanning(len(times)) * noise / np.abs(noise).max())
    recording = np.concatenate([*waveforms, make_silence(pause_seconds), clip]).astype("f4")
    first_segment, last_segment = get_segments(recording + make_noise(get_duration(recording), -74))
    assert first_segment.start + get_duration(first_segment.samples) < get_duration(clip) + 0.2
    assert last_segment.start > get_duration(recording) - get_duration(clip) - 0.2


def test_level_is_normalized_only_when_far_from_target(tmp_path, clip):
    level = measure_level(clip)
    np.testing.assert_allclose(normalize_level(clip + 0.05, 2 * level), clip, atol=1e-3)
    for gain in 0.001, 32768:
        np.testing.assert_allclose(normalize_level(gain * clip, level), clip, atol=1e-3)
    TuningResult(level=0.01).write(tmp_path)
    assert Recognizer(make_tiny_model(make_character_tokenizer("ab ")), tmp_path).target_level == 0.01


def test_sliding_energy_equals_direct_sum():
    samples = make_noise(0.02, 0)
    windows = np.lib.stride_tricks.sliding_window_view(samples, 41)
    expected = np.square(windows[:, 3:] - windows[:, 1:-2]).sum(1)
    np.testing.assert_allclose(compute_sliding_energy(samples, 40), expected, rtol=1e-4)


def test_whisper_detects_language_once_per_recording(tmp_path, clip, monkeypatch):
    hubs.make_tiny_whisper(tmp_path)
    recognizer = khumbu.load(tmp_path)
    expected_languages = list(recognizer.loaded_model.tokenizer.language_ids)[:2]
    remaining_languages = iter(expected_languages)
    monkeypatch.setattr(language_detection, "detect_languages", lambda *_: [next(remaining_languages)])
    monkeypatch.setattr("khumbu.search.attention.detect_languages", None)
    monkeypatch.setattr("khumbu.inference.encoding._BLOCK_SECONDS", 60)
    recording = np.concatenate([clip, make_silence(3)] * 3)
    with torch.no_grad():
        transcripts = recognizer.transcribe([recording, recording], method="attention-greedy")
    assert [transcript.language for transcript in transcripts] == expected_languages


@pytest.mark.slow
def test_whisper_uses_recording_language_for_one_word_segments(shared):
    audio_paths = sorted((shared / "commonvoice/de/clips").iterdir())[:3]
    sentences = [np.concatenate(list(read_audio_blocks(path, SAMPLE_RATE))) for path in audio_paths]
    # The last second of each sentence simulates a one-word answer.
    answers = [segment.samples[-SAMPLE_RATE:] for sentence in sentences for segment in get_segments(sentence)]
    waveforms = []
    for utterance in sentences + answers:
        waveforms += [utterance, make_silence(4)]
    recording = np.concatenate(waveforms)
    recognizer = khumbu.load("openai/whisper-tiny")
    assert recognizer.transcribe(recording).text == recognizer.transcribe(recording, language="de").text
