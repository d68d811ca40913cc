"""Generated graphs whose labels follow a known rule, each of another kind. The defaults must solve them all.

`write_planted(kind, folder)` writes one and returns its graph.yaml. Every label follows from the graph without noise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

NODES = 6000
COLOURS = 4
_NOISE_COLUMNS = 4


@dataclass(frozen=True)
class Planted:
    """A graph as arrays. An undirected graph lists each edge once."""

    src: np.ndarray
    dst: np.ndarray
    features: np.ndarray | None
    label: np.ndarray
    undirected: bool = True


def counting(nodes: int, random: np.random.Generator) -> Planted:
    """Has a node at least four neighbours of the first colour? Degrees vary, so their share does not tell."""
    colour = random.integers(COLOURS, size=nodes)
    weight = random.uniform(1, 10, nodes)
    src, dst = random.choice(nodes, (2, 8 * nodes), p=weight / weight.sum())
    src, dst = _simple(src, dst)
    label = _neighbour_sum(src, dst, colour == 0) >= 4
    return Planted(src, dst, _colour_features(colour, random), label.astype(np.int64))


def differing(nodes: int, random: np.random.Generator) -> Planted:
    """Do most of a node's neighbours have another colour than it has? Neither its colour nor theirs tells alone."""
    colour = np.arange(nodes) % COLOURS
    src = random.integers(nodes, size=4 * nodes)
    dst = random.integers(nodes // COLOURS, size=len(src)) * COLOURS
    dst += np.where(random.random(len(src)) < 0.3, colour[src], random.integers(COLOURS, size=len(src)))
    src, dst = _simple(src, dst)
    ends = np.concatenate([src, dst])
    differs = np.tile(colour[src] != colour[dst], 2)
    label = 2 * np.bincount(ends, differs, nodes) > np.bincount(ends, minlength=nodes)
    return Planted(src, dst, _colour_features(colour, random), label.astype(np.int64))


def three_hops(nodes: int, random: np.random.Generator) -> Planted:
    """Each node has one in-edge. Its label is the colour of the node three edges back, and nearer ones mislead."""
    colour = random.integers(COLOURS, size=nodes)
    parent = random.permutation(nodes)
    label = colour[parent[parent[parent]]]
    return Planted(parent, np.arange(nodes), _colour_features(colour, random), label, undirected=False)


def features_alone(nodes: int, random: np.random.Generator) -> Planted:
    """The label is a function of the node's own features that no linear model fits. The edges are random."""
    features = random.standard_normal((nodes, 16), np.float32)
    label = 2 * (features[:, 0] * features[:, 1] > 0) + (features[:, 2] + features[:, 3] > 0)
    src, dst = _simple(*random.integers(nodes, size=(2, 5 * nodes)))
    return Planted(src, dst, features, label)


def edges_alone(nodes: int, random: np.random.Generator) -> Planted:
    """No features. The label is a node's community, one for each 300 nodes, and half of the edges ignore those."""
    communities = max(nodes // 300, 2)
    label = np.arange(nodes) % communities
    weight = random.pareto(2, nodes) + 1
    src, dst = random.choice(nodes, (2, 25 * nodes), p=weight / weight.sum())
    fellow = np.minimum(dst - label[dst] + label[src], nodes - 1)
    src, dst = _simple(src, np.where(random.random(len(src)) < 0.5, fellow, dst))
    return Planted(src, dst, None, label)


KINDS: dict[str, Callable[[int, np.random.Generator], Planted]] = {
    "counting": counting,
    "differing": differing,
    "three_hops": three_hops,
    "features_alone": features_alone,
    "edges_alone": edges_alone,
}


def write_planted(kind: str, folder: Path, nodes: int = NODES, seed: int = 0) -> Path:
    """Write a graph of one of `KINDS`, split 60/20/20, and return the path of its graph.yaml."""
    random = np.random.default_rng(seed)
    graph = KINDS[kind](nodes, random)
    split = random.choice(["train", "val", "test"], nodes, p=[0.6, 0.2, 0.2])
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"id": np.arange(nodes), "label": graph.label, "split": split}), folder / "nodes.parquet")
    pq.write_table(pa.table({"src": graph.src, "dst": graph.dst}), folder / "edges.parquet")
    features = ""
    if graph.features is not None:
        np.save(folder / "features.npy", graph.features)
        features = ", features: features.npy"
    (folder / "graph.yaml").write_text(
        f"nodes:\n  node: {{file: nodes.parquet{features}}}\n"
        f"edges:\n  edge: {{file: edges.parquet, undirected: {str(graph.undirected).lower()}}}\n"
    )
    return folder / "graph.yaml"


def _simple(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """The two ends of these undirected edges, without loops and repeats."""
    pairs = np.sort(np.stack([src, dst]), axis=0)
    return np.unique(pairs[:, src != dst], axis=1)


def _neighbour_sum(src: np.ndarray, dst: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(dst, values[src], len(values)) + np.bincount(src, values[dst], len(values))


def _colour_features(colour: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A column for each colour, and some of noise."""
    noise = random.standard_normal((len(colour), _NOISE_COLUMNS), np.float32)
    return np.hstack([np.eye(COLOURS, dtype=np.float32)[colour], noise])
