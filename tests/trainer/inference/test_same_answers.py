"""A model gets the same inputs wherever it runs, and an answer depends on nothing but its own question."""

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.trainer.inference import full_batches
from tests.support import SCRIPTS, cut_files, predict_here, result_of, table, train_here

SMALL = {"hidden": 8, "fanout": [3, 3], "epochs": 1}
IDS = [f"n{row}" for row in range(240)]
pytestmark = pytest.mark.filterwarnings("ignore:Learned embeddings", "ignore:.*nodes of the graph have no in-edges")


def own(name):
    return f"{SCRIPTS / 'batch_dependent.py'}:{name}"


def answers(model, ids, column="probabilities", **options):
    return np.array(model.predict(ids, **options)[column].to_pylist())


def calibration_of(run):
    labels = torch.load(run / "model.pt", weights_only=True)["labels"]
    return labels["scale"], labels["offset"]


def calibrated(outputs, run):
    scale, offset = calibration_of(run)
    return (outputs * scale + offset).softmax(1)


def assert_independent(model, ids, column="probabilities", **options):
    """Some IDs get the same answers alone, in pairs and among all. Returns all answers."""
    together = answers(model, ids, column, **options)
    assert np.ptp(together, axis=0).min() > 1e-3
    for rows in ([0], [5], [len(ids) - 1], [17, 3], [8, 8, 30]):
        found = answers(model, [ids[row] for row in rows], column, **options)
        np.testing.assert_allclose(found, together[rows], atol=1e-5)
    return together


def test_a_model_gets_each_nodes_row_and_never_its_label(plain, tmp_path):
    training = train_here(plain.parts(3), tmp_path, **SMALL, model=own("ByRow"))
    assert result_of(tmp_path)["test"]["accuracy"] == result_of(tmp_path)["val"]["accuracy"] == 1
    assert training._task.encoder.model.labels_seen == 0
    with gs.load(tmp_path) as model:
        assert answers(model, ["n7", "n200", "n9"], "prediction").tolist() == [1, 2, 0]


def test_a_timed_link_model_gets_a_row_and_a_time_for_each_output(timed, tmp_path):
    train_here(timed.parts(2, edge_split="0.8,0.1,0.1"), tmp_path, **SMALL, model=own("ByRow"), task="link")
    with gs.load(tmp_path) as model:
        assert model.embed([3, 12, 21]).argmax(1).tolist() == [3, 4, 5]


