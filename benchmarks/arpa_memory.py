"""Measure the peak memory of stage 4 on a generated 4-gram ARPA file, by default as large as LibriSpeech's."""

from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory

import numpy as np
from harness import make_argument_parser, print_metrics
from measurement import measure_python_process

from khumbu.config.loader import override_settings
from khumbu.config.recipe import Config
from khumbu.corpus.cuts import Cut, get_manifest_path, write_cuts
from khumbu.lm.arpa_writer import write_arpa_tables
from khumbu.lm.ngram import SPECIAL_WORDS, NgramTable
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import LM, MANIFESTS, TOKENS
from khumbu.recipe.stages.lm import make_lms
from khumbu.text.bpe import train_sentencepiece

VOCABULARY = [*SPECIAL_WORDS, *map("".join, islice(product(ascii_lowercase, repeat=4), 200_000))]
ORDER_FRACTIONS = (0.26, 0.32, 0.42)
"""Fractions of the total n-gram count that are bigrams, trigrams and 4-grams."""


def generate_ngram_tables(ngram_counts: list[int]) -> Iterator[NgramTable]:
    """Yield one table per order, with `ngram_counts[order - 1]` n-grams of constant score.

    Each order extends evenly spaced n-grams of the previous order with random words, so that lookups have no cache
    locality.
    """
    rng = np.random.default_rng(0)
    word_ids = np.arange(len(VOCABULARY), dtype=np.int32)[:, None]
    for order, ngram_count in enumerate(ngram_counts, 1):
        if order > 1:
            parent_indices = np.arange(ngram_count) * len(word_ids) // ngram_count
            word_offsets = rng.integers(len(VOCABULARY), size=len(word_ids))
            # A prime stride gives distinct last words to n-grams with the same parent.
            last_word_ids = (word_offsets[parent_indices] + 7919 * np.arange(ngram_count)) % len(VOCABULARY)
            word_ids = np.column_stack([word_ids[parent_indices], last_word_ids.astype(np.int32)])
        scores = np.broadcast_to(np.float32(-5.3), ngram_count)
        yield NgramTable(word_ids, scores, scores)


def run_lm_stage(work_directory: Path, memory_gb: float) -> None:
    """Write minimal manifests and a tokenizer to `work_directory`, then run stage 4 on its `lm.arpa`."""
    settings = {"lm.arpa": work_directory / "lm.arpa", "lm.memory_gb": memory_gb}
    experiment = Experiment(work_directory, override_settings(Config(), settings), work_directory)
    start_indices = range(len(SPECIAL_WORDS), len(VOCABULARY), 100)
    texts = [" ".join(VOCABULARY[index : index + 20]) for index in start_indices]
    audio_shape = (16000, 16000, 1)
    cuts = [Cut.from_file(f"u{index}", Path("a.wav"), audio_shape, text, None) for index, text in enumerate(texts)]
    for split in "train", "dev":
        write_cuts(get_manifest_path(experiment.get_output_directory(MANIFESTS), split), cuts)
    train_sentencepiece(texts, character_level=True).save(experiment.get_output_directory(TOKENS))
    experiment.get_partial_directory(LM).mkdir(exist_ok=True)
    make_lms(experiment)


def measure_lm_stage(total_ngram_count: int, memory_limits_gb: list[float]) -> dict[str, float]:
    """Generate an ARPA file, and measure stage 4 in a new process with each of `memory_limits_gb` as `lm.memory_gb`."""
    ngram_counts = [len(VOCABULARY), *(round(fraction * total_ngram_count) for fraction in ORDER_FRACTIONS)]
    with TemporaryDirectory() as directory:
        arpa_path = Path(directory, "lm.arpa")
        tables_by_order = ([table] for table in generate_ngram_tables(ngram_counts))
        write_arpa_tables(arpa_path, VOCABULARY, ngram_counts, tables_by_order)
        metrics = {"ARPA file: GB": arpa_path.stat().st_size / 1e9}
        for memory_gb in memory_limits_gb:
            measurement = measure_python_process(__file__, "--stage-in", directory, "--memory-gb", memory_gb)
            metrics[f"lm.memory_gb {memory_gb:g}: s"] = measurement.elapsed_seconds
            metrics[f"lm.memory_gb {memory_gb:g}: peak GB"] = measurement.peak_gigabytes
    return metrics


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--ngrams", type=int, default=145_000_000, help="number of n-grams in the generated LM")
    parser.add_argument("--memory-gb", type=float, nargs="+", default=[2], help="values of lm.memory_gb to measure")
    parser.add_argument("--stage-in", type=Path, help="run stage 4 in this work directory without measuring it")
    options = parser.parse_args()
    if options.stage_in:
        run_lm_stage(options.stage_in, options.memory_gb[0])
    else:
        print_metrics(measure_lm_stage(options.ngrams, options.memory_gb), options.json)


if __name__ == "__main__":
    main()
