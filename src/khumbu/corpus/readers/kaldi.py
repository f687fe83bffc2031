"""Reader for Kaldi data directories."""

import re
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import UserError
from khumbu.base.files import read_numbered_lines
from khumbu.corpus.clips import AudioCommand, Clip, ParseError, ReadOptions, SourceRows
from khumbu.corpus.readers.audio_paths import AudioPathResolver
from khumbu.corpus.readers.commands import resolve_audio_command
from khumbu.corpus.readers.times import parse_seconds

KaldiTable = dict[str, tuple[int, str]]
"""The line number and the remainder of each line, keyed by the line's first field."""


class _Segment(NamedTuple):
    """An utterance's span in seconds. By default it covers the complete recording and all channels."""

    recording_id: str
    start: float = 0
    end: float | None = None
    channel: int | None = None


def _read_kaldi_table(path: Path, read_options: ReadOptions) -> Generator[ParseError, None, KaldiTable]:
    """Yield an error for each key with conflicting values, and return the table. A missing file is an empty table."""
    read_options.record_dependency(path)
    table: KaldiTable = {}
    if not path.exists():
        return table
    for line_number, line in read_numbered_lines(path):
        key, *remainder = line.split(maxsplit=1)
        value = "".join(remainder)
        first_line_number, first_value = table.setdefault(key, (line_number, value))
        if value != first_value:
            reason = f'"{key}" is already on line {first_line_number}. Keep one line for each id.'
            yield ParseError(f"{path}:{line_number}", reason)
    return table


def _parse_segment(value: str) -> _Segment:
    """Parse `RECORDING START END [CHANNEL]` from a segments file. Raise ValueError if it is malformed."""
    fields = value.split()
    if len(fields) not in (3, 4) or not all(map(str.isdecimal, fields[3:])):
        raise ValueError("expected `UTTERANCE RECORDING START END`.")
    start, end = map(parse_seconds, fields[1:3])
    channel = int(fields[3]) if len(fields) == 4 else None
    return _Segment(fields[0], start, None if end == -1 else end, channel)


def _resolve_audio(value: str, directory: Path, resolve_audio_path: AudioPathResolver) -> str | AudioCommand:
    """Return the path or command for a wav.scp value, or "" if it is empty. Raise ValueError if it is unusable."""
    if not value:
        return ""
    if re.search(r"\.ark:\d+$", value):
        raise ValueError("points into an archive. Write the audio to files.")
    if value.endswith("|"):
        return resolve_audio_command(value[:-1].strip(), directory)
    return resolve_audio_path(value)


def _report_unused_recordings(
    directory: Path, recordings: KaldiTable, segments: KaldiTable, read_options: ReadOptions
) -> None:
    segmented_ids = {recording_id for _, value in segments.values() for recording_id in value.split()[:1]}
    for recording_id in sorted(recordings.keys() - segmented_ids):
        line_number, _ = recordings[recording_id]
        location = f"{directory}/wav.scp:{line_number}"
        read_options.report_notice(location, "unused audio", f'"{recording_id}" has no segment.')


def read_kaldi_directory(directory: Path, read_options: ReadOptions, split: str | None = None) -> SourceRows:
    """Yield the utterances of a Kaldi data directory, sorted by id.

    `reco2dur` is ignored because its values are rounded. Durations are read from the audio during the import.
    """
    if read_options.columns.get("text") != "" and not (directory / "text").exists():
        raise UserError(f"{directory}: has wav.scp but no `text`. Add `UTTERANCE words...` lines.")
    recordings = yield from _read_kaldi_table(directory / "wav.scp", read_options)
    transcripts = yield from _read_kaldi_table(directory / "text", read_options)
    segments = yield from _read_kaldi_table(directory / "segments", read_options)
    speakers = yield from _read_kaldi_table(directory / "utt2spk", read_options)
    genders = yield from _read_kaldi_table(directory / "spk2gender", read_options)
    languages = yield from _read_kaldi_table(directory / "utt2lang", read_options)
    resolve_audio_path = AudioPathResolver(directory, read_options)
    if segments:
        _report_unused_recordings(directory, recordings, segments, read_options)
    utterance_table = segments or recordings
    utterance_table_name = "segments" if segments else "wav.scp"
    for utterance_id in sorted(transcripts.keys() | utterance_table.keys()):
        if utterance_id in transcripts:
            line_number, text = transcripts[utterance_id]
            location = f"{directory}/text:{line_number}"
        else:
            line_number, _ = utterance_table[utterance_id]
            location = f"{directory}/{utterance_table_name}:{line_number}"
            text = None

        if utterance_id in segments:
            line_number, segment_value = segments[utterance_id]
            try:
                segment = _parse_segment(segment_value)
            except ValueError as error:
                yield ParseError(f"{directory}/segments:{line_number}", str(error))
                continue
        else:
            segment = _Segment(utterance_id)

        audio: str | AudioCommand = ""
        if utterance_id in utterance_table and segment.recording_id in recordings:
            line_number, audio_value = recordings[segment.recording_id]
            try:
                audio = _resolve_audio(audio_value, directory, resolve_audio_path)
            except ValueError as error:
                yield ParseError(f"{directory}/wav.scp:{line_number}", str(error))
                continue

        _, speaker_id = speakers.get(utterance_id, (0, utterance_id))
        custom_fields = {}
        if speaker_id in genders:
            custom_fields["gender"] = genders[speaker_id][1]
        if utterance_id in languages:
            custom_fields["language"] = languages[utterance_id][1]
        # Kaldi uses the utterance id as the speaker id if the speaker is unknown.
        speaker = None if speaker_id in ("", utterance_id) else speaker_id
        yield Clip(
            location,
            audio,
            text,
            utterance_id,
            speaker,
            split,
            segment.start,
            segment.end,
            segment.channel,
            custom_fields,
        )
