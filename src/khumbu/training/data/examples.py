"""An on-disk index of training examples. Only a few integers for each example are kept in memory."""

import json
import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from khumbu.base.arrays import Array
from khumbu.base.files import open_atomic
from khumbu.config.recipe import Config
from khumbu.corpus.cuts import Cut
from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.features.store import STORAGE_TYPE, StoredFeatures
from khumbu.features.waveform import WaveformInput
from khumbu.models.encoder import Encoder
from khumbu.text.targets import compute_min_frame_count
from khumbu.text.tokenizer import Tokenizer
from khumbu.training.data.inputs import INPUT_STEPS_PER_SECOND, EncoderInput, FrozenLayerOutput


class Example(NamedTuple):
    """One utterance: its transcript, its `(tokens,)` token IDs, and a reference to its encoder input."""

    id: str
    text: str
    tokens: NDArray[np.int32]
    features: EncoderInput
    min_frame_count: int
    """The minimum number of fbank frames whose encoder output is long enough to align with `tokens`."""


def write_example_index(index_path: Path, cuts: Iterable[Cut], tokenizer: Tokenizer, config: Config) -> None:
    """Write one JSON line for each cut to `index_path`, and then the offset table.

    The table is `(3, examples)`: byte offsets, fbank frame counts and minimum encoder output lengths. It is written
    last, so the index is complete if the table exists.
    """
    needs_blank_between_repeats = "ctc" in config.model.heads and config.loss.ctc_topology == "standard"
    offset_table = array("q")
    byte_offset = 0
    with open_atomic(index_path, "wb") as file:
        for cut in cuts:
            text = cut.text
            features = StoredFeatures.from_cut(cut)
            min_output_length = compute_min_frame_count(tokenizer.encode(text), needs_blank_between_repeats)
            offset_table.extend((byte_offset, features.frame_count, min_output_length))
            encoder_input = WaveformInput(cut.data, features.frame_count) if config.model.is_pretrained else features
            line = json.dumps([cut.id, text, *encoder_input]).encode() + b"\n"
            byte_offset += file.write(line)
    with open_atomic(get_offset_table_path(index_path), "wb") as file:
        np.save(file, np.array(offset_table).reshape(-1, 3).T)


def get_offset_table_path(index_path: Path) -> Path:
    """Return the path of the offset table that belongs to the example index at `index_path`."""
    return index_path.with_suffix(".npy")


class _LengthLimits:
    """An encoder's limits on input length, converted to fbank frames, the unit of the example index."""

    def __init__(self, encoder: Encoder, max_seconds: float) -> None:
        self._encoder = encoder
        if encoder.input_type == "fbank":
            self._input_steps_per_frame = 1
            self._margin_frames = 0
        else:
            self._input_steps_per_frame = round(INPUT_STEPS_PER_SECOND[WaveformInput] * FRAME_SHIFT_SECONDS)
            # The fbank frame count is rounded, so it determines the sample count only to within one frame.
            self._margin_frames = 1
        encoder_max_frame_count = encoder.max_seconds / FRAME_SHIFT_SECONDS - self._margin_frames
        self.max_frame_count = min(round(max_seconds / FRAME_SHIFT_SECONDS), encoder_max_frame_count)

    def compute_min_frame_count(self, output_length: int) -> int:
        """Return the minimum number of fbank frames that guarantees `output_length` encoder output frames."""
        min_input_length = self._encoder.compute_min_input_length(output_length)
        return math.ceil(min_input_length / self._input_steps_per_frame) + self._margin_frames

    def compute_output_length(self, frame_count: int) -> int:
        """Return the number of encoder output frames that `frame_count` fbank frames guarantee."""
        input_length = (frame_count - self._margin_frames) * self._input_steps_per_frame
        return max(0, self._encoder.compute_output_length(input_length))


