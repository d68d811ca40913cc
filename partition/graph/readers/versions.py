"""Tells whether the input is still what an earlier run read, so that its finished stages may be used."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from graphshard.common.files import checksum
from graphshard.partition.config.sources import Frame
from graphshard.partition.tables.storage.location import reading
from graphshard.partition.tables.table_file import Origin

# What fsspec's file systems call the things that change with a file's content.
_VERSION_KEYS = ("mtime", "ETag", "etag", "LastModified", "last_modified", "generation", "updated", "Content-MD5")


def versions_of(files: Iterable[Origin], converted: Collection[str]) -> list[Any] | None:
    """JSON that changes whenever one of `files` does. None if nothing can tell, as of a table in memory.

    The files in `converted` are written anew by each run, so they are told by their content.
    """
    versions = []
    for file in files:
        if isinstance(file, Frame):
            return None
        if isinstance(file, str):  # a database's table, which has the database's version
            continue
        with reading(file):
            if not isinstance(file, Path):
                info = file.info()
                version = [info[key] for key in _VERSION_KEYS if info.get(key)]
            elif str(file) in converted:
                version = [checksum(file)]
            else:
                version = _local_version(file)
        if not version:
            return None
        versions.append([str(file), *version])
    return versions


def _local_version(path: Path) -> list[Any]:
    """Of a file, or of each file in a folder. Empty if nothing is there."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
