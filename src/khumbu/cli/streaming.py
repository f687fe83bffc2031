"""Input and output for `khumbu transcribe --stream`."""

import json
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator
from threading import Event
from typing import TYPE_CHECKING

import click
import numpy as np

from khumbu.cli.outputs import TranscriptWriter
from khumbu.inference.output.formats import convert_to_json

if TYPE_CHECKING:
    from khumbu.inference.streaming import Stream, StreamUpdate
    from khumbu.inference.transcript import Transcript

_MAX_READ_BYTES = 1 << 16
_BYTES_PER_SAMPLE = 2
_CLEAR_LINE = "\r\x1b[K"


def read_stdin_samples() -> Iterator[np.ndarray]:
    """Yield `(samples,)` int16 arrays of little-endian PCM from standard input, as soon as the bytes arrive.

    The first SIGINT (Ctrl-C) only ends the iteration, so that the caller can decode the buffered audio.
    """
    interrupted = Event()

    def handle_interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    signal.signal(signal.SIGINT, handle_interrupt)
    partial_sample = b""
    while not interrupted.is_set():
        new_bytes = sys.stdin.buffer.read1(_MAX_READ_BYTES)  # type: ignore[union-attr]
        if not new_bytes:
            break
        pcm_bytes = partial_sample + new_bytes
        sample_count = len(pcm_bytes) // _BYTES_PER_SAMPLE
        partial_sample = pcm_bytes[sample_count * _BYTES_PER_SAMPLE :]
        yield np.frombuffer(pcm_bytes, "<i2", sample_count)


def _generate_updates(stream: "Stream", audio_chunks: Iterable[np.ndarray]) -> Iterator["StreamUpdate"]:
    for audio_chunk in audio_chunks:
        yield from stream.feed(audio_chunk)
    yield from stream.finish()


def _generate_final_transcripts(updates: Iterable["StreamUpdate"]) -> Iterator["Transcript"]:
    """Yield the transcript of each final update. Partial results are shown on standard error if it is a terminal."""
    for update in updates:
        if sys.stderr.isatty():
            partial_text = ""
            if not update.final:
                terminal_width = shutil.get_terminal_size().columns
                partial_text = update.transcript.text[1 - terminal_width :]
            click.echo(_CLEAR_LINE + partial_text, nl=False, err=True)
        if update.final:
            yield update.transcript


def transcribe_stream(
    stream: "Stream", utterance_id: str, audio_chunks: Iterable[np.ndarray], writer: TranscriptWriter | None
) -> None:
    """Feed the `(samples,)` arrays of `audio_chunks` to `stream`, and write the final transcripts with `writer`.

    If `writer` is None, every partial and final update is printed as a line of JSON.
    """
    updates = _generate_updates(stream, audio_chunks)
    if writer:
        writer.write_results(utterance_id, _generate_final_transcripts(updates))
        return
    for update in updates:
        row = {
            "id": utterance_id,
            "final": update.final,
            "heard": update.processed_seconds,
            **convert_to_json(update.transcript),
        }
        click.echo(json.dumps(row, ensure_ascii=False))
