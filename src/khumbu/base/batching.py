"""Grouping of utterances into batches by their size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

T = TypeVar("T")


def batch_in_order(items: Iterable[T], get_size: Callable[[T], float], target_size: float) -> Iterator[list[T]]:
    """Yield batches of consecutive items. A batch ends with the item that brings its total size to `target_size`.

    A batch can therefore exceed `target_size`, and the last one can be smaller.
    """
    batch = []
    batch_size = 0.0
    for item in items:
        batch.append(item)
        batch_size += get_size(item)
        if batch_size >= target_size:
            yield batch
            batch = []
            batch_size = 0.0
    if batch:
        yield batch


def batch_by_length(lengths: ArrayLike, max_padded_length: float) -> list[NDArray[np.intp]]:
    """Return batches of indices into the 1-D array `lengths`, sorted by decreasing length.

    A batch's item count times its longest length is at most `max_padded_length`, in the unit of `lengths`. An item that
    is longer than that forms a batch by itself.
    """
    length_array = np.asarray(lengths)
    sorted_indices = np.argsort(-length_array, kind="stable")
    batches = []
    start = 0
    while start < len(sorted_indices):
        max_length = max(length_array[sorted_indices[start]], 1)
        item_count = max(1, int(max_padded_length // max_length))
        batches.append(sorted_indices[start : start + item_count])
        start += item_count
    return batches
