"""Keeps the likeliest feature rows on the GPU, so that they cross the bus once."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphshard.server.client import GraphClient
from graphshard.server.kernels.bits import bits_where, numbers_of
from graphshard.server.sources import RowCounts, Wanted
from graphshard.server.tables import TableName
from graphshard.trainer.features.cache.changing import RowCache, fill
from graphshard.trainer.features.popularity import Tables, first_that_fit
from graphshard.trainer.runtime.device import finish_uploads, to_device

_UPLOAD_BYTES = 64 << 20


@dataclass(frozen=True)
class ResidentRows:
    """A `FeatureSource` of one table's rows, which writes into a tensor on the device."""

    members: np.ndarray  # a set of node IDs, in the order of `rows`
    rows: Tensor
    local_parts: Collection[int]

    def supply(self, wanted: Wanted, counts: RowCounts) -> tuple[Callable[[Tensor], object], Wanted]:
        slots = np.zeros(sum(len(at) for at, _ in wanted.by_part.values()), np.int64)  # row 0 where one is lacking
        lacking = {}
        for part, (at, ids) in wanted.by_part.items():
            numbers = numbers_of(self.members, ids)
            slots[at] = numbers.clip(0)
            missed = np.flatnonzero(numbers < 0)
            lacking[part] = at[missed], ids[missed]
            counts["local" if part in self.local_parts else "cached"] += len(at) - len(missed)

        def write(out: Tensor) -> None:
            torch.index_select(self.rows, 0, to_device(slots, out.device), out=out)

        return write, Wanted(wanted.table, lacking)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """For each node, whether its row is on the GPU."""
        return numbers_of(self.members, ids) >= 0


def load_resident(
    client: GraphClient,
    tables: Tables,
    cache: Mapping[TableName, RowCache],
    popular: np.ndarray,
    budget: int,
    device: torch.device,
) -> dict[TableName, ResidentRows]:
    """For each node type, as many of this host's own and cached rows as fit in `budget` bytes, `popular` ones first."""
    manifest = client.manifest
    on_host = client.is_local(popular)
    for cached in cache.values():
        on_host |= cached.holds(popular)
    for table in tables.values():
        for held in client.held(table.name):
            on_host |= held.holds(popular)
    own = (np.arange(part.start, part.stop) for part in client.owned.values())
    unlikely = [nodes[~np.isin(nodes, popular, kind="table")] for nodes in own]

    resident = {}
    candidates = np.concatenate([popular[on_host], *unlikely])
    for node_type, ids in first_that_fit(manifest, tables, candidates, budget).items():
        table = tables[node_type]
        rows = torch.empty((len(ids), *table.row_shape), dtype=getattr(torch, table.dtype.name), device=device)
        step = _UPLOAD_BYTES // table.row_bytes + 1
        for start in range(0, len(ids), step):
            some = ids[start : start + step]
            staged = np.empty((len(some), *table.row_shape), table.dtype)
            fill(client, cache.get(table.name), client.wanted(table, some), staged, RowCounts())
            rows[start : start + step] = torch.from_numpy(staged)
        resident[table.name] = ResidentRows(_set_of(ids, manifest.num_nodes), rows, client.owned)
    finish_uploads(device)
    return resident


def _set_of(ids: np.ndarray, num_nodes: int) -> np.ndarray:
    """The bit set of `ids`, which are sorted."""

    def chosen(span: slice) -> np.ndarray:
        flags = np.zeros(span.stop - span.start, np.bool_)
        first, end = np.searchsorted(ids, [span.start, span.stop])
        flags[ids[first:end] - span.start] = True
        return flags

    return bits_where(num_nodes, chosen)
