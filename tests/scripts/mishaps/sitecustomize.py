"""On the PYTHONPATH of a job: as a process makes a folder whose path ends in KILL_AT or FILL_AT, it dies or the disk
of the file FILLER fills."""

import os
import signal
import sys
from contextlib import suppress


def _strike(event, arguments):
    if event != "os.mkdir":
        return
    path = str(arguments[0])
    if path.endswith(os.environ.get("KILL_AT", "\0")):
        os.kill(os.getpid(), signal.SIGKILL)
    if path.endswith(os.environ.get("FILL_AT", "\0")):
        with suppress(OSError), open(os.environ["FILLER"], "ab", buffering=0) as filler:
            for _ in range(1 << 14):  # 64 MiB at most, whatever the disk is
                filler.write(bytes(4096))


sys.addaudithook(_strike)
