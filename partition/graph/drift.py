"""`--like`: finds the columns whose distribution has moved most since the earlier graph's encoders were fitted.

The measure is the total variation distance: the share of a column's cells that would have to change bins to give the
earlier distribution. It is taken on evenly spaced rows, which are the same on any number of hosts.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from graphshard.partition.encode.scalars import read_cells
from graphshard.partition.encode.statistics import Histogram
from graphshard.partition.encode.terms import MOST_VALUES, read_terms
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.store.encoders import Encoder, Profile
from graphshard.partition.store.manifest import NEVER, Clock, Manifest, Split
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.cells import MAYBE_NULL_WORDS
from graphshard.partition.workers.group import Group

Rows = NodeSet | EdgeRows

_MOST_CELLS = 2_000_000  # of one table's sample
_MOST_ROWS = 20_000
_LEAST_ROWS = 30
_LEAST_DISTANCE = 0.1
_MOST_PLAIN_COLUMNS = 256
_SHOWN = 5


@dataclass(frozen=True)
class _Move:
    column: str  # as TABLE.COLUMN
    distance: float
    chance: float  # a distance that samples of these sizes would hardly reach if nothing had moved
    words: str  # the main change


class Drift:
    """Compares a graph's columns with those of the --like graph, if there is one. Its methods are exchanges.

    Attributes:
        profiles: For the manifest: of each plain `features` column, the earlier graph's profile, or else that of its
            rows that are not held out. An encoder has the profile of its own column.
    """

    def __init__(self, row_sets: Sequence[Rows], earlier: Manifest | None, clock: Clock | None, group: Group) -> None:
        """`row_sets` are split, and not yet encoded."""
        self.profiles: dict[str, Profile] = {}
        self._earlier = earlier
        self._group = group
        self._moves: list[_Move] = []
        self._since = None
        if clock and earlier and earlier.clock:
            self._since = clock.convert(earlier.clock.latest, earlier.clock)
        for rows in filter(_plain_columns, row_sets):
            self._add_plain(rows)

    def remarks(self, row_sets: Sequence[Rows], tables: Sequence[Sequence[Table]]) -> list[str]:
        """A remark on the columns that have moved most, once `row_sets` are encoded. `tables` has the files of each."""
        if self._earlier is None:
            return []
        moves = list(self._moves)
        for rows, files in zip(row_sets, tables, strict=True):
            if rows.features and rows.features.encoders and rows.rows.total >= _LEAST_ROWS:
                moves += _moves_of_encoded(rows, files, self._rows_to_compare(rows), self._group)
        return _report(moves)

    def _add_plain(self, rows: Rows) -> None:
        earlier = self._earlier.profiles if self._earlier else {}
        seen = _sample(rows, rows.split < Split.VAL, self._group)
        for name, values in _plain_values(rows, seen, self._group).items():
            self.profiles[name] = earlier.get(name) or _profile(values)
        if not earlier or rows.rows.total < _LEAST_ROWS:
            return
        for name, values in _plain_values(rows, self._rows_to_compare(rows), self._group).items():
            if name in earlier:
                self._moves.append(_move_of_numbers(name, earlier[name], values))

    def _rows_to_compare(self, rows: Rows) -> np.ndarray:
        """A sample of the rows from after the earlier graph, which older ones would drown. If they are few, of all."""
        if rows.times and self._since is not None:
            is_new = (rows.times.own > self._since) & (rows.times.own != NEVER)
            if rows.rows.count(is_new) >= _LEAST_ROWS:
                return _sample(rows, is_new, self._group)
        return _sample(rows, np.ones(len(rows), np.bool_), self._group)


def _report(moves: list[_Move]) -> list[str]:
    if not moves:
        return []
    moved = [move for move in moves if move.distance > max(_LEAST_DISTANCE, move.chance)]
    if not moved:
        return [f"None of the {len(moves):,} column(s) that were compared with the --like graph has moved much."]
    moved.sort(key=lambda move: -move.distance)
    lines = [f"  {move.column}: {move.distance:.0%} ({move.words})" for move in moved[:_SHOWN]]
    heading = (
        f"The distribution of {len(moved):,} of {len(moves):,} column(s) has moved since the --like graph. These have "
        "moved most, each with the share of its cells that differ:"
    )
    return ["\n".join([heading, *lines])]


def _sample(rows: Rows, is_eligible: np.ndarray, group: Group) -> np.ndarray:
    """The positions among this worker's rows of its share of an even sample of all workers' eligible ones."""
    assert rows.features
    counts = group.all_gather(int(np.count_nonzero(is_eligible)))
    most = min(_MOST_ROWS, _MOST_CELLS // max(len(rows.features.columns), 1))
    stride = sum(counts) // most + 1
    passed = sum(counts[: group.rank])
    positions = [np.zeros(0, np.int64)]
    for piece in rows.rows.slices():
        eligible = piece.start + np.flatnonzero(is_eligible[piece])
        positions.append(eligible[-passed % stride :: stride])
        passed += len(eligible)
    return np.concatenate(positions)


def _plain_columns(rows: Rows) -> dict[str, int]:
    """The position of each `features` column that holds single numbers, by TABLE.COLUMN."""
    matrix = rows.features
    if matrix is None or matrix.width > _MOST_PLAIN_COLUMNS:
        return {}
    positions = {}
    start = 0
    for name, width in matrix.columns:
        if width == 1:
            positions[f"{rows.name}.{name}"] = start
        start += width
    return positions


def _plain_values(rows: Rows, positions: np.ndarray, group: Group) -> dict[str, np.ndarray]:
    """The values of all workers' sampled rows in each of `_plain_columns`."""
    assert rows.features
    columns = _plain_columns(rows)
    pieces = [np.zeros((0, len(columns)))]
    for start, values in rows.features.chunks("float32"):
        first, end = np.searchsorted(positions, [start, start + len(values)])
        pieces.append(values[np.ix_(positions[first:end] - start, list(columns.values()))])
    sample = np.concatenate(group.all_gather(np.concatenate(pieces)))
    return dict(zip(columns, sample.T, strict=True))


