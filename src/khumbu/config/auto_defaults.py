"""Defaults that depend on the corpus size, the device, or the initial model (`train.init`)."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from khumbu.config.loader import override_settings
from khumbu.config.model import ModelMetadata
from khumbu.config.recipe import Config
from khumbu.config.yaml_reader import load_preset_settings


class _LightEncoderSize(NamedTuple):
    min_hours: float
    dim: int
    layer_count: int
    kernel_size: int
    joiner_dim: int


class _AttentionDecoderSize(NamedTuple):
    min_hours: float
    dim: int
    layer_count: int
    dropout: float


_LIGHT_ENCODER_SIZES = (
    _LightEncoderSize(min_hours=0, dim=112, layer_count=6, kernel_size=11, joiner_dim=64),
    _LightEncoderSize(min_hours=2, dim=144, layer_count=10, kernel_size=9, joiner_dim=96),
    _LightEncoderSize(min_hours=12, dim=256, layer_count=12, kernel_size=9, joiner_dim=192),
    _LightEncoderSize(min_hours=50, dim=384, layer_count=16, kernel_size=9, joiner_dim=256),
)
_ATTENTION_DECODER_SIZES = (
    _AttentionDecoderSize(min_hours=0, dim=96, layer_count=1, dropout=0.2),
    _AttentionDecoderSize(min_hours=2, dim=128, layer_count=2, dropout=0.1),
    _AttentionDecoderSize(min_hours=12, dim=256, layer_count=3, dropout=0.1),
    _AttentionDecoderSize(min_hours=50, dim=256, layer_count=6, dropout=0.1),
    _AttentionDecoderSize(min_hours=300, dim=512, layer_count=6, dropout=0.1),
)
_CPU_TRAINABLE_PARAMETER_BUDGET = 22_000_000
"""The approximate number of a pretrained encoder's parameters that are fine-tuned on a CPU."""
_SMALL_CORPUS_HOURS = 2
"""A model quickly overfits a corpus smaller than this."""
_LARGE_CORPUS_HOURS = 50
_MIN_HOURS_BY_GPU_PRESET = {"zipformer-s": _LARGE_CORPUS_HOURS, "zipformer-m": 300}
_SMALL_CORPUS_AUGMENTATION = {
    "augment.frequency_jitter": 1.5,
    "augment.contrast": 0.2,
    "augment.hiss_probability": 0.5,
    "augment.padding_probability": 0.3,
}
"""For corpora with few speakers. The values are halved from `_SMALL_CORPUS_HOURS` upwards."""
_LARGE_CORPUS_AUGMENTATION = {
    "augment.time_warp": 80,
    "augment.mask_probability": 0.9,
    "augment.frequency_mask_bins": 27,
    "augment.time_mask_frames": 100,
}
"""icefall's SpecAugment settings for LibriSpeech."""


