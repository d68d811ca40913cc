"""When a loader holds a second batch, and what it makes ahead."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.trainer import learner
from graphshard.trainer.features.buffers import BufferPool
from graphshard.trainer.loaders import convert
from graphshard.trainer.run.timing import STAGES, bottleneck
from graphshard.trainer.runtime import device, overlap
from graphshard.trainer.runtime.overlap import Overlap
from tests.support import train_here

GB = 1 << 30
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("size", "free", "cores", "idle", "step", "expected"),
    [
        pytest.param(GB, 99 * GB, 4, 0, 1, [True] * 4, id="spare cores"),
        pytest.param(GB, 15 * GB, 4, 1, 1, [False] * 4, id="tight memory, for two trainers"),
        pytest.param(GB, 99 * GB, 1, 0.05, 1, [False] * 4, id="one core, which is busy"),
        pytest.param(GB, 99 * GB, 1, 0.5, 1, [False, False, True, True], id="one core, which waits for the network"),
        pytest.param(GB, 99 * GB, 1, 0, 0.1, [False, False, True, True], id="one core, and a loop that only loads"),
        pytest.param(1000, 0, 1, 0, 1, [True] * 4, id="small batches"),
    ],
)
def test_the_next_batch_is_made_during_the_step_where_that_pays(monkeypatch, size, free, cores, idle, step, expected):
    clock = SimpleNamespace(now=0, busy=0, perf_counter=lambda: clock.now, process_time=lambda: clock.busy)
    monkeypatch.setattr(overlap, "time", clock)
    monkeypatch.setattr(overlap, "free_memory", lambda: free)
    rule = Overlap(SimpleNamespace(cores=cores, trainers_per_host=2), CPU)
    found = []
    for _ in expected:
        with rule.waiting():
            rule.batch_bytes = size
            clock.busy += 0.2
            clock.now += 0.2 + idle
        found.append(rule.is_on)
        clock.now += step
    assert found == expected


def test_with_tight_memory_a_batch_is_fetched_only_when_asked_for(plain, monkeypatch):
    with gs.connect(plain.parts(2), device="cpu") as job:
        expected = [batch.x.clone() for batch in gs.NodeLoader(job, fanout=[3], batch_size=20)]
        monkeypatch.setattr(overlap, "LARGE_BATCH_BYTES", 0)
        monkeypatch.setattr(overlap, "free_memory", lambda: 0)
        loader = gs.NodeLoader(job, fanout=[3], batch_size=20)
        work_left = loader._work_left
        begun = []
        loader._work_left = lambda: (begun.append(work) or work for work in work_left())
        for step, batch in enumerate(loader):
            assert len(begun) == step + 1 and torch.equal(batch.x, expected[step])
        assert not loader._pipeline.mover.keeps_spare


def test_an_epochs_short_last_batch_takes_no_further_buffer():
    pool = BufferPool(3)

    def fetch(megabytes):
        with pool.filling((megabytes << 20,), np.dtype(np.uint8)) as array:
            return array

    batch = fetch(40)
    buffers = [batch.base.buffer]
    for megabytes in (2, 40, 40, 2, 40, 40):
        batch = fetch(megabytes)  # while the loop still holds the one before
        buffers.append(batch.base.buffer)
    assert len(set(map(id, buffers))) == 2


@pytest.mark.parametrize("keeps_spare", [True, False])
def test_without_a_spare_the_last_batchs_buffer_is_freed_with_it(keeps_spare):
    pool = BufferPool(3)

    def fetch():
        with pool.filling((40 << 20,), np.dtype(np.uint8), keeps_spare) as array:
            return array

    batch = fetch()
    first = weakref.ref(batch.base.buffer)
    batch = fetch()
    assert (first() is not None) == keeps_spare
    second = weakref.ref(batch.base.buffer)
    del batch  # before the next is asked for, so the buffer is reused
    assert second() is not None


@pytest.mark.parametrize("graph", ["plain", "typed"])
def test_with_a_spare_core_dgl_blocks_come_with_all_formats(dgl, request, monkeypatch, graph):
    with gs.connect(request.getfixturevalue(graph).parts(2), device="cpu") as job:
        features = job._components.features
        monkeypatch.setattr(features, "placement", replace(features.placement, cores=2))
        loader = gs.NodeLoader(job, fanout=[3, 3], batch_size=10)
        *_, (batch, blocks) = ((batch, batch.dgl_blocks()) for batch in loader)
        *_, unasked = gs.NodeLoader(job, fanout=[3, 3], batch_size=10)
    assert not unasked._dgl_blocks._made_ahead
    for ahead, again, block in zip(blocks, batch.dgl_blocks(), batch._subgraph.blocks, strict=True):
        assert ahead is not again and not ahead.formats()["not created"]
        # The same order of edges gives the same sums, whenever a block was made.
        lazy = convert.dgl_block(batch._subgraph, block, False)
        for name in lazy.canonical_etypes:
            for form in ("csc", "csr"):
                pairs = zip(ahead.adj_tensors(form, name), lazy.adj_tensors(form, name), strict=True)
                assert all(torch.equal(*pair) for pair in pairs)


def test_train_names_the_faster_precision(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "_CPU_INFO", tmp_path / "cpuinfo")
    training = train_here(plain.parts(2), tmp_path / "run", model="sage", hidden=8, fanout=[2], epochs=1, device="cpu")

    def advice(flags, precision, step_seconds):
        (tmp_path / "cpuinfo").write_text(f"flags\t: fpu {flags}\n")
        training._config = training._config.model_copy(update={"precision": precision})
        faster = training._faster_precision(step_seconds)
        return bottleneck({**dict.fromkeys(STAGES, 0), "compute": 1}, 0, 0, False, faster)

    slow = 2 * learner._SLOW_CPU_STEP_SECONDS
    assert "--precision bf16" in advice("avx512_bf16", "float32", slow)
    assert "--precision float32" in advice("avx512f", "bf16", slow)
    for case in [("avx512f", "float32", slow), ("amx_bf16", "bf16", slow), ("amx_bf16", "float32", 0.001)]:
        assert "--precision" not in advice(*case)
