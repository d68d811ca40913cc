"""Writing files so that a reader sees all of one or none of it."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from graphshard.common.disk import write_error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.partial")


def publish(partial: Path, path: Path) -> None:
    """Give a finished file its name, durably."""
    sync(partial)
    partial.replace(path)
    sync(path.parent)


@contextmanager
def atomic_writer(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    partial = partial_name(path)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    try:
        with atomic_writer(path, mode) as file:
            file.write(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise write_error(error, path) from None


def checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint_of(manifest: dict[str, Any]) -> str:
    """SHA-256 of a manifest's JSON as it is stored, without its own `fingerprint` key."""
    content = {key: value for key, value in manifest.items() if key != "fingerprint"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def map_array(path: Path) -> np.ndarray:
    """A read-only map of a .npy file, as a plain array: np.memmap is slow to slice."""
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


class NpzArray:
    """Reads one array of a .npz archive in stored order. Raises ValueError if it is not whole, or not numbers."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._member = archive.open(f"{name}.npy")
        is_first_version = np.lib.format.read_magic(self._member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        self.shape, self.is_fortran, self.dtype = read_header(self._member)
        if self.dtype.kind not in "biuf":
            raise ValueError(self.dtype)

    def skip(self, count: int) -> None:
        self._member.seek(count * self.dtype.itemsize, os.SEEK_CUR)

    def read(self, count: int) -> np.ndarray:
        return np.frombuffer(self._member.read(int(count) * self.dtype.itemsize), self.dtype, count)


class ArrayWriter:
    """Grows a .npy file by rows. It holds no open file, so thousands can be in use at once."""

    def __init__(self, path: Path, dtype: npt.DTypeLike, row_shape: tuple[int, ...] = ()) -> None:
        self.path = path
        self.dtype = np.dtype(dtype)
        self.row_shape = row_shape
        self.rows = 0
        path.write_bytes(self._header())

    def _header(self) -> bytes:
        # NumPy pads the header so that the row count can grow without moving the data.
        header = io.BytesIO()
        shape = (self.rows, *self.row_shape)
        np.lib.format.write_array_header_1_0(header, {"descr": self.dtype.str, "fortran_order": False, "shape": shape})
        return header.getvalue()

    def append(self, rows: np.ndarray) -> None:
        assert rows.shape[1:] == self.row_shape
        if rows.size:
            with open(self.path, "ab") as file:
                file.write(np.ascontiguousarray(rows, self.dtype).data)
        self.rows += len(rows)

    def finish(self) -> np.ndarray:
        with open(self.path, "r+b") as file:
            file.write(self._header())
        return map_array(self.path)


def save_array(path: Path, array: np.ndarray) -> None:
    """Write a .npy file. Unlike `np.save`, a failed write raises an OSError that has its errno."""
    writer = ArrayWriter(path, array.dtype, array.shape[1:])
    writer.append(array)
    writer.finish()
