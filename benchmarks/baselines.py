"""Baseline systems that need a separate process or Python environment. This module does not import khumbu.

Other benchmarks run `python baselines.py FUNCTION ARGUMENT...`, which prints the function's result as JSON.
"""

import importlib
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

BEAM_SIZE = 32
ROUND_COUNT = 3
DecodeFunction = Callable[[np.ndarray], str]
"""Maps CTC log-probabilities of shape (frame_count, vocabulary_size) to a transcript."""


def score_with_kenlm(arpa_path: str, text_path: str) -> tuple[float, list[Any]]:
    """Return KenLM's median load time in seconds, and the log10 score of each word and sentence end in `text_path`.

    The score of an out-of-vocabulary word is None.
    """
    import kenlm

    timings = []
    for _ in range(ROUND_COUNT):
        start_time = time.perf_counter()
        model = kenlm.Model(arpa_path)
        timings.append(time.perf_counter() - start_time)
    scores = []
    for sentence in Path(text_path).read_text().splitlines():
        for score, _, is_oov in model.full_scores(sentence):
            scores.append(None if is_oov else score)
    return statistics.median(timings), scores


def _read_unigrams(arpa_path: str) -> list[str]:
    """Return the words in the unigram section of `arpa_path`, excluding special words such as <s>."""
    with Path(arpa_path).open() as file:
        lines_after_header = itertools.dropwhile(lambda line: "\t" not in line, file)
        unigram_lines = itertools.takewhile(str.strip, lines_after_header)
        words = (line.split()[1] for line in unigram_lines)
        return [word for word in words if not word.startswith("<")]


def _generate_pyctcdecode_decoders(arpa_path: str, symbols: list[str]) -> Iterator[DecodeFunction]:
    """Yield a pyctcdecode decoder for each point in a grid of LM weights (alpha) and word bonuses (beta)."""
    from pyctcdecode import build_ctcdecoder

    labels = ["", *(symbol.replace("|", " ") for symbol in symbols[1:])]
    decoder = build_ctcdecoder(labels, arpa_path, _read_unigrams(arpa_path))
    for alpha, beta in itertools.product((0.2, 0.35, 0.5, 0.7), (-1.0, 0.5, 2.0)):

        def decode_utterance(log_probs: np.ndarray, alpha: float = alpha, beta: float = beta) -> str:
            decoder.reset_params(alpha=alpha, beta=beta)
            return decoder.decode(log_probs, beam_width=BEAM_SIZE)

        yield decode_utterance


def _generate_flashlight_decoders(arpa_path: str, symbols: list[str]) -> Iterator[DecodeFunction]:
    """Yield a closed-vocabulary flashlight decoder for each point in a grid of LM weights and word bonuses."""
    from flashlight.lib.text import decoder as flashlight
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    words = [word for word in _read_unigrams(arpa_path) if set(word) <= set(symbols)]
    lm = KenLM(arpa_path, Dictionary([*words, "<unk>"]))
    blank_id = 0
    separator_id = symbols.index("|")
    unknown_word_id = len(words)
    trie = flashlight.Trie(len(symbols), separator_id)
    for word_id, word in enumerate(words):
        token_ids = [*map(symbols.index, word), separator_id]
        _, unigram_score = lm.score(lm.start(False), word_id)
        trie.insert(token_ids, word_id, unigram_score)
    trie.smear(flashlight.SmearingMode.MAX)
    for lm_weight, word_bonus in itertools.product((0.5, 1.0, 1.5, 2.2), (-3.0, -1.0, 1.0)):
        options = flashlight.LexiconDecoderOptions(
            BEAM_SIZE, len(symbols), 25, lm_weight, word_bonus, -np.inf, 0, False, flashlight.CriterionType.CTC
        )
        decoder = flashlight.LexiconDecoder(options, trie, lm, separator_id, blank_id, unknown_word_id, [], False)

        def decode_utterance(log_probs: np.ndarray, decoder: Any = decoder) -> str:
            best_hypothesis = decoder.decode(log_probs.ctypes.data, *log_probs.shape)[0]
            return " ".join(words[word_id] for word_id in best_hypothesis.words if word_id >= 0)

        yield decode_utterance


_DECODER_GENERATORS = {"pyctcdecode": _generate_pyctcdecode_decoders, "flashlight": _generate_flashlight_decoders}


