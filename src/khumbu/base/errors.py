"""User-facing exceptions, and formatting functions for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches

DISK_FULL_MESSAGE = "The disk is full. Free some space and run again; completed outputs are preserved."


class UserError(Exception):
    """Invalid input. The message gives the location and the fix, and is printed without a traceback."""


class Interrupted(UserError):
    """The job was stopped by a signal, and can be resumed."""


class DeadlineReached(Interrupted):
    """The job saved its state and stopped because its time limit is about to expire."""


def format_suggestion(invalid_value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `invalid_value`, or lists `choices` if none is close."""
    choices = sorted(choices)
    close_matches = get_close_matches(invalid_value, choices, n=1)
    if close_matches:
        return f'Did you mean "{close_matches[0]}"?'
    return f"Choose from: {', '.join(choices)}."


def format_truncated_list(names: Iterable[str], max_count: int = 5) -> str:
    """Return the first `max_count` names, comma-separated, followed by the number of omitted names."""
    names = list(names)
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text
