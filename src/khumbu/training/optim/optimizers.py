"""ScaledAdam and Muon with their learning-rate schedules, on flat buffers and without device synchronization."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection

import torch
from torch import Tensor, nn

from khumbu.config.recipe import Config, TrainConfig
from khumbu.models.model import Model
from khumbu.training.optim.flat_parameters import FlatParameters, ParameterGroup

_BETA1 = 0.9
_BETA2 = 0.98
_EPSILON = 1e-8
_CLIP_WINDOW_STEPS = 100
_CLIP_FACTOR = 2.0
_NEWTON_SCHULZ_ITERATIONS = 5


class Optimizer(ABC):
    """The base class of the optimizers, which implements gradient clipping and skips steps with a non-finite gradient.

    The gradient norm is clipped to `_CLIP_FACTOR` times its median over the last `_CLIP_WINDOW_STEPS` steps.
    """

    def __init__(self, model: nn.Module, config: TrainConfig, pretrained_names: Collection[str] = ()) -> None:
        self.config = config
        self.flat_parameters = FlatParameters(model, pretrained_names)
        self._momentum = torch.zeros_like(self.flat_parameters.values)
        self._recent_grad_norms = self.flat_parameters.values.new_full((_CLIP_WINDOW_STEPS,), math.nan)

    def reset_state(self) -> None:
        """Reset the optimizer state to its values before the first step."""
        for tensor in self.get_state_tensors().values():
            tensor.zero_()
        self._recent_grad_norms.fill_(math.nan)

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return writable views of the complete optimizer state, under their names in a checkpoint."""
        state = {"norms": self._recent_grad_norms}
        for group in self.flat_parameters.groups:
            group_state = {"momentum": group.get_view(self._momentum), **self._get_group_state(group)}
            state |= {f"{group.name}/{key}": tensor for key, tensor in group_state.items()}
        return state

    @torch.no_grad()
    def step(self, step: int, learning_rate: float) -> Tensor:
        """Update the weights, zero the gradient, and return a boolean scalar: whether the gradient was finite.

        `step` counts from 0. Branching on the result would synchronize with the device, so a skipped step runs with
        its weight update multiplied by zero.
        """
        self.flat_parameters.collect_grads()
        grads = self.flat_parameters.grads
        grad_norm = self._compute_grad_norms().norm().nan_to_num(nan=math.nan, posinf=math.nan)
        self._recent_grad_norms[step % _CLIP_WINDOW_STEPS] = grad_norm
        clip_scale = (_CLIP_FACTOR * self._recent_grad_norms.nanmedian(0).values / grad_norm).clamp(max=1)
        is_finite = grad_norm.isfinite()
        grads.mul_(clip_scale).nan_to_num_(0, 0, 0)
        self._update_parameters(grads, step, learning_rate, is_finite.to(grad_norm.dtype))
        grads.zero_()
        return is_finite

    def _compute_grad_norms(self) -> Tensor:
        """Return the `(parameters,)` gradient norms that clipping is based on."""
        return self.flat_parameters.compute_norms(self.flat_parameters.grads)

    @abstractmethod
    def get_learning_rate(self, step: int, epoch: int, progress: float) -> float:
        """Return the learning rate after `step` steps and `epoch` complete epochs, a fraction `progress` of the run."""

    @abstractmethod
    def _get_group_state(self, group: ParameterGroup) -> dict[str, Tensor]:
        """Return views of the state of `group` other than the momentum, under their names in a checkpoint."""

    @abstractmethod
    def _update_parameters(self, grads: Tensor, step: int, learning_rate: float, update_mask: Tensor) -> None:
        """Apply the flat, clipped `grads`, which may be overwritten. `update_mask` is a scalar: 1, or 0 to skip."""


def _update_adam_denominator(exp_avg_sq: Tensor, grads: Tensor, step: int) -> Tensor:
    """Update the second moment `exp_avg_sq` in place, and return Adam's bias-corrected denominator."""
    exp_avg_sq.mul_(_BETA2).addcmul_(grads, grads, value=1 - _BETA2)
    bias_correction = 1 - _BETA2 ** (step + 1)
    return (exp_avg_sq / bias_correction).sqrt_().add_(_EPSILON)


