"""Triton kernels for attention weights with relative position scores.

The scores stay in registers. An online softmax (arXiv 1805.02867) computes each row's normalizer, and a second pass
recomputes the scores and stores the weights. `khumbu.ops.attention.compute_relative_attention` documents the inputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_QUERIES = 32
_BACKWARD_BLOCK_QUERIES = 16
_BLOCK_KEYS = 64
_MASKED_SCORE = tl.constexpr(-1e30)


@triton.jit
def _compute_scores(
    query_tile: tl.tensor, keys: tl.tensor, position_rows: tl.tensor, table_rows: tl.tensor, key: tl.tensor,
    is_visible: tl.tensor, is_query: tl.tensor, key_count: int, key_stride: int, offset_count: int,
    DIM: tl.constexpr, POSITION_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the masked sum of content and position scores for the queries in `query_tile` and the indices in `key`.

    For each query, `position_rows` points to its position query, and `table_rows` to the table column of key 0.
    """
    dim = tl.arange(0, BLOCK_DIM)[:, None]
    key_tile = tl.load(keys + key * key_stride + dim, mask=(key < key_count) & (dim < DIM), other=0)
    scores = tl.dot(query_tile, key_tile, input_precision="ieee")
    for position_dim in tl.static_range(POSITION_DIM):
        position_query = tl.load(position_rows + position_dim, mask=is_query, other=0).to(tl.float32)
        position_key = tl.load(table_rows + position_dim * offset_count + key, mask=is_visible, other=0)
        scores += position_query * position_key
    return tl.where(is_visible, scores, _MASKED_SCORE)


