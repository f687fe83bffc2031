"""Tests of the builtin and k2 loss engines against brute-force sums over all enumerated paths."""

import itertools
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor
from torch.nn import functional

from khumbu.config.recipe import LossConfig
from khumbu.losses.builtin import BuiltinEngine
from khumbu.losses.pruned import MAX_LOGITS_PER_CHUNK, BatchLoss, compute_prune_range, compute_pruned_transducer_loss
from khumbu.training.engine_selection import select_loss_engine

VOCABULARY_SIZE = 5
SEEDS = st.integers(0, 10**6)
parametrize_engine = pytest.mark.parametrize("engine_name", ["builtin", pytest.param("k2", marks=pytest.mark.k2)])
parametrize_topology = pytest.mark.parametrize("topology", ["regular", "modified"])


class Arc(NamedTuple):
    """A transducer arc, identified by its source node and by whether it emits a token or a blank."""

    frame: int
    position: int
    emits_token: bool


class RandomBatch(NamedTuple):
    """The inputs of a loss. `LossEngine` documents the shapes."""

    am_logits: Tensor
    lm_logits: Tensor
    targets: Tensor
    input_lengths: Tensor
    target_lengths: Tensor

    @property
    def logits(self):
        return self.am_logits, self.lm_logits

    @property
    def targets_and_lengths(self):
        return self.targets, self.input_lengths, self.target_lengths


def make_length_pair_strategy(input_length_range, target_length_range, max_batch_size):
    """Return a Hypothesis strategy for lists of (input_length, target_length) within the inclusive ranges."""
    length_pair = st.tuples(st.integers(*input_length_range), st.integers(*target_length_range))
    return st.lists(length_pair, min_size=1, max_size=max_batch_size)


def enumerate_transducer_paths(frame_count, target_length, topology):
    """Yield every path through the transducer lattice as a list of `Arc`."""
    if topology == "modified":
        arc_count = frame_count
        candidate_indices = range(arc_count)
    else:
        arc_count = frame_count + target_length
        candidate_indices = range(arc_count - 1)  # The last arc is always a blank.
    for token_arc_indices in itertools.combinations(candidate_indices, target_length):
        frame = 0
        position = 0
        path = []
        for arc_index in range(arc_count):
            emits_token = arc_index in token_arc_indices
            path.append(Arc(frame, position, emits_token))
            if topology == "modified" or not emits_token:
                frame += 1
            if emits_token:
                position += 1
        yield path


def compute_brute_force_transducer_losses(log_probs, batch, topology, ranges=None):
    """Return `(batch,)` losses for `log_probs` `(batch, frames, positions, vocabulary)`, over the paths in `ranges`."""
    losses = []
    for index, utterance_log_probs in enumerate(log_probs):
        frame_count = int(batch.input_lengths[index])
        target = batch.targets[index, : batch.target_lengths[index]].tolist()
        paths = enumerate_transducer_paths(frame_count, len(target), topology)
        if ranges is not None:
            bands = ranges[index].tolist()
            paths = [path for path in paths if all(arc.position in bands[arc.frame] for arc in path)]
        path_scores = []
        for path in paths:
            path_score = 0
            for arc in path:
                label = target[arc.position] if arc.emits_token else 0
                path_score = path_score + utterance_log_probs[arc.frame, arc.position, label]
            path_scores.append(path_score)
        losses.append(-torch.stack(path_scores).logsumexp(0))
    return torch.stack(losses)


def make_random_batch(length_pairs, seed, device, vocabulary_size=VOCABULARY_SIZE):
    """Return a `RandomBatch` with one utterance for each (input_length, target_length) in `length_pairs`."""
    torch.manual_seed(seed)
    batch_size = len(length_pairs)
    input_lengths, target_lengths = torch.tensor(length_pairs, device=device).T
    max_input_length = int(input_lengths.max())
    max_target_length = max(1, int(target_lengths.max()))
    targets = torch.randint(1, vocabulary_size, (batch_size, max_target_length), device=device)
    targets *= torch.arange(max_target_length, device=device) < target_lengths[:, None]
    am_logits = torch.randn(batch_size, max_input_length, vocabulary_size, device=device, requires_grad=True)
    lm_logits = torch.randn(batch_size, max_target_length + 1, vocabulary_size, device=device, requires_grad=True)
    return RandomBatch(am_logits, lm_logits, targets, input_lengths.contiguous(), target_lengths.contiguous())


