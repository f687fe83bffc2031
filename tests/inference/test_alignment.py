"""Forced alignment: the Viterbi search, `Recognizer.align` and `khumbu align`."""

import itertools
import json

import numpy as np
import pytest
import soundfile
import tones
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_character_tokenizer, make_tiny_model

from khumbu.base.errors import UserError
from khumbu.corpus.clips import ReadOptions
from khumbu.corpus.utterance_ids import read_clips_with_ids
from khumbu.inference.recognizer import Recognizer
from khumbu.search import viterbi
from khumbu.search.viterbi import compute_viterbi_alignment, make_ctc_emission_scorer, make_transducer_emission_scorer

TOKEN_SEQUENCES = st.lists(st.integers(1, 2), max_size=4)
BLANK_ID = 0


@pytest.fixture
def recognizer(tmp_path, monkeypatch):
    """The tone recognizer with an energy VAD. The CLI also loads it, for any model name."""
    monkeypatch.setattr("khumbu.audio.vad._compute_speech_probabilities", tones.compute_energy_vad)
    monkeypatch.setattr("khumbu.load", lambda *_: tones.make_tone_recognizer(tmp_path))
    return tones.make_tone_recognizer(tmp_path)


def collapse_ctc_path(path):
    return [token for token, _ in itertools.groupby(path) if token != BLANK_ID]


@given(st.integers(1, 6), TOKEN_SEQUENCES, st.integers(0, 99))
def test_ctc_alignment_equals_brute_force(monkeypatch, frame_count, tokens, seed):
    monkeypatch.setattr(viterbi, "_BLOCK_FRAMES", 2 + seed % 3)
    logits = np.random.default_rng(seed).normal(size=(frame_count, 3))
    log_probs = torch.from_numpy(logits).float().log_softmax(1)
    all_paths = itertools.product(range(3), repeat=frame_count)
    valid_paths = [path for path in all_paths if collapse_ctc_path(path) == tokens]

    def score_path(path):
        return float(log_probs[range(frame_count), path].sum())

    scorer = make_ctc_emission_scorer(log_probs, tokens, BLANK_ID)
    alignment = compute_viterbi_alignment(scorer, frame_count, tokens, True)
    assert (alignment is None) == (not valid_paths)
    if alignment is not None:
        best_path = max(valid_paths, key=score_path)
        assert alignment.score == pytest.approx(score_path(best_path), abs=1e-4)
        expected_first_frames = [
            frame
            for frame, token in enumerate(best_path)
            if token != BLANK_ID and (frame == 0 or best_path[frame - 1] != token)
        ]
        assert alignment.first_frames.tolist() == expected_first_frames


@given(st.integers(4, 6), TOKEN_SEQUENCES)
@torch.no_grad()
def test_transducer_alignment_equals_brute_force(frame_count, tokens):
    transducer = make_tiny_model(make_character_tokenizer("ab")).model.transducer
    am_logits = torch.randn(frame_count, 3)
    targets = torch.tensor([tokens], dtype=torch.int64)
    lm_logits = transducer.simple_language(transducer.run_predictor_on_targets(targets, BLANK_ID))[0]
    log_probs = (am_logits[:, None] + lm_logits).log_softmax(2)

    def score_path(emission_frames):
        score = 0
        emitted_count = 0
        for frame in range(frame_count):
            if frame in emission_frames:
                score += log_probs[frame, emitted_count, tokens[emitted_count]]
                emitted_count += 1
            else:
                score += log_probs[frame, emitted_count, BLANK_ID]
        return float(score)

    expected_frames = max(itertools.combinations(range(frame_count), len(tokens)), key=score_path)
    scorer = make_transducer_emission_scorer(transducer, am_logits, tokens, BLANK_ID)
    alignment = compute_viterbi_alignment(scorer, frame_count, tokens, False)
    assert alignment.first_frames.tolist() == list(expected_frames)
    assert alignment.score == pytest.approx(score_path(expected_frames), abs=1e-4)


def test_long_recording_aligns_with_narrow_viterbi_band(recognizer, monkeypatch):
    monkeypatch.setattr(viterbi, "_BAND_TOKENS", 200)
    samples, words, word_starts = tones.synthesize_recording([(3, 8), (0.7, 150), (20, 30)])
    alignment = recognizer.align(samples, " ".join(words))
    assert [word.text for word in alignment.words] == words
    assert [word.start for word in alignment.words] == pytest.approx(word_starts, abs=0.05)
    assert alignment.score > -0.2


