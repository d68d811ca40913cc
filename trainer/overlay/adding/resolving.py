"""Resolves the keys of new rows against a graph and each other. The result is ready to add, and nothing has changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.store.manifest import ALWAYS, NEVER
from graphshard.partition.store.new_rows import NewRows, features_at, latest_time
from graphshard.trainer.config.settings import Unknown
from graphshard.trainer.overlay.adding.draft import Draft
from graphshard.trainer.overlay.adding.edges import directed, ends_of, find_repeats, select
from graphshard.trainer.overlay.adding.times import Keys, inherit_times
from graphshard.trainer.overlay.graph import Overlay
from graphshard.trainer.overlay.records import Addition, Edges


@dataclass(frozen=True)
class Rules:
    """What becomes of rows that do not fit the graph.

    Attributes:
        unknown: For an edge's end that is no node: refuse the rows, leave that one out, or make a blank node.
        refuses_dangling: Whether a foreign key that points at nothing is refused too, and does not just give no edge.
        skips_stored_edges: Whether a row is left out if the graph has an equal edge. An undirected one always is.
    """

    unknown: Unknown = "error"
    refuses_dangling: bool = False
    skips_stored_edges: bool = False


def resolve(graph: Overlay, tables: Sequence[NewRows], rules: Rules, scope: int = 0) -> Addition:
    """What `tables` add to a scope of the graph. In a job, it is a collective."""
    return _Resolver(graph, rules, scope).run(tables)


def blank_nodes(graph: Overlay, node_type: int, ids: pa.Array, scope: int = 0) -> tuple[Addition, np.ndarray]:
    """What adds a node with empty cells and no edges for each distinct ID, and the node that each ID will be."""
    if node_type == graph.manifest.graph_type:
        raise InputError(
            f"There is no graph {ids[0].as_py()!r}, and a small graph is nothing without its nodes. Give them as new "
            "rows, or skip unknown IDs."
        )
    draft = Draft(graph, scope)
    nodes = draft.add_blank(node_type, ids)
    return Addition(scope, draft.finish()), nodes


class _Resolver:
    def __init__(self, graph: Overlay, rules: Rules, scope: int) -> None:
        self._manifest = graph.manifest
        self._rules = rules
        self._draft = Draft(graph, scope)
        self._addition = Addition(scope)
        self._keys: list[Keys] = []
        self._rows: list[tuple[Edges, int | None]] = []  # each with the position of its table, unless it is of keys

    def run(self, tables: Sequence[NewRows]) -> Addition:
        draft = self._draft
        addition = self._addition
        addition.lines = [rows.numbers("line") for rows in tables]
        types = len(self._manifest.node_types)
        of_nodes = [(rows, draft.add(rows)) for rows in tables if rows.index < types]
        for rows, nodes in of_nodes:
            self._link(rows, nodes)
            if rows.has("graph"):
                self._join_graphs(rows, nodes)
        for position, rows in enumerate(tables):
            if rows.index >= types:
                self._join(rows, position)

        inherit_times(draft, self._keys)
        addition.nodes = draft.finish()
        for edges, table in self._rows:
            if table is not None:
                edges = self._without_repeats(edges, table)
            addition.edges.append(directed(draft, edges))
        addition.latest = latest_time(tables)
        for rows in tables:
            self._remark_on_unknown_times(rows)
        return addition

    def _find(self, node_type: int, ids: pa.Array, may_be_new: np.ndarray | bool = True) -> np.ndarray:
        """The node of each ID, or -1. A type without a table gains those that it lacks, as it does in `partition`."""
        nodes = self._draft.find(node_type, ids)
        is_implicit = not (self._manifest.inputs[node_type].has_file or self._manifest.node_types[node_type].features)
        lacking = (nodes < 0) & may_be_new
        if lacking.any() and (is_implicit or self._rules.unknown == "new"):
            nodes[lacking] = self._draft.add_blank(node_type, ids.filter(lacking))
        return nodes

    def _link(self, rows: NewRows, nodes: np.ndarray) -> None:
        """Resolve the foreign keys of a node table."""
        manifest = self._manifest
        names = [kind.name for kind in manifest.node_types]
        # The edge sets of keys follow those of tables, in the order of the node types.
        first_set = len(manifest.inputs) - len(names) + sum(len(roles.links) for roles in manifest.inputs[: rows.index])
        for number, (column, target) in enumerate(manifest.inputs[rows.index].links.items()):
            cells = rows.text(f"key {number}")
            given = np.flatnonzero(cells.is_valid())
            is_doubtful = rows.numbers(f"doubtful {number}")[given]
            parents = self._find(names.index(target), cells.drop_null(), ~is_doubtful)
            is_key = (parents >= 0) | ~is_doubtful
            self._keys.append(Keys(names.index(target), nodes[given[is_key]], parents[is_key]))

            dangling = given[(parents < 0) & is_key]
            if len(dangling):
                self._review_dangling(rows, dangling, f"{column} {cells[dangling[0]].as_py()!r} is no {target}")
            children = nodes[given[parents >= 0]]
            types = np.full(len(children), np.argmax(manifest.set_of_type == first_set + number))
            always = np.full(len(children), ALWAYS)
            weights = np.ones(len(children), np.float32)
            edges = Edges(first_set + number, children, parents[parents >= 0], types, always, always, weights, None)
            self._rows.append((edges, None))

    def _review_dangling(self, rows: NewRows, dangling: np.ndarray, problem: str) -> None:
        found = f"{rows.place(dangling[0])}: {problem} ({len(dangling):,} such row(s))"
        if self._rules.refuses_dangling and self._rules.unknown == "error":
            raise InputError(
                f"{found}, and a row that came later would not be linked. Give that row first, or with these. Or set "
                '`unknown` to "skip" for no edge, or to "new" for a node with empty cells.'
            )
        self._addition.remarks.append(f"{found}. Such a key gives no edge.")

    def _join_graphs(self, rows: NewRows, nodes: np.ndarray) -> None:
        """Put the rows of a node table in their small graphs, which must be new too."""
        graph_type = self._manifest.graph_type
        assert graph_type is not None
        ids = rows.text("graph")
        graphs = self._draft.find(graph_type, ids)
        for row in np.flatnonzero((graphs >= 0) & (graphs < self._draft.first))[:1]:
            raise InputError(
                f"{rows.place(row)}: graph {ids[row].as_py()!r} is there already, and a small graph comes whole. Give "
                "all its rows under a new ID."
            )
        if (graphs < 0).any():
            graphs[graphs < 0] = self._draft.add_blank(graph_type, ids.filter(graphs < 0))
        self._addition.members.append((nodes, graphs))

    def _join(self, rows: NewRows, position: int) -> None:
        """Resolve the ends of an edge table."""
        manifest = self._manifest
        edge_set = rows.index - len(manifest.node_types)
        end_types = ends_of(manifest, edge_set)
        ends = np.stack([self._find(kind, rows.text(end)) for kind, end in zip(end_types, ("src", "dst"), strict=True)])
        is_whole = (ends[0] >= 0) & (ends[1] >= 0)
        if not is_whole.all():
            self._review_lacking_ends(rows, ends, end_types)
            rows = rows.select(is_whole)
            ends = ends[:, is_whole]
            self._addition.lines[position] = rows.numbers("line")
        if manifest.graph_type is not None:
            self._require_inner_edges(rows, ends)
        for side in manifest.inputs[rows.index].key_ends:
            self._keys.append(Keys(end_types[1 - side], ends[side], ends[1 - side]))

        own = rows.numbers("own")
        weights = rows.numbers("weight") if rows.has("weight") else np.ones(len(rows), np.float32)
        features = manifest.edge_sets[edge_set].features
        values = features_at(rows, features, own, manifest.clock) if features else None
        edges = Edges(edge_set, ends[0], ends[1], rows.numbers("type"), rows.numbers("known"), own, weights, values)
        self._rows.append((edges, position))

    def _review_lacking_ends(self, rows: NewRows, ends: np.ndarray, end_types: list[int]) -> None:
        lacking = np.flatnonzero((ends < 0).any(axis=0))
        side = int(ends[0, lacking[0]] >= 0)
        name = self._manifest.node_types[end_types[side]].name
        value = rows.text(("src", "dst")[side])[lacking[0]].as_py()
        found = f"{rows.place(lacking[0])}: the graph has no {name} {value!r} ({len(lacking):,} such row(s))"
        if self._rules.unknown == "error":
            raise InputError(
                f"{found}. Give it as a new row of {name}. Or leave such edges out with --unknown skip, or make a node "
                "with empty cells with --unknown new (in Python, `unknown`)."
            )
        self._addition.remarks.append(f"{found}. Skipped those edges.")

    def _require_inner_edges(self, rows: NewRows, ends: np.ndarray) -> None:
        first = self._draft.first
        graph_of = np.full(len(self._draft.types) + 1, -1)  # the last stands for any node that was there before
        for nodes, graphs in self._addition.members:
            graph_of[nodes - first] = graphs
        src, dst = graph_of[np.where(ends >= first, ends - first, -1)]
        for row in np.flatnonzero((src != dst) | (src < 0))[:1]:
            raise InputError(
                f"{rows.place(row)}: the edge does not join two new nodes of one graph. A small graph comes whole: "
                "give its nodes with its edges."
            )

    def _without_repeats(self, edges: Edges, position: int) -> Edges:
        is_undirected = self._manifest.edge_sets[edges.edge_set].undirected
        if not (is_undirected or self._rules.skips_stored_edges):
            return edges
        is_stored, is_repeat = find_repeats(self._draft, edges)
        is_kept = ~is_repeat if is_undirected else ~is_stored
        self._addition.lines[position] = self._addition.lines[position][is_kept]
        return select(edges, is_kept)

    def _remark_on_unknown_times(self, rows: NewRows) -> None:
        undated = np.flatnonzero(rows.numbers("known") == NEVER)
        if len(undated):
            self._addition.remarks.append(
                f"{rows.place(undated[0])} has no time ({len(undated):,} such row(s)). No seed with a time sees them."
            )
