"""Tiny training setups on synthetic features, in which each character raises the energy of its own frequency band."""

from typing import NamedTuple

import numpy as np
from support import make_character_tokenizer, make_tiny_config

from khumbu.config.recipe import AugmentConfig, Config
from khumbu.corpus.cuts import Cut
from khumbu.features.store import STORAGE_TYPE, append_features
from khumbu.training.data.batches import TrainingSet
from khumbu.training.data.examples import ExampleIndex, write_example_index
from khumbu.training.evaluation import DevSet
from khumbu.training.trainer import Trainer

ALPHABET = "ab "
TOKENIZER = make_character_tokenizer(ALPHABET)
NO_AUGMENTATION = AugmentConfig(tempo=0, frequency_warp=0, mask_probability=0)
TEXTS = ["a b", "b a", "ab", "ba", "a", "b", "", "a a", "b b", "bb"] * 2
NAN_MARKER = "!"
"""A text that ends with this character gets NaN features."""
BINS_PER_CHARACTER = 20


class TrainingSetup(NamedTuple):
    """The first three arguments of `run_training_loop`."""

    trainer: Trainer
    training_set: TrainingSet
    dev_set: DevSet


def synthesize_features(frame_count, text, rng):
    """Return `(frame_count, 80)` Gaussian noise, with a burst for each character of `text` in that character's band."""
    features = rng.standard_normal((frame_count, 80))
    for index, character in enumerate(text):
        first_frame = index * frame_count // len(text)
        burst_frame_count = frame_count // len(text) // 2
        first_bin = BINS_PER_CHARACTER * ALPHABET.index(character)
        features[first_frame : first_frame + burst_frame_count, first_bin : first_bin + BINS_PER_CHARACTER] += 6
    return features


def make_cuts_with_features(feature_path, utterances):
    """Write synthetic features to `feature_path`, and return a cut for each `(frame_count, text)` in `utterances`."""
    rng = np.random.default_rng(0)
    cuts = []
    with feature_path.open("wb") as file:
        for index, (frame_count, marked_text) in enumerate(utterances):
            text = marked_text.strip(NAN_MARKER)
            features = synthesize_features(frame_count, text, rng)
            if NAN_MARKER in marked_text:
                features.fill(np.nan)
            time_span = {"start": 0, "duration": frame_count / 100}
            feature_manifest = {
                "storage_type": STORAGE_TYPE,
                "storage_path": str(feature_path),
                "num_frames": frame_count,
                "frame_shift": 0.01,
                "storage_key": append_features(file, features),
                **time_span,
            }
            supervisions = [{"text": text}]
            cuts.append(
                Cut({"id": f"u{index}", "supervisions": supervisions, "features": feature_manifest, **time_span})
            )
    return cuts


def build_example_index(directory, utterances, trainer):
    """Index `(frame_count, text)` utterances, and return the trainable examples and the others' exclusion reasons."""
    directory.mkdir(parents=True, exist_ok=True)
    cuts = make_cuts_with_features(directory / "features", utterances)
    index_path = directory / "index"
    write_example_index(index_path, cuts, TOKENIZER, trainer.config)
    examples = ExampleIndex.open(index_path, TOKENIZER)
    return examples.filter_trainable(trainer.model.encoder, trainer.config.train.max_seconds)


def make_training_setup(directory, texts=TEXTS, model=None, loss=None, distributed=None, **train_overrides):
    """Return a setup for `texts`. `model`, `loss` and `train_overrides` override settings in those config sections."""
    train_settings = {"batch_seconds": 2, "epochs": 2, "device": "cpu", "precision": "fp32", **train_overrides}
    model_config = make_tiny_config(**(model or {}))
    config = Config.model_validate({"model": model_config, "loss": loss or {}, "train": train_settings})
    trainer = Trainer.from_config(config, TOKENIZER, distributed)
    utterances = [(70 + index, text) for index, text in enumerate(texts)]
    examples, _ = build_example_index(directory, utterances, trainer)
    training_set = TrainingSet(
        examples, config.train.batch_seconds, config.augment, config.train.seed, view_count=config.view_count
    )
    finite_indices = [index for index, text in enumerate(texts) if NAN_MARKER not in text]
    dev_examples = examples.read_examples(finite_indices)
    dev_set = DevSet(dev_examples, trainer.objective, batch_seconds=10, distributed=trainer.distributed)
    return TrainingSetup(trainer, training_set, dev_set)


def clone_weights(trainer):
    """Return a copy of the model's state dict."""
    return {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}


def pop_gradient(trainer):
    """Return the accumulated gradient as one vector, and zero it in the model."""
    flat_parameters = trainer.optimizer.flat_parameters
    flat_parameters.collect_grads()
    gradient = flat_parameters.grads.flatten().clone()
    flat_parameters.zero_grads()
    return gradient
