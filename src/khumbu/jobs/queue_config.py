"""Kaldi's slurm.conf and queue.conf files, which map launcher options to scheduler flags."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import UserError
from khumbu.base.paths import STAGES_DIRECTORY
from khumbu.jobs.contract import format_option_flag

THREADS_PER_GPU = 4
"""Threads requested for each GPU of a job, unless its options or the config request CPUs."""
MEMORY_GB_PER_GPU = 24
"""Memory requested for each GPU of a job, unless its options or the config request memory."""
_LAUNCHER_OPTIONS = ("config", "max_jobs_run", "nodes", "resumable")
"""Options that the launcher handles itself, so that they need no rule."""
_CPU_FLAG_PATTERN = re.compile(r"(^|\s)(-c\s*\d|-pe\s|--cpus-per-)")
_MEMORY_FLAG_PATTERN = re.compile(r"--mem|(mem|ram)\w*=")
_PER_THREAD_MEMORY_FLAG_PATTERN = re.compile(r"--mem-per-cpu|(^|\s)-l\s")
"""Matches `-l` because Grid Engine multiplies a consumable resource by the job's slot count."""


class QueueConfig(NamedTuple):
    """The `command`, `option` and `default` lines of a slurm.conf or queue.conf file."""

    path: Path
    command: str
    rules: dict[tuple[str, str], str]
    """Scheduler flags, keyed by option name and option value. The value `*` is a wildcard."""
    defaults: dict[str, str]
    """Default option values, keyed by option name."""

    @classmethod
    def read(cls, path: Path) -> QueueConfig:
        """Parse the config file at `path`. Raises UserError for an invalid line or a missing `command` line."""
        command = ""
        rules = {}
        defaults = {}
        for line_number, raw_line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
            line = raw_line.partition("#")[0].strip()
            if match := re.fullmatch(r"command\s+(.+)", line):
                command = match[1]
            elif match := re.fullmatch(r"option\s+([^\s=]+)=(\S+)\s*(.*)", line):
                name, value, flags = match.groups()
                rules[name, value] = flags
            elif match := re.fullmatch(r"default\s+([^\s=]+)=(\S+)", line):
                name, value = match.groups()
                defaults[name] = value
            elif line:
                raise UserError(
                    f"{path}:{line_number}: expected `command ...`, `option NAME=VALUE ...` or `default NAME=VALUE`."
                )
        if not command:
            raise UserError(f"{path}: has no `command` line, such as `command sbatch`.")
        return cls(path, command, rules, defaults)

    def get_rule(self, name: str, value: str) -> str | None:
        """Return the scheduler flags for option `name` with exactly this `value`, else its wildcard rule, else None."""
        return self.rules.get((name, value), self.rules.get((name, "*")))


def _find_config_file(path: str) -> Path | None:
    """Look up `path` in the current directory, which is the work directory, and then in the recipe directory."""
    for directory in ".", os.environ.get("KHUMBU_RECIPE_DIR", "."):
        candidate_path = Path(directory, path)
        if candidate_path.is_file():
            return candidate_path
    return None


def _find_rule(config: QueueConfig, default_config: QueueConfig, name: str, value: str) -> str | None:
    """Return the rule from `config`, or from `default_config` if `config` has no rule at all for option `name`."""
    if any(rule_name == name for rule_name, _ in config.rules):
        return config.get_rule(name, value)
    return default_config.get_rule(name, value)


def _format_command(config: QueueConfig, default_config: QueueConfig, options: Mapping[str, str]) -> str:
    """Return the submit command of `config`, followed by the scheduler flags for `options`."""
    command_parts = [config.command]
    for name, value in options.items():
        if name in _LAUNCHER_OPTIONS:
            continue
        flag = format_option_flag(name)
        if not re.fullmatch(r"[\w.,:+/=@%-]+", value):  # The value is substituted into a shell command, unquoted.
            raise UserError(f'{flag} cannot be "{value}". Use letters, digits and . , : + / = @ % -')
        rule = _find_rule(config, default_config, name, value)
        if rule is None:
            raise UserError(f"{config.path}: has no rule for {flag} {value}. Add `option {name}=* ...`.")
        if rule:
            command_parts.append(rule.replace("$0", value))
    return " ".join(command_parts)


def _compute_gpu_job_defaults(
    config: QueueConfig, default_config: QueueConfig, options: Mapping[str, str], scheduler_flags: Sequence[str]
) -> dict[str, str]:
    """Return `num_threads` and `mem` in proportion to the GPU count, omitting what the submission already requests."""
    gpu_option = options.get("gpu", "0").rpartition(":")[2]  # Slurm also accepts TYPE:COUNT.
    gpu_count = int(gpu_option) if gpu_option.isdecimal() else 0
    if gpu_count == 0:
        return {}
    command = " ".join([_format_command(config, default_config, options), *scheduler_flags])
    defaults = {}
    has_cpu_request = "num_threads" in options or _CPU_FLAG_PATTERN.search(command)
    if not has_cpu_request and _find_rule(config, default_config, "num_threads", "*"):
        defaults["num_threads"] = str(THREADS_PER_GPU * gpu_count)
    has_memory_request = "mem" in options or _MEMORY_FLAG_PATTERN.search(command)
    memory_rule = _find_rule(config, default_config, "mem", "*")
    if has_memory_request or not memory_rule:
        return defaults
    memory_gb = MEMORY_GB_PER_GPU * gpu_count
    if _PER_THREAD_MEMORY_FLAG_PATTERN.search(memory_rule):
        thread_count = options.get("num_threads") or defaults.get("num_threads")
        if thread_count is None:  # It is set by a scheduler flag, so its value is unknown.
            return defaults
        memory_gb = math.ceil(memory_gb / int(thread_count))
    return {**defaults, "mem": f"{memory_gb}G"}


def build_submit_command(
    config_file_name: str, options: Mapping[str, str], scheduler_flags: Sequence[str]
) -> tuple[str, dict[str, str]]:
    """Return the shell command that submits a job with `options`, and the options with all defaults applied.

    The config is the file in the `config` option, else `conf/<config_file_name>`, else the built-in file of that name.
    `scheduler_flags` are not part of the result, since the caller appends them, but they can suppress GPU job defaults.
    """
    default_config = QueueConfig.read(STAGES_DIRECTORY / "conf" / config_file_name)
    default_path = f"conf/{config_file_name}"
    requested_path = options.get("config") or default_path
    config_path = _find_config_file(requested_path)
    if config_path is None and requested_path != default_path:
        raise UserError(
            f"{requested_path}: no such file in the current directory or the recipe directory. "
            "Correct --config in cmd.sh."
        )
    config = QueueConfig.read(config_path) if config_path else default_config
    options = {**config.defaults, **options}
    options |= _compute_gpu_job_defaults(config, default_config, options, scheduler_flags)
    return _format_command(config, default_config, options), options