def make_output_layer(device):
    output_layer = torch.nn.Linear(VOCABULARY_SIZE, VOCABULARY_SIZE, device=device)
    output_layer.weight.data *= 4
    return output_layer


def compute_joiner_log_probs(output_layer, batch):
    """Return the unpruned joiner's log-probabilities, `(batch, frames, positions, vocabulary)`."""
    activations = (batch.am_logits[:, :, None] + batch.lm_logits[:, None]).tanh()
    return output_layer(activations).log_softmax(-1)


def assert_relative_error_is_small(actual, expected):
    """Assert that the maximum error is within 1e-4 of the maximum magnitude of `expected`."""
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def assert_losses_and_gradients_match(actual, expected, inputs):
    """Compare two losses per utterance, and the gradients of their weighted sums with respect to `inputs`."""
    if isinstance(actual, BatchLoss):
        actual_losses = actual.per_utterance
        actual_total = 0.7 * actual.total
        expected_total = 0.7 * expected.sum()
    else:
        utterance_weights = torch.arange(1, len(actual) + 1, device=actual.device)
        actual_losses = actual
        actual_total = (actual * utterance_weights).sum()
        expected_total = (expected * utterance_weights).sum()
    assert_relative_error_is_small(actual_losses, expected)
    actual_grads = torch.autograd.grad(actual_total, inputs, retain_graph=True)
    expected_grads = torch.autograd.grad(expected_total, inputs, retain_graph=True)
    for actual_grad, expected_grad in zip(actual_grads, expected_grads, strict=True):
        assert_relative_error_is_small(actual_grad, expected_grad)


def make_lengths_feasible(length_pairs, engine_name, topology):
    """Raise each input length to at least its target length, unless the engine supports more tokens than frames.

    Training excludes such utterances. Only the builtin regular topology accepts them; k2 1.23 fails an assertion.
    """
    if engine_name == "builtin" and topology == "regular":
        return length_pairs
    return [(max(input_length, target_length), target_length) for input_length, target_length in length_pairs]


@parametrize_engine
@parametrize_topology
@given(length_pairs=make_length_pair_strategy((1, 5), (0, 4), max_batch_size=3), seed=SEEDS)
def test_unpruned_transducer_losses_match_brute_force(engine_name, topology, device, length_pairs, seed):
    batch = make_random_batch(make_lengths_feasible(length_pairs, engine_name, topology), seed, device)
    engine = select_loss_engine(LossConfig(engine=engine_name, rnnt_topology=topology), device)
    output_layer = make_output_layer(device)
    lattice_width = batch.targets.shape[1] + 1
    simple_loss, pruned_loss = compute_pruned_transducer_loss(
        engine, batch.logits, batch.logits, output_layer, *batch.targets_and_lengths, lattice_width
    )

    joint_log_probs = (batch.am_logits[:, :, None] + batch.lm_logits[:, None]).log_softmax(-1)
    simple_log_probs = 0.75 * joint_log_probs + 0.25 * batch.lm_logits[:, None].log_softmax(-1)
    expected_simple_losses = compute_brute_force_transducer_losses(simple_log_probs, batch, topology)
    assert_losses_and_gradients_match(simple_loss, expected_simple_losses, batch.logits)

    joiner_log_probs = compute_joiner_log_probs(output_layer, batch)
    expected_pruned_losses = compute_brute_force_transducer_losses(joiner_log_probs, batch, topology)
    assert_losses_and_gradients_match(pruned_loss, expected_pruned_losses, batch.logits)


