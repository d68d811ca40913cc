"""Says what each reason is, in the user's own names, IDs and values."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from torch import Tensor

from graphshard.partition.store.layout import layout_of
from graphshard.server.tables import edge_features_table, edge_time_table
from graphshard.trainer.config.times import span_ticks
from graphshard.trainer.explain.columns import (
    AGE_KINDS,
    EDGE_KINDS,
    FEATURE_KINDS,
    SEED_KINDS,
    Column,
    Kind,
    Names,
    Source,
)
from graphshard.trainer.explain.ranking import NO_ROW, Cells, Reasons
from graphshard.trainer.explain.values import TEXT, duration_text, feature_text, figure_text, joined, number_text
from graphshard.trainer.loaders.assembler import Assembler, Needs
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.tasks.task import Task

_DIGITS = 6  # that a value keeps in float32
_ROUGH_DIGITS = 3  # in narrower types, and of a typical value


class Citations:
    """`typical` gives a source's typical row as the model reads it, if there is one."""

    def __init__(self, task: Task, names: Names, typical: Callable[[Source], Tensor | None]) -> None:
        self._plan = task.plan
        self._client = task.client
        self._manifest = task.client.manifest
        self._alignment = task.alignment
        self._names = names
        self._typical = typical
        self._stored = Assembler(task.features, Needs(node_codes=True, edge_codes=True, alignment=task.alignment))

    def of(self, reasons: Reasons, sources: Sequence[Cells]) -> dict[str, pa.Array]:
        """The `table`, `column`, `row`, `value` and `typical` of each reason."""
        pieces = []
        order = []
        for index in np.unique(reasons.sources).tolist():
            own = np.flatnonzero(reasons.sources == index)
            own = own[np.argsort(reasons.columns[own], kind="stable")]
            pieces.append(self._of_source(sources[index], reasons.columns[own], reasons.rows[own]))
            order.append(own)
        table = pa.concat_tables(pieces).take(np.argsort(np.concatenate(order)))
        return {name: table[name].combine_chunks() for name in table.column_names}

    def _of_source(self, cells: Cells, columns: np.ndarray, rows: np.ndarray) -> pa.Table:
        """`columns` are sorted."""
        source = cells.source
        is_of_several = rows == NO_ROW
        rows = np.where(is_of_several, 0, rows)
        shown = self._stored_rows(source, cells.rows[rows]) if source.kind in FEATURE_KINDS else cells.values[rows]
        typical_row = self._typical_row(source)
        features = self._names.features(source)
        digits = _DIGITS if features and features.dtype == "float32" else _ROUGH_DIGITS

        all_columns = self._names.columns(source)
        used, starts, column_of_reason = np.unique(columns, return_index=True, return_inverse=True)
        cited = [all_columns[index] for index in used]
        values = [
            self._text(source, column, some, digits)
            for column, some in zip(cited, np.split(shown, starts[1:]), strict=True)
        ]
        typical = pa.nulls(len(cited), TEXT)
        if typical_row is not None:
            typical = pa.concat_arrays([self._typical_text(source, column, typical_row) for column in cited])

        single_rows = pa.array(np.arange(len(rows)), mask=is_of_several)
        return pa.table(
            {
                "table": pa.array([column.table for column in cited], TEXT).take(column_of_reason),
                "column": pa.array([column.name for column in cited], TEXT).take(column_of_reason),
                "row": self._row_names(source, cells.rows[rows]).take(single_rows),
                "value": pa.concat_arrays(values).take(single_rows),
                "typical": typical.take(column_of_reason),
            }
        )

    def _typical_text(self, source: Source, column: Column, row: np.ndarray) -> pa.Array:
        if column.figure and column.figure.statistic == "age of first":
            return pa.nulls(1, TEXT)  # empty periods are in its mean, which so is no age
        return self._text(source, column, row, _ROUGH_DIGITS)

    def _text(self, source: Source, column: Column, rows: np.ndarray, digits: int) -> pa.Array:
        if source.kind in FEATURE_KINDS:
            return feature_text(column, rows, digits)
        if source.kind in AGE_KINDS:
            assert self._manifest.clock
            return duration_text(np.exp(rows[:, 0].astype(np.float64)), self._manifest.clock)
        if source.kind is Kind.LINKS and not np.isnan(rows).any():
            return number_text(rows[:, 0].astype(np.float64).round(1), 12)
        if column.figure is None:
            return pa.nulls(len(rows), TEXT)
        clock = self._plan.graph.clock
        assert clock and self._plan.config.history_windows
        windows = [span_ticks(span, clock, "--history-windows") for span in self._plan.config.history_windows]
        count = replace(column.figure, statistic="count", column=None)
        count_at = next(other.span.start for other in self._names.columns(source) if other.figure == count)
        return figure_text(column, rows, count_at, windows, clock)

    def _stored_rows(self, source: Source, rows: np.ndarray) -> np.ndarray:
        """Features as the parts have them, since a model's inputs may be normalised, and have vectors for codes."""
        if source.kind is Kind.FEATURES:
            table = self._stored.stored_features[self._node_type(source)]
            ids = rows
        else:
            edge_set = [each.name for each in self._plan.graph.edge_sets].index(source.table)
            table = edge_features_table(self._manifest, self._alignment.stored_edge_set[edge_set])
            ids = np.ascontiguousarray(rows[:, 0])
        return self._stored.rows(table, ids, BatchCost()).cpu().numpy()

    def _typical_row(self, source: Source) -> np.ndarray | None:
        """A matrix of one row, laid out as those that `_text` takes."""
        typical = self._typical(source)
        if typical is None or (source.kind is Kind.FEATURES and self._plan.config.normalize_features):
            return None
        row = typical.cpu().numpy()[None]
        features = self._names.features(source)
        if features is None:
            return row
        plain = layout_of(features).plain
        stored = np.zeros((1, features.width))
        stored[:, plain] = row[:, : len(plain)]
        return stored

    def _row_names(self, source: Source, rows: np.ndarray) -> pa.Array:
        """A node's ID. An edge has none, so its ends and any time stand in."""
        if source.kind in SEED_KINDS:
            return pa.nulls(len(rows), TEXT)
        if source.kind not in EDGE_KINDS:
            return self._ids(rows)
        edges, src, dst = np.ascontiguousarray(rows.T)
        ends = joined(self._ids(src), " -> ", self._ids(dst))
        clock = self._manifest.clock
        is_timed = any(edge_set.timed and edge_set.name == source.table for edge_set in self._manifest.edge_sets)
        if not (clock and is_timed and self._plan.is_timed):
            return ends
        ticks = self._client.fetch(edge_time_table(self._manifest), edges)
        times, time_of_edge = np.unique(ticks, return_inverse=True)
        return joined(ends, " at ", pa.array(map(clock.format, times), TEXT).take(time_of_edge))

    def _ids(self, nodes: np.ndarray) -> pa.Array:
        """The user's IDs of nodes that are all of one type, as text."""
        node_type = int(self._manifest.types_of(nodes[:1])[0])
        return self._client.user_ids(node_type, nodes).cast(TEXT)

    def _node_type(self, source: Source) -> int:
        return [kind.name for kind in self._manifest.node_types].index(source.table)
