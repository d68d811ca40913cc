"""Finds the way along a graph's keys from the rows of --from to the nodes of --for."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from graphshard.errors import InputError
from graphshard.partition.config.spec import EdgeSpec, GraphSpec, link_name
from graphshard.partition.store.question import Step

_WAYS_SHOWN = 8


@dataclass(frozen=True)
class Hop:
    """A step from the rows of one table to those of another."""

    name: str  # as --via has it
    start: str | None  # a node type, or None for the rows of the edge table that --from names
    end: str
    step: Step
    follows_key: bool  # a row names the row that it leads to


@dataclass(frozen=True)
class Route:
    """The hops from the table `source` to a node type."""

    source: str
    hops: list[Hop]

    @property
    def target(self) -> str:
        return self.hops[-1].end

    @property
    def source_is_edges(self) -> bool:
        return self.hops[0].start is None

    def describe(self) -> str:
        tables = " -> ".join([self.source, *(hop.end for hop in self.hops)])
        return f"--via {','.join(hop.name for hop in self.hops)} ({tables})"


def find_route(spec: GraphSpec, source: str, target: str, via: list[str] | None) -> Route:
    """The route that `via` names, or else the only one. Raises an InputError that lists them if there are several."""
    node_types = list(spec.node_types())
    if target not in node_types:
        raise InputError(f"--for is {target!r}, but the node types are {', '.join(node_types)}.")
    if source not in node_types and source not in spec.edges:
        raise InputError(f"--from is {source!r}, but the tables are {', '.join([*node_types, *spec.edges])}.")
    start = source if source in node_types else None
    hops = list(_all_hops(spec, None if start else source))
    ways = [Route(source, way) for way in islice(_ways(hops, start, target), _WAYS_SHOWN + 1)]
    if not ways:
        raise InputError(f"No keys lead from {source} to {target}. Add the foreign key to `links` in graph.yaml.")

    choices = "".join(f"\n  {way.describe()}" for way in ways[:_WAYS_SHOWN])
    if via:
        named = _named_way(hops, start, via)
        if not named or named[-1].end != target:
            raise InputError(f"--via {','.join(via)} does not lead from {source} to {target}. These do:{choices}")
        return Route(source, named)
    if len(ways) > 1:
        count = len(ways) if len(ways) <= _WAYS_SHOWN else "many"
        raise InputError(f"There are {count} ways from {source} to {target}. Choose one:{choices}")
    return ways[0]


def _all_hops(spec: GraphSpec, source_edges: str | None) -> Iterator[Hop]:
    """Each foreign key and edge table in both directions, but the edge table `source_edges` from its rows."""
    for child, nodes in spec.nodes.items():
        for column, parent in nodes.links.items():
            name = link_name(child, column)
            yield Hop(column, child, parent, Step(edge_set=name, is_forward=True), follows_key=True)
            yield Hop(f"{child}.{column}", parent, child, Step(edge_set=name, is_forward=False), follows_key=False)
    for name, edges in spec.edges.items():
        for column, start, end, is_forward in _directions(spec, edges):
            step = Step(edge_set=name, is_forward=is_forward)
            if name == source_edges:
                yield Hop(column, None, end, step, follows_key=True)
            elif not isinstance(edges.reverse_of, str):  # such a table only repeats another
                yield Hop(f"{name}.{column}", start, end, step, follows_key=False)


def _directions(spec: GraphSpec, edges: EdgeSpec) -> Iterator[tuple[str, str, str, bool]]:
    """For each end that edges can lead to: its column, the other end's type, its type, and whether it is `dst`."""
    names = list(spec.node_types())
    src_type, dst_type = (names[end] for end in spec.ends(edges))
    if not edges.undirected:
        yield edges.src or "src", dst_type, src_type, False
    yield edges.dst or "dst", src_type, dst_type, True


def _ways(hops: list[Hop], start: str | None, target: str) -> Iterator[list[Hop]]:
    """All ways that only follow keys. If there is none, the shortest of those that also go against them."""
    keys = [hop for hop in hops if hop.follows_key]
    distances = _distances(keys, target)
    keys = [hop for hop in keys if hop.end in distances]
    if any(hop.start == start for hop in keys):
        return _paths(keys, start, target, {start})

    distances = _distances(hops, target)
    useful = [hop for hop in hops if hop.end in distances]
    nearest = {hop.start: min(distances[each.end] for each in useful if each.start == hop.start) for hop in useful}
    return _paths([hop for hop in useful if distances[hop.end] == nearest[hop.start]], start, target, {start})


def _distances(hops: list[Hop], target: str) -> dict[str | None, int]:
    """The fewest hops to `target`, for each table from which it can be reached."""
    distances: dict[str | None, int] = {target: 0}
    while True:
        found = {hop.start for hop in hops if hop.end in distances} - distances.keys()
        if not found:
            return distances
        distances |= dict.fromkeys(found, max(distances.values()) + 1)


def _paths(hops: list[Hop], start: str | None, target: str, visited: set[str | None]) -> Iterator[list[Hop]]:
    """The ways to `target` that pass no table twice."""
    for hop in hops:
        if hop.start != start:
            continue
        if hop.end == target:
            yield [hop]
        elif hop.end not in visited:
            yield from ([hop, *rest] for rest in _paths(hops, hop.end, target, {*visited, hop.end}))


def _named_way(hops: list[Hop], start: str | None, names: list[str]) -> list[Hop] | None:
    way = []
    for name in names:
        hop = next((each for each in hops if each.start == start and each.name.casefold() == name.casefold()), None)
        if hop is None:
            return None
        way.append(hop)
        start = hop.end
    return way
