"""Hyperparameters that depend on the training step, and the Bernoulli flags that activate regularizers.

All values are computed on the host and copied to the device as one tensor. The model reads them as tensors, so a change
requires neither recompilation nor another CUDA graph.
"""

import math
import random
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from khumbu.ops.dispatch import is_compiling

Schedule = float | tuple[tuple[float, float], ...]
"""A constant, or the (step, value) points of a piecewise linear function."""
_SLOT_SIZE = 8
"""The elements reserved for each module, which gives its view the memory alignment that compiled kernels expect."""


def evaluate_schedule(schedule: Schedule, step: float) -> float:
    """Return the value of `schedule` at `step`. It is constant before the first point and after the last."""
    if not isinstance(schedule, tuple):
        return schedule
    for (start_step, start_value), (end_step, end_value) in pairwise(schedule):
        if step < end_step:
            elapsed_steps = max(0, step - start_step)
            return start_value + (end_value - start_value) * elapsed_steps / (end_step - start_step)
    _, final_value = schedule[-1]
    return final_value


class ScheduledSetting(NamedTuple):
    """One element of a module's `settings` vector: `transform` applied to the value of `schedule`."""

    schedule: Schedule
    transform: Callable[[float], float] = float
    is_random: bool = False
    """If true, the element is 1 with the scheduled probability, and otherwise 0."""

    def compute_value(self, step: float) -> float:
        """Return the transformed value at `step`, which is a probability if `is_random`."""
        return self.transform(evaluate_schedule(self.schedule, step))


def make_bernoulli_setting(probability: Schedule) -> ScheduledSetting:
    """Return a flag that is resampled at every step, and is 1 with `probability`."""
    return ScheduledSetting(probability, is_random=True)


class StepScheduler:
    """Updates the `settings` of all scheduled modules of one encoder. It replaces icefall's `ScheduledFloat`."""

    def __init__(self) -> None:
        self.host_values = np.zeros((0, _SLOT_SIZE), np.float32)
        """`(modules, _SLOT_SIZE)`: the current values. It has no rows until the first `set_step`."""
        self._modules: list[ScheduledModule] = []
        self._setting_ids = {ScheduledSetting(0): 0}
        """The ID of each distinct setting, which is evaluated once per step. ID 0 fills unused elements."""
        self._module_setting_ids: list[list[int]] = []
        self._device_values = torch.empty(0)

    def register_module(self, module: "ScheduledModule", settings: tuple[ScheduledSetting, ...]) -> int:
        """Register the `settings` of `module`, and return the index of its row in `host_values`."""
        setting_ids = [self._setting_ids.setdefault(setting, len(self._setting_ids)) for setting in settings]
        padding = [0] * (_SLOT_SIZE - len(setting_ids))
        self._module_setting_ids.append(setting_ids + padding)
        self._modules.append(module)
        return len(self._modules) - 1

    def set_step(self, step: float) -> None:
        """Evaluate every schedule at `step`, and resample every flag with a seed drawn from the `random` module."""
        setting_ids = np.array(self._module_setting_ids)
        values = np.array([setting.compute_value(step) for setting in self._setting_ids])[setting_ids]
        is_random = np.array([setting.is_random for setting in self._setting_ids])[setting_ids]
        rng = np.random.default_rng(random.getrandbits(64))
        flags = rng.random(values.shape) < values
        self.host_values = np.where(is_random, flags, values).astype(np.float32)
        self._copy_values_to_device()

    def _copy_values_to_device(self) -> None:
        """Copy `host_values` to the device tensor of which every module's `settings` is a view."""
        first_settings = self._modules[0].settings
        if first_settings._base is not self._device_values:  # The first call, or the encoder moved to another device.
            self._device_values = first_settings.new_empty(self.host_values.shape)
            for row_index, module in enumerate(self._modules):
                module.settings = self._device_values[row_index, : len(module.settings)]
        host_tensor = torch.from_numpy(self.host_values)
        if self._device_values.is_cuda:
            host_tensor = host_tensor.pin_memory()
        self._device_values.copy_(host_tensor, non_blocking=True)


class ScheduledModule(nn.Module):
    """A module with a `settings` vector that a `StepScheduler` updates.

    Before the first update, every schedule has its final value and every Bernoulli flag is 0.
    """

    settings: Tensor

    def __init__(self, scheduler: StepScheduler, *settings: ScheduledSetting) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._row_index = scheduler.register_module(self, settings)
        final_values = [0 if setting.is_random else setting.compute_value(math.inf) for setting in settings]
        self.register_buffer("settings", torch.tensor(final_values, dtype=torch.float32), persistent=False)

    def should_apply(self, index: int = 0) -> bool:
        """Return whether to run the training-only computation that `settings[index]` scales.

        Eager mode skips the computation if the value is 0. A compiled graph always includes it.
        """
        if not self.training:
            return False
        if is_compiling():
            return True
        host_values = self._scheduler.host_values
        return len(host_values) > 0 and bool(host_values[self._row_index, index])
