"""What is known of a text table before its rows are read: its header, and where it can be cut into segments."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.tables.delimited.quoting import has_usual_quotes
from graphshard.partition.tables.dialect import SAMPLE_LINES, WHITESPACE, Dialect, cells_of, matching_columns, sniff
from graphshard.partition.tables.storage.location import Location, open_binary, size_of
from graphshard.partition.tables.text import MAX_LINE_BYTES, TextFile, open_text

SEGMENT_BYTES = 16 << 20
_CUTTABLE_CODECS = ("utf-8", "cp1252", "iso8859-1", "ascii")  # in which any line can be decoded by itself


@dataclass(frozen=True)
class TextLayout:
    """What a text table's first lines show."""

    encoding: str
    dialect: Dialect
    titles: list[int]  # the lines above the header that are neither blank nor comments
    last_line_above: int
    stretches: int  # how many are surveyed, each by one worker


@dataclass(frozen=True)
class Stretch:
    """What one quick pass over some of a file's bytes shows. If all stand alone, they are the file's segments."""

    span: tuple[int, int] | None  # None for the whole file
    line_breaks: int
    has_quotes: bool
    stands_alone: bool  # it ends with a line, and no quoted cell goes on past a line's end


def read_text_layout(path: Location, keys: list[str], header: list[str] | None, options: TextOptions) -> TextLayout:
    """The header is found by the columns `keys`. `header` has the columns' names if the file has none."""
    text = open_text(path, options.encoding)
    sample = text.first_lines(SAMPLE_LINES)
    dialect = sniff(path, sample, keys, header, options)
    above = dict(enumerate(sample[: dialect.lines_above], 1))
    titles = [number for number, line in above.items() if _is_title(line, options)]
    marked_rows = [number for number, line in above.items() if _may_be_a_row(line, dialect, options)]
    if marked_rows and not has_integer_ids(text, dialect):
        dialect = replace(dialect, lines_above=marked_rows[0] - 1)
    return TextLayout(text.encoding, dialect, titles, len(above), _stretch_count(text, options))


def survey(path: Location, layout: TextLayout, options: TextOptions, index: int) -> Stretch:
    """Look over the file's stretch number `index`. It starts with the first line from `index * SEGMENT_BYTES` on."""
    if layout.stretches == 1:
        line_breaks, has_quotes = _breaks_and_quotes(TextFile(path, layout.encoding).raw_blocks())
        return Stretch(None, line_breaks, has_quotes, stands_alone=False)

    is_last = index == layout.stretches - 1
    with open_binary(path, read_ahead=False) as file:
        start = _line_start(file, index * SEGMENT_BYTES)
        stop = file.seek(0, 2) if is_last else _line_start(file, (index + 1) * SEGMENT_BYTES)
        file.seek(start)
        content = file.read(stop - start)
    line_breaks, has_quotes = _breaks_and_quotes([content])
    stands_alone = is_last or not content or content.endswith(b"\n")
    if stands_alone and has_quotes and options.quotes != "none" and layout.dialect.separator != WHITESPACE:
        text = TextFile(path, layout.encoding, (start, stop), layout.dialect.lines_above if index else 0)
        try:
            stands_alone = has_usual_quotes(text, layout.dialect)
        except InputError:  # reading the whole file finds it again, and knows its line
            stands_alone = False
    return Stretch((start, stop), line_breaks, has_quotes, stands_alone)


def has_integer_ids(text: TextFile, dialect: Dialect) -> bool:
    """Whether there are rows without a comment's mark, and each of them starts with an integer."""
    starts_with_integer = rf'^\s*"?-?\d+(\.0+)?"?\s*({re.escape(dialect.separator)}|\s|$)'
    has_rows = False
    for numbers, lines in text.matching_lines(r"^\s*[^\s#%]"):
        rows = lines.filter(numbers > dialect.lines_above + dialect.has_header)
        if not pc.all(pc.match_substring_regex(rows, starts_with_integer), min_count=0).as_py():
            return False
        has_rows = has_rows or len(rows) > 0
    return has_rows


def _is_title(line: str, options: TextOptions) -> bool:
    return bool(line.strip(" \t,;|")) and not line.lstrip().startswith(("sep=", *options.comment_marks))


def _may_be_a_row(line: str, dialect: Dialect, options: TextOptions) -> bool:
    """Whether a line with a comment's mark, at the top of a file with no header, could be a row."""
    if dialect.has_header or options.comment or not line.lstrip().startswith(("#", "%")):
        return False
    cells = cells_of(line, dialect.separator)
    is_header = all(matching_columns(cells, name) for name in dialect.names)
    return len(cells) == len(dialect.names) and not is_header


def _stretch_count(text: TextFile, options: TextOptions) -> int:
    count = (size_of(text.path) or 0) // SEGMENT_BYTES
    is_cuttable = codecs.lookup(text.encoding).name in _CUTTABLE_CODECS and options.quotes != "backslash"
    return count if count > 1 and is_cuttable and not text.is_compressed else 1


def _line_start(file: BinaryIO, offset: int) -> int:
    """The start of the first line from `offset` on. Within a line that is too long, some later byte."""
    if not offset:
        return 0
    file.seek(offset - 1)
    return offset - 1 + len(file.readline(MAX_LINE_BYTES))


def _breaks_and_quotes(blocks: Iterable[bytes]) -> tuple[int, bool]:
    """The number of line breaks, which is exact for one block that ends in a line feed; and whether quotes occur."""
    line_breaks = 0
    has_quotes = False
    for block in blocks:
        letters = np.frombuffer(block, np.uint8)
        line_breaks += int(np.count_nonzero(letters == ord("\n")))  # quicker than bytes.count
        if b"\r" in block:
            line_breaks += int(np.count_nonzero((letters[:-1] == ord("\r")) & (letters[1:] != ord("\n"))))
        has_quotes = has_quotes or b'"' in block
    return line_breaks, has_quotes
