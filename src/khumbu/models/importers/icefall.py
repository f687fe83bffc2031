"""Conversion of an icefall Zipformer checkpoint to a model directory. Tensor shapes determine the architecture."""

import logging
import math
import pathlib
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.base.files import replace_atomically
from khumbu.config.model import FbankConfig, ModelConfig, ModelMetadata, ZipformerConfig
from khumbu.models.directory import save_model
from khumbu.models.model import Model
from khumbu.models.zipformer.subsampling import CONVNEXT_CHANNEL_COUNT
from khumbu.text.bpe import SentencePieceTokenizer

log = logging.getLogger(__name__)

_KEY_SUBSTITUTIONS = (
    (r"^encoder_embed\.conv\.(\d)", lambda match: f"encoder.front_end.convs.{'047'.find(match[1])}"),
    (r"^encoder_embed\.out_norm", "encoder.front_end.norm"),
    (r"^encoder_embed\.out", "encoder.front_end.project"),
    (r"^encoder_embed", "encoder.front_end"),
    (r"^encoder\.encoders\.(\d+)(\.encoder)?", r"encoder.stacks.\1"),
    (r"downsample(_output)?\.bias", "downsample.logits"),
    (r"out_combiner", "bypass"),
    (r"bypass_mid", "middle_bypass"),
    (r"bypass\.bypass_scale", "bypass.scale"),
    (r"self_attn_weights", "weights"),
    (r"linear_pos", "position"),
    (r"nonlin_attention", "nonlinear"),
    (r"self_attn(\d)", lambda match: f"attend.{int(match[1]) - 1}"),
    (r"feed_forward(\d)", lambda match: f"feed.{int(match[1]) - 1}"),
    (r"conv_module(\d)", lambda match: f"convolve.{int(match[1]) - 1}"),
    (r"in_proj|pointwise_conv1", "expand"),
    (r"out_proj|pointwise_conv2", "project"),
    (r"depthwise_conv", "depthwise"),
    (r"causal_conv", "causal"),
    (r"chunkwise_conv_scale", "edges"),
    (r"chunkwise_conv", "within"),
    (r"^decoder\.", "transducer."),
    (r"^joiner\.encoder_proj", "transducer.from_encoder"),
    (r"^joiner\.decoder_proj", "transducer.from_predictor"),
    (r"^joiner\.output_linear", "transducer.output"),
    (r"^simple_am_proj", "transducer.simple_acoustic"),
    (r"^simple_lm_proj", "transducer.simple_language"),
    (r"^ctc_output\.1", "ctc"),
)
"""The (pattern, replacement) pairs that map icefall's `state_dict` keys to khumbu's, applied in order."""
_IGNORED_KEY_PATTERN = re.compile(r".*\.layers\.\d+\.bypass_scale|attention_decoder\..*")
_CAUSAL_ONLY_KEY = "encoder.stacks.0.layers.0.convolve.0.depthwise.edges"
_DEFAULT_POSITION_HEAD_DIM = 4
_DEFAULT_MAX_UNMASKED_DIM = 256
_ALLOWED_PATH_GLOBALS = [
    (pathlib.PurePosixPath, f"{module_name}.{class_name}")
    for module_name in ("pathlib", "pathlib._local")
    for class_name in ("PosixPath", "PurePosixPath", "WindowsPath")
]
"""The path classes that a checkpoint may contain. All are unpickled as `PurePosixPath`."""


def _read_checkpoint(path: Path) -> dict[str, Any]:
    """Load the checkpoint at `path`. Only tensors, primitive values and paths are unpickled."""
    if not path.is_file():
        raise UserError(f"{path}: no such checkpoint. Specify icefall's pretrained.pt or epoch-N.pt.")
    try:
        with torch.serialization.safe_globals([*_ALLOWED_PATH_GLOBALS, torch.torch_version.TorchVersion]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError, OSError) as error:
        global_match = re.search(r"GLOBAL (\S+)", str(error))
        if global_match:
            reason = f"contains a {global_match[1]}, and unpickling it could run code"
        else:
            reason = "is truncated or is not a PyTorch checkpoint"
        raise UserError(f"{path}: {reason}. Write a pretrained.pt with icefall's export.py and --jit 0.") from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("model"), dict):
        raise UserError(f'{path}: has no "model" entry. Specify icefall\'s pretrained.pt or epoch-N.pt.')
    return checkpoint


