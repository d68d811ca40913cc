"""From rows with resolved ends to the edges that parts would store."""

import numpy as np

from graphshard.common.compiled.hashing import mix_each
from graphshard.partition.store.manifest import NEVER, Manifest
from graphshard.server.kernels.sampling import ALL, UNTIMED, Query
from graphshard.server.tables import edge_features_table, edge_time_table, edge_weight_table
from graphshard.trainer.overlay.adding.draft import Draft
from graphshard.trainer.overlay.records import Edges


def ends_of(manifest: Manifest, edge_set: int) -> list[int]:
    """The node types at which the rows of an edge set start and end."""
    return list(manifest.end_types[np.argmax(manifest.set_of_type == edge_set)].tolist())


def select(edges: Edges, rows: np.ndarray) -> Edges:
    """The edges that a mask or a list of positions names."""
    _, *columns = edges
    return Edges(edges.edge_set, *(None if column is None else column[rows] for column in columns))  # type: ignore[arg-type]


def directed(draft: Draft, rows: Edges) -> Edges:
    """The edges of `rows`, whose `times` are when the rows are known: each one's own, and then any mirror image."""
    manifest = draft.graph.manifest
    edge_set = manifest.edge_sets[rows.edge_set]
    index = len(manifest.node_types) + rows.edge_set
    is_link = index >= len(manifest.inputs)
    src_type, dst_type = ends_of(manifest, rows.edge_set)
    forward_times = np.maximum(rows.times, draft.known_times_of(src_type, rows.src))
    if not (is_link or edge_set.undirected or manifest.inputs[index].reverse):
        return rows._replace(times=forward_times)

    both = select(rows, np.repeat(np.arange(len(rows.src)), 2))
    both.src[1::2] = rows.dst
    both.dst[1::2] = rows.src
    both.times[::2] = forward_times
    both.times[1::2] = np.maximum(rows.times, draft.known_times_of(dst_type, rows.dst))
    if not edge_set.undirected:
        both.types[1::2] += np.count_nonzero(manifest.set_of_type == rows.edge_set) // 2
        return both
    is_kept = np.ones(len(both.src), np.bool_)
    is_kept[1::2] = rows.src != rows.dst  # an undirected self loop is one edge
    return select(both, is_kept)


def find_repeats(draft: Draft, rows: Edges) -> tuple[np.ndarray, np.ndarray]:
    """For each of `rows`: whether the graph has an equal edge, and whether an earlier one of them is equal.

    Equal edges have the same type, ends, time, weight and features. The ends of undirected ones have no order.
    """
    manifest = draft.graph.manifest
    in_graph = _edges_between(draft, rows)
    contents = np.concatenate([_contents(manifest, in_graph), _contents(manifest, rows)])
    _, firsts, numbers = np.unique(contents, axis=0, return_index=True, return_inverse=True)
    stored = len(in_graph.src)
    first_equal = firsts[numbers.ravel()[stored:]] - stored
    return first_equal < 0, first_equal != np.arange(len(first_equal))


def _edges_between(draft: Draft, rows: Edges) -> Edges:
    """The graph's edges of the same set that may join the same ends as one of `rows`."""
    graph = draft.graph
    manifest = graph.manifest
    edge_set = manifest.edge_sets[rows.edge_set]
    old = select(rows, (rows.src < draft.first) & (rows.dst < draft.first))
    src_type, _ = ends_of(manifest, rows.edge_set)
    times = np.maximum(old.times, draft.known_times_of(src_type, old.src))
    nodes, times = np.ascontiguousarray(np.unique(np.column_stack([old.dst, times]), axis=0).T)

    is_timed = manifest.clock is not None
    fanout = tuple(np.where(manifest.set_of_type == rows.edge_set, ALL, 0).tolist())
    query = Query(fanout, details=True, timed=is_timed, window=int(is_timed))
    found = graph.sample(nodes, query, times + 1 if is_timed else UNTIMED)
    dst = np.repeat(nodes, found.counts)
    is_near = np.isin(mix_each(0, dst) ^ found.src, mix_each(0, old.dst) ^ old.src)
    src, types, ids = (column[is_near] for column in found.columns[:3])

    own_times = np.zeros_like(ids)
    if manifest.clock and edge_set.timed:
        own_times = graph.fetch(edge_time_table(manifest), ids)
        own_times[(ids < manifest.num_edges) & (own_times > manifest.clock.latest)] = NEVER  # as parts store it
    weights = graph.fetch(edge_weight_table(), ids) if edge_set.weighted else np.ones(len(ids))
    features = graph.fetch(edge_features_table(manifest, rows.edge_set), ids) if edge_set.features else None
    return Edges(rows.edge_set, src, dst[is_near], types, own_times, own_times, weights, features)


def _contents(manifest: Manifest, edges: Edges) -> np.ndarray:
    """An int64 row for each edge. Equal edges have equal rows."""
    edge_set = manifest.edge_sets[edges.edge_set]
    ends = np.column_stack([edges.src, edges.dst])
    if edge_set.undirected:
        ends.sort(axis=1)
    values = [edges.weights] if edges.features is None else [edges.weights, edges.features]
    floats = np.column_stack(values).astype(np.float64, order="C") + 0.0  # which makes -0.0 equal to 0.0
    return np.column_stack([ends, edges.types, edges.own_times * edge_set.timed, floats.view(np.int64)])
