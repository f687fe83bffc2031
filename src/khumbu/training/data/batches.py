"""Groups examples into batches by duration.

A batch and its augmentation depend only on the seed, the epoch index and the batch index.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.batching import batch_by_length
from khumbu.config.recipe import AugmentConfig
from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.features.store import StoredFeatures
from khumbu.training.data.augmentation import Features, augment_features
from khumbu.training.data.examples import Example, ExampleIndex
from khumbu.training.data.inputs import INPUT_STEPS_PER_SECOND


@dataclass
class Batch:
    """Padded encoder inputs and targets in host memory, with one row for each view of each utterance."""

    utterance_ids: list[str]
    texts: list[str]
    features: Tensor
    """`(rows, frames, dim)`, or `(rows, samples)` for waveforms."""
    feature_lengths: Tensor
    """`(rows,)`, in frames or samples."""
    targets: Tensor
    """`(rows, tokens)` token IDs, padded with 0. It has at least one column, even if all transcripts are empty."""
    target_lengths: Tensor
    """`(rows,)`, in tokens."""
    view_count: int = 1
    """The number of consecutive rows of each utterance, which are augmented differently."""
    input_type: type = StoredFeatures
    """The `EncoderInput` class of `features`: fbank features, waveform samples, or frozen-layer outputs."""

    @classmethod
    def from_examples(cls, examples: Sequence[Example], features: Sequence[Features]) -> "Batch":
        """Collate `examples`. `features` contains all views of the first example, then of the second, and so on."""
        view_count = len(features) // len(examples)
        row_examples = [example for example in examples for _ in range(view_count)]
        feature_lengths = [len(view) for view in features]
        target_lengths = [len(example.tokens) for example in row_examples]
        padded_features = np.zeros((len(row_examples), max(feature_lengths), *features[0].shape[1:]), np.float32)
        padded_targets = np.zeros((len(row_examples), max(1, *target_lengths)), np.int64)
        for row, (example, view) in enumerate(zip(row_examples, features, strict=True)):
            padded_features[row, : len(view)] = view
            # Repeat the last frame, because Zipformer's regularizers include the padding in their statistics.
            padded_features[row, len(view) :] = view[-1]
            padded_targets[row, : len(example.tokens)] = example.tokens
        return cls(
            utterance_ids=[example.id for example in row_examples],
            texts=[example.text for example in row_examples],
            features=torch.from_numpy(padded_features),
            feature_lengths=torch.tensor(feature_lengths),
            targets=torch.from_numpy(padded_targets),
            target_lengths=torch.tensor(target_lengths),
            view_count=view_count,
            input_type=type(examples[0].features),
        )

    @property
    def utterance_count(self) -> int:
        return len(self.feature_lengths) // self.view_count

    @property
    def audio_seconds(self) -> float:
        """The total duration of the utterances, without padding and counting one view of each."""
        return int(self.feature_lengths.sum()) / INPUT_STEPS_PER_SECOND[self.input_type] / self.view_count

    @property
    def padded_frame_count(self) -> int:
        """The size of the batch in fbank frames, whatever its input type, including the padding and all views."""
        row_count, padded_length = self.features.shape[:2]
        padded_seconds = row_count * padded_length / INPUT_STEPS_PER_SECOND[self.input_type]
        return round(padded_seconds / FRAME_SHIFT_SECONDS)

    def split(self, micro_batch_count: int) -> list["Batch"]:
        """Return `micro_batch_count` batches of consecutive utterances. All views of an utterance stay together."""
        row_boundaries = [
            self.utterance_count * index // micro_batch_count * self.view_count
            for index in range(micro_batch_count + 1)
        ]
        return [self._select_rows(slice(start, stop)) for start, stop in pairwise(row_boundaries)]

    def _select_rows(self, rows: slice) -> "Batch":
        """Return a batch of `rows`, with the padding trimmed to the longest of them."""
        feature_lengths = self.feature_lengths[rows]
        target_lengths = self.target_lengths[rows]
        return replace(
            self,
            utterance_ids=self.utterance_ids[rows],
            texts=self.texts[rows],
            features=self.features[rows, : max(feature_lengths.tolist())],
            feature_lengths=feature_lengths,
            targets=self.targets[rows, : max(1, *target_lengths.tolist())],
            target_lengths=target_lengths,
        )

    def pin_memory(self) -> "Batch":
        """Return a copy in pinned memory, for asynchronous transfer to a GPU. PyTorch's `DataLoader` calls this."""
        return replace(
            self,
            features=self.features.pin_memory(),
            feature_lengths=self.feature_lengths.pin_memory(),
            targets=self.targets.pin_memory(),
            target_lengths=self.target_lengths.pin_memory(),
        )


