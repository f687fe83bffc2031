"""Selects the built-in or the k2 loss engine."""

import torch

from khumbu.base import optional
from khumbu.config.recipe import LossConfig
from khumbu.losses.builtin import BuiltinEngine
from khumbu.losses.engine import LossEngine


def select_loss_engine(config: LossConfig, device: torch.device, requires_k2: bool = False) -> LossEngine:
    """Return the loss engine that `loss.engine` selects on `device`. With `requires_k2`, a missing k2 is an error."""
    if requires_k2:
        optional.require_package("k2", "Training with the modified CTC topology", device.type)
    if optional.should_use_package("k2", "loss.engine", config.engine, device.type):
        from khumbu.fsa.engine import K2Engine

        return K2Engine(config)
    return BuiltinEngine(config)
