"""Launchers and recipes on real Slurm and Grid Engine clusters, whose job arrays are limited to four tasks."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from recipes import TINY_MODEL_SETTINGS, read_results, run_recipe, start_recipe
from support import REPOSITORY_ROOT

from khumbu.base.tensor_files import load_tensors
from khumbu.corpus.datasets.synthetic import synthesize_corpus
from khumbu.recipe.runner.status import get_stage_statuses

parametrize_launchers = pytest.mark.parametrize(
    "launcher_name", [pytest.param("slurm.py", marks=pytest.mark.slurm), pytest.param("sge.py", marks=pytest.mark.sge)]
)
SHELL_SPECIAL_ARGUMENTS = ["two  words", "it's", '"quoted"', "$HOME", "$(touch injected)", "*", "", "a\nb", "\\"]
SETTINGS = [*TINY_MODEL_SETTINGS, "decode.methods=[ctc-greedy, ctc-beam]"]


def start_launcher(launcher_name, *arguments, cwd, **popen_options):
    command = [REPOSITORY_ROOT / "utils" / launcher_name, *arguments]
    return subprocess.Popen(command, cwd=cwd, stderr=subprocess.PIPE, text=True, **popen_options)


def wait_for_launcher(launcher, timeout_seconds=120):
    """Wait for the `launcher` process to exit, and return its exit code and stderr as a CompletedProcess."""
    _, stderr = launcher.communicate(timeout=timeout_seconds)
    return subprocess.CompletedProcess(launcher.args, launcher.returncode, stderr=stderr)


def wait_until(condition, timeout_seconds=120, poll_seconds=0.1):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(poll_seconds)


def list_active_job_ids(launcher_name="slurm.py", *squeue_options):
    """Return the IDs of the jobs that are queued or running."""
    command = ["squeue", "-h", "-o%i", *squeue_options] if launcher_name == "slurm.py" else ["qstat"]
    first_fields = [line.split()[0] for line in subprocess.check_output(command, text=True).splitlines()]
    return [field for field in first_fields if field[0].isdigit()]


def install_squeue_wrapper(directory, shell_code):
    """Write an squeue to `directory` that runs `shell_code` and then the real squeue. Return a PATH that selects it."""
    wrapper_path = directory / "squeue"
    wrapper_path.write_text(f'#!/bin/sh\n{shell_code}\nexec {shutil.which("squeue")} "$@"\n')
    wrapper_path.chmod(0o755)
    return f"{directory}:{os.environ['PATH']}"


@parametrize_launchers
def test_jobs_beyond_array_limit_receive_arguments_verbatim_and_launcher_exits_promptly(launcher_name, tmp_path):
    work_directory = tmp_path / "it's a $dir %j: JOB"
    work_directory.mkdir()
    command = ["printf", "[%s]\n", "JOB", *SHELL_SPECIAL_ARGUMENTS]
    launcher = start_launcher(
        launcher_name, "--mem", "10M", "JOB=3:8", "my logs/a.JOB.log", *command, cwd=work_directory
    )
    assert wait_for_launcher(launcher).returncode == 0
    last_log_time = max(path.stat().st_mtime for path in work_directory.glob("my logs/*.log"))
    assert time.time() - last_log_time < 2
    for job_index in range(3, 9):
        expected_output = "".join(f"[{argument}]\n" for argument in [job_index, *SHELL_SPECIAL_ARGUMENTS])
        log_text = (work_directory / f"my logs/a.{job_index}.log").read_text()
        assert expected_output + "# Ended (code 0)" in log_text
    assert not list(tmp_path.rglob("injected"))


@parametrize_launchers
def test_failed_task_is_reported_and_sigint_cancels_remaining_tasks(launcher_name, tmp_path):
    script = "echo error in JOB; test JOB != 1 || exit 99; touch started.JOB; exec sleep 300"
    launcher = start_launcher(
        launcher_name, "--max-jobs-run", "1", "JOB=1:6", "JOB.log", "sh", "-c", script, cwd=tmp_path
    )
    wait_until((tmp_path / "started.2").exists)
    time.sleep(0.5)
    launcher.send_signal(signal.SIGINT)
    result = wait_for_launcher(launcher)
    expected_summary = f"{launcher_name}: 1 of 6 jobs failed. Job 1 ended with code 99; its log is {tmp_path}/1.log"
    assert f"error in 1\n{expected_summary}" in result.stderr
    assert result.returncode == 130
    wait_until(lambda: not list_active_job_ids(launcher_name))
    assert [path.name for path in tmp_path.glob("started.*")] == ["started.2"]


@parametrize_launchers
def test_rejected_submission_reports_scheduler_error(launcher_name, tmp_path):
    if launcher_name == "slurm.py":
        queue_flag = "-p"
        expected_error = "invalid partition"
    else:
        queue_flag = "-q"
        expected_error = "unknown queue"
    result = wait_for_launcher(start_launcher(launcher_name, queue_flag, "nonexistent", "a.log", "true", cwd=tmp_path))
    assert expected_error in result.stderr.lower()
    assert result.returncode == 1, result.stderr


@pytest.mark.slurm
def test_launcher_detects_timeout_cancellation_unschedulable_job_and_node_failure(tmp_path):
    """The four cases run concurrently, since each is slow. An squeue wrapper counts one launcher's queries."""
    query_log_path = tmp_path / "queries"
    wrapper_search_path = install_squeue_wrapper(tmp_path, f'echo >>"{query_log_path}"')
    counting_environment = {**os.environ, "PATH": wrapper_search_path}
    start_time = time.monotonic()
    timeout_launcher = start_launcher(
        "slurm.py", "--time", "1", "-w", "n1", "timeout.log", "sleep", "300", cwd=tmp_path, env=counting_environment
    )
    cancelled_launcher = start_launcher(
        "slurm.py", "-w", "n1", "JOB=1:2", "cancelled.JOB.log", "sh", "-c", "test JOB = 2 || sleep 300", cwd=tmp_path
    )
    unschedulable_launcher = start_launcher(
        "slurm.py", "--time", "20", "-p", "urgent", "unschedulable.log", "true", cwd=tmp_path
    )
    # The first run records its own, its parent's and its grandparent's process IDs, and sleeps. The second succeeds.
    requeued_script = (
        "test -e pids && exit; "
        'echo $(cut -d" " -f4 /proc/$PPID/stat) $PPID $$ >pids.partial; mv pids.partial pids; exec sleep 300'
    )
    requeued_launcher = start_launcher(
        "slurm.py", "-w", "n2", "requeued.log", "sh", "-c", requeued_script, cwd=tmp_path
    )
    wait_until(lambda: all((tmp_path / name).exists() for name in ("cancelled.1.log", "pids", "timeout.log")))

    ids_to_cancel = list_active_job_ids("slurm.py", "--name=khumbu-cancelled", "--states=running")
    subprocess.run(["scancel", *ids_to_cancel], check=True)
    timeout_job_id = list_active_job_ids("slurm.py", "--name=khumbu-timeout")[0]
    subprocess.run(["scontrol", "update", f"job={timeout_job_id}", "EndTime=now+3"], check=True)
    slurmd_pid = Path(os.environ["KHUMBU_TEST_SLURM"], "n2.pid").read_text()
    job_pids = (tmp_path / "pids").read_text().split()
    for pid in slurmd_pid, *job_pids:  # Killing every process of n2 simulates a node failure.
        os.kill(int(pid), signal.SIGKILL)
    try:
        assert "Job 1 was cancelled" in wait_for_launcher(cancelled_launcher, 60).stderr
        assert "can never start (PartitionTimeLimit)" in wait_for_launcher(unschedulable_launcher, 60).stderr
        wait_until(lambda: "n2" in subprocess.check_output(["sinfo", "-h", "--states=down", "-o%N"], text=True))
    finally:
        subprocess.run([shutil.which("slurmd") or "/usr/sbin/slurmd", "-c", "-N", "n2"], check=True)
    assert "reached its time limit" in wait_for_launcher(timeout_launcher).stderr
    query_count = query_log_path.read_text().count("\n")
    assert query_count <= (time.monotonic() - start_time) / 10 + 1
    assert wait_for_launcher(requeued_launcher).returncode == 0
    assert (tmp_path / "requeued.log").read_text().count("# Started at") == 2
    wait_until(lambda: not list_active_job_ids())


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    synthesize_corpus(directory, {"train": 52, "dev": 6, "test": 8})
    return directory


