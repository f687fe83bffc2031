"""The public Python API, which mirrors the `khumbu` command. `khumbu` re-exports it, and docs/python.md documents it.

Each function imports its dependencies when it is called. `import khumbu` is therefore fast, and also works with the
Python interpreter that runs the launchers.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from khumbu.inference.alignment.aligner import Alignment
    from khumbu.inference.recognizer import Recognizer
    from khumbu.inference.transcript import Transcript
    from khumbu.scoring.scores import ScoringResult

    StrPath = str | PathLike[str]
    TranscriptSource = StrPath | Mapping[str, Any] | Sequence[Any]
    """The path of a transcript file, or strings or recognition results in a list or in a mapping by utterance id."""
    SentenceSource = StrPath | Iterable[str]
    """The path of a text file with one sentence per line, or an iterable of sentences."""
    JsonObject = dict[str, Any]


def load(model: StrPath, device: str = "auto", precision: str = "auto") -> Recognizer:
    """Return a recognizer for `model`: a model directory, or the name or directory of a Hugging Face speech model.

    `device` is auto, cpu, cuda or cuda:N. `precision` is auto or fp32.
    """
    from khumbu.inference.recognizer import Recognizer

    return Recognizer.load(model, device, precision)


def write_transcript(result: Transcript | Alignment, path: StrPath) -> None:
    """Write `result` in the format that the suffix of `path` selects: .srt, .vtt, .ctm, .json, .txt or .TextGrid."""
    from khumbu.base.files import open_atomic
    from khumbu.inference.output.formats import get_output_format

    output_path = Path(path)
    output_format = get_output_format(output_path)
    utterance_id = "_".join(output_path.stem.split())
    with open_atomic(output_path) as file:
        file.writelines(output_format.serialize(utterance_id, [result]))


def _list_source_paths(source: StrPath | Sequence[StrPath]) -> list[Path]:
    if isinstance(source, str | PathLike):
        return [Path(source)]
    return [Path(path) for path in source]


def import_corpus(source: StrPath | Sequence[StrPath], folder: StrPath, **read_options: Any) -> JsonObject:
    """Write the manifest `cuts.jsonl.gz` to the directory `folder`, and return the data validation report.

    `read_options` are the fields of `ReadOptions`, such as `columns={"text": "sentence"}`.
    """
    from khumbu.corpus import importer
    from khumbu.corpus.clips import ReadOptions

    return importer.import_corpus(_list_source_paths(source), Path(folder), ReadOptions(**read_options))


def new_recipe(
    folder: StrPath, source: StrPath | Sequence[StrPath], init: StrPath | None = None, **read_options: Any
) -> None:
    """Validate the corpus `source`, and create a recipe for it in the directory `folder`.

    `init` is a model to fine-tune. `read_options` are the same as for `import_corpus`.
    """
    from khumbu.corpus.clips import ReadOptions
    from khumbu.recipe.scaffold import create_recipe

    initial_model = None if init is None else Path(init)
    create_recipe(Path(folder), _list_source_paths(source), ReadOptions(**read_options), initial_model)


def run_recipe(recipe: StrPath, settings: Mapping[str, Any] | None = None, **options: Any) -> list[JsonObject]:
    """Run the run.sh in the directory `recipe`, and return the rows of results.json.

    `settings` override config keys. `options` are the options of run.sh, such as `stop_stage=5` or `name="longer"`.
    The list is empty if the run stops before scoring, or is only submitted to a scheduler.
    """
    from khumbu.recipe.runner.invocation import run_recipe_script

    return run_recipe_script(Path(recipe), settings or {}, options)


def status(folder: StrPath = ".") -> list[JsonObject]:
    """Return the status of each stage in `folder`, which is a work directory or an experiment directory."""
    from khumbu.recipe.runner.status import get_stage_statuses

    return [stage_status._asdict() for stage_status in get_stage_statuses(Path(folder))]


def _score_transcripts(
    reference_source: TranscriptSource,
    hypothesis_source: TranscriptSource,
    unit: str,
    normalizer: str,
    speakers: Mapping[str, str] | None,
) -> ScoringResult:
    from khumbu.scoring.readers import load_references_and_hypotheses
    from khumbu.scoring.scores import ScoringResult, UtteranceMetadata

    speakers = speakers or {}
    metadata_by_id = {utterance_id: UtteranceMetadata(speaker) for utterance_id, speaker in speakers.items()}
    references, hypotheses = load_references_and_hypotheses(reference_source, hypothesis_source)
    return ScoringResult(references, hypotheses, unit, normalizer, metadata_by_id)


def score(
    ref: TranscriptSource,
    hyp: TranscriptSource,
    unit: str = "word",
    normalize: str = "none",
    speakers: Mapping[str, str] | None = None,
) -> JsonObject:
    """Return the error rate of `hyp` against `ref` and its confidence interval, as `khumbu score --json` prints them.

    `speakers` maps utterance ids to speakers, so that the confidence interval resamples speakers.
    """
    scores = _score_transcripts(ref, hyp, unit, normalize, speakers)
    scores.warn_if_unnormalized()
    return scores.to_dict()


def compare(
    ref: TranscriptSource,
    a: TranscriptSource,
    b: TranscriptSource,
    unit: str = "word",
    normalize: str = "none",
    speakers: Mapping[str, str] | None = None,
) -> JsonObject:
    """Return the error rate of `b` minus that of `a` and its confidence interval, with the keys of `compare --json`.

    The other parameters are the same as for `score`.
    """
    from khumbu.scoring.comparison import compare_systems

    scores_a = _score_transcripts(ref, a, unit, normalize, speakers)
    scores_b = _score_transcripts(ref, b, unit, normalize, speakers)
    return compare_systems(scores_a, scores_b)


def _read_sentences(source: SentenceSource, tokenizer_path: StrPath | None) -> Iterable[str]:
    """Return a lazy iterator over the NFC-normalized sentences, as token symbols if `tokenizer_path` is not None."""
    from khumbu.base.files import read_numbered_lines

    lines: Iterable[str]
    if isinstance(source, str | PathLike):
        numbered_lines = read_numbered_lines(Path(source))
        lines = (line for _, line in numbered_lines)
    else:
        lines = source
    sentences = (unicodedata.normalize("NFC", line) for line in lines)
    if tokenizer_path is None:
        return sentences
    from khumbu.text.tokenizer_loader import load_tokenizer

    tokenizer = load_tokenizer(Path(tokenizer_path))
    return map(tokenizer.to_symbol_text, sentences)


def train_lm(
    text: SentenceSource,
    out: StrPath,
    order: int = 3,
    prune: Sequence[int] = (),
    memory_gb: float = 2,
    tokens: StrPath | None = None,
) -> list[int]:
    """Estimate a modified Kneser-Ney LM, write it to the ARPA file `out`, and return the n-gram count of each order.

    `prune` contains a count threshold per order, starting at unigrams. `tokens` is a bpe.model or a model directory
    whose tokenizer is applied to `text`.
    """
    from khumbu.lm.kneser_ney import estimate_kneser_ney

    return estimate_kneser_ney(_read_sentences(text, tokens), Path(out), order, prune, memory_gb)


def perplexity(lm: StrPath, text: SentenceSource, tokens: StrPath | None = None) -> JsonObject:
    """Return the perplexity of the ARPA file `lm` on `text`, with the keys of `khumbu lm perplexity --json`.

    `tokens` is the same as for `train_lm`.
    """
    from khumbu.lm.cache import load_ngram
    from khumbu.lm.perplexity import compute_perplexity

    ngram_model = load_ngram(Path(lm))
    result = compute_perplexity(ngram_model, _read_sentences(text, tokens))
    return vars(result)


def import_icefall(checkpoint: StrPath, folder: StrPath, tokens: StrPath, **options: Any) -> None:
    """Convert an icefall Zipformer `checkpoint` to the model directory `folder`. `tokens` is its bpe.model.

    `options` are those of `khumbu import-icefall`, such as `averaged=True`.
    """
    from khumbu.models.importers import icefall

    icefall.import_icefall(Path(checkpoint), Path(folder), Path(tokens), **options)


def export_onnx(model: StrPath, folder: StrPath, offline: bool = False) -> None:
    """Export `model` for sherpa-onnx to the directory `folder`. The ONNX outputs are verified against PyTorch's.

    If `offline` is true, a causal Zipformer is exported as a non-streaming model.
    """
    from khumbu.export.onnx_writer import export_model
    from khumbu.inference.model_loader import load_inference_model

    loaded_model = load_inference_model(model, "cpu", "fp32")
    export_model(loaded_model, Path(folder), offline)
