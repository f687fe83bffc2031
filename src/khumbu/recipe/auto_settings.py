"""Automatic settings: values for config keys that the user did not set, selected once per experiment."""

import logging
from dataclasses import replace
from typing import Any

from khumbu.base.files import read_json, write_json, write_text
from khumbu.config.auto_defaults import exclude_explicit_keys, get_explicit_keys, load_inherited_defaults
from khumbu.config.loader import dump_config, override_settings
from khumbu.jobs.records import StageRecord
from khumbu.recipe.checks.settings import validate_auto_settings
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.pretrained import resolve_model_directory
from khumbu.recipe.stage_table import STAGES, TRAIN

log = logging.getLogger(__name__)


def resolve_auto_settings(experiment: Experiment) -> Experiment:
    """Return `experiment` with its unset keys taken from `train.init` and from the stored automatic settings.

    `experiment.config` must be as loaded from the user's files. Hugging Face models in `train.init` and
    `decode.baselines` are replaced by local model directories.
    """
    config = experiment.config
    work_directory = experiment.work_directory
    explicit_keys = frozenset(get_explicit_keys(config))
    initial_model_directory = config.train.init and resolve_model_directory(config.train.init, work_directory)
    baseline_directories = [resolve_model_directory(name, work_directory) for name in config.decode.baselines]
    settings = load_inherited_defaults(initial_model_directory) if initial_model_directory else {}
    auto_settings_path = experiment.get_marker_path(TRAIN, "chosen")
    if experiment.is_trained and auto_settings_path.exists():
        settings |= read_json(auto_settings_path)
    settings = exclude_explicit_keys(settings, explicit_keys)
    settings |= {"train.init": initial_model_directory, "decode.baselines": baseline_directories}
    return replace(experiment, config=override_settings(config, settings), explicit_keys=explicit_keys)


def save_auto_settings(experiment: Experiment, auto_settings: dict[str, Any]) -> None:
    """Validate and store `auto_settings` before training starts, and add them to config.yaml and the stage record."""
    config = override_settings(experiment.config, auto_settings)
    validate_auto_settings(experiment, config)
    write_json(experiment.get_marker_path(TRAIN, "chosen"), auto_settings)
    write_text(experiment.directory / "config.yaml", dump_config(config))
    started_path = experiment.get_marker_path(TRAIN, "started")
    if record := StageRecord.read(started_path):
        replace(record, settings=STAGES[TRAIN].get_settings(config)).write(started_path)
    if auto_settings:
        assignments = ", ".join(f"{key}={value}" for key, value in auto_settings.items())
        log.info("Automatic settings for this corpus: %s.", assignments)