@parametrize_engine
@parametrize_topology
@given(length_pairs=make_length_pair_strategy((5, 7), (3, 5), max_batch_size=2), seed=SEEDS)
def test_pruned_loss_sums_only_paths_within_prune_ranges(
    monkeypatch, engine_name, topology, device, length_pairs, seed
):
    max_logit_count = 1001 if seed % 2 else 1  # One chunk per batch, or one per utterance.
    for device_category in MAX_LOGITS_PER_CHUNK:
        monkeypatch.setitem(MAX_LOGITS_PER_CHUNK, device_category, max_logit_count)
    batch = make_random_batch(length_pairs, seed, device)
    engine = select_loss_engine(LossConfig(engine=engine_name, rnnt_topology=topology), device)
    output_layer = make_output_layer(device)
    prune_range = 2
    _, occupancy = engine.compute_simple_loss(*batch.logits, *batch.targets_and_lengths)
    ranges = engine.compute_prune_ranges(occupancy, batch.input_lengths, batch.target_lengths, prune_range)

    _, actual = compute_pruned_transducer_loss(
        engine, batch.logits, batch.logits, output_layer, *batch.targets_and_lengths, prune_range
    )
    log_probs = compute_joiner_log_probs(output_layer, batch)
    expected = compute_brute_force_transducer_losses(log_probs, batch, topology, ranges)
    assert_losses_and_gradients_match(actual, expected, (*batch.logits, output_layer.weight, output_layer.bias))


@parametrize_engine
@parametrize_topology
@given(length_pairs=make_length_pair_strategy((1, 30), (0, 30), max_batch_size=5), seed=SEEDS)
def test_prune_ranges_always_contain_a_complete_path(engine_name, topology, device, length_pairs, seed):
    length_pairs = make_lengths_feasible([*length_pairs, (2, 10)], engine_name, topology)
    batch = make_random_batch(length_pairs, seed, device)
    engine = select_loss_engine(LossConfig(engine=engine_name, rnnt_topology=topology), device)
    output_layer = make_output_layer(device)
    requested_range = 2 + seed % 3
    prune_range = compute_prune_range(
        requested_range, batch.input_lengths.tolist(), batch.target_lengths.tolist(), batch.targets.shape[1]
    )
    scaled_logits = (4 * batch.am_logits, 4 * batch.lm_logits)
    simple_loss, pruned_loss = compute_pruned_transducer_loss(
        engine, scaled_logits, scaled_logits, output_layer, *batch.targets_and_lengths, prune_range
    )
    gradients = torch.autograd.grad(simple_loss.total + pruned_loss.total, batch.logits)
    assert all(tensor.isfinite().all() for tensor in (*simple_loss, *pruned_loss, *gradients))


def collapse_ctc_path(path):
    """Merge repeated tokens, then remove blanks."""
    return [token for token, _ in itertools.groupby(path) if token != 0]


def compute_brute_force_ctc_loss(log_probs, accepted_targets):
    """Return the loss of `log_probs` `(frames, vocabulary)` over all paths that collapse to an accepted target."""
    frame_count, vocabulary_size = log_probs.shape
    all_paths = itertools.product(range(vocabulary_size), repeat=frame_count)
    accepted_paths = [path for path in all_paths if collapse_ctc_path(path) in accepted_targets]
    path_tokens = torch.tensor(accepted_paths, device=log_probs.device)
    path_scores = log_probs.T.gather(0, path_tokens).sum(1)
    return -path_scores.logsumexp(0)


@parametrize_engine
@pytest.mark.parametrize("transcripts", [[[1, 1], [2], [], [1, 2, 1]], [[], []]])
def test_ctc_loss_matches_brute_force(engine_name, device, transcripts):
    length_pairs = [(3 + index % 3, len(transcript)) for index, transcript in enumerate(transcripts)]
    batch = make_random_batch(length_pairs, seed=0, device=device, vocabulary_size=3)
    for target, transcript in zip(batch.targets, transcripts, strict=True):
        target[: len(transcript)] = torch.tensor(transcript)
    log_probs = batch.am_logits.log_softmax(-1)
    engine = select_loss_engine(LossConfig(engine=engine_name), device)
    actual = engine.ctc_loss(log_probs, *batch.targets_and_lengths)
    expected = [
        compute_brute_force_ctc_loss(log_probs[index, : batch.input_lengths[index]], [transcript])
        for index, transcript in enumerate(transcripts)
    ]
    assert_losses_and_gradients_match(actual, torch.stack(expected), [batch.am_logits])


