"""Beam search for the hybrid HMM head, as a transducer whose context is the last two tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel, to_int64
from khumbu.models.hmm import STATES_PER_UNIT
from khumbu.ops.scalar import exp
from khumbu.search.beam import BeamSearch, BeamSearchOptions
from khumbu.search.beam_kernels import advance_frame
from khumbu.search.beam_state import NO_TOKEN, BeamParameters, BeamState
from khumbu.search.lexicon import LexiconScorer
from khumbu.search.lexicon_kernels import LexiconState
from khumbu.search.word_lattice import reserve_lattice_frame
from khumbu.text.lexicon import SILENCE_ID, PhoneTokenizer

_MIN_POSTERIOR = 1e-30
_ACOUSTIC_SCALE = 0.3
"""Frame-level scores are overconfident, since frames are not independent. With this scale, the best LM weight is near
1, and the pruning margin is that of the other heads."""


class _HmmTables(NamedTuple):
    entry_states: Array
    """`(vocabulary_size, vocabulary_size)`: the first state of each token (column) after each token (row)."""
    state_tokens: Array
    """`(state_count,)`: the token of each state."""
    prior_scores: Array
    """`(state_count,)`: the weighted log-prior of each state."""
    acoustic_scale: float


@compile_kernel
def _gather_scores(beam: Array, state_scores: Array, entry_states: Array, blank_id: int, token_scores: Array) -> None:
    """Write each hypothesis's transducer row to `token_scores`. The blank is the self-loop of its current unit."""
    context_radix = len(entry_states) + 1
    for index, hypothesis in enumerate(beam):
        next_states = entry_states[hypothesis.last_token]
        for token in range(len(next_states)):
            token_scores[index, token] = state_scores[next_states[token]]
        if hypothesis.last_token == blank_id:  # The empty prefix has no current unit.
            token_scores[index, blank_id] = -np.inf
        else:
            previous_token = hypothesis.context // context_radix - 1
            token_scores[index, blank_id] = state_scores[entry_states[previous_token, hypothesis.last_token] + 1]


@compile_kernel
def _set_token_posteriors(nodes: Array, log_posteriors: Array, state_tokens: Array, posteriors: Array) -> None:
    """Set the `log_prob` of one frame's lattice `nodes` to the sum of `log_posteriors` over their token's states.

    `posteriors` is a `(vocabulary_size,)` scratch buffer.
    """
    posteriors[:] = _MIN_POSTERIOR
    for hmm_state, token in enumerate(state_tokens):
        posteriors[token] += exp(log_posteriors[hmm_state])
    for node in nodes:
        if node.token != NO_TOKEN:
            node.log_prob = min(0.0, math.log(posteriors[node.token]))


@compile_kernel
def _advance_row(
    state: BeamState,
    row: int,
    log_posteriors: Array,
    frame_ranges: Array,
    parameters: BeamParameters,
    lexicon: LexiconState,
    tables: _HmmTables,
    state_scores: Array,
    token_scores: Array,
) -> None:
    """Run the search over the frames of utterance `row`, for `BeamSearch._advance_in_threads`.

    `state_scores` and `token_scores` are scratch buffers, `(state_count,)` and `(beam_size, vocabulary_size)`.
    """
    for frame in log_posteriors[frame_ranges[row, 0] : frame_ranges[row, 1]]:
        if not reserve_lattice_frame(state, row, parameters.beam_size):
            return
        for hmm_state in range(len(frame)):
            state_scores[hmm_state] = tables.acoustic_scale * (frame[hmm_state] - tables.prior_scores[hmm_state])
        beam = state.hypotheses[row, : state.hypothesis_counts[row]]
        _gather_scores(beam, state_scores, tables.entry_states, parameters.blank_id, token_scores)
        first_node = state.emission_counts[row]
        advance_frame(state, row, token_scores, to_int64(0), parameters, None, lexicon)
        new_nodes = state.emissions[row, first_node : state.emission_counts[row]]
        _set_token_posteriors(new_nodes, frame, tables.state_tokens, token_scores[0])
        frame_ranges[row, 0] += 1


class HmmBeamSearch(BeamSearch):
    """Lexicon search over HMM states with cross-word context, on the CPU, parallelized over utterances with threads."""

    def __init__(
        self,
        unit_table: Array,
        log_prior: Array,
        prior_weight: float,
        tokenizer: PhoneTokenizer,
        batch_size: int,
        options: BeamSearchOptions,
        scorer: LexiconScorer,
        acoustic_scale: float = _ACOUSTIC_SCALE,
    ) -> None:
        """`unit_table` and `log_prior` are those of `HmmHead`."""
        super().__init__(tokenizer, batch_size, options, scorer._replace(silence_id=SILENCE_ID), context_size=2)
        # Scaled likelihoods are not probabilities, so no frame can be skipped. <unk> is a unit, and not a self-loop.
        self.beam_parameters = self.beam_parameters._replace(
            blank_skip_log_prob=math.inf, unknown_id=tokenizer.blank_id
        )
        unit_tokens = np.full(len(log_prior) // STATES_PER_UNIT, tokenizer.blank_id, np.uint32)
        unit_tokens[unit_table[:, 1:]] = np.arange(1, len(tokenizer))
        self._tables = _HmmTables(
            entry_states=np.ascontiguousarray(STATES_PER_UNIT * unit_table, np.uint32),
            state_tokens=unit_tokens.repeat(STATES_PER_UNIT),
            prior_scores=(prior_weight * log_prior).astype(np.float32),
            acoustic_scale=float(acoustic_scale),
        )

    def _advance_rows(self, rows: Array, log_posteriors: Array, frame_ranges: Array) -> None:
        assert self.lexicon is not None
        state_scores = np.empty_like(self._tables.prior_scores)
        token_scores = np.empty((self.beam_size, len(self.tokenizer)), np.float32)
        for row in rows.tolist():
            _advance_row(
                self.beam_state,
                row,
                log_posteriors,
                frame_ranges,
                self.beam_parameters,
                self.lexicon,
                self._tables,
                state_scores,
                token_scores,
            )

    def advance(self, chunks: Sequence[Tensor]) -> None:
        """Consume `(frames, state_count)` log-posteriors for each utterance."""
        self._advance_in_threads(chunks, self._advance_rows, rows_per_task=1)
