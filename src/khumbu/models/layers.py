"""Layers that several encoders and heads share."""

import torch
from torch import nn


def make_scaled_linear(in_features: int, out_features: int, initial_scale: float, bias: bool = True) -> nn.Linear:
    """Return a linear layer whose default weight initialization is multiplied by `initial_scale`.

    The bias is uniform within `0.1 * initial_scale` of zero. This is icefall's `ScaledLinear`.
    """
    layer = nn.Linear(in_features, out_features, bias)
    with torch.no_grad():
        layer.weight.mul_(initial_scale)
        if bias:
            layer.bias.uniform_(-0.1 * initial_scale, 0.1 * initial_scale)
    return layer
