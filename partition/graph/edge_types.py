"""Numbers the edge types: table by table, relations in sorted order, then their reverses."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.store.manifest import MAX_EDGE_TYPES, EdgeType, relations


@dataclass(frozen=True)
class EdgeTypes:
    types: list[EdgeType]
    # For each table, and each of its relation codes: the type of the edge, and that of its mirror image.
    forward: list[np.ndarray]
    backward: list[np.ndarray]
    # For each type: a held-out edge takes its pair of nodes out of training in all types of the same group.
    group: np.ndarray
    # The types whose training edge stays a target if the edge the other way is held out. It is still never sampled.
    facts: tuple[int, ...] = ()


def number_edge_types(tables: list[EdgeRows]) -> EdgeTypes:
    types: list[EdgeType] = []
    forward = []
    backward = []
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
    types = with_reverses(types, _given_reverses(types, tables))
    return EdgeTypes(types, forward, backward, relations(types))


def with_reverses(types: list[EdgeType], origins: dict[int, int]) -> list[EdgeType]:
    """`types`, where each key of `origins`, and any reverse that it has, is now a reverse of that key's value."""
    changed = []
    for edge_type, relation in zip(types, relations(types).tolist(), strict=True):
        if relation in origins:
            changed.append(edge_type.model_copy(update={"reverse_of": origins[relation]}))
        else:
            changed.append(edge_type)
    return changed


def _given_reverses(types: list[EdgeType], tables: list[EdgeRows]) -> dict[int, int]:
    """The checked `reverse_of` settings, as numbers of types."""
    given: dict[str, str] = {}
    for table in tables:
        stated = table.spec.reverse_of or {}
        given |= stated if isinstance(stated, dict) else {table.name: stated}
    number = {edge_type.name: index for index, edge_type in enumerate(types) if edge_type.reverse_of is None}
    for name, other in given.items():
        problem = f"`reverse_of` makes {name!r} the reverse of {other!r}, but"
        for each in (name, other):
            if each not in number:
                raise InputError(f"{problem} there is no edge type {each!r}. There are {', '.join(list(number)[:12])}.")
        reverse = types[number[name]]
        origin = types[number[other]]
        reverse_table = tables[reverse.edge_set]
        origin_table = tables[origin.edge_set]
        if other in given:
            raise InputError(f"{problem} that is a reverse itself. Set `reverse_of` on only one of the two.")
        if (reverse.src, reverse.dst) != (origin.dst, origin.src):
            raise InputError(f"{problem} it does not join the same node types the other way. Check `from` and `to`.")
        if reverse_table.spec.undirected or origin_table.spec.undirected:
            raise InputError(f"{problem} an undirected type has no reverse. Drop one of the two settings.")
        if (reverse_table.times is None) != (origin_table.times is None):
            raise InputError(f"{problem} only one of the two has times, so the other would leak. Give both a `time`.")
    return {number[name]: number[other] for name, other in given.items()}
