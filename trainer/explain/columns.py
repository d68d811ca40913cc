"""Names each position of a model's inputs after the user's own tables and columns."""

from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from graphshard.partition.store.encoders import CODE_WIDTH, Encoder
from graphshard.partition.store.layout import layout_of
from graphshard.partition.store.manifest import Features, Manifest, NodeType
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.history.layout import Figure, HistoryLayout, Relation, history_layout

_WIDEST_SPLIT_VECTOR = 24  # the positions of a wider column, such as an embedding, mean nothing one by one
_EVENTS = "(number and times of rows)"


class Kind(Enum):
    """What an input says of its rows. The last two are no inputs, but are reported as if they were."""

    FEATURES = auto()
    LEARNED = auto()
    DEGREE = auto()
    HISTORY = auto()
    AGE = auto()
    STORED_HOP = auto()  # the neighbours' features, aggregated, for a user's model that asks for them so
    EDGE_FEATURES = auto()
    EDGE_AGE = auto()
    PAIR_HISTORY = auto()
    LINKS = auto()
    UNEXAMINED = auto()


FEATURE_KINDS = (Kind.FEATURES, Kind.EDGE_FEATURES)
EDGE_KINDS = (Kind.EDGE_FEATURES, Kind.EDGE_AGE)
AGE_KINDS = (Kind.AGE, Kind.EDGE_AGE)
SEED_KINDS = (Kind.PAIR_HISTORY, Kind.LINKS, Kind.UNEXAMINED)  # each has one row for a whole prediction
_SINGLE_COLUMNS = {
    Kind.LEARNED: "(learned vector)",
    Kind.DEGREE: "(degree)",
    Kind.LINKS: "(number of links)",
    Kind.UNEXAMINED: "(rows not examined)",
}


class Source(NamedTuple):
    """One kind of input, of one node type or edge table."""

    kind: Kind
    table: str
    edge_type: str = ""  # of a stored hop


@dataclass(frozen=True)
class Column:
    """What a reason names.

    Attributes:
        table: That of the rows which have it.
        name: The user's column, a figure of a history, or some words in brackets.
        span: Its positions in a stored row of features, or in a row of figures.
        encoder: How those stand for the user's value, if they are not that value itself.
        figure: The figure, if it is one.
        origin: For a figure or a stored hop, the table and column that it is computed from.
    """

    table: str
    name: str
    span: range = range(0)
    encoder: Encoder | None = None
    figure: Figure | None = None
    origin: tuple[str, str] | None = None


class Names:
    """The columns of each source, for one model on the job's `graph`."""

    def __init__(self, plan: RunPlan, graph: Manifest) -> None:
        self._plan = plan
        self._graph = graph
        self._history = history_layout(plan)
        self._columns: dict[Source, list[Column]] = {}

    def features(self, source: Source) -> Features | None:
        """The model's description of a source's stored features, if it is made of some."""
        graph = self._plan.graph
        if source.kind is Kind.FEATURES:
            return next(kind.features for kind in graph.node_types if kind.name == source.table)
        if source.kind is Kind.STORED_HOP:
            return self._neighbour_type(source).features
        if source.kind is Kind.EDGE_FEATURES:
            return next(edge_set.features for edge_set in graph.edge_sets if edge_set.name == source.table)
        return None

    def columns(self, source: Source) -> list[Column]:
        if source not in self._columns:
            self._columns[source] = self._find_columns(source)
        return self._columns[source]

    def column_of_positions(self, source: Source, width: int) -> np.ndarray:
        """For each of the `width` positions in a row as the model reads it, the index of its column."""
        columns = self.columns(source)
        features = self.features(source)
        if features is None:
            return np.arange(width) if len(columns) == width else np.zeros(width, np.int64)
        layout = layout_of(features)
        of_stored = np.repeat(np.arange(len(columns)), [len(column.span) for column in columns])
        of_codes = of_stored[[coded.span.start for coded in layout.coded]]
        return np.concatenate([of_stored[layout.plain], np.repeat(of_codes, CODE_WIDTH)])

    def families(self, source: Source) -> list[list[int]]:
        """The columns of a history that tell nearly the same: a relation's counts, its ages, or one column's means."""
        found = defaultdict(list)
        for index, column in enumerate(self.columns(source)):
            if column.figure:
                statistic = column.figure.statistic.replace("active days", "count")
                found[column.figure.relation, statistic, column.origin].append(index)
        return list(found.values())

    def _neighbour_type(self, source: Source) -> NodeType:
        graph = self._plan.graph
        return next(graph.node_types[kind.src] for kind in graph.edge_types if kind.name == source.edge_type)

    def _find_columns(self, source: Source) -> list[Column]:
        kind, table, _ = source
        features = self.features(source)
        if features and kind is Kind.STORED_HOP:
            neighbours = self._neighbour_type(source).name
            return [
                Column(
                    table, f"{source.edge_type}: {neighbours}.{each.name}", each.span, origin=(neighbours, each.name)
                )
                for each in _feature_columns(neighbours, features)
            ]
        if features:
            return _feature_columns(table, features)
        if kind in AGE_KINDS:
            owners = self._graph.node_types if kind is Kind.AGE else self._graph.edge_sets
            time_column = next(owner.time_column for owner in owners if owner.name == table)
            return [Column(table, f"{time_column} (age)".lstrip())]
        if kind in _SINGLE_COLUMNS:
            return [Column(table, _SINGLE_COLUMNS[kind])]
        assert self._history
        return _pair_columns(self._history) if kind is Kind.PAIR_HISTORY else _history_columns(self._history, table)


