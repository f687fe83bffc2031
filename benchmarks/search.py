"""Measure the time and WER of each search method on a Zipformer that icefall trained on AN4.

With --lm, also measure the end-to-end cost of beam search with shallow fusion on a Zipformer-S with random weights.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from dev_clean import list_utterances
from harness import SHARED_DATA_DIRECTORY, compute_wer, make_argument_parser, print_metrics
from icefall_zipformer import add_icefall_to_path
from measurement import measure_median_seconds
from random_zipformer import SAMPLE_RATE, calibrate_blank_bias, load_zipformer_s_config, train_libritts_tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from khumbu.audio.io import read_audio
from khumbu.base.devices import configure_compute_process
from khumbu.config.methods import DecodingMethod
from khumbu.config.model import FbankConfig
from khumbu.config.recipe import DecodeConfig
from khumbu.corpus.datasets.layouts import list_clips
from khumbu.features.fbank import Fbank
from khumbu.inference.decoding.decoder import Decoder
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.recognizer import Recognizer
from khumbu.models.directory import LoadedModel, load_model
from khumbu.models.importers.icefall import import_icefall
from khumbu.models.model import Model

AN4_CHECKPOINT_PATH = SHARED_DATA_DIRECTORY / "icefall/an4/pretrained.pt"
KHUMBU_METHODS = ("ctc-greedy", "ctc-beam", "rnnt-greedy", "rnnt-beam")
ICEFALL_SEARCH_FUNCTIONS = ("greedy_search_batch", "modified_beam_search")
BLANK_PENALTIES = (0, 0.5, 1, 1.5, 2, 2.5, 3)
SearchFunction = Callable[[Sequence[Tensor], float], list[str]]
"""Maps encoder outputs, each of shape (frame_count, encoder_dim), and a blank penalty to one hypothesis per output."""


def make_khumbu_search(loaded_model: LoadedModel, method_name: str) -> SearchFunction:
    """Return a function that runs the decoding method `method_name` with beam size 4."""
    method = DecodingMethod.parse(method_name)
    decoder = Decoder(loaded_model, DecodingResources({}, loaded_model.tokenizer), DecodeConfig(beam=4))

    def run_search(encoder_outputs: Sequence[Tensor], blank_penalty: float) -> list[str]:
        concatenated_inputs = loaded_model.model.compute_search_input(method.head, torch.cat(list(encoder_outputs)))
        search_inputs = concatenated_inputs.split([len(encoder_out) for encoder_out in encoder_outputs])
        result = decoder.run_first_pass(method, {"blank_penalty": blank_penalty}, search_inputs, max_hypotheses=1)
        return [nbest_list[0].text for nbest_list in result.nbest_lists]

    return run_search


def make_icefall_search(loaded_model: LoadedModel, function_name: str) -> SearchFunction:
    """Return a function that runs `function_name` of icefall's beam_search.py with the AN4 decoder and joiner."""
    search_function = getattr(importlib.import_module("beam_search"), function_name)
    decoder = importlib.import_module("decoder").Decoder(vocab_size=90, decoder_dim=128, blank_id=0, context_size=2)
    joiner = importlib.import_module("joiner").Joiner(encoder_dim=96, decoder_dim=128, joiner_dim=128, vocab_size=90)
    model = torch.nn.ModuleDict({"decoder": decoder, "joiner": joiner}).eval()
    state_dict = torch.load(AN4_CHECKPOINT_PATH, weights_only=True)["model"]
    missing_keys = model.load_state_dict(state_dict, strict=False).missing_keys
    assert not missing_keys, f"{AN4_CHECKPOINT_PATH} is missing the parameters {missing_keys}."

    def run_search(encoder_outputs: Sequence[Tensor], blank_penalty: float) -> list[str]:
        padded_outputs = pad_sequence(list(encoder_outputs), batch_first=True)
        encoder_out_lens = torch.tensor([len(encoder_out) for encoder_out in encoder_outputs])
        token_sequences = search_function(model, padded_outputs, encoder_out_lens, blank_penalty=blank_penalty)
        return list(map(loaded_model.tokenizer.decode, token_sequences))

    return run_search


