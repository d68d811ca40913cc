"""A run's learned embeddings, read from its checkpoint's files by mapping."""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from graphshard.partition.store.manifest import index_dtype
from graphshard.server.kernels.gather import route
from graphshard.server.tables import id_table
from graphshard.trainer.features.embeddings import Slots, saved_keys
from graphshard.trainer.overlay.graph import Overlay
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
        self, graph: Overlay, types: list[int], placement: Placement, location: str, saved: Saved, dtype: np.dtype
    ) -> None:
        """`location` is the folder or URL of the checkpoint `saved`. Files at a URL are read into memory."""
        self._graph = graph
        self._types = types
        self._dtype = dtype
        self._slots = Slots(graph.manifest, types, placement)
        self._saved_rows: np.ndarray | None = None  # by slot, or -1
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
            first, end = saved_keys(header, kind.name)
            taken = 0
            for shard, start in zip(self._shards, self._starts, strict=False):
                keys = shard["keys"].numpy()
                rows = np.flatnonzero((keys >= first) & (keys < end))
                if header["nodes"][kind.name][0] == kind.ids_sha256:
                    own_keys = keys[rows] - first + manifest.key_starts[node_type]
                    nodes = self._graph.fetch(id_table(manifest), own_keys).astype(np.int64)
                else:
                    nodes = self._graph.find(node_type, ids_of(shard).take(rows))
                self._saved_rows[self._slots.of_nodes(nodes[nodes >= 0])] = start + rows[nodes >= 0]
                taken += int(np.count_nonzero(nodes >= 0))
            counts[kind.name] = (taken, kind.count - taken)
        return counts

    def rows_of(self, nodes: np.ndarray, width: int) -> np.ndarray:
        """The vectors of these stored nodes."""
        saved = self._slots.of_nodes(nodes)
        if self._saved_rows is not None:
            saved = self._saved_rows[saved].astype(np.int64)
        have_rows = np.flatnonzero(saved >= 0)
        out = np.zeros((len(nodes), width), self._dtype)
        for index, at in route(saved[have_rows], self._starts).items():
            out[have_rows[at]] = _best_rows(self._shards[index], saved[have_rows[at]] - self._starts[index])
        return out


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
