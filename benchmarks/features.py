"""Measure feature extraction from FLAC files to stored fbank features and their manifest, as RTFx.

Compares stage 2's job, using each available extractor, with Lhotse using lilcom storage as in icefall. Each runs as
one job on one thread.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import lhotse
import soundfile
import torch
from dev_clean import list_utterances
from harness import make_argument_parser, print_metrics
from measurement import measure_median_seconds

from khumbu.audio.io import read_audio, read_audio_shape
from khumbu.base import optional
from khumbu.base.devices import configure_compute_process
from khumbu.config.model import FbankConfig
from khumbu.corpus.cuts import Cut, write_cuts
from khumbu.features.extraction import ExtractionSummary, extract_features
from khumbu.features.fbank import Fbank


def write_flac_clips(output_directory: Path) -> list[Cut]:
    """Convert the tuning split of dev-clean-2 to FLAC files in `output_directory`, and return their cuts."""
    cuts = []
    for source_path, text in list_utterances("tuning"):
        flac_path = output_directory / f"{source_path.stem}.flac"
        soundfile.write(flac_path, *read_audio(source_path))
        cuts.append(Cut.from_file(flac_path.stem, flac_path, read_audio_shape(flac_path), text, "speaker"))
    return cuts


def measure_extraction(work_directory: Path) -> dict[str, float]:
    """Return the RTFx of each implementation. Audio and features are written to `work_directory`."""
    cuts = write_flac_clips(work_directory)
    extractor_names = ["lhotse"]
    if not optional.get_unavailable_reason("kaldifeat"):
        extractor_names.append("kaldifeat")
    lhotse_cuts = lhotse.CutSet.from_cuts(cut.to_lhotse() for cut in cuts)

    def extract_with_khumbu(fbank: Fbank) -> None:
        feature_cuts = extract_features(cuts, fbank, work_directory / "khumbu", "khumbu", ExtractionSummary())
        write_cuts(work_directory / "khumbu.jsonl.gz", feature_cuts)

    def extract_with_lhotse() -> None:
        feature_cuts = lhotse_cuts.compute_and_store_features(
            lhotse.Fbank(), work_directory / "lilcom", storage_type=lhotse.LilcomChunkyWriter, progress_bar=False
        )
        feature_cuts.to_file(work_directory / "lhotse.jsonl.gz")

    workloads: dict[str, Callable[[], None]] = {"Lhotse with lilcom": extract_with_lhotse}
    for extractor_name in extractor_names:
        workloads[f"khumbu, {extractor_name}"] = partial(extract_with_khumbu, Fbank(FbankConfig(), extractor_name))
    audio_seconds = sum(cut.duration for cut in cuts)
    timings = measure_median_seconds(workloads, round_count=3)
    return {f"{name}: RTFx": audio_seconds / elapsed_seconds for name, elapsed_seconds in timings.items()}


def main() -> None:
    options = make_argument_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    configure_compute_process()
    with TemporaryDirectory() as directory:
        print_metrics(measure_extraction(Path(directory)), options.json)


if __name__ == "__main__":
    main()
