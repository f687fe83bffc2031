"""A monophone GMM-HMM, trained from a flat start by Baum-Welch, which supplies the HMM head's first alignments.

A neural network that aligns itself from random weights converges to degenerate alignments. A generative model does
not, and it needs only seconds of training.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.losses.graph import TrainingGraph, compute_graph_posteriors
from khumbu.losses.topologies import build_hmm_graph
from khumbu.models.encoder import Encoder
from khumbu.models.hmm import STATES_PER_UNIT
from khumbu.text.lexicon import SILENCE_ID, PhoneTokenizer
from khumbu.training.data.examples import ExampleIndex

ACOUSTIC_SCALE = 0.3
"""Scales log-likelihoods, which are overconfident because adjacent frames are correlated."""
_CEPSTRUM_COUNT = 13
_WINDOW_FRAMES = 3
"""The fbank frames that are averaged for one observation. Its deltas come from the two adjacent windows."""
_ITERATION_COUNT = 14
_ANNEALING_ITERATIONS = 8
"""Over these first iterations the acoustic scale rises linearly, and the two states of a token are tied."""
_SPLIT_ITERATION = 10
"""After this iteration, each Gaussian is split in two."""
_PRIOR_FRAME_COUNT = 10
"""The weight, in frames, of the global variance in each Gaussian's estimate."""
_SILENCE_QUANTILE = 0.1
"""This fraction of the frames, those with the lowest energy, initializes silence."""
_BATCH_SIZE = 32
_TRAINING_SECONDS = 2400


def compute_observations(features: Tensor, output_length: int) -> Tensor:
    """Return `(output_length, 39)` mean-normalized MFCCs and their deltas from `(frames, bins)` log-mel features.

    The observations are evenly spaced over the utterance, like the encoder's output frames.
    """
    frame_count, bin_count = features.shape
    cepstrum_count = min(_CEPSTRUM_COUNT, bin_count)
    angles = math.pi / bin_count * (torch.arange(bin_count)[:, None] + 0.5) * torch.arange(cepstrum_count)
    cepstra = features @ angles.cos() / math.sqrt(bin_count)
    cepstra = cepstra - cepstra.mean(0)
    center_frames = ((torch.arange(output_length) + 0.5) * frame_count / max(1, output_length)).long()
    offsets = torch.arange(3 * _WINDOW_FRAMES) - 3 * _WINDOW_FRAMES // 2
    frame_indices = (center_frames[:, None] + offsets).clamp(0, frame_count - 1)
    windows = cepstra[frame_indices].unflatten(1, (3, _WINDOW_FRAMES)).mean(2)
    previous, current, following = windows.unbind(1)
    return torch.cat([current, following - previous, following + previous - 2 * current], 1)


@dataclass(frozen=True)
class MonophoneGmm:
    """A mixture of diagonal Gaussians for each context-independent HMM state."""

    means: Tensor
    """`(states, components, dim)`."""
    variances: Tensor
    """`(states, components, dim)`."""
    log_weights: Tensor
    """`(states, components)`."""

    def compute_component_scores(self, observations: Tensor) -> Tensor:
        """Return `(frames, states, components)` weighted log-likelihoods, up to a constant, of `(frames, dim)`."""
        precisions = self.variances.reciprocal().flatten(0, 1)
        means = self.means.flatten(0, 1)
        constants = self.log_weights.flatten() - 0.5 * (means.square() * precisions - precisions.log()).sum(1)
        scores = observations @ (means * precisions).T - 0.5 * observations.square() @ precisions.T + constants
        return scores.unflatten(1, self.log_weights.shape)

    def score_batch(self, features: Tensor, feature_lengths: Tensor, output_lengths: Tensor) -> Tensor:
        """Return `(batch, output frames, states)` scaled log-likelihoods of `(batch, frames, bins)` features."""
        scores = []
        for row, output_length in enumerate(output_lengths.tolist()):
            observations = compute_observations(features[row, : feature_lengths[row]], output_length)
            scores.append(self.compute_component_scores(observations).logsumexp(2))
        return ACOUSTIC_SCALE * pad_sequence(scores, batch_first=True)

    def split_components(self) -> "MonophoneGmm":
        """Return a copy with each Gaussian replaced by two whose means are slightly apart."""
        offsets = 0.2 * self.variances.sqrt()
        means = torch.cat([self.means + offsets, self.means - offsets], 1)
        return MonophoneGmm(means, self.variances.repeat(1, 2, 1), self.log_weights.repeat(1, 2) - math.log(2))


