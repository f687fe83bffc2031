"""Kaldi-compatible log-mel filterbank features, computed by kaldifeat or Lhotse with every option set explicitly."""

import math
import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from khumbu.audio.io import Samples
from khumbu.base import optional
from khumbu.base.batching import batch_in_order
from khumbu.config.model import FbankConfig

FRAME_SHIFT_SECONDS = 0.01
FRAME_LENGTH_SECONDS = 0.025
LOW_FREQUENCY_HZ = 20.0
NYQUIST_MARGIN_HZ = 400.0
"""The distance from the upper edge of the highest mel filter to the Nyquist frequency."""
PREEMPHASIS_COEFFICIENT = 0.97
_GPU_BATCH_SECONDS = 500

_Extractor = Callable[[Sequence[Samples]], list[torch.Tensor]]
"""Maps clips of shape `(sample_count,)` to features of shape `(frame_count, bin_count)`."""


def _make_kaldifeat_extractor(config: FbankConfig, device: torch.device) -> _Extractor:
    import kaldifeat

    options = kaldifeat.FbankOptions()
    options.device = device
    options.use_energy = False
    options.htk_compat = False
    options.use_log_fbank = True
    options.use_power = True

    frame_options = options.frame_opts
    frame_options.samp_freq = config.sample_rate
    frame_options.frame_shift_ms = 1000 * FRAME_SHIFT_SECONDS
    frame_options.frame_length_ms = 1000 * FRAME_LENGTH_SECONDS
    frame_options.dither = 0.0
    frame_options.snip_edges = False
    frame_options.preemph_coeff = PREEMPHASIS_COEFFICIENT
    frame_options.remove_dc_offset = True
    frame_options.window_type = "povey"
    frame_options.round_to_power_of_two = True

    mel_options = options.mel_opts
    mel_options.num_bins = config.bins
    mel_options.low_freq = LOW_FREQUENCY_HZ
    mel_options.high_freq = -NYQUIST_MARGIN_HZ
    mel_options.htk_mode = False

    fbank = kaldifeat.Fbank(options)
    return lambda clips: fbank([torch.from_numpy(clip).to(device) for clip in clips])


def _make_lhotse_layer(config: FbankConfig, device: torch.device, snip_edges: bool) -> Any:
    from lhotse.features.kaldi.layers import Wav2LogFilterBank

    return Wav2LogFilterBank(
        sampling_rate=config.sample_rate,
        frame_shift=FRAME_SHIFT_SECONDS,
        frame_length=FRAME_LENGTH_SECONDS,
        dither=0.0,
        snip_edges=snip_edges,
        preemph_coeff=PREEMPHASIS_COEFFICIENT,
        remove_dc_offset=True,
        window_type="povey",
        round_to_power_of_two=True,
        num_filters=config.bins,
        low_freq=LOW_FREQUENCY_HZ,
        high_freq=-NYQUIST_MARGIN_HZ,
        use_energy=False,
        use_fft_mag=False,
        norm_filters=False,
        torchaudio_compatible_mel_scale=True,
    ).to(device)


def compute_concatenated_features(layer: Any, clips: Sequence[Samples], sample_rate: int) -> list[torch.Tensor]:
    """Return the `(frame_count, bin_count)` features of each `(sample_count,)` clip, from a single call of `layer`.

    One call avoids the GPU's kernel launch overhead per clip. `layer` must have `snip_edges=True`. In the concatenated
    signal, every clip starts on a frame boundary and is reflection-padded as in Kaldi with `snip_edges=False`.
    """
    hop_length = int(FRAME_SHIFT_SECONDS * sample_rate)
    window_length = int(FRAME_LENGTH_SECONDS * sample_rate)
    left_padding_length = (window_length - hop_length) // 2
    padding_frame_count = math.ceil(window_length / hop_length)
    frame_counts = [(len(clip) + hop_length // 2) // hop_length for clip in clips]
    frame_offsets = [0, *accumulate(frame_count + padding_frame_count for frame_count in frame_counts)]

    device = next(layer.parameters()).device
    signal = torch.empty(frame_offsets[-1] * hop_length + window_length, pin_memory=device.type == "cuda")
    samples = signal.numpy()
    samples[-window_length:] = 0
    for clip, (start_frame, end_frame) in zip(clips, pairwise(frame_offsets), strict=True):
        padded_clip = samples[start_frame * hop_length : end_frame * hop_length]
        clip_end = left_padding_length + len(clip)
        padded_clip[:left_padding_length] = clip[:left_padding_length][::-1]
        padded_clip[left_padding_length:clip_end] = clip
        right_padding = padded_clip[clip_end:]
        right_padding[:] = 0
        right_padding[:window_length] = clip[::-1][: min(window_length, len(right_padding))]

    features = layer(signal.to(device, non_blocking=True)[None])[0]
    return [
        features[start_frame : start_frame + frame_count]
        for start_frame, frame_count in zip(frame_offsets, frame_counts, strict=False)
    ]


def _make_lhotse_extractor(config: FbankConfig, device: torch.device) -> _Extractor:
    # Lhotse warns that snip_edges changes the frame count, but the reflection padding compensates for that.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting snip_edges")
        layer = _make_lhotse_layer(config, device, snip_edges=device.type == "cuda")
    if device.type != "cuda":  # Processing one clip at a time keeps the data in the CPU cache.
        return lambda clips: [layer(torch.from_numpy(clip)[None])[0] for clip in clips]

    def compute_features_on_gpu(clips: Sequence[Samples]) -> list[torch.Tensor]:
        features = []
        for batch in batch_in_order(clips, len, _GPU_BATCH_SECONDS * config.sample_rate):
            features += compute_concatenated_features(layer, batch, config.sample_rate)
        return features

    return compute_features_on_gpu


class Fbank:
    """A log-mel filterbank extractor on `device` (default: CPU). `extractor` is "auto", "kaldifeat" or "lhotse"."""

    def __init__(self, config: FbankConfig, extractor: str = "auto", device: torch.device | None = None) -> None:
        self.config = config
        self.device = device or torch.device("cpu")
        if optional.should_use_package("kaldifeat", "features.extractor", extractor, self.device.type):
            self.extractor_name = "kaldifeat"
            self._compute_features = _make_kaldifeat_extractor(config, self.device)
        else:
            self.extractor_name = "lhotse"
            self._compute_features = _make_lhotse_extractor(config, self.device)

    @torch.no_grad()
    def __call__(self, clips: Sequence[Samples]) -> list[torch.Tensor]:
        """Return the `(frame_count, bin_count)` features, on the device, of each `(sample_count,)` clip.

        The clips must be at `config.sample_rate`. A clip that is shorter than one window is zero-padded.
        """
        window_length = round(FRAME_LENGTH_SECONDS * self.config.sample_rate)
        padded_clips = []
        for clip in clips:
            if len(clip) < window_length:
                clip = np.pad(clip, (0, window_length - len(clip)))
            padded_clips.append(clip)
        if not padded_clips:
            return []
        return list(self._compute_features(padded_clips))
