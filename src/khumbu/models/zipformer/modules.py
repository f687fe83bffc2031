"""Zipformer's BiasNorm, Bypass and Downsample modules (arXiv 2310.11230), and its dropout masks."""

import torch
from torch import Tensor, nn

from khumbu.models.zipformer.schedules import (
    Schedule,
    ScheduledModule,
    ScheduledSetting,
    StepScheduler,
    make_bernoulli_setting,
)
from khumbu.ops.regularizers import limit_parameter_value

DROPOUT_SCHEDULE: Schedule = ((0, 0.3), (20000, 0.1))
_PARAMETER_LIMIT_FLAG = make_bernoulli_setting(0.6)
"""Whether `limit_parameter_value` is active in a training step."""


def sample_uniform(x: Tensor, channel_count: int) -> Tensor:
    """Return `(batch, 1, channel_count)` uniform samples in [0, 1), with the batch size and device of `x`."""
    return torch.rand(x.shape[0], 1, channel_count, device=x.device)


def make_dropout_mask(uniform: Tensor, probability: Tensor) -> Tensor:
    """Return a mask: 0 where `uniform` is below the scalar `probability`, and `1 / (1 - probability)` elsewhere."""
    return (uniform >= probability) / (1 - probability)


class BiasNorm(ScheduledModule):
    """Computes `x / RMS(x - bias) * exp(log_scale)` over the last axis (arXiv 2310.11230, equation 2)."""

    def __init__(self, scheduler: StepScheduler, dim: int) -> None:
        min_log_scale = ScheduledSetting(-1.5)
        max_log_scale = ScheduledSetting(1.5)
        super().__init__(scheduler, _PARAMETER_LIMIT_FLAG, min_log_scale, max_log_scale)
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(torch.randn(dim) * 1e-4)

    def forward(self, x: Tensor) -> Tensor:
        log_scale = limit_parameter_value(self.log_scale, self.settings) if self.training else self.log_scale
        inverse_rms = (x - self.bias).square().mean(-1, keepdim=True).rsqrt()
        return x * (inverse_rms * log_scale.exp())


class Bypass(ScheduledModule):
    """Interpolates between a module's input and output, with the learned per-channel weight `scale`."""

    def __init__(self, scheduler: StepScheduler, dim: int) -> None:
        min_scale = ScheduledSetting(((0, 0.9), (20000, 0.2)))
        max_scale = ScheduledSetting(1)
        super().__init__(scheduler, _PARAMETER_LIMIT_FLAG, min_scale, max_scale)
        self.scale = nn.Parameter(torch.full((dim,), 0.5))

    def forward(self, module_input: Tensor, module_output: Tensor, keep_mask: Tensor | None = None) -> Tensor:
        """Combine two `(batch, frames, dim)` tensors.

        `keep_mask` is `(batch, 1, 1)`, and 0 for the utterances that skip the module.
        """
        scale = limit_parameter_value(self.scale, self.settings) if self.training else self.scale
        difference = module_output - module_input
        if keep_mask is not None:
            scale = scale * keep_mask
        return torch.addcmul(module_input, difference, scale)


class Downsample(nn.Module):
    """Averages each group of `factor` consecutive frames, with the learned weights `softmax(logits)`."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.logits = nn.Parameter(torch.zeros(factor))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map `(batch, frames, dim)` to `(batch, ceil(frames / factor), dim)`, with the output lengths."""
        batch_size, frame_count, dim = x.shape
        # An incomplete last group repeats the utterance's last frame, so that the output is independent of padding.
        padded_frame_count = frame_count + (-frame_count % self.factor)
        frame_indices = torch.minimum(torch.arange(padded_frame_count, device=x.device), lengths[:, None] - 1)
        flat_indices = frame_indices + frame_count * torch.arange(batch_size, device=x.device)[:, None]
        groups = x.reshape(-1, dim).index_select(0, flat_indices.flatten()).view(batch_size, -1, self.factor, dim)
        output = (groups * self.logits.softmax(0)[:, None]).sum(2)
        output_lengths = (lengths + self.factor - 1) // self.factor
        return output, output_lengths
