"""Saves, restores and prunes checkpoints, which contain the weights, the optimizer state and the training state."""

import errno
import json
import logging
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from khumbu.base.errors import UserError
from khumbu.base.files import check_format_version
from khumbu.base.tensor_files import load_tensors, save_tensors
from khumbu.training.divergence import WINDOW_STEPS, DivergenceDetector
from khumbu.training.optim.optimizers import Optimizer

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT_VERSION = 3
_FILE_NAME_PATTERN = re.compile(r"epoch-(\d+)(?:-batch-(\d+))?\.safetensors")

_JSON_KEYS_BY_FIELD = {
    "epoch_loss_sum": "epoch_loss",
    "epoch_token_count": "epoch_tokens",
    "divergence_detector": "health",
    "window_step_count": "steps",
    "window_skipped_count": "skipped",
    "window_loss_sum": "loss",
    "window_token_count": "tokens",
    "best_window_loss": "best",
    "bad_window_count": "bad_windows",
    "last_good_step": "good_step",
    "rollback_count": "setbacks",
}
"""The fields of `TrainingState` and `DivergenceDetector` that checkpoint metadata stores under a different key."""
_FIELDS_BY_JSON_KEY = {key: field_name for field_name, key in _JSON_KEYS_BY_FIELD.items()}


@dataclass
class TrainingState:
    """The progress counters and statistics that a run needs in order to resume."""

    epoch: int = 0
    """The number of completed epochs."""
    batch: int = 0
    """The number of completed batches in the current epoch, over all ranks."""
    step: int = 0
    """The number of completed optimizer steps, including skipped ones."""
    seen: int = 0
    """The number of completed batches since the start of training, over all ranks."""
    seconds: float = 0
    """The wall-clock training time up to the last checkpoint."""
    history: list[dict[str, float]] = field(default_factory=list)
    """The dev metrics and the `train_loss` of each completed epoch."""
    epoch_loss_sum: float = 0
    """The weighted training loss, summed over the current epoch."""
    epoch_token_count: int = 0
    """The number of target tokens that `epoch_loss_sum` covers."""
    divergence_detector: DivergenceDetector = field(default_factory=DivergenceDetector)


class CorruptCheckpointError(UserError):
    """A checkpoint file is missing, truncated or otherwise unreadable."""


def _map_fields_to_json_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {_JSON_KEYS_BY_FIELD.get(field_name, field_name): value for field_name, value in items}


def _map_json_keys_to_fields(json_object: dict[str, Any]) -> dict[str, Any]:
    return {_FIELDS_BY_JSON_KEY.get(key, key): value for key, value in json_object.items()}


def _serialize_state(state: TrainingState) -> str:
    return json.dumps(asdict(state, dict_factory=_map_fields_to_json_keys))


def _deserialize_state(state_json: str, format_version: int) -> TrainingState:
    stored_state = json.loads(state_json)
    if format_version == 1:  # Format 1 has one batch per step, and no divergence detector.
        stored_state["seen"] = stored_state["step"]
        stored_state["health"] = {"good_step": stored_state["step"]}
    detector = DivergenceDetector(**_map_json_keys_to_fields(stored_state.pop("health")))
    return TrainingState(**_map_json_keys_to_fields(stored_state), divergence_detector=detector)


def _read_checkpoint(path: Path, tensor_prefix: str) -> tuple[dict[str, Tensor], TrainingState]:
    """Return the tensors whose names start with `tensor_prefix`, with the prefix removed, and the training state."""
    try:
        tensors, metadata = load_tensors(path, tensor_prefix)
    except UserError as error:
        raise CorruptCheckpointError(str(error)) from error
    format_version = int(metadata["format"])
    check_format_version(path, format_version, CHECKPOINT_FORMAT_VERSION)
    return tensors, _deserialize_state(metadata["position"], format_version)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the model weights in the checkpoint at `path`, by parameter name."""
    weights, _ = _read_checkpoint(path, "model/")
    return weights


def read_training_state(path: Path) -> TrainingState:
    """Return the training state in the checkpoint at `path`, without loading any tensors."""
    _, state = _read_checkpoint(path, "prefix that matches no tensor")
    return state


def _get_trainable_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that checkpoints store. Frozen ones never change, and can be most of a pretrained model."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load a checkpoint's `weights` into `model`, which must already have the run's frozen weights."""
    trainable_parameters = _get_trainable_parameters(model)
    frozen_tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in trainable_parameters}
    model.load_state_dict(frozen_tensors | weights)


