"""Signal forwarding in utils/signals.sh."""

import os
import signal
import subprocess
import sys
import time

import pytest
from support import REPOSITORY_ROOT

SLOW_SHUTDOWN_SCRIPT = """
import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
signal.sigwait([signal.SIGTERM])
time.sleep(0.05)
print("saved")
"""


def start_shell(script, *arguments):
    command = ["bash", "-c", f'set -euo pipefail; . "$0"; {script}', REPOSITORY_ROOT / "utils/signals.sh", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )


def start_shell_with_child():
    """Return a shell process whose child is ready to receive SIGTERM, and exits 50 ms after that signal."""
    script = """trap 'echo exited' EXIT; run_with_signal_forwarding "$@"; echo continued"""
    shell = start_shell(script, sys.executable, "-Sc", SLOW_SHUTDOWN_SCRIPT)
    assert shell.stdout.readline() == "ready\n"
    return shell


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_is_forwarded_and_shell_exits_after_child(signal_number):
    with start_shell_with_child() as shell:
        shell.send_signal(signal_number)
        assert shell.communicate(timeout=20)[0] == "saved\nexited\n"
    assert shell.returncode == 128 + signal_number


def test_repeated_signals_to_process_group_print_no_warning():
    """Bash warns if a trap is removed while its signal is pending. The test repeats to expose this race condition."""
    for _ in range(8):
        with start_shell_with_child() as shell:
            for _ in range(20):
                os.killpg(shell.pid, signal.SIGTERM)
                time.sleep(1e-5)
            assert shell.communicate(timeout=20)[0] == "saved\nexited\n"
        assert shell.returncode == 143


def test_exit_code_of_child_is_returned():
    with start_shell('run_with_signal_forwarding sh -c "exit 7" || echo "code $?"') as shell:
        assert shell.communicate(timeout=20)[0] == "code 7\n"


def test_signal_between_commands_exits_shell():
    with start_shell("run_with_signal_forwarding true; kill $$; echo continued") as shell:
        assert shell.communicate(timeout=20)[0] == ""
    assert shell.returncode == 143
