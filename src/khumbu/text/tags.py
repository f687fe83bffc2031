"""Non-speech tags, such as `<unk>` and `[laughter]`. They annotate a transcript and are not words."""

from collections import Counter

import regex

from khumbu.base.errors import format_truncated_list

# Buckwalter transliteration writes Arabic letters as < > { }, so these delimit a tag only outside a word.
_TAG = regex.compile(
    r"""
    \[ [^\[\]]{1,60} \]
    | (?<![A-Za-z0-9]) (?:
        < [/|]? \p{L} (?: [\w/|:='. -]{0,40} [\w/|] )? >
        | \{ \p{L} (?: [\w -]{0,40} \w )? \}
        | \+\+ \p{L}\w* \+\+
    ) (?![A-Za-z0-9])
    """,
    regex.VERBOSE,
)


def _may_contain_tag(text: str) -> bool:
    """Return whether `text` has an opening delimiter. This prefilter lets most transcripts skip the slower regex."""
    return "<" in text or "[" in text or "{" in text or "++" in text


def find_tags(text: str) -> list[str]:
    """Return the non-speech tags in `text`, in order of occurrence."""
    return _TAG.findall(text) if _may_contain_tag(text) else []


def remove_tags(text: str) -> str:
    """Replace each non-speech tag in `text` with a space."""
    return _TAG.sub(" ", text) if _may_contain_tag(text) else text


def format_tag_counts(tag_counts: Counter[str]) -> str:
    """Return a summary of `tag_counts`, such as `3 non-speech tags: [noise] (2), <unk> (1)`."""
    tag_list = format_truncated_list(f"{tag} ({tag_count})" for tag, tag_count in tag_counts.most_common())
    return f"{tag_counts.total()} non-speech tags: {tag_list}"
