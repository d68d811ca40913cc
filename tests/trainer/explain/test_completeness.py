"""For every kind of model, the reasons add up to the very prediction that `predict` gives."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.special import logit

import graphshard as gs
from graphshard.errors import InputError
from graphshard.trainer.explain import explainer
from graphshard.trainer.explain.columns import Kind, Source
from graphshard.trainer.explain.ranking import NAMED_ROWS, NO_ROW, Cells, largest_reasons
from tests.support import SCRIPTS, cut_files, predict_here, result_of, table, train_here
from tests.trainer.explain.shops import assert_same_reasons, by_prediction, explain_here, write_shop

QUICK = {"hidden": 8, "epochs": 1, "fanout": [3, 3]}
ALL = 10_000
NODES = {"id": ["n5", "n0", "n239", "n17", "n0"]}  # the hub, a node without edges, and one twice
PAPERS = {"id": [7, 0, 33]}
OWN_MODELS = """
import torch

class Linear(torch.nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = torch.nn.Linear(in_features, out_features)

    def forward(self, batch, x):
        return self.linear(x)

class OfNeighbours(Linear):
    stored_hop = "mean"

class Detached(Linear):
    def forward(self, batch, x):
        return self.linear(x.detach())

class ThroughNumpy(Linear):
    def forward(self, batch, x):
        return self.linear(torch.from_numpy(x.numpy()))

class Jumps(Linear):
    def forward(self, batch, x):
        return self.linear(x.sign() + x / 100)
"""


def own_model(folder, name):
    (folder / "own.py").write_text(OWN_MODELS)
    return f"{folder / 'own.py'}:{name}"


def predictions(parts, run, queries, folder):
    pq.write_table(pa.table(queries), folder / "asked.parquet")
    return predict_here(parts, run, folder / "asked.parquet")


def assert_complete(found, expected):
    np.testing.assert_allclose([reasons[0].predicted for reasons in found], expected, rtol=1e-3, atol=1e-3)
    for reasons in found:
        assert "(rows not examined)" not in [reason.column for reason in reasons]
        assert [reason.rank for reason in reasons] == list(range(1, len(reasons) + 1))
        sizes = [abs(reason.contribution) for reason in reasons]
        assert sizes == sorted(sizes, reverse=True)
        change = reasons[0].predicted - reasons[0].baseline
        total = sum(reason.contribution for reason in reasons)
        assert total == pytest.approx(change, abs=0.05 * max(sizes[0], abs(change)) + 1e-5)


def check_classes(parts, queries, folder, **settings):
    run = folder / "run"
    train_here(parts, run, **QUICK | settings)
    assert json.loads((run / "importance.json").read_text())["columns"]
    found = explain_here(run, queries, reasons=ALL)
    rows = predictions(parts, run, queries, folder)
    assert [(reasons[0].id, reasons[0].output) for reasons in found] == [(r["id"], str(r["prediction"])) for r in rows]
    assert_complete(found, logit([row["score"] for row in rows]))
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "sage", "normalize_features": True, "fanout": [3, "all"]},
        {"model": "gcn", "precision": "float64"},
        {"model": "gat"},
        {"model": "gin"},
        {"model": "cheb"},
        {"model": "appnp"},
        {"model": "residual", "fanout": "none"},
    ],
    ids=lambda settings: settings["model"],
)
def test_built_in_models(plain, tmp_path, settings):
    check_classes(plain.parts(2), NODES, tmp_path, **settings)


@pytest.mark.gpu
def test_learned_vectors_edge_features_and_weights(typed, tmp_path):
    found = check_classes(typed.parts(2), PAPERS, tmp_path, model="residual", edge_features=True, weighted=True)
    reasons = [reason for reasons in found for reason in reasons if reason.row]
    assert {reason.row[0] for reason in reasons if reason.column == "(learned vector)"} >= {"a"}
    edges = [reason for reason in reasons if reason.table == "writes"]
    assert edges
    for reason in edges:  # its `position` is its row
        assert reason.row == f"a{typed.author[int(reason.value)]} -> {typed.paper[int(reason.value)]}"


@pytest.mark.parametrize("name", ["StockGcn", "StockGcnLayerWise", "PygGcnOnData", "Hetero"])
def test_own_models(dgl, plain, typed, tmp_path, name):
    graph, queries = (typed, PAPERS) if name == "Hetero" else (plain, NODES)
    check_classes(graph.parts(2), queries, tmp_path, model=f"{SCRIPTS / 'models.py'}:{name}")


def test_an_own_model_that_takes_the_stored_hop_as_columns(plain, tmp_path):
    found = check_classes(plain.parts(2), NODES, tmp_path, model=own_model(tmp_path, "OfNeighbours"), fanout=[1, "all"])
    assert "edge: node.feature[2]" in [reason.column for reason in found[0]]


@pytest.mark.parametrize("settings", [{"model": "rgcn"}, {"model": "embedding", "fanout": [3]}], ids=str)
def test_link_models_of_several_relations(typed, tmp_path, settings):
    run = tmp_path / "run"
    train_here(typed.parts(2), run, task="link", target=["writes", "cites"], **QUICK | settings)
    pairs = {"src": ["a3", "5", "a0"], "dst": [3, 5, 70], "relation": ["writes", "cites", "writes"]}
    scores = [row["score"] for row in predictions(typed.parts(2), run, pairs, tmp_path)]
    assert_complete(explain_here(run, pairs, reasons=ALL), scores)
    with gs.load(run, device="cpu") as model:
        found = model.explain_pairs(pairs["src"], pairs["dst"], relation=pairs["relation"], reasons=ALL)
    assert_complete(by_prediction(found), scores)


def test_no_held_out_edge_is_cited_and_best_partners_are_explained(tmp_path):
    src, dst = np.divmod(np.random.default_rng(0).permutation(900)[:300], 30)
    split = np.resize(["train", "val", "train", "test"], len(src))
    parts = cut_files(tmp_path, {"edges.csv": table("src,dst,split", src, dst, split)}, 2)
    run = tmp_path / "run"
    train_here(parts, run, task="link", **QUICK | {"fanout": [3]})
    is_training = split == "train"
    for reasons in explain_here(run, {"src": src[~is_training][:40], "dst": dst[~is_training][:40]}, reasons=ALL):
        ends = [reasons[0].src, reasons[0].dst]
        seen = {*ends, *src[is_training & np.isin(dst, ends)]}
        assert {int(reason.row) for reason in reasons if reason.row} <= seen
        assert sum(reason.rows for reason in reasons if reason.column == "(learned vector)") <= len(seen)

    pq.write_table(pa.table({"id": [4, 9]}), tmp_path / "ids.parquet")
    best = predict_here(parts, run, tmp_path / "ids.parquet", top_k=2)
    found = explain_here(run, tmp_path / "ids.parquet", top_k=2, reasons=ALL)
    assert [(reasons[0].src, reasons[0].dst) for reasons in found] == [(row["src"], row["dst"]) for row in best]
    assert_complete(found, [row["score"] for row in best])


def linear_run(folder, labels):
    """A linear model on each node's own two columns, and those columns."""
    x = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
    nodes = {"id": range(60), "a": x[:, 0], "b": x[:, 1], "split": ["train", "val"] * 30, "label": labels}
    spec = "nodes: {n: {file: n.parquet, features: [a, b]}}\nedges: {e: {file: e.parquet}}"
    parts = write_shop(folder / "graph", {"n": nodes, "e": {"src": [58], "dst": [59]}}, spec, 1)
    train_here(parts, folder / "run", model=own_model(folder, "Linear"), **QUICK)
    return torch.load(folder / "run/model.pt", weights_only=True), x


@pytest.mark.parametrize(
    ("labels", "label", "output"),
    [
        (["fraud", "ok", "ok"] * 20, None, "fraud"),
        (["fraud", "ok", "ok"] * 20, "OK", "ok"),
        ([[row * 10.5, row / -7] for row in range(60)], 1, "1"),
        ([["red"], ["red", "round"], ["round"]] * 20, "round", "round"),
    ],
    ids=["positive class", "other class", "regression", "multi-label"],
)
def test_a_linear_models_contributions_are_its_weights_times_the_values(tmp_path, labels, label, output):
    saved, x = linear_run(tmp_path, labels)
    fitted = saved["labels"]
    weights = (saved["model"]["linear.weight"] * fitted.get("scale", fitted.get("spread"))[:, None]).numpy()
    index = list(map(str, fitted["names"])).index(output)
    slopes = weights[index] - weights[1 - index] if fitted["kind"] == "class" else weights[index]
    (reasons,) = explain_here(tmp_path / "run", {"id": [3]}, label=label)
    assert {(reason.table, reason.row, reason.output) for reason in reasons} == {("n", "3", output)}
    expected = dict(zip("ab", slopes * (x[3] - x[::2].mean(0)), strict=True))
    assert {reason.column: reason.contribution for reason in reasons} == pytest.approx(expected, rel=1e-3)


def test_a_hub_is_sampled_and_the_rest_is_a_reason_of_its_own(plain, tmp_path, monkeypatch):
    run = tmp_path / "run"
    train_here(plain.parts(2), run, **QUICK | {"fanout": [3]})
    whole = explain_here(run, NODES, reasons=ALL)
    assert_same_reasons(whole[:2], explain_here(run, {"id": NODES["id"][:2]}, reasons=ALL, graph=plain.parts(3)))

    most_nodes = 40
    monkeypatch.setattr(explainer, "MOST_VALUES", 64 * most_nodes)
    hub, other, *_ = explain_here(run, NODES, reasons=ALL)
    assert sum(reason.rows for reason in whole[0] if reason.column == "feature[1]") > most_nodes
    assert 1 < sum(reason.rows for reason in hub if reason.column == "feature[1]") <= most_nodes
    assert hub[0].predicted == pytest.approx(whole[0][0].predicted)
    assert "(rows not examined)" in [reason.column for reason in hub]
    assert "(rows not examined)" not in [reason.column for reason in other]
    change = hub[0].predicted - hub[0].baseline
    assert sum(reason.contribution for reason in hub) == pytest.approx(change, rel=0.05)


@pytest.mark.parametrize("name", ["Detached", "ThroughNumpy"])
def test_a_model_without_gradients_finishes_training_and_is_refused(plain, tmp_path, name):
    run = tmp_path / "run"
    train_here(plain.parts(2), run, model=own_model(tmp_path, name), **QUICK)
    assert result_of(run)["test"] and "must not detach" in json.loads((run / "importance.json").read_text())["problem"]
    with pytest.raises(InputError, match=f"Cannot explain .*{name}"):
        explain_here(run, NODES)


def test_contributions_that_do_not_add_up_are_reported(plain, tmp_path):
    train_here(plain.parts(2), tmp_path / "run", model=own_model(tmp_path, "Jumps"), **QUICK)
    with pytest.warns(UserWarning, match=r"For 1 prediction\(s\), the contributions miss"):
        explain_here(tmp_path / "run", {"id": ["n0"]})


@pytest.mark.parametrize("seed", range(5))
def test_ranking_equals_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    sources = []
    expected = [[] for _ in range(6)]
    for index in range(3):
        seeds = np.sort(random.integers(6, size=30 // (1 + 3 * index)))
        cells = random.normal(size=(len(seeds), 2)) * (random.random((len(seeds), 2)) < 0.8)
        sources.append(Cells(Source(Kind.FEATURES, "t"), seeds, seeds, cells, cells))
        for owner, column in np.ndindex(6, 2):
            rows = sorted(
                np.flatnonzero((seeds == owner) & (cells[:, column] != 0)), key=lambda r: -abs(cells[r, column])
            )
            for some in filter(None, [*([row] for row in rows[:NAMED_ROWS]), rows[NAMED_ROWS:]]):
                row = some[0] if len(some) == 1 else NO_ROW
                expected[owner].append((cells[some, column].sum().round(9), index, column, row, len(some)))
    found = largest_reasons(sources, 6, 7)
    columns = (found.contributions.round(9), found.sources, found.columns, found.rows, found.counts)
    for owner, reasons in enumerate(expected):
        own = list(zip(*(column[found.seeds == owner] for column in columns), strict=True))
        assert own == sorted(reasons, key=lambda reason: -abs(reason[0]))[:7]
