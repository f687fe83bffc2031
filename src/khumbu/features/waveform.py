"""Raw waveforms as encoder input, for pretrained encoders that do not use fbank features."""

from pathlib import Path
from typing import Any, NamedTuple

from khumbu.audio.io import Samples, read_audio, resample_audio
from khumbu.corpus.cuts import Cut

PRETRAINED_SAMPLE_RATE = 16000


class WaveformInput(NamedTuple):
    """A reference to a cut's audio, which is loaded on demand."""

    cut: dict[str, Any]
    """The cut's manifest entry."""
    frame_count: int
    """The duration in fbank frames, by which utterances are batched."""

    def load(self) -> Samples:
        """Return the `(sample_count,)` audio at PRETRAINED_SAMPLE_RATE, with the cut's transforms applied."""
        cut = Cut(self.cut)
        recording = self.cut.get("recording", {})
        transforms = recording.get("transforms") or []
        untransformed_cut = cut
        if recording:
            untransformed_cut = Cut({**self.cut, "recording": {**recording, "transforms": None}})
        audio_path = untransformed_cut.audio_path
        if audio_path and len(transforms) == 1 and transforms[0]["name"] == "Speed":
            # Perturb the speed by resampling, as feature extraction (stage 2) does.
            speed_factor = transforms[0]["kwargs"]["factor"]
            start = speed_factor * self.cut["start"]
            duration = speed_factor * cut.duration
            samples, sample_rate = read_audio(Path(audio_path), start, duration, untransformed_cut.file_channels)
            return resample_audio(samples, sample_rate * speed_factor, PRETRAINED_SAMPLE_RATE)
        samples, sample_rate = cut.load_audio()
        return resample_audio(samples, sample_rate, PRETRAINED_SAMPLE_RATE)