class ScaledAdam(Optimizer):
    """Adam with updates proportional to each tensor's RMS, which it also learns (arXiv 2310.11230, section 3.5)."""

    BASE_LEARNING_RATE = 0.045
    SCALAR_LR_SCALE = 0.1
    MIN_RMS = 1e-5
    MAX_RMS = 3.0
    MAX_SCALAR = 10.0

    def __init__(self, model: nn.Module, config: TrainConfig, pretrained_names: Collection[str] = ()) -> None:
        super().__init__(model, config, pretrained_names)
        flat_parameters = self.flat_parameters
        groups = flat_parameters.groups
        self._element_counts = flat_parameters.expand_to_parameters(group.shape.numel() for group in groups)
        self._is_nonscalar = self._element_counts > 1
        self._scalar_views = [group.get_view(flat_parameters.values) for group in groups if group.shape.numel() == 1]
        self._exp_avg_sq = torch.zeros_like(flat_parameters.values)
        self._scale_exp_avg_sq = torch.zeros_like(self._element_counts)

    def get_learning_rate(self, step: int, epoch: int, progress: float) -> float:
        """Return the learning rate of the Eden schedule (arXiv 2310.11230, equation 8)."""
        base_learning_rate = self.config.lr or self.BASE_LEARNING_RATE
        step_term = 1 + (step / self.config.lr_batches) ** 2
        epoch_term = 1 + (epoch / self.config.lr_epochs) ** 2
        decay_factor = (step_term * epoch_term) ** -0.25
        warmup_factor = min(1, 0.1 + 0.9 * step / 500)
        return base_learning_rate * decay_factor * warmup_factor

    def _get_group_state(self, group: ParameterGroup) -> dict[str, Tensor]:
        return {
            "squares": group.get_view(self._exp_avg_sq),
            "size_squares": self._scale_exp_avg_sq[group.parameter_slice],
        }

    def _compute_step_scales(self) -> Tensor:
        """Return the `(parameters,)` update scales: the RMS of a tensor, or `SCALAR_LR_SCALE` for a scalar."""
        rms = self.flat_parameters.compute_norms(self.flat_parameters.values) / self._element_counts.sqrt()
        return rms.masked_fill(~self._is_nonscalar, self.SCALAR_LR_SCALE)

    def _compute_grad_norms(self) -> Tensor:
        return super()._compute_grad_norms() * self._compute_step_scales()

    def _update_parameters(self, grads: Tensor, step: int, learning_rate: float, update_mask: Tensor) -> None:
        flat_parameters = self.flat_parameters
        values = flat_parameters.values
        rms = self._compute_step_scales().clamp(min=self.MIN_RMS)

        # The relative change of each tensor's scale.
        scale_grads = flat_parameters.sum_by_parameter((values * grads).sum(1)) * self._is_nonscalar
        normalized_scale_grads = scale_grads / _update_adam_denominator(self._scale_exp_avg_sq, scale_grads, step)
        scale_steps = -learning_rate * self.SCALAR_LR_SCALE * normalized_scale_grads * (rms > self.MIN_RMS)
        scale_steps = torch.minimum(scale_steps, (self.MAX_RMS / rms - 1) / 4)

        grads.div_(_update_adam_denominator(self._exp_avg_sq, grads, step))
        self._momentum.mul_(_BETA1)
        self._momentum.addcmul_(grads, flat_parameters.expand_to_blocks(rms), value=-(1 - _BETA1) * learning_rate)
        self._momentum.addcmul_(values, flat_parameters.expand_to_blocks(scale_steps), value=1 - _BETA1)
        values.addcmul_(self._momentum, update_mask)
        for scalars in self._scalar_views:
            scalars.clamp_(-self.MAX_SCALAR, self.MAX_SCALAR)


