"""Rejecting settings that would have no effect, or that contradict `train.init`, before a run writes anything."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from khumbu.base.errors import UserError
from khumbu.base.paths import STAGES_DIRECTORY
from khumbu.config.applicability import ApplicabilityRule, find_inapplicable_settings, matches_key
from khumbu.config.auto_defaults import load_inherited_defaults
from khumbu.config.loader import flatten_config, load_config, override_settings
from khumbu.config.model import ModelConfig, ModelMetadata
from khumbu.config.recipe import Config
from khumbu.config.yaml_reader import Setting, expand_preset, parse_override, read_config_file
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import STAGES, TRAIN
from khumbu.text.tokenizer import DecoderPrompt
from khumbu.text.tokenizer_loader import load_tokenizer

log = logging.getLogger(__name__)

_COMMAND_LINE_SOURCE = "--set"
_ADJUSTABLE_PRETRAINED_KEYS = {
    f"model.pretrained.{name}" for name in ("top", "top_dropout", "padded", "dropout", "mask_share")
}
"""The keys of `model.pretrained` that the user may change. The others describe the pretrained weights."""
_AUTOMATIC_KEY_PATTERNS = "model.* augment.* train.* loss.label_smoothing"
"""Patterns of the keys whose values can be inherited from `train.init` or selected when training starts."""


def _get_source(setting: Setting) -> str:
    """Return the path of the file that defines `setting`, or `--set` for a command-line override."""
    if setting.location.startswith(_COMMAND_LINE_SOURCE):
        return _COMMAND_LINE_SOURCE
    return setting.location.rpartition(":")[0]


def _read_initial_model_config(config: Config) -> ModelConfig | None:
    return ModelMetadata.read(config.train.init).model if config.train.init else None


def _format_rejection(key: str, rule: ApplicabilityRule) -> str:
    return f"{key} has no effect without {rule.requirement}. Change that, or remove {key}."


def _get_changed_values(config: Config) -> dict[str, Any]:
    """Return the values that differ from both the defaults and `train.init`, except disabled augmentations."""
    defaults = flatten_config(Config())
    inherited_values = load_inherited_defaults(config.train.init) if config.train.init else {}
    changed_values = {}
    for key, value in flatten_config(config).items():
        is_default = value in (defaults[key], inherited_values.get(key, defaults[key]))
        is_disabled_augmentation = key.startswith("augment.") and not value
        if not is_default and not is_disabled_augmentation:
            changed_values[key] = value
    return changed_values


def _get_trained_values(experiment: Experiment) -> dict[str, Any]:
    """Return the training settings of a trained experiment. They can no longer be changed, so none is rejected."""
    saved_path = experiment.directory / "config.yaml"
    if not experiment.is_trained or not saved_path.exists():
        return {}
    return STAGES[TRAIN].get_settings(load_config(saved_path))


def _is_generated(setting: Setting, settings: Sequence[Setting]) -> bool:
    """Return whether `setting` comes from a model preset, or can be an automatic value in a saved `config.yaml`."""
    source = _get_source(setting)
    if Path(source).parent == STAGES_DIRECTORY / "conf/models":
        return True
    # Only a saved config lists the sizes of pretrained weights, which are not documented settings.
    is_saved_config = any(
        candidate.key == "model.pretrained.position_reach" and _get_source(candidate) == source
        for candidate in settings
    )
    return is_saved_config and source != _COMMAND_LINE_SOURCE and matches_key(setting.key, _AUTOMATIC_KEY_PATTERNS)


def _find_override(index: int, settings: Sequence[Setting], rule: ApplicabilityRule) -> Setting | None:
    """Return a setting from a later file or from `--set` that controls whether `settings[index]` applies, if any."""
    source = _get_source(settings[index])
    later_settings = (setting for setting in settings[index + 1 :] if _get_source(setting) != source)
    return next((setting for setting in later_settings if matches_key(setting.key, rule.controlling_keys)), None)


def _is_downloaded_lm_text(key: str, experiment: Experiment) -> bool:
    """Return whether `key` configures LM text that the recipe downloads for optional decoding methods."""
    paths = experiment.config.lm.text
    is_downloaded = bool(paths) and all(path.is_relative_to(experiment.download_directory) for path in paths)
    return key in ("lm.text", "lm.prune") and bool(experiment.config.corpus.extras) and is_downloaded


def _check_initial_model(config: Config) -> None:
    """Raise a `UserError` if `config` contradicts the features, architecture or languages of `train.init`."""
    if config.train.init is None:
        return
    values = flatten_config(config)
    for key, expected in load_inherited_defaults(config.train.init).items():
        describes_weights = config.model.is_pretrained and matches_key(key, "model.pretrained.*")
        is_fixed_pretrained_key = describes_weights and key not in _ADJUSTABLE_PRETRAINED_KEYS
        is_fixed = is_fixed_pretrained_key or matches_key(key, "features.* model.encoder")
        if is_fixed and values[key] != expected:
            raise UserError(f"{key} is {values[key]}, but the weights of train.init have {expected}. Remove {key}.")
    if language := config.model.attention.language:
        tokenizer = load_tokenizer(config.train.init)
        try:
            if tokenizer.language_ids:
                tokenizer.validate_prompt(DecoderPrompt(language))
        except UserError as error:
            hint = "Without the setting, training uses the language that the model detects most often."
            raise UserError(f"model.attention.language: {error} {hint}") from error


def _predict_auto_config(experiment: Experiment) -> Config:
    """Return the config with `model.pretrained.top` enabled if training may still enable it automatically."""
    config = experiment.config
    initial_model_config = _read_initial_model_config(config)
    is_top_explicit = "model.pretrained.top" in (experiment.explicit_keys or ())
    if initial_model_config is None or not config.model.is_pretrained or is_top_explicit:
        return config
    has_only_new_heads = set(initial_model_config.heads).isdisjoint(config.model.heads)
    return override_settings(config, {"model.pretrained.top": True}) if has_only_new_heads else config


def validate_settings(experiment: Experiment, config_path: Path, overrides: Sequence[str]) -> None:
    """Raise a `UserError` for the first setting of `config_path` or `overrides` that cannot take effect.

    A file's setting that a later file or `--set` has made inapplicable counts as overridden, and is only logged.
    """
    config = experiment.config
    _check_initial_model(config)
    violated_rules = find_inapplicable_settings(_predict_auto_config(experiment), _read_initial_model_config(config))
    changed_values = _get_changed_values(config)
    trained_values = _get_trained_values(experiment)
    settings = read_config_file(config_path) + expand_preset([parse_override(text) for text in overrides])
    last_indices = {setting.key: index for index, setting in enumerate(settings)}
    for key, index in last_indices.items():
        if key not in violated_rules or key not in changed_values or _is_generated(settings[index], settings):
            continue
        if key in trained_values and trained_values[key] == changed_values[key]:
            continue
        rule = violated_rules[key]
        if _find_override(index, settings, rule) or _is_downloaded_lm_text(key, experiment):
            log.info("%s: %s does not apply to this run.", settings[index].location, key)
        else:
            raise UserError(f"{settings[index].location}: {_format_rejection(key, rule)}")


def validate_auto_settings(experiment: Experiment, auto_config: Config) -> None:
    """Raise a `UserError` if the automatic settings in `auto_config` make one of the user's settings inapplicable."""
    initial_model_config = _read_initial_model_config(auto_config)
    already_inapplicable = find_inapplicable_settings(_predict_auto_config(experiment), initial_model_config)
    user_keys = _get_changed_values(auto_config).keys() & (experiment.explicit_keys or set())
    for key, rule in find_inapplicable_settings(auto_config, initial_model_config).items():
        if key in user_keys and key not in already_inapplicable:
            raise UserError(f"With the defaults for this corpus and device, {_format_rejection(key, rule)}")
