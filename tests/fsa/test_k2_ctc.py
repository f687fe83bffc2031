"""Tests of the k2 engine's CTC loss against k2's intersection with CTC graphs, and against PyTorch."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from khumbu.config.recipe import LossConfig
from khumbu.training.engine_selection import select_loss_engine

pytestmark = pytest.mark.k2

VOCABULARY_SIZE = 3
"""Two tokens and the blank, so that half of all neighbouring tokens are equal."""
utterance_lists = st.lists(
    st.tuples(st.integers(1, 24), st.lists(st.integers(1, VOCABULARY_SIZE - 1), max_size=8)), min_size=1, max_size=4
)
"""Generates lists of `(frame_count, tokens)` pairs."""


def make_batch(utterances, device):
    input_lengths = torch.tensor([frame_count for frame_count, _ in utterances])
    target_lengths = torch.tensor([len(tokens) for _, tokens in utterances])
    targets = torch.zeros(len(utterances), max(1, int(target_lengths.max())), dtype=torch.int64)
    for row, (_, tokens) in zip(targets, utterances, strict=True):
        row[: len(tokens)] = torch.tensor(tokens)
    shape = len(utterances), int(input_lengths.max()), VOCABULARY_SIZE
    logits = 2 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return logits.to(device).requires_grad_(), targets.to(device), input_lengths.to(device), target_lengths.to(device)


def compute_engine_loss(topology, logits, *targets_and_lengths):
    engine = select_loss_engine(LossConfig(engine="k2", ctc_topology=topology), logits.device)
    return engine.ctc_loss(logits.log_softmax(-1), *targets_and_lengths)


def compute_intersection_loss(topology, logits, tokens):
    import k2

    graph = k2.ctc_graph([tokens], topology == "modified", logits.device)
    segments = torch.tensor([[0, 0, len(logits)]], dtype=torch.int32)
    lattice = k2.intersect_dense(graph, k2.DenseFsaVec(logits.log_softmax(-1)[None], segments), 1000.0)
    return -lattice.get_tot_scores(log_semiring=True, use_double_scores=True)[0].float()


def assert_equal_gradients(actual_losses, expected_losses, logits):
    (actual,) = torch.autograd.grad(actual_losses.sum(), logits)
    (expected,) = torch.autograd.grad(expected_losses.sum(), logits)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("topology", ["standard", "modified"])
@given(utterances=utterance_lists)
@example(utterances=[(3, [1, 1]), (2, [1, 1]), (1, [1, 2]), (1, [])])  # Minimum-length and too-short inputs.
def test_loss_equals_intersection_with_ctc_graph(device, topology, utterances):
    logits, *targets_and_lengths = make_batch(utterances, device)
    actual = compute_engine_loss(topology, logits, *targets_and_lengths)
    expected = torch.stack(
        [
            compute_intersection_loss(topology, logits[row, :frame_count], tokens)
            for row, (frame_count, tokens) in enumerate(utterances)
        ]
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    has_path = expected < math.inf
    assert_equal_gradients(actual[has_path], expected[has_path], logits)


def test_long_utterances_equal_torch_in_double_precision(device):
    tokens = torch.randint(1, VOCABULARY_SIZE, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    logits, *targets_and_lengths = make_batch([(400, tokens[:70]), (1000, tokens)], device)
    actual = compute_engine_loss("standard", logits, *targets_and_lengths)
    log_probs = logits.double().log_softmax(-1).transpose(0, 1)
    expected = torch.nn.functional.ctc_loss(log_probs, *targets_and_lengths, reduction="none")
    torch.testing.assert_close(actual, expected.float())
    assert_equal_gradients(actual, expected, logits)


def test_nan_log_probs_give_non_finite_loss(device):
    """Training relies on a non-finite loss to skip the step and to report the utterance."""
    logits, *targets_and_lengths = make_batch([(9, [1, 2]), (9, [1, 2])], device)
    logits.data[0, 4] = math.nan
    losses = compute_engine_loss("standard", logits, *targets_and_lengths)
    assert losses.isfinite().tolist() == [False, True]
