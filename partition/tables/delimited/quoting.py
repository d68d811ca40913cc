"""Works out how a text table quotes its cells, from the whole file, so that a stray quote never swallows a row."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.tables.dialect import Dialect
from graphshard.partition.tables.text import MAX_LINE_BYTES, TextFile, split_lines

_LINE_BREAK = r"(?:\r\n|\r|\n)"


class BrokenRow(Exception):
    """A row whose quotes do not follow the rules that were tried."""

    def __init__(self, start: bytes, offset: int) -> None:
        self.start = start  # the row's first bytes
        self.offset = offset  # of the row, in bytes


@dataclass(frozen=True)
class Quoting:
    """One way of quoting cells."""

    separator: str
    name: str  # double, if a quote inside a quoted cell is written "", or backslash, if \"
    has_bare_quotes: bool = False  # in cells that are not quoted, as in: the 12" mix
    is_padded: bool = False  # with spaces outside the quotes
    spans_lines: bool = False

    def whole_rows(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """The same text in blocks that end where a row does. Raises BrokenRow at a row that breaks the rules."""
        cell = self._cell
        separator = self._separator
        rows = f"^(?:(?:{cell}{separator})*{cell}{_LINE_BREAK})*"
        open_row = f'^(?:{cell}{separator})*{self._padding}"{self._inside}$'
        rest = b""
        done = 0
        for block in blocks:
            text = rest + block
            unmatched = pc.replace_substring_regex(pa.array([text], pa.large_binary()), rows, "")
            rest = unmatched[0].as_py()
            if len(rest) < len(text):
                yield text[: len(text) - len(rest)]
                done += len(text) - len(rest)
            if rest and (len(rest) > MAX_LINE_BYTES or not pc.match_substring_regex(unmatched, open_row)[0].as_py()):
                break
        if rest:
            raise BrokenRow(rest[:200], done)

    def for_arrow(self, rows: bytes) -> bytes:
        """Whole rows, rewritten where Arrow's parser would read them in another way."""
        quoted = f'"{self._inside}"'
        if self.is_padded and self._has_padding(rows):  # Arrow takes a quote after a space as text
            end = rf"{self._separator}\r\n"
            return re.sub(f" *({quoted}|[^{end}]*?) *([{end}])".encode(), rb"\1\2", rows)
        if self.name == "double":
            return rows
        # Arrow drops every backslash, so those that escape nothing are doubled. Spark escapes only inside quotes.
        if not self.has_bare_quotes:
            rows = re.sub(rf"({quoted})|(\\)".encode(), rb"\1\2\2", rows)
        return re.sub(rf'(\\["\\{self._separator}\r\n])|(\\)'.encode(), rb"\1\2\2", rows)

    def _has_padding(self, rows: bytes) -> bool:
        ends = [end.encode() for end in (self.separator, "\r", "\n")]
        return rows.startswith(b" ") or any(end + b" " in rows or b" " + end in rows for end in ends)

    @property
    def _separator(self) -> str:
        return f"\\x{ord(self.separator):02x}"

    @property
    def _padding(self) -> str:
        return " *" if self.is_padded else ""

    @property
    def _inside(self) -> str:
        """The pattern of what lies between a cell's quotes."""
        breaks = "" if self.spans_lines else r"\r\n"
        if self.name == "double":
            return f'(?:[^"{breaks}]|"")*'
        escaped = r"[\s\S]" if self.spans_lines else r"[^\r\n]"
        return rf'(?:[^"\\{breaks}]|\\{escaped})*'

    @property
    def _cell(self) -> str:
        end = rf"{self._separator}\r\n"
        if not self.has_bare_quotes:
            unquoted = f'[^"{end}]*'
        elif self.name == "backslash":
            unquoted = rf'(?:[^"\\{end}]|\\[^\r\n])*'
        else:
            unquoted = f'{self._padding}(?:[^"{self._padding[:1]}{end}][^{end}]*)?'
        return f'(?:{self._padding}"{self._inside}"{self._padding}|{unquoted})'


def has_usual_quotes(text: TextFile, dialect: Dialect) -> bool:
    """Whether each line is a row that quotes its cells as most programs do. `find_quoting` tries that first."""
    return _first_broken_row(text, dialect, Quoting(dialect.separator, "double")) is None


