"""Rules for when each setting takes effect. A setting without a rule always takes effect.

`initial_model` is the architecture of `train.init`, or None when training from scratch.
"""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from khumbu.config.loader import iterate_config_fields
from khumbu.config.model import ModelConfig
from khumbu.config.recipe import Config


class ApplicabilityRule(NamedTuple):
    """A condition, evaluated for one config, that a group of settings requires in order to take effect."""

    key_patterns: str
    """The keys that the rule covers, as space-separated glob patterns such as `model.light.*`."""
    is_met: bool
    requirement: str
    """The description of the condition, which completes the message "KEY has no effect without ..."."""
    controlling_keys: str
    """Glob patterns for the keys whose values determine `is_met`."""


def matches_key(key: str, patterns: str) -> bool:
    """Return whether `key` matches any of the space-separated glob `patterns`."""
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


# The keys that determine the encoder, the heads, the decoding methods and the optimizer.
_ENCODER_KEYS = "model.encoder train.init"
_HEAD_KEYS = "model.heads train.init"
_METHOD_KEYS = "decode.methods model.heads tokens.unit loss.ctc_topology train.init"
_OPTIMIZER_KEYS = "train.optimizer model.encoder train.init"
_TRAINING_KEYS = (
    "loss.* augment.* corpus.noise features.speeds model.*dropout model.pretrained.mask_share train.*_seconds "
    "train.optimizer train.*lr* train.weight_decay train.frozen_layers train.freeze train.cache train.compile "
    "train.seed train.checkpoint_minutes train.keep_epochs train.gpus train.nodes"
)


def _inherits_whisper_tokenizer(config: Config, initial_model: ModelConfig | None) -> bool:
    is_whisper = (
        initial_model is not None and initial_model.attention.positions > 0 and config.model.heads == ("attention",)
    )
    return is_whisper and not _requests_new_tokenizer(config)


def _requests_new_tokenizer(config: Config) -> bool:
    tokens = config.tokens
    has_vocabulary_settings = tokens.size is not None or tokens.unit != "bpe"
    return tokens.inherit == "never" or (tokens.inherit == "auto" and has_vocabulary_settings)


def _iterate_corpus_rules(config: Config) -> Iterator[ApplicabilityRule]:
    corpus = config.corpus
    yield ApplicabilityRule(
        "corpus.dev_share", not corpus.dev, "a dev set that is held out from train: remove corpus.dev", "corpus.dev"
    )
    yield ApplicabilityRule(
        "corpus.source", not corpus.manifests, "local/data.sh: remove corpus.manifests", "corpus.manifests"
    )
    yield ApplicabilityRule("augment.noise_*", bool(corpus.noise), "corpus.noise", "corpus.noise")


def _iterate_token_rules(config: Config, initial_model: ModelConfig | None) -> Iterator[ApplicabilityRule]:
    tokens = config.tokens
    yield ApplicabilityRule("tokens.lexicon", tokens.unit == "phone", "tokens.unit: phone", "tokens.unit")
    yield ApplicabilityRule("tokens.size", tokens.unit == "bpe", "tokens.unit: bpe", "tokens.unit")
    yield ApplicabilityRule("tokens.inherit", initial_model is not None, "train.init", "train.init")
    if tokens.inherit == "always":
        yield ApplicabilityRule(
            "tokens.size tokens.unit", False, "a new vocabulary: remove tokens.inherit", "tokens.inherit"
        )
        if initial_model is not None and initial_model.attention.positions:
            is_attention_only = config.model.heads == ("attention",)
            yield ApplicabilityRule(
                "tokens.inherit", is_attention_only, "model.heads: [attention], for Whisper's tokens", _HEAD_KEYS
            )


