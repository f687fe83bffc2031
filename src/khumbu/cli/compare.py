"""`khumbu compare`: a paired comparison of two systems' error rates."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from khumbu.base.errors import UserError
from khumbu.cli.options import PATH_TYPE
from khumbu.cli.scoring import ScoringOptions, score_transcript_files, scoring_options
from khumbu.scoring import comparison
from khumbu.scoring.error_counts import METRIC_NAMES


def _format_comparison_lines(result: dict[str, Any]) -> Iterator[str]:
    """Yield the text output for a result of `compare_systems` whose rows "a" and "b" also have a "name"."""
    metric_name = METRIC_NAMES[result["a"]["unit"]]
    for system in "a", "b":
        row = result[system]
        yield f"{system.upper()}: %{metric_name} {row['wer']:.2f} [ {row['errors']} / {row['words']} ] {row['name']}"

    lower_bound = result["low"]
    upper_bound = result["high"]
    interval_text = ""
    if lower_bound is not None:
        interval_text = f" 95% interval {lower_bound:+.2f} to {upper_bound:+.2f}, by resampling {result['resampled']}."
    yield f"B - A: {result['difference']:+.2f}.{interval_text} Normaliser {result['a']['normalize']}."

    if lower_bound is None or lower_bound <= 0 <= upper_bound:
        conclusion = "This could be chance."
    elif lower_bound > 0:
        conclusion = "A is better."
    else:
        conclusion = "B is better."
    yield f"{conclusion} B has fewer errors in {result['better']} utterances, and more in {result['worse']}."

    for changed_utterance in result["changed"]:
        yield "\n{id}: {change:+d}\n  REF {reference}\n  A   {a}\n  B   {b}".format(**changed_utterance)


def _has_explicit_scoring_options() -> bool:
    """Return whether the current command line sets any of `scoring_options` other than --json."""
    context = click.get_current_context()
    parameter_names = [name for name in ScoringOptions._fields if name != "as_json"]
    return any(context.get_parameter_source(name) != ParameterSource.DEFAULT for name in parameter_names)


@click.command()
@click.argument("paths", metavar="REF HYP_A HYP_B | EXP_A EXP_B", nargs=-1, type=PATH_TYPE)
@scoring_options
@click.option("--test-set", help="The set to compare the experiments on. By default, every test set.")
@click.option(
    "--method",
    multiple=True,
    help="The experiments' decoding method. Pass it twice for different methods in A and B. "
    "By default, the best method on the dev set.",
)
@click.option(
    "--top",
    "max_examples",
    type=click.IntRange(0),
    default=5,
    help="The number of utterances to show, of those with the largest change in error count.",
)
def compare(
    paths: tuple[Path, ...], test_set: str | None, method: tuple[str, ...], max_examples: int, **option_values: Any
) -> None:
    """Print B's error rate minus A's, its 95% confidence interval, and whether it is statistically significant.

    Example: khumbu compare exp/default exp/longer
    """
    options = ScoringOptions(**option_values)
    if len(paths) == 3 and not test_set and not method:
        reference_path, path_a, path_b = paths
        scores_a, scores_b = score_transcript_files(reference_path, [path_a, path_b], options)
        system_a = (str(path_a), scores_a)
        system_b = (str(path_b), scores_b)
        system_pairs = [(system_a, system_b)]
    elif len(paths) == 2 and not _has_explicit_scoring_options():
        from khumbu.recipe.scores import load_paired_scores

        system_pairs = list(load_paired_scores(paths, test_set, method))
    else:
        raise click.UsageError(
            "Expected REF HYP_A HYP_B, or EXP_A EXP_B. --test-set and --method apply only to experiments. "
            "Scoring options such as --unit and --normalize apply only to transcript files."
        )

    for pair_index, ((name_a, scores_a), (name_b, scores_b)) in enumerate(system_pairs):
        try:
            result = comparison.compare_systems(scores_a, scores_b, max_examples)
        except UserError as error:
            raise UserError(f"{name_a} and {name_b} cannot be compared. {error}") from error
        result["a"]["name"] = name_a
        result["b"]["name"] = name_b
        if options.as_json:
            click.echo(json.dumps(result))
        else:
            separator = "\n" if pair_index > 0 else ""
            click.echo(separator + "\n".join(_format_comparison_lines(result)))
