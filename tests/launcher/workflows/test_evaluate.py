"""`graphshard evaluate`, and `predict --top-k` for every source."""

import shutil

import numpy as np
import pandas as pd
import pytest

import graphshard as gs
from tests.support import ROOT, cut_files, evaluate_here, predict_here, result_of, table, train_here

SMALL = {"hidden": 8, "fanout": [3], "epochs": 2, "lr": 0.05, "device": "cpu"}


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("graph", "cut", "settings"),
    [
        ("typed", {}, {"class_weights": "balanced"}),
        ("plain", {"edge_split": "0.8,0.1,0.1"}, {"task": "link"}),
        ("timed", {"edge_split": "0.7,0.15,0.15"}, {"task": "edge", "history": True}),
        ("molecules", {}, {"fanout": "all"}),
    ],
)
def test_a_runs_own_graph_gives_its_metrics_and_nothing_changes(request, tmp_path, graph, cut, settings):
    train_here(request.getfixturevalue(graph).parts(2, **cut), tmp_path, **SMALL | settings)
    before = files_of(tmp_path)
    assert evaluate_here(tmp_path) == result_of(tmp_path)
    assert files_of(tmp_path) == before


def test_a_released_run_is_scored_on_its_own_labels(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-3/labels-over-time", tmp_path / "copy")
    labels = pd.read_csv(folder / "labels.csv").query("split == 'test'")
    labels[["id", "time"]].to_csv(tmp_path / "asked.csv", index=False)
    answers = pd.DataFrame(predict_here(folder / "parts", folder / "run", tmp_path / "asked.csv"))
    accuracy = np.mean(answers.prediction.to_numpy() == labels.label.to_numpy())
    assert evaluate_here(folder / "run", graph=folder / "parts")["test"]["accuracy"] == pytest.approx(accuracy)


def labelled(plain, folder, labels):
    files = {
        "nodes.csv": table("id,label,split", range(len(labels)), labels, plain.split),
        "edges.csv": table("src,dst", plain.src, plain.dst),
        "x.npy": plain.x,
    }
    return cut_files(folder, files, 2)


@pytest.fixture(scope="module")
def trained(plain, tmp_path_factory):
    """A run on the classes `no` and `yes`, with each node's true class and the predicted one."""
    folder = tmp_path_factory.mktemp("trained")
    truth = np.where(plain.label == 0, "yes", "no")
    parts = labelled(plain, folder, truth)
    train_here(parts, folder / "run", **SMALL | {"epochs": 20})
    predicted = pd.DataFrame(predict_here(parts, folder / "run")).sort_values("id").prediction.to_numpy()
    return folder / "run", truth, predicted


def test_probabilities_are_not_fitted_to_the_new_validation_split(plain, trained, tmp_path):
    """With the labels turned round, a new calibration would give every node the commoner class."""
    run, truth, predicted = trained
    opposite = np.where(truth == "yes", "no", "yes")
    scores = evaluate_here(run, graph=labelled(plain, tmp_path, opposite))
    for split in ("val", "test"):
        assert scores[split]["accuracy"] == pytest.approx(np.mean((predicted == opposite)[plain.split == split]))
        assert scores[split]["accuracy"] < 0.3


def test_classes_go_by_name_and_new_ones_are_left_out(plain, trained, tmp_path):
    run, truth, predicted = trained
    is_new = np.arange(len(truth)) % 7 == 0
    with pytest.warns(UserWarning, match="never learned 1 of these classes, .* 'maybe'"):
        scores = evaluate_here(run, graph=labelled(plain, tmp_path, np.where(is_new, "maybe", truth)))
    assert scores["test"]["accuracy"] == pytest.approx(np.mean((predicted == truth)[(plain.split == "test") & ~is_new]))


def test_a_file_without_splits_is_all_test(trained, tmp_path):
    run, truth, predicted = trained
    (tmp_path / "labels.csv").write_text(table("id,label", range(50), truth[:50]))
    scores = evaluate_here(run, labels=tmp_path / "labels.csv")
    assert scores["val"] == {} and scores["test"]["accuracy"] == pytest.approx(np.mean((predicted == truth)[:50]))


def test_labels_of_another_sort_are_refused(plain, trained, tmp_path):
    run, truth, _ = trained
    with pytest.raises(gs.InputError, match="learned the class labels no,yes, and these are the regression"):
        evaluate_here(run, graph=labelled(plain, tmp_path, np.arange(len(truth)) / 7))
    unlabelled = cut_files(tmp_path, {"edges.csv": table("src,dst", range(240), range(240)), "x.npy": plain.x})
    with pytest.raises(gs.InputError, match="have no labels for the model's target"):
        evaluate_here(run, graph=unlabelled)


def test_top_k_without_nodes_is_for_every_source(typed, tmp_path):
    parts = typed.parts(2, edge_split="0.8,0.1,0.1")
    train_here(parts, tmp_path / "run", **SMALL, task="link", target="writes")
    (tmp_path / "authors.csv").write_text(table("id", [f"a{number}" for number in range(45)]))
    listed = predict_here(parts, tmp_path / "run", tmp_path / "authors.csv", top_k=3)
    assert len(listed) == 135 and predict_here(parts, tmp_path / "run", top_k=3) == listed
