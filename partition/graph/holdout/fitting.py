"""Encodes tables' columns with encoders that have seen neither a held-out row nor the held-out period."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphshard.partition.encode.rows import with_first_rows
from graphshard.partition.encode.table_encoding import RowFacts, TableEncoding
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.store.manifest import ALWAYS, MAX_TICKS, Clock, Split
from graphshard.partition.tables.matrices import Matrix
from graphshard.partition.targets.time_splits import count_times, is_real, row_slices, time_at_rank
from graphshard.partition.work import Work

Rows = NodeSet | EdgeRows


@dataclass(frozen=True)
class Horizon:
    ticks: int
    is_guessed: bool  # no row is held out, so the training period may go on after it


def fitting_horizon(row_sets: list[Rows], clock: Clock, work: Work) -> Horizon:
    """The time from which encoders must see no row: when the first held-out period begins.

    If no row with a time is held out, the labels will come later, and their split is not known. Then the encoders get
    the earlier half of the rows. An exchange.
    """
    timed = [rows for rows in row_sets if rows.times]
    ends = [clock.held_out_from, *map(_end_of_training, timed)]
    group = work.group
    known_ends = [end for end in ends if end is not None]
    if known_ends:
        return Horizon(min(known_ends), is_guessed=False)

    def pieces() -> Iterator[np.ndarray]:
        for rows in timed:
            assert rows.times
            for piece in row_slices(len(rows)):
                yield rows.times.known[piece]

    horizon = time_at_rank(pieces, count_times(pieces, group) // 2, clock, group) + 1
    if horizon <= clock.latest:
        work.remarks.append(
            f"No row is held out, so encoders were fitted on the earlier half of the rows, before "
            f"{clock.format(horizon)}. To fit them on all that precedes validation, give --val-from."
        )
    return Horizon(horizon, is_guessed=True)


def _end_of_training(rows: Rows) -> int | None:
    """When the held-out rows begin or, if training rows lie among them, when those end. None if none is held out."""
    assert rows.times
    first_held_out = MAX_TICKS
    last_training = ALWAYS
    last_known = ALWAYS
    for piece in row_slices(len(rows)):
        split = rows.split[piece]
        own = rows.times.own[piece]
        is_training = (split == Split.TRAIN) & is_real(own)
        first_held_out = int(own[split >= Split.VAL].min(initial=first_held_out))
        last_training = int(own[is_training].max(initial=last_training))
        last_known = int(rows.times.known[piece][is_training].max(initial=last_known))
    group = rows.rows.group
    first_held_out = min(group.all_gather(first_held_out))
    last_training = max(group.all_gather(last_training))
    last_known = max(group.all_gather(last_known))
    if first_held_out == MAX_TICKS:
        return None
    return first_held_out if last_training < first_held_out else last_known + 1


class Fitter:
    """Encodes the tables of one graph. `horizon` is that of `fitting_horizon`, or None without times."""

    def __init__(self, clock: Clock | None, horizon: Horizon | None, text_model: str | None, work: Work) -> None:
        self._clock = clock
        self._horizon = horizon.ticks if horizon else None
        self._is_guessed = bool(horizon and horizon.is_guessed)
        self._text_model = text_model
        self._work = work

    def encode_nodes(self, nodes: NodeSet, encoding: TableEncoding) -> None:
        """Add the encoded columns to the features of `nodes`."""
        nodes.features = self._features(nodes, encoding, nodes.split < Split.VAL)

    def encode_edges(self, table: EdgeRows, encoding: TableEncoding, is_seen: np.ndarray | None) -> EdgeRows:
        """`table` with its encoded columns. `is_seen` marks the rows of the training view, if that is known yet."""
        may_fit = table.split < Split.VAL
        if is_seen is not None:
            may_fit &= is_seen
        elif table.hidden is not None:
            may_fit &= ~table.hidden
        return replace(table, features=self._features(table, encoding, may_fit))

    def _features(self, rows: Rows, encoding: TableEncoding, may_fit: np.ndarray) -> Matrix | None:
        if rows.times and self._horizon is not None:
            may_fit = may_fit & (rows.times.known < self._horizon)
        facts = RowFacts(
            fitted=may_fit,
            ticks=rows.times.own if rows.times else None,
            clock=self._clock,
            labels=rows.labels,
            is_training=rows.split == Split.TRAIN,
            horizon=self._horizon,
        )
        if rows.times and self._is_guessed:
            facts = with_first_rows(facts, rows.times.known, self._work.group)
        features = encoding.features(rows.features, self._work, facts, self._text_model)
        for table in encoding.tables:
            table.agree()
        if features:
            features.first_row = rows.rows.first
        return features
