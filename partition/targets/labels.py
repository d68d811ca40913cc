"""Turns a typed column of labels into class numbers or target rows, and keeps their names.

Each worker has its own rows of the column. Whatever takes a `LabelSource` or `LabelRows` decides for all of them, and
is an exchange.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import is_text
from graphshard.errors import InputError
from graphshard.partition.store.manifest import LabelKind
from graphshard.partition.tables.decimals import NUMBER
from graphshard.partition.tables.matrices import CHUNK_BYTES, row_chunks
from graphshard.partition.tables.numbers import LARGEST, as_floats, is_list
from graphshard.partition.targets.label_arrays import from_array as from_array
from graphshard.partition.targets.label_arrays import missing_number
from graphshard.partition.targets.label_rows import Chunks as Chunks
from graphshard.partition.targets.label_rows import LabelRows as LabelRows
from graphshard.partition.targets.label_rows import regression_rows
from graphshard.partition.targets.label_source import LabelSource
from graphshard.partition.values.cells import MISSING, NULL_WORDS, TEXT, filled, is_among, mask, matches
from graphshard.partition.workers.ranges import Ranges

NO_LABEL_NUMBERS = (-1, -100)  # as arrays of labels commonly mark a row that has none
_MAYBE_NO_LABEL = ("NA", "N/A", "n/a", "None", "?", "-1")
_LABEL_SETTING = {"node": "--labels", "edge": "--edge-label", "row": "the name `label`"}
_MANY_CLASSES = 100
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\xad\u200b\u200e\u200f\ufeff]")  # a terminal's colours too
_FINAL_PERIOD = re.compile(r"(?<=[^\W\d]{3})\.$")


def class_key(name: int | str) -> str:
    """The same text for all spellings of one class. Case counts only in symbols such as `a` or `Co`."""
    key = " ".join(unicodedata.normalize("NFKC", str(name)).split())
    key = _FINAL_PERIOD.sub("", _INVISIBLE.sub("", key))
    is_symbol = len(key) <= 2 and key.lower() not in ("no", "ok")
    return key if is_symbol else key.casefold()


def without_missing(column: pa.Array, missing: str | None) -> pa.Array:
    """The column with null for each missing label. An empty `missing` keeps words such as NULL as labels."""
    if is_text(column):
        cells = pc.utf8_trim_whitespace(column)
        words = ("",) if missing == "" else (*NULL_WORDS, (missing or "").strip().lower())
        column = pc.if_else(is_among(cells, words), None, cells)
    else:
        column = filled(column)
    number = missing_number(missing)
    if np.isnan(number):
        return column
    values = as_floats(pc.if_else(matches(column, NUMBER), column, None) if is_text(column) else column)
    return pc.if_else(values == number, None, column)


def from_column(
    column: pa.Array, kind: LabelKind | None, untyped: bool, source: LabelSource, missing: str | None = None
) -> LabelRows | None:
    """None if no row has a label. `untyped` says that the items of lists may stand for numbers, as in a CSV file."""
    if is_list(column):
        return _from_lists(column, kind, untyped, source, missing)
    column = _as_integers_or_floats(without_missing(column, missing), source)
    if source.all(column.null_count == len(column)):
        return None
    if kind is None and is_text(column) and source.any(pc.any(pc.match_substring(column, "|")).as_py()):
        return _from_lists(pc.split_pattern(column, "|"), None, untyped, source, missing)
    if kind == "multilabel":
        return _from_lists(pc.split_pattern(column.cast(TEXT), "|"), kind, untyped, source, missing)
    if kind == "regression" or (kind is None and pa.types.is_floating(column.type)):
        return _regression(column, source)
    names, codes, remarks = _classes(column, kind, source, source.first_place)
    return LabelRows("class", names, source.rows, codes, codes >= 0, remarks=remarks)


def labels_from_matrix(
    values: Any,
    rows: Ranges,
    origin: str,
    kind: LabelKind | None,
    reserve: Callable[[int], object],
    missing: str | None,
    is_in_split: np.ndarray,
) -> LabelRows | None:
    """The own `rows` of a file's array or `SparseRows`. There, -1 or -100 beside classes from 0 up is no label."""
    width = math.prod(values.shape[1:])
    if values.ndim > 2 or not width or values.dtype.kind not in ("biufU" if width == 1 else "biuf"):
        raise InputError(f"{origin} holds {values.dtype} of shape {values.shape}; give one label or row a node.")
    source = LabelSource(rows, lambda row: f"{origin}, row {rows.first + row} (counted from 0)")
    values = values[rows.own_slice]
    if width > 1:
        return from_array(values, kind, source, reserve, missing)
    if not isinstance(values, np.ndarray):
        values = np.concatenate([np.empty((0, 1)), *(piece for _, piece in row_chunks(values))])
    values = values.reshape(-1)
    # Arrow 17 cannot make large strings of NumPy's fixed-width text.
    column = pa.array(values.astype(object), TEXT) if values.dtype.kind == "U" else pa.array(values)
    labels = from_column(column, kind, False, source, missing)
    if labels is None or kind is not None or missing is not None or not _may_mark_no_label(labels):
        return labels
    if rows.count(is_in_split & (labels.values == 0)):
        return labels
    return _without_first_class(labels, "node")


