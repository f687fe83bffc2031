"""Tests of n-gram estimation, pruning and interpolation."""

import itertools
import json
import math
import random
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ArpaOracle, make_lm

from khumbu.base.errors import UserError
from khumbu.lm.arpa_writer import write_arpa
from khumbu.lm.perplexity import compute_perplexity
from khumbu.lm.transforms import interpolate_ngrams, prune_ngram

SENTENCE_LISTS = st.lists(
    st.lists(st.sampled_from(["a", "b", "c", "é", "字"]), min_size=1, max_size=6), min_size=1, max_size=12
)


def generate_zipf_sentences(sentence_count, vocabulary_size, seed=0):
    """Return sentences of 1 to 9 words that are drawn from a Zipf distribution."""
    rng = random.Random(seed)
    words = [f"w{rank}" for rank in range(vocabulary_size)]
    weights = [1 / (rank + 1) for rank in range(vocabulary_size)]
    return [" ".join(rng.choices(words, weights, k=rng.randint(1, 9))) for _ in range(sentence_count)]


def compute_adjusted_counts(sentences, max_order):
    """Return the Kneser-Ney adjusted count of each n-gram up to `max_order`, except the unigram `<s>`."""
    raw_counts = Counter()
    for sentence in sentences:
        words = ("<s>", *sentence.split(), "</s>")
        for order in range(1, max_order + 1):
            raw_counts.update(words[start : start + order] for start in range(len(words) - order + 1))
    continuation_counts = Counter(ngram[1:] for ngram in raw_counts if len(ngram) > 1)
    adjusted_counts = {}
    for ngram, raw_count in raw_counts.items():
        uses_raw_count = len(ngram) == max_order or ngram[0] == "<s>"
        adjusted_counts[ngram] = raw_count if uses_raw_count else continuation_counts[ngram]
    del adjusted_counts["<s>",]
    return adjusted_counts


def compute_discounts(adjusted_counts, order):
    """Return the discounts for counts of 0 to 3, where `t` and `k` are as in Heafield et al. (2013)."""
    t = Counter(adjusted_count for ngram, adjusted_count in adjusted_counts.items() if len(ngram) == order)
    if all(t[k] for k in (1, 2, 3, 4)):
        discounts = [k - (k + 1) * t[1] / (t[1] + 2 * t[2]) * t[k + 1] / t[k] for k in (1, 2, 3)]
        if min(discounts) > 0:
            return [0, *discounts]
    return [0, 0.5, 1, 1.5]


def compute_kneser_ney_probabilities(sentences, max_order):
    """Return the probability of each n-gram, from a direct implementation of the Kneser-Ney equations."""
    adjusted_counts = compute_adjusted_counts(sentences, max_order)
    discounts = {order: compute_discounts(adjusted_counts, order) for order in range(1, max_order + 1)}
    adjusted_counts["<unk>",] = 0

    def get_discount(ngram):
        return discounts[len(ngram)][min(adjusted_counts[ngram], 3)]

    context_totals = defaultdict(float)
    context_discounts = defaultdict(float)
    for ngram, adjusted_count in adjusted_counts.items():
        context_totals[ngram[:-1]] += adjusted_count
        context_discounts[ngram[:-1]] += get_discount(ngram)
    vocabulary_size = sum(len(ngram) == 1 for ngram in adjusted_counts)
    probabilities = {(): 1 / vocabulary_size}
    for ngram in sorted(adjusted_counts, key=len):
        context = ngram[:-1]
        discounted_count = adjusted_counts[ngram] - get_discount(ngram)
        backoff_count = context_discounts[context] * probabilities[ngram[1:]]
        probabilities[ngram] = (discounted_count + backoff_count) / context_totals[context]
    del probabilities[()]
    return probabilities


def assert_normalized(arpa_path):
    """Assert that all values are finite, and that the distribution sums to 1 for a sample of the contexts."""
    oracle = ArpaOracle(arpa_path)
    assert all(math.isfinite(sum(values)) for values in oracle.entries.values())
    contexts = [ngram for ngram in oracle.entries if len(ngram) < oracle.order and ngram[-1] != "</s>"]
    stride = 1 + len(contexts) // 150
    for context in [(), *contexts[::stride]]:
        total_probability = sum(10 ** oracle.score_word(context, word) for word in oracle.words)
        assert total_probability == pytest.approx(1, abs=1e-4), context


@pytest.mark.parametrize("order", [1, 2, 3, 5])
@pytest.mark.parametrize("memory_gb", [2, 0.0005])
def test_estimates_match_reference_implementation_at_any_memory_budget(tmp_path, order, memory_gb):
    sentences = generate_zipf_sentences(600, 300)
    arpa_path = tmp_path / "lm.arpa"
    make_lm(arpa_path, sentences, order, memory_gb=memory_gb)
    entries = ArpaOracle(arpa_path).entries
    actual = {ngram: 10**log_prob for ngram, (log_prob, _) in entries.items() if ngram != ("<s>",)}
    assert actual == pytest.approx(compute_kneser_ney_probabilities(sentences, order), rel=1e-5)
    assert_normalized(arpa_path)
    assert [path.name for path in tmp_path.iterdir()] == ["lm.arpa"]


