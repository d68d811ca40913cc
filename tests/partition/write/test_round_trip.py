"""The input graph can be rebuilt exactly from the parts."""

import csv
import gzip
import io
import shutil
from collections import Counter

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from graphshard.partition.config.options import AllOptions
from graphshard.partition.graph import buckets
from graphshard.partition.pipeline import partition
from graphshard.partition.store.manifest import View, read_manifest
from graphshard.partition.store.part import Part
from graphshard.partition.tables import matrices
from graphshard.partition.workers.site import Site
from graphshard.partition.write import edge_arrays, layout, node_arrays
from tests.graphs import write_table
from tests.support import cut, cut_files, read_back
from tests.workers import on_workers

AWKWARD = ["007", "7", "NA", "a,b", "Zoë", "null", " padded ", 'say "hi"', "-0", "1e3", "9" * 25, "#tag"]
id_lists = st.one_of(
    st.lists(st.sampled_from(AWKWARD), min_size=3, unique=True).map(lambda ids: [*ids, "text"]),
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=3, max_size=12, unique=True),
    st.permutations(range(9)),
)


def as_csv(header, rows):
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([header, *rows])
    return text.getvalue()


@st.composite
def graphs(draw):
    ids = draw(id_lists)
    end = st.sampled_from(ids)
    edge = st.tuples(end, end, st.sampled_from("rs"), st.sampled_from(["train", "train", "val", "test", ""]))
    return ids, draw(st.lists(edge, max_size=40)), draw(st.integers(1, 3))


def cut_drawn(folder, ids, edges, parts, settings, values=None):
    """An edge's feature and weight is its entry in `values`, or else its row."""
    rows = [(*edge, value) for edge, value in zip(edges, values or range(len(edges)), strict=False)]
    files = {
        "nodes.csv": as_csv(
            ["id", "label", "split"], [(n, f"c{i % 2}", "train" * (i % 3 > 0)) for i, n in enumerate(ids)]
        ),
        "edges.csv": as_csv(["src", "dst", "rel", "split", "row"], rows),
        "x.npy": np.arange(2.0 * len(ids)).reshape(-1, 2),
        "graph.yaml": "nodes: {n: {file: nodes.csv, features: x.npy}}\n"
        f"edges: {{e: {{file: edges.csv, relation: rel, features: [row], weight: row, {settings}}}}}",
    }
    return cut_files(folder, files, parts, method="random")


@given(graphs(), st.booleans())
def test_a_directed_graph_keeps_every_node_and_row(tmp_path, graph, reverse):
    ids, edges, parts = graph
    stored = read_back(cut_drawn(tmp_path, ids, edges, parts, f"reverse: {reverse}"))
    assert [(n.id, n.x, n.label) for n in stored.nodes] == [
        (n, [2 * i, 2 * i + 1], f"c{i % 2}") for i, n in enumerate(ids)
    ]
    expected = [(rel, src, dst, row) for row, (src, dst, rel, _) in enumerate(edges)]
    expected += [(f"rev_{rel}", dst, src, row) for rel, src, dst, row in expected if reverse]
    assert Counter((e.type, e.src, e.dst, e.key) for e in stored.edges) == Counter(expected)
    assert all(e.x == [e.key] and e.weight == e.key for e in stored.edges)


@given(graphs())
def test_undirected_rows_with_other_values_are_not_merged(tmp_path, graph):
    ids, edges, parts = graph
    values = [row % 2 for row in range(len(edges))]
    stored = read_back(cut_drawn(tmp_path, ids, edges, parts, "undirected: true", values))
    given = {(rel, src, dst, value) for (src, dst, rel, _), value in zip(edges, values, strict=True)}
    expected = given | {(rel, dst, src, value) for rel, src, dst, value in given}
    assert Counter((e.type, e.src, e.dst, e.weight) for e in stored.edges) == Counter(expected)


@given(graphs())
def test_an_undirected_graph_has_each_pair_once_each_way(tmp_path, graph):
    ids, edges, parts = graph
    stored = read_back(cut_drawn(tmp_path, ids, edges, parts, "undirected: true", [1] * len(edges)))
    first_row = {}
    for row, (src, dst, rel, _) in enumerate(edges):
        first_row.setdefault((rel, src, dst), row)
        first_row.setdefault((rel, dst, src), row)
    assert len(stored.edges) == len(first_row)
    assert {(e.type, e.src, e.dst): e.key for e in stored.edges} == first_row
    targets = Counter((e.type, frozenset([e.src, e.dst])) for e in stored.edges if e.split)
    assert targets == Counter({(rel, frozenset([src, dst])) for src, dst, rel, split in edges if split})


