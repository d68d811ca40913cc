"""Turns users' labels into class numbers or target rows, and keeps their names."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.features import NUMBER
from graphshard.partition.ids import exact_integers
from graphshard.partition.manifest import LabelKind, Labels
from graphshard.partition.tables import first_true, is_text

_MISSING_NUMBERS = pa.array(["nan", "na", "n/a", "#n/a", "null", "none"], pa.large_string())
Place = Callable[[int], str]


@dataclass(frozen=True)
class NodeLabels:
    kind: LabelKind
    names: list[int] | list[str]
    values: np.ndarray  # class: int32, -1 if missing. multilabel: uint8 rows. regression: float32 rows.
    known: np.ndarray

    def describe(self, is_training: np.ndarray) -> Labels:
        if self.kind != "regression":
            return Labels(kind=self.kind, names=self.names)
        targets = self.values[is_training if is_training.any() else self.known].astype(np.float64)
        spread = targets.std(axis=0)
        spread[spread == 0] = 1
        return Labels(kind=self.kind, names=self.names, mean=targets.mean(0).tolist(), spread=spread.tolist())


def from_column(column: pa.Array, kind: LabelKind | None, untyped: bool, place: Place) -> NodeLabels | None:
    """None if no node has a label. `untyped` says that text may stand for numbers, as in a CSV file."""
    if isinstance(column.type, pa.ListType | pa.LargeListType):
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
        return _multilabel(pc.split_pattern(column.cast(pa.large_string()), "|"), untyped)
    known = np.asarray(column.is_valid())
    if kind == "class":
        names, codes = _encode(column)
        return NodeLabels(kind, names, codes, known)
    if is_text(column):
        index = first_true(pc.invert(pc.match_substring_regex(column, NUMBER))) or 0
        raise InputError(f"{place(index)}: regression needs a number, not {column[index].as_py()!r}.")
    targets = np.asarray(column.cast(pa.float32(), safe=False).fill_null(np.nan))
    return NodeLabels(kind, [0], targets[:, None], known)


def from_array(values: np.ndarray, kind: LabelKind | None, origin: str) -> NodeLabels | None:
    if values.ndim not in (1, 2) or values.dtype.kind not in ("biufU" if values.size == len(values) else "biuf"):
        raise InputError(f"{origin} holds {values.dtype} of shape {values.shape}; give one label or row a node.")
    if values.size == len(values):
        column = pa.array(values.reshape(-1), pa.large_string() if values.dtype.kind == "U" else None)
        return from_column(column, kind, False, lambda row: f"{origin}, row {row} (counted from 0)")
    known = np.isfinite(values).all(axis=1)
    if not known.any():
        return None
    is_binary = bool(np.isin(values[known], (0, 1)).all())
    kind = kind or ("multilabel" if is_binary else "regression")
    names = list(range(values.shape[1]))
    if kind == "regression":
        return NodeLabels(kind, names, values.astype(np.float32), known)
    if not is_binary or (kind == "class" and (values[known].sum(axis=1) > 1).any()):
        wanted = "at most one 1 in a row" if kind == "class" else "only 0 and 1"
        raise InputError(f"{origin} must hold {wanted} to be read as {kind}. Change the label kind.")
    marks = values == 1
    if kind == "multilabel":
        return NodeLabels(kind, names, marks.astype(np.uint8), known)
    known &= marks.any(axis=1)
    return NodeLabels(kind, names, np.where(known, marks.argmax(axis=1), -1).astype(np.int32), known)


def _refuse_stray_text(column: pa.Array, place: Place) -> None:
    """One `#DIV/0!` would otherwise turn every number into a class."""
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


def _multilabel(lists: pa.Array, untyped: bool) -> NodeLabels | None:
    items, owners = lists.flatten(), np.asarray(pc.list_parent_indices(lists))
    if untyped and is_text(items):
        items = pc.utf8_trim_whitespace(items)
        items = pc.if_else(pc.equal(items, ""), None, items)
        integers = exact_integers(items)
        items = items if integers is None else integers
    names, codes = _encode(items)
    if not names:
        return None
    values = np.zeros((len(lists), len(names)), np.uint8)
    values[owners[codes >= 0], codes[codes >= 0]] = 1
    return NodeLabels("multilabel", names, values, np.asarray(lists.is_valid()))
