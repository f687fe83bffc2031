"""Audio that a shell command writes to standard output, as in Kaldi's wav.scp.

With --allow-commands, each command runs once during the import, and its output is stored as a FLAC file.
"""

import os
import shlex
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile

import soundfile

from khumbu.base.errors import UserError
from khumbu.base.files import replace_atomically
from khumbu.base.hashing import compute_value_hash
from khumbu.corpus.clips import AudioCommand
from khumbu.corpus.readers.traversal import has_audio_suffix

_MAX_QUOTED_CHARACTERS = 200
"""The maximum length of a command line, or of its standard error, in an error message."""
_BLOCK_SAMPLES = 1 << 18


def resolve_audio_command(command_line: str, source_directory: Path) -> AudioCommand:
    """Return `command_line` with its inferred working directory.

    That is the nearest of `source_directory` and its ancestors under which one of the command's relative paths exists.
    The fallback is `source_directory`.
    """
    arguments = [argument.strip("'\"") for argument in command_line.split()]
    relative_paths = [argument for argument in arguments if argument and not argument.startswith(("/", "-"))]
    directories = (source_directory.absolute(), *source_directory.absolute().parents)
    # If the audio file is missing, its parent directory still identifies the working directory.
    parent_paths = [path.rpartition("/")[0] for path in relative_paths if "/" in path]
    for paths, path_exists in (relative_paths, os.path.isfile), (parent_paths, os.path.isdir):
        for directory in directories:
            if any(path_exists(directory / path) for path in paths):
                return AudioCommand(command_line, str(directory))
    return AudioCommand(command_line, str(directories[0]))


def find_command_files(command: AudioCommand) -> list[str]:
    """Return the paths of the arguments of `command` that are existing files or have an audio suffix."""
    try:
        arguments = shlex.split(command.command_line)
    except ValueError:
        arguments = command.command_line.split()
    operands = [argument.rstrip(";|") for argument in arguments if not argument.startswith("-")]
    paths = [os.path.join(command.working_directory, operand) for operand in operands]  # noqa: PTH118
    return [path for path in paths if os.path.isfile(path) or has_audio_suffix(path)]  # noqa: PTH113


def _format_command(command: AudioCommand) -> str:
    return f"`{command.command_line[:_MAX_QUOTED_CHARACTERS]}`"


def make_untrusted_command_error(location: str, command: AudioCommand) -> UserError:
    """Return the error for an audio command at `location` in a source that is read without --allow-commands."""
    return UserError(
        f"{location}: its audio comes from the command {_format_command(command)}, which could run arbitrary code. "
        "If you trust every command in this corpus, add --allow-commands."
    )


def _convert_to_flac(input_path: str, output_path: Path) -> None:
    """Write the audio at `input_path` atomically to `output_path`, with 16-bit or 24-bit samples."""
    with soundfile.SoundFile(input_path) as audio, replace_atomically(output_path) as temporary_path:
        subtype = "PCM_16" if audio.subtype in ("PCM_16", "ULAW", "ALAW") else "PCM_24"
        is_pcm = audio.subtype.startswith("PCM")
        with soundfile.SoundFile(temporary_path, "w", audio.samplerate, audio.channels, subtype) as output_file:
            for block in audio.blocks(_BLOCK_SAMPLES, dtype="int32" if is_pcm else "float32"):
                output_file.write(block)


def run_audio_command(command: AudioCommand, output_directory: Path) -> Path:
    """Run `command`, store its standard output as a FLAC file in `output_directory`, and return that file's path."""
    output_path = output_directory / f"{compute_value_hash(command)}.flac"
    output_directory.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=output_directory, prefix=".") as stdout_file:
        process = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command.command_line],
            cwd=command.working_directory,
            stdin=subprocess.DEVNULL,
            stdout=stdout_file,
            stderr=subprocess.PIPE,
        )
        if process.returncode:
            stderr_tail = " ".join(process.stderr.decode(errors="replace").split())[-_MAX_QUOTED_CHARACTERS:]
            raise UserError(f"{_format_command(command)} exited with code {process.returncode}: {stderr_tail}")
        try:
            _convert_to_flac(stdout_file.name, output_path)
        except soundfile.LibsndfileError as error:
            raise UserError(f"{_format_command(command)} does not output WAV ({error.error_string})") from error
    return output_path
