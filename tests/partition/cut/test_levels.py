"""The stages of the cut, on graphs that are dealt out to workers in any way."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from graphshard.partition.config.options import PartitionOptions
from graphshard.partition.cut import choose, coarsest, refine
from graphshard.partition.cut import level as level_module
from graphshard.partition.cut.clusters import find_clusters
from graphshard.partition.cut.contract import contract
from graphshard.partition.cut.level import NO_WEIGHTS, Level, read_only, sweep
from graphshard.partition.graph import buckets
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges
from tests.workers import on_workers


def communities(random, nodes):
    src = random.integers(nodes, size=6 * nodes)
    near = np.minimum(src // 25 * 25 + random.integers(25, size=len(src)), nodes - 1)
    return src, np.where(random.random(len(src)) < 0.85, near, random.integers(nodes, size=len(src)))


def power_law(random, nodes):
    return (nodes * random.random((2, 5 * nodes)) ** 3).astype(int)


def stars(random, nodes):
    return np.arange(nodes), np.arange(nodes) % 4


def mostly_isolated(random, nodes):
    return random.integers(nodes // 20, size=(2, nodes // 10))


def grid(_, nodes):
    node = np.arange(nodes - 50)
    return np.concatenate([node, node]), np.concatenate([node + 1, node + 50])


SHAPES = [communities, power_law, stars, mostly_isolated, grid]


def symmetric(shape, nodes, seed=0):
    """A matrix with the number of entries of each pair, loops and repeats among them."""
    src, dst = shape(np.random.default_rng(seed), nodes)
    half = scipy.sparse.coo_array((np.ones(len(src), int), (src, dst)), (nodes, nodes))
    return (half + half.T).tocsr()


def share_of(matrix, nodes):
    """A worker's `nodes`, as the sort would leave them."""
    rows = matrix[nodes.first : nodes.first + nodes.own_count]
    stored = rows.sum(axis=1).astype(np.int32)
    indptr = read_only(np.concatenate([[0], np.cumsum(stored, dtype=np.int64)]))
    neighbour = read_only(np.repeat(rows.indices, rows.data).astype(np.int32))
    return SimpleNamespace(nodes=nodes, indptr=indptr, neighbour=neighbour, stored=stored)


def level_of(matrix, nodes):
    graph = share_of(matrix, nodes)
    loads = np.stack([np.ones_like(graph.stored), graph.stored, 0 * graph.stored], axis=1).astype(np.int64)
    return Level(nodes, int(matrix.sum()), graph.indptr, graph.neighbour, NO_WEIGHTS, read_only(loads))


def on_shares(folder, starts, function, cores=1, budget=1 << 30):
    """Call `function(nodes, work)` on workers whose first nodes are `starts`."""

    def run(group):
        work = Work(Path(tempfile.mkdtemp(dir=folder)), budget, cores=cores, group=group)
        return function(Ranges.at(group, starts), work)

    return on_workers(len(starts) - 1, run)


def cut_on(folder, matrix, parts, starts=None, method="auto", **means):
    def run(nodes, work):
        is_seed = nodes.numbers(slice(None)) % 7 == 0
        return choose.cut_graph(share_of(matrix, nodes), is_seed, PartitionOptions(parts=parts, method=method), work)

    return on_shares(folder, starts or [0, matrix.shape[0]], run, **means)


def edges_cut(matrix, owner):
    entries = matrix.tocoo()
    return entries.data[owner[entries.row] != owner[entries.col]].sum()


def balance(matrix, owner):
    loads = [np.ones(len(owner)), matrix.sum(axis=1), np.arange(len(owner)) % 7 == 0]
    return max(np.bincount(owner, load).max() / np.bincount(owner, load).mean() for load in loads)


def dealings(nodes):
    """The first node of each of 2, 3 or 5 workers, of which some may have none."""
    inner = st.sampled_from([1, 2, 4]).flatmap(lambda n: st.lists(st.integers(0, nodes), min_size=n, max_size=n))
    return inner.map(lambda starts: [0, *sorted(starts), nodes])


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(buckets, "PIECE_RECORDS", 900)
    monkeypatch.setattr(buckets, "_LEAST_RECORDS", 500)
    monkeypatch.setattr(level_module, "_ENTRIES_PER_THREAD", 20)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_cut_depends_on_neither_workers_threads_nor_memory(tmp_path, monkeypatch, small_pieces, shape):
    monkeypatch.setattr(choose, "_WHOLE_UP_TO", 600)
    monkeypatch.setattr(choose, "_CLUSTERS_PER_PART", 16)
    monkeypatch.setattr(refine, "_MOST_SWEEPS", 4)
    matrix = symmetric(shape, 900)
    (alone,) = cut_on(tmp_path, matrix, 3)

    @settings(max_examples=3)
    @given(dealings(900), st.integers(1, 3), st.sampled_from([(512 << 20) + 40_000, 1 << 32]))
    def check(starts, cores, budget):
        for owner in cut_on(tmp_path, matrix, 3, starts, cores=cores, budget=budget):
            assert np.array_equal(owner, alone)

    check()


