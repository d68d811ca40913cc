"""Numbers as people write them. What a comma or a point means is decided once for a column, from all of its rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import is_text
from graphshard.errors import InputError
from graphshard.partition.tables.table_file import TableFile

NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"

_EXPONENT = r"([eE][-+]?\d+)?"
# After its sign, a number has the first of these shapes that fits.
_SHAPES = {
    "whole": rf"\d+{_EXPONENT}",
    "1.200": r"[1-9]\d{0,2}\.\d\d0",
    "1.234": r"[1-9]\d{0,2}\.\d{3}",
    "1,234": r"[1-9]\d{0,2},\d{3}",
    "0.5": rf"(\d+\.\d*|\.\d+){_EXPONENT}",
    "0,5": rf"(\d+,\d*|,\d+){_EXPONENT}",
    "1.234,5": r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?",
    "1,234.5": r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?",
}
_SHOW_DECIMAL_POINT = {"0.5", "1,234.5"}
_SHOW_DECIMAL_COMMA = {"0,5", "1.234,5"}
_MAYBE_GROUPED = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+$"
_BARE_NUMBER = rf"^[-+]?({'|'.join(_SHAPES.values())})$"

_GAP = r"[ '’\x{a0}\x{202f}\x{2009}]"  # noqa: RUF001
_SPACED = rf"\d{{1,3}}({_GAP}\d{{3}})+([.,]\d+)?"
_LAKHS = r"\d\d?(,\d\d)+,\d{3}(\.\d+)?"
_SIGN = r"[-+\x{2212}]"
_CURRENCY = rf"\p{{Sc}}{_GAP}*"
_DIGITS = f"({'|'.join([*_SHAPES.values(), _SPACED, _LAKHS])})"
_AMOUNT = rf"(({_CURRENCY})?{_DIGITS}({_GAP}?[\p{{Sc}}%])?)"
ACCOUNTING_ZERO = rf"^({_CURRENCY}-|-{_GAP}*\p{{Sc}})$"
_WRITTEN_FORMS = (
    rf"^{_SIGN}?{_AMOUNT}$",
    rf"^{_CURRENCY}{_SIGN}{_DIGITS}$",
    rf"^({_CURRENCY})?\({_AMOUNT}\)$",  # an accountant's minus
    rf"^{_AMOUNT}-$",
    ACCOUNTING_ZERO,
)
WRITTEN_NUMBER = "|".join(_WRITTEN_FORMS)

Examples = dict[str, tuple[int, str]]  # for each shape that occurs in a column: a row's number, and its cell


@dataclass(frozen=True)
class NumberNotes:
    """What reading some of a file's numbers has found, by the index of their column."""

    currencies: dict[int, set[str]]
    remarks: dict[int, str]


