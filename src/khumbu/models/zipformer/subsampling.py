"""Zipformer's convolutional subsampling module, from 100 to 50 frames per second."""

import torch
from torch import Tensor, nn

from khumbu.models.encoder import StreamingCache
from khumbu.models.layers import make_scaled_linear
from khumbu.models.zipformer.constraints import Balancer, Whitener
from khumbu.models.zipformer.modules import DROPOUT_SCHEDULE, BiasNorm, make_dropout_mask, sample_uniform
from khumbu.models.zipformer.schedules import ScheduledModule, ScheduledSetting, StepScheduler
from khumbu.ops.depthwise import apply_depthwise_conv
from khumbu.ops.regularizers import scale_gradient
from khumbu.ops.swoosh import SWOOSH_L, SWOOSH_R, apply_swoosh, apply_swoosh_linear

CONVNEXT_CHANNEL_COUNT = 128
CONTEXT_FRAMES = 3
"""The left and right context of the ConvNeXt block, in 20 ms frames."""


def _apply_channels_last_conv(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Apply `conv` to `(batch, frames, bins, channels)` input, and return the same axis order."""
    return conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()


class _ConvNeXt(nn.Module):
    """A residual ConvNeXt block. `expand` and `project` are its pointwise convolutions, stored as linear layers."""

    def __init__(self, scheduler: StepScheduler) -> None:
        super().__init__()
        channel_count = CONVNEXT_CHANNEL_COUNT
        kernel_size = 2 * CONTEXT_FRAMES + 1
        self.depthwise = nn.Conv2d(
            channel_count, channel_count, kernel_size, padding=CONTEXT_FRAMES, groups=channel_count
        )
        self.expand = nn.Linear(channel_count, 3 * channel_count)
        self.project = make_scaled_linear(3 * channel_count, channel_count, initial_scale=0.01)
        self.hidden_balancer = Balancer(scheduler, positive_fraction_range=(0.3, 1), magnitude_range=(0.75, 5))
        self.output_balancer = Balancer(scheduler, positive_fraction_range=(0.4, 0.6), magnitude_range=(1, 6))
        self.whitener = Whitener(scheduler, limit=5, limit_growth_factor=1)

    def _apply_depthwise_conv(self, x: Tensor, lengths: Tensor) -> Tensor:
        assert self.depthwise.bias is not None
        return apply_depthwise_conv(x, lengths, self.depthwise.weight, self.depthwise.bias, CONTEXT_FRAMES)

    def forward(
        self, x: Tensor, lengths: Tensor, streaming_cache: StreamingCache | None, keep_mask: Tensor | None
    ) -> Tensor:
        """Map `(batch, frames, bins, channels)` to the same shape. `keep_mask` is `(batch, 1, 1)` in training.

        In streaming, the last `CONTEXT_FRAMES` frames are only right context: they are omitted from the output, and the
        next chunk starts with them.
        """
        if streaming_cache:
            right_context = x[:, -CONTEXT_FRAMES:]
            x = x[:, :-CONTEXT_FRAMES]
            extended = torch.cat([streaming_cache.prepend_left_context(x, CONTEXT_FRAMES), right_context], 1)
            convolved = self._apply_depthwise_conv(extended, lengths + CONTEXT_FRAMES)
            convolved = convolved[:, CONTEXT_FRAMES:-CONTEXT_FRAMES]
        else:
            convolved = self._apply_depthwise_conv(x, lengths)
        hidden = self.hidden_balancer(self.expand(convolved))
        update = apply_swoosh_linear(hidden, SWOOSH_L, self.project)
        if keep_mask is None:
            return x + update
        return self.whitener(self.output_balancer(x + update * keep_mask[..., None]))


class Conv2dSubsampling(ScheduledModule):
    """Three 2D convolutions, a ConvNeXt block, and the linear layer `project` from all bins and channels to `dim`."""

    _CONVNEXT_SKIP_INDEX = 0
    _DROPOUT_INDEX = 1

    def __init__(self, scheduler: StepScheduler, feature_dim: int, dim: int) -> None:
        convnext_skip_probability = ScheduledSetting(((0, 0.2), (20000, 0.015)))
        super().__init__(scheduler, convnext_skip_probability, ScheduledSetting(DROPOUT_SCHEDULE))
        self.convs = nn.ModuleList(
            [
                nn.Conv2d(1, 8, kernel_size=3, padding=(0, 1)),
                nn.Conv2d(8, 32, kernel_size=3, stride=2),
                nn.Conv2d(32, CONVNEXT_CHANNEL_COUNT, kernel_size=3, stride=(1, 2)),
            ]
        )
        self.balancers = nn.ModuleList(
            Balancer(scheduler, magnitude_range=(0.2, max_magnitude)) for max_magnitude in (1, 4, 4)
        )
        self.convnext = _ConvNeXt(scheduler)
        output_bin_count = ((feature_dim - 1) // 2 - 1) // 2
        self.project = nn.Linear(output_bin_count * CONVNEXT_CHANNEL_COUNT, dim)
        self.whitener = Whitener(scheduler, limit=4, strength=0.02)
        self.norm = BiasNorm(scheduler, dim)

    def forward(
        self, features: Tensor, lengths: Tensor, streaming_cache: StreamingCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map `(batch, frames, bins)` to `(batch, (frames - 7) // 2, dim)`, with the output lengths.

        In streaming, the output has `CONTEXT_FRAMES` fewer frames.
        """
        x = features[..., None]
        for layer_index, (conv, balancer) in enumerate(zip(self.convs, self.balancers, strict=True)):
            x = _apply_channels_last_conv(conv, x)  # type: ignore[arg-type]
            if layer_index == 0 and self.training:
                x = scale_gradient(x, 0.2)
            x = apply_swoosh(balancer(x), SWOOSH_R)
        lengths = torch.div(lengths - 7, 2, rounding_mode="floor")

        keep_mask = None
        dropout_mask = None
        if self.training:
            uniform = sample_uniform(x, 1 + self.project.out_features)
            keep_mask = uniform[..., :1] >= self.settings[self._CONVNEXT_SKIP_INDEX]
            dropout_mask = make_dropout_mask(uniform[..., 1:], self.settings[self._DROPOUT_INDEX])

        x = self.convnext(x, lengths, streaming_cache, keep_mask)
        if streaming_cache:
            lengths = lengths.clamp(max=int(x.shape[1]))
        x = self.norm(self.whitener(self.project(x.flatten(2))))
        if dropout_mask is not None:
            x = x * dropout_mask
        return x, lengths
