"""The settings, hardware and software versions that are needed to reproduce an experiment's results."""

import json
import platform
import re
from contextlib import suppress
from pathlib import Path

from khumbu.base.files import read_json
from khumbu.base.optional import get_installed_version
from khumbu.base.version import __version__
from khumbu.config.loader import flatten_config
from khumbu.config.recipe import Config
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import FEATURES

_REPORTED_PACKAGES = ("torch", "lhotse", "numba", "k2", "kaldifeat", "transformers")


def get_cpu_name() -> str:
    """Return the CPU model name from /proc/cpuinfo, or the machine architecture if that has none."""
    with suppress(OSError, IndexError):
        return str(re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0])
    return platform.machine()


def _format_versions() -> str:
    core_versions = {"khumbu": __version__, "Python": platform.python_version()}
    versions = core_versions | {package: get_installed_version(package) for package in _REPORTED_PACKAGES}
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def collect_provenance(experiment: Experiment) -> dict[str, str]:
    """Return one-line descriptions of the scoring, training, hardware, feature extractor and versions, by label."""
    config = experiment.config
    scoring_description = f"by {config.score.unit}, under the normaliser {config.score_normalizer}"
    provenance = {"Errors": f"{scoring_description}; the corpus's own is {config.corpus.normalize}"}
    summary_path = experiment.directory / "log/training.json"
    if summary_path.exists():
        summary = read_json(summary_path)
        provenance["Training"] = (
            f"{summary['parameters']:,} parameters, "
            f"{len(summary['epochs'])} epochs in {summary['seconds'] / 60:.1f} minutes, "
            f"{summary['engine']} loss engine, {summary['precision']}, torch {summary['torch']}"
        )
        provenance["Hardware"] = "; ".join(filter(None, (summary["device"], summary.get("processor"))))
    extractor_names = read_json(experiment.get_output_directory(FEATURES) / "extractor.json")
    provenance["Features"] = ", ".join(extractor_names)
    provenance["Versions"] = _format_versions()
    return provenance


def format_changed_settings(config: Config) -> str:
    """Return the settings of `config` that differ from the defaults, as the lines of a YAML config file."""
    defaults = flatten_config(Config())
    changed_settings = {key: value for key, value in flatten_config(config).items() if value != defaults[key]}
    return "\n".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in changed_settings.items())