@triton.jit(do_not_specialize=["query_count", "offset_count"])
def compute_weights_kernel(
    queries: tl.tensor, keys: tl.tensor, position_queries: tl.tensor, position_table: tl.tensor, key_starts: tl.tensor,
    key_ends: tl.tensor, weights: tl.tensor, log_normalizers: tl.tensor, query_count: int, key_count: int,
    offset_count: int, query_stride: int, key_stride: int,
    HEAD_COUNT: tl.constexpr, DIM: tl.constexpr, POSITION_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the weights and log normalizers of `BLOCK_QUERIES` queries of one head, by two-pass online softmax."""
    matrix = tl.program_id(0).to(tl.int64)
    utterance = matrix // HEAD_COUNT
    head = matrix % HEAD_COUNT
    query = (tl.program_id(1) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES))[:, None]
    is_query = query < query_count
    frame = utterance * query_count + query
    key_start = tl.load(key_starts + frame, mask=is_query, other=0).to(tl.int32)
    key_end = tl.load(key_ends + frame, mask=is_query, other=0).to(tl.int32)
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    query_tile = tl.load(queries + frame * query_stride + head * DIM + dim, mask=is_query & (dim < DIM), other=0)
    keys += utterance * key_count * key_stride + head * DIM
    position_rows = position_queries + (frame * HEAD_COUNT + head) * POSITION_DIM
    table_rows = position_table + head * POSITION_DIM * offset_count + (query_count - 1 - query)

    max_score = tl.full((BLOCK_QUERIES, 1), _MASKED_SCORE, tl.float32)
    exp_sum = tl.zeros((BLOCK_QUERIES, 1), tl.float32)
    for first_key in range(0, key_count, BLOCK_KEYS):
        key = first_key + tl.arange(0, BLOCK_KEYS)[None, :]
        is_visible = (key >= key_start) & (key < key_end)
        scores = _compute_scores(
            query_tile, keys, position_rows, table_rows, key, is_visible, is_query,
            key_count, key_stride, offset_count, DIM, POSITION_DIM, BLOCK_DIM,
        )  # fmt: skip
        new_max_score = tl.maximum(max_score, tl.max(scores, 1, keep_dims=True))
        exp_sum *= tl.exp(max_score - new_max_score)
        exp_sum += tl.sum(tl.exp(scores - new_max_score), 1, keep_dims=True)
        max_score = new_max_score
    row = matrix * query_count + query
    tl.store(log_normalizers + row, max_score + tl.log(exp_sum), mask=is_query)

    scale = 1 / exp_sum
    for first_key in range(0, key_count, BLOCK_KEYS):
        key = first_key + tl.arange(0, BLOCK_KEYS)[None, :]
        is_visible = (key >= key_start) & (key < key_end)
        scores = _compute_scores(
            query_tile, keys, position_rows, table_rows, key, is_visible, is_query,
            key_count, key_stride, offset_count, DIM, POSITION_DIM, BLOCK_DIM,
        )  # fmt: skip
        tl.store(weights + row * key_count + key, tl.exp(scores - max_score) * scale, mask=is_query & (key < key_count))


@triton.jit
def _load_weight_grads(
    grad_rows: tl.tensor, first_head_rows: tl.tensor, key: tl.tensor, mask: tl.tensor, first_head_key_count: tl.tensor
) -> tl.tensor:
    """Load a tile of the weight gradient, and add the first-head gradient for keys below `first_head_key_count`."""
    first_head_grad = tl.load(first_head_rows + key, mask=mask & (key < first_head_key_count), other=0).to(tl.float32)
    return tl.load(grad_rows + key, mask=mask, other=0).to(tl.float32) + first_head_grad


@triton.jit(do_not_specialize=["query_count"])
def compute_score_grad_kernel(
    weights: tl.tensor, weight_grads: tl.tensor, first_head_grads: tl.tensor, key_starts: tl.tensor,
    key_ends: tl.tensor, log_normalizers: tl.tensor, penalty: tl.tensor, score_grads: tl.tensor, query_count: int,
    key_count: int, MAX_ABS_SCORE: tl.constexpr, HEAD_COUNT: tl.constexpr, BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Backpropagate through the softmax, and add `penalty` times the sign of each score beyond `MAX_ABS_SCORE`."""
    matrix = tl.program_id(0).to(tl.int64)
    first_head_key_count = tl.where(matrix % HEAD_COUNT == 0, key_count, 0)
    query = (tl.program_id(1) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES))[:, None]
    is_query = query < query_count
    frame = matrix // HEAD_COUNT * query_count + query
    row = matrix * query_count + query
    key_start = tl.load(key_starts + frame, mask=is_query, other=0).to(tl.int32)
    key_end = tl.load(key_ends + frame, mask=is_query, other=0).to(tl.int32)
    grad_rows = weight_grads + row * key_count
    first_head_rows = first_head_grads + frame * key_count

    weighted_grads = tl.zeros((BLOCK_QUERIES, BLOCK_KEYS), tl.float32)
    for first_key in range(0, key_count, BLOCK_KEYS):
        key = first_key + tl.arange(0, BLOCK_KEYS)[None, :]
        mask = is_query & (key < key_count)
        weight = tl.load(weights + row * key_count + key, mask=mask, other=0).to(tl.float32)
        weighted_grads += weight * _load_weight_grads(grad_rows, first_head_rows, key, mask, first_head_key_count)
    mean_grad = tl.sum(weighted_grads, 1, keep_dims=True)

    # The scores were not saved, so the score limits are converted to limits on the weights.
    log_normalizer = tl.load(log_normalizers + row, mask=is_query, other=0)
    max_weight = tl.exp(MAX_ABS_SCORE - log_normalizer)
    min_weight = tl.exp(-MAX_ABS_SCORE - log_normalizer)
    penalty_value = tl.load(penalty)
    for first_key in range(0, key_count, BLOCK_KEYS):
        key = first_key + tl.arange(0, BLOCK_KEYS)[None, :]
        mask = is_query & (key < key_count)
        weight = tl.load(weights + row * key_count + key, mask=mask, other=0).to(tl.float32)
        weight_grad = _load_weight_grads(grad_rows, first_head_rows, key, mask, first_head_key_count)
        score_grad = weight * (weight_grad - mean_grad)
        score_grad += tl.where(weight > max_weight, penalty_value, tl.where(weight <= min_weight, -penalty_value, 0))
        is_visible = (key >= key_start) & (key < key_end)
        tl.store(score_grads + row * key_count + key, tl.where(is_visible, score_grad, 0), mask=mask)


