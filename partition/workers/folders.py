"""A worker's hidden folders: for its parts while they are written, for scratch files, and for finished stages."""

import errno
import fcntl
import hashlib
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from graphshard.common.files import is_out_of_room
from graphshard.errors import InputError
from graphshard.partition.store.holders import partial_folder

_LOCK = "lock"


class WorkerFolders:
    """Their names follow from `out` and the rank, so that a later run finds the stages. They are beside `out`,
    except that `stage` and `scratch` move them."""

    def __init__(self, out: Path, stage: Path | None, scratch: Path | None, rank: int) -> None:
        self._out = out
        self._rank = rank
        self._root = _hidden_in(stage, out, "partial") if stage else partial_folder(out)
        self._scratch_root = _hidden_in(scratch, out, "scratch") if scratch else self._root
        self._roots = dict.fromkeys([self._root, self._scratch_root])
        self._claimed: list[Path] = []
        self._locks = ExitStack()
        self._marks: list[Path] = []
        self.parts = self.parts_of(rank)
        self.scratch = self._scratch_root / f"worker-{rank}" / "scratch"
        self.stages = self._scratch_root / f"worker-{rank}" / "stages"

    def parts_of(self, rank: int) -> Path:
        """Where a worker on the same disk writes its parts."""
        return self._root / f"worker-{rank}" / "parts"

    def claim(self, mark: str) -> None:
        """Lock the folders, empty all but the stages, and put a file on each disk by which the others can know it."""
        for root in self._roots:
            try:
                self._lock(root / f"worker-{self._rank}")
                self._marks.append(root / f"{mark}{self._rank}")
                self._marks[-1].touch()
            except OSError as error:
                if is_out_of_room(error):
                    raise
                raise InputError(f"Cannot write in {root.parent}: {error.strerror}. Choose another folder.") from None
        for folder in (self.parts, self.scratch):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()

    def sharers(self, mark: str, size: int, of_scratch: bool = False) -> list[int]:
        """Once all have claimed theirs: the ranks that have the same folder for parts, or for scratch files."""
        root = self._scratch_root if of_scratch else self._root
        return [rank for rank in range(size) if (root / f"{mark}{rank}").exists()]

    def remove_strays(self, mark: str) -> None:
        """Once all have claimed theirs: remove what earlier jobs' workers have left on these disks."""
        for root in self._roots:
            for path in root.glob("mark-*"):
                if not path.name.startswith(mark):
                    path.unlink(missing_ok=True)
            for folder in root.glob("worker-*"):
                if not (root / f"{mark}{folder.name.removeprefix('worker-')}").exists():
                    shutil.rmtree(folder, ignore_errors=True)

    def release(self, keep_stages: bool) -> None:
        for mark in self._marks:
            mark.unlink(missing_ok=True)
        for folder in self._claimed:
            for entry in folder.glob("*/"):
                if not (keep_stages and entry == self.stages):
                    shutil.rmtree(entry, ignore_errors=True)
        self._locks.close()  # first, since NFS keeps a file that is open
        for folder in self._claimed:
            with suppress(OSError):  # the stages, or another worker's folder, are still there
                (folder / _LOCK).unlink()
                folder.rmdir()
                folder.parent.rmdir()

    def _lock(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        lock = self._locks.enter_context((folder / _LOCK).open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # anything else: this file system has no locks
                raise InputError(f"Another job is writing {self._out}. Wait for it, or choose another --out.") from None
        self._claimed.append(folder)


def _hidden_in(parent: Path, out: Path, purpose: str) -> Path:
    """A folder in `parent` that belongs to `out` alone."""
    target = out.resolve()
    digest = hashlib.sha256(bytes(target)).hexdigest()[:8]
    return parent.expanduser().resolve() / f".{target.name}-{digest}.{purpose}"
