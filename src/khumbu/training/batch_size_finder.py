"""Finds a batch size that fits in device memory, by running the worst-case batches before training starts."""

import math
from dataclasses import replace

from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.training.data.batches import TrainingSet
from khumbu.training.trainer import Trainer


def find_max_batch_seconds(trainer: Trainer, training_set: TrainingSet) -> float:
    """Return a batch duration in seconds, at most `training_set.batch_seconds`, that fits in memory on every rank.

    If the configured duration does not fit, set `trainer.max_batch_frames` so that such batches are split into
    micro-batches. The weights are not updated.
    """
    view_count = training_set.view_count
    batch_seconds = training_set.batch_seconds
    while True:
        # The trainer lowers max_batch_frames when a batch runs out of memory.
        trainer.max_batch_frames = math.inf
        trainer.reset_graphs(round(batch_seconds / FRAME_SHIFT_SECONDS * view_count))
        resized_set = replace(training_set, batch_seconds=batch_seconds)
        for batch in resized_set.make_epoch(0).get_worst_case_batches():
            trainer.accumulate_gradients([batch], warmup_fraction=1)
            trainer.optimizer.flat_parameters.zero_grads()
        if trainer.max_batch_frames == math.inf:
            break
        limit_seconds = trainer.max_batch_frames * FRAME_SHIFT_SECONDS / view_count
        reduced_seconds = 0.8 * min(batch_seconds, limit_seconds)
        batch_seconds = math.ceil(reduced_seconds * 100) / 100
    if batch_seconds < training_set.batch_seconds:
        trainer.max_batch_frames = 1.1 * batch_seconds / FRAME_SHIFT_SECONDS * view_count
    return min(trainer.distributed.all_gather(batch_seconds))
