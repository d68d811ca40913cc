"""Other tools' formats, checked against their publishers' counts or against the tool itself."""

import gzip
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import graphshard as gs
from graphshard.partition.formats import arrays
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.part import Part
from tests.support import DATA, cut, needs_data, read_back

PUBLISHED = {
    "4elt.graph": (15_606, 91_756, 45_878),
    "polblogs.graph": (1_490, 33_430, 16_715),
    "lesmis.graph": (77, 508, 254),
    "soc-Slashdot0902.txt.gz": (82_168, 948_464, 504_230),
    "email-Enron.txt.gz": (36_692, 367_662, 183_831),
    "facebook_combined.txt.gz": (4_039, 88_234, 88_234),
    "soc-sign-bitcoinotc.csv.gz": (5_881, 35_592, 21_492),
    "foodweb-baydry.konect": (128, 2_137, 2_106),
    "Erdos971.mtx": (472, 2_628, 1_314),
    "Ragusa16.mtx": (24, 81, 58),
}


@needs_data
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_give_their_counts(tmp_path, name):
    folder = cut(DATA / "formats" / name, tmp_path / "parts")
    part = Part(folder, read_manifest(folder), 0)
    src, dst = part["src"].astype(int), np.repeat(np.arange(part.stop), np.diff(part["indptr"]))
    pairs = np.unique((np.minimum(src, dst) * part.stop + np.maximum(src, dst))[src != dst])
    assert (part.stop, len(src), len(pairs)) == PUBLISHED[name]


@needs_data
@pytest.mark.parametrize(
    ("name", "counts"), [("tu_mutag", (3371, 188, 7442, 7, 4)), ("tu_aids", (31385, 2000, 64780, 42, 3))]
)
def test_tu_sets(tmp_path, name, counts):
    manifest = read_manifest(cut(DATA / name, tmp_path / "parts", 2, split="0.8,0.1,0.1"))
    nodes, graphs = manifest.node_types
    widths = (nodes.features.width, manifest.edge_sets[0].features.width)
    assert (nodes.count, graphs.count, manifest.num_edges, *widths) == counts
    assert len(graphs.labels.names) == 2


matrices = st.integers(0, 2**31).map(lambda seed: np.random.default_rng(seed).integers(-6, 4, (7, 7)).clip(0))


def stored_matrix(folder, value):
    dense = np.zeros((7, 7))
    for edge in read_back(folder).edges:
        dense[edge.src - 1, edge.dst - 1] += value(edge)
    return dense


@given(matrices, st.booleans())
def test_matrix_market_as_scipy_writes_it(tmp_path, matrix, symmetric):
    matrix = (matrix + matrix.T if symmetric else matrix) / -4
    scipy.io.mmwrite(
        tmp_path / "m.mtx", scipy.sparse.coo_array(matrix), symmetry="symmetric" if symmetric else "general"
    )
    assert np.array_equal(stored_matrix(cut(tmp_path / "m.mtx", tmp_path / "p", force=True), lambda e: e.x[0]), matrix)