def _iterate_decoding_rules(config: Config, initial_model: ModelConfig | None) -> Iterator[ApplicabilityRule]:
    lm = config.lm
    resources = {name for method in config.methods for name in method.required_resources}
    first_head = config.model.heads[0]
    uses_graph = not resources.isdisjoint({"hlg", "lg"})
    uses_word_lm = uses_graph or "word" in resources
    uses_rescore_lm = "rescore" in resources
    uses_arpa = uses_word_lm or (uses_rescore_lm and lm.rescore_arpa is None)
    interpolates = lm.arpa_weight < 1
    estimates_word_lm = uses_word_lm and (lm.arpa is None or interpolates)
    estimates_rescore_lm = uses_rescore_lm and ((lm.rescore_arpa or lm.arpa) is None or interpolates)
    estimates_ngram = estimates_word_lm or estimates_rescore_lm or "token" in resources
    trains_neural_lm = "neural" in resources and lm.neural == "train"

    def make_method_rule(
        key_patterns: str, is_met: bool, example_search: str, extra_requirement: str = ""
    ) -> ApplicabilityRule:
        requirement = f"a method that uses it: add one such as {first_head}-{example_search} to decode.methods"
        return ApplicabilityRule(
            key_patterns, is_met, requirement + extra_requirement, "decode.methods lm.*arpa* lm.neural"
        )

    interpolation_hint = ", and lm.arpa_weight below 1 to interpolate the estimated n-gram LM with the ARPA LM"
    word_lm_hint = interpolation_hint if lm.arpa else ""
    rescore_lm_hint = interpolation_hint if lm.rescore_arpa or lm.arpa else ""
    yield make_method_rule("lm.text", estimates_ngram or trains_neural_lm, "beam-lm", word_lm_hint)
    yield make_method_rule("lm.prune", estimates_ngram, "beam-lm", word_lm_hint)
    yield make_method_rule("lm.order", estimates_word_lm, "beam-lm", word_lm_hint)
    yield make_method_rule("lm.rescore_order", estimates_rescore_lm, "beam-rescore", rescore_lm_hint)
    yield make_method_rule("lm.arpa", uses_arpa, "beam-lm")
    yield make_method_rule("lm.rescore_arpa", uses_rescore_lm, "beam-rescore")
    yield make_method_rule("lm.token_order", "token" in resources, "beam-tokenlm")
    yield make_method_rule("lm.neural*", "neural" in resources, "beam-neural")
    yield ApplicabilityRule("lm.neural_*", lm.neural == "train", "lm.neural: train", "lm.neural")
    yield ApplicabilityRule(
        "lm.graph_max_ngrams", uses_graph, "a ctc-hlg or rnnt-fast-beam-lg method in decode.methods", _METHOD_KEYS
    )
    uses_external_lm = (uses_arpa and lm.arpa is not None) or (uses_rescore_lm and lm.rescore_arpa is not None)
    yield ApplicabilityRule(
        "lm.arpa_weight", uses_external_lm, "lm.arpa, and a method that uses it", f"{_METHOD_KEYS} lm.*arpa"
    )
    has_beam_search = any(method.search == "beam" for method in config.methods)
    uses_hotword_prompt = _inherits_whisper_tokenizer(config, initial_model)
    yield make_method_rule("decode.hotwords", has_beam_search or uses_hotword_prompt, "beam")
    yield ApplicabilityRule(
        "decode.hotword_bonus",
        not uses_hotword_prompt,
        "a model other than Whisper, which receives hotwords as a prompt",
        _HEAD_KEYS,
    )


def _iterate_encoder_rules(config: Config, initial_model: ModelConfig | None) -> Iterator[ApplicabilityRule]:
    model = config.model
    has_top_encoder = model.is_pretrained and model.pretrained.top
    light_requirement = "model.pretrained.top: true" if model.is_pretrained else "model.encoder: light"
    yield ApplicabilityRule(
        "model.light.*", model.encoder == "light" or has_top_encoder, light_requirement, _ENCODER_KEYS
    )
    is_zipformer = model.encoder == "zipformer"
    yield ApplicabilityRule(
        "model.zipformer.* model.left_context_frames", is_zipformer, "model.encoder: zipformer", _ENCODER_KEYS
    )
    causal_keys = "model.chunk_frames model.left_context_frames model.light.chunked"
    yield ApplicabilityRule(causal_keys, model.causal, "model.causal: true", "model.causal train.init")

    pretrained_keys = "model.pretrained.* train.frozen_layers train.cache train.pretrained_lr"
    yield ApplicabilityRule(
        pretrained_keys, model.is_pretrained, "a wav2vec 2.0 or Whisper model as train.init", _ENCODER_KEYS
    )
    yield ApplicabilityRule(
        "model.pretrained.top_dropout", has_top_encoder, "model.pretrained.top: true", "model.pretrained.top"
    )
    yield ApplicabilityRule(
        "model.pretrained.padded", model.encoder == "whisper", "a Whisper model as train.init", _ENCODER_KEYS
    )
    has_trainable_layers = config.train.frozen_layers < model.pretrained.layers
    yield ApplicabilityRule(
        "model.pretrained.dropout", has_trainable_layers, "a lower train.frozen_layers", "train.frozen_layers"
    )
    fbank_requirement = "an encoder with fbank input. For a pretrained encoder, use model.pretrained.mask_share"
    yield ApplicabilityRule("augment.*", not model.is_pretrained, fbank_requirement, _ENCODER_KEYS)


