"""Matrix Market's coordinate format. Entry (i, j) is an edge from i to j, and its value the edge's feature."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.formats.arrays import parse_words, require_width
from graphshard.partition.formats.description import Builder
from graphshard.partition.tables.text import TextFile

BANNER = re.compile(r"%%?\s?matrixmarket ", re.IGNORECASE)  # Network Repository writes one %
_VALUES = {"pattern": 0, "integer": 1, "real": 1, "double": 1}


def read(path: Path, builder: Builder) -> None:
    text = TextFile(path)
    banner = BANNER.sub("banner ", "".join(text.first_lines(1))).lower().split()
    is_known = len(banner) == 5 and banner[3] in _VALUES and banner[4] in ("general", "symmetric")
    if banner[:3] != ["banner", "matrix", "coordinate"] or not is_known:
        raise InputError(f"{path} must be a Matrix Market coordinate matrix, real or pattern, general or symmetric.")
    lines, words = next(text.word_chunks(), (np.array([2]), None))
    sizes = words[0].as_py() if words else []
    if len(sizes) != 3 or not all(word.isdecimal() for word in sizes):
        raise InputError(f"{path}, line {lines[0]} must give the sizes: ROWS COLUMNS ENTRIES.")
    (height, width, entries), has_values = map(int, sizes), _VALUES[banner[3]]

    def rows(size_line: int) -> Iterator[dict[str, np.ndarray]]:
        done = 0
        for lines, words in text.word_chunks():
            first = int(lines[0] == size_line)
            lines, words = lines[first:], words[first:]
            require_width(path, lines, words, 2 + has_values)
            src, dst = parse_words(path, lines, pc.list_slice(words, 0, 2), np.int64).reshape(-1, 2).T
            value = {"value": parse_words(path, lines, pc.list_slice(words, 2, 3), np.float64)} if has_values else {}
            yield {"src": src, "dst": dst, **value}
            done += len(lines)
        if done != entries:
            raise InputError(f"{path} has {done:,} entries, and its header says {entries:,}. Is it truncated?")

    ends = builder.add_matrix_nodes(height, width, first_id=1)
    settings = {"undirected": banner[4] == "symmetric", "features": ["value"] if has_values else None}
    builder.add_edges("edge", ends, rows(lines[0]), {}, **settings)
