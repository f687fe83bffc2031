"""Runs Whisper's language detection once per recording, because it is unreliable on a single short segment."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import torch

from khumbu.audio.io import Samples
from khumbu.audio.levels import normalize_level
from khumbu.audio.segmentation import MAX_SEGMENT_SECONDS, Segment
from khumbu.models.directory import LoadedModel
from khumbu.search.attention import build_cross_attention_cache, detect_languages


def attach_language_sample(segments: Iterable[Segment], sample_rate: int) -> Iterator[Segment]:
    """Yield one recording's segments with `language_sample` set to its first `MAX_SEGMENT_SECONDS` of speech.

    If there is only one segment it is unchanged, because the search detects its language without another encoder pass.
    """
    remaining_segments = iter(segments)
    first_segments: list[Segment] = []
    sample_count = 0
    max_sample_count = MAX_SEGMENT_SECONDS * sample_rate
    for segment in remaining_segments:
        first_segments.append(segment)
        sample_count += len(segment.samples)
        if sample_count > max_sample_count:
            break
    if len(first_segments) < 2:
        yield from first_segments
        return
    language_sample = np.concatenate([segment.samples for segment in first_segments])[:max_sample_count]
    for segment in chain(first_segments, remaining_segments):
        yield segment._replace(language_sample=language_sample)


class LanguageDetector:
    """Detects the language of each recording. Only the last result is cached, as its segments are consecutive."""

    def __init__(self, loaded_model: LoadedModel, target_level: float) -> None:
        self._loaded_model = loaded_model
        self._target_level = target_level
        self._cached_sample: Samples | None = None
        self._cached_language: str | None = None

    @torch.no_grad()
    def detect_language(self, segment: Segment) -> str | None:
        """Return the language code of the segment's recording, or None if it has no `language_sample`."""
        if segment.language_sample is None:
            return None
        if segment.language_sample is not self._cached_sample:
            model = self._loaded_model.model
            assert model.attention is not None
            samples = normalize_level(segment.language_sample, self._target_level)
            encoder_outputs = model.encode([torch.from_numpy(samples)])
            cache = build_cross_attention_cache(model.attention, encoder_outputs)
            (self._cached_language,) = detect_languages(model.attention, self._loaded_model.tokenizer, cache)
            self._cached_sample = segment.language_sample
        return self._cached_language
