"""Whom `predict` answers for if the user lists nobody."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.manifest import ALWAYS, Manifest
from graphshard.partition.store.part import Part
from graphshard.partition.store.question import Question, Step
from graphshard.server.client import GraphClient
from graphshard.server.tables import key_table
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.times import span_ticks
from graphshard.trainer.runtime.ranks import Ranks

if TYPE_CHECKING:  # training does without pyarrow
    import pyarrow as pa

_EDGES_AT_ONCE = 1 << 20


def applies_now(question: Question, client: GraphClient, ranks: Ranks) -> np.ndarray:
    """A collective: for every node, stored or new, whether `question` applies to it just after the graph's last time.

    That holds for the nodes of its target that exist by then and, with --active, had a linked row in that long before.
    """
    scan = _Scan(client, ranks)
    marks = scan.active(question) if question.active else scan.exists & scan.of_type(question.target)
    if not marks.any():
        reason = f"had any {question.source} in the last {question.active}" if question.active else "has a time"
        raise InputError(
            f"The graph ends at {scan.clock.format(scan.clock.latest)}, and none of {question.target} {reason}, so "
            "the model's question applies to nobody. Check the latest times, or list the IDs with --nodes."
        )
    return marks


@dataclass(frozen=True)
class _Edges:
    """Some edges of one part, as a step of a route takes them."""

    start: np.ndarray
    end: np.ndarray
    own_time: np.ndarray


class _Scan:
    """Marks nodes, with a byte for each. A rank reads its share of the host's parts, and any new rows."""

    def __init__(self, client: GraphClient, ranks: Ranks) -> None:
        from graphshard.trainer.overlay.graph import Overlay  # loads pyarrow

        placement = ranks.placement
        self._manifest = client.manifest
        self._ranks = ranks
        self._parts = list(client.owned.values())[placement.local_rank :: placement.trainers_per_host]
        self._new = client if isinstance(client, Overlay) else None
        self._stored_nodes = int(client.manifest.part_starts[-1])
        self._size = self._stored_nodes + (len(self._new.nodes) if self._new else 0)
        clock = self._new.clock() if self._new else client.manifest.clock
        assert clock
        self.clock = clock
        self._now = self.clock.latest + 1
        self.exists = self._with_time_in("node_time", ALWAYS)

    def of_type(self, name: str) -> np.ndarray:
        is_chosen = [kind.name == name for kind in self._manifest.node_types]
        stored = np.repeat(is_chosen * len(self._manifest.parts), np.diff(self._manifest.range_starts))
        return np.append(stored, np.array(is_chosen)[self._new.nodes.types.values]) if self._new else stored

    def active(self, question: Question) -> np.ndarray:
        """The nodes that the question's route reaches from the rows of its last `active` span."""
        assert question.active
        since = self._now - span_ticks(question.active, self.clock, "--active")
        is_recent = self._with_time_in("node_own_time", since)
        steps = question.route
        if question.source_is_edges:
            marks = self._ends_of_recent_edges(steps[0], since, is_recent)
            steps = steps[1:]
        else:
            marks = is_recent & self.exists & self.of_type(question.source)
        for step in steps:
            marks = self._reached(edges.end[marks[edges.start]] for edges in self._edges(step))
        return marks

    def _with_time_in(self, array: str, since: int) -> np.ndarray:
        """The nodes whose time in the stored `array` is from `since` up to the graph's end."""
        marks = np.zeros(self._size, np.bool_)
        if self._new:
            times = self._new.nodes.known_times if array == "node_time" else self._new.nodes.own_times
            marks[self._stored_nodes :] = (times.values >= since) & (times.values < self._now)
        for part in self._parts:
            marks[part.start : part.stop] = (part[array] >= since) & (part[array] < self._now)
        return self._of_all_ranks(marks)

    def _ends_of_recent_edges(self, step: Step, since: int, is_recent: np.ndarray) -> np.ndarray:
        """An edge that has no time of its own is as old as its newer end."""
        has_times = self._manifest.edge_sets[_edge_set_of(self._manifest, step)].timed

        def recent_ends(edges: _Edges) -> np.ndarray:
            if has_times:
                return edges.end[edges.own_time >= since]
            return edges.end[is_recent[edges.start] | is_recent[edges.end]]

        return self._reached(map(recent_ends, self._edges(step)))

    def _reached(self, ends: Iterator[np.ndarray]) -> np.ndarray:
        marks = np.zeros(self._size, np.bool_)
        for nodes in ends:
            marks[nodes] = True
        return self._of_all_ranks(marks) & self.exists

    def _of_all_ranks(self, marks: np.ndarray) -> np.ndarray:
        return np.unpackbits(self._ranks.union(np.packbits(marks)), count=len(marks)).view(np.bool_)

    def _edges(self, step: Step) -> Iterator[_Edges]:
        """The edges of a step that are known by the graph's end, in pieces."""
        types = _types_of_rows(self._manifest, _edge_set_of(self._manifest, step))
        for part in self._parts:
            for first in range(0, len(part["src"]), _EDGES_AT_ONCE):
                span = slice(first, first + _EDGES_AT_ONCE)
                is_taken = np.isin(part["edge_type"][span], types) & (part["edge_time"][span] < self._now)
                yield _edges_at(part, first + np.flatnonzero(is_taken), step)
        if self._new:
            new = self._new.edges
            is_taken = np.isin(new.types.values, types) & (new.times.values < self._now)
            src, dst, times = (column.values[is_taken] for column in (new.src, new.dst, new.own_times))
            yield _Edges(src, dst, times) if step.is_forward else _Edges(dst, src, times)


