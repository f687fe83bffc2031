"""Forwarding of log messages and progress from jobs to the user's terminal, and of signals to subprocesses.

Jobs append JSON lines to a message file on the shared file system, so that forwarding works from any node. A line is
either a log message string or a progress update, `[label, completed, total]`.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from khumbu.base import progress

_PROGRESS_INTERVAL_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.2


class _ForwardingHandler(logging.Handler):
    """Appends log messages and rate-limited progress updates to a message file."""

    def __init__(self, message_path: Path) -> None:
        super().__init__(logging.INFO)
        self._message_path = message_path
        self._last_progress_time = 0.0

    def _append_message(self, message: Any) -> None:
        with suppress(OSError), self._message_path.open("a", encoding="utf-8") as message_file:
            message_file.write(json.dumps(message) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self._append_message(record.getMessage())

    def forward_progress(self, label: str, completed: float, total: float) -> None:
        if completed >= total or time.monotonic() - self._last_progress_time > _PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = time.monotonic()
            self._append_message([label, completed, total])


def enable_log_forwarding(message_path: Path) -> None:
    """Also append this process's log messages and progress updates to `message_path`, if that file exists."""
    if message_path.exists():
        handler = _ForwardingHandler(message_path)
        logging.getLogger("khumbu").addHandler(handler)
        progress.forwarding_callback = handler.forward_progress


def _list_descendant_pids(pid: int) -> list[int]:
    """Return the IDs of all descendants of process `pid` in preorder, from Linux's /proc. Empty on other systems."""
    child_pids: list[int] = []
    for children_path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # The thread has exited.
            child_pids += map(int, children_path.read_text().split())
    descendant_pids = []
    for child_pid in child_pids:
        descendant_pids.append(child_pid)
        descendant_pids += _list_descendant_pids(child_pid)
    return descendant_pids


def run_with_signal_forwarding(
    command: Sequence[str], on_poll: Callable[[], None] = lambda: None, signal_descendants: bool = False
) -> int:
    """Run `command`, forward SIGTERM to it so that it is not orphaned, and return its exit code.

    If `signal_descendants` is true, SIGTERM is sent to its entire process tree. `on_poll` is called every
    _POLL_INTERVAL_SECONDS, and once more when the command has exited.
    """

    def forward_sigterm(*_: object) -> None:
        target_pids = [process.pid]
        if signal_descendants:
            target_pids += _list_descendant_pids(process.pid)
        for pid in target_pids:
            with suppress(OSError):  # The process has exited, for example because its parent was signalled first.
                os.kill(pid, signal.SIGTERM)

    # The terminal sends SIGINT to the command too. Ignore it here and keep waiting, so that no job outlives the run.
    previous_handlers = {}
    for signal_number in signal.SIGINT, signal.SIGTERM:
        previous_handlers[signal_number] = signal.signal(signal_number, lambda *_: None)
    try:
        with subprocess.Popen(command) as process:
            signal.signal(signal.SIGTERM, forward_sigterm)
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_INTERVAL_SECONDS)
                on_poll()
        return process.returncode
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def run_with_log_forwarding(command: Sequence[str], message_path: Path) -> int:
    """Run `command`, display what its jobs append to `message_path`, and return its exit code.

    Duplicate log messages are printed once. The message file exists only for the duration of the call.
    """
    message_path.parent.mkdir(parents=True, exist_ok=True)
    message_path.write_text("")
    printed_messages: set[str] = set()
    partial_line = ""

    def display_new_messages() -> None:
        nonlocal partial_line
        *lines, partial_line = (partial_line + message_file.read()).split("\n")
        for line in lines:
            with suppress(ValueError):  # On NFS, concurrent appends from two nodes can corrupt a line.
                message = json.loads(line)
                if isinstance(message, list):
                    report_progress(*message)
                elif message not in printed_messages:
                    printed_messages.add(message)
                    print(f"  {message}", file=sys.stderr, flush=True)

    try:
        with message_path.open(encoding="utf-8") as message_file, progress.open_progress_bar() as report_progress:
            return run_with_signal_forwarding(command, display_new_messages)
    finally:
        message_path.unlink(missing_ok=True)
