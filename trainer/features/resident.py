"""Keeps the likeliest feature rows on the GPU, so that they cross the bus once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphshard.server.client import GraphClient
from graphshard.server.tables import features_table
from graphshard.trainer.features.cache import IdSet
from graphshard.trainer.features.popularity import likeliest

_UPLOAD_BYTES = 64 << 20


@dataclass(frozen=True)
class ResidentRows:
    index: IdSet
    rows: Tensor


def load_resident(
    client: GraphClient, hazard: np.ndarray, budget: int, device: torch.device
) -> dict[int, ResidentRows]:
    """For each node type, as many of this host's own and cached rows as fit in `budget` bytes."""
    manifest = client.manifest
    on_host = np.zeros(manifest.num_nodes, np.bool_)
    reached = np.flatnonzero(hazard)
    for cached in client.cache.tables.values():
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
            rows[start : start + step] = torch.from_numpy(client.fetch(table, ids[start : start + step]))
        resident[node_type] = ResidentRows(IdSet.of(ids, manifest.num_nodes), rows)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # loader threads read the rows from other streams
    return resident
