"""Data-parallel training with several CPU ranks over Gloo."""

import os
import subprocess
import sys

import pytest
import torch
from rank_job import make_distributed_setup
from runs import clone_weights
from support import REPOSITORY_ROOT

from khumbu.training.checkpoints import CheckpointManager, restore_checkpoint
from khumbu.training.loop import run_training_loop

BATCHES_PER_STEP = 4
JOB_TIMEOUT_SECONDS = 480


def start_distributed_job(world_size, output_directory):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={world_size}",
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=127.0.0.1:0",
        "--local_addr=127.0.0.1",
        REPOSITORY_ROOT / "tests/helpers/rank_job.py",
        output_directory,
        str(BATCHES_PER_STEP),
    ]
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY_ROOT / "src"), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "job_names"), [(2, "ab"), (4, "a")])
def test_data_parallel_training_matches_gradient_accumulation(tmp_path, world_size, job_names):
    """An epoch has five batches and a step has four, so some ranks have no batch in the second step.

    Rank 1 runs out of memory after its all-reduce has started. With two `job_names`, two jobs share the machine.
    """
    processes = [start_distributed_job(world_size, tmp_path / job_name) for job_name in job_names]
    for process in processes:
        assert process.wait(JOB_TIMEOUT_SECONDS) == 0
    result_paths = [tmp_path / job_name / f"{rank}.pt" for job_name in job_names for rank in range(world_size)]
    first_result, *other_results = map(torch.load, result_paths)
    for result in other_results:
        torch.testing.assert_close(result, first_result, rtol=0, atol=0)
    distributed_weights, step_count, total_batch_count, history = first_result
    assert step_count == 4
    assert total_batch_count == 10

    trainer, training_set, dev_set = make_distributed_setup(tmp_path, BATCHES_PER_STEP)
    final_state = run_training_loop(trainer, training_set, dev_set, tmp_path)
    assert final_state.step == 4
    assert final_state.seen == 10
    torch.testing.assert_close(distributed_weights, clone_weights(trainer), atol=1e-4, rtol=1e-3)
    assert history[-1] == pytest.approx(final_state.history[-1], rel=1e-3)

    checkpoint_path = CheckpointManager(tmp_path / "a/checkpoints", keep_epochs=1).find_latest_checkpoint()
    restore_checkpoint(checkpoint_path, trainer.model, trainer.optimizer)
    torch.testing.assert_close(distributed_weights, clone_weights(trainer), atol=0, rtol=0)