def run_ctc_search(decoder_name: str, arpa_path: str, task_path: str) -> tuple[float, list[str]]:
    """Tune `decoder_name` on the tuning split, and return its median seconds and hypotheses on the evaluation split.

    `task_path` is a JSON file with the token `symbols`, the `log_probs_paths` of both splits, and the `tuning_texts`.
    """
    import kaldialign

    task = json.loads(Path(task_path).read_text())
    tuning_log_probs = list(np.load(task["log_probs_paths"]["tuning"]).values())
    evaluation_log_probs = list(np.load(task["log_probs_paths"]["evaluation"]).values())

    def count_tuning_errors(decode_utterance: DecodeFunction) -> int:
        error_count = 0
        for reference, log_probs in zip(task["tuning_texts"], tuning_log_probs, strict=True):
            hypothesis = decode_utterance(log_probs)
            error_count += kaldialign.edit_distance(reference.lower().split(), hypothesis.split())["total"]
        return error_count

    decoders = _DECODER_GENERATORS[decoder_name](arpa_path, task["symbols"])
    best_decoder = min(decoders, key=count_tuning_errors)
    timings = []
    for _ in range(ROUND_COUNT):
        start_time = time.perf_counter()
        hypotheses = list(map(best_decoder, evaluation_log_probs))
        timings.append(time.perf_counter() - start_time)
    return statistics.median(timings), hypotheses


def run_faster_whisper(model_name: str, model_directory: str, clips_path: str) -> tuple[float, list[str]]:
    """Transcribe the 16 kHz waveforms in the .npz file `clips_path`, and return the seconds and the hypotheses.

    faster-whisper uses its default settings, except for int8 quantization, which matches khumbu's. `model_name` is
    converted to CTranslate2's format in `model_directory` unless that exists.
    """
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    if not Path(model_directory).exists():
        converter = TransformersConverter(model_name, copy_files=["tokenizer.json", "preprocessor_config.json"])
        converter.convert(model_directory)
    model = WhisperModel(model_directory, "cpu", compute_type="int8", cpu_threads=len(os.sched_getaffinity(0)))
    clips = list(np.load(clips_path).values())
    start_time = time.perf_counter()
    hypotheses = []
    for clip in clips:
        segments, _ = model.transcribe(clip)
        hypotheses.append("".join(segment.text for segment in segments))
    return time.perf_counter() - start_time, hypotheses


def run_sherpa_onnx(onnx_directory: str, audio_directory: str) -> list[str]:
    """Return sherpa-onnx's hypotheses for the sorted files in `audio_directory`, unbatched to avoid padding."""
    import soundfile
    from sherpa_onnx import OfflineRecognizer

    model_paths = [f"{onnx_directory}/{name}" for name in ("encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt")]
    recognizer = OfflineRecognizer.from_transducer(*model_paths, num_threads=len(os.sched_getaffinity(0)))
    hypotheses = []
    for audio_path in sorted(Path(audio_directory).iterdir()):
        stream = recognizer.create_stream()
        samples, sample_rate = soundfile.read(audio_path, dtype="float32")
        stream.accept_waveform(sample_rate, samples)
        recognizer.decode_stream(stream)
        hypotheses.append(stream.result.text.strip())
    return hypotheses


def run_icefall_pretrained(icefall_directory: str, *arguments: str) -> None:
    """Run icefall's pretrained.py with `arguments`, using soundfile in place of torchaudio.

    Importing icefall's train.py sets torch's thread count to 1, so the default count is restored.
    """
    import soundfile
    import torch

    def load_audio(path: str) -> tuple[Any, int]:
        samples, sample_rate = soundfile.read(path, dtype="float32")
        return torch.from_numpy(samples)[None], sample_rate

    sys.path[:0] = [icefall_directory, f"{icefall_directory}/egs/librispeech/ASR/zipformer"]
    thread_count = torch.get_num_threads()
    importlib.import_module("train")
    sys.modules["torchaudio"] = SimpleNamespace(load=load_audio)  # type: ignore[assignment]
    sys.argv[1:] = arguments
    pretrained_module = importlib.import_module("pretrained")
    torch.set_num_threads(thread_count)
    pretrained_module.main()


def main() -> None:
    functions: list[Callable[..., Any]] = [
        score_with_kenlm,
        run_ctc_search,
        run_faster_whisper,
        run_sherpa_onnx,
        run_icefall_pretrained,
    ]
    functions_by_name = {function.__name__: function for function in functions}
    function_name, *arguments = sys.argv[1:]
    result = functions_by_name[function_name](*arguments)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
