"""Tests of the Triton loss kernels, on a GPU if one is available and otherwise under Triton's interpreter.

The reference is the CPU kernels, which test_losses.py compares with brute-force sums over all paths.
"""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import REPOSITORY_ROOT

from khumbu.losses import cpu_kernels

pytestmark = pytest.mark.triton
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH_PAIRS = st.lists(st.tuples(st.integers(1, 12), st.integers(0, 6)), min_size=1, max_size=3)
"""A Hypothesis strategy for the (input_length, target_length) of each utterance in a batch."""
MAX_EXAMPLES = 12

COMPILE_SCRIPT = """
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from khumbu.losses import triton_kernels

pointer_types = {"workspace": "*fp64"}
pointer_types |= dict.fromkeys(["band_starts", "state_labels", "input_lengths", "target_lengths"], "*i64")
pointer_types |= dict.fromkeys(["arc_scores", "log_probs"], "*fp32")
pointer_types |= dict.fromkeys(["posteriors", "state_posteriors", "log_likelihoods"], "*fp32")
variants = [
    (triton_kernels.run_ctc_forward_backward_kernel, {}),
    (triton_kernels.run_transducer_forward_backward_kernel, {"SKEW": 0}),
    (triton_kernels.run_transducer_forward_backward_kernel, {"SKEW": 1}),
]
target = GPUTarget("cuda", int(sys.argv[1]), 32)
for kernel, constants in variants:
    for state_count in 100, 1500:
        options = triton_kernels._get_launch_options(state_count)
        constants["LANE_COUNT"] = options.pop("LANE_COUNT")
        argument_types = pointer_types | dict.fromkeys(constants, "constexpr")
        signature = {name: argument_types.get(name, "i32") for name in kernel.arg_names}
        compiled_kernel = triton.compile(ASTSource(kernel, signature, constants), target, options)
        print(len(compiled_kernel.asm["cubin"]))
"""


@pytest.fixture(scope="module")
def triton_kernels():
    """The module under test, imported lazily so that test collection does not require Triton."""
    return importlib.import_module("khumbu.losses.triton_kernels")


def assert_matches_cpu_kernel(triton_function, cpu_function, *arguments):
    """Compare the log-likelihoods, and the posteriors of the utterances whose lattice has a complete path."""
    expected_log_likelihoods, expected_posteriors = cpu_function(*arguments)
    device_arguments = [argument.to(DEVICE) if torch.is_tensor(argument) else argument for argument in arguments]
    log_likelihoods, posteriors = triton_function(*device_arguments)
    torch.testing.assert_close(log_likelihoods.cpu(), expected_log_likelihoods, atol=1e-4, rtol=1e-5)
    has_path = expected_log_likelihoods.isfinite()
    torch.testing.assert_close(posteriors.cpu()[has_path], expected_posteriors[has_path], atol=1e-4, rtol=0)


def check_transducer_kernel(triton_kernels, length_pairs, band_width, is_modified_topology):
    """Compare the transducer kernels on random scores, in a band centered on the diagonal of each lattice."""
    input_lengths, target_lengths = torch.tensor(length_pairs).T.contiguous()
    max_target_length = int(target_lengths.max())
    frame_indices = torch.arange(max(input_lengths))
    band_width = min(band_width, max_target_length + 1)
    diagonal_positions = frame_indices * target_lengths[:, None] // input_lengths[:, None]
    band_starts = (diagonal_positions - band_width // 2).clamp(0, max_target_length + 1 - band_width)
    arc_scores = 2 * torch.randn(len(length_pairs), len(frame_indices), band_width, 2) - 1
    assert_matches_cpu_kernel(
        triton_kernels.compute_transducer_posteriors, cpu_kernels.compute_transducer_posteriors,
        arc_scores, band_starts, input_lengths, target_lengths, max_target_length, is_modified_topology,
    )  # fmt: skip


def check_ctc_kernel(triton_kernels, length_pairs):
    """Compare the CTC kernels on random log-probabilities and targets."""
    input_lengths, target_lengths = torch.tensor(length_pairs).T.contiguous()
    vocabulary_size = 4
    state_labels = torch.zeros(len(length_pairs), 2 * max(target_lengths) + 1, dtype=torch.int64)
    state_labels[:, 1::2].random_(1, vocabulary_size)
    log_probs = torch.randn(len(length_pairs), max(input_lengths), vocabulary_size).log_softmax(2)
    assert_matches_cpu_kernel(
        triton_kernels.compute_ctc_posteriors, cpu_kernels.compute_ctc_posteriors,
        log_probs, state_labels, input_lengths, target_lengths,
    )  # fmt: skip


@settings(max_examples=MAX_EXAMPLES)
@pytest.mark.parametrize("is_modified_topology", [False, True])
@given(length_pairs=LENGTH_PAIRS, band_width=st.integers(2, 7))
def test_transducer_kernel_matches_cpu_kernel(triton_kernels, is_modified_topology, length_pairs, band_width):
    torch.manual_seed(0)
    check_transducer_kernel(triton_kernels, length_pairs, band_width, is_modified_topology)


@settings(max_examples=MAX_EXAMPLES)
@given(length_pairs=LENGTH_PAIRS)
def test_ctc_kernel_matches_cpu_kernel(triton_kernels, length_pairs):
    torch.manual_seed(0)
    check_ctc_kernel(triton_kernels, length_pairs)


def test_kernels_match_cpu_kernels_at_block_size_boundary(triton_kernels):
    torch.manual_seed(0)
    check_transducer_kernel(triton_kernels, [(140, 127)], band_width=128, is_modified_topology=True)
    check_transducer_kernel(triton_kernels, [(140, 128)], band_width=5, is_modified_topology=False)
    check_ctc_kernel(triton_kernels, [(110, 63)])
    check_ctc_kernel(triton_kernels, [(110, 64)])


@pytest.mark.parametrize("compute_capability", [80, 90])
def test_loss_kernels_compile_for_a100_and_h100(compute_capability, tmp_path):
    script_path = tmp_path / "compile_loss_kernels.py"
    script_path.write_text(COMPILE_SCRIPT)
    python_path = os.pathsep.join([str(REPOSITORY_ROOT / "src"), *sys.path])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": python_path}
    output = subprocess.check_output([sys.executable, script_path, str(compute_capability)], env=environment)
    cubin_sizes = [int(line) for line in output.split()]
    assert len(cubin_sizes) == 6
    assert min(cubin_sizes) > 1000
