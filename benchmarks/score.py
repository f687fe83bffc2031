"""Measure `khumbu score` on a large test set against jiwer and sclite, on one long transcript, and on ten utterances.

All times include start-up.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from subprocess import check_output
from tempfile import TemporaryDirectory

import numpy as np
from harness import SHARED_DATA_DIRECTORY, make_argument_parser, print_metrics
from measurement import measure_command, measure_median_seconds

UTTERANCE_COUNT = 100_000
LONG_TRANSCRIPT_WORD_COUNT = 50_000
ERROR_PROBABILITY = 0.1
LINE_FORMATS_BY_SUFFIX = {"": "{utterance_id} {text}\n", ".trn": "{text} ({utterance_id})\n", ".txt": "{text}\n"}
"""The transcript formats of Kaldi, sclite and jiwer."""

KHUMBU_COMMAND = [sys.executable, "-m", "khumbu", "score", "ref", "hyp", "--json"]
JIWER_COMMAND = [str(Path(sys.executable).with_name("jiwer")), "-r", "ref.txt", "-h", "hyp.txt"]
SCLITE_COMMAND = "sctk sclite -r ref.trn trn -h hyp.trn trn -i rm -o sum stdout -f 0".split()  # noqa: SIM905


def add_random_errors(reference: list[str], vocabulary: list[str], rng: np.random.Generator) -> list[str]:
    """Return a copy of `reference` in which each word has an error with probability ERROR_PROBABILITY.

    70% of the errors are substitutions, 15% are deletions and 15% are insertions.
    """
    random_word_ids = rng.integers(len(vocabulary), size=len(reference)).tolist()
    scaled_samples = (rng.random(len(reference)) / ERROR_PROBABILITY).tolist()
    hypothesis = []
    for word, random_word_id, scaled_sample in zip(reference, random_word_ids, scaled_samples, strict=True):
        if scaled_sample > 1:
            hypothesis.append(word)
        elif scaled_sample < 0.7:  # Substitution.
            hypothesis.append(vocabulary[random_word_id])
        elif scaled_sample < 0.85:  # Deletion.
            continue
        else:  # Insertion.
            hypothesis += [word, vocabulary[random_word_id]]
    return hypothesis


def write_scoring_inputs(directory: Path, references: list[list[str]]) -> None:
    """Write `references` as `ref`, and hypotheses with random errors as `hyp`, in each of LINE_FORMATS_BY_SUFFIX."""
    rng = np.random.default_rng(0)
    vocabulary = sorted(set().union(*references))
    hypotheses = [add_random_errors(reference, vocabulary, rng) for reference in references]
    for file_stem, transcripts in ("ref", references), ("hyp", hypotheses):
        for suffix, line_format in LINE_FORMATS_BY_SUFFIX.items():
            lines = (
                line_format.format(utterance_id=f"s{index // 500}-{index}", text=" ".join(words))
                for index, words in enumerate(transcripts)
            )
            (directory / (file_stem + suffix)).write_text("".join(lines))


def measure_large_test_set(directory: Path, sentences: list[list[str]]) -> dict[str, float]:
    """Return each scorer's time, and khumbu's and jiwer's WER, for `sentences` repeated to UTTERANCE_COUNT."""
    write_scoring_inputs(directory, [sentences[index % len(sentences)] for index in range(UTTERANCE_COUNT)])
    run_command = partial(check_output, cwd=directory, text=True)
    commands = {"khumbu": KHUMBU_COMMAND, "jiwer": JIWER_COMMAND}
    if shutil.which("sctk"):
        commands["sclite"] = SCLITE_COMMAND
    workloads = {f"{name}: seconds": partial(run_command, command) for name, command in commands.items()}
    metrics = measure_median_seconds(workloads, round_count=3)
    metrics["khumbu: WER"] = json.loads(run_command(KHUMBU_COMMAND))["wer"]
    metrics["jiwer: WER"] = 100 * float(run_command(JIWER_COMMAND))
    return metrics


def measure_long_transcript(directory: Path, words: list[str]) -> dict[str, float]:
    """Return the time and peak memory of `khumbu score` on one utterance whose reference is `words`."""
    write_scoring_inputs(directory, [words])
    measurement = measure_command("score", directory / "ref", directory / "hyp")
    label = f"one transcript of {len(words):,} words"
    return {f"{label}: seconds": measurement.elapsed_seconds, f"{label}: GB": measurement.peak_gigabytes}


def measure_startup(directory: Path, sentences: list[list[str]]) -> dict[str, float]:
    """Return the time of `khumbu score` on the first ten of `sentences`, which is dominated by start-up."""
    write_scoring_inputs(directory, sentences[:10])
    workload = partial(check_output, KHUMBU_COMMAND, cwd=directory, text=True)
    return measure_median_seconds({"ten utterances: seconds": workload})


def main() -> None:
    options = make_argument_parser(__doc__).parse_args()
    text = (SHARED_DATA_DIRECTORY / "text/libritts.txt").read_text()
    sentences = [words for words in map(str.split, text.splitlines()) if len(words) > 3]
    with TemporaryDirectory() as directory:
        metrics = measure_large_test_set(Path(directory), sentences)
        metrics |= measure_long_transcript(Path(directory), text.split()[:LONG_TRANSCRIPT_WORD_COUNT])
        metrics |= measure_startup(Path(directory), sentences)
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