@given(matrices, st.sampled_from(["", "1", "10", "011 2", "111"]))
def test_metis_graphs_with_any_weights(tmp_path, matrix, code):
    matrix = np.triu(matrix, 1) + np.triu(matrix, 1).T
    matrix[3] = matrix[:, 3] = 0
    leading, weighted = {"10": "5 ", "011 2": "5 6 ", "111": "1 5 "}.get(code, ""), code in ("1", "011 2", "111")
    lines = [
        leading + " ".join(f"{j + 1} {row[j]}" if weighted else f"{j + 1}" for j in np.flatnonzero(row))
        for row in matrix
    ]
    (tmp_path / "m.graph").write_text("\n".join(["% note", f"7 {np.count_nonzero(matrix) // 2} {code}", *lines, ""]))
    found = stored_matrix(cut(tmp_path / "m.graph", tmp_path / "p", force=True), lambda edge: edge.weight or 1)
    assert np.array_equal(found, matrix if weighted else matrix > 0)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.graph", "3 2\n2\n1 3\n", "not twice the header's 2. Is it truncated"),
        ("m.graph", "2 1\n2\nx\n", r"line 3: 'x' is not a whole number"),
        ("m.graph", "2 1\n2\n9\n", r"m.graph \(the edge edges\), row 2: src 9 is not a node"),
        ("m.graph", f"{10**13} 0\n", "needs --memory"),
        ("m.mtx", "%%MatrixMarket matrix array real general\n1 1\n1\n", "coordinate matrix"),
        (
            "m.mtx",
            "%%MatrixMarket matrix coordinate pattern general\n2 2 2\n1 2\n",
            "has 1 entries, and its header says 2",
        ),
        ("m.gml", "graph [ edge [ source 1 target 2 ] ]", "m.gml is GML, which graphshard does not read"),
        ("m.gexf", "<gexf/>", "is GEXF"),
        ("m.GraphML", "<graphml/>", "is GraphML"),
        ("m.npz", "PK", "not one sparse adjacency matrix"),
        pytest.param("m.json", "[" * 10**5, "not the metadata", id="deep"),
        ("m.json", "{}", "not the metadata of DGL's chunked format"),
    ],
)
def test_broken_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(gs.InputError, match=message):
        cut(tmp_path / name, tmp_path / "parts")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.mtx", "%MatrixMarket matrix coordinate pattern symmetric \n3 3 1\n2 1\n"),
        ("m.mgraph", "3 1 010 2\n1 1 2\n1 1 1\n1 1\n"),
    ],
)
def test_other_spellings_of_known_formats(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    stored = read_back(cut(tmp_path / name, tmp_path / "parts"))
    assert len(stored.nodes) == 3 and {(edge.src, edge.dst) for edge in stored.edges} == {(1, 2), (2, 1)}


@given(matrices, st.sampled_from(["csr", "csc", "coo"]))
def test_an_adjacency_matrix_as_scipy_saves_it(tmp_path, matrix, layout):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_array(matrix).asformat(layout))
    parts = cut(tmp_path / "a.npz", tmp_path / "p", force=True)
    assert np.array_equal(np.roll(stored_matrix(parts, lambda edge: (edge.x or [1])[0]), 1, (0, 1)), matrix)


def test_konect_bipartite_sides_are_two_types(tmp_path):
    (tmp_path / "out.x").write_text("% bip posweighted\n% 2 2 1\n1\t1 0.5\n2 1\t2\n")
    stored = read_back(cut(tmp_path / "out.x", tmp_path / "parts"))
    assert [(n.type, n.id) for n in stored.nodes] == [("left", 1), ("left", 2), ("right", 1)]
    assert [e.weight for e in stored.edges] == [0.5, 2]


PAIRS, X = np.array([[0, 1], [1, 2], [3, 1]]), np.arange(8.0).reshape(4, 2)
Y = np.array([[1.0], [0.0], [np.nan], [1.0]])


def assert_is_the_sample(folder, node_type="node", edge_type="edge"):
    stored = read_back(folder)
    nodes = [(n.id, n.x, n.label, n.split) for n in stored.nodes if n.type == node_type]
    assert nodes == list(zip(range(4), X.tolist(), [1, 0, None, 1], [1, 2, 0, 3], strict=True))
    assert [[e.src, e.dst, *e.x] for e in stored.edges if e.type == edge_type] == [[0, 1, 5], [1, 2, 6], [3, 1, 7]]
    return stored


def write_gz(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress("".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows).encode()))


