"""Uniform sampling of sentences from a text that exceeds a token budget."""

import heapq
import random
from collections.abc import Callable, Iterable
from typing import NamedTuple


class _HeapEntry(NamedTuple):
    priority: float
    sentence_index: int
    token_ids: list[int]


def sample_sentences(sentences: Iterable[str], encode: Callable[[str], list[int]], max_tokens: int) -> list[list[int]]:
    """Return the token ids of a uniform sample of `sentences` with about `max_tokens` tokens, in the original order.

    This is single-pass reservoir sampling with a fixed seed. Each sentence gets a random priority, and the sample is
    the smallest set of highest-priority sentences that reaches `max_tokens`.
    """
    rng = random.Random(0)
    heap: list[_HeapEntry] = []
    token_count = 0
    for sentence_index, sentence in enumerate(sentences):
        priority = rng.random()
        if token_count >= max_tokens and priority < heap[0].priority:
            continue
        token_ids = encode(sentence)
        heapq.heappush(heap, _HeapEntry(priority, sentence_index, token_ids))
        token_count += len(token_ids)
        while token_count - len(heap[0].token_ids) >= max_tokens:
            evicted_entry = heapq.heappop(heap)
            token_count -= len(evicted_entry.token_ids)
    return [entry.token_ids for entry in sorted(heap, key=lambda entry: entry.sentence_index)]
