"""Long recordings: block-wise reading, voice activity detection, segmentation and merging of segments."""

import numpy as np
import pytest
import soundfile
import tones
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_character_tokenizer, make_tiny_model, write_noise

from khumbu.audio.io import resample_audio
from khumbu.audio.segmentation import MAX_SEGMENT_SECONDS, OVERLAP_SECONDS, split_into_segments
from khumbu.audio.vad import contains_speech, detect_speech_spans
from khumbu.base.errors import UserError
from khumbu.corpus.datasets.synthetic import EspeakSynthesizer
from khumbu.inference import encoding
from khumbu.inference.audio_input import AudioExcerpt, read_audio_blocks
from khumbu.inference.recognizer import Recognizer

PAUSE_SECONDS = st.sampled_from([0.05, 0.25, 0.7, 3, 170])
SPEECH_SECONDS = st.floats(0.1, 100)


@pytest.fixture
def energy_vad(monkeypatch):
    monkeypatch.setattr("khumbu.audio.vad._compute_speech_probabilities", tones.compute_energy_vad)


@pytest.mark.parametrize("heads", [["ctc"], ["rnnt"], ["attention"]])
def test_silence_and_noise_give_empty_transcripts(tmp_path, heads):
    recognizer = Recognizer(make_tiny_model(make_character_tokenizer("ab "), heads=heads), tmp_path)
    rng = np.random.default_rng(0)
    hum = 1e-3 * np.sin(np.arange(80000) / 51)
    room_noise = np.convolve(rng.normal(0, 3e-4, 80000), np.hanning(40), "same") + hum
    white_noise = rng.normal(0, 0.1, 80000)
    clipped_noise = np.sign(rng.normal(size=9000))
    short_clips = [np.ones(sample_count) for sample_count in (0, 1, 500)]
    clips = [white_noise, room_noise, clipped_noise, *short_clips]

    transcripts = recognizer.transcribe([np.zeros(80000), *clips, np.zeros(16000 * 40)])
    assert {transcript.text for transcript in transcripts} == {""}
    transcripts_without_vad = recognizer.transcribe(clips, vad=False)
    if heads != ["attention"]:
        assert any(transcript.text for transcript in transcripts_without_vad)


def test_vad_detects_quiet_short_and_clipped_speech():
    speech = EspeakSynthesizer().synthesize_speech("six", "m3", 175, 50)
    quiet_speech = speech / 300
    clipped_speech = (50 * speech).clip(-1, 1)
    delayed_speech = np.concatenate([np.zeros(16000 * 9, "f4"), speech])
    for samples in speech, quiet_speech, clipped_speech, delayed_speech:
        assert contains_speech(samples, 16000)
    assert contains_speech(resample_audio(speech, 16000, 8000), 8000)
    ((start_sample, end_sample),) = detect_speech_spans(delayed_speech, 16000)
    assert 8.9 < start_sample / 16000 < 9.3 < end_sample / 16000


@settings(max_examples=25)
@given(st.lists(st.tuples(PAUSE_SECONDS, SPEECH_SECONDS), min_size=1, max_size=8))
def test_segments_cover_all_speech_within_duration_and_overlap_limits(energy_vad, phrases):
    envelopes = []
    for pause_seconds, speech_seconds in phrases:
        envelopes.append(np.zeros(round(16000 * pause_seconds), "f4"))
        envelopes.append(np.ones(round(16000 * speech_seconds), "f4"))
    samples = np.concatenate(envelopes)
    samples *= np.sin(np.arange(len(samples), dtype="f4") % 44 / 7 + 0.5)

    is_covered = np.zeros(len(samples), bool)
    previous_end = 0
    for segment in split_into_segments(read_audio_blocks(samples, 16000), 16000):
        start = round(16000 * segment.start)
        end = start + len(segment.samples)
        assert np.array_equal(segment.samples, samples[start:end])
        assert segment.samples.any()
        assert len(segment.samples) <= 16000 * MAX_SEGMENT_SECONDS
        if segment.overlaps_previous:
            assert previous_end - start == 16000 * OVERLAP_SECONDS
        else:
            assert start >= previous_end
        is_covered[start:end] = True
        previous_end = end
    assert is_covered[samples != 0].all()


