"""Configuration and blank-bias calibration of a Zipformer-S with random weights, for timing inference."""

from collections.abc import Sequence
from pathlib import Path

from harness import REPOSITORY_ROOT, SHARED_DATA_DIRECTORY

from khumbu.audio.io import read_audio
from khumbu.config.loader import load_config
from khumbu.config.methods import DecodingMethod
from khumbu.config.model import ModelConfig
from khumbu.config.recipe import DecodeConfig
from khumbu.features.fbank import Fbank
from khumbu.inference.decoding.decoder import Decoder
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.encoding import compute_search_inputs
from khumbu.models.directory import LoadedModel
from khumbu.text.bpe import SentencePieceTokenizer, train_sentencepiece

SAMPLE_RATE = 16000
TARGET_TOKENS_PER_SECOND = 4
BISECTION_STEP_COUNT = 14


def load_zipformer_s_config() -> ModelConfig:
    """Return the model config in conf/models/zipformer-s.yaml."""
    return load_config(REPOSITORY_ROOT / "conf/models/zipformer-s.yaml").model


def train_libritts_tokenizer() -> SentencePieceTokenizer:
    """Return a tokenizer with 500 BPE tokens, trained on LibriTTS transcripts."""
    texts = (SHARED_DATA_DIRECTORY / "text/libritts.txt").read_text().splitlines()
    return train_sentencepiece(texts, 500)


def calibrate_blank_bias(loaded_model: LoadedModel, audio_paths: Sequence[Path]) -> float:
    """Set the joiner's blank bias by bisection, so that greedy search emits about TARGET_TOKENS_PER_SECOND.

    Returns the tokens per second emitted on `audio_paths` with the final bias. Call it under `torch.no_grad()`.
    """
    transducer = loaded_model.model.transducer
    assert transducer is not None
    clips = [read_audio(path)[0] for path in audio_paths]
    audio_seconds = sum(map(len, clips)) / SAMPLE_RATE
    decoder = Decoder(loaded_model, DecodingResources({}, loaded_model.tokenizer), DecodeConfig())
    features = Fbank(loaded_model.feature_config)(clips)
    search_inputs = compute_search_inputs(loaded_model, features, ["rnnt"])["rnnt"]
    min_bias = -5.0
    max_bias = 5.0
    for _ in range(BISECTION_STEP_COUNT):
        bias = (min_bias + max_bias) / 2
        transducer.output.bias[0] = bias
        nbest_lists = decoder.run_first_pass(DecodingMethod("rnnt", "greedy"), {}, search_inputs).nbest_lists
        tokens_per_second = sum(len(hypothesis.tokens) for (hypothesis,) in nbest_lists) / audio_seconds
        if tokens_per_second > TARGET_TOKENS_PER_SECOND:
            min_bias = bias
        else:
            max_bias = bias
    return tokens_per_second
