"""Notices: findings about a source rather than an utterance, such as unused content and inferred properties."""

from collections import Counter
from collections.abc import Iterator

from khumbu.corpus.validation.validator import Finding

_MAX_NOTICES_PER_KIND = 10_000


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class NoticeCollector:
    """Collects notices. Iteration yields them as findings, at most _MAX_NOTICES_PER_KIND of each kind."""

    def __init__(self) -> None:
        self._findings: dict[Finding, None] = {}
        self._counts_by_kind = Counter[str]()

    def add_notice(self, location: str, kind: str, reason: str) -> None:
        """Record a notice, unless it is a duplicate. This method is a `NoticeCallback`."""
        finding_id = _escape_surrogates(location.rpartition("/")[2])
        finding = Finding("", finding_id, kind, _escape_surrogates(f"{location}: {reason}"), left_out=False)
        if finding not in self._findings:
            self._counts_by_kind[kind] += 1
            if self._counts_by_kind[kind] <= _MAX_NOTICES_PER_KIND:
                self._findings[finding] = None

    def __iter__(self) -> Iterator[Finding]:
        yield from self._findings
        for kind, notice_count in self._counts_by_kind.items():
            if notice_count > _MAX_NOTICES_PER_KIND:
                omitted_count = notice_count - _MAX_NOTICES_PER_KIND
                yield Finding("", "more", kind, f"{omitted_count} more are not listed.", left_out=False)