@pytest.mark.parametrize("nodes", [1000, 70_000])
def test_a_sweep_gives_each_node_one_turn_in_the_same_chunk_on_any_workers(tmp_path, nodes):
    matrix = scipy.sparse.csr_array((nodes, nodes), dtype=int)

    def chunks(own, work):
        return [chunk.tolist() for chunk in sweep(level_of(matrix, own), own.numbers, 5, work)]

    (alone,) = on_shares(tmp_path, [0, nodes], chunks)
    assert sorted(node for chunk in alone for node in chunk) == list(range(nodes))
    assert max(map(len, alone)) < nodes / 10
    assert on_shares(tmp_path, [0, 3, nodes // 3, nodes], chunks) == [alone] * 3


@settings(max_examples=10)
@given(st.sampled_from(SHAPES), st.integers(0, 2**31), dealings(200))
def test_clusters_keep_their_cap_and_contract_to_the_product_of_matrices(tmp_path, small_pieces, shape, seed, starts):
    matrix = symmetric(shape, 200, seed)

    def coarsen(nodes, work):
        level = level_of(matrix, nodes)
        cluster, count = find_clusters(level, 12, seed, work)
        coarse = contract(level, cluster, count, work.scratch, work)
        rows = scipy.sparse.csr_array((coarse.edge_weight, coarse.neighbour, coarse.indptr), (len(coarse.loads), count))
        return cluster, rows.toarray(), coarse.loads, coarse.entries

    clusters, rows, loads, entries = zip(*on_shares(tmp_path, starts, coarsen), strict=True)
    member = np.eye(clusters[0].max() + 1, dtype=int)[clusters[0]]
    expected = member.T @ matrix @ member * (1 - np.eye(member.shape[1], dtype=int))
    assert np.array_equal(np.concatenate(rows), expected)
    assert set(entries) == {np.count_nonzero(expected)}

    nodes, edges, _ = np.concatenate(loads).T
    assert np.array_equal(nodes, member.sum(axis=0)) and np.array_equal(edges, matrix.sum(axis=1) @ member)
    weight = (nodes / nodes.sum() + edges / edges.sum()) / 2
    assert nodes.min() >= 1 and weight[nodes > 1].max() <= 1 / 12


@pytest.mark.parametrize("shape", SHAPES)
def test_metis_gets_a_small_symmetric_graph_however_badly_it_coarsens(tmp_path, monkeypatch, shape):
    given_graphs = []
    run_metis = coarsest.run_metis
    monkeypatch.setattr(coarsest, "run_metis", lambda *given: given_graphs.append(given[0]) or run_metis(*given))
    monkeypatch.setattr(choose, "_WHOLE_UP_TO", 2000)
    monkeypatch.setattr(refine, "_MOST_SWEEPS", 8)
    matrix = symmetric(shape, 20_000)
    (owner,) = cut_on(tmp_path, matrix, 2)
    graph = given_graphs[0]
    assert len(graph.neighbour) + len(graph.node_weight) <= 2000
    seen = scipy.sparse.csr_array((graph.edge_weight, graph.neighbour, graph.indptr), 2 * graph.node_weight.shape)
    assert seen.has_canonical_format and not seen.diagonal().any() and (seen != seen.T).nnz == 0
    assert balance(matrix, owner) <= 1.03


@pytest.mark.parametrize("shape", [communities, power_law, grid])
def test_the_cut_is_near_that_of_metis_alone_which_balances_only_edges(tmp_path, monkeypatch, shape):
    import pymetis

    monkeypatch.setattr(choose, "_WHOLE_UP_TO", 15_000)
    matrix = symmetric(shape, 5000)
    simple = matrix - scipy.sparse.diags_array(matrix.diagonal(), dtype=int)
    simple.eliminate_zeros()
    adjacency = pymetis.CSRAdjacency(simple.indptr, simple.indices)
    theirs = pymetis.part_graph(4, adjacency, vweights=matrix.sum(axis=1), eweights=simple.data)
    (owner,) = cut_on(tmp_path, matrix, 4)
    assert edges_cut(matrix, owner) <= 1.05 * edges_cut(matrix, np.array(theirs.vertex_part))
    assert balance(matrix, owner) <= 1.03


def test_refining_balances_a_lopsided_cut_and_leaves_no_part_empty(tmp_path):
    matrix = symmetric(communities, 2000)
    owner = np.maximum(np.arange(2000) - 1992, 0).astype(np.int16)  # seven parts have one node each

    def run(nodes, work):
        return refine.refine(level_of(matrix, nodes), owner, 8, 0, work)

    assert on_shares(tmp_path, [0, 2000], run) == [(0, edges_cut(matrix, owner))]
    assert np.bincount(owner).max() <= 1.03 * 250
    assert edges_cut(matrix, owner) < 0.3 * matrix.sum()
