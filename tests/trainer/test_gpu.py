"""The GPU path against the CPU's. Run with `pytest -m gpu` on a machine that has one."""

import json

import numpy as np
import pytest
import torch

import graphshard as gs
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
        job._runtime.placement = replace(job._runtime.placement, gpu_cache=resident)
        kept = []
        for batch in gs.NodeLoader(job, fanout=[5, 5], batch_size=4):
            torch.cuda._sleep(10_000_000)
            kept.append((batch.x.clone(), keys_of(job, batch)))
        assert bool(job._runtime.resident) == (resident != "0")
    for x, keys in kept:
        assert x.is_cuda and np.array_equal(x.cpu(), plain.x[keys])


@pytest.mark.parametrize("model", ["sage", "gcn", "gat"])
def test_a_step_never_makes_the_host_wait(plain, tmp_path, model):
    training = train_here(plain.parts(2), tmp_path, model=model, hidden=8, epochs=1, precision="bf16")
    network = training._task.network.cuda().train()
    with gs.connect(plain.parts(2)) as job:
        batch = next(iter(gs.NodeLoader(job, fanout=[4, 4], _needs=training._task.needs)))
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
