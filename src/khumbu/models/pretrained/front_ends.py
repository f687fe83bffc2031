"""Frozen front ends that map one utterance's 16 kHz samples to `(frames, dim)` features with a 20 ms frame shift."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from khumbu.config.model import PretrainedConfig
from khumbu.ops.int8 import QuantizableLinear, compute_approximate_linear_gelu

HOP_LENGTH = 320
"""The frame shift of both front ends, in samples."""
WAV2VEC2_CONV_LAYERS = ((10, 5), (3, 2), (3, 2), (3, 2), (3, 2), (2, 2), (2, 2))
"""The (kernel size, stride) of each convolution in wav2vec 2.0's feature encoder."""
WHISPER_FRAME_COUNT = 1500
"""The output frames in Whisper's 30 s input window."""
_WINDOW_LENGTH = 400
"""25 ms in samples: both wav2vec 2.0's receptive field and Whisper's STFT window."""
_CPU_CHUNK_FRAME_COUNT = 100
"""The output frames per chunk for which the activations of wav2vec 2.0's first convolutions fit in the CPU cache."""


class _FftConv1d(nn.Conv1d):
    """A centered, grouped convolution of `(frames, channels)`, computed with the overlap-save FFT method.

    The spectrum of the weights is cached, so the weights must not change after the first call.
    """

    _weight_spectrum: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        frame_count, channel_count = x.shape
        (kernel_size,) = self.kernel_size
        fft_size = 2 * kernel_size
        if self._weight_spectrum is None or self._weight_spectrum.device != x.device:
            spectrum = torch.fft.rfft(self.weight.detach().unflatten(0, (self.groups, -1)), fft_size)
            self._weight_spectrum = spectrum.permute(3, 0, 2, 1).conj_physical().contiguous()

        left_padding = kernel_size // 2
        right_padding = kernel_size - left_padding + (-frame_count % kernel_size)
        x = functional.pad(x.float().T, (left_padding, right_padding))
        x = torch.fft.rfft(x.unfold(1, fft_size, kernel_size)).unflatten(0, (self.groups, -1))
        # The product is (frequencies, groups, blocks, channels_per_group).
        x = x.permute(3, 0, 2, 1).contiguous() @ self._weight_spectrum
        x = torch.fft.irfft(x.permute(1, 3, 2, 0).contiguous(), fft_size)[..., :kernel_size]
        return x.reshape(channel_count, -1).T[:frame_count] + self.bias