@pytest.mark.parametrize("vad", [True, False])
@pytest.mark.parametrize("phrases", [[(0, 450)], [(40, 5), (0.6, 100), (0.3, 60), (2, 1), (130, 20)]])
def test_merged_transcript_has_every_word_once_with_file_timestamps(tmp_path, energy_vad, phrases, vad):
    samples, words, word_starts = tones.synthesize_recording(phrases)
    audio_path = tmp_path / "long.flac"
    soundfile.write(audio_path, resample_audio(samples, 16000, 22050), 22050)
    transcript = tones.make_tone_recognizer(tmp_path).transcribe(audio_path, method="ctc-greedy", vad=vad)
    assert transcript.text.split() == words
    assert [word.text for word in transcript.words] == words
    assert [word.start for word in transcript.words] == pytest.approx(word_starts, abs=0.04)


def test_segments_of_text_without_spaces_are_merged_inside_word(tmp_path, energy_vad):
    text = "".join(np.random.default_rng(0).choice(list("abc"), 700))
    recognizer = tones.make_tone_recognizer(tmp_path)
    assert recognizer.transcribe(tones.synthesize_text(text), method="ctc-greedy").text == text


def test_blockwise_resampling_equals_offline_resampling(tmp_path):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 64 * 8000).astype("f4")
    audio_path = tmp_path / "a.wav"
    soundfile.write(audio_path, samples, 8000, "FLOAT")
    cases = [(audio_path, samples), (AudioExcerpt(audio_path, 1, 40), samples[8000:320000])]
    for audio, source_samples in cases:
        actual = np.concatenate(list(read_audio_blocks(audio, 16000)))
        expected = resample_audio(source_samples, 8000, 16000)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_error_at_end_of_file_does_not_affect_next_input(tmp_path, energy_vad):
    samples = tones.synthesize_recording([(1, 80)] * 6).samples
    samples[-1] = np.nan
    invalid_path = tmp_path / "invalid.wav"
    soundfile.write(invalid_path, samples, 16000, "FLOAT")
    recognizer = tones.make_tone_recognizer(tmp_path)
    error, transcript = recognizer.outcomes([invalid_path, tones.synthesize_text("ab c")], method="ctc-greedy")
    assert isinstance(error, UserError)
    assert transcript.text == "ab c"


def test_excerpt_after_end_of_file_is_rejected(tmp_path):
    excerpt = AudioExcerpt(write_noise(tmp_path / "a.wav"), start=2, end=3)
    with pytest.raises(UserError, match="no audio from 2 s"):
        list(read_audio_blocks(excerpt, 16000))


def test_tensor_is_single_input_and_path_array_is_batch(tmp_path):
    recognizer = tones.make_tone_recognizer(tmp_path)
    options = {"method": "ctc-greedy", "vad": False}
    samples = tones.synthesize_text("ab c")
    audio_path = tmp_path / "a.wav"
    soundfile.write(audio_path, samples, 16000)
    assert recognizer.transcribe(torch.from_numpy(samples), **options).text == "ab c"
    for paths in np.array([audio_path] * 2), np.array([str(audio_path)] * 2):
        assert [transcript.text for transcript in recognizer.transcribe(paths, **options)] == ["ab c"] * 2


def test_prefetching_does_not_change_transcripts(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_BLOCK_SECONDS", 2)
    recognizer = tones.make_tone_recognizer(tmp_path)
    recordings = [tones.synthesize_recording([(0.1, 3)], seed) for seed in range(8)]
    clips = [recording.samples for recording in recordings]
    torch.set_num_threads(2)
    try:
        transcripts = recognizer.transcribe(clips, method="ctc-greedy", vad=False)
    finally:
        torch.set_num_threads(1)
    assert [transcript.text.split() for transcript in transcripts] == [recording.words for recording in recordings]
