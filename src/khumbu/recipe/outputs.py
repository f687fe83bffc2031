"""Listing a stage's output files, and replacing its previous output without deleting files that the user added."""

import os
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.base.files import TEMPORARY_PREFIX, link_or_copy, remove_path, replace_path
from khumbu.jobs.records import StageRecord
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import STAGES, list_output_files


def reject_untracked_output_directory(experiment: Experiment, stage_index: int) -> None:
    """Raise a `UserError` if the stage would replace a non-empty directory for which no stage record exists.

    Recipes of other toolkits also have `data/fbank` and `data/lm` directories.
    """
    if STAGES[stage_index].writes_in_place:
        return
    output_directory = experiment.get_output_directory(stage_index)
    is_tracked = any(experiment.get_marker_path(stage_index, kind).exists() for kind in ("done", "products"))
    if not is_tracked and list_output_files(output_directory):
        raise UserError(
            f"{output_directory}: contains files that no run of khumbu has recorded, and stage {stage_index} would "
            "replace them. Move them, or use another --work-dir."
        )


def remove_temporary_files(experiment: Experiment, stage_index: int) -> None:
    """Remove the temporary files of a killed run, and a partial directory whose commit was interrupted."""
    stage = STAGES[stage_index]
    output_directory = experiment.get_output_directory(stage_index)
    partial_directory = experiment.get_partial_directory(stage_index)
    hashes_path = experiment.get_marker_path(stage_index, "products")
    if not stage.writes_in_place and hashes_path.exists() and not (partial_directory / "scratch").exists():
        remove_path(partial_directory)

    name_pattern = f"{TEMPORARY_PREFIX}*"
    for directory in output_directory.parent, output_directory, hashes_path.parent:
        _remove_matching_paths(directory, name_pattern)
    for directory_pattern in stage.extra_directory_patterns:
        _remove_matching_paths(experiment.get_root_directory(stage_index), f"{directory_pattern}/{name_pattern}")
    for cache_path in stage.cache_paths:
        _remove_matching_paths(experiment.work_directory / cache_path, f"**/{name_pattern}")
    if not stage.writes_in_place:
        _remove_matching_paths(partial_directory, f"**/{name_pattern}")


def _remove_matching_paths(directory: Path, pattern: str) -> None:
    for path in list(directory.glob(pattern)):
        remove_path(path)


def _copy_untracked_files(experiment: Experiment, stage_index: int) -> None:
    """Copy files that no stage record lists from the output directory to the partial directory, never overwriting."""
    records = (StageRecord.read(experiment.get_marker_path(index, "done")) for index in range(len(STAGES)))
    tracked_paths = {experiment.work_directory / name for record in records if record for name in record.outputs}
    output_directory = experiment.get_output_directory(stage_index)
    for source in set(list_output_files(output_directory)) - tracked_paths:
        destination = experiment.get_partial_directory(stage_index) / source.relative_to(output_directory)
        if os.path.lexists(destination):
            continue
        destination.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            destination.symlink_to(source.readlink())
        else:
            link_or_copy(source, destination)


def commit_stage_output(experiment: Experiment, stage_index: int) -> dict[str, int | None]:
    """Replace the output directory with the partial directory, unless the stage writes in place.

    Returns the size in bytes of each output (None for a directory), by its path relative to the work directory.
    """
    stage = STAGES[stage_index]
    output_paths = stage.list_in_place_outputs(experiment)
    if not stage.writes_in_place:
        output_directory = experiment.get_output_directory(stage_index)
        partial_directory = experiment.get_partial_directory(stage_index)
        remove_path(partial_directory / "scratch")
        relative_paths = (path.relative_to(partial_directory) for path in list_output_files(partial_directory))
        output_paths = [output_directory / path for path in relative_paths] + output_paths
        _copy_untracked_files(experiment, stage_index)
        replace_path(partial_directory, output_directory)
    return {
        str(path.relative_to(experiment.work_directory)): path.stat().st_size if path.is_file() else None
        for path in output_paths
    }
