"""Calibrated probabilities match the true ones, keep their order, and are the same wherever a run gives them."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import graphshard as gs
from tests.support import SCRIPTS, cut_files, predict_here, result_of, table, train_here
from tests.trainer.objectives.test_objectives import ALONE, column, labelled, objective_of
from tests.workers import on_workers

LINEAR = f"{SCRIPTS / 'batch_dependent.py'}:Linear"


def calibrated(kind, outputs, y, **settings):
    """An objective that has measured a validation split, and its metrics."""
    objective = objective_of(kind, list(range(outputs.shape[1])), calibrate=True, **settings)
    objective.fit(lambda: [torch.from_numpy(y)], ALONE)
    batches = [(torch.from_numpy(outputs[span]), torch.from_numpy(y[span])) for span in (slice(7), slice(7, None))]
    return objective, objective.measure(batches, ALONE, is_validation=True)


def probabilities(objective, outputs):
    columns = objective.columns(torch.from_numpy(outputs))
    return np.array(columns.get("probability", columns.get("probabilities")).to_pylist())


def two_logits(log_odds):
    return np.stack([np.zeros_like(log_odds), log_odds], 1)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.05, 0), (4, -3), (25, 40)])
def test_two_classes_get_what_a_logistic_regression_gives(scale, shift):
    random = np.random.default_rng(0)
    true = random.normal(-1.5, 1.5, 5000)
    y = (random.random(5000) < expit(true)).astype(np.int64)
    logits = true * scale + shift
    objective, found = calibrated("class", two_logits(logits), y)
    expected = LogisticRegression(C=1e9, tol=1e-8).fit(true[:, None], y).predict_proba(true[:, None])[:, 1]
    np.testing.assert_allclose(probabilities(objective, two_logits(logits)), expected, atol=0.005)
    assert found["roc_auc"] == pytest.approx(metrics.roc_auc_score(y, logits), abs=1e-12)
    assert found["accuracy"] == np.mean((probabilities(objective, two_logits(logits)) > 0.5) == y)


@pytest.mark.parametrize("weights", [None, [1, 5, 25]])
@pytest.mark.parametrize("scale", [0.1, 1, 5])
def test_more_classes_get_their_true_probabilities_and_keep_their_predictions(scale, weights):
    random = np.random.default_rng(0)
    true = random.normal(0, 2, (6000, 3))
    y = (true + random.gumbel(size=true.shape)).argmax(1)
    logits = scale * (true + np.log(weights or 1))
    objective, _ = calibrated("class", logits, y, class_weights=weights)
    np.testing.assert_allclose(probabilities(objective, logits), softmax(true, 1), atol=0.04)
    assert objective.columns(torch.from_numpy(logits))["prediction"].to_pylist() == logits.argmax(1).tolist()


def test_each_of_several_labels_is_calibrated_by_its_known_cells():
    random = np.random.default_rng(0)
    true = random.normal([-3, 0, 1, 0], 1.5, (8000, 4))
    y = (random.random(true.shape) < expit(true)) * 1.0
    y[::3, 1] = np.nan
    y[:, 3] = 0
    logits = true * [3, 0.3, 1, 1] + [1, 0, -2, 0]
    found = probabilities(calibrated("multilabel", logits, y)[0], logits)
    np.testing.assert_allclose(found[:, :3], expit(true[:, :3]), atol=0.05)
    np.testing.assert_allclose(found[:, 3], expit(logits[:, 3]), rtol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
def test_one_class_changes_nothing_and_a_few_seeds_little(classes):
    logits = np.random.default_rng(0).normal(size=(500, classes))
    raw = probabilities(objective_of("class", list(range(classes))), logits)
    assert np.array_equal(probabilities(calibrated("class", logits, np.zeros(500, np.int64))[0], logits), raw)
    for y in (logits[:8].argmax(1), logits[:8].argmin(1)):
        objective, _ = calibrated("class", logits[:8], y)
        assert 0.1 < objective.calibration.scale[0] < 5


def test_the_curve_and_the_thresholds_equal_counts():
    random = np.random.default_rng(0)
    logits = two_logits(random.normal(-4, 2, 3000))
    y = (random.random(3000) < expit(logits[:, 1])).astype(np.int64)
    objective, _ = calibrated("class", logits, y)
    breakdown = objective.breakdown(lambda: [torch.from_numpy(y)], ALONE)
    found = probabilities(objective, logits)
    assert [row["threshold"] for row in breakdown["thresholds"]][:4] == [0.05, 0.1, 0.2, 0.3]
    for row in breakdown["thresholds"]:
        is_taken = found >= row["threshold"]
        expected = metrics.precision_recall_fscore_support(y, is_taken, average="binary")[:3]
        assert [row[name] for name in ("count", "precision", "recall", "f1")] == pytest.approx(
            [is_taken.sum(), *expected]
        )

    calibration = breakdown["calibration"]
    groups = np.split(np.argsort(found), np.cumsum([point["count"] for point in calibration["curve"]])[:-1])
    assert len(groups) > 4 and min(map(len, groups)) >= 200
    assert [point["observed"] for point in calibration["curve"]] == pytest.approx([y[rows].mean() for rows in groups])
    assert calibration["error"] == pytest.approx(sum(abs((found - y)[rows].sum()) for rows in groups) / 3000, abs=1e-6)
    assert calibration["brier_score"] == pytest.approx(metrics.brier_score_loss(y, found))


def drifting(folder, flips_test=False):
    """Parts whose positives are far commoner after the training split."""
    random = np.random.default_rng(0)
    x = random.normal(size=2000).round(3)
    y = random.random(2000) < expit(2 * x + np.resize([-2, -2, 0, 0], 2000))
    y[3::4] ^= flips_test
    return x, y, *labelled(folder, x, y.astype(int))


@pytest.mark.parametrize("weights", [None, "1,4"])
def test_predict_load_model_pt_and_the_report_agree(tmp_path, weights):
    x, y, parts, is_test = drifting(tmp_path)
    run = tmp_path / "run"
    train_here(parts, run, model=LINEAR, fanout=[1], epochs=4, lr=0.1, batch_size=100, class_weights=weights)
    rows = predict_here(parts, run)
    found = column(rows, "probability")
    assert abs(found[is_test].mean() - y[is_test].mean()) < 0.05
    assert np.array_equal(column(rows, "prediction"), found > (0.2 if weights else 0.5))
    assert result_of(run)["test"]["accuracy"] == np.mean(column(rows, "prediction")[is_test] == y[is_test])
    assert json.loads((run / "breakdown.json").read_text())["calibration"]["predicted"] == pytest.approx(
        found[is_test].mean()
    )
    with gs.load(run) as model:
        np.testing.assert_allclose(model.predict(np.arange(50))["probability"], found[:50], atol=1e-6)

    saved = torch.load(run / "model.pt", weights_only=True)
    outputs = torch.from_numpy(x).float()[:, None] @ saved["model"]["weight"].T + saved["model"]["bias"]
    exported = (outputs * saved["labels"]["scale"] + saved["labels"]["offset"]).softmax(1)
    np.testing.assert_allclose(exported[:, 1], found, atol=1e-6)
    assert np.array_equal((exported * saved["labels"]["weights"]).argmax(1), column(rows, "prediction"))


def test_test_labels_change_nothing_and_the_flag_changes_no_rank(tmp_path):
    _, y, parts, is_test = drifting(tmp_path)
    found = {}
    for name, graph, settings in [
        ("usual", parts, {}),
        ("flipped", drifting(tmp_path, flips_test=True)[2], {}),
        ("raw", parts, {"calibrate": False}),
    ]:
        train_here(graph, tmp_path / name, fanout=[1], epochs=3, lr=0.1, batch_size=100, **settings)
        found[name] = column(predict_here(graph, tmp_path / name), "probability")
    assert np.array_equal(found["usual"], found["flipped"])
    assert abs(found["raw"][is_test].mean() - y[is_test].mean()) > 0.15
    usual, raw = (result_of(tmp_path / name) for name in ("usual", "raw"))
    assert all(usual["test"][name] == raw["test"][name] for name in ("roc_auc", "average_precision", "loss"))
    assert usual["baseline"]["val"] == result_of(tmp_path / "flipped")["baseline"]["val"]


def test_a_resumed_run_is_calibrated_alike_and_a_warm_start_forgets(tmp_path):
    x, y, parts, _ = drifting(tmp_path)
    settings = {"model": LINEAR, "fanout": [1], "lr": 0.1, "metric": "loss"}
    train_here(parts, tmp_path / "whole", **settings, epochs=3)
    train_here(parts, tmp_path / "resumed", **settings, epochs=1)
    shutil.copytree(tmp_path / "resumed", tmp_path / "source")
    train_here(parts, tmp_path / "resumed", epochs=3)
    assert predict_here(parts, tmp_path / "whole") == predict_here(parts, tmp_path / "resumed")
    assert result_of(tmp_path / "whole") == result_of(tmp_path / "resumed")

    nodes = table("id,x,label,split", range(2000), x, y.astype(int), ["train"] * 2000)
    no_val = cut_files(tmp_path, {"nodes.csv": nodes, "edges.csv": "src,dst\n0,0\n"}, features="x")
    train_here(no_val, tmp_path / "warm", init_from=tmp_path / "source", epochs=1)
    before, after = (torch.load(tmp_path / name / "model.pt")["labels"]["offset"] for name in ("source", "warm"))
    assert before.any() and not after.any()


@pytest.mark.parametrize(("kind", "width"), [("class", 2), ("class", 4), ("multilabel", 3)])
def test_any_division_among_ranks_gives_the_same_fit(kind, width):
    random = np.random.default_rng(0)
    logits = random.normal(0, 4, (300, width))
    noisy = logits + random.normal(1, 4, logits.shape)
    y = noisy.argmax(1) if kind == "class" else (noisy > 0) * 1.0
    alone, expected = calibrated(kind, logits, y)

    def fit(group):
        ranks = SimpleNamespace(
            sum=lambda values: sum(group.all_gather(values)),
            concatenate=lambda rows: np.concatenate(group.all_gather(rows)),
        )
        own = np.split(np.arange(300), [0, 40])[group.rank]
        objective = objective_of(kind, list(range(width)), calibrate=True)
        batches = [(torch.from_numpy(logits[own]), torch.from_numpy(y[own]))] if len(own) else []
        return objective.measure(batches, ranks, is_validation=True), probabilities(objective, logits)

    assert alone.calibration.scale[0] < 0.7
    for found, of_rank in on_workers(3, fit):
        assert found == pytest.approx(expected)
        np.testing.assert_allclose(of_rank, probabilities(alone, logits), atol=1e-5)
