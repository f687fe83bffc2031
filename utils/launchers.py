"""Bootstrap for run.py, slurm.py and sge.py: imports khumbu from their checkout or installation, under any Python."""

import sys
from pathlib import Path


def run_launcher(launcher_name: str) -> None:
    """Run the launcher `launcher_name` with the command-line arguments, and exit with its exit code."""
    root = Path(__file__).resolve().parents[1]
    is_checkout = (root / "src").is_dir()  # In an installed package, root is site-packages/khumbu/stages.
    import_directory = root / "src" if is_checkout else root.parents[1]
    sys.path.insert(0, str(import_directory))
    from khumbu.jobs.launchers import main

    sys.exit(main(launcher_name, sys.argv[1:]))
