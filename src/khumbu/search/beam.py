"""The options and the base class of the CTC, transducer and HMM beam searches."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.search.beam_kernels import backtrace_emissions, compute_final_scores
from khumbu.search.beam_state import CANDIDATE_DTYPE, EMISSION_DTYPE, HYPOTHESIS_DTYPE, BeamParameters, BeamState
from khumbu.search.fusion import combine_scorers
from khumbu.search.hypothesis import Hypothesis
from khumbu.search.lexicon import LexiconScorer, get_lexicon_words
from khumbu.search.lexicon_kernels import (
    CANDIDATES_PER_HYPOTHESIS,
    LEXICON_CANDIDATE_DTYPE,
    LEXICON_HYPOTHESIS_DTYPE,
    LexiconState,
    make_lexicon_state,
)
from khumbu.search.scorers import FusionScorers
from khumbu.search.word_lattice import LATTICE_NODE_DTYPE, NODES_PER_HYPOTHESIS, extract_nbest
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.tokenizer import Tokenizer

_LEXICON_BEAM_FACTOR = 32
_INITIAL_LATTICE_FRAMES = 4
"""The lattice buffer initially has the capacity for this many frames in the worst case."""


@dataclass(frozen=True)
class BeamSearchOptions:
    """The beam size, blank penalty and pruning thresholds. Margins are differences of natural-log scores."""

    beam_size: int = 8
    blank_penalty: float = 0
    """Subtracted from the blank's log-probability, to reduce deletions."""
    hypothesis_margin: float = 10
    """Hypotheses that score this far below the best hypothesis are pruned."""
    token_margin: float = 8
    """Tokens that score more than this below a frame's best symbol are pruned."""
    blank_skip_threshold: float = 0.999
    """Hypotheses are not extended at a frame whose blank probability exceeds this."""
    recombine: bool = True
    """Whether a lexicon search keeps only the best of the hypotheses that have the same search state."""

    @classmethod
    def for_lexicon(cls, nbest_size: int, blank_penalty: float = 0) -> "BeamSearchOptions":
        """Return the wider beam and margins that a lexicon search needs. It does not use `token_margin`."""
        return cls(_LEXICON_BEAM_FACTOR * nbest_size, blank_penalty, hypothesis_margin=24, blank_skip_threshold=0.9999)


def _make_beam_parameters(tokenizer: Tokenizer, options: BeamSearchOptions, context_size: int) -> BeamParameters:
    # A blank penalty lets less probable tokens outscore the blank, so it relaxes both token pruning thresholds.
    extra_margin = max(0.0, options.blank_penalty)
    return BeamParameters(
        beam_size=options.beam_size,
        is_ctc=context_size == 0,
        blank_id=tokenizer.blank_id,
        unknown_id=tokenizer.unknown_id,
        blank_penalty=float(options.blank_penalty),
        hypothesis_margin=float(options.hypothesis_margin),
        token_margin=options.token_margin + extra_margin,
        blank_skip_log_prob=math.log1p((options.blank_skip_threshold - 1) * math.exp(-extra_margin)),
        context_count=(len(tokenizer) + 1) ** max(1, context_size),
    )


def _make_empty_hypothesis(blank_id: int, scorers: FusionScorers | LexiconScorer) -> Array:
    """Return the record of the empty prefix, as a `(1,)` structured array."""
    if isinstance(scorers, LexiconScorer):
        hypothesis = np.zeros(1, LEXICON_HYPOTHESIS_DTYPE)
        hypothesis["lm_state"] = scorers.start_state
        hypothesis["hotword_state"] = scorers.hotword_scorer.start_state
    else:
        hypothesis = np.zeros(1, HYPOTHESIS_DTYPE)
        hypothesis["lm_state"] = scorers.word_scorer.start_state
        hypothesis["word_end_lm_state"] = scorers.word_scorer.start_state
        hypothesis["token_scorer_states"] = [scorer.start_state for scorer in scorers.token_scorers]
    hypothesis["nonblank_log_prob"] = -np.inf
    hypothesis["parent_hash"] = -1
    hypothesis["emission_index"] = -1
    hypothesis["last_token"] = blank_id
    hypothesis["context"] = blank_id + 1
    return hypothesis


