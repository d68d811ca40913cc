"""`gs.load`: a few IDs give the rows of a whole `predict`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import graphshard as gs
from graphshard.server.client import GraphClient
from tests.support import ROOT, cut_files, predict_here, table, train_here

SMALL = {"hidden": 8, "fanout": "3,3", "batch_size": 40, "epochs": 1}


def trained(parts, run, **settings):
    train_here(parts, run, **SMALL | settings)
    return gs.load(run, graph=parts)


def assert_rows(found, expected):
    numbers = ("score", "probability", "probabilities", "embedding")
    close = [{k: pytest.approx(v, abs=1e-5) if k in numbers else v for k, v in row.items()} for row in expected]
    assert found.to_pylist() == close and close


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("plain", {"model": "gcn"}),
        ("plain", {"model": "cheb", "order": 2}),
        ("typed", {}),
        ("timed", {}),
        ("molecules", {"model": "gin"}),
        ("molecules", {"model": "sage", "batch_size": 2}),
    ],
)
def test_some_ids_give_their_rows_of_predict(request, tmp_path, name, settings):
    parts = request.getfixturevalue(name).parts(2)
    with trained(parts, tmp_path, **settings) as model:
        every = predict_here(parts, tmp_path, embeddings=True)
        for chosen in ([31, 2, 17, 2], [5, 5], [5]):
            rows = [dict(every[at]) for at in chosen]
            ids, vectors = [row["id"] for row in rows], [row.pop("embedding") for row in rows]
            assert_rows(model.predict(ids), rows)
            np.testing.assert_allclose(model.embed(np.array(ids)), vectors, atol=1e-5)
        assert {row["prediction"] for row in every} <= set(model.class_names) and model.settings["hidden"] == 8


def test_an_own_model(plain, tmp_path):
    model = trained(plain.parts(2), tmp_path, model=f"{ROOT / 'examples/pyg_gat.py'}:Gat")
    rows = predict_here(plain.parts(2), tmp_path)[3:6]
    assert_rows(model.predict([row["id"] for row in rows]), rows)
    assert type(model.module).__name__ == "Gat" and not model.module.training


@pytest.mark.parametrize("name", ["typed", "small-graphs"])
def test_a_format_1_run(tmp_path, name):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1" / name, tmp_path / "copy")
    rows = json.loads((folder / "expected.json").read_text())["predictions"][::-3]
    found = gs.load(folder / "run", graph=folder / "parts").predict([row["id"] for row in rows])
    assert_rows(found.select(list(rows[0])), rows)


def test_links_score_pairs_find_partners_and_embed(typed, tmp_path):
    parts, run = typed.parts(2, edge_split="0.8,0.1,0.1"), tmp_path / "run"
    model = trained(parts, run, task="link", target="writes,cites")
    (pairs := tmp_path / "pairs.csv").write_text("src,dst,relation\na3,7,writes\na4,9,writes\n")
    assert_rows(model.predict_pairs(["a3", "a4"], [7, 9], relation="writes"), predict_here(parts, run, pairs))
    (nodes := tmp_path / "nodes.csv").write_text("id,relation\na4,writes\na1,writes\n")
    assert_rows(model.predict(["a4", "a1"], top_k=3, relation="writes"), predict_here(parts, run, nodes, top_k=3))
    vectors = {(row["type"], row["id"]): row["embedding"] for row in predict_here(parts, run, embeddings=True)}
    found = model.embed(["a9", "a0"], node_type="author")
    np.testing.assert_allclose(found, [vectors["author", "a9"], vectors["author", "a0"]], atol=1e-5)
    with pytest.raises(gs.InputError, match="Give node_type: one of paper, author"):
        model.embed(["a9"])


def test_an_edge_model_at_given_times(timed, tmp_path):
    parts, run = timed.parts(2, edge_split="0.6,0.2,0.2", split_by="time"), tmp_path / "run"
    model = trained(parts, run, task="edge", batch_size=200)
    (pairs := tmp_path / "pairs.csv").write_text("src,dst,time\n3,7,20\n3,7,90\n")
    found = model.predict_pairs([3, 3], [7, 7], time=[20, 90])
    assert_rows(
        found.drop_columns("time"), [{k: r[k] for k in r if k != "time"} for r in predict_here(parts, run, pairs)]
    )
    assert not np.allclose(model.embed([3], time=20), model.embed([3], time=90))
    with pytest.raises(gs.InputError, match="predict_pairs"):
        model.predict([3])


def test_every_spelling_of_a_time_gives_the_same_answer(tmp_path):
    rows = np.arange(20)
    edges = table("src,dst,time", rows, rows[::-1], np.datetime64("2024-05-20") + rows)
    parts = cut_files(tmp_path, {"edges.csv": edges}, time="time", edge_split="0.8,0.1,0.1")
    model = trained(parts, tmp_path / "run", task="link")
    day, latest = model.embed([17], time="2024-06-01"), model.embed([17])
    assert not np.allclose(day, latest)
    for time in (*map(np.datetime64, ("2024-06", "2024-06-01", "2024-06-01T00:00")), pd.Timestamp("2024-06-01")):
        np.testing.assert_array_equal(model.embed([17], time=time), day)
    np.testing.assert_array_equal(model.embed([17], time=pd.NaT), latest)
    with pytest.raises(gs.InputError, match="Leave `time` out"):
        model.predict([17], time="2024-06-01")


def test_only_the_nodes_within_reach_are_read(tmp_path, monkeypatch):
    rows = np.arange(500)
    nodes = table("id,label,split,colour", rows, rows % 2, ["train"] * 500, np.array(["red", "blue"])[rows // 2 % 2])
    parts = cut_files(
        tmp_path, {"edges.csv": table("src,dst", rows[1:], rows[:-1]), "nodes.csv": nodes}, 2, encode="auto"
    )
    model, sampled, sample = trained(parts, tmp_path / "run", batch_size=500), set(), GraphClient.sample
    monkeypatch.setattr(
        GraphClient, "sample", lambda c, ids, *rest: sampled.update(ids.tolist()) or sample(c, ids, *rest)
    )
    for _ in range(3):
        model.predict([100])
    assert len(sampled) == 2  # the node and its one neighbour
    assert not model._scorer._loaded.kept._tables_below  # each layer's rows were dropped
    assert [(each["column"], each["kind"]) for each in model.encoders["node"]] == [("colour", "category")]


def test_mistakes_are_named_and_leave_the_model_usable(plain, tmp_path):
    train_here(plain.parts(2), tmp_path, **SMALL)
    before = torch.get_rng_state()
    model = gs.load(tmp_path, graph=plain.parts(2))
    assert torch.equal(before, torch.get_rng_state())
    for call, message in [
        (lambda: model.predict(["n1", "nobody"]), "The IDs given, row 2: the graph has no node 'nobody'"),
        (lambda: model.predict(["n1", None]), "The IDs given, row 2: the ID in column 'id' is empty"),
        (lambda: model.predict([1.5]), "IDs must be integers or text"),
        (lambda: model.predict(["n1", 2]), "a list of one type"),
        (lambda: model.predict("n1"), r"like \['n1'\]"),
        (lambda: model.predict(pd.DataFrame({"id": ["n1"]})), r"one list or column, not of shape \(1, 1\)"),
        (lambda: gs.predict(tmp_path, out=tmp_path / "p.csv", nodes=["n1"]), "Expected a path, not a list"),
        (lambda: model.predict([]), "at least one ID"),
        (lambda: model.predict(["n1"], time=3), "without times"),
        (lambda: model.predict(["n1"], top_k=3), "for link models"),
        (lambda: model.predict_pairs(["n1"], ["n2"]), "for link and edge models"),
        (lambda: gs.load(tmp_path / "nothing"), "holds no checkpoint"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            call()
    assert model.predict(["n1"])["id"].to_pylist() == ["n1"]
    model.close()
    with pytest.raises(gs.InputError, match="closed"):
        model.predict(["n1"])