def _edges_at(part: Part, positions: np.ndarray, step: Step) -> _Edges:
    src = part["src"][positions]
    dst = part.start + np.searchsorted(part["indptr"], positions, side="right") - 1
    times = part["edge_own_time"][positions]
    return _Edges(src, dst, times) if step.is_forward else _Edges(dst, src, times)


def _edge_set_of(manifest: Manifest, step: Step) -> int:
    names = [edge_set.name for edge_set in manifest.edge_sets]
    if step.edge_set not in names:
        raise InputError(
            f"The model's question finds who is active through {step.edge_set}, which this graph lacks. Partition it "
            "from the same graph.yaml, or list the IDs with --nodes."
        )
    return names.index(step.edge_set)


def _types_of_rows(manifest: Manifest, edge_set: int) -> list[int]:
    """The edge types of a table's rows, without the mirror images that `reverse` has added."""
    kinds = {index: kind for index, kind in enumerate(manifest.edge_types) if kind.edge_set == edge_set}
    mirrors = {f"rev_{kind.name}" for kind in kinds.values()}
    return [index for index, kind in kinds.items() if kind.reverse_of is None or kind.name not in mirrors]


def every_source(plan: RunPlan, client: GraphClient, alignment: Alignment) -> "pa.Table":
    """The queries of `--top-k` without --nodes: each node that an edge to predict can start from, in input order."""
    import pyarrow as pa

    from graphshard.trainer.overlay.graph import Overlay

    manifest = client.manifest
    ids_of_type: dict[int, pa.Array] = {}
    tables = []
    for edge_type in plan.edge_types:
        kind = plan.graph.edge_types[edge_type]
        if kind.src not in ids_of_type:
            node_type = alignment.stored_node_type[kind.src]
            ranges = [manifest.node_range(part, node_type) for part in range(len(manifest.parts))]
            nodes = np.concatenate([np.arange(span.start, span.stop) for span in ranges])
            in_order = nodes[np.argsort(client.fetch(key_table(manifest), nodes))]
            if isinstance(client, Overlay):
                in_order = np.append(in_order, client.new_nodes(node_type))
            ids_of_type[kind.src] = client.user_ids(node_type, in_order)
        ids = ids_of_type[kind.src]
        columns = {"src": ids, "type": pa.repeat(edge_type, len(ids))}
        if len(plan.edge_types) > 1:
            columns["relation"] = pa.repeat(kind.name, len(ids))
        tables.append(pa.table(columns))
    if len({ids.type for ids in ids_of_type.values()}) > 1:
        tables = [table.set_column(0, "src", table["src"].cast(pa.large_string())) for table in tables]
    queries = pa.concat_tables(tables)
    return queries.append_column("row", [np.arange(1, len(queries) + 1)])
