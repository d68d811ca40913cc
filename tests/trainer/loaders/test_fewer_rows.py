"""Looking ahead and summing remotely move fewer bytes, and change no bit."""

import numpy as np
import pytest
import torch

from graphshard.server.rpc.peer import Endpoint
from graphshard.trainer.config.choices import resolve
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.tasks.node import NodeTask
from tests.support import cut, served


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    from graphshard.partition.synthetic import write_graph

    folder = tmp_path_factory.mktemp("communities")
    source = write_graph(folder / "graph", 3000, width=40, train_share=0.1)
    return {dtype: cut(source, folder / dtype, 2, feature_dtype=dtype) for dtype in ("float32", "float16")}


def epochs(parts, scratch, cache="0", count=1, change=lambda maker: None, **settings):
    """One trainer that holds part 0 takes every seed. Returns each seed's loss, and the bytes received meanwhile."""
    with served(parts, 2, scratch) as hosts:
        client, everything = hosts.client, (Endpoint("h0", "", (0, 1)),)
        placement = Placement(parts, scratch, f"job{len(list(scratch.iterdir()))}", "", everything, cache=cache)
        config = TrainConfig(fanout=[4, 4], hidden=8, dropout=0, batch_size=20, **settings)
        features = FeatureStack(client, placement, torch.device("cpu"))
        task = NodeTask(features, Scratch(client, Ranks(placement)), resolve(config, client.manifest), client.manifest)
        change((loader := task.loader())._maker)
        before = client.bytes_received
        found = [task.network(batch, batch.features) for _ in range(count) for batch in loader]
        return torch.cat(found), client.bytes_received - before


def without(name):
    return lambda maker: setattr(maker, name, False)


@pytest.mark.parametrize(
    ("model", "precision", "stored"),
    [(model, "float32", "float32") for model in ("sage", "gcn", "gin", "cheb")]
    + [("sage", "float32", "float16"), ("gin", "float64", "float32")],
)
def test_remote_sums_give_the_same_bits(graph, tmp_path, model, precision, stored):
    summed, fewer = epochs(graph[stored], tmp_path, model=model, precision=precision)
    plain, more = epochs(graph[stored], tmp_path, model=model, precision=precision, change=without("_folds"))
    assert torch.equal(summed, plain) and fewer < 0.95 * more


@pytest.mark.parametrize("settings", [{"model": "gat"}, {"normalize_features": True}])
def test_a_model_that_needs_each_row_gets_them(graph, tmp_path, settings):
    assert epochs(graph["float32"], tmp_path, **settings, change=takes_no_sums)[0].isfinite().all()


def takes_no_sums(maker):
    assert not maker._folds


def test_looking_ahead_hits_more_than_popularity(graph, tmp_path):
    runs = [
        epochs(graph["float32"], tmp_path, cache, 2, change, model="gat")
        for cache, change in [("30%", takes_no_sums), ("30%", without("announces")), ("0", takes_no_sums)]
    ]
    assert all(torch.equal(found, runs[0][0]) for found, _ in runs)
    assert np.all(np.diff(np.log([received for _, received in runs])) > 0.1)
