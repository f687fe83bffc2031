"""Recognition with phone models: method selection, hotwords, rescoring, tuning, streaming and segment merging."""

import math

import numpy as np
import pytest
import tones
import torch
from support import ArpaOracle, make_lm, make_tiny_model

from khumbu.audio.segmentation import OVERLAP_SECONDS
from khumbu.base.errors import UserError
from khumbu.inference.decoding import decoder as decoder_module
from khumbu.inference.decoding.tuning import WeightTuner
from khumbu.inference.merging import DecodedSegment, merge_segment_transcripts
from khumbu.inference.recognizer import Recognizer
from khumbu.inference.transcript import FrameTiming
from khumbu.search.hypothesis import Hypothesis
from khumbu.text.lexicon import PhoneTokenizer

LEXICON = ["a A", "to T U", "two T U", "too T U", "at A T", "tattoo T A T U"]
TOKENIZER = PhoneTokenizer((word, tuple(phones)) for word, *phones in map(str.split, LEXICON))
HEADS = ("ctc", "rnnt", "hmm")


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    lm_paths = {name: directory / name for name in ("word", "rescore")}
    make_lm(lm_paths["word"], ["to a tattoo", "to a", "two at a"], order=2)
    make_lm(lm_paths["rescore"], ["two a", "two at", "a two", "to tattoo"], order=3)
    return Recognizer(make_tiny_model(TOKENIZER, heads=HEADS, causal=True), directory, lm_paths)


def make_ctc_log_probs(alignment):
    tokens = [0 if symbol == "_" else TOKENIZER.symbols.index(symbol) for symbol in alignment]
    return (12 * torch.eye(len(TOKENIZER))[tokens]).log_softmax(-1)


def decode_ctc(recognizer, alignments, **options):
    decoder, method, weights = recognizer.resolver.resolve_setup(**options)
    first_pass_result = decoder.run_first_pass(method, weights, list(map(make_ctc_log_probs, alignments)))
    return decoder.run_second_pass(method, weights, first_pass_result)


def test_untuned_phone_model_defaults_to_beam_search(recognizer):
    assert str(recognizer.default_method) == "hmm-beam"
    weights = recognizer.resolver.resolve_setup("hmm-beam-lm").weights
    assert weights == {"prior_weight": 1, "lm_weight": 1.2, "word_bonus": 0}
    weights = recognizer.resolver.resolve_setup("ctc-beam-lm").weights
    assert weights == {"blank_penalty": 0, "lm_weight": 1.2, "word_bonus": 0}


@pytest.mark.parametrize("method", ["ctc-greedy", "rnnt-greedy", "ctc-beam-tokenlm", "rnnt-beam-lm-lodr"])
def test_methods_without_a_lexicon_are_rejected(recognizer, method):
    with pytest.raises(UserError, match="outputs phones"):
        recognizer.resolver.resolve_setup(method)


def test_hotword_selects_a_homophone_that_the_lm_lacks(recognizer, caplog, monkeypatch):
    monkeypatch.setattr(decoder_module, "_MAX_LEXICON_HYPOTHESES", 512)  # Two utterances in each batch.
    alignments = ["TU_A", "", "TATU"]
    nbest_lists = decode_ctc(recognizer, alignments, method="ctc-beam-lm")
    assert [hypotheses[0].text for hypotheses in nbest_lists] == ["to a", "", "tattoo"]
    options = {"hotwords": ["TOO", "a taboo"], "weights": {"hotword_bonus": 2}}
    nbest_lists = decode_ctc(recognizer, alignments, method="ctc-beam-lm", **options)
    assert nbest_lists[0][0].text == "too a"
    assert "the lexicon has no pronunciation for 'taboo'" in caplog.text


