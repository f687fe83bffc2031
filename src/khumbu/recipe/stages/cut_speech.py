"""Model input for a cut in stages 7 and 9, segmented in the same way as `transcribe` segments audio."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from khumbu.audio.io import Samples
from khumbu.audio.segmentation import OVERLAP_SECONDS
from khumbu.base.errors import UserError
from khumbu.corpus.cuts import Cut
from khumbu.features.store import StoredFeatures
from khumbu.inference.recognizer import Recognizer


class CutSpeech(NamedTuple):
    """A cut with the speech segments that the recognizer finds in its audio."""

    cut: Cut
    samples: Samples | None
    """`(samples,)`: all segments, concatenated. None for a cut with precomputed features and no readable audio."""
    start_seconds: float
    end_seconds: float
    """The start and end of the first segment, relative to the start of the cut."""
    segment_count: int

    @classmethod
    def load(cls, cut: Cut, recognizer: Recognizer) -> "CutSpeech":
        """Read and segment the cut's audio. If it is unreadable, an fbank encoder uses the stored features instead."""
        try:
            segments = list(recognizer.segment_audio(cut))
        except UserError:
            if recognizer.loaded_model.model.encoder.input_type != "fbank":
                raise
            return cls(cut, None, 0, cut.duration, 1)
        if not segments:
            return cls(cut, np.zeros(0, np.float32), 0, 0, 0)
        overlap_sample_count = OVERLAP_SECONDS * recognizer.sample_rate
        waveforms = [
            segment.samples[overlap_sample_count:] if segment.overlaps_previous else segment.samples
            for segment in segments
        ]
        start_seconds = segments[0].start
        end_seconds = start_seconds + len(segments[0].samples) / recognizer.sample_rate
        return cls(cut, np.concatenate(waveforms), start_seconds, end_seconds, len(segments))

    def compute_encoder_input(self, recognizer: Recognizer) -> Tensor:
        """Return `(frames, bins)` features, or `(samples,)` for an encoder that takes the waveform."""
        if self.samples is None:
            return torch.from_numpy(StoredFeatures.from_cut(self.cut).load())
        return recognizer.compute_encoder_inputs([self.samples])[0]