@pytest.mark.parametrize("layout", ["csv", "npz", "typed csv", "typed npz"])
def test_ogb_folders(tmp_path, layout, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 16)
    root, is_typed = tmp_path / "ogbn_x", layout.startswith("typed")
    raw, edge_x = root / "raw", np.array([[5.0], [6], [7]])
    for name, node in (("train", 0), ("valid", 1), ("test", 3)):
        write_gz(root / "split" / "time" / ("paper" if is_typed else "") / f"{name}.csv.gz", [node])
    raw.mkdir()
    if layout == "csv":
        files = {
            "edge": PAIRS,
            "num-node-list": [4],
            "node-feat": X,
            "node-label": Y,
            "edge-feat": edge_x,
            "node_year": Y,
        }
    elif layout == "typed csv":
        files = {
            "num-node-dict": [["author", "paper"], [2, 4]],
            "triplet-type-list": [["paper", "cites", "paper"], ["author", "writes", "paper"]],
            "relations/paper___cites___paper/edge": PAIRS,
            "relations/paper___cites___paper/edge-feat": edge_x,
            "relations/author___writes___paper/edge": [[1, 3]],
            "node-feat/paper/node-feat": X,
            "node-label/paper/node-label": Y,
        }
    elif layout == "npz":
        files = {}
        np.savez_compressed(
            raw / "data.npz", edge_index=PAIRS.T.copy(), num_nodes_list=[4], node_feat=X, edge_feat=edge_x
        )
        np.savez(raw / "node-label.npz", node_label=Y)
    else:
        files, cites = {}, "paper___cites___paper"
        np.savez(raw / "num_nodes_dict.npz", author=[2], paper=[4])
        np.savez(raw / "edge_index_dict.npz", **{cites: PAIRS.T, "author___writes___paper": [[1], [3]]})
        np.savez(raw / "node_feat.npz", paper=np.asfortranarray(X))
        np.savez(raw / "edge_feat.npz", **{cites: edge_x})
        np.savez(raw / "node-label.npz", paper=Y)
    for name, rows in files.items():
        write_gz(raw / f"{name}.csv.gz", rows)
    stored = assert_is_the_sample(cut(root, tmp_path / "parts", 2), *(("paper", "cites") if is_typed else ()))
    assert [(e.src, e.dst) for e in stored.edges if e.type == "writes"] == [(1, 3)] * is_typed


def test_an_npz_of_objects_is_not_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}]))
    assert zipfile.is_zipfile(tmp_path / "a.npz")
    with pytest.raises(gs.InputError, match="no whole array of numbers"):
        list(arrays.npz_rows(tmp_path / "a.npz", "x"))


@pytest.fixture
def sample(dgl):
    import torch

    graph = dgl.graph(tuple(torch.tensor(PAIRS.T)))
    graph.ndata.update(feat=torch.tensor(X), label=torch.tensor(Y), year=torch.arange(4))
    for name, node in (("train", 0), ("val", 1), ("test", 3)):
        graph.ndata[f"{name}_mask"] = torch.arange(4) == node
    graph.edata["feat"] = torch.tensor([5.0, 6, 7])
    return graph


def test_a_dgl_graph_and_its_saved_file(dgl, sample, tmp_path):
    with pytest.warns(UserWarning, match="Not stored from the DGL graph: year of node"):
        assert gs.partition_graph(sample, parts=2, out=tmp_path / "object")["edges"] == 3
    assert_is_the_sample(tmp_path / "object")
    dgl.save_graphs(str(tmp_path / "g.bin"), [sample])
    assert_is_the_sample(cut(tmp_path / "g.bin", tmp_path / "file", 2))
    assert read_back(cut(sample, tmp_path / "named", features="year,feat")).nodes[1].x == [1, 2, 3]
    with pytest.raises(gs.InputError, match=r"no field 'colour'\. It has feat, label"):
        cut(sample, tmp_path / "refused", labels="colour")


def test_dgl_heterographs_and_small_graphs(dgl, tmp_path):
    import torch

    typed = dgl.heterograph({("u", "buys", "i"): ([0, 1], [2, 0]), ("u", "buys", "u"): ([1], [0])})
    edges = read_back(cut(typed, tmp_path / "typed", 2, reverse=True)).edges
    assert [(e.type, e.src, e.dst) for e in edges if "rev" not in e.type] == [
        ("u_buys_i", 0, 2),
        ("u_buys_i", 1, 0),
        ("u_buys_u", 1, 0),
    ]
    assert len(edges) == 6
    small = [dgl.graph(([0], [1])), dgl.graph(([0, 1], [1, 2]))]
    dgl.save_graphs(str(tmp_path / "many.dgl"), small, {"glabel": torch.tensor([4, 9])})
    for name, source in (("file", tmp_path / "many.dgl"), ("list", list(zip(small, [4, 9], strict=True)))):
        stored = read_back(cut(source, tmp_path / name, 2))
        assert [n.label for n in stored.nodes if n.type == "graph"] == [4, 9]
        assert [(e.src, e.dst) for e in stored.edges] == [(0, 1), (2, 3), (3, 4)]


