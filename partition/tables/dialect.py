"""Works out a text table's separator and header from its first lines, or says why it cannot."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions

SAMPLE_LINES = 500
WHITESPACE = " "
MARKED_ID = r"^\s*[#%][^\s#%]"  # such as #ml, which may be an ID; `# ml` reads as a comment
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


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: list[str]
    lines_above: int  # before the header, or before the first row if there is none
    has_header: bool


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("#%").strip().casefold())


def matching_columns(names: list[str], wanted: str) -> list[int]:
    """The columns named exactly so; or else but for case and spaces; or else by a common other name."""
    folded = [_folded(name) for name in names]
    others = [(folded, table.get(wanted, ())) for table in (_OTHER_NAMES, _RARER_NAMES)]
    for pool, choices in ((names, [wanted]), (folded, [_folded(wanted)]), *others):
        if found := [index for index, name in enumerate(pool) if name in choices]:
            return found
    return []


def cells_of(line: str, separator: str) -> list[str]:
    if separator == WHITESPACE:
        return line.split()
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return line.split(separator)


def _is_blank(line: str) -> bool:
    return not line.strip(" \t,;|")


def sniff(path: Path, lines: list[str], keys: list[str], given: list[str] | None, options: TextOptions) -> Dialect:
    """`keys` are the columns that must be there. `given` names the columns of a file with no header."""
    filled = [number for number, line in enumerate(lines) if not _is_blank(line)]
    rows = [number for number in filled if not lines[number].lstrip().startswith(options.comment_marks)]
    separators = [options.delimiter] if options.delimiter else list(_SEPARATORS)
    if not given and (dialect := _find_header(path, lines, rows, keys, separators)):
        return dialect
    if given and not rows and options.comment is None:
        rows = [number for number in filled if re.match(MARKED_ID, lines[number])]
    if not rows:
        return Dialect(options.delimiter or WHITESPACE, given or keys, len(lines), False)

    line = lines[rows[0]]
    separator = options.delimiter or _separator_of([lines[row] for row in rows], given)
    cells = cells_of(line, separator)
    if given:
        return Dialect(separator, given, rows[0], False)
    is_numbered = len(cells) >= len(keys) and all(_INTEGER.fullmatch(cell.strip()) for cell in cells[: len(keys)])
    if is_numbered and (len(keys) > 1 or len(cells) == 1):
        return Dialect(separator, [*keys, *(f"column {i + 1}" for i in range(len(keys), len(cells)))], rows[0], False)
    raise InputError(
        f"{path} has no header that names {' and '.join(map(repr, keys))}: line {rows[0] + 1} is {line[:80]!r}. "
        "Rename the columns, or name yours in graph.yaml (with `columns: [...]` if the file has no header). "
        "For an unusual file, give --delimiter or --encoding."
    )


def _separator_of(rows: list[str], given: list[str] | None) -> str:
    """For a file with no header: the separator that gives the most rows the same number of cells."""

    def agreeing(separator: str) -> int:
        widths = Counter(width for row in rows if (width := len(cells_of(row, separator))) > 1)
        return widths[len(given)] if given else max(widths.values(), default=0)

    # A stray row must not turn a CSV file with spaces after its commas into one that is separated by spaces.
    counts = {separator: agreeing(separator) for separator in _SEPARATORS}
    best = next(separator for separator, count in counts.items() if count >= 0.9 * max(counts.values()))
    has_spaces = not given and any(" " in row.strip() for row in rows) and rows[0].split()[0].isdecimal()
    return WHITESPACE if best == "\t" and has_spaces and counts[WHITESPACE] == len(rows) else best  # as in KONECT


def _find_header(
    path: Path, lines: list[str], rows: list[int], keys: list[str], separators: list[str]
) -> Dialect | None:
    found = []
    for number, line in enumerate(lines):
        for separator in separators:
            names = cells_of(line.lstrip("#% ") if separator == WHITESPACE else line, separator)
            if all(matching_columns(names, key) for key in keys):
                following = next((row for row in rows if row > number), None)
                fits = following is None or len(cells_of(lines[following], separator)) == len(names)
                is_comment = number not in rows
                if fits or not (separator == WHITESPACE or is_comment):
                    found.append((not fits, separator == WHITESPACE, is_comment, number, separator, names))
                break
        if found and not any(found[-1][:3]):
            break
    if not found:
        return None
    *_, number, separator, names = min(found)
    for row in (row for row in rows if row < number):
        cells = cells_of(lines[row], separator)
        has_keys = len(cells) == len(names) and all(cells[matching_columns(names, key)[0]].strip() for key in keys)
        if has_keys and (sum(bool(cell.strip()) for cell in cells) > 1 or _INTEGER.fullmatch(cells[0].strip())):
            raise InputError(
                f"{path}: line {number + 1} looks like the header, but line {row + 1} above it looks like a row. "
                "Put the header first, or start the lines above it with #."
            )
    return Dialect(separator, names, number, True)
