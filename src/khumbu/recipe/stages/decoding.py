"""Stage 7: tuning each method's weights on dev, and decoding every evaluation split in shards."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from khumbu.audio.levels import measure_level
from khumbu.base.batching import batch_in_order
from khumbu.base.errors import UserError
from khumbu.base.files import read_numbered_lines, write_json
from khumbu.base.hashing import compute_value_hash
from khumbu.base.progress import open_progress_bar
from khumbu.config.methods import DecodingMethod
from khumbu.corpus.cuts import Cut, select_shard
from khumbu.inference.decoding.decoder import Decoder
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.decoding.tuning import WeightTuner
from khumbu.inference.decoding.weights import TUNING_FILE_NAME, TuningResult
from khumbu.inference.encoding import compute_block_fraction, compute_search_inputs
from khumbu.inference.model_loader import load_inference_model
from khumbu.inference.output.formats import format_ctm_line
from khumbu.inference.recognizer import Recognizer
from khumbu.inference.transcript import FrameTiming, Transcript
from khumbu.models.directory import LoadedModel
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.pretrained import make_model_labels
from khumbu.recipe.stage_table import AVERAGE, DECODE, LM
from khumbu.recipe.stages.cut_speech import CutSpeech
from khumbu.recipe.stages.decoding_merge import get_decode_shard_path
from khumbu.recipe.stages.decoding_streams import decode_streaming
from khumbu.scoring.error_counts import count_total_errors

log = logging.getLogger(__name__)

_STORED_SEARCH_KEYS = {"beam", "hotword_bonus", "lattice_beam", "max_states", "paths"}
"""The keys of the `decode` section that are saved in decoding.json."""


def _load_decoder(experiment: Experiment) -> tuple[LoadedModel, Decoder, list[str]]:
    """Return the averaged model, a decoder with the LMs of stage 4, and the phrases of `decode.hotwords`."""
    config = experiment.config
    model_directory = experiment.get_output_directory(AVERAGE)
    loaded_model = load_inference_model(model_directory, config.train.device, config.inference_precision)
    hotwords = [line for _, line in read_numbered_lines(config.decode.hotwords)] if config.decode.hotwords else []
    resources = DecodingResources.from_directory(experiment.get_output_directory(LM), loaded_model.tokenizer)
    return loaded_model, Decoder(loaded_model, resources, config.decode, hotwords), hotwords


def _encode_utterances(
    experiment: Experiment, recognizer: Recognizer, utterances: Sequence[CutSpeech]
) -> dict[str, list[Tensor]]:
    """Return the search input of each utterance, for each head that the decoding methods require."""
    encoder_inputs = [utterance.compute_encoder_input(recognizer) for utterance in utterances]
    heads = {head for method in experiment.config.methods for head in method.required_heads}
    return compute_search_inputs(recognizer.loaded_model, encoder_inputs, heads)


def _measure_median_level(utterances: Sequence[CutSpeech]) -> float | None:
    waveforms = (utterance.samples for utterance in utterances)
    levels = [measure_level(samples) for samples in waveforms if samples is not None and len(samples)]
    return float(np.median(levels)) if levels else None


def _select_tuning_cuts(experiment: Experiment, loaded_model: LoadedModel) -> list[Cut]:
    """Return a deterministic sample of `decode.tune_minutes` of the dev cuts that fit the encoder's input limit."""
    encoder = loaded_model.model.encoder
    candidates = (cut for cut in experiment.load_feature_cuts("dev") if cut.duration < encoder.max_seconds)
    shuffled_cuts = sorted(candidates, key=lambda cut: compute_value_hash(cut.id))
    if not shuffled_cuts:
        raise UserError(f"No dev utterance is shorter than the model's {encoder.max_seconds:.0f} s limit. Split them.")
    max_seconds = 60 * experiment.config.decode.tune_minutes
    return next(batch_in_order(shuffled_cuts, lambda cut: max(cut.duration, encoder.padded_seconds), max_seconds))


def _sweep_lm_weight(tuner: WeightTuner, method: DecodingMethod, reference_length: int) -> dict[str, Any] | None:
    """Return the tuned LM weight with `(weight, error rate in percent)` points, or None if `method` has no LM."""
    sweep = tuner.sweep_lm_weight(method)
    if sweep is None:
        return None
    tuned_weight, error_counts = sweep
    points = sorted(
        (weight, round(100 * error_count / max(1, reference_length), 3)) for weight, error_count in error_counts.items()
    )
    return {"chosen": tuned_weight, "points": points}


