"""Lhotse cut manifests, read and written as plain JSON lines.

Importing Lhotse imports torch, and its objects are slow to construct, so it is used only where its logic is required.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from khumbu.audio.io import Samples, read_audio
from khumbu.audio.reader import MAX_SAMPLE_RATE, mix_channels
from khumbu.base.errors import UserError
from khumbu.base.files import open_atomic, read_numbered_lines
from khumbu.base.hashing import compute_value_hash
from khumbu.corpus.clips import MAX_RECORDING_SECONDS

MALFORMED_CUT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError, OSError)
"""The exceptions that can be raised when JSON with the wrong structure is accessed as a cut."""
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)


@dataclass(frozen=True, slots=True)
class Cut:
    """One utterance: a serialized Lhotse cut with at most one supervision. A MultiCut's channels are mixed to mono."""

    data: dict[str, Any]

    @classmethod
    def from_file(
        cls,
        cut_id: str,
        path: str | Path,
        shape: tuple[int, int, int],
        text: str | None,
        speaker: str | None,
        custom_fields: Mapping[str, str] | None = None,
    ) -> "Cut":
        """Return a cut that spans the complete audio file at `path`.

        `shape` is (sample count, sample rate in Hz, channel count). If `text` is None, the cut has no supervision.
        """
        sample_count, sample_rate, channel_count = shape
        duration = sample_count / sample_rate
        channels = list(range(channel_count))
        is_multichannel = channel_count > 1
        span = {"id": cut_id, "start": 0, "duration": duration, "channel": channels if is_multichannel else 0}
        recording = {
            "id": cut_id,
            "sources": [{"type": "file", "channels": channels, "source": str(path)}],
            "sampling_rate": sample_rate,
            "num_samples": sample_count,
            "duration": duration,
            "channel_ids": channels,
        }
        supervision = {**span, "recording_id": cut_id, "text": text}
        if speaker:
            supervision["speaker"] = speaker
        if custom_fields:
            supervision["custom"] = custom_fields
        supervisions = [] if text is None else [supervision]
        cut_type = "MultiCut" if is_multichannel else "MonoCut"
        return cls({**span, "supervisions": supervisions, "recording": recording, "type": cut_type})

    def extract_segment(self, start: float, end: float, channel: int | None = None) -> "Cut":
        """Return the segment from `start` to `end` seconds, rounded to samples, of a cut that spans a complete file.

        All segments of one file get the same recording id. If `channel` is None, the channels are unchanged.
        """
        recording = self.data["recording"]
        sample_rate = recording["sampling_rate"]
        recording_id = f"{Path(str(self.audio_path)).stem}-{compute_value_hash(self.audio_path)[:8]}"
        start_sample = round(start * sample_rate)
        end_sample = round(end * sample_rate)
        span = {
            "duration": (end_sample - start_sample) / sample_rate,
            "channel": self.data["channel"] if channel is None else channel,
        }
        supervisions = [
            {**supervision, **span, "recording_id": recording_id} for supervision in self.data["supervisions"]
        ]
        segment_fields = {
            "start": start_sample / sample_rate,
            "supervisions": supervisions,
            "recording": {**recording, "id": recording_id},
            "type": self.data["type"] if channel is None else "MonoCut",
        }
        return Cut({**self.data, **span, **segment_fields})

    @property
    def id(self) -> str:
        return str(self.data["id"])

    @property
    def duration(self) -> float:
        """The duration in seconds."""
        return float(self.data["duration"])

    @property
    def text(self) -> str:
        return " ".join(supervision.get("text") or "" for supervision in self.data["supervisions"])

    @property
    def speaker(self) -> str | None:
        speaker = self.data["supervisions"][0].get("speaker") if self.data["supervisions"] else None
        return None if speaker is None else str(speaker)

    @property
    def features(self) -> dict[str, Any] | None:
        return self.data.get("features")

    @property
    def manifest_line(self) -> str:
        """The cut as one line of JSON, with a trailing newline."""
        return _JSON_ENCODER.encode(self.data) + "\n"

    @property
    def channels(self) -> list[int]:
        channel = self.data.get("channel", 0)
        return channel if isinstance(channel, list) else [channel]

    @property
    def audio_path(self) -> str | None:
        """The path of the audio file, or None unless the recording is a single file without transforms."""
        recording = self.data.get("recording")
        if not recording or recording.get("transforms") or len(recording["sources"]) > 1:
            return None
        source = recording["sources"][0]
        return source["source"] if source["type"] == "file" else None

    @property
    def file_channels(self) -> list[int]:
        """The index of each of the cut's channels within the audio file."""
        return [self.data["recording"]["sources"][0]["channels"].index(channel) for channel in self.channels]

    def to_lhotse(self) -> Any:
        """Return the equivalent `lhotse.MonoCut` or `lhotse.MultiCut`."""
        import lhotse

        # `from_dict` mutates its argument.
        return getattr(lhotse, self.data["type"]).from_dict(deepcopy(self.data))

    def load_audio(self) -> tuple[Samples, int]:
        """Return the mono samples, of shape (sample_count,), and the sample rate in Hz. Commands are never run."""
        if self.audio_path:
            return read_audio(Path(self.audio_path), self.data["start"], self.duration, self.file_channels)
        recording = self.data.get("recording")
        if recording is None:
            raise UserError(f'Cut "{self.id}" has no recording. Use manifests that include their recordings.')
        unsupported_types = {source["type"] for source in recording["sources"]} - {"file"}
        if unsupported_types:
            raise UserError(
                f'Cut "{self.id}" takes its audio from a {min(unsupported_types)}. Write it to a file first; '
                "`khumbu data import --allow-commands` does that for commands that you trust."
            )
        return mix_channels(self.to_lhotse().load_audio().T), recording["sampling_rate"]


