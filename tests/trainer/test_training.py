"""The loop and its tasks, in one process."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

import graphshard as gs
from graphshard.trainer.run import metrics
from graphshard.trainer.run.timing import STAGES, bottleneck
from tests import graphs
from tests.support import SCRIPTS, cut, cut_files, losses, predict_here, read_lines, result_of, train_here

SMALL = {"hidden": 16, "fanout": [5, 5], "batch_size": 40, "lr": 0.02, "dropout": 0.1}


def in_order(rows):
    return sorted(rows, key=lambda row: int(str(row["id"]).lstrip("nm")))


def relabelled(plain, folder, labels, split=None, **options):
    split = plain.split if split is None else split
    files = {
        "nodes.csv": "id,split\n" + "".join(f"{i},{value}\n" for i, value in enumerate(split)),
        "edges.csv": "src,dst\n" + "".join(f"{s},{d}\n" for s, d in zip(plain.src, plain.dst, strict=True)),
        "x.npy": plain.x,
        "y.npy": labels,
    }
    return cut_files(folder, files, 2, **options)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=40))
def test_ranking_metrics_equal_scikit_learns(pairs):
    scores, truth = np.array([(2, 0), (3, 1), *pairs]).T
    assert metrics.roc_auc(scores, truth) == pytest.approx(reference.roc_auc_score(truth, scores))
    assert metrics.average_precision(scores, truth) == pytest.approx(reference.average_precision_score(truth, scores))


def test_early_stopping_restores_the_best_epoch(plain, tmp_path):
    train_here(plain.parts(2), tmp_path, **SMALL, epochs=100, patience=3)
    epochs, result = read_lines(tmp_path / "epochs.jsonl"), result_of(tmp_path)
    best = max(epochs, key=lambda epoch: (epoch["val"]["accuracy"], -epoch["val"]["loss"]))
    assert (result["epoch"], result["val"]) == (best["epoch"], best["val"])
    assert len(epochs) == best["epoch"] + 3
    right = np.array([row["prediction"] for row in in_order(predict_here(plain.parts(2), tmp_path))]) == plain.label
    for split in ("val", "test"):
        assert result[split]["accuracy"] == pytest.approx(right[plain.split == split].mean())
    assert result["test"]["accuracy"] > 0.8


def test_binary_labels_add_roc_auc(plain, tmp_path):
    truth, is_test = plain.label == 1, plain.split == "test"
    parts = relabelled(plain, tmp_path, truth)
    train_here(parts, tmp_path / "run", **SMALL, epochs=1)
    rows = in_order(predict_here(parts, tmp_path / "run"))
    chance = np.array([row["score"] if row["prediction"] else 1 - row["score"] for row in rows])
    expected = reference.roc_auc_score(truth[is_test], chance[is_test])
    assert result_of(tmp_path / "run")["test"]["roc_auc"] == pytest.approx(expected, abs=0.002)


def test_several_labels_a_node(plain, tmp_path):
    truth, is_test = np.stack([plain.label == 0, plain.label < 2], 1), plain.split == "test"
    parts = relabelled(plain, tmp_path, truth)
    train_here(parts, tmp_path / "run", **SMALL, epochs=8)
    marks = np.array(
        [[0 in r["prediction"], 1 in r["prediction"]] for r in in_order(predict_here(parts, tmp_path / "run"))]
    )
    score = result_of(tmp_path / "run")["test"]["micro_f1"]
    assert score == pytest.approx(reference.f1_score(truth[is_test], marks[is_test], average="micro")) and score > 0.8


@pytest.mark.parametrize("kind", ["multilabel", "regression"])
def test_a_missing_cell_is_left_out_of_the_loss_and_the_metrics(plain, tmp_path, kind):
    truth = np.stack([plain.label == 0, plain.label < 2, plain.label == 1], 1) * (1.0 if kind == "multilabel" else 2.5)
    given, is_test = truth.copy(), plain.split == "test"
    given[np.arange(240), np.random.default_rng(0).integers(3, size=240)] = np.nan
    parts = relabelled(plain, tmp_path, given)
    training = train_here(parts, tmp_path / "run", **SMALL, epochs=12)
    with gs.connect(parts) as job:
        (batch,) = gs.NodeLoader(job, "test", fanout=["all", "all"])
    assert np.array_equal(batch.y.cpu(), given[batch.index.cpu()], equal_nan=True)
    out = (
        training._task.encoder.to(job.device)(batch, batch.features).detach().cpu()[batch.index.argsort().cpu()].numpy()
    )
    known, truth, result = ~np.isnan(given[is_test]), truth[is_test], result_of(tmp_path / "run")["test"]
    if kind == "multilabel":
        areas = [reference.roc_auc_score(truth[rows, i], out[rows, i]) for i, rows in enumerate(known.T)]
        loss = reference.log_loss(truth[known], 1 / (1 + np.exp(-out[known].astype(float))))
        calibrated = training._task.objective.calibration.on_host(out)
        expected = {
            "roc_auc": np.mean(areas),
            "micro_f1": reference.f1_score(truth[known], calibrated[known] > 0),
            "loss": loss,
        }
    else:
        out = out * np.nanstd(given[plain.split == "train"], 0) + np.nanmean(given[plain.split == "train"], 0)
        expected = {
            "rmse": reference.root_mean_squared_error(truth[known], out[known]),
            "r2": np.mean([reference.r2_score(truth[rows, i], out[rows, i]) for i, rows in enumerate(known.T)]),
        }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert result["micro_f1"] > 0.8 if kind == "multilabel" else result["r2"] > 0.4


def test_regression_is_in_the_users_units(plain, tmp_path):
    truth, is_test = 5000.5 + 300 * plain.label, plain.split == "test"
    parts = relabelled(plain, tmp_path, truth)
    train_here(parts, tmp_path / "run", **SMALL, epochs=25)
    pair = (
        truth[is_test],
        np.array([row["prediction"] for row in in_order(predict_here(parts, tmp_path / "run"))])[is_test],
    )
    result = result_of(tmp_path / "run")["test"]
    expected = [
        reference.root_mean_squared_error(*pair),
        reference.mean_absolute_error(*pair),
        reference.r2_score(*pair),
    ]
    assert [result["rmse"], result["mae"], result["r2"]] == pytest.approx(expected, rel=1e-4) and result["r2"] > 0.5


def test_float_labels_that_are_nearly_all_nan(tmp_path):
    labels = np.full((2000, 1), np.nan, np.float32)
    labels[:20, 0] = np.arange(20) % 3 * 50

    def parts(training):
        split = ["train"] * training + [""] * (2000 - training)
        split[:4] = ["val", "val", "test", "test"]
        nodes = "id,split\n" + "".join(f"{i},{value}\n" for i, value in enumerate(split))
        x = np.eye(3, dtype=np.float32)[np.arange(2000) % 3]
        return cut_files(tmp_path, {"nodes.csv": nodes, "edges.csv": "src,dst\n0,3\n", "x.npy": x, "y.npy": labels}, 2)

    train_here(good := parts(20), tmp_path / "run", **SMALL, epochs=20)
    assert [row["prediction"] for row in in_order(predict_here(good, tmp_path / "run"))] == [
        i % 3 * 50 for i in range(2000)
    ]
    with pytest.raises(gs.InputError, match=r"line 22: node 20 is in the train split, but its label is empty or NaN"):
        parts(21)


def test_a_graph_with_only_a_training_split(plain, tmp_path):
    parts = relabelled(plain, tmp_path, plain.label, ["train"] * 240)
    train_here(parts, tmp_path / "run", **SMALL, epochs=2)
    assert result_of(tmp_path / "run") == {"val": {}, "test": {}, "epoch": 2}
    with pytest.raises(gs.InputError, match="--patience needs a validation split"):
        train_here(parts, tmp_path / "other", patience=2)


def test_a_model_predicts_on_a_new_graph(plain, tmp_path):
    train_here(plain.parts(2), tmp_path / "run", **SMALL, epochs=10)
    (tmp_path / "new").mkdir()
    new = graphs.plain(tmp_path / "new", nodes=300, edges=2500)
    rows = in_order(predict_here(new.parts(3), tmp_path / "run"))
    assert (np.array([row["prediction"] for row in rows]) == new.label).mean() > 0.8


def test_learned_embeddings_follow_their_nodes_into_another_cut(typed, tmp_path):
    train_here(typed.parts(2), tmp_path, **SMALL, epochs=3)
    same, other = (in_order(predict_here(typed.parts(count), tmp_path)) for count in (2, 4))
    assert [row["score"] for row in other] == pytest.approx([row["score"] for row in same], abs=1e-5)


def test_the_best_epochs_embeddings_are_the_ones_that_predict(typed, tmp_path):
    train_here(typed.parts(2), tmp_path / "long", **SMALL, epochs=60, patience=3)
    best = result_of(tmp_path / "long")
    train_here(typed.parts(2), tmp_path / "short", **SMALL, epochs=best["epoch"])
    assert len(losses(tmp_path / "long")) > len(losses(tmp_path / "short")) and best == result_of(tmp_path / "short")
    assert predict_here(typed.parts(2), tmp_path / "long") == predict_here(typed.parts(2), tmp_path / "short")


def test_normalised_features_have_an_l1_norm_of_1_in_training_and_evaluation(plain, tmp_path):
    scaled = graphs.Graph(**{**vars(plain), "x": plain.x / np.abs(plain.x).sum(1, keepdims=True)})
    train_here(relabelled(plain, tmp_path, plain.label), tmp_path / "flag", **SMALL, epochs=1, normalize_features=True)
    train_here(relabelled(scaled, tmp_path, plain.label), tmp_path / "given", **SMALL, epochs=1)
    assert losses(tmp_path / "flag") == pytest.approx(losses(tmp_path / "given"), abs=1e-5)
    assert result_of(tmp_path / "flag")["test"] == pytest.approx(result_of(tmp_path / "given")["test"], abs=1e-5)


def test_gin_tells_rings_from_chains(molecules, tmp_path):
    train_here(molecules.parts(2), tmp_path, model="gin", hidden=32, batch_size=8, epochs=80, lr=0.01, dropout=0)
    rows = in_order(predict_here(molecules.parts(2), tmp_path))
    assert [row["prediction"] == "ring" for row in rows] == molecules.is_ring.tolist()


def test_small_graphs_also_serve_node_labels(molecules, tmp_path):
    settings = {"task": "node", "target": ["atom"]}
    with pytest.raises(gs.InputError, match="No atom is in the train split"):
        train_here(molecules.parts(2), tmp_path, **settings)
    parts = cut(molecules.folder / "graph.yaml", tmp_path / "parts", 2)
    with gs.connect(parts) as job:
        batch = next(iter(gs.GraphLoader(job)))
        assert len(batch.node_y["atom"]) == len(batch.x) == molecules.sizes[batch.index.cpu()].sum()


def test_bf16_and_float16_features_learn_as_well(plain, tmp_path):
    train_here(plain.parts(2, feature_dtype="float16"), tmp_path / "low", **SMALL, precision="bf16", epochs=2)
    train_here(plain.parts(2), tmp_path / "full", **SMALL, epochs=2)
    assert losses(tmp_path / "low") != losses(tmp_path / "full")
    assert losses(tmp_path / "low") == pytest.approx(losses(tmp_path / "full"), abs=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet"}, "--model must be one of"),
        ({"model": "gcn", "heads": 2}, "--heads is a setting of --model gat"),
        ({"model": "cheb", "fanout": [1, 1, 1]}, "spans 2 hops"),
        ({"negatives": 3}, "--negatives is a setting of --task link"),
        ({"metric": "mrr"}, "--metric must be one of accuracy"),
        ({"task": "graph"}, "one graph, not many"),
        ({"hidden": 10**6, "fanout": [1, 1, 1]}, r"--hidden 1000000 would take .*TiB of memory"),
        ({"lr": 1e30}, "Lower --lr"),
        ({"model": f"{SCRIPTS / 'models.py'}:Missing"}, "defines no torch.nn.Module named 'Missing'"),
        ({"model": f"{SCRIPTS / 'models.py'}:Readout"}, "missing a required argument: 'scale'"),
        ({"model": f"{SCRIPTS / 'models.py'}:Dense", "model_args": {"out_features": "9"}}, "returned shape"),
    ],
)
def test_a_wrong_setting_is_named(dgl, plain, tmp_path, settings, message):
    with pytest.raises(gs.InputError, match=message):
        train_here(plain.parts(2), tmp_path, **{**SMALL, **settings})


class TestCheckpoints:
    @pytest.fixture
    def run(self, plain, tmp_path):
        train_here(plain.parts(2), tmp_path / "run", **SMALL, epochs=3)
        return tmp_path / "run"

    def test_two_are_kept_and_they_hold_no_objects(self, run):
        assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["000002", "000003"]
        content = torch.load(run / "checkpoints/000003/state.pt", weights_only=True)
        assert {"model", "optimizer", "loader"} <= set(content["objects"]) and content["values"]["best"]["weights"]

    def test_a_half_written_one_is_passed_over(self, plain, run):
        before = losses(run)
        (run / "checkpoints/000003/manifest.json").unlink()
        (run / "checkpoints/000003/state.pt").write_bytes(b"PK")
        train_here(plain.parts(2), run, **SMALL, epochs=3)
        assert losses(run) == before

    def test_damage_and_newer_formats_are_named(self, plain, run):
        manifest = run / "checkpoints/000003/manifest.json"
        content = json.loads(manifest.read_text())
        manifest.write_text(json.dumps({**content, "format_version": 99}))
        with pytest.raises(gs.InputError, match="Upgrade graphshard"):
            train_here(plain.parts(2), run, **SMALL)
        manifest.write_text(json.dumps(content))
        shutil.copy(run / "model.pt", run / "checkpoints/000003/state.pt")
        shutil.rmtree(run / "checkpoints/000002")
        with pytest.raises(gs.InputError, match=r"000003/state\.pt in the run folder is missing or damaged"):
            train_here(plain.parts(2), run, **SMALL)


@pytest.mark.parametrize(
    ("slow", "remote_share", "advice"),
    [
        ({"compute": 9}, 0, "--hidden"),
        ({"sync": 9}, 0, "--batch-size"),
        ({"wait": 9, "sample": 9}, 0, "--fanout"),
        ({"wait": 9, "fetch": 9}, 0.3, "--cache"),
        ({"wait": 9, "fetch": 9}, 0, "float16"),
        ({"wait": 9, "copy": 9}, 0, "--gpu-cache"),
    ],
)
def test_the_bottleneck_line_names_a_setting(slow, remote_share, advice):
    assert advice in bottleneck({**dict.fromkeys(STAGES, 1), **slow}, remote_share, 0.2, on_gpu=True)
