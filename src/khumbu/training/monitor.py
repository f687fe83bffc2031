"""Reports training metrics to the log and TensorBoard, and warns about non-finite losses and all-blank output."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from khumbu.base.errors import format_truncated_list
from khumbu.base.optional import is_installed
from khumbu.training.checkpoints import TrainingState
from khumbu.training.data.batches import Batch
from khumbu.training.evaluation import DevSet
from khumbu.training.trainer import StepResult, Trainer

log = logging.getLogger(__name__)

_BLANK_CHECK_STEP = 2000
"""The first step at which all-blank output is reported. It is normal earlier, while the learning rate and the pruned
loss warm up, and a run with fewer steps does not leave that phase any sooner."""
_BLANK_CHECK_UTTERANCE_COUNT = 64
_MAX_LOGGED_UTTERANCE_IDS = 20


class _StepRecord(NamedTuple):
    """One rank's results of one step, on the host."""

    utterance_ids: list[str]
    token_count: int
    losses: dict[str, list[float]]
    """For each loss name, the value for each entry of `utterance_ids`."""
    update_applied: bool


class _PendingStep(NamedTuple):
    """One rank's results of one step, with the tensors still on the device."""

    utterance_ids: list[str]
    token_count: int
    result: StepResult

    def copy_to_host(self) -> _StepRecord:
        losses = {name: loss.tolist() for name, loss in self.result.losses.items()}
        return _StepRecord(self.utterance_ids, self.token_count, losses, bool(self.result.update_applied))


