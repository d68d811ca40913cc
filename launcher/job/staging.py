"""`--stage`: copies each host's own parts to it over the agent's channel, once."""

import hashlib
import shutil
from pathlib import Path

from graphshard.common.disk import write_error
from graphshard.common.files import partial_name, publish
from graphshard.common.settings import format_size
from graphshard.errors import InputError
from graphshard.launcher.protocol.channel import Channel, Message
from graphshard.partition.store.manifest import MANIFEST_NAME, Manifest, StoredFile
from graphshard.partition.store.verify import is_intact

_CHUNK_BYTES = 4 << 20
MAX_CODE_BYTES = 16 << 20
Offer = dict[str, tuple[int, str]]  # relative name -> (size, SHA-256)


def offer_of(root: Path, manifest: Manifest, parts: tuple[int, ...]) -> Offer:
    content = (root / MANIFEST_NAME).read_bytes()
    infos = [manifest.parts[part] for part in parts]
    files = {f"{info.folder}/{name}": (file.size, file.sha256) for info in infos for name, file in info.files.items()}
    return {**files, MANIFEST_NAME: (len(content), hashlib.sha256(content).hexdigest())}


def code_beside(file: Path) -> dict[str, str]:
    """The user's file and the modules in its folder, which it may import. Latin-1 keeps every byte."""
    files = {file, *(path for path in file.parent.glob("*.py") if path.is_file())}
    if sum(path.stat().st_size for path in files) > MAX_CODE_BYTES:
        raise InputError(f"The Python files beside {file} exceed 16 MiB, the most that --stage sends. Move some.")
    return {path.name: path.read_bytes().decode("latin-1") for path in files}


def send_files(channel: Channel, root: Path, names: list[str], timeout: float) -> None:
    """One chunk at a time, so memory stays bounded."""
    for name in names:
        with open(root / name, "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                if not channel.send("file", chunk, name=name).wait(timeout):
                    raise TimeoutError(f"a host took no data for {timeout:.0f} seconds")


class StagedFolder:
    """The agent's side. A file gets its name only once its checksum is right."""

    def __init__(self, root: Path, offer: Offer) -> None:
        self.root, self._offer = root, offer
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in offer):
            raise InputError("The manifest names a file outside its folder. Partition again.")
        self.missing = [name for name, entry in offer.items() if not _is_there(root / name, *entry)]
        self._digest, self._received = hashlib.sha256(), 0
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write in {root}: {error.strerror}. Choose another --stage.") from None
        needed, free = sum(offer[name][0] for name in self.missing), shutil.disk_usage(root).free
        if needed > free:
            raise InputError(f"Its parts need {format_size(needed)}, and {root} has {format_size(free)} free.")

    def receive(self, message: Message) -> None:
        name = message["name"]
        path, (size, checksum) = self.root / name, self._offer[name]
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
                self._digest, self._received = hashlib.sha256(), 0
                self.missing.remove(name)
        except OSError as error:
            raise write_error(error, path) from None

    def discard_partial(self) -> None:
        for name in self.missing:
            partial_name(self.root / name).unlink(missing_ok=True)


def _is_there(path: Path, size: int, sha256: str) -> bool:
    """A damaged copy counts as missing, so it is sent again."""
    return path.is_file() and path.stat().st_size == size and is_intact(path, StoredFile(size=size, sha256=sha256))
