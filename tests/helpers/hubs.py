"""Builders of tiny Hugging Face models with random weights, saved to local directories."""

import json

import pytest
import torch

transformers = pytest.importorskip("transformers")

CTC_SYMBOLS = ["A", "B", "|", "C", "[UNK]", "[PAD]"]
WHISPER_SPECIAL_NAMES = [
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "startofprev",
    "notimestamps",
]


def _perturb_parameters(model, noise_scale):
    """Add Gaussian noise, so that no bias is zero, no normalization is the identity, and outputs depend on inputs."""
    for name, parameter in model.named_parameters():
        if "embed_positions" not in name:
            parameter.data += noise_scale * torch.randn_like(parameter)
    return model.eval()


def make_tiny_wav2vec2(model_directory, family="Wav2Vec2", class_suffix="ForCTC", **config_overrides):
    """Save and return a model of the `transformers` class `family + class_suffix`.

    The blank has the last token ID, as in most fine-tuned models.
    """
    has_ctc_head = class_suffix == "ForCTC"
    model_directory.mkdir(parents=True, exist_ok=True)
    if has_ctc_head:
        vocabulary_path = model_directory / "vocab.json"
        vocabulary_path.write_text(json.dumps({symbol: token_id for token_id, symbol in enumerate(CTC_SYMBOLS)}))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(str(vocabulary_path), unk_token="[UNK]", pad_token="[PAD]")
        tokenizer.save_pretrained(model_directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(model_directory)

    config_class = getattr(transformers, f"{family}Config")
    model_class = getattr(transformers, family + class_suffix)
    config = config_class(
        vocab_size=len(CTC_SYMBOLS),
        pad_token_id=CTC_SYMBOLS.index("[PAD]"),
        conv_dim=[8] * 7,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        **config_overrides,
    )
    torch.manual_seed(0)
    model = _perturb_parameters(model_class(config), noise_scale=0.1)
    if has_ctc_head:
        model.lm_head.bias.data[CTC_SYMBOLS.index("[UNK]")] = -9
    model.save_pretrained(model_directory)
    return model


def _save_whisper_tokenizer(model_directory):
    """Save a byte-level tokenizer with two merges, and return its mapping from symbol to token ID."""
    from tokenizers.pre_tokenizers import ByteLevel

    special_symbols = [f"<|{name}|>" for name in WHISPER_SPECIAL_NAMES]
    symbols = [*sorted(ByteLevel.alphabet()), "Ġa", "Ġb", *special_symbols]
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(symbols)}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[("Ġ", "a"), ("Ġ", "b")])
    tokenizer.add_special_tokens({"additional_special_tokens": special_symbols[1:]})
    tokenizer.save_pretrained(model_directory)
    return vocabulary


def make_tiny_whisper(model_directory):
    """Save and return a multilingual Whisper model with the languages `en` and `de`."""
    vocabulary = _save_whisper_tokenizer(model_directory)
    transformers.WhisperFeatureExtractor().save_pretrained(model_directory)
    special_ids = {name: vocabulary[f"<|{name}|>"] for name in WHISPER_SPECIAL_NAMES}
    token_id_settings = {
        "pad_token_id": special_ids["endoftext"],
        "bos_token_id": special_ids["endoftext"],
        "eos_token_id": special_ids["endoftext"],
        "decoder_start_token_id": special_ids["startoftranscript"],
    }
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary),
        d_model=16,
        max_target_positions=40,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=16,
        decoder_layers=2,
        decoder_attention_heads=2,
        decoder_ffn_dim=16,
        **token_id_settings,
    )
    torch.manual_seed(1)
    model = _perturb_parameters(transformers.WhisperForConditionalGeneration(config), noise_scale=0.5)
    suppressed_special_ids = [token_id for name, token_id in special_ids.items() if name != "endoftext"]
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{language}|>": special_ids[language] for language in ("en", "de")},
        task_to_id={task: special_ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=special_ids["notimestamps"],
        prev_sot_token_id=special_ids["startofprev"],
        suppress_tokens=[3, *suppressed_special_ids],
        begin_suppress_tokens=[special_ids["endoftext"]],
        max_length=40,
        **token_id_settings,
    )
    model.save_pretrained(model_directory)
    return model