def tune_weights(experiment: Experiment) -> None:
    """Tune and rank the decoding methods on dev, and write decoding.json, unless an earlier run has written it."""
    config = experiment.config
    output_directory = experiment.get_partial_directory(DECODE)
    if (output_directory / TUNING_FILE_NAME).exists():
        return
    loaded_model, decoder, _ = _load_decoder(experiment)
    cuts = _select_tuning_cuts(experiment, loaded_model)
    references = [cut.text for cut in cuts]
    recognizer = Recognizer(loaded_model, output_directory, decoder.resources.paths)
    utterances = [CutSpeech.load(cut, recognizer) for cut in cuts]
    median_level = _measure_median_level(utterances)
    recognizer.target_level = median_level or recognizer.target_level
    search_inputs = _encode_utterances(experiment, recognizer, utterances)
    unit = config.score.unit
    tuner = WeightTuner(decoder, search_inputs, references, unit, config.score_normalizer)
    tuning = TuningResult(search=config.decode.model_dump(include=_STORED_SEARCH_KEYS), level=median_level)
    reference_length = count_total_errors(references, references, unit, config.score_normalizer).reference_length
    error_counts = {}
    sweeps = {}
    with open_progress_bar() as report_progress:
        for method_index, method in enumerate(config.methods):
            report_progress(f"Tuning {method}", method_index, len(config.methods))
            weights, error_counts[method] = tuner.tune(method)
            tuning.weights[str(method)] = {decoder.resources.compute_hash(method.required_resources): weights}
            log.debug("%s: %d errors with %s", method, error_counts[method], weights)
            if sweep := _sweep_lm_weight(tuner, method, reference_length):
                sweeps[str(method)] = sweep
        report_progress("Tuning", 1, 1)
    tuning.rank_methods(error_counts)
    log.info("Selected on dev: %s, %s.", tuning.ranking[0], tuning.describe_default_method())
    write_json(output_directory / "sweeps.json", sweeps)
    tuning.write(output_directory)


class _MethodResult(NamedTuple):
    method: DecodingMethod
    transcripts: list[Transcript]
    oracle_error_count: int


