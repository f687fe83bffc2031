"""Measure every stage, command and Python entry point on the root recipe's synthetic corpus at several scales.

Scale 1 is that recipe's size: 50 minutes of training speech and 160 test utterances. Training runs for one epoch.
Command times include start-up. The first scale is also run with an empty Numba kernel cache.
"""

import csv
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile
from harness import REPOSITORY_ROOT, SHARED_DATA_DIRECTORY, make_argument_parser, print_metrics
from measurement import ProcessMeasurement, measure_command

import khumbu
from khumbu.audio.io import read_audio
from khumbu.base.files import write_text
from khumbu.corpus.cuts import read_cuts
from khumbu.recipe.stage_table import STAGES

UTTERANCE_COUNTS_BY_SPLIT = {"train": 1560, "dev": 120, "test": 160}
SAMPLE_RATE = 16000
PAUSE_SAMPLE_COUNT = 9000
MetricIterator = Iterator[tuple[str, str]]
"""Pairs of a metric's name and its formatted value."""


def format_measurement(measurement: ProcessMeasurement) -> str:
    """Return the time and peak memory in the form "1.3 s, 0.05 GB"."""
    return f"{measurement.elapsed_seconds:.1f} s, {measurement.peak_gigabytes:.2f} GB"


def measure_stages(work_directory: Path, scale: float) -> MetricIterator:
    """Measure synthesizing a corpus of size `scale`, each stage of run.sh, and a rerun with all stages up to date."""
    corpus_directory = work_directory / "corpus"
    size_arguments = [
        f"--{split}={round(utterance_count * scale)}" for split, utterance_count in UTTERANCE_COUNTS_BY_SPLIT.items()
    ]
    measurement = measure_command("data", "synthesize", corpus_directory, *size_arguments)
    yield "data synthesize", format_measurement(measurement)
    recipe_command = [
        REPOSITORY_ROOT / "run.sh",
        *("--work-dir", work_directory),
        *("--corpus-dir", corpus_directory),
        "--set=train.epochs=1",
    ]
    for stage_index, stage in enumerate(STAGES):
        measurement = measure_command("--stage", stage_index, "--stop-stage", stage_index, program=recipe_command)
        yield f"stage {stage_index}, {stage.title}", format_measurement(measurement)
    yield "run.sh, all stages up to date", format_measurement(measure_command(program=recipe_command))


def write_command_inputs(work_directory: Path) -> None:
    """Write the training set as clips.csv and text.txt, and the concatenated test set as long.flac and long.txt."""
    train_cuts = list(read_cuts(work_directory / "data/manifests/cuts_train.jsonl.gz"))
    test_cuts = list(read_cuts(work_directory / "data/manifests/cuts_test.jsonl.gz"))
    with (work_directory / "clips.csv").open("w") as file:
        writer = csv.writer(file)
        writer.writerow(("audio", "text"))
        writer.writerows((cut.audio_path, cut.text) for cut in train_cuts)
    write_text(work_directory / "text.txt", "".join(f"{cut.text}\n" for cut in train_cuts))
    write_text(work_directory / "long.txt", " ".join(cut.text for cut in test_cuts))
    padded_clips = [np.pad(cut.load_audio()[0], (0, PAUSE_SAMPLE_COUNT)) for cut in test_cuts]
    soundfile.write(work_directory / "long.flac", np.concatenate(padded_clips), SAMPLE_RATE)


