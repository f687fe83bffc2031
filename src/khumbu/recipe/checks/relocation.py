"""Distinguishing a relocated corpus of a trained experiment from a different corpus, before any stage runs."""

import os
from collections.abc import Collection
from pathlib import Path

from khumbu.base.hashing import compute_file_hash
from khumbu.recipe.experiment import Experiment


def _list_files(root: Path, excluded_directories: Collection[Path]) -> list[Path]:
    """Return `[root]` for a file, otherwise the non-hidden files under `root` outside `excluded_directories`."""
    if root.is_file():
        return [root]
    files = []
    skipped_directories = {path.resolve() for path in excluded_directories}
    for directory, subdirectories, file_names in os.walk(root, followlinks=True):
        if Path(directory).resolve() in skipped_directories:
            subdirectories.clear()
            continue
        skipped_directories.add(Path(directory).resolve())
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        files += [Path(directory, name) for name in file_names if not name.startswith(".")]
    return [path for path in files if path.is_file()]


def _have_equal_content(old_files: list[Path], new_files: list[Path]) -> bool:
    if sorted(map(os.path.getsize, old_files)) != sorted(map(os.path.getsize, new_files)):
        return False
    return sorted(map(compute_file_hash, old_files)) == sorted(map(compute_file_hash, new_files))


def describe_corpus_change(saved_experiment: Experiment, requested_experiment: Experiment) -> str | None:
    """Describe the change of corpus between the two experiments, or return None for the same corpus or a copy of it.

    A corpus that no longer exists at its saved path is assumed to have moved. Stage 5 then compares the training data.
    """
    old_path = saved_experiment.corpus_directory
    new_path = requested_experiment.corpus_directory
    if not old_path.exists() or old_path.resolve() == new_path.resolve():
        return None
    excluded_directories = [requested_experiment.work_directory / name for name in ("data", "exp")]
    if _have_equal_content(_list_files(old_path, excluded_directories), _list_files(new_path, excluded_directories)):
        return None
    return f"{new_path} is not a copy of its corpus, {old_path}"
