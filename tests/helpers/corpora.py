"""Helpers that write small corpora and encoded audio files, and import them."""

import numpy as np
from support import write_noise

from khumbu.corpus.clips import ReadOptions
from khumbu.corpus.cuts import read_cuts
from khumbu.corpus.importer import import_corpus


def write_files(directory, contents_by_path):
    """Write each text or bytes content to its relative path under `directory`, and return `directory`."""
    for relative_path, content in contents_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def write_clips(directory, clip_count):
    """Write `clip_count` noise files as `audio/N.wav` and their table `clips.csv`, and return the table's path."""
    first_words = ["A", "cat.", "The", "dog!", "An", "end?"]
    rows = ["audio,text,speaker"]
    for index in range(clip_count):
        write_noise(directory / f"audio/{index}.wav", seed=index)
        rows.append(f"audio/{index}.wav,{first_words[index % len(first_words)]} B,s{index % 4}")
    table_path = directory / "clips.csv"
    table_path.write_text("\n".join(rows) + "\n")
    return table_path


def run_corpus_import(source, output_directory, **read_options):
    """Import `source`, and return the cuts by id and the findings as (id, kind, is_excluded) tuples."""
    report = import_corpus(source, output_directory, ReadOptions(**read_options))
    findings = [(finding["id"], finding["kind"], finding["left_out"]) for finding in report["findings"]]
    return {cut.id: cut for cut in read_cuts(output_directory / "cuts.jsonl.gz")}, findings


def generate_chirp(seconds, sample_rate):
    """Return a linear chirp from 200 to 1400 Hz as float32 of shape (sample_count,). Its frequency encodes the time."""
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    return (0.5 * np.sin(2 * np.pi * (200 * time + 600 * time**2 / seconds))).astype("f4")


def write_encoded_audio(path, samples, sample_rate, codec, with_video=False, start_seconds=0, **container_options):
    """Encode `samples`, of shape (channel_count, sample_count), with the FFmpeg codec `codec`, and return `path`.

    The audio stream starts at `start_seconds`. If `with_video` is true, the file also has a one-second video stream.
    """
    import av  # Not installed in the k2 test environment.

    channel_layout = "mono" if len(samples) == 1 else "stereo"
    with av.open(str(path), "w", options=container_options) as container:
        audio_stream = container.add_stream(codec, sample_rate, layout=channel_layout)
        if with_video:
            video_stream = container.add_stream("mpeg4", 5, width=16, height=16)
            for _ in range(5):
                container.mux(video_stream.encode(av.VideoFrame(16, 16, "yuv420p")))
            container.mux(video_stream.encode())
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", channel_layout)
        frame.rate = sample_rate
        frame.pts = round(start_seconds * sample_rate)
        container.mux([*audio_stream.encode(frame), *audio_stream.encode()])
    return path
