"""Streaming decoding of a split, to measure the error rate and the latency at a given chunk size."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from khumbu.audio.io import resample_audio
from khumbu.base.batching import batch_in_order
from khumbu.corpus.cuts import Cut
from khumbu.inference.recognizer import Recognizer
from khumbu.inference.streaming import StreamUpdate
from khumbu.inference.transcript import Transcript

_STREAM_COUNT = 64


class StreamingResult(NamedTuple):
    """The output of `decode_streaming`."""

    method_name: str
    """The method and the chunk size, such as `rnnt-beam-lm@320ms`."""
    transcripts: list[Transcript]
    word_latencies: list[float]
    """In seconds, for the words of all transcripts."""


def _count_common_prefix_words(partial_transcript: Transcript, final_transcript: Transcript) -> int:
    word_pairs = zip(partial_transcript.words, final_transcript.words, strict=False)
    return len(list(takewhile(lambda pair: pair[0].text == pair[1].text, word_pairs)))


def compute_word_latencies(updates: Sequence[StreamUpdate]) -> list[float]:
    """Return the latency in seconds of each word of the last update.

    It is measured from the word's end time to the first update after which neither it nor any earlier word changes.
    """
    final_transcript = updates[-1].transcript
    prefix_lengths = [_count_common_prefix_words(update.transcript, final_transcript) for update in updates]
    stable_lengths = np.minimum.accumulate(prefix_lengths[::-1])[::-1]
    return [
        updates[int(stable_lengths.searchsorted(word_count))].processed_seconds - word.end
        for word_count, word in enumerate(final_transcript.words, 1)
    ]


def decode_streaming(
    recognizer: Recognizer, chunk_ms: int, cuts: Iterable[Cut], hotwords: Sequence[str]
) -> StreamingResult:
    """Decode each cut as a stream with chunks of `chunk_ms`, without endpointing or voice activity detection."""
    streams = recognizer.streams(_STREAM_COUNT, chunk_ms=chunk_ms, endpoint=None, vad=False, hotwords=hotwords)
    transcripts = []
    word_latencies = []
    for batch in batch_in_order(cuts, lambda _: 1, _STREAM_COUNT):
        waveforms = [resample_audio(*cut.load_audio(), recognizer.sample_rate) for cut in batch]
        padding = [None] * (_STREAM_COUNT - len(waveforms))
        feed_updates = streams.feed([*waveforms, *padding])
        finish_updates = streams.finish()
        for stream_index in range(len(batch)):
            updates = feed_updates[stream_index] + finish_updates[stream_index]
            if updates:
                transcripts.append(updates[-1].transcript)
                word_latencies += compute_word_latencies(updates)
            else:
                transcripts.append(Transcript("", [], [], []))
    return StreamingResult(f"{streams.method}@{chunk_ms}ms", transcripts, word_latencies)
