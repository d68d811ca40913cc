"""The output folder: built under a hidden name, and given its own only when it is whole."""

import errno
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from graphshard.common.files import sync
from graphshard.errors import InputError
from graphshard.partition.store.manifest import MANIFEST_NAME


def check_target(out: Path, force: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not force:
        raise InputError(f"{out} already exists. Choose another --out, or add --force to replace it.")
    # By its layout, not its manifest, since damaged parts must be replaceable.
    ours = {MANIFEST_NAME, *(path.parent.name for path in out.glob("part-[0-9][0-9][0-9][0-9]/node_key.npy"))}
    if len(ours) == 1 or not (out / MANIFEST_NAME).is_file():
        raise InputError(f"{out} is not a folder of parts, so --force leaves it. Choose another --out.")
    ours |= {path.name for path in out.glob("part-[0-9][0-9][0-9][0-9]")}
    if others := sorted({entry.name for entry in out.iterdir()} - ours):
        raise InputError(f"{out} also holds {others[0]}, which --force would erase. Move it first.")
    with _manifest_lock(out, fcntl.LOCK_EX) as is_free:
        if not is_free:
            raise InputError(f"A running job is using {out}, so --force leaves it. Wait, or choose another --out.")


@contextmanager
def in_use(parts: Path) -> Iterator[None]:
    """Keep `partition --force` from replacing these parts during the context."""
    with _manifest_lock(parts, fcntl.LOCK_SH):
        yield


@contextmanager
def _manifest_lock(parts: Path, kind: int) -> Iterator[bool]:
    """Yields False if another process holds a conflicting lock. A file system without locks never does."""
    with ExitStack() as stack:
        try:
            # NFS wants a writable file for an exclusive lock.
            file = stack.enter_context(open(parts / MANIFEST_NAME, "r+b" if kind == fcntl.LOCK_EX else "rb"))
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            is_free = True
        except OSError as error:
            is_free = error.errno != errno.EAGAIN
        yield is_free


@contextmanager
def locked_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A private folder that is removed afterwards or, if this process is killed, by the next one."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for stale in parent.glob(f"{glob.escape(prefix)}*/lock"):
            with suppress(OSError), open(stale, "r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(stale.parent)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError as error:
        raise InputError(f"Cannot write in {parent}: {error.strerror}. Choose another folder.") from None
    with open(folder / "unlocked", "w") as lock:
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "unlocked").rename(folder / "lock")
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def new_output(out: Path, force: bool) -> Iterator[tuple[Path, Path]]:
    """Yield the folder that becomes `out` on success, and a scratch folder beside it."""
    check_target(out, force)
    target = out.resolve()
    with locked_folder(target.parent, f".{target.name}.partial-") as folder:
        (folder / "parts").mkdir()
        (folder / "scratch").mkdir()
        yield folder / "parts", folder / "scratch"
        check_target(out, force)
        if target.exists():
            os.rename(target, folder / "replaced")
        os.rename(folder / "parts", target)
        sync(target.parent)
