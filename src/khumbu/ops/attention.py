"""Attention weights with relative position scores, fused with the masking and the softmax."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_parallel_kernel, compile_vector_kernel
from khumbu.ops.cpu import launch_kernel
from khumbu.ops.dispatch import allocate_like, is_compiling, register_operator, select_backend
from khumbu.ops.scalar import ONE, ZERO, cast_to_array_dtype, compute_min_max, exp, load_float32

MAX_ABS_SCORE = 25.0
"""The gradient penalty applies to attention scores whose magnitude exceeds this value."""
_MASKED_SCORE = -1000.0


@compile_vector_kernel
def _compute_head_softmax(
    weights: Array, position_queries: Array, position_table: Array, key_starts: Array, key_ends: Array,
    workspace: Array, log_normalizers: Array,
) -> None:  # fmt: skip
    """Add the position scores to one head's content scores, and apply a masked softmax in place.

    `weights` is `(frames, frames)`, and contains the content scores on entry. `log_normalizers` receives the
    log-sum-exp of each row. `workspace` is a float32 buffer for one row.
    """
    frame_count = len(weights)
    for query in range(frame_count):
        weight_row = weights[query, key_starts[query] : key_ends[query]]
        scores = workspace[: key_ends[query] - key_starts[query]]
        for key in range(len(scores)):
            scores[key] = load_float32(weight_row[key])
        for dim in range(len(position_table)):
            position_query = position_queries[query, dim]
            position_keys = position_table[dim, frame_count - 1 - query + key_starts[query] :]
            for key in range(len(scores)):
                scores[key] += position_query * position_keys[key]

        max_score = compute_min_max(scores)[1]
        exp_sum = ZERO
        for key in range(len(scores)):
            scores[key] = exp(scores[key] - max_score)
            exp_sum += scores[key]
        scale = ONE / exp_sum
        for key in range(len(scores)):
            weight_row[key] = cast_to_array_dtype(weight_row, scores[key] * scale)
        weights[query, : key_starts[query]] = 0
        weights[query, key_ends[query] :] = 0
        log_normalizers[query] = max_score + math.log(exp_sum)


@compile_parallel_kernel
def _compute_batch_softmax(
    weights: Array, position_queries: Array, position_table: Array, key_starts: Array, key_ends: Array,
    workspace: Array, log_normalizers: Array,
) -> None:  # fmt: skip
    """Run `_compute_head_softmax` on each matrix of `weights`, which is `(batch * heads, frames, frames)`."""
    head_count = len(position_table)
    for matrix in prange(len(weights)):
        utterance = np.int64(matrix) // head_count
        head = np.int64(matrix) % head_count
        _compute_head_softmax(
            weights[matrix], position_queries[matrix], position_table[head], key_starts[utterance],
            key_ends[utterance], workspace[matrix], log_normalizers[matrix],
        )  # fmt: skip


@compile_vector_kernel
def _compute_head_grads(
    weights: Array, position_queries: Array, position_table: Array, key_starts: Array, key_ends: Array,
    log_normalizers: Array, penalty: Any, weight_grad: Array, first_head_grad: Array, workspace: Array,
    score_grad: Array, position_query_grad: Array, table_grad: Array,
) -> None:  # fmt: skip
    """Backpropagate through one head's softmax and position scores, and add the score penalty.

    `first_head_grad` is added to `weight_grad`, unless it is empty. The kernel overwrites `score_grad` and
    `position_query_grad`, and accumulates into `table_grad`.
    """
    frame_count = len(weights)
    for query in range(frame_count):
        start = key_starts[query]
        end = key_ends[query]
        weight_row = weights[query, start:end]
        weight_grad_row = weight_grad[query, start:end]
        grad_buffer = workspace[: end - start]
        score_grad_row = score_grad[query, start:end]
        for key in range(len(grad_buffer)):
            grad_buffer[key] = load_float32(weight_grad_row[key])
        if len(first_head_grad):
            first_head_grad_row = first_head_grad[query, start:end]
            for key in range(len(grad_buffer)):
                grad_buffer[key] += load_float32(first_head_grad_row[key])
        mean_grad = ZERO
        for key in range(len(grad_buffer)):
            mean_grad += grad_buffer[key] * load_float32(weight_row[key])

        # The scores were not saved, so the score limits are converted to limits on the weights.
        max_weight = np.float32(math.exp(MAX_ABS_SCORE - log_normalizers[query]))
        min_weight = np.float32(math.exp(-MAX_ABS_SCORE - log_normalizers[query]))
        for key in range(len(grad_buffer)):
            weight = load_float32(weight_row[key])
            softmax_grad = weight * (grad_buffer[key] - mean_grad)
            if weight > max_weight:
                penalty_grad = penalty
            elif weight <= min_weight:
                penalty_grad = -penalty
            else:
                penalty_grad = ZERO
            grad_buffer[key] = softmax_grad + penalty_grad
            score_grad_row[key] = cast_to_array_dtype(score_grad_row, grad_buffer[key])
        score_grad[query, :start] = 0
        score_grad[query, end:] = 0

        first_column = frame_count - 1 - query + start
        for dim in range(len(position_table)):
            position_query = position_queries[query, dim]
            dot_product = ZERO
            position_keys = position_table[dim, first_column:]
            position_key_grad = table_grad[dim, first_column:]
            for key in range(len(grad_buffer)):
                dot_product += grad_buffer[key] * position_keys[key]
                position_key_grad[key] += grad_buffer[key] * position_query
            position_query_grad[query, dim] = dot_product


@compile_parallel_kernel
def _compute_batch_grads(
    weights: Array, position_queries: Array, position_table: Array, key_starts: Array, key_ends: Array,
    log_normalizers: Array, penalty: Any, weight_grad: Array, first_head_grad: Array, workspace: Array,
    score_grad: Array, position_query_grad: Array, table_grad: Array,
) -> None:  # fmt: skip
    """Run `_compute_head_grads` on each matrix of `weights`, which is `(batch * heads, frames, frames)`."""
    head_count = len(position_table)
    for matrix in prange(len(weights)):
        utterance = np.int64(matrix) // head_count
        head = np.int64(matrix) % head_count
        first_head_row_count = len(key_starts[utterance]) if head == 0 else 0
        _compute_head_grads(
            weights[matrix], position_queries[matrix], position_table[head], key_starts[utterance],
            key_ends[utterance], log_normalizers[matrix], penalty, weight_grad[matrix],
            first_head_grad[utterance, :first_head_row_count], workspace[matrix], score_grad[matrix],
            position_query_grad[matrix], table_grad[matrix],
        )  # fmt: skip


def _allocate_weights(
    queries: Tensor, keys: Tensor, position_queries: Tensor, position_table: Tensor, *_: Tensor
) -> tuple[Tensor, Tensor]:
    weights = queries.new_empty(*queries.shape[:3], keys.shape[2])
    log_normalizers = position_table.new_empty(queries.shape[:3])
    return weights, log_normalizers


@register_operator(_allocate_weights)
def _compute_attention_weights(
    queries: Tensor, keys: Tensor, position_queries: Tensor, position_table: Tensor, key_starts: Tensor,
    key_ends: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the weights `(batch, heads, queries, keys)` and the scores' log-sum-exp `(batch, heads, queries)`."""
    if select_backend(queries) == "triton":
        from khumbu.ops.gpu.attention import compute_attention_weights

        return compute_attention_weights(queries, keys, position_queries, position_table, key_starts, key_ends)
    weights = queries @ keys.transpose(2, 3)
    log_normalizers = position_table.new_empty(weights.shape[:3])
    workspace = torch.empty_like(log_normalizers).flatten(0, 1)
    launch_kernel(
        _compute_batch_softmax, weights.flatten(0, 1), position_queries.float().flatten(0, 1), position_table,
        key_starts, key_ends, workspace, log_normalizers.flatten(0, 1),
    )  # fmt: skip
    return weights, log_normalizers