class TrainingMonitor:
    """Aggregates step results over all ranks, adds them to the training state, and logs them."""

    def __init__(
        self, tensorboard_directory: Path, trainer: Trainer, dev_set: DevSet, first_step: int, planned_step_count: int
    ) -> None:
        """TensorBoard events after `first_step`, the step that the run resumes from, are discarded."""
        self.planned_step_count = planned_step_count
        self._trainer = trainer
        self._dev_set = dev_set
        self._blank_check_step = max(_BLANK_CHECK_STEP, trainer.config.loss.warmup_steps or 0)
        self._pending_steps: list[_PendingStep] = []
        self._all_blank_heads: set[str] = set()
        self._learning_rate = 0.0
        self._summary_writer: Any = None
        if not is_installed("tensorboard"):
            log.info("Skipping TensorBoard, which is not installed: pip install tensorboard")
        elif trainer.distributed.is_rank_zero:
            from torch.utils.tensorboard import SummaryWriter

            self._summary_writer = SummaryWriter(str(tensorboard_directory), purge_step=first_step + 1)

    def _write_scalars(self, tag_prefix: str, metrics: dict[str, float], step: int) -> None:
        if self._summary_writer:
            for name, value in metrics.items():
                self._summary_writer.add_scalar(f"{tag_prefix}/{name}", value, step)

    def record_step(self, batches: list[Batch], result: StepResult, learning_rate: float, state: TrainingState) -> None:
        """Queue a step's `result`. Its losses stay on the device until `collect_losses`, to avoid synchronization."""
        utterance_ids = [utterance_id for batch in batches for utterance_id in batch.utterance_ids]
        token_count = sum(int(batch.target_lengths.sum()) for batch in batches)
        self._pending_steps.append(_PendingStep(utterance_ids, token_count, result))
        self._learning_rate = learning_rate
        if state.step == self._blank_check_step:
            dev_subset = replace(self._dev_set, examples=self._dev_set.examples[:_BLANK_CHECK_UTTERANCE_COUNT])
            self._warn_about_all_blank_heads(dev_subset.evaluate(self._trainer.model), state.step)

    def collect_losses(self, state: TrainingState) -> None:
        """Gather the queued losses of all ranks, log them, and add them to `state` and its divergence detector."""
        local_records = [pending_step.copy_to_host() for pending_step in self._pending_steps]
        self._pending_steps.clear()
        records_by_rank = self._trainer.distributed.all_gather(local_records)
        first_step = state.step - len(local_records) + 1

        interval_loss_sums: dict[str, float] = defaultdict(float)
        interval_token_count = 0
        for step, records in enumerate(zip(*records_by_rank, strict=True), first_step):
            loss_sums = _sum_losses_over_ranks(records)
            token_count = sum(record.token_count for record in records)
            update_applied = records[0].update_applied
            state.divergence_detector.record_step(step, sum(loss_sums.values()), token_count, update_applied)
            if not update_applied:
                _warn_about_skipped_step(step, records)
                continue
            interval_token_count += token_count
            state.epoch_token_count += token_count
            loss_weights = self._trainer.objective.compute_loss_weights(loss_sums)
            for name, loss_sum in loss_sums.items():
                interval_loss_sums[name] += loss_sum
                state.epoch_loss_sum += loss_sum * loss_weights[name]

        metrics = {name: loss_sum / max(interval_token_count, 1) for name, loss_sum in interval_loss_sums.items()}
        log.debug("Step %d: %s", state.step, ", ".join(f"{name} {value:.3f}" for name, value in metrics.items()))
        self._write_scalars("train", {**metrics, "rate": self._learning_rate}, state.step)

    def log_epoch(self, state: TrainingState) -> None:
        """Log the metrics of the last completed epoch, and warn if a head emits only blanks after the warm-up."""
        metrics = state.history[-1]
        self._write_scalars("dev", metrics, state.step)
        error_rates = ", ".join(
            f"{name.removesuffix('_wer')} {value:.1f}%" for name, value in metrics.items() if name.endswith("_wer")
        )
        log.info(
            "Epoch %d of %d, %.0f s: dev loss %.3f; greedy error rate %s",
            state.epoch,
            self._trainer.config.train.epochs,
            state.seconds,
            metrics["loss"],
            error_rates,
        )
        if state.step >= self._blank_check_step:
            self._warn_about_all_blank_heads(metrics, state.step)

    def _warn_about_all_blank_heads(self, dev_metrics: dict[str, float], step: int) -> None:
        """Warn about each head that emitted no words on dev, unless the previous check already reported it."""
        all_blank_heads = {head for head in self._trainer.model.heads if not dev_metrics[f"{head}_words"]}
        for head in sorted(all_blank_heads - self._all_blank_heads):
            log.warning(
                "After %d steps, the %s head emits only blanks on dev. If this persists, check that the transcripts "
                "match their audio, and try more epochs, a smaller train.batch_seconds or a lower train.lr.",
                step,
                head,
            )
        self._all_blank_heads = all_blank_heads

    def close(self) -> None:
        """Flush and close the TensorBoard writer."""
        if self._summary_writer:
            self._summary_writer.close()


def _sum_losses_over_ranks(records: Sequence[_StepRecord]) -> dict[str, float]:
    """Return the sum of each loss in one step. Rank 0 always has a batch; a rank without one has no losses."""
    return {name: sum(sum(record.losses.get(name, ())) for record in records) for name in records[0].losses}


def _warn_about_skipped_step(step: int, records: Sequence[_StepRecord]) -> None:
    """Log the utterances with a non-finite loss or, if only the gradient was non-finite, all utterances of the step."""
    all_ids = []
    non_finite_ids = []
    for record in records:
        for utterance_id, *losses in zip(record.utterance_ids, *record.losses.values(), strict=True):
            all_ids.append(utterance_id)
            if not math.isfinite(sum(losses)):
                non_finite_ids.append(utterance_id)
    quantity = "loss" if non_finite_ids else "gradient"
    unique_ids = dict.fromkeys(non_finite_ids or all_ids)
    formatted_ids = format_truncated_list(unique_ids, _MAX_LOGGED_UTTERANCE_IDS)
    log.warning("Step %d was skipped: the %s of %s was not finite.", step, quantity, formatted_ids)