def _make_flat_start(observations: Tensor, state_count: int) -> MonophoneGmm:
    """Return a GMM in which every state has the global distribution, except that silence has the quietest frames'."""
    means = observations.mean(0).repeat(state_count, 1, 1)
    variances = observations.var(0, unbiased=False).clamp(min=1e-4).repeat(state_count, 1, 1)
    energies = observations[:, 0]
    quiet_observations = observations[energies <= energies.quantile(_SILENCE_QUANTILE)]
    silence_states = slice(STATES_PER_UNIT * SILENCE_ID, STATES_PER_UNIT * (SILENCE_ID + 1))
    means[silence_states] = quiet_observations.mean(0)
    variances[silence_states] = quiet_observations.var(0, unbiased=False).maximum(0.05 * variances[0, 0])
    return MonophoneGmm(means, variances, torch.zeros(state_count, 1))


def _compute_state_posteriors(scores: Sequence[Tensor], graphs: Sequence[TrainingGraph]) -> Tensor:
    """Return the concatenated `(frames, states)` posteriors for each utterance's `(frames, states)` scores."""
    posteriors = []
    for start in range(0, len(graphs), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        lengths = torch.tensor([len(utterance_scores) for utterance_scores in scores[batch]])
        padded_scores = pad_sequence(list(scores[batch]), batch_first=True)
        _, padded_posteriors = compute_graph_posteriors(padded_scores, lengths, graphs[batch])
        posteriors += [padded[:length] for padded, length in zip(padded_posteriors, lengths.tolist(), strict=True)]
    return torch.cat(posteriors)


def _estimate_gmm(observations: Tensor, responsibilities: Tensor) -> MonophoneGmm:
    """Run the M-step on `(frames, dim)` observations and their `(frames, states, components)` posteriors."""
    global_variance = observations.var(0, unbiased=False).clamp(min=1e-4)
    counts = responsibilities.sum(0)[:, :, None]
    sums = torch.einsum("fsc,fd->scd", responsibilities, observations)
    squared_sums = torch.einsum("fsc,fd->scd", responsibilities, observations.square())
    means = sums / (counts + 1)  # The extra frame keeps an unused state at the global mean, which is about 0.
    squared_deviations = squared_sums - 2 * means * sums + counts * means.square()
    variances = (squared_deviations + _PRIOR_FRAME_COUNT * global_variance) / (counts + _PRIOR_FRAME_COUNT)
    log_weights = functional.log_softmax((counts[:, :, 0] + 1).log(), 1)
    return MonophoneGmm(means, variances.maximum(0.05 * global_variance), log_weights)


def train_monophone_gmm(
    observations: Sequence[Tensor], texts: Sequence[str], tokenizer: PhoneTokenizer
) -> MonophoneGmm:
    """Train a GMM from a flat start on each utterance's `(frames, dim)` observations and its transcript."""
    token_count = len(tokenizer)
    monophone_table = np.tile(np.arange(token_count), (token_count, 1))
    graphs = [build_hmm_graph(tokenizer.encode_word_alternatives(text), monophone_table, SILENCE_ID) for text in texts]
    lengths = [len(utterance_observations) for utterance_observations in observations]
    frames = torch.cat(list(observations))
    gmm = _make_flat_start(frames, STATES_PER_UNIT * token_count)
    for iteration in range(_ITERATION_COUNT):
        component_scores = gmm.compute_component_scores(frames)
        acoustic_scale = ACOUSTIC_SCALE * min(1, (iteration + 1.5) / (_ANNEALING_ITERATIONS + 1.5))
        state_scores = acoustic_scale * component_scores.logsumexp(2)
        posteriors = _compute_state_posteriors(state_scores.split(lengths), graphs)
        if iteration < _ANNEALING_ITERATIONS:
            token_posteriors = posteriors.unflatten(1, (token_count, STATES_PER_UNIT)).sum(2)
            posteriors = token_posteriors.repeat_interleave(STATES_PER_UNIT, 1)
        gmm = _estimate_gmm(frames, component_scores.softmax(2) * posteriors[:, :, None])
        if iteration == _SPLIT_ITERATION:
            gmm = gmm.split_components()
    return gmm


def bootstrap_gmm(examples: ExampleIndex, encoder: Encoder) -> MonophoneGmm:
    """Train a GMM at the frame rate of `encoder`, on the shortest `examples`, whose alignment is least ambiguous."""
    assert isinstance(examples.tokenizer, PhoneTokenizer)
    shortest_indices = np.argsort(examples.frame_counts, kind="stable")
    cumulative_seconds = FRAME_SHIFT_SECONDS * np.cumsum(examples.frame_counts[shortest_indices])
    example_count = 1 + np.searchsorted(cumulative_seconds, _TRAINING_SECONDS)
    selected_examples = examples.read_examples(shortest_indices[:example_count])
    observations = []
    for example in selected_examples:
        features = torch.from_numpy(example.features.load())
        observations.append(compute_observations(features, encoder.compute_output_length(len(features))))
    return train_monophone_gmm(observations, [example.text for example in selected_examples], examples.tokenizer)
