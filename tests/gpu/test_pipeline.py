"""The host runs ahead of the GPU, on a fixed set of streams, and the epoch's advice sees the device's time."""

from dataclasses import replace
from itertools import product
from unittest.mock import patch

import pytest
import torch

import graphshard as gs
from graphshard.trainer.config.models import MODELS
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.mover import Mover
from graphshard.trainer.loop import Training
from tests.support import read_lines

ANY_DEPTH = [name for name, spec in MODELS.items() if not spec.embeds_every_node]


def training_of(job, **settings):
    return Training(job._components, plan_run(TrainConfig(hidden=8, **settings), job._components.manifest).config)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("graph", "model"),
    [*product(("plain", "typed"), ANY_DEPTH), ("molecules", "gin"), ("molecules", "residual")],
)
def test_no_thread_waits_for_the_gpu_in_a_step(request, tmp_path, graph, model):
    """`typed` has learned embeddings. From the second step to the last, a wait is an error."""
    links = {"task": "link", "batch_size": 100} if model in ("vgae", "rgcn") else {"batch_size": 6}
    with gs.connect(request.getfixturevalue(graph).parts(2, edge_split="0.8,0.1,0.1"), out=tmp_path) as job:
        training = training_of(job, model=model, precision="bf16", fanout=[2, 2], **links)
        add_step, last = training._logs.add_step, len(training._loader)

        def watch(epoch, step, *rest):
            add_step(epoch, step, *rest)
            torch.cuda.set_sync_debug_mode("error" if step < last else "default")

        try:
            with patch.object(training._logs, "add_step", watch):
                training._train_epoch()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 4 < last < 25 and len(read_lines(tmp_path / "log.jsonl")) == last  # every 25th step reads the losses


def test_with_the_device_sampler_only_loader_threads_wait(simulated, plain, tmp_path):
    with gs.connect(plain.parts(2), out=tmp_path) as job:
        training = training_of(job, sample_on="device", batch_size=2, fanout=[2])
        simulated.waits.clear()
        training._train_epoch()
    assert len(training._loader) == 61
    in_steps = {why: count for (thread, why), count in simulated.waits.items() if thread == "MainThread"}
    assert in_steps == {"tolist": 3, "synchronize": 1}  # the losses of 25, 25 and 11 steps; then the epoch's times


@pytest.mark.gpu
def test_all_loaders_and_epochs_share_four_streams(plain):
    """Sampling and fetching both end in `finish`. They take turns, so either one alone may miss a stream."""
    used, finish = set(), Mover.finish

    def note_stream(*arguments):
        used.add(torch.cuda.current_stream())
        return finish(*arguments)

    with gs.connect(plain.parts(2)) as job, patch.object(Mover, "finish", note_stream):
        for loader in [gs.NodeLoader(job, split, fanout=[2], batch_size=30) for split in ("train", "val")] * 5:
            list(loader)
    assert len(used) == 4 and torch.cuda.current_stream() not in used


@pytest.mark.parametrize("bus_bytes_per_second", [10, 1e15])
def test_the_advice_sees_a_slow_bus(simulated, plain, tmp_path, bus_bytes_per_second):
    """Simulated copies take no real time, just as real ones do not hold up the host."""
    simulated.bus_bytes_per_second = bus_bytes_per_second
    with gs.connect(plain.parts(2), out=tmp_path) as job:
        features = job._components.features
        features.placement = replace(features.placement, gpu_cache="0")
        training_of(job, epochs=1, batch_size=20).run()
    (epoch,) = read_lines(tmp_path / "epochs.jsonl")
    assert (epoch["stage_seconds"]["copy"] > 1000) == (bus_bytes_per_second == 10)
    assert bus_bytes_per_second > 10 or epoch["bottleneck"].startswith("Copying to the device is the bottleneck")