def _profile(values: np.ndarray) -> Profile:
    histogram = Histogram()
    histogram.add(values)
    return histogram.profile(float(values.max(initial=-np.inf)), _mean(values), missing=0)


def _moves_of_encoded(rows: Rows, tables: Sequence[Table], positions: np.ndarray, group: Group) -> list[_Move]:
    assert rows.features
    encoders = [encoder for encoder in rows.features.encoders if encoder.kind != "text"]
    if not encoders:
        return []
    pieces: list[list[np.ndarray]] = [[np.zeros(0)] for _ in encoders]
    for chunk in _sampled_chunks(tables, [encoder.column for encoder in encoders], positions):
        for encoder, of_column in zip(encoders, pieces, strict=True):
            of_column.append(_term_bins(chunk, encoder) if encoder.kind in MOST_VALUES else _values(chunk, encoder))
    everyone = group.all_gather([np.concatenate(of_column) for of_column in pieces])
    samples = map(np.concatenate, zip(*everyone, strict=True))
    moves = (_move(f"{rows.name}.{each.column}", each, sample) for each, sample in zip(encoders, samples, strict=True))
    return [move for move in moves if move]


def _sampled_chunks(tables: Sequence[Table], names: list[str], positions: np.ndarray) -> Iterator[Chunk]:
    start = 0
    for table in tables:
        for chunk in table.own_chunks(names):
            first, end = np.searchsorted(positions, [start, start + len(chunk)])
            is_sampled = np.zeros(len(chunk), np.bool_)
            is_sampled[positions[first:end] - start] = True
            if end > first:
                yield chunk.select(is_sampled)
            start += len(chunk)


def _values(chunk: Chunk, encoder: Encoder) -> np.ndarray:
    """Each row's number, boolean or date, with NaN if it has none."""
    values = read_cells(chunk, encoder).values
    return np.where(np.isfinite(values), values, np.nan)


