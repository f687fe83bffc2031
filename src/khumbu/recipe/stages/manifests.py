"""Stage 1: assembling the parts of a corpus into validated train, dev and test manifests."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.base.files import read_numbered_lines
from khumbu.base.hashing import compute_file_hash, compute_value_hash
from khumbu.base.parallel import map_in_processes
from khumbu.base.progress import track_progress
from khumbu.corpus.cuts import Cut, find_manifest, get_manifest_path, read_cuts, write_cuts
from khumbu.corpus.exclusions import check_excluded_fraction, write_exclusions
from khumbu.corpus.importer import get_exclusions, read_findings, select_limited_exclusions
from khumbu.corpus.splits import compute_holdout_split
from khumbu.corpus.utterance_ids import find_repeated_values
from khumbu.corpus.validation.audio_stats import batch_by_recording, inspect_cuts
from khumbu.corpus.validation.report import format_report_lines, write_report
from khumbu.corpus.validation.validator import CorpusValidator, Finding
from khumbu.jobs.inputs import INPUTS_FILE_NAME, InputRecorder, record_inputs
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.scores import extract_utterance_metadata
from khumbu.recipe.stage_table import MANIFESTS
from khumbu.text.tags import find_tags, format_tag_counts
from khumbu.text.target_normalizers import TARGET_NORMALIZERS

log = logging.getLogger(__name__)


def _get_parts_directory(experiment: Experiment) -> Path:
    """Return the directory with a manifest for each corpus part: `corpus.manifests`, or the data script's output."""
    return experiment.config.corpus.manifests or experiment.get_partial_directory(MANIFESTS) / "scratch"


def _read_parts(experiment: Experiment, split_name: str) -> Iterator[Cut]:
    """Yield the cuts of the split's corpus parts. Except in noise, each needs a transcript and a valid ID."""
    directory = _get_parts_directory(experiment)
    parts = experiment.config.corpus.parts_by_split[split_name]
    for cut in chain.from_iterable(read_cuts(find_manifest(directory, part)) for part in parts):
        if split_name != "noise":
            if not cut.data["supervisions"] or cut.data["supervisions"][0].get("text") is None:
                raise UserError(
                    f'{directory}: cut "{cut.id}" of {split_name} has no transcript. Add one, or remove the cut.'
                )
            if cut.id.split() != [cut.id]:
                raise UserError(f'{directory}: the id "{cut.id}" contains whitespace. Rename it.')
        yield cut


def _read_output_cuts(experiment: Experiment, split_name: str) -> Iterator[Cut]:
    """Iterate over the cuts that the running stage has written for a split."""
    return read_cuts(get_manifest_path(experiment.get_partial_directory(MANIFESTS), split_name), resolve_paths=False)


def _read_import_findings(experiment: Experiment) -> Iterator[Finding]:
    """Yield the importer's findings with part names replaced by split names, and warn about unused parts."""
    corpus_config = experiment.config.corpus
    directory = _get_parts_directory(experiment)
    splits_by_part = {part: name for name, parts in corpus_config.parts_by_split.items() for part in parts}
    if corpus_config.source:
        used_paths = {get_manifest_path(directory, part) for part in splits_by_part}
        for path in sorted(set(directory.glob("cuts_*")) - used_paths):
            part = path.name.removeprefix("cuts_").removesuffix(".jsonl.gz")
            log.warning('The split "%s" is not used. Add it to corpus.train, corpus.dev or corpus.test.', part)
    splits_by_part[""] = ""  # Findings about the source as a whole belong to no split.
    for finding in read_findings(directory):
        if finding.set in splits_by_part:
            yield finding._replace(set=splits_by_part[finding.set])


def _normalize_targets(cuts: Iterable[Cut], normalizer: str, tag_counts: Counter[str]) -> Iterator[Cut]:
    """Normalize each transcript, and add the tags that this removes to `tag_counts`."""
    for cut in cuts:
        tag_counts.update(find_tags(cut.text))
        cut.data["supervisions"][0]["text"] = TARGET_NORMALIZERS[normalizer](cut.text)
        yield cut


def _get_holdout_fractions(experiment: Experiment) -> dict[str, float]:
    """Return the fraction of train that is held out for each split that has no corpus parts."""
    corpus_config = experiment.config.corpus
    fractions = {"dev": corpus_config.dev_share, "test": corpus_config.test_share or 0}
    return {
        split_name: fraction
        for split_name, fraction in fractions.items()
        if split_name in experiment.split_names and split_name not in corpus_config.parts_by_split
    }


