"""Measure a model's WER on audio with non-speech padding, gain changes or a DC offset. The WER should not change.

python benchmarks/nonspeech.py exp/default/model data/manifests/cuts_test.jsonl.gz
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import make_argument_parser, print_metrics

from khumbu.audio.io import Samples, resample_audio
from khumbu.base.devices import configure_compute_process
from khumbu.corpus.cuts import read_cuts
from khumbu.inference.recognizer import Recognizer
from khumbu.scoring.error_counts import count_total_errors


def create_perturbations(sample_rate: int) -> dict[str, Callable[[Samples], Samples]]:
    """Return a transform for each test condition, by name. Each takes and returns a (sample_count,) waveform."""
    rng = np.random.default_rng(0)
    zeros = np.zeros(sample_rate, np.float32)

    def create_noise() -> Samples:
        return 1e-3 * rng.standard_normal(4 * sample_rate, np.float32)

    return {
        "clean": lambda clip: clip,
        "1 s of zeros after": lambda clip: np.concatenate([clip, zeros]),
        "1 s of zeros on both sides": lambda clip: np.concatenate([zeros, clip, zeros]),
        "4 s of noise at -60 dBFS after": lambda clip: np.concatenate([clip, create_noise()]),
        "4 s of noise on both sides": lambda clip: np.concatenate([create_noise(), clip, create_noise()]),
        "scaled by -30 dB": lambda clip: clip * 10 ** (-30 / 20),
        "scaled by -30 dB, in 16 bits": lambda clip: np.round(clip * 10 ** (-30 / 20) * 32768) / 32768,
        "scaled by -40 dB, DC offset 0.05": lambda clip: clip / 100 + 0.05,
    }


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("model", help="model directory or name")
    parser.add_argument("cuts", type=Path, help="cut manifest of the test set")
    parser.add_argument("--method", help="decoding method (default: the model's default method)")
    options = parser.parse_args()
    configure_compute_process()
    recognizer = Recognizer.load(options.model)
    cuts = list(read_cuts(options.cuts))
    clips = [resample_audio(*cut.load_audio(), recognizer.sample_rate) for cut in cuts]
    references = [cut.text for cut in cuts]
    metrics: dict[str, object] = {"method": str(options.method or recognizer.default_method), "utterances": len(cuts)}
    for name, transform in create_perturbations(recognizer.sample_rate).items():
        transcripts = recognizer.transcripts(map(transform, clips), method=options.method)
        error_counts = count_total_errors(references, map(str, transcripts), "word", "basic")
        metrics[name] = error_counts.error_rate
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