def _term_bins(chunk: Chunk, encoder: Encoder) -> np.ndarray:
    """The bin in the encoder's `Profile` of each category or tag, and the last for each row that has none."""
    terms = read_terms(chunk, encoder)
    terms = terms.select(~terms.are_among(MAYBE_NULL_WORDS))
    coded = len(encoder.values)
    slots = terms.slots(encoder.values + encoder.coded_values)
    bins = np.where(slots == coded + len(encoder.coded_values), coded + 1, np.minimum(slots, coded))
    return np.append(bins, np.full(len(chunk) - len(np.unique(terms.rows)), coded + 2))


def _move(column: str, encoder: Encoder, sample: np.ndarray) -> _Move | None:
    """How far `sample`, from `_values` or `_term_bins`, is from what the encoder was fitted on, if that is known."""
    if encoder.kind in MOST_VALUES:
        counts = np.bincount(sample.astype(np.int64), minlength=len(encoder.values) + 3)
        return _move_of_terms(column, encoder, counts)
    if encoder.profile:
        return _move_of_numbers(column, encoder.profile, sample)
    return _move_of_moments(column, encoder, sample)


def _move_of_numbers(column: str, profile: Profile, values: np.ndarray) -> _Move:
    """Dates move as time goes on, so their profile has only the share that is missing."""
    filled = values[~np.isnan(values)]
    bins = np.searchsorted(profile.bounds, filled, side="right")
    counts = np.append(np.bincount(bins, minlength=len(profile.bounds) + 1), len(values) - len(filled))
    then = _shares(profile.counts)
    now = _shares(counts)
    distance = float(abs(now - then).sum() / 2)
    words = f"mean {profile.mean:.4g}, now {_mean(filled):.4g}"
    if not profile.bounds or 2 * abs(now[-1] - then[-1]) > distance:
        words = f"missing {then[-1]:.0%}, now {now[-1]:.0%}"
    return _Move(column, distance, _chance(profile.counts, counts), words)


def _move_of_terms(column: str, encoder: Encoder, counts: np.ndarray) -> _Move | None:
    now = _shares(counts)
    if encoder.profile is None:  # of an earlier format, which lists the values but not their counts
        lists_all = len(encoder.values) < MOST_VALUES[encoder.kind] and not encoder.coded_values
        return _Move(column, float(now[-2]), 0, f"new or rare values {now[-2]:.0%}") if lists_all else None
    then = _shares(encoder.profile.counts)
    names = [*(repr(value[:30]) for value in encoder.values), "less common values", "new or rare values", "missing"]
    most = int(np.argmax(now - then))
    words = f"{names[most]} {then[most]:.0%}, now {now[most]:.0%}"
    return _Move(column, float(abs(now - then).sum() / 2), _chance(encoder.profile.counts, counts), words)


def _move_of_moments(column: str, encoder: Encoder, values: np.ndarray) -> _Move | None:
    """For an encoder of an earlier format, which has only a mean and a spread: compares two normal distributions."""
    filled = values[~np.isnan(values)]
    missing = 1 - len(filled) / len(values)
    moves = []
    if not encoder.flags_missing:
        moves.append(_Move(column, missing, 0, f"missing 0%, now {missing:.0%}"))
    if encoder.kind == "number" and len(filled) >= _LEAST_ROWS:
        now = NormalDist(_mean(filled), float(filled.std()) or 1.0)  # an encoder has 1 for a spread of 0 too
        distance = 1 - now.overlap(NormalDist(encoder.mean, encoder.spread))
        words = f"mean {encoder.mean:.4g} and spread {encoder.spread:.4g}, now {now.mean:.4g} and {filled.std():.4g}"
        moves.append(_Move(column, distance, 2 / math.sqrt(len(filled)), words))
    return max(moves, key=lambda move: move.distance, default=None)


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0


def _shares(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.asarray(counts) / max(int(np.sum(counts)), 1)


def _chance(then: Sequence[int], now: np.ndarray) -> float:
    """The mean distance between two samples of one distribution, and three standard deviations more, at most."""
    bins = np.count_nonzero(np.add(then, now))
    scale = math.sqrt(1 / max(sum(then), 1) + 1 / max(int(now.sum()), 1))
    return (0.4 * math.sqrt(bins) + 1) * scale
