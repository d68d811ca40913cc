"""Guesses a column's kind from all of its rows."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import is_text
from graphshard.partition.store.encoders import ColumnKind
from graphshard.partition.tables.decimals import WRITTEN_NUMBER
from graphshard.partition.values.cells import FALSE, TRUE, filled, is_among, is_list, is_numeric, mask
from graphshard.partition.values.dates import ANY_DATE, COMPACT_DATE, is_temporal

_STRAY_SHARE = 0.1
_TAGGED_SHARE = 0.05
_KEY_NAME = re.compile(r"(?i:(^|[\s_.-])id)$|[a-z]I[dD]$")
_PATTERNS = {"date": ANY_DATE, "tagged": r"\|", "phrase": r"\S\s+\S|\p{Han}{4}"}


def are_few(strays: int, readable: int) -> bool:
    """Whether a column of numbers or dates may have this many other cells."""
    return strays <= max(_STRAY_SHARE * (strays + readable), readable >= 3)


class Guess:
    def __init__(self, name: str) -> None:
        self._is_named_like_a_key = bool(_KEY_NAME.search(name.strip()))
        self._cells: Counter[str] = Counter()
        self._unusable: pa.DataType | None = None

    def add(self, column: pa.Array) -> None:
        if is_text(column):
            counted = column.value_counts()
            self._add_text(filled(counted.field("values")), np.asarray(counted.field("counts")))
        elif sign := _sign_of_type(column):
            self._cells.update(dict.fromkeys(("filled", sign), len(column) - filled(column).null_count))
        elif column.null_count < len(column):
            self._unusable = column.type

    def _add_text(self, values: pa.Array, counts: np.ndarray) -> None:
        is_number = mask(pc.match_substring_regex(values, WRITTEN_NUMBER))
        self._cells["filled"] += counts[mask(values.is_valid())].sum()
        self._cells["number"] += counts[is_number].sum()
        self._cells["code"] += counts[mask(pc.match_substring_regex(values, r"^0\d+$"))].sum()
        self._cells["compact date"] += counts[mask(pc.match_substring_regex(values, COMPACT_DATE))].sum()
        values, counts = values.filter(~is_number), counts[~is_number]
        self._cells["boolean"] += counts[mask(is_among(values, (*TRUE, *FALSE)))].sum()
        for sign, pattern in _PATTERNS.items():
            self._cells[sign] += counts[mask(pc.match_substring_regex(values, pattern))].sum()

    def _share(self, sign: str) -> float:
        return self._cells[sign] / max(self._cells["filled"], 1)

    def _nearly_all(self, sign: str) -> bool:
        return are_few(self._cells["filled"] - self._cells[sign], self._cells[sign])

    @property
    def doubt(self) -> str | None:
        """What is odd about the guess, if most cells are numbers or dates and the others are too many."""
        for sign in ("number", "date"):
            if self._share(sign) >= 0.5 and not self._nearly_all(sign):
                return f"only {self._share(sign):.0%} of its cells are {sign}s"
        return None

    @property
    def obstacle(self) -> str | None:
        """Why the column cannot be encoded, if that is so."""
        if self._unusable is not None:
            return f"holds {self._unusable}"
        return None if self._cells["filled"] else "empty"

    @property
    def has_phrases(self) -> bool:
        return self._share("phrase") >= 0.25

    @property
    def kind(self) -> ColumnKind:
        """A category or tags may yet turn out to be text, once their values have been counted."""
        if self._share("boolean") == 1:
            return "boolean"
        if self._nearly_all("date") or self._share("compact date") == 1:
            return "date"
        if self._nearly_all("number") and not (self._cells["code"] or self._is_named_like_a_key):
            return "number"
        return "tags" if self._share("tagged") >= _TAGGED_SHARE else "category"


def _sign_of_type(column: pa.Array) -> str | None:
    if is_list(column):
        return "tagged" if column.type.value_type in (pa.string(), pa.large_string()) else None
    if pa.types.is_boolean(column.type):
        return "boolean"
    return "date" if is_temporal(column) else "number" if is_numeric(column) else None
