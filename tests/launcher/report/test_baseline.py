"""The baseline without the graph scores what scikit-learn's linear models do, and is shown beside the model."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

from graphshard.launcher.report.display import result_lines
from graphshard.launcher.report.run_page import write_report
from graphshard.trainer.run.events import Result
from graphshard.trainer.tasks import baseline
from tests.partition.encode.test_codes import shops
from tests.support import cut_files, result_of, table, train_here

ROWS = 1200
RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(ROWS, 3)) * [1, 500, 0.001] + [0, 9000, 0]).astype(np.float32)
Z = (X - X.mean(0)) / X.std(0)
SIGNAL = Z @ RANDOM.normal(size=(3, 3)) + RANDOM.normal(size=(ROWS, 3))
SPLIT = np.resize(["train", "train", "val", "test"], ROWS)
IS_TRAIN = SPLIT == "train"
IS_TEST = SPLIT == "test"
QUICK = {"fanout": [1], "hidden": 4, "epochs": 1}


def trained(folder, labels, parts=1, has_features=True):
    files = {
        "nodes.csv": table("id,label,split", range(ROWS), labels, SPLIT),
        "edges.csv": table("src,dst", range(ROWS), np.roll(range(ROWS), 1)),
    }
    np.save(folder / "x.npy", X)
    features = str(folder / "x.npy") if has_features else None
    run = folder / f"run-{parts}"
    train_here(cut_files(folder, files, parts, features=features), run, **QUICK)
    return run


def test_two_classes_in_the_terminal_and_the_report(tmp_path):
    y = (SIGNAL[:, 0] > 0.5).astype(int)
    run = trained(tmp_path, y)
    found = result_of(run)["baseline"]["test"]["roc_auc"]
    scores = LogisticRegression().fit(Z[IS_TRAIN], y[IS_TRAIN]).decision_function(Z[IS_TEST])
    assert found == pytest.approx(metrics.roc_auc_score(y[IS_TEST], scores), abs=0.01)
    line = result_lines(Result(**result_of(run)))[1]
    assert line.startswith("Without the graph, a linear model on each seed's own columns") and f"{found:.4f}" in line
    write_report(run)
    page = (run / "report.html").read_text()
    assert "test, without the graph" in page and f"{found:.4f}" in page
    assert "that a seed is 1" in page and "<th>Threshold</th>" in page and 'aria-label="Observed rate"' in page


def test_numbers(tmp_path):
    y = (100 * SIGNAL[:, 1]).round(2)
    predicted = LinearRegression().fit(Z[IS_TRAIN], y[IS_TRAIN]).predict(Z[IS_TEST])
    found = result_of(trained(tmp_path, y))["baseline"]["test"]["mae"]
    assert found == pytest.approx(metrics.mean_absolute_error(y[IS_TEST], predicted), rel=0.02)


def test_a_sample_is_the_same_for_any_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(baseline, "_MOST_SEEDS", 200)
    first, second = (result_of(trained(tmp_path, SIGNAL.argmax(1), parts))["baseline"] for parts in (1, 3))
    assert first["name"] == second["name"] and "of the training seeds" in first["name"]
    assert first["test"] == pytest.approx(second["test"])


def test_without_columns_it_is_a_constant_guess(tmp_path):
    y = SIGNAL.argmax(1)
    found = result_of(trained(tmp_path, y, has_features=False))["baseline"]
    assert found["name"] == "a constant guess"
    assert found["test"]["accuracy"] == np.mean(y[IS_TEST] == np.bincount(y[IS_TRAIN]).argmax())


def test_it_learns_large_categories(tmp_path):
    train_here(cut_files(tmp_path, shops()), tmp_path / "run", **QUICK)
    assert result_of(tmp_path / "run")["baseline"]["test"]["accuracy"] > 0.9


def test_an_edge_has_the_columns_of_both_ends(tmp_path):
    src, dst = np.random.default_rng(1).integers(ROWS, size=(2, ROWS))
    files = {
        "nodes.csv": table("id", range(ROWS)),
        "edges.csv": table("src,dst,y,split", src, dst, (Z[src, 0] > Z[dst, 1]).astype(int), SPLIT),
    }
    np.save(tmp_path / "x.npy", X)
    train_here(cut_files(tmp_path, files, features=str(tmp_path / "x.npy"), edge_label="y"), tmp_path / "run", **QUICK)
    assert result_of(tmp_path / "run")["baseline"]["test"]["accuracy"] > 0.95


def test_a_small_graph_has_the_sum_of_its_nodes_columns(tmp_path):
    graph = np.random.default_rng(1).permutation(ROWS) // 4
    y = (np.bincount(graph, Z[:, 0]) > 0).astype(int)
    files = {
        "nodes.csv": table("id,graph,x", range(ROWS), graph, Z[:, 0]),
        "graphs.csv": table("id,label,split", range(300), y, SPLIT[:300]),
        "edges.csv": "src,dst\n0,0\n",
        "graph.yaml": "nodes: {n: {file: nodes.csv, graph: graph, features: [x]}}\nedges: {e: {file: edges.csv}}\n"
        "graphs: {file: graphs.csv}",
    }
    train_here(cut_files(tmp_path, files, 2), tmp_path / "run", **QUICK)
    assert result_of(tmp_path / "run")["baseline"]["test"]["roc_auc"] == 1
