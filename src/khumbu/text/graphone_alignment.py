"""EM alignment of a lexicon into graphones, each of which pairs one letter with zero or more phones."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array

Phones = tuple[str, ...]
LexiconEntry = tuple[str, Phones]

_ITERATION_COUNT = 8
_SAMPLE_ENTRIES_PER_LETTER = 1000
_MAX_BATCH_ENTRIES = 2000
_LENGTH_PENALTY = 2.0
"""The initial log-weight that a graphone loses for each phone of deviation from its entry's mean length."""
_MIN_PROBABILITY = 1e-12
"""The probability floor, with which every entry has an alignment."""
_CODE_POINT_COUNT = 0x110000


class Graphone(NamedTuple):
    letter: str
    phones: Phones


class GraphoneCorpus(NamedTuple):
    graphones: list[Graphone]
    graphone_ids: Array
    """`(letters,)`: the concatenated alignments of all entries, as indices into `graphones`."""
    word_lengths: Array
    """`(entries,)`: the number of letters of each alignment."""


def _sample_entries(entries: Sequence[LexiconEntry]) -> list[LexiconEntry]:
    """Return a seeded sample with `_SAMPLE_ENTRIES_PER_LETTER` entries for each letter, or all that contain it."""
    letter_counts: Counter[str] = Counter()
    sample = []
    for entry_index in np.random.default_rng(0).permutation(len(entries)):
        word, phones = entries[entry_index]
        if any(letter_counts[letter] < _SAMPLE_ENTRIES_PER_LETTER for letter in word):
            sample.append((word, phones))
            letter_counts.update(set(word))
    return sample


def _batch_entries(entries: Sequence[LexiconEntry]) -> Iterator[list[LexiconEntry]]:
    """Yield batches whose entries have equal letter counts and equal phone counts."""
    entries_by_shape = defaultdict(list)
    for word, phones in entries:
        entries_by_shape[len(word), len(phones)].append((word, phones))
    for group in entries_by_shape.values():
        for start in range(0, len(group), _MAX_BATCH_ENTRIES):
            yield group[start : start + _MAX_BATCH_ENTRIES]


def _compute_arc_keys(batch: Sequence[LexiconEntry], sequence_ids: defaultdict[Phones, int]) -> list[Array]:
    """Return the graphone key, `sequence_id * _CODE_POINT_COUNT + code_point`, of each arc of the alignment lattices.

    `result[length][letter_index, start, entry_index]` pairs that letter with `phones[start : start + length]`.
    The maximum length is twice the mean, so that syllabic and logographic scripts can be aligned.
    """
    letter_count = len(batch[0][0])
    phone_count = len(batch[0][1])
    max_length = min(phone_count, max(2, math.ceil(2 * phone_count / letter_count)))
    code_points = np.array([[ord(word[index]) for word, _ in batch] for index in range(letter_count)], np.int64)
    arc_keys = []
    for length in range(max_length + 1):
        starts = range(phone_count - length + 1)
        ids = [[sequence_ids[phones[start : start + length]] for _, phones in batch] for start in starts]
        arc_keys.append(np.array(ids, np.int64) * _CODE_POINT_COUNT + code_points[:, None])
    return arc_keys


def _compute_forward_scores(arc_scores: Sequence[Array], combine: np.ufunc) -> Array:
    """Return the `(letters + 1, phones + 1, entries)` log-scores of aligning each letter prefix with each phone prefix.

    `arc_scores` has the layout of `_compute_arc_keys`. `combine` is `np.logaddexp`, or `np.maximum` for Viterbi.
    """
    letter_count, state_count, entry_count = arc_scores[0].shape
    forward = np.full((letter_count + 1, state_count, entry_count), -np.inf)
    forward[0, 0] = 0
    for letter_index in range(letter_count):
        for length, scores in enumerate(arc_scores):
            path_scores = forward[letter_index, : state_count - length] + scores[letter_index]
            destination = forward[letter_index + 1, length:]
            combine(destination, path_scores, out=destination)
    return forward


def _compute_arc_posteriors(arc_scores: Sequence[Array]) -> Iterator[Array]:
    """Yield the posterior probabilities of the arcs of each length, by the forward-backward algorithm."""
    forward = _compute_forward_scores(arc_scores, np.logaddexp)
    reversed_scores = [scores[::-1, ::-1] for scores in arc_scores]
    backward = _compute_forward_scores(reversed_scores, np.logaddexp)[::-1, ::-1]
    total_scores = forward[-1, -1]
    for length, scores in enumerate(arc_scores):
        start_count = scores.shape[1]
        yield np.exp(forward[:-1, :start_count] + scores + backward[1:, length:] - total_scores)


