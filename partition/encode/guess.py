"""Guesses a column's kind from the rows that its encoder is fitted on."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import is_text
from graphshard.errors import InputError
from graphshard.partition.encode.rows import Piece
from graphshard.partition.store.encoders import ColumnKind, TagSeparator
from graphshard.partition.tables.decimals import NUMBER, WRITTEN_NUMBER
from graphshard.partition.tables.numbers import BRACKETED, is_list
from graphshard.partition.values.cells import (
    FALSE,
    INFINITY,
    ROUGH_NUMBER,
    TEXT,
    TRUE,
    filled,
    is_among,
    is_numeric,
    mask,
    matches,
    name_words,
)
from graphshard.partition.values.date_forms import ANY_DATE, COMPACT_DATE, integers
from graphshard.partition.values.dates import NO_DATE, is_temporal
from graphshard.partition.values.lists import ANGLED, VECTOR

_STRAY_SHARE = 0.1
_TAGGED_SHARE = 0.05
_KEY_NAME = re.compile(
    r"(^|_)(id|zip\d?|zipcode|postal|postcode|postalcode|plz|fips)$|(zip|post|postal|area|pin)_?code$"
)
_COMPACT_DATE = f"{COMPACT_DATE}|^{NO_DATE[0]}$"
_TWO_NUMBERS = r"^(?P<first>[1-9]\d*),(?P<second>[1-9]\d?)$"
# Of the cells that are no numbers.
_PATTERNS = {
    "date": ANY_DATE,
    "phrase": r"\S\s+\S|\p{Han}{4}",
    "vector": VECTOR,
    "empty list": r"^(\[\s*\]|\{\})$",
    "object": r"""^\[?\{["'][^"']*["']:""",
    "[]": BRACKETED,
    "<>": ANGLED,
    "|": r"\|",
    ",": ",",
    ", ": ", ",
    ";": ";",
    "; ": "; ",
}
_NUMERIC_SIGNS = ("number", "code", "compact date", "no date", "rising pair", "other comma")
_SIGNS = ("filled", "boolean", "list", *_NUMERIC_SIGNS, *_PATTERNS)


def are_few(strays: int, readable: int) -> bool:
    """Whether a column of numbers or dates may have this many other cells."""
    return strays <= max(_STRAY_SHARE * (strays + readable), readable >= 3)


@dataclass
class Guess:
    """Counts the signs that a column's cells show."""

    name: str
    cells: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_SIGNS, 0))
    unusable: str = ""  # a type that cannot be encoded
    pair_example: str = ""
    skipped_rows: bool = False

    def merge(self, other: "Guess") -> None:
        self.cells = {sign: int(count + other.cells[sign]) for sign, count in self.cells.items()}
        self.unusable = self.unusable or other.unusable
        self.pair_example = self.pair_example or other.pair_example
        self.skipped_rows |= other.skipped_rows

    def add(self, piece: Piece) -> None:
        column = piece.chunk.columns[self.name]
        if not piece.fitted.all():
            column = column.filter(piece.fitted)
            self.skipped_rows = True
        if is_text(column):
            counted = column.value_counts()
            self._add_text(piece, filled(counted.field("values")), np.asarray(counted.field("counts")))
            return
        sign = _sign_of_type(column)
        if sign is None:
            if column.null_count < len(column):
                self.unusable = self.unusable or str(column.type)
            return
        cells = filled(column).drop_null()
        self.cells["filled"] += len(cells)
        self.cells[sign] += len(cells)
        if sign == "number" and len(cells) and pc.min(cells).as_py() >= 19000101:
            self.cells["compact date"] += int(matches(cells.cast(TEXT), _COMPACT_DATE).sum())

    def _add_text(self, piece: Piece, values: pa.Array, counts: np.ndarray) -> None:
        """`values` are distinct, and `counts` says how often each occurs."""
        is_filled = mask(values.is_valid())
        is_number = matches(values, NUMBER)
        if (is_filled & ~is_number).any():  # the long pattern takes a millisecond to compile
            is_number = matches(values, f"{WRITTEN_NUMBER}|{ROUGH_NUMBER}|{INFINITY}")
        self.cells["filled"] += counts[is_filled].sum()
        self.cells["number"] += counts[is_number].sum()
        self.cells["code"] += counts[matches(values, r"^0\d+$")].sum()
        self.cells["compact date"] += counts[matches(values, _COMPACT_DATE)].sum()
        self.cells["no date"] += counts[mask(is_among(values, NO_DATE[1:]))].sum()
        if piece.chunk.separator != ";":
            self._add_commas(piece, values.filter(is_number & matches(values, ",")))

        is_other = is_filled & ~is_number
        if not is_other.any():
            return
        values = values.filter(is_other)
        counts = counts[is_other]
        self.cells["boolean"] += counts[mask(is_among(values, (*TRUE, *FALSE)))].sum()
        for sign, pattern in _PATTERNS.items():
            self.cells[sign] += counts[matches(values, pattern)].sum()

    def _add_commas(self, piece: Piece, numbers: pa.Array) -> None:
        """Count which numbers with a comma could also be sets of two numbers, which are written in rising order."""
        if not len(numbers):
            return
        pairs = numbers.filter(matches(numbers, _TWO_NUMBERS) & (np.asarray(pc.binary_length(numbers)) < 18))
        fields = pc.extract_regex(pairs, _TWO_NUMBERS)
        rising = pairs.filter(integers(fields.field("first")) < integers(fields.field("second")))
        self.cells["rising pair"] += len(rising)
        self.cells["other comma"] += len(numbers) - len(rising)
        if len(rising) and not self.pair_example:
            self.pair_example = f"{piece.chunk.path}: column {self.name!r} has cells such as {rising[0].as_py()!r}"

    def _share(self, sign: str) -> float:
        return self.cells[sign] / max(self.cells["filled"], 1)

    def _nearly_all(self, *signs: str) -> bool:
        count = sum(self.cells[sign] for sign in signs)
        return self.cells[signs[0]] > 0 and are_few(self.cells["filled"] - count, count)

    @property
    def obstacle(self) -> str | None:
        """Why the column cannot be encoded, if that is so."""
        if self.unusable:
            return f"holds {self.unusable}"
        if self._nearly_all("vector", "empty list"):
            return "holds lists of numbers"
        if self.cells["filled"]:
            return None
        return "empty in the rows that training may use" if self.skipped_rows else "empty"

    @property
    def has_phrases(self) -> bool:
        return self._share("phrase") >= 0.25

    @property
    def _has_quantities(self) -> bool:
        """False if the column's numbers are codes, such as keys and postal codes."""
        return not self.cells["code"] and not _KEY_NAME.search(name_words(self.name))

    @property
    def kind(self) -> ColumnKind:
        """A category or tags may yet become text or `second_kind`, once their values have been counted."""
        if self._share("boolean") == 1:
            return "boolean"
        if self._nearly_all("date", "no date") or self._share("compact date") == 1:
            return "date"
        if self._has_comma_lists:
            return "tags"
        if self._nearly_all("number") and self._has_quantities:
            if self.cells["rising pair"] and not self.cells["other comma"]:
                raise InputError(
                    f"{self.pair_example}, which could have a decimal comma or be two tags. Give the column's kind "
                    "in `encode`: number or tags."
                )
            return "number"
        is_tagged = self._share("|") >= _TAGGED_SHARE or self._share("list") > 0
        return "tags" if is_tagged or self.separator in ("[]", "<>") else "category"

    @property
    def _has_comma_lists(self) -> bool:
        """Lists are written `a,b` or `a;b`. With a space it is more often a name or a sentence."""
        has_decimal_commas = self._share("number") >= 0.5 and not self.cells["rising pair"]
        if self.separator not in (",", ";") or has_decimal_commas:
            return False
        spaced = self.cells[f"{self.separator} "]
        tight = self.cells[self.separator] - spaced
        return tight > 4 * spaced and tight >= _TAGGED_SHARE * self.cells["filled"]

    @property
    def second_kind(self) -> ColumnKind | None:
        """`number` or `date` if most cells of a category are that, to fall back on if its values hardly repeat."""
        if self._share("number") >= 0.5 and self._has_quantities:
            return "number"
        return "date" if self._share("date") >= 0.5 else None

    @property
    def separator(self) -> TagSeparator:
        """How the column's cells are split, if they are tags."""
        if self._share("[]") > 0.5 and not self.cells["object"]:
            return "[]"
        if self._share("<>") > 0.5:
            return "<>"
        if self.cells["|"]:
            return "|"
        commas = self.cells[","] + self.cells["rising pair"] + self.cells["other comma"]
        if self.cells[";"] and 2 * self.cells[";"] >= commas:
            return ";"
        return "," if commas else "|"


def _sign_of_type(column: pa.Array) -> str | None:
    """What all filled cells of a typed column count as. None if they cannot be encoded."""
    if is_list(column):
        return "list" if column.type.value_type in (pa.string(), pa.large_string()) else None
    if pa.types.is_boolean(column.type):
        return "boolean"
    if is_temporal(column):
        return "date"
    return "number" if is_numeric(column) else None
