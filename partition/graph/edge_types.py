"""Numbers the edge types: table by table, relations in sorted order, then their reverses."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.store.manifest import MAX_EDGE_TYPES, EdgeType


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
    return EdgeTypes(_with_given_reverses(types, tables), forward, backward)


def _with_given_reverses(types: list[EdgeType], tables: list[EdgeRows]) -> list[EdgeType]:
    """Apply `reverse_of`, so that a held-out edge takes the user's own reverse of it along."""
    given: dict[str, str] = {}
    for table in tables:
        stated = table.spec.reverse_of or {}
        given |= stated if isinstance(stated, dict) else {table.name: stated}
    number = {kind.name: index for index, kind in enumerate(types) if kind.reverse_of is None}
    for name, other in given.items():
        problem = f"`reverse_of` makes {name!r} the reverse of {other!r}, but"
        if unknown := [each for each in (name, other) if each not in number]:
            raise InputError(
                f"{problem} there is no edge type {unknown[0]!r}. There are {', '.join(list(number)[:12])}."
            )
        own, mirrored = types[number[name]], types[number[other]]
        if other in given:
            raise InputError(f"{problem} that is a reverse itself. Set `reverse_of` on only one of the two.")
        if (own.src, own.dst) != (mirrored.dst, mirrored.src):
            raise InputError(f"{problem} it does not join the same node types the other way. Check `from` and `to`.")
        if any(tables[kind.edge_set].spec.undirected for kind in (own, mirrored)):
            raise InputError(f"{problem} an undirected type has no reverse. Drop one of the two settings.")
        if (tables[own.edge_set].time is None) != (tables[mirrored.edge_set].time is None):
            raise InputError(f"{problem} only one of the two has times, so the other would leak. Give both a `time`.")
    origins = (given.get(types[index if k.reverse_of is None else k.reverse_of].name) for index, k in enumerate(types))
    return [
        kind if origin is None else kind.model_copy(update={"reverse_of": number[origin]})
        for kind, origin in zip(types, origins, strict=True)
    ]
