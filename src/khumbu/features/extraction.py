"""Feature extraction for cuts: computes fbank features, stores them and adds their location to each cut."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from khumbu.audio.io import Samples, resample_audio
from khumbu.base.batching import batch_in_order
from khumbu.base.errors import UserError
from khumbu.base.files import open_atomic
from khumbu.corpus.cuts import Cut
from khumbu.features.fbank import FRAME_SHIFT_SECONDS, Fbank
from khumbu.features.store import STORAGE_TYPE, StoredFeatures, append_features

BATCH_SECONDS_BY_DEVICE = {"cpu": 5, "cuda": 600}
"""Seconds of audio per batch, by device type. A CPU is fastest with batches that fit in its cache."""
_KALDI_FBANK_TYPES = ("kaldi-fbank", "kaldifeat-fbank", "fbank")
"""Lhotse's extractors whose output equals that of `Fbank`. Its Whisper and librosa extractors use other scales."""
_MAX_MISSING_SECONDS = 0.1
"""A cut is excluded if its decoded audio is shorter than its duration by more than this."""


@dataclass
class ExtractionSummary:
    """Statistics that `extract_features` accumulates. The field names are keys of the stored shard summaries."""

    kept: int = 0
    """The number of input cuts that have features, not counting speed-perturbed copies."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each excluded cut, by cut id."""
    checksum: int = 0
    """The sum of the cuts' audio CRC-32 values, which depends neither on the sharding nor on the extractor."""


class _LoadedCut(NamedTuple):
    cut: Cut
    samples: Samples | None
    """The audio at the feature sample rate, or None if the cut has precomputed features."""


def _perturb_speed(cut: Cut, speed_factor: float) -> Cut:
    if speed_factor == 1:
        return cut
    return Cut(cut.to_lhotse().perturb_speed(speed_factor).to_dict())


def _validate_precomputed_features(cut: Cut, fbank: Fbank) -> None:
    """Raise UserError unless the stored features of `cut` exist and match the configuration of `fbank`."""
    metadata = cut.data["features"]
    actual_format = metadata["num_features"], metadata["frame_shift"], metadata["sampling_rate"]
    expected_format = fbank.config.bins, FRAME_SHIFT_SECONDS, fbank.config.sample_rate
    if actual_format != expected_format or metadata["type"] not in _KALDI_FBANK_TYPES:
        raise UserError(
            f'Cut "{cut.id}" has precomputed {metadata["type"]} features with (bins, frame shift, sample rate) '
            f"{actual_format}, but the config requires Kaldi fbank features with {expected_format}. "
            "Change `features` in the config, or use manifests without features."
        )
    if not Path(metadata["storage_path"]).exists():
        raise UserError(f'{metadata["storage_path"]}: the features of "{cut.id}" are missing. Restore them.')


def _load_cuts(
    cuts: Iterable[Cut], fbank: Fbank, speed_factors: Sequence[float], summary: ExtractionSummary
) -> Iterator[_LoadedCut]:
    """Yield each cut with its audio once per speed factor, or once without audio if it has precomputed features."""
    for cut in cuts:
        if cut.features:
            _validate_precomputed_features(cut, fbank)
            storage_key = StoredFeatures.from_cut(cut).storage_key
            summary.checksum += zlib.crc32(f"{cut.id} {storage_key}".encode())
            summary.kept += 1
            yield _LoadedCut(cut, None)
            continue
        try:
            samples, sample_rate = cut.load_audio()
        except UserError as error:
            summary.left_out[cut.id] = str(error)
            continue
        decoded_seconds = len(samples) / sample_rate
        if decoded_seconds < cut.duration - _MAX_MISSING_SECONDS:
            summary.left_out[cut.id] = f"its audio ends after {decoded_seconds:.2f} s of {cut.duration:.2f} s."
            continue
        id_checksum = zlib.crc32(cut.id.encode())
        summary.checksum += zlib.crc32(samples.tobytes(), id_checksum)
        summary.kept += 1
        for speed_factor in speed_factors:
            perturbed_cut = _perturb_speed(cut, speed_factor)
            perturbed_samples = resample_audio(samples, sample_rate * speed_factor, fbank.config.sample_rate)
            yield _LoadedCut(perturbed_cut, perturbed_samples)


def _build_feature_metadata(
    cut: Cut, fbank: Fbank, frame_count: int, storage_path: str, storage_key: str
) -> dict[str, Any]:
    """Return the `features` entry of a Lhotse cut."""
    return {
        "type": "kaldi-fbank",
        "num_frames": frame_count,
        "num_features": fbank.config.bins,
        "frame_shift": FRAME_SHIFT_SECONDS,
        "sampling_rate": fbank.config.sample_rate,
        "start": cut.data["start"],
        "duration": cut.duration,
        "storage_type": STORAGE_TYPE,
        "storage_path": storage_path,
        "storage_key": storage_key,
        "channels": cut.data["channel"],
    }


def extract_features(
    cuts: Iterable[Cut],
    fbank: Fbank,
    output_path: Path,
    storage_path: str,
    summary: ExtractionSummary,
    speed_factors: Sequence[float] = (1,),
) -> Iterator[Cut]:
    """Write the features of `cuts` at each of `speed_factors` to `output_path`, and yield cuts that reference them.

    `storage_path` is the path of that file as the yielded cuts record it. A cut with precomputed features is yielded
    unchanged. `summary` is updated in place, and lists the cuts that are excluded for unreadable or truncated audio.
    """
    batch_seconds = BATCH_SECONDS_BY_DEVICE[fbank.device.type]
    with open_atomic(output_path, "wb") as file:
        loaded_cuts = _load_cuts(cuts, fbank, speed_factors, summary)
        for batch in batch_in_order(loaded_cuts, lambda loaded_cut: loaded_cut.cut.duration, batch_seconds):
            batch_features = iter(fbank([samples for _, samples in batch if samples is not None]))
            for cut, samples in batch:
                if samples is None:
                    yield cut
                    continue
                features = next(batch_features).half().cpu().numpy()
                storage_key = append_features(file, features)
                metadata = _build_feature_metadata(cut, fbank, len(features), storage_path, storage_key)
                yield Cut({**cut.data, "features": metadata})
