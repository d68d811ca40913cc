"""Turns users' labels into class numbers or target rows, and keeps their names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, first_true, is_text
from graphshard.errors import InputError
from graphshard.partition.store.manifest import UNKNOWN_MARK, LabelKind, Labels
from graphshard.partition.tables.decimals import MISSING_NUMBERS
from graphshard.partition.tables.matrices import CHUNK_BYTES, row_chunks
from graphshard.partition.tables.numbers import NUMBER

_MISSING_NUMBERS = pa.array(MISSING_NUMBERS, pa.large_string())
NO_LABEL_NUMBERS = (-1, -100)
_NO_LABEL_WORDS = ("nan", "n/a", "#n/a", "null", "\\n", "-1")
_LABEL_SETTING = {"node": "--labels", "edge": "--edge-label", "row": "the name `label`"}
Place = Callable[[int], str]
Chunks = Iterator[tuple[int, np.ndarray]]  # rows, with the number of the first


@dataclass(frozen=True)
class LabelRows:
    """The labels of a node type or an edge set. Multi-label rows can be very wide, so they are made in chunks."""

    kind: LabelKind
    names: list[int] | list[str]
    values: np.ndarray | Callable[[], Chunks]  # class: int32, -1 if missing. regression: float32 rows.
    known: np.ndarray
    gaps: int = 0  # missing cells in the rows of labelled nodes
    remarks: list[str] = field(default_factory=list)

    @property
    def layout(self) -> tuple[np.dtype, tuple[int, ...]]:
        """The stored dtype, and the shape of a row."""
        if callable(self.values):
            return np.dtype(np.uint8), (len(self.names),)
        return self.values.dtype, self.values.shape[1:]

    def chunks(self) -> Chunks:
        return self.values() if callable(self.values) else iter([(0, self.values)])

    def describe(self, is_training: np.ndarray) -> Labels:
        if callable(self.values) or self.kind == "class":
            return Labels(kind=self.kind, names=self.names)
        targets = self.values[is_training if is_training.any() else self.known].astype(np.float64)
        targets[:, np.isnan(targets).all(axis=0)] = 0
        mean, spread = np.nanmean(targets, axis=0), np.nanstd(targets, axis=0)
        spread[spread == 0] = 1
        return Labels(kind=self.kind, names=self.names, mean=mean.tolist(), spread=spread.tolist())


def reviewed(labels: LabelRows, is_in_split: np.ndarray, kind: LabelKind | None, row: str = "node") -> LabelRows:
    """The labels with -1 treated as missing if the classes are 0, 1, ..., and remarks on suspicious classes."""
    if callable(labels.values) or labels.kind != "class":
        return labels
    names: list[Any] = labels.names
    remarks, codes = list(labels.remarks), labels.values
    if len(names) > 2 and names[0] in NO_LABEL_NUMBERS and names[1] >= 0 and kind is None:
        if (is_in_split & (codes == 0)).any():
            remarks.append(
                f"kept {names[0]} as a class, since {row}s in a split have it. If it is none, clear their split."
            )
        else:
            remarks.append(
                f"took {names[0]} as no label, for {np.count_nonzero(codes == 0):,} {row}(s). If it is a class, "
                "set --label-kind class."
            )
            names, codes = names[1:], np.maximum(codes - 1, -1)
    if kind is None and (odd := [n for n in names if isinstance(n, str) and n.lower() in _NO_LABEL_WORDS]):
        remarks.append(f"kept {odd[0]!r} as a class. If it means no label, leave those cells empty.")
    if len(names) > 4 and len(names) >= 0.7 * (labelled := np.count_nonzero(codes >= 0)):
        remarks.append(
            f"nearly every {row} is its own class: {len(names):,} classes for {labelled:,} {row}s. If these are names, "
            f"choose another column with {_LABEL_SETTING[row]}; if they are quantities, "
            "set --label-kind regression."
        )
    return replace(labels, names=names, values=codes, known=codes >= 0, remarks=remarks)


def from_column(column: pa.Array, kind: LabelKind | None, untyped: bool, place: Place) -> LabelRows | None:
    """None if no node has a label. `untyped` says that text may stand for numbers, as in a CSV file."""
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        if (rows := _as_vectors(column, kind)) is not None:
            return from_array(rows, kind, place)
        if kind not in (None, "multilabel"):
            raise InputError(f"{place(0)}: a list of labels is multilabel, not {kind}.")
        return _multilabel(column, untyped)
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.int64())
    elif is_text(column):
        column = pc.if_else(pc.equal(column, ""), None, column)
        column = _as_numbers(column) if untyped or kind == "regression" else column
    elif not pa.types.is_integer(column.type):
        try:
            column = column.cast(pa.float64())
        except pa.ArrowException:
            raise InputError(f"{place(0)}: labels must be numbers or text, not {column.type}.") from None
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        if (index := first_true(pc.is_inf(column))) is not None:
            raise InputError(f"{place(index)}: the label is infinite. Correct it or leave it empty.")
        whole = exact_integers(column)
        column = column if whole is None else whole
    if column.null_count == len(column):
        return None

    if kind is None:
        several = is_text(column) and pc.any(pc.match_substring(column, "|")).as_py()
        kind = "multilabel" if several else "regression" if pa.types.is_floating(column.type) else "class"
        if kind == "class" and untyped and is_text(column):
            _refuse_stray_text(column, place)
    if kind == "multilabel":
        lists = pc.split_pattern(column.cast(pa.large_string()), "|")
        rows = _as_vectors(lists, kind) if untyped else None
        return _multilabel(lists, untyped) if rows is None else from_array(rows, kind, place)
    known = np.asarray(column.is_valid())
    if kind == "class":
        names, codes = _encode(column)
        return LabelRows(kind, names, codes, known)
    if is_text(column):
        index = first_true(pc.invert(pc.match_substring_regex(column, NUMBER))) or 0
        raise InputError(f"{place(index)}: regression needs a number, not {column[index].as_py()!r}.")
    targets = np.asarray(column.cast(pa.float32(), safe=False).fill_null(np.nan))
    for row in np.flatnonzero(np.isinf(targets))[:1]:
        raise InputError(f"{place(row)}: the label is too large for float32. Rescale the labels.")
    return LabelRows(kind, [0], targets[:, None], known)


def from_array(
    values: Any, kind: LabelKind | None, place: Place, reserve: Callable[[int], object] = int
) -> LabelRows | None:
    """`values` has a row of numbers for each node: an array or `SparseRows`. NaN marks a missing cell.

    `reserve` is told the bytes that the labels will hold in memory, before they are taken.
    """
    known, seen = np.zeros(values.shape[0], np.bool_), set()
    for start, rows in row_chunks(values):
        for row in np.flatnonzero((np.abs(rows) > np.finfo(np.float32).max).any(axis=1))[:1]:
            raise InputError(f"{place(start + row)}: a label is infinite, or too large for float32. Correct it.")
        counts = {mark: np.count_nonzero(rows == mark) for mark in (-1, 0, 1)}
        seen |= {mark for mark, count in counts.items() if count}
        seen |= {2} if sum(counts.values()) + np.count_nonzero(np.isnan(rows)) < rows.size else set()
    if not seen:
        return None
    is_binary = seen <= {0, 1} or seen == {-1, 0, 1}
    kind = kind or ("multilabel" if is_binary else "regression")
    if kind != "regression" and not is_binary:
        raise InputError(
            f"{place(0)} and the rows after it must hold only 0 and 1 to be {kind}. Change the label kind."
        )

    def with_gaps() -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        for start, rows in row_chunks(values):
            yield start, rows, np.isnan(rows) if kind == "regression" else ~(rows >= 0)

    def marks() -> Chunks:
        for start, rows, is_gap in with_gaps():
            cells = (rows == 1).astype(np.uint8)
            cells[is_gap & known[start : start + len(rows), None]] = UNKNOWN_MARK
            yield start, cells

    gaps, names = 0, list(range(values.shape[1]))
    for start, rows, is_gap in with_gaps():
        known[start : start + len(rows)] = has_label = ~is_gap.all(axis=1)
        gaps += int(np.count_nonzero(is_gap[has_label]))
    remarks = []
    if -1 in seen and kind != "regression":
        remarks.append("took -1 among the 0s and 1s as a missing cell. If it is a value, set --label-kind regression.")
    if kind == "class":
        codes = np.concatenate([_one_hot_classes(rows == 1, start, place) for start, rows in row_chunks(values)])
        return LabelRows(kind, names, codes, codes >= 0, 0, remarks)
    if gaps:
        remarks.append(f"{gaps:,} cell(s) of labelled rows are missing. The loss and the metrics leave them out.")
    if kind == "multilabel":
        return LabelRows(kind, names, marks, known, gaps, remarks)
    reserve(32 * len(known) * len(names))  # with the float64 copies in `describe`
    targets = np.concatenate([rows.astype(np.float32) for _, rows in row_chunks(values)])
    return LabelRows(kind, names, targets, known, gaps, remarks)


def _one_hot_classes(marks: np.ndarray, start: int, place: Place) -> np.ndarray:
    for row in np.flatnonzero(marks.sum(axis=1) > 1)[:1]:
        raise InputError(f"{place(start + row)} must hold at most one 1 to be read as class. Change the label kind.")
    return np.where(marks.any(axis=1), marks.argmax(axis=1), -1).astype(np.int32)


def _as_vectors(lists: pa.Array, kind: LabelKind | None) -> np.ndarray | None:
    """The lists as a matrix, if they are rows such as [0, 1, 0] or [0.5, 2.5], and not sets of label names."""
    widths = pc.unique(pc.list_value_length(lists)).drop_null()
    items = lists.flatten()
    if len(widths) != 1 or (width := widths[0].as_py()) < 2:
        return None
    if is_typed := not is_text(items):
        items = items.cast(pa.float64(), safe=False) if pa.types.is_primitive(items.type) else items
    else:
        items = _as_numbers(pc.if_else(pc.equal(items, ""), None, pc.utf8_trim_whitespace(items)))
    if not (pa.types.is_integer(items.type) or pa.types.is_floating(items.type)):
        return None
    given = np.asarray(items.cast(pa.float64(), safe=False).fill_null(np.nan)).reshape(-1, width)
    cells = given[~np.isnan(given)]
    repeats_marks = np.isin(cells, (-1, 0, 1)).all() and (np.diff(np.sort(given, axis=1), axis=1) == 0).any()
    if not (repeats_marks or kind == "regression" or (is_typed and kind is None and (cells % 1).any())):
        return None
    rows = np.full((len(lists), width), np.nan)
    rows[np.asarray(lists.is_valid())] = given
    return rows


def _refuse_stray_text(column: pa.Array, place: Place) -> None:
    """Raise if a column of numbers has a few text cells, such as `#DIV/0!`. They would make every number a class."""
    is_other = pc.invert(pc.match_substring_regex(column, NUMBER))
    if (index := first_true(is_other)) is not None and pc.mean(is_other).as_py() <= 0.2:
        raise InputError(
            f"{place(index)}: the label is {column[index].as_py()!r}, and most are numbers. Correct it or leave it "
            "empty; or, if it is a class, set --label-kind class."
        )


def _as_numbers(text: pa.Array) -> pa.Array:
    """The column as numbers if all of it is numbers, and else unchanged: `NA` is a fine class name."""
    cells = pc.if_else(pc.is_in(pc.utf8_lower(text), _MISSING_NUMBERS), None, text)
    all_numbers = pc.all(pc.match_substring_regex(cells, NUMBER)).as_py()
    if not all_numbers or pc.any(pc.match_substring_regex(cells, r"^(0\d|\+\d+$)")).as_py():
        return text
    if pc.all(pc.match_substring_regex(cells, r"^-?\d+(\.0*)?$")).as_py():
        integers = exact_integers(pc.replace_substring_regex(cells, r"\.0*$", ""))
        if integers is not None or not pc.any(pc.match_substring(cells, ".")).as_py():
            return text if integers is None else integers
    return cells.cast(pa.float64())


def _encode(column: pa.Array) -> tuple[list[int] | list[str], np.ndarray]:
    if not pa.types.is_integer(column.type):
        column = column.cast(pa.large_string())
    names = pc.unique(column).drop_null().sort()
    return names.to_pylist(), np.asarray(pc.index_in(column, value_set=names).fill_null(-1))


def _multilabel(lists: pa.Array, untyped: bool) -> LabelRows | None:
    items, owners = lists.flatten(), np.asarray(pc.list_parent_indices(lists))
    if untyped and is_text(items):
        items = pc.utf8_trim_whitespace(items)
        items = pc.if_else(pc.equal(items, ""), None, items)
        integers = exact_integers(items)
        items = items if integers is None else integers
    names, codes = _encode(items)
    if not names:
        return None
    owners, codes, count = owners[codes >= 0], codes[codes >= 0], len(lists)

    def marks() -> Chunks:
        step = CHUNK_BYTES // len(names) + 1
        for start in range(0, count, step):
            cells = np.zeros((min(step, count - start), len(names)), np.uint8)
            span = slice(*np.searchsorted(owners, [start, start + step]))
            cells[owners[span] - start, codes[span]] = 1
            yield start, cells

    return LabelRows("multilabel", names, marks, np.asarray(lists.is_valid()))
