"""Readers for the directory layouts of the corpora that have a recipe."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.base.files import read_numbered_lines
from khumbu.corpus.clips import Clip
from khumbu.text.transcripts import read_transcripts


def _read_librispeech_part(root: Path, part: str) -> Iterator[Clip]:
    """Yield the clips of `PART/SPEAKER/CHAPTER/*.trans.txt`, each with `ID.flac` in the same directory.

    The speaker is the prefix of the utterance id before the first hyphen.
    """
    part_directory = root / "LibriSpeech" / part if (root / "LibriSpeech").is_dir() else root / part
    for transcript_path in sorted(part_directory.glob("*/*/*.trans.txt")):
        for utterance_id, text in read_transcripts(transcript_path).items():
            audio_path = f"{transcript_path.parent}/{utterance_id}.flac"
            speaker = utterance_id.partition("-")[0]
            yield Clip(str(transcript_path), audio_path, text, utterance_id, speaker, part)


def _read_an4_part(root: Path, part: str) -> Iterator[Clip]:
    """Yield the clips of `etc/an4_PART.transcription`, whose audio paths are listed in `etc/an4_PART.fileids`."""
    file_ids_path = root / f"etc/an4_{part}.fileids"
    transcript_path = root / f"etc/an4_{part}.transcription"
    if not file_ids_path.exists():
        return
    base_paths = {Path(line).name.lower(): root / "wav" / line for _, line in read_numbered_lines(file_ids_path)}
    for line_number, line in read_numbered_lines(transcript_path):
        location = f"{transcript_path}:{line_number}"
        match = re.fullmatch(r"(?:<s>)?(?P<text>.*?)(?:</s>)?\s*\((?P<id>\S+)\)", line)
        if match is None or match["id"].lower() not in base_paths:
            raise UserError(f"{location}: expected `WORDS (ID)`, with an id from {file_ids_path.name}.")
        base_path = base_paths[match["id"].lower()]
        candidate_paths = [base_path.with_name(base_path.name + suffix) for suffix in (".wav", ".flac", ".sph")]
        audio_path = next(filter(Path.exists, candidate_paths), candidate_paths[0])
        yield Clip(location, str(audio_path), match["text"].strip(), base_path.name, base_path.parent.name, part)


def _read_noise_part(root: Path, part: str) -> Iterator[Clip]:
    """Yield a clip with an empty transcript for each WAV file under `root/part`, as in MUSAN."""
    for path in sorted((root / part).rglob("*.wav")):
        yield Clip(str(path), str(path), "", path.stem, split=part)


LAYOUT_READERS: dict[str, Callable[[Path, str], Iterator[Clip]]] = {
    "librispeech": _read_librispeech_part,
    "an4": _read_an4_part,
    "noise": _read_noise_part,
}


def list_clips(layout: str, root: Path, part: str) -> list[Clip]:
    """Return the clips of `part` of the corpus at `root`. `layout` is a key of LAYOUT_READERS."""
    clips = list(LAYOUT_READERS[layout](root.absolute(), part))
    if not clips:
        raise UserError(
            f'{root}: contains no part "{part}" in the {layout} layout. '
            "Set --corpus-dir to the root directory of the extracted corpus."
        )
    return clips