def _orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `(batch, rows, columns)` matrices with singular values near 1, by Newton-Schulz iteration in `dtype`."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.transpose(1, 2), dtype).transpose(1, 2)
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + _EPSILON)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.transpose(1, 2)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(Optimizer):
    """Orthogonalized momentum for hidden matrices that are not pretrained, and Adam for the rest (arXiv 2502.16982)."""

    PEAK_LEARNING_RATE = 0.015

    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        pretrained_names: Collection[str] = (),
        newton_schulz_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(model, config, pretrained_names)
        flat_parameters = self.flat_parameters
        groups = flat_parameters.groups
        self._newton_schulz_dtype = newton_schulz_dtype
        self._hidden_groups = [group for group in groups if group.is_hidden_matrix]
        self._adam_block_count = min(
            (group.block_slice.start for group in self._hidden_groups), default=len(flat_parameters.values)
        )
        self._exp_avg_sq = torch.zeros_like(flat_parameters.values[: self._adam_block_count])
        step_scales = flat_parameters.expand_to_parameters(map(self._compute_step_scale, groups))
        self._step_scales = flat_parameters.expand_to_blocks(step_scales)
        weight_decay_mask = flat_parameters.expand_to_parameters(
            len(group.shape) > 1 and not group.is_pretrained for group in groups
        )
        self._weight_decay_mask = flat_parameters.expand_to_blocks(weight_decay_mask)

    @property
    def _peak_learning_rate(self) -> float:
        return self.config.lr or self.PEAK_LEARNING_RATE

    def _compute_step_scale(self, group: ParameterGroup) -> float:
        """Return the factor by which the learning rate is multiplied for `group`."""
        if group.is_hidden_matrix:  # This matches the RMS of Adam's updates, so that one learning rate serves both.
            return 0.2 * max(group.shape) ** 0.5
        if group.is_pretrained:
            return self.config.pretrained_lr / self._peak_learning_rate
        return 1

    def get_learning_rate(self, step: int, epoch: int, progress: float) -> float:
        """Return the learning rate of a linear warm-up over about 3% of the run, followed by a linear decay to 0."""
        warmup_factor = 0.05 + progress / 0.03
        decay_factor = (1 - progress) / 0.97
        return self._peak_learning_rate * min(warmup_factor, decay_factor)

    def _get_group_state(self, group: ParameterGroup) -> dict[str, Tensor]:
        if group.is_hidden_matrix:
            return {}
        return {"squares": group.get_view(self._exp_avg_sq)}

    def _update_parameters(self, grads: Tensor, step: int, learning_rate: float, update_mask: Tensor) -> None:
        # Each section of `grads` is overwritten with the direction of its update.
        self._momentum.lerp_(grads, 1 - _BETA1)

        adam_blocks = slice(self._adam_block_count)
        denominator = _update_adam_denominator(self._exp_avg_sq, grads[adam_blocks], step)
        denominator.mul_(1 - _BETA1 ** (step + 1))  # The bias correction of the momentum.
        torch.div(self._momentum[adam_blocks], denominator, out=grads[adam_blocks])

        hidden_blocks = slice(self._adam_block_count, None)
        grads[hidden_blocks].lerp_(self._momentum[hidden_blocks], _BETA1)  # Nesterov momentum.
        for group in self._hidden_groups:
            matrices = group.get_view(grads)
            matrices.copy_(_orthogonalize_matrices(matrices, self._newton_schulz_dtype))

        values = self.flat_parameters.values
        decay_fraction = learning_rate * self.config.weight_decay * update_mask
        values.mul_(1 - self._weight_decay_mask * decay_fraction)
        values.addcmul_(grads, self._step_scales * update_mask, value=-learning_rate)


def make_optimizer(model: Model, config: Config, use_bf16: bool = False) -> Optimizer:
    """Return the optimizer that `train.optimizer` selects. `model` must already be on its training device."""
    pretrained_names = model.transferred_weight_names if config.model.is_pretrained else ()
    if config.optimizer == "muon":
        newton_schulz_dtype = torch.bfloat16 if use_bf16 else torch.float32
        return Muon(model, config.train, pretrained_names, newton_schulz_dtype)
    return ScaledAdam(model, config.train, pretrained_names)
