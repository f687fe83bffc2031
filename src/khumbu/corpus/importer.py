"""Corpus import: converts the rows of a source to validated Lhotse cut manifests."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from khumbu.base.errors import UserError
from khumbu.base.files import open_atomic, read_json, write_json
from khumbu.base.parallel import map_in_processes
from khumbu.base.progress import track_progress
from khumbu.corpus.clips import AudioCommand, Clip, ParseError, ReadOptions, SourceRows, get_split_role
from khumbu.corpus.cuts import get_manifest_path
from khumbu.corpus.exclusions import check_excluded_fraction, write_exclusions
from khumbu.corpus.probe import ProbeResult, probe_clips
from khumbu.corpus.readers.commands import find_command_files, make_untrusted_command_error
from khumbu.corpus.readers.detection import read_sources
from khumbu.corpus.utterance_ids import UtteranceIdAssigner, hash_span, make_utterance_id
from khumbu.corpus.validation.audio_stats import batch_by_recording
from khumbu.corpus.validation.notices import NoticeCollector
from khumbu.corpus.validation.report import write_report
from khumbu.corpus.validation.validator import DUPLICATE_AUDIO_KIND, CorpusValidator, Finding

FINDINGS_FILENAME = "findings.json"
_MAX_REPORTED_ERRORS = 100
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
"""NUL and surrogates, which come from file names that are not UTF-8, or from JSON escape sequences."""
_MIN_TRANSCRIPT_SIMILARITY = 60
"""In percent. Two transcripts of the same audio that are less similar cannot both be correct."""


def _are_transcripts_similar(first_text: str, second_text: str) -> bool:
    from rapidfuzz.fuzz import ratio

    return ratio(first_text.casefold(), second_text.casefold()) >= _MIN_TRANSCRIPT_SIMILARITY


def _escape_non_ascii(text: str) -> str:
    return ascii(text)[1:-1]


class _CorpusImporter:
    """The state of one import. The constructor reads all rows, and `iterate_probed_clips` opens their audio."""

    def __init__(self, read_rows: Callable[[ReadOptions], SourceRows], read_options: ReadOptions) -> None:
        notice_collector = NoticeCollector()
        self.read_options = replace(read_options, report_notice=notice_collector.add_notice)
        self.validator = CorpusValidator()
        self.parse_errors = list[ParseError]()
        self._first_transcripts: dict[int, tuple[str, str]] = {}
        """The location and text of the first clip with each repeated span hash."""
        rows = track_progress(read_rows(self.read_options), "Reading")
        self.id_assigner = UtteranceIdAssigner(self._iterate_valid_clips(rows))
        self.notices = list(notice_collector)

    def _iterate_valid_clips(self, rows: Iterable[Clip | ParseError]) -> Iterator[Clip]:
        """Yield the clips among `rows` that can be encoded as UTF-8, and collect the parse errors."""
        for row in rows:
            if isinstance(row, ParseError):
                self.parse_errors.append(row)
                continue
            custom_text = "".join(chain(*row.custom_fields.items()))
            invalid_match = _INVALID_CHARACTER.search(f"{row.audio} {row.text} {row.id} {row.speaker}{custom_text}")
            if invalid_match:
                self._exclude_invalid_text(row, invalid_match[0])
            elif isinstance(row.audio, AudioCommand) and not self.read_options.allow_commands:
                raise make_untrusted_command_error(row.location, row.audio)
            else:
                yield row

    def _exclude_invalid_text(self, clip: Clip, character: str) -> None:
        """Record that `clip` contains `character`, which cannot be written to a UTF-8 manifest."""
        reason = f"contains {character!a}, which is not UTF-8 text. Rename the file or correct the text."
        location = _escape_non_ascii(clip.location)
        if isinstance(clip.audio, str) and _INVALID_CHARACTER.search(clip.audio):
            utterance_id = _escape_non_ascii(make_utterance_id(Path(clip.audio).stem))
            self._add_finding(clip._replace(id=utterance_id, location=location), "file name", reason)
        else:
            self.parse_errors.append(ParseError(location, reason))

    def _check_repeated_span(self, clip: Clip, text: str) -> bool:
        """Return False if an earlier clip has the same audio span and a transcript that is dissimilar to `text`."""
        repeated_hashes = self.id_assigner.repeated_span_hashes
        if not repeated_hashes or not clip.audio or hash_span(clip) not in repeated_hashes:
            return True
        first_location, first_text = self._first_transcripts.setdefault(hash_span(clip), (clip.location, text))
        if text == first_text:
            return True
        is_similar = _are_transcripts_similar(text, first_text)
        reason = (
            f"{first_location} has the same audio, but a different transcript. "
            "If they are segments, specify their times with --columns start=NAME,end=NAME."
        )
        self._add_finding(clip, "conflicting transcripts", reason, is_excluded=not is_similar)
        return is_similar

    def _add_finding(self, clip: Clip, kind: str, reason: str, is_excluded: bool = True) -> None:
        if clip.location not in reason:
            reason = f"{clip.location}: {reason}"
        self.validator.findings.append(Finding(clip.split or "train", str(clip.id), kind, reason, is_excluded))

    def _record_audio_dependencies(self, audio: str | AudioCommand) -> None:
        if isinstance(audio, AudioCommand):
            for path in find_command_files(audio):
                self.read_options.record_dependency(path)
        elif audio:
            self.read_options.record_dependency(audio)

    def _iterate_transcribed_clips(self, store_split: bool) -> Iterator[Clip]:
        """Yield the clips that have a unique id and a usable transcript, with its whitespace normalized.

        If `store_split` is true, each clip's split is copied to its custom fields.
        """
        for clip, duplicate_location in self.id_assigner.assign_ids():
            self._record_audio_dependencies(clip.audio)
            text = None if clip.text is None else " ".join(clip.text.split())
            if duplicate_location:
                self._add_finding(clip, "duplicate id", f"its id is already used at {duplicate_location}.")
            elif text is None:
                self._add_finding(clip, "no transcript", "it has no transcript.")
            elif text == "" and not self.read_options.keep_empty:
                reason = "its transcript is empty. If the audio contains no speech, add --keep-empty."
                self._add_finding(clip, "empty transcript", reason)
            elif not self._check_repeated_span(clip, text):
                continue
            elif store_split and clip.split:
                yield clip._replace(text=text, custom_fields={**clip.custom_fields, "split": clip.split})
            else:
                yield clip if text == clip.text else clip._replace(text=text)

    def iterate_probed_clips(self, audio_directory: Path, single_manifest: bool) -> Iterator[tuple[Clip, ProbeResult]]:
        """Yield each clip whose audio is usable, with its probe result.

        If `single_manifest` is true, audio statistics are computed and the split is stored in the custom fields.
        The output of audio commands is written to `audio_directory`.
        """
        batches = batch_by_recording(self._iterate_transcribed_clips(single_manifest), lambda clip: clip.audio)
        probe_batch = partial(probe_clips, audio_directory=audio_directory.absolute(), compute_stats=single_manifest)
        probed_batches = map_in_processes(probe_batch, batches)
        probed_clips = (pair for clips, results in probed_batches for pair in zip(clips, results, strict=True))
        for clip, result in track_progress(probed_clips, "Opening audio", self.id_assigner.clip_count):
            for issue in result.issues:
                self._add_finding(clip, issue.kind, issue.reason, is_excluded=not result.manifest_line)
            if result.manifest_line:
                yield clip, result

    def get_findings(self) -> list[Finding]:
        """Return the findings about utterances, followed by the notices about the source."""
        return [*self.validator.findings, *self.notices]

    def check_parse_errors(self, sources: Sequence[Path]) -> None:
        """Raise UserError if there are parse errors or no clips.

        The message also lists the excluded utterances, so that the user can fix everything in one pass.
        """
        source_names = ", ".join(map(str, sources))
        if self.parse_errors:
            lines = [f"{error.location}: {error.reason}" for error in self.parse_errors]
            lines += [finding.reason for finding in self.validator.findings if finding.left_out]
            message_lines = [f"{source_names}: cannot be imported.", *lines[:_MAX_REPORTED_ERRORS]]
            if len(lines) > _MAX_REPORTED_ERRORS:
                message_lines.append(f"... and {len(lines) - _MAX_REPORTED_ERRORS} more.")
            raise UserError("\n  ".join(message_lines))
        if not self.id_assigner.clip_count:
            reasons = [finding.reason for finding in self.get_findings()[:_MAX_REPORTED_ERRORS]]
            summary = (
                f"{source_names}: contains no audio with transcripts. docs/corpora.md lists the supported formats."
            )
            raise UserError("\n  ".join([summary, *reasons]))


def get_exclusions(findings: Iterable[Finding], *splits: str) -> list[tuple[str, str]]:
    """Return (utterance id, reason) for each finding that excludes an utterance from `splits` (default: all)."""
    return [
        (finding.id, finding.reason)
        for finding in findings
        if finding.left_out and (finding.set in splits or not splits)
    ]


def select_limited_exclusions(
    findings: Iterable[Finding], split: str, retained_count: int, allow_duplicates: bool
) -> list[tuple[str, str]]:
    """Return the exclusions from `split` that count against its limit.

    If `allow_duplicates` is true, duplicates of another split's audio do not count, unless `retained_count` is 0.
    """
    if allow_duplicates and retained_count > 0:
        findings = (finding for finding in findings if finding.kind != DUPLICATE_AUDIO_KIND)
    return get_exclusions(findings, split)


def _check_output_directory(output_directory: Path, sources: Sequence[Path]) -> None:
    """Raise UserError if the import would overwrite one of `sources`, or a file that no earlier import wrote."""
    output_names = ("cuts.jsonl.gz", "report.txt", "report.json")
    existing_names = [name for name in output_names if (output_directory / name).exists()]
    if not existing_names:
        return
    is_earlier_import = "report.json" in existing_names
    if not is_earlier_import or (output_directory / "cuts.jsonl.gz").resolve() in map(Path.resolve, sources):
        raise UserError(
            f"{output_directory}: contains a {existing_names[0]} that the import would replace. "
            "Specify another directory."
        )


def _check_exclusion_limits(validator: CorpusValidator, exclusions_path: Path | None) -> None:
    """Raise UserError if too many utterances of any split are excluded."""
    for split in dict.fromkeys(finding.set for finding in validator.findings if finding.set):
        retained_count = validator.get_utterance_count(split)
        allow_duplicates = get_split_role(split) == "dev"
        exclusions = select_limited_exclusions(validator.findings, split, retained_count, allow_duplicates)
        check_excluded_fraction(split, exclusions, retained_count, exclusions_path)


def import_corpus(
    source: Path | Sequence[Path],
    output_directory: Path,
    read_options: ReadOptions,
    show_report: Callable[[dict[str, Any]], None] | None = None,
    is_output_persistent: bool = True,
) -> dict[str, Any]:
    """Write `cuts.jsonl.gz` and the data report to `output_directory`, and return the report.

    `show_report` is called with the report before the exclusion limits are checked. If a limit is exceeded, UserError
    is raised and no manifest is written. Its message refers to files in `output_directory` only if
    `is_output_persistent` is true.
    """
    sources = [source] if isinstance(source, Path) else source
    _check_output_directory(output_directory, sources)
    importer = _CorpusImporter(partial(read_sources, sources), read_options)
    validator = importer.validator
    with open_atomic(output_directory / "cuts.jsonl.gz") as file:
        for clip, result in importer.iterate_probed_clips(output_directory / "audio", single_manifest=True):
            utterance = result.utterance_info
            split = clip.split or "train"
            if utterance and validator.validate_utterance(split, utterance, get_split_role(clip.split)):
                file.write(result.manifest_line)
        importer.check_parse_errors(sources)
        validator.findings += importer.notices
        report = validator.build_report()
        write_report(output_directory, report)
        exclusions_path = output_directory / "left_out.tsv"
        write_exclusions(exclusions_path, get_exclusions(validator.findings))
        if show_report:
            show_report(report)
        _check_exclusion_limits(validator, exclusions_path if is_output_persistent else None)
    return report


def write_split_manifests(
    read_rows: Callable[[ReadOptions], SourceRows],
    sources: Sequence[Path],
    output_directory: Path,
    read_options: ReadOptions,
    audio_directory: Path,
) -> None:
    """Write `cuts_SPLIT.jsonl.gz` for each split to `output_directory`, and append to the findings file there.

    Stage 1 validates the manifests and checks the exclusion limits. The output of audio commands is written to
    `audio_directory`.
    """
    importer = _CorpusImporter(read_rows, read_options)
    with ExitStack() as stack:
        open_manifest = cache(
            lambda split: stack.enter_context(open_atomic(get_manifest_path(output_directory, split)))
        )
        for clip, result in importer.iterate_probed_clips(audio_directory, single_manifest=False):
            open_manifest(clip.split or "train").write(result.manifest_line)
        importer.check_parse_errors(sources)
        for finding in importer.validator.findings:
            open_manifest(finding.set)  # A split whose clips are all excluded gets an empty manifest.
    write_json(output_directory / FINDINGS_FILENAME, [*read_findings(output_directory), *importer.get_findings()])


def read_findings(directory: Path) -> list[Finding]:
    """Return the findings that `write_split_manifests` stored in `directory`, or an empty list."""
    path = directory / FINDINGS_FILENAME
    if not path.exists():
        return []
    return [Finding(*row) for row in read_json(path)]