@triton.jit(do_not_specialize=["query_count", "key_count", "offset_count"])
def compute_position_grad_kernel(
    score_grads: tl.tensor, factors: tl.tensor, outputs: tl.tensor, query_count: int, key_count: int,
    offset_count: int, FOR_TABLE: tl.constexpr, HEAD_COUNT: tl.constexpr, POSITION_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply the score gradient, read as a band matrix `(queries, relative offsets)`, by `factors`.

    If `FOR_TABLE`, `factors` are the position queries, the reduction is over queries, and the result is the gradient of
    the position table. Otherwise `factors` is the position table, the reduction is over offsets, and the result is the
    gradient of the position queries.
    """
    matrix = tl.program_id(0).to(tl.int64)
    head = matrix % HEAD_COUNT
    first_frame = matrix // HEAD_COUNT * query_count
    score_grads += matrix * query_count * key_count
    output_start = tl.program_id(1) * BLOCK_SIZE
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    is_dim = dim < POSITION_DIM
    # Query i at offset o corresponds to key i + o - (query_count - 1). That is symmetric in i and o, so both reductions
    # have the same bounds.
    reduction_start = tl.maximum(query_count - output_start - BLOCK_SIZE, 0)
    reduction_end = tl.minimum(query_count - 1 - output_start + key_count, query_count if FOR_TABLE else offset_count)

    accumulator = tl.zeros((BLOCK_SIZE, BLOCK_DIM), tl.float32)
    for block_start in range(reduction_start, reduction_end, BLOCK_SIZE):
        reduction_index = block_start + tl.arange(0, BLOCK_SIZE)
        output_index = output_start + tl.arange(0, BLOCK_SIZE)
        query = (reduction_index if FOR_TABLE else output_index)[:, None]
        relative_offset = (output_index if FOR_TABLE else reduction_index)[None, :]
        key = query + relative_offset - (query_count - 1)
        mask = (query < query_count) & (key >= 0) & (key < key_count)
        band = tl.load(score_grads + query * key_count + key, mask=mask, other=0)
        if FOR_TABLE:
            band = tl.trans(band)
            factor_offsets = ((first_frame + reduction_index[:, None]) * HEAD_COUNT + head) * POSITION_DIM + dim
        else:
            factor_offsets = (head * POSITION_DIM + dim) * offset_count + reduction_index[:, None]
        factor = tl.load(factors + factor_offsets, mask=(reduction_index[:, None] < reduction_end) & is_dim, other=0)
        accumulator = tl.dot(band, factor.to(band.dtype), accumulator, input_precision="ieee")

    output_row = (output_start + tl.arange(0, BLOCK_SIZE))[:, None]
    if FOR_TABLE:
        table_offsets = (matrix * POSITION_DIM + dim) * offset_count + output_row
        tl.store(outputs + table_offsets, accumulator, mask=(output_row < offset_count) & is_dim)
    else:
        query_offsets = (matrix * query_count + output_row) * POSITION_DIM + dim
        tl.store(outputs + query_offsets, accumulator, mask=(output_row < query_count) & is_dim)


def _to_frame_major(x: Tensor, require_contiguous: bool = False) -> Tensor:
    """Transpose `(batch, heads, frames, dim)` to `(batch, frames, heads, dim)`, in a layout that the kernels can read.

    Each frame is contiguous. Unless `require_contiguous` is true, the stride between frames may exceed `heads * dim`.
    """
    x = x.transpose(1, 2)
    has_uniform_frame_stride = x.stride(0) == x.shape[1] * x.stride(1)
    has_contiguous_frames = x.stride()[2:] == (x.shape[3], 1)
    if has_uniform_frame_stride and has_contiguous_frames and not require_contiguous:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _pad_dot_size(size: int) -> int:
    """Round `size` up to a dimension that `tl.dot` supports: a power of two, and at least 16."""
    return max(16, triton.next_power_of_2(size))


def compute_attention_weights(
    queries: Tensor, keys: Tensor, position_queries: Tensor, position_table: Tensor, key_starts: Tensor,
    key_ends: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the weights `(batch, heads, queries, keys)` and the scores' log-sum-exp `(batch, heads, queries)`."""
    batch_size, head_count, query_count, dim = queries.shape
    key_count = keys.shape[2]
    _, position_dim, offset_count = position_table.shape
    weights = queries.new_empty(batch_size, head_count, query_count, key_count)
    log_normalizers = position_table.new_empty(batch_size, head_count, query_count)
    queries = _to_frame_major(queries)
    keys = _to_frame_major(keys)
    position_queries = _to_frame_major(position_queries, require_contiguous=True)
    grid = (batch_size * head_count, triton.cdiv(query_count, _BLOCK_QUERIES))
    compute_weights_kernel[grid](
        queries, keys, position_queries, position_table.contiguous(), key_starts.contiguous(), key_ends.contiguous(),
        weights, log_normalizers, query_count, key_count, offset_count, queries.stride(1), keys.stride(1),
        HEAD_COUNT=head_count, DIM=dim, POSITION_DIM=position_dim, BLOCK_DIM=_pad_dot_size(dim),
        BLOCK_QUERIES=_BLOCK_QUERIES, BLOCK_KEYS=_BLOCK_KEYS, num_stages=1,
    )  # fmt: skip
    return weights, log_normalizers


def compute_attention_grads(
    weights: Tensor, position_queries: Tensor, position_table: Tensor, key_starts: Tensor, key_ends: Tensor,
    log_normalizers: Tensor, penalty: Tensor, weight_grad: Tensor, first_head_grad: Tensor, max_abs_score: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the gradients of the scores, of `position_queries` and, per utterance, of `position_table`.

    `weights` and `log_normalizers` come from `compute_attention_weights`. `weight_grad` and the score gradient are
    `(batch, heads, queries, keys)`, `first_head_grad` is `(batch, queries, keys)`, and the table gradient is
    `(batch, *position_table.shape)`.
    """
    batch_size, head_count, query_count, key_count = weights.shape
    _, position_dim, offset_count = position_table.shape
    matrix_count = batch_size * head_count
    score_grad = torch.empty_like(weights)
    compute_score_grad_kernel[matrix_count, triton.cdiv(query_count, _BACKWARD_BLOCK_QUERIES)](
        weights, weight_grad.contiguous(), first_head_grad.contiguous(), key_starts.contiguous(), key_ends.contiguous(),
        log_normalizers, penalty, score_grad, query_count, key_count, MAX_ABS_SCORE=max_abs_score,
        HEAD_COUNT=head_count, BLOCK_QUERIES=_BACKWARD_BLOCK_QUERIES, BLOCK_KEYS=_BLOCK_KEYS,
    )  # fmt: skip

    def multiply_band_matrix(factors: Tensor, output: Tensor, row_count: int, for_table: bool) -> None:
        compute_position_grad_kernel[matrix_count, triton.cdiv(row_count, _BLOCK_KEYS)](
            score_grad, factors, output, query_count, key_count, offset_count, FOR_TABLE=for_table,
            HEAD_COUNT=head_count, POSITION_DIM=position_dim, BLOCK_DIM=_pad_dot_size(position_dim),
            BLOCK_SIZE=_BLOCK_KEYS, num_stages=1,
        )  # fmt: skip

    position_query_grad = position_table.new_empty(position_queries.shape)
    table_grad = position_table.new_empty(batch_size, *position_table.shape)
    multiply_band_matrix(position_table.contiguous(), position_query_grad, query_count, for_table=False)
    position_queries = _to_frame_major(position_queries, require_contiguous=True)
    multiply_band_matrix(position_queries, table_grad, offset_count, for_table=True)
    return score_grad, position_query_grad, table_grad
