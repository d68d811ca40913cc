"""Opens stored parts as read-only memory maps."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.files import checksum, map_array
from graphshard.partition.manifest import Manifest

if TYPE_CHECKING:
    import pyarrow as pa

_REMEDY = "Copy the part again, or partition again."


class Part:
    """One part: its nodes, the edges that end at them, and their tables."""

    def __init__(self, root: Path, manifest: Manifest, index: int) -> None:
        check_part(root, manifest, index)
        self.manifest = manifest
        self.index = index
        self.folder = root / manifest.parts[index].folder
        self.start, self.stop = (int(bound) for bound in manifest.part_starts[index : index + 2])
        self.edge_start = int(manifest.edge_starts[index])
        self._arrays: dict[str, np.ndarray] = {}

    def has(self, name: str) -> bool:
        return f"{name}.npy" in self.manifest.parts[self.index].files

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            path = self.folder / f"{name}.npy"
            try:
                self._arrays[name] = map_array(path)
            except ValueError:
                raise InputError(f"{path} is damaged. {_REMEDY}") from None
        return self._arrays[name]

    def user_ids(self, node_type: int) -> "pa.Array":
        import pyarrow.parquet as pq  # servers never need Arrow

        with pq.ParquetFile(self.folder / f"ids-{node_type}.parquet") as file:
            return file.read()["id"].combine_chunks()


def check_part(root: Path, manifest: Manifest, index: int, *, checksums: bool = False) -> None:
    info = manifest.parts[index]
    for name, stored in info.files.items():
        path = root / info.folder / name
        if not path.is_file():
            raise InputError(f"Part {index} lacks {path}. {_REMEDY}")
        size = path.stat().st_size
        if size != stored.size:
            raise InputError(
                f"{path} has {size:,} bytes, not {stored.size:,}: it is truncated, or belongs to "
                f"another graph. {_REMEDY}"
            )
        if checksums and checksum(path) != stored.sha256:
            raise InputError(f"{path} does not match its checksum. {_REMEDY}")
