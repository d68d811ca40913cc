"""Folders that one trainer of a host makes, and all of them read."""

import fcntl
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from graphshard.common.files import needing_room, partial_name
from graphshard.errors import ClusterError


def made_once(folder: Path, fill: Callable[[Path], object], wait_seconds: float) -> Path:
    """Return `folder`. The first trainer to get here fills it, and the others wait."""
    with needing_room(f"the --cache in {folder}"), open(folder.with_suffix(".lock"), "w") as lock:
        _wait_for_lock(lock, wait_seconds)
        if not folder.exists():
            partial = partial_name(folder)
            partial.mkdir()
            try:
                fill(partial)
                with suppress(OSError):
                    partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def _wait_for_lock(lock: IO[str], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
        except OSError:  # without locks each trainer fills a cache, and the first to finish wins
            return None
    raise ClusterError(
        f"Another trainer of this host did not fill the cache within {seconds:g} seconds. Lower --cache, or raise "
        "--timeout."
    )
