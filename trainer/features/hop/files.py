"""Where a stored hop's files are kept between runs: in each part's folder or, if that takes none, beside scratch.

A file's name has the graph's fingerprint, the recipe's key and its own checksum, and it gets that name in one rename.
So a stale or damaged file is never read, and two jobs that build the same one need no lock.
"""

import errno
import io
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from graphshard.common.files import checksum, locked_folder, sync
from graphshard.errors import InputError
from graphshard.partition.store.manifest import StoredFile
from graphshard.partition.store.part import Part
from graphshard.partition.store.verify import is_intact
from graphshard.server.tables import Table

FOLDER_NAME = "hops"
_UNUSED_SECONDS = 14 * 24 * 3600  # beside scratch, a graph's files are removed after so long without a run


class HopFile:
    """One part's rows of one table of a stored hop.

    Attributes:
        nodes: The IDs of its rows.
        size: In bytes.
        link: Its name in the job's scratch folder, by which servers and trainers read it.
        was_damaged: Whether `open_kept` found a damaged copy.
    """

    def __init__(self, part: Part, table: Table, scratch: Path) -> None:
        assert table.name.node_type is not None
        self.nodes = part.manifest.node_range(part.index, table.name.node_type)
        self.link = table.name.scratch_path(scratch, part.index)
        self.was_damaged = False
        self._header = _header(len(self.nodes), table.row_bytes)
        self._row_bytes = table.row_bytes
        self.size = len(self._header) + len(self.nodes) * table.row_bytes
        self._graph = part.manifest.fingerprint[:16]
        self._stem = f"{self._graph}.{self.link.stem}"
        self._beside_part = part.folder / FOLDER_NAME
        self._spare = scratch.parent / f"graphshard-hops-{os.getuid()}"
        self._draft = self.link.with_suffix(".draft")  # a link by which all of the host's trainers write it

    def open_kept(self) -> bool:
        """Link the job to an intact copy from an earlier run, and return whether there is one."""
        for folder in self._folders():
            for path in sorted(folder.glob(f"{self._stem}.*.npy")):
                if self._is_intact(path):
                    self._link_to(path)
                    return True
                self.was_damaged = True
                with suppress(OSError):
                    path.unlink()
        return False

    def begin(self, headroom: int, cleanup: ExitStack) -> None:
        """Make an empty draft on the first disk that then still has `headroom` bytes. Raises OSError if none has.

        `cleanup` gets the duty to remove the draft. That of a killed job is removed by the next build.
        """
        with suppress(OSError, InputError):
            self._begin_in(self._beside_part, headroom, cleanup)
            self._remove_stale()
            return
        self._spare.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(self._spare):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        self._remove_unused()
        try:
            self._begin_in(self._spare / self._graph, headroom, cleanup)
        except InputError:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES)) from None

    def write(self, first_node: int, rows: np.ndarray) -> None:
        """Put the rows of consecutive nodes in the draft. Any trainer of the host may."""
        with open(self._draft, "r+b") as file:
            file.seek(len(self._header) + (first_node - self.nodes.start) * self._row_bytes)
            file.write(rows.data)

    def finish(self) -> None:
        """Give the written draft its lasting name, and link the job to it."""
        draft = self._draft.readlink()
        path = draft.parent.parent / f"{self._stem}.{checksum(draft)}.npy"
        draft.replace(path)
        self._link_to(path)

    def _folders(self) -> Iterator[Path]:
        yield self._beside_part
        if _is_private(self._spare):
            yield self._spare / self._graph

    def _is_intact(self, path: Path) -> bool:
        try:
            with suppress(OSError):
                sync(path)  # a build does not wait for the disk, and a check that passes is not repeated
            expected = StoredFile(size=self.size, sha256=path.stem.rpartition(".")[2])
            return path.stat().st_size == self.size and is_intact(path, expected)
        except OSError:
            return False

    def _link_to(self, path: Path) -> None:
        self.link.unlink(missing_ok=True)
        self.link.symlink_to(path.absolute())
        if path.is_relative_to(self._spare):
            os.utime(path.parent)  # the time of its last use

    def _begin_in(self, folder: Path, headroom: int, cleanup: ExitStack) -> None:
        draft = cleanup.enter_context(locked_folder(folder, ".building-")) / "rows"
        if shutil.disk_usage(folder).free < self.size + headroom:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with open(draft, "wb") as file:
            file.write(self._header)
            os.posix_fallocate(file.fileno(), 0, self.size)
        self._draft.symlink_to(draft.absolute())
        cleanup.callback(self._draft.unlink)

    def _remove_stale(self) -> None:
        """Remove the files of graphs that were in the part's folder before this one."""
        for path in self._beside_part.glob("*.npy"):
            if not path.name.startswith(self._graph):
                with suppress(OSError):
                    path.unlink()

    def _remove_unused(self) -> None:
        for folder in self._spare.iterdir():
            with suppress(OSError):  # another job may be removing it too
                if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                    shutil.rmtree(folder)


def _header(rows: int, row_bytes: int) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (rows, row_bytes)})
    return header.getvalue()


def _is_private(folder: Path) -> bool:
    """Whether it is a folder of this user's that no other can write. In a shared /tmp, anyone could have made it."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022
