"""The media that report.html embeds for an utterance: MP3 audio, a spectrogram and a cross-attention plot."""

import base64
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from khumbu.audio.io import resample_audio
from khumbu.base.errors import UserError
from khumbu.corpus.cuts import Cut
from khumbu.features.store import StoredFeatures
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import AVERAGE

_SAMPLE_RATE = 16000
_SAMPLES_PER_FRAME = 160
_MAX_CLIP_SECONDS = 40
_MAX_IMAGE_WIDTH = 600


def _encode_image(intensities: NDArray[Any]) -> dict[str, Any]:
    """Encode `(rows, columns)` intensities from 0 to 1 as base64, one byte per pixel, with the image width.

    An image wider than `_MAX_IMAGE_WIDTH` is max-pooled along its columns.
    """
    column_starts = np.unique(np.linspace(0, intensities.shape[1], _MAX_IMAGE_WIDTH, endpoint=False).astype(int))
    pixels = (255 * np.maximum.reduceat(intensities, column_starts, 1).clip(0, 1)).astype(np.uint8)
    return {"width": pixels.shape[1], "bytes": base64.b64encode(pixels.tobytes()).decode()}


def render_utterance_media(cut: Cut) -> dict[str, Any]:
    """Return the duration in seconds, base64 MP3 audio and spectrogram of the cut's first `_MAX_CLIP_SECONDS`."""
    samples = resample_audio(*cut.load_audio(), _SAMPLE_RATE)[: _MAX_CLIP_SECONDS * _SAMPLE_RATE]
    frame_count = max(1, len(samples) // _SAMPLES_PER_FRAME)
    features = StoredFeatures.from_cut(cut).load()[:frame_count]
    amplitude_scale = max(1.25 * np.abs(samples).max(initial=0), 0.01)
    mp3_buffer = io.BytesIO()
    soundfile.write(mp3_buffer, samples / amplitude_scale, _SAMPLE_RATE, format="MP3")
    min_level, max_level = np.percentile(features, [15, 99.8])
    return {
        "seconds": len(samples) / _SAMPLE_RATE,
        "audio": base64.b64encode(mp3_buffer.getvalue()).decode(),
        "spectrogram": _encode_image((features.T[::-1] - min_level) / max(max_level - min_level, 1)),
    }


def render_attention_plots(
    experiment: Experiment, cuts: Sequence[Cut], hypotheses: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """Return a `(tokens, frames)` image of the cross-attention weights for each cut, by ID.

    The decoder is teacher-forced on the cut's entry in `hypotheses`. Cuts that are too long, that cannot be read or
    that have an empty hypothesis are omitted.
    """
    import torch

    from khumbu.inference.encoding import load_encoder_input
    from khumbu.inference.model_loader import load_inference_model
    from khumbu.text.tokenizer import DecoderPrompt

    loaded_model = load_inference_model(experiment.get_output_directory(AVERAGE), "cpu", "fp32")
    model = loaded_model.model
    tokenizer = loaded_model.tokenizer
    decoder = model.attention
    assert decoder is not None
    language = decoder.config.language or next(iter(tokenizer.language_ids), None)
    prompt = tokenizer.encode_prompt(DecoderPrompt(language))
    max_seconds = min(model.encoder.max_seconds, _MAX_CLIP_SECONDS)
    plots = {}
    for cut in cuts:
        input_tokens = [*prompt, *tokenizer.encode(hypotheses[cut.id])][:-1]
        if not len(prompt) <= len(input_tokens) <= decoder.max_tokens or cut.duration >= max_seconds:
            continue
        with torch.no_grad(), suppress(UserError):
            encoder_output = model.encode([load_encoder_input(loaded_model, cut)])[0]
            cache = decoder.init_cache(encoder_output[None], None)
            queries = decoder(torch.tensor([input_tokens]), cache)[1]
            frame_count = max(1, round(cut.duration / model.encoder.frame_seconds))
            weights = decoder.compute_alignment_weights(queries, cache)[0, len(prompt) - 1 :, :frame_count]
            plots[cut.id] = _encode_image((weights / weights.amax(1, keepdim=True)).numpy())
    return plots
