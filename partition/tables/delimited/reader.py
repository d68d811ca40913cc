"""Reads a text table with every cell as text, so that `007` and `NA` stay what they are."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.tables.delimited.quoting import BrokenRow, Quoting, find_quoting
from graphshard.partition.tables.delimited.text_layout import Stretch, TextLayout, has_integer_ids
from graphshard.partition.tables.dialect import MARKED_ID, WHITESPACE
from graphshard.partition.tables.storage.location import Location
from graphshard.partition.tables.table_file import Rows, Tally
from graphshard.partition.tables.text import TextFile, split_lines

_TEXT = pa.large_string()
_ASCII_SPACES = " \t\v\f\x1c\x1d\x1e\x1f"
_REMARKS = {
    "title": "skipped {} line(s) above the header, from line {}.",
    "comment": "skipped {} comment line(s), from line {}. If they are rows, give --comment none.",
    "header": "skipped {} repeat(s) of the header, from line {}.",
    "marked": "kept {} row(s) that start with # or %, from line {}. If they are comments, give --comment '#'.",
}


@dataclass(frozen=True)
class _Block:
    """Lines that have the table's number of cells."""

    lines: np.ndarray
    cells: list[pa.Array]
    is_marked: np.ndarray  # the line starts with a comment's mark, outside any quotes
    has_spaces: bool = False  # if not, no cell needs trimming

    def trimmed(self, cells: pa.Array) -> pa.Array:
        return pc.utf8_trim_whitespace(cells) if self.has_spaces else cells

    def rows_equal_to(self, values: list[str]) -> np.ndarray:
        """The indices of the rows whose leading cells are `values`, but for spaces."""
        rows = np.flatnonzero(pc.equal(self.first_cells, values[0]))
        for column, value in zip(self.cells[1:], values[1:], strict=False):
            if not len(rows):
                break
            rows = rows[np.asarray(pc.equal(self.trimmed(column.take(rows)), value))]
        return rows

    @cached_property
    def first_cells(self) -> pa.Array:
        return self.trimmed(self.cells[0])


