"""Inference of splits and speakers from the directory names of a corpus."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from khumbu.corpus.clips import NoticeCallback, parse_split_name

PathParts = tuple[str, ...]
"""The components of a directory's path, relative to the root of the corpus."""

_GENERIC_NAME = re.compile(r"audios?|wavs?|flac|mp3|clips|data|recordings|speakers", re.IGNORECASE)
_GROUP_NAME = re.compile(
    r"(session|sess?|day|take|part|chapter|batch|week|dr)[ _-]?\d+|\d{4}-?\d\d-?\d\d|(fe)?males?|(wo)?m[ae]n",
    re.IGNORECASE,
)
"""Matches a session, a date, a dialect region or a gender. Such a directory may contain several speakers."""
_PERSONAL_NAME = re.compile(r"(dev|val)(?![a-z])", re.IGNORECASE)
_MIN_SPEAKER_COUNT = 3


class DirectoryRoles(NamedTuple):
    """The split and the speaker that a directory's path implies, each None if it implies none."""

    split: str | None
    speaker: str | None


def _is_split_directory(name: str, sibling_names: Collection[str]) -> bool:
    """Return whether `name` denotes a split. `Dev` and `Val` are also personal names, so their siblings decide."""
    if not parse_split_name(name):
        return False
    if not _PERSONAL_NAME.match(name):
        return True
    sibling_splits = [parse_split_name(sibling) or "" for sibling in sibling_names]
    has_other_splits = any(split.startswith(("train", "test")) for split in sibling_splits)
    if name.islower():
        return has_other_splits or all(sibling_splits)
    has_train = any(split.startswith("train") for split in sibling_splits)
    return has_train or (has_other_splits and all(sibling_splits))


def _find_split_indices(
    root: Path, directories: Collection[PathParts], report_notice: NoticeCallback
) -> dict[PathParts, int | None]:
    """Return for each of `directories` the index of its outermost component that denotes a split, or None."""
    child_names = defaultdict(set)
    for parts in directories:
        for index, name in enumerate(parts):
            child_names[parts[:index]].add(name)
    split_directories = set()
    for parent, names in child_names.items():
        for name in sorted(filter(parse_split_name, names)):
            is_split = _is_split_directory(name, names)
            if is_split:
                split_directories.add((*parent, name))
            if not is_split or not all(map(parse_split_name, names)):
                role = "a split" if is_split else "a speaker, not a split"
                reason = f"is read as {role}. If that is wrong, rename it."
                report_notice(str(root.joinpath(*parent, name)), "directory role", reason)
    split_indices = {}
    for parts in directories:
        indices = (index for index in range(len(parts)) if parts[: index + 1] in split_directories)
        split_indices[parts] = next(indices, None)
    return split_indices


def _select_speaker_depth(name_lists: Collection[list[str]]) -> int:
    """Return the outermost depth that distinguishes speakers, since their sessions must stay in one split."""
    max_depth = max(map(len, name_lists), default=1) - 1
    for depth in range(max_depth):
        names_at_depth = {names[min(depth, len(names) - 1)] for names in name_lists}
        inner_paths = {tuple(names[: depth + 2]) for names in name_lists}
        has_unique_children = len({path[-1] for path in inner_paths}) == len(inner_paths)
        if len(names_at_depth) >= _MIN_SPEAKER_COUNT or not has_unique_children:
            return depth
    return max_depth


def assign_directory_roles(
    root: Path, directories: Collection[PathParts], report_notice: NoticeCallback
) -> dict[PathParts, DirectoryRoles]:
    """Return the split and the speaker of each of `directories`, which are those that contain recordings."""
    split_indices = _find_split_indices(root, directories, report_notice)
    speaker_candidates = {}
    for parts, split_index in split_indices.items():
        names = [name for index, name in enumerate(parts) if index != split_index and not _GENERIC_NAME.fullmatch(name)]
        speaker_candidates[parts] = [name for name in names if not _GROUP_NAME.fullmatch(name)] or names
    depth = _select_speaker_depth([names for names in speaker_candidates.values() if names])
    roles = {}
    for parts, names in speaker_candidates.items():
        split_index = split_indices[parts]
        split = None if split_index is None else parse_split_name(parts[split_index])
        speaker = names[min(depth, len(names) - 1)] if names else None
        roles[parts] = DirectoryRoles(split, speaker)
    ambiguous_parts = next((parts for parts, names in speaker_candidates.items() if len(names) > 1), None)
    if ambiguous_parts:
        reason = (
            f'its speaker is inferred to be "{roles[ambiguous_parts].speaker}", and likewise in the other directories. '
            "If that is wrong, use a table with a speaker column."
        )
        report_notice(str(root.joinpath(*ambiguous_parts)), "directory role", reason)
    return roles
