"""One Zipformer block (arXiv 2310.11230, figure 2), with its feed-forward and convolution modules."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from khumbu.config.model import ZipformerConfig
from khumbu.models.encoder import DepthwiseConv, make_non_pad_mask
from khumbu.models.layers import make_scaled_linear
from khumbu.models.zipformer.attention import AttentionContext, AttentionWeights, NonlinearAttention, SelfAttention
from khumbu.models.zipformer.constraints import Balancer, Whitener
from khumbu.models.zipformer.modules import DROPOUT_SCHEDULE, BiasNorm, Bypass, make_dropout_mask, sample_uniform
from khumbu.models.zipformer.schedules import Schedule, ScheduledModule, ScheduledSetting, StepScheduler
from khumbu.ops.swoosh import SWOOSH_L, SWOOSH_R, apply_swoosh_linear

# The probability that an utterance skips a module in training.
_ATTENTION_SKIP_SCHEDULE: Schedule = ((0, 0.2), (4000, 0.05), (16000, 0))
_CONVOLUTION_SKIP_SCHEDULE: Schedule = ((0, 0.2), (4000, 0.05), (16000, 0))
_FEED_FORWARD_SKIP_SCHEDULE: Schedule = ((0, 0.1), (4000, 0.01), (50000, 0))


class _FeedForward(nn.Module):
    """The feed-forward module: the linear layer `expand`, SwooshL, dropout, and the linear layer `project`."""

    def __init__(self, scheduler: StepScheduler, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, hidden_dim)
        self.project = make_scaled_linear(hidden_dim, dim, initial_scale=0.1)
        self.balancer = Balancer(scheduler, positive_fraction_range=(0.3, 1), magnitude_range=(0.75, 5))
        self.whitener = Whitener(scheduler, limit=7.5)

    def forward(self, x: Tensor, dropout_mask: Tensor | None) -> Tensor:
        """Map `(batch, frames, dim)` to the same shape. `dropout_mask` is `(batch, 1, hidden_dim)`."""
        hidden = self.balancer(self.expand(x))
        return self.whitener(apply_swoosh_linear(hidden, SWOOSH_L, self.project, dropout_mask))


class _ChunkCausalConv(nn.Module):
    """The sum of a causal and a chunkwise depthwise convolution (icefall's `ChunkCausalDepthwiseConv1d`).

    Attributes, whose names are `state_dict` keys:
        causal: the causal convolution, which crosses chunk boundaries.
        within: the centered convolution, which is applied to each chunk separately.
        edges: `(2, dim, kernel_size)` corrections to the scale of the output of `within`, for the first and the last
            `kernel_size` frames of a chunk.
    """

    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.causal = DepthwiseConv(dim, (kernel_size + 1) // 2, causal=True)
        self.within = DepthwiseConv(dim, kernel_size)
        self.edges = nn.Parameter(torch.zeros(2, dim, kernel_size))

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        """Map `(batch, frames, dim)` to the same shape. Without a chunk size, each utterance is one chunk."""
        batch_size, frame_count, dim = x.shape
        x = x * make_non_pad_mask(context.lengths, frame_count)
        chunk_size = context.chunk_size or frame_count
        chunks = functional.pad(x, (0, 0, 0, -frame_count % chunk_size)).reshape(-1, chunk_size, dim)
        chunkwise_output = self.within(chunks).reshape(batch_size, -1, dim)[:, :frame_count]

        # Each correction table is padded with a row of zeros, for frames that are further from the chunk boundary.
        kernel_size = self.edges.shape[2]
        chunk_lengths = chunk_size if context.chunk_size else context.lengths[:, None]
        offsets_from_start = torch.arange(frame_count, device=x.device) % chunk_size
        offsets_to_end = chunk_lengths - offsets_from_start
        left_indices = offsets_from_start.clamp(max=kernel_size)
        right_indices = (kernel_size + 1 - offsets_to_end).clamp(0, kernel_size)
        left_correction = functional.pad(self.edges[0].t(), (0, 0, 0, 1))[left_indices]
        right_correction = functional.pad(self.edges[1].t(), (0, 0, 1, 0))[right_indices]

        if context.streaming_cache:
            left_padding = self.causal.left_padding
            x = context.streaming_cache.prepend_left_context(x, left_padding)
            causal_output = self.causal(x)[:, left_padding:]
        else:
            causal_output = self.causal(x)
        return causal_output + chunkwise_output * (1 + left_correction + right_correction)


class _ConvolutionModule(nn.Module):
    """The convolution module: the linear layer `expand`, a GLU, a depthwise convolution, SwooshR, and `project`."""

    def __init__(self, scheduler: StepScheduler, dim: int, kernel_size: int, causal: bool) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, 2 * dim)
        self.depthwise = _ChunkCausalConv(dim, kernel_size) if causal else DepthwiseConv(dim, kernel_size)
        self.project = make_scaled_linear(dim, dim, initial_scale=0.05)
        self.gate_balancer = Balancer(
            scheduler,
            positive_fraction_range=(((0, 0.05), (8000, 0.025)), 1),
            magnitude_range=(1.5, ((0, 5), (8000, 10))),
        )
        self.hidden_balancer = Balancer(
            scheduler,
            positive_fraction_range=(((0, 0.1), (8000, 0.05)), 1),
            magnitude_range=(((0, 0.2), (20000, 0.5)), 10),
        )
        self.whitener = Whitener(scheduler, limit=7.5)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        """Map `(batch, frames, dim)` to the same shape."""
        values, gate = self.expand(x).chunk(2, -1)
        x = values * self.gate_balancer(gate).sigmoid()
        if isinstance(self.depthwise, _ChunkCausalConv):
            x = self.depthwise(x, context)
        else:
            x = self.depthwise(x, context.lengths)
        x = self.whitener(self.hidden_balancer(x))
        return apply_swoosh_linear(x, SWOOSH_R, self.project)


def _add_residual(x: Tensor, update: Tensor, keep_mask: Tensor | None) -> Tensor:
    """Return `x + update`, except for the utterances whose entry in the `(batch, 1, 1)` `keep_mask` is 0."""
    return x + update if keep_mask is None else torch.addcmul(x, update, keep_mask)


class ZipformerLayer(ScheduledModule):
    """One Zipformer block (icefall's `Zipformer2EncoderLayer`).

    Attributes, whose names are `state_dict` keys:
        weights: the module that computes the attention weights.
        nonlinear: the nonlinear attention module.
        attend: the two self-attention modules.
        convolve: the two convolution modules.
        feed: the three feed-forward modules.
    """

    # Indices into `settings`. The convolution and feed-forward entries have one element for each half of the block.
    _ATTENTION_SKIP_INDEX = 0
    _CONVOLUTION_SKIP_INDEX = 1
    _FEED_FORWARD_SKIP_INDEX = 3
    _LAYER_SKIP_INDEX = 5
    _DROPOUT_INDEX = 6

    def __init__(
        self,
        scheduler: StepScheduler,
        config: ZipformerConfig,
        stack_index: int,
        causal: bool,
        layer_skip_schedule: Schedule,
    ) -> None:
        schedules = (
            _ATTENTION_SKIP_SCHEDULE,
            _CONVOLUTION_SKIP_SCHEDULE,
            _CONVOLUTION_SKIP_SCHEDULE,
            _FEED_FORWARD_SKIP_SCHEDULE,
            _FEED_FORWARD_SKIP_SCHEDULE,
            layer_skip_schedule,
            DROPOUT_SCHEDULE,
        )
        super().__init__(scheduler, *map(ScheduledSetting, schedules))
        dim = config.dims[stack_index]
        head_count = config.heads[stack_index]
        kernel_size = config.kernels[stack_index]
        feedforward_dim = config.feedforward_dims[stack_index]
        self.hidden_dims = [feedforward_dim * 3 // 4, feedforward_dim, feedforward_dim * 5 // 4]

        self.weights = AttentionWeights(scheduler, config, dim, head_count)
        self.nonlinear = NonlinearAttention(scheduler, dim)
        self.attend = nn.ModuleList(SelfAttention(scheduler, dim, head_count, config.value_dim) for _ in range(2))
        self.convolve = nn.ModuleList(_ConvolutionModule(scheduler, dim, kernel_size, causal) for _ in range(2))
        self.feed = nn.ModuleList(_FeedForward(scheduler, dim, hidden_dim) for hidden_dim in self.hidden_dims)
        self.feed_forward_balancers = nn.ModuleList(
            Balancer(
                scheduler,
                positive_fraction_range=(0.3, 0.7),
                magnitude_range=(((0, 0), (4000, 0.1 * magnitude_scale)), 2 * magnitude_scale),
                probability=0.05,
            )
            for magnitude_scale in (1, 2)
        )
        self.middle_bypass = Bypass(scheduler, dim)
        self.residual_balancer = Balancer(scheduler, positive_fraction_range=(0.45, 0.55), magnitude_range=(0.2, 4))
        self.norm = BiasNorm(scheduler, dim)
        self.bypass = Bypass(scheduler, dim)
        self.output_balancer = Balancer(scheduler, positive_fraction_range=(0.45, 0.55), magnitude_range=(0.1, 4))
        self.whitener = Whitener(scheduler, limit=4, limit_growth_factor=3)

    def _sample_masks(self, x: Tensor) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Return a `(batch, 1, 1)` keep mask per skip probability, and a dropout mask per feed-forward module.

        A mask that would have no effect is None. All masks come from one random tensor, so that the compiler cannot
        reorder random draws and the compiled output can be compared with eager mode.
        """
        skip_count = self._DROPOUT_INDEX
        if not self.training:
            return [None] * skip_count, [None] * len(self.hidden_dims)
        uniform = sample_uniform(x, skip_count + sum(self.hidden_dims))
        keep_masks = (uniform[..., :skip_count] >= self.settings[:skip_count]).to(x.dtype).split(1, -1)
        dropout_masks = make_dropout_mask(uniform[..., skip_count:], self.settings[self._DROPOUT_INDEX])
        active_keep_masks = [mask if self.should_apply(index) else None for index, mask in enumerate(keep_masks)]
        return active_keep_masks, list(dropout_masks.split(self.hidden_dims, -1))

    def forward(self, layer_input: Tensor, context: AttentionContext, channel_mask: Tensor | None) -> Tensor:
        """Map `(batch, frames, dim)` to the same shape, multiplied by the `(batch, 1, dim)` `channel_mask`."""
        keep_masks, dropout_masks = self._sample_masks(layer_input)
        attention_keep_mask = keep_masks[self._ATTENTION_SKIP_INDEX]
        attention_weights, first_head_weights = self.weights(layer_input, context)

        x = layer_input + self.feed[0](layer_input, dropout_masks[0])
        x = _add_residual(x, self.nonlinear(x, first_head_weights, context), attention_keep_mask)
        for half_index in range(2):
            convolution_keep_mask = keep_masks[self._CONVOLUTION_SKIP_INDEX + half_index]
            feed_forward_keep_mask = keep_masks[self._FEED_FORWARD_SKIP_INDEX + half_index]
            x = _add_residual(x, self.attend[half_index](x, attention_weights, context), attention_keep_mask)
            x = _add_residual(x, self.convolve[half_index](x, context), convolution_keep_mask)
            update = self.feed[half_index + 1](x, dropout_masks[half_index + 1])
            update = self.feed_forward_balancers[half_index](update)
            x = _add_residual(x, update, feed_forward_keep_mask)
            if half_index == 0:
                x = self.middle_bypass(layer_input, x)

        x = self.norm(self.residual_balancer(x))
        x = self.bypass(layer_input, x, keep_masks[self._LAYER_SKIP_INDEX])
        x = self.whitener(self.output_balancer(x))
        return x if channel_mask is None else x * channel_mask
