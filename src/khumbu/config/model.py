"""The settings that a model directory stores: the architecture and the feature extraction."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from khumbu.base.errors import UserError
from khumbu.base.files import check_format_version, read_json
from khumbu.config.section import ConfigSection, PositiveInt, PositiveIntTuple, ScalarToList, UnitInterval

METADATA_FILE_NAME = "model.json"
MODEL_FORMAT_VERSION = 4
_MAX_CHUNK_MS = 10_000

NormalizerName = Literal["none", "lower", "basic", "upper"]


class FbankConfig(ConfigSection):
    """Settings of the log-mel filterbank (fbank) features."""

    sample_rate: int = Field(default=16000, ge=4000, le=96000)
    """Sample rate in Hz to which audio is resampled."""
    bins: int = Field(default=80, ge=16, le=128)
    """Number of mel filterbank bins."""


class LightConfig(ConfigSection):
    """Architecture of the light encoder, a stack of depthwise convolution and feed-forward blocks."""

    dim: PositiveInt = 128
    """Model dimension of the light encoder."""
    layers: PositiveInt = 6
    """Number of convolution blocks."""
    expansion: PositiveInt = 3
    """Hidden dimension of each block's feed-forward module, as a multiple of `dim`."""
    kernel: PositiveInt = 11
    """Kernel size of each block's depthwise convolution, in encoder frames."""
    stride: PositiveInt = 4
    """Subsampling factor: feature frames per encoder frame. 4 gives a 40 ms frame shift."""
    patch_channels: int = Field(default=0, ge=0)
    """Output channels of the input convolution over time and frequency. With 0, frames are only stacked."""
    gated: bool = False
    """Whether each block scales its convolution's channels with a squeeze-and-excitation gate."""
    speech_mean: bool = False
    """Whether mean normalization and the gates average over speech frames only, so that silence has no effect."""
    chunked: bool = False
    """Whether a causal light encoder has right context up to the end of the chunk. If false, it has none."""
    dropout: UnitInterval = Field(default=0.1, lt=1)
    """Dropout probability for each block's output channels."""


class ZipformerConfig(ConfigSection):
    """Architecture of the Zipformer encoder. Each tuple has one entry per stack. The defaults are Zipformer-M."""

    downsampling: PositiveIntTuple = (1, 2, 4, 8, 4, 2)
    """Downsampling factor of each stack, relative to 20 ms frames."""
    layers: PositiveIntTuple = (2, 2, 3, 4, 3, 2)
    """Number of layers in each stack."""
    dims: PositiveIntTuple = (192, 256, 384, 512, 384, 256)
    """Model dimension of each stack."""
    unmasked_dims: PositiveIntTuple = (192, 192, 256, 256, 256, 192)
    """Channels of each stack that are exempt from per-utterance feature masking in training."""
    feedforward_dims: PositiveIntTuple = (512, 768, 1024, 1536, 1024, 768)
    """Hidden dimension of the middle feed-forward module in each stack's layers."""
    heads: PositiveIntTuple = (4, 4, 4, 8, 4, 4)
    """Number of attention heads in each stack."""
    kernels: PositiveIntTuple = (31, 31, 15, 15, 15, 31)
    """Depthwise convolution kernel size of each stack. Must be odd."""
    query_dim: PositiveInt = 32
    """Query and key dimension per attention head."""
    value_dim: PositiveInt = 12
    """Value dimension per attention head."""
    position_head_dim: PositiveInt = 4
    """Positional query dimension per attention head."""
    position_dim: PositiveInt = Field(default=48, multiple_of=2)
    """Dimension of the relative positional embedding."""

    @model_validator(mode="after")
    def _validate_stack_settings(self) -> Self:
        for key, value in self:
            if isinstance(value, tuple) and len(value) != len(self.downsampling):
                raise ValueError(f"{key} has {len(value)} entries, but downsampling has {len(self.downsampling)}")
        if any(kernel_size % 2 == 0 for kernel_size in self.kernels):
            raise ValueError(f"kernels must be odd, got {list(self.kernels)}")
        return self


class PretrainedConfig(ConfigSection):
    """Settings of a wav2vec 2.0 or Whisper encoder. The fields from `dim` onwards are inherited from `train.init`."""

    top: bool = False
    """Whether to add a light encoder, configured by `model.light`, on top of the pretrained layers."""
    top_dropout: UnitInterval = Field(default=0.3, lt=1)
    """Dropout probability on the input of the light encoder that `top` adds."""
    padded: bool = False
    """Whether Whisper's input is padded to 30 s, which is required unless the model is fine-tuned."""
    dropout: UnitInterval = Field(default=0.1, lt=1)
    """Dropout probability in the pretrained layers that are not frozen."""
    mask_share: UnitInterval = 0.15
    """Approximate fraction of frames that are time-masked after the frozen layers. It replaces `augment`."""
    dim: PositiveInt = 768
    layers: PositiveInt = 12
    heads: PositiveInt = 12
    feedforward_dim: PositiveInt = 3072
    channels: PositiveInt = 512
    norm_first: bool = False
    frame_norm: bool = False
    project_norm: bool = True
    normalize_audio: bool = True
    position_kernel: PositiveInt = 128
    position_groups: PositiveInt = 16
    position_buckets: int = Field(default=0, ge=0)
    position_reach: PositiveInt = 800