class DelimitedFile:
    """A text table. Quotes, comments and spaces are decided for the whole file, so the order of rows cannot matter."""

    def __init__(self, path: Location, layout: TextLayout, stretches: list[Stretch], options: TextOptions) -> None:
        self.path = path
        self.names = layout.dialect.names
        self.separator = layout.dialect.separator
        self.tallies: dict[int, Tally] = {}
        self._options = options
        self._layout = layout
        self._dialect = layout.dialect
        self._text = TextFile(path, layout.encoding)
        self._has_quotes = options.quotes != "none" and any(stretch.has_quotes for stretch in stretches)

        line_breaks = [stretch.line_breaks for stretch in stretches]
        self.rows = max(0, sum(line_breaks) - self._dialect.lines_above)
        self.segments = [self.rows]
        self._segment_texts = [self._text]
        if all(stretch.stands_alone for stretch in stretches):
            self.segments = line_breaks
            self._segment_texts = [
                TextFile(path, layout.encoding, stretch.span, lines_before)
                for stretch, lines_before in zip(stretches, accumulate(line_breaks, initial=0), strict=False)
            ]

    def add_tallies(self, tallies: dict[int, Tally]) -> None:
        self.tallies.update(tallies)
        if self.separator == WHITESPACE or len(self.tallies) < len(self.segments):
            return
        tally = self._whole_tally()
        if {"comment", "marked"} <= tally.counts.keys():
            raise self._row_or_comment(tally.first_lines["marked"])

    def remarks(self) -> list[str]:
        tally = self._whole_tally()
        found = [
            f"{self.path}: " + _REMARKS[kind].format(f"{count:,}", tally.first_lines[kind])
            for kind, count in tally.counts.items()
        ]
        if self._text.encoding != "utf-8" and not self._options.encoding:
            example = next(self._text.matching_lines(r"[^\x00-\x7f]"), None)
            shown = f", so line {example[0][0]} is {example[1][0].as_py()[:60]!r}" if example else ""
            found.append(
                f"{self.path} is not UTF-8. It was read as {self._text.encoding}{shown}. If that is wrong, give "
                "--encoding."
            )
        return found

    def read(self, columns: list[int], segments: range) -> Iterator[Rows]:
        split = self._split_by_spaces if self.separator == WHITESPACE else self._split_by_separator
        tallies = {segment: Tally() for segment in segments}
        for segment, tally in tallies.items():
            if not segment:
                tally.add("title", self._layout.titles)
            for block in split(self._segment_texts[segment], tally):
                keep = self._which_are_rows(block, tally)
                cells = [self._column(block, index) for index in columns]
                if keep.all():
                    yield block.lines, cells
                elif keep.any():
                    yield block.lines[keep], [column.filter(keep) for column in cells]
        self.add_tallies(tallies)

    def _whole_tally(self) -> Tally:
        whole = Tally()
        for segment in sorted(self.tallies):
            whole.merge(self.tallies[segment])
        return whole

    @property
    def _top(self) -> int:
        """The number of the last line before the rows."""
        return self._dialect.lines_above + self._dialect.has_header

    def _column(self, block: _Block, index: int) -> pa.Array:
        if index < len(self.names) - 1 or not self._dialect.extra_cells:
            return self._trimmed(block, index)
        comma, start, end, nothing = (pa.scalar(text, _TEXT) for text in (",", "[", "]", ""))
        joined = pc.binary_join_element_wise(*block.cells[index:], comma)
        return pc.binary_join_element_wise(start, joined, end, nothing)

    def _trimmed(self, block: _Block, index: int) -> pa.Array:
        """A column without the spaces around its cells, unless the file quotes cells in order to keep them."""
        column = block.cells[index]
        trimmed = block.trimmed(column) if index else block.first_cells
        if self._quoting is None or trimmed is column or trimmed.equals(column):
            return trimmed
        return column if self._quotes_spaces else trimmed

    @cached_property
    def _quoting(self) -> Quoting | None:
        if self.separator == WHITESPACE or not (self._has_quotes or self._options.quotes == "backslash"):
            return None
        if len(self.segments) > 1:  # the survey has checked each of them
            return Quoting(self.separator, "double")
        return find_quoting(self._text, self._dialect, self._options)

    @property
    def _spans_lines(self) -> bool:
        return self._quoting is not None and self._quoting.spans_lines

    @cached_property
    def _quotes_spaces(self) -> bool:
        separator = re.escape(self.separator)
        pattern = rf'(^|{separator})"( [^"]*|[^"]* )"({separator}|$)'
        return any(numbers[-1] > self._top for numbers, _ in self._text.matching_lines(pattern))

    # Which lines are rows

    def _which_are_rows(self, block: _Block, tally: Tally) -> np.ndarray:
        """False for the header and its repeats, for blank rows and for comments."""
        keep = block.lines > self._top
        keep[block.rows_equal_to([""] * len(block.cells))] = False
        repeats = block.rows_equal_to([name.strip() for name in self.names])  # where files were joined
        tally.add("header", block.lines[repeats[keep[repeats]]])
        keep[repeats] = False

        marked = np.flatnonzero(block.is_marked & keep)
        if len(marked) and self._marked_lines_are_comments():
            tally.add("comment", block.lines[marked])
            keep[marked] = False
        elif len(marked):
            self._accept_marked_rows(block.lines[marked], block.cells[0].take(marked), tally)
        return keep

    def _marked_lines_are_comments(self) -> bool:
        """For lines that have a row's cells. In a bare list of numbers, as SNAP's and KONECT's are, none is a row."""
        is_bare_list = self.separator == WHITESPACE or not self._dialect.has_header
        return bool(self._options.comment) or (is_bare_list and self._has_integer_ids)

    def _accept_marked_rows(self, lines: np.ndarray, first_cells: pa.Array, tally: Tally) -> None:
        """`#ml` is an ID. So is `# 1 Nails`, unless the rest of the file gives reason to doubt it."""
        like_comments = lines[~np.asarray(pc.match_substring_regex(first_cells, MARKED_ID))]
        if len(like_comments):
            is_at_top = like_comments[0] <= self._layout.last_line_above
            if is_at_top or self.separator == WHITESPACE or self._has_integer_ids:
                raise self._row_or_comment(like_comments[0])
        tally.add("marked", lines if self.separator == WHITESPACE else like_comments)

    def _row_or_comment(self, line: int) -> InputError:
        return InputError(
            f"{self.path}, line {line} starts as a comment does, but has the cells of a row. If such lines are rows, "
            "give --comment none. If they are comments, give --comment '#' (or '%')."
        )

    @cached_property
    def _has_integer_ids(self) -> bool:
        return has_integer_ids(self._text, self._dialect)

    def _have_marks(self, cells: pa.Array) -> np.ndarray:
        found = np.zeros(len(cells), np.bool_)
        for mark in self._options.comment_marks:
            found |= np.asarray(pc.starts_with(cells, mark))
        return found

    def _ragged(self, line: int, cells: int, text: str) -> InputError:
        remedy = "Complete or drop the row, and put quotes around a value that holds the separator."
        if text.lstrip().startswith(self._options.comment_marks):
            remedy += f" If it is a comment, give --comment '{text.lstrip()[0]}'."
        return InputError(
            f"{self.path}, line {line} has {cells} cell(s), not {self._dialect.width}: {text[:80]!r}. {remedy}"
        )

    # From lines to cells

    def _split_by_spaces(self, segment: TextFile, tally: Tally) -> Iterator[_Block]:
        width = self._dialect.width
        for lines, words in segment.word_chunks(keep_comments=True):
            first = int(np.searchsorted(lines, self._top, side="right"))
            lines = lines[first:]
            words = words[first:]
            counts = np.asarray(pc.list_value_length(words))
            is_marked = self._have_marks(pc.list_element(words, 0))
            fits = counts == width
            ragged = np.flatnonzero(~fits & ~is_marked)
            if len(ragged):
                raise self._ragged(lines[ragged[0]], counts[ragged[0]], " ".join(words[ragged[0]].as_py()))
            tally.add("comment", lines[~fits])
            if not fits.any():
                continue
            rows = words if fits.all() else words.filter(fits)
            cells = [pc.list_element(rows, index) for index in range(width)]
            if self._has_quotes:
                cells = [pc.replace_substring_regex(column, r'^"(.*)"$', r"\1") for column in cells]
            yield _Block(lines[fits], cells, is_marked[fits])

    def _split_by_separator(self, segment: TextFile, tally: Tally) -> Iterator[_Block]:
        texts = segment.blocks(self._dialect.lines_above)
        if self._quoting and self._quoting.spans_lines:
            texts = self._quoting.whole_rows(texts)
        first_line = max(self._dialect.lines_above, segment.lines_before) + 1
        try:
            for text in texts:
                cells, ragged = self._parse(text)
                lines, ragged_lines, line_count = self._line_offsets(cells, ragged)
                for row, offset in zip(ragged, ragged_lines, strict=True):
                    self._skip_or_refuse(row, first_line + offset, tally)
                if len(lines):
                    is_marked = self._marked_lines(text, lines, cells[0])
                    yield _Block(first_line + lines, cells, is_marked, self._has_spaces(text))
                first_line += line_count
        except BrokenRow:
            raise InputError(f"{self.path} changed while it was being read. Try again once it is complete.") from None

    def _parse(self, text: bytes) -> tuple[list[pa.Array], list[arrow_csv.InvalidRow]]:
        """The columns of the rows that have the table's width, and the other rows."""
        ragged = []

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        quoting = self._quoting
        has_backslashes = quoting is not None and quoting.name == "backslash"
        if quoting:
            text = quoting.for_arrow(text)
        names = [str(index) for index in range(self._dialect.width)]
        table = arrow_csv.read_csv(
            pa.py_buffer(text),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=self.separator,
                quote_char='"' if quoting else False,
                double_quote=not has_backslashes,
                escape_char="\\" if has_backslashes else False,
                newlines_in_values=self._spans_lines,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, _TEXT), check_utf8=False),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table], ragged

    def _line_offsets(
        self, cells: list[pa.Array], ragged: list[arrow_csv.InvalidRow]
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """How many lines of a block lie before each parsed row and before each ragged one, and how many it has."""
        count = len(cells[0]) + len(ragged)
        is_ragged = np.zeros(count, np.bool_)
        is_ragged[[row.number - 1 for row in ragged]] = True
        if not self._spans_lines:
            return np.flatnonzero(~is_ragged), np.flatnonzero(is_ragged), count
        heights = np.ones(count, np.int64)
        for column in cells:
            heights[~is_ragged] += _line_breaks(column)
        starts = np.cumsum(heights) - heights
        return starts[~is_ragged], starts[is_ragged], int(heights.sum())

    def _skip_or_refuse(self, row: arrow_csv.InvalidRow, line: int, tally: Tally) -> None:
        """A ragged line may be blank, a comment or a short header. Anything else is a row with a mistake."""
        if line <= self._top or not row.text.strip(" \t\x1a" + self.separator):
            return
        is_marked = row.text.lstrip().startswith(self._options.comment_marks) and "\n" not in row.text
        is_like_row = not self._options.comment and row.actual_columns > 1 and re.match(MARKED_ID, row.text)
        if not is_marked or (is_like_row and not self._has_integer_ids):
            raise self._ragged(line, row.actual_columns, row.text)
        tally.add("comment", [line])

    def _has_spaces(self, text: bytes) -> bool:
        """Whether any cell of `text` may start or end with white space."""
        if not text.isascii() or self._spans_lines:
            return True
        return any(space.encode() in text for space in _ASCII_SPACES if space != self.separator)

    def _marked_lines(self, text: bytes, offsets: np.ndarray, first_cells: pa.Array) -> np.ndarray:
        """Which of the lines of `text` at `offsets` start with a comment's mark. A quoted cell never does."""
        if not any(mark.encode() in text for mark in self._options.comment_marks):
            return np.zeros(len(offsets), np.bool_)
        is_marked = self._have_marks(pc.utf8_ltrim(first_cells, " "))
        if self._quoting and is_marked.any():
            is_marked &= self._have_marks(pc.utf8_ltrim(split_lines(text).take(offsets), " "))
        return is_marked


def _line_breaks(cells: pa.Array) -> np.ndarray:
    feeds = np.asarray(pc.count_substring(cells, "\n"))
    returns = np.asarray(pc.count_substring(cells, "\r"))
    if not returns.any():
        return feeds
    return feeds + returns - np.asarray(pc.count_substring(cells, "\r\n"))
