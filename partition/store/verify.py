"""Checks a part's files against the manifest: sizes and small files always, large files once for each copy."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from graphshard.common.files import checksum
from graphshard.errors import InputError
from graphshard.partition.store.holders import read_holders, where_to_find
from graphshard.partition.store.manifest import Manifest, StoredFile

REMEDY = "Copy the part again, or partition again."
SMALL_BYTES = 1 << 20
Identity = tuple[int, int, int, int]


def identity(path: Path | str) -> Identity:
    """A file's inode, size and times of change. Any write or replacement alters one of them."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_intact(path: Path, stored: StoredFile) -> bool:
    """Whether the file has its stored checksum. A large file that passed before, and is unchanged, is not read."""
    if stored.size <= SMALL_BYTES:
        return checksum(path) == stored.sha256
    # The record is in the user's cache folder, because the parts may be read-only.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(repr((stored.sha256, identity(path))).encode()).hexdigest()
    record = Path(cache, "graphshard", "verified", name)
    if os.path.exists(record):
        return True
    if checksum(path) != stored.sha256:
        return False
    with suppress(OSError):  # then it is read again next time
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return True


def check_sizes(root: Path, manifest: Manifest, index: int) -> None:
    info = manifest.parts[index]
    for name, stored in info.files.items():
        path = root / info.folder / name
        if not path.is_file():
            holders = None if path.parent.exists() else read_holders(root)
            if holders:
                raise InputError(f"{root} lacks part {index}. {where_to_find(holders, (index,))}")
            raise InputError(f"Part {index} lacks {path}. {REMEDY}")
        size = path.stat().st_size
        if size != stored.size:
            raise InputError(
                f"{path} has {size:,} bytes, not {stored.size:,}: it is truncated, or belongs to "
                f"another graph. {REMEDY}"
            )


def check_contents(root: Path, manifest: Manifest, index: int, *, reread: bool = False) -> None:
    """Raise an InputError that names the part's first damaged file. `reread` trusts no earlier check."""
    check_sizes(root, manifest, index)
    info = manifest.parts[index]
    for name, stored in info.files.items():
        path = root / info.folder / name
        try:
            matches = checksum(path) == stored.sha256 if reread else is_intact(path, stored)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        if not matches:
            raise InputError(f"{path} does not match its checksum. {REMEDY}")


def read_range(path: Path, offset: int, size: int) -> bytes:
    """Exactly `size` bytes of a stored file."""
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            content = file.read(size)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) < size:
        raise InputError(f"{path} is truncated. {REMEDY}")
    return content
