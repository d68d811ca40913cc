"""Looking ahead and summing remotely move fewer bytes, and change no bit."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from graphshard.server.rpc.peer import Endpoint
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders import stages
from graphshard.trainer.loaders.remote_sums import split_off_sums
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.neighbourhood import Hop, Neighbourhood
from graphshard.trainer.tasks.factory import make_task
from tests.support import cut, served


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    from graphshard.partition.synthetic import write_graph

    folder = tmp_path_factory.mktemp("communities")
    source = write_graph(folder / "graph", 3000, width=40, train_share=0.1)
    return {dtype: cut(source, folder / dtype, 2, feature_dtype=dtype) for dtype in ("float32", "float16", "int8")}


def epochs(parts, scratch, cache="0", count=1, change=lambda pipeline: pipeline, in_rounds=False, **settings):
    """One trainer that holds part 0 takes every seed. Returns each seed's loss, and the bytes received meanwhile."""
    with served(parts, 2, scratch) as hosts:
        client, everything = hosts.client, (Endpoint("h0", "", (0, 1)),)
        placement = Placement(parts, scratch, f"job{len(list(scratch.iterdir()))}", "", everything, cache=cache)
        config = TrainConfig(**{"fanout": [4, 4], **settings}, hidden=8, dropout=0, batch_size=20)
        features = FeatureStack(client, placement, torch.device("cpu"))
        task = make_task(plan_run(config, client.manifest), features, Scratch(client, Ranks(placement)))
        loader = task.loader()
        loader._pipeline = replace(change(loader._pipeline), may_share_calls=in_rounds)
        before = client.bytes_received
        found = [task.network(batch, batch.features) for _ in range(count) for batch in loader]
        return torch.cat(found), client.bytes_received - before


def without(sampling_stage, *fetching_stages):
    def change(pipeline):
        kept = [stage for stage in pipeline.stages if stage.func not in (sampling_stage, *fetching_stages)]
        assert len(kept) == len(pipeline.stages) - 1 - len(fetching_stages)
        return replace(pipeline, stages=kept, first_fetch=pipeline.first_fetch - 1)

    return change


@pytest.mark.parametrize(
    ("model", "precision", "stored"),
    [(model, "float32", "float32") for model in ("sage", "gcn", "gin", "cheb")]
    + [("sage", "float32", "float16"), ("gin", "float64", "float32")],
)
def test_remote_sums_give_the_same_bits(graph, tmp_path, model, precision, stored):
    summed, fewer = epochs(graph[stored], tmp_path, model=model, precision=precision)
    no_sums = without(stages.choose_remote_sums, stages.fetch_remote_sums)
    plain, more = epochs(graph[stored], tmp_path, model=model, precision=precision, change=no_sums)
    assert torch.equal(summed, plain) and fewer < 0.95 * more


@pytest.mark.parametrize(("model", "stored"), [("gcn", "float32"), ("sage", "int8")])
def test_sums_that_a_round_shares_give_the_same_bits(graph, tmp_path, model, stored):
    summed, _ = epochs(graph[stored], tmp_path, model=model, fanout=[2, 12], in_rounds=True)
    no_sums = without(stages.choose_remote_sums, stages.fetch_remote_sums)
    assert torch.equal(summed, epochs(graph[stored], tmp_path, model=model, fanout=[2, 12], change=no_sums)[0])


@pytest.mark.parametrize("settings", [{"model": "gat"}, {"normalize_features": True}])
def test_a_model_that_needs_each_row_gets_them(graph, tmp_path, settings):
    assert epochs(graph["float32"], tmp_path, **settings, change=takes_no_sums)[0].isfinite().all()


def takes_no_sums(pipeline):
    assert stages.choose_remote_sums not in [stage.func for stage in pipeline.stages]
    return pipeline


def test_looking_ahead_hits_more_than_popularity(graph, tmp_path):
    runs = [
        epochs(graph["float32"], tmp_path, cache, 2, change, model="gat")
        for cache, change in [("30%", takes_no_sums), ("30%", without(stages.announce_rows)), ("0", takes_no_sums)]
    ]
    assert all(torch.equal(found, runs[0][0]) for found, _ in runs)
    assert np.all(np.diff(np.log([received for _, received in runs])) > 0.1)


def test_no_self_loop_is_summed_remotely(graph, tmp_path):
    """Layers treat a self loop apart, so a remote root's sum must end before its own."""
    with served(graph["float32"], 2, tmp_path) as hosts:
        nodes = hosts.manifest.part_starts[1] + np.arange(5)
        nothing = np.empty(0, np.int64)
        hop = Hop(np.array([0, 5]), np.array([1, 2, 3, 0, 4]), 5, nothing, nothing, nothing)
        rest, sums = split_off_sums(Neighbourhood(nodes, [hop]), hosts.client, 2, lambda ids: ids < 0)
    assert sums.src.tolist() == nodes[1:4].tolist()
    assert rest.nodes[rest.hops[0].src].tolist() == nodes[[0, 4]].tolist()