def _iterate_head_rules(config: Config, initial_model: ModelConfig | None) -> Iterator[ApplicabilityRule]:
    model = config.model
    transducer_keys = (
        "model.predictor_dim model.joiner_dim model.context "
        "loss.rnnt_topology loss.prune_range loss.simple_weight loss.lm_scale"
    )
    yield ApplicabilityRule(transducer_keys, "rnnt" in model.heads, "rnnt in model.heads", _HEAD_KEYS)
    yield ApplicabilityRule(
        "loss.ctc_* loss.consistency_weight", "ctc" in model.heads, "ctc in model.heads", _HEAD_KEYS
    )
    yield ApplicabilityRule("loss.ctc_weight", len(model.heads) > 1, "a second head in model.heads", _HEAD_KEYS)
    yield ApplicabilityRule("model.biphones", "hmm" in model.heads, "hmm in model.heads", _HEAD_KEYS)
    uses_engine = not {"ctc", "rnnt"}.isdisjoint(model.heads)
    yield ApplicabilityRule("loss.engine", uses_engine, "ctc or rnnt in model.heads", _HEAD_KEYS)
    has_warmup = not {"rnnt", "hmm"}.isdisjoint(model.heads) or config.view_count == 2
    warmup_controlling_keys = f"{_HEAD_KEYS} loss.consistency_weight"
    yield ApplicabilityRule(
        "loss.warmup_steps",
        has_warmup,
        "rnnt or hmm in model.heads, or loss.consistency_weight",
        warmup_controlling_keys,
    )
    yield ApplicabilityRule(
        "model.attention.* loss.label_smoothing", "attention" in model.heads, "attention in model.heads", _HEAD_KEYS
    )
    whisper_requirement = "a Whisper model as train.init, with its original tokenizer and only the attention head"
    yield ApplicabilityRule(
        "model.attention.language", _inherits_whisper_tokenizer(config, initial_model), whisper_requirement, _HEAD_KEYS
    )


def _iterate_optimizer_rules(config: Config, initial_model: ModelConfig | None) -> Iterator[ApplicabilityRule]:
    model = config.model
    yield ApplicabilityRule(_TRAINING_KEYS, config.train.epochs > 0, "training, and train.epochs is 0", "train.epochs")
    is_muon = config.optimizer == "muon"
    yield ApplicabilityRule("train.weight_decay train.pretrained_lr", is_muon, "train.optimizer: muon", _OPTIMIZER_KEYS)
    yield ApplicabilityRule(
        "train.lr_batches train.lr_epochs", not is_muon, "train.optimizer: scaled-adam", _OPTIMIZER_KEYS
    )
    has_schedules = model.encoder == "zipformer" and initial_model is None
    yield ApplicabilityRule(
        "train.schedule_seconds", has_schedules, "a Zipformer that is trained from scratch", _ENCODER_KEYS
    )
    if config.train.compile == "always":
        is_compilable = not model.is_pretrained and not model.causal
        requirement = "a light or Zipformer encoder that is not causal"
        yield ApplicabilityRule("train.compile", is_compilable, requirement, f"{_ENCODER_KEYS} model.causal")
    if initial_model is None or not model.is_pretrained or not is_muon:
        return
    adds_top_encoder = model.pretrained.top and not initial_model.pretrained.top
    inherited_heads = set() if adds_top_encoder else set(model.heads) & set(initial_model.heads)
    has_new_weights = inherited_heads != set(model.heads) or _requests_new_tokenizer(config)
    requirement = "new weights, such as another head. Pretrained weights use train.pretrained_lr and no weight decay"
    yield ApplicabilityRule("train.lr train.weight_decay", has_new_weights, requirement, _HEAD_KEYS)
    trains_pretrained_weights = bool(inherited_heads) or config.train.frozen_layers < model.pretrained.layers
    yield ApplicabilityRule(
        "train.pretrained_lr", trains_pretrained_weights, "a lower train.frozen_layers", "train.frozen_layers"
    )


def _iterate_rules(config: Config, initial_model: ModelConfig | None) -> Iterable[ApplicabilityRule]:
    yield from _iterate_encoder_rules(config, initial_model)
    yield from _iterate_head_rules(config, initial_model)
    yield from _iterate_optimizer_rules(config, initial_model)
    yield from _iterate_corpus_rules(config)
    yield from _iterate_token_rules(config, initial_model)
    yield from _iterate_decoding_rules(config, initial_model)


def find_inapplicable_settings(config: Config, initial_model: ModelConfig | None) -> dict[str, ApplicabilityRule]:
    """Return the first unmet rule for each key that has no effect under `config`."""
    unmet_rules = [rule for rule in _iterate_rules(config, initial_model) if not rule.is_met]
    rules_by_key: dict[str, ApplicabilityRule] = {}
    for key, _, _ in iterate_config_fields():
        for rule in unmet_rules:
            if matches_key(key, rule.key_patterns):
                rules_by_key[key] = rule
                break
    return rules_by_key