class WrittenNumbers:
    """Rewrites the numbers in one file's text cells in the form that Arrow parses."""

    def __init__(self, file: TableFile, columns: Iterable[int]) -> None:
        """`columns` may show the file's convention. They are read only if a cell is ambiguous."""
        self._file = file
        self._columns = list(columns)
        self._currencies: dict[int, set[str]] = defaultdict(set)
        self.remarks: dict[int, str] = {}

    def notes(self) -> NumberNotes:
        return NumberNotes({index: set(signs) for index, signs in self._currencies.items()}, dict(self.remarks))

    def add_notes(self, notes: NumberNotes) -> None:
        """Take over what was found in rows that were read elsewhere. Raises an InputError if it does not fit."""
        self.remarks.update(notes.remarks)
        for index, signs in notes.currencies.items():
            self._require_one_currency(index, signs)

    def plain(self, index: int, cells: pa.Array) -> pa.Array:
        """The text `cells` of column `index` like `-1234.5`, with null where they are no numbers."""
        if _all_match(cells, NUMBER) and not _may_be_grouped(cells):
            return cells
        bare = undecorated(cells)
        if bare is not cells:
            signs = pc.extract_regex(cells.filter(bare.is_valid()), r"(?P<sign>\p{Sc})").drop_null().field("sign")
            self._require_one_currency(index, pc.unique(signs).to_pylist())
        cells = bare
        has_commas = pc.any(pc.match_substring(cells, ",")).as_py()
        if not has_commas and not _may_be_grouped(cells):
            return pc.if_else(pc.match_substring_regex(cells, NUMBER), cells, None)
        if self._has_decimal_commas(index):
            cells = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
        else:
            cells = pc.replace_substring(cells, ",", "")
        return pc.if_else(pc.match_substring_regex(cells, NUMBER), cells, None)

    def _require_one_currency(self, index: int, signs: Iterable[str]) -> None:
        seen = self._currencies[index]
        seen.update(signs)
        if len(seen) > 1:
            raise InputError(
                f"{self._file.path}: column {self._file.names[index]!r} has amounts in {' and '.join(sorted(seen))}, "
                "which cannot be compared. Convert them, or put the currency in a column of its own."
            )

    @cached_property
    def _survey(self) -> tuple[dict[int, Examples], set[str]]:
        """Each column's examples, and the shapes that occur in the columns that hold mostly numbers."""
        examples: dict[int, Examples] = defaultdict(dict)
        surplus: Counter[int] = Counter()  # of numbers over other text
        for rows, columns in self._file.read(self._columns, range(len(self._file.segments))):
            for index, column in zip(self._columns, columns, strict=True):
                if not is_text(column):
                    continue
                cells = undecorated(pc.utf8_trim_whitespace(column))
                numbers = len(cells) - cells.null_count
                filled = pc.sum(pc.not_equal(column, ""), min_count=0).as_py()
                surplus[index] += numbers - (filled - numbers)
                for shape, position in _first_of_each_shape(cells).items():
                    examples[index].setdefault(shape, (int(rows[position]), cells[position].as_py()))
        in_file = {shape for index in examples if surplus[index] >= 0 for shape in examples[index]}
        return examples, in_file

    def _has_decimal_commas(self, index: int) -> bool:
        examples, in_file = self._survey
        own = examples[index]
        in_file = in_file | own.keys()
        commas = [shape for shape in ("0,5", "1,234", "1.234,5") if shape in own]
        points = [shape for shape in ("1.200", "1.234") if shape in own]
        if own.keys() & _SHOW_DECIMAL_POINT:
            for shape in sorted(own.keys() & _SHOW_DECIMAL_COMMA):
                raise self._ambiguous(index, "comma", own[shape])
            return False
        if not commas and not points:
            return False
        if "1,234.5" in in_file and not in_file & _SHOW_DECIMAL_COMMA:
            return False

        # Spreadsheets write semicolons where the comma is decimal.
        is_european = self._file.separator == ";" and "0.5" not in in_file
        if commas == ["1,234"] and not is_european:
            raise self._ambiguous(index, "comma", own["1,234"])
        if points and ("1.234,5" not in in_file or "0.5" in in_file):
            has_commas = commas or in_file & _SHOW_DECIMAL_COMMA or (is_european and "1,234" in in_file)
            # No program writes 1.200 beside 950 for decimals.
            if has_commas or (is_european and {"1.200", "whole"} <= own.keys()):
                raise self._ambiguous(index, "point", own[points[0]])
            return False

        cell = own[(commas or points)[0]][1]
        value = cell.replace(".", "").replace(",", ".")
        name = self._file.names[index]
        self.remarks[index] = f"{self._file.path}: read column {name!r} with decimal commas, so {cell} is {value}."
        return True

    def _ambiguous(self, index: int, mark: str, example: tuple[int, str]) -> InputError:
        row, cell = example
        return InputError(
            f"{self._file.path}, {'line' if self._file.separator else 'row'} {row}: in column "
            f"{self._file.names[index]!r}, the {mark} in {cell!r} could be decimal or could group thousands. "
            "Save the numbers with decimal points and no grouping."
        )


def undecorated(cells: pa.Array) -> pa.Array:
    """Each `WRITTEN_NUMBER` with only its sign, digits, points and commas. Other cells become null."""
    if _all_match(cells, _BARE_NUMBER):
        return cells
    cells = pc.if_else(pc.match_substring_regex(cells, WRITTEN_NUMBER), cells, None)
    cells = pc.replace_substring_regex(cells, ACCOUNTING_ZERO, "0")
    cells = pc.replace_substring_regex(cells, rf"{_GAP}|[\p{{Sc}}%)]", "")
    cells = pc.replace_substring_regex(cells, r"[(\x{2212}]", "-")
    cells = pc.replace_substring_regex(cells, "^(.+)-$", r"-\1")
    is_in_lakhs = pc.match_substring_regex(cells, f"^[-+]?{_LAKHS}$")
    return pc.if_else(is_in_lakhs, pc.replace_substring(cells, ",", ""), cells)


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py())


def _may_be_grouped(cells: pa.Array) -> bool:
    """Whether there are points, and the first cells that have one are all like 1.234."""
    with_points = cells.filter(pc.match_substring(cells, "."))[:64]
    return len(with_points) > 0 and _all_match(with_points, _MAYBE_GROUPED)


def _first_of_each_shape(cells: pa.Array) -> dict[str, int]:
    """For each shape among the `undecorated` cells: the position of the first that has it."""
    positions = {}
    for shape, pattern in _SHAPES.items():
        if cells.null_count == len(cells):
            break
        fits = pc.match_substring_regex(cells, rf"^[-+]?{pattern}$")
        position = pc.index(fits, True).as_py()
        if position >= 0:
            positions[shape] = position
            cells = pc.if_else(fits, None, cells)
    return positions
