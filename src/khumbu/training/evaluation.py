"""Computes losses and greedy-search error rates on the dev set during training."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from khumbu.base.batching import batch_by_length
from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.models.model import Model
from khumbu.scoring.error_counts import count_total_errors
from khumbu.search.greedy import make_greedy_search
from khumbu.training.data.batches import Batch
from khumbu.training.data.examples import Example
from khumbu.training.distributed.context import DistributedContext
from khumbu.training.objective import Objective

_SEARCH_BATCH_SIZE = 256
"""The number of utterances that one greedy search decodes together."""


@dataclass(frozen=True)
class DevSet:
    """The dev examples, with the settings for evaluating a model on them."""

    examples: Sequence[Example]
    objective: Objective
    batch_seconds: float
    distributed: DistributedContext = field(default_factory=DistributedContext)
    scoring_unit: str = "word"
    normalizer_name: str = "none"

    def evaluate(self, model: Model) -> dict[str, float]:
        """Put `model` in eval mode and return its dev metrics. Every rank must call this, and evaluates one shard.

        The metrics are each loss per token, their weighted sum `loss`, and for each head `HEAD_wer` and `HEAD_words`.
        `HEAD_wer` is the greedy-search error rate in percent, over `scoring_unit`, or over phones for a phone model.
        `HEAD_words` is the number of words in the hypotheses.
        """
        model.eval()
        sorted_examples = sorted(self.examples, key=lambda example: example.features.frame_count)
        shard = sorted_examples[self.distributed.rank :: self.distributed.world_size]
        local_sums = [
            self._compute_metric_sums(model, shard[start : start + _SEARCH_BATCH_SIZE])
            for start in range(0, len(shard), _SEARCH_BATCH_SIZE)
        ]
        metric_sums: dict[str, float] = defaultdict(float)
        for rank_sums in self.distributed.all_gather(local_sums):
            for partial_sums in rank_sums:
                for name, value in partial_sums.items():
                    metric_sums[name] += value

        token_count = max(1, metric_sums.pop("token_count"))
        reference_length = max(1, metric_sums.pop("reference_length"))
        metrics = {}
        for name, total in metric_sums.items():
            if name.endswith("_wer"):
                metrics[name] = total / (reference_length / 100)
            elif name.endswith("_words"):
                metrics[name] = total
            else:
                metrics[name] = total / token_count
        return metrics

    @torch.no_grad()
    def _compute_metric_sums(self, model: Model, examples: Sequence[Example]) -> dict[str, float]:
        """Return the unnormalized metrics of `examples`, and the denominators `token_count` and `reference_length`."""
        tokenizer = self.objective.tokenizer
        metric_sums: dict[str, float] = defaultdict(float)
        references: list[str] = []
        encoder_outputs: list[Tensor] = []
        frame_counts = [example.features.frame_count for example in examples]
        for batch_indices in batch_by_length(frame_counts, self.batch_seconds / FRAME_SHIFT_SECONDS):
            batch_examples = [examples[index] for index in batch_indices]
            batch = Batch.from_examples(batch_examples, [example.features.load() for example in batch_examples])
            losses, encoder_out, encoder_out_lengths = self.objective.compute_losses(model, batch)
            metric_sums["loss"] += float(self.objective.compute_total_loss(losses))
            metric_sums["token_count"] += int(batch.target_lengths.sum())
            for name, loss in losses.items():
                metric_sums[name] += float(loss.total)
            references += [tokenizer.decode(example.tokens) for example in batch_examples]
            for padded_output, length in zip(encoder_out, encoder_out_lengths.tolist(), strict=True):
                encoder_outputs.append(padded_output[:length])

        for head in model.heads:
            # The HMM head's token posteriors are decoded like CTC's.
            search_head, input_name = ("ctc", "hmm_tokens") if head == "hmm" else (head, head)
            search = make_greedy_search(model, search_head, tokenizer, len(encoder_outputs))
            search.advance([model.compute_search_input(input_name, output) for output in encoder_outputs])
            hypotheses = [best_hypothesis.text for (best_hypothesis,) in search.get_hypotheses()]
            error_counts = count_total_errors(references, hypotheses, self.scoring_unit, self.normalizer_name)
            metric_sums["reference_length"] = error_counts.reference_length
            metric_sums[f"{head}_wer"] = error_counts.total
            metric_sums[f"{head}_words"] = len(" ".join(hypotheses).split())
        return metric_sums
