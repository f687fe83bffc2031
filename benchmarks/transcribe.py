"""Compare `khumbu transcribe` with sherpa-onnx and icefall on a directory of clips, and measure its cold start.

The model is a Zipformer-S with random weights. All times include start-up.
"""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from subprocess import check_output
from tempfile import TemporaryDirectory

import soundfile
import torch
from dev_clean import list_utterances
from harness import BASELINES_SCRIPT, make_argument_parser, print_metrics
from icefall_zipformer import add_icefall_to_path, build_icefall_arguments, build_icefall_model
from measurement import measure_median_seconds
from random_zipformer import calibrate_blank_bias, load_zipformer_s_config, train_libritts_tokenizer

from khumbu.audio.io import read_audio
from khumbu.export.onnx_writer import export_model
from khumbu.models.directory import load_model
from khumbu.models.importers.icefall import import_icefall

TRANSCRIBE_ARGUMENTS = ("-m", "khumbu", "transcribe")


def write_clips(output_directory: Path, clip_count: int) -> list[Path]:
    """Write up to `clip_count` dev-clean-2 utterances to `output_directory` as WAV, and return the sorted paths."""
    output_directory.mkdir()
    for source_path, _ in list_utterances("evaluation")[::4][:clip_count]:
        soundfile.write(output_directory / f"{source_path.stem}.wav", *read_audio(source_path))
    return sorted(output_directory.iterdir())


@torch.no_grad()
def write_models(work_directory: Path, calibration_paths: Sequence[Path]) -> None:
    """Write one random model for icefall (`pretrained.pt`), khumbu (`model`) and sherpa-onnx (`onnx`).

    Its blank bias is calibrated on the audio files `calibration_paths`.
    """
    checkpoint_path = work_directory / "pretrained.pt"
    bpe_model_path = work_directory / "bpe.model"
    torch.manual_seed(0)
    tokenizer = train_libritts_tokenizer()
    tokenizer.save(work_directory)
    icefall_model = build_icefall_model(load_zipformer_s_config(), len(tokenizer))
    torch.save({"model": icefall_model.state_dict()}, checkpoint_path)
    import_icefall(checkpoint_path, work_directory / "uncalibrated", bpe_model_path)
    loaded_model = load_model(work_directory / "uncalibrated")

    calibrate_blank_bias(loaded_model, calibration_paths)
    icefall_model.joiner.output_linear.bias[0] = loaded_model.model.get_parameter("transducer.output.bias")[0]
    torch.save({"model": icefall_model.state_dict()}, checkpoint_path)
    import_icefall(checkpoint_path, work_directory / "model", bpe_model_path)
    export_model(loaded_model, work_directory / "onnx")


def run_python(*arguments: object) -> str:
    """Run this Python interpreter with `arguments`, and return its standard output."""
    return check_output([sys.executable, *map(str, arguments)], text=True)


def measure_directory_transcription(
    work_directory: Path, audio_directory: Path, icefall_directory: Path
) -> dict[str, float]:
    """Return each system's time on `audio_directory`, and how many khumbu transcripts equal sherpa-onnx's."""
    icefall_arguments = (
        f"--checkpoint={work_directory}/pretrained.pt",
        f"--tokens={work_directory}/tokens.txt",
        *build_icefall_arguments(load_zipformer_s_config()),
        *sorted(audio_directory.iterdir()),
    )
    arguments_by_system = {
        "khumbu": (*TRANSCRIBE_ARGUMENTS, work_directory / "model", audio_directory, "--method=rnnt-greedy"),
        "sherpa-onnx": (BASELINES_SCRIPT, "run_sherpa_onnx", work_directory / "onnx", audio_directory),
        "icefall": (BASELINES_SCRIPT, "run_icefall_pretrained", icefall_directory, *icefall_arguments),
    }
    stdout_by_system = {}

    def run_system(system_name: str) -> None:
        stdout_by_system[system_name] = run_python(*arguments_by_system[system_name])

    workloads = {f"{system_name}: seconds": partial(run_system, system_name) for system_name in arguments_by_system}
    metrics = measure_median_seconds(workloads, round_count=1)
    # sherpa-onnx does not trim non-speech, so the transcripts are compared in an untimed run without VAD.
    untrimmed_stdout = run_python(*arguments_by_system["khumbu"], "--no-vad")
    khumbu_texts = [line.partition(" ")[2] for line in untrimmed_stdout.splitlines()]
    sherpa_texts = json.loads(stdout_by_system["sherpa-onnx"])
    metrics["transcripts equal to sherpa-onnx's"] = sum(
        khumbu_text == sherpa_text for khumbu_text, sherpa_text in zip(khumbu_texts, sherpa_texts, strict=True)
    )
    return metrics


def measure_cold_start(model_directory: Path, audio_paths: Sequence[Path]) -> dict[str, float]:
    """Return the time for a new process to import torch, and to transcribe the clip closest to 3 s in duration."""
    short_clip_path = min(audio_paths, key=lambda path: abs(soundfile.info(path).duration - 3))
    workloads = {
        "importing torch: seconds": partial(run_python, "-c", "import torch"),
        "one clip of 3 s: seconds": partial(run_python, *TRANSCRIBE_ARGUMENTS, model_directory, short_clip_path),
    }
    return measure_median_seconds(workloads)


def main() -> None:
    parser = make_argument_parser(__doc__, with_icefall_option=True)
    parser.add_argument("--clips", type=int, default=100, help="maximum number of clips to transcribe")
    options = parser.parse_args()
    if not options.icefall:
        parser.error("--icefall is required")
    add_icefall_to_path(options.icefall)
    with TemporaryDirectory() as directory:
        work_directory = Path(directory)
        audio_directory = work_directory / "clips"
        audio_paths = write_clips(audio_directory, options.clips)
        write_models(work_directory, calibration_paths=audio_paths[::8])
        audio_seconds = float(sum(soundfile.info(path).duration for path in audio_paths))
        metrics = {"clips": len(audio_paths), "audio seconds": audio_seconds}
        metrics |= measure_directory_transcription(work_directory, audio_directory, options.icefall)
        metrics |= measure_cold_start(work_directory / "model", audio_paths)
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
