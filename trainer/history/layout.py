"""`HistoryLayout`: which figures a model gets, and their names. It follows from the settings and the manifest alone.

A stored run's weights fit only the layout that it was trained with, so a change here or in columns.py needs a setting.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphshard.partition.store.manifest import Labels, Manifest
from graphshard.server.kernels.timelines import Column
from graphshard.trainer.config.choices import choose_fanouts
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.history.columns import label_columns, numeric_columns

LATEST = (1, 5, 20)  # the periods that are a number of events, and so need no scale of time
_MOST_RELATIONS = 16  # into one node type. Beyond it, those of one table and direction count as one


@dataclass(frozen=True)
class Figure:
    """One value of a history. `str` gives its name, such as "rates: mean of stars, last 30d"."""

    relation: str
    statistic: str  # "count", "active days", "age of first" or "mean"
    column: str | None  # of a mean
    period: str  # "latest 5", "last 30d" or "ever"

    def __str__(self) -> str:
        what = self.statistic if self.column is None else f"{self.statistic} of {self.column}"
        return f"{self.relation}: {what}, {self.period}"


@dataclass(frozen=True)
class Relation:
    """Edge types whose edges are one series of events at their destination. Numbers are those of the model's graph."""

    name: str
    edge_types: tuple[int, ...]
    src: int
    dst: int
    edge_set: int
    edge_columns: dict[str, Column]
    source_columns: dict[str, Column]

    @property
    def column_names(self) -> list[str]:
        return [*self.edge_columns, *self.source_columns]


@dataclass(frozen=True)
class HistoryLayout:
    """The figures of nodes and of pairs.

    Attributes:
        graph: The manifest of the graph that the model is trained on.
        windows: Spans of time, as the user writes them.
        relations: Those that give a node its figures, in their order.
        pair_relations: Each gives a pair two sets of figures: from its source to its destination, and back.
        labelled_type: The node type whose figures end with those of its earlier labels, if there is one.
    """

    graph: Manifest
    windows: tuple[str, ...]
    relations: tuple[Relation, ...]
    pair_relations: tuple[Relation, ...]
    labelled_type: int | None = None

    @property
    def labels(self) -> Labels:
        assert self.labelled_type is not None
        labels = self.graph.node_types[self.labelled_type].labels
        assert labels
        return labels

    def node_figures(self) -> dict[str, list[Figure]]:
        """By name, for each node type that has any."""
        found: dict[str, list[Figure]] = defaultdict(list)
        for relation in self.relations:
            found[self.graph.node_types[relation.dst].name] += self._figures(relation.name, relation.column_names)
        if self.labelled_type is not None:
            of_labels = self._figures("earlier labels", label_columns(self.labels))
            found[self.graph.node_types[self.labelled_type].name] += of_labels
        return dict(found)

    def pair_figures(self) -> list[Figure]:
        found = []
        for relation in self.pair_relations:
            found += self._figures(f"{relation.name} from src to dst", relation.column_names)
            found += self._figures(f"{relation.name} from dst to src", relation.column_names)
        return found

    def _figures(self, relation: str, columns: Sequence[str]) -> list[Figure]:
        """In the order that the servers give them."""
        periods = [*(f"latest {count}" for count in LATEST), *(f"last {span}" for span in self.windows), "ever"]
        found = []
        for period in periods:
            found += [Figure(relation, name, None, period) for name in ("count", "active days", "age of first")]
            found += [Figure(relation, "mean", column, period) for column in columns]
        return found


def history_layout(plan: RunPlan) -> HistoryLayout | None:
    """The figures of a run, or None without --history."""
    config = plan.config
    if not config.history:
        return None
    assert config.history_windows
    pair_types = plan.edge_types if plan.seeds_are_edges else ()
    layout = layout_for(plan.graph, config.history_windows, config.fanout, pair_types, plan.reads_edge_features)
    return replace(layout, labelled_type=plan.node_type) if config.label_window else layout


def history_widths(plan: RunPlan) -> dict[str, int]:
    """For each node type that has a history: how much wider that makes its inputs.

    With `--featureless degree`, the figures of a type without features take the place of its degree.
    """
    layout = history_layout(plan)
    if layout is None:
        return {}
    widths = {name: len(figures) for name, figures in layout.node_figures().items()}
    for kind in plan.graph.vertex_types:
        if kind.name in widths and not kind.features and plan.config.featureless == "degree":
            widths[kind.name] -= plan.config.hidden
    return widths


def pair_history_width(plan: RunPlan) -> int:
    """How many figures a pair has. 0 without --history, and for labels of nodes."""
    layout = history_layout(plan)
    return len(layout.pair_figures()) if layout else 0


def layout_for(
    graph: Manifest, windows: Sequence[str], fanout: Any, pair_types: Sequence[int] = (), edge_features: bool = True
) -> HistoryLayout:
    """The figures of every relation that has times, and for seed edges of `pair_types` those of their pairs."""
    relations = [_relation(graph, types, edge_features) for types in _grouped(graph, _timed_types(graph, fanout))]
    seed_ends = {frozenset(graph.end_types[index].tolist()) for index in pair_types}
    of_pairs = [
        replace(relation, source_columns={})
        for relation in relations
        if frozenset((relation.src, relation.dst)) in seed_ends and not _repeats_another(graph, relation, relations)
    ]
    return HistoryLayout(graph, tuple(windows), tuple(relations), tuple(of_pairs))


def _timed_types(graph: Manifest, fanout: Any) -> list[int]:
    """The edge types whose edges have times, but for those that a fan-out of 0 hides at every hop."""
    hops = choose_fanouts(graph, fanout)
    found = []
    for index, kind in enumerate(graph.edge_types):
        is_hidden = bool(hops) and not any(hop[index % len(hop)] for hop in hops)
        if (graph.edge_sets[kind.edge_set].timed or graph.node_types[kind.src].timed) and not is_hidden:
            found.append(index)
    return found


def _grouped(graph: Manifest, edge_types: list[int]) -> list[tuple[int, ...]]:
    """The edge types of each relation: one, unless its destination's type has too many."""
    types_into = defaultdict(list)
    for index in edge_types:
        types_into[graph.edge_types[index].dst].append(index)
    groups = defaultdict(list)
    for index in edge_types:
        kind = graph.edge_types[index]
        is_pooled = len(types_into[kind.dst]) > _MOST_RELATIONS
        groups[(kind.edge_set, kind.src, kind.dst, kind.reverse_of is None) if is_pooled else index].append(index)
    return [tuple(group) for group in groups.values()]


def _relation(graph: Manifest, edge_types: tuple[int, ...], edge_features: bool) -> Relation:
    kind = graph.edge_types[edge_types[0]]
    edge_set = graph.edge_sets[kind.edge_set]
    source = graph.node_types[kind.src]
    name = kind.name
    if len(edge_types) > 1:
        name = edge_set.name if kind.reverse_of is None else f"{edge_set.name} reversed"
    of_edges = numeric_columns(edge_set.features if edge_features else None)
    # A row that has a time is an event, such as an order. Other rows are reached by sampling.
    of_source = numeric_columns(source.features if source.timed else None, prefix=f"{source.name}.")
    return Relation(name, edge_types, kind.src, kind.dst, kind.edge_set, of_edges, of_source)


def _repeats_another(graph: Manifest, relation: Relation, relations: list[Relation]) -> bool:
    """Whether it is the reverse of one of `relations`, and so tells a pair nothing more."""
    forward = graph.edge_types[relation.edge_types[0]].reverse_of
    return any(forward in other.edge_types for other in relations)
