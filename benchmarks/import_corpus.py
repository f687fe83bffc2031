"""Measure `khumbu data import` and `lhotse kaldi import` on a Kaldi data directory of short clips.

Both commands read the durations from the audio files, and khumbu also decodes audio from each clip for data validation.
Lhotse runs with one job, and with one job per core. Times include start-up.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from harness import make_argument_parser, print_metrics
from measurement import ProcessMeasurement

from khumbu.base.cores import get_core_count

SAMPLE_RATE = 16000
MAX_DISTINCT_CLIP_COUNT = 20_000
"""Clips beyond this count are hard links to earlier clips, to save disk space."""


def write_corpus(data_directory: Path, clip_count: int, audio_format: str) -> None:
    """Write a Kaldi data directory with `clip_count` clips of white noise, each 1 to 3 s long."""
    rng = np.random.default_rng(0)
    noise = rng.integers(-3000, 3000, 1 << 20, np.int16)
    # The first six characters of an utterance ID are its speaker ID.
    utterance_ids = [f"s{index // 500:05d}-{index:08d}" for index in range(clip_count)]
    paths = [data_directory / utterance_id[:6] / f"{utterance_id}.{audio_format}" for utterance_id in utterance_ids]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        if index < MAX_DISTINCT_CLIP_COUNT:
            sample_count = rng.integers(SAMPLE_RATE, 3 * SAMPLE_RATE)
            soundfile.write(path, noise[index : index + sample_count], SAMPLE_RATE)
        else:
            path.hardlink_to(paths[index % MAX_DISTINCT_CLIP_COUNT])
    values_by_file_name = {
        "wav.scp": list(map(str, paths)),
        "text": ["A FEW WORDS THAT WERE SAID"] * clip_count,
        "utt2spk": [utterance_id[:6] for utterance_id in utterance_ids],
    }
    for file_name, values in values_by_file_name.items():
        lines = (f"{utterance_id} {value}\n" for utterance_id, value in zip(utterance_ids, values, strict=True))
        (data_directory / file_name).write_text("".join(lines))


def measure_import_command(*command: object) -> ProcessMeasurement:
    """Run `command` as a direct child with stderr discarded, and return its time and peak memory. Exit if it fails."""
    start_time = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL)
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"Command {command} failed with exit code {os.waitstatus_to_exitcode(wait_status)}.")
    return ProcessMeasurement(time.perf_counter() - start_time, resource_usage.ru_maxrss / 1e6)


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--clips", type=int, default=100_000, help="number of clips to generate")
    parser.add_argument("--format", default="wav", choices=["wav", "flac"], help="audio format of the clips")
    parser.add_argument("--alone", action="store_true", help="skip the Lhotse baseline")
    options = parser.parse_args()
    khumbu_command = [sys.executable, "-m", "khumbu", "data", "import"]
    lhotse_command = [sys.executable, "-c", "from lhotse.bin.modes import cli; cli()", "kaldi", "import"]
    with TemporaryDirectory() as directory:
        data_directory = Path(directory)
        write_corpus(data_directory, options.clips, options.format)
        measurements = {"khumbu": measure_import_command(*khumbu_command, data_directory, data_directory / "khumbu")}
        if not options.alone:
            for job_count in sorted({1, get_core_count()}):
                measurements[f"Lhotse, -j {job_count}"] = measure_import_command(
                    *lhotse_command, "-j", job_count, data_directory, SAMPLE_RATE, data_directory / "lhotse"
                )
    metrics = {}
    for name, measurement in measurements.items():
        metrics[f"{name}: seconds"] = measurement.elapsed_seconds
        metrics[f"{name}: GB"] = measurement.peak_gigabytes
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
