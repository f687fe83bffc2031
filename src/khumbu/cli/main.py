"""The `khumbu` command. A subcommand's module is imported only when it runs, which keeps the startup time low."""

import errno
import importlib
import logging
import sys

import click

from khumbu.base.errors import DISK_FULL_MESSAGE, UserError, format_suggestion
from khumbu.base.version import __version__

_COMMAND_SUMMARIES = {
    "new": "Create a recipe for your corpus.",
    "status": "Show the status of each stage.",
    "transcribe": "Transcribe audio to text or captions.",
    "align": "Force-align a transcript to get word timestamps.",
    "score": "Compute a system's error rate.",
    "compare": "Test whether two systems' error rates differ significantly.",
    "data": "Import, validate, download and export corpora.",
    "lm": "Train, prune, interpolate and evaluate n-gram LMs.",
    "import-icefall": "Convert an icefall checkpoint to a model directory.",
    "export": "Export a model to ONNX for sherpa-onnx.",
    "doctor": "Check the installation.",
    "run": "Run the stages (called by a recipe's run.sh).",
    "recipe": "Track the state of the stages (called by run.sh).",
    "stage": "Run one job of a stage (called by the scripts in steps/).",
}


def _format_os_error(error: OSError) -> str:
    # NumPy reports a short write only as "N requested and M written", without an errno.
    is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "requested and" in str(error)
    message = DISK_FULL_MESSAGE if is_disk_full else f"{error.strerror or error}. Fix the error and run again."
    if error.filename:
        return f"{error.filename}: {message}"
    return message


class _LazyCommandGroup(click.Group):
    """Imports each subcommand on demand, and reports user, OS and out-of-memory errors without a traceback.

    The subcommand NAME is the attribute NAME of the module `khumbu.cli.NAME`, with hyphens replaced by underscores.
    """

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_SUMMARIES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMAND_SUMMARIES.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMAND_SUMMARIES:
            ctx.fail(f'Unknown command "{cmd_name}". {format_suggestion(cmd_name, _COMMAND_SUMMARIES)}')
        identifier = cmd_name.replace("-", "_")
        module = importlib.import_module(f"khumbu.cli.{identifier}")
        return getattr(module, identifier)

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # Click exits silently on a broken pipe.
            raise click.ClickException(_format_os_error(error)) from error
        except MemoryError as error:
            raise click.ClickException("Out of memory. Free memory, or increase the job's memory limit.") from error


@click.group(
    cls=_LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120},
)
@click.version_option(__version__, prog_name="khumbu")
def main() -> None:
    """Train, run and evaluate speech recognition models.

    Example: khumbu transcribe exp/default/model clip.wav
    """
    logger = logging.getLogger("khumbu")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.propagate = False
