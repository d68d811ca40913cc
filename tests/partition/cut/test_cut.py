import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphshard as gs
from graphshard.common.compiled.hashing import mix, shuffled_range
from graphshard.partition.cut import choose as cut_module
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.summary import summarize
from graphshard.partition.synthetic import write_graph
from tests.graphs import write_table
from tests.support import DATA, cli, cut, needs_data, read_back


def cut_arrays(folder, nodes, src, dst, parts, train=(), **options):
    split = np.where(np.isin(np.arange(nodes), train), "train", "")
    write_table(folder / "n.parquet", id=np.arange(nodes), label=np.zeros(nodes, int), split=split)
    write_table(folder / "e.parquet", src=np.asarray(src, int), dst=np.asarray(dst, int))
    files = {"nodes": str(folder / "n.parquet"), "edges": str(folder / "e.parquet")}
    return read_manifest(cut(None, folder / "parts", parts, force=True, **files, **options))


@pytest.fixture(params=["whole", "coarsened"])
def either_way(request, monkeypatch):
    if request.param == "coarsened":
        monkeypatch.setattr(cut_module, "_WHOLE_UP_TO", 200)


RANDOM = np.random.default_rng(0).integers(297, size=(2, 1500))
SHAPES = {
    "star": (300, np.arange(1, 300), np.zeros(299), 4),
    "no edges": (50, [], [], 7),
    "only self loops": (20, np.arange(20), np.arange(20), 3),
    "297 nodes in 64": (297, *RANDOM, 64),
    "one node short of a part each": (297, *RANDOM, 296),
    "a part each": (5, [0, 1], [1, 2], 5),
    "directed with repeats, in 13": (297, *np.tile(RANDOM, 2), 13),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_graphs_give_parts_that_are_not_empty(tmp_path, shape, either_way):
    nodes, src, _, parts = SHAPES[shape]
    manifest = cut_arrays(tmp_path, *SHAPES[shape])
    sizes = [part.nodes[0] for part in manifest.parts]
    assert (len(sizes), sum(sizes), manifest.num_edges) == (parts, nodes, len(src))
    assert min(sizes) >= 1
    assert max(sizes) <= 2 * -(-nodes // parts)


def test_training_nodes_in_one_community_are_spread(tmp_path, either_way):
    random = np.random.default_rng(0)
    src = random.integers(8000, size=60_000)
    dst = src // 500 * 500 + random.integers(500, size=len(src))
    summary = summarize(cut_arrays(tmp_path, 8000, src, dst, 4, train=np.arange(80)))
    assert max(summary["balance"].values()) <= 1.05
    assert summary["cut"] < 0.15


def test_coarsening_cuts_as_well_as_metis_alone(tmp_path, monkeypatch):
    source = write_graph(tmp_path / "graph", 40_000, 2)
    monkeypatch.setattr(cut_module, "_WHOLE_UP_TO", 100_000)
    auto, metis, random = (
        summarize(read_manifest(cut(source, tmp_path / method, 4, method=method)))
        for method in ("auto", "metis", "random")
    )
    assert auto["cut"] <= 1.05 * metis["cut"] < 0.3 * random["cut"]
    assert random["cut"] == pytest.approx(0.75, abs=0.01)
    assert max(*auto["balance"].values(), *metis["balance"].values()) <= 1.05
    with pytest.raises(gs.InputError, match=r"METIS needs --memory \d+M"):
        monkeypatch.setattr(cut_module, "METIS_BYTES_PER_ENTRY", 10**6)
        cut(source, tmp_path / "refused", 4, method="metis", memory="1G")


@needs_data
def test_cora_is_balanced_and_inspect_reports_it_truly(tmp_path):
    cora = DATA / "cora"
    done = cli(
        "partition --undirected --parts 4 --edges",
        cora / "edges.csv",
        "--nodes",
        cora / "nodes.csv",
        "--out",
        tmp_path / "p",
    )
    assert "Merged 0 rows" in done.stdout
    summary, stored = json.loads(cli("inspect --json", tmp_path / "p").stdout), read_back(tmp_path / "p")
    part = np.array([node.part for node in stored.nodes])
    src, dst = np.array([(part[edge.src], part[edge.dst]) for edge in stored.edges]).T
    loads = {"nodes": part, "edges": dst, "train": part[[node.split == 1 for node in stored.nodes]]}
    balance = {name: pytest.approx(np.bincount(owners).max() * 4 / len(owners)) for name, owners in loads.items()}
    assert summary == {
        "parts": 4,
        "nodes": 2708,
        "edges": 10556,
        "cut": pytest.approx((src != dst).mean()),
        "balance": balance,
    }
    assert summary["cut"] < 0.1 and max(summary["balance"].values()) <= 1.05


def test_an_assignment_is_taken_as_it_is(typed, tmp_path):
    owner = np.random.default_rng(0).integers(3, size=136)
    np.savetxt(tmp_path / "cut.txt", owner, "%d")
    (tmp_path / "dgl").mkdir()
    for name, some in zip(["paper", "author", "venue", "ghost"], np.split(owner, [90, 135, 136]), strict=True):
        np.savetxt(tmp_path / "dgl" / f"{name}.txt", some, "%d")
    for given_cut in ("cut.txt", "dgl"):
        assert [
            node.part for node in read_back(typed.parts(3, assignment=tmp_path / given_cut)).nodes
        ] == owner.tolist()
    for parts, message in ((2, r"is not a part in 0\.\.1"), (4, "gives part 3 no nodes")):
        with pytest.raises(gs.InputError, match=message):
            typed.parts(parts, assignment=tmp_path / "cut.txt")


def test_small_graphs_stay_whole(molecules):
    stored = read_back(molecules.parts(4))
    part_of = {(node.type, node.id): node.part for node in stored.nodes}
    graph_of_atom = np.repeat(np.arange(len(molecules.sizes)), molecules.sizes)
    assert all(part_of["atom", atom] == part_of["graph", f"m{graph}"] for atom, graph in enumerate(graph_of_atom))
    assert summarize(stored.manifest)["nodes"] == molecules.sizes.sum()


def test_the_generator_is_splitmix64():
    assert [mix(0, i) for i in range(2)] == [0xE220A8397B1DCDAF >> 1, 0x6E789E6AA1B965F4 >> 1]


@given(st.integers(0, 2**62), st.integers(1, 3000))
def test_a_shuffle_is_a_permutation_in_any_pieces(state, size):
    whole = shuffled_range(state, size, 0, size)
    assert sorted(whole) == list(range(size))
    assert np.array_equal(whole[size // 3 : size // 2], shuffled_range(state, size, size // 3, size // 2))
