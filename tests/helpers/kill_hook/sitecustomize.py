"""Fault injection through PYTHONPATH: counts a run's writes under KILL_WORK, and sends SIGKILL at write KILL_AT.

All processes of the run append to the file KILL_COUNTER, whose size is the count.
"""

import os
import signal
import sys

WORK_DIRECTORY = os.environ["KILL_WORK"]
COUNTER_PATH = os.environ["KILL_COUNTER"]
KILL_AT_WRITE_COUNT = int(os.environ["KILL_AT"])
counter_descriptor = os.open(COUNTER_PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def count_write_event(event, arguments):
    opens_for_writing = event == "open" and isinstance(arguments[0], str) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not opens_for_writing and event not in ("os.rename", "os.remove", "os.link", "shutil.rmtree"):
        return
    path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
    if path.startswith(WORK_DIRECTORY) and "messages" not in path:
        os.write(counter_descriptor, b".")
        if os.lseek(counter_descriptor, 0, os.SEEK_CUR) == KILL_AT_WRITE_COUNT:
            os.killpg(0, signal.SIGKILL)


sys.addaudithook(count_write_event)
