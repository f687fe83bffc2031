"""Readers for Lhotse manifests, and for public corpora through Lhotse's recipes."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from khumbu.base.errors import UserError, format_suggestion
from khumbu.base.files import read_numbered_lines
from khumbu.corpus.clips import (
    AudioCommand,
    Clip,
    NoticeCallback,
    ParseError,
    ReadOptions,
    SourceRows,
    parse_split_name,
)
from khumbu.corpus.cuts import MALFORMED_CUT_ERRORS, Cut, make_paths_absolute, parse_manifest_line, validate_cut_fields
from khumbu.corpus.readers.commands import resolve_audio_command
from khumbu.corpus.readers.traversal import walk_directories

_MANIFEST_TYPE = re.compile(r"(?<![a-z])(cuts|supervisions)(?![a-z])(?=.*\.jsonl(\.gz)?$)")


def select_manifests(paths: Iterable[Path]) -> list[Path]:
    """Return the cut manifests among `paths`, or if there are none, the supervision manifests."""
    manifest_types = {}
    for path in paths:
        if match := _MANIFEST_TYPE.search(path.name):
            manifest_types[path] = match[1]
    cut_paths = [path for path, manifest_type in manifest_types.items() if manifest_type == "cuts"]
    return cut_paths or list(manifest_types)


def _parse_manifest_split(file_name: str) -> str | None:
    """Return the split in a manifest's file name, such as `dev-clean` in `librispeech_cuts_dev-clean.jsonl.gz`."""
    stem = _MANIFEST_TYPE.sub("", file_name).partition(".jsonl")[0].strip("_-.")
    suffixes = (stem[word_start.start() :] for word_start in re.finditer(r"(?<![A-Za-z])[A-Za-z]", stem))
    return next(filter(None, map(parse_split_name, suffixes)), None)


def _extract_custom_fields(supervision: Any) -> dict[str, str]:
    """Return the gender, the language and the scalar custom fields of a serialized supervision, as strings."""
    fields = {key: supervision.get(key) for key in ("gender", "language")} | (supervision.get("custom") or {})
    return {key: str(value) for key, value in fields.items() if isinstance(value, str | int | float)}


def _find_audio_source(recording: Any, channel: int) -> Any:
    """Return the file or command source of `recording` that contains `channel`. Raise ValueError if there is none."""
    source = next((source for source in recording["sources"] if channel in source["channels"]), None)
    if source is None:
        raise ValueError(f"its recording has no channel {channel}")
    if source["type"] not in ("file", "command"):
        raise ValueError(f"its audio comes from a {source['type']}, and not from a file")
    return source


def _convert_supervision(
    location: str,
    supervision: Any,
    recording: Any,
    offset: float,
    manifest_directory: Path,
    split: str | None,
    report_notice: NoticeCallback,
) -> Clip:
    """Return the clip for a serialized supervision, whose times are relative to `offset` seconds into `recording`."""
    custom_fields = _extract_custom_fields(supervision)
    split = parse_split_name(custom_fields.pop("split", "")) or split
    speaker = None if supervision.get("speaker") is None else str(supervision["speaker"])
    utterance_id = str(supervision["id"])
    text = supervision.get("text")
    if not isinstance(text, str | None):
        raise ValueError("its text is not a string")
    if recording is None:
        return Clip(location, "", text, utterance_id, speaker, split, custom_fields=custom_fields)

    requested_channels = supervision.get("channel", 0)
    first_channel = requested_channels[0] if isinstance(requested_channels, list) else requested_channels
    source = _find_audio_source(recording, first_channel)
    audio: str | AudioCommand = source["source"]
    if source["type"] == "command":
        audio = resolve_audio_command(source["source"], manifest_directory)
    start = offset + supervision["start"]
    end = start + supervision["duration"]
    is_complete_recording = start == 0 and abs(end - recording["duration"]) < 1e-3
    uses_all_channels = requested_channels == source["channels"]
    channel = None if uses_all_channels or len(source["channels"]) == 1 else source["channels"].index(first_channel)
    if isinstance(requested_channels, list) and len(requested_channels) > 1 and not uses_all_channels:
        reason = f"of its channels {requested_channels}, only {first_channel} is used."
        report_notice(location, "unused channel", reason)
    return Clip(
        location,
        audio,
        text,
        id=utterance_id,
        speaker=speaker,
        split=split,
        start=start,
        end=None if is_complete_recording else end,
        channel=channel,
        custom_fields=custom_fields,
        declared_duration=end if is_complete_recording else None,
    )


