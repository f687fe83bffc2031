"""Staleness checks that decide which stages run, and the stage records that they rely on."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from khumbu.base.errors import UserError
from khumbu.base.files import read_json, remove_path, write_json, write_text
from khumbu.config.loader import dump_config, flatten_config, load_config
from khumbu.config.recipe import Config
from khumbu.jobs.inputs import find_changed_input
from khumbu.jobs.records import StageRecord
from khumbu.recipe.checks.relocation import describe_corpus_change
from khumbu.recipe.checks.requirements import check_requirements
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.outputs import commit_stage_output, reject_untracked_output_directory, remove_temporary_files
from khumbu.recipe.stage_table import DOWNLOAD, STAGES, TRAIN

log = logging.getLogger(__name__)

UNFINISHED_REASON = "it did not finish"
_NOT_RUN_REASON = "it has not run"


def read_last_corpus_directory(work_directory: Path) -> Path | None:
    """Return the `--corpus-dir` that stage 0 last ran with in `work_directory`, or None if it had none."""
    experiment = Experiment(work_directory, Config(), work_directory)
    record = StageRecord.read(experiment.get_marker_path(DOWNLOAD, "done"))
    return Path(record.settings["corpus.dir"]) if record and record.settings["corpus.dir"] else None


class Plan:
    """Determines which stages of an experiment are stale, and records the start and completion of each."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self._default_settings = flatten_config(Config())

    def _read_record(self, stage_index: int, kind: str = "done") -> StageRecord | None:
        return StageRecord.read(self.experiment.get_marker_path(stage_index, kind))

    def _build_expected_record(self, stage_index: int) -> StageRecord:
        """Return a record of the settings and input hashes that the stage would run with now."""
        stage = STAGES[stage_index]
        input_hashes = stage.compute_input_hashes(self.experiment)
        for dependency_index, hash_names in stage.dependencies.items():
            dependency_record = self._read_record(dependency_index)
            output_hashes = dependency_record.products if dependency_record else {}
            input_hashes |= {name: output_hashes[name] for name in hash_names if name in output_hashes}
        return StageRecord(stage.get_settings(self.experiment.config), input_hashes)

    def _describe_difference(self, record: StageRecord, expected: StageRecord) -> str | None:
        settings_change = record.describe_changed_settings(expected.settings, self._default_settings)
        return settings_change or record.describe_changed_inputs(expected.inputs)

    def why_stale(self, number: int) -> str | None:
        """Return the reason why stage `number` must run, or None if it is up to date.

        The stage is compared with the stored records of its dependencies, which may themselves be stale.
        """
        experiment = self.experiment
        stage = STAGES[number]
        record = self._read_record(number)
        if record is None or experiment.get_marker_path(number, "products").exists():
            return UNFINISHED_REASON if self._read_record(number, "started") else _NOT_RUN_REASON
        if reason := self._describe_difference(record, self._build_expected_record(number)):
            return reason
        if stage.records_input_files and (changed_path := find_changed_input(experiment.get_output_directory(number))):
            return f"{changed_path} changed"
        if stage.superseded_by is not None and experiment.get_output_directory(stage.superseded_by).exists():
            return None
        return record.describe_invalid_output(experiment.work_directory)

    def _find_training_change(self, are_dependencies_current: bool) -> str | None:
        """Describe how this run differs from the run that trained the model, or return None if it does not.

        Until the stages before training are current, their output hashes are unknown, so the corpus is compared.
        """
        experiment = self.experiment
        record = self._read_record(TRAIN, "started") or self._read_record(TRAIN)
        if record is None:
            return "there is no record of how it was trained"
        expected = self._build_expected_record(TRAIN)
        if are_dependencies_current:
            return self._describe_difference(record, expected)
        input_hashes = record.inputs | STAGES[TRAIN].compute_input_hashes(experiment)
        if reason := self._describe_difference(record, replace(expected, inputs=input_hashes)):
            return reason
        saved_config_path = experiment.directory / "config.yaml"
        if not saved_config_path.exists():
            return None
        saved_experiment = replace(experiment, config=load_config(saved_config_path))
        return describe_corpus_change(saved_experiment, experiment)

    def _reject_model_overwrite(self, are_dependencies_current: bool) -> None:
        directory = self.experiment.directory
        if self.experiment.is_trained and (reason := self._find_training_change(are_dependencies_current)):
            raise UserError(
                f"{directory} contains a trained model, and {reason}. It is never overwritten: train under another "
                f"--name, or continue this experiment with --config {directory / 'config.yaml'}"
            )

    def _check_prerequisites(self, first_stage: int, last_stage: int) -> None:
        """Raise a `UserError` if a stage in the range depends, transitively, on a stale stage before the range."""
        required_stages = set(range(first_stage, last_stage + 1))
        for stage_index in range(last_stage, -1, -1):
            if stage_index in required_stages:
                required_stages.update(STAGES[stage_index].dependencies)
        for stage_index in sorted(required_stages):
            if stage_index < first_stage and (reason := self.why_stale(stage_index)):
                raise UserError(
                    f"--stage {first_stage} needs stage {stage_index} ({STAGES[stage_index].title}), but {reason}. "
                    f"Run from --stage {stage_index}."
                )

    def _save_run(self, run_metadata: Mapping[str, Any]) -> None:
        """Write the files that `Experiment.open` reads."""
        experiment = self.experiment
        write_text(experiment.directory / "config.yaml", dump_config(experiment.config))
        experiment_metadata = {
            "recipe_dir": str(experiment.recipe_directory),
            "command": experiment.command_line,
            "given": None if experiment.explicit_keys is None else sorted(experiment.explicit_keys),
        }
        write_json(experiment.directory / ".khumbu/run.json", {**experiment_metadata, **run_metadata})

    def prepare_run(self, first_stage: int, last_stage: int, run_metadata: Mapping[str, Any] | None = None) -> int:
        """Validate a run of `first_stage` to `last_stage` inclusive, and save its config and `run_metadata`.

        Returns the index of the first stale stage in the range, or the index after the range if there is none.
        """
        last_stage = min(last_stage, len(STAGES) - 1)
        if first_stage > last_stage:
            raise UserError(f"--stage {first_stage} is past the last stage to run, {last_stage}.")
        stage_indices = range(first_stage, last_stage + 1)
        check_requirements(self.experiment)
        self._reject_model_overwrite(are_dependencies_current=False)
        self._check_prerequisites(first_stage, last_stage)
        for stage_index in stage_indices:
            reject_untracked_output_directory(self.experiment, stage_index)
        self._save_run(run_metadata or {})
        for stage_index in stage_indices:
            if self.why_stale(stage_index) is not None:
                return stage_index
            self._skip_stage(stage_index)
        return last_stage + 1

    def run_stage(self, stage_index: int, run_jobs: Callable[[], int]) -> int:
        """Call `run_jobs` if the stage is stale, and commit the output if its exit code is 0. Returns the exit code."""
        start_time = time.monotonic()
        if not self.start_stage(stage_index):
            return 0
        if exit_code := run_jobs():
            return exit_code
        self.finish_stage(stage_index)
        log.info("  Done in %.0f s.", time.monotonic() - start_time)
        return 0

    def is_stage_started(self, stage_index: int) -> bool:
        """Return whether the stage has started and not finished."""
        return self.experiment.get_marker_path(stage_index, "started").exists()

    def start_stage(self, stage_index: int) -> bool:
        """Mark the stage as started and return True, or return False if it is up to date.

        A resumable stage keeps the partial output of an interrupted run that had the same settings and inputs.
        """
        experiment = self.experiment
        stage = STAGES[stage_index]
        reason = self.why_stale(stage_index)
        if reason is None:
            self._skip_stage(stage_index)
            return False
        if stage.is_protected:
            self._reject_model_overwrite(are_dependencies_current=True)
        explanation = "" if reason == _NOT_RUN_REASON else f", because {reason}"
        log.info("Stage %d, %s%s", stage_index, stage.title, explanation)
        expected = self._build_expected_record(stage_index)
        interrupted_record = self._read_record(stage_index, "started")
        remove_temporary_files(experiment, stage_index)
        if not stage.writes_in_place:
            partial_directory = experiment.get_partial_directory(stage_index)
            is_same_run = interrupted_record is not None and not self._describe_difference(interrupted_record, expected)
            if not (stage.is_resumable and is_same_run):
                remove_path(partial_directory)
            partial_directory.mkdir(parents=True, exist_ok=True)
        expected.write(experiment.get_marker_path(stage_index, "started"))
        if stage.invalidates_output_on_start:
            experiment.write_output_hashes(stage_index, {})
        return True

    def _skip_stage(self, stage_index: int) -> None:
        """Log that the stage is up to date, and remove the start marker of a run whose settings have been reverted."""
        log.info("Stage %d, %s: up to date.", stage_index, STAGES[stage_index].title)
        remove_path(self.experiment.get_marker_path(stage_index, "started"))

    def finish_stage(self, stage_index: int) -> None:
        """Commit the output of a started stage, and record the stage as done."""
        experiment = self.experiment
        started_path = experiment.get_marker_path(stage_index, "started")
        hashes_path = experiment.get_marker_path(stage_index, "products")
        # The record is read from disk because training adds its automatic settings to it.
        record = StageRecord(**read_json(started_path))
        if not hashes_path.exists():
            experiment.write_output_hashes(stage_index, {})
        record.products = read_json(hashes_path)
        record.outputs = commit_stage_output(experiment, stage_index)
        record.write(experiment.get_marker_path(stage_index, "done"))
        remove_path(hashes_path)
        remove_path(started_path)