def get_explicit_keys(section: BaseModel, prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys of the settings that a config file or `--set` has specified."""
    for name in section.model_fields_set:
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            yield from get_explicit_keys(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def exclude_explicit_keys(values: Mapping[str, Any], explicit_keys: Collection[str]) -> dict[str, Any]:
    """Return a copy of `values` without `explicit_keys`."""
    return {key: value for key, value in values.items() if key not in explicit_keys}


def _iterate_dotted_items(nested_values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in nested_values.items():
        if isinstance(value, dict):
            yield from _iterate_dotted_items(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def load_inherited_defaults(model_directory: Path) -> dict[str, Any]:
    """Return the architecture, feature and text normalization settings of `model_directory`, by dotted key."""
    metadata = ModelMetadata.read(model_directory).model_dump(mode="json")
    defaults = dict(_iterate_dotted_items({"model": metadata["model"], "features": metadata["features"]}))
    defaults["model.heads"] = defaults["model.heads"] or ["ctc"]
    defaults["corpus.normalize"] = metadata["normalize"]
    return defaults


def _compute_architecture_defaults(
    config: Config, explicit_keys: Collection[str], corpus_hours: float, on_gpu: bool
) -> dict[str, Any]:
    """Return the encoder and transducer sizes for training from scratch."""
    presets = [name for name, min_hours in _MIN_HOURS_BY_GPU_PRESET.items() if corpus_hours >= min_hours]
    encoder_prefixes = ("model.encoder", "model.light.", "model.zipformer.")
    has_explicit_encoder = any(key.startswith(encoder_prefixes) for key in explicit_keys)
    if on_gpu and presets and not has_explicit_encoder:
        return load_preset_settings(presets[-1])
    if config.model.encoder != "light":
        return {}
    # A GPU is fast enough for about the next larger size.
    effective_hours = 3 * corpus_hours if on_gpu else corpus_hours
    size = [size for size in _LIGHT_ENCODER_SIZES if effective_hours >= size.min_hours][-1]
    defaults: dict[str, Any] = {
        "model.light.dim": size.dim,
        "model.light.layers": size.layer_count,
        "model.light.kernel": size.kernel_size,
        "model.light.patch_channels": 32,
        "model.light.gated": True,
        "model.light.dropout": 0.2 if corpus_hours < _SMALL_CORPUS_HOURS else 0.1,
        "model.light.speech_mean": True,
    }
    if config.model.causal:
        defaults["model.light.chunked"] = True
    if "hmm" in config.model.heads:  # Every phone needs a frame, and many are shorter than 40 ms.
        defaults["model.light.stride"] = 3
    defaults["model.joiner_dim"] = size.joiner_dim
    defaults["model.predictor_dim"] = max(64, size.joiner_dim // 2)
    return defaults


def _compute_attention_decoder_defaults(corpus_hours: float) -> dict[str, Any]:
    size = [size for size in _ATTENTION_DECODER_SIZES if corpus_hours >= size.min_hours][-1]
    return {
        "model.attention.dim": size.dim,
        "model.attention.layers": size.layer_count,
        "model.attention.feedforward_dim": min(2 * size.layer_count, 4) * size.dim,
        "model.attention.dropout": size.dropout,
    }


def _compute_pretrained_defaults(
    config: Config, explicit_keys: Collection[str], corpus_hours: float, on_gpu: bool
) -> dict[str, Any]:
    """Return the defaults for fine-tuning a wav2vec 2.0 or Whisper encoder.

    A GPU trains all layers. A CPU trains only the last few pretrained layers if a pretrained head is reused. If all
    heads are new, it freezes the pretrained layers and trains a light encoder on top of them.
    """
    assert config.train.init is not None
    pretrained = config.model.pretrained
    initial_model = ModelMetadata.read(config.train.init).model
    has_only_new_heads = set(initial_model.heads).isdisjoint(config.model.heads)
    needs_top_encoder = has_only_new_heads and not on_gpu and "model.pretrained.top" not in explicit_keys
    has_top_encoder = pretrained.top or needs_top_encoder
    adds_top_encoder = has_top_encoder and not initial_model.pretrained.top

    parameters_per_layer = 12 * pretrained.dim**2
    cpu_trainable_layer_count = 0
    if not has_top_encoder:
        cpu_trainable_layer_count = max(1, _CPU_TRAINABLE_PARAMETER_BUDGET // parameters_per_layer)
    epoch_scale = 25 if has_only_new_heads else 3.2
    max_batch_seconds = 400 if on_gpu else 100
    learning_rate_scale = 0.025 if config.model.encoder == "whisper" else 0.075
    defaults: dict[str, Any] = {
        "model.pretrained.padded": pretrained.padded and not config.train.epochs,
        "train.frozen_layers": 0 if on_gpu else max(0, pretrained.layers - cpu_trainable_layer_count),
        "train.epochs": max(3, round(epoch_scale / max(corpus_hours, 0.25) ** 0.35)),
        "train.batch_seconds": round(min(max(25 * corpus_hours**0.45, 20), max_batch_seconds)),
        "train.lr": 0.012 if adds_top_encoder else 0.004,
        "train.pretrained_lr": round(learning_rate_scale / pretrained.dim, 6),
        "train.weight_decay": 0.05,
    }
    if adds_top_encoder:
        defaults |= {
            "model.pretrained.top": True,
            "model.light.dim": 192,
            "model.light.layers": 4,
            "model.light.kernel": 9,
            "model.light.stride": 2,
            "model.light.patch_channels": 0,
            "model.light.gated": False,
        }
    if "attention" in config.model.heads and config.model.attention.positions:
        defaults["loss.label_smoothing"] = 0
    return defaults


def _compute_training_defaults(
    config: Config, explicit_keys: Collection[str], corpus_hours: float, on_gpu: bool
) -> dict[str, Any]:
    """Return the epoch count, batch size and optimizer settings for a light or Zipformer encoder."""
    is_finetuning = config.train.init is not None
    finetuning_divisor = 4 if is_finetuning else 1
    speed_count = len(config.features.speeds)
    single_speed_epochs = min(max(100 / corpus_hours**0.65, 30), 150) / finetuning_divisor
    max_batch_seconds = 1000 if on_gpu else 200
    defaults: dict[str, Any] = {
        "train.epochs": round(single_speed_epochs / speed_count**0.5),
        "train.batch_seconds": round(min(max(46 * corpus_hours**0.45, 20), max_batch_seconds)),
    }
    if config.model.heads == ("hmm",):  # Frame-level targets converge in fewer epochs, with smaller batches.
        defaults["train.epochs"] = max(2, round(defaults["train.epochs"] / 4))
        defaults["train.batch_seconds"] = max(20, round(defaults["train.batch_seconds"] / 2))
    if config.optimizer == "muon":
        learning_rate = 0.02 / max(1, corpus_hours) ** 0.2
        weight_decay = max(0.2 / max(1, corpus_hours) ** 0.75, 0.01)
        defaults["train.lr"] = round(learning_rate / finetuning_divisor, 4)
        defaults["train.weight_decay"] = round(weight_decay / finetuning_divisor, 3)
    elif is_finetuning:
        defaults |= {"train.lr": 0.0045, "train.lr_epochs": 100, "train.lr_batches": 100_000}
    else:
        epoch_count = config.train.epochs if "train.epochs" in explicit_keys else defaults["train.epochs"]
        total_audio_seconds = epoch_count * corpus_hours * 3600 * speed_count
        # Zipformer's regularization schedules need at least 20,000 steps, so a shorter run scales its step count up.
        defaults["train.schedule_seconds"] = round(min(600, max(1, total_audio_seconds / 20_000)))
        defaults["train.lr_epochs"] = 3.5 if corpus_hours >= _LARGE_CORPUS_HOURS else max(3.5, epoch_count / 4)
    return defaults


def _compute_augmentation_defaults(corpus_hours: float) -> Mapping[str, Any]:
    if corpus_hours >= _LARGE_CORPUS_HOURS:
        return _LARGE_CORPUS_AUGMENTATION
    scale = 1 if corpus_hours < _SMALL_CORPUS_HOURS else 0.5
    return {key: scale * value for key, value in _SMALL_CORPUS_AUGMENTATION.items()}


def get_auto_default_keys() -> set[str]:
    """Return the keys whose default can depend on the corpus, excluding those that only a preset sets."""
    keys = {
        *_compute_attention_decoder_defaults(corpus_hours=1),
        "model.light.chunked",
        "model.light.stride",
        "model.pretrained.top",
        "model.pretrained.padded",
        "train.frozen_layers",
        "train.pretrained_lr",
    }
    for config in Config(), override_settings(Config(), {"model.encoder": "zipformer"}):
        for corpus_hours in 1, 1000:
            keys.update(compute_auto_defaults(config, (), corpus_hours, on_gpu=False))
    return keys


def compute_auto_defaults(
    config: Config, explicit_keys: Collection[str], corpus_hours: float, on_gpu: bool
) -> dict[str, Any]:
    """Return the model, training and augmentation defaults by dotted key, except those in `explicit_keys`.

    `corpus_hours` is the duration of the training set before speed perturbation. docs/training.md describes the rules.
    """
    defaults: dict[str, Any] = {}
    inherits_attention_decoder = False
    if config.train.init is None:
        defaults |= _compute_architecture_defaults(config, explicit_keys, corpus_hours, on_gpu)
    else:
        inherits_attention_decoder = "attention" in ModelMetadata.read(config.train.init).model.heads
    if "attention" in config.model.heads and not inherits_attention_decoder:
        defaults |= _compute_attention_decoder_defaults(corpus_hours)

    if config.model.is_pretrained:
        defaults |= _compute_pretrained_defaults(config, explicit_keys, corpus_hours, on_gpu)
    else:
        # The optimizer depends on the encoder, which the architecture defaults may have changed.
        config = override_settings(config, exclude_explicit_keys(defaults, explicit_keys))
        corpus_hours = max(corpus_hours, 0.01)
        defaults |= _compute_training_defaults(config, explicit_keys, corpus_hours, on_gpu)
        defaults |= _compute_augmentation_defaults(corpus_hours)
    return exclude_explicit_keys(defaults, explicit_keys)
