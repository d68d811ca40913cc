"""Works out a text table's separator and header from its first lines, and finds columns by name."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.tables.storage.location import Location

SAMPLE_LINES = 500
WHITESPACE = " "
MARKED_ID = r"^\s*[#%][^\s#%]"  # such as #ml, which looks like an ID, while `# ml` looks like a comment
JODIE_FEATURES = "comma_separated_list_of_features"  # as a header's last name, it stands for all further cells
_SEPARATORS = (",", "\t", ";", "|", WHITESPACE)
_OTHER_NAMES = {
    "src": ("source", "from", "src_id", "source_id"),
    "dst": ("target", "to", "dst_id", "target_id", "destination", "dest"),
    "id": ("node_id", "node"),
}
_RARER_NAMES = {
    "src": ("node_1", "node1", "id_1", "id1", "from_id", "source_node"),
    "dst": ("node_2", "node2", "id_2", "id2", "to_id", "target_node"),
}
_INTEGER = re.compile(r"[-+]?\d+(\.0+)?")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: list[str]
    lines_above: int  # before the header, or before the first row if there is none
    has_header: bool
    extra_cells: int = 0  # that belong to the last column

    @property
    def width(self) -> int:
        """The number of cells in a row."""
        return len(self.names) + self.extra_cells


class Header:
    """The names of a file's columns, indexed so that finding one takes constant time."""

    def __init__(self, names: Sequence[str]) -> None:
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_normal_name: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self._by_name[name].append(index)
            self._by_normal_name[_normalized(name)].append(index)

    def find(self, wanted: str) -> list[int]:
        """The columns named exactly so; or else but for case and spaces; or else by a common other name."""
        if wanted in self._by_name:
            return list(self._by_name[wanted])
        for choices in ([_normalized(wanted)], _OTHER_NAMES.get(wanted, ()), _RARER_NAMES.get(wanted, ())):
            found = [index for choice in choices for index in self._by_normal_name.get(choice, ())]
            if found:
                return sorted(found)
        return []


@lru_cache(maxsize=32)
def header_of(names: tuple[str, ...]) -> Header:
    return Header(names)


def matching_columns(names: Sequence[str], wanted: str) -> list[int]:
    """The indices of the columns among `names` that `wanted` may mean. See `Header.find`."""
    return header_of(tuple(names)).find(wanted)


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("#%").strip().casefold())


def cells_of(line: str, separator: str) -> list[str]:
    if separator == WHITESPACE:
        return [re.sub(r'^"(.*)"$', r"\1", word) for word in line.split()]
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return line.split(separator)


def sniff(path: Location, lines: list[str], keys: list[str], given: list[str] | None, options: TextOptions) -> Dialect:
    """The dialect that a file's first `lines` show.

    `keys` are the columns that must be there. `given` names the columns of a file with no header.
    """
    filled = [number for number, line in enumerate(lines) if line.strip(" \t,;|")]
    rows = [number for number in filled if not lines[number].lstrip().startswith(options.comment_marks)]
    if keys and not given:
        separators = [options.delimiter] if options.delimiter else list(_SEPARATORS)
        dialect = _find_header(path, lines, rows, keys, separators)
        if dialect:
            return dialect
    if given and not rows and options.comment is None:
        rows = [number for number in filled if re.match(MARKED_ID, lines[number])]
    if not rows:
        return Dialect(options.delimiter or WHITESPACE, given or keys, len(lines), has_header=False)

    line = lines[rows[0]]
    separator = options.delimiter or _separator_of([lines[row] for row in rows], given)
    cells = cells_of(line, separator)
    if given:
        return Dialect(separator, given, rows[0], has_header=cells[-1:] == [JODIE_FEATURES])
    if not keys:
        return _first_full_line_as_header(path, lines, rows, separator)
    is_numbered = len(cells) >= len(keys) and all(_INTEGER.fullmatch(cell.strip()) for cell in cells[: len(keys)])
    if is_numbered and (len(keys) > 1 or len(cells) == 1):
        others = [f"column {index + 1}" for index in range(len(keys), len(cells))]
        return Dialect(separator, [*keys, *others], rows[0], has_header=False)
    raise InputError(
        f"{path} has no header that names {' and '.join(map(repr, keys))}: line {rows[0] + 1} is {line[:80]!r}. "
        "Rename the columns, or name yours in graph.yaml (with `columns: [...]` if the file has no header). "
        "For an unusual file, give --delimiter or --encoding."
    )


