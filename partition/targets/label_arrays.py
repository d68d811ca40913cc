"""Labels that are a row of numbers for each node: 0s and 1s, or several regression targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.manifest import UNKNOWN_MARK, LabelKind
from graphshard.partition.tables.matrices import row_chunks
from graphshard.partition.tables.numbers import LARGEST
from graphshard.partition.targets.label_rows import Chunks, LabelRows, regression_rows
from graphshard.partition.targets.label_source import LabelSource

_OTHER = 2  # stands for any value but -1, 0 and 1


def missing_number(missing: str | None) -> float:
    """The value of --missing-label as a number; NaN if it is none."""
    try:
        return float(missing or "nan")
    except ValueError:
        return np.nan


@dataclass(frozen=True)
class _Numbers:
    """An array or `SparseRows` of labels, in which NaN and `gap_value` are gaps."""

    values: Any
    gap_value: float

    def pieces(self) -> Chunks:
        """The rows, with NaN for each gap."""
        for start, rows in row_chunks(self.values):
            yield start, rows if np.isnan(self.gap_value) else np.where(rows == self.gap_value, np.nan, rows)


@dataclass(frozen=True)
class _Marks:
    """Rows of 0s and 1s, as multi-label rows are stored."""

    numbers: _Numbers
    known: np.ndarray

    def __call__(self) -> Chunks:
        for start, rows in self.numbers.pieces():
            cells = (rows == 1).astype(np.uint8)
            cells[~(rows >= 0) & self.known[start : start + len(rows), None]] = UNKNOWN_MARK
            yield start, cells


def from_array(
    values: Any,
    kind: LabelKind | None,
    source: LabelSource,
    reserve: Callable[[int], object] = int,
    missing: str | None = None,
) -> LabelRows | None:
    """None if no cell is filled. `values` is an array or `SparseRows`, in which NaN and `missing` are gaps.

    `reserve` is told the bytes that the labels will hold in memory, before they are taken.
    """
    numbers = _Numbers(values, missing_number(missing))
    seen = _values_seen(numbers.pieces(), source)
    if not seen:
        return None
    is_binary = seen <= {0, 1} or (seen == {-1, 0, 1} and missing is None)
    kind = kind or ("multilabel" if is_binary else "regression")
    if kind != "regression" and not is_binary:
        raise InputError(
            f"{source.first_place()} and the rows after it must hold only 0 and 1 to be {kind}. Change the label kind."
        )
    remarks = []
    if -1 in seen and kind != "regression":
        remarks.append("took -1 among the 0s and 1s as a missing cell. If it is a value, set --label-kind regression.")

    names = list(range(values.shape[1]))
    if kind == "class":
        codes = _one_hot_classes(numbers.pieces(), source)
        return LabelRows(kind, names, source.rows, codes, codes >= 0, 0, remarks)

    known = np.zeros(values.shape[0], np.bool_)
    gaps = 0
    for start, rows in numbers.pieces():
        is_gap = np.isnan(rows) if kind == "regression" else ~(rows >= 0)
        has_label = ~is_gap.all(axis=1)
        known[start : start + len(rows)] = has_label
        gaps += int(np.count_nonzero(is_gap[has_label]))
    gaps = source.rows.group.sum(gaps)
    if gaps:
        remarks.append(f"{gaps:,} cell(s) of labelled rows are missing. The loss and the metrics leave them out.")
    if kind == "multilabel":
        return LabelRows(kind, names, source.rows, _Marks(numbers, known), known, gaps, remarks)
    reserve(40 * len(known) * len(names))  # with the copies that their statistics take
    targets = np.empty(values.shape, np.float64)
    for start, rows in numbers.pieces():
        targets[start : start + len(rows)] = rows
    return regression_rows(targets, source.rows, gaps, remarks)


def _values_seen(pieces: Chunks, source: LabelSource) -> set[int]:
    """Which of -1, 0, 1 and `_OTHER` occur. Raises an InputError for a value that cannot be stored."""
    seen = set()
    for start, rows in pieces:
        for row in np.flatnonzero((np.abs(rows) > LARGEST).any(axis=1))[:1]:
            place = source.place(start + row)
            raise InputError(f"{place}: a label is infinite, or too large for float32. Correct it.")
        counts = {value: np.count_nonzero(rows == value) for value in (-1, 0, 1)}
        counts[_OTHER] = rows.size - sum(counts.values()) - np.count_nonzero(np.isnan(rows))
        seen |= {value for value, count in counts.items() if count}
    return seen.union(*source.rows.group.all_gather(seen))


def _one_hot_classes(pieces: Chunks, source: LabelSource) -> np.ndarray:
    codes = np.empty(source.rows.own_count, np.int32)
    has_several = np.empty(len(codes), np.bool_)
    for start, rows in pieces:
        marks = rows == 1
        codes[start : start + len(rows)] = np.where(marks.any(axis=1), marks.argmax(axis=1), -1)
        has_several[start : start + len(rows)] = marks.sum(axis=1) > 1
    problem = "must hold at most one 1 to be read as class. Change the label kind."
    source.rows.refuse(has_several, lambda row: f"{source.place(row)} {problem}")
    return codes
