"""METIS's .graph format: a header, then a line of neighbours for each node, numbered from 1."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.formats.arrays import parse_words
from graphshard.partition.formats.builder import Builder
from graphshard.partition.tables.text import TextFile, open_text


@dataclass(frozen=True)
class _Header:
    text: str
    line: int
    nodes: int
    edges: int
    node_values: int  # how many words of a node's line are its size and weights, before its neighbours
    has_edge_weights: bool


def read(path: Path, builder: Builder) -> None:
    text = open_text(path)
    header = _read_header(text)
    builder.add_nodes("node", header.nodes, {}, first_id=1)
    if header.node_values:
        builder.remark_unused("node", ["METIS's node weights"])
    weight = "weight" if header.has_edge_weights else None
    builder.add_edges("edge", ("node", "node"), _edges(text, header), {}, weight=weight)


def _read_header(text: TextFile) -> _Header:
    line, words = next(((int(lines[0]), words[0].as_py()) for lines, words in text.word_chunks()), (1, []))
    if not 2 <= len(words) <= 4 or not all(word.isdecimal() for word in words):
        raise InputError(f"{text.path}, line {line} is not a METIS header: NODES EDGES [FORMAT [WEIGHTS]].")
    nodes, edges, *optional = map(int, words)
    code = optional[0] if optional else 0
    weights_per_node = optional[1] if len(optional) == 2 else 1
    has_size, has_node_weights, has_edge_weights = (digit != "0" for digit in f"{code:03}"[-3:])
    node_values = has_size + has_node_weights * weights_per_node
    return _Header(" ".join(words), line, nodes, edges, node_values, has_edge_weights)


def _edges(text: TextFile, header: _Header) -> Iterator[dict[str, np.ndarray]]:
    words_per_edge = 1 + header.has_edge_weights
    nodes_read = 0
    entries = 0
    for lines, words in text.word_chunks(keep_blank=True):
        first = int(np.searchsorted(lines, header.line, side="right"))
        lines = lines[first:]
        words = words[first:]
        node = nodes_read + 1 + np.arange(len(lines))
        counts = np.asarray(pc.list_value_length(words).fill_null(0))
        edge_words = counts - header.node_values
        is_incomplete = (edge_words < 0) | (edge_words % words_per_edge > 0)
        wrong = np.flatnonzero(np.where(node > header.nodes, counts > 0, is_incomplete))
        if len(wrong):
            raise InputError(
                f"{text.path}, line {lines[wrong[0]]} does not fit the header {header.text!r}. Correct it."
            )

        place_in_line = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        is_of_edge = place_in_line >= header.node_values
        values = parse_words(text.path, lines, words, np.int64)[is_of_edge].reshape(-1, words_per_edge)
        columns = {"src": values[:, 0], "dst": np.repeat(node, counts)[is_of_edge][::words_per_edge]}
        if header.has_edge_weights:
            columns["weight"] = values[:, 1]
        yield columns
        nodes_read += len(lines)
        entries += len(values)
    if entries != 2 * header.edges:
        raise InputError(
            f"{text.path} lists {entries:,} neighbours, not twice the header's {header.edges:,}. Is it truncated?"
        )
