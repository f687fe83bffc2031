"""`khumbu lm`: commands for n-gram language models in ARPA format."""

import json
from pathlib import Path

import click

import khumbu
from khumbu.cli.options import PATH_TYPE, json_option

_PERPLEXITY_TEMPLATE = (
    "perplexity {perplexity:.2f}, log10 probability {logprob:.2f}, {words} words, {oov} not in the LM"
)

lm_argument = click.argument("lm_path", metavar="LM", type=PATH_TYPE)
text_argument = click.argument("text_path", metavar="TEXT", type=PATH_TYPE)
output_argument = click.argument("output_path", metavar="OUT.arpa", type=PATH_TYPE)
tokens_option = click.option(
    "--tokens",
    "tokenizer_path",
    type=PATH_TYPE,
    help="Tokenize the text with this bpe.model, or with the tokenizer of this model directory.",
)


@click.group()
def lm() -> None:
    """Train, prune, interpolate and evaluate n-gram language models.

    Example: khumbu lm train text.txt lm.arpa --order 4
    """


@lm.command("train")
@text_argument
@output_argument
@click.option("--order", type=click.IntRange(1), default=3, help="The n-gram order.")
@click.option(
    "--prune",
    "prune_thresholds",
    type=click.IntRange(0),
    multiple=True,
    help="Prune n-grams whose count is at most this threshold. Pass it once per order, starting at unigrams. "
    "The last value applies to all higher orders.",
)
@click.option(
    "--memory-gb",
    type=click.FloatRange(0, min_open=True),
    default=2.0,
    help="The memory budget in GB. Counts that exceed it are spilled to disk.",
)
@tokens_option
def train_lm(
    text_path: Path,
    output_path: Path,
    order: int,
    prune_thresholds: tuple[int, ...],
    memory_gb: float,
    tokenizer_path: Path | None,
) -> None:
    """Estimate a modified Kneser-Ney n-gram LM from TEXT, one sentence per line. Either file may be gzipped.

    Example: khumbu lm train text.txt lm.arpa --order 4 --prune 0 --prune 0 --prune 1
    """
    ngram_counts = khumbu.train_lm(text_path, output_path, order, prune_thresholds, memory_gb, tokenizer_path)
    count_summaries = [f"{ngram_count} {ngram_order}-grams" for ngram_order, ngram_count in enumerate(ngram_counts, 1)]
    click.echo(f"{output_path}: {', '.join(count_summaries)}", err=True)


@lm.command("perplexity")
@lm_argument
@text_argument
@tokens_option
@json_option
def print_perplexity(lm_path: Path, text_path: Path, tokenizer_path: Path | None, as_json: bool) -> None:
    """Print the perplexity of LM on TEXT, one sentence per line.

    Example: khumbu lm perplexity lm.arpa dev.txt --json
    """
    result = khumbu.perplexity(lm_path, text_path, tokenizer_path)
    if as_json:
        click.echo(json.dumps(result))
    else:
        click.echo(_PERPLEXITY_TEMPLATE.format(**result))


@lm.command("prune")
@lm_argument
@output_argument
@click.option(
    "--size",
    "target_ngram_count",
    type=click.IntRange(1),
    required=True,
    help="The number of n-grams to keep. Unigrams are never pruned.",
)
def prune_lm(lm_path: Path, output_path: Path, target_ngram_count: int) -> None:
    """Apply entropy pruning: remove the n-grams whose removal increases the entropy least.

    Example: khumbu lm prune big.arpa.gz small.arpa --size 1000000
    """
    from khumbu.lm.arpa_writer import write_arpa
    from khumbu.lm.cache import load_ngram
    from khumbu.lm.transforms import prune_ngram

    pruned_lm = prune_ngram(load_ngram(lm_path), target_ngram_count)
    write_arpa(output_path, pruned_lm)


@lm.command("interpolate")
@click.argument("first_lm_path", metavar="LM_A", type=PATH_TYPE)
@click.argument("second_lm_path", metavar="LM_B", type=PATH_TYPE)
@output_argument
@click.option(
    "--weight", "first_lm_weight", type=click.FloatRange(0, 1), default=0.5, help="The interpolation weight of LM_A."
)
def interpolate_lms(first_lm_path: Path, second_lm_path: Path, output_path: Path, first_lm_weight: float) -> None:
    """Linearly interpolate two n-gram LMs, and write the result as one LM.

    Example: khumbu lm interpolate domain.arpa general.arpa.gz mixed.arpa --weight 0.3
    """
    from khumbu.lm.arpa_writer import write_arpa
    from khumbu.lm.cache import load_ngram
    from khumbu.lm.transforms import interpolate_ngrams

    interpolated_lm = interpolate_ngrams(load_ngram(first_lm_path), load_ngram(second_lm_path), first_lm_weight)
    write_arpa(output_path, interpolated_lm)
