"""Detects training divergence, as distinct from a transient loss spike.

Detection depends only on the losses, so a resumed run makes the same decisions as an uninterrupted one.
"""

from dataclasses import dataclass

WINDOW_STEPS = 50
"""The number of steps over which the loss is averaged."""
MAX_BAD_WINDOWS = 3
"""The number of consecutive high-loss windows that counts as divergence."""
MAX_ROLLBACKS = 3
"""The number of rollbacks after which another divergence is an error."""


@dataclass
class DivergenceDetector:
    """Compares the per-token loss of each window of `WINDOW_STEPS` steps with that of the best earlier window.

    A run has diverged after `MAX_BAD_WINDOWS` consecutive high-loss windows, or after one window in which most steps
    were skipped. Checkpoints store all fields.
    """

    window_step_count: int = 0
    window_skipped_count: int = 0
    window_loss_sum: float = 0
    window_token_count: int = 0
    best_window_loss: float | None = None
    """The lowest per-token loss of any window."""
    bad_window_count: int = 0
    """The number of consecutive high-loss windows, up to the last complete one."""
    last_good_step: int = 0
    """Checkpoints up to this step were followed by a complete good window, so they are safe rollback targets."""
    rollback_count: int = 0
    """The number of rollbacks so far. Each one halves the learning rate."""

    def record_step(self, step: int, loss_sum: float, token_count: int, update_applied: bool) -> None:
        """Add one step to the current window. `step` is the number of completed steps, including this one."""
        self.window_step_count += 1
        if update_applied:
            self.window_loss_sum += loss_sum
            self.window_token_count += token_count
        else:
            self.window_skipped_count += 1
        if step % WINDOW_STEPS == 0:
            self._evaluate_window(step)
            self._reset_window()

    def _evaluate_window(self, end_step: int) -> None:
        window_loss = self.window_loss_sum / max(1, self.window_token_count)
        best_loss = self.best_window_loss
        if 2 * self.window_skipped_count > self.window_step_count:
            self.bad_window_count = MAX_BAD_WINDOWS
        elif best_loss is not None and window_loss > 1.5 * best_loss + 1:
            self.bad_window_count += 1
        else:
            self.best_window_loss = window_loss if best_loss is None else min(window_loss, best_loss)
            self.bad_window_count = 0
            self.last_good_step = end_step - WINDOW_STEPS

    def _reset_window(self) -> None:
        self.window_step_count = 0
        self.window_skipped_count = 0
        self.window_loss_sum = 0
        self.window_token_count = 0

    @property
    def has_diverged(self) -> bool:
        return self.bad_window_count >= MAX_BAD_WINDOWS
