"""Loading of Whisper and wav2vec 2.0 family models from Hugging Face, converted to khumbu models."""

from typing import Any

import torch

from khumbu.base.errors import UserError
from khumbu.base.hub import from_pretrained
from khumbu.config.model import AttentionConfig, FbankConfig, ModelConfig, PretrainedConfig
from khumbu.features.waveform import PRETRAINED_SAMPLE_RATE
from khumbu.models.directory import LoadedModel
from khumbu.models.importers.huggingface_weights import convert_wav2vec2_weights, convert_whisper_weights
from khumbu.models.model import Model
from khumbu.models.pretrained.front_ends import WAV2VEC2_CONV_LAYERS, WHISPER_FRAME_COUNT
from khumbu.models.pretrained.transformers_encoder import TransformersEncoder
from khumbu.text.tokenizer import SPECIAL_TOKENS, CharacterTokenizer
from khumbu.text.whisper import WhisperTokenizer

_MODEL_DESCRIPTION = "a speech model"
"""How the error messages of `from_pretrained` refer to the model."""
_REQUIRED_WAV2VEC2_SETTINGS = {"hidden_act": "gelu", "feat_extract_activation": "gelu", "layer_norm_eps": 1e-5}
_UNSUPPORTED_WAV2VEC2_SETTINGS = ("adapter_attn_dim", "conv_pos_batch_norm")


def _get_whisper_language(generation_config: dict[str, Any], tokenizer: WhisperTokenizer) -> str | None:
    """Return the code of the language that `generation_config` sets by name, code or forced token ID, if any."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    language = str(generation_config.get("language") or "").lower().strip("<|>")
    forced_token_ids = dict(generation_config.get("forced_decoder_ids") or ())
    language_code: str | None = TO_LANGUAGE_CODE.get(language, language)
    if not language_code and not generation_config.get("task"):
        codes_by_token_id = {token_id: code for code, token_id in tokenizer.language_ids.items()}
        language_code = codes_by_token_id.get(forced_token_ids.get(1, -1))
    return language_code if language_code in tokenizer.language_ids else None


def _convert_whisper_config(hf_config: Any, generation_config: dict[str, Any], language: str | None) -> ModelConfig:
    """Return the `ModelConfig` that is equivalent to a `transformers.WhisperConfig`."""
    encoder_config = PretrainedConfig(
        dim=hf_config.d_model,
        layers=hf_config.encoder_layers,
        heads=hf_config.encoder_attention_heads,
        feedforward_dim=hf_config.encoder_ffn_dim,
        channels=hf_config.num_mel_bins,
        norm_first=True,
        padded=True,
        dropout=hf_config.dropout,  # Whisper was trained without dropout, and adding it degrades the model severely.
    )
    head_count = hf_config.decoder_attention_heads
    alignment_heads = tuple(
        layer_index * head_count + head_index
        for layer_index, head_index in generation_config.get("alignment_heads") or ()
        if layer_index < hf_config.decoder_layers
    )
    decoder_config = AttentionConfig(
        dim=hf_config.d_model,
        layers=hf_config.decoder_layers,
        heads=head_count,
        feedforward_dim=hf_config.decoder_ffn_dim,
        dropout=hf_config.dropout,
        language=language,
        positions=hf_config.max_target_positions,
        alignment_heads=alignment_heads,
    )
    return ModelConfig(encoder="whisper", heads=("attention",), pretrained=encoder_config, attention=decoder_config)


def _load_whisper(model_name: str, hf_config: Any) -> LoadedModel:
    hf_model = from_pretrained("AutoModelForSpeechSeq2Seq", model_name, _MODEL_DESCRIPTION).float()
    feature_extractor = from_pretrained("AutoFeatureExtractor", model_name, _MODEL_DESCRIPTION)
    hf_tokenizer = from_pretrained("AutoTokenizer", model_name, _MODEL_DESCRIPTION)
    generation_config = hf_model.generation_config.to_dict()
    if "no_timestamps_token_id" not in generation_config:
        raise UserError(
            f"{model_name}: generation_config.json does not define Whisper's prompt tokens (no_timestamps_token_id). "
            "Copy that file from the base model that this model was fine-tuned from."
        )
    has_tied_embeddings = torch.equal(hf_model.proj_out.weight, hf_model.model.decoder.embed_tokens.weight)
    activation = hf_config.activation_function
    max_frame_count = hf_config.max_source_positions
    if not has_tied_embeddings or activation != "gelu" or max_frame_count != WHISPER_FRAME_COUNT:
        embedding_type = "tied" if has_tied_embeddings else "untied"
        raise UserError(
            f"{model_name}: differs from Whisper's architecture. Expected tied embeddings, activation_function gelu "
            f"and max_source_positions {WHISPER_FRAME_COUNT}, got {embedding_type} embeddings, {activation} and "
            f"{max_frame_count}. Use another model."
        )

    tokenizer_json = hf_tokenizer.backend_tokenizer.to_str()
    tokenizer = WhisperTokenizer.from_huggingface(tokenizer_json, generation_config, hf_config.vocab_size)
    language = _get_whisper_language(generation_config, tokenizer)
    config = _convert_whisper_config(hf_config, generation_config, language)
    state_dict = convert_whisper_weights(hf_model.model, feature_extractor.mel_filters)
    model = Model.from_state_dict(config, feature_dim=0, vocabulary_size=len(tokenizer), state_dict=state_dict)
    return LoadedModel(model, tokenizer, FbankConfig(), text_normalization="none", config=config)


def _load_ctc_tokenizer(model_name: str, vocabulary_size: int) -> tuple[CharacterTokenizer, list[int]]:
    """Return a CTC model's tokenizer with the blank moved to ID 0, and the original ID of each token."""
    hf_tokenizer = from_pretrained("AutoTokenizer", model_name, _MODEL_DESCRIPTION)
    special_tokens = hf_tokenizer.all_special_tokens
    original_ids = sorted(range(vocabulary_size), key=lambda token_id: token_id != hf_tokenizer.pad_token_id)
    separator = getattr(hf_tokenizer, "word_delimiter_token", None) or " "
    unknown_id = original_ids.index(hf_tokenizer.unk_token_id) if hf_tokenizer.unk_token_id in original_ids else 0
    symbols = hf_tokenizer.convert_ids_to_tokens(original_ids)
    if getattr(hf_tokenizer, "do_lower_case", False):
        symbols = [symbol if symbol in special_tokens else symbol.lower() for symbol in symbols]
    tokenizer = CharacterTokenizer(symbols, separator, special_tokens, blank_id=0, unknown_id=unknown_id)
    return tokenizer, original_ids


