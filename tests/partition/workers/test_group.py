"""What workers exchange, and how one's bad input reaches all."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from graphshard.errors import InputError
from graphshard.partition.config.options import AllOptions
from graphshard.partition.workers import group as group_module
from graphshard.partition.workers.packing import from_json, pack, unpack
from tests.workers import on_workers


def test_values_come_back_as_they_were():
    plain = [None, True, 2**70, -0.5, "é\ud800", b"\0", (1, [2]), {(1, 2): {3}}, Path("a b"), np.float32(2), ["put", 0]]
    plain += [np.dtype("<f2"), pa.list_(pa.int8()), AllOptions(parts=3, split="0.5,0.25,0.25")]
    plain += [
        pa.array(["a", None, "c"])[1:],
        pa.chunked_array([], pa.int8()),
        pa.table({"x": [1]}),
        pa.array([], "str"),
    ]
    for value in plain:
        back = unpack(pack(value))
        assert type(back) is type(value) and back == value
    records = np.array([(1, [2, 3])], [("a", "u1"), ("b", "f4", 2)])
    for array in (np.arange(12).reshape(3, 4).T, np.empty((0, 3), "f2"), np.array(True), records):
        back = unpack(pack({"x": array}))["x"]
        assert back.dtype == array.dtype and back.flags.writeable
        np.testing.assert_array_equal(back, array, strict=True)


def test_only_the_partitioners_records_are_rebuilt():
    for name in ("subprocess:Popen", "graphshard.partition.workers.packing:Path"):
        with pytest.raises(ValueError, match="not one of the partitioner's records"):
            from_json([name, "true"], lambda reference: reference)
    with pytest.raises(TypeError, match="Python objects"):
        pack(np.array([object()]))


@pytest.fixture
def on_gloo(monkeypatch):
    from torch.distributed import HashStore

    from graphshard.partition.workers import gloo

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(gloo, "CHUNK_BYTES", 100)
    monkeypatch.setattr(gloo, "_WAIT_LIMIT", timedelta(seconds=60))

    def run(size, function):
        store = HashStore()
        with ThreadPoolExecutor(size) as pool:
            groups = list(pool.map(lambda rank: gloo.join_group(store, rank, size), range(size)))
            return list(pool.map(function, groups))

    return run


@pytest.mark.parametrize(("size", "kind"), [(1, "threads"), (2, "threads"), (5, "threads"), (3, "gloo")])
def test_exchanges(size, kind, monkeypatch, request):
    run = request.getfixturevalue("on_gloo") if kind == "gloo" else on_workers
    monkeypatch.setattr(group_module, "CHUNK_BYTES", 64)
    rng = np.random.default_rng(size)
    numbers = rng.integers(0, 100, (size, 9, 3))
    targets = rng.integers(0, size, (size, 9))

    def work(group):
        rank = group.rank
        assert group.all_to_all([(rank, other) for other in range(size)]) == [(other, rank) for other in range(size)]
        assert group.all_gather(None if rank else "a") == ["a"] + [None] * (size - 1)
        assert group.broadcast(rank, root=size - 1) == size - 1
        assert group.gather(rank) == ([] if rank else list(range(size)))
        np.testing.assert_array_equal(group.all_reduce(numbers[rank].copy()), numbers.sum(0))
        np.testing.assert_array_equal(group.all_reduce(numbers[rank].copy(), np.minimum), numbers.min(0))
        np.testing.assert_array_equal(group.shuffle(targets[rank], numbers[rank])[0], numbers[targets == rank])
        assert [group.sum(chunk) for chunk in group.in_step([1] * rank, 0)] == list(range(size - 1, 0, -1))
        return group.bytes_sent

    assert all(bool(sent) == (size > 1) for sent in run(size, work))


def test_the_earliest_bad_input_stops_all_workers():
    def work(group):
        with group.together():
            if group.rank in (1, 2):
                raise InputError(f"The rows of worker {group.rank}")
            group.all_gather(np.arange(3))

    with pytest.raises(InputError, match="worker 1"):
        on_workers(4, work)


def test_bad_input_in_a_late_chunk_of_an_early_worker_comes_first():
    def chunks(rank):
        yield from range([2, 5, 0][rank])
        if rank:
            raise InputError(f"The rows of worker {rank}")

    with pytest.raises(InputError, match="worker 1"):
        on_workers(3, lambda group: [group.sum(chunk) for chunk in group.in_step(chunks(group.rank), 0)])


def test_workers_that_are_out_of_step_do_not_mistake_each_others_bytes():
    with pytest.raises(AssertionError, match="another does not"):
        on_workers(2, lambda group: group.barrier() if group.rank else group.all_gather(1))