def test_rescoring_replaces_first_pass_lm_score(recognizer):
    (hypotheses,) = decode_ctc(recognizer, ["TU_A"], method="ctc-beam-lm-rescore")
    oracle = ArpaOracle(recognizer.resolver.resolve_setup().decoder.resources.get_path("rescore"))
    assert [hypothesis.text for hypothesis in hypotheses[:3]] == ["two a", "to a", "too a"]
    for hypothesis in hypotheses:
        lm_score = 1.2 * math.log(10) * oracle.score_sentence(hypothesis.text.split())
        assert hypothesis.score == pytest.approx(hypothesis.acoustic_score + lm_score, abs=1e-3)


@pytest.mark.parametrize("head", HEADS)
def test_tuned_lm_never_increases_dev_errors(recognizer, head):
    torch.manual_seed(0)
    model = recognizer.loaded_model.model
    with torch.no_grad():
        search_inputs = [model.compute_search_input(head, 3 * torch.randn(9, model.encoder.dim)) for _ in range(3)]
    setups = [recognizer.resolver.resolve_setup(f"{head}-beam{suffix}") for suffix in ("", "-lm", "-lm-rescore")]
    tuner = WeightTuner(setups[0].decoder, {head: search_inputs}, ["too at", "a a", "tattoo too"], "word")
    error_counts = [tuner.tune(setup.method)[1] for setup in setups]
    assert error_counts == sorted(error_counts, reverse=True)


@pytest.mark.parametrize("head", HEADS)
def test_streaming_is_independent_of_how_the_audio_is_split(recognizer, head):
    samples = np.random.default_rng(0).normal(0, 0.1, 24000).astype("f4")
    transcripts = []
    for chunk_count in 1, 7:
        stream = recognizer.stream(method=f"{head}-beam-lm-rescore", vad=False, weights={"word_bonus": 4})
        updates = [update for chunk in np.array_split(samples, chunk_count) for update in stream.feed(chunk)]
        updates += stream.finish()
        transcripts.append(updates[-1].transcript)
    assert transcripts[0] == transcripts[1]
    assert transcripts[0].words
    assert all(word.text in TOKENIZER.pronunciations and 0 < word.confidence <= 1 for word in transcripts[0].words)


def test_model_with_only_an_hmm_head_aligns_text(tmp_path, monkeypatch):
    monkeypatch.setattr("khumbu.audio.vad._compute_speech_probabilities", tones.compute_energy_vad)
    recognizer = Recognizer(make_tiny_model(TOKENIZER, heads=["hmm"]), tmp_path)
    samples = tones.synthesize_recording([(0.5, 12)], 0).samples
    alignment = recognizer.align(samples, "two at a")
    assert [word.text for word in alignment.words] == ["two", "at", "a"]
    assert [token.text for token in alignment.tokens] == list("TUATA")


def make_segment(text, first_frame, start_seconds):
    """Return a segment of 0.1 s frames, with one phone in each frame from `first_frame`."""
    tokens = TOKENIZER.encode(text)
    frames = list(range(first_frame, first_frame + len(tokens)))
    word_spans = TOKENIZER.locate_words(tokens, text)
    hypothesis = Hypothesis(text, tokens, frames, [0.0] * len(tokens), 0, 0, word_spans=word_spans)
    return DecodedSegment([hypothesis], FrameTiming(0.1, start_seconds), overlaps_previous=start_seconds > 0)


@pytest.mark.parametrize(
    ("left_text", "right_text", "expected"),
    [("tattoo", "a a at", "tattoo at"), ("two a at", "to a at a", "two a at a")],
)
def test_overlapping_segments_are_merged_between_words(left_text, right_text, expected):
    midpoint_frame = round(10 * OVERLAP_SECONDS / 2)
    left = make_segment(left_text, first_frame=100 + midpoint_frame - 2, start_seconds=0)
    right = make_segment(right_text, first_frame=midpoint_frame - 2, start_seconds=10)
    transcript = merge_segment_transcripts([left, right], TOKENIZER)
    assert set(transcript.text.split()) <= TOKENIZER.pronunciations.keys()
    assert transcript.text == expected