def measure_cli_commands(work_directory: Path, model_directory: Path) -> MetricIterator:
    """Measure each khumbu command once, on the outputs of `measure_stages` and `write_command_inputs`."""
    decode_directory = work_directory / "exp/default/decode/test"
    reference_path = decode_directory / "reference"
    ctc_hypothesis_path = decode_directory / "ctc-beam/text"
    rnnt_hypothesis_path = decode_directory / "rnnt-beam/text"
    table_path = work_directory / "clips.csv"
    text_path = work_directory / "text.txt"
    lm_path = work_directory / "lm.arpa"
    pruned_lm_path = work_directory / "pruned.arpa"
    long_audio_path = work_directory / "long.flac"
    # Each key is a subcommand, optionally followed by a comma and a description of its input.
    arguments_by_label: dict[str, list[Any]] = {
        "data check": [table_path],
        "data import": [table_path, work_directory / "imported"],
        "data export-kaldi": [work_directory / "imported", work_directory / "kaldi"],
        "new": [work_directory / "recipe", "--from", table_path],
        "lm train": [text_path, lm_path],
        "lm perplexity": [lm_path, text_path],
        "lm prune": [lm_path, pruned_lm_path, "--size=500"],
        "lm interpolate": [lm_path, pruned_lm_path, work_directory / "interpolated.arpa"],
        "score": [reference_path, ctc_hypothesis_path],
        "compare": [reference_path, ctc_hypothesis_path, rnnt_hypothesis_path],
        "transcribe, a directory": [model_directory, work_directory / "corpus/test"],
        "transcribe, one recording": [model_directory, long_audio_path, "--format=srt"],
        "align": [model_directory, long_audio_path, work_directory / "long.txt"],
        "export": [model_directory, work_directory / "onnx"],
        "status": [work_directory],
        "doctor": [],
    }
    icefall_directory = SHARED_DATA_DIRECTORY / "icefall/an4"
    if icefall_directory.exists():
        checkpoint_path = icefall_directory / "pretrained.pt"
        output_directory = work_directory / "icefall"
        arguments_by_label["import-icefall"] = [checkpoint_path, output_directory, "--tokens", icefall_directory]
    for label, arguments in arguments_by_label.items():
        subcommand = label.partition(",")[0].split()
        yield label, format_measurement(measure_command(*subcommand, *arguments))


def measure_python_api(work_directory: Path, model_directory: Path) -> MetricIterator:
    """Time `load`, `transcribe` and `align` in this process, after a warm-up on one clip.

    The other API functions are not timed; the equivalent commands are.
    """
    recognizer = khumbu.load(model_directory)
    audio_paths = sorted(work_directory.glob("corpus/test/*/*/*.flac"))
    clips = [read_audio(path)[0] for path in audio_paths]
    long_transcript = (work_directory / "long.txt").read_text()
    recognizer.transcribe(audio_paths[0])
    recognizer.align(audio_paths[0], "ONE")
    workloads: dict[str, Callable[[], Any]] = {
        "load": lambda: khumbu.load(model_directory),
        "transcribe, a list": lambda: recognizer.transcribe(clips),
        "transcribe, one clip per call": lambda: [recognizer.transcribe(clip) for clip in clips],
        "align": lambda: recognizer.align(work_directory / "long.flac", long_transcript),
    }
    for name, workload in workloads.items():
        start_time = time.perf_counter()
        workload()
        elapsed_seconds = time.perf_counter() - start_time
        yield f"Python: {name}", f"{elapsed_seconds:.2f} s"


def measure_at_scale(scale: float, model_directory: Path | None, include_python_api: bool) -> MetricIterator:
    """Run all measurements in a temporary work directory. `model_directory` defaults to the model trained there."""
    with TemporaryDirectory() as directory:
        work_directory = Path(directory)
        model_directory = model_directory or work_directory / "exp/default/model"
        yield from measure_stages(work_directory, scale)
        write_command_inputs(work_directory)
        yield from measure_cli_commands(work_directory, model_directory)
        if include_python_api:
            yield from measure_python_api(work_directory, model_directory)


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 10], help="corpus scales to measure")
    parser.add_argument("--model", type=Path, help="trained model directory of the root recipe, used for inference")
    parser.add_argument("--warm", action="store_true", help="skip the run with an empty kernel cache")
    options = parser.parse_args()
    metrics = {}
    with TemporaryDirectory() as kernel_cache_directory:
        if not options.warm:
            os.environ["NUMBA_CACHE_DIR"] = kernel_cache_directory
            for name, value in measure_at_scale(options.scales[0], options.model, include_python_api=False):
                metrics[f"{name}; cold cache"] = value
        for scale in options.scales:
            for name, value in measure_at_scale(scale, options.model, include_python_api=True):
                metrics[f"{name}; scale {scale:g}"] = value
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
