"""Scheduler resource requests of GPU jobs, and the assignment of local shards to GPUs."""

import os
import shlex
import subprocess

import pytest
import torch
from support import REPOSITORY_ROOT

from khumbu.base.files import write_json
from khumbu.config.loader import dump_config, override_settings
from khumbu.config.recipe import Config
from khumbu.jobs.contract import parse_launcher_arguments
from khumbu.jobs.schedulers import SCHEDULERS
from khumbu.jobs.submission import JobScript
from khumbu.recipe.runner.job_chain import parse_chain_jobs


def make_experiment(work_directory, settings):
    experiment_directory = work_directory / "exp/default"
    (experiment_directory / ".khumbu").mkdir(parents=True)
    write_json(experiment_directory / ".khumbu/run.json", {"recipe_dir": str(REPOSITORY_ROOT), "command": ""})
    (experiment_directory / "config.yaml").write_text(dump_config(override_settings(Config(), settings)))
    return experiment_directory


@pytest.mark.parametrize(
    ("launcher_command", "site_config", "expected_command"),
    [
        ("slurm.py", None, "sbatch"),
        ("slurm.py --gpu 0", None, "sbatch"),
        ("slurm.py --gpu 1", None, "sbatch --gres=gpu:1 --cpus-per-task=4 --mem=24G"),
        ("slurm.py --gpu h100:8", None, "sbatch --gres=gpu:h100:8 --cpus-per-task=32 --mem=192G"),
        ("slurm.py --gpu 2 --mem 9G", None, "sbatch --gres=gpu:2 --mem=9G --cpus-per-task=8"),
        ("slurm.py --gpu 2 --num-threads 3 --mem 0", None, "sbatch --gres=gpu:2 --cpus-per-task=3"),
        ("slurm.py --gpu 2 -c 3 -p highmem", None, "sbatch --gres=gpu:2 --mem=48G"),
        ("slurm.py --gpu 2", "default mem=5G", "sbatch --mem=5G --gres=gpu:2 --cpus-per-task=8"),
        (
            "slurm.py --gpu 2",
            "option gpu=* -G $0 --cpus-per-gpu 6 --mem-per-gpu 9G",
            "sbatch -G 2 --cpus-per-gpu 6 --mem-per-gpu 9G",
        ),
        ("slurm.py --gpu 2", "option mem=* --mem-per-cpu $0", "sbatch --gres=gpu:2 --cpus-per-task=8 --mem-per-cpu 6G"),
        ("slurm.py --gpu 2 -c 3", "option mem=* --mem-per-cpu $0", "sbatch --gres=gpu:2"),
        ("slurm.py --gpu 2", "option num_threads=1\noption mem=0", "sbatch --gres=gpu:2"),
        ("sge.py --gpu 2", None, "qsub -l gpu=2 -pe smp 8 -l mem_free=6G"),
        ("sge.py --gpu 2 --num-threads 2", None, "qsub -l gpu=2 -pe smp 2 -l mem_free=24G"),
        ("sge.py --gpu 2 -pe mpi 4 -l h_vmem=3G", None, "qsub -l gpu=2"),
    ],
)
def test_cpus_and_memory_scale_with_gpus_unless_requested(
    tmp_path, monkeypatch, launcher_command, site_config, expected_command
):
    monkeypatch.chdir(tmp_path)
    if site_config:
        (tmp_path / "conf").mkdir()
        (tmp_path / "conf/slurm.conf").write_text(f"command sbatch\n{site_config}\n")
    launcher_name, *options = shlex.split(launcher_command)
    request = parse_launcher_arguments([*options, "a.log", "true"])
    assert JobScript(SCHEDULERS[launcher_name], request).base_command == expected_command


