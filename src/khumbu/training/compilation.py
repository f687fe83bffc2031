"""Regional compilation of an encoder: `torch.compile` is applied to each of its compilation units.

Units of the same class and dimensions share compiled code, which accepts any batch size and sequence length.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from khumbu.models.encoder import Encoder

_INDUCTOR_OPTIONS = {
    # Draw the same random numbers as eager mode, so that the two can be compared.
    "fallback_random": True,
    # Inductor selects this fusion by input size, which would cause recompilation.
    "triton.mix_order_reduction": False,
}
_RECOMPILE_LIMIT = 64
"""Each unit size is a separate cache entry of the same function, and Dynamo's default limit is 8 entries."""


def _mark_axes_dynamic(argument: Any) -> Any:
    """Return `argument` with each tensor contiguous and its axes marked dynamic, recursing into named tuples.

    The last (channel) axis of a floating-point tensor stays static.
    """
    if isinstance(argument, tuple):
        return type(argument)(*map(_mark_axes_dynamic, argument))
    if not isinstance(argument, Tensor):
        return argument
    # Mark an alias, because the caller's tensor may be marked already, or be a view whose base Dynamo would guard on.
    contiguous = argument.contiguous()
    alias = _AliasFunction.apply(contiguous) if argument.requires_grad else contiguous.detach()
    dynamic_axis_count = alias.ndim - 1 if alias.is_floating_point() else alias.ndim
    for axis in range(dynamic_axis_count):
        torch._dynamo.maybe_mark_dynamic(alias, axis)
    return alias


class _AliasFunction(torch.autograd.Function):
    """A differentiable identity whose output shares the input's storage without being an autograd view of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class CompiledEncoder:
    """Calls an encoder with its units compiled. The encoder itself stays eager, for evaluation and for comparison."""

    def __init__(self, encoder: Encoder, backend: Any = "inductor") -> None:
        self.encoder = encoder
        self._units = encoder.get_compilation_units()
        options: dict[str, Any] | None = None
        if backend == "inductor":
            supported_options = torch._inductor.list_options()
            options = {name: value for name, value in _INDUCTOR_OPTIONS.items() if name in supported_options}
        self._compiled_forwards = {}
        for unit_class in {type(unit) for unit in self._units}:
            self._compiled_forwards[unit_class] = torch.compile(
                unit_class.forward, fullgraph=True, dynamic=False, backend=backend, options=options
            )

    @staticmethod
    def _call_unit(compiled_forward: Callable[..., Any], unit: torch.nn.Module, *arguments: Any) -> Any:
        return compiled_forward(unit, *map(_mark_axes_dynamic, arguments))

    @contextmanager
    def _use_compiled_units(self) -> Iterator[None]:
        for unit in self._units:
            unit.forward = partial(self._call_unit, self._compiled_forwards[type(unit)], unit)
        try:
            with torch._dynamo.config.patch(cache_size_limit=_RECOMPILE_LIMIT):
                yield
        finally:
            for unit in self._units:
                del unit.forward

    def __call__(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Encode `(batch, frames, bins)` features with `(batch,)` lengths, and return the output and its lengths."""
        if len(features) == 1:  # Dynamo specializes on an axis of size 1, so this batch would recompile every unit.
            return self.encoder(features, lengths)
        with self._use_compiled_units():
            return self.encoder(features, lengths)
