"""Runs the encoder on many utterances, in batches of similar length."""

from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.batching import batch_by_length
from khumbu.base.devices import map_batches_in_threads
from khumbu.corpus.cuts import Cut
from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.features.store import StoredFeatures
from khumbu.features.waveform import WaveformInput
from khumbu.models.directory import LoadedModel

_CPU_BATCH_SECONDS = 30
_MAX_GPU_BATCH_SECONDS = {"fbank": 2000, "samples": 600}
"""Keyed by the encoder's `input_type`. Larger batches would only add padding."""
_GPU_BYTES_PER_SECOND = 20e6
"""GPU memory budget per second of audio: about five times what Zipformer-M needs, to leave memory for other jobs."""
_BLOCK_SECONDS = 900
"""The minimum capacity of a block, which is the audio that is encoded and then searched together."""
_MIN_CLIP_SECONDS = 0.5
"""A shorter clip counts as this duration when a block is filled."""
_GPU_BATCHES_PER_BLOCK = 8


@cache
def _compute_batch_seconds(device: torch.device, input_type: str) -> float:
    if device.type != "cuda":
        return _CPU_BATCH_SECONDS
    memory_bytes = torch.cuda.get_device_properties(device).total_memory
    return min(_MAX_GPU_BATCH_SECONDS[input_type], memory_bytes / _GPU_BYTES_PER_SECOND)


def compute_block_fraction(loaded_model: LoadedModel, duration: float) -> float:
    """Return the fraction of a block that a clip of `duration` seconds occupies.

    A block is the audio that is encoded and then searched together, so its capacity bounds the memory use.
    """
    model = loaded_model.model
    block_seconds: float = _BLOCK_SECONDS
    # CTC and transducer searches keep little state per utterance, so their blocks can be larger.
    if model.attention is None and model.encoder.input_type == "fbank":
        batch_seconds = _compute_batch_seconds(model.device, model.encoder.input_type)
        block_seconds = max(block_seconds, _GPU_BATCHES_PER_BLOCK * batch_seconds)
    return max(duration, model.encoder.padded_seconds, _MIN_CLIP_SECONDS) / block_seconds


def load_encoder_input(loaded_model: LoadedModel, cut: Cut) -> Tensor:
    """Load the stored `(frames, bins)` features of `cut`, or its `(samples,)` audio for a waveform encoder."""
    takes_fbank = loaded_model.model.encoder.input_type == "fbank"
    source = StoredFeatures.from_cut(cut) if takes_fbank else WaveformInput(cut.data, 0)
    return torch.from_numpy(source.load())


def compute_search_inputs(
    loaded_model: LoadedModel, encoder_inputs: Sequence[Tensor], heads: Iterable[str]
) -> dict[str, list[Tensor]]:
    """Encode utterances, and return each one's `(frames, dim)` `Model.compute_search_input` for each of `heads`.

    Each of `encoder_inputs` is `(frames, bins)` features or `(samples,)` audio.
    """
    model = loaded_model.model
    if model.encoder.input_type == "fbank":
        input_steps_per_second = 1 / FRAME_SHIFT_SECONDS
    else:
        input_steps_per_second = loaded_model.feature_config.sample_rate
    search_inputs = {head: [torch.empty(0)] * len(encoder_inputs) for head in heads}
    min_length = model.encoder.padded_seconds * input_steps_per_second
    padded_lengths = [max(len(encoder_input), min_length) for encoder_input in encoder_inputs]

    def encode_batch(utterance_indices: Array) -> None:
        encoder_outputs = model.encode([encoder_inputs[index] for index in utterance_indices])
        frame_counts = [len(encoder_out) for encoder_out in encoder_outputs]
        for head, head_inputs in search_inputs.items():
            concatenated = model.compute_search_input(head, torch.cat(encoder_outputs))
            for index, search_input in zip(utterance_indices, concatenated.split(frame_counts), strict=True):
                head_inputs[index] = search_input

    batch_seconds = _compute_batch_seconds(model.device, model.encoder.input_type)
    batches = batch_by_length(padded_lengths, batch_seconds * input_steps_per_second)
    map_batches_in_threads(encode_batch, batches, model.device)
    return search_inputs
