"""README files that state what a model directory contains, for users who distribute or receive it."""

from collections.abc import Collection
from pathlib import Path

from khumbu.base.files import write_text
from khumbu.config.recipe import Config

README_FILENAME = "README.md"

_MODEL_README = """# khumbu model directory

    khumbu transcribe THIS_DIRECTORY audio.wav

It contains no audio.

| File | Contains |
|---|---|
| `model.safetensors`, `model.json` | The network's weights and architecture. |
| `tokens.txt` and the tokenizer's file | The vocabulary, which can include whole words of the training transcripts. |
| `decoding.json` | After stage 7: the tuned decoding weights. |
| `lm/` | After stage 7: language models, **from which the training transcripts can be reconstructed**. |

`lm/README.md` lists the language models and their sources. To share the model without them, delete `lm/` and
`decoding.json`.
"""


def write_model_readme(directory: Path) -> None:
    """Write the README that lists the files of a model directory."""
    write_text(directory / README_FILENAME, _MODEL_README)


def _describe_ngram(config: Config, order: int, arpa_path: Path | None, text_source: str) -> str:
    pruning = "pruned" if any(config.lm.prune) else "unpruned"
    estimated_description = f"{pruning} {order}-grams of {text_source}"
    if arpa_path is None:
        return estimated_description
    if config.lm.arpa_weight == 1:
        return f"`{arpa_path.name}`"
    return f"`{arpa_path.name}`, interpolated with {estimated_description}"


def write_lm_readme(directory: Path, config: Config, lm_names: Collection[str]) -> None:
    """Write a README with the source text of each LM in `lm_names`, as in `DecodingMethod.required_resources`."""
    lm_config = config.lm
    text_source = " and ".join(["the training transcripts", *(f"`{path.name}`" for path in lm_config.text)])
    word_ngrams = _describe_ngram(config, lm_config.order, lm_config.arpa, text_source)
    rescoring_arpa_path = lm_config.rescore_arpa or lm_config.arpa
    descriptions = {
        "word": f"Words: {word_ngrams}",
        "rescore": f"Words: {_describe_ngram(config, lm_config.rescore_order, rescoring_arpa_path, text_source)}",
        "token": f"Tokens: {_describe_ngram(config, lm_config.token_order, None, text_source)}",
        "lodr": "Tokens: unpruned 2-grams of the training transcripts",
        "neural": f"An LSTM trained on {text_source}" if lm_config.neural == "train" else "The name of a pretrained LM",
        "hlg": f"A decoding graph of {word_ngrams}",
        "lg": f"A decoding graph of {word_ngrams}",
    }
    rows = [f"| `{name}.lm` | {descriptions[name]}. |" for name in sorted(lm_names)]
    table = "\n".join(["| Directory | Contains |", "|---|---|", *rows])
    privacy_warning = "N-grams store word sequences of their text verbatim, including names and numbers."
    write_text(directory / README_FILENAME, f"# Language models\n\n{privacy_warning}\n\n{table}\n")
