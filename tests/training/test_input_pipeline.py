"""The training input pipeline: example filtering, batching, augmentation and loader workers."""

import copy
import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import NO_AUGMENTATION, TEXTS, build_example_index, make_cuts_with_features, make_training_setup

from khumbu.features.store import StoredFeatures
from khumbu.training.data.augmentation import augment_features
from khumbu.training.data.loader import BatchLoader


def test_untrainable_utterances_are_excluded_with_reasons(tmp_path):
    utterances = [(40, "a" * 8), (60, "a" * 8), (8, "ababababab"), (300, "ab " * 2000), (50, ""), (4100, "a")]
    trainer = make_training_setup(tmp_path).trainer
    examples, exclusion_reasons = build_example_index(tmp_path, utterances, trainer)
    assert [example.id for example in examples.read_examples(range(len(examples)))] == ["u1", "u4"]
    assert "8 tokens require 15 encoder frames, but its 0.40 s of audio produce 10" in exclusion_reasons["u0"]
    assert "train.max_seconds" in exclusion_reasons["u5"]
    assert exclusion_reasons.keys() == {"u0", "u2", "u3", "u5"}


@given(seed=st.integers(0, 100), epoch_index=st.integers(0, 100))
def test_epoch_contains_each_utterance_once_and_supports_random_access(tmp_path, seed, epoch_index):
    training_set = make_training_setup(tmp_path, TEXTS, seed=seed, batch_seconds=3).training_set
    batches = list(training_set.make_epoch(epoch_index))
    actual_ids = [utterance_id for batch in batches for utterance_id in batch.utterance_ids]
    expected_ids = [f"u{index}" for index in range(len(TEXTS))]
    assert sorted(actual_ids) == sorted(expected_ids)
    assert all(batch.features.shape[0] * batch.features.shape[1] <= 303 for batch in batches)

    copied_epoch = copy.deepcopy(training_set).make_epoch(epoch_index)
    assert torch.equal(copied_epoch[3].features, batches[3].features)
    next_epoch = training_set.make_epoch(epoch_index + 1)
    assert [batch.utterance_ids for batch in next_epoch] != [batch.utterance_ids for batch in batches]


def test_augmentation_applies_configured_tempo_noise_masks_and_time_warp(tmp_path):
    rng = np.random.default_rng(0)
    ramp = np.arange(100, dtype="f4")[:, None].repeat(80, 1) / 20

    def augment_ramp(config, frame_count=100, noise_features=()):
        (augmented,) = augment_features(ramp, frame_count, config, noise_features, rng)
        return augmented

    np.testing.assert_allclose(augment_ramp(NO_AUGMENTATION), ramp, atol=1e-5)
    stretched = augment_ramp(NO_AUGMENTATION, frame_count=150)
    np.testing.assert_allclose(stretched[:, 0], np.linspace(0, 99 / 20, 150), atol=1e-5)

    noise_config = NO_AUGMENTATION.model_copy(update={"noise_probability": 1, "noise_snr": (10, 10)})
    (noise_cut,) = make_cuts_with_features(tmp_path / "noise", [(30, "")])
    noisy = augment_ramp(noise_config, noise_features=[StoredFeatures.from_cut(noise_cut)])
    energy_ratio = np.exp(noisy).sum() / np.exp(ramp).sum()
    assert energy_ratio == pytest.approx(1.1, rel=1e-3)

    mask_config = NO_AUGMENTATION.model_copy(update={"mask_probability": 1, "frequency_masks": 0})
    masked_frame_counts = []
    for _ in range(30):
        is_masked = abs(augment_ramp(mask_config) - ramp) > 1e-4
        masked_frame_counts.append(is_masked.any(1).sum())
    assert 0 < max(masked_frame_counts) <= 15

    warp_config = mask_config.model_copy(update={"time_masks": 0, "time_warp": 20})
    warped = augment_ramp(warp_config)[:, 0]
    assert (np.diff(warped) > 0).all()
    assert 0 < abs(warped - ramp[:, 0]).max() <= 1


@pytest.mark.slow
def test_loader_workers_persist_across_epochs_and_match_in_process_batches(tmp_path):
    training_set = make_training_setup(tmp_path).training_set
    existing_processes = set(multiprocessing.active_children())
    loader = BatchLoader(training_set, worker_count=2, pin_memory=False)
    next(loader.load_batches(5, [0, 1, 2, 3]))  # A rollback also leaves an epoch's iterator unfinished.
    batch_indices = [4, 1, 2]
    worker_pids_by_epoch = []
    for epoch_index in 0, 1:
        batches = loader.load_batches(epoch_index, batch_indices)
        for batch_index, batch in zip(batch_indices, batches, strict=True):
            assert torch.equal(batch.features, training_set.make_epoch(epoch_index)[batch_index].features)
        workers = set(multiprocessing.active_children()) - existing_processes
        worker_pids_by_epoch.append({worker.pid for worker in workers})
    assert len(worker_pids_by_epoch[0]) == 2
    assert worker_pids_by_epoch[0] == worker_pids_by_epoch[1]
