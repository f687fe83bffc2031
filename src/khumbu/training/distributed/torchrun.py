"""Launches the training processes of one node with `torchrun`."""

import os
import sys
from collections.abc import Sequence

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from khumbu.base.cores import get_thread_count
from khumbu.base.errors import UserError


def _build_rendezvous_options(node_count: int, port: int | None) -> list[str]:
    if node_count == 1:  # Port 0 selects any free port, so two jobs can share a machine.
        return ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    if port is None:
        raise UserError(f"train.nodes is {node_count}, which needs slurm.py as cuda_cmd in cmd.sh.")
    return [
        f"--nnodes={node_count}",
        f"--node_rank={os.environ['SLURM_NODEID']}",
        # srun is launched on the first node, where the job has verified that the port is free.
        f"--master_addr={os.environ['SLURM_LAUNCH_NODE_IPADDR']}",
        f"--master_port={port}",
    ]


def launch_ranks(node_count: int, ranks_per_node: int, arguments: Sequence[str], port: int | None) -> int:
    """Run `khumbu ARGUMENTS` in `ranks_per_node` processes on this node, and return an exit code.

    `port` is the rendezvous port of a multi-node job. Each rank reports its own errors.
    """
    os.environ["OMP_NUM_THREADS"] = str(max(1, get_thread_count() // ranks_per_node))
    rendezvous_options = _build_rendezvous_options(node_count, port)
    command = ["--no_python", sys.executable, "-P", "-m", "khumbu", *arguments]
    try:
        run.run(run.parse_args([f"--nproc_per_node={ranks_per_node}", *rendezvous_options, *command]))
    except (ChildFailedError, SignalException):
        return 1
    return 0
