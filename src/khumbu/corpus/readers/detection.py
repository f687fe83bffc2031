"""Detection of a source's format, and dispatch to the corresponding reader."""

from collections.abc import Sequence
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.corpus.clips import MAX_RECORDING_SECONDS, Clip, ParseError, ReadOptions, SourceRows
from khumbu.corpus.readers.kaldi import read_kaldi_directory
from khumbu.corpus.readers.listings import read_table
from khumbu.corpus.readers.manifests import read_with_lhotse_recipe
from khumbu.corpus.readers.sidecar import TIMED_TRANSCRIPT_SUFFIXES, read_recording
from khumbu.corpus.readers.traversal import get_suffix, has_audio_suffix
from khumbu.corpus.readers.tree import read_directory_tree


def _dispatch_reader(source: Path, read_options: ReadOptions) -> SourceRows:
    if not source.exists():
        raise UserError(f"{source}: no such file or directory. Check the path.")
    read_options.record_dependency(source)
    if read_options.lhotse_recipe:
        return read_with_lhotse_recipe(source, read_options.lhotse_recipe, read_options)
    if source.is_dir():
        return read_directory_tree(source, read_options)
    if source.name == "wav.scp":
        return read_kaldi_directory(source.parent, read_options)
    if has_audio_suffix(source.name) or get_suffix(source.name) in TIMED_TRANSCRIPT_SUFFIXES:
        return read_recording(source, read_options)
    return read_table(source, read_options)


def _check_times(row: Clip | ParseError) -> Clip | ParseError:
    """Return `row`, or a `ParseError` if its times exceed MAX_RECORDING_SECONDS or are NaN."""
    if isinstance(row, Clip) and not abs(row.start) + abs(row.end or 0) < MAX_RECORDING_SECONDS:
        return ParseError(row.location, "its times exceed the maximum recording duration. Specify them in seconds.")
    return row


def read_source(source: Path, read_options: ReadOptions) -> SourceRows:
    """Return the rows of the file or directory `source`, in any of the formats that docs/corpora.md lists."""
    return map(_check_times, _dispatch_reader(source, read_options))


def read_sources(sources: Sequence[Path], read_options: ReadOptions) -> SourceRows:
    """Yield the rows of all `sources`.

    If an earlier source uses the same id for different audio, the id is prefixed with the stem of the later source.
    """
    if len(sources) == 1:
        yield from read_source(sources[0], read_options)
        return
    earlier_audio_hashes: dict[str, int] = {}
    for source in sources:
        audio_hashes = {}
        row_count = 0
        for row in read_source(source, read_options):
            row_count += 1
            if isinstance(row, Clip) and row.id is not None:
                if earlier_audio_hashes.get(row.id, hash(row.audio)) != hash(row.audio):
                    prefix = source.resolve().name.partition(".")[0]
                    reason = f'ids that an earlier source also has are prefixed with "{prefix}-".'
                    read_options.report_notice(str(source), "renamed ids", reason)
                    row = row._replace(id=f"{prefix}-{row.id}")
                audio_hashes[str(row.id)] = hash(row.audio)
            yield row
        if not row_count:
            raise UserError(
                f"{source}: contains no audio with transcripts. docs/corpora.md lists the supported formats."
            )
        earlier_audio_hashes = audio_hashes | earlier_audio_hashes
