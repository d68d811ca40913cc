"""Steps and trainers that share their calls make fewer, and get the batches that they would get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from graphshard import ClusterError
from graphshard.server.client import GraphClient
from graphshard.server.kernels.members import index_members, positions_in
from graphshard.server.kernels.sampling import ALL, UNTIMED, Query
from graphshard.server.rpc.peer import Endpoint, Peer
from graphshard.server.rpc.remote import RemoteParts
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features import ahead
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.loader import Loader
from graphshard.trainer.runtime import rounds
from graphshard.trainer.runtime.host_calls import Call, HostCalls
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.runtime.rounds import Round
from graphshard.trainer.sampling.seed_order import SeedOrder
from graphshard.trainer.tasks.factory import make_task
from tests.support import served

JOBS = (f"job{number}" for number in count())


@pytest.fixture(scope="module")
def hosts(plain, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    with served(plain.parts(4), 4, scratch) as hosts:
        hosts.placement = Placement(plain.parts(4), scratch, "", "", (Endpoint("h0", "", (0, 1, 2, 3)),))
        yield hosts


def new_client(hosts, **options):
    peers = [Peer(endpoint, hosts.credentials, hosts.manifest.fingerprint, 30) for endpoint in hosts.endpoints]
    return GraphClient(hosts.client.local, peers, **options)


def new_loader(hosts, in_rounds=True, cache="0", model="gcn", **of_trainer):
    """A loader of the host that has part 0, which takes every seed, and its client."""
    client = new_client(hosts)
    placement = replace(hosts.placement, job=next(JOBS), cache=cache)
    features = FeatureStack(client, placement, torch.device("cpu"))
    config = TrainConfig(model=model, fanout=[3, 3], hidden=8, batch_size=8, shuffle="global")
    task = make_task(plan_run(config, client.manifest), features, Scratch(client, Ranks(placement)))
    loader = task.loader()
    pipeline = replace(loader._pipeline, may_share_calls=in_rounds)
    features.placement = replace(placement, **of_trainer)
    order = SeedOrder(loader._order._source, features.placement, "global", 0)
    return Loader(order, pipeline, features, 8), client


def contents(batches):
    found = []
    for batch in batches:
        subgraph = batch._subgraph
        edges = [column for block in subgraph.blocks for column in (block.indptr, block.src, block.degree)]
        found.append([subgraph.nodes.tolist(), batch.x.tolist(), *(column.tolist() for column in edges)])
    return found


def epochs(loader, client, number=2):
    """The batches, and the calls and bytes that they took."""
    before = np.array([client.calls, client.bytes_received])
    found = [contents(loader) for _ in range(number)]
    client.close()
    return found, np.array([client.calls, client.bytes_received]) - before


@given(st.lists(st.integers(0, 239), max_size=60), st.sampled_from([2, ALL]), st.integers(0, 99))
def test_one_sample_of_several_steps_is_each_steps_own(hosts, nodes, fanout, seed):
    client = new_client(hosts, message_bytes=256)  # so that replies come in pages
    nodes = np.array(nodes, np.int64)
    steps = np.random.default_rng(seed).integers(0, 3, len(nodes), np.uint8)
    query = Query((fanout,), details=True, states=(5, 6, 7))
    joint = client.sample_steps(nodes, query, UNTIMED, steps).split(np.arange(len(nodes) + 1))
    for node, step, edges in zip(nodes, steps, joint, strict=True):
        alone = hosts.client.sample(np.array([node]), Query((fanout,), state=5 + int(step), details=True))
        assert edges.columns[2].tolist() == alone.columns[2].tolist()
    client.close()


def test_a_step_without_a_state_is_refused(hosts):
    with pytest.raises(ClusterError, match="each node needs the number of one"):
        hosts.client.sample_steps(np.array([239]), Query(states=(1, 2)), UNTIMED, np.uint8([2]))


@given(st.sets(st.integers(0, 70) | st.integers(0, 2**40)), st.lists(st.integers(0, 70) | st.integers(0, 2**41)))
def test_members_are_found(members, others):
    ids = sorted(members)
    positions = positions_in(index_members(np.array(ids, np.int64)), np.array([*ids, *others], np.int64))
    assert positions.tolist() == [ids.index(each) if each in members else -1 for each in (*ids, *others)]


@pytest.mark.parametrize("cache", ["0", "50%"])
def test_rounds_give_the_same_batches_for_fewer_calls_and_bytes(hosts, cache):
    alone, (calls, received) = epochs(*new_loader(hosts, False, cache, "gat"))
    joint, (fewer_calls, fewer_bytes) = epochs(*new_loader(hosts, True, cache, "gat"))
    assert joint == alone
    assert fewer_calls < 0.6 * calls and fewer_bytes < 0.8 * received


def test_long_rounds_give_the_same_batches_for_still_fewer_calls(hosts, monkeypatch):
    short, (calls, _) = epochs(*new_loader(hosts, model="gat"), 4)
    monkeypatch.setattr(rounds, "_MANY_HOSTS", 3)
    long, (fewer_calls, _) = epochs(*new_loader(hosts, model="gat"), 4)
    assert long == short and fewer_calls < 0.85 * calls  # labels and degrees still come step by step


def test_rows_that_are_too_many_to_hold_come_step_by_step(hosts, monkeypatch):
    held, (_, fewer_bytes) = epochs(*new_loader(hosts, model="gat"))
    monkeypatch.setattr(ahead, "_MOST_BYTES_PER_STEP", 25)
    by_step, (_, received) = epochs(*new_loader(hosts, model="gat"))
    assert by_step == held and fewer_bytes < 0.8 * received


def test_a_loader_resumes_within_a_round_and_after_a_failed_call(hosts, monkeypatch):
    (expected,), _ = epochs(*new_loader(hosts, False, model="gat"), 1)
    first, first_client = new_loader(hosts, model="gat")
    batches = iter(first)
    found = contents(islice(batches, 2))
    second, client = new_loader(hosts, model="gat")
    second.load_state_dict(first.state_dict())
    first_client.close()

    def lost(*call):
        raise ClusterError("lost")

    with monkeypatch.context() as patch, pytest.raises(ClusterError, match="lost"):
        for batch in second:
            found += contents([batch])
            patch.setattr(RemoteParts, "sample", lost)
    assert len(found) < len(expected)
    assert found + contents(second) == expected
    client.close()


def test_a_hosts_trainers_share_their_calls(hosts):
    def side_by_side(in_rounds, jobs):
        loaders = []
        for rank, job in enumerate(jobs):
            (hosts.placement.scratch / job).mkdir(exist_ok=True)
            loader, client = new_loader(hosts, in_rounds, model="gat", job=job, trainers_per_host=3, local_rank=rank)
            loader._host_calls = HostCalls(loader._placement, linger=60 if len(set(jobs)) == 1 else 0)
            loaders.append((loader, client))
        with ThreadPoolExecutor(3) as pool:
            found, costs = zip(*pool.map(lambda pair: epochs(*pair, 3), loaders), strict=True)
        return found, sum(costs)

    alone, _ = side_by_side(False, ["a", "b", "c"])
    apart, (calls, received) = side_by_side(True, ["d", "e", "f"])
    shared, (fewer_calls, fewer_bytes) = side_by_side(True, ["g", "g", "g"])
    assert shared == apart == alone
    assert fewer_calls < 0.85 * calls and fewer_bytes < 0.95 * received


@pytest.fixture
def pair(hosts, tmp_path):
    """Two trainers' ends. The scratch folder's path is too long for a socket."""
    folder = tmp_path / ("long" * 40)
    (folder / "job").mkdir(parents=True)
    placement = replace(hosts.placement, scratch=folder, job="job", trainers_per_host=2)
    return lambda linger, **changes: [
        HostCalls(replace(placement, local_rank=rank, **changes), linger) for rank in range(2)
    ]


def total(requests):
    return [sum(values for (values,) in requests)]


@pytest.mark.parametrize("leader", ["answers", "fails", "hangs"])
def test_a_trainer_gets_an_answer_whatever_its_leader_does(pair, leader):
    first, second = pair(60, timeout=0.2 if leader == "hangs" else 60)
    may_go = threading.Event()

    def lead(requests):
        if leader == "fails":
            raise ClusterError("lost")
        assert leader != "hangs" or may_go.wait(60)
        return total(requests)

    with ThreadPoolExecutor(1) as pool:
        leading = pool.submit(first.share, Call("sum", 0, ""), [np.array([1])], lead)
        (reply,), position = second.share(Call("sum", 0, ""), [np.array([10])], total)
        may_go.set()
        assert (reply.tolist(), position) == (([11], 1) if leader == "answers" else ([10], 0))
        assert isinstance(leading.exception(), ClusterError) == (leader == "fails")


def test_a_trainer_that_is_left_alone_waits_ever_more_seldom(pair, monkeypatch):
    trainer, _ = pair(0)
    tried = []
    note = trainer._note
    monkeypatch.setattr(trainer, "_note", lambda call, is_met: (tried.append(call.round), note(call, is_met)))
    for number in range(1, 40):
        assert trainer.share(Call("sum", number, ""), [np.array([number])], total)[0][0].tolist() == [number]
    assert tried == [1, 2, 4, 8, 16, 32]


def test_the_steps_of_a_round_fail_with_the_cause(hosts):
    in_round = Round(0, 2, HostCalls(hosts.placement), 60)
    results = in_round.start([lambda: in_round.together(1, list), lambda: 1 / 0])
    assert [type(result.exception(60)) for result in results] == [ZeroDivisionError] * 2
