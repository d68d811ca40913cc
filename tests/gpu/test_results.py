"""The GPU path gives the CPU's results. These run on a real GPU if there is one, and else on the simulated one."""

import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import graphshard as gs
from tests.support import SCRIPTS, keys_of, losses, predict_here, train_here

pytestmark = pytest.mark.gpu
SMALL = {"hidden": 8, "fanout": [4, 3], "batch_size": 64, "epochs": 2, "lr": 0.01}
LINK = {"task": "link", "batch_size": 300}
CASES = {
    **{model: ("plain", {"model": model}) for model in ("sage", "gcn", "gat", "gin", "cheb")},
    "residual": ("plain", {"model": "residual", "edge_features": True}),
    "appnp": ("plain", {"model": "appnp"}),
    "no hops": ("typed", {"model": "residual", "fanout": [], "batch_size": 32}),
    "residual link": ("typed", {**LINK, "model": "residual"}),
    "residual graph": ("molecules", {"model": "residual", "batch_size": 16}),
    "residual timed": ("timed", {"task": "node", "model": "residual", "batch_size": 16, "input_dropout": 0}),
    "rgcn": ("typed", {"bases": 2, "batch_size": 32}),
    "link": ("typed", {**LINK, "blocks": 2}),
    "vgae": ("plain", {**LINK, "model": "vgae", "batch_size": 800}),
    "graph": ("molecules", {"model": "gin", "batch_size": 16}),
    "timed link": ("timed", {**LINK, "decoder": "directed"}),
    "torch model": ("plain", {"model": f"{SCRIPTS / 'without_dgl.py'}:Mlp"}),
    "PyG model": ("plain", {"model": f"{SCRIPTS / 'without_dgl.py'}:Pyg"}),
}


def on_the_cpu():
    return patch.object(torch.cuda, "is_available", lambda: False)


@pytest.fixture(params=CASES)
def case(request):
    graph, settings = CASES[request.param]
    return request.getfixturevalue(graph).parts(2, edge_split="0.8,0.1,0.1"), {**SMALL, **settings}


def embeddings(parts, run):
    """Each row's embedding or, for a user's model, its score."""
    is_built_in = ".py:" not in next(run.glob("checkpoints/*/manifest.json")).read_text()
    return np.array([row.get("embedding") or row["score"] for row in predict_here(parts, run, embeddings=is_built_in)])


def test_training_and_prediction_equal_the_cpus(case, tmp_path):
    parts, settings = case
    exact = {**settings, "dropout": 0, "precision": "float64", "epochs": 1}
    with patch.object(torch, "randn_like", torch.ones_like):  # the autoencoder's noise has another generator on a GPU
        assert train_here(parts, tmp_path / "gpu", **exact)._device.type == "cuda"
        with on_the_cpu():
            train_here(parts, tmp_path / "cpu", **exact)
            expected = embeddings(parts, tmp_path / "cpu")
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=1e-8)
    assert np.allclose(embeddings(parts, tmp_path / "gpu"), expected, atol=1e-5)
    metrics = [json.loads((tmp_path / name / "metrics.json").read_text())["test"] for name in ("gpu", "cpu")]
    assert metrics[0] == pytest.approx(metrics[1], abs=1e-6)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bf16", 0.03)])
def test_a_run_trains_resumes_and_predicts(case, tmp_path, precision, tolerance):
    """A real GPU sums in no fixed order, so a resumed run is close to an unbroken one, not equal."""
    parts, settings = case[0], {**case[1], "precision": precision}
    train_here(parts, tmp_path / "unbroken", **settings)
    run = shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
    shutil.rmtree(run / "checkpoints/000002")
    train_here(parts, run, **settings)
    assert len(losses(run)) >= 4 and losses(run) == pytest.approx(losses(tmp_path / "unbroken"), rel=tolerance)
    with on_the_cpu():
        expected = embeddings(parts, run)
    assert np.allclose(embeddings(parts, run), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["sage", "gat", "link", "residual", "residual link"])
def test_bf16_is_close_to_float32_but_not_the_same(request, tmp_path, name):
    graph, settings = CASES[name]
    parts = request.getfixturevalue(graph).parts(2, edge_split="0.8,0.1,0.1")
    for precision in ("float32", "bf16"):
        train_here(parts, tmp_path / precision, **{**SMALL, **settings, "epochs": 1}, dropout=0, precision=precision)
    exact, rounded = losses(tmp_path / "float32"), losses(tmp_path / "bf16")
    assert exact != rounded == pytest.approx(exact, rel=0.03)


def test_a_link_models_pairs_and_partners_equal_the_cpus(typed, tmp_path):
    parts, run = typed.parts(2, edge_split="0.8,0.1,0.1"), tmp_path / "run"
    train_here(parts, run, **{**SMALL, **LINK, "epochs": 1}, target=["writes"])
    (tmp_path / "pairs.csv").write_text("src,dst\na3,5\na7,0\n")
    (tmp_path / "nodes.csv").write_text("id\na3\na7\n")
    for name, request in (("pairs.csv", {}), ("nodes.csv", {"top_k": 3})):
        with on_the_cpu():
            expected = predict_here(parts, run, tmp_path / name, **request)
        assert predict_here(parts, run, tmp_path / name, **request) == [
            pytest.approx(row, abs=1e-4) for row in expected
        ]


@pytest.mark.parametrize("resident", ["0", "3K", "50%"])
def test_held_batches_are_right_while_the_gpu_is_busy(plain, resident):
    with gs.connect(plain.parts(2)) as job:
        features = job._components.features
        features.placement = replace(features.placement, gpu_cache=resident)
        kept = []
        for batch in gs.NodeLoader(job, fanout=[5, 5], batch_size=4):
            torch.cuda._sleep(10_000_000)
            kept.append((batch.x.clone(), keys_of(job, batch)))
        assert [len(each.rows) for each in features.resident.values()] == {"0": [], "3K": [96], "50%": [240]}[resident]
    for x, keys in kept:
        assert x.is_cuda and np.array_equal(x.cpu(), plain.x[keys])


@pytest.mark.parametrize("name", ["gcn", "link", "graph", "PyG model", "residual link"])
def test_sampling_on_the_device_changes_no_loss(request, tmp_path, name):
    graph, settings = CASES[name]
    parts = request.getfixturevalue(graph).parts(2, edge_split="0.8,0.1,0.1")
    for place in ("host", "device"):
        exact = {**SMALL, **settings, "epochs": 1, "precision": "float64", "sample_on": place}
        stages = train_here(parts, tmp_path / place, **exact)._loader._pipeline.stages
    assert "DeviceSampler" in [type(stage.keywords.get("sampler")).__name__ for stage in stages]
    assert losses(tmp_path / "device") == pytest.approx(losses(tmp_path / "host"), abs=1e-9)


def test_embeddings_that_do_not_fit_stay_on_the_host(typed, tmp_path):
    parts, settings = typed.parts(2, edge_split="0.8,0.1,0.1"), {**SMALL, **LINK, "epochs": 1, "precision": "float64"}
    assert train_here(parts, tmp_path / "fits", **settings)._task.embeddings.tables["weight"].is_cuda
    with patch("graphshard.trainer.features.embeddings.free_memory_on", lambda device: 45 * 8 * 8 * 7):
        assert train_here(parts, tmp_path / "large", **settings)._task.embeddings.tables["weight"].is_cpu
    assert losses(tmp_path / "large") == pytest.approx(losses(tmp_path / "fits"), abs=1e-9)
