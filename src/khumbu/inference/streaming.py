"""Streaming recognition with a causal encoder: chunked decoding, partial results and endpointing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from khumbu.audio.io import Samples
from khumbu.audio.vad import contains_speech
from khumbu.base.errors import UserError
from khumbu.features.fbank import FRAME_LENGTH_SECONDS, FRAME_SHIFT_SECONDS, Fbank
from khumbu.inference.audio_input import StreamingResampler, to_float_samples
from khumbu.inference.decoding.rescoring import FirstPassResult
from khumbu.inference.decoding.resolver import DecodingResolver
from khumbu.inference.transcript import FrameTiming, Transcript
from khumbu.models.directory import LoadedModel
from khumbu.models.encoder import StreamingCache
from khumbu.search.hypothesis import Hypothesis


class _EndpointRule(NamedTuple):
    """An utterance ends when its duration and the time since its last token both reach these minimums."""

    min_utterance_seconds: float
    min_pause_seconds: float


_LONG_UTTERANCE_RULES = (_EndpointRule(20, 0.3), _EndpointRule(60, 0))
"""A long utterance ends at a shorter pause, which bounds the cost of decoding a chunk."""
_SILENCE_TIMEOUT_SECONDS = 5
"""An utterance that has no text after this duration is discarded."""
_OVERLAP_FRAMES = 2
"""The audio of a chunk starts this many fbank frames early. Its first window then needs no reflection padding, and a
stream's last frame is never computed from less than one window of audio, which fbank would pad with zeros."""
_CHUNK_FRAME_MS = 20
"""The unit of `Encoder.chunk_frames`."""


@dataclass(frozen=True)
class StreamUpdate:
    """A partial or final result for the current utterance of a stream."""

    transcript: Transcript
    """The transcript of the current utterance. Its times are relative to the start of the stream."""
    final: bool
    """Whether the utterance has ended. Until then, each update replaces the previous one."""
    processed_seconds: float
    """The duration of the stream's audio that had been consumed to produce this update."""


class _StreamState:
    """The audio buffer and decoding position of one stream. Frame indices count fbank frames from its start."""

    def __init__(self, input_sample_rate: int, model_sample_rate: int) -> None:
        self.resampler = StreamingResampler(input_sample_rate, model_sample_rate)
        self.hop_length = int(FRAME_SHIFT_SECONDS * model_sample_rate)
        self.window_end_offset = (int(FRAME_LENGTH_SECONDS * model_sample_rate) + self.hop_length + 1) // 2
        """The number of samples from the start of a frame's hop to the end of its analysis window."""
        self.samples = np.zeros(0, "f4")
        self.buffer_start_frame = 0
        """The frame whose hop starts at `samples[0]`."""
        self.next_frame = 0
        """The first frame of the next chunk."""
        self.input_finished = False
        self.start_utterance()

    def start_utterance(self) -> None:
        """Start a new utterance at `next_frame`."""
        self.utterance_start_frame = self.next_frame
        self.decoded_frame_count = 0
        """The number of encoder output frames that the search has consumed in this utterance."""
        self.emitted_text = ""
        self.has_speech = False

    def append_samples(self, samples: np.ndarray) -> None:
        """Resample `(samples,)` input audio and append it to the buffer."""
        resampled = self.resampler(to_float_samples(samples), self.input_finished)
        self.samples = np.concatenate([self.samples, resampled])

    def get_samples(self, start_frame: int, end_frame: int) -> Samples:
        """Return the buffered samples from the hop of `start_frame` to the end of the window of `end_frame - 1`."""
        start = (start_frame - self.buffer_start_frame) * self.hop_length
        end = (end_frame - 1 - self.buffer_start_frame) * self.hop_length + self.window_end_offset
        return self.samples[start:end]

    def discard_samples_before(self, frame_index: int) -> None:
        """Remove the samples before the hop of frame `frame_index` from the buffer."""
        frame_index = max(self.buffer_start_frame, frame_index)
        discarded_sample_count = (frame_index - self.buffer_start_frame) * self.hop_length
        self.samples = self.samples[discarded_sample_count:]
        self.buffer_start_frame = frame_index

    @property
    def pending_frame_count(self) -> int:
        """The number of frames from `next_frame` on that can be computed from the buffered audio."""
        # Until the input is finished, a frame needs its complete window. After that, half of its hop is sufficient.
        rounding_offset = self.hop_length // 2 if self.input_finished else self.hop_length - self.window_end_offset
        buffered_frame_count = (len(self.samples) + rounding_offset) // self.hop_length
        return self.buffer_start_frame + buffered_frame_count - self.next_frame


