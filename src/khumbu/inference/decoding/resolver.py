"""Resolves a user's decoding options to a decoding method, its LMs and its weights."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from khumbu.base import optional
from khumbu.base.errors import UserError, format_suggestion
from khumbu.config.methods import DecodingMethod
from khumbu.config.recipe import DecodeConfig
from khumbu.inference.decoding.decoder import Decoder
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.decoding.weights import DecodingWeights, TuningResult
from khumbu.models.directory import LoadedModel
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.tokenizer import DecoderPrompt
from khumbu.text.whisper import WhisperTokenizer

_WHISPER_BEAM_SIZE = 5
"""The beam size in the Whisper paper."""
_REPLACEABLE_LM_NAMES = ("word", "token", "rescore")
"""The n-grams that the `lm` option can replace."""


class DecodingSetup(NamedTuple):
    """A decoder, with the method and weights to run it with."""

    decoder: Decoder
    method: DecodingMethod
    weights: DecodingWeights


class DecodingResolver:
    """Combines the decoding options of a call with a model's LMs and tuned defaults."""

    def __init__(self, loaded_model: LoadedModel, tuning_result: TuningResult, lm_paths: Mapping[str, Path]) -> None:
        self._loaded_model = loaded_model
        self._outputs_phones = isinstance(loaded_model.tokenizer, PhoneTokenizer)
        self._tuning_result = tuning_result
        self._lm_paths = dict(lm_paths)
        self._cached_decoder: Decoder | None = None
        self._cache_key: tuple[Any, ...] | None = None

    def _can_run(self, method: DecodingMethod, streaming: bool) -> bool:
        device_type = self._loaded_model.model.device.type
        is_available = not method.needs_k2 or not optional.get_unavailable_reason("k2", device_type)
        return is_available and (method.supports_streaming or not streaming)

    def get_default_method(self, streaming: bool = False) -> DecodingMethod:
        """Return the best method on dev that can run in this environment, or beam search if the model is not tuned.

        With `streaming`, methods that cannot stream are skipped.
        """
        model = self._loaded_model.model
        ranked_methods = [DecodingMethod.parse(name) for name in self._tuning_result.ranking]
        fallback_methods = [DecodingMethod(head, "beam") for head in reversed(model.heads)]
        if self._outputs_phones:
            fallback_methods = [method for method in fallback_methods if method.supports_phones]
        if self._outputs_phones and ranked_methods:
            # A lexicon search without an LM is far less accurate, so it never silently replaces an HLG method.
            return next((method for method in ranked_methods if self._can_run(method, streaming)), ranked_methods[0])
        for method in ranked_methods + fallback_methods:
            if self._can_run(method, streaming):
                return method
        return DecodingMethod(model.heads[0], "beam")

    def _resolve_method(
        self, method_name: str | None, streaming: bool, has_lm: bool, needs_hotword_scorer: bool
    ) -> DecodingMethod:
        """Return the named or default method, after validating it against the model and the options.

        The default method is replaced by plain beam search if the caller passes an LM, or hotwords that it cannot use.
        """
        method = DecodingMethod.parse(method_name) if method_name else self.get_default_method(streaming)
        model_heads = self._loaded_model.model.heads
        missing_heads = [head for head in method.required_heads if head not in model_heads]
        if missing_heads:
            raise UserError(
                f"{method} needs the {missing_heads[0]} head, and the model has only {' and '.join(model_heads)}."
            )
        if self._outputs_phones:
            method.validate_for_phones()
        needs_beam_search = has_lm or (needs_hotword_scorer and method.search != "beam")
        is_phone_graph_search = self._outputs_phones and method.needs_k2
        if not method_name and not is_phone_graph_search and needs_beam_search:
            method = DecodingMethod(method.head, "beam")
        if needs_hotword_scorer and method.search != "beam":
            raise UserError(f"Hotwords need a beam search, but the method is {method}. Use {method.head}-beam.")
        return method

    def _apply_lm_override(self, method: DecodingMethod, lm_path: Path) -> tuple[DecodingMethod, dict[str, Path]]:
        """Return the method and the LM paths with `lm_path` replacing the first n-gram of `method`.

        If `method` has no n-gram, `lm_path` is added to its beam search for shallow fusion.
        """
        for lm_name in method.required_resources:
            if lm_name in _REPLACEABLE_LM_NAMES:
                return method, self._lm_paths | {lm_name: lm_path}
        if method.search != "beam":
            raise UserError(f"The method {method} does not support an LM. Use {method.head}-beam-lm.")
        fusion_method = DecodingMethod(method.head, "beam", ("lm", *method.modifiers))
        return fusion_method, self._lm_paths | {"word": lm_path}

    def _get_decoder(
        self, lm_paths: dict[str, Path], hotwords: list[str], config_overrides: dict[str, Any], prompt: DecoderPrompt
    ) -> Decoder:
        """Return a decoder. The cached one, with its LMs, is reused if the arguments and LM files are unchanged."""
        lm_versions = [(name, path, path.exists() and path.stat().st_mtime_ns) for name, path in lm_paths.items()]
        cache_key = (lm_versions, hotwords, config_overrides, prompt)
        if self._cached_decoder is None or self._cache_key != cache_key:
            tokenizer = self._loaded_model.tokenizer
            config_defaults = {"beam": _WHISPER_BEAM_SIZE} if isinstance(tokenizer, WhisperTokenizer) else {}
            try:
                config = DecodeConfig.model_validate(config_defaults | self._tuning_result.search | config_overrides)
            except ValidationError as error:
                raise UserError("{loc[0]}: {msg}.".format_map(error.errors()[0])) from None
            resources = DecodingResources(lm_paths, tokenizer)
            self._cached_decoder = Decoder(self._loaded_model, resources, config, hotwords, prompt)
            self._cache_key = cache_key
        return self._cached_decoder

    def _resolve_weights(
        self, method: DecodingMethod, resources: DecodingResources, weight_overrides: Mapping[str, float]
    ) -> DecodingWeights:
        """Return the tuned or default weights of `method`, updated with `weight_overrides`."""
        lm_hash = resources.compute_hash(method.required_resources)
        weights = self._tuning_result.get_weights(method, lm_hash, self._outputs_phones)
        for name, value in weight_overrides.items():
            if name not in weights:
                suggestion = f" {format_suggestion(name, weights)}" if weights else ""
                raise UserError(f'{method} has no weight "{name}".{suggestion}')
            weights[name] = float(value)
        return weights

    def resolve_setup(
        self,
        method: str | None = None,
        lm: str | PathLike[str] | None = None,
        hotwords: Iterable[str] = (),
        beam: int | None = None,
        weights: Mapping[str, float] | None = None,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str = "",
        streaming: bool = False,
    ) -> DecodingSetup:
        """Validate the decoding options, and return the decoder, method and weights that implement them.

        `method` defaults to `get_default_method(streaming)`. `lm` is the path of an ARPA file, `hotwords` are phrases
        for contextual biasing, and `beam` is the beam size. `weights` override the tuned or default weights by their
        names in `decoding.json`, and may include `hotword_bonus`. `language`, `task` and `prompt` are for Whisper.
        """
        if task not in ("transcribe", "translate"):
            raise UserError(f'Unknown task "{task}". Choose from: transcribe, translate.')
        hotwords = [hotwords] if isinstance(hotwords, str) else list(hotwords)
        needs_hotword_scorer = bool(hotwords) and not isinstance(self._loaded_model.tokenizer, WhisperTokenizer)
        resolved_method = self._resolve_method(method, streaming, lm is not None, needs_hotword_scorer)
        lm_paths = self._lm_paths
        if lm is not None:
            resolved_method, lm_paths = self._apply_lm_override(resolved_method, Path(lm))

        weight_overrides = dict(weights or {})
        hotword_bonus = weight_overrides.pop("hotword_bonus", None)
        config_overrides: dict[str, Any] = {}
        if beam is not None:
            config_overrides["beam"] = beam
        if hotword_bonus is not None:
            config_overrides["hotword_bonus"] = hotword_bonus

        decoder_prompt = DecoderPrompt(
            language=language and language.lower(), translate=task == "translate", context=prompt
        )
        decoder = self._get_decoder(lm_paths, hotwords, config_overrides, decoder_prompt)
        resolved_weights = self._resolve_weights(resolved_method, decoder.resources, weight_overrides)
        return DecodingSetup(decoder, resolved_method, resolved_weights)