def seed_table(plan: RunPlan) -> str:
    """The name of the table whose rows the model predicts."""
    graph = plan.graph
    if not plan.seeds_are_edges:
        return graph.node_types[plan.node_type].name
    edge_sets = np.unique(graph.set_of_type[list(plan.edge_types)])
    return ", ".join(graph.edge_sets[index].name for index in edge_sets)


def _feature_columns(table: str, features: Features) -> list[Column]:
    """In the order of a stored row."""
    named = features.columns or [("feature", features.width)]
    columns = []
    start = 0
    for name, width in named[: len(named) - len(features.encoders)]:
        if width == 1 or (features.columns and width > _WIDEST_SPLIT_VECTOR):
            columns.append(Column(table, name, range(start, start + width)))
        else:
            columns += [Column(table, f"{name}[{i}]", range(start + i, start + i + 1)) for i in range(width)]
        start += width
    for encoder in features.encoders:
        columns.append(Column(table, encoder.column, range(start, start + encoder.width), encoder))
        start += encoder.width
    return columns


def _history_columns(layout: HistoryLayout, table: str) -> list[Column]:
    origins = {
        relation.name: _origins(layout.graph, relation)
        for relation in layout.relations
        if layout.graph.node_types[relation.dst].name == table
    }
    columns = []
    for position, figure in enumerate(layout.node_figures()[table]):
        if figure.relation in origins:
            origin = origins[figure.relation][figure.column]
        else:
            origin = _label_origin(layout, table, figure)
        columns.append(_figure_column(table, position, figure, origin))
    return columns


def _pair_columns(layout: HistoryLayout) -> list[Column]:
    columns: list[Column] = []
    for relation in layout.pair_relations:
        table = layout.graph.edge_sets[relation.edge_set].name
        origins = _origins(layout.graph, relation)
        for figure in replace(layout, pair_relations=(relation,)).pair_figures():
            columns.append(_figure_column(table, len(columns), figure, origins[figure.column]))
    return columns


def _figure_column(table: str, position: int, figure: Figure, origin: Column) -> Column:
    span = range(position, position + 1)
    return Column(table, str(figure), span, origin.encoder, figure, (origin.table, origin.name))


def _origins(graph: Manifest, relation: Relation) -> dict[str | None, Column]:
    """The user's column behind each `Figure.column` of a relation. It has an encoder if a mean is in its units."""
    edge_set = graph.edge_sets[relation.edge_set]
    source = graph.node_types[relation.src]
    found: dict[str | None, Column] = {None: Column(edge_set.name if edge_set.timed else source.name, _EVENTS)}
    for owner, averaged in ((edge_set, relation.edge_columns), (source, relation.source_columns)):
        columns = _feature_columns(owner.name, owner.features) if owner.features else []
        for name, read in averaged.items():
            column = next(column for column in columns if read.position in column.span)
            is_plain_value = name in (column.name, f"{owner.name}.{column.name}")
            found[name] = column if is_plain_value else replace(column, encoder=None)
    return found


def _label_origin(layout: HistoryLayout, table: str, figure: Figure) -> Column:
    labels = layout.labels
    column = Column(table, "(earlier labels)")
    if labels.kind != "regression" or figure.column is None:
        return column
    index = [str(name) for name in labels.names].index(figure.column)
    encoder = Encoder(column=figure.column, kind="number", mean=labels.mean[index], spread=labels.spread[index])
    return replace(column, encoder=encoder)
