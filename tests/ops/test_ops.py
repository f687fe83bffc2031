"""Tests of the fused operations on each device, against PyTorch reference implementations in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from khumbu.ops import swoosh
from khumbu.ops.attention import compute_relative_attention
from khumbu.ops.depthwise import apply_depthwise_conv
from khumbu.ops.int8 import QuantizableLinear, is_int8_supported, quantize_linear_layers
from khumbu.ops.joiner import compute_joiner_activations
from khumbu.ops.scalar import compute_min_max, exp, log1p, log_add
from khumbu.ops.swoosh import SWOOSH_L, SWOOSH_R, apply_swoosh, apply_swoosh_linear

SEEDS = st.integers(0, 10**6)
parametrize_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)


def assert_matches_reference(function, reference_function, inputs, dtype, device):
    """Compare the output and gradients of `function` with those of `reference_function` in float64.

    The first of `inputs` is an activation, and is cast to `dtype`. The others stay float32, like model parameters.
    """
    inputs = [inputs[0].to(dtype), *inputs[1:]]
    actual_inputs = [tensor.to(device).clone().requires_grad_() for tensor in inputs]
    reference_inputs = [tensor.to(device).double().requires_grad_() for tensor in inputs]
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        actual_output = function(*actual_inputs)
    expected_output = reference_function(*reference_inputs)

    output_grad = torch.randn_like(expected_output)
    actual_grads = torch.autograd.grad(actual_output, actual_inputs, output_grad.to(actual_output.dtype))
    expected_grads = torch.autograd.grad(expected_output, reference_inputs, output_grad)
    tolerance = 0.05 if dtype == torch.bfloat16 else 2e-5
    for actual, expected in zip((actual_output, *actual_grads), (expected_output, *expected_grads), strict=True):
        assert (actual - expected).abs().max() <= tolerance * (1 + expected.abs().max())


def test_scalar_approximations_have_float32_accuracy():
    for x in np.linspace(-80, 80, 501, dtype=np.float32):
        assert exp(x) == pytest.approx(np.exp(float(x)), rel=2e-7 * (2 + abs(float(x))))
        assert log_add(1000.0, 1000.0 + float(x)) == pytest.approx(1000 + np.logaddexp(0, float(x)), abs=5e-7)
    for x in np.linspace(0, 1, 101, dtype=np.float32):
        assert log1p(x) == pytest.approx(np.log1p(float(x)), rel=1e-6)
    assert exp(np.float32(-np.inf)) == 0
    assert log_add(-np.inf, -np.inf) == -np.inf
    assert log_add(-np.inf, 2.0) == 2


@given(st.lists(st.floats(allow_nan=False, width=32), min_size=1, max_size=50))
def test_compute_min_max_matches_builtin_min_and_max(values):
    assert compute_min_max(np.array(values, np.float32)) == (min(values), max(values))


@parametrize_dtype
@given(shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 40)), is_swoosh_l=st.booleans(), seed=SEEDS)
def test_swoosh_and_fused_linear_match_reference(monkeypatch, device, dtype, shape, is_swoosh_l, seed):
    monkeypatch.setattr(swoosh, "_BLOCK_ELEMENTS", 100)
    torch.manual_seed(seed)
    parameters = SWOOSH_L if is_swoosh_l else SWOOSH_R
    expected_shift = 4 if is_swoosh_l else 1
    expected_offset = 0.035 if is_swoosh_l else 0.313261687
    batch_size, _, channel_count = shape
    x = 8 * torch.randn(shape)
    weight = torch.randn(5, channel_count)
    bias = torch.randn(5)
    dropout_mask = 2.0 * torch.randint(2, (batch_size, 1, channel_count), device=device)
    linear = torch.nn.Linear(channel_count, 5)

    def compute_reference_swoosh(x):
        return (1 + (x - expected_shift).exp()).log() - 0.08 * x - expected_offset

    def compute_reference_swoosh_linear(x, weight, bias):
        return functional.linear(compute_reference_swoosh(x) * dropout_mask, weight, bias)

    def compute_fused_swoosh_linear(x, weight, bias):
        linear._parameters.update(weight=weight, bias=bias)
        return apply_swoosh_linear(x, parameters, linear, dropout_mask)

    assert_matches_reference(lambda x: apply_swoosh(x, parameters), compute_reference_swoosh, [x], dtype, device)
    assert_matches_reference(
        compute_fused_swoosh_linear, compute_reference_swoosh_linear, [x, weight, bias], dtype, device
    )


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 4), st.integers(1, 20)),
    height=st.integers(1, 12),
    width=st.sampled_from([1, 3, 7]),
    seed=SEEDS,
)
def test_depthwise_conv_matches_reference(device, shape, height, width, seed):
    torch.manual_seed(seed)
    batch_size, frame_count, _, channel_count = shape
    lengths = torch.randint(1, frame_count + 1, (batch_size,), device=device)
    left_context = seed % height

    def compute_reference_conv(x, weight, bias):
        frame_mask = torch.arange(frame_count, device=device) < lengths[:, None]
        x = x * frame_mask[:, :, None, None]
        x = functional.pad(x, (0, 0, width // 2, width // 2, left_context, height - 1 - left_context))
        windows = x.unfold(1, height, 1).unfold(2, width, 1)
        return (windows * weight[:, 0]).sum((4, 5)) + bias

    def compute_conv(x, weight, bias):
        return apply_depthwise_conv(x, lengths, weight.to(x.dtype), bias.to(x.dtype), left_context)

    inputs = [torch.randn(shape), torch.randn(channel_count, 1, height, width), torch.randn(channel_count)]
    for dtype in torch.float32, torch.float64:  # float64 selects the "torch" backend.
        assert_matches_reference(compute_conv, compute_reference_conv, inputs, dtype, device)


@parametrize_dtype
@given(shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 20)), seed=SEEDS)
def test_relative_attention_matches_reference(device, dtype, shape, seed):
    torch.manual_seed(seed)
    batch_size, head_count, frame_count = shape
    is_float32 = dtype == torch.float32
    key_starts = torch.randint(frame_count, (batch_size, frame_count), device=device)
    range_fractions = torch.rand(batch_size, frame_count, device=device)
    key_ends = key_starts + 1 + (range_fractions * (frame_count - key_starts)).long()
    frame_indices = torch.arange(frame_count, device=device)
    is_visible = ((frame_indices >= key_starts[..., None]) & (frame_indices < key_ends[..., None]))[:, None]
    penalty = torch.tensor(0.5 if is_float32 else 0.0, device=device)

    def compute_reference_attention(queries, keys, position_queries, position_table):
        table_columns = frame_indices - frame_indices[:, None] + frame_count - 1
        position_scores = torch.einsum("bhid,hdij->bhij", position_queries, position_table[..., table_columns])
        scores = queries @ keys.mT + position_scores
        scores.register_hook(lambda grad: grad + penalty * is_visible * scores.sign() * (scores.abs() > 25))
        weights = scores.masked_fill(~is_visible, -torch.inf).softmax(-1)
        return weights + 2 * weights[:, :1]

    def compute_attention(queries, keys, position_queries, position_table):
        weights, first_head_weights = compute_relative_attention(
            queries, keys.to(queries.dtype), position_queries, position_table, key_starts, key_ends, penalty
        )
        return weights + 2 * first_head_weights[:, None]

    def compute_attention_with_torch_backend(*inputs):
        return compute_attention(*(tensor.double() for tensor in inputs))

    query_scale = 5 if is_float32 else 0.3
    queries = query_scale * torch.randn(*shape, 6)
    keys = torch.randn(*shape, 6)
    position_queries = torch.randn(*shape, 3)
    position_table = torch.randn(head_count, 3, 2 * frame_count - 1)
    inputs = [queries, keys, position_queries, position_table]
    assert_matches_reference(compute_attention, compute_reference_attention, inputs, dtype, device)
    assert_matches_reference(
        compute_attention_with_torch_backend, compute_reference_attention, inputs, torch.float32, device
    )


@parametrize_dtype
def test_joiner_activations_match_reference_including_nan_and_inf(device, dtype):
    am_rows = torch.randn(6, 37, device=device).to(dtype) * 3
    lm_rows = torch.randn(4, 37, device=device).to(dtype) * 3
    am_rows[0, :3] = torch.tensor([torch.nan, torch.inf, -200])
    lm_indices = torch.randint(4, (6, 2), device=device)
    expected = (am_rows[:, None].double() + lm_rows[lm_indices].double()).tanh()
    actual = compute_joiner_activations(am_rows, lm_rows, lm_indices).double()
    tolerance = 1e-6 if dtype == torch.float32 else 0.02
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True)


@pytest.mark.skipif(not is_int8_supported(torch.device("cpu")), reason="requires an x86-64 CPU and oneDNN")
@given(
    channel_count=st.sampled_from([7, 96, 768]),
    frame_count=st.integers(1, 40),
    apply_gelu=st.booleans(),
    weight_offset=st.sampled_from([1, -1, 0]),
)
def test_int8_linear_tolerates_outlier_channels_and_quantizes_rows_independently(
    channel_count, frame_count, apply_gelu, weight_offset
):
    torch.manual_seed(frame_count)
    layer = QuantizableLinear(2 * channel_count, 33)
    x = torch.randn(frame_count + 1, channel_count)
    x[:, 3] *= 30
    layer.weight.data += weight_offset  # Weights of equal sign are the worst case for int16 overflow.
    conv_weight = layer.weight.view(33, 2, channel_count).mT
    expected = functional.conv1d(x.T, conv_weight, layer.bias).T
    if apply_gelu:
        expected = functional.gelu(expected)
    torch.testing.assert_close(layer.apply_as_conv1d(x, 1, apply_gelu), expected, atol=1e-3, rtol=1e-4)

    quantize_linear_layers(layer)
    actual = layer.apply_as_conv1d(x, 1, apply_gelu)
    tolerance = 0.01 * x.norm(dim=1).max() * layer.weight.norm(dim=1).max()
    assert (actual - expected).abs().max() < tolerance
    first_window = x[:2].view(1, -1)
    assert torch.equal(actual[:1], layer(first_window, apply_gelu))
