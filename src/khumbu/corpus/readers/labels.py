"""Detection and removal of unspoken prefixes in transcript lines: speaker labels, utterance ids and sample indices."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.corpus.clips import NoticeCallback

_LABEL = re.compile(r"([^\W\d_][\w.'’()#-]{0,30}(?: [\w.'’()#-]{1,30}){0,3}) ?(?::(?:\s+|$)|：\s*)")
_ROLE_LABEL = re.compile(
    r"(speaker|spk|sprecher|locuteur|hablante|interviewer|interviewee|participant|respondent|narrator|moderator|说话人)"
    r"([ _#-]*\d+|[ _-]\w+)?",
    re.IGNORECASE,
)
_MIN_LABEL_OCCURRENCES = 3
_SAMPLE_RANGE = re.compile(r"0\s+[1-9]\d{3,}\s+(?=\S)")
"""Matches the start and end sample indices that precede the words in TIMIT's .txt files and HTK's .lab files."""
_TIMED_LINE = re.compile(r"\d+\.\d+\s+\d+\.\d+\s+\S|[\[(]\d+:\d\d|\d+:\d\d(:\d\d|[.,]\d)")
_NUMBER_PAIR = re.compile(r"[\d.]+\s+[\d.]+\s+\S")
_LARGE_NUMBER_PAIR = re.compile(r"\d+\s+\d{5,}\s+\S")
_WORDLIKE_STEM = re.compile(r"[^\W\d_]+|\d{1,4}")


def is_role_label(label: str) -> bool:
    """Return whether the label, such as `Speaker 1`, identifies a speaker only within its own file."""
    return bool(_ROLE_LABEL.fullmatch(label))


def _is_capitalized(label: str) -> bool:
    return not any(word[0].islower() for word in label.split())


def _find_label_prefixes(lines: Iterable[str]) -> list[str]:
    """Return the prefix, without its colon, of each of `lines` that starts with a possible label."""
    return [match[1] for match in map(_LABEL.match, lines) if match]


def find_speaker_labels(location: str, utterances: Sequence[Sequence[str]], report_notice: NoticeCallback) -> set[str]:
    """Return the prefixes that are speaker labels, given the lines of each utterance in one file.

    A prefix such as `Note:` may be spoken, so it counts as a label only if it is a role name, is uppercase in
    mixed-case text or is a recurring name, or if most utterances start with a label.
    """
    label_counts = Counter(_find_label_prefixes(line for lines in utterances for line in lines))
    if not label_counts:
        return set()
    leading_labels = _find_label_prefixes(lines[0] for lines in utterances if lines)
    are_mostly_named = sum(map(_is_capitalized, leading_labels)) >= max(2, len(utterances) / 2)
    are_all_labelled = len(leading_labels) == len(utterances) > len(label_counts)
    has_lower_case = any(line != line.upper() for lines in utterances for line in lines)
    labels = set()
    for label, occurrence_count in label_counts.items():
        is_name = _is_capitalized(label)
        is_common = occurrence_count >= _MIN_LABEL_OCCURRENCES or are_mostly_named
        if is_role_label(label) or (label.isupper() and has_lower_case) or (is_name and is_common) or are_all_labelled:
            labels.add(label)
        elif is_name:
            reason = f'"{label}:" is kept as spoken words. Remove it if it names a speaker.'
            report_notice(location, "possible label", reason)
    if labels:
        reason = f"the labels {format_truncated_list(sorted(labels))} are removed from the transcripts."
        report_notice(location, "speaker labels", reason)
    return labels


def split_speaker_label(line: str, labels: set[str]) -> tuple[str | None, str]:
    """Return the label, if the line starts with one of `labels`, and the rest of the line."""
    match = _LABEL.match(line) if labels else None
    if match and match[1] in labels:
        return match[1], line[match.end() :]
    return None, line


def starts_with_id(path: Path, lines: Sequence[str]) -> bool:
    """Return whether each line starts with the id that `khumbu transcribe` gives the recording, or with its name."""
    first_words = {line.split(maxsplit=1)[0] for line in lines}
    if len(first_words) != 1:
        return False
    first_word = first_words.pop()
    stem = "_".join(path.stem.split())
    if stem not in first_word:
        return False
    directory_name = "_".join(path.parent.name.split())
    id_pattern = rf"(.*{re.escape(directory_name)}-)?{re.escape(stem)}(\.\w{{2,4}})?"
    return re.fullmatch(id_pattern, first_word) is not None


def has_wordlike_stem(path: Path) -> bool:
    """Return whether the stem could be the first spoken word, as in `yes.txt` or `7.txt`."""
    return _WORDLIKE_STEM.fullmatch(path.stem) is not None


def extract_spoken_text(path: Path, lines: Sequence[str], has_id: bool, report_notice: NoticeCallback) -> str:
    """Return the words of a plain transcript. `has_id` means that each line starts with the utterance id."""
    if not lines:
        return ""
    sample_range = _SAMPLE_RANGE.match(lines[0]) if len(lines) == 1 else None
    if has_id:
        utterance_id = lines[0].split()[0]
        report_notice(str(path), "transcript prefix", f'the id "{utterance_id}" is removed from the transcript.')
        lines = [remainder for line in lines for remainder in line.split(maxsplit=1)[1:]]
    elif sample_range:
        reason = f'the sample indices "{sample_range[0].strip()}" are removed from the transcript.'
        report_notice(str(path), "transcript prefix", reason)
        lines = [lines[0][sample_range.end() :]]
    elif any(map(_TIMED_LINE.match, lines)) or (len(lines) > 1 and all(map(_NUMBER_PAIR.match, lines))):
        raise UserError(f"{path}: contains labels with times. Provide only the words, or a table with start and end.")
    elif _LARGE_NUMBER_PAIR.match(lines[0]):
        report_notice(str(path), "possible label", "its two leading numbers are kept as spoken words.")
    text = " ".join(lines)
    if ":" not in text and "：" not in text:
        return text
    labels = find_speaker_labels(str(path), [[line] for line in lines], report_notice)
    return " ".join(split_speaker_label(line, labels)[1] for line in lines)