@torch.no_grad()
def restore_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> TrainingState:
    """Load the checkpoint at `path` into `model` and `optimizer`, and return its training state."""
    load_weights(model, read_weights(path))
    optimizer_state, training_state = _read_checkpoint(path, "optimizer/")
    for name, tensor in optimizer.get_state_tensors().items():
        tensor.copy_(optimizer_state[name])
    return training_state


class _CheckpointFile(NamedTuple):
    epoch: int
    batch: int
    path: Path


class CheckpointManager:
    """Saves, finds and prunes the checkpoints in one directory.

    `epoch-N.safetensors` is the end of epoch N, and `epoch-N-batch-M.safetensors` is M batches later.
    """

    def __init__(self, directory: Path, keep_epochs: int) -> None:
        self.directory = directory
        self.keep_epochs = keep_epochs

    def _list_checkpoints(self) -> list[_CheckpointFile]:
        """Return all checkpoint files, newest first."""
        checkpoints = []
        for path in self.directory.glob("epoch-*"):
            match = _FILE_NAME_PATTERN.fullmatch(path.name)
            if match:
                checkpoints.append(_CheckpointFile(epoch=int(match[1]), batch=int(match[2] or 0), path=path))
        return sorted(checkpoints, reverse=True)

    def list_epoch_checkpoints(self) -> list[Path]:
        """Return the paths of the last `keep_epochs` end-of-epoch checkpoints, newest first."""
        paths = [path for epoch, batch, path in self._list_checkpoints() if epoch > 0 and batch == 0]
        return paths[: self.keep_epochs]

    def find_latest_checkpoint(self, max_step: float = float("inf")) -> Path | None:
        """Return the newest readable checkpoint whose step is at most `max_step`, or None if there is none.

        Corrupt checkpoints that the search encounters are renamed to `*.damaged`.
        """
        for checkpoint in self._list_checkpoints():
            try:
                if read_training_state(checkpoint.path).step <= max_step:
                    return checkpoint.path
            except CorruptCheckpointError as error:
                log.warning("%s Falling back to the previous checkpoint.", error)
                checkpoint.path.rename(checkpoint.path.with_suffix(".damaged"))
        return None

    def save_checkpoint(self, model: nn.Module, optimizer: Optimizer, state: TrainingState) -> Path:
        """Write a checkpoint atomically, delete those that are no longer needed, and return the new one's path."""
        tensors = {f"model/{name}": parameter for name, parameter in _get_trainable_parameters(model).items()}
        tensors |= {f"optimizer/{name}": tensor for name, tensor in optimizer.get_state_tensors().items()}
        metadata = {"format": str(CHECKPOINT_FORMAT_VERSION), "position": _serialize_state(state)}
        batch_suffix = f"-batch-{state.batch}" if state.batch else ""
        path = self.directory / f"epoch-{state.epoch}{batch_suffix}.safetensors"
        for temporary_path in self.directory.glob(".*.safetensors"):
            temporary_path.unlink()
        try:
            save_tensors(path, tensors, metadata)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            megabytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()) / 1e6
            raise UserError(
                f"{self.directory}: insufficient disk space for a checkpoint of {megabytes:.1f} MB ({error.strerror}). "
                "Earlier checkpoints are intact. Free disk space or lower train.keep_epochs, and run again to resume."
            ) from error
        self._prune_checkpoints(state)
        return path

    def _prune_checkpoints(self, state: TrainingState) -> None:
        # Checkpoints later than `state` were written before a rollback, and are obsolete.
        for checkpoint in self._list_checkpoints():
            if (checkpoint.epoch, checkpoint.batch) > (state.epoch, state.batch):
                checkpoint.path.unlink()

        last_good_step = state.divergence_detector.last_good_step
        retained_paths = {
            *self.list_epoch_checkpoints(),
            self.find_latest_checkpoint(last_good_step),  # The current rollback target.
            self.find_latest_checkpoint(last_good_step + WINDOW_STEPS),  # The target if the next window is good.
        }
        # The two newest checkpoints are always retained, in case the newest is corrupted on disk.
        for checkpoint in self._list_checkpoints()[2:]:
            if checkpoint.path not in retained_paths:
                checkpoint.path.unlink()
