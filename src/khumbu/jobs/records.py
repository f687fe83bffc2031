"""Records of the settings, inputs and outputs of completed stages, from which a later run detects stale stages."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from khumbu.base.errors import format_truncated_list
from khumbu.base.files import read_json, write_json

_MAX_LISTED_CHANGES = 3


@dataclass
class StageRecord:
    """The settings, inputs and outputs of one run of a stage. The field names are the keys of its JSON file."""

    settings: dict[str, Any]
    inputs: dict[str, str] = field(default_factory=dict)
    """Hashes of the user's files, and the `products` of the stages that this one depends on."""
    products: dict[str, str] = field(default_factory=dict)
    """Hashes of the outputs that later stages depend on."""
    outputs: dict[str, int | None] = field(default_factory=dict)
    """Size in bytes of each output file, keyed by path relative to the work directory. None for a directory."""

    @classmethod
    def read(cls, path: Path) -> "StageRecord | None":
        """Return the record in the JSON file `path`, or None if that file does not exist."""
        return cls(**read_json(path)) if path.exists() else None

    def write(self, path: Path) -> None:
        """Write the record to `path` as JSON."""
        write_json(path, asdict(self))

    def describe_changed_settings(self, current_settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> str | None:
        """Return a message that lists the `current_settings` that differ from the record, or None if none does.

        A setting that is absent from the record, because a later release added it, is compared with `defaults`.
        """
        recorded_settings = {**defaults, **self.settings}
        changes = [
            f"{key} changed from {recorded_settings.get(key)} to {value}"
            for key, value in current_settings.items()
            if recorded_settings.get(key) != value
        ]
        return format_truncated_list(changes, _MAX_LISTED_CHANGES) or None

    def describe_changed_inputs(self, current_inputs: Mapping[str, str]) -> str | None:
        """Return a message that lists the inputs that were added, removed or modified, or None if there are none."""
        input_names = {**self.inputs, **current_inputs}.keys()
        changed_names = [name for name in input_names if self.inputs.get(name) != current_inputs.get(name)]
        if not changed_names:
            return None
        return f"{format_truncated_list(changed_names, _MAX_LISTED_CHANGES)} changed"

    def describe_invalid_output(self, work_directory: Path) -> str | None:
        """Return a message about the first output that is missing or has a different size, or None if all are valid."""
        for relative_path, recorded_size in self.outputs.items():
            output_path = work_directory / relative_path
            if not output_path.exists():
                return f"{relative_path} is missing"
            if recorded_size is not None and output_path.stat().st_size != recorded_size:
                return f"{relative_path} was modified after the stage finished"
        return None
