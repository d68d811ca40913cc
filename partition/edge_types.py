"""Numbers the edge types: table by table, relations in sorted order, then their reverses."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.edges import EdgeRows
from graphshard.partition.manifest import MAX_EDGE_TYPES, EdgeType


@dataclass(frozen=True)
class EdgeTypes:
    types: list[EdgeType]
    # For each table, and each of its relation codes: the type of the edge, and that of its mirror image.
    forward: list[np.ndarray]
    backward: list[np.ndarray]


def number_edge_types(tables: list[EdgeRows]) -> EdgeTypes:
    types: list[EdgeType] = []
    forward, backward = [], []
    for index, table in enumerate(tables):
        src, dst = table.ends
        names = sorted(table.relations)
        number = {name: len(types) + rank for rank, name in enumerate(names)}
        types += [EdgeType(name=name, src=src, dst=dst, edge_set=index) for name in names]
        if table.spec.reverse:
            types += [
                EdgeType(name=f"rev_{name}", src=dst, dst=src, edge_set=index, reverse_of=number[name])
                for name in names
            ]
        forward.append(np.array([number[name] for name in table.relations], np.int64))
        backward.append(forward[-1] + (len(names) if table.spec.reverse else 0))
    if len(types) > MAX_EDGE_TYPES:
        raise InputError(f"The graph has {len(types):,} edge types, and the limit is {MAX_EDGE_TYPES:,}.")
    for name, count in Counter(edge_type.name for edge_type in types).items():
        if count > 1:
            raise InputError(f"{count} edge types are named {name!r}. Rename a relation or an entry of `edges`.")
    return EdgeTypes(types, forward, backward)
