"""The GPU path against the CPU's. Run with `pytest -m gpu` on a machine that has one."""

import json

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.trainer.config.choices import resolve
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.tasks.node import NodeTask
from tests.support import cli, keys_of, losses, predict_here, train_here

pytestmark = pytest.mark.gpu
EXACT = {"hidden": 8, "fanout": [4, 3], "batch_size": 32, "epochs": 2, "dropout": 0, "precision": "float64"}


@pytest.mark.parametrize(
    ("graph", "settings"),
    [
        *(("plain", {"model": model}) for model in ("sage", "gcn", "gat", "gin", "cheb")),
        ("typed", {}),
        ("typed", {"task": "link"}),
        ("molecules", {"model": "gin"}),
    ],
)
def test_training_and_prediction_equal_the_cpus(request, monkeypatch, tmp_path, graph, settings):
    parts = request.getfixturevalue(graph).parts(2, edge_split="0.8,0.1,0.1")

    def run(name):
        train_here(parts, tmp_path / name, **EXACT, **settings)
        return losses(tmp_path / name), [
            row["embedding"] for row in predict_here(parts, tmp_path / name, embeddings=True)
        ]

    on_gpu = run("gpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cpu = run("cpu")
    assert on_gpu[0] == pytest.approx(on_cpu[0], abs=1e-8)
    assert np.allclose(on_gpu[1], on_cpu[1], atol=1e-5)


@pytest.mark.parametrize("resident", ["0", "3K", "50%"])
def test_held_batches_are_right_while_the_gpu_is_busy(plain, resident):
    from dataclasses import replace

    with gs.connect(plain.parts(2)) as job:
        features = job._components.features
        features.placement = replace(features.placement, gpu_cache=resident)
        kept = []
        for batch in gs.NodeLoader(job, fanout=[5, 5], batch_size=4):
            torch.cuda._sleep(10_000_000)
            kept.append((batch.x.clone(), keys_of(job, batch)))
        assert bool(features.resident) == (resident != "0")
    for x, keys in kept:
        assert x.is_cuda and np.array_equal(x.cpu(), plain.x[keys])


@pytest.mark.parametrize("model", ["sage", "gcn", "gat"])
def test_a_step_never_makes_the_host_wait(plain, model):
    with gs.connect(plain.parts(2)) as job:
        own = job._components
        config = resolve(TrainConfig(model=model, hidden=8, precision="bf16"), own.manifest)
        task = NodeTask(own.features, own.scratch, config, own.manifest)
        network, (batch, *_) = task.network, task.loader()
        batch.mean(network(batch, batch.features)).backward()  # kernels load on first use, which does wait
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.autocast("cuda", torch.bfloat16):
                loss = batch.mean(network(batch, batch.features))
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_a_job_runs_under_nccl(plain, tmp_path):
    cli("train", plain.parts(2), "--out", tmp_path, "--device cuda --hidden 16 --batch-size 16 --lr 0.02")
    assert json.loads((tmp_path / "metrics.json").read_text())["test"]["accuracy"] > 0.8