class Wav2Vec2FrontEnd(nn.Module):
    """The feature encoder and convolutional position embedding of wav2vec 2.0 (arXiv 2006.11477).

    Attributes, whose names are `state_dict` keys:
        first, convs: the first and the subsequent convolutions, stored as linear layers over their input windows.
        norms: a layer normalization after each convolution if `config.frame_norm`. Otherwise, the affine parameters of
            the first convolution's group normalization, which normalizes each channel over time.
        project_norm, project: the feature projection to `config.dim` channels, and its input normalization.
        positions: the convolution that computes the position embedding.
    """

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        channel_count = config.channels
        kernel_sizes = [kernel_size for kernel_size, _ in WAV2VEC2_CONV_LAYERS]
        norm_count = len(WAV2VEC2_CONV_LAYERS) if config.frame_norm else 1
        self.config = config
        self.first = nn.Linear(kernel_sizes[0], channel_count)
        self.convs = nn.ModuleList(
            QuantizableLinear(kernel_size * channel_count, channel_count) for kernel_size in kernel_sizes[1:]
        )
        self.norms = nn.ModuleList(nn.LayerNorm(channel_count) for _ in range(norm_count))
        self.project_norm = nn.LayerNorm(channel_count) if config.project_norm else nn.Identity()
        self.project = QuantizableLinear(channel_count, config.dim)
        self.positions = _FftConv1d(config.dim, config.dim, config.position_kernel, groups=config.position_groups)

    def compute_output_length(self, sample_count: int) -> int:
        """Return the output frame count for `sample_count` samples; at most 0 if the input is too short."""
        length = sample_count
        for kernel_size, stride in WAV2VEC2_CONV_LAYERS:
            length = (length - kernel_size) // stride + 1
        return length

    def _fold_group_norm(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first convolution's weight and bias, with its group normalization over `samples` folded in.

        The mean and variance of each output channel follow from the mean and covariance of the input windows.
        """
        norm = self.norms[0]
        assert isinstance(norm, nn.LayerNorm)
        windows = samples.unfold(0, *WAV2VEC2_CONV_LAYERS[0])
        window_mean = windows.mean(0)
        centered = (windows - window_mean).double()
        covariance = centered.T @ centered / len(windows)

        weight = self.first.weight.double()
        variance = (weight @ covariance * weight).sum(1)
        channel_scales = norm.weight * (variance + norm.eps).rsqrt()
        weight = weight * channel_scales[:, None]
        bias = norm.bias - weight @ window_mean.double()
        return weight.float(), bias.float()

    def _apply_convolutions(self, samples: Tensor, first_weight: Tensor, first_bias: Tensor) -> Tensor:
        """Map `(samples,)` to `(frames, channels)`, with `first_weight` and `first_bias` as the first convolution."""
        has_layer_norm = self.config.frame_norm
        windows = samples.unfold(0, *WAV2VEC2_CONV_LAYERS[0])
        if has_layer_norm:
            x = functional.linear(windows, first_weight, first_bias)
            x = functional.gelu(self.norms[0](x))
        elif self.project.is_quantized:
            x = compute_approximate_linear_gelu(windows, first_weight, first_bias)
        else:
            x = functional.gelu(functional.linear(windows, first_weight, first_bias))

        for layer_index, conv in enumerate(self.convs, 1):
            _, stride = WAV2VEC2_CONV_LAYERS[layer_index]
            x = conv.apply_as_conv1d(x, stride, apply_gelu=not has_layer_norm)  # type: ignore[operator]
            if has_layer_norm:
                x = functional.gelu(self.norms[layer_index](x))
        return x

    def _split_into_chunks(self, samples: Tensor) -> list[Tensor]:
        """Return overlapping views of `samples` that produce consecutive output frames; a single view on a GPU."""
        frame_count = self.compute_output_length(len(samples))
        frames_per_chunk = frame_count
        if samples.device.type == "cpu":
            chunk_count = max(1, frame_count // _CPU_CHUNK_FRAME_COUNT)
            frames_per_chunk = (frame_count + chunk_count - 1) // chunk_count
        samples_per_chunk = HOP_LENGTH * (frames_per_chunk - 1) + _WINDOW_LENGTH
        chunk_starts = range(0, HOP_LENGTH * frame_count, HOP_LENGTH * frames_per_chunk)
        return [samples[start : start + samples_per_chunk] for start in chunk_starts]

    def forward(self, samples: Tensor) -> Tensor:
        """Map one utterance's `(samples,)` to `(frames, dim)`."""
        if self.config.normalize_audio:
            samples = (samples - samples.mean()) / (samples.var(unbiased=False) + 1e-7).sqrt()
        first_weight: Tensor = self.first.weight
        first_bias: Tensor = self.first.bias
        if not self.config.frame_norm:
            first_weight, first_bias = self._fold_group_norm(samples)
        chunks = self._split_into_chunks(samples)
        x = torch.cat([self._apply_convolutions(chunk, first_weight, first_bias) for chunk in chunks])
        x = self.project_norm(x)
        x = self.project(x)
        return x + functional.gelu(self.positions(x))


class WhisperFrontEnd(nn.Module):
    """Whisper's log-mel features, two convolutions and position embedding (arXiv 2212.04356).

    Attributes, whose names are `state_dict` keys:
        first, second: the convolutions, stored as linear layers over windows of three frames.
        filters: the `(frequencies, mel_bins)` mel filterbank.
        positions: the `(WHISPER_FRAME_COUNT, dim)` position embeddings.
    """

    filters: Tensor
    positions: Tensor

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        self.pad_to_max_length = config.padded
        self.first = nn.Linear(3 * config.channels, config.dim)
        self.second = QuantizableLinear(3 * config.dim, config.dim)
        self.register_buffer("filters", torch.zeros(_WINDOW_LENGTH // 2 + 1, config.channels))
        self.register_buffer("positions", torch.zeros(WHISPER_FRAME_COUNT, config.dim))

    def compute_output_length(self, sample_count: int) -> int:
        """Return the output frame count for `sample_count` samples; 0 if the input is shorter than one window."""
        if sample_count < _WINDOW_LENGTH:
            return 0
        if self.pad_to_max_length:
            return WHISPER_FRAME_COUNT
        return (sample_count + HOP_LENGTH - 1) // HOP_LENGTH

    def _compute_log_mel(self, samples: Tensor, output_frame_count: int) -> Tensor:
        """Compute Whisper's normalized `(2 * output_frame_count, mel_bins)` log-mel spectrogram of `(samples,)`."""
        stft_hop_length = HOP_LENGTH // 2
        # Frames that contain only padding have zero energy, so the STFT ends shortly after the audio does.
        aligned_sample_count = len(samples) + (-len(samples) % stft_hop_length)
        stft_sample_count = min(output_frame_count * HOP_LENGTH, aligned_sample_count + 2 * HOP_LENGTH)
        samples = functional.pad(samples, (0, stft_sample_count - len(samples)))
        window = torch.hann_window(_WINDOW_LENGTH, device=samples.device)
        spectrum = torch.stft(samples, _WINDOW_LENGTH, stft_hop_length, window=window, return_complex=True).T[:-1]
        with torch.autocast(samples.device.type, enabled=False):
            energies = (spectrum.real.square() + spectrum.imag.square()) @ self.filters

        energies = functional.pad(energies, (0, 0, 0, 2 * output_frame_count - len(energies)))
        log_mel = energies.clamp(min=1e-10).log10()
        log_mel = torch.maximum(log_mel, log_mel.max() - 8)
        return (log_mel + 4) / 4

    def forward(self, samples: Tensor) -> Tensor:
        """Map one utterance's `(samples,)` to `(frames, dim)`."""
        frame_count = self.compute_output_length(len(samples))
        x = self._compute_log_mel(samples, frame_count)
        x = functional.pad(x, (0, 0, 1, 1))
        x = functional.gelu(self.first(torch.cat([x[:-2], x[1:-1], x[2:]], 1)))
        x = functional.pad(x, (0, 0, 1, 1))
        x = self.second.apply_as_conv1d(x, stride=2, apply_gelu=True)
        return x + self.positions[:frame_count]
