"""Formatting and writing of the data validation report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from khumbu.base.errors import format_truncated_list
from khumbu.base.files import write_json, write_text

_MAX_LISTED_CHARACTERS = 120
_MAX_LISTED_NOTICES = 2
_OUTCOMES = ("excluded", "kept", "noted")
"""The labels of findings, in the order in which the summary lists them."""


def _get_outcome(finding: Mapping[str, Any]) -> str:
    if finding["left_out"]:
        return "excluded"
    return "kept" if finding["set"] else "noted"


def _format_finding(finding: Mapping[str, Any]) -> str:
    template = '{set} "{id}", {kind}: {reason}' if finding["set"] else "{kind}: {reason}"
    return f"{_get_outcome(finding)}: {template.format(**finding)}"


def _format_split_summary(split: str, stats: Mapping[str, Any]) -> str:
    totals = "{utterances} utterances, {hours:.2f} hours, {speakers} speakers".format(**stats)
    durations = "{shortest:g} to {longest:g} s, median {median:g}".format(**stats["seconds"])
    line = f"{split}: {totals}; {durations}"
    if stats["rates"]:
        sample_rates = ", ".join(f"{int(sample_rate) / 1000:g}" for sample_rate in stats["rates"])
        line += f"; {sample_rates} kHz"
    return line


def _format_character_summary(characters: Iterable[str]) -> str:
    printable_forms = [char if char.isprintable() else ascii(char)[1:-1] for char in characters if char != " "]
    listed_characters = "".join(printable_forms[:_MAX_LISTED_CHARACTERS])
    if len(printable_forms) > _MAX_LISTED_CHARACTERS:
        listed_characters += "..."
    return f"{len(printable_forms)} characters, most frequent first: {listed_characters}"


def _format_finding_group(outcome: str, kind: str, findings: list[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the summary lines for `findings`, which all have the same `outcome` and `kind`."""
    prefix = f"{outcome.capitalize()}, {kind}"
    finding_ids = [finding["id"] for finding in findings]
    if outcome != "noted":
        yield f'{prefix}: {format_truncated_list(finding_ids)}. "{finding_ids[0]}": {findings[0]["reason"]}'
        return
    for finding in findings[:_MAX_LISTED_NOTICES]:
        yield f"{prefix}: {finding['reason']}"
    if len(findings) > _MAX_LISTED_NOTICES:
        yield f"{prefix}: also {format_truncated_list(finding_ids[_MAX_LISTED_NOTICES:])}."


def format_report_lines(report: Mapping[str, Any]) -> Iterator[str]:
    """Yield a summary of `report`: statistics of each split, the character set and the first findings of each kind."""
    for split, stats in report["sets"].items():
        yield _format_split_summary(split, stats)
    yield _format_character_summary(report["characters"])
    finding_groups = defaultdict(list)
    for finding in report["findings"]:
        outcome_index = _OUTCOMES.index(_get_outcome(finding))
        finding_groups[outcome_index, finding["kind"]].append(finding)
    for outcome_index, kind in sorted(finding_groups):
        yield from _format_finding_group(_OUTCOMES[outcome_index], kind, finding_groups[outcome_index, kind])


def write_report(output_directory: Path, report: Mapping[str, Any]) -> None:
    """Write `report.json`, and `report.txt` with the summary followed by every finding, to `output_directory`."""
    write_json(output_directory / "report.json", report)
    lines = [*format_report_lines(report), "", *map(_format_finding, report["findings"])]
    write_text(output_directory / "report.txt", "\n".join(lines).rstrip() + "\n")