@lru_cache(maxsize=4096)
def _find_base_directory(
    relative_directory: str, manifest_directory: Path, record_target: Callable[[Path], None] | None
) -> Path:
    """Return the nearest of `manifest_directory` and its ancestors that contains `relative_directory`.

    The fallback is the current working directory.
    """
    for directory in manifest_directory, *manifest_directory.parents:
        if record_target:
            record_target(directory / relative_directory)
        if (directory / relative_directory).is_dir():
            return directory
    return Path.cwd()


def make_paths_absolute(
    data: dict[str, Any], manifest_directory: Path, record_target: Callable[[Path], None] | None = None
) -> None:
    """Make the audio and feature paths of the serialized cut `data` absolute, in place.

    Paths are relative to the working directory of the recipe that wrote them, which is searched for from
    `manifest_directory` upwards. `record_target` is called with each candidate directory.
    """

    def resolve_path(path: str) -> str:
        if path.startswith("/"):
            return path
        return str(_find_base_directory(path.rpartition("/")[0], manifest_directory, record_target) / path)

    for source in data.get("recording", {}).get("sources", ()):
        if source["type"] == "file":
            source["source"] = resolve_path(source["source"])
    if "features" in data:
        data["features"]["storage_path"] = resolve_path(data["features"]["storage_path"])


def parse_manifest_line(line: str) -> Any:
    """Parse one line of JSON. Raise ValueError if it is malformed or contains an unpaired surrogate."""
    data = json.loads(line)
    if "\\ud" in line:  # An unpaired surrogate is valid JSON, but cannot be encoded as UTF-8.
        _JSON_ENCODER.encode(data).encode()
    return data


def validate_cut_fields(cut: Cut) -> None:
    """Raise one of MALFORMED_CUT_ERRORS if a field that khumbu reads is missing, or has an invalid type or value."""
    data = cut.data
    if not (
        data["id"] and 0 <= data["start"] < MAX_RECORDING_SECONDS and 0 <= data["duration"] < MAX_RECORDING_SECONDS
    ):
        raise ValueError("its id is empty, or its start or duration is out of range")
    for supervision in data["supervisions"]:
        has_valid_text = isinstance(supervision.get("text"), str | None)
        if not has_valid_text or not isinstance(supervision.get("custom"), dict | None):
            raise ValueError("its text or its custom fields have the wrong type")
    if cut.audio_path is not None and not (isinstance(cut.audio_path, str) and cut.file_channels):
        raise ValueError("it specifies no audio file or no channel")
    recording = data.get("recording")
    if recording is not None and not 0 < recording["sampling_rate"] <= MAX_SAMPLE_RATE:
        raise ValueError(f"its sampling_rate of {recording['sampling_rate']} Hz is out of range")


def read_cuts(path: Path, resolve_paths: bool = True) -> Iterator[Cut]:
    """Yield the cuts of the manifest at `path`. If `resolve_paths` is true, their paths are made absolute."""
    manifest_directory = path.absolute().parent
    for line_number, line in read_numbered_lines(path):
        try:
            data = parse_manifest_line(line)
            if data["type"] not in ("MonoCut", "MultiCut") or len(data["supervisions"]) > 1:
                raise UserError(
                    f'{path}:{line_number}: cut "{data["id"]}" is not a MonoCut with one transcript. '
                    "Convert the manifest with `khumbu data import`."
                )
            if resolve_paths:
                make_paths_absolute(data, manifest_directory)
            cut = Cut(data)
            validate_cut_fields(cut)
        except MALFORMED_CUT_ERRORS as error:
            raise UserError(
                f"{path}:{line_number}: is not a Lhotse cut ({error!r}). Specify a cuts.jsonl.gz file."
            ) from error
        yield cut


def write_cuts(path: Path, cuts: Iterable[Cut]) -> None:
    """Write `cuts` atomically to the manifest at `path`."""
    with open_atomic(path) as file:
        file.writelines(cut.manifest_line for cut in cuts)


def get_manifest_path(directory: Path, split: str) -> Path:
    """Return `directory/cuts_SPLIT.jsonl.gz`."""
    return directory / f"cuts_{split}.jsonl.gz"


def find_manifest(directory: Path, part: str) -> Path:
    """Return the cut manifest of the corpus part `part` in `directory`, under any of icefall's naming conventions."""
    for pattern in (f"cuts_{part}", f"*_cuts_{part}", f"{part}_cuts"):
        paths = sorted(directory.glob(pattern + ".jsonl.gz")) + sorted(directory.glob(pattern + ".jsonl"))
        if len(paths) > 1:
            raise UserError(f'{directory}: both {paths[0].name} and {paths[1].name} match "{part}". Remove one.')
        if paths:
            return paths[0]
    raise UserError(
        f'{directory}: has no cuts for "{part}", such as cuts_{part}.jsonl.gz. '
        "List its parts in corpus.train, corpus.dev and corpus.test."
    )


def select_shard(iterate_cuts: Callable[[], Iterable[Cut]], shard_index: int, shard_count: int) -> Iterator[Cut]:
    """Yield shard `shard_index` (one-based) of `shard_count` contiguous shards of approximately equal duration.

    `iterate_cuts` is called twice. A cut belongs to the shard that contains its midpoint.
    """
    total_seconds = sum(cut.duration for cut in iterate_cuts()) or 1
    preceding_seconds = 0.0
    for cut in iterate_cuts():
        midpoint_seconds = preceding_seconds + cut.duration / 2
        cut_shard_index = 1 + min(shard_count - 1, int(midpoint_seconds / total_seconds * shard_count))
        if cut_shard_index > shard_index:
            return
        if cut_shard_index == shard_index:
            yield cut
        preceding_seconds += cut.duration
