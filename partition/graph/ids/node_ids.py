"""The IDs of a worker's nodes of one type, in scratch files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphshard.common.arrays import ArrayWriter
from graphshard.errors import InputError
from graphshard.partition.store.id_index import MAX_NODES_PER_TYPE
from graphshard.partition.tables.ids import common_type
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.ranges import Ranges

_TEXT = pa.large_string()
_DIGEST_ROWS = 1 << 20  # stored digests depend on it


@dataclass(frozen=True)
class NodeIds:
    rows: Ranges
    values: np.ndarray  # integers, or the bytes of text
    offsets: np.ndarray | None  # of text: where each ID starts, and then where the last ends

    @classmethod
    def spilled(cls, columns: list[pa.Array], group: Group, folder: Path) -> "NodeIds":
        """The IDs in `columns`, in the new `folder`. That list is emptied meanwhile, to save memory. An exchange."""
        rows = Ranges.of(group, sum(map(len, columns)))
        if rows.total > MAX_NODES_PER_TYPE:
            raise InputError(f"A node type has {rows.total:,} nodes, and the limit is {MAX_NODES_PER_TYPE:,}.")
        kind = common_type(columns, group)
        folder.mkdir()
        if kind != _TEXT:
            values = ArrayWriter(folder / "values.npy", str(kind))
            while columns:
                values.append(np.asarray(columns.pop(0).cast(kind)))
            return cls(rows, values.finish(), None)

        values = ArrayWriter(folder / "values.npy", np.uint8)
        offsets = ArrayWriter(folder / "offsets.npy", np.int64)
        offsets.append(np.zeros(1, np.int64))
        while columns:
            bounds, letters = text_buffers(columns.pop(0).cast(kind))
            offsets.append(bounds[1:] - bounds[0] + values.rows)
            values.append(letters[bounds[0] : bounds[-1]])
        return cls(rows, values.finish(), offsets.finish())

    @property
    def is_text(self) -> bool:
        return self.offsets is not None

    @property
    def own(self) -> pa.Array:
        """This worker's IDs, with no copy."""
        if self.offsets is None:
            return pa.array(self.values)
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.values)]
        return pa.Array.from_buffers(_TEXT, len(self.offsets) - 1, buffers)

    def at(self, row: int) -> int | str:
        """The ID of any row. An exchange."""
        value: int | str = self.rows.about(row, lambda position: self.own[position].as_py())
        return value

    def digest(self) -> str:
        """The SHA-256 of all IDs as text, in their order. They pass through the first worker. An exchange."""
        group = self.rows.group
        own = self.own
        digest = hashlib.sha256()
        for start in range(0, self.rows.total, _DIGEST_ROWS):
            first, end = np.clip(np.array([start, start + _DIGEST_ROWS]) - self.rows.first, 0, len(own))
            pieces = [text_buffers(text) for text in group.gather(own[first:end].cast(_TEXT))]
            for bounds, _ in pieces:
                digest.update(np.diff(bounds).data)
            for bounds, letters in pieces:
                digest.update(letters[bounds[0] : bounds[-1]].data)
        return str(group.broadcast(digest.hexdigest()))


def text_buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Where each cell of large strings starts and the last ends, and the bytes that those offsets point into."""
    if not len(text):
        return np.frombuffer(bytes(8), np.int64), np.frombuffer(b"", np.uint8)
    _, offsets, letters = text.buffers()
    bounds = np.frombuffer(memoryview(offsets).toreadonly(), np.int64, len(text) + 1, 8 * text.offset)
    return bounds, np.frombuffer(memoryview(letters or b"").toreadonly(), np.uint8)
