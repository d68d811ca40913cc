"""The stages that all workers have finished, kept on each one's disk so that the same command can go on from them."""

import hashlib
import json
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from graphshard.common.files import sync
from graphshard.common.machine import machine_id
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.packing import Live, from_json, to_json
from graphshard.version import __version__

T = TypeVar("T")

_RECORD = "stage.json"
_FLUSHED = "stage.flushed"
_FLUSH_AFTER_SECONDS = 30  # a job that ends sooner is not worth the disk's time
_LEAST_MAPPED_BYTES = 1 << 16  # each map holds a file open


class Stages:
    """Runs a stage, or returns what it gave in an earlier run. Every worker makes the same calls.

    Args:
        folder: Where this worker keeps its stages.
        scratch: Its scratch folder, which does not outlast the run.
        group: The workers.
        remarks: The list to which stages add their remarks.
        options: The settings that the result depends on, as JSON.
        on_resume: Called with the name of each stage that an earlier run has finished.
    """

    def __init__(
        self,
        folder: Path,
        scratch: Path,
        group: Group,
        remarks: list[str],
        options: Any = None,
        on_resume: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.kept_bytes = 0  # of the stages that an earlier run left, and this one can use
        self.has_begun = False  # until then, the folder holds only what an earlier run left
        self._folder = folder.absolute()
        self._scratch = scratch.absolute()
        self._group = group
        self._remarks = remarks
        self._options = options
        self._on_resume = on_resume
        self._key: str | None = None
        self._usable: set[str] = set()
        self._flushers: list[threading.Timer] = []

    def depend_on(self, inputs: Any) -> None:
        """Find the finished stages, and drop the rest. `inputs` is JSON that changes whenever the input does.

        Without this call, or with None, no stage is taken from an earlier run or kept for a later one.
        """
        self.has_begun = True
        everyone = self._group.all_gather(json.dumps(inputs, sort_keys=True, default=str))
        if "null" not in everyone:
            identity = [__version__, self._options, everyone, self._group.rank, str(self._folder)]
            self._key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        own = {stage.name for stage in self._folder.glob("*") if self._is_usable(stage)}
        self._usable = set.intersection(*self._group.all_gather(own))
        for stage in self._folder.glob("*"):
            if stage.name not in self._usable:
                shutil.rmtree(stage)
        self.kept_bytes = sum(path.stat().st_size for path in self._folder.rglob("*"))

    def run(self, name: str, make: Callable[[Path], T]) -> T:
        """The result of `make(folder)`, which gets an empty folder, from this run or from an earlier one.

        The result is anything that `packing.to_json` takes. Its arrays come back read-only, and mapped if large.
        Those that are already maps of files, outside the scratch folder, are not written again.
        """
        if not self.has_begun:
            self.depend_on(None)
        stage = self._folder / quote(name, safe="")
        if stage.name in self._usable and not self._group.any(not self._is_usable(stage)):
            record = json.loads((stage / _RECORD).read_bytes())
            self._remarks += record["remarks"]
            self._on_resume(name)
        else:
            record = self._make(stage, make)
        self._flush_later(stage)
        items = [_load(entry) if entry else self._group for entry in record["items"]]
        return from_json(record["result"], items.__getitem__)

    def close(self) -> bool:
        """Drop the stages that a later run cannot use. Returns whether any is left."""
        for flusher in self._flushers:
            flusher.cancel()
        for stage in self._folder.glob("*"):
            if self.has_begun and not self._is_usable(stage):
                shutil.rmtree(stage, ignore_errors=True)
        return any(self._folder.glob("*"))

    def _make(self, stage: Path, make: Callable[[Path], Any]) -> dict[str, Any]:
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir(parents=True)
        earlier_remarks = len(self._remarks)
        saver = _Saver(stage, self._scratch)
        result = to_json(make(stage), saver.put)
        files = {str(path) for path in stage.rglob("*") if path.is_file()} | saver.mapped_files
        record = {
            "key": self._key,
            "machine": machine_id(),
            "files": {path: _signature(path) for path in files},
            "remarks": self._remarks[earlier_remarks:],
            "items": saver.items,
            "result": result,
        }
        (stage / _RECORD).write_text(json.dumps(record))  # a cut-off record is no JSON, so this is atomic
        self._group.barrier()
        return record

    def _is_usable(self, stage: Path) -> bool:
        try:
            record = json.loads((stage / _RECORD).read_bytes())
            is_whole = record["machine"] == machine_id() or (stage / _FLUSHED).exists()
            is_unchanged = all(_signature(path) == signature for path, signature in record["files"].items())
            return self._key is not None and record["key"] == self._key and is_whole and is_unchanged
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def _flush_later(self, stage: Path) -> None:
        if self._key is not None:
            flusher = threading.Timer(_FLUSH_AFTER_SECONDS, _flush, [stage])
            flusher.daemon = True
            flusher.start()
            self._flushers.append(flusher)


def _flush(stage: Path) -> None:
    """Write a stage through to the disk. Until then it counts only on this machine, and only until that restarts."""
    with suppress(OSError):  # then it is made again after a restart
        for path in stage.rglob("*"):
            sync(path)
        (stage / _FLUSHED).touch()


def _signature(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]


class _Saver:
    """Puts a result's arrays in files, and lists where each one is."""

    def __init__(self, stage: Path, scratch: Path) -> None:
        self.items: list[dict[str, Any]] = []
        self.mapped_files: set[str] = set()
        self._stage = stage
        self._scratch = scratch.resolve()
        self._seen: dict[int, tuple[int, object]] = {}  # by `id`: its index, and itself, so that the `id` stays its own

    def put(self, item: np.ndarray | Path | Live) -> int:
        if id(item) not in self._seen:
            self._seen[id(item)] = (len(self.items), item)
            self.items.append(self._entry(item))
        return self._seen[id(item)][0]

    def _entry(self, item: np.ndarray | Path | Live) -> dict[str, Any]:
        if isinstance(item, Live):  # the group
            return {}
        return {"path": str(item)} if isinstance(item, Path) else self._keep(item)

    def _keep(self, array: np.ndarray) -> dict[str, Any]:
        layout = {"dtype": dtype_to_descr(array.dtype), "whole_shape": array.shape}
        mapped = _map_under(array)
        if mapped is not None and self._lasts(Path(str(mapped.filename))):
            path = str(mapped.filename)
            self.mapped_files.add(path)
            offset = mapped.offset + array.ctypes.data - mapped.ctypes.data
            return {**layout, "path": path, "shape": array.shape, "offset": offset, "strides": array.strides}
        distinct = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]  # of a broadcast
        path = str(self._stage / f"stage-array-{len(self.items)}")
        with open(path, "wb") as file:
            file.write(np.ascontiguousarray(distinct).reshape(-1).view(np.uint8).data)
        return {**layout, "path": path, "shape": distinct.shape, "offset": 0, "strides": None}

    def _lasts(self, file: Path) -> bool:
        file = file.resolve()
        return file.exists() and (file.is_relative_to(self._stage.resolve()) or not file.is_relative_to(self._scratch))


def _map_under(array: np.ndarray) -> np.memmap | None:
    """The whole map of a file of which `array` is a view, if there is one."""
    if not array.size:
        return None
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and array.filename and array.mode != "c" else None


def _load(entry: dict[str, Any]) -> np.ndarray | Path:
    path = Path(entry["path"])
    if "dtype" not in entry:
        return path
    dtype = descr_to_dtype(entry["dtype"])
    assert not dtype.hasobject
    is_small = path.stat().st_size < _LEAST_MAPPED_BYTES
    content: Any = path.read_bytes() if is_small else np.memmap(path, np.uint8, "r")
    array = np.ndarray(entry["shape"], dtype, content, entry["offset"], entry["strides"])
    shape = tuple(entry["whole_shape"])
    return array if array.shape == shape else np.broadcast_to(array, shape)
