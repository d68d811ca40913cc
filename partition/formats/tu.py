"""The TUDataset layout for many small graphs. Node and edge labels become one-hot features."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.formats.arrays import as_edges, read_column, text_rows
from graphshard.partition.formats.description import Builder, Fields

PATTERN = "*_A.txt*"
_MOST_KINDS = 65_536
_CELLS_AT_ONCE = 1 << 22


def read(folder: Path, builder: Builder) -> None:
    edges = min(folder.glob(PATTERN))
    prefix, *others = sorted({path.name.rpartition("_A.txt")[0] for path in folder.glob(PATTERN)})
    if others:
        raise InputError(f"{folder} holds the sets {prefix} and {others[0]}. Give each a folder of its own.")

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
    if (span := int(values.max(initial=0)) - int(values.min(initial=0))) >= _MOST_KINDS:
        raise InputError(
            f"{labels} spans {span:,} values, and one-hot features take up to {_MOST_KINDS:,}. Renumber them."
        )
    kinds, done = np.arange(values.min(initial=0), values.max(initial=0) + 1), 0
    given = text_rows(attributes, np.float32) if attributes else [np.empty((len(values), 0), np.float32)]
    for rows in (some for many in given for some in np.array_split(many, len(many) * len(kinds) // _CELLS_AT_ONCE + 1)):
        if done + len(rows) <= len(values):
            yield np.hstack([values[done : done + len(rows)] == kinds, rows], dtype=np.float32)
        done += len(rows)
    if done != len(values):
        raise InputError(f"{labels} has {len(values):,} rows and {attributes} has {done:,}. They must agree.")
