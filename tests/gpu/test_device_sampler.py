import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.common.compiled import hashing
from graphshard.partition.store.manifest import View
from graphshard.server.kernels.sampling import ALL, Query
from graphshard.trainer.sampling.device_sampler import DeviceSampler, mix
from graphshard.trainer.sampling.neighbourhood import Excluded
from graphshard.trainer.sampling.sampler import NeighbourSampler, SampleRequest
from tests.support import served, train_here

pytestmark = pytest.mark.gpu


@given(st.integers(0, 2**63 - 1), st.lists(st.integers(0, 2**63 - 2), min_size=1, max_size=5))
def test_mix_has_the_hosts_bits(state, values):
    assert mix(state, torch.tensor(values, device="cuda")).tolist() == [hashing.mix(state, v) for v in values]


@pytest.mark.parametrize("hosts", [1, 3, 5])
@pytest.mark.parametrize("graph", ["plain", "typed"])
def test_it_draws_what_the_host_does(request, graph, hosts):
    """`plain` has a hub of 90 edges, self loops and repeats; `typed` has six edge types, one of them empty."""
    parts = request.getfixturevalue(graph).parts(4, edge_split="0.8,0.1,0.1")
    with tempfile.TemporaryDirectory() as scratch, served(parts, hosts, Path(scratch)) as cluster:
        client, manifest = cluster.client, cluster.manifest
        count, types = st.sampled_from([1, 2, 3, 10, 64, 0, ALL]), len(manifest.edge_types)
        fanouts = st.lists(st.tuples(count) | st.tuples(*[count] * types), min_size=1, max_size=3)
        hub = int(client.sample(np.arange(manifest.num_nodes), Query()).counts.argmax())

        @settings(max_examples=20)
        @given(fanouts, st.sampled_from(View), st.sampled_from(["", "details", "excludes"]), st.integers(0, 2**31))
        def check(fanouts, view, mode, seed):
            random, excluded = np.random.default_rng(seed), None
            seeds = random.permutation(np.union1d(random.choice(manifest.num_nodes, seed % 30), [hub]))
            if mode == "excludes":
                edges = client.sample(seeds, Query(details=True))
                columns = edges.columns[1], edges.src, np.repeat(seeds, edges.counts)
                excluded = Excluded(manifest, *(column[::3].copy() for column in columns))
            queries = [Query(fanout, view, details=bool(mode)) for fanout in fanouts]
            asked = SampleRequest(seeds, (seed, 7), excluded)
            with patch("graphshard.trainer.sampling.device_edges._EDGES_AT_ONCE", 150):
                ours = DeviceSampler(client, queries, torch.device("cuda", 0)).sample(asked)
            expected = NeighbourSampler(client, queries).sample(asked)
            assert ours.nodes.tolist() == expected.nodes.tolist()
            for hop, theirs in zip(ours.hops, expected.hops, strict=True):
                assert hop.src.is_cuda and hop.num_src == theirs.num_src
                for name in ("indptr", "src", "edge_type", "edge_id", "type_share"):
                    assert getattr(hop, name).tolist() == getattr(theirs, name).tolist(), name

        check()


@pytest.mark.parametrize("settings", [{"weighted": True}, {"fanout": [65]}, {"fanout": [{"cites": 65, "*": 1}]}])
def test_what_it_cannot_draw_is_refused(typed, tmp_path, settings):
    with pytest.raises(gs.InputError, match=r"--sample-on device supports neither .* Use --sample-on host"):
        train_here(typed.parts(2), tmp_path, sample_on="device", **settings)


def test_edges_that_do_not_fit_are_refused(plain, tmp_path):
    with (
        patch("graphshard.trainer.sampling.device_edges.free_memory_on", lambda device: 1000),
        pytest.raises(gs.InputError, match=r"edges, which --sample-on device .* Use --sample-on host"),
    ):
        train_here(plain.parts(2), tmp_path, sample_on="device")
