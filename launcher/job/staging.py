"""`--stage`: copies each host's own parts to it over the agent's channel, once."""

import hashlib
import threading
from contextlib import ExitStack
from pathlib import Path

from graphshard.errors import GraphshardError, InputError
from graphshard.launcher.backends.choice import find_hosts, host_of
from graphshard.launcher.backends.config import Reach
from graphshard.launcher.job.agents import AgentFleet
from graphshard.launcher.job.fleet import Fleet
from graphshard.launcher.protocol.messages import Fetch, FileChunk, Locate, Located, Missing, Offer, Staged
from graphshard.partition.store.holders import Holder, Holders, folder_with, staged_folder
from graphshard.partition.store.manifest import MANIFEST_NAME, Manifest
from graphshard.partition.store.verify import check_sizes, read_range

_CHUNK_BYTES = 4 << 20
MAX_CODE_BYTES = 16 << 20


def code_beside(file: Path) -> dict[str, str]:
    """The user's file and the modules in its folder, which it may import. Latin-1 keeps every byte."""
    files = {file, *(path for path in file.parent.glob("*.py") if path.is_file())}
    if sum(path.stat().st_size for path in files) > MAX_CODE_BYTES:
        raise InputError(f"The Python files beside {file} exceed 16 MiB, the most that --stage sends. Move some.")
    return {path.name: path.read_bytes().decode("latin-1") for path in files}


class PartFiles:
    """Reads a graph's files: from this machine if it has them, and else through an agent on the host that cut them.

    Args:
        folders: Where a machine may have parts. The first has the manifest here.
        manifest: The graph's.
        holders: The hosts that cut the parts, if this machine lacks some.
        config: How to reach those.
    """

    def __init__(self, folders: list[Path], manifest: Manifest, holders: Holders | None, config: Reach) -> None:
        self.manifest = manifest
        self.nearby = folders if holders else []  # where a host may already have what it needs
        self._folders = folders
        self._holders = holders.hosts if holders else []
        self._config = config
        self._holder_of = {manifest.parts[part].folder: host for host in self._holders for part in host.parts}
        self._locks = {holder.name: threading.Lock() for holder in self._holders}
        self._places: dict[tuple[int, ...], tuple[Fleet | None, Path]] = {}  # by a holder's parts
        self._agents = ExitStack()

    def __enter__(self) -> "PartFiles":
        return self

    def __exit__(self, *exception: object) -> None:
        self._agents.close()

    def listing(self, parts: tuple[int, ...]) -> dict[str, tuple[int, str]]:
        """The size and checksum of each file that the owner of `parts` needs."""
        files = {}
        for part in parts:
            if not self._holders:
                check_sizes(self._folders[0], self.manifest, part)
            info = self.manifest.parts[part]
            for name, file in info.files.items():
                files[f"{info.folder}/{name}"] = (file.size, file.sha256)
        content = (self._folders[0] / MANIFEST_NAME).read_bytes()
        files[MANIFEST_NAME] = (len(content), hashlib.sha256(content).hexdigest())
        return files

    def read(self, name: str, offset: int, size: int) -> bytes:
        """`size` bytes of a file. Any thread may call it."""
        holder = self._holder_of.get(name.partition("/")[0])
        if holder is None:
            return read_range(self._folders[0] / name, offset, size)
        with self._locks[holder.name]:
            if holder.parts not in self._places:
                self._places[holder.parts] = self._find(holder)
            fleet, folder = self._places[holder.parts]
            if fleet is None:
                return read_range(folder / name, offset, size)
            fleet.send(0, Fetch(path=folder / name, offset=offset, size=size))
            return fleet.gather(FileChunk)[0].data

    def _find(self, holder: Holder) -> tuple[Fleet | None, Path]:
        """The folder with a holder's parts and, if that is not on this machine, an agent beside it."""
        here = folder_with(self._folders, self.manifest.fingerprint, holder.parts)
        if here:
            return None, here
        host = host_of(holder, find_hosts(self._config), self._config)
        fleet = self._agents.enter_context(AgentFleet([host], [holder.parts], self._config, lambda *_: None))
        fleet.start(count_gpus=False)
        fleet.send(0, Locate(folders=self._folders, fingerprint=self.manifest.fingerprint, parts=holder.parts))
        return fleet, fleet.gather(Located)[0].folder


def stage_parts(fleet: Fleet, files: PartFiles, target: Path | None, timeout: float) -> None:
    """Offer each host its files, and send those that it lacks. With no `target`, it does not keep them."""
    folder = staged_folder(target, files.manifest) if target else None
    offers = [Offer(folder=folder, files=files.listing(parts), nearby=files.nearby) for parts in fleet.parts]
    for host, offer in enumerate(offers):
        fleet.send(host, offer)

    errors: list[GraphshardError] = []

    def send_files(host: int, names: list[str]) -> None:
        try:
            for name in names:
                _send_file(fleet, host, files, name, offers[host].files[name][0], 10 * timeout)
        except OSError as error:
            errors.append(InputError(f"Cannot stage the parts: {error}."))
        except GraphshardError as error:
            errors.append(error)

    staged = 0
    while staged < len(fleet.names):
        host, message = fleet.poll()
        if errors:
            raise errors[0]
        if isinstance(message, Missing):
            threading.Thread(target=send_files, args=(host, message.names), daemon=True).start()
        elif isinstance(message, Staged):
            staged += 1


def _send_file(fleet: Fleet, host: int, files: PartFiles, name: str, size: int, seconds: float) -> None:
    """Send one chunk at a time, so that memory stays bounded. Each must be taken within `seconds`."""
    for offset in range(0, size, _CHUNK_BYTES):
        chunk = files.read(name, offset, min(_CHUNK_BYTES, size - offset))
        written = fleet.send(host, FileChunk(name=name, data=chunk))
        if not written.wait(seconds):
            raise TimeoutError(f"a host took no data for {seconds:.0f} seconds")
