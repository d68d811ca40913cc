"""A file or folder, on this machine or at a URL, and the message for one that cannot be read."""

import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import pyarrow as pa

from graphshard.common.files import is_out_of_room
from graphshard.errors import InputError
from graphshard.partition.config.sources import without_password

_READ_AHEAD_BYTES = 8 << 20
_DATABASE_SCHEMES = ("postgres", "sqlite", "mysql", "snowflake", "jdbc")


@dataclass(frozen=True)
class Url:
    """A place in one of fsspec's file systems. It has those methods of `Path` that reading a table needs."""

    filesystem: Any
    path: str
    listed: dict[str, Any] | None = field(default=None, compare=False)  # its type and size, if a listing gave them

    @classmethod
    def parse(cls, url: str) -> "Url":
        import fsspec

        refuse_database_url(url)
        shown = without_password(url)
        try:
            filesystem, path = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        except Exception as error:  # an unknown scheme, a missing package, or a failed login
            raise InputError(f"Cannot open {shown}: {str(error).replace(url, shown).rstrip('.')}.") from None
        return cls(filesystem, path.rstrip("/"))

    def __str__(self) -> str:
        return str(self.filesystem.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> "Url":
        return Url(self.filesystem, f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parts(self) -> tuple[str, ...]:
        return PurePosixPath(self.path).parts

    @property
    def parent(self) -> "Url":
        return Url(self.filesystem, self.path.rpartition("/")[0] or self.path)

    def resolve(self) -> "Url":
        return self

    def info(self) -> dict[str, Any]:
        """Its `type` and `size`. Empty if nothing is there."""
        try:
            return self.listed or dict(self.filesystem.info(self.path))
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        return bool(self.info())

    def is_dir(self) -> bool:
        return self.info().get("type") == "directory"

    def is_file(self) -> bool:
        return self.info().get("type") == "file"

    def iterdir(self) -> list["Url"]:
        entries = self.filesystem.ls(self.path, detail=True)
        children = [Url(self.filesystem, entry["name"].rstrip("/"), entry) for entry in entries]
        return [child for child in children if child != self]  # an object store may list a folder's own marker

    def matches(self) -> list["Url"]:
        """What this URL matches as a glob."""
        entries = self.filesystem.glob(self.path, detail=True)
        return [Url(self.filesystem, path.rstrip("/"), entry) for path, entry in entries.items()]


Location = Path | Url


def refuse_database_url(url: str) -> None:
    if url.lower().startswith(_DATABASE_SCHEMES):
        raise InputError(
            f"{without_password(url)} is a database. Run `graphshard describe` on it, which writes a graph.yaml of its "
            "tables."
        )


def size_of(file: Location) -> int | None:
    """None if a web server does not tell."""
    return file.stat().st_size if isinstance(file, Path) else file.info().get("size")


def open_binary(file: Location, read_ahead: bool = True) -> BinaryIO:
    """Open a file for reading. Without `read_ahead`, a large one at a URL is asked for just the bytes that are read."""
    if isinstance(file, Path):
        return open(file, "rb")
    cache = "readahead" if read_ahead else "none"
    size = size_of(file)
    if size is not None and size <= _READ_AHEAD_BYTES:
        cache = "all"
    return io.BufferedReader(file.filesystem.open(file.path, "rb", block_size=_READ_AHEAD_BYTES, cache_type=cache))


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Turn a failure to read `place` into an InputError that names it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        is_remote = isinstance(place, Url)  # each file system has exceptions of its own
        if is_out_of_room(error) or not (is_remote or _is_read_error(error)):
            raise
        reason = getattr(error, "strerror", None) or str(error).rstrip(".\n") or type(error).__name__
        remedy = "Check the URL and your credentials." if is_remote else "Check that it is there and whole."
        raise InputError(f"Cannot read {place}: {reason}. {remedy}") from None


def _is_read_error(error: Exception) -> bool:
    is_from_codec = type(error).__name__ in ("IsalError", "ZstdError")  # which codecs are installed varies
    known = (pa.ArrowException, OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
    return is_from_codec or isinstance(error, known)
