"""Decides what commas and points mean in a text file's numbers: once for each column, from all of its rows."""

from collections.abc import Iterable
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.tables.delimited import DelimitedFile

MISSING_NUMBERS = ("nan", "na", "n/a", "#n/a", "null", "none")
_EXPONENT = r"([eE][-+]?\d+)?"
# A cell has the first of these shapes that fits, after its sign.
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
_ANY_NUMBER = rf"(?i)^([-+]?({'|'.join(_SHAPES.values())})|{'|'.join(MISSING_NUMBERS)}|)$"
_BARE_NUMBER = rf"^([-+]?({'|'.join(_SHAPES.values())})|)$"
_MAYBE_GROUPED = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+$"
_GAP = r"[ '’\x{a0}\x{202f}\x{2009}]"  # noqa: RUF001
_SPACED = rf"\d{{1,3}}({_GAP}\d{{3}})+([.,]\d+)?"
_LAKHS = r"\d\d?(,\d\d)+,\d{3}(\.\d+)?"
_SIGN, _UNIT = r"[-+\x{2212}]", rf"({_GAP}?[\p{{Sc}}%])"
_DIGITS = f"({'|'.join([*_SHAPES.values(), _SPACED, _LAKHS])})"
_AMOUNT = rf"((\p{{Sc}}{_GAP}?)?{_DIGITS}{_UNIT}?)"
# Also with a currency sign, a percent sign, spaces between thousands, or an accountant's minus.
WRITTEN_NUMBER = rf"^({_SIGN}?{_AMOUNT}|\p{{Sc}}{_GAP}?{_SIGN}{_DIGITS}|(\p{{Sc}}{_GAP}?)?\({_AMOUNT}\)|{_AMOUNT}-)$"
Examples = dict[str, tuple[int, str]]  # for each shape that occurs: a line, and the cell there


class Decimals:
    def __init__(self, file: DelimitedFile, columns: Iterable[int]) -> None:
        """`columns` are those whose numbers show the file's convention. They are read only if a cell is ambiguous."""
        self._file, self._columns = file, list(columns)
        self.remarks: dict[int, str] = {}

    def with_points(self, index: int, cells: pa.Array) -> pa.Array:
        """`cells` of column `index`, with decimal points and no grouping. Text comes back unchanged."""
        if not pc.any(pc.match_substring(cells, ",")).as_py():
            dotted = cells.filter(pc.match_substring(cells, "."))[:64]
            if not pc.all(pc.match_substring_regex(dotted, _MAYBE_GROUPED)).as_py():
                return cells
        if not _are_numbers(cells) or not self._has_decimal_commas(index):
            return cells
        return pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")

    def _prepared(self, cells: pa.Array) -> pa.Array:
        return cells

    @cached_property
    def _examples(self) -> dict[int, Examples]:
        """For each column that holds only numbers."""
        found: dict[int, Examples] = {index: {} for index in self._columns}
        for lines, columns in self._file.read(self._columns):
            for index, cells in zip(self._columns, columns, strict=True):
                if index not in found or not _are_numbers(cells := self._prepared(cells)):
                    found.pop(index, None)
                    continue
                for shape, pattern in _SHAPES.items():
                    fits = pc.match_substring_regex(cells, rf"^[-+]?{pattern}$")
                    if (row := pc.index(fits, True).as_py()) >= 0:
                        found[index].setdefault(shape, (lines[row], cells[row].as_py()))
                        cells = pc.if_else(fits, "", cells)
        return found

    def _has_decimal_commas(self, index: int) -> bool:
        own, name = self._examples.get(index, {}), self._file.names[index]
        in_file = {shape for examples in self._examples.values() for shape in examples}
        commas = [shape for shape in ("1,234.5", "0,5", "1,234", "1.234,5") if shape in own]
        dots = [shape for shape in ("1.200", "1.234") if shape in own]
        # Semicolons are what spreadsheets write where the comma is decimal.
        is_european = self._file.separator == ";" and "0.5" not in in_file
        if not commas and ("0.5" in own or not dots):
            return False
        if "0.5" in own or "1,234.5" in own or (commas == ["1,234"] and not is_european):
            raise self._ambiguous(name, "comma", own[commas[0]])
        if dots and ("1.234,5" not in in_file or "0.5" in in_file):
            has_commas = commas or in_file & {"0,5", "1.234,5"} or (is_european and "1,234" in in_file)
            # No program writes 1.200 beside 950 for decimals.
            if has_commas or (is_european and {"1.200", "whole"} <= set(own)):
                raise self._ambiguous(name, "point", own[dots[0]])
            return False
        cell = own[(commas or dots)[0]][1]
        self.remarks[index] = (
            f"{self._file.path}: read column {name!r} with decimal commas, so {cell} is "
            f"{cell.replace('.', '').replace(',', '.')}."
        )
        return True

    def _ambiguous(self, name: str, mark: str, example: tuple[int, str]) -> InputError:
        return InputError(
            f"{self._file.path}, line {example[0]}: in column {name!r}, the {mark} in {example[1]!r} could be "
            "decimal or could group thousands. Save the numbers with decimal points and no grouping."
        )


class WrittenNumbers(Decimals):
    """For columns that may also have gaps, stray text, and the signs that `WRITTEN_NUMBER` allows."""

    def plain(self, index: int, cells: pa.Array) -> pa.Array:
        """`cells` of column `index` like `-1234.5`, and empty where they are no numbers."""
        cells = self.with_points(index, undecorated(cells))
        return pc.replace_substring(cells, ",", "") if pc.any(pc.match_substring(cells, ",")).as_py() else cells

    def _prepared(self, cells: pa.Array) -> pa.Array:
        return undecorated(cells)

    def _has_decimal_commas(self, index: int) -> bool:
        own = self._examples[index].keys()
        in_file = {shape for examples in self._examples.values() for shape in examples}
        if own & {"0.5", "1,234.5"} and not own & {"0,5", "1.234,5"}:
            return False  # any commas group thousands
        if "1,234.5" in in_file and not in_file & {"0,5", "1.234,5"}:
            return False
        return super()._has_decimal_commas(index)


def undecorated(cells: pa.Array) -> pa.Array:
    """Each `WRITTEN_NUMBER` with only its sign, digits, points and commas. Other cells become empty."""
    if pc.all(pc.match_substring_regex(cells, _BARE_NUMBER), min_count=0).as_py():
        return cells
    cells = pc.if_else(pc.match_substring_regex(cells, WRITTEN_NUMBER), cells, "")
    cells = pc.replace_substring_regex(cells, rf"{_GAP}|[\p{{Sc}}%)]", "")
    cells = pc.replace_substring_regex(pc.replace_substring_regex(cells, r"[(\x{2212}]", "-"), "^(.+)-$", r"-\1")
    return pc.if_else(pc.match_substring_regex(cells, f"^[-+]?{_LAKHS}$"), pc.replace_substring(cells, ",", ""), cells)


def _are_numbers(cells: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, _ANY_NUMBER)).as_py())
