"""Opens stored parts as read-only memory maps."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphshard.common.arrays import map_array
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest
from graphshard.partition.store.verify import REMEDY, check_sizes, identity, is_intact

if TYPE_CHECKING:
    import pyarrow as pa

    from graphshard.partition.store.id_index import IdIndex


class Part:
    """One part: its nodes, the edges that end at them, and their tables.

    Files are opened on first use. One that has changed since the part was opened is refused.
    """

    def __init__(self, root: Path, manifest: Manifest, index: int) -> None:
        check_sizes(root, manifest, index)
        self.manifest = manifest
        self.index = index
        self.folder = root / manifest.parts[index].folder
        self.start, self.stop = (int(bound) for bound in manifest.part_starts[index : index + 2])
        self.edge_start = int(manifest.edge_starts[index])
        self._files = manifest.parts[index].files
        self._identities = {name: identity(self.folder / name) for name in self._files}
        self._arrays: dict[str, np.ndarray] = {}
        self._user_ids: dict[int, pa.Array] = {}
        self._id_indexes: dict[int, IdIndex] = {}

    def has(self, name: str) -> bool:
        return f"{name}.npy" in self._files

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            with self._opening(f"{self.manifest.array_name(name)}.npy") as path:
                array = map_array(path)
            self._arrays[name] = array
        return self._arrays[name]

    @property
    def draw_keys(self) -> np.ndarray:
        """For each node, the number that its random draws hash. See docs/format.md."""
        return self["node_draw_key"]

    def user_ids(self, node_type: int) -> "pa.Array":
        import pyarrow as pa  # most jobs never need Arrow
        import pyarrow.parquet as pq

        if node_type not in self._user_ids:
            with self._opening(f"ids-{node_type}.parquet") as path, pq.ParquetFile(path) as file:
                ids = file.read()["id"].combine_chunks()
            self._user_ids[node_type] = ids.cast(pa.large_string()) if ids.type == pa.string() else ids
        return self._user_ids[node_type]

    def id_index(self, node_type: int) -> "IdIndex":
        from graphshard.partition.store.id_index import IdIndex

        if node_type not in self._id_indexes:
            self._id_indexes[node_type] = IdIndex(self.user_ids(node_type))
        return self._id_indexes[node_type]

    def require_not_overwritten(self) -> None:
        """Raise if a file was written in place, which changes what its map shows. Replacing one does not."""
        for name, before in self._identities.items():
            with suppress(OSError):
                now = identity(f"{self.folder}/{name}")  # scoring does this for each call, and pathlib is slow
                if now != before and now[0] == before[0]:
                    self._require_unchanged(name)

    @contextmanager
    def _opening(self, name: str) -> Iterator[Path]:
        try:
            yield self.folder / name
            self._require_unchanged(name)
        except FileNotFoundError:
            raise self._changed(name) from None
        except ValueError:
            raise InputError(f"{self.folder / name} is damaged. {REMEDY}") from None

    def _require_unchanged(self, name: str) -> None:
        now = identity(self.folder / name)
        if now != self._identities[name]:
            if not is_intact(self.folder / name, self._files[name]):
                raise self._changed(name)
            self._identities[name] = now  # it was only touched, or copied again

    def _changed(self, name: str) -> InputError:
        return InputError(
            f"{self.folder / name} changed while the job was using it. Put the parts back, or start a new run. "
            "Write a new graph to a new folder."
        )
