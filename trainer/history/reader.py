"""Gets a layout's figures from the hosts, and scales them for a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from graphshard.partition.store.manifest import MAX_TICKS, Clock, View
from graphshard.server.client import GraphClient
from graphshard.server.kernels.history import AGE, NO_PARTNERS, STATISTICS, HistoryQuery, Periods, without_events
from graphshard.server.kernels.timelines import Column, TimelineSpec
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.config.times import day_ticks, span_ticks
from graphshard.trainer.history.labels import EarlierLabels, absent_nodes
from graphshard.trainer.history.layout import LATEST, HistoryLayout, Relation
from graphshard.trainer.overlay.lookup import Grown, lookup_of
from graphshard.trainer.runtime.ranks import Ranks


@dataclass(frozen=True)
class History:
    """A layout on the job's own graph, which in `predict --graph` is not the one that the model was trained on.

    Attributes:
        labels: Those that the layout's `labelled_type` reads.
        scaled: Whether the figures are scaled for a model, or left exact.
    """

    layout: HistoryLayout
    client: GraphClient
    alignment: Alignment
    labels: EarlierLabels | None = None
    scaled: bool = True

    @property
    def clock(self) -> Clock:
        assert self.client.manifest.clock
        return self.client.manifest.clock

    @cached_property
    def windows(self) -> tuple[int, ...]:
        """In the ticks of the job's graph."""
        trained = self.layout.graph.clock
        assert trained
        ticks = [span_ticks(span, trained, "--history-windows") for span in self.layout.windows]
        return tuple(min(self.clock.convert(count, trained), MAX_TICKS) for count in ticks)

    @property
    def day(self) -> int:
        trained = self.layout.graph.clock
        assert trained
        return self.clock.convert(day_ticks(self.layout.windows, trained), trained)

    def spec(self, relation: Relation, view: View, weighted: bool) -> TimelineSpec:
        """The relation's timeline in the stored graph's numbers. It has no edge types if that graph lacks them."""
        manifest = self.client.manifest
        alignment = self.alignment
        types = np.flatnonzero(np.isin(alignment.model_edge_type, relation.edge_types))
        edge_positions = alignment.edge_columns.get(alignment.stored_edge_set.get(relation.edge_set, -1))
        source_positions = alignment.node_columns.get(alignment.stored_node_type[relation.src])
        return TimelineSpec(
            edge_types=tuple(types.tolist()),
            view=view if manifest.view_edges[view] < manifest.num_edges else View.ALL,
            weighted=weighted,
            day=self.day,
            edge_columns=_stored_columns(relation.edge_columns, edge_positions),
            source_columns=_stored_columns(relation.source_columns, source_positions),
        )


def _stored_columns(columns: dict[str, Column], positions: np.ndarray | None) -> tuple[Column, ...]:
    """`positions` has the stored place of each of the model's features, if the two differ."""
    if positions is None:
        return tuple(columns.values())
    return tuple(replace(column, position=int(positions[column.position])) for column in columns.values())


