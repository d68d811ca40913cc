"""Reads a text table with every cell as text, so that `007` and `NA` stay what they are."""

import re
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from graphshard.errors import InputError
from graphshard.partition.dialect import SAMPLE_LINES, WHITESPACE, sniff
from graphshard.partition.text import BLOCK_BYTES, TextFile

Rows = tuple[np.ndarray, list[pa.Array]]  # line numbers, and columns


class DelimitedFile:
    def __init__(self, path: Path, keys: list[str], header: list[str] | None) -> None:
        self.path = path
        self._text = TextFile(path)
        sample = self._text.first_lines(SAMPLE_LINES)
        self._dialect = sniff(path, sample, keys, header)
        self.names, self.separator = self._dialect.names, self._dialect.separator
        self.rows = max(0, self._text.lines - self._dialect.lines_above - 1)
        # Spaces around a cell are stray, unless the file takes care to quote some.
        edge = re.escape(self.separator)
        quotes_spaces = re.compile(rf'(^|{edge})"( [^"]*|[^"]* )"({edge}|$)')
        self._trims = not any(map(quotes_spaces.search, sample[self._dialect.lines_above + self._dialect.has_header :]))
        self._has_padded_quotes = any(re.search(rf'{edge} +"[^"]*"({edge}|$)', line) for line in sample)

    def read(self, columns: list[int]) -> Iterator[Rows]:
        for lines, cells in self._by_whitespace() if self.separator == WHITESPACE else self._by_separator():
            if self._trims:
                cells = [pc.utf8_trim_whitespace(column) for column in cells]
            if self._has_padded_quotes:  # Arrow takes a quote after a space as text
                cells = [pc.replace_substring_regex(column, r'^"(.*)"$', r"\1") for column in cells]
            is_blank = reduce(pc.and_, (pc.equal(column, "") for column in cells))
            # The header comes again where files were joined.
            is_header = reduce(pc.and_, (pc.equal(c, name.strip()) for c, name in zip(cells, self.names, strict=True)))
            keep = ~np.asarray(pc.or_(pc.or_(is_blank, is_header), pc.starts_with(cells[0], "# ")))
            keep &= lines > self._dialect.lines_above + self._dialect.has_header
            if keep.all():
                yield lines, [cells[index] for index in columns]
            elif keep.any():
                yield lines[keep], [cells[index].filter(keep) for index in columns]

    def _ragged(self, line: int, cells: int, text: str) -> InputError:
        return InputError(
            f"{self.path}, line {line} has {cells} cell(s), not {len(self.names)}: {text[:80]!r}. Complete or drop "
            "the row, and put quotes around a value that holds the separator."
        )

    def _by_whitespace(self) -> Iterator[Rows]:
        for lines, words in self._text.word_chunks():
            first = int(np.searchsorted(lines, self._dialect.lines_above, side="right"))
            lines, words = lines[first:], words[first:]
            counts = np.asarray(pc.list_value_length(words))
            for row in np.flatnonzero(counts != len(self.names))[:1]:
                raise self._ragged(lines[row], counts[row], " ".join(words[row].as_py()))
            cells = [pc.list_element(words, index) for index in range(len(self.names))]
            if len(lines):
                yield lines, [pc.utf8_trim(column, '"') for column in cells]

    def _by_separator(self) -> Iterator[Rows]:
        skipped: list[int] = []
        refused: list[arrow_csv.InvalidRow] = []

        def judge(row: arrow_csv.InvalidRow) -> str:
            if row.text.strip(" \t\x1a" + self.separator) and not row.text.lstrip().startswith(("#", "%")):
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
