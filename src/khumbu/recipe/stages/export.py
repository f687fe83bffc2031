"""Stage 9: exporting the model to ONNX, and scoring the exported model."""

import logging

from khumbu.base.batching import batch_in_order
from khumbu.base.files import remove_path, write_json
from khumbu.base.progress import track_progress
from khumbu.export.onnx_writer import export_model, get_unsupported_reason
from khumbu.export.runtime import OnnxModel
from khumbu.inference.model_loader import load_inference_model
from khumbu.inference.recognizer import Recognizer
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import AVERAGE, DECODE, EXPORT
from khumbu.recipe.stages.cut_speech import CutSpeech
from khumbu.scoring.error_counts import count_total_errors

log = logging.getLogger(__name__)

_MAX_SECONDS_PER_SPLIT = 3 * 3600
"""The amount of audio from the start of each test split on which the exported model is scored."""


def export_and_score_model(experiment: Experiment) -> None:
    """Export the model if it is supported, and write its greedy error rates in fp32 and int8 to results.json."""
    config = experiment.config
    output_directory = experiment.get_partial_directory(EXPORT)
    loaded_model = load_inference_model(experiment.get_output_directory(AVERAGE), "cpu", "fp32")
    if reason := get_unsupported_reason(loaded_model):
        log.info("Skipping the export: %s", reason)
        return
    remove_path(output_directory / "results.json")
    export_model(loaded_model, output_directory)
    recognizer = Recognizer(loaded_model, experiment.get_output_directory(DECODE), {})
    rows = []
    for split_name in config.corpus.test:
        split_cuts = experiment.load_feature_cuts(split_name)
        cuts = next(batch_in_order(split_cuts, lambda cut: cut.duration, _MAX_SECONDS_PER_SPLIT))
        references = [cut.text for cut in cuts]
        encoder_inputs = [CutSpeech.load(cut, recognizer).compute_encoder_input(recognizer) for cut in cuts]
        for head in sorted({"ctc", "rnnt"} & set(loaded_model.model.heads)):
            for precision in "fp32", "int8":
                onnx_model = OnnxModel(output_directory, precision == "int8")
                hypotheses = [
                    onnx_model.transcribe(head, encoder_input.numpy(), loaded_model.tokenizer)
                    for encoder_input in track_progress(encoder_inputs, f"Scoring {head}", len(cuts))
                ]
                errors = count_total_errors(references, hypotheses, config.score.unit, config.score_normalizer)
                rows.append({"set": split_name, "method": f"{head}-greedy", "precision": precision, **errors.to_dict()})
            error_rates = ", ".join(f"{row['wer']:.2f}% in {row['precision']}" for row in rows[-2:])
            log.info("%s, %s-greedy from ONNX: %s", split_name, head, error_rates)
    write_json(output_directory / "results.json", rows)
