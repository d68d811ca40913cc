"""Finds edge types that hold each other's edges reversed, although graph.yaml does not say so."""

import numpy as np

from graphshard.common.compiled.hashing import mix, unit
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.graph.edge_types import EdgeTypes
from graphshard.partition.graph.edges import EdgeRows

_SAMPLED_ROWS = 1 << 19
_MIRRORED_SHARE = 0.8
_TELLING_PAIRS = 50  # fewer may be mirrored by chance
_MOST_REMARKS = 3


def mirror_remarks(tables: list[EdgeRows], numbering: EdgeTypes) -> list[str]:
    """A warning for each such pair of types. It compares a sample of node pairs that is the same for all types."""
    types = numbering.types
    may_mirror = [not (table.spec.undirected or table.is_link) for table in tables]
    is_open = np.array([kind.reverse_of is None and may_mirror[kind.edge_set] for kind in types])
    ends = [(kind.src, kind.dst) for kind, chosen in zip(types, is_open, strict=True) if chosen]
    distinct = set(ends)
    if not any((dst, src) in distinct and (src != dst or ends.count((src, dst)) > 1) for src, dst in distinct):
        return []
    import scipy.sparse

    rate = _SAMPLED_ROWS / max(sum(len(table.pairs) for table in tables), 1)
    sampled = []
    for table, forward in zip(tables, numbering.forward, strict=True):
        rows = _sampled_rows(table.pairs, rate, 4 * _SAMPLED_ROWS)
        sampled.append(np.column_stack([forward[table.relation[rows]], table.pairs[rows]]))
    kind, src, dst = np.concatenate(sampled).T
    pair_codes = np.unique(np.concatenate([src << 32 ^ dst, dst << 32 ^ src]), return_inverse=True)[1]
    shape = (len(types), 2 * len(kind))
    as_given, flipped = (
        scipy.sparse.csr_array((is_open[kind], (kind, codes)), shape).astype(np.int32)
        for codes in np.split(pair_codes, 2)
    )
    sizes, shared = as_given.sum(axis=1), scipy.sparse.triu(as_given @ flipped.T, 1)
    smaller, larger = np.minimum(sizes[shared.row], sizes[shared.col]), np.maximum(sizes[shared.row], sizes[shared.col])
    # A table may hold only some of the reverses. Within a knowledge graph, one relation often implies another.
    table_of = np.array([kind.edge_set for kind in types])
    may_be_partial = (smaller >= _TELLING_PAIRS) & (table_of[shared.row] != table_of[shared.col])
    is_mirror = shared.data >= _MIRRORED_SHARE * np.asarray(np.where(may_be_partial, smaller, larger))
    return [
        f"Edge type {types[b].name!r} mirrors {types[a].name!r}, so in link prediction each would give away the "
        f"other's held-out edges. If it is the reverse, set `reverse_of: {types[a].name}` on it, or "
        f"--reverse-of {types[b].name}={types[a].name}."
        for a, b in list(zip(shared.row[is_mirror], shared.col[is_mirror], strict=True))[:_MOST_REMARKS]
    ]


@kernel
def _sampled_rows(pairs: np.ndarray, rate: float, most: int) -> np.ndarray:
    rows, count = np.empty(min(len(pairs), most), np.int64), 0
    for i in range(len(pairs)):
        low, high = min(pairs[i, 0], pairs[i, 1]), max(pairs[i, 0], pairs[i, 1])
        if count < most and low != high and unit(mix(mix(0, low), high)) < rate:
            rows[count] = i
            count += 1
    return rows[:count]
