"""The training loop: runs epochs and steps, with dev evaluation, checkpointing and rollback."""

import math
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import torch

from khumbu.base.progress import ProgressCallback, open_progress_bar
from khumbu.config.recipe import LossConfig
from khumbu.training.checkpoints import TrainingState
from khumbu.training.data.batches import Batch, Epoch, TrainingSet
from khumbu.training.data.loader import BatchLoader
from khumbu.training.divergence import WINDOW_STEPS
from khumbu.training.evaluation import DevSet
from khumbu.training.monitor import TrainingMonitor
from khumbu.training.recovery import RecoveryManager
from khumbu.training.trainer import Trainer

_MAX_LOADER_WORKERS = 8
_MAX_DEFAULT_WARMUP_STEPS = 2000


def _count_batches_per_step(trainer: Trainer) -> int:
    return trainer.config.train.count_batches_per_step(trainer.distributed.world_size)


def _compute_warmup_fraction(config: LossConfig, step: int, planned_step_count: int) -> float:
    """Return the completed fraction of the loss warm-up at `step`, from 0 to 1."""
    warmup_steps = config.warmup_steps
    if warmup_steps is None:
        warmup_steps = min(_MAX_DEFAULT_WARMUP_STEPS, planned_step_count // 10)
    if not warmup_steps:
        return 1
    return min(1, step / warmup_steps)


def _make_batch_loader(trainer: Trainer, training_set: TrainingSet) -> BatchLoader:
    is_gpu = trainer.model.device.type == "cuda"
    # On a CPU, loader workers would compete with training for cores.
    worker_count = min(_MAX_LOADER_WORKERS, torch.get_num_threads()) if is_gpu else 0
    return BatchLoader(training_set, worker_count, pin_memory=is_gpu)


def _load_step_batches(
    trainer: Trainer, loader: BatchLoader, epoch: Epoch, first_batch_index: int
) -> Iterator[list[Batch]]:
    """Yield this rank's batches for each step. A step's consecutive batches are assigned to the ranks round-robin."""
    distributed = trainer.distributed
    batches_per_step = _count_batches_per_step(trainer)
    indices_by_step = []
    for start in range(first_batch_index, len(epoch), batches_per_step):
        stop = min(start + batches_per_step, len(epoch))
        indices_by_step.append(range(start + distributed.rank, stop, distributed.world_size))
    batch_indices = [index for step_indices in indices_by_step for index in step_indices]
    batches = loader.load_batches(epoch.epoch_index, batch_indices)
    for step_indices in indices_by_step:
        yield list(islice(batches, len(step_indices)))


def _run_epoch(
    trainer: Trainer,
    loader: BatchLoader,
    epoch: Epoch,
    state: TrainingState,
    monitor: TrainingMonitor,
    recovery: RecoveryManager,
    report_progress: ProgressCallback,
) -> None:
    """Train from batch `state.batch` to the end of `epoch`, updating `state`. Return early if the run diverges."""
    epoch_count = trainer.config.train.epochs
    batches_per_step = _count_batches_per_step(trainer)
    for batches in _load_step_batches(trainer, loader, epoch, state.batch):
        progress = (state.epoch + state.batch / len(epoch)) / epoch_count
        scheduled_learning_rate = trainer.optimizer.get_learning_rate(state.step, state.epoch, progress)
        learning_rate = scheduled_learning_rate / 2**state.divergence_detector.rollback_count
        warmup_fraction = _compute_warmup_fraction(trainer.config.loss, state.step, monitor.planned_step_count)
        result = trainer.train_step(batches, state.step, learning_rate, warmup_fraction, state.seen)

        step_batch_count = min(batches_per_step, len(epoch) - state.batch)
        state.step += 1
        state.batch += step_batch_count
        state.seen += step_batch_count
        monitor.record_step(batches, result, learning_rate, state)
        report_progress(f"Training, epoch {state.epoch + 1} of {epoch_count}", progress, 1)

        should_save = recovery.should_save_checkpoint()
        if should_save or state.step % WINDOW_STEPS == 0 or state.batch == len(epoch):
            monitor.collect_losses(state)
        if state.divergence_detector.has_diverged:
            return
        if should_save:
            recovery.save_checkpoint(state)


def _finish_epoch(state: TrainingState, dev_metrics: dict[str, float]) -> None:
    """Append the epoch's metrics to `state.history`, and advance `state` to the start of the next epoch."""
    train_loss = state.epoch_loss_sum / max(1, state.epoch_token_count)
    state.history.append(dev_metrics | {"train_loss": train_loss})
    state.epoch += 1
    state.batch = 0
    state.epoch_loss_sum = 0
    state.epoch_token_count = 0


def run_training_loop(
    trainer: Trainer,
    training_set: TrainingSet,
    dev_set: DevSet,
    experiment_directory: Path,
    deadline: float = math.inf,
) -> TrainingState:
    """Train for `train.epochs` epochs, resuming from the newest checkpoint if any, and return the final state.

    Checkpoints and TensorBoard logs are written under `experiment_directory`. After `deadline`, a Unix time, the loop
    saves a checkpoint and raises `DeadlineReached`.
    """
    epoch_count = trainer.config.train.epochs
    loader = _make_batch_loader(trainer, training_set)
    recovery = RecoveryManager(trainer, experiment_directory / "checkpoints", deadline)
    state = recovery.resume_from_checkpoint()
    steps_per_epoch = math.ceil(len(training_set.make_epoch(0)) / _count_batches_per_step(trainer))
    planned_step_count = epoch_count * steps_per_epoch
    monitor = TrainingMonitor(experiment_directory / "tensorboard", trainer, dev_set, state.step, planned_step_count)
    with closing(monitor), recovery.defer_signals(), open_progress_bar() as report_progress:
        while state.epoch < epoch_count:
            _run_epoch(trainer, loader, training_set.make_epoch(state.epoch), state, monitor, recovery, report_progress)
            if state.divergence_detector.has_diverged:
                state = recovery.roll_back_to_checkpoint(state)
                continue
            _finish_epoch(state, dev_set.evaluate(trainer.model))
            recovery.save_checkpoint(state)
            monitor.log_epoch(state)
        report_progress("Training", 1, 1)
    return state