def _open_splits(experiment: Experiment, validator: CorpusValidator) -> dict[str, Iterator[Cut]]:
    """Return an iterator over the cuts of each split, in the order that `validator` requires: test, dev, train."""
    corpus_config = experiment.config.corpus
    read_train_cuts = partial(_read_parts, experiment, "train")
    cuts_by_split = {split_name: _read_parts(experiment, split_name) for split_name in corpus_config.parts_by_split}
    if fractions := _get_holdout_fractions(experiment):
        holdout = compute_holdout_split(read_train_cuts, fractions)
        log.info("Holding out %s from train by %s.", " and ".join(fractions), holdout.unit)
        if holdout.unit != "speaker":
            reason = (
                f"{len(fractions) + 1} speakers are needed to split by speaker, but train names "
                f"{holdout.speaker_count}. It is split by {holdout.unit}, so the WER may not apply to new speakers."
            )
            validator.findings.append(Finding("", "train", "automatic split", reason, left_out=False))

        def select_cuts(split_name: str) -> Iterator[Cut]:
            return (cut for cut in read_train_cuts() if holdout.assign_split(cut) == split_name)

        cuts_by_split |= {split_name: select_cuts(split_name) for split_name in ("train", *fractions)}
    return {split_name: cuts_by_split[split_name] for split_name in (*corpus_config.test, "dev", "train")}


def _record_external_files(experiment: Experiment, cuts: Iterable[Cut], recorder: InputRecorder) -> Iterator[Cut]:
    """Yield `cuts`, and record the audio and feature files that neither an import nor the corpus fingerprint covers."""
    if experiment.config.corpus.source:
        yield from cuts
        return
    covered_prefixes = (f"{experiment.corpus_directory}/", f"{experiment.download_directory}/")
    data_prefix = f"{experiment.work_directory}/data/"
    for cut in cuts:
        sources = (cut.data.get("recording") or {}).get("sources", ())
        audio_paths = [source["source"] for source in sources if source["type"] == "file"]
        input_paths = [cut.features["storage_path"]] if cut.features else audio_paths
        for path in input_paths:
            is_covered = path.startswith(covered_prefixes) and "/." not in path
            if not is_covered and not path.startswith(data_prefix):
                recorder.record_file(path)
        yield cut


def _filter_valid_cuts(
    validator: CorpusValidator, split_name: str, cuts: Iterable[Cut], id_hashes: "array[int]"
) -> Iterator[Cut]:
    """Yield the cuts that pass validation, and append the hashes of their IDs to `id_hashes`."""
    role = split_name if split_name in ("train", "dev") else "test"
    inspected_batches = map_in_processes(inspect_cuts, batch_by_recording(cuts, lambda cut: cut.audio_path or cut.id))
    inspected_cuts = (pair for batch, results in inspected_batches for pair in zip(batch, results, strict=True))
    for cut, info_or_error in track_progress(inspected_cuts, f"Checking {split_name}"):
        if isinstance(info_or_error, str):
            validator.findings.append(Finding(split_name, cut.id, "unreadable", info_or_error))
        elif validator.validate_utterance(split_name, info_or_error, role=role):
            id_hashes.append(hash(cut.id))
            yield cut


def _write_validation_report(experiment: Experiment, validator: CorpusValidator) -> None:
    output_directory = experiment.get_partial_directory(MANIFESTS)
    report = validator.build_report()
    write_report(output_directory, report)
    for line in format_report_lines(report):
        log.info(line)
    for split_name in experiment.split_names:
        exclusions = get_exclusions(validator.findings, split_name)
        write_exclusions(output_directory / f"left_out_{split_name}.tsv", exclusions)


