"""Tunes decoding weights on the dev set, from encoder output that is computed once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from torch import Tensor

from khumbu.config.methods import DecodingMethod
from khumbu.inference.decoding.decoder import Decoder
from khumbu.inference.decoding.rescoring import FirstPassResult, NbestLists
from khumbu.inference.decoding.weights import WEIGHT_SPECS, DecodingWeights, get_default_weights
from khumbu.scoring.error_counts import count_errors
from khumbu.search.lexicon import compute_uniform_word_score
from khumbu.text.lexicon import PhoneTokenizer

ErrorCounter = Callable[[DecodingWeights], int]
"""Decodes the dev set with a set of weights, and returns the error count."""

MAX_TRIALS = 60
"""The compass search stops after it has evaluated this many distinct sets of weights."""
_LM_WEIGHT_NAMES = ("lm_weight", "token_lm_weight", "rescore_weight", "neural_weight")
_COUPLED_WEIGHT_NAMES = (
    ("lm_weight", "word_bonus"),
    ("token_lm_weight", "word_bonus"),
    ("rescore_weight", "rescore_bonus"),
)
"""A larger LM weight needs a larger word bonus, so the search also changes each of these pairs together."""


def _generate_steps(weight_names: Sequence[str], step_scale: float) -> Iterator[DecodingWeights]:
    """Yield the compass search steps: an increase and a decrease of each weight, then of each coupled pair."""
    name_groups: list[tuple[str, ...]] = [(name,) for name in weight_names]
    name_groups += [pair for pair in _COUPLED_WEIGHT_NAMES if all(name in weight_names for name in pair)]
    for name_group in name_groups:
        for signed_scale in step_scale, -step_scale:
            yield {name: signed_scale * WEIGHT_SPECS[name].step_size for name in name_group}


def _is_within_bounds(weights: DecodingWeights) -> bool:
    return all(WEIGHT_SPECS[name].min_value <= value <= WEIGHT_SPECS[name].max_value for name, value in weights.items())


def minimize_errors(
    error_counter: ErrorCounter, initial_candidates: Sequence[DecodingWeights], weight_names: Sequence[str]
) -> tuple[DecodingWeights, int]:
    """Minimize `error_counter` by compass search over `weight_names`. Return the best weights and their error count.

    The search starts from `initial_candidates[0]`, and its result is compared with the other candidates. Only a strict
    improvement is accepted, so the earlier candidate wins a tie.
    """
    error_count_cache: dict[tuple[float, ...], int] = {}

    def get_error_count(weights: DecodingWeights) -> int:
        cache_key = tuple(weights[name] for name in initial_candidates[0])
        if cache_key not in error_count_cache:
            error_count_cache[cache_key] = error_counter(weights)
        return error_count_cache[cache_key]

    def repeat_step(weights: DecodingWeights, step: DecodingWeights) -> DecodingWeights:
        """Add `step` to `weights` for as long as that reduces the error count."""
        while get_error_count(weights) > 0 and len(error_count_cache) < MAX_TRIALS:
            changed_weights = {name: round(weights[name] + delta, 4) for name, delta in step.items()}
            candidate = weights | changed_weights
            if not _is_within_bounds(changed_weights) or get_error_count(candidate) >= get_error_count(weights):
                break
            weights = candidate
        return weights

    best_weights = initial_candidates[0]
    for step_scale in 1, 0.5:
        previous_weights = None
        while previous_weights != best_weights:
            previous_weights = best_weights
            for step in _generate_steps(weight_names, step_scale):
                best_weights = repeat_step(best_weights, step)
    best_weights = min([best_weights, *initial_candidates[1:]], key=get_error_count)
    return best_weights, get_error_count(best_weights)


class WeightTuner:
    """Tunes each decoding method starting from the next simpler one, whose result is always among its candidates.

    On the dev set, a search with an LM is therefore never worse than without it, and rescoring is never worse than its
    first pass.
    """

    def __init__(
        self,
        decoder: Decoder,
        search_inputs: Mapping[str, Sequence[Tensor]],
        references: Sequence[str],
        unit: str,
        normalizer: str = "none",
    ) -> None:
        """`search_inputs` contains each utterance's `(frames, dim)` `Model.compute_search_input`, keyed by head.

        `unit` and `normalizer` are the arguments of `count_errors`.
        """

        @cache
        def count_utterance_errors(utterance_index: int, text: str) -> int:
            return count_errors(references[utterance_index], text, unit, normalizer).total

        self._decoder = decoder
        self._search_inputs = search_inputs
        self._count_utterance_errors = count_utterance_errors
        self._tuned_results: dict[DecodingMethod, tuple[DecodingWeights, int]] = {}
        self._first_pass_results: dict[DecodingMethod, FirstPassResult] = {}

    def tune(self, method: DecodingMethod) -> tuple[DecodingWeights, int]:
        """Return the best weights found for `method` and their error count. The result is cached."""
        if method not in self._tuned_results:
            self._tuned_results[method] = self._optimize_weights(method)
        return self._tuned_results[method]

    def sweep_lm_weight(self, method: DecodingMethod) -> tuple[float, dict[float, int]] | None:
        """Return the tuned weight of the last LM of `method`, and the error count at that and several other values.

        All other weights keep their tuned values. Return None if `method` has no LM weight.
        """
        weights, tuned_error_count = self.tune(method)
        lm_weight_names = [name for name in _LM_WEIGHT_NAMES if name in weights]
        if not lm_weight_names:
            return None
        weight_name = lm_weight_names[-1]
        tuned_value = weights[weight_name]
        error_counter = self._make_error_counter(method)
        max_value = max(1, 1.5 * tuned_value)
        sweep_values = {round(fraction * max_value, 2) for fraction in (0, 0.25, 0.5, 0.75, 1)}
        error_counts = {tuned_value: tuned_error_count}
        for value in sweep_values - {tuned_value}:
            error_counts[value] = error_counter(weights | {weight_name: value})
        return tuned_value, error_counts

    def _count_one_best_errors(self, nbest_lists: NbestLists) -> int:
        return sum(
            self._count_utterance_errors(utterance_index, hypotheses[0].text)
            for utterance_index, hypotheses in enumerate(nbest_lists)
        )

    def _get_first_pass_result(self, method: DecodingMethod) -> FirstPassResult:
        """Return the cached result of the first-pass method `method` with its tuned weights."""
        if method not in self._first_pass_results:
            weights, _ = self.tune(method)
            search_inputs = self._search_inputs[method.head]
            self._first_pass_results[method] = self._decoder.run_first_pass(method, weights, search_inputs)
        return self._first_pass_results[method]

    def _make_error_counter(self, method: DecodingMethod) -> ErrorCounter:
        """Return the tuning objective of `method`. For a rescoring method, it repeats only the second pass."""
        if method == method.first_pass_method:
            search_inputs = self._search_inputs[method.head]

            def count_first_pass_errors(weights: DecodingWeights) -> int:
                result = self._decoder.run_first_pass(method, weights, search_inputs, max_hypotheses=1)
                return self._count_one_best_errors(result.nbest_lists)

            return count_first_pass_errors

        first_pass_result = self._get_first_pass_result(method.first_pass_method)
        encoder_out = self._search_inputs.get("attention", ())

        def count_second_pass_errors(weights: DecodingWeights) -> int:
            nbest_lists = self._decoder.run_second_pass(method, weights, first_pass_result, encoder_out)
            return self._count_one_best_errors(nbest_lists)

        return count_second_pass_errors

    def _optimize_weights(self, method: DecodingMethod) -> tuple[DecodingWeights, int]:
        default_weights = get_default_weights(method, self._decoder.outputs_phones)
        has_second_pass = method != method.first_pass_method
        if has_second_pass:
            simpler_method = method.first_pass_method
        else:
            simpler_method = DecodingMethod(method.head, method.search, method.modifiers[:-1])
        inherited_weights: DecodingWeights = {}
        if simpler_method != method:
            inherited_weights, _ = self.tune(simpler_method)
        # With the additional weights at 0, the second candidate reproduces the result of the simpler method.
        zero_weights = dict.fromkeys(default_weights, 0.0)
        initial_candidates = [default_weights | inherited_weights, zero_weights | inherited_weights]
        tokenizer = self._decoder.tokenizer
        if isinstance(tokenizer, PhoneTokenizer) and method.modifiers == ("lm",):
            # The LM replaces the uniform word score, for which the inherited `word_bonus` was tuned.
            initial_candidates[0]["word_bonus"] = default_weights["word_bonus"]
            initial_candidates[1]["word_bonus"] += compute_uniform_word_score(tokenizer)

        fixed_names: set[str] = set()
        if has_second_pass:
            fixed_names.update(inherited_weights)
        elif self._decoder.model.ctc is None:
            fixed_names.add("ctc_weight")
        tunable_names = [name for name in default_weights if name not in fixed_names]
        return minimize_errors(self._make_error_counter(method), initial_candidates, tunable_names)
