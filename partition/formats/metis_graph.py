"""METIS's .graph format: a header, then a line of neighbours for each node, numbered from 1."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.formats.arrays import parse_words
from graphshard.partition.formats.description import Builder
from graphshard.partition.tables.text import TextFile


def read(path: Path, builder: Builder) -> None:
    text = TextFile(path)
    lines, words = next(text.word_chunks(), (np.array([1]), None))
    header = words[0].as_py() if words else []
    if not 2 <= len(header) <= 4 or not all(word.isdecimal() for word in header):
        raise InputError(f"{path}, line {lines[0]} is not a METIS header: NODES EDGES [FORMAT [WEIGHTS]].")
    nodes, edges, code, constraints = (*map(int, header), *(0, 1)[len(header) - 2 :])
    has_size, has_node_weights, has_edge_weights = (bool(code // digit % 10) for digit in (100, 10, 1))
    leading, stride = has_size + has_node_weights * constraints, 1 + has_edge_weights

    def rows(header_line: int) -> Iterator[dict[str, np.ndarray]]:
        done = entries = 0
        for lines, words in text.word_chunks(keep_blank=True):
            first = int(np.searchsorted(lines, header_line, side="right"))
            lines, words = lines[first:], words[first:]
            counts = np.asarray(pc.list_value_length(words).fill_null(0))
            node = done + 1 + np.arange(len(lines))
            is_bad = np.where(node > nodes, counts > 0, (counts < leading) | ((counts - leading) % stride > 0))
            for row in np.flatnonzero(is_bad)[:1]:
                raise InputError(f"{path}, line {lines[row]} does not fit the header {' '.join(header)!r}. Correct it.")
            is_edge = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts) >= leading
            values = parse_words(path, lines, words, np.int64)[is_edge].reshape(-1, stride)
            columns = {"src": values[:, 0], "dst": np.repeat(node, counts)[is_edge][::stride]}
            yield {**columns, "weight": values[:, 1]} if has_edge_weights else columns
            done, entries = done + len(lines), entries + len(values)
        if entries != 2 * edges:
            raise InputError(f"{path} lists {entries:,} neighbours, not twice the header's {edges:,}. Is it truncated?")

    builder.add_nodes("node", nodes, {"METIS's node weights": list} if leading else {}, first_id=1)
    builder.add_edges("edge", ("node", "node"), rows(lines[0]), {}, weight="weight" if has_edge_weights else None)
