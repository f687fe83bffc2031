"""Shared test helpers: tiny models, synthetic audio, and reference implementations."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from khumbu.config.model import FbankConfig, ModelConfig
from khumbu.lm.arpa_reader import read_arpa
from khumbu.lm.kneser_ney import estimate_kneser_ney
from khumbu.models.directory import LoadedModel
from khumbu.models.model import Model
from khumbu.text.tokenizer import CharacterTokenizer

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data"

TINY_ZIPFORMER = {
    "downsampling": (1, 2, 4),
    "layers": (1, 1, 1),
    "dims": (16, 24, 20),
    "unmasked_dims": (16, 16, 16),
    "feedforward_dims": (32, 32, 32),
    "heads": (2, 2, 2),
    "kernels": (7, 5, 7),
}


def make_tiny_config(**settings):
    """Return a `ModelConfig` with very small dimensions. `settings` replace its top-level fields."""
    defaults = {
        "light": {"dim": 24, "layers": 2, "patch_channels": 4, "gated": True},
        "zipformer": TINY_ZIPFORMER,
        "predictor_dim": 16,
        "joiner_dim": 16,
    }
    return ModelConfig.model_validate(defaults | settings)


def make_character_tokenizer(alphabet):
    """Return a tokenizer with the blank as ID 0, then one token per character of `alphabet`. It has no <unk>."""
    return CharacterTokenizer(["<blk>", *alphabet], " ", ["<blk>"], blank_id=0, unknown_id=0)


def make_tiny_model(tokenizer, seed=0, **settings):
    """Return a `LoadedModel` with random weights. The transducer's are scaled up so that its hypotheses differ."""
    torch.manual_seed(seed)
    config = make_tiny_config(**settings)
    model = Model.build(config, 80, len(tokenizer)).eval()
    if model.transducer:
        with torch.no_grad():
            for parameter in model.transducer.parameters():
                parameter.mul_(3)
    return LoadedModel(model, tokenizer, FbankConfig(), config=config)


def make_lm(path, sentences, order=2, **options):
    """Estimate a Kneser-Ney n-gram LM from `sentences`, write it to the ARPA file `path`, and return it loaded."""
    estimate_kneser_ney(sentences, path, order, **options)
    return read_arpa(path)


def write_noise(path, seconds=1.0, sample_rate=16000, seed=0, channel_count=1):
    """Write an audio file of uniform white noise, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sample_count = int(seconds * sample_rate)
    samples = np.random.default_rng(seed).uniform(-0.3, 0.3, (sample_count, channel_count))
    soundfile.write(path, samples, sample_rate)
    return path


def write_librispeech_subset(directory, texts, seconds=1.0):
    """Write a corpus part in LibriSpeech's layout, with one speaker and one utterance of white noise per text."""
    for index, text in enumerate(texts):
        speaker = f"{directory.name.replace('-', '')}{index}"
        chapter_directory = directory / speaker / "0"
        write_noise(chapter_directory / f"{speaker}-0-0.flac", seconds, seed=list(speaker.encode()))
        (chapter_directory / f"{speaker}-0.trans.txt").write_text(f"{speaker}-0-0 {text}\n")


def run_sclite(directory, options):
    """Run NIST sclite in `directory` with the string `options`, and return its word count and error count."""
    if not shutil.which("sctk"):
        pytest.skip("needs Debian's sctk, which tests/run.sh --all installs")
    output = subprocess.check_output(f"sctk sclite {options} -o rsum stdout".split(), cwd=directory, text=True)
    summary_line = next(line for line in output.splitlines() if "| Sum " in line)
    counts = re.findall(r"\d+", summary_line)
    word_count = int(counts[1])
    error_count = int(counts[6])
    return word_count, error_count


class ArpaOracle:
    """A reference back-off n-gram LM. `entries` maps each n-gram to its log10 probability and back-off weight."""

    def __init__(self, path):
        self.entries = {}
        self.order = 0
        for line in path.read_text().split("\\data\\\n")[-1].splitlines():
            fields = line.split()
            if line.endswith("-grams:"):
                self.order = int(line[1:].partition("-")[0])
            elif self.order and len(fields) > self.order:
                ngram = tuple(fields[1 : self.order + 1])
                backoff = float(fields[-1]) if len(fields) > self.order + 1 else 0.0
                self.entries[ngram] = float(fields[0]), backoff
        self.words = [ngram[0] for ngram in self.entries if len(ngram) == 1]

    def score_word(self, history, word):
        """Return the log10 probability of `word` after the word sequence `history`."""
        history = tuple(history)[max(0, len(history) - self.order + 1) :]
        if (*history, word) in self.entries:
            return self.entries[(*history, word)][0]
        _, backoff = self.entries.get(history, (0, 0))
        return backoff + self.score_word(history[1:], word)

    def score_sentence(self, words):
        """Return the log10 probability of `words` followed by </s>. OOV words are scored as <unk>."""
        sentence = ["<s>", *(word if (word,) in self.entries else "<unk>" for word in words), "</s>"]
        return sum(self.score_word(sentence[:index], sentence[index]) for index in range(1, len(sentence)))
