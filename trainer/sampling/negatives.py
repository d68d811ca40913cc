"""Draws negative pairs for seed edges. A draw depends on keys alone, never on the cut."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from graphshard.common.arrays import map_array, save_array
from graphshard.common.compiled.hashing import mix, mix_each, shuffled_range
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.manifest import View
from graphshard.server.client import GraphClient
from graphshard.server.tables import Table, degree_table, id_table
from graphshard.trainer.config.settings import NegativeSource
from graphshard.trainer.runtime.host_files import made_once
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.sampling.neighbourhood import distinct
from graphshard.trainer.sampling.seed_batch import SeedBatch

SOURCE = 0
DESTINATION = 1
_NODES_AT_ONCE = 1 << 22
_KEY_BITS = 47  # an edge type and an edge's key fit in one int64


@dataclass(frozen=True)
class SharedNegatives:
    """Distinct nodes of one type, which are the negatives of every edge of a step that has such a node at its end.

    Attributes:
        log_weights: For each, the logarithm of how many nodes it stands for. With these added to their scores, a
            softmax over the negatives estimates the one over all nodes of the type.
    """

    nodes: np.ndarray
    log_weights: np.ndarray


class NodeDistribution(Protocol):
    def draw(self, edges: SeedBatch, ends: np.ndarray, bits: np.ndarray, step_edges: SeedBatch) -> np.ndarray:
        """Node IDs in the shape of `bits`, each of the type that belongs at that end of its edge.

        Args:
            edges: The seed edges.
            ends: `SOURCE` or `DESTINATION`, of shape (edges, draws).
            bits: A random number for each draw, in the same shape.
            step_edges: All edges of the step, `edges` among them.
        """

    def shared(self, node_type: int, count: int, state: int, step_edges: SeedBatch) -> SharedNegatives:
        """At most `count` negatives of this type, for all of `step_edges`."""


@dataclass(frozen=True)
class NegativeSampler:
    """Makes each negative by replacing one end of its edge, chosen at random, with a node of the same type."""

    count: int
    distribution: NodeDistribution

    def pairs(self, edges: SeedBatch, step_edges: SeedBatch, state: int) -> np.ndarray:
        """Node IDs of shape (2, edges, 1 + count): sources and destinations, of each edge and then its negatives."""
        bits = random_bits(state, edges.keys, self.count)
        ends = bits & 1
        return with_negatives(edges, ends, self.distribution.draw(edges, ends, bits >> 1, step_edges))


def with_negatives(edges: SeedBatch, ends: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Pairs as `NegativeSampler.pairs` gives them. Each of `nodes` replaces that end of its edge."""
    pairs = np.repeat(edges.nodes.T[:, :, None], 1 + nodes.shape[1], axis=2)
    for end in (SOURCE, DESTINATION):
        np.copyto(pairs[end, :, 1:], nodes, where=ends == end)
    return pairs


@dataclass(frozen=True)
class Population:
    """The nodes that a draw may give. They are numbered type by type, in an order that does not depend on the cut."""

    client: GraphClient
    ids: Table  # from a node's number to its stored ID
    starts: np.ndarray  # the first number of each node type, and then the number of nodes

    @classmethod
    def everyone(cls, client: GraphClient) -> "Population":
        return cls(client, id_table(client.manifest), client.manifest.key_starts)

    def nodes(self, numbers: np.ndarray) -> np.ndarray:
        """The stored IDs of the nodes with these numbers, in the same shape."""
        return self.client.fetch(self.ids, numbers.ravel()).astype(np.int64).reshape(numbers.shape)

    def types_at(self, edges: SeedBatch, ends: np.ndarray) -> np.ndarray:
        """The node type that belongs at each of the edges' `ends`."""
        return self.client.manifest.end_types[edges.types[:, None], ends]


def node_distribution(source: NegativeSource, population: Population, placement: Placement) -> NodeDistribution:
    """The distribution that `--negatives-from` names."""
    if source == "degree":
        return ByDegree(population, placement)
    if source == "batch":
        return FromBatch(Uniform(population))
    return Uniform(population)


