"""Conversion of the Hugging Face models in a config to local model directories, so that jobs need no network."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.base.files import replace_atomically
from khumbu.base.hashing import compute_tree_fingerprint, compute_value_hash
from khumbu.base.hub import is_huggingface_model
from khumbu.config.model import METADATA_FILE_NAME, ModelMetadata

log = logging.getLogger(__name__)


def _convert_huggingface_model(model_path: Path, output_directory: Path) -> None:
    from khumbu.models.directory import save_model
    from khumbu.models.importers.huggingface import load_pretrained_model

    loaded_model = load_pretrained_model(str(model_path))
    if loaded_model.config is None:
        raise UserError(
            f"{model_path}: supports only transcription. A recipe requires Whisper, wav2vec 2.0, HuBERT or WavLM."
        )
    metadata = ModelMetadata(
        model=loaded_model.config,
        features=loaded_model.feature_config,
        normalize=loaded_model.text_normalization,  # type: ignore[arg-type]
    )
    with replace_atomically(output_directory) as partial_directory:
        save_model(partial_directory, loaded_model.model, loaded_model.tokenizer, metadata)


def resolve_model_directory(model_path: Path, work_directory: Path) -> Path:
    """Return the khumbu model directory for `model_path`.

    A Hugging Face model, given as a Hub name or a local directory, is converted once and cached in `data/pretrained`
    under `work_directory`. Any other path is returned unchanged.
    """
    if (model_path / METADATA_FILE_NAME).exists() or not is_huggingface_model(model_path):
        return model_path
    cache_key = model_path
    if model_path.is_dir():
        cache_key = Path(compute_value_hash(compute_tree_fingerprint([model_path])), model_path.resolve().name)
    model_directory = work_directory / "data/pretrained" / cache_key
    if not model_directory.exists():
        log.info("Fetching %s.", model_path)
        _convert_huggingface_model(model_path, model_directory)
    return model_directory


def make_model_labels(model_directories: Sequence[Path]) -> list[str]:
    """Return each model's label in the results: its directory name, or its parent's if that name is `model`.

    Whitespace becomes `_`, and repeated labels get the suffixes `-2`, `-3` and so on.
    """
    labels = []
    name_counts = Counter[str]()
    for directory in model_directories:
        directory_name = directory.parent.name if directory.name == "model" else directory.name
        name = "_".join(directory_name.split())
        name_counts[name] += 1
        labels.append(name if name_counts[name] == 1 else f"{name}-{name_counts[name]}")
    return labels
