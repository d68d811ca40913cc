"""Generated graphs for the demo, the self-test and the benchmarks.

In the large one, degrees follow a power law and nodes sit in nested communities. A node's label is its community's, and
its features are too noisy to give that away, so a model scores well only if it sees the right neighbours.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphshard.common.arrays import ArrayWriter

_COMMUNITY, _REGION = 500, 20_000
_CLASSES = 40
_EDGES_PER_NODE = 10
_BLOCK = 1 << 21
GRAPH_YAML = """\
nodes:
  node: {file: nodes.parquet, features: features.npy}
edges:
  edge: {file: edges/*.parquet, undirected: true}
"""


def write_graph(folder: Path, nodes: int, width: int = 128, train_share: float = 0.05, seed: int = 0) -> Path:
    """Write the files and return the path of their graph.yaml."""
    (folder / "edges").mkdir(parents=True)
    random = np.random.default_rng(seed)
    id_at = random.permutation(nodes)  # so that an ID says nothing of its community
    community = np.argsort(id_at) // _COMMUNITY
    label = random.integers(_CLASSES, size=community.max() + 1)[community]
    split = np.digitize(random.random(nodes), train_share * np.array([1, 1.2, 1.4]))
    names = pa.array(["train", "val", "test", None])
    pq.write_table(
        pa.table({"id": np.arange(nodes), "label": label, "split": names.take(split)}), folder / "nodes.parquet"
    )

    # A node owns a stretch of a line as long as its weight, and a random point picks a node.
    stretch_ends = np.cumsum(np.minimum(1 + random.pareto(1.8, nodes), 2000))
    line = np.concatenate([[0], stretch_ends])
    for done in range(0, nodes * _EDGES_PER_NODE, _BLOCK):
        count = min(_BLOCK, nodes * _EDGES_PER_NODE - done)
        near = np.searchsorted(stretch_ends, random.uniform(0, line[-1], count))
        reach = np.array([_COMMUNITY, _REGION, nodes])[np.digitize(random.random(count), [0.70, 0.88])]
        first = near - near % reach
        far = np.searchsorted(stretch_ends, random.uniform(line[first], line[np.minimum(first + reach, nodes)]))
        edges = pa.table({"src": id_at[near], "dst": id_at[far]})
        pq.write_table(edges, folder / "edges" / f"{done // _BLOCK:04d}.parquet")

    class_means = random.normal(0, 0.2, (_CLASSES, width)).astype(np.float32)
    features = ArrayWriter(folder / "features.npy", np.float32, (width,))
    for labels in np.array_split(label, nodes * width // (4 * _BLOCK) + 1):
        features.append(class_means[labels] + random.standard_normal((len(labels), width), np.float32))
    features.finish()
    (folder / "graph.yaml").write_text(GRAPH_YAML)
    return folder / "graph.yaml"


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
    """Write rings that suit every task: with node and graph labels, and a node type without features."""
    folder.mkdir(parents=True)
    random, atoms, groups = np.random.default_rng(0), np.arange(graphs * size), np.arange(graphs)
    owner, features = atoms // size, random.standard_normal((len(atoms), width), np.float32)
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
