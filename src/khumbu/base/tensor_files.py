"""Saving and loading of named tensors in safetensors files."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from khumbu.base.errors import UserError
from khumbu.base.files import open_atomic


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write `tensors` and `metadata` to `path` atomically, with fsync because training is expensive to repeat."""
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    with open_atomic(path, "wb") as file:
        file.write(save(arrays, metadata))
        file.flush()
        os.fsync(file.fileno())


def load_tensors(path: Path, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors whose names start with `prefix`, keyed by name without the prefix, and the file's metadata."""
    try:
        with safe_open(path, "np") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            tensors = {name.removeprefix(prefix): torch.from_numpy(file.get_tensor(name)) for name in names}
            return tensors, file.metadata() or {}
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path}: is missing or truncated ({error}).") from error
