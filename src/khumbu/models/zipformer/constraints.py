"""Activation constraints (arXiv 2310.11230, appendix A.3): identity functions that modify gradients in training."""

import math

from torch import Tensor

from khumbu.models.zipformer.schedules import (
    Schedule,
    ScheduledModule,
    ScheduledSetting,
    StepScheduler,
    make_bernoulli_setting,
)
from khumbu.ops.regularizers import balance_gradient, whiten_gradient


def _compute_mean_to_stddev_ratio(positive_fraction: float) -> float:
    """Return mean / standard deviation of a Gaussian that is positive with probability `positive_fraction`.

    The inverse error function is approximated as in the Zipformer paper.
    """
    erf_value = min(max(2 * positive_fraction - 1, -1 + 1e-10), 1 - 1e-10)
    return math.atanh(erf_value) / (math.sqrt(math.pi) * math.log(2))


def _compute_rms(mean_magnitude: float) -> float:
    """Return the RMS of a zero-mean Gaussian whose mean absolute value is `mean_magnitude`."""
    return math.sqrt(math.pi / 2) * mean_magnitude


class Balancer(ScheduledModule):
    """Constrains the fraction of positive values and the mean absolute value of each channel (the last axis).

    Each range is a (minimum, maximum) pair. The constraint is active in a training step with `probability`.
    """

    STRENGTH = 0.04

    def __init__(
        self,
        scheduler: StepScheduler,
        positive_fraction_range: tuple[Schedule, Schedule] = (0.05, 0.95),
        magnitude_range: tuple[Schedule, Schedule] = (0.2, 100),
        probability: Schedule = ((0, 0.5), (8000, 0.125)),
    ) -> None:
        ratio_limits = [ScheduledSetting(limit, _compute_mean_to_stddev_ratio) for limit in positive_fraction_range]
        rms_limits = [ScheduledSetting(limit, _compute_rms) for limit in magnitude_range]
        super().__init__(scheduler, make_bernoulli_setting(probability), *ratio_limits, *rms_limits)

    def forward(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and self.should_apply()):
            return x
        return balance_gradient(x, self.settings, self.STRENGTH)


class Whitener(ScheduledModule):
    """Equalizes the eigenvalues of the covariance within each of `group_count` channel groups when a few dominate.

    The constraint applies when the mean squared eigenvalue exceeds `limit` times the squared mean eigenvalue. The limit
    grows by `limit_growth_factor` over the first 20000 steps. `strength` is the norm of the correction relative to the
    gradient's.
    """

    PROBABILITY = 0.1
    """The probability that the constraint is active in a step. icefall switches between 0.025 and 0.25 according to
    whether the limit was last exceeded; a constant requires no state in checkpoints."""

    def __init__(
        self,
        scheduler: StepScheduler,
        limit: float,
        limit_growth_factor: float = 2,
        group_count: int = 1,
        strength: float = 0.01,
    ) -> None:
        limit_schedule = ((0, limit), (20000, limit * limit_growth_factor))
        super().__init__(scheduler, make_bernoulli_setting(self.PROBABILITY), ScheduledSetting(limit_schedule))
        self.group_count = group_count
        self.strength = strength

    def forward(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and self.should_apply()):
            return x
        return whiten_gradient(x, self.settings, self.group_count, self.strength)