def list_gpu_requests(tmp_path, resources, script_name, *options):
    """Return the --gpu value of each job of steps/`script_name`, if `khumbu recipe resources` prints `resources`."""
    mock_cli_path = tmp_path / "khumbu"
    mock_cli_path.write_text(f"#!/bin/sh\necho {resources}\n")
    mock_cli_path.chmod(0o755)
    environment = {
        **os.environ,
        "KHUMBU_LISTING": "5",
        "PATH": f"{tmp_path}:{REPOSITORY_ROOT / 'utils'}:{os.environ['PATH']}",
    }
    command = [REPOSITORY_ROOT / "steps" / script_name, *options, "exp/default"]
    listing = subprocess.check_output(command, env=environment)
    return [job.request.options.get("gpu") for job in parse_chain_jobs(listing)]


@pytest.mark.parametrize(
    ("resources", "cuda_options", "decode_options", "expected_train", "expected_average", "expected_decode"),
    [
        ("1 1 auto", "", "", None, None, [None, None, None]),
        ("1 1 auto", "--gpu 0", "", "0", "0", [None, None, None]),
        ("1 1 auto", "--gpu 1", "", "1", "1", ["1", "1", None]),
        ("1 1 auto", "--gpu=1 --mem 8G", "--gpu 0", "1", "1", ["0", "0", "0"]),
        ("1 1 cuda", "", "", "1", "1", ["1", "1", None]),
        ("1 1 cuda", "--gpu h100:1", "", "h100:1", "h100:1", ["1", "1", None]),
        ("2 4 auto", "", "", "4", "1", ["1", "1", None]),
        ("1 4 auto", "--gpu 1", "", "4", "1", ["1", "1", None]),
        ("1 4 cpu", "", "", None, None, [None, None, None]),
        ("1 1 cpu", "--gpu 1", "", "1", "1", [None, None, None]),
    ],
)
def test_stages_request_the_gpus_that_they_use(
    tmp_path, resources, cuda_options, decode_options, expected_train, expected_average, expected_decode
):
    cuda_cmd = f"slurm.py {cuda_options}".strip()
    decode_cmd = f"slurm.py {decode_options}".strip()
    assert list_gpu_requests(tmp_path, resources, "train.sh", "--cmd", cuda_cmd) == [expected_train]
    assert list_gpu_requests(tmp_path, resources, "average.sh", "--cmd", cuda_cmd) == [expected_average]
    decode_arguments = ["--cmd", decode_cmd, "--cuda-cmd", cuda_cmd]
    assert list_gpu_requests(tmp_path, resources, "decode.sh", *decode_arguments) == expected_decode


def test_resources_command_prints_nodes_ranks_and_device_type(tmp_path, cli):
    experiment_directory = make_experiment(tmp_path, {"train.nodes": 2, "train.gpus": 4, "train.device": "cuda:0"})
    assert cli("recipe", "resources", experiment_directory).stdout == "2 4 cuda\n"


@pytest.mark.parametrize(
    ("device_name", "visible_devices", "gpu_count", "expected_devices"),
    [
        ("auto", None, 3, ["0", "1", "2", "0"]),
        ("cuda", "5, GPU-a1", 2, ["5", "GPU-a1", "5", "GPU-a1"]),
        ("auto", "6", 1, ["6"] * 4),
        ("auto", None, 0, [None] * 4),
        ("cuda:1", None, 3, [None] * 4),
        ("cpu", None, 3, [None] * 4),
    ],
)
def test_decoding_shards_are_assigned_to_visible_gpus_round_robin(
    tmp_path, monkeypatch, cli, device_name, visible_devices, gpu_count, expected_devices
):
    experiment_directory = make_experiment(tmp_path, {"train.device": device_name})
    actual_devices = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr("khumbu.base.devices.configure_compute_process", lambda: None)
    monkeypatch.setattr(
        "khumbu.recipe.stages.decoding.decode_shard",
        lambda *_: actual_devices.append(os.environ.get("CUDA_VISIBLE_DEVICES")),
    )
    for shard_number in range(1, 5):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices or "")
        if visible_devices is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        assert cli("stage", "decode", experiment_directory, shard_number, 4).exit_code == 0
    assert actual_devices == expected_devices
