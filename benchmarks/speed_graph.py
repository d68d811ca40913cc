"""The speed benchmark's graph: the medium one with noisier features, and each system's parts of it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import common
from benchmarks.common import GRAPHSHARD, WORK, once, run
from graphshard.partition.synthetic import write_graph

MEDIUM_NODES = 1_000_000
NOISE = 1.5  # times that of the generated features, so that a good accuracy takes several epochs


def cut_in_two(graph: Path, out: Path, dtype: str) -> Path:
    flags = ["--parts", 2, "--feature-dtype", dtype]
    return once(out, lambda folder: run(*GRAPHSHARD, "partition", graph, "--out", folder, *flags))


@dataclass(frozen=True)
class NoisyGraph:
    """Each method makes its files the first time, and returns their folder."""

    nodes: int = MEDIUM_NODES

    def our_parts(self, dtype: str) -> Path:
        return cut_in_two(self.tables() / "graph.yaml", self._place(f"2-{dtype}"), dtype)

    def peer_parts(self, graphbolt: bool) -> Path:
        flags = ["--graphbolt"] if graphbolt else []
        place = self._place("2-graphbolt" if graphbolt else "2-classic")
        return once(place, lambda out: common.distdgl_cut(self.arrays(), out, 2, *flags))

    def tables(self) -> Path:
        return once(self._place("tables"), self._write_tables)

    def arrays(self) -> Path:
        """The same graph, as DistDGL's side reads it."""
        return once(self._place("arrays"), self._write_arrays)

    def _place(self, name: str) -> Path:
        return WORK / f"noise-{NOISE}-{self.nodes}-{name}"

    def _write_tables(self, folder: Path) -> None:
        if self.nodes == MEDIUM_NODES:
            shutil.copytree(common.generated_graph("medium").parent, folder)
        else:
            write_graph(folder, self.nodes)
        features = np.load(folder / "features.npy")
        features += np.random.default_rng(1).standard_normal(features.shape, np.float32) * (NOISE**2 - 1) ** 0.5
        np.save(folder / "features.npy", features / NOISE)

    def _write_arrays(self, folder: Path) -> None:
        edges = pq.read_table(self.tables() / "edges")
        nodes = pq.read_table(self.tables() / "nodes.parquet")
        common.save_symmetric(edges["src"].to_numpy(), edges["dst"].to_numpy(), folder)
        np.save(folder / "y.npy", nodes["label"].to_numpy())
        for split in ("train", "val"):
            np.save(folder / f"{split}.npy", nodes["split"].to_numpy() == split)
        (folder / "x.npy").symlink_to(self.tables() / "features.npy")
