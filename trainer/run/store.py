"""Where a run's files are kept. Trainers reach them only through a `RunStore`."""

import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

from graphshard.common.files import checksum, is_out_of_room, partial_name, publish, write_error
from graphshard.errors import InputError

STEP_LOG = "log.jsonl"
EPOCH_LOG = "epochs.jsonl"
METRICS_FILE = "metrics.json"
MODEL_FILE = "model.pt"
BREAKDOWN_FILE = "breakdown.json"
IMPORTANCE_FILE = "importance.json"
REPORT_FILE = "report.html"
RUN_FILE = "run.json"
JOB_FILE = "job.json"
LOG_FOLDER = "logs"
LABELS_FILE = "run-labels.parquet"
CHOICES_FILE = "choices.json"
TRIAL_FILE = "trial.json"
RESULT_FILES = (METRICS_FILE, MODEL_FILE, BREAKDOWN_FILE, IMPORTANCE_FILE)
RUN_NAMES = (
    *RESULT_FILES,
    STEP_LOG,
    EPOCH_LOG,
    JOB_FILE,
    LOG_FOLDER,
    REPORT_FILE,
    RUN_FILE,
    LABELS_FILE,
    CHOICES_FILE,
    TRIAL_FILE,
)


class MissingFile(InputError):
    """A store has no file of the name that was asked for."""


class FileStore(Protocol):
    """Named files. A name is a relative path with `/`. A failure raises InputError, and an outage Crash."""

    def write(self, name: str, content: bytes) -> None:
        """Store a file. It appears whole or not at all."""

    def read(self, name: str) -> bytes: ...

    def sizes(self, folder: str) -> dict[str, int]:
        """The finished entries of a subfolder."""

    def checksum(self, name: str) -> str: ...

    def unzips(self, name: str) -> bool:
        """Whether the file is a zip archive whose members all match their CRCs."""

    def remove(self, name: str) -> None:
        """Delete a file or a subfolder, if it is there."""


class RunStore(FileStore, Protocol):
    """A `FileStore` that can also keep logs."""

    def append(self, name: str, content: bytes) -> None: ...

    def truncate(self, name: str, size: int | None) -> int:
        """Cut a log to at most `size` bytes, if that is given. Make it durable, and return its size."""


def is_whole_zip(file: Path | IO[bytes]) -> bool:
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # zipfile raises many kinds on a damaged header
        # torch skips a member that is marked as a folder, and returns whatever its buffer held.
        return archive.testzip() is None and not any(entry.external_attr for entry in archive.infolist())
    return False


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=1, allow_nan=False).encode() + b"\n"


class FolderStore:
    """A `RunStore` in a folder of this machine. Large files can also be read and written in pieces."""

    def __init__(self, root: Path | None) -> None:
        self._root = root

    def write(self, name: str, content: bytes, is_first: bool = True, is_last: bool = True) -> None:
        with self._using(name, "write") as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial_name(path), "wb" if is_first else "ab") as file:
                file.write(content)
            if is_last:
                publish(partial_name(path), path)

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes:
        with self._using(name, "read") as path, open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def append(self, name: str, content: bytes) -> None:
        with self._using(name, "write") as path, open(path, "ab") as file:
            file.write(content)

    def truncate(self, name: str, size: int | None) -> int:
        with self._using(name, "write") as path, open(path, "ab") as file:
            kept = file.truncate(file.tell() if size is None else min(size, file.tell()))
            os.fsync(file.fileno())
            return kept

    def sizes(self, folder: str) -> dict[str, int]:
        with self._using(folder, "list") as path:
            sizes = {}
            for entry in path.glob("[!.]*"):
                with suppress(FileNotFoundError):  # another job has just removed it
                    sizes[entry.name] = entry.stat().st_size
            return sizes

    def checksum(self, name: str) -> str:
        with self._using(name, "read") as path:
            return checksum(path)

    def unzips(self, name: str) -> bool:
        with self._using(name, "read") as path:
            return is_whole_zip(path)

    def remove(self, name: str) -> None:
        with self._using(name, "remove") as path:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    @contextmanager
    def _using(self, name: str, verb: str) -> Iterator[Path]:
        if self._root is None:
            raise InputError("This job has no run folder. Add --out run/ to `launch`, or out= to `connect`.")
        if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
            raise InputError(f"{name!r} is not a name inside the run folder.")
        path = self._root / name
        try:
            yield path
        except OSError as error:
            if is_out_of_room(error):
                partial_name(path).unlink(missing_ok=True)
                raise write_error(error, path) from None
            kind = MissingFile if isinstance(error, FileNotFoundError | NotADirectoryError) else InputError
            raise kind(f"Cannot {verb} {path}: {error.strerror}.") from None
