"""CTC losses with k2, for token sequences and for transcripts whose words have several pronunciations."""

import math
from collections.abc import Sequence
from functools import lru_cache

import k2
import torch
from torch import Tensor

from khumbu.fsa.arcs import FINAL_LABEL, make_fsa

Pronunciations = list[list[int]]
"""The alternative token sequences of one word."""

_OUTPUT_BEAM = 30.0
"""Paths that score this far below the best path do not affect a float32 loss or gradient."""


def make_boundary(input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
    """Return k2's `(batch, 4)` `boundary` argument, with rows `[0, 0, target_length, input_length]`."""
    zeros = torch.zeros_like(target_lengths)
    return torch.stack([zeros, zeros, target_lengths, input_lengths], 1)


def compute_ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, modified: bool
) -> Tensor:
    """Compute `(batch,)` CTC losses from `(batch, frames, V)` `log_probs` and zero-padded `(batch, tokens)` `targets`.

    This uses k2's transducer recursion, which needs no graph and is far faster than `k2.intersect_dense`. Its rows are
    the CTC states (blank, token, blank, ...), and a path visits all of them. A state is mandatory if it must consume a
    frame: each token and, unless `modified`, the blank between equal tokens. The arc into a mandatory state consumes
    that frame, the arc into any other state consumes none, and a self-loop consumes one. The column index counts only
    self-loops, so node (state, column) has consumed `column + offsets[state]` frames.
    """
    batch_size, frame_count, _ = log_probs.shape
    labels = targets.new_zeros(batch_size, 2 * targets.shape[1] + 1)
    labels[:, 1::2] = targets
    is_mandatory = labels != 0
    if not modified:
        is_mandatory[:, 2:-1:2] = targets[:, 1:] == targets[:, :-1]
    offsets = is_mandatory.cumsum(1)

    # Column c of `scores` is the frame that ends at node (state, c), and column c + 1 the frame that starts there.
    emissions = log_probs.gather(2, labels[:, None].expand(-1, frame_count, -1)).transpose(1, 2)
    frame_indices = offsets[..., None] + torch.arange(-1, frame_count, device=labels.device)
    scores = emissions.gather(2, frame_indices.clamp_(0, frame_count - 1))
    scores = scores.double()  # In float32, the gradient of a 12 s utterance has errors above 1e-4.
    entering_scores = scores[:, 1:].masked_fill(~is_mandatory[:, 1:, None], 0)
    self_loop_scores = scores[:, :, 1:]

    final_states = 2 * target_lengths
    self_loop_counts = input_lengths - offsets.gather(1, final_states[:, None])[:, 0]
    boundary = make_boundary(self_loop_counts.clamp(min=0), final_states)
    total_scores = k2.mutual_information_recursion(entering_scores, self_loop_scores, boundary)
    return (-total_scores).masked_fill(self_loop_counts < 0, math.inf).to(log_probs.dtype)


def make_dense_fsas(log_probs: Tensor, rows: Sequence[int], input_lengths: Sequence[int]) -> k2.DenseFsaVec:
    """Return a dense FSA for each of the `rows` of `(batch, frames, V)` `log_probs`.

    `k2.intersect_dense` requires `rows` to be sorted by decreasing input length.
    """
    segments = torch.tensor([[row, 0, input_lengths[row]] for row in rows], dtype=torch.int32)
    return k2.DenseFsaVec(log_probs, segments)


def _make_transcript_fsa(words: list[Pronunciations]) -> k2.Fsa:
    """Build an acceptor of the sequence `words`, with parallel paths for the pronunciations of each word."""
    arcs: list[tuple[int, int, int]] = []
    word_start = 0
    for pronunciations in words:
        last_state = word_start
        word_end = word_start + 1 + sum(len(phones) - 1 for phones in pronunciations)
        for phones in pronunciations:
            path = [word_start, *range(last_state + 1, last_state + len(phones)), word_end]
            arcs += zip(path, path[1:], phones, strict=False)
            last_state += len(phones) - 1
        word_start = word_end
    arcs.append((word_start, word_start + 1, FINAL_LABEL))
    source_states, target_states, labels = zip(*arcs, strict=True)
    return make_fsa(source_states, target_states, labels)


@lru_cache(maxsize=4)
def _get_ctc_topology(vocabulary_size: int, modified: bool) -> k2.Fsa:
    return k2.arc_sort(k2.ctc_topo(vocabulary_size - 1, modified))


def _make_training_graphs(transcripts: Sequence[list[Pronunciations]], vocabulary_size: int, modified: bool) -> k2.Fsa:
    """Build an acceptor of frame-level label sequences for each transcript, on the CPU."""
    acceptors = k2.create_fsa_vec([_make_transcript_fsa(words) for words in transcripts])
    acceptors = k2.arc_sort(k2.add_epsilon_self_loops(acceptors))
    graphs = k2.compose(_get_ctc_topology(vocabulary_size, modified), acceptors, treat_epsilons_specially=False)
    return k2.Fsa(graphs.arcs)  # Without aux_labels, which would be copied to each arc of the lattices.


def compute_graph_ctc_loss(
    log_probs: Tensor, transcripts: Sequence[list[Pronunciations]], input_lengths: Tensor, modified: bool
) -> Tensor:
    """Compute `(batch,)` CTC losses from `(batch, frames, V)` `log_probs`, marginalized over all pronunciations."""
    # The graphs are built before the first synchronization, while a GPU is still running the encoder.
    graphs = _make_training_graphs(transcripts, log_probs.shape[2], modified)
    host_lengths = input_lengths.cpu()
    order = host_lengths.argsort(descending=True)
    graphs = k2.index_fsa(graphs, order.int()).to(log_probs.device)
    dense_fsas = make_dense_fsas(log_probs, order.tolist(), host_lengths.tolist())
    lattices = k2.intersect_dense(graphs, dense_fsas, _OUTPUT_BEAM)
    total_scores = lattices.get_tot_scores(log_semiring=True, use_double_scores=True)
    return -total_scores[order.argsort()].to(log_probs.dtype)
