"""G2P on generated lexicons whose spelling rules are known."""

import random
import re
from itertools import product

import numpy as np
import pytest

from khumbu.text.g2p import predict_pronunciations
from khumbu.text.graphone_alignment import _compute_arc_posteriors, align_lexicon
from khumbu.text.graphone_ngram import GraphoneNgram


def apply_spelling_rules(word):
    """`c` is soft before `e` and `i`, `sh` is one phone, `x` is two, and a final `e` is silent."""
    word = re.sub("c(?=[ei])", "s", word.replace("sh", "S")).replace("c", "k").replace("x", "ks")
    return tuple(word.removesuffix("e"))


def generate_lexicon(entry_count):
    rng = random.Random(0)
    syllables = [onset + vowel for onset in ("c", "sh", "s", "t", "m", "x") for vowel in "aeio"]
    words = dict.fromkeys("".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(2 * entry_count))
    return [(word, apply_spelling_rules(word)) for word in list(words)[:entry_count]]


@pytest.mark.parametrize(("entry_count", "min_correct_count"), [(50, 85), (1000, 99)])
def test_context_dependent_rules_generalize_to_new_words(entry_count, min_correct_count):
    entries = generate_lexicon(100 + entry_count)
    expected = dict(entries[:100])
    predicted = predict_pronunciations(entries[100:], iter(expected))
    assert sum(predicted[word] == phones for word, phones in expected.items()) >= min_correct_count


def test_predictions_are_independent_of_entry_order():
    rng = random.Random(0)
    entries = [(word, tuple(rng.choices("ABC", k=len(word)))) for word, _ in generate_lexicon(80)]
    words = [word for word, _ in entries[:20]]
    predicted = predict_pronunciations(entries[20:], words)
    assert list(predicted) == words
    assert predicted == predict_pronunciations(entries[20:][::-1], words)


def test_syllabic_letters_get_several_phones():
    entries = [("北京", ("b", "e", "i", "j", "i", "ng")), ("北", ("b", "e", "i")), ("南", ("n", "a", "n"))]
    assert predict_pronunciations(entries, ["南京"]) == {"南京": ("n", "a", "n", "j", "i", "ng")}


def test_words_with_digits_or_unknown_letters_are_omitted():
    entries = [("ab", ("A", "B")), ("ba", ("B", "A")), ("a", ("A",)), ("1", ("W", "AH", "N"))]
    assert predict_pronunciations(entries, ["a-b", "az", "11", "-"]) == {"a-b": ("A", "B")}


def test_word_with_unknown_combining_mark_is_omitted():
    entries = [("कम", ("k", "a", "m")), ("मक", ("m", "a", "k"))]
    assert list(predict_pronunciations(entries, ["किम", "मम"])) == ["मम"]


def test_pronunciations_are_never_empty():
    entries = [("a", ("A",)), ("b", ("B",)), ("ha", ("A",)), ("hb", ("B",)), ("ea", ("A",)), ("eb", ("B",))]
    entries += [("ae", ("A",)), ("be", ("B",)), ("aeb", ("A", "E", "B"))]
    assert predict_pronunciations(entries, ["", "h", "e"]) == {"e": ("E",)}


def test_empty_entries_are_ignored():
    assert predict_pronunciations([], ["a"]) == {}
    assert predict_pronunciations([("", ("A",)), ("b", ()), ("a", ("A",))], ["aa", "b"]) == {"aa": ("A", "A")}


def test_small_spelling_lexicon_predicts_the_spelling():
    words = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT"]
    assert predict_pronunciations([(word, tuple(word)) for word in words], ["NINE"]) == {"NINE": tuple("NINE")}


def test_alignments_reproduce_every_entry():
    entries = [*generate_lexicon(50), ("w", tuple("dabalyu")), ("sh" * 100, ("S",) * 100), ("aaaaaaaa", ("a",))]
    corpus = align_lexicon(entries)
    reconstructed_entries = []
    for graphone_ids in np.split(corpus.graphone_ids, np.cumsum(corpus.word_lengths)[:-1]):
        letters, phone_sequences = zip(*(corpus.graphones[index] for index in graphone_ids), strict=True)
        reconstructed_entries.append(("".join(letters), sum(phone_sequences, ())))
    assert sorted(reconstructed_entries) == sorted(entries)


def test_arc_posteriors_equal_brute_force():
    letter_count = 4
    phone_count = 5
    rng = np.random.default_rng(0)
    arc_scores = [rng.normal(size=(letter_count, phone_count + 1 - length, 2)) for length in range(3)]
    arc_weights = [np.zeros_like(scores) for scores in arc_scores]
    total_weights = np.zeros(2)
    for lengths in product(range(3), repeat=letter_count):
        if sum(lengths) != phone_count:
            continue
        arcs = [(length, index, sum(lengths[:index])) for index, length in enumerate(lengths)]
        path_weights = np.exp(sum(arc_scores[length][index, start] for length, index, start in arcs))
        total_weights += path_weights
        for length, index, start in arcs:
            arc_weights[length][index, start] += path_weights
    for actual, weights in zip(_compute_arc_posteriors(arc_scores), arc_weights, strict=True):
        np.testing.assert_allclose(actual, weights / total_weights)


def test_ngram_probabilities_sum_to_one_after_seen_and_unseen_histories():
    corpus = align_lexicon(generate_lexicon(200))
    ngram = GraphoneNgram(corpus, max_order=4)
    tokens = np.arange(ngram.boundary_id + 1)
    states = ngram.initial_state[None]
    for _ in range(4):
        scores, next_states = ngram.score_tokens(states, tokens)
        np.testing.assert_allclose(np.exp(scores).sum(axis=1), 1)
        states = next_states.reshape(-1, 4)