@given(graphs(), st.sampled_from(["reverse: false", "reverse: true", "undirected: true"]))
def test_views_and_their_degrees(tmp_path, graph, settings):
    ids, edges, parts = graph
    folder = cut_drawn(tmp_path, ids, edges, parts, settings)
    stored = read_back(folder)
    held_out = {(rel, frozenset([src, dst])) for src, dst, rel, split in edges if split in ("val", "test")}
    held_out_facts = {(rel, src, dst) for src, dst, rel, split in edges if split in ("val", "test")}
    has_facts = len({rel for _, _, rel, _ in edges}) > 1 and "undirected" not in settings
    training = {n for i, n in enumerate(ids) if i % 3}
    for edge in stored.edges:
        is_held_out = (edge.type.removeprefix("rev_"), frozenset([edge.src, edge.dst])) in held_out
        assert bool(edge.views & View.TRAIN) == (not is_held_out)
        assert bool(edge.views & View.INDUCTIVE) == (not is_held_out and {edge.src, edge.dst} <= training)
        if edge.split == 1:  # among several directed relations, the opposite of a held-out fact is another fact
            assert (edge.type, edge.src, edge.dst) not in held_out_facts
            assert has_facts or not is_held_out
    for view in View:
        seen = [e for e in stored.edges if e.views & view == view and e.src != e.dst]
        for part in (Part(folder, stored.manifest, index) for index in range(parts)):
            expected = [
                [sum(e.dst == n for e in seen), sum(e.src == n for e in seen)] for n in part.user_ids(0).to_pylist()
            ]
            assert part[f"degree-{view.value}"].tolist() == expected


