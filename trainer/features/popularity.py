"""How likely a batch is to reach each node, and the cache that follows from it.

This is the vertex inclusion probability of SALIENT++ (Kaler et al., MLSys 2023), adapted to directed
graphs and to blocks, in which every node reached so far is sampled again at the next hop.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.manifest import Manifest
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import ALL, Query
from graphshard.server.tables import Table, features_table
from graphshard.trainer.features.cache.changing import slot_bytes, write_cache
from graphshard.trainer.features.cache.fixed import PROBE_BYTES, is_link_fast, write_fixed_cache

_NODES_AT_ONCE = 1 << 15
_EDGES_SEEN = 256  # a node with more edges is estimated from a sample of this many

Tables = Mapping[int, Table]  # the table that batches read, for each node type that has one


def reach_hazards(client: GraphClient, seeds: np.ndarray, chance: float, hops: Sequence[Query]) -> np.ndarray:
    """For every node, -log of the probability that a batch misses it, if each seed is drawn with `chance`."""
    manifest = client.manifest
    hazard = np.zeros(manifest.num_nodes, np.float32)
    np.add.at(hazard, seeds, np.float32(-np.log1p(-min(chance, 0.999))))
    # Only the likeliest nodes are followed, so that no host pulls the whole topology over the network.
    most = max(1 << 20, 2 * sum(part.stop - part.start for part in client.owned.values()))
    for hop in hops:
        frontier = np.flatnonzero(hazard)
        if len(frontier) > most:
            frontier = np.sort(frontier[np.argpartition(hazard[frontier], -most)[-most:]])
        reached = -np.expm1(-hazard[frontier])
        fanout = np.resize(np.array(hop.fanout), max(len(manifest.edge_types), 1))
        wide = tuple(count if count in (0, ALL) else max(count, _EDGES_SEEN) for count in hop.fanout)
        query = Query(wide, hop.view, weighted=hop.weighted, details=len(fanout) > 1)
        for start in range(0, len(frontier), _NODES_AT_ONCE):
            span = slice(start, start + _NODES_AT_ONCE)
            edges = client.sample(frontier[span], query)
            types = edges.columns[1] if query.details else np.zeros(len(edges.src), np.int64)
            _spread(reached[span], edges.counts, edges.src, types, fanout, hazard)
    return hazard


@kernel
def _spread(
    reached: np.ndarray, counts: np.ndarray, src: np.ndarray, types: np.ndarray, fanout: np.ndarray, out: np.ndarray
) -> None:
    """Add to each source's hazard in `out`: an edge is drawn if its destination is `reached` and picks it."""
    low = 0  # the edges from `low` to `high` have one destination and one type
    for node in range(len(counts)):
        end = low + counts[node]
        while low < end:
            high = low + 1
            while high < end and types[high] == types[low]:
                high += 1
            wanted = fanout[types[low]]
            drawn = 1.0 if wanted < 0 else min(1.0, wanted / (high - low))
            hazard = -np.log1p(-min(drawn * reached[node], 0.999))
            for edge in range(low, high):
                out[src[edge]] += hazard
            low = high


def feature_tables(manifest: Manifest) -> Tables:
    """The stored features of each node type that has some."""
    return {index: features_table(manifest, index) for index, kind in enumerate(manifest.node_types) if kind.features}


def own_bytes(client: GraphClient, tables: Tables) -> int:
    """The size of the rows of `tables` that are in this host's parts."""
    return sum(
        client.manifest.parts[part].nodes[node_type] * table.row_bytes
        for part in client.owned
        for node_type, table in tables.items()
    )


def by_popularity(hazard: np.ndarray) -> np.ndarray:
    """The nodes that a batch can reach, likeliest first."""
    nodes = np.flatnonzero(hazard)
    return nodes[np.argsort(-hazard[nodes], kind="stable")]


def first_that_fit(manifest: Manifest, tables: Tables, nodes: np.ndarray, budget: int) -> dict[int, np.ndarray]:
    """For each node type, the sorted IDs of the first `nodes` whose rows fit in `budget` bytes."""
    sizes = np.zeros(len(manifest.node_types), np.int64)
    sizes[list(tables)] = [table.row_bytes for table in tables.values()]
    size = sizes[manifest.types_of(nodes)]
    nodes = np.sort(nodes[(size > 0) & (np.cumsum(size) <= budget)])
    types = manifest.types_of(nodes)
    return {node_type: nodes[types == node_type] for node_type in np.unique(types).tolist()}


def fill_cache(client: GraphClient, tables: Tables, popular: np.ndarray, budget: int, cores: int, folder: Path) -> None:
    """Write a cache for each node type, within `budget` bytes in all, with the first remote nodes of `popular`.

    The caches are fixed if the link is fast for the `cores` of this host's trainers. Small ones are not worth the test.
    """
    manifest = client.manifest
    nodes = popular[~client.is_local(popular)]
    sizes = np.zeros(len(manifest.node_types), np.int64)
    sizes[list(tables)] = [slot_bytes(table, manifest.id_dtype) for table in tables.values()]
    types = manifest.types_of(nodes)
    size = sizes[types]
    fits = (size > 0) & (np.cumsum(size) <= budget)
    first = fits.argmax() if size[fits].sum() > PROBE_BYTES else None
    if first is not None and is_link_fast(client, tables[int(types[first])], int(nodes[first]), cores):
        for index in np.unique(types[fits]).tolist():
            write_fixed_cache(client, tables[index], nodes[fits & (types == index)], folder / str(index))
        return
    spare = min(2, budget / max(size[fits].sum(), 1))  # empty slots keep an unlucky set from overflowing
    for index, table in tables.items():
        slots = int(spare * np.count_nonzero(fits & (types == index)))
        if slots:
            write_cache(client, table, slots, nodes[types == index][: 2 * slots], folder / str(index))
