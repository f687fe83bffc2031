"""Loads batches in persistent `DataLoader` worker processes."""

import signal
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from khumbu.training.data.batches import Batch, Epoch, TrainingSet


def _initialize_worker(worker_id: int) -> None:
    """Ignore termination signals, so that a signal to the entire job leaves workers alive until the checkpoint."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)


class _BatchDataset:
    """Maps `(epoch_index, batch_index)` to a batch. Each worker derives an epoch's batches from the seed, once."""

    def __init__(self, training_set: TrainingSet) -> None:
        self._training_set = training_set
        self._epoch: Epoch | None = None

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        epoch_index, batch_index = key
        if self._epoch is None or self._epoch.epoch_index != epoch_index:
            self._epoch = self._training_set.make_epoch(epoch_index)
        return self._epoch[batch_index]


class BatchLoader:
    """Prefetches the batches of any epoch, with worker processes that persist across epochs."""

    def __init__(self, training_set: TrainingSet, worker_count: int, pin_memory: bool) -> None:
        """With a `worker_count` of 0, the calling process loads each batch on demand."""
        self._sampler_keys: list[tuple[int, int]] = []
        dataset: Any = _BatchDataset(training_set)
        self._data_loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._sampler_keys,
            num_workers=worker_count,
            pin_memory=pin_memory,
            worker_init_fn=_initialize_worker,
            persistent_workers=worker_count > 0,
        )

    def load_batches(self, epoch_index: int, batch_indices: Sequence[int]) -> Iterator[Batch]:
        """Return an iterator over an epoch's `batch_indices`, in order. This invalidates any earlier iterator."""
        self._sampler_keys[:] = [(epoch_index, batch_index) for batch_index in batch_indices]
        return iter(self._data_loader)
