"""Compare CTC beam search with shallow fusion against pyctcdecode and flashlight, and measure contextual biasing.

The searches run on cached wav2vec 2.0 outputs, with beam size 32 on one thread. Each decoder is tuned on half of
dev-clean-2's speakers and evaluated on the other half.
"""

import json
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import kaldialign
import torch
from dev_clean import MODEL_NAME, SPLIT_NAMES, DevSplit, get_log_probs_path, load_dev_split
from harness import SHARED_DATA_DIRECTORY, compute_wer, make_argument_parser, print_metrics, run_baseline
from measurement import measure_median_seconds

import khumbu
from khumbu.config.methods import DecodingMethod
from khumbu.config.recipe import DecodeConfig
from khumbu.inference.decoding.decoder import Decoder
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.decoding.tuning import WeightTuner
from khumbu.inference.decoding.weights import DecodingWeights, get_default_weights

DECODE_CONFIG = DecodeConfig(beam=32)
BEAM_METHOD = DecodingMethod.parse("ctc-beam-lm")
GREEDY_METHOD = DecodingMethod("ctc", "greedy")
GAP_SYMBOL = "*"
"""The missing word of an insertion or a deletion in a word alignment."""


class SearchRun(NamedTuple):
    """A decoder's median wall-clock time on the evaluation split, and one hypothesis per utterance."""

    elapsed_seconds: float
    hypotheses: list[str]


def decode_split(decoder: Decoder, method: DecodingMethod, weights: DecodingWeights, split: DevSplit) -> list[str]:
    """Return the best hypothesis for each utterance of `split`."""
    search_inputs = list(map(torch.from_numpy, split.log_probs))
    result = decoder.run_first_pass(method, weights, search_inputs, max_hypotheses=1)
    return [nbest_list[0].text for nbest_list in result.nbest_lists]


def select_hotwords(references: Sequence[str]) -> tuple[set[str], list[str]]:
    """Return the words that occur once in `references`, and a hotword list of them plus as many distractors.

    The distractors are LibriTTS words that do not occur in `references`.
    """
    word_counts = Counter(" ".join(references).split())
    rare_words = {word for word, occurrence_count in word_counts.items() if occurrence_count == 1}
    libritts_words = set((SHARED_DATA_DIRECTORY / "text/libritts.txt").read_text().split())
    unseen_words = sorted(libritts_words - word_counts.keys())
    distractors = random.Random(0).sample(unseen_words, len(rare_words))
    return rare_words, sorted(rare_words) + distractors


def compute_biasing_metrics(
    references: Sequence[str], hypotheses: Iterable[str], rare_words: set[str]
) -> tuple[float, float]:
    """Return the recall of `rare_words` and the WER on all other words, both in percent.

    Every insertion counts towards that WER, including the insertion of a hotword.
    """
    recalled_count = 0
    other_word_count = 0
    other_error_count = 0
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        for reference_word, hypothesis_word in kaldialign.align(reference.split(), hypothesis.split(), GAP_SYMBOL):
            if reference_word in rare_words:
                recalled_count += reference_word == hypothesis_word
            else:
                other_word_count += reference_word != GAP_SYMBOL
                other_error_count += reference_word != hypothesis_word
    return 100 * recalled_count / len(rare_words), 100 * other_error_count / other_word_count


def run_baseline_decoders(
    baseline_python: Path, arpa_path: Path, symbols: Sequence[str], tuning_texts: list[str]
) -> dict[str, SearchRun]:
    """Tune and time pyctcdecode and flashlight under the interpreter `baseline_python`, on the cached model outputs."""
    task = {
        "symbols": [symbol.lower() for symbol in symbols],
        "log_probs_paths": {split: str(get_log_probs_path(split)) for split in SPLIT_NAMES},
        "tuning_texts": tuning_texts,
    }
    runs = {}
    with TemporaryDirectory() as directory:
        task_path = Path(directory, "task.json")
        task_path.write_text(json.dumps(task))
        for name in "pyctcdecode", "flashlight":
            runs[name] = SearchRun(*run_baseline(baseline_python, "run_ctc_search", name, arpa_path, task_path))
    return runs


def measure_searches(arpa_path: Path, baseline_python: Path | None) -> dict[str, float]:
    """Return each decoder's WER and RTFx with the LM `arpa_path`, and khumbu's accuracy with and without hotwords."""
    tuning_split = load_dev_split("tuning")
    evaluation_split = load_dev_split("evaluation")
    references = evaluation_split.texts
    torch.set_num_threads(1)
    loaded_model = khumbu.load(MODEL_NAME, "cpu").loaded_model
    resources = DecodingResources({"word": arpa_path}, loaded_model.tokenizer)
    decoder = Decoder(loaded_model, resources, DECODE_CONFIG)
    tuning_inputs = {"ctc": list(map(torch.from_numpy, tuning_split.log_probs))}
    tuned_weights, _ = WeightTuner(decoder, tuning_inputs, tuning_split.texts, "word").tune(BEAM_METHOD)

    run_tuned_search = partial(decode_split, decoder, BEAM_METHOD, tuned_weights, evaluation_split)
    timings = measure_median_seconds({"khumbu": run_tuned_search}, round_count=3)
    runs = {"khumbu": SearchRun(timings["khumbu"], run_tuned_search())}
    if baseline_python:
        runs |= run_baseline_decoders(baseline_python, arpa_path, loaded_model.tokenizer.symbols, tuning_split.texts)
    greedy_hypotheses = decode_split(decoder, GREEDY_METHOD, {}, evaluation_split)
    untuned_hypotheses = decode_split(decoder, BEAM_METHOD, get_default_weights(BEAM_METHOD), evaluation_split)
    metrics = {
        "greedy: WER": compute_wer(references, greedy_hypotheses),
        "khumbu, untuned: WER": compute_wer(references, untuned_hypotheses),
    }
    for name, run in runs.items():
        metrics[f"{name}: WER"] = compute_wer(references, run.hypotheses)
        metrics[f"{name}: RTFx"] = evaluation_split.audio_seconds / run.elapsed_seconds

    rare_words, hotwords = select_hotwords(references)
    biased_decoder = Decoder(loaded_model, resources, DECODE_CONFIG, hotwords)
    hypotheses_by_condition = {
        "no hotwords": runs["khumbu"].hypotheses,
        f"{len(hotwords)} hotwords": decode_split(biased_decoder, BEAM_METHOD, tuned_weights, evaluation_split),
    }
    for condition, hypotheses in hypotheses_by_condition.items():
        recall, other_word_wer = compute_biasing_metrics(references, hypotheses, rare_words)
        metrics[f"{condition}: recall of words that occur once"] = recall
        metrics[f"{condition}: WER on other words"] = other_word_wer
    return metrics


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("lm", type=Path, help="ARPA file of a large word LM")
    parser.add_argument(
        "--peers", type=Path, help="Python interpreter with kenlm, pyctcdecode, flashlight-text and kaldialign"
    )
    options = parser.parse_args()
    print_metrics(measure_searches(options.lm, options.peers), options.json)


if __name__ == "__main__":
    main()