class StreamBatch:
    """Decodes several audio streams as one batch. The results do not depend on how the audio is split across calls."""

    def __init__(
        self,
        loaded_model: LoadedModel,
        fbank: Fbank,
        resolver: DecodingResolver,
        stream_count: int,
        rate: int | None = None,
        chunk_ms: int | None = None,
        endpoint: float | None = 1.0,
        vad: bool = True,
        **options: Any,
    ) -> None:
        """`rate` is the input sample rate in Hz and `chunk_ms` the encoder's chunk size. Both default to the model's.

        An utterance ends after `endpoint` seconds without a token, or only with its stream if `endpoint` is None. With
        `vad`, an utterance produces no updates until the VAD detects speech in it. `options` are the arguments of
        `DecodingResolver.resolve_setup`.
        """
        self._model = loaded_model.model
        self._tokenizer = loaded_model.tokenizer
        self._fbank = fbank
        self._model_sample_rate = fbank.config.sample_rate
        self._input_sample_rate = rate or self._model_sample_rate
        self._endpoint_seconds = endpoint
        self._use_vad = vad

        encoder = self._model.encoder
        if not encoder.causal:
            raise UserError(
                "Streaming requires a causal encoder, but model.causal is false. Train with model.causal: true."
            )
        self._decoder, self.method, self._weights = resolver.resolve_setup(streaming=True, **options)
        if not self.method.supports_streaming:
            raise UserError(
                f"The method {self.method} cannot stream. Use a greedy or beam search of the ctc, rnnt or hmm head."
            )
        if chunk_ms is not None and loaded_model.config:
            chunk_size_error = loaded_model.config.get_chunk_size_error(chunk_ms)
            if chunk_size_error:
                raise UserError(f"The model cannot stream in chunks of {chunk_ms} ms: {chunk_size_error}.")

        chunk_frames = chunk_ms // _CHUNK_FRAME_MS if chunk_ms else encoder.chunk_frames
        self._window_frames, self._shift_frames = encoder.get_streaming_window(chunk_frames)
        self._streams = [self._create_stream_state() for _ in range(stream_count)]
        self._search = self._decoder.create_search(self.method, self._weights, stream_count)
        self._encoder_states = self._create_encoder_states(stream_count)

    def _create_stream_state(self) -> _StreamState:
        return _StreamState(self._input_sample_rate, self._model_sample_rate)

    @torch.no_grad()
    def _create_encoder_states(self, stream_count: int) -> list[Tensor]:
        """Return zeroed `(stream_count, ...)` encoder states. A forward pass on a dummy chunk gives the shapes."""
        features = torch.zeros(1, self._window_frames, self._fbank.config.bins, device=self._model.device)
        feature_lengths = features.new_full([1], self._window_frames, dtype=torch.int64)
        cache = StreamingCache()
        self._model.encoder(features, feature_lengths, cache)
        return [state.new_zeros(stream_count, *state.shape[1:]) for state in cache.next_states]

    def _has_chunk(self, stream: _StreamState) -> bool:
        """Return whether `stream` has a complete chunk, or a partial last chunk that gives an encoder frame."""
        frame_count = stream.pending_frame_count
        if frame_count >= self._window_frames:
            return True
        return stream.input_finished and self._model.encoder.compute_output_length(frame_count) > 0

    def _compute_chunk_features(self, streams: Sequence[_StreamState]) -> tuple[Tensor, Tensor]:
        """Return the zero-padded `(streams, frames, bins)` features of the next chunks, and their lengths."""
        window_frames = self._window_frames
        overlaps = [min(_OVERLAP_FRAMES, stream.next_frame) for stream in streams]
        clips = [
            stream.get_samples(stream.next_frame - overlap, stream.next_frame + window_frames)
            for stream, overlap in zip(streams, overlaps, strict=True)
        ]
        windows = [
            clip_features[overlap : overlap + window_frames]
            for clip_features, overlap in zip(self._fbank(clips), overlaps, strict=True)
        ]
        features = torch.stack([functional.pad(window, (0, 0, 0, window_frames - len(window))) for window in windows])
        feature_lengths = torch.tensor([len(window) for window in windows], device=self._model.device)
        return features, feature_lengths

    @torch.no_grad()
    def _decode_next_chunks(self, stream_indices: list[int]) -> None:
        """Advance the encoder and the search by one chunk for each of `stream_indices`."""
        streams = [self._streams[stream_index] for stream_index in stream_indices]
        features, feature_lengths = self._compute_chunk_features(streams)
        state_rows = feature_lengths.new_tensor(stream_indices)
        cache = StreamingCache([state[state_rows] for state in self._encoder_states])
        encoder_out, encoder_out_lens = self._model.encoder(features, feature_lengths, cache)
        for state, next_state in zip(self._encoder_states, cache.next_states, strict=True):
            state[state_rows] = next_state

        search_inputs = self._model.compute_search_input(self.method.head, encoder_out)
        empty_chunk = search_inputs[0, :0]
        chunks = [empty_chunk] * len(self._streams)
        frame_counts = encoder_out_lens.tolist()
        for stream_index, search_input, frame_count in zip(stream_indices, search_inputs, frame_counts, strict=True):
            chunks[stream_index] = search_input[:frame_count]
            stream = self._streams[stream_index]
            stream.next_frame += self._shift_frames
            stream.decoded_frame_count += frame_count
        self._search.advance(chunks)

    def _is_endpoint(self, stream: _StreamState, best_hypothesis: Hypothesis) -> bool:
        """Return whether the current utterance of `stream` has ended."""
        if stream.input_finished:
            return not self._has_chunk(stream)
        if self._endpoint_seconds is None:
            return False
        frame_seconds = self._model.encoder.frame_seconds
        utterance_seconds = stream.decoded_frame_count * frame_seconds
        if not best_hypothesis.text:
            return utterance_seconds >= _SILENCE_TIMEOUT_SECONDS
        last_speech_frame = best_hypothesis.last_speech_frame or best_hypothesis.first_frames[-1]
        pause_seconds = (stream.decoded_frame_count - last_speech_frame - 1) * frame_seconds
        rules = (_EndpointRule(0, self._endpoint_seconds), *_LONG_UTTERANCE_RULES)
        return any(
            utterance_seconds >= rule.min_utterance_seconds and pause_seconds >= rule.min_pause_seconds
            for rule in rules
        )

    def _compute_final_hypotheses(self, stream_index: int) -> list[Hypothesis]:
        """Return the n-best list of a stream's current utterance, rescored if the method has a second pass."""
        first_pass_hypotheses = self._search.get_hypotheses(self._decoder.config.beam)[stream_index]
        first_pass_result = FirstPassResult([first_pass_hypotheses])
        (hypotheses,) = self._decoder.run_second_pass(self.method, self._weights, first_pass_result)
        return hypotheses

    def _update_stream(self, stream_index: int, best_hypothesis: Hypothesis) -> list[StreamUpdate]:
        """Apply VAD and endpointing to a stream after a chunk, and discard audio that is no longer needed.

        Return one update if the utterance contains speech and has changed or ended, and otherwise none.
        """
        stream = self._streams[stream_index]
        is_final = self._is_endpoint(stream, best_hypothesis)
        chunk_end_frame = stream.next_frame - self._shift_frames + self._window_frames
        processed_samples = stream.get_samples(stream.buffer_start_frame, chunk_end_frame)
        processed_sample_count = stream.buffer_start_frame * stream.hop_length + len(processed_samples)
        processed_seconds = processed_sample_count / self._model_sample_rate
        if best_hypothesis.text and not stream.has_speech:
            stream.has_speech = not self._use_vad or contains_speech(processed_samples, self._model_sample_rate)

        updates = []
        if stream.has_speech and (is_final or best_hypothesis.text != stream.emitted_text):
            hypotheses = self._compute_final_hypotheses(stream_index) if is_final else [best_hypothesis]
            start_seconds = stream.utterance_start_frame * FRAME_SHIFT_SECONDS
            timing = FrameTiming(self._model.encoder.frame_seconds, start_seconds, processed_seconds)
            transcript = Transcript.from_hypotheses(hypotheses, self._tokenizer, timing)
            updates.append(StreamUpdate(transcript, is_final, processed_seconds))
            stream.emitted_text = best_hypothesis.text
        if is_final:
            self._search.reset_utterance(stream_index)
            stream.start_utterance()

        # Until speech is detected, the VAD needs the recent audio.
        vad_frame_count = round(_SILENCE_TIMEOUT_SECONDS / FRAME_SHIFT_SECONDS)
        retained_frame_count = _OVERLAP_FRAMES if stream.has_speech else vad_frame_count
        stream.discard_samples_before(stream.next_frame - retained_frame_count)
        return updates

    def _decode_available_chunks(self) -> list[list[StreamUpdate]]:
        updates: list[list[StreamUpdate]] = [[] for _ in self._streams]
        while ready_indices := [index for index, stream in enumerate(self._streams) if self._has_chunk(stream)]:
            self._decode_next_chunks(ready_indices)
            nbest_lists = self._search.get_hypotheses()
            for stream_index in ready_indices:
                updates[stream_index] += self._update_stream(stream_index, nbest_lists[stream_index][0])
        return updates

    def feed(self, audio_chunks: Sequence[np.ndarray | None]) -> list[list[StreamUpdate]]:
        """Append audio to the streams, decode all complete chunks, and return each stream's new updates.

        `audio_chunks` has one entry per stream: a `(samples,)` array of any length, or None if there is no new audio.
        """
        if len(audio_chunks) != len(self._streams):
            raise UserError(
                f"There are {len(self._streams)} streams, but feed received {len(audio_chunks)} audio chunks. "
                "Pass one array or None for each stream."
            )
        # All arrays are validated first, so that an invalid one leaves every stream unchanged.
        validated_chunks = [None if chunk is None else to_float_samples(chunk) for chunk in audio_chunks]
        for stream, samples in zip(self._streams, validated_chunks, strict=True):
            if samples is not None:
                stream.append_samples(samples)
        return self._decode_available_chunks()

    def finish(self, stream_indices: Sequence[int] | None = None) -> list[list[StreamUpdate]]:
        """Decode the remaining audio of `stream_indices` (by default all), and return each stream's new updates.

        The finished streams are reset, so that they can be reused for other audio sources.
        """
        if stream_indices is None:
            stream_indices = range(len(self._streams))
        for stream_index in stream_indices:
            stream = self._streams[stream_index]
            stream.input_finished = True
            stream.append_samples(np.zeros(0, "f4"))  # Flushes the resampler.
        updates = self._decode_available_chunks()
        nbest_lists = self._search.get_hypotheses()
        for stream_index in stream_indices:
            updates[stream_index] += self._update_stream(stream_index, nbest_lists[stream_index][0])
            self._streams[stream_index] = self._create_stream_state()
            for state in self._encoder_states:
                state[stream_index] = 0
        return updates


class Stream:
    """A single audio stream. Wraps a `StreamBatch` of size 1."""

    def __init__(self, stream_batch: StreamBatch) -> None:
        self._stream_batch = stream_batch

    def feed(self, samples: np.ndarray) -> list[StreamUpdate]:
        """Append `(samples,)` audio of any length, and return the new updates."""
        return self._stream_batch.feed([samples])[0]

    def finish(self) -> list[StreamUpdate]:
        """Decode the remaining audio, return the last updates, and reset the stream."""
        return self._stream_batch.finish()[0]
