"""Gives finished parts their name, on every disk that holds some.

First each disk gets its parts whole under a hidden name. Then the launching machine's folder is replaced, which decides
that the graph is the new one. Only then are the other hosts' earlier parts replaced.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphshard.common.files import sync, write_atomically
from graphshard.errors import InputError
from graphshard.partition.store.holders import HOLDERS_NAME, Holders, partial_folder, ready_folder
from graphshard.partition.store.manifest import MANIFEST_NAME, manifest_lock
from graphshard.partition.workers.site import Prepared

_PART = "part-[0-9][0-9][0-9][0-9]"
_REPLACED = "replaced"


def check_target(out: Path, force: bool) -> None:
    """Raise unless `out` is free, or holds only parts that `force` may replace."""
    if not out.exists():
        with suppress(OSError):  # a job that was killed inside `replace_with_ready` left the earlier parts here
            os.rename(partial_folder(out) / _REPLACED, out.resolve())
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not force:
        raise InputError(f"{out} already exists. Choose another --out, or add --force to replace it.")
    # By its layout, not its manifest, since damaged parts must be replaceable.
    has_parts = any(out.glob(f"{_PART}/node_key.npy")) or _lists_holders(out)
    if not has_parts or not (out / MANIFEST_NAME).is_file():
        raise InputError(f"{out} is not a folder of parts, so --force leaves it. Choose another --out.")
    ours = {MANIFEST_NAME, HOLDERS_NAME, *(path.name for path in out.glob(_PART))}
    others = sorted({entry.name for entry in out.iterdir()} - ours)
    if others:
        raise InputError(f"{out} also holds {others[0]}, which --force would erase. Move it first.")
    with manifest_lock(out, exclusive=True) as is_free:
        if not is_free:
            raise InputError(f"A running job is using {out}, so --force leaves it. Wait, or choose another --out.")


def _lists_holders(out: Path) -> bool:
    try:
        Holders.model_validate_json((out / HOLDERS_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True


@contextmanager
def making_ready(out: Path, prepared: Prepared) -> Iterator[Path]:
    """Yield a folder to move parts into. It then gets the manifest, and becomes the `ready_folder` of `out`."""
    folder = partial_folder(out) / "gathered"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
        part_count = sum(len(host.parts) for host in prepared.holders.hosts)
        if len(list(folder.iterdir())) < part_count:
            write_atomically(folder / HOLDERS_NAME, prepared.holders.model_dump_json(indent=1))
        write_atomically(folder / MANIFEST_NAME, prepared.manifest)
        _discard(ready_folder(out))
        os.rename(folder, ready_folder(out))
        sync(folder.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def replace_with_ready(out: Path) -> None:
    target = out.resolve()
    replaced = partial_folder(out) / _REPLACED
    _discard(replaced)
    if target.exists():
        os.rename(target, replaced)
    os.rename(ready_folder(out), target)
    sync(target.parent)
    _discard(replaced)


def commit(out: Path, force: bool, prepared: Prepared) -> int | None:
    """On the launching machine: return the first rank that shares its `out`, or else write the manifest there."""
    for rank in range(len(prepared.holders.hosts)):
        if (partial_folder(out) / f"{prepared.mark}{rank}").exists():
            return rank
    check_target(out, force)
    try:
        with making_ready(out, prepared):
            pass
        replace_with_ready(out)
    finally:
        with suppress(OSError):
            partial_folder(out).rmdir()
    return None


def _discard(folder: Path) -> None:
    """Delete a folder, so that no half of it is ever seen under its name."""
    discarded = folder.with_name("discarded")
    shutil.rmtree(discarded, ignore_errors=True)
    with suppress(FileNotFoundError):
        os.rename(folder, discarded)
    shutil.rmtree(discarded, ignore_errors=True)
