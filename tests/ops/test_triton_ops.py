"""Tests of the encoder's Triton kernels against the float64 reference, on a GPU or under Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from support import REPOSITORY_ROOT, TINY_ZIPFORMER, make_tiny_config

from khumbu.models.model import Model
from khumbu.models.zipformer.constraints import Whitener
from khumbu.ops import dispatch
from khumbu.ops.attention import compute_relative_attention
from khumbu.ops.depthwise import apply_depthwise_conv
from khumbu.ops.regularizers import balance_gradient, whiten_gradient
from khumbu.ops.swoosh import SWOOSH_L, SWOOSH_R, apply_swoosh

pytestmark = pytest.mark.triton
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter does not support bfloat16 arithmetic.
DTYPES = [torch.float32, torch.bfloat16] if DEVICE == "cuda" else [torch.float32]
parametrize_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True)
def triton_backend():
    """Seed the random generator, and select the Triton backend on `DEVICE` for the duration of the test."""
    torch.manual_seed(0)
    previous_device_type = dispatch.set_triton_device_type(DEVICE)
    yield
    dispatch.set_triton_device_type(previous_device_type)


def assert_matches_reference(function, activations, parameters, dtype, tolerance=1e-5, subtract_identity=False):
    """Compare the output and gradients of `function` on the Triton backend and in float64, which selects the reference.

    For Triton, `activations` is cast to `dtype` and `parameters` stay float32. If `subtract_identity` is true, the
    output gradient is subtracted from the input gradient, which leaves a regularizer's correction. Return the
    reference gradients.
    """
    triton_inputs = [activations.to(DEVICE, dtype), *(parameter.to(DEVICE) for parameter in parameters)]
    reference_inputs = [tensor.double() for tensor in triton_inputs]
    assert dispatch.select_backend(triton_inputs[0]) == "triton"
    for tensor in triton_inputs + reference_inputs:
        tensor.requires_grad_()

    actual_output = function(*triton_inputs)
    expected_output = function(*reference_inputs)
    output_grad = torch.randn_like(actual_output)
    actual_grads = torch.autograd.grad(actual_output, triton_inputs, output_grad)
    expected_grads = torch.autograd.grad(expected_output, reference_inputs, output_grad.double())
    if subtract_identity:
        actual_grads = [actual_grads[0] - output_grad]
        expected_grads = [expected_grads[0] - output_grad.double()]

    if dtype == torch.bfloat16:
        tolerance = 0.03
    for actual, expected in zip((actual_output, *actual_grads), (expected_output, *expected_grads), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()
    return expected_grads


@parametrize_dtype
@pytest.mark.parametrize("swoosh_parameters", [SWOOSH_L, SWOOSH_R])
def test_swoosh_matches_reference(dtype, swoosh_parameters):
    assert_matches_reference(lambda x: apply_swoosh(x, swoosh_parameters), 8 * torch.randn(2, 31, 45), [], dtype)


@parametrize_dtype
@pytest.mark.parametrize(
    ("shape", "height", "width", "left_context"),
    [((2, 70, 1, 70), 15, 1, 7), ((3, 9, 1, 5), 16, 1, 15), ((2, 5, 19, 8), 7, 7, 3), ((1, 1, 2, 1), 3, 3, 0)],
)
def test_depthwise_conv_matches_reference(dtype, shape, height, width, left_context):
    batch_size, frame_count, _, channel_count = shape
    lengths = torch.randint(1, frame_count + 1, (batch_size,), device=DEVICE)
    lengths[0] = frame_count
    parameters = [torch.randn(channel_count, 1, height, width), torch.randn(channel_count)]

    def compute_conv(x, weight, bias):
        return apply_depthwise_conv(x, lengths, weight, bias, left_context)

    assert_matches_reference(compute_conv, torch.randn(shape), parameters, dtype)


@parametrize_dtype
@pytest.mark.parametrize(("query_count", "key_count", "dim"), [(1, 1, 6), (70, 70, 32), (9, 75, 6)])
def test_relative_attention_matches_reference(dtype, query_count, key_count, dim):
    batch_size = 2
    head_count = 2
    position_dim = 4
    key_starts = torch.randint(key_count, (batch_size, query_count), device=DEVICE)
    range_fractions = torch.rand(key_starts.shape, device=DEVICE)
    key_ends = key_starts + 1 + (range_fractions * (key_count - key_starts)).long()
    is_float32 = dtype == torch.float32
    penalty = torch.tensor(0.5 if is_float32 else 0.0, device=DEVICE)
    split_sizes = [head_count * dim, head_count * dim, head_count * position_dim]

    def compute_attention(projection, position_table):
        """Pass non-contiguous slices of one `projection` as the queries and keys, as the model does."""
        slices = projection.split(split_sizes, -1)
        queries, keys, position_queries = (x.unflatten(2, (head_count, -1)).transpose(1, 2) for x in slices)
        queries = queries[:, :, :query_count]
        position_queries = position_queries[:, :, :query_count]
        weights, first_head_weights = compute_relative_attention(
            queries, keys, position_queries, position_table, key_starts, key_ends, penalty
        )
        return weights + 2 * first_head_weights[:, None]

    input_scale = 1.4 if is_float32 else 0.5
    projection = input_scale * torch.randn(batch_size, key_count, sum(split_sizes))
    position_table = torch.randn(head_count, position_dim, query_count + key_count - 1)
    assert_matches_reference(compute_attention, projection, [position_table], dtype, tolerance=1e-4)


@parametrize_dtype
@pytest.mark.parametrize("is_active", [0, 1])
@pytest.mark.parametrize("channel_count", [8, 70])
def test_balancer_correction_matches_reference(dtype, is_active, channel_count):
    x = torch.randn(3, 50, channel_count) * torch.logspace(-2, 1, channel_count) + torch.randn(channel_count)
    settings = torch.tensor([is_active, -0.3, 0.3, 0.25, 5], device=DEVICE)
    (correction,) = assert_matches_reference(
        lambda x: balance_gradient(x, settings, 0.5), x, [], dtype, tolerance=5e-3, subtract_identity=True
    )
    assert correction.any() == is_active


@parametrize_dtype
@pytest.mark.parametrize(("is_active", "whitening_limit"), [(0, 1.5), (1, 1.5), (1, 100)])
@pytest.mark.parametrize(("channel_count", "group_count"), [(8, 2), (72, 1)])
def test_whitening_correction_matches_reference(dtype, is_active, whitening_limit, channel_count, group_count):
    x = torch.randn(2, 45, channel_count) + 2 * torch.randn(2, 45, 1) + 1
    settings = torch.tensor([is_active, whitening_limit], dtype=torch.float32, device=DEVICE)
    (correction,) = assert_matches_reference(
        lambda x: whiten_gradient(x, settings, group_count, 0.5), x, [], dtype, tolerance=0.01, subtract_identity=True
    )
    assert correction.any() == (is_active and whitening_limit < 100)


@pytest.mark.slow
def test_zipformer_gradient_matches_reference_with_whitening_always_active(monkeypatch):
    monkeypatch.setattr(Whitener, "PROBABILITY", 1)
    two_stack_config = {key: value[:2] for key, value in TINY_ZIPFORMER.items()}
    config = make_tiny_config(encoder="zipformer", zipformer=two_stack_config)
    encoder = Model.build(config, 16, 10).encoder.to(DEVICE)
    features = torch.randn(2, 31, 16, device=DEVICE)
    lengths = torch.tensor([31, 20], device=DEVICE)
    encoder.set_schedule_step(0)

    def compute_flat_gradient(triton_device_type):
        dispatch.set_triton_device_type(triton_device_type)
        torch.manual_seed(0)
        output, _ = encoder(features, lengths)
        grads = torch.autograd.grad(output, list(encoder.parameters()), torch.randn_like(output))
        return torch.cat([grad.flatten() for grad in grads])

    actual = compute_flat_gradient(DEVICE)
    expected = compute_flat_gradient(None)
    assert 0 < (actual - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("compute_capability", [80, 90])
def test_kernels_compile_for_a100_and_h100(compute_capability, tmp_path):
    python_path = os.pathsep.join([str(REPOSITORY_ROOT / "src"), *sys.path])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": python_path}
    command = [sys.executable, REPOSITORY_ROOT / "tests/helpers/compile_kernels.py", str(compute_capability)]
    output_lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    cubin_sizes = dict(line.split() for line in output_lines)
    source_code = "".join(path.read_text() for path in (REPOSITORY_ROOT / "src/khumbu/ops/gpu").glob("*.py"))
    defined_kernel_count = source_code.count("_kernel(")
    assert len(cubin_sizes) == defined_kernel_count
    assert all(int(cubin_size) > 1000 for cubin_size in cubin_sizes.values())
