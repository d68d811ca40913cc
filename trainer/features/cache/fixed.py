"""The cache for a fast link: the most popular remote rows, in mapped files that never change.

Looking ahead hits more often, but where rows come fast, its bookkeeping costs more than that saves.
"""

import time
from pathlib import Path

import numpy as np

from graphshard.common.arrays import ArrayWriter, map_array, save_array
from graphshard.server.client import GraphClient
from graphshard.server.sources import HeldRows
from graphshard.server.tables import Table

PROBE_BYTES = 4 << 20
_PROBES = 5  # a busy core can only make one seem slower, so the best counts
_FAST_BYTES_PER_SECOND = 600e6  # looking ahead spares a little less for each second of CPU that it takes
_FILL_BYTES = 16 << 20


def is_link_fast(client: GraphClient, table: Table, remote_node: int, cores: int) -> bool:
    """Whether rows arrive faster than `cores` cores could spare them. One row is fetched, so no disk is timed."""
    ids = np.full(PROBE_BYTES // table.row_bytes + 1, remote_node)
    out = np.empty((len(ids), *table.row_shape), table.dtype)
    for _ in range(_PROBES):
        started = time.perf_counter()
        client.fetch(table, ids, out)
        if out.nbytes > _FAST_BYTES_PER_SECOND * cores * (time.perf_counter() - started):
            return True
    return False


def write_fixed_cache(client: GraphClient, table: Table, ids: np.ndarray, folder: Path) -> None:
    """Copy the rows of `ids` to the new `folder`."""
    ids = np.sort(ids)
    folder.mkdir()
    save_array(folder / "ids.npy", ids)
    rows = ArrayWriter(folder / "rows.npy", table.dtype, table.row_shape)
    for some in np.array_split(ids, len(ids) * table.row_bytes // _FILL_BYTES + 1):
        rows.append(client.fetch(table, some))
    rows.finish()


def open_fixed_cache(folder: Path) -> HeldRows | None:
    """What `write_fixed_cache` put in `folder`, or None if that has the other kind of cache."""
    if not (folder / "ids.npy").exists():
        return None
    return HeldRows(map_array(folder / "ids.npy"), map_array(folder / "rows.npy"), fresh=0)