def test_words_keep_original_text_and_unencodable_word_spans_gap(recognizer, caplog):
    samples = np.concatenate([tones.synthesize_text("ab "), np.zeros(8000, "f4"), tones.synthesize_text("c")])
    words = recognizer.align(samples, "Ab, 42\n«C»!").words
    assert [word.text for word in words] == ["Ab,", "42", "«C»!"]
    first_word, unencodable_word, last_word = words
    assert unencodable_word.start == first_word.end
    assert unencodable_word.end == last_word.start
    assert unencodable_word.confidence == 0
    assert "cannot encode 42" in caplog.text


def test_empty_text_gives_empty_alignment(recognizer):
    assert recognizer.align(tones.synthesize_text("a"), "").words == []
    assert recognizer.align(np.zeros(0), "").words == []


def test_alignment_rejects_audio_with_too_little_speech(recognizer):
    text = "abc " * 9
    with pytest.raises(UserError, match="do not fit"):
        recognizer.align(tones.synthesize_text("a"), text)
    with pytest.raises(UserError, match="no speech"):
        recognizer.align(np.zeros(8000), text)


def test_alignment_rejects_attention_only_model(tmp_path):
    loaded_model = make_tiny_model(make_character_tokenizer("a"), heads=["attention"])
    with pytest.raises(UserError, match="needs a ctc, rnnt or hmm head"):
        Recognizer(loaded_model, tmp_path).align(np.zeros(9), "a")


def test_rank_option_lists_swapped_transcripts_first(recognizer, tmp_path, cli):
    texts = [" ".join(tones.synthesize_recording([(0, 4)], seed).words) for seed in range(20)]
    for index, text in enumerate(texts):
        soundfile.write(tmp_path / f"u{index}.wav", tones.synthesize_text(text), 16000)
    texts[3], texts[11] = texts[11], texts[3]
    manifest_path = tmp_path / "list.csv"
    manifest_path.write_text("audio,text\n" + "".join(f"u{index}.wav,{text}\n" for index, text in enumerate(texts)))

    ranking_lines = cli("align", "model", manifest_path, "--rank").stdout.splitlines()
    assert len(ranking_lines) == 20
    assert {line.split()[0] for line in ranking_lines[:2]} == {"u3", "u11"}
    ctm_lines = cli("align", "model", manifest_path).stdout.splitlines()
    assert len(ctm_lines) == 80


def test_cut_manifest_and_textgrid_can_be_read_as_corpora(recognizer, tmp_path, cli):
    samples, words, _ = tones.synthesize_recording([(1, 5), (2, 70), (1, 4), (1, 6)])
    audio_path = tmp_path / "talk.wav"
    text_path = tmp_path / "talk.txt"
    manifest_path = tmp_path / "cut.jsonl"
    soundfile.write(audio_path, samples, 16000)
    words[0] = f'"{words[0]}"'
    text_path.write_text("\ufeff" + "\r\n".join(words))
    command = ["align", "model", audio_path, text_path]

    assert cli(*command, "--cut", manifest_path).exit_code == 0
    clips = list(read_clips_with_ids(manifest_path, ReadOptions()))
    assert " ".join(clip.text for clip in clips).split() == words
    for clip in clips:
        assert clip.end - clip.start < 15.6
        clip_samples = samples[round(16000 * clip.start) : round(16000 * clip.end)]
        transcript = recognizer.transcribe(clip_samples, method="ctc-greedy")
        assert transcript.text == clip.text.replace('"', "")
    assert "add --overwrite" in cli(*command, "--cut", manifest_path).stderr
    stale_path = tmp_path / "cut.doubtful.jsonl"
    stale_path.write_text("{}")
    assert cli(*command, "--cut", manifest_path, "--overwrite").exit_code == 0
    assert not stale_path.exists()

    assert cli(*command, "--format=textgrid", "--output-dir", tmp_path).exit_code == 0
    json_words = json.loads(cli(*command, "--format=json").stdout)["words"]
    text_path.unlink()
    textgrid_clips = read_clips_with_ids(tmp_path / "talk.TextGrid", ReadOptions({"text": "words"}))
    expected = [(word["text"], word["start"]) for word in json_words]
    assert [(clip.text, clip.start) for clip in textgrid_clips] == expected
