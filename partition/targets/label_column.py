"""Collects a table's label column, and decides whether its text stands for names, numbers or lists."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import is_text
from graphshard.errors import InputError
from graphshard.partition.config.spec import Threshold
from graphshard.partition.store.manifest import LabelKind
from graphshard.partition.tables.decimals import WRITTEN_NUMBER
from graphshard.partition.tables.numbers import BRACKETED, is_list, parse_numbers, split_vectors, trimmed
from graphshard.partition.tables.table import Chunk
from graphshard.partition.targets.label_rows import LabelRows
from graphshard.partition.targets.label_source import LabelSource, Place
from graphshard.partition.targets.labels import from_column, without_missing
from graphshard.partition.values.cells import MAYBE_NULL_WORDS, is_among, mask, matches, read_numbers
from graphshard.partition.values.lists import VECTOR, split_lists
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.ranges import Ranges

_CODE = r"^(0\d|\+\d+$|\d+-$|\(\d+\)$)"  # numbers whose spelling would be lost, such as 007
_INTEGER = r"^-?\d+(\.0*)?$"
_INTEGER_LIST = r"^(0|[1-9]\d*)(, ?(0|[1-9]\d*))*$"
_AMOUNT = r"[\p{Sc}%]"
_SEVERAL_ITEMS = r"""^[\[{].*[,'"]"""  # unlike a name in brackets, such as [spam], or a range such as (0, 5)


class LabelColumn:
    def __init__(self, setting: str | Threshold, missing: str | None = None, group: Group | None = None) -> None:
        """`missing` is the value of --missing-label. Each worker of `group` adds its own rows."""
        self.name = setting.column if isinstance(setting, Threshold) else setting
        self._threshold = setting if isinstance(setting, Threshold) else None
        self._missing = missing
        self._group = group or Group()
        self._cells: list[pa.Array] = []
        self._chunks: list[tuple[Chunk, int]] = []  # emptied, as only their way of writing numbers is needed; lengths

    def add(self, chunk: Chunk) -> None:
        column = chunk.columns[self.name]
        if not is_list(column):
            column = without_missing(column, self._missing)
        if self._threshold:
            column = self._two_classes(replace(chunk, columns={self.name: column}), self._threshold)
        self._cells.append(column)
        self._chunks.append((replace(chunk, rows=np.zeros(0, np.int64), columns={}), len(chunk)))

    def finish(self, kind: LabelKind | None, origin: str, place: Place) -> LabelRows | None:
        """None if no row has a label. An exchange."""
        source = LabelSource(Ranges.of(self._group, sum(map(len, self._cells))), place)
        if not source.rows.total:
            return None
        column = _joined(self._cells, origin, self._group)
        self._cells = []
        pa.default_memory_pool().release_unused()
        if self._threshold:
            if kind not in (None, "class"):
                raise InputError(f"`below` and `above` make two classes in {origin}, not {kind}. Drop the label kind.")
            codes = np.asarray(column)
            return LabelRows("class", [0, 1], source.rows, codes, codes >= 0) if source.rows.count(codes >= 0) else None

        untyped = source.any(any(chunk.is_text for chunk, _ in self._chunks))
        if is_text(column):
            separator = source.rows.about(0, lambda _: self._chunks[0][0].separator)
            lists = _as_lists(column, kind, separator, source)
            if lists is not None:
                return from_column(lists, kind, True, source, self._missing)
            if untyped or kind == "regression":
                return self._from_text(column, kind, source)
        return from_column(column, kind, untyped, source, self._missing)

    def _two_classes(self, chunk: Chunk, threshold: Threshold) -> pa.Array:
        numbers = read_numbers(chunk, self.name)
        for row in np.flatnonzero(numbers.is_stray)[:1]:
            raise InputError(
                f"{chunk.place(row)}: the label is {str(chunk.columns[self.name][row])!r}, and `below` or `above` "
                "needs a number. Correct it or leave it empty."
            )
        holds = numbers.values > threshold.above if threshold.below is None else numbers.values < threshold.below
        return pa.array(np.where(np.isnan(numbers.values), -1, holds).astype(np.int32))

    def _from_text(self, text: pa.Array, kind: LabelKind | None, source: LabelSource) -> LabelRows | None:
        """Labels that are numbers if every cell is one, and else names: `NA` is a fine class name."""
        cells = trimmed(text)
        if self._missing != "":
            cells = pc.if_else(is_among(cells, MAYBE_NULL_WORDS), None, cells)
        spellings = pc.unique(cells).drop_null()
        if not source.all_match(spellings, WRITTEN_NUMBER):
            if not source.any_match(spellings, r"\|"):
                _refuse_stray_text(cells, kind, source)
            return from_column(text, kind, True, source, self._missing)

        is_amount = source.any_match(spellings, _AMOUNT)
        is_written_oddly = source.any_match(spellings, _CODE) or (kind is not None and is_amount)
        if not source.any(len(spellings)) or (is_written_oddly and kind != "regression"):
            return from_column(text, kind, True, source, self._missing)
        are_integers = source.all_match(spellings, _INTEGER) and not source.any_match(spellings, r"\.000$")
        if are_integers and kind != "regression":
            # Long integers are class names, and a float would round them.
            integers = source.integers(pc.replace_substring_regex(cells, r"\.0*$", ""))
            return from_column(text if integers is None else integers, kind, True, source, self._missing)

        numbers = np.empty(len(cells))
        start = 0
        for chunk, length in self._chunks:
            numbers[start : start + length] = parse_numbers(chunk, self.name, cells[start : start + length])
            start += length
        kind = "regression" if is_amount else kind
        return from_column(pa.array(numbers), kind, True, source, self._missing)


def _joined(columns: list[pa.Array], origin: str, group: Group) -> pa.Array:
    """This worker's `columns` as one, in a type that holds those of all."""
    # A file without any label may have been saved with any type.
    columns = [pa.nulls(len(column)) if column.null_count == len(column) else column for column in columns]
    own_types = list(dict.fromkeys(column.type for column in columns))
    examples = [pa.nulls(0, kind) for types in group.all_gather(own_types) for kind in types]
    try:
        tables = [pa.table({"label": column}) for column in (*examples, *columns)]
        return pa.concat_tables(tables, promote_options="permissive")["label"].combine_chunks()
    except pa.ArrowException:
        raise InputError(f"The files of {origin} hold labels of different types. Save them alike.") from None


def _as_lists(cells: pa.Array, kind: LabelKind | None, separator: str, source: LabelSource) -> pa.Array | None:
    """The cells as lists of text, if they are written in brackets or with commas. `a|b` is left to `from_column`."""
    spellings = pc.unique(cells).drop_null()
    if kind == "class" or not source.any(len(spellings)):
        return None
    if source.all_match(spellings, BRACKETED):
        if source.all_match(spellings, VECTOR):
            return split_vectors(cells)
        is_listed = kind == "multilabel" or source.any_match(spellings, _SEVERAL_ITEMS)
        return split_lists(cells, "[]") if is_listed else None

    if kind == "regression" or not source.any_match(spellings, ",") or source.any_match(spellings, r"\|"):
        return None
    if kind == "multilabel":
        return split_lists(cells, ",")
    # Spreadsheets write semicolons where the comma is decimal.
    may_be_numbers = separator != ";" and source.all_match(spellings, _INTEGER_LIST)
    if may_be_numbers or (not source.all_match(spellings, WRITTEN_NUMBER) and _list_each_other(spellings, source)):
        single = "a number" if may_be_numbers else "one class"
        source.refuse(
            matches(cells, ","),
            lambda row: (
                f"the label {cells[row].as_py()!r} could be several labels with a comma between them, or {single}. "
                f"Set --label-kind multilabel, or --label-kind {'regression' if may_be_numbers else 'class'}."
            ),
        )
    return None


def _list_each_other(spellings: pa.Array, source: LabelSource) -> bool:
    """Whether most of the names between commas are labels by themselves too."""
    spellings = source.distinct(spellings)
    items = pc.utf8_trim_whitespace(split_lists(spellings.filter(matches(spellings, ",")), ",").flatten())
    return bool(mask(pc.is_in(items, spellings)).mean() > 0.5)


def _refuse_stray_text(cells: pa.Array, kind: LabelKind | None, source: LabelSource) -> None:
    """Raise if a column of numbers has a few other cells, such as `#DIV/0!`. They would make every number a class."""
    is_other = mask(pc.invert(pc.match_substring_regex(cells, WRITTEN_NUMBER)))
    if kind == "regression":
        source.refuse(is_other, lambda row: f"regression needs a number, not {cells[row].as_py()!r}.")
    if kind is None and source.rows.count(is_other) / source.rows.count(mask(cells.is_valid())) <= 0.2:
        source.refuse(
            is_other,
            lambda row: (
                f"the label is {cells[row].as_py()!r}, and most are numbers. Correct it, or name it with "
                "--missing-label; or, if it is a class, set --label-kind class."
            ),
        )
