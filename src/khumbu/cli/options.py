"""Click options and parameter types that several commands use, and garbage collector control for fast startup."""

import atexit
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

CommandT = TypeVar("CommandT", bound=Callable[..., Any])

PATH_TYPE = click.Path(path_type=Path)
"""A path whose existence Click does not check, because the library's error messages also state the fix."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
device_option = click.option("--device", default="auto", help="The compute device: auto, cpu, cuda or cuda:N.")
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32"]),
    default="auto",
    help="auto uses dynamic int8 quantization for wav2vec 2.0 and Whisper on a CPU, "
    "and bf16 for other offline encoders on a GPU.",
)
columns_option = click.option(
    "--columns",
    "column_settings",
    multiple=True,
    metavar="ROLE=NAME,...",
    help="The table column for each role: audio, text, speaker, split, start, end, duration, channel and id.",
)


def combine_options(*options: Callable[[Any], Any]) -> Callable[[CommandT], CommandT]:
    """Return one decorator that is equivalent to stacking the decorators `options` from top to bottom."""

    def apply_options(command: CommandT) -> CommandT:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


@atexit.register
def _unfreeze_objects_for_triton() -> None:
    """Make frozen objects collectable at exit, because Triton's bindings report every live object as a leak."""
    if "triton" in sys.modules:
        gc.unfreeze()


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector in the block, then exclude all existing objects from later collections.

    Imported modules and a loaded model live until the command exits, so scanning them for cycles only costs time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
