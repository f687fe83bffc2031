"""A corpus of synthetic speech from espeak-ng, in LibriSpeech's layout."""

import ctypes
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from khumbu.audio.io import Samples, resample_audio, write_audio
from khumbu.base.errors import UserError
from khumbu.base.files import replace_atomically
from khumbu.base.parallel import map_in_fresh_processes
from khumbu.base.progress import open_progress_bar
from khumbu.text.transcripts import write_transcripts

SAMPLE_RATE = 16000
VOCABULARY = [
    "ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE", "NORTH", "SOUTH", "EAST", "WEST",
    "LEFT", "RIGHT", "UP", "DOWN", "START", "STOP", "OPEN", "CLOSE", "RED", "GREEN", "BLUE", "YELLOW", "MOUNTAIN",
    "RIVER", "VALLEY", "SUMMIT", "GLACIER", "BRIDGE", "MORNING", "EVENING", "WEATHER", "CAMP",
]  # fmt: skip
VOICES_BY_SPLIT = {
    "train": [
        "Alex", "Alicia", "Andrea", "Andy", "Denis", "Diogo", "Gene", "Henrique", "Hugo", "Jacky", "Lee", "Mario",
        "Michael", "Nguyen", "Storm", "adam", "anika", "antonio", "aunty", "belinda", "benjamin", "boris", "caleb",
        "david", "ed", "edward", "f1", "f3", "f5", "grandma", "grandpa", "gustave", "iven", "john", "klatt", "klatt2",
        "linda", "m1", "m3", "m5", "m6", "m8", "marcelo", "max", "michel", "miguel", "norbert", "pablo", "quincy",
        "rob", "sandro", "steph",
    ],
    "dev": ["Mike", "f4", "m4", "pedro", "shelby", "travis"],
    "test": ["Annie", "f2", "m2", "m7", "paul", "robert", "victor", "zac"],
}  # fmt: skip
"""The espeak-ng voice variants of each split. The splits are speaker-disjoint."""

# Constants from espeak-ng's speak_lib.h.
_AUDIO_OUTPUT_SYNCHRONOUS = 2
_SPEAKING_RATE_PARAMETER = 1
_PITCH_PARAMETER = 3
_UTF8_TEXT_FLAG = 1
_SYNTHESIS_CALLBACK_TYPE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p)


class EspeakSynthesizer:
    """A ctypes wrapper around the espeak-ng text-to-speech library, with a fixed random seed."""

    def __init__(self) -> None:
        try:
            import espeakng_loader
        except ImportError as error:
            raise UserError("Synthetic speech requires espeak-ng: pip install espeakng-loader") from error
        self._library = ctypes.CDLL(espeakng_loader.get_library_path())
        data_path = espeakng_loader.get_data_path().encode()
        self._native_sample_rate = self._library.espeak_Initialize(_AUDIO_OUTPUT_SYNCHRONOUS, 0, data_path, 0)
        self._library.espeak_ng_SetRandSeed(ctypes.c_long(0))
        self._sample_blocks: list[bytes] = []
        self._callback = _SYNTHESIS_CALLBACK_TYPE(self._store_samples)
        self._library.espeak_SetSynthCallback(self._callback)

    def _store_samples(self, samples: Any, sample_count: int, _events: Any) -> int:
        """Store a block of 16-bit samples from espeak-ng, and return 0 to continue the synthesis."""
        if sample_count > 0:
            self._sample_blocks.append(ctypes.string_at(samples, 2 * sample_count))
        return 0

    def synthesize_speech(self, text: str, voice: str, words_per_minute: int, pitch: int) -> Samples:
        """Return speech for `text` as float32 of shape (sample_count,) at SAMPLE_RATE. `pitch` is from 0 to 100."""
        if self._library.espeak_SetVoiceByName(f"en-us+{voice}".encode()):
            raise UserError(f'espeak-ng has no voice "{voice}". Reinstall espeakng-loader.')
        self._library.espeak_SetParameter(_SPEAKING_RATE_PARAMETER, words_per_minute, 0)
        self._library.espeak_SetParameter(_PITCH_PARAMETER, pitch, 0)
        self._sample_blocks.clear()
        encoded_text = text.lower().encode() + b"\0"  # espeak-ng spells out short uppercase words.
        self._library.espeak_Synth(
            encoded_text, ctypes.c_size_t(len(encoded_text)), 0, 1, 0, _UTF8_TEXT_FLAG, None, None
        )
        samples = np.frombuffer(b"".join(self._sample_blocks), np.int16).astype(np.float32)
        samples /= 32768
        return resample_audio(samples, self._native_sample_rate, SAMPLE_RATE)


def _add_padding_and_noise(speech: Samples, rng: np.random.Generator) -> Samples:
    """Return `speech` with up to 0.2 s of silence at each end, a random peak level and low-level white noise."""
    samples = np.pad(speech, rng.integers(0, SAMPLE_RATE // 5, 2))
    samples *= rng.uniform(0.2, 0.8) / np.abs(samples).max()
    noise = rng.standard_normal(len(samples), np.float32)
    noise_amplitude = np.float32(10 ** rng.uniform(-3.5, -2.5))
    return samples + noise * noise_amplitude


def _write_voice_utterances(split_directory: Path, split: str, utterance_count: int, voice: str) -> None:
    """Write the utterances of `voice`. The split's `utterance_count` utterances are assigned to voices round-robin."""
    synthesizer = EspeakSynthesizer()
    split_index = list(VOICES_BY_SPLIT).index(split)
    voice_index = VOICES_BY_SPLIT[split].index(voice)
    rng = np.random.default_rng([split_index, voice_index])
    chapter_directory = split_directory / voice / "0"
    chapter_directory.mkdir(parents=True)
    transcripts = {}
    for utterance_index in range(voice_index, utterance_count, len(VOICES_BY_SPLIT[split])):
        utterance_id = f"{voice}-0-{utterance_index:04d}"
        word_count = rng.integers(3, 9)
        text = " ".join(rng.choice(VOCABULARY, word_count))
        transcripts[utterance_id] = text
        words_per_minute = int(rng.integers(150, 210))
        pitch = int(rng.integers(30, 70))
        speech = synthesizer.synthesize_speech(text, voice, words_per_minute, pitch)
        write_audio(chapter_directory / f"{utterance_id}.flac", _add_padding_and_noise(speech, rng), SAMPLE_RATE)
    write_transcripts(chapter_directory / f"{voice}-0.trans.txt", transcripts)


def synthesize_corpus(output_directory: Path, utterance_counts: Mapping[str, int]) -> None:
    """Write `utterance_counts[split]` utterances of 3 to 8 words for each split that `output_directory` lacks."""
    for split, utterance_count in utterance_counts.items():
        split_directory = output_directory / split
        if split_directory.exists():
            continue
        voices = VOICES_BY_SPLIT[split][:utterance_count]
        with replace_atomically(split_directory) as temporary_directory, open_progress_bar() as report_progress:
            write_voice = partial(_write_voice_utterances, temporary_directory, split, utterance_count)
            # espeak-ng retains state between utterances, so each voice runs in a new process.
            for completed_count, _ in enumerate(map_in_fresh_processes(write_voice, voices), 1):
                report_progress(f"Synthesising {split}", completed_count, len(voices))
