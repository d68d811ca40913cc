"""Receives the parts that `--stage` sends to this host."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from graphshard.common.files import partial_name, publish, write_error
from graphshard.common.settings import format_size
from graphshard.errors import InputError
from graphshard.launcher.protocol.messages import FileChunk
from graphshard.partition.store.manifest import StoredFile
from graphshard.partition.store.verify import is_intact


class StagedFolder:
    """This host's copy of its parts. A file gets its final name only once its checksum is right."""

    def __init__(self, folder: Path, offer: dict[str, tuple[int, str]], nearby: Sequence[Path] = ()) -> None:
        """Files that this host has in the folders `nearby` are taken from there."""
        root = folder.expanduser().absolute()
        self.root = root
        self._offer = offer
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in offer):
            raise InputError("The manifest names a file outside its folder. Partition again.")
        self.missing = [name for name, entry in offer.items() if not _is_there(root / name, *entry)]
        self._begin_file()
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write in {root}: {error.strerror}. Choose another --stage.") from None
        self.missing = [name for name in self.missing if not self._take(name, nearby, os.link)]
        needed = sum(offer[name][0] for name in self.missing)
        free = shutil.disk_usage(root).free
        if needed > free:
            raise InputError(f"Its parts need {format_size(needed)}, and {root} has {format_size(free)} free.")
        self.missing = [name for name in self.missing if not self._take(name, nearby, shutil.copyfile)]

    def _take(self, name: str, nearby: Sequence[Path], copy: Callable[[Path, Path], object]) -> bool:
        """Try to get a file from this host's own disks. Returns whether it is now in place."""
        path = self.root / name
        for folder in nearby:
            source = folder.expanduser() / name
            with suppress(OSError):  # then it is sent
                if _is_there(source, *self._offer[name]):
                    path.parent.mkdir(exist_ok=True)
                    copy(source, partial_name(path))
                    publish(partial_name(path), path)
                    return True
        return False

    def receive(self, message: FileChunk) -> None:
        """Append a chunk to its file. Files arrive one after another."""
        name = message.name
        path = self.root / name
        size, checksum = self._offer[name]
        try:
            path.parent.mkdir(exist_ok=True)
            with open(partial_name(path), "ab" if self._received else "wb") as file:
                file.write(message.data)
            self._digest.update(message.data)
            self._received += len(message.data)
            if self._received >= size:
                if self._digest.hexdigest() != checksum:
                    raise InputError(f"{name} does not match its checksum. Run `graphshard inspect --verify`.")
                publish(partial_name(path), path)
                self._begin_file()
                self.missing.remove(name)
        except OSError as error:
            raise write_error(error, path) from None

    def _begin_file(self) -> None:
        self._digest = hashlib.sha256()
        self._received = 0

    def discard_partial(self) -> None:
        for name in self.missing:
            partial_name(self.root / name).unlink(missing_ok=True)


def _is_there(path: Path, size: int, sha256: str) -> bool:
    """Whether an intact copy exists. A damaged one is sent again."""
    return path.is_file() and path.stat().st_size == size and is_intact(path, StoredFile(size=size, sha256=sha256))
