"""The last job of stage 7: merging the shards, and copying the tuned weights and LMs to the model directory."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from khumbu.base.files import link_or_copy, read_json, replace_atomically, write_json, write_text
from khumbu.base.hashing import compute_file_hash, compute_value_hash
from khumbu.inference.decoding.weights import TuningResult
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import AVERAGE, DECODE, LM
from khumbu.recipe.stages.model_readme import write_lm_readme
from khumbu.text.transcripts import write_transcripts

_LATENCY_QUANTILES = {"delay_ms": 0.5, "delay_p90_ms": 0.9}


def get_decode_shard_path(experiment: Experiment, split_name: str, shard_number: int, shard_count: int) -> Path:
    """Return the path of the JSON file with the results of shard `shard_number` (1-based) of a split."""
    return experiment.get_partial_directory(DECODE) / f"scratch/{split_name}.{shard_number}-of-{shard_count}.json"


def _copy_decoding_resources(experiment: Experiment) -> None:
    """Copy the tuned weights and the methods' LMs to the model directory, so that it is self-contained."""
    model_directory = experiment.get_output_directory(AVERAGE)
    with replace_atomically(model_directory / "lm") as lm_directory:
        lm_directory.mkdir()
        lm_names = {name for method in experiment.config.methods for name in method.required_resources}
        if lm_names:
            write_lm_readme(lm_directory, experiment.config, lm_names)
        for name in lm_names:
            source_directory = experiment.get_output_directory(LM) / f"{name}.lm"
            shutil.copytree(source_directory, lm_directory / f"{name}.lm", copy_function=link_or_copy)
    TuningResult.read(experiment.get_partial_directory(DECODE)).write(model_directory)


def _compute_latency_quantiles(shards: Sequence[Any], method: str) -> dict[str, int]:
    """Return the median and 90th percentile of the word latencies in ms, or nothing if `method` has no latencies."""
    latencies = sorted(latency for shard in shards for latency in shard.get("delays", {}).get(method, ()))
    if not latencies:
        return {}
    return {
        key: round(1000 * latencies[int(quantile * len(latencies))]) for key, quantile in _LATENCY_QUANTILES.items()
    }


def _merge_split(experiment: Experiment, split_name: str, shard_count: int) -> None:
    split_directory = experiment.get_partial_directory(DECODE) / split_name
    shards = [
        read_json(get_decode_shard_path(experiment, split_name, shard_number, shard_count))
        for shard_number in range(1, shard_count + 1)
    ]
    references = {cut.id: cut.text for cut in experiment.load_feature_cuts(split_name)}
    write_transcripts(split_directory / "reference", references)
    methods = list(shards[0]["texts"])
    for method in methods:
        hypotheses = {cut_id: text for shard in shards for cut_id, text in shard["texts"][method].items()}
        write_transcripts(split_directory / method / "text", hypotheses)
        ctm_lines = (line for shard in shards for line in shard.get("ctms", {}).get(method, ()))
        write_text(split_directory / method / "ctm", "".join(ctm_lines))
    oracle_errors = {
        method: sum(shard["oracle_errors"][method] for shard in shards) for method in shards[0]["oracle_errors"]
    }
    write_json(split_directory / "oracle_errors.json", oracle_errors)
    latencies_by_method = {method: _compute_latency_quantiles(shards, method) for method in methods}
    write_json(split_directory / "methods.json", latencies_by_method)


def merge_shards(experiment: Experiment, shard_count: int) -> None:
    """Write each evaluation split's references, hypotheses and CTM files, and complete the model directory."""
    output_directory = experiment.get_partial_directory(DECODE)
    for split_name in experiment.evaluation_splits:
        _merge_split(experiment, split_name, shard_count)
    paths = sorted(path for path in output_directory.rglob("*") if path.is_file() and path.parent.name != "scratch")
    # CTM files are not hashed, because the last digit of a confidence depends on the sharding.
    hashes = [(path.relative_to(output_directory), compute_file_hash(path)) for path in paths if path.name != "ctm"]
    experiment.write_output_hashes(DECODE, {"the transcripts": compute_value_hash(hashes)})
    _copy_decoding_resources(experiment)
