"""Checkpoint averaging, with the number of checkpoints selected by dev loss."""

import logging
from collections.abc import Sequence
from pathlib import Path

from khumbu.models.model import Model
from khumbu.training.checkpoints import load_weights, read_weights
from khumbu.training.evaluation import DevSet

log = logging.getLogger(__name__)

_MAX_CHECKPOINTS_WITHOUT_IMPROVEMENT = 3


def average_checkpoints(model: Model, checkpoint_paths: Sequence[Path], dev_set: DevSet) -> int:
    """Load into `model` the mean of the first N checkpoints, for the N with the lowest dev loss, and return N.

    `checkpoint_paths` is ordered newest first. The search stops early once more checkpoints do not lower the loss.
    """
    mean_weights = read_weights(checkpoint_paths[0])
    best_weights = mean_weights
    best_loss = float("inf")
    best_checkpoint_count = 1
    for checkpoint_count, path in enumerate(checkpoint_paths, 1):
        weights = read_weights(path)
        mean_weights = {
            name: mean.lerp(weights.get(name, mean), 1 / checkpoint_count) for name, mean in mean_weights.items()
        }
        load_weights(model, mean_weights)
        loss = dev_set.evaluate(model)["loss"]
        log.debug("The average of the last %d epochs has a dev loss of %.4f.", checkpoint_count, loss)
        if loss < best_loss:
            best_loss = loss
            best_checkpoint_count = checkpoint_count
            best_weights = mean_weights
        elif checkpoint_count >= best_checkpoint_count + _MAX_CHECKPOINTS_WITHOUT_IMPROVEMENT:
            break
    load_weights(model, best_weights)
    return best_checkpoint_count
