"""Reads a text table with every cell as text, so that `007` and `NA` stay what they are."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.tables.dialect import MARKED_ID, SAMPLE_LINES, WHITESPACE, cells_of, matching_columns, sniff
from graphshard.partition.tables.text import BLOCK_BYTES, TextFile

Rows = tuple[np.ndarray, list[pa.Array]]  # line numbers, and columns
Note = Callable[[str, np.ndarray | list[int]], None]  # counts lines under a key of `_REMARKS`
_REMARKS = {
    "title": "skipped {} line(s) above the header, from line {}.",
    "comment": "skipped {} comment line(s), from line {}. If they are rows, give --comment none.",
    "header": "skipped {} repeat(s) of the header, from line {}.",
    "marked": "kept {} row(s) that start with # or %, from line {}. If they are comments, give --comment '#'.",
}


@dataclass
class _Tally:
    count: int
    first: int


class DelimitedFile:
    """A text table. Comments and spaces are decided once for the whole file, so the order of rows cannot matter."""

    def __init__(self, path: Path, keys: list[str], header: list[str] | None, options: TextOptions) -> None:
        self.path, self._options = path, options
        self._text = TextFile(path, options.encoding)
        sample = self._text.first_lines(SAMPLE_LINES)
        self._dialect = sniff(path, sample, keys, header, options)
        self.names, self.separator = self._dialect.names, self._dialect.separator
        above = dict(enumerate(sample[: self._dialect.lines_above], 1))
        self._marked_above = [number for number, line in above.items() if self._may_be_a_row(line)]
        if self._marked_above and not self._has_integer_ids:
            self._dialect = replace(self._dialect, lines_above=self._marked_above[0] - 1)
        else:
            self._marked_above = []
        unmarked = (n for n, line in above.items() if not line.lstrip().startswith(("sep=", *options.comment_marks)))
        self._titles = [number for number in unmarked if above[number].strip(" \t,;|")]
        self._top = self._dialect.lines_above + self._dialect.has_header  # the last line before the rows
        self.rows = max(0, self._text.lines - self._dialect.lines_above - 1)
        self._tallies: dict[str, _Tally] = {}

    def remarks(self) -> list[str]:
        """What the last whole reading skipped or assumed."""
        found = [f"{self.path}: " + _REMARKS[kind].format(f"{t.count:,}", t.first) for kind, t in self._tallies.items()]
        if not (self._text.is_utf8 or self._options.encoding):
            example = next(self._text.matching_lines(r"[^\x00-\x7f]"), None)
            shown = f", so line {example[0][0]} is {example[1][0].as_py()[:60]!r}" if example else ""
            found.append(
                f"{self.path} is not UTF-8. It was read as {self._text.encoding.upper().replace('WINDOWS', 'Windows')}"
                f"{shown}. If that is wrong, give --encoding."
            )
        return found

    def read(self, columns: list[int]) -> Iterator[Rows]:
        tallies: dict[str, _Tally] = {}

        def note(kind: str, lines: np.ndarray | list[int]) -> None:
            if len(lines):
                tally = tallies.setdefault(kind, _Tally(0, lines[0]))
                tally.count, tally.first = tally.count + len(lines), min(tally.first, lines[0])

        note("title", self._titles)
        for lines, cells in self._by_whitespace(note) if self.separator == WHITESPACE else self._by_separator(note):
            cells = list(map(self._trimmed, cells))
            keep = (lines > self._top) & ~np.asarray(reduce(pc.and_, (pc.equal(column, "") for column in cells)))
            # The header comes again where files were joined.
            is_header = reduce(pc.and_, (pc.equal(c, name.strip()) for c, name in zip(cells, self.names, strict=True)))
            for kind, skip in (("header", np.asarray(is_header)), ("comment", self._are_comments(cells[0]))):
                note(kind, lines[keep & skip])
                keep &= ~skip
            if keep.all():
                yield lines, [cells[index] for index in columns]
            elif keep.any():
                yield lines[keep], [cells[index].filter(keep) for index in columns]
        self._tallies = tallies

    def _may_be_a_row(self, line: str) -> bool:
        """Whether a comment-like line at the top of a file with no header could be a data row."""
        if self._dialect.has_header or self._options.comment or not re.match(MARKED_ID, line):
            return False
        cells = cells_of(line, self.separator)
        return len(cells) == len(self.names) and not all(matching_columns(cells, name) for name in self.names)

    @cached_property
    def _has_integer_ids(self) -> bool:
        """Whether every row without a comment mark starts with an integer. Then `#1 2` is no row."""
        top = self._dialect.lines_above + self._dialect.has_header
        integer = rf'^\s*"?-?\d+(\.0+)?"?\s*({re.escape(self.separator)}|\s|$)'
        unmarked = (lines.filter(numbers > top) for numbers, lines in self._text.matching_lines(r"^\s*[^\s#%]"))
        verdicts = [pc.all(pc.match_substring_regex(lines, integer)).as_py() for lines in unmarked if len(lines)]
        return bool(verdicts) and all(verdicts)

    def _has_line(self, pattern: str, top: int = 0) -> bool:
        return self._text.has_quotes and any(numbers[-1] > top for numbers, _ in self._text.matching_lines(pattern))

    @cached_property
    def _quotes_spaces(self) -> bool:
        edge = re.escape(self.separator)
        return self._has_line(rf'(^|{edge})"( [^"]*|[^"]* )"({edge}|$)', self._top)

    @cached_property
    def _has_padded_quotes(self) -> bool:
        edge = re.escape(self.separator)
        return self._has_line(rf'{edge} +"[^"]*"({edge}|$)')

    def _trimmed(self, column: pa.Array) -> pa.Array:
        """Strip the spaces around cells, unless the file quotes cells in order to keep them."""
        trimmed = pc.utf8_trim_whitespace(column)
        if not self._text.has_quotes or trimmed.equals(column):
            return trimmed
        if self._has_padded_quotes:  # Arrow takes a quote after a space as text
            is_quoted = pc.match_substring_regex(column, r'^ +".*"\s*$')
            unquoted = pc.replace_substring_regex(trimmed, r'^"(.*)"$', r"\1")
            column = pc.if_else(is_quoted, unquoted, column)
            trimmed = pc.if_else(is_quoted, unquoted, trimmed)
        return column if self._quotes_spaces else trimmed

    def _are_comments(self, first: pa.Array) -> np.ndarray:
        """Which rows are comments that happen to have a row's number of cells. A quoted cell is never one."""
        if self.separator == WHITESPACE or self._options.comment == "none":
            return np.zeros(len(first), np.bool_)
        marked = pc.starts_with(first, self._options.comment or "# ")
        if self._text.has_quotes and pc.any(marked).as_py():
            is_quoted = pc.is_in(pc.utf8_trim_whitespace(first), self._quoted_marked_cells)
            marked = pc.and_not(marked, pc.or_(is_quoted, pc.match_substring(first, "\n")))
        return np.asarray(marked)

    @cached_property
    def _quoted_marked_cells(self) -> pa.Array:
        pattern = rf'^\s*"(?P<cell>\s*{re.escape(self._options.comment or "# ")}(?:[^"]|"")*)"'
        found = [pc.extract_regex(lines, pattern).field("cell") for _, lines in self._text.matching_lines(pattern)]
        cells = pc.unique(pa.chunked_array(found, pa.large_string()))
        return pc.utf8_trim_whitespace(pc.replace_substring(cells, '""', '"'))

    def _ragged(self, line: int, cells: int, text: str) -> InputError:
        return InputError(
            f"{self.path}, line {line} has {cells} cell(s), not {len(self.names)}: {text[:80]!r}. Complete or drop "
            "the row, and put quotes around a value that holds the separator."
        )

    def _by_whitespace(self, note: Note) -> Iterator[Rows]:
        for lines, words in self._text.word_chunks(keep_comments=True):
            first = int(np.searchsorted(lines, self._top, side="right"))
            lines, words = lines[first:], words[first:]
            counts, leading = np.asarray(pc.list_value_length(words)), pc.list_element(words, 0)
            skip = np.zeros(len(lines), np.bool_)
            for mark in self._options.comment_marks:
                skip |= np.asarray(pc.starts_with(leading, mark))
            if skip.any():
                is_row = np.asarray(pc.match_substring_regex(leading, MARKED_ID)) & (counts == len(self.names))
                if self._options.comment is None and is_row.any() and not self._has_integer_ids:
                    note("marked", lines[is_row])
                    skip &= ~is_row
                note("comment", lines[skip])
                lines, words, counts = lines[~skip], words.filter(~skip), counts[~skip]
            for row in np.flatnonzero(counts != len(self.names))[:1]:
                raise self._ragged(lines[row], counts[row], " ".join(words[row].as_py()))
            cells = [pc.list_element(words, index) for index in range(len(self.names))]
            if len(lines):
                yield lines, [pc.utf8_trim(column, '"') for column in cells]

    def _by_separator(self, note: Note) -> Iterator[Rows]:
        note("marked", self._marked_above)
        skipped: list[int] = []
        refused: list[arrow_csv.InvalidRow] = []

        def judge(row: arrow_csv.InvalidRow) -> str:
            if row.text.lstrip().startswith(self._options.comment_marks):
                note("comment", [row.number])
            elif row.text.strip(" \t\x1a" + self.separator):
                refused.append(row)
                return "error"
            skipped.append(row.number)
            return "skip"

        # The header is read as a row, because Arrow refuses a file that has nothing after it.
        names, done = [str(index) for index in range(len(self.names))], self._dialect.lines_above
        options = (
            arrow_csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, skip_rows=done, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=judge
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
        last_cell = ""
        try:
            with self._text.utf8() as stream:
                for batch in filter(len, arrow_csv.open_csv(stream, *options)):
                    skipped[:] = [line for line in skipped if line > done]
                    lines = np.arange(done + 1, done + 1 + len(batch) + len(skipped))
                    lines = lines[~np.isin(lines, skipped)][: len(batch)]
                    done, last_cell = int(lines[-1]), batch.columns[-1][-1].as_py()
                    yield lines, batch.columns
        except pa.ArrowInvalid as error:
            if refused:
                raise self._ragged(refused[0].number, refused[0].actual_columns, refused[0].text) from None
            if "straddl" not in str(error):
                raise
            raise InputError(f"{self.path}: a row after line {done} is over 4 MiB. Is a quote left open?") from None
        if "\n" in last_cell and not self._ends_in_quote():
            raise InputError(f"{self.path}, line {done} opens a quote that is never closed. Close it.")

    def _ends_in_quote(self) -> bool:
        ending = b""
        with self._text.utf8() as stream:
            while block := stream.read(BLOCK_BYTES):
                ending = block.rstrip()[-1:] or ending
        return ending == b'"'
