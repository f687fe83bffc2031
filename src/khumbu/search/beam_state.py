"""The records and buffers of prefix beam search, and the Numba kernels that extend a prefix."""

from typing import Any, NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel
from khumbu.search.scorers import SCORER_STATE_FIELDS

Record = Any
"""An element of a structured array."""
PREFIX_FIELDS = [
    ("blank_log_prob", "f8"),  # The sum over the alignments that end in a blank.
    ("nonblank_log_prob", "f8"),  # The sum over the alignments that end in `last_token`.
    ("total_log_prob", "f8"),  # The sum over all alignments.
    ("prefix_hash", "i8"),  # A hash of the token sequence.
    ("parent_hash", "i8"),  # The hash of the token sequence without `last_token`.
    ("context", "i8"),  # The predictor's context, encoded as in `ContextPredictor`.
    ("last_token", "i4"),
    ("emission_index", "i4"),  # The index of `last_token` in `BeamState.emissions`, or -1 for the empty prefix.
]
HYPOTHESIS_DTYPE = np.dtype([*PREFIX_FIELDS, *SCORER_STATE_FIELDS], align=True)
EMISSION_DTYPE = np.dtype(
    [
        ("previous_index", "i4"),  # The back-pointer to the preceding emission, or -1.
        ("token", "i4"),
        ("frame_index", "i4"),
        ("log_prob", "f4"),
    ]
)
CANDIDATE_DTYPE = np.dtype(
    [
        ("score", "f8"),  # `acoustic_score` plus the fusion score.
        ("acoustic_score", "f8"),
        ("source_index", "i4"),  # The index in the beam of the hypothesis that the candidate continues.
        ("token", "i4"),  # The appended token, or `NO_TOKEN` if the prefix is unchanged.
        ("source_emission_index", "i8"),
    ]
)
NO_TOKEN = -1
_HASH_MULTIPLIER = -0x61C8864680B583EB
"""2**64 divided by the golden ratio, as a signed 64-bit integer."""


class BeamParameters(NamedTuple):
    """The constants of one search, derived from `BeamSearchOptions` and the tokenizer."""

    beam_size: int
    is_ctc: bool
    blank_id: int
    unknown_id: int
    blank_penalty: float
    hypothesis_margin: float
    token_margin: float
    blank_skip_log_prob: float
    context_count: int
    """The number of possible values of a hypothesis's `context`."""


class BeamState(NamedTuple):
    """The search state and scratch buffers of a batch. Every array has one row for each utterance."""

    hypotheses: Array
    """`(batch, 2 * beam_size + 1)`: the beam; a buffer for its updated copy; and one scratch record."""
    hypothesis_counts: Array
    frame_counts: Array
    """`(batch,)`: the number of frames consumed."""
    emissions: Array
    """`(batch, capacity)`: the emitted tokens of all hypotheses, linked by back-pointers."""
    emission_counts: Array
    candidates: Array
    """`(batch, beam_size)`: a buffer for the best candidates of the current frame. With a lexicon, it is wider."""
    candidate_tokens: Array
    """`(batch, vocabulary_size)`: a buffer for the result of `_prune_tokens`."""


@compile_kernel
def extend_hash(sequence_hash: int, symbol: int) -> int:
    """Return the hash of the sequence with `sequence_hash` after appending the non-negative `symbol`."""
    hash_product = (sequence_hash + symbol + 1) * _HASH_MULTIPLIER
    return hash_product ^ ((hash_product >> 31) & 0x1FFFFFFFF)


@compile_kernel
def shift_context(context: int, context_radix: int, context_count: int) -> int:
    """Return the encoded `context` without its oldest token. Adding a token id to the result appends that token."""
    truncated_context = context % (context_count // context_radix)
    return truncated_context * context_radix + 1


@compile_kernel
def extend_prefix(hypothesis: Record, token: int, acoustic_score: float, prefix_hash: int, context: int) -> None:
    """Append `token` to `hypothesis` in place. The scorer state and `emission_index` are not updated."""
    hypothesis.blank_log_prob = -np.inf
    hypothesis.nonblank_log_prob = acoustic_score
    hypothesis.total_log_prob = acoustic_score
    hypothesis.parent_hash = hypothesis.prefix_hash
    hypothesis.prefix_hash = prefix_hash
    hypothesis.last_token = token
    hypothesis.context = context


@compile_kernel
def append_emission(state: BeamState, row: int, previous_index: int, token: int, log_prob: float) -> int:
    """Record `token` at the current frame of utterance `row`, and return its index in `state.emissions[row]`."""
    emission = state.emissions[row, state.emission_counts[row]]
    emission.previous_index = previous_index
    emission.token = token
    emission.frame_index = state.frame_counts[row]
    emission.log_prob = log_prob
    state.emission_counts[row] += 1
    return state.emission_counts[row] - 1
