"""The script that each rank of tests/training/test_distributed.py runs.

Usage: python -m torch.distributed.run ... rank_job.py OUTPUT_DIRECTORY BATCHES_PER_STEP
"""

import sys
from pathlib import Path

import torch
from runs import TEXTS, clone_weights, make_training_setup

from khumbu.training.distributed import reducer
from khumbu.training.distributed.context import init_distributed
from khumbu.training.loop import run_training_loop

BATCH_SECONDS = 3
MODEL_WITHOUT_DROPOUT = {"light": {"dim": 24, "layers": 2, "dropout": 0}}


def make_distributed_setup(directory, batches_per_step, distributed=None):
    """Return a training setup for two epochs of five batches each."""
    return make_training_setup(
        directory,
        TEXTS[:15],
        MODEL_WITHOUT_DROPOUT,
        distributed=distributed,
        batch_seconds=BATCH_SECONDS,
        total_batch_seconds=BATCH_SECONDS * batches_per_step,
        epochs=2,
    )


def inject_out_of_memory_error(trainer, raised_errors):
    """Raise one out-of-memory error late in a backward pass, after a bucket was sent, and add it to `raised_errors`."""

    def raise_error_once(grad):
        if not raised_errors and trainer.reducer._sent_buckets:
            raised_errors.append("CUDA out of memory.")
            raise RuntimeError(raised_errors[0])

    def register_backward_hook(module, inputs, output):
        if output.requires_grad:
            output.register_hook(raise_error_once)

    trainer.model.encoder.embed.register_forward_hook(register_backward_hook)


def main():
    output_directory = Path(sys.argv[1])
    batches_per_step = int(sys.argv[2])
    reducer._BUCKET_ELEMENTS = 1000
    with init_distributed("cpu") as distributed:
        rank = distributed.rank
        setup = make_distributed_setup(output_directory / str(rank), batches_per_step, distributed)
        raised_errors = []
        if rank == 1:
            inject_out_of_memory_error(setup.trainer, raised_errors)
        final_state = run_training_loop(*setup, output_directory)
        results = (clone_weights(setup.trainer), final_state.step, final_state.seen, final_state.history)
        torch.save(results, output_directory / f"{rank}.pt")
        if rank == 1:
            assert raised_errors, "No bucket was sent during the backward pass."


if __name__ == "__main__":
    main()
