"""The `Recognizer` that `khumbu.load` returns: transcription, streaming recognition and forced alignment."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from khumbu.audio.levels import DEFAULT_LEVEL
from khumbu.audio.segmentation import Segment
from khumbu.base.errors import UserError
from khumbu.config.methods import DecodingMethod
from khumbu.inference.audio_input import AudioInput, is_single_input
from khumbu.inference.batch_encoder import BatchEncoder, ProgressCallback
from khumbu.inference.decoding.resolver import DecodingResolver, DecodingSetup
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.decoding.weights import TuningResult
from khumbu.inference.language_detection import LanguageDetector
from khumbu.inference.merging import DecodedSegment, merge_segment_transcripts
from khumbu.inference.model_loader import load_inference_model
from khumbu.inference.transcript import FrameTiming, Transcript
from khumbu.models.directory import LoadedModel

if TYPE_CHECKING:
    from khumbu.inference.alignment.aligner import Alignment
    from khumbu.inference.streaming import Stream, StreamBatch

AudioInputT = TypeVar("AudioInputT", bound=AudioInput)
_MAX_NBEST_START_SECONDS = 150
"""A segment that starts later keeps only its best hypothesis, which bounds the memory use on a long recording. The
n-best list is needed only for a recording with a single segment."""


class Recognizer(BatchEncoder):
    """Transcribes and aligns audio with a model, its LMs and its tuned decoding weights."""

    def __init__(
        self, loaded_model: LoadedModel, model_directory: Path, lm_paths: Mapping[str, Path] | None = None
    ) -> None:
        """`model_directory` contains the tuned weights. `lm_paths` defaults to the LMs in its `lm` subdirectory."""
        if lm_paths is None:
            lm_paths = DecodingResources.from_directory(model_directory / "lm", loaded_model.tokenizer).paths
        tuning_result = TuningResult.read(model_directory)
        self.resolver = DecodingResolver(loaded_model, tuning_result, lm_paths)
        super().__init__(loaded_model, tuning_result.level or DEFAULT_LEVEL)

    @classmethod
    def load(cls, model: str | PathLike[str], device: str = "auto", precision: str = "auto") -> "Recognizer":
        """Load a model directory or a Hugging Face model. The arguments are those of `load_inference_model`."""
        return cls(load_inference_model(model, device, precision), Path(model))

    @property
    def default_method(self) -> DecodingMethod:
        return self.resolver.get_default_method()

    def _decode_segments(self, segments: list[Segment], setup: DecodingSetup) -> list[DecodedSegment]:
        decoder, method, weights = setup
        indices_by_length = sorted(range(len(segments)), key=lambda index: len(segments[index].samples))
        search_inputs = self.encode_segments([segments[index] for index in indices_by_length], method.required_heads)
        first_pass_result = decoder.run_first_pass(method, weights, search_inputs[method.head])
        nbest_lists = decoder.run_second_pass(method, weights, first_pass_result, search_inputs.get("attention", ()))
        hypotheses_by_index = dict(zip(indices_by_length, nbest_lists, strict=True))

        frame_seconds = self.loaded_model.model.encoder.frame_seconds
        decoded_segments = []
        for index, segment in enumerate(segments):
            end_seconds = segment.start + len(segment.samples) / self.sample_rate
            timing = FrameTiming(frame_seconds, segment.start, end_seconds)
            hypotheses = hypotheses_by_index[index]
            if segment.start > _MAX_NBEST_START_SECONDS:
                hypotheses = hypotheses[:1]
            decoded_segments.append(DecodedSegment(hypotheses, timing, segment.overlaps_previous))
        return decoded_segments

    def _create_block_decoder(self, options: dict[str, Any]) -> Callable[[list[Segment]], list[DecodedSegment]]:
        """Return a function that decodes a block of segments, each in its recording's language."""
        hotwords = options.get("hotwords", ())
        if not isinstance(hotwords, str):
            options = options | {"hotwords": list(hotwords)}  # The hotwords are iterated once for each language.
        default_setup = self.resolver.resolve_setup(**options)
        attention = self.loaded_model.model.attention
        has_fixed_language = options.get("language") or (attention and attention.config.language)
        if default_setup.method.head != "attention" or has_fixed_language:
            return lambda block: self._decode_segments(block, default_setup)

        detector = LanguageDetector(self.loaded_model, self.target_level)
        setup_by_language: dict[str | None, DecodingSetup] = {None: default_setup}

        def decode_block_by_language(block: list[Segment]) -> list[DecodedSegment]:
            indices_by_language = defaultdict(list)
            for index, segment in enumerate(block):
                indices_by_language[detector.detect_language(segment)].append(index)
            decoded_by_index: dict[int, DecodedSegment] = {}
            for language, indices in indices_by_language.items():
                if language not in setup_by_language:
                    language_options: dict[str, Any] = options | {"language": language}
                    setup_by_language[language] = self.resolver.resolve_setup(**language_options)
                segments = [block[index] for index in indices]
                decoded_segments = self._decode_segments(segments, setup_by_language[language])
                decoded_by_index.update(zip(indices, decoded_segments, strict=True))
            return [decoded_by_index[index] for index in range(len(block))]

        return decode_block_by_language

    def outcomes(
        self,
        inputs: Iterable[AudioInput],
        vad: bool = True,
        progress_callback: ProgressCallback | None = None,
        **options: Any,
    ) -> Iterator[Transcript | UserError]:
        """Yield the transcript of each input in order, or the `UserError` of an input that cannot be read.

        Audio is read and decoded in blocks, which bounds the memory use. `options` are the arguments of
        `DecodingResolver.resolve_setup`.
        """
        decode_block = self._create_block_decoder(options)
        for _, segments_or_error in self.map_segments_by_input(inputs, decode_block, vad, progress_callback):
            if isinstance(segments_or_error, UserError):
                yield segments_or_error
            else:
                yield merge_segment_transcripts(segments_or_error, self.loaded_model.tokenizer)

    def transcripts(self, inputs: Iterable[AudioInput], **options: Any) -> Iterator[Transcript]:
        """Yield transcripts like `outcomes`, but raise the `UserError` of an input that cannot be read."""
        for transcript_or_error in self.outcomes(inputs, **options):
            if isinstance(transcript_or_error, UserError):
                raise transcript_or_error
            yield transcript_or_error

    @overload
    def transcribe(self, inputs: AudioInput, **options: Any) -> Transcript: ...
    @overload
    def transcribe(self, inputs: list[AudioInputT], **options: Any) -> list[Transcript]: ...
    def transcribe(self, inputs: Any, **options: Any) -> Transcript | list[Transcript]:
        """Return the transcript of one input, or a list of transcripts for a list. `options` are as in `outcomes`."""
        if is_single_input(inputs):
            return next(self.transcripts([inputs], **options))
        return list(self.transcripts(inputs, **options))

    def streams(self, count: int, **options: Any) -> "StreamBatch":
        """Create `count` audio streams that are decoded as one batch. `options` are the arguments of `StreamBatch`."""
        from khumbu.inference.streaming import StreamBatch

        return StreamBatch(self.loaded_model, self.fbank, self.resolver, count, **options)

    def stream(self, **options: Any) -> "Stream":
        """Create one audio stream. `options` are the arguments of `StreamBatch`."""
        from khumbu.inference.streaming import Stream

        return Stream(self.streams(1, **options))

    def align(self, audio: AudioInput, text: str) -> "Alignment":
        """Return the forced alignment of `text` to `audio`, with the start and end time of each word and token."""
        from khumbu.inference.alignment.aligner import compute_alignments

        alignment_or_error = next(compute_alignments(self, [(audio, text)]))
        if isinstance(alignment_or_error, UserError):
            raise alignment_or_error
        return alignment_or_error
