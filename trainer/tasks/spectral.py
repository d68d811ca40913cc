"""Spectral vectors: each node's coordinates in the leading eigenvectors of the normalised adjacency matrix.

They are found by subspace iteration (Halko, Martinsson and Tropp, 2011), with each round's vectors in scratch tables.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import Table
from graphshard.trainer.features.embeddings import EmbeddingTable, random_rows
from graphshard.trainer.features.scratch import Scratch, ScratchTable
from graphshard.trainer.sampling.neighbourhood import add_hop
from graphshard.trainer.sampling.seen_graph import SeenGraph

_ROUNDS = 12
_MOST_NEIGHBOURS = 1000  # of one edge type. A hub's sum is estimated from a sample
_VALUES_AT_ONCE = 1 << 24
_RANK_TOLERANCE = 1e-6  # of the largest eigenvalue of the vectors' Gram matrix


def fill_with_spectral_vectors(embeddings: EmbeddingTable, scratch: Scratch, seen: SeenGraph, seed: int) -> None:
    """A collective: give each node of `embeddings` its vector, whose values have a mean square of 1.

    A node without in-edges gets zeros.
    """
    iteration = _Iteration(scratch, _query(seen, seed), embeddings.width, embeddings.numpy_dtype)
    files, table = iteration.random_start(seed)
    for _ in range(_ROUNDS):
        earlier = files
        files, table = iteration.multiply(table)
        earlier.remove()
    rows = scratch.client.fetch(table, embeddings.nodes)
    scratch.ranks.barrier()
    files.remove()

    sizes = np.sqrt(np.einsum("ij,ij->i", rows, rows) / embeddings.width)
    rows /= np.where(sizes > 0, sizes, 1)[:, None]
    embeddings.fill(rows)


def _query(seen: SeenGraph, seed: int) -> Query:
    """The query for the edges that training may draw at some hop."""
    is_drawn = np.any(np.broadcast_arrays(*seen.fanouts), axis=0) if seen.fanouts else np.array([True])
    fanout = tuple((is_drawn * _MOST_NEIGHBOURS).tolist())
    return Query(fanout, seen.training_view, stream(Purpose.EMBEDDING, seed, 1), seen.weighted)


class _Iteration:
    """Multiplies vectors by S A S, where S is the diagonal of each node's (degree + mean degree) ** -0.5.

    The mean degree keeps small components and long chains from taking all the vectors (Qin and Rohe, 2013). A table
    holds S times the vectors. Its methods are collectives.
    """

    def __init__(self, scratch: Scratch, query: Query, width: int, dtype: np.dtype) -> None:
        self._scratch = scratch
        self._client = scratch.client
        self._query = query
        self._width = width
        self._dtype = dtype
        self._nodes = scratch.own_share()
        self._degrees = self._client.degrees(self._nodes, query)
        edges = int(scratch.ranks.sum(np.array([self._degrees.sum()]))[0])
        mean_degree = max(edges / self._client.manifest.num_nodes, 1)
        self._scales = (self._degrees + mean_degree) ** -0.5
        self._whitening = np.eye(width)  # makes the columns of the last table orthonormal

    def random_start(self, seed: int) -> tuple[ScratchTable, Table]:
        files = self._new_files()
        for span in self._spans():
            nodes = self._nodes[span]
            rows = random_rows(self._client, nodes, self._width, seed, self._dtype)
            files.write(nodes, (rows * self._scales[span, None]).astype(self._dtype))
        return files, files.publish()

    def multiply(self, table: Table) -> tuple[ScratchTable, Table]:
        """One round: the product of the matrix with an orthonormal basis of the vectors in `table`."""
        files = self._new_files()
        gram = np.zeros((self._width, self._width))
        for span in self._spans():
            scales = self._scales[span, None]
            vectors = self._neighbour_sums(table, span) @ self._whitening * scales
            gram += vectors.T @ vectors
            files.write(self._nodes[span], (vectors * scales).astype(self._dtype))
        self._whitening = _inverse_root(self._scratch.ranks.sum(gram))
        return files, files.publish()

    def _neighbour_sums(self, table: Table, span: slice) -> np.ndarray:
        nodes = self._nodes[span]
        edges = self._client.sample(nodes, self._query)
        reached, hop = add_hop(nodes, edges, self._client.manifest.num_nodes)
        ones = np.ones(len(hop.src), self._dtype)
        adjacency = sparse.csr_array((ones, hop.src, hop.indptr), (len(nodes), len(reached)))
        drawn_share = np.minimum(edges.counts.clip(1) / self._degrees[span].clip(1), 1)
        return adjacency @ self._client.fetch(table, reached) / drawn_share[:, None]

    def _spans(self) -> Iterator[slice]:
        start = 0
        for nodes in self._scratch.in_windows(self._nodes, _VALUES_AT_ONCE // self._width + 1):
            yield slice(start, start + len(nodes))
            start += len(nodes)

    def _new_files(self) -> ScratchTable:
        return self._scratch.new_table("spectral", self._dtype, len(self._nodes))


def _inverse_root(gram: np.ndarray) -> np.ndarray:
    """The symmetric inverse square root. Unlike eigenvectors, it changes little with the order of a sum."""
    values, vectors = np.linalg.eigh(gram)
    floor = _RANK_TOLERANCE * values[-1] or 1
    return vectors / np.sqrt(values.clip(floor)) @ vectors.T
