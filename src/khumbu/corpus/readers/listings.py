"""Discovery of listings: the tables, Kaldi directories and Lhotse manifests that list a corpus's recordings."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from khumbu.base.files import read_numbered_lines
from khumbu.corpus.clips import ReadOptions, SourceRows, ignore_notice, parse_split_name
from khumbu.corpus.readers.channels import normalize_channel_numbers
from khumbu.corpus.readers.columns import NoHeaderError
from khumbu.corpus.readers.kaldi import read_kaldi_directory
from khumbu.corpus.readers.manifests import read_manifest, select_manifests
from khumbu.corpus.readers.table import read_delimited_table, read_json_lines, read_spreadsheet
from khumbu.corpus.readers.traversal import DirectoryContents, get_suffix

ListingReader = Callable[[Path, ReadOptions, str | None], SourceRows]

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_SUFFIXES = (".jsonl", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", *_SPREADSHEET_SUFFIXES, *_JSON_SUFFIXES)
_DEFAULT_TABLE_STEMS = ("metadata", "validated")


class Listing(NamedTuple):
    """A table, manifest or Kaldi directory, with its reader and the default split of its rows."""

    reader: ListingReader
    path: Path
    split: str | None


def get_table_suffix(name: str) -> str:
    """Return the lowercase suffix of the file name `name`, ignoring a trailing `.gz`."""
    return get_suffix(name.lower().removesuffix(".gz"))


def read_table(path: Path, read_options: ReadOptions, split: str | None = None) -> SourceRows:
    """Read a table or a Lhotse manifest, as its suffix and its first line indicate."""
    suffix = get_table_suffix(path.name)
    read_rows: ListingReader = read_spreadsheet if suffix in _SPREADSHEET_SUFFIXES else read_delimited_table
    if suffix in _JSON_SUFFIXES:
        _, first_line = next(read_numbered_lines(path), (0, ""))
        if '"supervisions"' in first_line or ('"recording_id"' in first_line and "supervisions" in path.name):
            return read_manifest(path, read_options, split)
        read_rows = read_json_lines
    return normalize_channel_numbers(read_rows(path, read_options, split), read_options.report_notice)


def find_tables(directory: DirectoryContents) -> list[Path]:
    """Return the files in `directory` that have a table suffix, except lock files whose names start with `~`."""
    names = (name for name in directory.file_names if name.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES))
    return [directory.path / name for name in names if not name.startswith("~")]


def has_header(path: Path, read_options: ReadOptions) -> bool:
    """Return whether the table has columns of audio and text."""
    try:
        next(read_table(path, replace(read_options, report_notice=ignore_notice)), None)
    except NoHeaderError:
        return False
    return True


def find_listings(directory: DirectoryContents, tables: list[Path], read_options: ReadOptions) -> list[Listing]:
    """Return the listings that `directory` contains under their conventional names. `tables` are all its tables."""
    if "wav.scp" in directory.file_names:
        return [Listing(read_kaldi_directory, directory.path, None)]
    if manifests := select_manifests(tables):
        return [Listing(read_manifest, path, None) for path in manifests]
    stems = {path: Path(path.name.lower().removesuffix(".gz")).stem for path in tables}
    splits = {path: parse_split_name(stem.removesuffix("_manifest")) for path, stem in stems.items()}
    # Common Voice has its official splits in the same directory as validated.tsv and the lists of rejected clips.
    if "train" in splits.values():
        return [Listing(read_table, path, split) for path, split in splits.items() if split]
    for path, stem in stems.items():
        if stem in _DEFAULT_TABLE_STEMS and has_header(path, read_options):
            return [Listing(read_table, path, None)]
    return []