def get_stage_states(work_directory):
    return [status.state for status in get_stage_statuses(work_directory)]


def submit_recipe_and_wait(work_directory, *options, settings):
    """Run `run.sh --submit`, wait until no stage is queued or running, and return the state of each stage."""
    run_recipe(work_directory, "--submit", *options, settings=settings)
    active_states = {"queued", "running"}
    wait_until(lambda: active_states.isdisjoint(get_stage_states(work_directory)), timeout_seconds=400, poll_seconds=1)
    return get_stage_states(work_directory)


@parametrize_launchers
def test_job_chain_stops_at_failure_and_resubmission_skips_finished_shards(
    launcher_name, tmp_path, corpus_directory, cli
):
    work_directory = tmp_path / "work"
    corpus_options = ["--corpus-dir", corpus_directory]
    options = [*corpus_options, "--cmd", f"utils/{launcher_name}"]
    run_recipe(work_directory, *corpus_options, "--stop-stage", 1, settings=SETTINGS)
    # The job script sources path.sh after it has set job_index.
    (work_directory / "path.sh").write_text("((job_index != 2)) || { echo simulated failure; exit 1; }\n")
    run_recipe(work_directory, "--submit", *options, "--stop-stage", 3, settings=SETTINGS)
    _, output = run_recipe(work_directory, settings=SETTINGS, expect_failure=True)
    assert "are using it" in output
    assert os.uname().nodename in output
    wait_until(lambda: not list_active_job_ids(launcher_name), poll_seconds=1)
    assert get_stage_states(work_directory)[:4] == ["done", "done", "failed", "stale"]
    assert "task 2 of job" in json.loads(cli("status", work_directory, "--json").stdout)[2]["detail"]

    (work_directory / "path.sh").unlink()
    stop_stage = 9 if launcher_name == "slurm.py" else 3
    states = submit_recipe_and_wait(work_directory, *options, "--stop-stage", stop_stage, settings=SETTINGS)
    assert states == ["done"] * (stop_stage + 1) + ["stale"] * (9 - stop_stage)
    assert "An earlier run finished shard 1" in (work_directory / "data/log/features.1.log").read_text()
    executed_stages, _ = run_recipe(work_directory, "--stop-stage", stop_stage, settings=SETTINGS)
    assert executed_stages == []
    if launcher_name == "slurm.py":
        slurm_results = read_results(work_directory)
        slurm_transcripts = {path: path.read_text() for path in work_directory.glob("exp/default/decode/*/*/text")}
        shutil.rmtree(work_directory / "exp/default/decode")
        executed_stages, _ = run_recipe(work_directory, "--nj", 1, settings=SETTINGS)
        assert executed_stages == [7]
        assert read_results(work_directory) == slurm_results
        assert {path: path.read_text() for path in slurm_transcripts} == slurm_transcripts


