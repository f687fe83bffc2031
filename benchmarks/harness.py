"""Paths, command-line options, WER computation and output formatting that all benchmarks use."""

import argparse
import json
import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data"
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "khumbu/benchmarks"
BASELINES_SCRIPT = REPOSITORY_ROOT / "benchmarks/baselines.py"


def make_argument_parser(description: str | None, with_icefall_option: bool = False) -> argparse.ArgumentParser:
    """Return a parser with the `--json` option, and with `--icefall` if `with_icefall_option` is true."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    if with_icefall_option:
        parser.add_argument("--icefall", type=Path, help="path of an icefall checkout to run as a baseline")
    return parser


def print_metrics(metrics: Mapping[str, Any], as_json: bool) -> None:
    """Print `metrics` as one JSON object if `as_json` is true, otherwise as one name and value per line."""
    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        formatted_value = f"{value:.4g}" if isinstance(value, float) else value
        print(f"{name:61} {formatted_value}")


def compute_wer(references: Sequence[str], hypotheses: Iterable[str]) -> float:
    """Return the corpus-level WER in percent, after converting `hypotheses` to upper case."""
    from khumbu.scoring.error_counts import count_total_errors

    return count_total_errors(references, (text.upper() for text in hypotheses)).error_rate


def run_baseline(python_path: Path, function_name: str, *arguments: Any) -> Any:
    """Call `function_name` of baselines.py under the interpreter `python_path`, and return its result.

    The function receives `arguments` as strings, and its result is passed back as JSON.
    """
    command = [str(python_path), str(BASELINES_SCRIPT), function_name, *map(str, arguments)]
    stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(stdout.splitlines()[-1])