@given(length_pairs=make_length_pair_strategy((150, 400), (0, 70), max_batch_size=3), seed=SEEDS)
def test_ctc_loss_of_long_utterances_matches_pytorch_float64(device, length_pairs, seed):
    batch = make_random_batch(length_pairs, seed, device)
    logits = 3 * batch.am_logits
    actual = BuiltinEngine(LossConfig()).ctc_loss(logits.log_softmax(-1), *batch.targets_and_lengths)
    reference_log_probs = logits.double().log_softmax(-1).transpose(0, 1)
    expected = functional.ctc_loss(reference_log_probs, *batch.targets_and_lengths, reduction="none")
    assert_losses_and_gradients_match(actual, expected, [batch.am_logits])


@pytest.mark.k2
def test_k2_ctc_loss_sums_over_alternative_pronunciations(device):
    batch = make_random_batch([(4, 2), (6, 2), (3, 0)], seed=0, device=device, vocabulary_size=4)
    pronunciations = [[[[1], [2, 3]], [[3]]], [[[1, 2], [1, 3], [2]], [[2], [1, 1]]], []]
    log_probs = batch.am_logits.log_softmax(-1)
    engine = select_loss_engine(LossConfig(engine="k2"), device)
    actual = engine.ctc_loss(log_probs, *batch.targets_and_lengths, pronunciations)
    expected = []
    for index, word_alternatives in enumerate(pronunciations):
        combinations = itertools.product(*word_alternatives)
        accepted_targets = [list(itertools.chain(*combination)) for combination in combinations]
        expected.append(compute_brute_force_ctc_loss(log_probs[index, : batch.input_lengths[index]], accepted_targets))
    assert_losses_and_gradients_match(actual, torch.stack(expected), [batch.am_logits])


@pytest.mark.k2
def test_modified_ctc_topology_allows_repeated_tokens_without_blank(device):
    log_probs = torch.randn(1, 2, 3, device=device).log_softmax(-1)
    targets = torch.tensor([[1, 1]], device=device)
    lengths = torch.tensor([2], device=device)
    engine = select_loss_engine(LossConfig(engine="k2", ctc_topology="modified"), device)
    loss = engine.ctc_loss(log_probs, targets, lengths, lengths)
    assert float(loss) == pytest.approx(-float(log_probs[0, :, 1].sum()), rel=1e-5)


@pytest.mark.k2
@parametrize_topology
@given(length_pairs=make_length_pair_strategy((45, 90), (0, 20), max_batch_size=5), seed=SEEDS)
def test_builtin_engine_matches_k2_engine(topology, device, length_pairs, seed):
    batch = make_random_batch([*length_pairs, (50, 8)], seed, device, vocabulary_size=40)
    config = LossConfig(engine="k2", rnnt_topology=topology)
    builtin_engine = BuiltinEngine(config)
    k2_engine = select_loss_engine(config, device)

    builtin_simple_losses, _ = builtin_engine.compute_simple_loss(*batch.logits, *batch.targets_and_lengths)
    k2_simple_losses, k2_occupancy = k2_engine.compute_simple_loss(*batch.logits, *batch.targets_and_lengths)
    assert_losses_and_gradients_match(builtin_simple_losses, k2_simple_losses, batch.logits)

    ranges = k2_engine.compute_prune_ranges(k2_occupancy, batch.input_lengths, batch.target_lengths, 5)
    utterance_indices = torch.arange(len(batch.targets))
    pruned_lm_logits = batch.lm_logits[utterance_indices[:, None, None], ranges]
    logits = 3 * (batch.am_logits[:, :, None] + pruned_lm_logits).tanh().detach()
    builtin_losses, builtin_grad = builtin_engine.compute_pruned_loss(
        logits.clone(), ranges, *batch.targets_and_lengths
    )
    k2_losses, k2_grad = k2_engine.compute_pruned_loss(logits.clone(), ranges, *batch.targets_and_lengths)
    assert_relative_error_is_small(builtin_losses, k2_losses)
    assert_relative_error_is_small(builtin_grad, k2_grad)

    builtin_ctc_losses = builtin_engine.ctc_loss(batch.am_logits.log_softmax(-1), *batch.targets_and_lengths)
    k2_ctc_losses = k2_engine.ctc_loss(batch.am_logits.log_softmax(-1), *batch.targets_and_lengths)
    assert_losses_and_gradients_match(builtin_ctc_losses, k2_ctc_losses, [batch.am_logits])
