"""Measure the time to run 200 no-op jobs locally with utils/run.py and with Kaldi's run.pl."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import REPOSITORY_ROOT, make_argument_parser, print_metrics
from measurement import measure_median_seconds

JOB_ARGUMENTS = ["JOB=1:200", "JOB.log", "true"]


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--kaldi", type=Path, help="path of Kaldi's run.pl, to run as a baseline")
    options = parser.parse_args()
    commands = {"run.py": [sys.executable, str(REPOSITORY_ROOT / "utils/run.py"), *JOB_ARGUMENTS]}
    if options.kaldi:
        commands["run.pl"] = ["perl", str(options.kaldi.absolute()), *JOB_ARGUMENTS]
    with TemporaryDirectory() as directory:
        run_command = partial(subprocess.run, cwd=directory, check=True)
        timings = measure_median_seconds({name: partial(run_command, command) for name, command in commands.items()})
    print_metrics({f"{name}: seconds": elapsed_seconds for name, elapsed_seconds in timings.items()}, options.json)


if __name__ == "__main__":
    main()
