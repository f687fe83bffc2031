"""Transducer beam search with at most one token per frame. The networks run once per frame for the entire batch."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel
from khumbu.lm.id_table import IdTable, get_or_add_id, make_id_table
from khumbu.models.transducer import Transducer
from khumbu.search.beam import BeamSearch, BeamSearchOptions
from khumbu.search.beam_kernels import advance_frame
from khumbu.search.beam_state import BeamParameters, BeamState
from khumbu.search.lexicon import LexiconScorer
from khumbu.search.lexicon_kernels import LexiconState
from khumbu.search.scorers import FusionScorers
from khumbu.search.word_lattice import reserve_lattice_frames
from khumbu.text.tokenizer import Tokenizer

_MAX_CACHED_CONTEXTS = 1 << 15
_MAX_TABLE_ELEMENTS = 1 << 28
"""1 GB in float32. A vocabulary of 500 tokens with `context_size` 2 and `joiner_dim` 512 needs half of that."""
_TABLE_BATCH_SIZE = 1 << 15
_MIN_HYPOTHESES_PER_THREAD = 256


class ContextPredictor:
    """Computes the projected predictor output, which is the joiner's input, for encoded contexts.

    A context is encoded as an integer in base `context_radix`, whose digits are its token ids plus 1.
    """

    def __init__(self, head: Transducer) -> None:
        self._head = head
        self.context_radix = head.output.out_features + 1
        self.context_count = self.context_radix**head.context_size
        self._device = head.output.weight.device
        exponents = torch.arange(head.context_size - 1, -1, -1)
        self._radix_powers = (self.context_radix**exponents).to(self._device, non_blocking=True)
        self.output_table: Tensor | None = None

    def compute_outputs(self, contexts: Tensor) -> Tensor:
        """Return the `(batch, joiner_dim)` outputs for `(batch,)` encoded `contexts`."""
        if self.output_table is not None:
            return self.output_table.index_select(0, contexts)
        tokens = torch.div(contexts[:, None], self._radix_powers, rounding_mode="floor") % self.context_radix - 1
        return self._head.from_predictor(self._head.run_predictor(tokens))

    @torch.no_grad()
    def precompute_table(self) -> None:
        """Fill `output_table` with the output for every context, unless it would exceed `_MAX_TABLE_ELEMENTS`.

        On a GPU, this is faster than running the predictor at every frame.
        """
        if self.context_count * self._head.output.in_features <= _MAX_TABLE_ELEMENTS:
            contexts = torch.arange(self.context_count, device=self._device)
            self.output_table = torch.cat([self.compute_outputs(batch) for batch in contexts.split(_TABLE_BATCH_SIZE)])


@compile_kernel
def _gather_joiner_indices(
    state: BeamState, frame_offsets: Array, step: int, joiner_indices: Array, hypothesis_offsets: Array
) -> int:
    """List the hypotheses of all utterances whose chunk has more than `step` frames, and return their number.

    Writes each hypothesis's frame index and context to a row of `joiner_indices`, which is `(max_hypotheses, 2)`, and
    each utterance's first row to `hypothesis_offsets`.
    """
    hypothesis_count = 0
    for row in range(len(frame_offsets) - 1):
        hypothesis_offsets[row] = hypothesis_count
        if frame_offsets[row] + step < frame_offsets[row + 1]:
            for hypothesis in state.hypotheses[row, : state.hypothesis_counts[row]]:
                joiner_indices[hypothesis_count, 0] = frame_offsets[row] + step
                joiner_indices[hypothesis_count, 1] = hypothesis.context
                hypothesis_count += 1
    return hypothesis_count


@compile_kernel
def _replace_contexts_with_ids(context_ids: IdTable, joiner_indices: Array) -> None:
    """Replace each context in `joiner_indices[:, 1]` with its id in the hash table, adding new contexts to it."""
    for index in range(len(joiner_indices)):
        joiner_indices[index, 1] = get_or_add_id(context_ids, joiner_indices[index, 1])


@compile_kernel
def _advance_rows(
    state: BeamState,
    frame_offsets: Array,
    step: int,
    log_probs: Array,
    hypothesis_offsets: Array,
    parameters: BeamParameters,
    scorers: FusionScorers | None,
    lexicon: LexiconState | None,
    row_stride: int,
    first_row: int,
) -> None:
    """Run frame `step` of prefix beam search for the utterances `first_row`, `first_row + row_stride` and so on."""
    for row in range(first_row, len(frame_offsets) - 1, row_stride):
        if frame_offsets[row] + step < frame_offsets[row + 1]:
            advance_frame(state, row, log_probs, hypothesis_offsets[row], parameters, scorers, lexicon)


class TransducerBeamSearch(BeamSearch):
    """Transducer beam search. The predictor and joiner run on the model's device, and the beam update on the CPU."""

    def __init__(
        self,
        head: Transducer,
        tokenizer: Tokenizer,
        batch_size: int,
        options: BeamSearchOptions,
        scorers: FusionScorers | LexiconScorer | None = None,
    ) -> None:
        super().__init__(tokenizer, batch_size, options, scorers, head.context_size)
        self.head = head
        self._device = head.output.weight.device
        self._is_cuda = self._device.type == "cuda"
        max_hypotheses = batch_size * self.beam_size
        self._joiner_indices = torch.empty(max_hypotheses, 2, dtype=torch.int64, pin_memory=self._is_cuda)
        self._hypothesis_offsets = np.empty(batch_size, np.int64)
        self._predictor = ContextPredictor(head)
        if self._is_cuda:
            self._predictor.precompute_table()
            self._host_log_probs = torch.empty(max_hypotheses, len(tokenizer), pin_memory=True)
        if self._predictor.output_table is None:  # The predictor is stateless, so its output is cached by context.
            cache_capacity = min(self.beam_parameters.context_count, _MAX_CACHED_CONTEXTS) + max_hypotheses
            self._context_ids = make_id_table(cache_capacity)
            self._predictor_cache = head.output.weight.new_empty(len(self._context_ids.keys), head.output.in_features)

    def _update_predictor_cache(self, joiner_indices: Array) -> Tensor:
        """Cache the outputs for the contexts in `joiner_indices[:, 1]`, and return the cache.

        Each context is replaced, in place, with its row index in the cache.
        """
        context_ids = self._context_ids
        if context_ids.key_count[0] > _MAX_CACHED_CONTEXTS:
            context_ids.slots[:] = 0
            context_ids.key_count[0] = 0
        cached_count = context_ids.key_count[0]
        _replace_contexts_with_ids(context_ids, joiner_indices)
        new_contexts = context_ids.keys[cached_count : context_ids.key_count[0]]
        if len(new_contexts):
            predictor_out = self._predictor.compute_outputs(torch.from_numpy(new_contexts).to(self._device))
            self._predictor_cache[cached_count : cached_count + len(new_contexts)] = predictor_out
        return self._predictor_cache

    def _compute_log_probs(self, encoder_out: Tensor, joiner_indices: Tensor) -> Array:
        """Run the joiner, and return `(hypotheses, vocabulary_size)` log-probabilities in host memory.

        `joiner_indices` is `(hypotheses, 2)`: each hypothesis's row in `encoder_out`, and its context.
        """
        predictor_out = self._predictor.output_table
        if predictor_out is None:
            predictor_out = self._update_predictor_cache(joiner_indices.numpy())
        joiner_indices = joiner_indices.to(self._device, non_blocking=True)
        logits = self.head.run_joiner(
            encoder_out.index_select(0, joiner_indices[:, 0]), predictor_out.index_select(0, joiner_indices[:, 1])
        )
        log_probs = logits.float().log_softmax(-1)
        if self._is_cuda:
            log_probs = self._host_log_probs[: len(joiner_indices)].copy_(log_probs)
        return log_probs.numpy()

    @torch.no_grad()
    def advance(self, chunks: Sequence[Tensor]) -> None:
        """Consume `(frames, joiner_dim)` projected encoder output for each utterance."""
        frame_offsets = self._reserve_emissions(chunks)
        encoder_out = torch.cat(list(chunks))
        # On a CPU the joiner dominates the run time, and search threads would compete with its intra-op threads.
        max_threads = torch.get_num_threads() if self._is_cuda else 1
        with ThreadPoolExecutor(max_threads) as pool:
            for step in range(max(map(len, chunks))):
                if self.lexicon is not None and not reserve_lattice_frames(self.beam_state, self.beam_size):
                    self._grow_emissions()
                hypothesis_count = _gather_joiner_indices(
                    self.beam_state, frame_offsets, step, self._joiner_indices.numpy(), self._hypothesis_offsets
                )
                log_probs = self._compute_log_probs(encoder_out, self._joiner_indices[:hypothesis_count])
                thread_count = max(1, min(max_threads, hypothesis_count // _MIN_HYPOTHESES_PER_THREAD))
                advance_rows = partial(
                    _advance_rows,
                    self.beam_state,
                    frame_offsets,
                    step,
                    log_probs,
                    self._hypothesis_offsets,
                    self.beam_parameters,
                    self.scorers,
                    self.lexicon,
                    thread_count,
                )
                if thread_count > 1:
                    list(pool.map(advance_rows, range(thread_count)))
                else:
                    advance_rows(0)
