"""Models that read history: what they learn, what they may not see, and that nothing depends on where they run."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch

import graphshard as gs
from tests import graphs
from tests.support import SCRIPTS, cut_files, losses, predict_here, result_of, table, train_here
from tests.trainer.test_cluster_shapes import EXACT, assert_alike, both_ways

SPLIT = {"edge_split": "0.7,0.15,0.15"}
SMALL = {"model": "residual", "history": True, "hidden": 8, "fanout": [2], "epochs": 1, "batch_size": 200}
LINK = {**SMALL, "task": "link", "decoder": "directed", "featureless": "degree"}
SHOP = """
val_from: 100
nodes:
  customer: {file: customers.csv, features: [one]}
  order: {file: orders.csv, time: time, features: %s, links: {customer: customer}}
"""


def shop_parts(folder, columns="[amount, noise]", customers=300):
    """Each customer has 60 orders. The label says whether the mean amount of the first 50 is above 0."""
    random = np.random.default_rng(0)
    amounts = random.normal(size=(customers, 60)) + random.normal(size=(customers, 1)) / 5
    orders = pd.DataFrame({"id": range(amounts.size), "amount": amounts.ravel().round(3)})
    orders = orders.assign(customer=orders.id // 60, time=orders.id % 60, noise=orders.id % 7 / 7)
    files = {"orders.csv": orders.to_csv(index=False), "graph.yaml": SHOP % columns}
    files["customers.csv"] = table("id,one", range(customers), [1] * customers)
    labels = pd.DataFrame({"id": range(customers), "time": 50, "label": amounts[:, :50].mean(1) > 0})
    labels["split"] = np.where(labels.id % 3, "train", "test")
    labels.to_csv(folder / "labels.csv", index=False)
    return cut_files(folder, files, 2)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    return shop_parts(folder), {"labels": str(folder / "labels.csv"), "target": "customer"}


def scores(rows):
    return np.array([row["score"] for row in rows])


@pytest.mark.parametrize(("history", "low", "high"), [(True, 0.93, 1), (False, 0, 0.8)])
def test_a_mean_over_all_linked_rows_is_learned_only_with_history(shop, tmp_path, history, low, high):
    parts, labels = shop
    settings = {**SMALL, "history": history, "hidden": 16, "epochs": 80, "lr": 0.01, "dropout": 0}
    train_here(parts, tmp_path, **labels, **settings)
    assert low <= result_of(tmp_path)["test"]["roc_auc"] <= high


def test_a_graph_with_its_columns_in_another_order_gives_the_same_forecasts(shop, tmp_path):
    parts, labels = shop
    train_here(parts, tmp_path / "run", **labels, **SMALL)
    same = predict_here(parts, tmp_path / "run")
    reordered = predict_here(shop_parts(tmp_path, "[noise, amount]"), tmp_path / "run")
    assert np.ptp(scores(same)) > 0 and np.allclose(scores(same), scores(reordered), rtol=1e-5)


def test_a_forecast_far_past_the_end_is_made_as_of_the_end_and_says_so(shop, tmp_path):
    parts, labels = shop
    run = tmp_path / "run"
    train_here(parts, run, **labels, **SMALL)
    with gs.load(run, graph=parts) as model:
        at_end, near = (model.predict([1, 2], time=time)["score"].to_pylist() for time in (60, 61))
        with pytest.warns(UserWarning, match="The graph ends at 59, long before 5000. Forecasts so far ahead"):
            assert model.predict([1, 2], time=5000)["score"].to_pylist() == at_end != near


def test_earlier_labels_are_inputs_in_training_and_in_predict(shop, tmp_path):
    """A customer's label never changes, and nothing in the graph tells of it."""
    parts, _ = shop
    run = tmp_path / "run"
    label = np.random.default_rng(1).integers(2, size=300)
    rows = [(node, time, label[node], "train") for node in range(150) for time in (10, 20, 30)]
    rows += [(node, time, label[node], "test") for node in range(150, 300) for time in (40, 50)]
    pd.DataFrame(rows, columns=["id", "time", "label", "split"]).to_csv(tmp_path / "l.csv", index=False)
    settings = {**SMALL, "fanout": [], "epochs": 20, "lr": 0.01, "dropout": 0, "label_window": 10}
    train_here(parts, run, labels=str(tmp_path / "l.csv"), target="customer", **settings)
    for time, low, high in ((49, 0.3, 0.7), (50, 0.95, 1)):
        (tmp_path / "q.csv").write_text(table("id,time", range(150, 300), [time] * 150))
        predicted = predict_here(parts, run, tmp_path / "q.csv")
        assert low <= np.mean([row["prediction"] == label[row["id"]] for row in predicted]) <= high


