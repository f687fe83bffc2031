"""Speaker-disjoint "tuning" and "evaluation" splits of LibriSpeech dev-clean-2, with cached wav2vec 2.0 outputs.

Run this script to populate the cache, which requires a slow fp32 forward pass over both splits.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from harness import CACHE_DIRECTORY, SHARED_DATA_DIRECTORY

MODEL_NAME = "facebook/wav2vec2-base-960h"
FRAME_SHIFT_SECONDS = 0.02
TUNING_STRIDE = 3
"""The tuning split keeps every third utterance of its speakers, because tuning the baseline decoders is slow."""

SplitName = Literal["tuning", "evaluation"]
SPLIT_NAMES: tuple[SplitName, ...] = ("tuning", "evaluation")


class Utterance(NamedTuple):
    """An audio file and its reference transcript."""

    audio_path: Path
    text: str


@dataclass
class DevSplit:
    """Each utterance's reference transcript and CTC log-probabilities of shape (frame_count, vocabulary_size)."""

    texts: list[str]
    log_probs: list[np.ndarray]

    @property
    def audio_seconds(self) -> float:
        return FRAME_SHIFT_SECONDS * sum(map(len, self.log_probs))


def list_utterances(split: SplitName) -> list[Utterance]:
    """Return the utterances of `split`. Speakers, in sorted order, alternate between "tuning" and "evaluation"."""
    speaker_directories = sorted((SHARED_DATA_DIRECTORY / "librispeech/dev-clean-2").iterdir())
    first_speaker_index = SPLIT_NAMES.index(split)
    utterances = []
    for speaker_directory in speaker_directories[first_speaker_index::2]:
        for transcript_path in sorted(speaker_directory.glob("*/*.trans.txt")):
            for line in transcript_path.read_text().splitlines():
                utterance_id, _, text = line.partition(" ")
                utterances.append(Utterance(transcript_path.with_name(f"{utterance_id}.opus"), text))
    if split == "tuning":
        return utterances[::TUNING_STRIDE]
    return utterances


def get_log_probs_path(split: SplitName) -> Path:
    """Return the path of the .npz file that caches the CTC log-probabilities of `split`."""
    return CACHE_DIRECTORY / f"wav2vec2-{split}.npz"


def _write_log_probs(utterances: list[Utterance], output_path: Path) -> None:
    import torch

    import khumbu
    from khumbu.audio.io import read_audio
    from khumbu.base.devices import configure_compute_process
    from khumbu.inference.encoding import compute_search_inputs

    configure_compute_process()
    recognizer = khumbu.load(MODEL_NAME, precision="fp32")
    clips = [torch.from_numpy(read_audio(utterance.audio_path)[0]) for utterance in utterances]
    log_probs = compute_search_inputs(recognizer.loaded_model, clips, ["ctc"])["ctc"]
    output_path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(output_path, *(utterance_log_probs.cpu().numpy() for utterance_log_probs in log_probs))


def load_dev_split(split: SplitName) -> DevSplit:
    """Return the transcripts and log-probabilities of `split`, running MODEL_NAME first if they are not cached."""
    utterances = list_utterances(split)
    cache_path = get_log_probs_path(split)
    if not cache_path.exists():
        _write_log_probs(utterances, cache_path)
    return DevSplit([utterance.text for utterance in utterances], list(np.load(cache_path).values()))


def main() -> None:
    for split in SPLIT_NAMES:
        print(f"{split}: {load_dev_split(split).audio_seconds:.0f} s")


if __name__ == "__main__":
    main()
