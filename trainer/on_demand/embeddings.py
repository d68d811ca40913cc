"""A run's learned embeddings, read from its checkpoint's files by mapping."""

import io
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from graphshard.partition.store.id_index import IdIndex
from graphshard.partition.store.manifest import index_dtype
from graphshard.server.kernels.gather import route
from graphshard.server.tables import id_table
from graphshard.trainer.features.embeddings import Slots, saved_keys
from graphshard.trainer.overlay.graph import Overlay, VectorsOf
from graphshard.trainer.run.checkpoint_index import Saved
from graphshard.trainer.run.store import MissingFile
from graphshard.trainer.run.url_store import is_url, open_store
from graphshard.trainer.runtime.placement import Placement

Shard = dict[str, Tensor]


class MappedEmbeddings:
    """The best epoch's vector of each stored node of some types. A node that has none gets zeros.

    On the graph that they were learned on, a node's row follows from its ID. On another, `match` makes an index.
    """

    def __init__(
        self, graph: Overlay, types: list[int], placement: Placement, location: str, saved: Saved, width: int
    ) -> None:
        """`location` is the folder or URL of the checkpoint `saved`. Files at a URL are read into memory."""
        self._graph = graph
        self._types = types
        self._width = width
        self._slots = Slots(graph.manifest, types, placement)
        self._saved_rows: np.ndarray | None = None  # by slot, or -1
        self._absent: dict[int, tuple[IdIndex, np.ndarray]] = {}  # by type: the IDs that the parts lack, and their rows
        matches = (re.fullmatch(r"shard-0-(\d+)-\d+\.pt", name) for name in saved.manifest["files"])
        names = sorted((int(match[1]), match[0]) for match in matches if match)
        self._shards = [_open_shard(location, f"{saved.folder}/{name}") for _, name in names]
        self._starts = np.cumsum([0, *(len(shard["keys"]) for shard in self._shards)])

    def match(self, header: dict[str, Any], ids_of: Callable[[Shard], pa.Array]) -> dict[str, tuple[int, int]]:
        """Give each node the row of the same type and user's ID. The arguments and result are those of `adopt`."""
        manifest = self._graph.manifest
        self._saved_rows = np.full(self._slots.rank_starts[-1], -1, index_dtype(self._starts[-1]))
        counts = {}
        for node_type in self._types:
            kind = manifest.node_types[node_type]
            ids_sha256, first_key = header["nodes"][kind.name]
            taken = 0
            absent_ids = []
            absent_rows = []
            for shard, start in zip(self._shards, self._starts, strict=False):
                rows = _rows_of_type(shard, header, kind.name)
                if ids_sha256 == kind.ids_sha256:
                    keys = shard["keys"].numpy()[rows] - first_key + manifest.key_starts[node_type]
                    nodes = self._graph.fetch(id_table(manifest), keys).astype(np.int64)
                else:
                    ids = ids_of(shard).take(rows)
                    nodes = self._graph.find(node_type, ids)
                    absent_ids.append(ids.filter(nodes < 0))
                    absent_rows.append(start + rows[nodes < 0])
                self._saved_rows[self._slots.of_nodes(nodes[nodes >= 0])] = start + rows[nodes >= 0]
                taken += int(np.count_nonzero(nodes >= 0))
            counts[kind.name] = (taken, kind.count - taken)
            if absent_ids:
                self._absent[node_type] = (IdIndex(pa.concat_arrays(absent_ids)), np.concatenate([*absent_rows, [-1]]))
        return counts

    @property
    def dtype(self) -> np.dtype:
        return self._shards[0]["weight"].numpy().dtype if self._shards else np.dtype(np.float32)

    def of_nodes(self, nodes: np.ndarray) -> np.ndarray:
        """The vectors of these stored nodes."""
        slots = self._slots.of_nodes(nodes)
        return self._read(slots if self._saved_rows is None else self._saved_rows[slots].astype(np.int64))

    def of_absent(self, node_type: int, ids: pa.Array) -> np.ndarray:
        """The vectors of nodes that the parts lack, by the user's IDs."""
        if node_type not in self._absent:
            return self._read(np.full(len(ids), -1))
        index, rows = self._absent[node_type]
        return self._read(rows[index.rows_of(ids)])

    def _read(self, saved: np.ndarray) -> np.ndarray:
        """These rows of all shards, with zeros for -1."""
        have_rows = np.flatnonzero(saved >= 0)
        out = np.zeros((len(saved), self._width), self.dtype)
        for index, at in route(saved[have_rows], self._starts).items():
            out[have_rows[at]] = _best_rows(self._shards[index], saved[have_rows[at]] - self._starts[index])
        return out


def vectors_of_new_nodes(
    graph: Overlay,
    types: list[int],
    width: int,
    header: dict[str, Any],
    shards: Iterable[Shard],
    ids_of: Callable[[Shard], pa.Array],
) -> VectorsOf:
    """For a job, which cannot map the shards: the saved vectors of the nodes that the overlay has now."""
    kinds = graph.manifest.node_types
    indexes = {kind: IdIndex(graph.user_ids(kind, graph.new_nodes(kind))) for kind in types}
    vectors = {kind: np.zeros((len(index.ids), width)) for kind, index in indexes.items()}
    changed = [kind for kind in types if header["nodes"][kinds[kind].name][0] != kinds[kind].ids_sha256]
    for shard in shards:
        for kind in changed:
            rows = _rows_of_type(shard, header, kinds[kind].name)
            found = indexes[kind].rows_of(ids_of(shard).take(rows))
            vectors[kind][found[found >= 0]] = _best_rows(shard, rows[found >= 0])
    return lambda kind, ids: vectors[kind][indexes[kind].rows_of(ids)]


def _rows_of_type(shard: Shard, header: dict[str, Any], name: str) -> np.ndarray:
    first, end = saved_keys(header, name)
    keys = shard["keys"].numpy()
    return np.flatnonzero((keys >= first) & (keys < end))


def _open_shard(location: str, name: str) -> Shard:
    if is_url(location):
        shard = torch.load(io.BytesIO(open_store(location).read(name)), map_location="cpu", weights_only=True)
        return {key: shard[key] for key in shard.keys() - {"mean", "square"}}  # the optimizer's
    try:
        return dict(torch.load(str(Path(location, name)), map_location="cpu", weights_only=True, mmap=True))
    except OSError as error:
        raise MissingFile(f"Cannot read {Path(location, name)}: {error.strerror}.") from None


def _best_rows(shard: Shard, rows: np.ndarray) -> np.ndarray:
    """A row that training never updated is only noise, and is read as zeros."""
    if "best" in shard:
        return shard["best"].numpy()[rows]
    values = shard["weight"].numpy()[rows]
    return values * (shard["updates"].numpy()[rows] != 0) if "updates" in shard else values
