"""Tests of the attention beam search, CTC prefix scores, repetition loop handling and attention rescoring."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import make_training_setup
from support import make_character_tokenizer, make_lm, make_tiny_model
from torch.nn import functional

from khumbu.config.methods import DecodingMethod
from khumbu.config.recipe import DecodeConfig
from khumbu.inference.decoding.decoder import Decoder
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.decoding.weights import get_default_weights
from khumbu.search.attention import AttentionSearch, AttentionSearchOptions
from khumbu.search.attention_kernels import align_tokens_to_frames, count_repeated_suffix_tokens
from khumbu.search.ctc_prefix import CtcPrefixScorer
from khumbu.training.loop import run_training_loop

TOKENIZER = make_character_tokenizer("ab ")
NONBLANK_TOKENS = (1, 2, 3)
DECODER_CONFIG = {"dim": 16, "layers": 2, "heads": 2, "feedforward_dim": 16}


def make_loaded_model(*heads, seed=0):
    loaded_model = make_tiny_model(TOKENIZER, seed, heads=heads, attention=DECODER_CONFIG)
    loaded_model.model.attention.output.weight.data *= 3
    return loaded_model


def make_encoder_outputs(*frame_counts, seed=0):
    """Return random `(frames, 24)` tensors, each determined by `seed` and its frame count."""
    encoder_outputs = []
    for frame_count in frame_counts:
        rng = np.random.default_rng([seed, frame_count])
        encoder_outputs.append(torch.from_numpy(rng.normal(size=(frame_count, 24))).float())
    return encoder_outputs


def run_search(model, encoder_outputs, **options):
    """Return the best hypothesis of each utterance."""
    search = AttentionSearch(model, TOKENIZER, len(encoder_outputs), AttentionSearchOptions(**options))
    search.advance(encoder_outputs)
    return [hypothesis for (hypothesis,) in search.get_hypotheses(1)]


@torch.no_grad()
def compute_decoder_log_prob(model, encoder_out, tokens):
    """Return the log-probability of `tokens` and EOS from one teacher-forced pass, without incremental decoding."""
    cache = model.attention.init_cache(encoder_out[None], None)
    hidden_states, _ = model.attention(torch.tensor([[0, *tokens]]), cache)
    log_probs = model.attention.output(hidden_states[0]).log_softmax(1)
    return float(log_probs[range(len(tokens) + 1), [*tokens, 0]].sum())


def compute_ctc_log_prob(log_probs, tokens):
    targets = torch.tensor([tokens], dtype=torch.int64)
    loss = functional.ctc_loss(log_probs.detach()[:, None], targets, [len(log_probs)], [len(tokens)], reduction="sum")
    return -float(loss)


def list_token_sequences(max_length):
    return [
        list(tokens) for length in range(max_length + 1) for tokens in itertools.product(NONBLANK_TOKENS, repeat=length)
    ]


@given(st.integers(0, 99), st.lists(st.integers(1, 3), max_size=3))
def test_ctc_prefix_score_sums_over_all_transcripts_with_prefix(seed, prefix):
    log_probs = [encoder_out[:, :4].log_softmax(1) for encoder_out in make_encoder_outputs(4, 6, seed=seed)]
    transcript_probs = {
        tuple(tokens): np.exp(compute_ctc_log_prob(log_probs[0], tokens)) for tokens in list_token_sequences(4)
    }
    expected = [transcript_probs[tuple(prefix)]]  # Token 0 is EOS.
    for token in NONBLANK_TOKENS:
        extension = (*prefix, token)
        expected.append(sum(prob for tokens, prob in transcript_probs.items() if tokens[: len(extension)] == extension))

    scorer = CtcPrefixScorer(log_probs, blank_id=0, eos_id=0)
    for token in prefix:
        scorer.extend_prefixes(np.zeros((2, 1), int), np.full((2, 1), token))
    assert np.exp(scorer.score_next_tokens()[0, 0]) == pytest.approx(expected, rel=1e-4, abs=1e-12)


@pytest.mark.parametrize(("ctc_weight", "length_power"), list(itertools.product((0, 0.4, 1), (0, 1))))
@pytest.mark.parametrize("seed", range(2))
def test_wide_beam_equals_exhaustive_search(ctc_weight, length_power, seed, monkeypatch):
    monkeypatch.setattr("khumbu.search.attention._STOP_MARGIN", np.inf)
    model = make_loaded_model("ctc", "attention", seed=seed).model
    (encoder_out,) = make_encoder_outputs(3, seed=seed)

    def compute_joint_score(tokens):
        score = (1 - ctc_weight) * compute_decoder_log_prob(model, encoder_out, tokens)
        if ctc_weight:
            score += ctc_weight * compute_ctc_log_prob(model.compute_ctc_log_probs(encoder_out), tokens)
        return score

    def compute_normalized_score(tokens):
        return compute_joint_score(tokens) / (len(tokens) + 1) ** length_power

    expected_tokens = max(list_token_sequences(3), key=compute_normalized_score)
    (hypothesis,) = run_search(
        model, [encoder_out], beam_size=40, ctc_weight=ctc_weight, length_power=length_power, temperatures=()
    )
    assert hypothesis.tokens == expected_tokens
    assert hypothesis.score == pytest.approx(compute_joint_score(expected_tokens), abs=1e-4)


@pytest.mark.parametrize("ctc_weight", [0, 0.5])
@settings(max_examples=12)
@given(st.lists(st.integers(0, 20), min_size=2, max_size=5))
def test_search_terminates_and_is_independent_of_batching(device, ctc_weight, frame_counts):
    model = make_loaded_model("ctc", "attention").model.to(device)
    encoder_outputs = [encoder_out.to(device) for encoder_out in make_encoder_outputs(*frame_counts)]
    batched_hypotheses = run_search(model, encoder_outputs, beam_size=3, ctc_weight=ctc_weight)
    for encoder_out, batched in zip(encoder_outputs, batched_hypotheses, strict=True):
        (unbatched,) = run_search(model, [encoder_out], beam_size=3, ctc_weight=ctc_weight)
        assert batched.tokens == unbatched.tokens
        assert batched.score == pytest.approx(unbatched.score, abs=1e-3)
        assert len(unbatched.tokens) == len(unbatched.first_frames) <= len(encoder_out)
        assert unbatched.first_frames == sorted(unbatched.first_frames)


@pytest.mark.parametrize(
    ("text", "expected_count"), [("zero " * 10, 0), ("x-" + "zero " * 20, 95), ("a" * 99, 0), ("a" * 100, 99)]
)
def test_repetition_loop_requires_minimum_byte_count(text, expected_count):
    byte_tokens = np.array(list(text.encode()))
    assert count_repeated_suffix_tokens(byte_tokens, np.arange(257)) == expected_count


@pytest.mark.parametrize(("eos_logit", "fallback_succeeds"), [(-2.0, True), (-99.0, False)])
def test_repetition_loop_is_resampled_or_truncated_to_one_period(eos_logit, fallback_succeeds):
    model = make_loaded_model("attention").model
    model.attention.output.forward = lambda x: torch.tensor([eos_logit, 0, -99, -99]).repeat(len(x), 1)
    (truncated,) = run_search(model, make_encoder_outputs(500), temperatures=())
    assert truncated.text == "a"
    (hypothesis,) = run_search(model, make_encoder_outputs(500))
    assert (1 < len(hypothesis.text) < 100) == fallback_succeeds
    _, batched = run_search(model, make_encoder_outputs(300, 500))
    assert hypothesis.text == batched.text


def test_token_alignment_follows_weights_and_excludes_pauses():
    weights = np.full((3, 30), 1e-4)
    weights[0, 2:5] = 1
    weights[1, 5:7] = 1
    weights[2, 20:26] = 1
    weights[2, 1] = 1  # A monotonic alignment must ignore this outlier.
    assert align_tokens_to_frames(weights).tolist() == [[2, 4], [5, 6], [20, 25]]


def test_attention_decoder_rescores_ctc_nbest_list():
    loaded_model = make_loaded_model("ctc", "attention")
    model = loaded_model.model
    encoder_outputs = make_encoder_outputs(6, 0, 2)
    method = DecodingMethod.parse("ctc-beam-attention")
    decoder = Decoder(loaded_model, DecodingResources({}, TOKENIZER), DecodeConfig(beam=5))
    weights = {"blank_penalty": 0, "attention_weight": 0.7, "rescore_bonus": 0}
    ctc_log_probs = [model.compute_ctc_log_probs(encoder_out).detach() for encoder_out in encoder_outputs]
    first_pass = decoder.run_first_pass(method, weights, ctc_log_probs)
    nbest_lists = decoder.run_second_pass(method, weights, first_pass, encoder_outputs)
    for encoder_out, nbest in zip(encoder_outputs[::2], nbest_lists[::2], strict=True):
        expected = [
            hypothesis.acoustic_score + 0.7 * compute_decoder_log_prob(model, encoder_out, hypothesis.tokens)
            for hypothesis in nbest
        ]
        assert [hypothesis.score for hypothesis in nbest] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)


def test_shallow_fusion_adds_lm_score_and_word_bonus(tmp_path):
    make_lm(tmp_path / "lm.arpa", ["a b", "ab a", "b b ab"])
    loaded_model = make_loaded_model("attention")
    method = DecodingMethod.parse("attention-beam-lm")
    resources = DecodingResources({"word": tmp_path / "lm.arpa"}, TOKENIZER)
    weights = get_default_weights(method) | {"lm_weight": 0.8, "word_bonus": 2.0}
    decoder = Decoder(loaded_model, resources, DecodeConfig())
    (nbest,) = decoder.run_first_pass(method, weights, make_encoder_outputs(7)).nbest_lists
    texts = [hypothesis.text for hypothesis in nbest]
    lm_scores = resources.get_text_scorer("word", loaded_model.model.device)(texts)
    assert any(texts)
    for hypothesis, lm_score in zip(nbest, lm_scores, strict=True):
        expected = hypothesis.acoustic_score + 0.8 * lm_score + 2 * len(hypothesis.text.split())
        assert hypothesis.score == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("heads", [["attention"], ["ctc", "attention"]])
def test_attention_head_converges_with_and_without_ctc(tmp_path, device, heads):
    model_config = {"heads": heads, "attention": DECODER_CONFIG | {"layers": 1, "dropout": 0}}
    setup = make_training_setup(tmp_path, model=model_config, epochs=25, batch_seconds=4, device=str(device))
    history = run_training_loop(*setup, tmp_path).history
    assert history[-1]["attention_wer"] <= 25
    assert history[-1]["train_loss"] < history[0]["train_loss"]
