"""Keeps the likeliest feature rows on the GPU, so that they cross the bus once."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphshard.server.client import GraphClient
from graphshard.server.sources import RowCounts, Wanted
from graphshard.server.tables import TableName, features_table
from graphshard.trainer.features.cache import CachedRows, IdSet
from graphshard.trainer.features.mover import Mover
from graphshard.trainer.features.popularity import likeliest

_UPLOAD_BYTES = 64 << 20


@dataclass(frozen=True)
class ResidentRows:
    """A `FeatureSource` of one table's rows, which writes into a tensor on the device."""

    index: IdSet
    rows: Tensor
    local_parts: Collection[int]
    move: Callable[[np.ndarray], Tensor]

    def supply(self, wanted: Wanted, counts: RowCounts) -> tuple[Callable[[Tensor], object], Wanted]:
        found, lacking = self.index.split(wanted)
        slots = np.zeros(sum(len(at) for at, _ in wanted.by_part.values()), np.int64)  # row 0 where one is lacking
        for part, (at, ranks) in found.items():
            slots[at] = ranks
            counts["local" if part in self.local_parts else "cached"] += len(at)
        return lambda out: torch.index_select(self.rows, 0, self.move(slots), out=out), lacking


def load_resident(
    client: GraphClient, cache: Mapping[TableName, CachedRows], hazard: np.ndarray, budget: int, mover: Mover
) -> dict[TableName, ResidentRows]:
    """For each node type, as many of this host's own and cached rows as fit in `budget` bytes."""
    device = mover.device
    manifest = client.manifest
    on_host = np.zeros(manifest.num_nodes, np.bool_)
    reached = np.flatnonzero(hazard)
    for cached in cache.values():
        on_host[reached[cached.index.ranks_of(reached) >= 0]] = True
    for part in client.local.parts.values():
        on_host[part.start : part.stop] = True
    priority = np.where(on_host, hazard + np.float32(1e-30), 0)  # even a row that no batch is likely to need

    resident = {}
    for node_type, ids in likeliest(manifest, priority, budget).items():
        table = features_table(manifest, node_type)
        rows = torch.empty((len(ids), *table.row_shape), dtype=getattr(torch, table.dtype.name), device=device)
        step = _UPLOAD_BYTES // table.row_bytes + 1
        for start in range(0, len(ids), step):
            staged = np.empty((len(some := ids[start : start + step]), *table.row_shape), table.dtype)
            client.fill(
                client.wanted(table, some), staged, RowCounts(), [cache[table.name]] if table.name in cache else []
            )
            rows[start : start + step] = torch.from_numpy(staged)
        resident[table.name] = ResidentRows(IdSet.of(ids, manifest.num_nodes), rows, client.readable(), mover.move)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # loader threads read the rows from other streams
    return resident