def test_csv_datasets_as_dgl_reads_them(dgl, tmp_path):
    (tmp_path / "meta.yaml").write_text(
        "dataset_name: shop\nseparator: ';'\nnode_data:\n- {file_name: n.csv, ntype: user}\n"
        "edge_data:\n- {file_name: e.csv, etype: [user, follows, user], src_id_field: a}\n"
    )
    (tmp_path / "n.csv").write_text(
        'node_id;label;train_mask;feat\nz;1;True;"0.5, 1"\nb;0;False;"2, 3"\nm;1;True;"4, 5"\n'
    )
    (tmp_path / "e.csv").write_text('a;dst_id;feat\nz;b;"1,2"\nm;z;"3,4"\n')
    theirs, ours = dgl.data.CSVDataset(str(tmp_path), verbose=False)[0], read_back(cut(tmp_path, tmp_path / "parts"))
    nodes = sorted(ours.nodes, key=lambda node: node.id)  # DGL numbers them in sorted order
    data = [theirs.ndata[name].tolist() for name in ("feat", "label", "train_mask")]
    assert [(n.x, n.label, n.split == 1) for n in nodes] == list(zip(*data, strict=True))
    ends = [[nodes[i].id for i in end] for end in theirs.edges()]
    assert [(e.src, e.dst, e.x) for e in ours.edges] == list(zip(*ends, theirs.edata["feat"].tolist(), strict=True))


def test_a_csv_dataset_of_many_graphs_as_dgl_reads_it(dgl, tmp_path):
    (tmp_path / "meta.yaml").write_text(
        "dataset_name: many\nnode_data: [{file_name: n.csv}]\nedge_data: [{file_name: e.csv}]\n"
        "graph_data: {file_name: g.csv}\n"
    )
    (tmp_path / "n.csv").write_text("graph_id,node_id\n0,0\n0,1\n1,0\n1,1\n1,2\n")
    (tmp_path / "e.csv").write_text("graph_id,src_id,dst_id\n0,0,1\n1,2,0\n")
    (tmp_path / "g.csv").write_text("graph_id,label\n0,3\n1,5\n")
    theirs, ours = dgl.data.CSVDataset(str(tmp_path), verbose=False), read_back(cut(tmp_path, tmp_path / "parts", 2))
    assert [n.label for n in ours.nodes if n.type == "graph"] == [int(label) for _, label in theirs]
    edges = [tuple(f"{index}:{int(end)}" for end in graph.edges()) for index, (graph, _) in enumerate(theirs)]
    assert [(e.src, e.dst) for e in ours.edges] == edges


@pytest.mark.parametrize("counts", [{"num_nodes_per_chunk": [[3, 1]]}, {"num_nodes_per_type": [4]}])
def test_the_chunked_format(tmp_path, counts):
    def saved(name, pieces, kind):
        for index, piece in enumerate(pieces):
            path = tmp_path / f"{name}{index}.{kind}"
            if kind == "npy":
                np.save(path, piece)
            elif kind == "csv":
                np.savetxt(path, piece, "%d")
            else:
                pq.write_table(pa.table({f"c{i}": column for i, column in enumerate(piece.T)}), path)
        form = {"npy": {"name": "numpy"}, "csv": {"name": "csv", "delimiter": " "}}.get(kind, {"name": "parquet"})
        return {"format": form, "data": [f"{name}{index}.{kind}" for index in range(len(pieces))]}

    masks = {
        f"{name}_mask": saved(name, [np.arange(4) == node], "npy")
        for name, node in (("train", 0), ("val", 1), ("test", 3))
    }
    meta = {
        "node_type": ["user"],
        "edge_type": ["user:knows:user"],
        "edges": {
            "user:knows:user": saved(
                "e", np.split(PAIRS, [2, 2]), "csv" if "num_nodes_per_type" in counts else "parquet"
            )
        },
        "node_data": {
            "user": {
                "feat": saved("x", np.split(X, [3]), "parquet"),
                "label": saved("y", np.split(Y, 2), "npy"),
                **masks,
            }
        },
        "edge_data": {"user:knows:user": {"feat": saved("w", [np.array([5, 6, 7])], "npy")}},
    }
    (tmp_path / "metadata.json").write_text(json.dumps({**meta, **counts}))
    assert_is_the_sample(cut(tmp_path, tmp_path / "parts", 2), "user", "knows")
