"""Each kind of label's metrics equal scikit-learn's, and its predictions mean what their columns say."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics

import graphshard as gs
from graphshard.partition.store.manifest import Labels
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.objectives.registry import make_objective
from graphshard.trainer.run.migration import migrate_state
from tests.support import SCRIPTS, cut_files, predict_here, result_of, table, train_here

ALONE = SimpleNamespace(sum=np.array, concatenate=np.array)
SEEDS = range(4)


def objective_of(kind, names, scale=None, **settings):
    return make_objective(Labels(kind=kind, names=names, **scale or {}), TrainConfig(**settings))


def measured(objective, outputs, y, training=None):
    """The metrics and the breakdown, from two batches of different sizes."""
    training_labels = lambda: [torch.from_numpy(y if training is None else training)]  # noqa: E731
    objective.fit(training_labels, ALONE)
    batches = [(torch.from_numpy(outputs[span]), torch.from_numpy(y[span])) for span in (slice(7), slice(7, None))]
    return objective.measure(batches, ALONE), objective.breakdown(training_labels, ALONE)


@pytest.mark.parametrize("seed", SEEDS)
def test_classes(seed):
    random = np.random.default_rng(seed)
    outputs = random.normal(size=(60, 4))
    y = random.integers(4, size=60)
    found, breakdown = measured(objective_of("class", list("abcd")), outputs, y, training=np.array([2, 2, 0]))
    probabilities = torch.from_numpy(outputs).softmax(1).numpy()
    expected = {"accuracy": metrics.accuracy_score(y, outputs.argmax(1)), "loss": metrics.log_loss(y, probabilities)}
    assert found == pytest.approx(expected)
    assert breakdown["confusion"] == metrics.confusion_matrix(y, outputs.argmax(1)).tolist()
    assert breakdown["baseline"] == {"answer": ["c"], "metrics": {"accuracy": pytest.approx((y == 2).mean())}}


@pytest.mark.parametrize(
    ("names", "training", "chosen", "positive"),
    [
        (["fraud", "ok"], [0, 1, 1], None, 0),
        (["fine", "spam"], [0, 0, 1], None, 1),
        (["a", "b"], [0, 1], None, 1),
        ([0, 1], [0, 1, 1], None, 1),
        ([1, 2], [0, 0, 1], None, 0),
        (["Yes", "no"], [0, 0, 1], None, 0),
        (["TRUE", "false"], [0, 0, 1], None, 0),
        (["fraud", "ok"], [0, 1, 1], "ok", 1),
        ([0, 1], [0, 0, 1], "0", 0),
    ],
)
def test_the_positive_class(names, training, chosen, positive):
    random = np.random.default_rng(0)
    outputs = random.normal(size=(80, 2))
    y = (random.random(80) < 0.3).astype(np.int64)
    objective = objective_of("class", names, positive=chosen)
    found, breakdown = measured(objective, outputs, y, np.array(training))
    probability = objective.columns(torch.from_numpy(outputs))["probability"].to_numpy()
    np.testing.assert_allclose(probability, torch.from_numpy(outputs).softmax(1)[:, positive], rtol=1e-6)
    assert found["average_precision"] == pytest.approx(metrics.average_precision_score(y == positive, probability))
    assert found["roc_auc"] == pytest.approx(metrics.roc_auc_score(y == positive, probability))
    assert breakdown["positive"] == names[positive] and repr(names[positive]) in objective.remark()


@pytest.mark.parametrize("seed", SEEDS)
def test_several_labels(seed):
    random = np.random.default_rng(seed)
    outputs = random.normal(size=(30, 3))
    y, training = (random.random((2, 30, 3)) < [0.2, 0.5, 0.8]) * 1.0
    objective = objective_of("multilabel", list("abc"))
    found, breakdown = measured(objective, outputs, y, training)
    guess = np.tile(training.mean(0) > 0.5, (30, 1))
    assert found["micro_f1"] == pytest.approx(metrics.f1_score(y, outputs > 0, average="micro"))
    assert found["roc_auc"] == pytest.approx(metrics.roc_auc_score(y, outputs))
    assert [c["f1"] for c in breakdown["classes"]] == pytest.approx(metrics.f1_score(y, outputs > 0, average=None))
    assert breakdown["baseline"]["metrics"]["micro_f1"] == pytest.approx(metrics.f1_score(y, guess, average="micro"))
    probabilities = objective.columns(torch.from_numpy(outputs))["probabilities"].to_pylist()
    np.testing.assert_allclose(probabilities, 1 / (1 + np.exp(-outputs)), rtol=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_numbers_with_a_missing_cell(seed):
    random = np.random.default_rng(seed)
    outputs, y = random.normal(size=(2, 30, 3))
    y[0, 0] = np.nan
    objective = objective_of("regression", list("abc"), {"mean": [1, 2, 3], "spread": [1, 2, 4]})
    found, breakdown = measured(objective, outputs, y)
    predicted = outputs * [1, 2, 4] + [1, 2, 3]
    r2 = [metrics.r2_score(y[i == 0 :, i], predicted[i == 0 :, i]) for i in range(3)]
    assert found["r2"] == pytest.approx(np.mean(r2))
    for scores, errors in ((found, predicted - y), (breakdown["baseline"]["metrics"], y - [1, 2, 3])):
        assert scores["rmse"] == pytest.approx(np.nanmean(errors**2) ** 0.5)
        assert scores["mae"] == pytest.approx(np.nanmean(abs(errors)))


@pytest.mark.parametrize(
    ("saved", "mean", "spread"), [({}, 3, 2), ({"mean": torch.tensor([7.0]), "spread": torch.tensor([5.0])}, 7, 5)]
)
def test_released_weights_give_their_scale_or_take_that_of_their_graph(saved, mean, spread):
    labels = {"kind": "regression", "names": ["y"], "mean": [3], "spread": [2]}
    graph = {
        "format_version": 1,
        "node_types": [{"name": "n", "count": 1, "ids_sha256": "", "labels": labels}],
        **{name: [] for name in ("edge_sets", "edge_types", "view_edges", "parts")},
    }
    weights = {f"head.objective.{name}": value for name, value in saved.items()}
    state = {"objects": {"model": weights}, "values": {"best": {"val": {}, "weights": {}}}}
    migrate_state({"format_version": 1, "config": {"task": "node"}, "trained_on": graph}, state)
    objective = objective_of("regression", ["y"], {"mean": [100], "spread": [100]})
    torch.nn.ModuleDict({"head": torch.nn.ModuleDict({"objective": objective})}).load_state_dict(weights)
    assert objective.columns(torch.tensor([[0.0], [1.0]]))["prediction"].to_pylist() == [mean, mean + spread]


def labelled(folder, x, labels, **options):
    rows = np.arange(len(x))
    split = np.array(["train", "train", "val", "test"])[rows % 4]
    files = {"nodes.csv": table("id,x,label,split", rows, x, labels, split), "edges.csv": table("src,dst", rows, rows)}
    return cut_files(folder, files, features="x", **options), split == "test"


def column(rows, name):
    return np.array([row[name] for row in sorted(rows, key=lambda row: row["id"])])


def test_the_rarer_class_is_positive_in_metrics_and_in_predictions_on_a_graph_without_labels(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=600).round(3)
    is_fraud = x + random.normal(size=600) > 1.6
    parts, is_test = labelled(tmp_path, x, np.where(is_fraud, "fraud", "ok"))
    run = tmp_path / "run"
    train_here(parts, run, fanout=[1], epochs=10, lr=0.1)
    files = {"nodes.csv": table("id,x", range(600), x), "edges.csv": table("src,dst", range(600), range(600))}
    with gs.load(run, graph=cut_files(tmp_path, files, features="x")) as model:
        probability = model.predict(np.flatnonzero(is_test))["probability"].to_numpy()

    test = result_of(run)["test"]
    assert test["roc_auc"] == pytest.approx(metrics.roc_auc_score(is_fraud[is_test], probability), abs=1e-3)
    assert test["roc_auc"] > 0.75
    expected = metrics.average_precision_score(is_fraud[is_test], probability)
    assert test["average_precision"] == pytest.approx(expected, abs=1e-3)
    assert json.loads((run / "breakdown.json").read_text())["positive"] == "fraud"
    assert torch.load(run / "model.pt", weights_only=True)["labels"]["positive"] == "fraud"


def test_targets_near_a_unix_time_keep_their_precision(tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, 400).round(3)
    y = 1.7e9 + 100 * x + 0.25
    parts, is_test = labelled(tmp_path, x, [f"{value:.2f}" for value in y])
    train_here(parts, tmp_path / "run", fanout=[1], epochs=15, batch_size=50, lr=0.1)
    errors = column(predict_here(parts, tmp_path / "run"), "prediction") - y
    assert abs(errors).max() < 15  # float32 has steps of 128 there
    assert result_of(tmp_path / "run")["test"]["mae"] == pytest.approx(abs(errors[is_test]).mean(), abs=1e-3)


def test_model_pt_turns_outputs_into_predictions(tmp_path):
    x = np.random.default_rng(0).normal(size=80).round(3)
    parts, _ = labelled(tmp_path, x, (5000.5 + 300 * x).round(2))
    train_here(parts, tmp_path / "run", model=f"{SCRIPTS / 'batch_dependent.py'}:Linear", fanout=[1], epochs=1)
    saved = torch.load(tmp_path / "run/model.pt", weights_only=True)
    linear = torch.nn.Linear(1, 1)
    linear.load_state_dict(saved["model"])
    outputs = linear(torch.from_numpy(x).float()[:, None]).detach()
    expected = outputs * saved["labels"]["spread"] + saved["labels"]["mean"]
    np.testing.assert_allclose(column(predict_here(parts, tmp_path / "run"), "prediction"), expected[:, 0], rtol=1e-6)
