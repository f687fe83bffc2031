"""An inference-only adapter for wav2vec 2.0 variants that only `transformers` implements, such as data2vec and MMS."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from khumbu.models.encoder import Encoder


class TransformersEncoder(Encoder):
    """Exposes `network`, a `transformers` base model without a head, through the `Encoder` interface."""

    input_type = "samples"

    def __init__(self, network: Any, sample_rate: int, normalize_audio: bool) -> None:
        super().__init__()
        self.network = network
        self.normalize_audio = normalize_audio
        self.dim = network.config.hidden_size
        self.frame_seconds = math.prod(network.config.conv_stride) / sample_rate

    def compute_output_length(self, input_length: int) -> int:
        length = input_length
        for kernel_size, stride in zip(self.network.config.conv_kernel, self.network.config.conv_stride, strict=True):
            length = (length - kernel_size) // stride + 1
        return length

    def forward(self, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Encode `(batch, samples)` audio to `(batch, frames, dim)`, with the output lengths on the CPU."""
        # The base models normalize over time, so padding would change their output. Utterances are not batched.
        encodings = []
        for padded_waveform, length in zip(samples, lengths.tolist(), strict=True):
            waveform = padded_waveform[:length]
            if self.normalize_audio:
                waveform = (waveform - waveform.mean()) / (waveform.var(unbiased=False) + 1e-7).sqrt()
            encodings.append(self.network(waveform[None]).last_hidden_state[0])
        output_lengths = torch.tensor([len(encoding) for encoding in encodings])
        return pad_sequence(encodings, batch_first=True), output_lengths