@pytest.mark.parametrize(
    "sentences",
    [
        ["the cat sat", "the dog sat", "a cat ran", "the end"],
        [" ".join(words) for words in itertools.product("abc", repeat=3)],
        ["one"],
    ],
)
def test_small_or_uniform_corpus_gives_normalized_lm(tmp_path, sentences):
    make_lm(tmp_path / "lm.arpa", sentences, 3)
    assert_normalized(tmp_path / "lm.arpa")


@given(
    sentences=SENTENCE_LISTS,
    queries=SENTENCE_LISTS,
    order=st.integers(1, 5),
    prune_thresholds=st.lists(st.integers(0, 2), max_size=3),
)
def test_compiled_scores_match_backoff_oracle(tmp_path, sentences, queries, order, prune_thresholds):
    arpa_path = tmp_path / "lm.arpa"
    model = make_lm(arpa_path, map(" ".join, sentences), order, prune=prune_thresholds)
    _, log_probs, offsets = model.score_sentences([model.encode_words(query) for query in queries])
    actual = [log_probs[start:end].sum() for start, end in itertools.pairwise(offsets)]
    expected = list(map(ArpaOracle(arpa_path).score_sentence, queries))
    assert actual == pytest.approx(expected, abs=1e-4)
    assert_normalized(arpa_path)


def test_count_pruning_removes_only_ngrams_at_or_below_threshold(tmp_path):
    make_lm(tmp_path / "lm.arpa", ["a b c", "a b d", "a b c"], 3, prune=[0, 0, 1])
    trigrams = {ngram for ngram in ArpaOracle(tmp_path / "lm.arpa").entries if len(ngram) == 3}
    assert trigrams == {("<s>", "a", "b"), ("a", "b", "c"), ("b", "c", "</s>")}


def test_sentence_boundary_tokens_in_input_are_ignored(tmp_path):
    make_lm(tmp_path / "plain.arpa", ["a b", "b c"])
    make_lm(tmp_path / "with_boundaries.arpa", ["<s> a b </s>", "b c"])
    assert (tmp_path / "plain.arpa").read_text() == (tmp_path / "with_boundaries.arpa").read_text()


def test_empty_corpus_is_rejected(tmp_path):
    with pytest.raises(UserError, match="no text"):
        make_lm(tmp_path / "lm.arpa", [])


def test_entropy_pruning_retains_predictive_ngrams(tmp_path):
    sentences = generate_zipf_sentences(400, 30) + ["w29 w28 w27"] * 40
    full_model = make_lm(tmp_path / "lm.arpa", sentences, 3)
    pruned_model = prune_ngram(full_model, 150)
    pruned_path = tmp_path / "pruned.arpa"
    write_arpa(pruned_path, pruned_model)
    assert pruned_model.ngram_count == 150
    assert_normalized(pruned_path)
    assert ArpaOracle(pruned_path).score_word(["w29", "w28"], "w27") > math.log10(0.5)
    unigram_model = prune_ngram(full_model, 1)
    assert (
        compute_perplexity(full_model, sentences).perplexity
        < compute_perplexity(pruned_model, sentences).perplexity
        < compute_perplexity(unigram_model, sentences).perplexity
    )


def test_interpolation_is_exact_on_listed_ngrams(tmp_path):
    first_path = tmp_path / "first.arpa"
    second_path = tmp_path / "second.arpa"
    interpolated_path = tmp_path / "interpolated.arpa"
    first_model = make_lm(first_path, generate_zipf_sentences(60, 12), 3)
    second_model = make_lm(second_path, generate_zipf_sentences(60, 20, seed=1), 2)
    write_arpa(interpolated_path, interpolate_ngrams(first_model, second_model, 0.3))
    first_oracle = ArpaOracle(first_path)
    second_oracle = ArpaOracle(second_path)
    interpolated_entries = ArpaOracle(interpolated_path).entries
    assert interpolated_entries.keys() == first_oracle.entries.keys() | second_oracle.entries.keys()
    for (*context, word), (log_prob, _) in interpolated_entries.items():
        expected_probability = sum(
            weight * 10 ** oracle.score_word(context, word)
            for oracle, weight in ((first_oracle, 0.3), (second_oracle, 0.7))
            if word in oracle.words
        )
        assert 10**log_prob == pytest.approx(expected_probability, rel=1e-4)
    assert_normalized(interpolated_path)


def test_cli_trains_interpolates_prunes_and_reports_perplexity(tmp_path, cli):
    train_path = tmp_path / "text"
    train_path.write_bytes("\ufeffa b c\r\n\r\nb c a\r\n".encode())
    dev_path = tmp_path / "dev"
    dev_path.write_text("A B\nC Z\n")
    arpa_path = tmp_path / "lm.arpa"
    interpolated_path = tmp_path / "interpolated.arpa"
    pruned_path = tmp_path / "pruned.arpa.gz"
    assert cli("lm", "train", train_path, arpa_path, "--order", 2).exit_code == 0
    assert cli("lm", "interpolate", arpa_path, arpa_path, interpolated_path).exit_code == 0
    assert cli("lm", "prune", interpolated_path, pruned_path, "--size", 1000).exit_code == 0
    log_prob = sum(map(ArpaOracle(arpa_path).score_sentence, [["a", "b"], ["c", "z"]]))
    expected = {"perplexity": 10 ** (-log_prob / 6), "logprob": log_prob, "words": 4, "oov": 1}
    for path in arpa_path, pruned_path:
        result = cli("lm", "perplexity", path, dev_path, "--json")
        assert json.loads(result.stdout) == pytest.approx(expected, rel=1e-4)
