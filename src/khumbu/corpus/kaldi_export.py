"""Export of cuts as a Kaldi data directory."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import soundfile

from khumbu.audio.io import write_audio
from khumbu.base.errors import UserError
from khumbu.base.files import replace_atomically, write_text
from khumbu.base.progress import track_progress
from khumbu.corpus.cuts import Cut


class _KaldiUtterance(NamedTuple):
    """One exported utterance. Times are in seconds, and the field order determines the sort order."""

    id: str
    speaker: str
    text: str
    audio_path: str
    start: float
    duration: float
    recording_duration: float


def _can_reference_audio_file(cut: Cut, any_format: bool) -> bool:
    """Return whether wav.scp can refer to the cut's original audio file.

    Kaldi requires mono 16-bit WAV, and interprets a path that contains "|" as a command.
    """
    path = cut.audio_path
    if path is None or len(cut.data["recording"]["channel_ids"]) > 1 or set(path) & set("|\r\n"):
        return False
    return any_format or (path.lower().endswith(".wav") and soundfile.info(path).subtype == "PCM_16")


def _write_pcm16_audio(cut: Cut, path: Path) -> None:
    samples, sample_rate = cut.load_audio()
    write_audio(path, (samples * 32768).round().clip(-32768, 32767).astype("i2"), sample_rate)


def _build_tables(utterances: list[_KaldiUtterance]) -> dict[str, dict[str, object]]:
    """Return the entries of each Kaldi table, by file name."""
    # Kaldi requires that sorting by id also sorts by speaker. Python's string order is that of the C locale.
    speakers = [utterance.speaker for utterance in sorted(utterances)]
    if speakers != sorted(speakers):
        utterances = [utterance._replace(id=f"{utterance.speaker}#{utterance.id}") for utterance in utterances]
    has_segments = any(utterance.duration != utterance.recording_duration for utterance in utterances)
    tables: dict[str, dict[str, object]] = defaultdict(dict)
    recording_ids: dict[str, str] = {}
    ids_by_speaker = defaultdict(list)
    for utterance in sorted(utterances):
        if has_segments:
            recording_id = recording_ids.setdefault(utterance.audio_path, f"recording{len(recording_ids):08d}")
        else:
            recording_id = utterance.id
        tables["wav.scp"][recording_id] = utterance.audio_path
        tables["reco2dur"][recording_id] = utterance.recording_duration
        tables["text"][utterance.id] = utterance.text
        tables["utt2spk"][utterance.id] = utterance.speaker
        tables["utt2dur"][utterance.id] = utterance.duration
        ids_by_speaker[utterance.speaker].append(utterance.id)
        if has_segments:
            end = utterance.start + utterance.duration
            tables["segments"][utterance.id] = f"{recording_id} {utterance.start:.6f} {end:.6f}"
    tables["spk2utt"] = {speaker: " ".join(utterance_ids) for speaker, utterance_ids in ids_by_speaker.items()}
    return tables


def write_kaldi_directory(cuts: Iterable[Cut], output_directory: Path, any_format: bool = False) -> None:
    """Write `cuts` as a Kaldi data directory. `output_directory` must be empty or must not exist.

    Audio that Kaldi cannot read is converted to 16-bit WAV in `output_directory/wav`. If `any_format` is true, mono
    files are referenced in any format. Ids are prefixed with `SPEAKER#` if Kaldi's sort order requires it.
    """
    if output_directory.exists() and any(output_directory.iterdir()):
        raise UserError(f"{output_directory}: exists, and is never overwritten. Specify a new directory.")
    output_directory = output_directory.absolute()
    utterances = []
    with replace_atomically(output_directory) as temporary_directory:
        wav_directory = temporary_directory / "wav"
        wav_directory.mkdir(parents=True)
        for cut_index, cut in enumerate(track_progress(cuts, "Writing")):
            if _can_reference_audio_file(cut, any_format):
                audio_path = str(cut.audio_path)
                start = cut.data["start"]
                recording_duration = cut.data["recording"]["duration"]
            else:
                file_name = f"{cut_index:08d}.wav"
                _write_pcm16_audio(cut, wav_directory / file_name)
                audio_path = str(output_directory / "wav" / file_name)
                start = 0
                recording_duration = cut.duration
            speaker = "_".join((cut.speaker or cut.id).split())
            utterance = _KaldiUtterance(cut.id, speaker, cut.text, audio_path, start, cut.duration, recording_duration)
            utterances.append(utterance)
        if not any(wav_directory.iterdir()):
            wav_directory.rmdir()
        for file_name, table in _build_tables(utterances).items():
            content = "".join(f"{key} {table[key]}".rstrip() + "\n" for key in sorted(table))
            write_text(temporary_directory / file_name, content)
