"""Parsing of YAML config files and `--set KEY=VALUE` overrides into settings with their source locations."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from khumbu.base.errors import UserError, format_suggestion
from khumbu.base.files import open_input
from khumbu.base.paths import STAGES_DIRECTORY

MAX_CONFIG_CHARACTERS = 200_000
# YAML aliases can expand a small file exponentially, so the expanded size is also limited.
_MAX_SETTING_COUNT = 1000
_MAX_NESTING_DEPTH = 8


@dataclass(frozen=True)
class Setting:
    """An unvalidated assignment to a dotted key, from a config file or the command line."""

    key: str
    value: Any
    location: str
    """`FILE:LINE` or `--set KEY=VALUE`, for error messages."""
    base_directory: Path
    """The directory against which a relative path in `value` is resolved."""


def _convert_value_node(node: Any, location: str, is_list_item: bool = False) -> Any:
    """Return a YAML node as a string, None, or a flat list of those.

    Scalars remain strings until pydantic converts them, because YAML's implicit typing would turn `007` into 7.
    """
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if is_list_item or not isinstance(node, yaml.SequenceNode):
        raise UserError(f"{location}: expected a value, or a list of values such as [a, b].")
    return [_convert_value_node(item, location, is_list_item=True) for item in node.value]


def _parse_yaml(text: str, location: Path | str) -> Any:
    """Return the root node of the YAML document `text`, or None if it is empty."""
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise UserError(
            f"{location}: exceeds the limit of {MAX_CONFIG_CHARACTERS:,} characters. Check that it is a config file."
        )
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{location}:{line_number}: is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{location}: is not valid YAML: {str(error).splitlines()[0]}.") from error


def _iterate_settings(node: yaml.MappingNode, path: Path, parent_keys: tuple[str, ...] = ()) -> Iterator[Setting]:
    """Yield a setting for each leaf of the mapping `node`. An empty mapping is a leaf with the value None."""
    for key_node, value_node in node.value:
        location = f"{path}:{key_node.start_mark.line + 1}"
        if not isinstance(key_node, yaml.ScalarNode) or len(parent_keys) > _MAX_NESTING_DEPTH:
            raise UserError(f"{location}: is not the name of a setting. docs/config.md lists them.")
        keys = (*parent_keys, key_node.value)
        is_mapping = isinstance(value_node, yaml.MappingNode)
        if is_mapping and value_node.value:
            yield from _iterate_settings(value_node, path, keys)
        else:
            value = None if is_mapping else _convert_value_node(value_node, location)
            yield Setting(".".join(keys), value, location, path.absolute().parent)


def read_config_file(path: Path, visited_paths: tuple[Path, ...] = ()) -> list[Setting]:
    """Return the settings of a config file in increasing precedence: its `base:` file, its preset, then its keys.

    `visited_paths` contains the resolved paths of the files that inherit from `path`, for cycle detection.
    """
    if path.resolve() in visited_paths:
        raise UserError(f"{path}: inherits from itself. Remove one `base:` line.")
    with open_input(path) as file:
        root_node = _parse_yaml(file.read(MAX_CONFIG_CHARACTERS + 1), path)
    if root_node is None:
        return []
    if not isinstance(root_node, yaml.MappingNode):
        raise UserError(f"{path}:1: a config must be a YAML mapping of `key: value` lines.")

    settings_by_key: dict[str, Setting] = {}
    for setting in _iterate_settings(root_node, path):
        if setting.key in settings_by_key:
            first_location = settings_by_key[setting.key].location
            raise UserError(f"{setting.location}: {setting.key} is already set at {first_location}. Keep one.")
        if len(settings_by_key) == _MAX_SETTING_COUNT:
            raise UserError(
                f"{setting.location}: the file exceeds the limit of {_MAX_SETTING_COUNT:,} settings. "
                "docs/config.md lists them."
            )
        settings_by_key[setting.key] = setting

    inherited_settings = []
    if base_setting := settings_by_key.pop("base", None):
        base_path = base_setting.base_directory / str(base_setting.value)
        inherited_settings = read_config_file(base_path, (*visited_paths, path.resolve()))
    return inherited_settings + expand_preset(list(settings_by_key.values()))


def _read_preset(name: str, location: str) -> list[Setting]:
    preset_paths = {path.stem: path for path in (STAGES_DIRECTORY / "conf/models").glob("*.yaml")}
    if name not in preset_paths:
        raise UserError(f'{location}: unknown preset "{name}". {format_suggestion(name, preset_paths)}')
    return read_config_file(preset_paths[name])


def load_preset_settings(name: str) -> dict[str, Any]:
    """Return the unvalidated values in `conf/models/<name>.yaml`, by dotted key."""
    return {setting.key: setting.value for setting in _read_preset(name, "model.preset")}


def expand_preset(settings: list[Setting]) -> list[Setting]:
    """Replace `model.preset` with the preset's settings, which come first so that the other settings override them."""
    preset_settings = []
    for setting in settings:
        if setting.key == "model.preset":
            preset_settings = _read_preset(str(setting.value), setting.location)
    return preset_settings + [setting for setting in settings if setting.key != "model.preset"]


def parse_override(text: str) -> Setting:
    """Parse a `--set` argument of the form KEY=VALUE. VALUE is a string, a YAML list, or empty or `null` for None."""
    location = f"--set {text}"
    key, separator, value_text = text.partition("=")
    if not separator:
        raise UserError(f"{location}: expected KEY=VALUE, such as train.epochs=10.")
    value: Any = value_text
    if value_text in ("", "null"):
        value = None
    elif value_text.startswith("["):
        value = _convert_value_node(_parse_yaml(value_text, location), location)
    return Setting(key.strip(), value, location, Path.cwd())
