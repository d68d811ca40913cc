"""The run folder, which lives on the launching machine and is reached in bounded chunks."""

import io
import json
import os
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from graphshard.common.disk import is_out_of_room, write_error
from graphshard.common.files import checksum, partial_name, publish
from graphshard.errors import InputError

STEP_LOG, EPOCH_LOG, METRICS_FILE, MODEL_FILE = "log.jsonl", "epochs.jsonl", "metrics.json", "model.pt"
CHUNK_BYTES = 4 << 20
# (operation, file name, offset, data) -> data
Request = Callable[[str, str, int, bytes], bytes]


class RunFiles:
    """Carries out requests on the real folder."""

    def __init__(self, root: Path | None) -> None:
        self._root = root

    def __call__(self, operation: str, name: str, offset: int, data: bytes) -> bytes:
        if self._root is None:
            raise InputError("This job has no run folder. Add --out run/ to `launch`, or out= to `connect`.")
        if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
            raise InputError(f"{name!r} is not a name inside the run folder.")
        path = self._root / name
        try:
            return self._apply(operation, path, offset, data) or b""
        except OSError as error:
            if is_out_of_room(error):
                partial_name(path).unlink(missing_ok=True)
                raise write_error(error, path) from None
            raise InputError(f"Cannot {operation} {path}: {error.strerror}.") from None

    def _apply(self, operation: str, path: Path, offset: int, data: bytes) -> bytes | None:
        match operation:
            case "write":
                path.parent.mkdir(parents=True, exist_ok=True)
                with open(partial_name(path), "ab" if offset else "wb") as file:
                    file.write(data)
            case "publish":
                publish(partial_name(path), path)
            case "append":
                with open(path, "ab") as file:
                    file.write(data)
            case "measure":
                with open(path, "ab") as file:
                    os.fsync(file.fileno())
                    return b"%d" % file.tell()
            case "truncate":
                with open(path, "ab") as file:
                    file.truncate(min(offset, file.tell()))
            case "read":
                with open(path, "rb") as reader:
                    reader.seek(offset)
                    return reader.read(CHUNK_BYTES)
            case "checksum":
                return checksum(path).encode()
            case "unzip":
                return b"ok" if _is_whole_archive(path) else None
            case "list":
                entries = path.iterdir() if path.is_dir() else ()
                return json.dumps({e.name: e.stat().st_size for e in entries if e.name[0] != "."}).encode()
            case "remove" if path.is_dir():
                shutil.rmtree(path)
            case "remove":
                path.unlink(missing_ok=True)
            case _:
                raise ValueError(operation)
        return None


def _is_whole_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            # torch skips a member that is marked as a folder, and returns whatever its buffer held.
            return archive.testzip() is None and not any(entry.external_attr for entry in archive.infolist())
    except Exception:  # zipfile raises many kinds on a damaged header
        return False


class RunFolder:
    """What a trainer can do with the run folder, wherever that is."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def write(self, name: str, source: BinaryIO) -> None:
        """Store the rest of `source`. The file appears whole or not at all."""
        offset = 0
        while (chunk := source.read(CHUNK_BYTES)) or not offset:
            self._request("write", name, offset, chunk)
            offset += len(chunk) or 1
        self._request("publish", name, 0, b"")

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, io.BytesIO(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n"))

    def read(self, name: str) -> bytes:
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == CHUNK_BYTES:
            chunks.append(self._request("read", name, len(chunks) * CHUNK_BYTES, b""))
        return b"".join(chunks)

    def append_lines(self, name: str, records: list[dict[str, Any]]) -> None:
        lines = "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)
        self._request("append", name, 0, lines.encode())

    def durable_size(self, name: str) -> int:
        return int(self._request("measure", name, 0, b""))

    def truncate(self, name: str, size: int) -> None:
        self._request("truncate", name, size, b"")

    def checksum(self, name: str) -> str:
        return self._request("checksum", name, 0, b"").decode()

    def unzips(self, name: str) -> bool:
        """Whether the file is a zip archive whose members all have their checksums."""
        return bool(self._request("unzip", name, 0, b""))

    def sizes(self, folder: str) -> dict[str, int]:
        """The finished entries of a subfolder."""
        return dict(json.loads(self._request("list", folder, 0, b"")))

    def remove(self, name: str) -> None:
        self._request("remove", name, 0, b"")
