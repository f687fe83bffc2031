"""Lattice generation with k2: CTC decoding with an HLG graph, and transducer fast beam search (arXiv 2211.00484)."""

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import k2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from khumbu.base.batching import batch_by_length
from khumbu.config.recipe import DecodeConfig
from khumbu.fsa.arcs import FINAL_LABEL, load_fsa
from khumbu.fsa.ctc import make_dense_fsas
from khumbu.search.lattice import Lattice
from khumbu.text.tokenizer import Tokenizer, read_symbol_table

log = logging.getLogger(__name__)

MAX_BATCH_FRAMES = 10_000
_MIN_ACTIVE_STATES = 30
_MAX_BEAM_SCALE = 16
"""If an HLG search finds no path, it is retried with the search beam and `max_states` scaled by up to this factor."""

# These three values are icefall's settings.
_SEARCH_BEAM = 20.0
_FAST_BEAM_MAX_STATES = 64
_FAST_BEAM_MAX_CONTEXTS = 8

_EMPTY_LATTICE = Lattice(
    source_states=np.zeros(0, np.int32),
    target_states=np.zeros(0, np.int32),
    tokens=np.zeros(0, np.int32),
    scores=np.zeros(0, np.float32),
    graph_scores=np.zeros(0, np.float32),
    outputs=np.zeros(0, np.int32),
    output_offsets=np.zeros(1, np.int32),
)

JoinerFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps `(rows, joiner_dim)` encoder frames and `(rows, context_size)` tokens to `(rows, V)` log-probabilities."""


def _convert_to_lattices(fsas: k2.Fsa, token_labels: Tensor, word_labels: k2.RaggedTensor | None) -> list[Lattice]:
    """Convert an FsaVec with per-arc labels to one `Lattice` per FSA. Without `word_labels`, outputs are tokens."""
    arcs = fsas.arcs.values().cpu().numpy()
    tokens = token_labels.clamp(min=0).cpu().numpy()
    scores = fsas.scores.cpu().numpy()
    # A final arc consumes no frame, so it has no acoustic score. Whether it keeps the graph score varies by k2 version.
    graph_scores = torch.where(fsas.labels == FINAL_LABEL, fsas.scores, fsas.graph_scores).cpu().numpy()
    if word_labels is None:
        outputs = tokens[tokens > 0]
        output_offsets = np.cumsum(np.append(0, tokens > 0), dtype=np.int32)
    else:
        word_labels = word_labels.remove_values_leq(0)
        outputs = word_labels.values.cpu().numpy()
        output_offsets = word_labels.shape.row_splits(1).cpu().numpy()
    arc_offsets = fsas.arcs.row_splits(2)[fsas.arcs.row_splits(1).long()].tolist()
    return [
        Lattice(
            source_states=arcs[start:end, 0].copy(),
            target_states=arcs[start:end, 1].copy(),
            tokens=tokens[start:end].copy(),
            scores=scores[start:end].copy(),
            graph_scores=graph_scores[start:end].copy(),
            outputs=outputs,
            output_offsets=output_offsets[start : end + 1],
        )
        for start, end in pairwise(arc_offsets)
    ]


def _decode_in_batches(
    decode_batch: Callable[[list[Tensor]], list[Lattice]], inputs: Sequence[Tensor]
) -> list[Lattice]:
    """Apply `decode_batch` to batches of at most `MAX_BATCH_FRAMES` padded frames, each sorted by decreasing length.

    A batch on which k2 fails, as it does when out of memory, is retried in halves. Empty inputs get an empty lattice.
    """
    lattices = [_EMPTY_LATTICE] * len(inputs)
    frame_counts = [len(utterance) for utterance in inputs]
    pending_batches = [indices.tolist() for indices in batch_by_length(frame_counts, MAX_BATCH_FRAMES)]
    while pending_batches:
        indices = [index for index in pending_batches.pop() if frame_counts[index]]
        if not indices:
            continue
        try:
            batch_lattices = decode_batch([inputs[index] for index in indices])
        except (RuntimeError, MemoryError) as error:
            if len(indices) == 1:
                raise
            log.debug("Splitting a batch of %d utterances after an error: %s", len(indices), error)
            midpoint = len(indices) // 2
            pending_batches += [indices[:midpoint], indices[midpoint:]]
            continue
        for index, lattice in zip(indices, batch_lattices, strict=True):
            lattices[index] = lattice
    return lattices


class DecodingGraph:
    """A decoding graph on `device`, which generates lattices. `output_strings` maps their output labels to text.

    `graph_directory` is the output of `build_decoding_graph`. If it is None, the graph accepts any token sequence.
    """

    def __init__(
        self, graph_directory: Path | None, tokenizer: Tokenizer, device: torch.device, config: DecodeConfig
    ) -> None:
        self.config = config
        self.vocabulary_size = len(tokenizer)
        if graph_directory:
            self.fsa = load_fsa(graph_directory / "graph.npz").to(device)
        else:
            self.fsa = k2.trivial_graph(self.vocabulary_size - 1).to(device)
        self._unweighted_scores = self.fsa.scores.clone()
        words = None
        if graph_directory and hasattr(self.fsa, "tokens"):  # Only HLG has this attribute.
            words = read_symbol_table(graph_directory / "words.txt")
        self.output_strings = [f" {word}" for word in words] if words else tokenizer.token_texts

    def _apply_lm_weight(self, lm_weight: float) -> None:
        self.fsa.scores = self._unweighted_scores * lm_weight
        self.fsa.graph_scores = self._unweighted_scores * lm_weight

    def generate_ctc_lattices(
        self, log_probs: Sequence[Tensor], lm_weight: float, blank_penalty: float
    ) -> list[Lattice]:
        """Intersect each utterance's `(frames, V)` CTC `log_probs` with the HLG graph, with pruning."""
        self._apply_lm_weight(lm_weight)

        def decode_batch(batch: list[Tensor], beam_scale: int = 1) -> list[Lattice]:
            padded_log_probs = pad_sequence(batch, batch_first=True)
            padded_log_probs[..., 0] -= blank_penalty
            frame_counts = [len(utterance) for utterance in batch]
            dense_fsas = make_dense_fsas(padded_log_probs, range(len(batch)), frame_counts)
            search_beam = _SEARCH_BEAM * beam_scale
            max_active_states = self.config.max_states * beam_scale
            fsas = k2.intersect_dense_pruned(
                self.fsa, dense_fsas, search_beam, self.config.lattice_beam, _MIN_ACTIVE_STATES, max_active_states
            )
            lattices = _convert_to_lattices(fsas, fsas.tokens, fsas.aux_labels)
            # If the audio ends inside a word, pruning can remove every path that ends at a word boundary.
            failed_indices = [index for index, lattice in enumerate(lattices) if not len(lattice.source_states)]
            if failed_indices and beam_scale < _MAX_BEAM_SCALE:
                retried_lattices = decode_batch([batch[index] for index in failed_indices], 4 * beam_scale)
                for index, lattice in zip(failed_indices, retried_lattices, strict=True):
                    lattices[index] = lattice
            elif failed_indices:
                log.warning("HLG has no path for %d utterances, so their hypotheses are empty.", len(failed_indices))
            return lattices

        return _decode_in_batches(decode_batch, log_probs)

    def generate_transducer_lattices(
        self, encoder_outputs: Sequence[Tensor], run_joiner: JoinerFunction, context_size: int, lm_weight: float
    ) -> list[Lattice]:
        """Run k2's fast beam search on each utterance's `(frames, joiner_dim)` projected encoder output."""
        self._apply_lm_weight(lm_weight)
        decoding_config = k2.RnntDecodingConfig(
            self.vocabulary_size, context_size, _SEARCH_BEAM, _FAST_BEAM_MAX_STATES, _FAST_BEAM_MAX_CONTEXTS
        )

        def decode_batch(batch: list[Tensor]) -> list[Lattice]:
            # k2 uses an utterance's last frame for the arc to the final state, which would drop a token emitted at
            # that frame. So each utterance gets one extra frame, which is blank with probability 1.
            encoder_out = functional.pad(pad_sequence(batch, batch_first=True), (0, 0, 0, 1))
            frame_counts = torch.tensor([len(utterance) for utterance in batch], device=encoder_out.device)
            padding_log_probs = functional.pad(encoder_out.new_zeros(1), (0, self.vocabulary_size - 1), value=-1e4)
            streams = k2.RnntDecodingStreams([k2.RnntDecodingStream(self.fsa) for _ in batch], decoding_config)
            for frame_index in range(encoder_out.shape[1]):
                context_shape, contexts = streams.get_contexts()
                rows = context_shape.row_ids(1).long()
                log_probs = run_joiner(encoder_out[rows, frame_index], contexts.long())
                has_frame = frame_index < frame_counts[rows]
                streams.advance(torch.where(has_frame[:, None], log_probs, padding_log_probs))
            streams.terminate_and_flush_to_streams()
            fsas = streams.format_output((frame_counts + 1).tolist(), allow_partial=True)
            fsas = k2.connect(fsas)
            fsas = k2.top_sort(fsas)
            return _convert_to_lattices(fsas, fsas.labels, None)

        return _decode_in_batches(decode_batch, encoder_outputs)
