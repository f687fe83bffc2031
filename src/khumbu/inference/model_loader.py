"""Loads a model for inference, and selects its device and precision."""

from os import PathLike
from pathlib import Path

from khumbu.base.devices import has_bf16, select_device
from khumbu.base.errors import UserError
from khumbu.base.hub import is_huggingface_model
from khumbu.config.model import METADATA_FILE_NAME
from khumbu.models.directory import LoadedModel, load_model
from khumbu.ops.int8 import is_int8_supported, quantize_linear_layers


def load_inference_model(model: str | PathLike[str], device: str = "auto", precision: str = "auto") -> LoadedModel:
    """Load `model`, which is a model directory or a Hugging Face model, onto `device`.

    With `precision="auto"`, a pretrained architecture uses dynamic int8 quantization on an x86 CPU, and an fbank
    encoder uses bf16 autocast on a GPU that supports it. Everything else runs in fp32. That includes a causal encoder,
    whose streaming output must equal its offline output.
    """
    torch_device = select_device(device)
    if precision not in ("auto", "fp32"):
        raise UserError(f'Unknown precision "{precision}". Choose from: auto, fp32.')
    if Path(model, METADATA_FILE_NAME).exists():
        loaded_model = load_model(Path(model))
    elif is_huggingface_model(model):
        from khumbu.models.importers.huggingface import load_pretrained_model

        loaded_model = load_pretrained_model(str(model))
    else:
        raise UserError(f"{model}: is not a model directory. Pass exp/NAME/model or the name of a Hugging Face model.")
    if not loaded_model.model.heads:
        raise UserError(
            f"{model}: was only pretrained, and has no output head. Fine-tune it: khumbu new --init {model}"
        )
    loaded_model.model.to(torch_device)
    if precision == "auto":
        if loaded_model.config and loaded_model.config.is_pretrained and is_int8_supported(torch_device):
            quantize_linear_layers(loaded_model.model)
        if torch_device.type == "cuda" and has_bf16(torch_device):
            encoder = loaded_model.model.encoder
            loaded_model.model.use_bf16_autocast = encoder.input_type == "fbank" and not encoder.causal
    return loaded_model
