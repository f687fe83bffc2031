"""Loading of Hugging Face models, with failures raised as `UserError`. Remote code is never executed."""

import logging
import re
import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from khumbu.base.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

_TRAINING_ONLY_WEIGHTS = ("masked_spec_embed",)
"""Many wav2vec 2.0 checkpoints omit this embedding, which only the time masking in `transformers` uses."""
_LAYER_WEIGHT_PATTERN = re.compile(r"(encoder|decoder)\.layers\.\d+\.")


def is_hub_name(name: str | PathLike[str], base_directory: Path = Path()) -> bool:
    """Return whether `name` has the form OWNER/MODEL, and OWNER does not exist in `base_directory`."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name))) and not (base_directory / name).parent.exists()


def is_huggingface_model(name: str | PathLike[str]) -> bool:
    """Return whether `name` is a Hugging Face Hub model ID, or a directory that contains a config.json."""
    return is_hub_name(name) or Path(name, "config.json").exists()


def _is_cached(name: str) -> bool:
    """Return whether the weights of the Hub model `name` are in the local Hugging Face cache."""
    from huggingface_hub import try_to_load_from_cache

    weight_file_names = "model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"
    return any(isinstance(try_to_load_from_cache(name, file_name), str) for file_name in weight_file_names)


def _check_weights(name: str, loading_info: Mapping[str, Any]) -> None:
    """Raise `UserError` if the checkpoint has missing weights or unexpected layers.

    `transformers` initializes the former randomly and discards the latter, and only logs a warning.
    """
    missing_keys = sorted(key for key in loading_info["missing_keys"] if not key.endswith(_TRAINING_ONLY_WEIGHTS))
    if missing_keys:
        raise UserError(
            f"{name}: the checkpoint lacks {len(missing_keys)} weights that its config.json requires: "
            f"{format_truncated_list(missing_keys)}. Save or download the complete model again."
        )
    unexpected_keys = sorted(key for key in loading_info["unexpected_keys"] if _LAYER_WEIGHT_PATTERN.search(key))
    if unexpected_keys:
        raise UserError(
            f"{name}: the checkpoint has {len(unexpected_keys)} layer weights that its config.json does not describe: "
            f"{format_truncated_list(unexpected_keys)}. "
            "Use the config.json that was saved with it, and merge any adapter first."
        )


def from_pretrained(class_name: str, name: str, model_description: str) -> Any:
    """Return `transformers.<class_name>.from_pretrained(name)`, and validate the weights if it is a model.

    `model_description`, such as "a causal LM", names the expected model type in error messages.
    """
    try:
        import transformers
    except ImportError as error:
        raise UserError(f"{name}: Hugging Face models need transformers: pip install transformers") from error
    from safetensors import SafetensorError

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    is_model = class_name.startswith("AutoModel")
    if is_model and not Path(name).is_dir() and not _is_cached(name):
        log.info("Downloading %s from Hugging Face, once.", name)
        if sys.stderr.isatty():
            transformers.logging.enable_progress_bar()
    # Without attn_implementation, a config.json can select an attention kernel, which is remote code on the Hub.
    options = {"attn_implementation": "eager", "output_loading_info": True} if is_model else {}
    try:
        result = getattr(transformers, class_name).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0][:200]
        if Path(name).is_dir():
            hint = "Restore its files"
        else:
            hint = "Check its name on huggingface.co, and the network. Offline, pass the directory of a downloaded copy"
        raise UserError(f"{name}: cannot be loaded as {model_description}. {hint}. ({cause})") from error
    if not is_model:
        return result
    model, loading_info = result
    _check_weights(name, loading_info)
    return model
