"""Bucketed gradient all-reduce that overlaps with the backward pass.

PyTorch's DistributedDataParallel reduces in place, so a rank that runs out of memory could not split its batch and
retry. Here each bucket is copied when it is complete, and a restarted backward pass skips the buckets already sent.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from khumbu.base.batching import batch_in_order
from khumbu.training.distributed.context import DistributedContext
from khumbu.training.optim.flat_parameters import FlatParameters

_BUCKET_ELEMENTS = 1 << 23


class _SentBucket(NamedTuple):
    """A copy of a bucket's gradients, and the handle of its asynchronous all-reduce."""

    buffer: Tensor
    handle: Any


class GradientReducer:
    """Sums the flat gradient over all ranks, bucket by bucket. With a single rank, it does nothing."""

    def __init__(self, model: nn.Module, flat_parameters: FlatParameters, distributed: DistributedContext) -> None:
        self._flat_parameters = flat_parameters
        self._distributed = distributed
        self._buckets: list[list[nn.Parameter]] = []
        if distributed.world_size > 1:
            # The backward pass reaches parameters in approximately the reverse order of their definition.
            parameters = [parameter for parameter in model.parameters() if parameter.requires_grad][::-1]
            self._buckets = list(batch_in_order(parameters, torch.numel, _BUCKET_ELEMENTS))
        self._bucket_indices = {parameter: index for index, bucket in enumerate(self._buckets) for parameter in bucket}
        self._pending_grad_counts: list[int] | None = None
        """For each bucket, the number of gradients that are not ready. None unless the all-reduce is overlapped."""
        self._sent_buckets: list[_SentBucket] = []
        if hasattr(Tensor, "register_post_accumulate_grad_hook"):
            for parameter in self._bucket_indices:
                parameter.register_post_accumulate_grad_hook(self._mark_parameter_ready)

    @contextmanager
    def overlap_all_reduce(self, enabled: bool) -> Iterator[None]:
        """If `enabled`, send each bucket once its gradients are ready. Enable it for a step's last backward pass."""
        if enabled and self._buckets:
            self._pending_grad_counts = [len(bucket) for bucket in self._buckets]
        try:
            yield
        finally:
            self._pending_grad_counts = None

    def _mark_parameter_ready(self, parameter: Any) -> None:
        self.mark_ready([parameter])

    def mark_ready(self, parameters: Iterable[nn.Parameter]) -> None:
        """Record that the backward pass has computed the gradients of `parameters`, and send complete buckets."""
        if self._pending_grad_counts is None:
            return
        for parameter in parameters:
            self._pending_grad_counts[self._bucket_indices[parameter]] -= 1
        # All ranks must send the buckets in the same order, so an incomplete bucket blocks the later ones.
        for bucket_index in range(len(self._sent_buckets), len(self._buckets)):
            if self._pending_grad_counts[bucket_index]:
                break
            self._send_next_bucket()

    def _send_next_bucket(self) -> None:
        bucket = self._buckets[len(self._sent_buckets)]
        self._flat_parameters.collect_grads(bucket)
        buffer = torch.cat([self._flat_parameters.grad_views[parameter].view(-1) for parameter in bucket])
        handle = self._distributed.start_all_reduce(buffer)
        self._sent_buckets.append(_SentBucket(buffer, handle))

    def finish_all_reduce(self) -> None:
        """Send the remaining buckets, and replace the flat gradient with its sum over all ranks."""
        if not self._buckets:
            return
        while len(self._sent_buckets) < len(self._buckets):
            self._send_next_bucket()
        self._flat_parameters.zero_grads()
        for bucket, sent_bucket in zip(self._buckets, self._sent_buckets, strict=True):
            sent_bucket.handle.wait()
            reduced_grads = sent_bucket.buffer.split([parameter.numel() for parameter in bucket])
            self._flat_parameters.add_grads(bucket, map(Tensor.view_as, reduced_grads, bucket))
        self._sent_buckets.clear()
