"""`--task edge`, class weights, and built-in models that read edge features."""

import numpy as np
import pytest
from sklearn import metrics as reference

import graphshard as gs
from graphshard.trainer.inference import by_layer
from tests.support import cut_files, predict_here, read_back, result_of, table, train_here

SMALL = {"fanout": [3], "hidden": 16, "dropout": 0, "batch_size": 100, "lr": 0.02}


def directed(folder, label):
    """Random edges whose label is a function of both ends' one feature."""
    random = np.random.default_rng(0)
    x, (src, dst) = random.normal(size=(80, 1)), np.divmod(random.permutation(6400)[:1200], 80)
    files = {"edges.csv": table("src,dst,y", src, dst, y := label(x[src, 0], x[dst, 0])), "x.npy": x}
    return cut_files(folder, files, 2, edge_label="y", edge_split="0.7,0.1,0.2"), src, dst, y


def on_test_edges(parts, run, src, dst, y):
    rows = [edge.key for edge in read_back(parts).edges if edge.split == 3]
    (pairs := run / "pairs.csv").write_text(table("src,dst", src[rows], dst[rows]))
    return predict_here(parts, run, pairs), y[rows]


def test_classes_that_depend_on_the_direction(tmp_path):
    parts, *edges = directed(tmp_path, lambda a, b: (a > b).astype(int))
    train_here(parts, run := tmp_path / "run", **SMALL, epochs=4)
    rows, truth = on_test_edges(parts, run, *edges)
    chance, test = [row["score"] if row["prediction"] else 1 - row["score"] for row in rows], result_of(run)["test"]
    assert (
        test["accuracy"] == pytest.approx(np.mean([row["prediction"] for row in rows] == truth))
        and test["accuracy"] > 0.9
    )
    assert test["average_precision"] == pytest.approx(reference.average_precision_score(truth, chance), abs=0.003)


def test_numbers(tmp_path):
    parts, *edges = directed(tmp_path, lambda a, b: 100 + 10 * a - 5 * b)
    train_here(parts, run := tmp_path / "run", **SMALL, epochs=4)
    rows, truth = on_test_edges(parts, run, *edges)
    error = reference.mean_absolute_error(truth, [row["prediction"] for row in rows])
    assert result_of(run)["test"]["mae"] == pytest.approx(error, rel=1e-3) and error < 2


@pytest.mark.parametrize("weights", ["balanced", [1, 7]])
def test_class_weights_weigh_each_seeds_loss(tmp_path, weights):
    parts, *edges = directed(tmp_path, lambda a, b: (a + b > 1.5).astype(int))
    train_here(parts, run := tmp_path / "run", **SMALL, epochs=1, class_weights=weights, calibrate=False)
    if weights == "balanced":
        counts = np.bincount(edges[2][[edge.key for edge in read_back(parts).edges if edge.split == 1]])
        weights = counts.sum() / 2 / counts
    rows, truth = on_test_edges(parts, run, *edges)
    right = [row["score"] if row["prediction"] == y else 1 - row["score"] for row, y in zip(rows, truth, strict=True)]
    assert result_of(run)["test"]["loss"] == pytest.approx(np.mean(-np.log(right) * np.take(weights, truth)), rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "edge"}, "Partition with --edge-label"),
        ({"class_weights": "1,2"}, "needs 3 numbers"),
        ({"task": "link", "class_weights": "balanced"}, "not for --task link"),
        ({"model": "my.py:Net", "edge_features": True}, "and a built-in model"),
    ],
)
def test_mistakes_are_named(plain, tmp_path, settings, message):
    with pytest.raises(gs.InputError, match=message):
        train_here(plain.parts(2), tmp_path, **settings)


@pytest.mark.parametrize("model", ["sage", "gat"])
def test_edge_features_change_the_result_and_a_hub_may_come_in_chunks(plain, tmp_path, monkeypatch, model):
    parts, settings = plain.parts(2), {**SMALL, "model": model, "epochs": 1, "precision": "float64"}
    training = train_here(parts, tmp_path, **settings, edge_features=True)
    assert training._task.encoder.layers[0].features["0"].weight.grad.any()
    whole = {row["id"]: row["score"] for row in predict_here(parts, tmp_path)}
    monkeypatch.setattr(by_layer, "CHUNK_VALUES", 16 * 20)
    assert {row["id"]: row["score"] for row in predict_here(parts, tmp_path)} == pytest.approx(whole, abs=1e-6)
