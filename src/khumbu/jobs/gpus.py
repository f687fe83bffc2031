"""Assignment of the shards of a job array to GPUs."""

import os


def restrict_to_shard_gpu(shard_number: int, gpu_count: int) -> None:
    """Restrict this process to one of its `gpu_count` visible GPUs, in round-robin order of `shard_number` (from 1).

    Call this before CUDA is initialized. Unlike `torch.cuda.set_device`, it also applies to other threads and to child
    processes.
    """
    if gpu_count < 2:
        return
    gpu_index = (shard_number - 1) % gpu_count
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_id = visible_devices.split(",")[gpu_index].strip() if visible_devices else str(gpu_index)
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id
