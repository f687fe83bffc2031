"""Output options, transcript writing and progress reporting for `transcribe` and `align`."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.base.files import open_atomic
from khumbu.base.hashing import compute_value_hash
from khumbu.base.progress import open_progress_bar
from khumbu.cli.options import PATH_TYPE, combine_options

if TYPE_CHECKING:
    from khumbu.inference.inputs import InputUtterance
    from khumbu.inference.output.formats import RecognitionResults

_MAX_STEM_BYTES = 255 - len(".TextGrid")
"""The file system's limit on a file name, minus the longest suffix of an output format."""
_HASH_SUFFIX_BYTES = 17
"""A hyphen and the 16 hexadecimal digits of `compute_value_hash`."""

output_options = combine_options(
    click.option(
        "--output-dir",
        "output_directory",
        type=PATH_TYPE,
        help="Write one file per input to this directory, named after the utterance id.",
    ),
    click.option("--overwrite", is_flag=True, help="Overwrite existing output files."),
)


@contextmanager
def track_audio_progress(label: str, utterances: Sequence["InputUtterance"]) -> Iterator[Callable[[int, float], None]]:
    """Show a progress bar, and yield a callback that takes an index into `utterances` and its processed seconds."""
    from khumbu.audio.ffmpeg import probe_duration

    def report_progress(utterance_index: int, processed_seconds: float) -> None:
        audio = utterances[utterance_index].audio
        duration = None
        if processed_seconds and isinstance(audio, Path):
            duration = probe_duration(audio)
        # The fraction stays below 1 even if the duration is unknown or too low.
        processed_fraction = processed_seconds / max(processed_seconds + 1, duration or 0)
        update_progress_bar(label, utterance_index + processed_fraction, len(utterances))

    with open_progress_bar() as update_progress_bar:
        report_progress(0, 0)
        yield report_progress


class TranscriptWriter:
    """Writes recognition results to standard output, or to one file per utterance in `output_directory`.

    The constructor raises UserError if the format cannot put all `utterance_ids` on standard output, or if an output
    file exists and `overwrite` is false. Commands therefore fail before they load a model.
    """

    def __init__(
        self, format_name: str, utterance_ids: Sequence[str], output_directory: Path | None, overwrite: bool
    ) -> None:
        from khumbu.inference.output.formats import OUTPUT_FORMATS

        self._format = OUTPUT_FORMATS[format_name]
        self._output_directory = output_directory
        input_count = len(utterance_ids)
        if output_directory is None and input_count > 1 and not self._format.has_ids:
            raise UserError(
                f"--format {format_name} requires a separate file for each of the {input_count} inputs. "
                "Add --output-dir DIR."
            )
        if output_directory and not overwrite:
            output_paths = map(self._get_output_path, utterance_ids)
            existing_names = [path.name for path in output_paths if path.exists()]
            if existing_names:
                raise UserError(
                    f"{output_directory}: already contains {format_truncated_list(existing_names)}. "
                    "Specify another directory, or add --overwrite."
                )

    def _get_output_path(self, utterance_id: str) -> Path:
        """Return the output file for `utterance_id`, which is always directly inside the output directory.

        A leading dot, path separators, "%" and NUL are percent-encoded. A stem that exceeds _MAX_STEM_BYTES is
        truncated and ends with a hash of the id.
        """
        assert self._output_directory is not None
        stem = re.sub(r"^\.|[/\\%\0]", lambda match: f"%{ord(match[0]):02X}", utterance_id)
        stem_bytes = stem.encode()
        if len(stem_bytes) > _MAX_STEM_BYTES:
            prefix = stem_bytes[: _MAX_STEM_BYTES - _HASH_SUFFIX_BYTES].decode(errors="ignore")
            stem = f"{prefix}-{compute_value_hash(utterance_id)}"
        return self._output_directory / (stem + self._format.suffix)

    def write_results(self, utterance_id: str, results: "RecognitionResults") -> None:
        """Write the `results` of one input. Standard output is flushed after each fragment, to support streaming."""
        fragments = self._format.serialize(utterance_id, results)
        if self._output_directory is not None:
            with open_atomic(self._get_output_path(utterance_id)) as file:
                file.writelines(fragments)
            return
        for fragment in fragments:
            sys.stdout.write(fragment)
            sys.stdout.flush()
