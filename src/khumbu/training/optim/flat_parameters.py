"""Stores a model's trainable parameters as views of one buffer, so that one operation updates all of them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

_BLOCK_SIZE = 256
"""Each parameter is zero-padded to a multiple of this size, so it is aligned and shares no block with another."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters of the same shape and update rule, contiguous in the buffer. Checkpoints store state by group."""

    name: str
    """The name of the group's first parameter."""
    shape: torch.Size
    is_hidden_matrix: bool
    """Whether the parameters are 2-D weights of the encoder or the decoder layers, and are not pretrained."""
    is_pretrained: bool
    parameter_slice: slice
    """The group's range in `FlatParameters.parameters`."""
    block_slice: slice
    """The group's range of blocks in a flat buffer."""

    @property
    def parameter_count(self) -> int:
        return self.parameter_slice.stop - self.parameter_slice.start

    def get_view(self, buffer: Tensor) -> Tensor:
        """Return the group's `(parameter_count, *shape)` view of a `(blocks, block size)` buffer."""
        padded_rows = buffer[self.block_slice].view(self.parameter_count, -1)
        return padded_rows[:, : self.shape.numel()].view(self.parameter_count, *self.shape)


class _GroupKey(NamedTuple):
    shape: torch.Size
    is_hidden_matrix: bool
    is_pretrained: bool


def _group_parameters(model: nn.Module, pretrained_names: Collection[str]) -> dict[_GroupKey, dict[str, nn.Parameter]]:
    """Return the trainable parameters of each group, by name."""
    parameters_by_key: dict[_GroupKey, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        is_pretrained = name in pretrained_names
        is_hidden_layer = name.startswith(("encoder.", "attention.layers."))
        is_hidden_matrix = is_hidden_layer and parameter.ndim == 2 and not is_pretrained
        parameters_by_key[_GroupKey(parameter.shape, is_hidden_matrix, is_pretrained)][name] = parameter
    return parameters_by_key


class FlatParameters:
    """Flat `(blocks, block size)` buffers for the `values` and `grads` of a model's trainable parameters.

    The constructor makes the model's parameters views of `values`. Groups of hidden matrices come last.
    """

    def __init__(self, model: nn.Module, pretrained_names: Collection[str] = ()) -> None:
        self.groups: list[ParameterGroup] = []
        self.parameters: list[nn.Parameter] = []
        block_counts: list[int] = []
        parameters_by_key = _group_parameters(model, pretrained_names)
        for key in sorted(parameters_by_key, key=lambda group_key: group_key.is_hidden_matrix):
            named_parameters = parameters_by_key[key]
            first_parameter_index = len(self.parameters)
            first_block_index = sum(block_counts)
            self.parameters += named_parameters.values()
            block_counts += [math.ceil(key.shape.numel() / _BLOCK_SIZE)] * len(named_parameters)
            group = ParameterGroup(
                name=next(iter(named_parameters)),
                shape=key.shape,
                is_hidden_matrix=key.is_hidden_matrix,
                is_pretrained=key.is_pretrained,
                parameter_slice=slice(first_parameter_index, len(self.parameters)),
                block_slice=slice(first_block_index, sum(block_counts)),
            )
            self.groups.append(group)

        device = self.parameters[0].device
        self.values = self.parameters[0].new_zeros(sum(block_counts), _BLOCK_SIZE)
        self.grads = torch.zeros_like(self.values)
        self._block_offsets = torch.tensor([0, *block_counts]).cumsum(0).to(device)
        self._parameter_index_by_block = torch.repeat_interleave(torch.tensor(block_counts)).to(device)
        for parameter, view in zip(self.parameters, self._get_parameter_views(self.values), strict=True):
            parameter.data = view.copy_(parameter.detach())
        self.grad_views = dict(zip(self.parameters, self._get_parameter_views(self.grads), strict=True))

    def _get_parameter_views(self, buffer: Tensor) -> list[Tensor]:
        return [view for group in self.groups for view in group.get_view(buffer)]

    def expand_to_parameters(self, group_values: Iterable[float]) -> Tensor:
        """Return a `(parameters,)` tensor that repeats each group's value for each of its parameters."""
        parameter_values = []
        for group, value in zip(self.groups, group_values, strict=True):
            parameter_values += [value] * group.parameter_count
        return self.values.new_tensor(parameter_values)

    def expand_to_blocks(self, parameter_values: Tensor) -> Tensor:
        """Expand `(parameters,)` values to `(blocks, 1)`, which broadcasts against a flat buffer."""
        return parameter_values.index_select(0, self._parameter_index_by_block)[:, None]

    def sum_by_parameter(self, block_values: Tensor) -> Tensor:
        """Sum `(blocks,)` values to `(parameters,)`. Unlike `index_add_`, this is bit-identical on every rank's GPU."""
        return torch.segment_reduce(block_values, "sum", offsets=self._block_offsets, unsafe=True)

    def compute_norms(self, buffer: Tensor) -> Tensor:
        """Return the `(parameters,)` L2 norms of the parameters' sections of a `(blocks, block size)` buffer."""
        squared_block_norms = torch.linalg.vector_norm(buffer, dim=1).square_()
        return self.sum_by_parameter(squared_block_norms).sqrt_()

    def add_grads(self, parameters: Iterable[nn.Parameter], grads: Iterable[Tensor | None]) -> None:
        """Add each gradient in `grads` that is not None to its parameter's section of the flat gradient."""
        destinations = []
        sources = []
        for parameter, grad in zip(parameters, grads, strict=True):
            if grad is not None:
                destinations.append(self.grad_views[parameter])
                sources.append(grad)
        if sources:
            torch._foreach_add_(destinations, sources)

    def collect_grads(self, parameters: Collection[nn.Parameter] | None = None) -> None:
        """Add the `.grad` of `parameters`, by default all, to the flat gradient, and set it to None."""
        if parameters is None:
            parameters = self.parameters
        self.add_grads(parameters, [parameter.grad for parameter in parameters])
        for parameter in parameters:
            parameter.grad = None

    def zero_grads(self) -> None:
        """Zero the flat gradient, and set every parameter's `.grad` to None."""
        self.grads.zero_()
        for parameter in self.parameters:
            parameter.grad = None
