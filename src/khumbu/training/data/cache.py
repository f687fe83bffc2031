"""Caches the outputs of a pretrained encoder's frozen layers on disk, so that epochs do not recompute them."""

import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from khumbu.base.arrays import Array
from khumbu.base.batching import batch_by_length
from khumbu.base.files import open_atomic
from khumbu.base.progress import open_progress_bar
from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.features.store import append_features
from khumbu.features.waveform import PRETRAINED_SAMPLE_RATE
from khumbu.models.pretrained.encoder import PretrainedEncoder
from khumbu.models.pretrained.front_ends import HOP_LENGTH
from khumbu.training.data.examples import ExampleIndex
from khumbu.training.distributed.context import DistributedContext

log = logging.getLogger(__name__)

_UTTERANCES_PER_SHARD = 200
"""Shards are written atomically, so an interruption loses at most this many utterances on each rank."""
_BATCH_SECONDS_BY_DEVICE = {"cpu": 30, "cuda": 300}
_FLOAT16_BYTES = 2


def _compute_padded_seconds(frame_counts: Array, encoder: PretrainedEncoder) -> Array:
    """Return the duration in seconds of each utterance, after the encoder's padding."""
    return np.maximum(frame_counts * FRAME_SHIFT_SECONDS, encoder.padded_seconds)


def _compute_frozen_outputs(encoder: PretrainedEncoder, waveforms: list[Array]) -> list[Array]:
    """Return the `(frames, dim)` float16 output of the frozen layers for each `(samples,)` waveform."""
    device = encoder.norm.weight.device
    samples = pad_sequence([torch.from_numpy(waveform) for waveform in waveforms], batch_first=True).to(device)
    sample_counts = torch.tensor([len(waveform) for waveform in waveforms], device=device)
    hidden_states, output_lengths = encoder.run_frozen_layers(samples, sample_counts)
    padded_outputs = hidden_states.half().cpu().numpy()
    return [output[:length] for output, length in zip(padded_outputs, output_lengths.tolist(), strict=True)]


def _write_shard(
    cache_directory: Path, shard_index: int, examples: ExampleIndex, encoder: PretrainedEncoder, max_seconds: float
) -> None:
    """Write a shard's frozen-layer outputs to `SHARD.f16`, and then its rows of `cache_entries` to `SHARD.npy`.

    An utterance that is longer than `max_seconds`, or too short to produce a frame, has no output and a row of zeros.
    """
    first_index = shard_index * _UTTERANCES_PER_SHARD
    example_indices = np.arange(first_index, min(first_index + _UTTERANCES_PER_SHARD, len(examples)))
    cache_entries = np.zeros((len(example_indices), 4), np.int64)
    durations = _compute_padded_seconds(examples.frame_counts[example_indices], encoder)
    batch_seconds = _BATCH_SECONDS_BY_DEVICE[encoder.norm.weight.device.type]
    with open_atomic(cache_directory / f"{shard_index}.f16", "wb") as file:
        # Lengths are in centiseconds, because batch_by_length treats a length below 1 as 1.
        for rows in batch_by_length(100 * durations, 100 * batch_seconds):
            rows = rows[durations[rows] <= max_seconds + FRAME_SHIFT_SECONDS]
            waveforms_by_row = {}
            for row, example in zip(rows, examples.read_examples(example_indices[rows]), strict=True):
                waveform = example.features.load()
                if encoder.compute_output_length(len(waveform)) > 0:
                    waveforms_by_row[row] = waveform
            if not waveforms_by_row:
                continue
            outputs = _compute_frozen_outputs(encoder, list(waveforms_by_row.values()))
            for row, output in zip(waveforms_by_row, outputs, strict=True):
                storage_key = append_features(file, output)
                byte_offset, frame_count, dim = map(int, storage_key.split(","))
                cache_entries[row] = (shard_index, byte_offset, frame_count, dim)
    with open_atomic(cache_directory / f"{shard_index}.npy", "wb") as file:
        np.save(file, cache_entries)


def cache_frozen_outputs(
    examples: ExampleIndex,
    cache_directory: Path,
    encoder: PretrainedEncoder,
    make_inference_encoder: Callable[[], PretrainedEncoder],
    max_seconds: float,
    distributed: DistributedContext,
) -> ExampleIndex:
    """Compute the shards that `cache_directory` lacks, divided among the ranks, and return an index that reads them.

    `make_inference_encoder` returns the encoder that computes the outputs, and is called at most once. If the missing
    shards would take more than half of the free disk space, return `examples` unchanged.
    """
    shard_indices = range(math.ceil(len(examples) / _UTTERANCES_PER_SHARD))
    cache_directory.mkdir(parents=True, exist_ok=True)
    missing_shards = distributed.run_on_rank_zero(
        lambda: [index for index in shard_indices if not (cache_directory / f"{index}.npy").exists()]
    )
    total_seconds = _compute_padded_seconds(examples.frame_counts, encoder).sum()
    missing_seconds = total_seconds * len(missing_shards) / len(shard_indices)
    required_bytes = missing_seconds * PRETRAINED_SAMPLE_RATE / HOP_LENGTH * encoder.config.dim * _FLOAT16_BYTES
    free_bytes = distributed.run_on_rank_zero(lambda: shutil.disk_usage(cache_directory).free)
    if required_bytes > free_bytes / 2:
        log.warning(
            "The frozen layers run in every epoch, because caching their outputs (%.1f GB) would take more than half "
            "of the free disk space in %s.",
            required_bytes / 1e9,
            cache_directory,
        )
        return examples

    if missing_shards:
        log.info("Caching %.2f GB of frozen-layer outputs in %s.", required_bytes / 1e9, cache_directory)
    get_inference_encoder = cache(make_inference_encoder)
    with open_progress_bar() as report_progress:
        for completed_count in range(0, len(missing_shards), distributed.world_size):
            report_progress("Running the frozen layers", completed_count, len(missing_shards))
            if completed_count + distributed.rank < len(missing_shards):
                shard_index = missing_shards[completed_count + distributed.rank]
                _write_shard(cache_directory, shard_index, examples, get_inference_encoder(), max_seconds)
            distributed.all_gather(None)  # A barrier.
        report_progress("Running the frozen layers", 1, 1)
    cache_entries: Array = np.concatenate([np.load(cache_directory / f"{index}.npy") for index in shard_indices])
    return replace(examples, cache_directory=cache_directory, cache_entries=cache_entries)
