"""N-best rescoring, and tuning of decoding weights."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ArpaOracle, make_character_tokenizer, make_lm, make_tiny_model

from khumbu.config.methods import DecodingMethod
from khumbu.config.recipe import DecodeConfig
from khumbu.inference.decoding.decoder import Decoder
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.decoding.tuning import WeightTuner, minimize_errors
from khumbu.inference.decoding.weights import TuningResult, get_default_weights
from khumbu.lm.recurrent import RecurrentLm, train_recurrent_lm

TOKENIZER = make_character_tokenizer("ab ")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A decoder with a bigram for shallow fusion and a trigram for rescoring."""
    lm_directory = tmp_path_factory.mktemp("lms")
    lm_paths = {name: lm_directory / name for name in ("word", "rescore")}
    make_lm(lm_paths["word"], ["a a", "a b", "ab"], order=2)
    make_lm(lm_paths["rescore"], ["b b a", "ba b", "a"], order=3)
    return Decoder(make_tiny_model(TOKENIZER), DecodingResources(lm_paths, TOKENIZER), DecodeConfig())


def make_random_log_probs(seed, utterance_count):
    torch.manual_seed(seed)
    logits = 2 * torch.randn(utterance_count, 9, len(TOKENIZER))
    return list(logits.log_softmax(-1))


def test_rescoring_replaces_first_pass_lm_score(decoder):
    method = DecodingMethod.parse("ctc-beam-lm-rescore")
    reference_lm = ArpaOracle(decoder.resources.get_path("rescore"))
    weights = get_default_weights(method) | {"word_bonus": 0.5, "rescore_weight": 0.7, "rescore_bonus": -2.0}
    first_pass_result = decoder.run_first_pass(method, weights, make_random_log_probs(seed=0, utterance_count=1))
    (hypotheses,) = decoder.run_second_pass(method, weights, first_pass_result)

    scores = [hypothesis.score for hypothesis in hypotheses]
    assert scores == sorted(scores, reverse=True)
    for hypothesis in hypotheses:
        words = hypothesis.text.split()
        oov_character_count = sum(len(word) for word in words if word not in reference_lm.words)
        lm_log10_prob = reference_lm.score_sentence(words) - oov_character_count
        expected_score = hypothesis.acoustic_score + 0.7 * math.log(10) * lm_log10_prob - 1.5 * len(words)
        assert hypothesis.score == pytest.approx(expected_score, abs=1e-3)


@given(seed=st.integers(0, 1000))
def test_tuned_lm_never_increases_dev_errors(decoder, seed):
    search_inputs = {"ctc": make_random_log_probs(seed, utterance_count=3)}
    tuner = WeightTuner(decoder, search_inputs, ["b a b", "bb a", "a"], "word")
    error_counts = {}
    for method_name in "ctc-beam", "ctc-beam-rescore", "ctc-beam-lm", "ctc-beam-lm-rescore":
        _, error_counts[method_name] = tuner.tune(DecodingMethod.parse(method_name))
    assert error_counts["ctc-beam-lm-rescore"] <= error_counts["ctc-beam-lm"] <= error_counts["ctc-beam"]
    assert error_counts["ctc-beam-rescore"] <= error_counts["ctc-beam"]


def test_compass_search_finds_minimum_that_needs_coupled_steps():
    def count_errors(weights):
        distance_from_diagonal = abs(weights["word_bonus"] + 1 - 5 * weights["lm_weight"])
        return round(1000 * distance_from_diagonal + 100 * abs(weights["lm_weight"] - 0.9))

    initial_weights = {"lm_weight": 0.4, "word_bonus": 1.0}
    best_weights, error_count = minimize_errors(count_errors, [initial_weights], list(initial_weights))
    assert best_weights == {"lm_weight": 0.9, "word_bonus": 3.5}
    assert error_count == 0


def test_tuned_weights_apply_only_to_matching_lm_hash(tmp_path):
    method = DecodingMethod.parse("ctc-beam-lm")
    TuningResult(ranking=[str(method)], weights={str(method): {"tuned-hash": {"lm_weight": 1.5}}}).write(tmp_path)
    tuning_result = TuningResult.read(tmp_path)
    assert tuning_result.get_weights(method, "tuned-hash")["lm_weight"] == 1.5
    assert tuning_result.get_weights(method, "other-hash") == get_default_weights(method)


def test_recurrent_lm_fits_training_text_and_ignores_padding(tmp_path, device):
    sentences = [[3, 4, 5], [3, 4, 5, 3, 4, 5]] * 50
    assert train_recurrent_lm(tmp_path, sentences, sentences[:2], 6, 32, 30, device) < 1.6
    recurrent_lm = RecurrentLm.load(tmp_path)
    queries = [[3, 4, 5], [5, 4, 3], [], sentences[1]]
    batched_scores = recurrent_lm.score_sentences(queries)
    assert batched_scores[0] > batched_scores[1] + 5
    unbatched_scores = [recurrent_lm.score_sentences([query])[0] for query in queries]
    assert batched_scores.tolist() == pytest.approx(unbatched_scores, abs=1e-4)


def test_ranking_breaks_ties_by_complexity_and_reports_them(tmp_path):
    method_names = ["rnnt-beam-lm-rescore", "ctc-hlg", "ctc-beam-lm", "rnnt-beam", "rnnt-greedy", "ctc-greedy"]
    error_counts = {DecodingMethod.parse(name): 3 for name in method_names}
    tuning_result = TuningResult()
    tuning_result.rank_methods(error_counts)
    tuning_result.write(tmp_path)
    assert tuning_result.ranking == [
        "ctc-greedy",
        "rnnt-greedy",
        "rnnt-beam",
        "ctc-beam-lm",
        "rnnt-beam-lm-rescore",
        "ctc-hlg",
    ]
    assert TuningResult.read(tmp_path).describe_default_method() == "the simplest of 6 methods that tie on dev"

    error_counts = dict.fromkeys(error_counts, 1)
    error_counts[DecodingMethod.parse("ctc-beam-lm")] = 0
    tuning_result.rank_methods(error_counts)
    assert tuning_result.ranking[0] == "ctc-beam-lm"
    assert tuning_result.describe_default_method() == "the best method on dev"
