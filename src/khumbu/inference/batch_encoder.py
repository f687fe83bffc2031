"""Segments audio inputs and encodes the segments in blocks. Shared by recognition and forced alignment."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from khumbu.audio.io import Samples
from khumbu.audio.levels import normalize_level
from khumbu.audio.segmentation import Segment, split_into_segments
from khumbu.base.batching import batch_in_order
from khumbu.base.errors import UserError
from khumbu.base.parallel import prefetch_items
from khumbu.features.fbank import FRAME_LENGTH_SECONDS, Fbank
from khumbu.inference.audio_input import AudioInput, read_audio_blocks
from khumbu.inference.encoding import compute_block_fraction, compute_search_inputs
from khumbu.inference.language_detection import attach_language_sample
from khumbu.models.directory import LoadedModel

T = TypeVar("T")
ProgressCallback = Callable[[int, float], None]
"""Called after each block with the index of the current input and the position reached in it, in seconds."""

_END_EVENT_BLOCK_FRACTION = 1e-4
"""The fraction of a block that the end of an input counts as, so that inputs without speech also fill a block."""


class _InputEvent(NamedTuple):
    """A segment of an input, or the end of that input."""

    input_index: int
    segment: Segment | None = None
    """None marks the end of the input."""
    error: UserError | None = None
    """Set if the input ended because it could not be read."""


class BatchEncoder:
    """Runs the steps that precede a search: segmentation, level normalization, feature extraction and encoding."""

    def __init__(self, loaded_model: LoadedModel, target_level: float) -> None:
        """`target_level` is the peak amplitude to which much quieter or louder audio is scaled."""
        self.loaded_model = loaded_model
        self.sample_rate = loaded_model.feature_config.sample_rate
        self.target_level = target_level

    @cached_property
    def fbank(self) -> Fbank:
        return Fbank(self.loaded_model.feature_config, device=self.loaded_model.model.device)

    def segment_audio(self, audio: AudioInput, vad: bool = True) -> Iterator[Segment]:
        """Yield the speech segments of `audio`. With `vad=False`, all audio is treated as speech."""
        audio_blocks = read_audio_blocks(audio, self.sample_rate)
        segments = split_into_segments(audio_blocks, self.sample_rate, vad)
        if self.loaded_model.tokenizer.language_ids:
            return attach_language_sample(segments, self.sample_rate)
        return segments

    def compute_encoder_inputs(self, clips: Sequence[Samples]) -> list[Tensor]:
        """Normalize each clip's level and return its encoder input: `(frames, bins)` fbank or `(samples,)` audio."""
        clips = [normalize_level(clip, self.target_level) for clip in clips]
        if self.loaded_model.model.encoder.input_type == "fbank":
            encoder_inputs = self.fbank(clips)
        else:
            encoder_inputs = [torch.from_numpy(clip) for clip in clips]
        # A clip shorter than one analysis window contains no word. Its input is empty, so padding cannot emit tokens.
        min_sample_count = FRAME_LENGTH_SECONDS * self.sample_rate
        return [
            encoder_input if len(clip) >= min_sample_count else encoder_input[:0]
            for encoder_input, clip in zip(encoder_inputs, clips, strict=True)
        ]

    def encode_segments(self, segments: Iterable[Segment], heads: Iterable[str]) -> dict[str, list[Tensor]]:
        """Return the `(frames, dim)` search input of each segment, for each of `heads`."""
        encoder_inputs = self.compute_encoder_inputs([segment.samples for segment in segments])
        return compute_search_inputs(self.loaded_model, encoder_inputs, heads)

    def _generate_input_events(self, inputs: Iterable[AudioInput], vad: bool) -> Iterator[_InputEvent]:
        for input_index, audio in enumerate(inputs):
            try:
                yield from (_InputEvent(input_index, segment) for segment in self.segment_audio(audio, vad))
            except UserError as error:
                yield _InputEvent(input_index, error=error)
            else:
                yield _InputEvent(input_index)

    def _compute_event_fraction(self, event: _InputEvent) -> float:
        """Return the fraction of a block that `event` occupies."""
        if event.segment is None:
            return _END_EVENT_BLOCK_FRACTION
        duration = len(event.segment.samples) / self.sample_rate
        return compute_block_fraction(self.loaded_model, duration)

    def map_segments_by_input(
        self,
        inputs: Iterable[AudioInput],
        process_block: Callable[[list[Segment]], list[T]],
        vad: bool,
        progress_callback: ProgressCallback | None = None,
    ) -> Iterator[tuple[int, list[T] | UserError]]:
        """Yield each input's index with the results of its segments, or with the error that prevented reading it.

        `process_block` receives a block of segments, which may span several inputs, and returns one result for each.
        """
        blocks = batch_in_order(self._generate_input_events(inputs, vad), self._compute_event_fraction, 1)
        # VAD costs as much as a small model, so it runs in a background thread. Only a list is prefetched, because a
        # caller's iterator may not be thread-safe.
        if isinstance(inputs, list) and torch.get_num_threads() > 1:
            blocks = prefetch_items(blocks)

        input_results: list[T] = []
        for block in blocks:
            segments = [event.segment for event in block if event.segment is not None]
            block_results = iter(process_block(segments) if segments else ())
            for event in block:
                if event.segment is not None:
                    input_results.append(next(block_results))
                else:
                    yield event.input_index, event.error or input_results
                    input_results = []
            if progress_callback:
                last_event = block[-1]
                position_seconds = 0 if last_event.segment is None else last_event.segment.start
                progress_callback(last_event.input_index, position_seconds)
