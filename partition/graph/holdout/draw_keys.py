"""With --test-from: numbers rows and classes so that nothing in the test period changes an earlier number.

Samples and negatives are hashes of keys, and keys are row numbers, which shift when a row is deleted. Draw keys stand
in for them, and count the rows before the test period first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphshard.partition.graph.edges import EdgeRows, edge_keys, spill
from graphshard.partition.graph.like import with_classes_first
from graphshard.partition.graph.nodes import NodeSet, node_keys, own_starts, times_by_key
from graphshard.partition.store.manifest import NEVER, Split, index_dtype
from graphshard.partition.targets.labels import LabelRows
from graphshard.partition.targets.time_splits import row_slices
from graphshard.partition.workers.ranges import Ranges

_EARLY = 0
_UNDATED = 1
_LATE = 2
_PERIODS = (_EARLY, _UNDATED, _LATE)


@dataclass(frozen=True)
class DrawKeys:
    """The arrays are by this worker's own node keys and edge keys."""

    of_node: np.ndarray
    early_counts: list[int]  # for each node type: the nodes of all workers that precede the test period
    is_unnamed: np.ndarray  # the node has no table, and no edge before the test period names it
    of_edge: np.ndarray


def find_draw_keys(nodes: list[NodeSet], tables: list[EdgeRows], test_from: int, folder: Path) -> DrawKeys:
    """Number the nodes and edges before `test_from` first, in scratch files in the new `folder`. An exchange."""
    folder.mkdir()
    keys = node_keys(nodes)
    edge_periods = [_periods_of_edges(table, nodes, test_from, folder / str(i)) for i, table in enumerate(tables)]
    of_edge, _ = _by_period(edge_periods, edge_keys(tables), folder / "edges.npy")

    starts = own_starts(nodes)
    is_unnamed = np.repeat([not node_set.has_table for node_set in nodes], np.diff(starts))
    for table, periods in zip(tables, edge_periods, strict=True):
        sides = [side for side, end in enumerate(table.ends) if not nodes[end].has_table]
        if not sides:
            continue
        for rows in table.slices():
            named = table.pairs[rows][periods[rows] == _EARLY][:, sides].ravel()
            keys.reduce_at(np.logical_and, is_unnamed, named, np.zeros(len(named), np.bool_))

    node_time = times_by_key(nodes).own
    period = np.full(len(node_time), _EARLY, np.uint8)
    period[(node_time >= test_from) | is_unnamed] = _LATE
    period[node_time == NEVER] = _UNDATED
    of_node, counts = _by_period(np.split(period, starts[1:-1]), keys, folder / "nodes.npy")
    return DrawKeys(of_node, counts[_EARLY].tolist(), is_unnamed, of_edge)


def _periods_of_edges(table: EdgeRows, nodes: list[NodeSet], test_from: int, folder: Path) -> np.ndarray:
    folder.mkdir()
    times = table.times.own if table.times else table.times_with_ends(nodes, folder / "times.npy")
    periods = (np.where(times[rows] < test_from, _EARLY, _LATE) for rows in table.slices())
    return spill(periods, folder / "periods.npy", np.uint8)


def _by_period(periods: list[np.ndarray], keys: Ranges, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Number all workers' rows by period, and within one by key. `periods` has those of each table's own rows.

    Returns the own rows' numbers, in the scratch file `path`; and the number of all rows, by period and table.
    """
    own_counts = np.zeros((len(_PERIODS), len(periods)), np.int64)
    for table, period in enumerate(periods):
        for rows in row_slices(len(period)):
            own_counts[:, table] += np.bincount(period[rows], minlength=len(_PERIODS))
    counts = np.stack(keys.group.all_gather(own_counts), axis=2)
    next_numbers = (np.cumsum(counts).reshape(counts.shape) - counts)[:, :, keys.group.rank]

    def numbers() -> Iterator[np.ndarray]:
        for table, period in enumerate(periods):
            for rows in row_slices(len(period)):
                piece = np.empty(len(period[rows]), np.int64)
                for value in _PERIODS:
                    chosen = np.flatnonzero(period[rows] == value)
                    piece[chosen] = next_numbers[value, table] + np.arange(len(chosen))
                    next_numbers[value, table] += len(chosen)
                yield piece

    return spill(numbers(), path, index_dtype(keys.total)), counts.sum(axis=2)


def with_test_classes_last(labels: LabelRows | None, split: np.ndarray) -> LabelRows | None:
    """`labels`, numbered so that the classes of no training or validation row come after all others. An exchange."""
    if labels is None or callable(labels.values) or labels.kind != "class":
        return labels
    is_early = (split == Split.TRAIN) | (split == Split.VAL)
    is_early_class = np.zeros(len(labels.names), np.bool_)
    is_early_class[labels.values[is_early & labels.known]] = True
    early_classes = np.flatnonzero(labels.rows.group.all_reduce(is_early_class, np.logical_or))
    return with_classes_first(labels, [labels.names[number] for number in early_classes])