def _convert_cut(
    location: str, cut: Any, manifest_directory: Path, split: str | None, read_options: ReadOptions
) -> Iterator[Clip]:
    """Yield one clip for each supervision of a serialized cut.

    A cut with features or transforms cannot be rebuilt from its audio file, so it is passed through in `Clip.cut`.
    """
    if cut["type"] not in ("MonoCut", "MultiCut"):
        raise ValueError(f"it is a {cut['type']}")
    make_paths_absolute(cut, manifest_directory, read_options.record_target)
    validate_cut_fields(Cut(cut))
    recording = cut.get("recording")
    supervisions = cut["supervisions"]
    transforms = recording.get("transforms") if recording else None
    is_transformed = any(transform["name"] != "Resample" for transform in transforms or ())
    if not supervisions:
        yield Clip(location, "", None, str(cut["id"]), split=split)
    if "features" in cut:
        read_options.record_dependency(cut["features"]["storage_path"])
    for supervision in supervisions:
        clip = _convert_supervision(
            location, supervision, recording, cut["start"], manifest_directory, split, read_options.report_notice
        )
        if len(supervisions) > 1 and (is_transformed or not recording):
            raise ValueError("it has several transcripts. Run `lhotse cut trim-to-supervisions` on it")
        if len(supervisions) == 1:
            is_passed_through = is_transformed or "features" in cut
            clip = clip._replace(id=str(cut["id"]), cut=cut if is_passed_through else None)
        yield clip


def read_manifest(path: Path, read_options: ReadOptions, split: str | None = None) -> SourceRows:
    """Yield the clips of a cut manifest, or of a supervision manifest with its recording manifest in one directory.

    A split in the file name overrides `split`.
    """
    read_options.record_dependency(path)
    split = _parse_manifest_split(path.name) or split
    directory = path.absolute().parent
    recordings = {}
    unused_recording_locations: dict[str, str] = {}
    recordings_path = path.with_name(path.name.replace("supervisions", "recordings"))
    for manifest_path in dict.fromkeys([recordings_path, path]):
        read_options.record_dependency(manifest_path)
        for line_number, line in read_numbered_lines(manifest_path):
            location = f"{manifest_path}:{line_number}"
            try:
                entry = parse_manifest_line(line)
                if manifest_path != path:
                    make_paths_absolute({"recording": entry}, directory, read_options.record_target)
                    unused_recording_locations[entry["id"]] = location
                    recordings[entry["id"]] = entry
                elif "recording_id" in entry:
                    unused_recording_locations.pop(entry["recording_id"], None)
                    recording = recordings.get(entry["recording_id"])
                    yield _convert_supervision(
                        location, entry, recording, 0, directory, split, read_options.report_notice
                    )
                else:
                    yield from _convert_cut(location, entry, directory, split, read_options)
            except MALFORMED_CUT_ERRORS as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                yield ParseError(location, f"is not a Lhotse cut or supervision that can be read: {cause}.")
    for recording_id, location in unused_recording_locations.items():
        read_options.report_notice(location, "unused audio", f'the recording "{recording_id}" has no supervision.')


def read_with_lhotse_recipe(corpus_directory: Path, recipe_name: str, read_options: ReadOptions) -> SourceRows:
    """Run `lhotse.recipes.prepare_RECIPE_NAME` on `corpus_directory`, and yield the clips of its manifests."""
    from lhotse import recipes

    recipe_names = [name.removeprefix("prepare_") for name in dir(recipes) if name.startswith("prepare_")]
    recipe_name = recipe_name.replace("-", "_")
    if recipe_name not in recipe_names:
        raise UserError(f'Lhotse has no recipe "{recipe_name}". {format_suggestion(recipe_name, recipe_names)}')
    for directory in walk_directories(corpus_directory, skip_recipes=True):  # A recipe may read any of these files.
        read_options.record_dependency(directory.path)
        for file_name in directory.file_names:
            read_options.record_dependency(directory.path / file_name)
    with TemporaryDirectory() as temporary_directory:
        manifest_directory = Path(temporary_directory)
        try:
            prepare_corpus = getattr(recipes, f"prepare_{recipe_name}")
            prepare_corpus(corpus_directory.absolute(), output_dir=manifest_directory, **read_options.lhotse_options)
        except Exception as error:  # For a wrong directory, recipes raise AssertionError or any other exception.
            raise UserError(
                f"{corpus_directory}: Lhotse's recipe {recipe_name} failed ({error!r}). Check the directory; "
                "--lhotse-option KEY=VALUE passes additional arguments to the recipe."
            ) from error
        for path in select_manifests(sorted(manifest_directory.iterdir())):
            yield from read_manifest(path, ReadOptions(report_notice=read_options.report_notice))
