"""Construction of icefall's Zipformer through icefall's recipe code, with the dimensions of a khumbu `ModelConfig`."""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from khumbu.config.model import ModelConfig


def add_icefall_to_path(icefall_directory: Path) -> None:
    """Prepend the checkout `icefall_directory` and its Zipformer recipe to `sys.path`. The recipe requires k2."""
    sys.path[:0] = [str(icefall_directory), str(icefall_directory / "egs/librispeech/ASR/zipformer")]


def import_icefall_recipe() -> Any:
    """Return the recipe's `train` module. Call `add_icefall_to_path` first.

    The import sets torch's thread count to 1, so the previous count is restored.
    """
    thread_count = torch.get_num_threads()
    recipe = importlib.import_module("train")
    torch.set_num_threads(thread_count)
    return recipe


def build_icefall_arguments(config: ModelConfig) -> list[str]:
    """Return the icefall command-line arguments for a Zipformer with the dimensions of `config` and a CTC head."""
    values_by_option = {
        "--num-encoder-layers": config.zipformer.layers,
        "--feedforward-dim": config.zipformer.feedforward_dims,
        "--encoder-dim": config.zipformer.dims,
        "--encoder-unmasked-dim": config.zipformer.unmasked_dims,
        "--use-ctc": [1],
    }
    return [f"{option}={','.join(map(str, values))}" for option, values in values_by_option.items()]


def build_icefall_model(config: ModelConfig, vocabulary_size: int) -> Any:
    """Return a randomly initialized icefall model with the dimensions of `config`, and transducer and CTC heads."""
    recipe = import_icefall_recipe()
    params = recipe.get_params()
    options = recipe.get_parser().parse_args(build_icefall_arguments(config))
    params.update(vars(options), blank_id=0, vocab_size=vocabulary_size)
    return recipe.get_model(params)
