"""Saving and loading of model directories: weights, tokenizer and metadata. docs/formats.md specifies the format."""

from dataclasses import dataclass
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.base.files import write_json
from khumbu.base.tensor_files import load_tensors, save_tensors
from khumbu.config.model import METADATA_FILE_NAME, FbankConfig, ModelConfig, ModelMetadata
from khumbu.models.model import Model
from khumbu.text.tokenizer import Tokenizer
from khumbu.text.tokenizer_loader import load_tokenizer

WEIGHTS_FILENAME = "model.safetensors"


@dataclass(frozen=True)
class LoadedModel:
    """A model with the tokenizer, feature configuration and text normalization that inference requires."""

    model: Model
    tokenizer: Tokenizer
    feature_config: FbankConfig
    """For an encoder whose input is samples, only `sample_rate` applies."""
    text_normalization: str = "none"
    config: ModelConfig | None = None
    """None if the encoder is a `TransformersEncoder`, which `ModelConfig` cannot describe."""


def save_model(model_directory: Path, model: Model, tokenizer: Tokenizer, metadata: ModelMetadata) -> None:
    """Write the weights of `model`, the tokenizer files and `metadata` to `model_directory`."""
    save_tensors(model_directory / WEIGHTS_FILENAME, model.state_dict())
    tokenizer.save(model_directory)
    write_json(model_directory / METADATA_FILE_NAME, metadata.model_dump(mode="json"))


def load_model(model_directory: Path) -> LoadedModel:
    """Load the model in `model_directory` on the CPU, in evaluation mode."""
    metadata = ModelMetadata.read(model_directory)
    tokenizer = load_tokenizer(model_directory)
    try:
        state_dict = load_tensors(model_directory / WEIGHTS_FILENAME)[0]
        model = Model.from_state_dict(metadata.model, metadata.features.bins, len(tokenizer), state_dict)
    except RuntimeError as error:
        raise UserError(
            f"{model_directory}: the weights do not match {METADATA_FILE_NAME} and the tokenizer of {len(tokenizer)} "
            "tokens. All files in the directory must come from the same model."
        ) from error
    return LoadedModel(model, tokenizer, metadata.features, metadata.normalize, metadata.model)