def measure_an4_searches(work_directory: Path, with_icefall: bool) -> dict[str, float]:
    """Return each search's time on all AN4 test utterances, and its WER on half of the test speakers.

    The blank penalty of a beam search is tuned on the other half. Greedy searches use no blank penalty.
    """
    import_icefall(AN4_CHECKPOINT_PATH, work_directory / "model", AN4_CHECKPOINT_PATH.with_name("bpe.model"))
    loaded_model = load_model(work_directory / "model")
    clips = list_clips("an4", SHARED_DATA_DIRECTORY / "an4", "test")
    waveforms = [read_audio(Path(str(clip.audio)))[0] for clip in clips]
    encoder_outputs = loaded_model.model.encode(Fbank(loaded_model.feature_config)(waveforms))
    tuning_speakers = sorted({clip.speaker for clip in clips}, key=str)[::2]
    tuning_indices = [index for index, clip in enumerate(clips) if clip.speaker in tuning_speakers]
    evaluation_indices = [index for index, clip in enumerate(clips) if clip.speaker not in tuning_speakers]

    def compute_subset_wer(search: SearchFunction, clip_indices: list[int], blank_penalty: float) -> float:
        references = [clips[index].text or "" for index in clip_indices]
        hypotheses = search([encoder_outputs[index] for index in clip_indices], blank_penalty)
        return compute_wer(references, hypotheses)

    searches = {method_name: make_khumbu_search(loaded_model, method_name) for method_name in KHUMBU_METHODS}
    if with_icefall:
        for function_name in ICEFALL_SEARCH_FUNCTIONS:
            searches[f"icefall {function_name}"] = make_icefall_search(loaded_model, function_name)
    blank_penalties: dict[str, float] = dict.fromkeys(searches, 0)
    for name, search in searches.items():
        if "beam" in name:
            blank_penalties[name] = min(BLANK_PENALTIES, key=partial(compute_subset_wer, search, tuning_indices))
    workloads = {name: partial(search, encoder_outputs, blank_penalties[name]) for name, search in searches.items()}
    metrics = {}
    for name, elapsed_seconds in measure_median_seconds(workloads).items():
        metrics[f"{name}: ms"] = 1000 * elapsed_seconds
        metrics[f"{name}: WER"] = compute_subset_wer(searches[name], evaluation_indices, blank_penalties[name])
    return metrics


def measure_shallow_fusion_cost(arpa_path: Path, work_directory: Path) -> dict[str, float]:
    """Time rnnt-greedy, and rnnt-beam-lm with `arpa_path`, from audio files to text on a random Zipformer-S."""
    audio_paths = [utterance.audio_path for utterance in list_utterances("tuning")[:24]]
    torch.manual_seed(0)
    tokenizer = train_libritts_tokenizer()
    model = Model.build(load_zipformer_s_config(), 80, len(tokenizer)).eval()
    loaded_model = LoadedModel(model, tokenizer, FbankConfig())
    tokens_per_second = calibrate_blank_bias(loaded_model, audio_paths)
    audio_seconds = sum(len(read_audio(path)[0]) for path in audio_paths) / SAMPLE_RATE
    greedy_recognizer = Recognizer(loaded_model, work_directory)
    beam_recognizer = Recognizer(loaded_model, work_directory)
    workloads: dict[str, Callable[[], Any]] = {
        "greedy": lambda: greedy_recognizer.transcribe(list(audio_paths), method="rnnt-greedy"),
        "beam": lambda: beam_recognizer.transcribe(list(audio_paths), method="rnnt-beam-lm", lm=arpa_path, beam=4),
    }
    timings = measure_median_seconds(workloads, round_count=3)
    return {
        "Zipformer-S: tokens per second": tokens_per_second,
        "Zipformer-S, rnnt-greedy: RTFx": audio_seconds / timings["greedy"],
        "Zipformer-S, rnnt-beam-lm: time relative to rnnt-greedy": timings["beam"] / timings["greedy"],
    }


def main() -> None:
    parser = make_argument_parser(__doc__, with_icefall_option=True)
    parser.add_argument("--lm", type=Path, help="ARPA file of a large word LM, for the end-to-end measurement")
    options = parser.parse_args()
    configure_compute_process()
    if options.icefall:
        add_icefall_to_path(options.icefall)
    with TemporaryDirectory() as directory, torch.no_grad():
        metrics = measure_an4_searches(Path(directory), with_icefall=bool(options.icefall))
        if options.lm:
            metrics |= measure_shallow_fusion_cost(options.lm, Path(directory))
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