@dataclass(frozen=True)
class Uniform:
    """Every node of the type is as likely."""

    population: Population

    def draw(self, edges: SeedBatch, ends: np.ndarray, bits: np.ndarray, step_edges: SeedBatch) -> np.ndarray:
        types = self.population.types_at(edges, ends)
        starts = self.population.starts
        return self.population.nodes(starts[types] + bits % np.diff(starts)[types])

    def shared(self, node_type: int, count: int, state: int, step_edges: SeedBatch) -> SharedNegatives:
        first, stop = self.population.starts[node_type : node_type + 2].tolist()
        size = stop - first
        count = min(count, size)
        nodes = self.population.nodes(first + shuffled_range(state, size, 0, count))
        return SharedNegatives(nodes, np.full(count, np.log(size / count)))


class ByDegree:
    """A node's chance is in proportion to 1 plus its number of training edges."""

    def __init__(self, population: Population, placement: Placement) -> None:
        self._population = population
        folder = placement.scratch / placement.job / f"degree-sums-{population.ids.name.stem}"
        self._sums = map_array(made_once(folder, self._write_sums, placement.patience) / "sums.npy")

    def draw(self, edges: SeedBatch, ends: np.ndarray, bits: np.ndarray, step_edges: SeedBatch) -> np.ndarray:
        types = self._population.types_at(edges, ends)
        type_starts = self._sums[self._population.starts]
        points = type_starts[types] + bits % np.diff(type_starts)[types]
        return self._population.nodes(np.searchsorted(self._sums, points, side="right") - 1)

    def shared(self, node_type: int, count: int, state: int, step_edges: SeedBatch) -> SharedNegatives:
        low, high = self._sums[self._population.starts[node_type : node_type + 2]]
        points = low + mix_each(state, np.arange(count)) % (high - low)
        numbers, draws = np.unique(np.searchsorted(self._sums, points, side="right") - 1, return_counts=True)
        chances = (self._sums[numbers + 1] - self._sums[numbers]) / (high - low)
        return SharedNegatives(self._population.nodes(numbers), np.log(draws / (count * chances)))

    def _write_sums(self, folder: Path) -> None:
        """Write the running sum of the nodes' weights, in the order of their numbers."""
        population = self._population
        count = int(population.starts[-1])
        sums = np.zeros(count + 1, np.int64)
        for numbers in np.array_split(np.arange(count), count // _NODES_AT_ONCE + 1):
            degrees = population.client.fetch(degree_table(View.TRAIN), population.nodes(numbers))
            sums[numbers + 1] = 1 + degrees.sum(1)
        save_array(folder / "sums.npy", np.cumsum(sums, out=sums))


@dataclass(frozen=True)
class FromBatch:
    """That end of another edge of the step, of the same type. An edge that is alone of its type uses `fallback`."""

    fallback: Uniform

    def draw(self, edges: SeedBatch, ends: np.ndarray, bits: np.ndarray, step_edges: SeedBatch) -> np.ndarray:
        others = step_edges[np.argsort(_type_and_key(step_edges))]
        first = np.searchsorted(others.types, edges.types, side="left")
        choices = np.searchsorted(others.types, edges.types, side="right") - first - 1
        own_position = np.searchsorted(_type_and_key(others), _type_and_key(edges))

        picks = first[:, None] + bits % choices.clip(1)[:, None]
        picks += picks >= own_position[:, None]
        nodes = others.nodes[picks.clip(max=len(others) - 1), ends]

        is_alone = choices < 1
        nodes[is_alone] = self.fallback.draw(edges[is_alone], ends[is_alone], bits[is_alone], step_edges)
        return nodes

    def shared(self, node_type: int, count: int, state: int, step_edges: SeedBatch) -> SharedNegatives:
        manifest = self.fallback.population.client.manifest
        edges = step_edges[np.argsort(_type_and_key(step_edges))]
        ends = edges.nodes[manifest.end_types[edges.types] == node_type]
        nodes, _ = distinct(ends[shuffled_range(state, len(ends), 0, len(ends))], manifest.num_nodes)
        if len(nodes) < 2:
            return self.fallback.shared(node_type, count, state, step_edges)
        return SharedNegatives(nodes[:count], np.zeros(min(len(nodes), count)))


def _type_and_key(edges: SeedBatch) -> np.ndarray:
    return edges.types << _KEY_BITS | edges.keys


@kernel
def random_bits(state: int, keys: np.ndarray, count: int) -> np.ndarray:
    """`count` random numbers for each key, of shape (keys, count)."""
    bits = np.empty((len(keys), count), np.int64)
    for i in range(len(keys)):
        for j in range(count):
            bits[i, j] = mix(mix(state, keys[i]), j)
    return bits
