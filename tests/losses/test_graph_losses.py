"""Forward-backward over training graphs, against sums over explicitly listed alignments."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from khumbu.config.recipe import LossConfig
from khumbu.losses.builtin import BuiltinEngine
from khumbu.losses.graph import compute_graph_posteriors
from khumbu.losses.topologies import build_ctc_graph, build_hmm_graph

SILENCE_ID = 1
TOKEN_COUNT = 5
UNIT_TABLE = np.arange(TOKEN_COUNT**2).reshape(TOKEN_COUNT, TOKEN_COUNT)
PRONUNCIATIONS = st.lists(st.integers(2, TOKEN_COUNT - 1), min_size=1, max_size=2)
TRANSCRIPTS = st.lists(st.lists(PRONUNCIATIONS, min_size=1, max_size=2, unique_by=tuple), max_size=2)


def list_hmm_alignments(words, frame_count):
    for variants in itertools.product(*words):
        for silences in itertools.product([[], [SILENCE_ID]], repeat=len(words) + 1):
            tokens = list(silences[0])
            for variant, silence in zip(variants, silences[1:], strict=True):
                tokens += variant + silence
            if not tokens:
                continue
            units = [UNIT_TABLE[bigram] for bigram in itertools.pairwise([SILENCE_ID, *tokens])]
            for boundaries in itertools.combinations(range(1, frame_count), len(tokens) - 1):
                labels = []
                for unit, duration in zip(units, np.diff([0, *boundaries, frame_count]), strict=True):
                    labels += [2 * unit] + [2 * unit + 1] * (duration - 1)
                yield labels


@given(words=TRANSCRIPTS, frame_count=st.integers(4, 6), scale=st.sampled_from([1, 200]))
def test_hmm_score_and_posteriors_equal_brute_force(words, frame_count, scale):
    torch.manual_seed(frame_count)
    scores = (scale * torch.randn(frame_count + 2, 2 * TOKEN_COUNT**2)).double().requires_grad_()
    path_scores = [scores[range(frame_count), labels].sum() for labels in list_hmm_alignments(words, frame_count)]
    expected_score = torch.stack(path_scores).logsumexp(0)
    (expected_posteriors,) = torch.autograd.grad(expected_score, scores)

    graph = build_hmm_graph(words, UNIT_TABLE, SILENCE_ID)
    total_scores, posteriors = compute_graph_posteriors(scores[None], torch.tensor([frame_count]), [graph])
    assert total_scores.item() == pytest.approx(expected_score.item(), rel=1e-5, abs=1e-5)
    torch.testing.assert_close(posteriors[0], expected_posteriors.float(), atol=1e-5, rtol=1e-4)


@given(words=TRANSCRIPTS, seed=st.integers(0, 9))
def test_ctc_loss_over_pronunciations_equals_sum_of_torch_losses(words, seed):
    torch.manual_seed(seed)
    logits = torch.randn(1, 9, TOKEN_COUNT, requires_grad=True)
    log_probs = logits.log_softmax(-1)
    lengths = torch.tensor([8])
    variant_scores = []
    for variants in itertools.product(*words):
        targets = torch.tensor([list(itertools.chain(*variants))], dtype=torch.long)
        target_lengths = torch.tensor([targets.shape[1]])
        loss = torch.nn.functional.ctc_loss(
            log_probs.transpose(0, 1), targets, lengths, target_lengths, reduction="sum"
        )
        variant_scores.append(-loss)
    expected = -torch.stack(variant_scores).logsumexp(0)

    actual = BuiltinEngine(LossConfig()).ctc_loss(log_probs, targets, lengths, target_lengths, [words])[0]
    torch.testing.assert_close(actual, expected)
    (actual_gradient,) = torch.autograd.grad(actual, logits, retain_graph=True)
    (expected_gradient,) = torch.autograd.grad(expected, logits)
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-5, rtol=1e-4)


def test_transcript_longer_than_frames_has_no_path():
    graph = build_ctc_graph([[[2, 2]]])
    total_scores, posteriors = compute_graph_posteriors(torch.zeros(1, 2, 3), torch.tensor([2]), [graph])
    assert total_scores.item() == -np.inf
    assert not posteriors.any()
