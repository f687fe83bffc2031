"""Measure stage 5 on large manifests: the time to the first training step, and the peak memory after ten steps.

The cuts have LibriSpeech-like durations and random transcripts, and all refer to one file of random features.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import make_argument_parser, print_metrics

MEASURED_STEP_COUNT = 10
_TRAINING_SCRIPT = """import sys
from pathlib import Path
from large_corpus import run_first_steps
run_first_steps(Path(sys.argv[1]), float(sys.argv[2]))"""


def write_work_directory(work_directory: Path, train_cut_count: int) -> None:
    """Write the inputs of stage 5: a tokenizer, features, and manifests of `train_cut_count` train and 100 dev cuts."""
    import numpy as np

    from khumbu.corpus.cuts import Cut, get_manifest_path, write_cuts
    from khumbu.features.store import STORAGE_TYPE
    from khumbu.text.bpe import train_sentencepiece

    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("ETAOINSHRDLU"), rng.integers(2, 8))) for _ in range(5000)]
    texts = [" ".join(rng.choice(words, word_count)) for word_count in rng.integers(15, 45, 5000)]
    train_sentencepiece(texts, 500).save(work_directory / "data/lang")
    feature_directory = work_directory / "data/fbank"
    feature_directory.mkdir()
    rng.standard_normal((3000, 80)).astype("<f2").tofile(feature_directory / "features.f16")

    def make_cut(index: int) -> Cut:
        text = texts[index % len(texts)]
        frame_count = 7 * len(text)
        audio_shape = (160 * frame_count, 16000, 1)
        audio_cut = Cut.from_file(f"u{index}", Path(f"/corpus/{index}.flac"), audio_shape, text, "speaker")
        feature_manifest = {
            "storage_type": STORAGE_TYPE,
            "storage_path": "data/fbank/features.f16",
            "storage_key": f"0,{frame_count},80",
            "num_frames": frame_count,
            "num_features": 80,
            "frame_shift": 0.01,
            "start": 0,
            "duration": frame_count / 100,
        }
        return Cut(audio_cut.data | {"features": feature_manifest})

    for split, cut_count in ("train", train_cut_count), ("dev", 100):
        write_cuts(get_manifest_path(feature_directory, split), map(make_cut, range(cut_count)))


def run_first_steps(work_directory: Path, start_timestamp: float) -> None:
    """Train for MEASURED_STEP_COUNT steps, print `[seconds to the end of the first step, peak GB]` as JSON, and exit.

    Runs in a new process that was started at the Unix time `start_timestamp`, so that the time includes the imports.
    """
    from khumbu.base.devices import configure_compute_process
    from khumbu.config.recipe import Config
    from khumbu.recipe.experiment import Experiment
    from khumbu.recipe.stages.training import train_model
    from khumbu.training.trainer import Trainer

    original_train_step = Trainer.train_step
    step_end_seconds = []

    def run_timed_step(*args: Any, **kwargs: Any) -> Any:
        step_result = original_train_step(*args, **kwargs)
        step_end_seconds.append(time.time() - start_timestamp)
        if len(step_end_seconds) == MEASURED_STEP_COUNT:
            peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(json.dumps([step_end_seconds[0], peak_gigabytes]))
            sys.exit()
        return step_result

    configure_compute_process()
    Trainer.train_step = run_timed_step  # type: ignore[method-assign]
    train_model(Experiment(work_directory, Config(), work_directory))


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--cuts", type=int, nargs="+", default=[300_000, 3_000_000], help="cut counts to measure")
    options = parser.parse_args()
    metrics = {}
    for cut_count in options.cuts:
        with TemporaryDirectory() as directory:
            write_work_directory(Path(directory), cut_count)
            for run_name in "first start", "restart":
                command = [sys.executable, "-c", _TRAINING_SCRIPT, directory, str(time.time())]
                stdout = subprocess.check_output(command, cwd=Path(__file__).parent)
                first_step_seconds, peak_gigabytes = json.loads(stdout)
                metrics[f"{cut_count:,} cuts, {run_name}: seconds"] = first_step_seconds
                metrics[f"{cut_count:,} cuts, {run_name}: GB"] = peak_gigabytes
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
