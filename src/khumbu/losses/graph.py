"""The forward-backward algorithm over weighted graphs in which every arc consumes one frame."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel

_NEGLIGIBLE_LOG_RATIO = -20.0
"""A term this far below another does not change their sum in float32."""
_NEGLIGIBLE_POSTERIOR = 1e-10


class TrainingGraph(NamedTuple):
    """An acceptor whose start is state 0. Weights are natural logs."""

    sources: Array
    destinations: Array
    labels: Array
    weights: Array
    final_weights: Array
    """For each state. It is -inf if the state is not final."""


@compile_kernel
def _run_forward_pass(graph: TrainingGraph, scores: Array, forward_scores: Array) -> None:
    """Fill `forward_scores`, which is `(frames + 1, states)` and initially -inf, from `(frames, labels)` `scores`."""
    forward_scores[0, 0] = 0
    for frame_index in range(len(scores)):
        current_scores = forward_scores[frame_index]
        next_scores = forward_scores[frame_index + 1]
        for arc in range(len(graph.sources)):
            source_score = current_scores[graph.sources[arc]]
            if source_score == -np.inf:
                continue
            score = source_score + graph.weights[arc] + scores[frame_index, graph.labels[arc]]
            destination = graph.destinations[arc]
            log_ratio = -abs(score - next_scores[destination])
            if not score <= next_scores[destination]:  # This also propagates NaN.
                next_scores[destination] = score
            if log_ratio > _NEGLIGIBLE_LOG_RATIO:
                next_scores[destination] += math.log1p(math.exp(log_ratio))


@compile_kernel
def _run_backward_pass(
    graph: TrainingGraph, scores: Array, forward_scores: Array, state_posteriors: Array, posteriors: Array
) -> None:
    """Add each arc's posterior to `posteriors`, which is `(frames, labels)`.

    `state_posteriors` is `(frames + 1, states)`, and initially zero except for its last row. A state's posterior is
    divided among its incoming arcs in proportion to their forward scores.
    """
    for frame_index in range(len(scores) - 1, -1, -1):
        for arc in range(len(graph.sources)):
            destination = graph.destinations[arc]
            destination_posterior = state_posteriors[frame_index + 1, destination]
            if destination_posterior < _NEGLIGIBLE_POSTERIOR:
                continue
            source = graph.sources[arc]
            label = graph.labels[arc]
            score = forward_scores[frame_index, source] + graph.weights[arc] + scores[frame_index, label]
            arc_posterior = destination_posterior * math.exp(score - forward_scores[frame_index + 1, destination])
            state_posteriors[frame_index, source] += arc_posterior
            posteriors[frame_index, label] += arc_posterior


def _run_forward_backward(graph: TrainingGraph, scores: Array, posteriors: Array) -> float:
    """Write the posteriors of `(frames, labels)` `scores` to `posteriors`, and return the total score."""
    forward_scores = np.full((len(scores) + 1, len(graph.final_weights)), -np.inf)
    _run_forward_pass(graph, scores, forward_scores)
    final_scores = forward_scores[-1] + graph.final_weights
    total_score = float(np.logaddexp.reduce(final_scores))
    if math.isfinite(total_score):
        state_posteriors = np.zeros_like(forward_scores)
        state_posteriors[-1] = np.exp(final_scores - total_score)
        _run_backward_pass(graph, scores, forward_scores, state_posteriors, posteriors)
    return total_score


def compute_graph_posteriors(scores: Tensor, lengths: Tensor, graphs: Sequence[TrainingGraph]) -> tuple[Tensor, Tensor]:
    """Return the `(batch,)` log-sum over each graph's paths, and the `(batch, frames, labels)` label posteriors."""
    host_scores = scores.detach().float().cpu().contiguous().numpy()
    posteriors = np.zeros_like(host_scores)
    total_scores = [
        _run_forward_backward(graph, host_scores[row, :length], posteriors[row])
        for row, (length, graph) in enumerate(zip(lengths.tolist(), graphs, strict=True))
    ]
    return torch.tensor(total_scores, device=scores.device), torch.from_numpy(posteriors).to(scores.device)
