"""Data validation: collects the statistics of each split and the findings about its utterances."""

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from khumbu.corpus.validation.audio_stats import UtteranceInfo
from khumbu.corpus.validation.duplicates import AudioIndex

_MAX_CHARACTERS_PER_SECOND = 40
"""Fast speech has about 25 characters per second."""
_CHARACTER_COUNT_MARGIN = 20
_TRANSCRIPT_BATCH_SIZE = 10_000
DUPLICATE_AUDIO_KIND = "shared audio"
SPLIT_ROLES = ("train", "dev", "test")


class Finding(NamedTuple):
    """One problem or notice in the data report. The field names are the JSON keys in report.json."""

    set: str
    """The utterance's split, or an empty string for a notice about the source."""
    id: str
    kind: str
    reason: str
    left_out: bool = True
    """Whether the utterance is excluded from its split."""


class _UtteranceIssue(NamedTuple):
    kind: str
    reason: str
    degrades_training: bool


@dataclass
class _SplitStats:
    durations: "array[float]" = field(default_factory=lambda: array("d"))
    speakers: set[str | None] = field(default_factory=set)
    sample_rate_counts: Counter[int | None] = field(default_factory=Counter)

    def compute_summary(self) -> dict[str, Any]:
        """Return the split's entry under `sets` in the data report."""
        min_seconds, median_seconds, max_seconds = np.percentile(self.durations, [0, 50, 100]).round(2).tolist()
        sample_rate_counts = {
            str(sample_rate): utterance_count
            for sample_rate, utterance_count in self.sample_rate_counts.most_common()
            if sample_rate
        }
        return {
            "utterances": len(self.durations),
            "hours": round(sum(self.durations) / 3600, 4),
            "speakers": len(self.speakers - {None}),
            "seconds": {"shortest": min_seconds, "median": median_seconds, "longest": max_seconds},
            "rates": sample_rate_counts,
        }


def _find_utterance_issues(utterance: UtteranceInfo) -> list[_UtteranceIssue]:
    """Return the issues with the audio level and the transcript length of `utterance`."""
    issues = []
    audio_stats = utterance.audio_stats
    character_count = len(utterance.text)
    if audio_stats and audio_stats.is_silent and character_count:
        reason = f"{utterance.audio_path}: is silent in this utterance, but has a transcript."
        issues.append(_UtteranceIssue("silent", reason, degrades_training=True))
    if audio_stats and audio_stats.is_clipped:
        reason = f"{utterance.audio_path}: is clipped. Record at a lower level."
        issues.append(_UtteranceIssue("clipped", reason, degrades_training=False))
    if not character_count:
        issues.append(_UtteranceIssue("empty transcript", "its transcript is empty.", degrades_training=False))
    if character_count > _MAX_CHARACTERS_PER_SECOND * utterance.duration + _CHARACTER_COUNT_MARGIN:
        reason = (
            f"{character_count} characters in {utterance.duration:.2f} s exceed the maximum speaking rate. "
            "Check its transcript and its times."
        )
        issues.append(_UtteranceIssue("long transcript", reason, degrades_training=True))
    return issues


class CorpusValidator:
    """Validates utterances one at a time, and builds the data report.

    Pass the test splits first, then dev, then train, because the first copy of duplicated audio is the one retained.
    """

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.split_stats: dict[str, _SplitStats] = defaultdict(_SplitStats)
        self._character_counts = Counter[str]()
        self._pending_transcripts = list[str]()
        self._evaluation_audio = AudioIndex()
        self._role_by_split: dict[str, str] = {}

    def _get_role_index(self, split: str) -> int:
        return SPLIT_ROLES.index(self._role_by_split[split])

    def _find_duplicate_audio(self, split: str, utterance: UtteranceInfo) -> Finding | None:
        """Return a finding if another evaluation split contains the audio of `utterance`.

        The finding excludes the utterance only if the two splits have different roles. A duplicate in two test
        splits, or in two dev splits, is not data leakage.
        """
        duplicates = self._evaluation_audio.find_duplicates(split, utterance)
        if not duplicates:
            return None
        duplicate = max(duplicates, key=lambda entry: self._get_role_index(entry.split))
        is_leak = self._role_by_split[duplicate.split] != self._role_by_split[split]
        consequence = f"; it is excluded from {split} to prevent data leakage" if is_leak else ""
        reason = f'its audio duplicates "{duplicate.utterance.id}" of {duplicate.split}{consequence}.'
        return Finding(split, utterance.id, DUPLICATE_AUDIO_KIND, reason, is_leak)

    def validate_utterance(self, split: str, utterance: UtteranceInfo, role: str) -> bool:
        """Record the findings for `utterance`, and return whether it is retained in `split`.

        `role` is one of SPLIT_ROLES. Dev and test retain silent utterances and overlong transcripts, because excluding
        them would bias the WER.
        """
        self._role_by_split[split] = role
        is_train = role == "train"
        findings = [
            Finding(split, utterance.id, issue.kind, issue.reason, issue.degrades_training and is_train)
            for issue in _find_utterance_issues(utterance)
        ]
        if duplicate_finding := self._find_duplicate_audio(split, utterance):
            findings.append(duplicate_finding)
        if findings:
            self.findings += findings
            if any(finding.left_out for finding in findings):
                return False
        if not is_train:
            self._evaluation_audio.add_utterance(split, utterance)
        stats = self.split_stats[split]
        stats.durations.append(utterance.duration)
        stats.speakers.add(utterance.speaker)
        stats.sample_rate_counts[utterance.sample_rate] += 1
        self._pending_transcripts.append(utterance.text)
        if len(self._pending_transcripts) == _TRANSCRIPT_BATCH_SIZE:
            self._count_characters()
        return True

    def _count_characters(self) -> None:
        """Add the characters of the pending transcripts to the character counts, and clear the transcripts."""
        code_points = np.frombuffer("".join(self._pending_transcripts).encode("utf-32-le"), "<u4")
        histogram = np.bincount(code_points)
        batch_counts = {chr(code_point): int(histogram[code_point]) for code_point in np.flatnonzero(histogram)}
        self._character_counts.update(batch_counts)
        self._pending_transcripts.clear()

    def get_utterance_count(self, split: str) -> int:
        """Return the number of utterances retained in `split`."""
        return len(self.split_stats[split].durations) if split in self.split_stats else 0

    def build_report(self) -> dict[str, Any]:
        """Return the data report, in the format that docs/formats.md specifies."""
        self._count_characters()
        splits = sorted(self.split_stats, key=self._get_role_index)
        return {
            "sets": {split: self.split_stats[split].compute_summary() for split in splits},
            "characters": dict(self._character_counts.most_common()),
            "findings": [finding._asdict() for finding in self.findings],
        }
