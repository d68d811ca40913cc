"""The cache gives the right rows whatever it is told, keeps those that are announced, and is shared."""

import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from graphshard import ClusterError
from graphshard.server.kernels.sampling import Query
from graphshard.server.rpc.remote import RemoteParts
from graphshard.server.sources import RowCounts
from graphshard.server.tables import features_table
from graphshard.trainer.features import popularity
from graphshard.trainer.features.cache import fixed
from graphshard.trainer.features.cache.bookkeeping import ALONE, SHARED
from graphshard.trainer.features.cache.changing import RowCache, fill, slot_bytes, write_cache
from graphshard.trainer.features.popularity import fill_cache
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.runtime.host_files import made_once
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.sampling.seed_batch import SeedBatch
from tests.support import served, wait_for

NODES = np.arange(240)


@pytest.fixture(scope="module")
def host(plain, tmp_path_factory):
    with served(plain.parts(4), 4, tmp_path_factory.mktemp("scratch")) as host:
        host.table, host.remote = features_table(host.manifest, 0), NODES[host.manifest.part_starts[1] :]
        host.x = host.client.fetch(host.table, NODES)

        def new_cache(slots, window=ALONE, trainers=1, timeout=60):
            write_cache(
                host.client, host.table, slots, host.remote[:slots], folder := tmp_path_factory.mktemp("c") / "0"
            )
            return [RowCache(folder, window, timeout) for _ in range(trainers)]

        host.new_cache = new_cache
        yield host


def fetched(host, cache, ids, step=-1):
    """How many of the rows crossed the network."""
    out, counts = np.empty_like(host.x[ids]), RowCounts()
    fill(host.client, cache, host.client.wanted(host.table, ids), out, counts, step)
    assert np.array_equal(out, host.x[ids]) and counts.total() == len(ids)
    return counts["remote"]


def test_it_starts_with_the_likeliest_remote_rows_within_its_budget(host, tmp_path):
    fill_cache(host.client, {0: host.table}, NODES[::-1].copy(), 2000, 1, tmp_path)
    cache, size = RowCache(tmp_path / "0", ALONE, 60), slot_bytes(host.table, host.manifest.id_dtype)
    assert sum(array.nbytes for array in (*cache.sets, cache.rows)) <= 2000 < size * (len(cache.rows) + 1)
    assert fetched(host, cache, NODES[-len(cache.rows) :]) == 0
    assert fetched(host, cache, NODES) == len(host.remote) - len(cache.rows)


@pytest.mark.parametrize("fast_from", [0, np.inf])
def test_on_a_fast_link_it_is_fixed(plain, tmp_path, monkeypatch, fast_from):
    monkeypatch.setattr(popularity, "PROBE_BYTES", 0)
    monkeypatch.setattr(fixed, "_FAST_BYTES_PER_SECOND", fast_from)
    (tmp_path / "job").mkdir()
    with served(plain.parts(4), 4, tmp_path) as host:
        host.table = features_table(host.manifest, 0)
        host.x = host.client.fetch(host.table, NODES)
        placement = Placement(plain.parts(4), tmp_path, "job", "", (), cache="100%")
        features = FeatureStack(host.client, placement, torch.device("cpu"))
        features.fill_caches(lambda most: SeedBatch.of_nodes(NODES[:20, None]), 5, [Query((3,))] * 2)
        assert bool(features.cache) == bool(fast_from)

        remote = NODES[host.manifest.part_starts[1] :]
        cached = features.is_cached(host.table, remote).sum()
        assert cached == host.manifest.part_starts[1] * 32 // slot_bytes(host.table, host.manifest.id_dtype)
        before = host.client.bytes_received
        assert fetched(host, features.cache.get(host.table.name), NODES) == len(remote) - cached
        assert host.client.bytes_received - before == 32 * (len(remote) - cached)


@given(st.integers(1, 170), st.sampled_from([ALONE, SHARED]), st.integers(0, 999))
def test_trainers_side_by_side_get_the_right_rows(host, slots, window, seed):
    def train(rank, cache):
        steps = np.random.default_rng([seed, rank]).integers(0, 240, (12, 50))
        announced = {}
        for step, ids in enumerate(steps):
            for later in set(range(step, min(step + window.steps + 1, 12))) - set(announced):
                announced[later] = cache.announce(steps[later], later)
            announced[step]()
            fetched(host, cache, ids, step)

    caches = host.new_cache(slots, window, 3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, range(3), caches))
    assert not caches[0].sets.pins.any() and not caches[0].sets.is_loading.any()
    assert fetched(host, caches[0], NODES) == len(host.remote) - caches[0].holds(host.remote).sum()


def test_it_keeps_what_is_wanted_soonest_and_then_what_is_popular(host):
    (cache,), soon, late, never = host.new_cache(20), *host.remote[30:75].reshape(3, 15)
    announced = [cache.announce(soon, 1), cache.announce(late, 3)]
    assert fetched(host, cache, np.concatenate([never, soon]), 0) == 30
    assert cache.holds(host.remote[:20]).tolist() == [True] * 5 + [False] * 15 and not cache.holds(never).any()
    fetched(host, cache, late, 0)
    assert cache.holds(soon).all() and cache.holds(late).sum() == 5
    del announced
    assert not cache.sets.demand.any()


@pytest.mark.parametrize("outcome", ["arrives", "fails", "hangs"])
def test_a_row_that_another_trainer_is_fetching(host, monkeypatch, outcome):
    """It crosses the network once. If it does not come, the second trainer fetches it itself."""
    (first, second), ids = host.new_cache(20, SHARED, 2, 0.2 if outcome == "hangs" else 60), host.remote[-5:]
    announced, is_fetching, may_go = second.announce(ids, 0), threading.Event(), threading.Event()
    fetch_remote = RemoteParts.fetch

    def held_up(*call):
        if not is_fetching.is_set():
            is_fetching.set()
            assert may_go.wait(60)
            if outcome == "fails":
                raise ClusterError("lost")
        fetch_remote(*call)

    monkeypatch.setattr(RemoteParts, "fetch", held_up)
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(fetched, host, first, ids, 0)
        assert is_fetching.wait(60)
        announced()
        waiting = pool.submit(fetched, host, second, ids, 0)
        waiting.result() if outcome == "hangs" else wait_for(lambda: first.sets.pins.max() == 2)
        may_go.set()
        assert waiting.result() == (0 if outcome == "arrives" else 5)
        assert isinstance(slow.exception(), ClusterError) == (outcome == "fails")


def test_the_wait_for_another_trainers_cache_has_a_deadline(tmp_path):
    with open(tmp_path / "cache.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ClusterError, match=r"did not fill the cache within 0\.2 seconds"):
            made_once(tmp_path / "cache", print, 0.2)
