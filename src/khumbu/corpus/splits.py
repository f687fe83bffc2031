"""Deterministic holdout of dev and test splits from the training data."""

import re
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from khumbu.base.errors import UserError
from khumbu.base.hashing import compute_value_hash
from khumbu.corpus.cuts import Cut

MAX_HELD_OUT_SECONDS = 5 * 3600
_MAX_GROUP_DURATION_RATIO = 3
"""A group stays in train if its duration exceeds this multiple of the largest requested held-out split."""
_SPEED_SUFFIX = re.compile(r"_sp[\d.]+$")

SplitUnit = Literal["speaker", "recording", "utterance"]


def _get_recording_key(cut: Cut) -> str | None:
    """Return the last two path components of a segment's recording, or None if the cut is a complete recording."""
    recording = cut.data.get("recording")
    if not recording or cut.duration > recording["duration"] - 0.01:
        return None
    return "/".join(str(recording["sources"][0]["source"]).split("/")[-2:])


def _hash_group(cut: Cut, unit: SplitUnit) -> int:
    """Return the hash of the speaker, recording or utterance that `cut` belongs to, as selected by `unit`.

    A cut without a value for `unit` falls back to the next smaller unit. Speed-perturbed copies have the same hash.
    """
    group_key = cut.speaker if unit == "speaker" else None
    if not group_key and unit != "utterance":
        group_key = _get_recording_key(cut)
    if not group_key:
        group_key = _SPEED_SUFFIX.sub("", cut.id)
    return int(compute_value_hash(group_key), 16)


@dataclass(frozen=True)
class HoldoutSplit:
    """An assignment of groups of cuts (speakers, recordings or utterances) to train and the held-out splits.

    Groups are held out in ascending order of their hashes, so the assignment does not depend on the corpus order.
    """

    unit: SplitUnit
    max_hash_by_split: dict[str, int]
    """The largest group hash of each held-out split, in ascending order."""
    oversized_groups: frozenset[int]
    """The hashes of the groups that are too long to be held out."""
    speaker_count: int
    """The number of distinct speakers, capped at the number of splits including train."""

    def assign_split(self, cut: Cut) -> str | None:
        """Return the split of `cut`, or None if it is a speed-perturbed copy of a held-out utterance."""
        group_hash = _hash_group(cut, self.unit)
        if group_hash in self.oversized_groups:
            return "train"
        split = next((split for split, max_hash in self.max_hash_by_split.items() if group_hash <= max_hash), "train")
        return None if split != "train" and _SPEED_SUFFIX.search(cut.id) else split


def _sum_group_durations(cuts: Iterable[Cut], unit: SplitUnit) -> tuple[NDArray[np.uint64], NDArray[np.floating]]:
    """Return the sorted group hashes and the duration of each group in seconds, both of shape (group_count,)."""
    hashes = array("Q")
    durations = array("d")
    for cut in cuts:
        hashes.append(_hash_group(cut, unit))
        durations.append(cut.duration)
    group_hashes, group_indices = np.unique(hashes, return_inverse=True)
    return group_hashes, np.bincount(group_indices, durations)


def _count_speakers(cuts: Iterable[Cut], max_count: int) -> int:
    speakers = set()
    for cut in cuts:
        if cut.speaker:
            speakers.add(cut.speaker)
        if len(speakers) >= max_count:
            break
    return len(speakers)


def compute_holdout_split(iterate_cuts: Callable[[], Iterable[Cut]], fractions: Mapping[str, float]) -> HoldoutSplit:
    """Return an assignment that holds out `fractions[split]` of the total duration for each split.

    The target duration of a split is capped at MAX_HELD_OUT_SECONDS. Cuts are grouped by the largest unit that yields
    at least one group for every split, including train. `iterate_cuts` is called several times.
    """
    speaker_count = _count_speakers(iterate_cuts(), max_count=len(fractions) + 1)
    units: list[SplitUnit] = ["speaker", "recording", "utterance"] if speaker_count else ["recording", "utterance"]
    for unit in units:
        group_hashes, durations = _sum_group_durations(iterate_cuts(), unit)
        if len(group_hashes) > len(fractions):
            break
    else:
        raise UserError(f"The corpus has too few utterances to hold out {' and '.join(fractions)}. Add more.")

    total_seconds = durations.sum()
    max_group_seconds = _MAX_GROUP_DURATION_RATIO * max(fractions.values()) * total_seconds
    is_eligible = durations <= max(max_group_seconds, np.sort(durations)[len(fractions) - 1])
    eligible_hashes = group_hashes[is_eligible]
    cumulative_seconds = durations[is_eligible].cumsum()
    max_held_out_count = min(len(eligible_hashes), len(group_hashes) - 1)
    held_out_count = 0
    max_hash_by_split = {}
    for index, (split, fraction) in enumerate(fractions.items()):
        held_out_seconds = cumulative_seconds[held_out_count - 1] if held_out_count else 0
        target_seconds = held_out_seconds + min(fraction * total_seconds, MAX_HELD_OUT_SECONDS)
        required_count = max(held_out_count, int(np.searchsorted(cumulative_seconds, target_seconds))) + 1
        remaining_split_count = len(fractions) - index - 1
        held_out_count = min(required_count, max_held_out_count - remaining_split_count)
        max_hash_by_split[split] = int(eligible_hashes[held_out_count - 1])
    return HoldoutSplit(unit, max_hash_by_split, frozenset(group_hashes[~is_eligible].tolist()), speaker_count)
