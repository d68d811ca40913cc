"""The place that `--checkpoints` names: a URL, reached through fsspec, or a folder that all hosts share."""

import hashlib
import io
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from graphshard.errors import InputError
from graphshard.trainer.run.store import FileStore, FolderStore, is_whole_zip


def is_url(location: str) -> bool:
    return "://" in location


def open_store(location: str) -> FileStore:
    return UrlStore(location) if is_url(location) else FolderStore(Path(location))


class UrlStore:
    """A `FileStore` at a URL. Its file system takes credentials and deadlines from its own settings."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._url = url.rstrip("/")
        try:
            self._files, self._root = fsspec.url_to_fs(self._url, use_listings_cache=False, skip_instance_cache=True)
        except Exception as error:  # an unknown scheme, a missing package, or a failed login
            raise InputError(f"--checkpoints: cannot open {url}: {str(error).rstrip('.')}.") from None

    def write(self, name: str, content: bytes) -> None:
        with self._using(name, "write") as path:
            if self._files.async_impl:  # an object store, where an upload appears only once it is complete
                self._files.pipe_file(path, content)
                return
            folder = path.rpartition("/")[0]
            self._files.makedirs(folder, exist_ok=True)
            self._files.pipe_file(partial := f"{folder}/.{secrets.token_hex(8)}.partial", content)
            self._files.mv(partial, path)

    def read(self, name: str) -> bytes:
        with self._using(name, "read") as path:
            return bytes(self._files.cat_file(path))

    def sizes(self, folder: str) -> dict[str, int]:
        with self._using(folder, "list") as path, suppress(FileNotFoundError):
            sizes = {PurePosixPath(entry["name"]).name: entry["size"] for entry in self._files.ls(path, detail=True)}
            return {name: size for name, size in sizes.items() if not name.startswith(".")}
        return {}

    def checksum(self, name: str) -> str:
        return hashlib.sha256(self.read(name)).hexdigest()

    def unzips(self, name: str) -> bool:
        return is_whole_zip(io.BytesIO(self.read(name)))

    def remove(self, name: str) -> None:
        with self._using(name, "remove") as path, suppress(FileNotFoundError):
            self._files.rm(path, recursive=True)

    @contextmanager
    def _using(self, name: str, verb: str) -> Iterator[str]:
        try:
            yield f"{self._root}/{name}"
        except Exception as error:  # each file system has errors of its own
            raise InputError(
                f"Cannot {verb} {self._url}/{name}: {type(error).__name__}: {str(error).rstrip('.')}. Check "
                "--checkpoints, and every host's credentials for it."
            ) from None
