"""A client that holds no part: it finds IDs and reads histories through the servers alone."""

import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from graphshard import ClusterError, InputError
from graphshard.partition.store.manifest import View
from graphshard.server.kernels.history import COUNT, STATISTICS, HistoryQuery, Periods
from graphshard.server.kernels.timelines import Column, TimelineSpec
from graphshard.server.served import service
from graphshard.server.served.graph import open_served
from graphshard.server.tables import features_table
from tests.server.served.hosts import served_here
from tests.support import cut_files, table

NODES = 40
FIRST_ID = 2**63  # past int64
RANDOM = np.random.default_rng(0)
SRC, DST = RANDOM.integers(NODES, size=(2, 300))
TIMES = RANDOM.integers(100, size=300)
AMOUNTS = RANDOM.integers(50, size=300)
SPEC = TimelineSpec((0,), View.ALL, False, 1, edge_columns=(Column(0),), source_columns=(Column(0),))


def user_ids(rows):
    return [FIRST_ID + int(row) for row in rows]


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A node's one feature is its row."""
    files = {
        "n.csv": table("id,row", user_ids(range(NODES)), range(NODES)),
        "e.csv": table("src,dst,time,amount", user_ids(SRC), user_ids(DST), TIMES, AMOUNTS),
        "graph.yaml": "nodes: {n: {file: n.csv, features: [row]}}\n"
        "edges: {e: {file: e.csv, time: time, features: [amount]}}\n",
    }
    return cut_files(tmp_path_factory.mktemp("served"), files, 5)


@pytest.fixture(scope="module")
def graph(parts):
    with served_here(parts, 3, parts.parent / "hosts", tls=True) as file, closing(open_served(file, 30)) as graph:
        yield graph


def assert_history_is_right(graph, spec):
    nodes = graph.find(0, pa.array(user_ids(range(NODES)), pa.uint64()))
    query = HistoryQuery("local", 0, (spec.name,), (spec.columns,), Periods((), ()))
    figures = graph.history(nodes, np.full(NODES, 90), query)
    events = [(node == DST) & (TIMES < 90) for node in range(NODES)]
    assert figures[:, COUNT].tolist() == [own.sum() for own in events]
    np.testing.assert_allclose(figures[:, STATISTICS:], [[AMOUNTS[own].mean(), SRC[own].mean()] for own in events])


def test_ids_are_found_on_any_host_as_integers_or_text(graph):
    assert not graph.local.parts
    ids = [*user_ids([7, 39, 7, 0]), FIRST_ID + NODES, None, 3]
    nodes = graph.find(0, pa.array(ids, pa.uint64()))
    assert nodes[4:].tolist() == [-1, -1, -1]
    assert graph.fetch(features_table(graph.manifest, 0), nodes[:4])[:, 0].tolist() == [7, 39, 7, 0]
    assert graph.find(0, pa.array([str(ids[1]), "nobody", ""])).tolist() == [nodes[1], -1, -1]
    assert graph.find(0, pa.array([], pa.int64())).tolist() == []


def test_more_ids_than_fit_a_request_are_found(graph):
    ids = pa.array([*["x" * 2**20] * 20, str(FIRST_ID + 5)])
    *unknown, known = graph.find(0, ids)
    assert set(unknown) == {-1}
    assert graph.user_ids(0, np.array([known])).to_pylist() == [str(FIRST_ID + 5)]


def test_a_timeline_has_the_columns_of_other_hosts_nodes(graph):
    graph.prepare_timelines("local", [(0, SPEC), (0, replace(SPEC, edge_types=()))])
    assert_history_is_right(graph, SPEC)


def test_a_client_waits_for_a_long_build_and_later_servers_reuse_it(parts, tmp_path, monkeypatch):
    may_write = threading.Event()
    write_timeline = service.write_timeline
    answer = service.ScoringService.write_timelines
    replies = []

    def held(*arguments):
        assert may_write.wait(60)
        write_timeline(*arguments)

    def counted(self, request):
        replies.append(answer(self, request))
        if len(replies) == 6:
            may_write.set()
        return replies[-1]

    monkeypatch.setattr(service, "write_timeline", held)
    monkeypatch.setattr(service.ScoringService, "write_timelines", counted)
    for _ in range(2):
        with served_here(parts, 2, tmp_path) as file, closing(open_served(file, 30)) as graph:
            graph.prepare_timelines("local", [(0, SPEC)])
            assert_history_is_right(graph, SPEC)
        monkeypatch.setattr(service, "write_timeline", None)
    assert set(replies[:6]) == {service._NOT_DONE}


@pytest.mark.parametrize(
    ("job", "change", "cause"),
    [
        ("../up", {}, "not allowed"),
        ("local", {"edge_types": (1,)}, "edge types"),
        ("local", {"day": 0}, "in range"),
        ("local", {"weighted": True}, "no edge weights"),
        ("local", {"source_columns": (Column(1),)}, "column that its table lacks"),
    ],
)
def test_a_timeline_that_does_not_fit_is_refused(graph, job, change, cause):
    with pytest.raises(ClusterError, match=cause):
        graph.prepare_timelines(job, [(0, replace(SPEC, **change))])


def test_servers_that_are_gone_are_named(parts, tmp_path):
    with served_here(parts, 2, tmp_path) as file:
        pass
    with pytest.raises(ClusterError, match=r"host h0 .* did not answer within 0\.2 seconds"):
        open_served(file, 0.2)
    file.write_text("{}")
    with pytest.raises(InputError, match="while `serve --out` runs"):
        open_served(file, 0.2)
