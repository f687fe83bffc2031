"""The directories of this khumbu installation."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_WHEEL_STAGES_DIRECTORY = PACKAGE_DIRECTORY / "stages"
STAGES_DIRECTORY = _WHEEL_STAGES_DIRECTORY if _WHEEL_STAGES_DIRECTORY.is_dir() else PACKAGE_DIRECTORY.parents[1]
"""The directory that contains run.sh, steps/ and conf/: `khumbu/stages` in a wheel, or the root of a checkout."""