def _has_native_implementation(hf_config: Any, sample_rate: int) -> bool:
    """Return whether `PretrainedEncoder` implements the architecture in `hf_config`."""
    return (
        hf_config.model_type in ("wav2vec2", "hubert", "wavlm")
        and sample_rate == PRETRAINED_SAMPLE_RATE
        and tuple(zip(hf_config.conv_kernel, hf_config.conv_stride, strict=True)) == WAV2VEC2_CONV_LAYERS
        and len(set(hf_config.conv_dim)) == 1
        and all(getattr(hf_config, key) == value for key, value in _REQUIRED_WAV2VEC2_SETTINGS.items())
        and not any(getattr(hf_config, key, None) for key in _UNSUPPORTED_WAV2VEC2_SETTINGS)
    )


def _convert_wav2vec2_config(hf_config: Any, normalize_audio: bool, has_ctc_head: bool) -> ModelConfig:
    """Return the `ModelConfig` that is equivalent to a `transformers` wav2vec 2.0, HuBERT or WavLM config."""
    encoder_config = PretrainedConfig(
        dim=hf_config.hidden_size,
        layers=hf_config.num_hidden_layers,
        heads=hf_config.num_attention_heads,
        feedforward_dim=hf_config.intermediate_size,
        channels=hf_config.conv_dim[0],
        norm_first=hf_config.do_stable_layer_norm,
        frame_norm=hf_config.feat_extract_norm == "layer",
        project_norm=getattr(hf_config, "feat_proj_layer_norm", True),
        normalize_audio=normalize_audio,
        position_kernel=hf_config.num_conv_pos_embeddings,
        position_groups=hf_config.num_conv_pos_embedding_groups,
        position_buckets=getattr(hf_config, "num_buckets", 0),
        position_reach=getattr(hf_config, "max_bucket_distance", 800),
    )
    return ModelConfig(encoder="wav2vec2", heads=("ctc",) if has_ctc_head else (), pretrained=encoder_config)


def _load_wav2vec2(model_name: str, hf_config: Any) -> LoadedModel:
    has_ctc_head = any(architecture.endswith("ForCTC") for architecture in hf_config.architectures or ())
    auto_class_name = "AutoModelForCTC" if has_ctc_head else "AutoModel"
    hf_model = from_pretrained(auto_class_name, model_name, _MODEL_DESCRIPTION).float()
    feature_extractor = from_pretrained("AutoFeatureExtractor", model_name, _MODEL_DESCRIPTION)
    feature_config = FbankConfig(sample_rate=feature_extractor.sampling_rate)

    if has_ctc_head:
        ctc_head = hf_model.lm_head
        tokenizer, original_ids = _load_ctc_tokenizer(model_name, ctc_head.out_features)
        ctc_state_dict = {key: tensor[original_ids] for key, tensor in ctc_head.state_dict().items()}
        ctc_head.load_state_dict(ctc_state_dict)
    else:
        ctc_head = None
        tokenizer = CharacterTokenizer(SPECIAL_TOKENS, " ", SPECIAL_TOKENS, blank_id=0, unknown_id=2)
        ctc_state_dict = {}

    if not _has_native_implementation(hf_config, feature_config.sample_rate):
        encoder = TransformersEncoder(hf_model.base_model, feature_config.sample_rate, feature_extractor.do_normalize)
        model = Model(encoder, ctc_head, transducer=None).eval()
        return LoadedModel(model, tokenizer, feature_config)

    config = _convert_wav2vec2_config(hf_config, feature_extractor.do_normalize, has_ctc_head)
    state_dict = convert_wav2vec2_weights(hf_model.base_model)
    state_dict |= {f"ctc.{key}": tensor for key, tensor in ctc_state_dict.items()}
    model = Model.from_state_dict(config, feature_dim=0, vocabulary_size=len(tokenizer), state_dict=state_dict)
    return LoadedModel(model, tokenizer, feature_config, tokenizer.normalizer_name, config)


@torch.no_grad()
def load_pretrained_model(model_name: str) -> LoadedModel:
    """Load a model by its Hugging Face Hub ID or local directory. A model that was not fine-tuned has no head."""
    hf_config = from_pretrained("AutoConfig", model_name, _MODEL_DESCRIPTION)
    if hf_config.model_type == "whisper":
        return _load_whisper(model_name, hf_config)
    if hasattr(hf_config, "conv_stride") and not getattr(hf_config, "add_adapter", False):
        return _load_wav2vec2(model_name, hf_config)
    raise UserError(
        f'{model_name}: is a "{hf_config.model_type}" model, not Whisper or one of the wav2vec 2.0 family. Use one '
        "such as openai/whisper-base or facebook/wav2vec2-base-960h."
    )