@dataclass(frozen=True)
class ExampleIndex:
    """Random access to the examples in an index file. Each array has one entry for each example."""

    path: Path
    tokenizer: Tokenizer
    byte_offsets: Array
    """The offset of the example's line in `path`."""
    frame_counts: Array
    """The example's length in fbank frames."""
    min_output_lengths: Array
    """The number of encoder output frames that the example's tokens require."""
    min_input_lengths: dict[int, int]
    """The minimum fbank frame count for each value of `min_output_lengths`. `filter_trainable` computes it."""
    cache_directory: Path | None = None
    cache_entries: Array | None = None
    """`(examples, 4)`: the shard index, byte offset, frame count and dim of the output in `cache_directory`."""

    @classmethod
    def open(cls, path: Path, tokenizer: Tokenizer) -> "ExampleIndex":
        """Open the index that `write_example_index` wrote to `path`, with all of its examples."""
        byte_offsets, frame_counts, min_output_lengths = np.load(get_offset_table_path(path))
        return cls(path, tokenizer, byte_offsets, frame_counts, min_output_lengths, min_input_lengths={})

    def __len__(self) -> int:
        return len(self.byte_offsets)

    @property
    def total_hours(self) -> float:
        return float(self.frame_counts.sum()) * FRAME_SHIFT_SECONDS / 3600

    def read_examples(self, indices: Sequence[int] | Array) -> list[Example]:
        """Read and tokenize the examples at `indices`, without loading their features."""
        examples = []
        with self.path.open("rb") as file:
            for index in indices:
                file.seek(self.byte_offsets[index])
                utterance_id, text, *input_fields = json.loads(file.readline())
                tokens = np.array(self.tokenizer.encode(text), np.int32)
                encoder_input = self._make_encoder_input(index, input_fields)
                min_frame_count = self.min_input_lengths.get(self.min_output_lengths[index], 1)
                examples.append(Example(utterance_id, text, tokens, encoder_input, min_frame_count))
        return examples

    def _make_encoder_input(self, index: int, input_fields: list[Any]) -> EncoderInput:
        """`input_fields` are the fields of the `WaveformInput` or `StoredFeatures` in the example's line."""
        if self.cache_entries is not None:
            shard_index, byte_offset, output_length, dim = self.cache_entries[index].tolist()
            shard_path = f"{self.cache_directory}/{shard_index}.f16"
            storage_key = f"{byte_offset},{output_length},{dim}"
            cached_output = StoredFeatures(STORAGE_TYPE, shard_path, storage_key, 0, output_length)
            return FrozenLayerOutput(cached_output, WaveformInput(*input_fields).frame_count)
        if isinstance(input_fields[0], dict):
            return WaveformInput(*input_fields)
        return StoredFeatures(*input_fields)

    def filter_trainable(
        self, encoder: Encoder, max_seconds: float, max_tokens: float = math.inf
    ) -> tuple["ExampleIndex", dict[str, str]]:
        """Return an index of the trainable examples, and the reason for excluding each other one, by utterance ID.

        An example is excluded if it exceeds `max_seconds`, the encoder's own length limit or `max_tokens`, or if its
        encoder output is too short for its tokens.
        """
        limits = _LengthLimits(encoder, max_seconds)
        unique_lengths, inverse_indices = np.unique(self.min_output_lengths, return_inverse=True)
        min_input_lengths = {length: limits.compute_min_frame_count(length) for length in unique_lengths.tolist()}
        keep_mask = self.frame_counts <= limits.max_frame_count
        keep_mask &= self.frame_counts >= np.array(list(min_input_lengths.values()))[inverse_indices]
        keep_mask &= self.min_output_lengths <= max_tokens

        exclusion_reasons = {}
        for index in np.flatnonzero(~keep_mask).tolist():
            (example,) = self.read_examples([index])
            frame_count = example.features.frame_count
            seconds = frame_count * FRAME_SHIFT_SECONDS
            token_count = len(example.tokens)
            if frame_count > limits.max_frame_count:
                remedy = "Split it, or raise train.max_seconds" if seconds > max_seconds else "Split it"
                reason = f"its duration of {seconds:.1f} s exceeds the limit. {remedy}."
            elif token_count > max_tokens:
                reason = f"its {token_count} tokens exceed the decoder's limit of {max_tokens}. Split it."
            else:
                reason = (
                    f"its {token_count} tokens require {self.min_output_lengths[index]} encoder frames, but its "
                    f"{seconds:.2f} s of audio produce {limits.compute_output_length(frame_count)}. "
                    "Check its transcript, or raise tokens.size."
                )
            exclusion_reasons[example.id] = reason

        trainable_examples = replace(
            self,
            byte_offsets=self.byte_offsets[keep_mask],
            frame_counts=self.frame_counts[keep_mask],
            min_output_lengths=self.min_output_lengths[keep_mask],
            min_input_lengths=min_input_lengths,
            cache_entries=None if self.cache_entries is None else self.cache_entries[keep_mask],
        )
        return trainable_examples, exclusion_reasons
