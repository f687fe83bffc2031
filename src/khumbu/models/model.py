"""The speech recognition model: one encoder with optional CTC, transducer, attention and hybrid HMM heads."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from khumbu.config.model import ModelConfig
from khumbu.models.attention import AttentionDecoder
from khumbu.models.encoder import Encoder
from khumbu.models.hmm import HmmHead
from khumbu.models.light import LightEncoder
from khumbu.models.pretrained.encoder import PretrainedEncoder
from khumbu.models.transducer import Transducer
from khumbu.models.zipformer.encoder import Zipformer


class _SkipInit(TorchFunctionMode):
    """Skips the Kaiming initialization of weights that a `state_dict` will overwrite."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.init.kaiming_uniform_:
            return None
        return function(*args, **(kwargs or {}))


def _build_encoder(config: ModelConfig, feature_dim: int) -> Encoder:
    if config.encoder == "light":
        return LightEncoder(config.light, feature_dim, config.causal, config.chunk_frames)
    if config.is_pretrained:
        return PretrainedEncoder(config)
    return Zipformer(config, feature_dim)


class Model(nn.Module):
    """An encoder and the heads that share its output. A head that the model does not have is None."""

    def __init__(
        self,
        encoder: Encoder,
        ctc: nn.Linear | None,
        transducer: Transducer | None,
        attention: AttentionDecoder | None = None,
        hmm: HmmHead | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.ctc = ctc
        self.transducer = transducer
        self.attention = attention
        self.hmm = hmm
        self.transferred_weight_names: frozenset[str] = frozenset()
        """The names of the weights that fine-tuning initialized from another model."""
        self.use_bf16_autocast = False
        """Whether `encode` runs under CUDA bfloat16 autocast. The heads stay in float32."""

    @classmethod
    def build(cls, config: ModelConfig, feature_dim: int, vocabulary_size: int) -> "Model":
        """Return a randomly initialized model. `feature_dim` is the mel bin count; pretrained encoders ignore it."""
        encoder = _build_encoder(config, feature_dim)
        ctc = nn.Linear(encoder.dim, vocabulary_size) if "ctc" in config.heads else None
        transducer = Transducer(config, encoder.dim, vocabulary_size) if "rnnt" in config.heads else None
        attention = None
        if "attention" in config.heads:
            attention = AttentionDecoder(config.attention, encoder.dim, vocabulary_size)
        hmm = HmmHead(encoder.dim, vocabulary_size, config.biphones) if "hmm" in config.heads else None
        return cls(encoder, ctc, transducer, attention, hmm)

    @classmethod
    def from_state_dict(
        cls, config: ModelConfig, feature_dim: int, vocabulary_size: int, state_dict: Mapping[str, Tensor]
    ) -> "Model":
        """Return a model with the weights in `state_dict`, in evaluation mode."""
        with _SkipInit():
            model = cls.build(config, feature_dim, vocabulary_size)
        model.load_state_dict(state_dict)
        return model.eval()

    @property
    def heads(self) -> list[str]:
        """The names of the model's heads, in the order `ctc`, `rnnt`, `attention`, `hmm`."""
        heads_by_name = {"ctc": self.ctc, "rnnt": self.transducer, "attention": self.attention, "hmm": self.hmm}
        return [name for name, head in heads_by_name.items() if head is not None]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def compute_ctc_log_probs(self, encoder_out: Tensor) -> Tensor:
        """Compute float32 `(..., vocabulary_size)` log-probabilities from `(..., dim)` encoder output."""
        assert self.ctc is not None
        return self.ctc(encoder_out).float().log_softmax(-1)

    def compute_search_input(self, head: str, encoder_out: Tensor) -> Tensor:
        """Compute the per-frame input of the search for `head` from `(..., dim)` encoder output.

        The result depends on `head`:
            attention: `encoder_out` itself.
            ctc: `(..., vocabulary_size)` log-probabilities.
            hmm: `(..., states)` log-posteriors.
            hmm_tokens: the HMM head's `(..., vocabulary_size)` log-posteriors, with silence as the blank.
            rnnt: the `(..., joiner_dim)` encoder projection of the joiner.
            simple: the `(..., vocabulary_size)` acoustic logits of the additive joiner, which alignment uses.
        """
        if head == "attention":
            return encoder_out
        if head == "ctc":
            return self.compute_ctc_log_probs(encoder_out)
        if head in ("hmm", "hmm_tokens"):
            assert self.hmm is not None
            return self.hmm(encoder_out) if head == "hmm" else self.hmm.compute_token_log_probs(encoder_out)
        assert self.transducer is not None
        projection = self.transducer.simple_acoustic if head == "simple" else self.transducer.from_encoder
        return projection(encoder_out).float()

    def encode(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Encode `(frames, bins)` features or `(samples,)` audio as one batch, into one `(frames, dim)` tensor each.

        An input that is too short for the encoder produces zero frames.
        """
        # The lengths that the encoder returns are on the device, and reading them would synchronize with it.
        output_lengths = [self.encoder.compute_output_length(len(utterance)) for utterance in inputs]
        encodable_indices = [index for index, length in enumerate(output_lengths) if length > 0]
        encodings = [torch.zeros(0, self.encoder.dim, device=self.device)] * len(inputs)
        if encodable_indices:
            encoder_out = self._encode_padded_batch([inputs[index] for index in encodable_indices])
            for index, padded_encoding in zip(encodable_indices, encoder_out, strict=True):
                encodings[index] = padded_encoding[: output_lengths[index]]
        return encodings

    def _encode_padded_batch(self, inputs: list[Tensor]) -> Tensor:
        """Pad `inputs`, move them to the model's device, and return the `(batch, frames, dim)` encoder output."""
        lengths = torch.tensor([len(utterance) for utterance in inputs]).to(self.device, non_blocking=True)
        padded_inputs = pad_sequence(inputs, batch_first=True).to(self.device, non_blocking=True)
        autocast = torch.autocast("cuda", torch.bfloat16) if self.use_bf16_autocast else nullcontext()
        with autocast:
            return self.encoder(padded_inputs, lengths)[0]
