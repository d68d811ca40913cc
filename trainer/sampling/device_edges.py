"""The in-edges of this host's nodes, on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphshard.common.arrays import windows
from graphshard.common.machine import require_memory
from graphshard.partition.store.manifest import View, index_dtype
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.runtime.device import finish_uploads, free_memory_on, to_device
from graphshard.trainer.sampling.neighbourhood import run_starts

_EDGES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class DeviceEdges:
    """One view's edges. A *run* is the edges that share a destination and a type, and a *row* is a local node."""

    part_starts: Tensor
    first_row: Tensor  # for each part; -1 if this host cannot read it
    node_key: Tensor  # for each row
    row_runs: Tensor  # each row's first run, and then their number
    run_edges: Tensor  # each run's first edge, and then their number
    run_type: Tensor
    src: Tensor
    edge_id: Tensor  # empty unless asked for

    def rows_of(self, nodes: Tensor) -> Tensor:
        """Each node's row, or -1 if another host has it."""
        part = torch.bucketize(nodes, self.part_starts, right=True) - 1
        first = self.first_row[part]
        return torch.where(first < 0, first, first + nodes - self.part_starts[part])


def load_edges(client: GraphClient, view: View, with_ids: bool, device: torch.device) -> DeviceEdges:
    manifest, parts = client.manifest, list(client.local.parts.values())
    first_row, sizes = np.full(len(manifest.parts), -1), np.array([part.stop - part.start for part in parts], np.int64)
    first_row[[part.index for part in parts]] = np.cumsum(sizes) - sizes
    rows, edges = int(sizes.sum()), sum(manifest.parts[part.index].edges for part in parts)
    node_index, edge_index = manifest.id_dtype, index_dtype(manifest.num_edges)
    runs = min(edges, rows * len(manifest.edge_types))
    size = (rows + edges) * node_index.itemsize + (rows + runs + edges * with_ids) * edge_index.itemsize + 4 * runs
    what = "This host's edges, which --sample-on device keeps on each GPU,"
    require_memory(size, what, "Use --sample-on host, or more hosts", free_memory_on(device))

    def allocate(length: int, dtype: np.dtype) -> Tensor:
        return torch.empty(length, dtype=getattr(torch, dtype.name), device=device)

    def write(target: Tensor, start: int, values: np.ndarray) -> None:
        target[start : start + len(values)] = torch.tensor(values, dtype=target.dtype)

    loaded = DeviceEdges(
        part_starts=to_device(manifest.part_starts, device),
        first_row=to_device(first_row, device),
        node_key=allocate(rows, node_index),
        row_runs=allocate(rows + 1, edge_index),
        run_edges=allocate(runs + 1, edge_index),
        run_type=allocate(runs, np.dtype(np.int32)),
        src=allocate(edges, node_index),
        edge_id=allocate(edges * with_ids, edge_index),
    )
    row = run = edge = 0
    for part in parts:
        for start, stop in windows(part["indptr"], _EDGES_AT_ONCE):
            found = client.local.sample_part(
                part.index, np.arange(start, stop) + part.start, Query(view=view, details=True)
            )
            starts = run_starts(found)
            write(loaded.node_key, row, part["node_key"][start:stop])
            write(loaded.row_runs, row, run + np.searchsorted(starts, np.cumsum(np.append(0, found.counts))))
            write(loaded.run_edges, run, edge + starts)
            write(loaded.run_type, run, found.columns[1][starts[:-1]])
            write(loaded.src, edge, found.src)
            if with_ids:
                write(loaded.edge_id, edge, found.columns[2])
            row, run, edge = row + stop - start, run + len(starts) - 1, edge + len(found.src)
    finish_uploads(device)
    return loaded