@pytest.mark.slurm
def test_requeued_two_node_training_matches_uninterrupted_training(tmp_path, corpus_directory):
    work_directory = tmp_path / "work"
    options = ["--stop-stage", 5, "--cmd", "utils/slurm.py"]
    settings = [*TINY_MODEL_SETTINGS, "train.epochs=12", "train.batch_seconds=2", "train.nodes=2", "model.heads=ctc"]
    run_recipe(work_directory, "--corpus-dir", corpus_directory, "--stop-stage", 4, settings=settings)
    _, output = run_recipe(work_directory, *options, "--name", "uninterrupted", settings=settings)
    assert "2 ranks of" in output

    recipe_process = start_recipe(work_directory, *options, settings=settings)
    wait_until((work_directory / "exp/default/checkpoints/epoch-1.safetensors").exists)
    time.sleep(0.1)
    subprocess.run(["scontrol", "requeue", *list_active_job_ids()], check=True)
    output, _ = recipe_process.communicate(timeout=300)
    assert recipe_process.returncode == 0, output
    assert "Resuming from epoch-" in output
    assert "-batch-" in output
    actual_tensors = load_tensors(work_directory / "exp/default/checkpoints/epoch-12.safetensors")[0]
    expected_tensors = load_tensors(work_directory / "exp/uninterrupted/checkpoints/epoch-12.safetensors")[0]
    for name, expected_tensor in expected_tensors.items():
        assert actual_tensors[name].numpy().tobytes() == expected_tensor.numpy().tobytes(), name


@pytest.mark.slurm
def test_training_requeues_itself_before_time_limit_and_on_preemption(tmp_path, corpus_directory):
    """An squeue wrapper reports to the first run that 21 s remain, of which 20 s are reserved for saving."""
    work_directory = tmp_path / "work"
    settings = [*TINY_MODEL_SETTINGS, "train.epochs=2000", "model.heads=ctc"]
    run_recipe(work_directory, "--corpus-dir", corpus_directory, "--stop-stage", 4, settings=settings)
    wrapper_code = f'case "$*" in *%L) mkdir "{tmp_path}/queried" 2>/dev/null && echo 0:21 && exit;; esac'
    environment = {"PATH": install_squeue_wrapper(tmp_path, wrapper_code)}
    options = ["--stop-stage", 5, "--cmd", "slurm.py -w n1"]
    recipe_process = start_recipe(work_directory, *options, settings=settings, environment=environment)
    log_path = work_directory / "exp/default/log/train.log"
    wait_until(lambda: log_path.exists() and "Epoch 2 of" in log_path.read_text())
    assert "time limit is approaching" in log_path.read_text()
    assert "Resuming from epoch-0-batch-1." in log_path.read_text()
    assert get_stage_states(work_directory)[5] == "running"

    preempting_command = ["sbatch", "-p", "urgent", "-w", "n1", "--exclusive", "-o", os.devnull, "--wrap", "true"]
    subprocess.run(preempting_command, check=True)
    wait_until(lambda: log_path.read_text().count("Resuming from") == 2)
    assert "The checkpoint was saved as" in log_path.read_text()

    recipe_process.terminate()
    output, _ = recipe_process.communicate(timeout=90)
    assert "the jobs were cancelled" in output
    wait_until(lambda: not list_active_job_ids())
    assert get_stage_states(work_directory)[5] == "failed"


@pytest.mark.slurm
def test_launcher_inside_job_does_not_propagate_parent_job_variables(tmp_path):
    environment = {**os.environ, "SLURM_ARRAY_TASK_ID": "3", "SLURM_CPUS_PER_TASK": "9", "SBATCH_ARRAY_INX": "1-2"}
    command = ["sh", "-c", 'echo "job JOB with ${SLURM_CPUS_PER_TASK:-default} CPUs"']
    launcher = start_launcher("slurm.py", "JOB=1:1", "JOB.log", *command, cwd=tmp_path, env=environment)
    assert wait_for_launcher(launcher).returncode == 0
    assert "job 1 with default CPUs" in (tmp_path / "1.log").read_text()
