"""Splits an aligned recording into training utterances."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from khumbu.base.files import write_text
from khumbu.inference.alignment.aligner import Alignment
from khumbu.inference.output.captions import split_into_phrases
from khumbu.inference.transcript import Span, join_spans

_MIN_PAUSE_SECONDS = 0.6
"""A pause of at least this duration always starts a new utterance."""
_MAX_UTTERANCE_SECONDS = 15
_MARGIN_SECONDS = 0.25
"""The maximum duration of audio that is included before an utterance's first word and after its last word."""
MIN_UTTERANCE_CONFIDENCE = 0.3
"""An utterance with a lower mean word confidence probably has an incorrect transcript."""


def _fits_utterance(words: Sequence[Span]) -> bool:
    return words[-1].end - words[0].start <= _MAX_UTTERANCE_SECONDS - 2 * _MARGIN_SECONDS


def generate_utterance_rows(alignment: Alignment, audio_path: Path) -> Iterator[dict[str, Any]]:
    """Split `alignment` at pauses, and yield a manifest row for each utterance, in the format of `khumbu new --from`.

    The keys are `audio`, `start` and `end` in seconds, `text`, and `confidence`, which is the mean over the words.
    """
    phrases = split_into_phrases(alignment.words, _MIN_PAUSE_SECONDS, _fits_utterance)
    for index, words in enumerate(phrases):
        speech_start = words[0].start
        speech_end = words[-1].end
        # A margin extends at most to the midpoint of the pause, so that utterances do not overlap.
        min_start = (phrases[index - 1][-1].end + speech_start) / 2 if index > 0 else 0
        max_end = (speech_end + phrases[index + 1][0].start) / 2 if index + 1 < len(phrases) else alignment.seconds
        start = max(min_start, speech_start - _MARGIN_SECONDS)
        end = min(max_end, speech_end + _MARGIN_SECONDS)
        confidence = statistics.mean(word.confidence for word in words)
        yield {
            "audio": str(audio_path.absolute()),
            "start": round(start, 3),
            "end": round(end, 3),
            "text": join_spans(words),
            "confidence": round(confidence, 3),
        }


def write_utterances(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write `rows` to `path` as JSON Lines."""
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
