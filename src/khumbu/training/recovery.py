"""Fault tolerance: resuming, checkpointing periodically and on a signal, and rolling back after divergence."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from khumbu.base.errors import DeadlineReached, Interrupted, UserError
from khumbu.training.checkpoints import CheckpointManager, TrainingState, restore_checkpoint
from khumbu.training.divergence import MAX_ROLLBACKS
from khumbu.training.trainer import Trainer, build_initial_model

log = logging.getLogger(__name__)

TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class RecoveryManager:
    """Saves and restores a trainer's checkpoints. All ranks must make the same calls; only rank 0 writes files."""

    def __init__(self, trainer: Trainer, checkpoint_directory: Path, deadline: float) -> None:
        """`deadline` is the Unix time after which training must save a checkpoint and stop."""
        self._trainer = trainer
        self._distributed = trainer.distributed
        self._checkpoints = CheckpointManager(checkpoint_directory, trainer.config.train.keep_epochs)
        self._deadline = deadline
        self._start_time = time.monotonic()
        self._last_save_time = self._start_time
        self._has_received_signal = False
        self._is_any_rank_interrupted = False
        self._is_deadline_reached = False

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self._has_received_signal = True

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Make SIGINT and SIGTERM request a final checkpoint, instead of terminating, while the context is active.

        This has no effect outside the main thread, the only one to which Python delivers signals.
        """
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for signal_number in TERMINATION_SIGNALS:
                previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def resume_from_checkpoint(self) -> TrainingState:
        """Restore the newest readable checkpoint and return its state, or the initial state if there is none."""
        path = self._distributed.run_on_rank_zero(self._checkpoints.find_latest_checkpoint)
        if path is None:
            return TrainingState()
        log.info("Resuming from %s.", path.name)
        state = restore_checkpoint(path, self._trainer.model, self._trainer.optimizer)
        self._start_time -= state.seconds
        return state

    def should_save_checkpoint(self) -> bool:
        """Return whether, on any rank, `train.checkpoint_minutes` elapsed, a signal arrived or the deadline passed."""
        interval_seconds = 60 * self._trainer.config.train.checkpoint_minutes
        is_interval_elapsed = time.monotonic() - self._last_save_time > interval_seconds
        is_deadline_reached = time.time() > self._deadline
        flags = self._distributed.all_reduce_flags(is_interval_elapsed, self._has_received_signal, is_deadline_reached)
        _, self._is_any_rank_interrupted, self._is_deadline_reached = flags
        return any(flags)

    def save_checkpoint(self, state: TrainingState) -> None:
        """Update `state.seconds` and save a checkpoint.

        Then raise `Interrupted` or `DeadlineReached` if `should_save_checkpoint` detected a signal or the deadline.
        """
        state.seconds = time.monotonic() - self._start_time
        path = self._distributed.run_on_rank_zero(
            lambda: self._checkpoints.save_checkpoint(self._trainer.model, self._trainer.optimizer, state)
        )
        self._last_save_time = time.monotonic()
        if self._is_any_rank_interrupted:
            log.warning("The checkpoint was saved as %s.", path.name)
            raise Interrupted("Training was interrupted. Run again to resume.")
        if self._is_deadline_reached:
            log.warning(
                "The job's time limit is approaching. The checkpoint was saved as %s, and the job will be requeued.",
                path.name,
            )
            raise DeadlineReached

    def roll_back_to_checkpoint(self, diverged_state: TrainingState) -> TrainingState:
        """Restore the last good checkpoint, or else the initial model, and return its state with one more rollback.

        Each rollback halves the learning rate. Raise `UserError` if there were `MAX_ROLLBACKS` already.
        """
        trainer = self._trainer
        last_good_step = diverged_state.divergence_detector.last_good_step
        rollback_count = diverged_state.divergence_detector.rollback_count
        if rollback_count == MAX_ROLLBACKS:
            raise UserError(
                f"Training diverged at step {diverged_state.step}, after {MAX_ROLLBACKS} rollbacks that each halved "
                "the learning rate. Check the utterances listed in the log, or lower train.lr under a new --name."
            )
        path = self._distributed.run_on_rank_zero(lambda: self._checkpoints.find_latest_checkpoint(last_good_step))
        if path:
            state = restore_checkpoint(path, trainer.model, trainer.optimizer)
        else:
            state = TrainingState()
            trainer.model.load_state_dict(build_initial_model(trainer.config, trainer.objective.tokenizer).state_dict())
            trainer.optimizer.reset_state()
        rollback_count += 1
        state.divergence_detector.rollback_count = rollback_count
        state.divergence_detector.last_good_step = state.step
        log.warning(
            "Training diverged by step %d. Rolling back to %s, at 1/%d of the learning rate (attempt %d of %d).",
            diverged_state.step,
            path.name if path else "the initial weights",
            2**rollback_count,
            rollback_count,
            MAX_ROLLBACKS,
        )
        self._distributed.all_gather(None)  # A barrier: all ranks must read the checkpoint before it is overwritten.
        self.save_checkpoint(state)
        return state