def reviewed(labels: LabelRows, is_in_split: np.ndarray, kind: LabelKind | None, row: str = "node") -> LabelRows:
    """The labels, with remarks on doubtful classes. Raises an InputError where only the user can decide.

    `is_in_split` marks the rows that the input itself puts in a split, and `row` says what a row is.
    """
    if labels.kind != "class" or kind is not None:
        return labels
    if _may_mark_no_label(labels):
        labels = _review_negative_class(labels, is_in_split, row)
    remarks = list(labels.remarks)
    for name in [name for name in labels.names if name in _MAYBE_NO_LABEL][:1]:
        remarks.append(f"kept {name!r} as a class. If it means no label, give --missing-label {name!r}.")

    classes = len(labels.names)
    labelled = labels.rows.count(labels.known)
    if classes > 4 and classes >= 0.7 * labelled:
        finding = f"nearly every {row} is its own class: {classes:,} classes for {labelled:,} {row}s."
        if classes > _MANY_CLASSES and isinstance(labels.names[0], int):
            raise InputError(
                f"The labels are whole numbers, and {finding} Set --label-kind regression if they are quantities, "
                "or else --label-kind class."
            )
        remarks.append(
            f"{finding} If these are names, choose another column with {_LABEL_SETTING[row]}; if they are "
            "quantities, set --label-kind regression."
        )
    return replace(labels, remarks=remarks)


def _may_mark_no_label(labels: LabelRows) -> bool:
    """Whether the first class is -1 or -100, and two or more from 0 up follow it."""
    names: list[Any] = labels.names
    return labels.kind == "class" and len(names) > 2 and names[0] in NO_LABEL_NUMBERS and names[1] >= 0


def _review_negative_class(labels: LabelRows, is_in_split: np.ndarray, row: str) -> LabelRows:
    name = labels.names[0]
    is_used = labels.rows.count(is_in_split & (labels.values == 0)) > 0
    if labels.rows.count(is_in_split) and not is_used:  # then no row that is learned or scored is lost
        return _without_first_class(labels, row)
    if not is_used and labels.names != [-1, 0, 1]:
        raise InputError(
            f"The labels have {name} beside classes from {labels.names[1]} up. If it means no label, "
            f"give --missing-label {name}; if it is a class, give --label-kind class."
        )
    remark = f"kept {name} as a class. If it means no label, give --missing-label {name}."
    return replace(labels, remarks=[*labels.remarks, remark])


def _without_first_class(labels: LabelRows, row: str) -> LabelRows:
    assert not callable(labels.values)
    count = labels.rows.count(labels.values == 0)
    remark = f"took {labels.names[0]} as no label, for {count:,} {row}(s). If it is a class, set --label-kind class."
    codes = np.maximum(labels.values - 1, -1)
    return replace(labels, names=labels.names[1:], values=codes, known=codes >= 0, remarks=[*labels.remarks, remark])


def _as_integers_or_floats(column: pa.Array, source: LabelSource) -> pa.Array:
    """Text and integers as they are. Other numbers as integers if all are whole, and else as float64."""
    if is_text(column) or pa.types.is_integer(column.type):
        return column
    floats = None
    with suppress(pa.ArrowException):
        floats = column.cast(pa.float64())
    if source.any(floats is None):
        raise InputError(f"{source.first_place()}: labels must be numbers or text, not {column.type}.")
    source.refuse(mask(pc.is_inf(floats)), lambda _: "the label is infinite. Correct it or leave it empty.")
    whole = source.integers(floats)
    return floats if whole is None else whole


def _regression(column: pa.Array, source: LabelSource) -> LabelRows:
    if is_text(column):
        is_other = mask(pc.invert(pc.match_substring_regex(column, NUMBER)))
        source.refuse(is_other, lambda row: f"regression needs a number, not {column[row].as_py()!r}.")
    targets = as_floats(column)
    source.refuse(np.abs(targets) > LARGEST, lambda _: "the label is too large for float32. Rescale the labels.")
    return regression_rows(targets[:, None], source.rows)