def _convert_state_dict(icefall_state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights in float32, with khumbu's keys and tensor shapes."""
    state_dict = {}
    for icefall_key, tensor in icefall_state_dict.items():
        key = icefall_key.removeprefix("module.")
        if _IGNORED_KEY_PATTERN.fullmatch(key):
            continue
        for pattern, replacement in _KEY_SUBSTITUTIONS:
            key = re.sub(pattern, replacement, key)
        state_dict[key] = tensor.float()

    # khumbu's subsampling module is channels-last, and has linear layers where icefall has 1 x 1 convolutions.
    projection_key = "encoder.front_end.project.weight"
    channels_first_weight = state_dict[projection_key].unflatten(1, (CONVNEXT_CHANNEL_COUNT, -1))
    state_dict[projection_key] = channels_first_weight.transpose(1, 2).flatten(1)
    for key in ("encoder.front_end.convnext.expand.weight", "encoder.front_end.convnext.project.weight"):
        state_dict[key] = state_dict[key].flatten(1)
    return state_dict


def _count_modules(state_dict: Mapping[str, Tensor], list_prefix: str, key_suffix: str) -> int:
    """Return the length of the module list at `list_prefix`, each element of which has the key `key_suffix`."""
    module_count = 0
    while f"{list_prefix}.{module_count}.{key_suffix}" in state_dict:
        module_count += 1
    return module_count


def _infer_zipformer_config(state_dict: Mapping[str, Tensor], checkpoint: Mapping[str, Any]) -> ZipformerConfig:
    """Infer the encoder's sizes from the converted `state_dict` and any training options in `checkpoint`."""
    stack_count = _count_modules(state_dict, "encoder.stacks", "layers.0.norm.bias")
    stack_prefixes = [f"encoder.stacks.{stack_index}" for stack_index in range(stack_count)]

    def get_axis_sizes(key_suffix: str, axis: int = 0) -> list[int]:
        """Return the size of `axis` of the tensor `key_suffix` in the first layer of each stack."""
        return [state_dict[f"{prefix}.layers.0.{key_suffix}"].shape[axis] for prefix in stack_prefixes]

    # The shapes determine only the products of the head count and the head dimensions.
    position_sizes = get_axis_sizes("weights.position.weight")
    value_sizes = get_axis_sizes("attend.0.expand.weight")
    projection_sizes = get_axis_sizes("weights.expand.weight")
    first_query_size = (projection_sizes[0] - position_sizes[0]) // 2
    position_head_option = str(checkpoint.get("pos_head_dim", _DEFAULT_POSITION_HEAD_DIM))
    position_head_dim = math.gcd(int(position_head_option.partition(",")[0]), *position_sizes)
    head_counts = [size // position_head_dim for size in position_sizes]

    dims = get_axis_sizes("norm.bias")
    unmasked_dim_option = str(checkpoint.get("encoder_unmasked_dim", ""))
    unmasked_dims = [int(dim) for dim in unmasked_dim_option.split(",") if dim]
    if len(unmasked_dims) != len(dims):
        unmasked_dims = [min(dim, _DEFAULT_MAX_UNMASKED_DIM) for dim in dims]

    # A stack without downsampling has no such tensor.
    downsampling_logits = [state_dict.get(f"{prefix}.downsample.logits") for prefix in stack_prefixes]
    kernel_tensor_name = "edges" if _CAUSAL_ONLY_KEY in state_dict else "weight"
    return ZipformerConfig.model_validate(
        {
            "downsampling": [1 if logits is None else len(logits) for logits in downsampling_logits],
            "layers": [_count_modules(state_dict, f"{prefix}.layers", "norm.bias") for prefix in stack_prefixes],
            "dims": dims,
            "unmasked_dims": unmasked_dims,
            "feedforward_dims": get_axis_sizes("feed.1.expand.weight"),
            "heads": head_counts,
            "kernels": get_axis_sizes(f"convolve.0.depthwise.{kernel_tensor_name}", axis=2),
            "query_dim": first_query_size // head_counts[0],
            "value_dim": value_sizes[0] // head_counts[0],
            "position_head_dim": position_head_dim,
            "position_dim": get_axis_sizes("weights.position.weight", axis=1)[0],
        }
    )


def _infer_model_settings(state_dict: Mapping[str, Tensor], checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `ModelConfig` fields that the converted `state_dict` and `checkpoint` determine."""
    heads = []
    settings: dict[str, Any] = {
        "encoder": "zipformer",
        "zipformer": _infer_zipformer_config(state_dict, checkpoint),
        "causal": _CAUSAL_ONLY_KEY in state_dict,
    }
    if "ctc.bias" in state_dict:
        heads.append("ctc")
    if "transducer.output.bias" in state_dict:
        heads.append("rnnt")
        settings["joiner_dim"], settings["predictor_dim"] = state_dict["transducer.from_predictor.weight"].shape
        conv_weight = state_dict.get("transducer.conv.weight")
        settings["context"] = 1 if conv_weight is None else conv_weight.shape[2]
    settings["heads"] = heads
    return settings


def _find_mismatched_keys(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> list[str]:
    """Return the sorted keys that are in only one of two state dicts, or whose tensors differ in shape."""
    expected_shapes = {(key, tensor.shape) for key, tensor in expected.items()}
    actual_shapes = {(key, tensor.shape) for key, tensor in actual.items()}
    return sorted({key for key, _ in expected_shapes ^ actual_shapes})


def _make_architecture_error(checkpoint_path: Path, detail: str = "") -> UserError:
    return UserError(
        f"{checkpoint_path}: is not the Zipformer of icefall's `zipformer` recipes with a transducer or CTC head"
        f"{detail}. Other architectures, such as Conformer and pruned_transducer_stateless7, cannot be imported."
    )


def import_icefall(
    checkpoint_path: Path,
    output_directory: Path,
    bpe_model_path: Path,
    chunk_frames: int = 16,
    left_context_frames: int = 64,
    averaged: bool = False,
) -> ModelMetadata:
    """Convert an icefall Zipformer checkpoint to a model directory, and return the model's metadata.

    `output_directory` must be empty or not exist. `chunk_frames` and `left_context_frames` are a causal model's
    inference settings, in 20 ms frames. `averaged` selects `model_avg`, the running average of the weights that a
    training checkpoint also contains.
    """
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise UserError(f"{output_directory}: already exists and is never overwritten. Specify a new directory.")
    tokenizer = SentencePieceTokenizer.read(bpe_model_path)
    checkpoint = _read_checkpoint(checkpoint_path)
    if averaged and not checkpoint.get("model_avg"):
        raise UserError(f'{checkpoint_path}: contains no averaged model ("model_avg"). Omit --averaged.')

    try:
        state_dict = _convert_state_dict(checkpoint["model_avg" if averaged else "model"])
        settings = _infer_model_settings(state_dict, checkpoint)
        output_bias_key = "ctc.bias" if "ctc.bias" in state_dict else "transducer.output.bias"
        vocabulary_size = len(state_dict[output_bias_key])
    except (KeyError, IndexError, AttributeError, ValueError, RuntimeError) as error:
        raise _make_architecture_error(checkpoint_path) from error

    downsampling_factors = settings["zipformer"].downsampling
    if any(chunk_frames % factor for factor in downsampling_factors) and settings["causal"]:
        raise UserError(
            f"--chunk-frames must be a multiple of each of the downsampling factors {downsampling_factors}, "
            f"got {chunk_frames}."
        )
    if vocabulary_size != len(tokenizer):
        raise UserError(
            f"{bpe_model_path}: has {len(tokenizer)} tokens, but {checkpoint_path} was trained with {vocabulary_size}. "
            f"Specify the bpe.model of that training run, usually data/lang_bpe_{vocabulary_size}/bpe.model."
        )

    try:
        config = ModelConfig(**settings, chunk_frames=chunk_frames, left_context_frames=left_context_frames)
        metadata = ModelMetadata(model=config, features=FbankConfig(bins=checkpoint.get("feature_dim", 80)))
        model = Model.build(config, metadata.features.bins, vocabulary_size)
    except ValueError as error:
        raise _make_architecture_error(checkpoint_path) from error
    mismatched_keys = _find_mismatched_keys(model.state_dict(), state_dict)
    if mismatched_keys:
        detail = f": the weights {format_truncated_list(mismatched_keys, 3)} do not match in name or shape"
        raise _make_architecture_error(checkpoint_path, detail)
    model.load_state_dict(state_dict)

    if any("attention_decoder." in key for key in checkpoint["model"]):
        log.warning("The checkpoint's attention decoder is not imported.")
    with replace_atomically(output_directory) as temporary_directory:
        save_model(temporary_directory, model, tokenizer, metadata)
    return metadata