@pytest.mark.parametrize("name", ["Cheb", "ChebOnData", "ChebOnBatch", "TooDeep", "Centred"])
def test_a_model_that_looks_beyond_its_batch_answers_as_on_the_whole_graph(plain, tmp_path, name):
    train_here(plain.parts(3), tmp_path, **SMALL, model=own(name))
    with gs.load(tmp_path, device="cpu") as model, torch.no_grad():
        outputs = model.module.whole(torch.from_numpy(plain.x), torch.from_numpy(np.stack([plain.src, plain.dst])))
        np.testing.assert_allclose(assert_independent(model, IDS), calibrated(outputs, tmp_path), atol=1e-5)
    is_test = plain.split == "test"
    loss = torch.nn.functional.cross_entropy(outputs[is_test], torch.from_numpy(plain.label[is_test]))
    assert result_of(tmp_path)["test"]["loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize(("name", "is_exact"), [("Cheb", True), ("Centred", False)])
def test_on_a_graph_too_large_for_one_batch(plain, tmp_path, monkeypatch, name, is_exact):
    monkeypatch.setattr(full_batches, "WHOLE_TYPE_NODES", 100)
    monkeypatch.setattr(full_batches, "FIRST_SEEDS", 16)
    train_here(plain.parts(3), tmp_path, **SMALL, model=own(name))
    with gs.load(tmp_path, device="cpu") as model, torch.no_grad():
        found = assert_independent(model, IDS)
        outputs = model.module.whole(torch.from_numpy(plain.x), torch.from_numpy(np.stack([plain.src, plain.dst])))
    assert np.allclose(found, calibrated(outputs, tmp_path), atol=1e-5) == is_exact
    with gs.load(tmp_path, graph=plain.parts(2), device="cpu") as on_another_cut:
        np.testing.assert_allclose(answers(on_another_cut, IDS), found, atol=1e-5)


def test_steps_that_mix_the_nodes_of_a_chunk(dgl, plain, tmp_path):
    train_here(plain.parts(3), tmp_path, **SMALL, model=own("CentredSteps"))
    with gs.load(tmp_path, device="cpu") as model:
        assert_independent(model, IDS)


@pytest.mark.parametrize("name", ["Gcn", "Centred"])
def test_seeds_of_one_time_do_not_change_each_other(timed, tmp_path, name):
    train_here(timed.parts(2), tmp_path, **SMALL, model=own(name), task="node", lr=0.1)
    with gs.load(tmp_path) as model:
        assert_independent(model, list(range(60)), time=100)


def test_small_graphs_do_not_change_each_other(molecules, tmp_path):
    train_here(molecules.parts(2), tmp_path, model=own("CentredGraphs"), epochs=1)
    with gs.load(tmp_path) as model:
        assert_independent(model, [f"m{row}" for row in range(41)], "probability")


@pytest.mark.parametrize(
    "settings", [{"fanout": [3]}, {"model": "cheb", "fanout": [3, 3]}, {"model": own("OneStep"), "fanout": [3, 3]}]
)
def test_the_embeddings_of_one_layer_are_its_outputs_and_not_its_inputs(dgl, plain, tmp_path, settings):
    train_here(plain.parts(2), tmp_path, **settings, epochs=1)
    rows = predict_here(plain.parts(2), tmp_path, embeddings=True)
    embeddings = torch.tensor([row["embedding"] for row in rows])
    np.testing.assert_allclose(calibrated(embeddings, tmp_path), [row["probabilities"] for row in rows], atol=1e-6)


def ring(folder, followers, labelled_followers):
    """A ring of 40 featureless nodes. Each follower has one in-edge, from node 0, and no out-edge."""
    rows = np.arange(40 + followers)
    labels = [row % 2 if row < 40 or labelled_followers else "" for row in rows]
    splits = ["train"] * 36 + ["val"] * 4 + ["test" if labelled_followers else ""] * followers
    edges = table("src,dst", np.where(rows < 40, (rows + 1) % 40, 0), rows)
    return cut_files(folder, {"nodes.csv": table("id,label,split", rows, labels, splits), "edges.csv": edges}, 2)


def test_new_featureless_nodes_that_are_alike_get_one_answer(tmp_path):
    run = tmp_path / "run"
    train_here(ring(tmp_path, 0, False), run, **SMALL)
    with gs.load(run) as model:
        before = answers(model, list(range(40)), "probability")
    with gs.load(run, graph=ring(tmp_path, 20, False)) as model:
        after = answers(model, list(range(60)), "probability")
    np.testing.assert_allclose(after[:40], before, atol=1e-6)
    assert np.ptp(after[40:]) < 1e-6 < np.ptp(before)


@pytest.mark.parametrize("has_validation", [True, False])
def test_nodes_that_training_never_reached_get_one_answer(tmp_path, has_validation):
    parts = ring(tmp_path, 20, True)
    if not has_validation:
        nodes = (parts.parent / "nodes.csv").read_text().replace("val", "train")
        parts = cut_files(tmp_path, {"nodes.csv": nodes, "edges.csv": (parts.parent / "edges.csv").read_text()}, 2)
    train_here(parts, tmp_path / "run", **SMALL)
    with gs.load(tmp_path / "run") as model:
        probability = answers(model, list(range(40, 60)), "probability")
    assert np.ptp(probability) < 1e-6
    scale, offset = calibration_of(tmp_path / "run")
    margin = (np.log(probability[0] / (1 - probability[0])) - offset.diff().item()) / scale[0].item()
    expected_loss = np.logaddexp(0, [margin, -margin]).mean()  # the loss is that of the uncalibrated outputs
    assert result_of(tmp_path / "run")["test"]["loss"] == pytest.approx(expected_loss, abs=1e-5)
