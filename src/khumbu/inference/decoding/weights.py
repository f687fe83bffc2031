"""The weights of decoding methods, and the `decoding.json` file of a model directory that stores the tuned values."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from khumbu.base.errors import UserError
from khumbu.base.files import check_format_version, read_json, write_json
from khumbu.config.methods import DecodingMethod

DecodingWeights = dict[str, float]
TUNING_FILE_NAME = "decoding.json"
TUNING_FORMAT_VERSION = 1


class WeightSpec(NamedTuple):
    """The default value of a decoding weight, and its step size and bounds for tuning."""

    default: float
    step_size: float
    """The initial step of the compass search."""
    min_value: float = 0
    max_value: float = math.inf


WEIGHT_SPECS = {
    "blank_penalty": WeightSpec(default=0, step_size=1, min_value=-math.inf),
    "prior_weight": WeightSpec(default=1, step_size=0.3),
    "ctc_weight": WeightSpec(default=0.5, step_size=0.3, max_value=1),
    "length_power": WeightSpec(default=1, step_size=1, max_value=1),
    "lm_weight": WeightSpec(default=0.4, step_size=0.2),
    "word_bonus": WeightSpec(default=1, step_size=1, min_value=-math.inf),
    "unknown_penalty": WeightSpec(default=0, step_size=6, min_value=-6),
    "token_lm_weight": WeightSpec(default=0.3, step_size=0.2),
    "lodr_weight": WeightSpec(default=0.1, step_size=0.1),
    "rescore_weight": WeightSpec(default=0.4, step_size=0.2),
    "rescore_bonus": WeightSpec(default=1, step_size=1, min_value=-math.inf),
    "rescore_share": WeightSpec(default=1, step_size=0.5, max_value=1),
    "neural_weight": WeightSpec(default=0.3, step_size=0.2),
    "attention_weight": WeightSpec(default=0.5, step_size=0.3),
}
"""`rescore_share` is the fraction of the first pass's word LM score that the rescoring LM replaces."""
_LEXICON_DEFAULTS = {"lm_weight": 1.2, "word_bonus": 0.0, "rescore_weight": 1.2, "rescore_bonus": 0.0}
"""The defaults that differ in a lexicon search."""

_WEIGHT_NAMES_BY_MODIFIER = {
    "lm": ("lm_weight", "word_bonus", "unknown_penalty"),
    "tokenlm": ("token_lm_weight", "word_bonus"),
    "lodr": ("lodr_weight",),
    "lg": ("lm_weight",),
    "rescore": ("rescore_weight", "rescore_bonus"),
    "neural": ("neural_weight", "rescore_bonus"),
    "attention": ("attention_weight", "rescore_bonus"),
    "nbest": ("rescore_share",),
    "lattice": ("rescore_share",),
}
_HEADS_BY_COST = ("ctc", "hmm", "rnnt", "attention")


def get_default_weights(method: DecodingMethod, outputs_phones: bool = False) -> DecodingWeights:
    """Return the default value of every weight that `method` uses. An HMM head implies `outputs_phones`."""
    weight_names: list[str]
    if method.search == "greedy":
        weight_names = []
    elif method.search == "hlg":
        weight_names = ["blank_penalty", "lm_weight"]
    elif method.head == "attention":
        weight_names = ["ctc_weight", "length_power"]
    elif method.head == "hmm":
        weight_names = ["prior_weight"]
    else:
        weight_names = ["blank_penalty"]
    for modifier in method.modifiers:
        weight_names += _WEIGHT_NAMES_BY_MODIFIER[modifier]
    if "lm" in method.modifiers and "rescore" in method.modifiers:
        weight_names.append("rescore_share")
    weights = {name: float(WEIGHT_SPECS[name].default) for name in weight_names}
    if method.search == "beam" and (outputs_phones or method.head == "hmm"):
        weights.pop("unknown_penalty", None)
        return {name: _LEXICON_DEFAULTS.get(name, weights.get(name, 0.0)) for name in [*weights, "word_bonus"]}
    return weights


def _get_complexity_key(method: DecodingMethod) -> tuple[int, int, int, str]:
    """Return a key that sorts by search type, then by the number of LMs and rescoring passes, then by head cost."""
    if method.search == "greedy":
        search_rank = 0
    elif method.needs_k2:
        search_rank = 2
    else:
        search_rank = 1
    return search_rank, len(method.modifiers), _HEADS_BY_COST.index(method.head), str(method)


@dataclass
class TuningResult:
    """The result of tuning on the dev set. The field names are the keys of `decoding.json`."""

    ranking: list[str] = field(default_factory=list)
    """The names of the evaluated methods, in order of increasing dev error count."""
    weights: dict[str, dict[str, DecodingWeights]] = field(default_factory=dict)
    """The tuned weights, keyed by method name and then by the hash of the LMs that they were tuned with."""
    search: dict[str, int | float] = field(default_factory=dict)
    """The search size settings of the `decode` config section, such as `beam`."""
    level: float | None = None
    """The median peak amplitude of the dev utterances. Much quieter or louder audio is scaled to it."""
    tied: list[str] = field(default_factory=list)
    """The other methods with the same dev error count as `ranking[0]`."""

    def rank_methods(self, error_counts: Mapping[DecodingMethod, int]) -> None:
        """Set `ranking` and `tied` from the dev `error_counts`. Among methods that tie, the simplest is first."""
        methods = sorted(error_counts, key=lambda method: (error_counts[method], _get_complexity_key(method)))
        self.ranking = [str(method) for method in methods]
        self.tied = [str(method) for method in methods[1:] if error_counts[method] == error_counts[methods[0]]]

    def describe_default_method(self) -> str:
        """Return a noun phrase that explains why `ranking[0]` is the default method."""
        if self.tied:
            return f"the simplest of {len(self.tied) + 1} methods that tie on dev"
        return "the best method on dev"

    @classmethod
    def read(cls, directory: Path) -> "TuningResult":
        """Read `decoding.json` from `directory`. Return an empty result if the file does not exist."""
        path = directory / TUNING_FILE_NAME
        if not path.exists():
            return cls()
        content = read_json(path)
        try:
            format_version = content.get("format", TUNING_FORMAT_VERSION)
            check_format_version(path, format_version, TUNING_FORMAT_VERSION)
            return TypeAdapter(cls).validate_python(content)
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path}: does not contain valid tuned weights. Restore or remove the file.") from error

    def write(self, directory: Path) -> None:
        """Write `decoding.json` to `directory`."""
        write_json(directory / TUNING_FILE_NAME, {"format": TUNING_FORMAT_VERSION, **asdict(self)})

    def get_weights(self, method: DecodingMethod, lm_hash: str, outputs_phones: bool = False) -> DecodingWeights:
        """Return the weights of `method` that were tuned with the LMs of `lm_hash`, or otherwise the defaults."""
        tuned_weights = self.weights.get(str(method), {}).get(lm_hash, {})
        return get_default_weights(method, outputs_phones) | tuned_weights
