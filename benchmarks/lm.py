"""Compare n-gram LM compilation and scores with KenLM, and trigram estimation with icefall's make_kn_lm.py."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from dev_clean import list_utterances
from harness import make_argument_parser, print_metrics, run_baseline
from measurement import measure_median_seconds, measure_python_process

from khumbu.lm.cache import compile_arpa
from khumbu.lm.ngram import BOS_ID, EOS_ID, NgramModel

PARALLEL_SEQUENCE_COUNT = 20_000
MAX_BACKOFF_ATTEMPTS = 20
"""Limit on rejection sampling. A history with almost no backoff probability mass keeps its last sample."""


class NgramSampler:
    """Vectorized ancestral sampling from a backoff n-gram LM, with a fixed seed."""

    def __init__(self, model: NgramModel) -> None:
        self._rng = np.random.default_rng(0)
        self._start_state = model.start_state
        self._automaton = model.automaton
        probabilities = 10.0 ** self._automaton.weight.astype(float)
        probabilities[[0, 1 + BOS_ID]] = 0  # The root node and the unigram <s> are never sampled.
        self._cumulative_probabilities = np.append(0, np.cumsum(probabilities))
        # Sorted, so that a binary search finds whether a state has an arc for a word.
        self._arc_keys = self._automaton.compute_parents().astype(np.int64) << 32 | self._automaton.label

    def sample_word_ids(self, sequence_count: int, step_count: int) -> np.ndarray:
        """Return word IDs of shape (sequence_count, step_count + 1). Each row contains sentences that end in EOS_ID."""
        automaton = self._automaton
        states = np.full(sequence_count, self._start_state)
        word_ids_by_step = []
        for _ in range(step_count):
            nodes = self._sample_nodes(states)
            word_ids = automaton.label[nodes]
            word_ids_by_step.append(word_ids)
            next_states = np.where(nodes < len(automaton.backoff), nodes, automaton.suffix[nodes])
            states = np.where(word_ids == EOS_ID, self._start_state, next_states)
        return np.column_stack([*word_ids_by_step, np.full(sequence_count, EOS_ID)])

    def _sample_nodes(self, states: np.ndarray) -> np.ndarray:
        """Return the node of one sampled next word for each of `states`. Both have shape (sequence_count,).

        A word sampled after backing off is rejected and resampled if the longer history has an explicit n-gram for it.
        """
        automaton = self._automaton
        lower_bounds = self._cumulative_probabilities[automaton.first_child[states]]
        upper_bounds = self._cumulative_probabilities[automaton.first_child[states + 1]]
        total_masses = np.where(states == 0, upper_bounds - lower_bounds, 1)
        uniform_samples = lower_bounds + self._rng.random(len(states)) * total_masses
        nodes = np.searchsorted(self._cumulative_probabilities, uniform_samples, "right") - 1
        backoff_indices = np.flatnonzero(uniform_samples >= upper_bounds)
        for _ in range(MAX_BACKOFF_ATTEMPTS):
            if not len(backoff_indices):
                break
            histories = states[backoff_indices]
            nodes[backoff_indices] = self._sample_nodes(automaton.suffix[histories])
            query_keys = histories.astype(np.int64) << 32 | automaton.label[nodes[backoff_indices]]
            key_indices = np.searchsorted(self._arc_keys, query_keys).clip(max=len(self._arc_keys) - 1)
            backoff_indices = backoff_indices[self._arc_keys[key_indices] == query_keys]
        return nodes


def write_sampled_text(model: NgramModel, word_count: int, output_path: Path) -> None:
    """Write up to `word_count` words sampled from `model` to `output_path`, one sentence per line."""
    # The factor 1.5 allows for end-of-sentence tokens, which do not count as words.
    step_count = int(word_count * 1.5) // PARALLEL_SEQUENCE_COUNT
    word_ids = NgramSampler(model).sample_word_ids(PARALLEL_SEQUENCE_COUNT, step_count).ravel()
    last_index = np.searchsorted(np.cumsum(word_ids != EOS_ID), word_count)
    words = np.array(model.words, object)[word_ids[: last_index + 1]]
    sentences = " ".join(words).split("</s>")
    output_path.write_text("".join(f"{sentence.strip()}\n" for sentence in sentences if sentence.strip()))


def measure_compilation(arpa_path: Path, compiled_directory: Path) -> dict[str, float]:
    """Compile `arpa_path` into `compiled_directory`, and return the compile time, load time and size per n-gram."""
    metrics = measure_median_seconds(
        {"compilation: s": lambda: compile_arpa(arpa_path).save(compiled_directory)}, round_count=3
    )
    timings = measure_median_seconds({"load": lambda: NgramModel.load(compiled_directory)})
    metrics["loading the compiled LM: ms"] = 1000 * timings["load"]
    byte_count = sum(map(os.path.getsize, compiled_directory.iterdir()))
    metrics["bytes per n-gram"] = byte_count / NgramModel.load(compiled_directory).ngram_count
    return metrics


def compare_with_kenlm(
    model: NgramModel, arpa_path: Path, baseline_python: Path, work_directory: Path
) -> dict[str, float]:
    """Return KenLM's time to load `arpa_path`, and its maximum log10 difference from `model` on in-vocabulary words."""
    sentences = [utterance.text.lower() for utterance in list_utterances("evaluation")]
    text_path = work_directory / "text"
    text_path.write_text("\n".join(sentences))
    load_seconds, kenlm_scores = run_baseline(baseline_python, "score_with_kenlm", arpa_path, text_path)
    khumbu_scores = model.score_sentences([model.encode_words(sentence.split()) for sentence in sentences])[1]
    differences = (
        abs(khumbu_score - kenlm_score)
        for khumbu_score, kenlm_score in zip(khumbu_scores, kenlm_scores, strict=True)
        if kenlm_score is not None
    )
    return {"KenLM loading: s": load_seconds, "largest difference from KenLM, log10": max(differences)}