@dataclass
class TrainingSet:
    """The training examples, with the settings for batching and augmenting them."""

    examples: ExampleIndex
    batch_seconds: float
    augment_config: AugmentConfig
    seed: int
    noise_features: list[StoredFeatures] = field(default_factory=list)
    view_count: int = 1

    def make_epoch(self, epoch_index: int) -> "Epoch":
        """Group the examples into batches of similar length and shuffle the batches, without loading any features."""
        rng = np.random.default_rng([self.seed, epoch_index])
        # Tempo factors are drawn first, so that utterances are grouped by their length after augmentation.
        tempo_factors = 1 + rng.uniform(-1, 1, len(self.examples)) * self.augment_config.tempo
        frame_counts = self.examples.frame_counts * tempo_factors
        jittered_frame_counts = frame_counts * rng.uniform(1, 1.03, len(frame_counts))
        sorted_batches = batch_by_length(jittered_frame_counts, self.batch_seconds / FRAME_SHIFT_SECONDS)
        shuffled_batches = [sorted_batches[index] for index in rng.permutation(len(sorted_batches))]
        return Epoch(self, epoch_index, shuffled_batches, tempo_factors)


@dataclass
class Epoch:
    """The sequence of batches in one epoch. Each batch is loaded and augmented when it is indexed."""

    training_set: TrainingSet
    epoch_index: int
    batch_example_indices: list[Array]
    """For each batch, the indices of its examples."""
    tempo_factors: Array
    """`(examples,)`: the factor by which augmentation multiplies each example's frame count."""

    def __len__(self) -> int:
        return len(self.batch_example_indices)

    def __getitem__(self, batch_index: int) -> Batch:
        example_indices = self.batch_example_indices[batch_index]
        rng = np.random.default_rng([self.training_set.seed, self.epoch_index, batch_index + 1])
        examples = self.training_set.examples.read_examples(example_indices)
        features = []
        for example, tempo_factor in zip(examples, self.tempo_factors[example_indices].tolist(), strict=True):
            features += self._load_views(example, tempo_factor, rng)
        return Batch.from_examples(examples, features)

    def _load_views(self, example: Example, tempo_factor: float, rng: np.random.Generator) -> list[Features]:
        training_set = self.training_set
        features = example.features.load()
        if not isinstance(example.features, StoredFeatures):  # A pretrained encoder applies its own masking.
            return [features] * training_set.view_count
        frame_count = max(example.min_frame_count, round(example.features.frame_count * tempo_factor))
        return augment_features(
            features,
            frame_count,
            training_set.augment_config,
            training_set.noise_features,
            rng,
            training_set.view_count,
        )

    def get_worst_case_batches(self) -> list[Batch]:
        """Return the batches that need the most memory for activations, for attention and for the loss lattices."""
        examples = self.training_set.examples
        example_indices = np.concatenate(self.batch_example_indices)
        batch_sizes = np.array([len(indices) for indices in self.batch_example_indices])
        batch_offsets = batch_sizes.cumsum() - batch_sizes
        frame_counts = examples.frame_counts * self.tempo_factors
        max_frame_counts = np.maximum.reduceat(frame_counts[example_indices], batch_offsets)
        max_target_lengths = np.maximum.reduceat(examples.min_output_lengths[example_indices], batch_offsets)

        activation_sizes = batch_sizes * max_frame_counts
        attention_sizes = activation_sizes * max_frame_counts
        lattice_sizes = activation_sizes * max_target_lengths
        batch_indices = {int(sizes.argmax()) for sizes in (activation_sizes, attention_sizes, lattice_sizes)}
        return [self[index] for index in batch_indices]