def _allocate_grads(
    weights: Tensor, position_queries: Tensor, position_table: Tensor, *_: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    score_grad = allocate_like(weights)
    position_query_grad = position_table.new_empty(position_queries.shape)
    table_grad = position_table.new_empty(weights.shape[0], *position_table.shape)
    return score_grad, position_query_grad, table_grad


@register_operator(_allocate_grads)
def _compute_attention_grads(
    weights: Tensor, position_queries: Tensor, position_table: Tensor, key_starts: Tensor, key_ends: Tensor,
    log_normalizers: Tensor, penalty: Tensor, weight_grad: Tensor, first_head_grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the gradients of the scores, of `position_queries` and, per utterance, of `position_table`."""
    if select_backend(weights) == "triton":
        from khumbu.ops.gpu.attention import compute_attention_grads

        return compute_attention_grads(
            weights, position_queries, position_table, key_starts, key_ends, log_normalizers, penalty, weight_grad,
            first_head_grad, MAX_ABS_SCORE,
        )  # fmt: skip
    score_grad, position_query_grad, table_grad = _allocate_grads(weights, position_queries, position_table)
    table_grad.zero_()
    workspace = torch.empty_like(log_normalizers).flatten(0, 1)
    launch_kernel(
        _compute_batch_grads, weights.flatten(0, 1), position_queries.float().flatten(0, 1), position_table,
        key_starts, key_ends, log_normalizers.flatten(0, 1), np.float32(penalty.item()), weight_grad.flatten(0, 1),
        first_head_grad, workspace, score_grad.flatten(0, 1), position_query_grad.flatten(0, 1),
        table_grad.flatten(0, 1),
    )  # fmt: skip
    return score_grad, position_query_grad, table_grad


class _AttentionWeightsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, position_queries: Tensor, position_table: Tensor, key_starts: Tensor,
        key_ends: Tensor, penalty: Tensor,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        weights, log_normalizers = _compute_attention_weights(
            queries, keys, position_queries, position_table, key_starts, key_ends
        )
        ctx.save_for_backward(
            queries, keys, weights, position_queries, position_table, key_starts, key_ends, log_normalizers, penalty
        )
        # torch.compile rejects outputs that alias each other.
        first_head_weights = weights[:, 0].clone() if is_compiling() else weights.detach()[:, 0]
        return weights, first_head_weights

    @staticmethod
    def backward(ctx: Any, weight_grad: Tensor, first_head_grad: Tensor) -> Any:
        queries, keys, weights, position_queries, position_table, key_starts, key_ends, log_normalizers, penalty = (
            ctx.saved_tensors
        )
        score_grad, position_query_grad, table_grad = _compute_attention_grads(
            weights, position_queries, position_table, key_starts, key_ends, log_normalizers, penalty, weight_grad,
            first_head_grad,
        )  # fmt: skip
        query_grad = score_grad @ keys
        key_grad = score_grad.transpose(2, 3) @ queries
        position_query_grad = position_query_grad.to(position_queries.dtype)
        return query_grad, key_grad, position_query_grad, table_grad.sum(0), None, None, None


def _compute_reference_weights(
    queries: Tensor, keys: Tensor, position_queries: Tensor, position_table: Tensor, key_starts: Tensor,
    key_ends: Tensor, penalty: Tensor,
) -> Tensor:  # fmt: skip
    """Compute the weights of `compute_relative_attention` with PyTorch operations only."""
    batch_size, head_count, query_count, _ = queries.shape
    key_count = keys.shape[2]
    offset_count = position_table.shape[2]

    # Relative shift: the position score of query i and key j is in column j - i + query_count - 1. Reading the padded
    # rows with a stride of one element less moves it to column j.
    position_scores = (position_queries @ functional.pad(position_table, (0, 1))).flatten(2)
    position_scores = position_scores[..., query_count - 1 : query_count - 1 + query_count * offset_count]
    shifted_shape = (batch_size, head_count, query_count, offset_count)
    scores = queries @ keys.transpose(2, 3) + position_scores.reshape(shifted_shape)[..., :key_count]

    key_indices = torch.arange(key_count, device=scores.device)
    scores = scores.masked_fill(
        (key_indices < key_starts[:, None, :, None]) | (key_indices >= key_ends[:, None, :, None]), _MASKED_SCORE
    )
    if scores.requires_grad:
        excess_sign = (scores > MAX_ABS_SCORE).to(torch.int8) - (scores < -MAX_ABS_SCORE).to(torch.int8)
        scores.register_hook(lambda grad: grad + (excess_sign * penalty).to(grad.dtype))
    return scores.softmax(-1, dtype=scores.dtype)


def compute_relative_attention(
    queries: Tensor, keys: Tensor, position_queries: Tensor, position_table: Tensor, key_starts: Tensor,
    key_ends: Tensor, penalty: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Compute softmax attention weights from content scores and relative position scores.

    The score of query i and key j is
    `queries[i] . keys[j] + position_queries[i] . position_table[:, j - i + query_count - 1]`.

    Args:
        queries: `(batch, heads, query_count, dim)`.
        keys: `(batch, heads, key_count, dim)`. In streaming, `key_count` includes the cached left context. Otherwise
            it equals `query_count`.
        position_queries: `(batch, heads, query_count, position_dim)`.
        position_table: `(heads, position_dim, query_count + key_count - 1)`, with one column per relative offset.
        key_starts: `(batch, query_count)`, the index of the first key that each query attends to.
        key_ends: `(batch, query_count)`, the exclusive end of that key range, which must not be empty.
        penalty: A scalar that is added to the gradient of the magnitude of each score beyond `MAX_ABS_SCORE`.

    Returns:
        The weights `(batch, heads, query_count, key_count)`, and the first head's `(batch, query_count, key_count)`.
    """
    backend = select_backend(queries)
    # The Numba kernels support only square score matrices.
    if backend == "torch" or (backend == "numba" and keys.shape[2] != queries.shape[2]):
        weights = _compute_reference_weights(
            queries, keys, position_queries, position_table, key_starts, key_ends, penalty
        )
        return weights, weights[:, 0]
    return _AttentionWeightsFunction.apply(
        queries, keys, position_queries, position_table.float(), key_starts, key_ends, penalty
    )