def measure_estimation(text_path: Path, icefall_directory: Path | None, work_directory: Path) -> dict[str, float]:
    """Return the time and peak memory of each command that estimates a trigram LM from `text_path`."""
    khumbu_arguments = ["-m", "khumbu", "lm", "train", text_path, work_directory / "khumbu.arpa"]
    arguments_by_name = {
        "khumbu lm train": khumbu_arguments,
        "khumbu lm train --memory-gb 0.5": [*khumbu_arguments, "--memory-gb", "0.5"],
    }
    if icefall_directory:
        script_path = icefall_directory / "icefall/shared/make_kn_lm.py"
        output_path = work_directory / "icefall.arpa"
        arguments_by_name["make_kn_lm.py"] = [script_path, "-ngram-order", "3", "-text", text_path, "-lm", output_path]
    metrics = {"words": float(len(text_path.read_text().split()))}
    for name, arguments in arguments_by_name.items():
        measurement = measure_python_process(*arguments)
        metrics[f"{name}: s"] = measurement.elapsed_seconds
        metrics[f"{name}: peak GB"] = measurement.peak_gigabytes
    return metrics


def main() -> None:
    parser = make_argument_parser(__doc__, with_icefall_option=True)
    parser.add_argument("lm", type=Path, help="ARPA file of a large word LM")
    parser.add_argument("--peers", type=Path, help="Python interpreter of an environment with kenlm")
    parser.add_argument("--words", type=int, default=10_000_000, help="number of words to sample as training text")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        work_directory = Path(directory)
        compiled_directory = work_directory / "lm"
        metrics = measure_compilation(options.lm, compiled_directory)
        model = NgramModel.load(compiled_directory)
        if options.peers:
            metrics |= compare_with_kenlm(model, options.lm, options.peers, work_directory)
        text_path = work_directory / "sampled"
        write_sampled_text(model, options.words, text_path)
        metrics |= measure_estimation(text_path, options.icefall, work_directory)
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
