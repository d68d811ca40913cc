"""Gives each table's features the type that they are stored in. For int8, that takes a scale for each column."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np

from graphshard.common.arrays import ArrayWriter
from graphshard.partition.config.options import AllOptions
from graphshard.partition.graph.adjacency import Adjacency
from graphshard.partition.graph.edges import EdgeRows, edge_keys, own_row_starts
from graphshard.partition.graph.holdout.fitting import fitting_horizon
from graphshard.partition.graph.like import Like
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.store.layout import layout_of
from graphshard.partition.store.manifest import Clock, EdgeSet, FeatureDtype, Features, NodeType, Split
from graphshard.partition.store.scales import HIGHEST_BYTE, LOWEST_BYTE, Scales
from graphshard.partition.tables.matrices import Matrix
from graphshard.partition.targets.label_rows import Chunks
from graphshard.partition.work import Work
from graphshard.partition.write.column_ranges import fit_scales, summarize

Rows = NodeSet | EdgeRows
_AS_IT_IS = (1.0, 0.0, 0.0, float(HIGHEST_BYTE))  # the scale of a code's digit
_DRIFT = 0.5  # in a table with times: the room for later values on each side, in widths of the earlier ones' range
_OFTEN = 0.01  # the share of rows from which clipping gets a remark


@dataclass(frozen=True)
class StoredRows:
    """The manifest's entry for a table's features, and this worker's rows in that form. They can be read once."""

    features: Features
    chunks: Chunks


class FeatureStorage:
    """Every method is an exchange. Scales are fitted on the same rows as encoders: on none that is held out.

    Attributes:
        fitted_before: In ticks, once a table with times has scales: they depend on no row from this time on.
    """

    def __init__(
        self,
        nodes: list[NodeSet],
        tables: list[EdgeRows],
        adjacency: Adjacency,
        clock: Clock | None,
        options: AllOptions,
        work: Work,
    ) -> None:
        self.fitted_before: int | None = None
        self._nodes = nodes
        self._tables = tables
        self._adjacency = adjacency
        self._clock = clock
        self._options = options
        self._like = Like(options.like).manifest
        self._work = work
        # Each is found once, if at all. `cached_property` would hold a lock of the whole class during the exchange.
        self._horizon = cache(self._find_horizon)
        self._in_training_view = cache(self._find_training_view)

    @contextmanager
    def of(self, rows: Rows) -> Iterator[StoredRows]:
        """The features of a node type or an edge table that has some. Read them inside the context."""
        matrix = rows.features
        assert matrix
        earlier = self._earlier(rows)
        dtype = self._dtype(earlier)
        features = Features(width=matrix.width, dtype=dtype, columns=matrix.columns, encoders=matrix.encoders)
        if dtype != "int8":
            yield StoredRows(features, matrix.chunks(dtype))
            return
        scales = _carried_scales(features, earlier)
        if not np.isnan(scales).all():
            self._note_carried(rows)
        scales[np.setdiff1d(np.arange(matrix.width), layout_of(features).plain)] = _AS_IT_IS
        is_new = np.isnan(scales[:, 0])
        if not is_new.any():
            with self._narrowed(rows.name, matrix, features, scales) as stored:
                yield stored
            return

        is_fitted = self._may_fit(rows)
        is_blank = any(encoder.blank_until is not None for encoder in matrix.encoders)
        if is_blank or not self._work.group.any(bool(is_fitted.any())):
            self._work.remarks.append(
                f"The features of {rows.name} stay float32: it has too few rows before the held-out ones to choose "
                "the scales of int8 from."
            )
            yield StoredRows(features.model_copy(update={"dtype": "float32"}), matrix.chunks("float32"))
            return
        with self._encoded_once(matrix) as matrix:
            summary = summarize(matrix.chunks("float32"), matrix.width, is_fitted, self._work.group)
            scales[is_new] = fit_scales(summary, _DRIFT if rows.times else 0)[is_new]
            if rows.times:
                self._note_fitted(self._horizon())
            with self._narrowed(rows.name, matrix, features, scales) as stored:
                yield stored

    def _earlier(self, rows: Rows) -> Features | None:
        """The features of the table of the same name in the --like graph."""
        if self._like is None:
            return None
        entries: Sequence[NodeType | EdgeSet]
        entries = self._like.node_types if isinstance(rows, NodeSet) else self._like.edge_sets
        return next((entry.features for entry in entries if entry.name == rows.name), None)

    def _dtype(self, earlier: Features | None) -> FeatureDtype:
        if earlier and not self._options.feature_dtype:
            return earlier.dtype
        return self._options.stored_dtype(self._like)

    def _may_fit(self, rows: Rows) -> np.ndarray:
        """For each own row, whether the scales may depend on it."""
        may_fit = rows.split < Split.VAL
        if rows.times:
            may_fit &= rows.times.known < self._horizon()
        if isinstance(rows, EdgeRows):
            may_fit &= self._in_training_view()[rows.name]
        return may_fit

    def _find_horizon(self) -> int:
        assert self._clock
        return fitting_horizon([*self._nodes, *self._tables], self._clock, self._work).ticks

    def _find_training_view(self) -> dict[str, np.ndarray]:
        """By edge table, whether training sees each own row."""
        is_seen = self._adjacency.rows_in_training_view(edge_keys(self._tables))
        by_table = np.split(is_seen, own_row_starts(self._tables)[1:-1])
        return {table.name: of_table for table, of_table in zip(self._tables, by_table, strict=True)}

    def _note_carried(self, rows: Rows) -> None:
        like = self._like
        if rows.times and self._clock and like and like.clock and like.fitted_before is not None:
            self._note_fitted(self._clock.convert(like.fitted_before, like.clock))

    def _note_fitted(self, before: int) -> None:
        self.fitted_before = before if self.fitted_before is None else max(before, self.fitted_before)

    @contextmanager
    def _encoded_once(self, matrix: Matrix) -> Iterator[Matrix]:
        """`matrix`, for reading twice. Encoded rows wait in a scratch file, since a text model takes hours."""
        if not matrix.encoders:
            yield matrix
            return
        path = self._work.scratch / "encoded-rows.npy"
        writer = ArrayWriter(path, np.float32, (matrix.width,))
        no_rows = (0, np.empty((0, matrix.width), np.float32))
        for _, rows in self._work.group.in_step(matrix.chunks("float32"), no_rows):
            writer.append(rows)
        yield Matrix(writer.finish(), matrix.origin, matrix.columns, matrix.encoders)
        path.unlink()

    @contextmanager
    def _narrowed(self, name: str, matrix: Matrix, features: Features, scales: np.ndarray) -> Iterator[StoredRows]:
        """The rows as int8. Afterwards, a remark names the columns of which many values did not fit."""
        features = features.model_copy(update={"scales": list(map(tuple, scales.tolist()))})
        in_use = Scales.of(features)
        assert in_use
        clipped = np.zeros(matrix.width, np.int64)
        row_count = 0

        def chunks() -> Chunks:
            nonlocal clipped, row_count
            for start, values in matrix.chunks("float32"):
                levels = in_use.levels(values)
                fitting = levels.clip(LOWEST_BYTE, HIGHEST_BYTE)
                clipped += np.count_nonzero(levels != fitting, axis=0)
                row_count += len(values)
                yield start, fitting.astype(np.int8)

        yield StoredRows(features, chunks())
        group = self._work.group
        shares = group.all_reduce(clipped) / max(group.sum(row_count), 1)
        if shares.max() >= _OFTEN:
            self._work.remarks.append(_remark_on_clipping(name, features, shares))


