"""Keeps a second job out of a --checkpoints place. It needs only files, so it works in a folder and at a URL.

A job writes a file of its own there, and then looks for others. It rewrites its file every few seconds. So a file
that changes is a running job's, and one that stays the same for that job's --timeout was left by a job that died.
No two machines' clocks are compared.
"""

import json
import os
import secrets
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from graphshard.errors import ClusterError, GraphshardError, InputError
from graphshard.trainer.run.store import MissingFile, as_json
from graphshard.trainer.run.url_store import open_store

FOLDER = "graphshard-locks"
_LONGEST_RENEWAL_SECONDS = 5.0
_POLL_SECONDS = 0.25


class CheckpointLock:
    """A context manager that holds the lock of `place`, or raises an InputError that names the job that has it.

    Args:
        place: A folder or a URL.
        holder: The job, in words that no two running jobs share. A lock under the same words is taken over at once.
        timeout: The seconds after which others may take this lock for a dead job's.
    """

    def __init__(self, place: str, holder: str, timeout: float) -> None:
        self._place = place
        self._holder = holder
        self._timeout = timeout
        self._store = open_store(place, timeout)
        self._store_without_retries = open_store(place, 0)
        self._name = f"{secrets.token_hex(8)}.json"
        self._process = os.getpid()
        self._is_lost = False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="graphshard-lock", daemon=True)

    def __enter__(self) -> "CheckpointLock":
        self._store.write(f"{FOLDER}/{self._name}", self._content())
        self._renewer.start()
        try:
            self._clear_other_locks()
        except BaseException:
            self._release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        if os.getpid() == self._process:  # a forked child must leave its parent's lock alone
            self._release()

    def require_held(self) -> None:
        """Raise if another job has taken this one for dead."""
        if self._is_lost:
            raise ClusterError(
                f"This job has lost its lock on {self._place}, so another may be writing there. Run it again, alone."
            )

    def _content(self) -> bytes:
        return as_json({"holder": self._holder, "timeout": self._timeout, "renewal": secrets.token_hex(8)})

    def _renew(self) -> None:
        store = self._store_without_retries
        while not self._released.wait(min(self._timeout / 4, _LONGEST_RENEWAL_SECONDS)):
            with suppress(GraphshardError):  # in an outage the next round tries again
                if self._name not in store.sizes(FOLDER):
                    self._is_lost = True
                    return
                store.write(f"{FOLDER}/{self._name}", self._content())

    def _release(self) -> None:
        self._released.set()
        self._renewer.join(self._timeout)
        with suppress(GraphshardError):  # a lock that stays behind expires
            self._store_without_retries.remove(f"{FOLDER}/{self._name}")

    def _clear_other_locks(self) -> None:
        """Return once every other lock is released or expired. Raises if one is renewed."""
        first_seen = {name: self._read(name) for name in self._store.sizes(FOLDER) if name != self._name}
        started = time.monotonic()
        for name, lock in first_seen.items():
            if lock and lock["holder"] != self._holder:
                self._await_expiry(name, lock, started + lock["timeout"])
            self._store.remove(f"{FOLDER}/{name}")

    def _await_expiry(self, name: str, lock: dict[str, Any], expiry: float) -> None:
        print(
            f"{self._place} is locked by {lock['holder']}. Waiting up to {lock['timeout']:g} seconds to see whether "
            "that job is still running.",
            file=sys.stderr,
        )
        while True:
            has_expired = time.monotonic() > expiry
            current = self._read(name)
            if current and current != lock:
                raise InputError(
                    f"Another job, {lock['holder']}, is writing checkpoints in {self._place}. Wait for it, or choose "
                    "another --checkpoints."
                )
            if has_expired or not current:
                return
            time.sleep(_POLL_SECONDS)

    def _read(self, name: str) -> dict[str, Any] | None:
        """The content of another job's lock; None once it is released."""
        try:
            stored = json.loads(self._store.read(f"{FOLDER}/{name}"))
            return {"holder": stored["holder"], "timeout": float(stored["timeout"]), "renewal": stored["renewal"]}
        except MissingFile:
            return None
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._place}/{FOLDER}/{name} is damaged. If no job is running there, delete it."
            ) from None