def find_quoting(text: TextFile, dialect: Dialect, options: TextOptions) -> Quoting | None:
    """The quoting that every row of a file with quotes follows. None if they are ordinary characters."""
    double = Quoting(dialect.separator, "double")
    backslash = Quoting(dialect.separator, "backslash")
    by_programs = [double, replace(double, is_padded=True), backslash, replace(backslash, has_bare_quotes=True)]
    by_hand = [replace(double, has_bare_quotes=True, is_padded=True), replace(double, has_bare_quotes=True)]
    failures: list[BrokenRow] = []
    if options.quotes:
        candidates = [each for each in by_programs + by_hand if each.name == options.quotes]
        return _first_fit(text, dialect, candidates, failures) or _refuse(text, dialect, failures)

    # Postgres, IMDb and most scripts write tab-separated files with no quoting at all.
    has_plain_header = not dialect.has_header or '"' not in text.first_lines(dialect.lines_above + 1)[-1]
    may_be_unquoted = dialect.separator == "\t" and has_plain_header
    quoting = _first_fit(text, dialect, by_programs, failures)
    if quoting is None and may_be_unquoted and _each_line_is_a_row(text, dialect, options):
        return None
    quoting = quoting or _first_fit(text, dialect, by_hand, failures) or _refuse(text, dialect, failures)

    # With one or two columns, an ordinary cell of several lines often looks like rows.
    is_wide = dialect.width > (1 if may_be_unquoted else 2)
    if not (quoting.spans_lines and is_wide and _each_line_is_a_row(text, dialect, options)):
        return quoting
    if may_be_unquoted:
        return None
    raise InputError(
        f"{text.path}, line {_line_of(failures[-1], text, dialect)} opens a quote that closes on a later line, "
        "yet each line has the cells of a whole row. If they are rows, give --quotes none. If they are one cell, "
        f"give --quotes {quoting.name}."
    )


def _first_fit(
    text: TextFile, dialect: Dialect, candidates: list[Quoting], failures: list[BrokenRow]
) -> Quoting | None:
    """The first of `candidates` that all rows follow. Adds to `failures` where each earlier one broke."""
    for candidate in candidates:
        for spans_lines in (False, True):
            quoting = replace(candidate, spans_lines=spans_lines)
            broken = _first_broken_row(text, dialect, quoting)
            if broken is None:
                return quoting
            failures.append(broken)
    return None


def _refuse(text: TextFile, dialect: Dialect, failures: list[BrokenRow]) -> NoReturn:
    furthest = max(failures, key=lambda broken: broken.offset)
    row = furthest.start.splitlines()[0].decode(errors="ignore")
    raise InputError(
        f"{text.path}, line {_line_of(furthest, text, dialect)} opens a quote that is never closed, or has text after "
        f'a closing quote: {row[:80]!r}. Inside a quoted cell, write each quote as "". If no cell is quoted, give '
        "--quotes none."
    )


def _first_broken_row(text: TextFile, dialect: Dialect, quoting: Quoting) -> BrokenRow | None:
    try:
        for _ in quoting.whole_rows(text.blocks(dialect.lines_above)):
            pass
    except BrokenRow as broken:
        return broken.with_traceback(None)
    return None


def _line_of(broken: BrokenRow, text: TextFile, dialect: Dialect) -> int:
    line = dialect.lines_above + 1
    offset = broken.offset
    for block in text.blocks(dialect.lines_above):
        if offset <= 0:
            break
        line += len(split_lines(block[:offset]))
        offset -= len(block)
    return line


def _each_line_is_a_row(text: TextFile, dialect: Dialect, options: TextOptions) -> bool:
    """Whether each line has the table's number of cells if quotes are ignored, blank lines and comments aside."""
    for block in text.blocks(dialect.lines_above + dialect.has_header):
        lines = split_lines(block)
        is_ragged = np.asarray(pc.count_substring(lines, dialect.separator)) != dialect.width - 1
        ragged = pc.utf8_trim_whitespace(lines.filter(is_ragged))
        is_skipped = np.asarray(pc.equal(ragged, ""))
        for mark in options.comment_marks:
            is_skipped = is_skipped | np.asarray(pc.starts_with(ragged, mark))
        if not is_skipped.all():
            return False
    return True
