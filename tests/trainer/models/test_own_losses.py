"""A user's model may return several outputs and define its own loss."""

import numpy as np
import pytest
import torch

import graphshard as gs
from tests.support import SCRIPTS, losses, predict_here, result_of, table, train_here

SMALL = {"hidden": 8, "fanout": [3], "batch_size": 40, "lr": 0.05, "epochs": 2}


def train(parts, out, name, **settings):
    return train_here(parts, out, **SMALL | settings, model=f"{SCRIPTS / 'own_losses.py'}:{name}")


def assert_trains_like_one_head(parts, folder, name, **settings):
    train(parts, folder / "built-in", "OneHead", **settings)
    train(parts, folder / "own", name, **settings)
    assert losses(folder / "own") == pytest.approx(losses(folder / "built-in"), rel=1e-5)
    assert result_of(folder / "own")["test"] == pytest.approx(result_of(folder / "built-in")["test"], rel=1e-4)


def label_file(plain, folder, labels, rows):
    path = folder / "labels.csv"
    path.write_text(table("id,label,split", [f"n{row}" for row in rows], labels[rows], plain.split[rows]))
    return str(path)


@pytest.mark.parametrize("name", ["TwoHeads", "KeepsALossLayer", "CrossEntropy", "ByName", "Named"])
def test_the_first_output_is_scored(plain, tmp_path, name):
    assert_trains_like_one_head(plain.parts(2), tmp_path, name)
    assert len(predict_here(plain.parts(2), tmp_path / "own")) == 240


def test_rows_follow_the_order_of_listed_labels(plain, tmp_path):
    rows = np.random.default_rng(0).permutation(240)
    assert_trains_like_one_head(
        plain.parts(2), tmp_path, "Named", labels=label_file(plain, tmp_path, plain.label, rows)
    )


def test_regression_targets_come_in_the_units_of_the_outputs(plain, tmp_path):
    labels = label_file(plain, tmp_path, 5000.5 + 300 * plain.x[:, 1], np.arange(240))
    assert_trains_like_one_head(plain.parts(2), tmp_path, "SquaredError", labels=labels)


@pytest.mark.parametrize("task", ["node", "link"])
def test_a_second_head_learns_from_the_own_loss(plain, tmp_path, task):
    parts = plain.parts(2, edge_split="0.8,0.1,0.1")
    model = train(parts, tmp_path, "Rebuilds", task=task, epochs=40 if task == "node" else 3)._task.encoder.model
    x = torch.from_numpy(plain.x)
    with torch.no_grad():
        assert (model.rebuild(x) - x).square().mean() < 0.3 * x.square().mean()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("AsksForMore", {}, r"Cannot call .*AsksForMore\.loss: .*negatives"),
        ("ReturnsAMatrix", {}, r"loss returned shape \(40, 3\), and must return .* each of the 40 seeds"),
        ("CrossEntropy", {"task": "link", "decoder": "distmult"}, "Give `loss` an argument `task_loss`"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(plain, tmp_path, name, settings, message):
    with pytest.raises(gs.InputError, match=message):
        train(plain.parts(2, edge_split="0.8,0.1,0.1"), tmp_path, name, **settings)