def _compute_initial_scores(arcs: Sequence[Array]) -> list[Array]:
    """Return arc log-scores that favor an equal number of phones for every letter."""
    letter_count, state_count, _ = arcs[0].shape
    mean_length = max(1, (state_count - 1) / letter_count)
    return [np.full(ids.shape, -_LENGTH_PENALTY * abs(length - mean_length)) for length, ids in enumerate(arcs)]


def _estimate_graphone_scores(lattices: Sequence[Sequence[Array]]) -> tuple[Array, Array]:
    """Return the sorted graphone keys of `lattices`, and their EM estimates of log P(phones | letter)."""
    graphone_keys = np.unique(np.concatenate([keys.ravel() for arc_keys in lattices for keys in arc_keys]))
    code_points = graphone_keys % _CODE_POINT_COUNT
    indexed_lattices = [[np.searchsorted(graphone_keys, keys) for keys in arc_keys] for arc_keys in lattices]
    scores = np.zeros(len(graphone_keys))
    for iteration in range(_ITERATION_COUNT):
        counts = np.zeros(len(graphone_keys))
        for arc_ids in indexed_lattices:
            arc_scores = [scores[ids] for ids in arc_ids] if iteration else _compute_initial_scores(arc_ids)
            for ids, posteriors in zip(arc_ids, _compute_arc_posteriors(arc_scores), strict=True):
                np.add.at(counts, ids.ravel(), posteriors.ravel())
        letter_counts = np.bincount(code_points, counts)
        scores = np.log(np.maximum(counts / letter_counts[code_points], _MIN_PROBABILITY))
    return graphone_keys, scores


def _find_best_paths(arc_keys: Sequence[Array], arc_scores: Sequence[Array]) -> Array:
    """Return the `(entries, letters)` graphone keys on the Viterbi path of each lattice."""
    forward = _compute_forward_scores(arc_scores, np.maximum)
    letter_count, state_count, entry_count = arc_scores[0].shape
    entry_indices = np.arange(entry_count)
    ends = np.full(entry_count, state_count - 1)
    paths = np.empty((entry_count, letter_count), np.int64)
    for letter_index in reversed(range(letter_count)):
        candidate_scores = []
        candidate_keys = []
        for length, scores in enumerate(arc_scores):
            arcs = letter_index, np.maximum(ends - length, 0), entry_indices
            candidate_scores.append(np.where(ends >= length, forward[arcs] + scores[arcs], -np.inf))
            candidate_keys.append(arc_keys[length][arcs])
        best_lengths = np.argmax(candidate_scores, axis=0)
        paths[:, letter_index] = np.array(candidate_keys)[best_lengths, entry_indices]
        ends -= best_lengths
    return paths


def find_keys(sorted_keys: Array, query_keys: Array) -> Array:
    """Return the index in the non-empty `sorted_keys` of each of `query_keys`, or -1 where it is absent."""
    indices = sorted_keys.searchsorted(query_keys)
    return np.where(sorted_keys.take(indices, mode="clip") == query_keys, indices, -1)


def align_lexicon(entries: Sequence[LexiconEntry]) -> GraphoneCorpus:
    """Return the best alignment of each of `entries`, whose words must be non-empty. The order is not preserved."""
    sequence_ids: defaultdict[Phones, int] = defaultdict(count().__next__)
    sample_lattices = [_compute_arc_keys(batch, sequence_ids) for batch in _batch_entries(_sample_entries(entries))]
    graphone_keys, scores = _estimate_graphone_scores(sample_lattices)
    scores = np.append(scores, math.log(_MIN_PROBABILITY))  # Index -1 is a graphone that the sample lacks.
    path_keys = []
    word_lengths = []
    for batch in _batch_entries(entries):
        arc_keys = _compute_arc_keys(batch, sequence_ids)
        arc_scores = [scores[find_keys(graphone_keys, keys)] for keys in arc_keys]
        path_keys.append(_find_best_paths(arc_keys, arc_scores).ravel())
        word_lengths += [len(word) for word, _ in batch]
    used_keys, graphone_ids = np.unique(np.concatenate(path_keys), return_inverse=True)
    sequences = list(sequence_ids)
    graphones = []
    for key in used_keys.tolist():
        sequence_id, code_point = divmod(key, _CODE_POINT_COUNT)
        graphones.append(Graphone(chr(code_point), sequences[sequence_id]))
    return GraphoneCorpus(graphones, graphone_ids, np.array(word_lengths))
