"""The TUDataset layout for many small graphs. Node and edge labels become one-hot features."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.formats.arrays import as_edges, read_column, text_rows
from graphshard.partition.formats.description import Builder, Fields

PATTERN = "*_A.txt*"


def read(folder: Path, builder: Builder) -> None:
    edges = min(folder.glob(PATTERN))
    prefix = edges.name.rpartition("_A.txt")[0]

    def find(name: str) -> Path | None:
        return next((path for end in ("", ".gz") if (path := folder / f"{prefix}_{name}.txt{end}").exists()), None)

    def features(kind: str) -> Fields:
        labels, attributes = find(f"{kind}_labels"), find(f"{kind}_attributes")
        return {"feat": partial(_features, labels, attributes)} if labels or attributes else {}

    indicator = find("graph_indicator")
    if not indicator:
        raise InputError(f"{folder} has {edges.name}, but no {prefix}_graph_indicator.txt. Unpack the whole set.")
    graph = read_column(indicator)
    # A learned vector for each node says nothing of an unseen graph, so nodes with no features get a 1.
    builder.add_nodes(
        "node", len(graph), features("node") or {"feat": lambda: [np.ones(len(graph))]}, first_id=1, graph=graph
    )
    builder.add_edges("edge", ("node", "node"), as_edges(text_rows(edges, np.int64, 2)), features("edge"))
    targets = find("graph_labels") or find("graph_attributes")
    labels = {"label": partial(text_rows, targets, np.float64)} if targets else {}
    builder.add_graphs(np.arange(1, graph.max(initial=0) + 1), labels)


def _features(labels: Path | None, attributes: Path | None) -> Iterator[np.ndarray]:
    if labels is None:
        assert attributes
        yield from text_rows(attributes, np.float32)
        return
    values = np.concatenate([np.empty((0, 1), np.int64), *(rows[:, :1] for rows in text_rows(labels, np.int64))])
    kinds, done = np.arange(values.min(initial=0), values.max(initial=0) + 1), 0
    plain = (np.empty((len(some), 0), np.float32) for some in np.array_split(values, len(values) // 100_000 + 1))
    for rows in text_rows(attributes, np.float32) if attributes else plain:
        if done + len(rows) <= len(values):
            yield np.hstack([values[done : done + len(rows)] == kinds, rows], dtype=np.float32)
        done += len(rows)
    if done != len(values):
        raise InputError(f"{labels} has {len(values):,} rows and {attributes} has {done:,}. They must agree.")