class HistoryReader:
    """Gives the figures over the edges of one view. Making it is a collective. Safe to use from several threads."""

    def __init__(self, history: History, view: View, weighted: bool, horizon: int, ranks: Ranks) -> None:
        """Have the timelines made that this job does not have yet. `horizon` is --window in ticks, or 0."""
        layout = history.layout
        stored_type = history.alignment.stored_node_type
        self.has_pairs = bool(layout.pair_relations)
        self._history = history
        self._client = history.client
        self._grown = history.client if isinstance(history.client, Grown) else None
        self._job = ranks.placement.job
        self._periods = Periods(LATEST, history.windows, horizon)
        self._labelled_type = None if layout.labelled_type is None else stored_type[layout.labelled_type]

        self._of_type: dict[int, list[TimelineSpec]] = {}
        if self._labelled_type is not None:
            self._of_type[self._labelled_type] = []
        for relation in layout.relations:
            self._of_type.setdefault(stored_type[relation.dst], []).append(history.spec(relation, view, weighted))
        self._names = {stored_type[index]: kind.name for index, kind in enumerate(layout.graph.node_types)}
        self._of_pairs = [
            (stored_type[relation.dst], replace(history.spec(relation, view, weighted), by_partner=True))
            for relation in layout.pair_relations
        ]
        of_nodes = [(node_type, spec) for node_type, specs in self._of_type.items() for spec in specs]
        lookup_of(self._client, ranks).prepare_timelines(self._job, [*of_nodes, *self._of_pairs])

    def of_nodes(self, nodes: np.ndarray, times: np.ndarray) -> dict[str, np.ndarray]:
        """For each node type that has figures: a row for each of its nodes among `nodes`, in order."""
        types = self._client.manifest.types_of(nodes)
        found = {}
        for node_type, specs in self._of_type.items():
            own = nodes[types == node_type]
            before = times[types == node_type]
            blocks = self._fetch(node_type, specs, own, before)
            if node_type == self._labelled_type:
                blocks.append(self._of_labels(node_type, own, before))
            found[self._names[node_type]] = self._joined(blocks)
        return found

    def of_pairs(self, src: np.ndarray, dst: np.ndarray, times: np.ndarray) -> np.ndarray:
        """A row for each pair. The layout must have figures for pairs."""
        ends = np.concatenate([dst, src])
        partners = np.concatenate([src, dst])
        before = np.tile(times, 2)
        types = self._client.manifest.types_of(ends)
        blocks = []
        for node_type, spec in self._of_pairs:
            fits = types == node_type
            both_ways = without_events(len(ends), spec.columns, self._periods)
            (both_ways[fits],) = self._fetch(node_type, [spec], ends[fits], before[fits], partners[fits])
            blocks += np.split(both_ways, 2)
        return self._joined(blocks)

    def pair_types(self) -> list[int]:
        """The stored edge types whose edges give a pair its history."""
        return [edge_type for _, spec in self._of_pairs for edge_type in spec.edge_types]

    def _of_labels(self, node_type: int, nodes: np.ndarray, before: np.ndarray) -> np.ndarray:
        """The exact figures of the nodes' earlier labels. A new node may have some, if the parts have lost it."""
        labels = self._history.labels
        assert labels
        if self._grown:
            given = nodes
            nodes = self._grown.stored_ids(given)
            is_new = nodes < 0
            if labels.absent and is_new.any():
                nodes[is_new] = absent_nodes(labels.absent, self._client.user_ids(node_type, given[is_new]))
        return labels.figures(nodes, before, self._periods)

    def _fetch(
        self,
        node_type: int,
        specs: Sequence[TimelineSpec],
        nodes: np.ndarray,
        before: np.ndarray,
        partners: np.ndarray = NO_PARTNERS,
    ) -> list[np.ndarray]:
        """The exact figures of each timeline, from one call to each host."""
        stored = [spec for spec in specs if spec.edge_types]
        names = tuple(spec.name for spec in stored)
        query = HistoryQuery(self._job, node_type, names, tuple(spec.columns for spec in stored), self._periods)
        side_by_side = self._client.history(nodes, before, query, partners)
        ends = np.cumsum([self._periods.width(spec.columns) for spec in stored], dtype=np.int64)
        pieces = iter(np.split(side_by_side, ends, axis=1))
        return [
            next(pieces) if spec.edge_types else without_events(len(nodes), spec.columns, self._periods)
            for spec in specs
        ]

    def _joined(self, blocks: list[np.ndarray]) -> np.ndarray:
        """The timelines' exact figures side by side: scaled, or else with their ages in the user's unit."""
        periods = len(self._periods)
        joined = []
        for block in blocks:
            values = block.reshape(len(block), periods, block.shape[1] // periods)
            if self._history.scaled:
                values = scaled(values, self._history.windows)
            else:
                values[:, :, AGE] /= 10**self._history.clock.decimals
            joined.append(values.reshape(block.shape))
        return np.concatenate(joined, axis=1)


def scaled(exact: np.ndarray, windows: Sequence[int]) -> np.ndarray:
    """Figures of shape (rows, periods, values) as float32 of about unit size. Those of an empty period are 0.

    An age becomes how recent the event is, on a logarithmic scale. That ends at twice the longest window, so a later
    forecast meets no age that training did not.
    """
    values = exact.astype(np.float32)
    youngest = min(windows) / 100
    oldest = 2 * max(windows)
    recency = np.log((oldest + youngest) / (values[:, :, AGE] + np.float32(youngest))).clip(min=0)
    values[:, :, :AGE] = np.log1p(values[:, :, :AGE]) / 2
    values[:, :, AGE] = recency / 4
    values[:, :, STATISTICS:] = np.arcsinh(values[:, :, STATISTICS:])
    return np.where(np.isnan(values), np.float32(0), values)