class _ShardDecoder:
    """Decodes cuts with every method, streaming chunk size and baseline model in the config."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.config = experiment.config
        self.loaded_model, self.decoder, self.hotwords = _load_decoder(experiment)
        tuning_directory = experiment.get_partial_directory(DECODE)
        self.tuning = TuningResult.read(tuning_directory)
        self.recognizer = Recognizer(self.loaded_model, tuning_directory, self.decoder.resources.paths)

    @cached_property
    def _baselines(self) -> dict[str, Recognizer]:
        """The models of `decode.baselines`, by label."""
        config = self.config
        directories = config.decode.baselines
        recognizers = (Recognizer.load(path, config.train.device, config.inference_precision) for path in directories)
        return dict(zip(make_model_labels(directories), recognizers, strict=True))

    def _decode_unsegmented(self, utterances: Sequence[CutSpeech]) -> Iterator[_MethodResult]:
        """Decode utterances of at most one segment. The methods share encoder outputs and equal first passes."""
        if not utterances:
            return
        config = self.config
        decoder = self.decoder
        frame_seconds = self.loaded_model.model.encoder.frame_seconds
        references = [utterance.cut.text for utterance in utterances]
        search_inputs = _encode_utterances(self.experiment, self.recognizer, utterances)
        first_passes = {}
        oracle_error_counts = {}
        for method in config.methods:
            lm_hash = decoder.resources.compute_hash(method.required_resources)
            weights = self.tuning.get_weights(method, lm_hash, decoder.outputs_phones)
            first_method = method.first_pass_method
            # Tuning a rescoring method does not change its first-pass weights, so the first pass can be reused.
            if first_method not in first_passes:
                first_pass = decoder.run_first_pass(first_method, weights, search_inputs[method.head])
                first_passes[first_method] = first_pass
                oracle_error_counts[first_method] = first_pass.count_oracle_errors(
                    references, config.score.unit, config.score_normalizer
                )
            attention_inputs = search_inputs.get("attention", ())
            nbest_lists = decoder.run_second_pass(method, weights, first_passes[first_method], attention_inputs)
            transcripts = []
            for nbest, utterance in zip(nbest_lists, utterances, strict=True):
                timing = FrameTiming(frame_seconds, utterance.start_seconds, utterance.end_seconds)
                transcripts.append(Transcript.from_hypotheses(nbest[:1], self.loaded_model.tokenizer, timing))
            yield _MethodResult(method, transcripts, oracle_error_counts[first_method])

    def _decode_segmented(self, utterances: Sequence[CutSpeech]) -> Iterator[_MethodResult]:
        """Decode utterances of several segments. They have no n-best list, so the oracle is the 1-best hypothesis."""
        if not utterances:
            return
        config = self.config
        cuts = [utterance.cut for utterance in utterances]
        references = [cut.text for cut in cuts]
        for method in config.methods:
            hotwords = self.hotwords if method.search == "beam" else []
            transcripts = list(self.recognizer.transcripts(cuts, method=str(method), hotwords=hotwords))
            errors = count_total_errors(references, map(str, transcripts), config.score.unit, config.score_normalizer)
            yield _MethodResult(method, transcripts, errors.total)

    def decode_cuts(self, read_shard_cuts: Callable[[], Iterable[Cut]]) -> dict[str, Any]:
        """Return the hypotheses, CTM lines, oracle error counts and word latencies in seconds, each by method name.

        `read_shard_cuts` is called several times, and must return the same cuts each time.
        """
        config = self.config
        texts: dict[str, dict[str, str]] = {str(method): {} for method in config.methods}
        ctm_lines: dict[str, list[str]] = defaultdict(list)
        oracle_errors = {str(method): 0 for method in config.methods if method.search != "greedy"}
        latencies = {}

        def store_transcripts(method_name: str, cuts: Iterable[Cut], transcripts: Iterable[Transcript]) -> None:
            method_texts = texts.setdefault(method_name, {})
            for cut, transcript in zip(cuts, transcripts, strict=True):
                method_texts[cut.id] = transcript.text
                ctm_lines[method_name] += (format_ctm_line(cut.id, word) for word in transcript.words)

        def store_results(utterances: Sequence[CutSpeech], results: Iterable[_MethodResult]) -> None:
            for result in results:
                method_name = str(result.method)
                store_transcripts(method_name, [utterance.cut for utterance in utterances], result.transcripts)
                if method_name in oracle_errors:
                    oracle_errors[method_name] += result.oracle_error_count

        def decode_block(cuts: Sequence[Cut]) -> None:
            utterances = [CutSpeech.load(cut, self.recognizer) for cut in cuts]
            unsegmented = [utterance for utterance in utterances if utterance.segment_count <= 1]
            segmented = [utterance for utterance in utterances if utterance.segment_count > 1]
            store_results(unsegmented, self._decode_unsegmented(unsegmented))
            store_results(segmented, self._decode_segmented(segmented))

        blocks = batch_in_order(
            read_shard_cuts(), lambda cut: compute_block_fraction(self.loaded_model, cut.duration), 1
        )
        for block in blocks:
            decode_block(block)
        for chunk_ms in config.decode.chunk_ms:
            streaming_result = decode_streaming(self.recognizer, chunk_ms, read_shard_cuts(), self.hotwords)
            latencies[streaming_result.method_name] = streaming_result.word_latencies
            store_transcripts(streaming_result.method_name, read_shard_cuts(), streaming_result.transcripts)
        for label, baseline in self._baselines.items():
            language = config.model.attention.language if baseline.loaded_model.tokenizer.language_ids else None
            baseline_name = f"{baseline.default_method}@{label}"
            baseline_transcripts = baseline.transcripts(read_shard_cuts(), language=language)
            store_transcripts(baseline_name, read_shard_cuts(), baseline_transcripts)
        return {"texts": texts, "ctms": ctm_lines, "oracle_errors": oracle_errors, "delays": latencies}


def decode_shard(experiment: Experiment, shard_number: int, shard_count: int) -> None:
    """Decode shard `shard_number` (1-based) of every evaluation split, unless an earlier run completed it."""
    pending_paths = {}
    for split_name in experiment.evaluation_splits:
        shard_path = get_decode_shard_path(experiment, split_name, shard_number, shard_count)
        if not shard_path.exists():
            pending_paths[split_name] = shard_path
    if not pending_paths:
        log.info("An earlier run finished shard %d.", shard_number)
        return
    shard_decoder = _ShardDecoder(experiment)
    for split_name, shard_path in pending_paths.items():
        read_split_cuts = partial(experiment.load_feature_cuts, split_name)
        read_shard_cuts = partial(select_shard, read_split_cuts, shard_number, shard_count)
        write_json(shard_path, shard_decoder.decode_cuts(read_shard_cuts))
