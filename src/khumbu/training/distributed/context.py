"""Process groups and collective operations for data-parallel training under `torchrun`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from khumbu.base.devices import select_device
from khumbu.base.errors import UserError

T = TypeVar("T")
_COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""This is long because the other ranks block while rank 0 indexes the corpus or writes a checkpoint."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank, and the collective operations. The default is a single process.

    On GPUs, gradients use NCCL. Everything else uses Gloo on the hosts, to avoid synchronizing with the devices.
    """

    rank: int = 0
    world_size: int = 1
    _gradient_group: Any = None
    """The NCCL process group on GPUs, or None for the default Gloo group."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's picklable `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_rank_zero(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on every rank."""
        local_result = function() if self.is_rank_zero else None
        return self.all_gather(local_result)[0]  # type: ignore[return-value]

    def all_reduce_flags(self, *flags: bool) -> list[bool]:
        """Return the logical OR of each flag over all ranks."""
        if self.world_size == 1:
            return list(flags)
        flag_counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(flag_counts)
        return flag_counts.bool().tolist()

    def start_all_reduce(self, tensor: Tensor) -> Any:
        """Start summing a device tensor over all ranks in place, and return a handle to `wait` on before reading it."""
        return dist.all_reduce(tensor, group=self._gradient_group, async_op=True)


def _set_local_gpu(configured_device: torch.device) -> None:
    """Make the GPU with this process's local rank the current CUDA device."""
    local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
    gpu_count = torch.cuda.device_count()
    if configured_device.index is not None or local_world_size > gpu_count:
        raise UserError(
            f"{local_world_size} ranks require {local_world_size} GPUs and train.device: auto. "
            f"This machine has {gpu_count} GPUs."
        )
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


@contextmanager
def init_distributed(device_name: str) -> Iterator[DistributedContext]:
    """Initialize the process groups and select this rank's GPU. Outside `torchrun`, yield a single-process context."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield DistributedContext()
        return
    device = select_device(device_name)
    if device.type == "cuda":
        _set_local_gpu(device)
    dist.init_process_group("gloo", timeout=_COLLECTIVE_TIMEOUT)
    gradient_group = dist.new_group(backend="nccl") if device.type == "cuda" else None
    yield DistributedContext(dist.get_rank(), dist.get_world_size(), gradient_group)
    dist.barrier()
    dist.destroy_process_group()
