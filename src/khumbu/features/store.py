"""Feature storage: one file per shard, with the little-endian float16 frames of all utterances concatenated.

Loading an utterance is a single positioned read, without decompression. Lhotse can read this format after
`register_with_lhotse` has been called. Features in Lhotse's formats are read through Lhotse.
"""

from functools import cache, lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from khumbu.base.errors import UserError
from khumbu.corpus.cuts import Cut

STORAGE_TYPE = "khumbu_float16"
_DTYPE = np.dtype("<f2")
_LHOTSE_STORAGE_TYPES = (
    "lilcom_chunky", "lilcom_files", "numpy_files", "numpy_hdf5", "lilcom_hdf5", "chunked_lilcom_hdf5",
)  # fmt: skip
"""Lhotse's storage types that are local files. The others are rejected, since they can run commands or fetch URLs."""


def append_features(file: IO[bytes], features: NDArray[Any]) -> str:
    """Write `(frame_count, bin_count)` `features`, and return their storage key `byte_offset,frame_count,bin_count`."""
    storage_key = f"{file.tell()},{features.shape[0]},{features.shape[1]}"
    file.write(features.astype(_DTYPE, copy=False).tobytes())
    return storage_key


class _Float16Reader:
    """Implements Lhotse's `FeaturesReader` interface for STORAGE_TYPE."""

    name = STORAGE_TYPE

    def __init__(self, storage_path: str) -> None:
        self._path = storage_path

    def read(self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None) -> NDArray[Any]:
        """Return frames `left_offset_frames` to `right_offset_frames` of `key`, as `(frame_count, bin_count)`."""
        byte_offset, stored_frame_count, bin_count = map(int, key.split(","))
        end_frame = min(stored_frame_count, right_offset_frames or stored_frame_count)
        frame_count = end_frame - left_offset_frames
        byte_offset += left_offset_frames * bin_count * _DTYPE.itemsize
        values = np.fromfile(self._path, _DTYPE, frame_count * bin_count, offset=byte_offset)
        return values.reshape(frame_count, bin_count).astype(np.float32)


@cache
def register_with_lhotse() -> None:
    """Register STORAGE_TYPE with Lhotse, so that `cut.load_features()` works for the manifests in `data/fbank`."""
    from lhotse.features.io import register_reader

    register_reader(_Float16Reader)


@lru_cache(maxsize=256)
def _get_feature_reader(storage_type: str, path: str) -> Any:
    if storage_type == STORAGE_TYPE:
        return _Float16Reader(path)
    if storage_type not in _LHOTSE_STORAGE_TYPES:
        raise UserError(
            f'{path}: storage_type "{storage_type}" is not supported. Remove the features from the manifest.'
        )
    from lhotse.features.io import get_reader

    return get_reader(storage_type)(path)


class StoredFeatures(NamedTuple):
    """The storage location and frame range of a cut's features."""

    storage_type: str
    path: str
    storage_key: str
    start_frame: int
    frame_count: int

    @classmethod
    def from_cut(cls, cut: Cut) -> "StoredFeatures":
        """Return the location of the frames of `cut`, which may be a subrange of the stored feature matrix."""
        metadata = cut.data["features"]
        frame_shift = metadata["frame_shift"]
        start_frame = round((cut.data["start"] - metadata["start"]) / frame_shift)
        frame_count = metadata["num_frames"] - start_frame
        covers_all_frames = abs(cut.duration - metadata["duration"]) < frame_shift
        if not covers_all_frames:
            frame_count = min(frame_count, round(cut.duration / frame_shift))
        return cls(
            metadata["storage_type"], metadata["storage_path"], metadata["storage_key"], start_frame, frame_count
        )

    def load(self) -> NDArray[np.float32]:
        """Read the features, of shape `(frame_count, bin_count)`."""
        try:
            reader = _get_feature_reader(self.storage_type, self.path)
            features = reader.read(self.storage_key, self.start_frame, self.start_frame + self.frame_count)
        except (OSError, ValueError) as error:
            raise UserError(f"{self.path}: cannot read features ({error}). Compute them again.") from error
        return np.asarray(features, np.float32)
