"""Running a recipe's run.sh from Python."""

import json
import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from khumbu.base.errors import UserError
from khumbu.base.files import read_json
from khumbu.recipe.experiment import RESULTS_LINE_PREFIX

_MAX_BUFFERED_LINES = 200
_MAX_ERROR_LINES = 20


def _format_argument_value(value: Any) -> str:
    """Format `value` for `--set` or a run.sh option: a string or path unchanged, anything else as JSON."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return json.dumps(value, ensure_ascii=False, default=os.fspath)


def _run_with_output_forwarding(command: list[str]) -> tuple[int, list[str]]:
    """Run `command` and copy its output to `sys.stderr`. Returns the exit code and the last lines of output."""
    environment = {**os.environ, "KHUMBU_PYTHON": sys.executable}
    last_lines = deque[str](maxlen=_MAX_BUFFERED_LINES)
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        try:
            for line in process.stdout or ():
                sys.stderr.write(line)
                last_lines.append(line)
        except BaseException:
            process.terminate()
            sys.stderr.write(process.communicate()[0])  # Waits while training saves a checkpoint.
            raise
    return process.returncode, list(last_lines)


def run_recipe_script(
    recipe_directory: Path, settings: Mapping[str, Any], options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Run the recipe's run.sh with `settings` as `--set` overrides, and with `options` as its other options.

    Output is copied to `sys.stderr`, and a failure is raised as a `UserError`. Returns the rows of results.json, or an
    empty list if the run printed no results.
    """
    script_path = recipe_directory.absolute() / "run.sh"
    if not script_path.is_file():
        raise UserError(
            f"{recipe_directory}: has no run.sh. Pass a recipe directory, such as one from khumbu.new_recipe."
        )
    command = ["bash", str(script_path)]
    command += (f"--set={key}={_format_argument_value(value)}" for key, value in settings.items())
    for name, value in options.items():
        if value is not None:
            command.append(f"--{name.replace('_', '-')}={_format_argument_value(value)}")
    exit_code, last_lines = _run_with_output_forwarding(command)
    output = "".join(last_lines)
    if exit_code:
        if error_match := re.search(r"^Error: (.*(\n  .*)*)", output, re.MULTILINE):
            raise UserError(error_match[1])
        raise UserError("".join(last_lines[-_MAX_ERROR_LINES:]) or f"{script_path} was killed.")
    results_match = re.search(f"^{RESULTS_LINE_PREFIX}(.*)\n\\Z", output, re.MULTILINE)
    return read_json(Path(results_match[1]) / "results.json") if results_match else []