@pytest.mark.parametrize(("workers", "cores"), [(1, 3), (2, 1), (5, 2)])
@pytest.mark.parametrize("fixture", ["typed", "timed", "molecules"])
def test_small_windows_on_any_workers_write_the_same_bytes(request, tmp_path, monkeypatch, fixture, workers, cores):
    graph = request.getfixturevalue(fixture)
    whole = read_manifest(graph.parts(3))
    monkeypatch.setattr(buckets, "PIECE_RECORDS", 150)
    monkeypatch.setattr(buckets, "_LEAST_RECORDS", 60)
    monkeypatch.setattr(edge_arrays, "_WINDOW_ENTRIES", 110)
    monkeypatch.setattr(edge_arrays, "_WINDOW_NODES", 9)
    monkeypatch.setattr(edge_arrays, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(matrices, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(node_arrays, "_ROWS_AT_ONCE", 13)
    monkeypatch.setattr(layout, "_NODES_AT_ONCE", 17)

    def work(group):
        site = Site(group, cores=cores)
        return partition(graph.folder / "graph.yaml", tmp_path / "parts", AllOptions(parts=3), site=site).manifest

    assert on_workers(workers, work) == [whole] * workers


def test_a_nodes_edges_keep_their_input_order_whichever_worker_sends_them(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "PIECE_RECORDS", 60)
    monkeypatch.setattr(buckets, "_LEAST_RECORDS", 200)
    pairs = np.random.default_rng(0).integers(30, size=(600, 2))
    for number, rows in enumerate(np.split(pairs, 6)):
        write_table(tmp_path / f"e{number}.parquet", src=rows[:, 0], dst=rows[:, 1])
    options = AllOptions(parts=2, method="random", edges=f"{tmp_path}/e*.parquet")
    out = tmp_path / "parts"
    on_workers(3, lambda group: partition(None, out, options, site=Site(group)))
    for part in (Part(out, read_manifest(out), index) for index in range(2)):
        expected = [np.flatnonzero(pairs[:, 1] == node) for node in part.user_ids(0).to_pylist()]
        assert np.array_equal(part["edge_key"], np.concatenate(expected))


def test_edges_of_a_node_are_ordered_by_type_then_row(typed):
    folder = typed.parts(3)
    for part in (Part(folder, read_manifest(folder), index) for index in range(3)):
        dst = np.repeat(np.arange(len(part["split"])), np.diff(part["indptr"]))
        order = list(zip(dst, part["edge_type"], part["edge_key"], strict=True))
        assert order and order == sorted(order)


def test_keys_and_drawn_splits_do_not_depend_on_the_cut(tmp_path):
    random = np.random.default_rng(0)
    files = {
        "edges.csv": as_csv(["src", "dst"], random.integers(100, size=(900, 2)).tolist()),
        "y.npy": np.arange(100) % 2,
    }
    one, four = (
        read_back(cut_files(tmp_path, files, n, split="0.6,0.2,0.2", edge_split="0.8,0.1,0.1")) for n in (1, 4)
    )
    assert [(n.id, n.split) for n in one.nodes] == [(n.id, n.split) for n in four.nodes]
    assert [n.id for n in one.nodes] == list(range(100))
    assert Counter(n.split for n in one.nodes) == {1: 60, 2: 20, 3: 20}
    assert one.edges == four.edges
    assert all(edge.split for edge in one.edges)  # a pair's reverses and repeats are drawn with it, so none is withheld
    assert np.bincount([e.split for e in one.edges]) / 900 == pytest.approx([0, 0.8, 0.1, 0.1], abs=0.04)


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_globs_gzip_parquet_and_sparse_features(tmp_path, layout):
    (tmp_path / "e1.csv.gz").write_bytes(gzip.compress(b"src,dst\n1,2\n"))
    write_table(tmp_path / "e2.parquet", src=np.array([2], np.int16), dst=["10"])
    write_table(tmp_path / "n.parquet", id=[10, 2, 1])
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_array(np.diag([1, 0, 3])).asformat(layout))
    options = {"edges": f"{tmp_path}/e*", "nodes": f"{tmp_path}/n.parquet", "features": f"{tmp_path}/x.npz"}
    stored = read_back(shutil.move(cut(None, tmp_path / "parts", 2, **options), tmp_path / "moved"))
    assert [(n.id, n.x) for n in stored.nodes] == [(10, [1, 0, 0]), (2, [0, 0, 0]), (1, [0, 0, 3])]
    assert [(e.src, e.dst) for e in stored.edges] == [(1, 2), (2, 10)]


@pytest.mark.parametrize("ids", [["7", "8"], np.array([2**64 - 1, 3], np.uint64)])
def test_parquet_ids_keep_their_type(tmp_path, ids):
    write_table(tmp_path / "e.parquet", src=ids, dst=ids[::-1])
    stored = read_back(cut(None, tmp_path / "parts", edges=str(tmp_path / "e.parquet")))
    assert [n.id for n in stored.nodes] == sorted(np.asarray(ids).tolist())


@pytest.mark.parametrize(
    ("cells", "kind", "names", "values"),
    [
        (["b", "NA", ""], "class", ["NA", "b"], ["b", "NA", None]),
        (["2.0", "10", "nan"], "class", [2, 10], [2, 10, None]),
        (["007", "7", "7"], "class", ["007", "7"], ["007", "7", "7"]),
        (["3|10", "3", "10"], "multilabel", [3, 10], [[1, 1], [1, 0], [0, 1]]),
        (["0.5", "-2", "1e2"], "regression", [0], [[0.5], [-2], [100]]),
    ],
)
def test_label_kinds(tmp_path, cells, kind, names, values):
    files = {"edges.csv": "src,dst\n", "nodes.csv": "id,label\n" + "".join(f"{i},{c}\n" for i, c in enumerate(cells))}
    stored = read_back(cut_files(tmp_path, files))
    labels = stored.manifest.node_types[0].labels
    assert (labels.kind, labels.names, [n.label for n in stored.nodes]) == (kind, names, values)


def test_float16_features(plain):
    stored = read_back(plain.parts(2, feature_dtype="float16"))
    assert np.array_equal([n.x for n in stored.nodes], plain.x.astype(np.float16))


@given(graphs(), st.sampled_from(["reverse: false", "reverse: true", "undirected: true"]))
def test_the_manifest_counts_each_splits_targets(tmp_path, graph, settings):
    stored = read_back(cut_drawn(tmp_path, *graph, settings))
    targets = Counter((edge.type, edge.split) for edge in stored.edges if edge.split)
    expected = [[targets[kind.name, split] for split in range(4)] for kind in stored.manifest.edge_types]
    assert stored.manifest.split_edges == expected
