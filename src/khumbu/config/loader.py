"""Loading, validation and serialization of a `Config`. Errors give the file and line of the invalid setting."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from khumbu.base.errors import UserError, format_suggestion
from khumbu.base.hub import is_hub_name
from khumbu.config.recipe import Config
from khumbu.config.yaml_reader import Setting, expand_preset, parse_override, read_config_file

PATH_KEYS = (
    "corpus.dir", "corpus.source", "corpus.manifests", "tokens.lexicon", "lm.text", "lm.arpa", "lm.rescore_arpa",
    "train.init", "decode.hotwords", "decode.baselines",
)  # fmt: skip
"""The settings whose values are paths. `corpus.dir` is first, because it defines `{corpus}` for the others."""
_MODEL_PATH_KEYS = ("train.init", "decode.baselines")
"""The path settings that also accept a Hugging Face Hub model ID."""


def iterate_config_fields(
    section: type[BaseModel] = Config, prefix: str = ""
) -> Iterator[tuple[str, type[BaseModel], str]]:
    """Yield the dotted key, section class and field name of every setting in `section` and its subsections."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from iterate_config_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, section, name


def _merge_settings(settings: Iterable[Setting]) -> dict[str, Setting]:
    """Return the last setting for each key. Raise `UserError` for an unknown key, or a value assigned to a section."""
    valid_keys = [key for key, _, _ in iterate_config_fields()]
    settings_by_key = {}
    for setting in settings:
        if setting.key in valid_keys:
            settings_by_key[setting.key] = setting
            continue
        section_keys = [key for key in valid_keys if key.startswith(setting.key + ".")]
        if not section_keys:
            hint = format_suggestion(setting.key, [*valid_keys, "model.preset"])
            if not hint.endswith("?"):  # Without a close match, the hint would list every key.
                hint = "docs/config.md lists the settings."
            raise UserError(f'{setting.location}: unknown setting "{setting.key}". {hint}')
        if setting.value is not None:
            raise UserError(
                f"{setting.location}: {setting.key} is a section. Set one of its keys, like {section_keys[0]}."
            )
    return settings_by_key


def _resolve_path_value(value: Any, base_directory: Path, placeholders: dict[str, Path], accepts_hub_name: bool) -> Any:
    """Return a path, or each path in a list, as an absolute path with a leading placeholder or `~` expanded."""
    if isinstance(value, list):
        return [_resolve_path_value(item, base_directory, placeholders, accepts_hub_name) for item in value]
    if not isinstance(value, str) or (accepts_hub_name and is_hub_name(value, base_directory)):
        return value
    first_component, _, remainder = value.partition("/")
    if first_component in placeholders:
        return str(placeholders[first_component] / remainder)
    return str((base_directory / Path(value).expanduser()).resolve())


def _resolve_paths(settings: dict[str, Setting], work_directory: Path) -> None:
    """Make the paths in `settings` absolute, in place."""
    work_directory = work_directory.resolve()
    placeholders = {"{work}": work_directory, "{corpus}": work_directory / "download"}
    for key in PATH_KEYS:
        if key not in settings:
            continue
        setting = settings[key]
        try:
            value = _resolve_path_value(setting.value, setting.base_directory, placeholders, key in _MODEL_PATH_KEYS)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"{setting.location}: {key} is not a usable path ({error}).") from error
        settings[key] = replace(setting, value=value)
        if key == "corpus.dir" and isinstance(value, str):
            placeholders["{corpus}"] = Path(value)

    # lm.neural is a Hugging Face Hub model ID, unless a directory of that name exists.
    neural_lm_setting = settings.get("lm.neural")
    if neural_lm_setting and neural_lm_setting.value != "train":
        lm_directory = neural_lm_setting.base_directory / str(neural_lm_setting.value)
        if os.path.isdir(lm_directory):  # noqa: PTH112
            settings["lm.neural"] = replace(neural_lm_setting, value=str(lm_directory.resolve()))


def _build_config(settings: dict[str, Setting], fallback_location: Path | str) -> Config:
    """Validate `settings` and return the config. An error that no single setting causes names `fallback_location`."""
    nested_values: dict[str, Any] = {}
    for key, setting in settings.items():
        *section_names, field_name = key.split(".")
        section_values = nested_values
        for section_name in section_names:
            section_values = section_values.setdefault(section_name, {})
        section_values[field_name] = setting.value
    try:
        return Config.model_validate(nested_values)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(component for component in first_error["loc"] if isinstance(component, str))
        message = first_error["msg"].removeprefix("Value error, ").rstrip(".")
        if key in settings:
            raise UserError(f"{settings[key].location}: {key} cannot be {first_error['input']!r}. {message}.") from None
        key_prefix = f"{key}: " if key else ""
        raise UserError(f"{fallback_location}: {key_prefix}{message}.") from None


def load_config(
    path: Path,
    overrides: Sequence[str] = (),
    work_directory: Path = Path(),
    previous_corpus_directory: Path | None = None,
) -> Config:
    """Read the config file `path`, apply the KEY=VALUE `overrides`, and return the config with absolute paths.

    `work_directory` is the value of `{work}`. `previous_corpus_directory` is the default for `corpus.dir`.
    """
    file_settings = read_config_file(path)
    command_line_settings = expand_preset([parse_override(text) for text in overrides])
    settings = _merge_settings(file_settings + command_line_settings)
    if "corpus.dir" not in settings and previous_corpus_directory:
        settings["corpus.dir"] = Setting("corpus.dir", str(previous_corpus_directory), str(path), work_directory)
    _resolve_paths(settings, work_directory)
    return _build_config(settings, path)


def override_settings(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a validated copy of `config` with `values`, a mapping from dotted keys, applied."""
    if not values:
        return config
    merged_values = {**flatten_config(config), **values}
    settings = {key: Setting(key, value, location=key, base_directory=Path()) for key, value in merged_values.items()}
    return _build_config(settings, "The config")


def dump_config(config: Config) -> str:
    """Return `config` as YAML that `load_config` parses to an equal config."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def flatten_config(config: Config) -> dict[str, Any]:
    """Return the JSON-compatible value of every setting, by dotted key."""
    values_by_key = {}
    nested_values = config.model_dump(mode="json")
    for key, _, _ in iterate_config_fields():
        value: Any = nested_values
        for name in key.split("."):
            value = value[name]
        values_by_key[key] = value
    return values_by_key
