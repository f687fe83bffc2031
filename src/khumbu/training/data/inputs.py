"""The types of encoder input in training: fbank features, waveform samples, and cached frozen-layer outputs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.features.store import StoredFeatures
from khumbu.features.waveform import PRETRAINED_SAMPLE_RATE, WaveformInput
from khumbu.models.pretrained.front_ends import HOP_LENGTH


class FrozenLayerOutput(NamedTuple):
    """A reference to the cached output of a pretrained encoder's frozen layers for one utterance."""

    stored_features: StoredFeatures
    frame_count: int
    """The utterance's length in fbank frames, which differs from the length of the cached output."""

    def load(self) -> NDArray[np.float32]:
        """Read the `(frames, dim)` output from the cache."""
        return self.stored_features.load()


EncoderInput = StoredFeatures | WaveformInput | FrozenLayerOutput
INPUT_STEPS_PER_SECOND = {
    StoredFeatures: 1 / FRAME_SHIFT_SECONDS,
    WaveformInput: PRETRAINED_SAMPLE_RATE,
    FrozenLayerOutput: PRETRAINED_SAMPLE_RATE / HOP_LENGTH,
}
"""The number of time steps (frames or samples) in one second of each input type."""
