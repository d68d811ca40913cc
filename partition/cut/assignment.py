"""Assignments of nodes to parts that need no METIS: one from `--assignment`, or whole small graphs dealt out."""

from pathlib import Path

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.tables.matrices import load_matrix
from graphshard.partition.tables.numbers import numbers
from graphshard.partition.tables.table import Table

PART_DTYPE = np.int16


def deal_out(order: np.ndarray, parts: int) -> np.ndarray:
    """Assign the items in `order` to parts 0..n, n..0 and so on, which balances what they are sorted by."""
    turn, place = np.divmod(np.arange(len(order)), parts)
    owner = np.empty(len(order), PART_DTYPE)
    owner[order] = np.where(turn % 2, parts - 1 - place, place)
    return owner


def read_assignment(path: Path, nodes: list[NodeSet], parts: int) -> np.ndarray:
    """Every node's part, from a file with one part number a line, or a folder with such a TYPE.txt for each type."""
    files = list(path.glob("*.txt")) if path.is_dir() else [path]
    if not path.is_dir() or len(nodes) == len(files) == 1:
        owner = _read(files[0], sum(kind.rows.total for kind in nodes), parts)
    else:
        owner = np.concatenate([_read(path / f"{kind.name}.txt", kind.rows.total, parts) for kind in nodes])
    empty = np.flatnonzero(np.bincount(owner, minlength=parts) == 0)
    if len(empty):
        raise InputError(f"{path} gives part {empty[0]} no nodes. Parts count from 0; is --parts {parts} right?")
    return owner


def _read(path: Path, count: int, parts: int) -> np.ndarray:
    if path.suffix == ".npy":
        owner = np.ravel(load_matrix(path))
    else:
        chunks = Table(Path(), str(path), ["part"], ["part"]).chunks(["part"])
        owner = np.concatenate([np.empty(0), *(numbers(chunk, "part")[:, 0] for chunk in chunks)])
    if len(owner) != count:
        raise InputError(f"{path} has {len(owner):,} entries for {count:,} nodes. Give one part a node, in order.")
    bad = np.flatnonzero(~np.isin(owner, np.arange(parts)))
    if len(bad):
        raise InputError(
            f"{path}, entry {bad[0] + 1}: {owner[bad[0]]:g} is not a part in 0..{parts - 1}. Check --parts."
        )
    return owner.astype(PART_DTYPE)


def assign_graphs(graph_of: np.ndarray, graphs: NodeSet, parts: int) -> np.ndarray:
    """Every node's part, and then every graph's. Parts get as many graphs of each split, and of like sizes.

    `graph_of` has the graph of every node, not only of this worker's. An exchange.
    """
    count = graphs.rows.total
    if parts > count:
        raise InputError(f"--parts is {parts}, but there are only {count:,} graphs, and each stays whole.")
    sizes = np.bincount(graph_of, minlength=count)
    owner = deal_out(np.lexsort((sizes, graphs.rows.whole(graphs.split))), parts)
    return np.concatenate([owner[graph_of], owner])
