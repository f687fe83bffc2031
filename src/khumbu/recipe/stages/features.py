"""Stage 2: extracting fbank features in shards, and merging the shards."""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path

from khumbu.base.files import open_atomic, read_json, read_numbered_lines, write_json
from khumbu.base.hashing import compute_value_hash
from khumbu.corpus.cuts import get_manifest_path, read_cuts, select_shard, write_cuts
from khumbu.corpus.exclusions import report_exclusions
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import FEATURES

log = logging.getLogger(__name__)


def _get_summary_path(experiment: Experiment, split_name: str, shard_number: int, shard_count: int) -> Path:
    """Return the path of a shard's summary. The file is written last, so it marks the shard as complete."""
    return experiment.get_partial_directory(FEATURES) / f"scratch/{split_name}.{shard_number}-of-{shard_count}.json"


def compute_shard(experiment: Experiment, shard_number: int, shard_count: int) -> None:
    """Extract the features of shard `shard_number` (1-based) of every split, unless an earlier run completed it."""
    summary_paths = {
        split_name: _get_summary_path(experiment, split_name, shard_number, shard_count)
        for split_name in experiment.split_names
    }
    if all(path.exists() for path in summary_paths.values()):
        log.info("An earlier run finished shard %d.", shard_number)
        return
    from khumbu.base.devices import select_device
    from khumbu.features.extraction import ExtractionSummary, extract_features
    from khumbu.features.fbank import Fbank

    feature_config = experiment.config.features
    fbank = Fbank(feature_config.fbank, feature_config.extractor, select_device(feature_config.device))
    log.info("Extractor %s, on %s", fbank.extractor_name, fbank.device)
    # Manifests refer to the features by their final path, relative to the work directory.
    storage_directory = experiment.get_output_directory(FEATURES).relative_to(experiment.work_directory)
    for split_name, summary_path in summary_paths.items():
        if summary_path.exists():
            continue
        file_name = f"{summary_path.stem}.f16"
        output_path = experiment.get_partial_directory(FEATURES) / file_name
        cuts = select_shard(partial(experiment.load_cuts, split_name), shard_number, shard_count)
        speed_factors = feature_config.speeds if split_name == "train" else (1,)
        summary = ExtractionSummary()
        storage_path = str(storage_directory / file_name)
        feature_cuts = extract_features(cuts, fbank, output_path, storage_path, summary, speed_factors)
        write_cuts(summary_path.with_suffix(".jsonl"), feature_cuts)
        write_json(summary_path, {"extractor": fbank.extractor_name, **asdict(summary)})


def _merge_split(experiment: Experiment, split_name: str, shard_count: int) -> tuple[str, set[str]]:
    """Write the split's manifest and exclusion list. Returns its content hash and the names of the extractors used."""
    output_directory = experiment.get_partial_directory(FEATURES)
    summary_paths = [
        _get_summary_path(experiment, split_name, shard_number, shard_count)
        for shard_number in range(1, shard_count + 1)
    ]
    summaries = [read_json(path) for path in summary_paths]
    exclusion_reasons = {cut_id: reason for summary in summaries for cut_id, reason in summary["left_out"].items()}
    included_count = sum(summary["kept"] for summary in summaries)
    exclusions_path = output_directory / f"left_out_{split_name}.tsv"
    is_scored = split_name in experiment.evaluation_splits
    report_exclusions(split_name, exclusion_reasons, included_count, exclusions_path, is_scored=is_scored)
    manifest_path = get_manifest_path(output_directory, split_name)
    with open_atomic(manifest_path) as file:
        for summary_path in summary_paths:
            file.writelines(line + "\n" for _, line in read_numbered_lines(summary_path.with_suffix(".jsonl")))
    checksum = sum(summary["checksum"] for summary in summaries)
    transcripts = ((cut.id, cut.text) for cut in read_cuts(manifest_path, resolve_paths=False))
    return compute_value_hash([split_name, checksum, transcripts]), {summary["extractor"] for summary in summaries}


def merge_shards(experiment: Experiment, shard_count: int) -> None:
    """Concatenate the shard manifests of every split, and write the stage's output hashes."""
    output_directory = experiment.get_partial_directory(FEATURES)
    split_hashes = {}
    extractor_names: set[str] = set()
    for split_name in experiment.split_names:
        split_hashes[split_name], split_extractor_names = _merge_split(experiment, split_name, shard_count)
        extractor_names |= split_extractor_names
    for path in output_directory.glob("*.f16"):
        if not path.stem.endswith(f"-of-{shard_count}"):  # Written by an interrupted run with a different --nj.
            path.unlink()
    write_json(output_directory / "extractor.json", sorted(extractor_names))
    fbank_settings = experiment.config.features.fbank.model_dump()
    output_hashes = {
        "the training data": compute_value_hash([split_hashes["train"], split_hashes.get("noise")]),
        "the dev data": compute_value_hash([split_hashes["dev"], fbank_settings]),
        "the test data": compute_value_hash([split_hashes[name] for name in experiment.config.corpus.test]),
    }
    experiment.write_output_hashes(FEATURES, output_hashes)
