"""Fine-tuning: initializes a model from pretrained weights, and freezes modules."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from khumbu.base.errors import UserError, format_suggestion, format_truncated_list
from khumbu.config.model import FbankConfig
from khumbu.models.directory import load_model
from khumbu.models.model import Model
from khumbu.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_VOCABULARY_LAYER_PREFIXES = (
    "ctc.",
    "transducer.embedding.",
    "transducer.output.",
    "transducer.simple_acoustic.",
    "transducer.simple_language.",
    "attention.output.",
)
"""The name prefixes of the parameters whose first axis is indexed by token ID."""


def _get_component_name(weight_name: str) -> str:
    """Return the top-level module that contains a weight. `encoder.top` counts as a separate component, `top`."""
    if weight_name.startswith("encoder.top."):
        return "top"
    return weight_name.partition(".")[0]


def _find_transferable_components(source_names: Collection[str], target_names: Collection[str]) -> set[str]:
    """Return the components whose weights can be copied, given the weight names of both models."""
    source_components = set(map(_get_component_name, source_names))
    target_components = set(map(_get_component_name, target_names))
    common_components = source_components & target_components
    if ("top" in source_components) != ("top" in target_components):
        # The pretrained heads were trained on the output of a different layer.
        common_components &= {"encoder"}
    return common_components


def _map_token_ids(source_tokenizer: Tokenizer, target_tokenizer: Tokenizer) -> dict[int, int]:
    """Return the source token ID for each target token ID whose symbol is in both vocabularies."""
    source_ids = {symbol: token_id for token_id, symbol in enumerate(source_tokenizer.symbols)}
    return {
        token_id: source_ids[symbol] for token_id, symbol in enumerate(target_tokenizer.symbols) if symbol in source_ids
    }


def _is_weight_compatible(name: str, source_weights: dict[str, Tensor], target_weights: dict[str, Tensor]) -> bool:
    """Return whether both models have the weight `name` with the same shape, apart from any vocabulary axis."""
    if name not in source_weights or name not in target_weights:
        return False
    first_axis = 1 if name.startswith(_VOCABULARY_LAYER_PREFIXES) else 0
    return source_weights[name].shape[first_axis:] == target_weights[name].shape[first_axis:]


@torch.no_grad()
def load_pretrained_weights(
    model_directory: Path, model: Model, tokenizer: Tokenizer, feature_config: FbankConfig, strict: bool = False
) -> None:
    """Copy the weights in `model_directory` into `model`, and set `model.transferred_weight_names`.

    Heads, tokens and an `encoder.top` that the pretrained model lacks keep their random initialization. With `strict`,
    a missing head or token is an error.
    """
    pretrained = load_model(model_directory)
    if pretrained.feature_config != feature_config:
        raise UserError(
            f"{model_directory}: the model requires the feature settings {pretrained.feature_config}. "
            "Remove those settings from the config."
        )
    source_weights = pretrained.model.state_dict()
    target_weights = model.state_dict()
    token_id_map = _map_token_ids(pretrained.tokenizer, tokenizer)
    components = _find_transferable_components(source_weights, target_weights)
    if pretrained.tokenizer.symbols != tokenizer.symbols:  # The HMM head's units are tied for one phone set.
        components.discard("hmm")
    model.transferred_weight_names = frozenset(
        name for name in {*target_weights, *source_weights} if _get_component_name(name) in components
    )
    for name in sorted(model.transferred_weight_names):
        if not _is_weight_compatible(name, source_weights, target_weights):
            raise UserError(
                f"{model_directory}: differs from the config's model in {name}. Remove the model dimensions from the "
                "config, so that they are inherited from train.init."
            )
        if name.startswith(_VOCABULARY_LAYER_PREFIXES):
            target_weights[name][list(token_id_map)] = source_weights[name][list(token_id_map.values())]
        else:
            target_weights[name].copy_(source_weights[name])

    new_components = [
        f"the {head} head" for head in model.heads if head.replace("rnnt", "transducer") not in components
    ]
    new_token_count = len(tokenizer) - len(token_id_map)
    if strict and (new_components or new_token_count):
        missing_description = format_truncated_list(new_components) or "some tokens"
        raise UserError(
            f"{model_directory}: lacks {missing_description}, which train.epochs: 0 would leave randomly initialized."
        )
    if 2 * len(token_id_map) < len(tokenizer):  # Most rows of the vocabulary layers are randomly initialized.
        model.transferred_weight_names = frozenset(
            name for name in model.transferred_weight_names if not name.startswith(_VOCABULARY_LAYER_PREFIXES)
        )
    if new_token_count:
        new_components.append(f"{new_token_count} of {len(tokenizer)} tokens")
    new_description = format_truncated_list(new_components) or "nothing"
    log.info("Initializing from %s. Randomly initialized: %s.", model_directory, new_description)


def freeze_modules(model: Model, module_names: Sequence[str]) -> None:
    """Disable gradients for the named submodules. Raise `UserError` for an unknown name, or if all are frozen."""
    modules = {name: module for name, module in model.named_modules() if name}
    for name in module_names:
        if name not in modules:
            max_depth = max(1, name.count("."))
            candidate_names = [candidate for candidate in modules if candidate.count(".") <= max_depth]
            suggestion = format_suggestion(name, candidate_names)
            raise UserError(f'train.freeze names "{name}", which is not a module of the model. {suggestion}')
        modules[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("train.freeze leaves no trainable parameters. Remove one of its module names.")
