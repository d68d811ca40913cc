"""The rows of each edge table, as the later stages read them from scratch files."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt

from graphshard.common.arrays import ArrayWriter
from graphshard.common.compiled.hashing import mix
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.config.spec import EdgeSpec
from graphshard.partition.graph.clock import RowTimes
from graphshard.partition.graph.nodes import NodeSet, key_starts
from graphshard.partition.store.manifest import ALWAYS
from graphshard.partition.tables.matrices import Matrix
from graphshard.partition.targets.labels import LabelRows
from graphshard.partition.workers.ranges import Ranges


@dataclass(frozen=True)
class EdgeRows:
    """A worker's own rows of one edge table, in input order. The arrays are maps of scratch files."""

    name: str
    spec: EdgeSpec
    ends: tuple[int, int]  # node types
    rows: Ranges
    relations: list[str]  # in order of first appearance
    pairs: np.ndarray  # (rows, 2) graph-wide node keys
    relation: np.ndarray  # index into `relations`
    split: np.ndarray
    is_splittable: bool  # whether the options may divide the rows
    has_given_split: bool = False  # from a column, or a file for each split
    weight: np.ndarray | None = None
    features: Matrix | None = None
    labels: LabelRows | None = None
    times: RowTimes | None = None
    time_column: str = ""
    order: np.ndarray | None = None  # after a split by source: the rows' times, which only order a source's edges
    hidden: np.ndarray | None = None  # rows that training must not see, whatever their split
    is_link: bool = False  # made from a foreign key
    dangling: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # nodes whose key points at nothing

    def __len__(self) -> int:
        return len(self.pairs)

    def slices(self) -> Iterator[slice]:
        """The own rows, a bounded number at a time. All workers get as many slices, so some may be empty."""
        return self.rows.slices()

    def with_split(self, split_of: Callable[[slice], np.ndarray], path: Path) -> "EdgeRows":
        """These rows with the split that `split_of` gives for each slice of them. Rows without a label get none."""
        writer = ArrayWriter(path, np.uint8)
        for rows in self.slices():
            split = split_of(rows)
            writer.append(split * self.labels.known[rows] if self.labels else split)
        return replace(self, split=writer.finish())

    def own_times(self, rows: slice) -> np.ndarray:
        """The own time of each of `rows`, or `ALWAYS` if the table has no times."""
        return self.times.own[rows] if self.times else np.full(len(self.pairs[rows]), ALWAYS)

    def known_times(self, rows: slice) -> np.ndarray:
        """The time after which each of `rows` is known, or `ALWAYS` if the table has no times."""
        return self.times.known[rows] if self.times else np.full(len(self.pairs[rows]), ALWAYS)

    def times_with_ends(self, nodes: list[NodeSet], path: Path) -> np.ndarray:
        """For each own row, the latest of its own time and those of its two ends. An exchange.

        If an end has times, these go to the scratch file `path`.
        """
        starts = key_starts(nodes)
        timed_ends = [(side, end, nodes[end].times) for side, end in enumerate(self.ends) if nodes[end].times]
        if not timed_ends:
            return self.times.own if self.times else np.broadcast_to(ALWAYS, len(self))

        def latest(rows: slice) -> np.ndarray:
            times = self.own_times(rows)
            for side, end, node_times in timed_ends:
                assert node_times
                node_rows = self.pairs[rows, side] - int(starts[end])
                times = np.maximum(times, nodes[end].rows.take(node_times.own, node_rows))
            return times

        return spill(map(latest, self.slices()), path, np.int64)


def spill(pieces: Iterable[np.ndarray], path: Path, dtype: npt.DTypeLike) -> np.ndarray:
    """Join `pieces` in a scratch file, and return its map."""
    writer = ArrayWriter(path, dtype)
    for piece in pieces:
        writer.append(piece)
    return writer.finish()


def row_starts(tables: list[EdgeRows]) -> np.ndarray:
    """The first edge key of each table, and then the row count."""
    return np.cumsum([0] + [table.rows.total for table in tables])


def edge_keys(tables: list[EdgeRows]) -> Ranges:
    """Who holds each edge key. A worker's arrays by key have its own rows of each table in turn."""
    return Ranges.joined([table.rows for table in tables])


def own_row_starts(tables: list[EdgeRows]) -> np.ndarray:
    """Where each table begins in this worker's arrays by key, and then their length."""
    return np.cumsum([0] + [len(table) for table in tables])


def edge_times_by_key(tables: list[EdgeRows], folder: Path) -> RowTimes | None:
    """The times of the own rows of all tables, in scratch files in `folder`. None if no table has times."""
    if not any(table.times for table in tables):
        return None
    if len(tables) == 1:
        return tables[0].times
    pieces = [(table, rows) for table in tables for rows in table.slices()]
    own = spill((table.own_times(rows) for table, rows in pieces), folder / "own-times.npy", np.int64)
    if all(table.times.known is table.times.own for table in tables if table.times):
        return RowTimes(own, own)
    known = spill((table.known_times(rows) for table, rows in pieces), folder / "known-times.npy", np.int64)
    return RowTimes(own, known)


def contents_by_key(tables: list[EdgeRows], path: Path) -> np.ndarray | None:
    """A hash of each own undirected row's time, label, weight and features, in a scratch file.

    Rows of one pair are merged only where it is equal. None if no undirected table has any values.
    """
    with_values = [table.spec.undirected and _has_values(table) for table in tables]
    if not any(with_values):
        return None
    starts = own_row_starts(tables)
    pieces = (table.own_times(rows) for table in tables for rows in table.slices())
    spill(pieces, path, np.int64)
    hashes = np.asarray(np.load(path, mmap_mode="r+"))
    for index in np.flatnonzero(with_values):
        for start, values in _value_chunks(tables[index]):
            first = starts[index] + start
            cells = values.reshape(len(values), math.prod(values.shape[1:]))
            cells = cells.astype(np.float64) + 0.0  # which makes -0.0 equal to 0.0
            _hash_rows(np.ascontiguousarray(cells).view(np.int64), hashes[first : first + len(values)])
    return hashes


def _has_values(table: EdgeRows) -> bool:
    return table.rows.total > 0 and any(values is not None for values in (table.features, table.labels, table.weight))


def _value_chunks(table: EdgeRows) -> Iterator[tuple[int, np.ndarray]]:
    """Pieces of the table's features, labels and weights, each with its first row."""
    if table.features:
        yield from table.features.chunks("float32")
    if table.labels:
        yield from table.labels.chunks()
    if table.weight is not None:
        for rows in table.slices():
            yield rows.start, table.weight[rows]


@kernel
def _hash_rows(cells: np.ndarray, hashes: np.ndarray) -> None:
    """Mix each row of `cells` into its entry of `hashes`."""
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            hashes[row] = mix(hashes[row], cells[row, column])
