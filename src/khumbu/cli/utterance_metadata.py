"""Reads the speakers, durations and custom fields by which `score` and `compare` group utterances."""

from collections.abc import Mapping
from pathlib import Path

from khumbu.scoring.scores import UtteranceMetadata
from khumbu.text.transcripts import read_transcripts


def _read_corpus_metadata(
    corpus_path: Path, columns: Mapping[str, str], read_durations: bool
) -> dict[str, UtteranceMetadata]:
    from khumbu.audio.io import read_audio_shape
    from khumbu.corpus.clips import ReadOptions
    from khumbu.corpus.utterance_ids import read_clips_with_ids

    # An empty name for the text column makes transcripts optional.
    read_options = ReadOptions({**columns, "text": ""})
    metadata_by_id = {}
    for clip in read_clips_with_ids(corpus_path, read_options):
        duration = None if clip.end is None else clip.end - clip.start
        if read_durations and duration is None and isinstance(clip.audio, str):
            sample_count, sample_rate, _ = read_audio_shape(Path(clip.audio))
            duration = sample_count / sample_rate - clip.start
        metadata_by_id[str(clip.id)] = UtteranceMetadata(clip.speaker, duration, clip.custom_fields)
    return metadata_by_id


def read_utterance_metadata(
    reference_path: Path,
    speakers_path: Path | None,
    corpus_path: Path | None,
    columns: Mapping[str, str],
    read_durations: bool = False,
) -> dict[str, UtteranceMetadata]:
    """Return the metadata of each utterance id in `corpus_path` or `speakers_path`.

    `speakers_path` contains Kaldi's `ID SPEAKER` lines, which override the speakers of the corpus. If both paths are
    None and `reference_path` is named `text`, the utt2spk file in its directory is used. Audio files are opened only if
    `read_durations` is true, to get the durations that the corpus does not state.
    """
    metadata_by_id = {}
    if corpus_path:
        metadata_by_id = _read_corpus_metadata(corpus_path, columns, read_durations)
    elif speakers_path is None and reference_path.name == "text":
        utt2spk_path = reference_path.with_name("utt2spk")
        if utt2spk_path.exists():
            speakers_path = utt2spk_path
    if speakers_path:
        for utterance_id, speaker in read_transcripts(speakers_path).items():
            # By Kaldi's convention, an utterance whose speaker is unknown uses its id as the speaker.
            known_speaker = None if speaker == utterance_id else speaker
            metadata = metadata_by_id.get(utterance_id, UtteranceMetadata())
            metadata_by_id[utterance_id] = metadata._replace(speaker=known_speaker)
    return metadata_by_id
