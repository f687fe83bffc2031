"""The minimum number of encoder output frames for a target token sequence."""

from collections.abc import Sequence
from itertools import pairwise


def compute_min_frame_count(tokens: Sequence[int], blank_between_repeats: bool) -> int:
    """Return the minimum number of frames that can be aligned with `tokens`, which is at least 1.

    Each token needs one frame, since the searches emit at most one token per frame. With `blank_between_repeats`, as
    in standard CTC, each pair of equal adjacent tokens needs one more frame for a blank.
    """
    frame_count = len(tokens)
    if blank_between_repeats:
        frame_count += sum(previous_token == token for previous_token, token in pairwise(tokens))
    return max(1, frame_count)
