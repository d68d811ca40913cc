"""`--stage`: copies each host's own parts to it over the agent's channel, once."""

import hashlib
import threading
from pathlib import Path

from graphshard.errors import InputError
from graphshard.launcher.job.fleet import Fleet
from graphshard.launcher.protocol.messages import FileChunk, Missing, Offer, Staged
from graphshard.partition.store.manifest import MANIFEST_NAME, Manifest
from graphshard.partition.store.verify import check_sizes

_CHUNK_BYTES = 4 << 20
MAX_CODE_BYTES = 16 << 20


def code_beside(file: Path) -> dict[str, str]:
    """The user's file and the modules in its folder, which it may import. Latin-1 keeps every byte."""
    files = {file, *(path for path in file.parent.glob("*.py") if path.is_file())}
    if sum(path.stat().st_size for path in files) > MAX_CODE_BYTES:
        raise InputError(f"The Python files beside {file} exceed 16 MiB, the most that --stage sends. Move some.")
    return {path.name: path.read_bytes().decode("latin-1") for path in files}


def stage_parts(fleet: Fleet, root: Path, manifest: Manifest, target: Path | None, timeout: float) -> None:
    """Offer each host its files from `root`, and send those that it lacks. With no `target`, it does not keep them."""
    content, errors = (root / MANIFEST_NAME).read_bytes(), []
    for index, parts in enumerate(fleet.parts):
        for part in parts:
            check_sizes(root, manifest, part)
        infos = [manifest.parts[part] for part in parts]
        files = {f"{info.folder}/{name}": (f.size, f.sha256) for info in infos for name, f in info.files.items()}
        files[MANIFEST_NAME] = (len(content), hashlib.sha256(content).hexdigest())
        fleet.send(index, Offer(folder=target and target / manifest.fingerprint[:16], files=files))

    def send(index: int, names: list[str]) -> None:
        try:
            for name in names:
                with open(root / name, "rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):  # one at a time, so that memory stays bounded
                        if not fleet.send(index, FileChunk(name=name, data=chunk)).wait(10 * timeout):
                            raise TimeoutError(f"a host took no data for {10 * timeout:.0f} seconds")
        except OSError as error:
            errors.append(error)

    staged = 0
    while staged < len(fleet.hosts):
        index, message = fleet.poll()
        if errors:
            raise InputError(f"Cannot stage the parts: {errors[0]}.")
        if isinstance(message, Missing):
            threading.Thread(target=send, args=(index, message.names), daemon=True).start()
        staged += isinstance(message, Staged)
