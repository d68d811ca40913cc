"""`predict --graph` matches columns, classes and types by name."""

import numpy as np
import pytest

import graphshard as gs
from tests.support import SCRIPTS, cli, cut_files, predict_here, table, train_here

RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(2, 60)).round(3)
LABEL = np.where(A > 0, "high", "low")
SRC, DST, RELATION = *RANDOM.integers(60, size=(2, 300)), RANDOM.choice(["p", "q", "r"], 300)
SETTINGS = {"hidden": 8, "fanout": [4, 4], "epochs": 5, "lr": 0.05}


def graph(folder, columns="a, b", edge_columns="u, v", order=(0, 1), kept="pqr", label=LABEL, separate=False):
    """Users with features, and tags without. `kept` are the relations that occur."""
    rows = np.isin(RELATION, list(kept))
    nodes = [f"user: {{file: users.csv, features: [{columns}]}}", "tag: {file: tags.csv}"]
    edges = [
        f"knows: {{file: knows.csv, from: user, to: user, relation: rel, features: [{edge_columns}]}}",
        "tags: {file: tagged.csv, from: tag, to: user, reverse: true}",
    ]
    files = {
        "users.csv": table("id,label,split,a,b,c", range(60), label, ["train", "train", "val"] * 20, A, B, A * B),
        "tags.csv": table("id", range(5)),
        "knows.csv": table("src,dst,rel,u,v", SRC[rows], DST[rows], RELATION[rows], A[SRC][rows], DST[rows]),
        "tagged.csv": table("src,dst", np.arange(60) % 5, range(60)),
        "graph.yaml": f"nodes: {{{', '.join(nodes[i] for i in order)}}}\n"
        f"edges: {{{', '.join(edges[i] for i in order)}}}",
    }
    if separate:  # the missing relation is there, on a pair that no node's output depends on
        files["knows.csv"] += "".join(f"0,60,{name},0,0\n" for name in set("pqr") - set(kept))
        files["users.csv"] += "60,,,0,0,0\n"
    return cut_files(folder, files, 2, edge_split="0.9,0.05,0.05" if not separate and kept == "pqr" else None)


def predictions(parts, run):
    rows = sorted(predict_here(parts, run), key=lambda row: row["id"])[:60]
    return [row["prediction"] for row in rows], np.array([row["score"] for row in rows])


def assert_same(first, second):
    assert first[0] == second[0] and first[1] == pytest.approx(second[1], abs=1e-5)


@pytest.fixture(scope="module", params=["rgcn", "EdgeSums"])
def run(request, tmp_path_factory, dgl):
    folder = tmp_path_factory.mktemp("run")
    model = request.param if request.param == "rgcn" else f"{SCRIPTS / 'models.py'}:{request.param}"
    train_here(graph(folder), folder / "run", model=model, **SETTINGS)
    return folder / "run"


@pytest.mark.parametrize(
    "change",
    [
        {"columns": "b, a"},
        {"columns": "c, B, a"},
        {"edge_columns": "v, u"},
        {"order": (1, 0)},
        {"label": np.where(A > 0, "a new class", "high")},
    ],
    ids=str,
)
def test_another_order_changes_no_prediction(tmp_path, run, change):
    assert_same(predictions(graph(tmp_path, **change), run), predictions(graph(tmp_path), run))


def test_a_relation_need_not_occur(tmp_path, run):
    lacking, complete = (graph(tmp_path, kept="qr", separate=separate) for separate in (False, True))
    assert_same(predictions(lacking, run), predictions(complete, run))


def test_links_are_scored_by_the_names_of_their_types(tmp_path):
    train_here(graph(tmp_path), tmp_path / "run", task="link", **SETTINGS)
    (tmp_path / "nodes.csv").write_text("id,relation\n3,q\n4,p\n2,tags\n")
    changed, same = graph(tmp_path, "b, a", order=(1, 0), kept="qr"), graph(tmp_path, kept="qr", separate=True)
    found, expected = (
        {
            (r["src"], r["dst"]): r["score"]
            for r in predict_here(parts, tmp_path / "run", tmp_path / "nodes.csv", top_k=99)
        }
        for parts in (changed, same)
    )
    assert len(found) > 150 and found == pytest.approx({k: v for k, v in expected.items() if k[1] != 60}, abs=1e-5)


def test_what_cannot_be_matched_is_named(tmp_path):
    train_here(graph(tmp_path, kept="pq"), tmp_path / "run", **SETTINGS)
    with pytest.raises(gs.InputError, match="this graph has no such column: it has a, c"):
        predict_here(graph(tmp_path, "a, c", kept="pq"), tmp_path / "run")
    done = cli("predict", tmp_path / "run", "--graph", graph(tmp_path), "--out", tmp_path / "p.csv", status=2)
    assert "This graph has edge type 'r', and the model was trained on p, q, tags" in done.stderr
