"""Where a run's checkpoints are, and whose they are.

A run that is given --checkpoints gets a random ID. It is kept both in the run folder and beside the checkpoints, so
either can move, and no other run resumes from them, deletes them or predicts with them.
"""

import json
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from graphshard.common.files import write_atomically
from graphshard.errors import InputError
from graphshard.launcher.workflows.checkpoints.lock import CheckpointLock
from graphshard.trainer.run import checkpoint_index
from graphshard.trainer.run.checkpoint_index import Saved
from graphshard.trainer.run.store import (
    EPOCH_LOG,
    LABELS_FILE,
    METRICS_FILE,
    RUN_FILE,
    STEP_LOG,
    FileStore,
    MissingFile,
    as_json,
)
from graphshard.trainer.run.url_store import DEFAULT_TIMEOUT, open_store

OWNER_FILE = "graphshard-owner.json"  # beside the checkpoints
ID_FILE = "run-id"  # in the run folder


def about_run(run: Path) -> dict[str, Any]:
    """The content of run.json; {} if that is missing or damaged."""
    try:
        return dict(json.loads((run / RUN_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def checkpoints_of(run: Path) -> str | None:
    """The --checkpoints that a run was last given."""
    return about_run(run).get("cluster", {}).get("checkpoints") or None


def _id_of(run: Path | None) -> str | None:
    if run:
        with suppress(OSError, ValueError):
            return (run / ID_FILE).read_text().strip()
    return None


@dataclass(frozen=True)
class _Owner:
    run_id: str
    folder: str  # where the run folder was when it last trained


@dataclass(frozen=True)
class CheckpointPlace:
    """The checkpoints of the run in `folder`: in `shared`, which is --checkpoints, or else in that folder.

    A script may have only one of the two.
    """

    folder: Path | None
    shared: str | None
    timeout: float = DEFAULT_TIMEOUT

    def __str__(self) -> str:
        return str(self.shared or self.folder)

    @property
    def flag(self) -> str:
        """The flag that named this place."""
        return "--checkpoints" if self.shared else "--out"

    @cached_property
    def store(self) -> FileStore:
        return open_store(str(self), self.timeout)

    def latest(self) -> Saved | None:
        """The newest checkpoint whose manifest is whole."""
        return checkpoint_index.latest(self.store, verify=False)

    def require_readable(self) -> None:
        """Refuse to predict with checkpoints that another run than the one in `folder` has written."""
        if not (self.shared and self.folder and (self.folder / RUN_FILE).exists()):
            return
        owner = self._owner()
        if owner and owner.run_id != _id_of(self.folder):
            raise InputError(
                f"{self} holds the checkpoints of another run, started in {owner.folder}, and not those of "
                f"{self.folder}. Give their place with --checkpoints."
            )

    def require_writable(self) -> None:
        """Refuse to train if that would take over another run's checkpoints, or overwrite this run's results."""
        found = self.latest()
        owner = self._owner() if found else None
        if owner and not self._is_owner(owner):
            raise self._taken(f"the run in {owner.folder}")
        if self.folder and (self.folder / RUN_FILE).exists() and (self.folder / STEP_LOG).exists():
            self._require_same_history(self.folder, found)
        elif found and self.shared and not owner and not found.is_of_script:
            raise self._taken("another run")

    @contextmanager
    def claimed(self) -> Iterator[Callable[[], None]]:
        """Lock --checkpoints, if it was given, and mark it as this run's. The caller holds the run folder's lock.

        Yields a function that raises if the lock has been lost since.
        """
        if not self.shared:
            yield lambda: None
            return
        self.require_writable()
        job = self.folder.absolute() if self.folder else f"process {os.getpid()}"
        with CheckpointLock(self.shared, f"{job} on {socket.gethostname()}", self.timeout) as lock:
            self.require_writable()  # another job may have come and gone meanwhile
            if self.folder:
                self._write_owner(self.folder)
            yield lock.require_held

    def _owner(self) -> _Owner | None:
        try:
            return _Owner(**json.loads(self.store.read(OWNER_FILE)))
        except MissingFile:
            return None
        except (ValueError, TypeError):
            raise InputError(f"{self}/{OWNER_FILE} is damaged. If the checkpoints are this run's, delete it.") from None

    def _write_owner(self, folder: Path) -> None:
        run_id = _id_of(folder) or secrets.token_hex(16)
        # The folder's ID comes second: a folder without one may take the place again, and so survives a kill here.
        self.store.write(OWNER_FILE, as_json(asdict(_Owner(run_id, str(folder.resolve())))))
        write_atomically(folder / ID_FILE, run_id + "\n")

    def _is_owner(self, owner: _Owner) -> bool:
        if self.folder is None:
            return False
        own_id = _id_of(self.folder)
        is_same_path = self.folder.resolve() == Path(owner.folder)
        if own_id is None:
            return is_same_path  # the same command, in a container that did not keep its run folder
        is_copy = not is_same_path and _id_of(Path(owner.folder)) == own_id
        return own_id == owner.run_id and not is_copy

    def _taken(self, by: str) -> InputError:
        return InputError(
            f"{self} holds the checkpoints of {by}. To resume that run, give its --out; for a new run, choose another "
            f"{self.flag}. If its folder is lost, copy {checkpoint_index.FOLDER}/ and any {LABELS_FILE} from there "
            "into a new --out, and leave --checkpoints out."
        )

    def _require_same_history(self, folder: Path, found: Saved | None) -> None:
        """Refuse if `folder`, which has been trained in, had other checkpoints than the `found` ones."""
        earlier = CheckpointPlace(folder, checkpoints_of(folder), self.timeout)
        if not (earlier.shared or self.shared):
            return
        if found and earlier.shared == self.shared:
            return
        last = earlier.latest()
        if last and not found:
            raise InputError(
                f"{folder} has its checkpoints in {earlier}, and {self} has none. Copy the "
                f"{checkpoint_index.FOLDER} folder there, leave --checkpoints out, or choose another --out."
            )
        if found and not _is_same_run(folder, found, last):
            raise InputError(
                f"{self} holds other checkpoints than those of {folder}, which were in {earlier}. Check "
                "--checkpoints, or choose another --out."
            )
        if not found and _has_results(folder):
            raise InputError(
                f"{folder} had its checkpoints in {earlier}, which has none now. Mount that, give their new place "
                "with --checkpoints, or choose another --out."
            )


def _is_same_run(folder: Path, found: Saved, last: Saved | None) -> bool:
    """Whether `found` is a copy of `last`, the run's newest checkpoint or, if that is gone, has the run's settings."""
    if last:
        return found.manifest == last.manifest
    settings = about_run(folder).get("config", {})
    stored = found.manifest.get("config", {})
    # The metric's name and the positive class may have been migrated in the checkpoint, and not in run.json.
    return bool(stored) and all(stored.get(n) == settings[n] for n in settings.keys() - {"metric", "positive"})


def _has_results(folder: Path) -> bool:
    epochs = folder / EPOCH_LOG
    return (folder / METRICS_FILE).exists() or (epochs.exists() and epochs.read_text().count("\n") > 1)
