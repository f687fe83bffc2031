"""Reporting of the utterances that are excluded from a split, and the limit on their fraction."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.base.files import escape_spreadsheet_cell, write_text

log = logging.getLogger(__name__)

MAX_EXCLUDED_FRACTION = 0.05
"""Excluding a larger fraction of a split indicates an error in the corpus or the config."""


def write_exclusions(path: Path, exclusions: Iterable[tuple[str, str]]) -> None:
    """Write one `id<TAB>reason` line for each exclusion to `path`, or delete `path` if there are none."""
    content = "".join(
        f"{escape_spreadsheet_cell(utterance_id)}\t{escape_spreadsheet_cell(reason)}\n"
        for utterance_id, reason in exclusions
    )
    if content:
        write_text(path, content)
    else:
        path.unlink(missing_ok=True)


def _format_excluded_count(split: str, excluded_count: int, retained_count: int) -> str:
    return f"{excluded_count} of {excluded_count + retained_count} utterances in {split}"


def check_excluded_fraction(
    split: str, exclusions: list[tuple[str, str]], retained_count: int, path: Path | None, is_scored: bool = False
) -> None:
    """Raise UserError if `exclusions`, a list of (utterance id, reason), exceeds the limit for `split`.

    The limit is one utterance or MAX_EXCLUDED_FRACTION, whichever is larger, and at least one utterance must remain.
    If `is_scored` is true, no exclusion is allowed, because it would bias the WER. `path` is the file that lists the
    exclusions, if there is one.
    """
    if not exclusions:
        return
    max_excluded_count = max(1, MAX_EXCLUDED_FRACTION * (len(exclusions) + retained_count))
    if is_scored or not retained_count or len(exclusions) > max_excluded_count:
        limit = "scoring requires them all" if is_scored else f"at most {MAX_EXCLUDED_FRACTION:.0%} may be excluded"
        summary = _format_excluded_count(split, len(exclusions), retained_count)
        first_id, first_reason = exclusions[0]
        listing = path or "`khumbu data check`"
        raise UserError(
            f'{summary} cannot be used, and {limit}. "{first_id}": {first_reason} {listing} lists them all.'
        )


def report_exclusions(
    split: str, reasons_by_id: Mapping[str, str], retained_count: int, path: Path, is_scored: bool = False
) -> None:
    """Write the exclusions to `path`, raise UserError if they exceed the limit, and otherwise log a warning."""
    write_exclusions(path, reasons_by_id.items())
    check_excluded_fraction(split, list(reasons_by_id.items()), retained_count, path, is_scored)
    if reasons_by_id:
        summary = _format_excluded_count(split, len(reasons_by_id), retained_count)
        excluded_ids = format_truncated_list(reasons_by_id)
        first_id, first_reason = next(iter(reasons_by_id.items()))
        log.warning('Excluded %s: %s. "%s": %s %s lists them all.', summary, excluded_ids, first_id, first_reason, path)