def _classes(
    column: pa.Array, kind: LabelKind | None, source: LabelSource, first_place: Callable[[np.ndarray], str]
) -> tuple[list[Any], np.ndarray, list[str]]:
    """The sorted names, each cell's int32 position among them or -1, and remarks.

    Spellings of one class are merged under the commonest. `first_place` gives the place of the first of some cells.
    """
    if not pa.types.is_integer(column.type):
        column = column.cast(TEXT)
    spellings = source.distinct(column).sort()
    codes = np.asarray(pc.index_in(column, value_set=spellings).fill_null(-1))
    written = spellings.to_pylist()
    if not is_text(column):
        return written, codes, []

    counts = source.rows.group.all_reduce(np.bincount(codes[codes >= 0], minlength=len(written)))
    commonest: dict[str, str] = {}
    for index in np.argsort(-counts, kind="stable"):
        commonest.setdefault(class_key(written[index]), written[index])
    names = sorted(commonest.values())
    if kind is None:
        _refuse_symbols_alike(names, lambda name: first_place(codes == written.index(name)))

    number_of = {name: number for number, name in enumerate(names)}
    numbers = [number_of[commonest[class_key(spelling)]] for spelling in written]
    merged = [f"{old!r} as {names[new]!r}" for old, new in zip(written, numbers, strict=True) if old != names[new]]
    remarks = [f"read {len(merged):,} other spelling(s) of a class, such as {merged[0]}."] if merged else []
    return names, np.array([*numbers, -1], np.int32)[codes], remarks


def _refuse_symbols_alike(names: list[str], place_of: Callable[[str], str]) -> None:
    """Raise if classes such as `m` and `M` differ only in case, which may or may not be meant."""
    first_of: dict[str, str] = {}
    for name in names:
        first = first_of.setdefault(name.casefold(), name)
        if first != name:
            raise InputError(
                f"{place_of(name)}: the label is {name!r}, and another is {first!r}. Write them alike; or, if they "
                "are two classes, set --label-kind."
            )


def _from_lists(
    lists: pa.Array, kind: LabelKind | None, untyped: bool, source: LabelSource, missing: str | None
) -> LabelRows | None:
    rows = _as_vectors(lists, kind, untyped, source)
    if rows is not None:
        return from_array(rows, kind, source, missing=missing)
    if kind not in (None, "multilabel"):
        raise InputError(f"{source.first_place()}: a list of labels is multilabel, not {kind}.")
    return _multilabel(lists, kind, untyped, source, missing)


def _as_vectors(lists: pa.Array, kind: LabelKind | None, untyped: bool, source: LabelSource) -> np.ndarray | None:
    """The lists as a matrix, if they are rows such as [0, 1, 0] or [0.5, 2.5], and not sets of label names."""
    widths = source.distinct(pc.list_value_length(lists)).to_pylist()
    if len(widths) != 1 or widths[0] < 2:
        return None
    items = lists.flatten()
    if is_text(items) and untyped:
        items = filled(items, MISSING)
        if source.all(items.null_count == len(items)) or not source.all_match(items, NUMBER):
            return None
    elif not pa.types.is_primitive(items.type):
        return None

    given = as_floats(items).reshape(-1, widths[0])
    cells = given[~np.isnan(given)]
    are_marks = source.all(np.isin(cells, (-1, 0, 1)).all())
    repeats_marks = are_marks and source.any((np.diff(np.sort(given, axis=1), axis=1) == 0).any())
    has_fractions = kind is None and source.any((cells % 1).any())
    if not (repeats_marks or has_fractions or kind == "regression"):
        return None
    rows = np.full((len(lists), widths[0]), np.nan)
    rows[mask(lists.is_valid())] = given
    return rows


def _multilabel(
    lists: pa.Array, kind: LabelKind | None, untyped: bool, source: LabelSource, missing: str | None
) -> LabelRows | None:
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    owners = np.repeat(np.arange(len(lists)), lengths)
    items = lists.flatten()
    items = without_missing(items.cast(TEXT) if items.type == pa.string() else items, missing)
    if untyped and is_text(items):
        integers = source.integers(items)
        items = items if integers is None else integers

    def first_place(is_marked: np.ndarray) -> str:
        return source.first_place(np.bincount(owners[is_marked], minlength=len(lists)) > 0)

    names, codes, remarks = _classes(items, kind, source, first_place)
    if not names:
        return None
    marks = _ListedMarks(owners[codes >= 0], codes[codes >= 0], len(lists), len(names))
    return LabelRows("multilabel", names, source.rows, marks, mask(lists.is_valid()), remarks=remarks)


@dataclass(frozen=True)
class _ListedMarks:
    """`count` multi-label rows of `width` classes, from the row and the class of each label that they have."""

    rows: np.ndarray
    codes: np.ndarray
    count: int
    width: int

    def __call__(self) -> Chunks:
        step = CHUNK_BYTES // self.width + 1
        for start in range(0, self.count, step):
            cells = np.zeros((min(step, self.count - start), self.width), np.uint8)
            span = slice(*np.searchsorted(self.rows, [start, start + step]))
            cells[self.rows[span] - start, self.codes[span]] = 1
            yield start, cells
