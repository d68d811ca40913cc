"""Generated graphs for the demo, the self-test and the benchmarks.

In the large one, degrees follow a power law and nodes sit in nested communities. A node's label is its community's, and
its features are too noisy to give that away, so a model scores well only if it sees the right neighbours.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphshard.common.arrays import ArrayWriter
from graphshard.partition.store.manifest import index_dtype

_COMMUNITY = 500  # nodes
_REGION = 20_000
_CLASSES = 40
_EDGES_PER_NODE = 10
_BLOCK = 1 << 21
GRAPH_YAML = """\
nodes:
  node: {file: nodes.parquet, features: features.npy}
edges:
  edge: {file: edges/*.parquet, undirected: true}
"""


def write_graph(
    folder: Path, nodes: int, width: int = 128, train_share: float = 0.05, seed: int = 0, dtype: str = "float32"
) -> Path:
    """Write a graph of `nodes` nodes with `width` features of `dtype` each, and return the path of its graph.yaml.

    It takes 13 bytes of memory a node, beside one block of rows.
    """
    (folder / "edges").mkdir(parents=True)
    random = np.random.default_rng(seed)
    id_at = np.arange(nodes, dtype=index_dtype(nodes))  # of each place in the order of communities
    random.shuffle(id_at)  # so that an ID says nothing
    community_label = random.integers(_CLASSES, size=math.ceil(nodes / _COMMUNITY))
    label = np.empty(nodes, np.int8)
    for places in _blocks(nodes):
        label[id_at[places]] = community_label[np.arange(places.start, places.stop) // _COMMUNITY]
    _write_nodes(folder / "nodes.parquet", label, train_share, random)
    _write_edges(folder / "edges", id_at, random)
    _write_features(folder / "features.npy", label, width, dtype, random)
    (folder / "graph.yaml").write_text(GRAPH_YAML)
    return folder / "graph.yaml"


def _blocks(count: int) -> Iterator[slice]:
    for start in range(0, count, _BLOCK):
        yield slice(start, min(start + _BLOCK, count))


def _write_nodes(path: Path, label: np.ndarray, train_share: float, random: np.random.Generator) -> None:
    """Validation and test each get a fifth as many nodes as training."""
    names = pa.array(["train", "val", "test", None])
    schema = pa.schema({"id": pa.int64(), "label": pa.int64(), "split": names.type})
    with pq.ParquetWriter(path, schema) as writer:
        for rows in _blocks(len(label)):
            ids = np.arange(rows.start, rows.stop)
            split = np.digitize(random.random(len(ids)), train_share * np.array([1, 1.2, 1.4]))
            writer.write_table(pa.table([ids, label[rows].astype(np.int64), names.take(split)], schema=schema))


def _write_edges(folder: Path, id_at: np.ndarray, random: np.random.Generator) -> None:
    """70% of the edges stay in a community, 18% in a region, and the rest go anywhere."""
    nodes = len(id_at)
    # A node owns a stretch of a line as long as its weight, and a random point picks a node.
    line = np.zeros(nodes + 1)
    stretch_ends = line[1:]
    for places in _blocks(nodes):
        stretch_ends[places] = np.minimum(1 + random.pareto(1.8, places.stop - places.start), 2000)
    np.cumsum(line, out=line)
    for number, rows in enumerate(_blocks(nodes * _EDGES_PER_NODE)):
        count = rows.stop - rows.start
        src = _nodes_at(stretch_ends, random.uniform(0, line[-1], count))
        reach = np.array([_COMMUNITY, _REGION, nodes])[np.digitize(random.random(count), [0.70, 0.88])]
        first = src - src % reach
        stop = np.minimum(first + reach, nodes)
        dst = _nodes_at(stretch_ends, random.uniform(line[first], line[stop]))
        ends = {"src": id_at[src].astype(np.int64), "dst": id_at[dst].astype(np.int64)}
        pq.write_table(pa.table(ends), folder / f"{number:04d}.parquet")


def _nodes_at(stretch_ends: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The node that owns each point. They are looked up in rising order, which spares most cache misses."""
    order = np.argsort(points)
    nodes = np.empty(len(points), np.int64)
    nodes[order] = np.searchsorted(stretch_ends, points[order])
    return nodes


def _write_features(path: Path, label: np.ndarray, width: int, dtype: str, random: np.random.Generator) -> None:
    class_means = random.normal(0, 0.2, (_CLASSES, width)).astype(np.float32)
    features = ArrayWriter(path, dtype, (width,))
    for labels in np.array_split(label, len(label) * width // (4 * _BLOCK) + 1):
        features.append(class_means[labels] + random.standard_normal((len(labels), width), np.float32))
    features.finish()


SMALL_GRAPHS_YAML = """\
nodes:
  atom: {file: atoms.parquet, graph: graph, features: features.npy}
  group: {file: groups.parquet, graph: graph}
edges:
  bond: {file: bonds.parquet, from: atom, to: atom, undirected: true}
  holds: {file: holds.parquet, from: group, to: atom}
graphs: {file: graphs.parquet}
"""


def write_small_graphs(folder: Path, graphs: int, size: int = 8, width: int = 128) -> Path:
    """Write `graphs` rings of `size` nodes, and return the path of their graph.yaml.

    They suit every task: they have node and graph labels, and a node type without features.
    """
    folder.mkdir(parents=True)
    atoms = np.arange(graphs * size)
    groups = np.arange(graphs)
    owner = atoms // size
    features = np.random.default_rng(0).standard_normal((len(atoms), width), np.float32)
    tables = {
        "atoms": {"id": atoms, "graph": owner, "label": features[:, :3].argmax(1)},
        "groups": {"id": groups, "graph": groups},
        "bonds": {"src": atoms, "dst": owner * size + (atoms + 1) % size},
        "holds": {"src": owner, "dst": atoms},
        "graphs": {"id": groups, "label": features[::size, :3].argmax(1)},
    }
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    np.save(folder / "features.npy", features)
    (folder / "graph.yaml").write_text(SMALL_GRAPHS_YAML)
    return folder / "graph.yaml"
