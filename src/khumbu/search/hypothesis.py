"""The result type and the interface that all greedy and beam searches share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from khumbu.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Hypothesis:
    """A candidate transcript with its token alignment and scores. Frame indices count encoder output frames."""

    text: str
    tokens: list[int]
    first_frames: list[int]
    """The index of the frame at which each token was emitted."""
    log_probs: list[float]
    """The log-probability of each token at its emission."""
    acoustic_score: float
    """The total log-probability of the alignments that survived pruning."""
    score: float
    """`acoustic_score` plus the LM and hotword scores."""
    last_frames: list[int] | None = None
    """The index of each token's last frame, if the search lets a token span several frames."""
    language: str | None = None
    word_spans: list[tuple[int, int]] | None = None
    """From a lexicon search, the indices in `tokens` of each word's first and last token."""
    last_speech_frame: int | None = None
    """From a lexicon search, the last frame of the last phone, even if its word is incomplete and thus omitted."""

    def locate_words(self, tokenizer: Tokenizer) -> list[tuple[int, int]]:
        """Return the first and last index in `tokens` of each word of `text`."""
        if self.word_spans is not None:
            return self.word_spans
        return tokenizer.locate_words(self.tokens, self.text)


class BatchSearch(Protocol):
    """A search over a batch of utterances, whose frames may arrive in any number of chunks."""

    def advance(self, chunks: Sequence[Tensor]) -> None:
        """Consume one `(frames, dim)` chunk of `Model.compute_search_input` for each utterance. It may be empty."""

    def reset_utterance(self, row: int) -> None:
        """Discard the state of batch row `row`, so that a new utterance can start there."""

    def get_hypotheses(self, hypothesis_count: int = 1) -> list[list[Hypothesis]]:
        """Return up to `hypothesis_count` hypotheses for each utterance, best first, as if its input had ended.

        The search state is unchanged, so `advance` may be called again.
        """
