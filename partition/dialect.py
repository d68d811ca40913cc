"""Works out a text table's separator and header from its first lines, or says why it cannot."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from graphshard.errors import InputError

SAMPLE_LINES = 500
WHITESPACE = " "
_SEPARATORS = (",", "\t", ";", "|", WHITESPACE)
_OTHER_NAMES = {
    "src": ("source", "from", "src_id", "source_id"),
    "dst": ("target", "to", "dst_id", "target_id", "destination", "dest"),
    "id": ("node_id", "node"),
}
_INTEGER = re.compile(r"[-+]?\d+")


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
    for pool, choices in ((names, [wanted]), (folded, [_folded(wanted)]), (folded, _OTHER_NAMES.get(wanted, ()))):
        if found := [index for index, name in enumerate(pool) if name in choices]:
            return found
    return []


def _cells(line: str, separator: str) -> list[str]:
    if separator == WHITESPACE:
        return line.split()
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return line.split(separator)


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "%"))


def _is_blank(line: str) -> bool:
    return not line.strip(" \t,;|")


def sniff(path: Path, lines: list[str], keys: list[str], given: list[str] | None) -> Dialect:
    """`keys` are the columns that must be there. `given` names the columns of a file with no header."""
    rows = [number for number, line in enumerate(lines) if not (_is_blank(line) or _is_comment(line))]
    if not given and (dialect := _find_header(path, lines, rows, keys)):
        return dialect
    if not rows:
        return Dialect(WHITESPACE, given or keys, len(lines), False)

    line = lines[rows[0]]
    fitting = [
        s for s in _SEPARATORS if len(_cells(line, s)) > 1 and len(given or _cells(line, s)) == len(_cells(line, s))
    ]
    separator = fitting[0] if fitting else ","
    if separator == "\t" and len(line.split()) > len(_cells(line, "\t")) and line.split()[0].isdecimal() and not given:
        separator = WHITESPACE  # KONECT mixes tabs and spaces
    cells = _cells(line, separator)
    if given:
        return Dialect(separator, given, rows[0], False)
    is_numbered = len(cells) >= len(keys) and all(_INTEGER.fullmatch(cell.strip()) for cell in cells[: len(keys)])
    if is_numbered and (len(keys) > 1 or len(cells) == 1):
        return Dialect(separator, [*keys, *(f"column {i + 1}" for i in range(len(keys), len(cells)))], rows[0], False)
    raise InputError(
        f"{path} has no header that names {' and '.join(map(repr, keys))}: line {rows[0] + 1} is {line[:80]!r}. "
        "Rename the columns, or name yours in graph.yaml (with `columns: [...]` if the file has no header)."
    )


def _find_header(path: Path, lines: list[str], rows: list[int], keys: list[str]) -> Dialect | None:
    found = []
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            names = _cells(line.lstrip("#% ") if separator == WHITESPACE else line, separator)
            if all(matching_columns(names, key) for key in keys):
                following = next((row for row in rows if row > number), None)
                fits = following is None or len(_cells(lines[following], separator)) == len(names)
                is_prose = separator == WHITESPACE or _is_comment(line)
                if fits or not is_prose:
                    found.append((not fits, separator == WHITESPACE, _is_comment(line), number, separator, names))
                break
        if found and not any(found[-1][:3]):
            break
    if not found:
        return None
    *_, number, separator, names = min(found)
    for row in (row for row in rows if row < number):
        cells = _cells(lines[row], separator)
        has_keys = len(cells) == len(names) and all(cells[matching_columns(names, key)[0]].strip() for key in keys)
        if has_keys and (sum(bool(cell.strip()) for cell in cells) > 1 or _INTEGER.fullmatch(cells[0].strip())):
            raise InputError(
                f"{path}: line {number + 1} looks like the header, but line {row + 1} above it looks like a row. "
                "Put the header first, or start the lines above it with #."
            )
    return Dialect(separator, names, number, True)
