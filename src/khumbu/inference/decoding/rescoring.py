"""The second pass: n-best and lattice rescoring of first-pass results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from khumbu.base.arrays import Array
from khumbu.config.methods import DecodingMethod
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.decoding.weights import DecodingWeights
from khumbu.lm.ngram import UNKNOWN_ID
from khumbu.scoring.error_counts import count_errors
from khumbu.search.hypothesis import Hypothesis
from khumbu.search.lattice import Lattice, count_oracle_errors
from khumbu.search.lattice_paths import RescoringParameters, find_nbest_paths
from khumbu.text.lexicon import PhoneTokenizer

NbestLists = list[list[Hypothesis]]
"""The hypotheses of each utterance, best first."""


@dataclass
class FirstPassResult:
    """The n-best lists of a batch of utterances, and their lattices if the search is a k2 method."""

    nbest_lists: NbestLists
    lattices: list[Lattice] | None = None
    output_symbols: Sequence[str] = ()
    """The text of each output label of the lattices."""
    text_scores: dict[str, Array] = field(default_factory=dict)
    """The `(hypotheses,)` log-probabilities of the flattened n-best lists, keyed by the name of the rescoring model.
    They are cached because weight tuning rescores the same lists many times."""

    def count_oracle_errors(self, references: Sequence[str], unit: str, normalizer: str = "none") -> int:
        """Return the oracle error count against `references`: the minimum that any rescoring could achieve."""
        if self.lattices is not None and unit == "word" and normalizer == "none":
            return count_oracle_errors(self.lattices, self.output_symbols, references)
        return sum(
            min(count_errors(reference, hypothesis.text, unit, normalizer).total for hypothesis in hypotheses)
            for reference, hypotheses in zip(references, self.nbest_lists, strict=True)
        )


@dataclass(frozen=True)
class Rescorer:
    """Rescores a `FirstPassResult` with one set of decoding weights."""

    first_pass_result: FirstPassResult
    resources: DecodingResources
    weights: DecodingWeights
    device: torch.device

    def _flatten_hypotheses(self) -> list[Hypothesis]:
        return [hypothesis for hypotheses in self.first_pass_result.nbest_lists for hypothesis in hypotheses]

    def _compute_weighted_scores(self, lm_name: str, weight: float) -> Array | float:
        """Return `weight` times the `(hypotheses,)` log-probabilities of an LM. With `weight` 0 it is not loaded."""
        if not weight:
            return 0
        cached_scores = self.first_pass_result.text_scores
        if lm_name not in cached_scores:
            tokenizer = self.resources.tokenizer
            texts = [tokenizer.normalize_for_lm(hypothesis.text) for hypothesis in self._flatten_hypotheses()]
            is_lexicon_search = isinstance(tokenizer, PhoneTokenizer) and self.first_pass_result.lattices is None
            score_texts = self.resources.get_text_scorer(lm_name, self.device, is_lexicon_search)
            cached_scores[lm_name] = score_texts(texts)
        return weight * cached_scores[lm_name]

    def _rescore_lattices(self, replaced_fraction: float, max_paths: int) -> NbestLists:
        """Search the whole lattices with `replaced_fraction` of their graph scores replaced by the rescoring LM."""
        ngram_model = self.resources.get_ngram("rescore")
        word_ids = self.resources.get_word_ids("rescore")
        output_symbols = self.first_pass_result.output_symbols
        # Each output symbol is a word with a leading space.
        lm_word_ids = np.array([word_ids.get(symbol[1:], UNKNOWN_ID) for symbol in output_symbols], np.int64)
        parameters = RescoringParameters(
            lm=ngram_model.automaton,
            start_state=ngram_model.start_state,
            lm_word_ids=lm_word_ids,
            lm_weight=replaced_fraction * self.weights["lm_weight"],
            replaced_graph_fraction=replaced_fraction,
        )
        lattices = self.first_pass_result.lattices or []
        return [find_nbest_paths(lattice, output_symbols, max_paths, parameters) for lattice in lattices]

    def _compute_nbest_scores(self, method: DecodingMethod, replaced_fraction: float) -> Array:
        """Return the `(hypotheses,)` second-pass scores of the flattened n-best lists."""
        weights = self.weights
        hypotheses = self._flatten_hypotheses()
        word_bonus = weights.get("rescore_bonus", 0)
        replaced_lm_weight = replaced_fraction * weights.get("lm_weight", 0)
        scores = np.array([hypothesis.score + word_bonus * len(hypothesis.text.split()) for hypothesis in hypotheses])
        if "nbest" in method.modifiers:
            graph_scores = np.array([hypothesis.score - hypothesis.acoustic_score for hypothesis in hypotheses])
            scores += self._compute_weighted_scores("rescore", replaced_lm_weight)
            scores -= replaced_fraction * graph_scores
        else:
            scores += self._compute_weighted_scores("rescore", weights.get("rescore_weight", 0))
            scores += self._compute_weighted_scores("neural", weights.get("neural_weight", 0))
            scores += self._compute_weighted_scores("attention", weights.get("attention_weight", 0))
            scores -= self._compute_weighted_scores("word", replaced_lm_weight)
        return scores

    def rescore(self, method: DecodingMethod, max_lattice_paths: int) -> NbestLists:
        """Return the n-best lists after the second pass of `method`, sorted by length-normalized score.

        Lattice rescoring keeps up to `max_lattice_paths` paths with distinct LM states at each lattice state.
        """
        nbest_lists = self.first_pass_result.nbest_lists
        replaced_fraction = self.weights.get("rescore_share", 0.0)
        if "lattice" in method.modifiers:
            if not replaced_fraction:
                return nbest_lists
            return self._rescore_lattices(replaced_fraction, max_lattice_paths)

        length_power = self.weights.get("length_power", 0)

        def compute_normalized_cost(hypothesis: Hypothesis) -> float:
            return -hypothesis.score / (len(hypothesis.tokens) + 1) ** length_power

        new_scores = iter(self._compute_nbest_scores(method, replaced_fraction).tolist())
        rescored_lists = []
        for hypotheses in nbest_lists:
            rescored_hypotheses = [replace(hypothesis, score=next(new_scores)) for hypothesis in hypotheses]
            rescored_lists.append(sorted(rescored_hypotheses, key=compute_normalized_cost))
        return rescored_lists