class AttentionConfig(ConfigSection):
    """Architecture of the attention decoder. `positions` and `alignment_heads` are inherited from a Whisper model."""

    dim: PositiveInt = Field(default=128, multiple_of=2)
    """Model dimension of the attention decoder."""
    layers: PositiveInt = 2
    """Number of decoder layers."""
    heads: PositiveInt = 4
    """Number of attention heads in each decoder layer."""
    feedforward_dim: PositiveInt = 256
    """Hidden dimension of the decoder's feed-forward modules."""
    dropout: UnitInterval = Field(default=0.1, lt=1)
    """Dropout probability in the decoder."""
    language: str | None = None
    """Whisper's language code, such as `en`. By default it is detected: once in training, and for each recording
    otherwise.
    """
    positions: int = Field(default=0, ge=0)
    alignment_heads: Annotated[tuple[Annotated[int, Field(ge=0)], ...], ScalarToList] = ()

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.dim % self.heads:
            raise ValueError(f"dim must be a multiple of heads, got dim {self.dim} and heads {self.heads}")
        return self


class ModelConfig(ConfigSection):
    """The model architecture: an encoder and its output heads."""

    encoder: Literal["light", "zipformer", "wav2vec2", "whisper"] = "light"
    """The encoder type, configured under `model.light`, `model.zipformer` or `model.pretrained`."""
    heads: Annotated[tuple[Literal["ctc", "rnnt", "attention", "hmm"], ...], ScalarToList] = ("ctc", "rnnt")
    """The output heads to train: any of `ctc`, `rnnt` (transducer), `attention` (attention decoder) and `hmm` (hybrid
    HMM).
    """
    causal: bool = False
    """Whether the encoder has limited right context, which streaming requires."""
    chunk_frames: PositiveInt = 16
    """Chunk size of a causal encoder at inference, in 20 ms frames."""
    left_context_frames: PositiveInt = 128
    """Left context of a causal Zipformer's attention at inference, in 20 ms frames."""
    predictor_dim: PositiveInt = Field(default=128, multiple_of=4)
    """Dimension of the transducer's stateless predictor."""
    joiner_dim: PositiveInt = 128
    """Dimension of the transducer's joiner."""
    context: int = Field(default=2, ge=1, le=3)
    """Context size of the predictor, in tokens."""
    biphones: int = Field(default=400, ge=0)
    """Maximum number of biphone units of the HMM head, in addition to one context-independent unit per token."""
    light: LightConfig = Field(default_factory=LightConfig)
    zipformer: ZipformerConfig = Field(default_factory=ZipformerConfig)
    pretrained: PretrainedConfig = Field(default_factory=PretrainedConfig)
    attention: AttentionConfig = Field(default_factory=AttentionConfig)

    @property
    def is_pretrained(self) -> bool:
        return self.encoder in ("wav2vec2", "whisper")

    def get_chunk_size_error(self, chunk_ms: int) -> str | None:
        """Return the reason why the model cannot stream in chunks of `chunk_ms` milliseconds, or None if it can."""
        if not self.causal:
            return "it is not causal"
        if self.encoder == "zipformer":
            granularity_ms = 20 * math.lcm(2, *self.zipformer.downsampling)
        else:
            granularity_ms = 10 * math.lcm(2, self.light.stride)
        if 0 < chunk_ms <= _MAX_CHUNK_MS and chunk_ms % granularity_ms == 0:
            return None
        return f"use a multiple of {granularity_ms}, up to {_MAX_CHUNK_MS}"

    @model_validator(mode="after")
    def _validate_causal_settings(self) -> Self:
        is_causal_zipformer = self.causal and self.encoder == "zipformer"
        if is_causal_zipformer and any(self.chunk_frames % factor for factor in self.zipformer.downsampling):
            raise ValueError(
                f"chunk_frames must be a multiple of every zipformer.downsampling factor, got {self.chunk_frames}"
            )
        if self.causal and self.is_pretrained:
            raise ValueError("a pretrained encoder cannot be causal")
        return self


class ModelMetadata(ConfigSection):
    """The content of a model directory's `model.json`."""

    format: int = MODEL_FORMAT_VERSION
    model: ModelConfig
    features: FbankConfig
    normalize: NormalizerName = "none"

    @classmethod
    def read(cls, model_directory: Path) -> "ModelMetadata":
        """Read the `model.json` of `model_directory`. Raise `UserError` if it is missing, invalid or too new."""
        path = model_directory / METADATA_FILE_NAME
        if not path.is_file():
            raise UserError(
                f"{model_directory}: is not a model directory. Specify exp/NAME/model, or a Hugging Face model."
            )
        metadata = read_json(path)
        try:
            check_format_version(path, metadata["format"], MODEL_FORMAT_VERSION)
            return cls.model_validate(metadata)
        except (ValidationError, KeyError, TypeError) as error:
            raise UserError(f"{path}: does not describe a khumbu model. Restore it, or rerun stage 6.") from error
