"""The edges that exist, in any split: what filtered rankings and recommendations leave out."""

import numpy as np

from graphshard.partition.store.manifest import View
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import ALL, Query, concatenated_ranges


def of_types(client: GraphClient, types: np.ndarray, view: View, timed: bool) -> Query:
    """The query for every in-edge of these types."""
    fanout = np.zeros(max(len(client.manifest.edge_types), 1), np.int64)
    fanout[types] = ALL
    return Query(tuple(fanout.tolist()), view, details=True, timed=timed)


def in_edges(
    client: GraphClient, nodes: np.ndarray, types: np.ndarray, view: View = View.ALL, before: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each edge of these types that ends at one of `nodes`: its source, its type, and that node's position."""
    edges = client.sample(nodes, of_types(client, types, view, before is not None), np.full(len(nodes), before or 0))
    return edges.src, edges.columns[1], np.repeat(np.arange(len(nodes)), edges.counts)


class KnownEdges:
    """Looks up which candidates an (anchor node, edge type) is already joined to."""

    def __init__(self, anchors: np.ndarray, types: np.ndarray, candidates: np.ndarray) -> None:
        codes = anchors << 16 | types
        order = np.argsort(codes)
        self._codes, self._candidates = codes[order], candidates[order]

    def mask(self, anchors: np.ndarray, types: np.ndarray, candidates: int) -> np.ndarray:
        codes = anchors << 16 | types
        starts, stops = np.searchsorted(self._codes, codes), np.searchsorted(self._codes, codes, side="right")
        mask = np.zeros((len(codes), candidates), np.bool_)
        mask[np.repeat(np.arange(len(codes)), stops - starts), self._candidates[concatenated_ranges(starts, stops)]] = (
            True
        )
        return mask
