"""Concatenation of short clips into one long recording in which each clip's start time is known."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from khumbu.audio.io import Samples, resample_audio
from khumbu.corpus.cuts import read_cuts

SAMPLE_RATE = 16000


class TranscribedClips(NamedTuple):
    """Waveforms of shape (sample_count,) at SAMPLE_RATE, and one reference transcript for each."""

    clips: list[Samples]
    texts: list[str]


@dataclass
class ConcatenatedRecording:
    """A recording of clips separated by pauses.

    `samples` has shape (sample_count,) at SAMPLE_RATE. `clips`, `texts` and `start_times` (in seconds) have one entry
    per clip, in the order of the recording.
    """

    clips: list[Samples]
    texts: list[str]
    start_times: list[float]
    samples: Samples

    @classmethod
    def from_clips(
        cls, clips: Sequence[Samples], texts: Sequence[str], noise_level: float = 0
    ) -> "ConcatenatedRecording":
        """Shuffle and concatenate `clips`, inserting a pause before each.

        Pause durations are log-uniform from 0.2 to 3 s. A pause is white noise with standard deviation `noise_level`.
        """
        rng = np.random.default_rng(0)
        clip_indices = rng.permutation(len(clips))
        segments: list[Samples] = []
        for clip_index in clip_indices:
            pause_sample_count = round(SAMPLE_RATE * 0.2 * 15 ** rng.random())
            pause = rng.normal(0, noise_level, pause_sample_count).astype("f4")
            segments += [pause, clips[clip_index]]
        segment_end_samples = np.cumsum([len(segment) for segment in segments])
        start_times = segment_end_samples[::2] / SAMPLE_RATE
        return cls(
            clips=segments[1::2],
            texts=[texts[clip_index] for clip_index in clip_indices],
            start_times=start_times.tolist(),
            samples=np.concatenate(segments),
        )

    def write_looped_audio(self, path: Path, min_seconds: float) -> str:
        """Write the recording to `path`, repeated to last at least `min_seconds`, and return the file's transcript."""
        with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1) as file:
            for repeat_count in count(1):
                file.write(self.samples)
                if repeat_count * len(self.samples) >= min_seconds * SAMPLE_RATE:
                    break
        return " ".join(self.texts * repeat_count)


def read_clips(manifest_path: Path) -> TranscribedClips:
    """Return the audio, resampled to SAMPLE_RATE, and the transcripts of the cuts in `manifest_path`."""
    cuts = list(read_cuts(manifest_path))
    clips = [resample_audio(*cut.load_audio(), SAMPLE_RATE) for cut in cuts]
    return TranscribedClips(clips, [cut.text for cut in cuts])