def _separator_of(rows: list[str], given: list[str] | None) -> str:
    """The separator that gives the most rows the same number of cells."""

    def agreeing(separator: str) -> int:
        widths = Counter(len(cells_of(row, separator)) for row in rows if separator in row or separator == WHITESPACE)
        del widths[1]
        return widths[len(given)] if given else max(widths.values(), default=0)

    # A stray row must not turn a CSV file with spaces after its commas into one that is separated by spaces.
    counts = {separator: agreeing(separator) for separator in _SEPARATORS}
    best = next(separator for separator, count in counts.items() if count >= 0.9 * max(counts.values()))
    if best == "," and not given:  # each row may have one decimal comma, while the header has none
        best = next((other for other in ";\t" if counts[other] >= counts[","] and _is_commoner(other, rows)), best)
    has_spaces = not given and any(" " in row.strip() for row in rows) and rows[0].split()[0].isdecimal()
    mixes_tabs_and_spaces = best == "\t" and has_spaces and counts[WHITESPACE] == len(rows)  # as KONECT's files do
    return WHITESPACE if mixes_tabs_and_spaces else best


def _is_commoner(separator: str, rows: list[str]) -> bool:
    """Whether it gives the rows more cells than a comma does."""
    return sum(len(cells_of(row, separator)) - len(cells_of(row, ",")) for row in rows) > 0


def _groups_columns(cells: list[str], below: list[str]) -> bool:
    """Whether a line is the upper of two header lines: it is half empty, and the next has a word in every cell."""
    return 2 * sum(map(bool, cells)) <= len(cells) and all(name.strip()[:1].isalpha() for name in below)


def _first_full_line_as_header(path: Location, lines: list[str], rows: list[int], separator: str) -> Dialect:
    """For a table with no key to look for. A line above the header that fills only one cell is a title."""
    if separator == WHITESPACE and len(lines[rows[0]].split()) == 1:
        separator = ","  # one column, whose cells hold spaces
    cells = {row: cells_of(lines[row], separator) for row in rows}
    width = Counter(map(len, cells.values())).most_common(1)[0][0]
    least_filled = 2 if width > 2 else 1
    is_full = {row: len(cells[row]) > 1 and sum(map(bool, cells[row])) >= least_filled for row in rows}
    number, *later = [row for row in rows if is_full[row]] or rows
    if later and _groups_columns(cells[number], cells[later[0]]):
        number = later[0]
    if all(_NUMBER.fullmatch(name.strip()) for name in cells[number]):
        raise InputError(
            f"{path} has no header: line {number + 1} is {lines[number][:80]!r}. Add one, or name the columns in "
            "graph.yaml with `columns: [...]`."
        )
    return Dialect(separator, cells[number], number, has_header=True)


class _Candidate(NamedTuple):
    """A line that names all the keys. The least one is the header."""

    is_unlike_next_row: bool
    is_split_by_spaces: bool
    is_comment: bool
    number: int
    dialect: Dialect


def _find_header(
    path: Location, lines: list[str], rows: list[int], keys: list[str], separators: list[str]
) -> Dialect | None:
    candidates = []
    for number in range(len(lines)):
        candidate = _as_header(lines, number, rows, keys, separators)
        if candidate is None:
            continue
        candidates.append(candidate)
        if not (candidate.is_unlike_next_row or candidate.is_split_by_spaces or candidate.is_comment):
            break
    if not candidates:
        return None

    dialect = min(candidates).dialect
    for row in rows:
        if row < dialect.lines_above and _looks_like_row(lines[row], dialect, keys):
            raise InputError(
                f"{path}: line {dialect.lines_above + 1} looks like the header, but line {row + 1} above it looks "
                "like a row. Put the header first, or start the lines above it with #."
            )
    return dialect


def _as_header(
    lines: list[str], number: int, rows: list[int], keys: list[str], separators: list[str]
) -> _Candidate | None:
    line = lines[number]
    if not any(letter.isalpha() for letter in line) and any(key[:1].isalpha() for key in keys):
        return None  # spares a file of numbers the search
    for separator in separators:
        is_split_by_spaces = separator == WHITESPACE
        names = cells_of(line.lstrip("#% ") if is_split_by_spaces else line, separator)
        if not all(matching_columns(names, key) for key in keys):
            continue
        next_row = next((lines[row] for row in rows if row > number), None)
        width = len(names) if next_row is None else len(cells_of(next_row, separator))
        extra_cells = max(width - len(names), 0) if names[-1] == JODIE_FEATURES else 0
        is_unlike_next_row = width != len(names) + extra_cells
        is_comment = number not in rows
        if is_unlike_next_row and (is_split_by_spaces or is_comment):
            return None
        dialect = Dialect(separator, names, number, has_header=True, extra_cells=extra_cells)
        return _Candidate(is_unlike_next_row, is_split_by_spaces, is_comment, number, dialect)
    return None


def _looks_like_row(line: str, dialect: Dialect, keys: list[str]) -> bool:
    cells = [cell.strip() for cell in cells_of(line, dialect.separator)]
    if len(cells) != dialect.width:
        return False
    has_keys = all(cells[matching_columns(dialect.names, key)[0]] for key in keys)
    return has_keys and (sum(map(bool, cells)) > 1 or bool(_INTEGER.fullmatch(cells[0])))
