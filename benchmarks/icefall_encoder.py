"""Adapter for training icefall's Zipformer encoder and ScaledAdam with khumbu's heads and loss on a GPU without k2.

The encoder uses k2 only for its Swoosh kernels. They are replaced by jiterator kernels, which are also fused.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.cuda import jiterator

from khumbu.config.model import ModelConfig
from khumbu.models.encoder import Encoder
from khumbu.ops.swoosh import SWOOSH_L, SWOOSH_R, SwooshParameters


def _make_swoosh_functions(name: str, parameters: SwooshParameters) -> dict[str, Callable[..., Any]]:
    """Return replacements for k2's functions `name`, `{name}_forward` and `{name}_forward_and_deriv`, by name."""
    shift_statement = f"float z = x - {parameters.shift}f;"
    swoosh_expression = f"(z > 0 ? z : 0) + log1pf(expf(-fabsf(z))) - 0.08f * x - {parameters.offset}f"
    forward_kernel = jiterator._create_jit_fn(
        f"template <typename T> T {name}(T x) {{ {shift_statement} return {swoosh_expression}; }}"
    )
    forward_and_derivative_kernel = jiterator._create_multi_output_jit_fn(
        f"template <typename T> void {name}_derivative(T x, T& y, T& slope) "
        f"{{ {shift_statement} y = {swoosh_expression}; slope = 1 / (1 + expf(-z)) - 0.08f; }}",
        num_outputs=2,
    )

    class SwooshFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            output, derivative = forward_and_derivative_kernel(x)
            ctx.save_for_backward(derivative)
            return output

        @staticmethod
        def backward(ctx: Any, grad_output: Tensor) -> Tensor:
            return grad_output * ctx.saved_tensors[0]

    return {
        name: SwooshFunction.apply,
        f"{name}_forward": forward_kernel,
        f"{name}_forward_and_deriv": forward_and_derivative_kernel,
    }


def import_without_k2(module_name: str) -> Any:
    """Import a module of icefall's Zipformer recipe, with stubs for `k2` and `icefall.utils` unless k2 is imported.

    Call `add_icefall_to_path` first.
    """
    if "k2" not in sys.modules:
        swoosh_functions = _make_swoosh_functions("swoosh_l", SWOOSH_L) | _make_swoosh_functions("swoosh_r", SWOOSH_R)
        stub_modules: dict[str, Any] = {
            "k2": SimpleNamespace(**swoosh_functions, __spec__=importlib.machinery.ModuleSpec("k2", None)),
            "icefall.utils": SimpleNamespace(torch_autocast=partial(torch.autocast, device_type="cuda")),
        }
        sys.modules.update(stub_modules)
    return importlib.import_module(module_name)


class IcefallEncoder(Encoder):
    """icefall's `Conv2dSubsampling` and `Zipformer2`, sized by `config.zipformer`, as a khumbu `Encoder`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        zipformer_config = config.zipformer
        make_dropout_schedule = partial(import_without_k2("scaling").ScheduledFloat, (0.0, 0.3), (20000.0, 0.1))
        subsampling_module = import_without_k2("subsampling")
        self.embed = subsampling_module.Conv2dSubsampling(80, zipformer_config.dims[0], dropout=make_dropout_schedule())
        self.stacks = import_without_k2("zipformer").Zipformer2(
            downsampling_factor=zipformer_config.downsampling,
            num_encoder_layers=zipformer_config.layers,
            encoder_dim=zipformer_config.dims,
            encoder_unmasked_dim=zipformer_config.unmasked_dims,
            query_head_dim=zipformer_config.query_dim,
            pos_head_dim=zipformer_config.position_head_dim,
            value_head_dim=zipformer_config.value_dim,
            pos_dim=zipformer_config.position_dim,
            num_heads=zipformer_config.heads,
            feedforward_dim=zipformer_config.feedforward_dims,
            cnn_module_kernel=zipformer_config.kernels,
            dropout=make_dropout_schedule(),
        )

    def compute_output_length(self, length: int) -> int:
        return ((length - 7) // 2 + 1) // 2

    def set_schedule_step(self, step: float) -> None:
        for module in self.modules():
            if hasattr(module, "batch_count"):
                module.batch_count = step  # type: ignore[assignment]

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.embed(features, lengths)
        padding_mask = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
        x, lengths = self.stacks(x.transpose(0, 1), lengths, padding_mask)
        return x.transpose(0, 1), lengths
