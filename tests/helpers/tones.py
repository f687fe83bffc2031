"""A synthetic language with one tone per character, a recognizer with hand-set weights for it, and an energy VAD."""

from typing import NamedTuple

import numpy as np
import torch
from support import make_character_tokenizer

from khumbu.config.model import FbankConfig
from khumbu.inference.recognizer import Recognizer
from khumbu.models.directory import LoadedModel
from khumbu.models.encoder import Encoder
from khumbu.models.model import Model

SAMPLE_RATE = 16000
TONE_FREQUENCIES = {"a": 500, "b": 1200, "c": 2400, " ": 4500}
"""The frequency in Hz of each character's tone."""
TONE_MEL_BINS = [16, 31, 48, 65]
"""The index of the mel bin that contains each of `TONE_FREQUENCIES`."""
TONE_SECONDS = 0.12
"""The duration of each character, including the space. Its last third is silent."""
_VAD_FRAME_SAMPLES = 512


class Recording(NamedTuple):
    """Synthesized `(samples,)` audio, with its words and their start times in seconds."""

    samples: np.ndarray
    words: list[str]
    word_starts: list[float]


class _ToneEncoder(Encoder):
    """Outputs, for each frame and tone, the maximum log-energy of the five mel bins around the tone."""

    frame_seconds = 0.01
    dim = 4

    def compute_output_length(self, length):
        return length

    def forward(self, features, lengths):
        tone_energies = [features[:, :, mel_bin - 2 : mel_bin + 3].amax(2) for mel_bin in TONE_MEL_BINS]
        return torch.stack(tone_energies, 2), lengths


def make_tone_recognizer(model_directory):
    """Return a CTC recognizer that emits the character of the strongest tone, or blank if all tones are weak."""
    ctc_head = torch.nn.Linear(4, 5)
    ctc_head.weight.data = torch.cat([torch.zeros(1, 4), torch.eye(4)])
    ctc_head.bias.data = torch.tensor([2.0, 0, 0, 0, 0])
    model = Model(_ToneEncoder(), ctc_head, None).eval()
    loaded_model = LoadedModel(model, make_character_tokenizer("abc "), FbankConfig())
    return Recognizer(loaded_model, model_directory)


def compute_energy_vad(samples, sample_rate):
    """Return `(frames,)` speech probabilities that replace the VAD model's: 1 in and next to loud frames, else 0."""
    padded_samples = np.pad(samples, (0, -len(samples) % _VAD_FRAME_SAMPLES))
    is_loud = np.abs(padded_samples).reshape(-1, _VAD_FRAME_SAMPLES).max(1) > 0.05
    if not len(is_loud):
        return is_loud
    return np.convolve(is_loud, [1, 1, 1])[1:-1].clip(0, 1)


def synthesize_text(text):
    """Return `(samples,)` float32 audio with one tone for each character of `text`."""
    times = np.arange(round(SAMPLE_RATE * TONE_SECONDS)) / SAMPLE_RATE
    envelope = 0.5 * np.sin(np.pi * np.minimum(1, 1.5 * times / TONE_SECONDS))
    waveforms = [envelope * np.sin(2 * np.pi * TONE_FREQUENCIES[character] * times) for character in text]
    return np.concatenate(waveforms).astype("f4")


def synthesize_recording(phrases, seed=0):
    """Return a `Recording` of random words. Each of `phrases` is `(preceding pause in seconds, word count)`."""
    rng = np.random.default_rng(seed)
    waveforms = []
    words = []
    word_starts = []
    for pause_seconds, word_count in phrases:
        waveforms.append(np.zeros(round(SAMPLE_RATE * pause_seconds), "f4"))
        phrase_words = ["".join(rng.choice(list("abc"), rng.integers(1, 5))) for _ in range(word_count)]
        phrase_start = sum(map(len, waveforms)) / SAMPLE_RATE
        character_offsets = np.cumsum([0, *(len(word) + 1 for word in phrase_words[:-1])])
        word_starts += list(phrase_start + TONE_SECONDS * character_offsets)
        waveforms.append(synthesize_text(" ".join(phrase_words) + " "))
        words += phrase_words
    return Recording(np.concatenate(waveforms), words, word_starts)
