"""`job.ids`, and the RPC behind it."""

import numpy as np
import pytest

import graphshard as gs
from graphshard.server.rpc import graph_pb2, wire
from tests.support import read_back, served


@pytest.mark.gpu
def test_seeds_and_inputs(plain):
    with gs.connect(plain.parts(4)) as job:
        batch = next(iter(gs.NodeLoader(job, fanout=[3], batch_size=9)))
        assert job.ids(batch).to_pylist() == [f"n{row}" for row in batch.index.tolist()]
        assert job.ids(batch, "inputs").to_pylist() == [f"n{round(1000 * x)}" for x in batch.x[:, 0].tolist()]
        with pytest.raises(gs.InputError, match="must be 'seeds' or 'inputs', not 'src'"):
            job.ids(batch, "src")


def test_the_ends_of_edges_and_nodes_by_type(typed):
    with gs.connect(typed.parts(2, edge_split="0.8,0.1,0.1")) as job:
        batch = next(iter(gs.LinkLoader(job, fanout=[2], batch_size=9, edge_types="writes")))
        rows = batch.index.numpy()
        assert job.ids(batch, "src").to_pylist() == [f"a{author}" for author in typed.author[rows]]
        assert job.ids(batch, "dst").to_pylist() == typed.paper[rows].tolist()
        papers = job.ids(batch, "inputs", "paper").to_numpy()
        np.testing.assert_array_equal(typed.x[papers], batch.features["paper"])
        assert [int(own) for own in job.ids(batch, "inputs").to_pylist() if own.isdecimal()] == papers.tolist()


def test_small_graphs(molecules):
    with gs.connect(molecules.parts(2)) as job:
        batch = next(iter(gs.GraphLoader(job, batch_size=5)))
        assert job.ids(batch).to_pylist() == [f"m{row}" for row in batch.index.tolist()]


def test_other_hosts_give_their_ids(typed, tmp_path):
    parts = typed.parts(4)
    stored = sorted(read_back(parts).nodes, key=lambda node: node.part)  # by key within a part, as they are stored
    with served(parts, 3, tmp_path, message_bytes=8192) as cluster:
        for index, name in enumerate(("paper", "author")):
            nodes = np.random.default_rng(0).choice([at for at, node in enumerate(stored) if node.type == name], 70)
            assert cluster.client.user_ids(index, nodes).to_pylist() == [stored[at].id for at in nodes]
        last = wire.pack_ids(np.array([len(stored) - 1]), np.dtype(np.int64))
        with pytest.raises(gs.ClusterError, match="all of type 9"):
            cluster.client._peers[-1].call("UserIds", graph_pb2.UserIdsRequest(node_type=9, nodes=last))
