"""Measure one data loader worker's throughput from stored features to padded batches, with LibriSpeech's augmentation.

The features are random and are in the page cache. Utterances are 2 to 17 s long, and noise recordings 10 s.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from harness import REPOSITORY_ROOT, make_argument_parser, print_metrics

from khumbu.config.loader import load_config
from khumbu.corpus.cuts import Cut
from khumbu.features.store import STORAGE_TYPE, StoredFeatures, append_features
from khumbu.text.bpe import train_sentencepiece
from khumbu.training.data.batches import TrainingSet
from khumbu.training.data.examples import ExampleIndex, write_example_index

TRANSCRIPT = "HE HOPED THERE WOULD BE STEW FOR DINNER TURNIPS AND CARROTS AND BRUISED POTATOES " * 2


def write_random_features(path: Path, frame_counts: list[int]) -> list[Cut]:
    """Write a random (frame_count, 80) matrix to `path` for each of `frame_counts`, and return one cut per matrix."""
    rng = np.random.default_rng(0)
    cuts = []
    with path.open("wb") as file:
        for index, frame_count in enumerate(frame_counts):
            storage_key = append_features(file, 3 * rng.standard_normal((frame_count, 80)) - 5)
            time_span = {"start": 0, "duration": frame_count / 100}
            feature_manifest: dict[str, Any] = {
                "storage_type": STORAGE_TYPE,
                "storage_path": str(path),
                "storage_key": storage_key,
                "num_frames": frame_count,
                "frame_shift": 0.01,
                **time_span,
            }
            supervisions = [{"text": TRANSCRIPT}]
            cut = Cut({"id": str(index), "supervisions": supervisions, "features": feature_manifest, **time_span})
            cuts.append(cut)
    return cuts


def measure_throughput(training_set: TrainingSet) -> int:
    """Return the seconds of audio batched per second of wall-clock time, over the first epoch of `training_set`."""
    epoch = training_set.make_epoch(0)
    epoch[0]  # Warm-up, which loads the augmentation kernel.
    start_time = time.perf_counter()
    audio_seconds = sum(epoch[index].audio_seconds for index in range(len(epoch)))
    elapsed_seconds = time.perf_counter() - start_time
    return round(audio_seconds / elapsed_seconds)


def main() -> None:
    options = make_argument_parser(__doc__).parse_args()
    tokenizer = train_sentencepiece([TRANSCRIPT])
    metrics = {}
    with TemporaryDirectory() as directory:
        frame_counts = np.random.default_rng(0).integers(200, 1700, 1500).tolist()
        speech_cuts = write_random_features(Path(directory, "speech"), frame_counts)
        noise_cuts = write_random_features(Path(directory, "noise"), [1000] * 20)
        noise_features = [StoredFeatures.from_cut(cut) for cut in noise_cuts]
        for config_name in "960h", "960h-cr-ctc":
            config = load_config(REPOSITORY_ROOT / f"egs/librispeech/conf/{config_name}.yaml")
            index_path = Path(directory, config_name)
            write_example_index(index_path, speech_cuts, tokenizer, config)
            examples = ExampleIndex.open(index_path, tokenizer)
            training_set = TrainingSet(
                examples, config.train.batch_seconds, config.augment, 0, noise_features, config.view_count
            )
            metrics[f"{config_name}: audio seconds per second"] = measure_throughput(training_set)
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