def _check_exclusions(experiment: Experiment, validator: CorpusValidator) -> None:
    """Raise a `UserError` if a split is empty, or if too many of its utterances were excluded.

    An evaluation split must be complete, except in an imported corpus, which is defined by what could be imported.
    """
    is_imported = experiment.config.corpus.source is not None
    for split_name in "train", *experiment.evaluation_splits:
        must_be_complete = split_name != "train" and not is_imported
        allow_shared_audio = split_name == "dev" or bool(_get_holdout_fractions(experiment))
        utterance_count = validator.get_utterance_count(split_name)
        exclusions = select_limited_exclusions(validator.findings, split_name, utterance_count, allow_shared_audio)
        exclusions_path = experiment.get_partial_directory(MANIFESTS) / f"left_out_{split_name}.tsv"
        check_excluded_fraction(split_name, exclusions, utterance_count, exclusions_path, must_be_complete)
        if not utterance_count:
            raise UserError(f"{experiment.corpus_directory}: {split_name} contains no utterances. Check the corpus.")


def _check_unique_ids(experiment: Experiment, id_hashes: Mapping[str, "array[int]"]) -> None:
    """Raise a `UserError` if an ID occurs twice in the union of train and any one evaluation split."""
    for split_name in experiment.evaluation_splits:
        if repeated_hashes := find_repeated_values(id_hashes["train"] + id_hashes[split_name]):
            cuts = chain(_read_output_cuts(experiment, "train"), _read_output_cuts(experiment, split_name))
            duplicate_ids = sorted({cut.id for cut in cuts if hash(cut.id) in repeated_hashes})
            raise UserError(
                f"train and {split_name} contain the ids {format_truncated_list(duplicate_ids)} more than once. "
                "Make every id unique."
            )


def _write_output_hashes(experiment: Experiment) -> None:
    output_directory = experiment.get_partial_directory(MANIFESTS)
    inputs_path = output_directory / INPUTS_FILE_NAME
    # The manifests are identified by the stage's settings and inputs, which also cover the audio that they refer to.
    inputs_hash = compute_file_hash(experiment.get_marker_path(MANIFESTS, "started"))
    if inputs_path.stat().st_size:
        inputs_hash += compute_file_hash(inputs_path)
    else:
        inputs_path.unlink()
    evaluation_cuts = (cut for name in experiment.evaluation_splits for cut in _read_output_cuts(experiment, name))
    output_hashes = {
        "the manifests": inputs_hash,
        "the training text": compute_value_hash(cut.text for cut in _read_output_cuts(experiment, "train")),
        "the dev text": compute_value_hash(cut.text for cut in _read_output_cuts(experiment, "dev")),
        "the speakers and columns": compute_value_hash(extract_utterance_metadata(cut) for cut in evaluation_cuts),
        "the data check": compute_file_hash(output_directory / "report.json"),
    }
    experiment.write_output_hashes(MANIFESTS, output_hashes)


def make_manifests(experiment: Experiment) -> None:
    """Write a manifest with normalized transcripts for each split, the data validation report and exclusion lists."""
    output_directory = experiment.get_partial_directory(MANIFESTS)
    noise_manifest_path = get_manifest_path(output_directory, "noise")
    has_noise = "noise" in experiment.split_names
    validator = CorpusValidator()
    validator.findings += _read_import_findings(experiment)
    id_hashes = {split_name: array("q") for split_name in experiment.split_names}
    tag_counts = Counter[str]()
    importer_inputs_path = output_directory / "scratch" / INPUTS_FILE_NAME
    if importer_inputs_path.exists():
        importer_inputs_path.replace(output_directory / INPUTS_FILE_NAME)
    with record_inputs(output_directory) as recorder:
        for split_name, cuts in _open_splits(experiment, validator).items():
            cuts = _record_external_files(experiment, cuts, recorder)
            cuts = _normalize_targets(cuts, experiment.config.corpus.normalize, tag_counts)
            cuts = _filter_valid_cuts(validator, split_name, cuts, id_hashes[split_name])
            write_cuts(get_manifest_path(output_directory, split_name), cuts)
        if has_noise:
            noise_cuts = _record_external_files(experiment, _read_parts(experiment, "noise"), recorder)
            write_cuts(noise_manifest_path, noise_cuts)
    if tag_counts:
        log.info("Removed %s.", format_tag_counts(tag_counts))
    if has_noise:
        log.info("noise: %d utterances", sum(1 for _ in read_numbered_lines(noise_manifest_path)))
    _write_validation_report(experiment, validator)
    _check_exclusions(experiment, validator)
    if validator.findings:
        log.info("%s lists every finding.", experiment.manifest_directory / "report.txt")
    _check_unique_ids(experiment, id_hashes)
    _write_output_hashes(experiment)