@pytest.mark.parametrize(
    "settings",
    [
        {**SMALL, "task": "edge"},
        {**LINK, "fanout": []},
        {**SMALL, "task": "edge", "model": f"{SCRIPTS / 'without_dgl.py'}:Mlp"},
    ],
)
def test_later_rows_change_no_earlier_score_of_a_pair(timed, tmp_path, settings):
    parts, run, pairs = timed.parts(3, **SPLIT), tmp_path / "run", tmp_path / "pairs.csv"
    train_here(parts, run, **settings, lr=1e-4)
    pairs.write_text(table("src,dst,time", [*range(20)] * 2, [*range(1, 21)] * 2, [50] * 20 + [90] * 20))
    same, changed = (
        scores(predict_here(graph, run, pairs))
        for graph in (parts, graphs.timed(tmp_path, changed_from=50).parts(2, **SPLIT))
    )
    assert np.allclose(same[:20], changed[:20], rtol=1e-5) and not np.allclose(same[20:], changed[20:], rtol=1e-5)


def test_a_list_of_best_partners_has_the_scores_of_its_pairs(timed, tmp_path):
    """Some of the partners have written to the source, which only the pair's own history shows."""
    parts, run = timed.parts(3, **SPLIT), tmp_path / "run"
    train_here(parts, run, **LINK, lr=0.05, metric="recall@5")
    (tmp_path / "nodes.csv").write_text("id\n1\n2\n")
    listed = predict_here(parts, run, tmp_path / "nodes.csv", top_k=60, known="train")
    (tmp_path / "pairs.csv").write_text(
        table("src,dst", *zip(*[(row["src"], row["dst"]) for row in listed], strict=True))
    )
    assert np.allclose(scores(listed), scores(predict_here(parts, run, tmp_path / "pairs.csv")), rtol=1e-4, atol=1e-5)


def test_a_resumed_run_has_the_same_losses(timed, tmp_path):
    parts, settings = timed.parts(3, **SPLIT), {**SMALL, "task": "edge"}
    train_here(parts, tmp_path / "whole", **{**settings, "epochs": 2})
    train_here(parts, tmp_path / "resumed", **settings)
    train_here(parts, tmp_path / "resumed", epochs=2)
    assert losses(tmp_path / "resumed") == losses(tmp_path / "whole")


def test_two_hosts_give_the_losses_of_one(timed, tmp_path):
    exact = {**EXACT, "model": "residual", "history": True, "fanout": [2], "epochs": 1}
    runs = {"node": {**exact, "batch_size": 8}, "link": {**exact, "task": "link", "batch_size": 100}}
    trained = both_ways(timed, tmp_path, runs, ranks=2, **SPLIT)
    for name in runs:
        assert_alike(trained, name)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{**SMALL, "task": "edge"}, {**LINK, "metric": "recall@5"}])
def test_the_gpu_gives_the_cpus_results(timed, tmp_path, settings):
    parts = timed.parts(3, **SPLIT)
    exact = {**settings, "dropout": 0, "input_dropout": 0, "precision": "float64"}
    assert train_here(parts, tmp_path / "gpu", **exact)._device.type == "cuda"
    with patch.object(torch.cuda, "is_available", lambda: False):
        train_here(parts, tmp_path / "cpu", **exact)
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=1e-8)
    assert result_of(tmp_path / "gpu")["test"] == pytest.approx(result_of(tmp_path / "cpu")["test"], abs=1e-6)


@pytest.mark.parametrize(
    ("graph", "settings", "message"),
    [
        ("plain", {"history": True}, "History needs seeds that have times"),
        ("timed", {"history_windows": "3m"}, "--history-windows: '3m' is not a span"),
        ("timed", {"label_window": 5}, "--label-window is for --labels"),
        ("timed", {"history": False, "history_windows": "3"}, "--history-windows is a setting of --history"),
    ],
)
def test_settings_that_cannot_work_are_refused(request, tmp_path, graph, settings, message):
    with pytest.raises(gs.InputError, match=message):
        train_here(request.getfixturevalue(graph).parts(3, **SPLIT), tmp_path, **settings)