def _carried_scales(features: Features, earlier: Features | None) -> np.ndarray:
    """A row of `Features.scales` for each position: that of the same column in `earlier`, or else NaN."""
    scales = np.full((features.width, 4), np.nan)
    if earlier is None or not earlier.scales:
        return scales
    earlier_scales = np.array(earlier.scales)
    if not (features.columns and earlier.columns):  # a model matches such features by position too
        return earlier_scales if earlier.width == features.width else scales
    exact = _spans(earlier)
    ignoring_case = {name.casefold(): span for name, span in exact.items()}
    for name, span in _spans(features).items():
        earlier_span = exact.get(name, ignoring_case.get(name.casefold(), ()))
        if len(earlier_span) == len(span):
            scales[span] = earlier_scales[earlier_span]
    return scales


def _spans(features: Features) -> dict[str, range]:
    """The positions of each named column."""
    spans = {}
    start = 0
    for name, width in features.columns:
        spans[name] = range(start, start + width)
        start += width
    return spans


def _remark_on_clipping(table: str, features: Features, shares: np.ndarray) -> str:
    """`shares` has the share of each position's values that were clipped."""
    worst = int(shares.argmax())
    names = [repr(name) for name, span in _spans(features).items() if worst in span]
    column = names[0] if names else f"{worst} (counted from 0)"
    return (
        f"int8 clips {shares[worst]:.1%} of the values in column {column} of {table}, which lie far outside the range "
        f"of its other or earlier rows. {np.count_nonzero(shares >= _OFTEN):,} column(s) lose {_OFTEN:.0%} or more. "
        "To keep such values, use --feature-dtype float32."
    )
