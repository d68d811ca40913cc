"""Matrix Market's coordinate format. Entry (i, j) is an edge from i to j, and its value the edge's feature."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.formats.arrays import parse_words, require_width
from graphshard.partition.formats.builder import Builder
from graphshard.partition.tables.text import TextFile, open_text

BANNER = re.compile(r"%%?\s?matrixmarket ", re.IGNORECASE)  # Network Repository writes one %
_KNOWN_KINDS = re.compile(
    BANNER.pattern + r"\s*matrix\s+coordinate\s+(pattern|integer|real|double)\s+(general|symmetric)\s*$", re.IGNORECASE
)


@dataclass(frozen=True)
class _Header:
    height: int
    width: int
    entries: int
    last_line: int
    has_values: bool
    is_symmetric: bool


def read(path: Path, builder: Builder) -> None:
    text = open_text(path)
    header = _read_header(text)
    ends = builder.add_matrix_nodes(header.height, header.width, first_id=1)
    features = ["value"] if header.has_values else None
    builder.add_edges("edge", ends, _edges(text, header), {}, undirected=header.is_symmetric, features=features)


def _read_header(text: TextFile) -> _Header:
    banner = _KNOWN_KINDS.match("".join(text.first_lines(1)).lower())
    if not banner:
        raise InputError(
            f"{text.path} must be a Matrix Market coordinate matrix, real or pattern, general or symmetric."
        )
    values, symmetry = banner.groups()
    line, sizes = next(((int(lines[0]), words[0].as_py()) for lines, words in text.word_chunks()), (2, []))
    if len(sizes) != 3 or not all(word.isdecimal() for word in sizes):
        raise InputError(f"{text.path}, line {line} must give the sizes: ROWS COLUMNS ENTRIES.")
    height, width, entries = map(int, sizes)
    return _Header(height, width, entries, line, values != "pattern", symmetry == "symmetric")


def _edges(text: TextFile, header: _Header) -> Iterator[dict[str, np.ndarray]]:
    count = 0
    for lines, words in text.word_chunks():
        if lines[0] == header.last_line:
            lines = lines[1:]
            words = words[1:]
        require_width(text.path, lines, words, 2 + header.has_values)
        pairs = parse_words(text.path, lines, pc.list_slice(words, 0, 2), np.int64).reshape(-1, 2)
        columns = {"src": pairs[:, 0], "dst": pairs[:, 1]}
        if header.has_values:
            columns["value"] = parse_words(text.path, lines, pc.list_slice(words, 2, 3), np.float64)
        yield columns
        count += len(lines)
    if count != header.entries:
        raise InputError(f"{text.path} has {count:,} entries, and its header says {header.entries:,}. Is it truncated?")
