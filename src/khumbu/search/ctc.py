"""CTC prefix beam search."""

from collections.abc import Sequence

from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel
from khumbu.search.beam import BeamSearch, BeamSearchOptions
from khumbu.search.beam_kernels import advance_frame
from khumbu.search.beam_state import BeamParameters, BeamState
from khumbu.search.lexicon import LexiconScorer
from khumbu.search.lexicon_kernels import LexiconState
from khumbu.search.scorers import FusionScorers
from khumbu.search.word_lattice import reserve_lattice_frame
from khumbu.text.tokenizer import Tokenizer

_ROWS_PER_TASK = 8


@compile_kernel
def _advance_rows(
    state: BeamState,
    rows: Array,
    log_probs: Array,
    frame_ranges: Array,
    parameters: BeamParameters,
    scorers: FusionScorers | None,
    lexicon: LexiconState | None,
) -> None:
    """Run prefix beam search over the frames of the utterances `rows`, for `BeamSearch._advance_in_threads`."""
    for row in rows:
        for frame_index in range(frame_ranges[row, 0], frame_ranges[row, 1]):
            if lexicon is not None:  # noqa: SIM102 (Numba removes only a separate branch at compile time)
                if not reserve_lattice_frame(state, row, parameters.beam_size):
                    break
            advance_frame(state, row, log_probs, frame_index, parameters, scorers, lexicon)
            frame_ranges[row, 0] += 1


class CtcBeamSearch(BeamSearch):
    """CTC prefix beam search on the CPU, parallelized over utterances with threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        batch_size: int,
        options: BeamSearchOptions,
        scorers: FusionScorers | LexiconScorer | None = None,
    ) -> None:
        super().__init__(tokenizer, batch_size, options, scorers, context_size=0)

    def advance(self, chunks: Sequence[Tensor]) -> None:
        """Consume `(frames, vocabulary_size)` log-probabilities for each utterance."""

        def advance_rows(rows: Array, log_probs: Array, frame_ranges: Array) -> None:
            _advance_rows(
                self.beam_state, rows, log_probs, frame_ranges, self.beam_parameters, self.scorers, self.lexicon
            )

        self._advance_in_threads(chunks, advance_rows, _ROWS_PER_TASK)