class BeamSearch:
    """The state and backtrace of a batched prefix beam search. Subclasses implement `BatchSearch.advance`.

    `context_size` is the number of tokens in the transducer predictor's context, or 0 for CTC. With a
    `LexiconScorer`, which a `PhoneTokenizer` needs to output words, the emissions form a lattice.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        batch_size: int,
        options: BeamSearchOptions,
        scorers: FusionScorers | LexiconScorer | None,
        context_size: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.beam_size = options.beam_size
        self.beam_parameters = _make_beam_parameters(tokenizer, options, context_size)
        scorers = scorers or combine_scorers(tokenizer)
        self.scorers: FusionScorers | None = None
        self.lexicon: LexiconState | None = None
        if isinstance(scorers, LexiconScorer):
            self.lexicon = make_lexicon_state(scorers, batch_size, self.beam_size, options.recombine)
            lattice_capacity = _INITIAL_LATTICE_FRAMES * NODES_PER_HYPOTHESIS * self.beam_size
            emissions = np.empty((batch_size, lattice_capacity), LATTICE_NODE_DTYPE)
            candidates = np.empty((batch_size, CANDIDATES_PER_HYPOTHESIS * self.beam_size), LEXICON_CANDIDATE_DTYPE)
        else:
            self.scorers = scorers
            emissions = np.empty((batch_size, 0), EMISSION_DTYPE)
            candidates = np.empty((batch_size, self.beam_size), CANDIDATE_DTYPE)
        self._empty_hypothesis = _make_empty_hypothesis(tokenizer.blank_id, scorers)
        hypotheses = np.zeros((batch_size, 2 * self.beam_size + 1), self._empty_hypothesis.dtype)
        hypotheses[:, :1] = self._empty_hypothesis
        self.beam_state = BeamState(
            hypotheses,
            hypothesis_counts=np.ones(batch_size, np.int64),
            frame_counts=np.zeros(batch_size, np.int64),
            emissions=emissions,
            emission_counts=np.zeros(batch_size, np.int64),
            candidates=candidates,
            candidate_tokens=np.empty((batch_size, len(tokenizer)), np.int64),
        )

    def reset_utterance(self, row: int) -> None:
        """Reset the beam of batch row `row` to the empty prefix."""
        state = self.beam_state
        state.hypotheses[row, :1] = self._empty_hypothesis
        state.hypothesis_counts[row] = 1
        state.frame_counts[row] = 0
        state.emission_counts[row] = 0

    def _grow_emissions(self, min_capacity: int = 0) -> None:
        """Double the capacity of the emission buffer, or raise it to `min_capacity` if that is larger."""
        state = self.beam_state
        batch_size, capacity = state.emissions.shape
        emissions = np.empty((batch_size, max(min_capacity, 2 * capacity)), state.emissions.dtype)
        used_length = state.emission_counts.max()
        emissions[:, :used_length] = state.emissions[:, :used_length]
        self.beam_state = state._replace(emissions=emissions)

    def _reserve_emissions(self, chunks: Sequence[Tensor]) -> Array:
        """Grow the emission buffer for `chunks`, and return their `(batch + 1,)` frame offsets when concatenated.

        A lexicon search instead reserves one frame at a time, with `reserve_lattice_frame`.
        """
        state = self.beam_state
        chunk_lengths = np.array([len(chunk) for chunk in chunks], np.int64)
        required_capacity = int((state.emission_counts + 2 * self.beam_size * chunk_lengths).max(initial=0))
        if self.lexicon is None and required_capacity > state.emissions.shape[1]:
            self._grow_emissions(required_capacity)
        return np.concatenate([[0], np.cumsum(chunk_lengths)])

    def _advance_in_threads(
        self, chunks: Sequence[Tensor], advance_rows: Callable[[Array, Array, Array], None], rows_per_task: int
    ) -> None:
        """Consume `chunks` by calling `advance_rows(rows, frames, frame_ranges)` in a thread pool.

        `frames` is the concatenation of `chunks`, and `frame_ranges` is `(batch, 2)`: each utterance's next frame and
        end. `advance_rows` increments the next frame. It may stop early if the emission buffer must grow.
        """
        frame_offsets = self._reserve_emissions(chunks)
        frames = torch.cat(list(chunks)).float().cpu().numpy()
        frame_ranges = np.stack([frame_offsets[:-1], frame_offsets[1:]], axis=1)
        rows = np.arange(len(chunks))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            while len(rows):
                tasks = [rows[start : start + rows_per_task] for start in range(0, len(rows), rows_per_task)]
                list(pool.map(lambda task_rows: advance_rows(task_rows, frames, frame_ranges), tasks))
                rows = np.flatnonzero(frame_ranges[:, 0] < frame_ranges[:, 1])
                if len(rows):
                    self._grow_emissions()

    def get_hypotheses(self, hypothesis_count: int = 1) -> list[list[Hypothesis]]:
        """Return up to `hypothesis_count` hypotheses for each utterance, best first, without changing the state."""
        state = self.beam_state
        if self.lexicon is not None:
            assert isinstance(self.tokenizer, PhoneTokenizer)
            scorer = self.lexicon.scorer
            words = get_lexicon_words(self.tokenizer)
            return [extract_nbest(state, row, scorer, words, hypothesis_count) for row in range(len(state.hypotheses))]

        assert self.scorers is not None
        final_scores = np.full(state.candidates.shape, -np.inf)
        compute_final_scores(state, self.scorers, final_scores)
        ranked_indices = np.argsort(-final_scores, axis=1, kind="stable")[:, :hypothesis_count]
        rows, ranks = np.nonzero(ranked_indices < state.hypothesis_counts[:, None])
        rows = np.ascontiguousarray(rows)
        beam_indices = ranked_indices[rows, ranks]

        emissions = np.empty(state.frame_counts[rows].sum(), EMISSION_DTYPE)
        emission_offsets = np.empty(len(rows) + 1, np.int64)
        backtrace_emissions(state, rows, beam_indices, emissions, emission_offsets)
        emissions = emissions[emission_offsets[0] :]
        offsets = (emission_offsets - emission_offsets[0]).tolist()
        tokens = emissions["token"].tolist()
        frame_indices = emissions["frame_index"].tolist()
        log_probs = emissions["log_prob"].tolist()
        acoustic_scores = state.hypotheses["total_log_prob"][rows, beam_indices].tolist()
        scores = final_scores[rows, beam_indices].tolist()

        nbest_lists: list[list[Hypothesis]] = [[] for _ in final_scores]
        for index, row in enumerate(rows.tolist()):
            span = slice(offsets[index], offsets[index + 1])
            hypothesis_tokens = tokens[span]
            text = self.tokenizer.decode(hypothesis_tokens)
            hypothesis = Hypothesis(
                text, hypothesis_tokens, frame_indices[span], log_probs[span], acoustic_scores[index], scores[index]
            )
            nbest_lists[row].append(hypothesis)
        return nbest_lists
