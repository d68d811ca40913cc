"""The stages of a batch, in the order in which they run. Each takes a `MiniBatch`, and returns it with more filled.

`targets/pipelines.py` lists those that a target needs. The stages that deal with time are in `time_stages.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
import torch

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.partition.store.manifest import Manifest
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Query
from graphshard.server.rpc.bulk import Sums
from graphshard.trainer.features.ahead import RowsAhead, sum_jointly
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.loaders.mini_batch import MiniBatch
from graphshard.trainer.loaders.remote_sums import gives_same_bits, split_off_sums
from graphshard.trainer.loaders.stored_hop import Hidden
from graphshard.trainer.loaders.subgraph import Summed
from graphshard.trainer.sampling.neighbourhood import Excluded, Neighbourhood, distinct
from graphshard.trainer.sampling.sampler import Sampler, SampleRequest
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.sampling.seed_order import SeedOrder


class PairSampler(Protocol):
    def pairs(self, edges: SeedBatch, step_edges: SeedBatch, state: int) -> np.ndarray:
        """Node IDs of shape (2, edges, 1 + negatives). See `NegativeSampler.pairs`."""


def add_step_edges(batch: MiniBatch, order: SeedOrder) -> MiniBatch:
    """Name the seed edges that exclusion and in-batch negatives draw on.

    Global shuffling promises the same samples on any cluster shape, so there they are the edges of all ranks.
    """
    if order.shuffle == "local":
        return replace(batch, step_edges=batch.seeds)
    return replace(batch, step_edges=order.seeds(batch.step.after.epoch, batch.step.all_runs()))


def add_negatives(batch: MiniBatch, sampler: PairSampler) -> MiniBatch:
    """Draw negative pairs for each seed edge, and add their ends to the nodes whose outputs are needed."""
    state = stream(Purpose.NEGATIVES, *batch.random_key)
    return replace(batch, nodes=sampler.pairs(batch.seeds, batch.step_edges, state))


def exclude_step_edges(batch: MiniBatch, manifest: Manifest) -> MiniBatch:
    """Keep the step's own edges out of its sample, or the model would see what it is asked to predict."""
    edges = batch.step_edges
    return replace(batch, excluded=Excluded(manifest, edges.types, edges.src, edges.dst))


def find_roots(batch: MiniBatch, num_nodes: int) -> MiniBatch:
    """Take each needed node once as a root of the sample."""
    roots, output_rows = distinct(batch.nodes, num_nodes)
    return replace(batch, roots=roots, output_rows=output_rows)


def find_members(batch: MiniBatch, client: GraphClient) -> MiniBatch:
    """For small graphs: take all nodes of each seed graph as roots. The model gives one output for each graph."""
    members = client.sample(batch.seeds.ids, Query(members=True))
    graphs = np.arange(len(batch.seeds))
    graph_of_root = np.repeat(graphs, members.counts)
    return replace(batch, roots=members.src, graph_of_root=graph_of_root, output_rows=graphs[:, None])


def sample_neighbours(batch: MiniBatch, sampler: Sampler) -> MiniBatch:
    """Sample the roots' neighbourhood, hop by hop."""
    request = SampleRequest(batch.roots, batch.random_key, batch.excluded, batch.root_times, batch.round)
    return replace(batch, sample=sampler.sample(request))


def gains_from_remote_sums(assembler: Assembler) -> bool:
    """Whether other hosts have features that they could sum for this model, with no change to any bit."""
    needs = assembler.needs
    table = assembler.stored_features.get(0)
    if table is None or not needs.takes_sums or needs.normalize_features or assembler.stored_hop:
        return False
    if (assembler.features.client.remote_owners < 0).all():
        return False
    return gives_same_bits(needs.source_scale, table.row_shape[0], needs.dtype, assembler.mover.device)


def choose_remote_sums(batch: MiniBatch, assembler: Assembler) -> MiniBatch:
    """Take the edges out of the outermost hop whose sources another host had better sum than send."""
    features = assembler.features
    table = assembler.stored_features[0]
    least_spared = assembler.needs.dtype.itemsize // table.dtype.itemsize + 1  # rows that outweigh one sum
    sample, sums = split_off_sums(batch.sample, features.client, least_spared, partial(features.is_near, table))
    if batch.round is None:
        return replace(batch, sample=sample, remote_sums=sums)
    runs = Sums(sums.counts, _source_weights(sums.src, assembler))
    rows = sum_jointly(features.client, batch.round, table, sums.src, runs)
    return replace(batch, sample=sample, remote_sums=sums, summed_rows=rows)


def hold_rows(batch: MiniBatch, ahead: RowsAhead) -> MiniBatch:
    """Fetch the remote rows of all the round's steps now, unless they are too many."""
    if batch.round is None:
        return batch
    with batch.cost.timing("fetch"):
        return replace(batch, held_rows=ahead.hold(batch.sample.nodes, batch.round))


def announce_rows(batch: MiniBatch, features: FeatureStack) -> MiniBatch:
    """Tell the cache which rows this step will want, so that it keeps them until then."""
    if batch.held_rows:
        return batch
    step = batch.step.after.step
    return replace(batch, cache_step=step, cache_releases=features.announce(batch.sample.nodes, step))


def fetch_rows(batch: MiniBatch, assembler: Assembler) -> MiniBatch:
    """Fetch the sample's features and degrees, and move them to the device with its edges."""
    for release in batch.cache_releases:
        release()
    hidden = Hidden(batch.excluded, batch.step_edges.nodes.ravel()) if batch.excluded else None
    subgraph = assembler.subgraph(batch.sample, batch.cost, step=batch.cache_step, hidden=hidden)
    batch.cost.input_nodes += len(subgraph.nodes)
    return replace(batch, subgraph=subgraph)


def fetch_remote_sums(batch: MiniBatch, assembler: Assembler) -> MiniBatch:
    """Fetch the sums that `choose_remote_sums` left to other hosts, and add them to the outermost block."""
    sums = batch.remote_sums
    rows = batch.summed_rows
    if rows is None:
        with batch.cost.timing("fetch"):
            runs = Sums(sums.counts, _source_weights(sums.src, assembler))
            rows = assembler.features.client.sums(assembler.stored_features[0], sums.src, runs)
    batch.cost.rows["remote"] += len(rows)
    with batch.cost.timing("copy", assembler.mover.device):
        columns = (sums.dst, sums.counts, rows, sums.rest, sums.order, sums.indptr)
        summed = Summed(*map(assembler.mover.move, columns))
    outermost, *inner = batch.subgraph.blocks
    subgraph = replace(batch.subgraph, blocks=[replace(outermost, summed=summed), *inner])
    return replace(batch, subgraph=subgraph)


def _source_weights(sources: np.ndarray, assembler: Assembler) -> np.ndarray:
    """The weight of each source in its sum. Empty if the first layer takes plain sums."""
    needs = assembler.needs
    if needs.source_scale is None:
        return torch.empty(0, dtype=needs.dtype).numpy()
    degrees = assembler.degrees[-1].of(Neighbourhood(sources, []), slice(None))
    out_degrees = torch.from_numpy(degrees).to(needs.dtype)[:, 1]
    return needs.source_scale(out_degrees).contiguous().numpy()


def make_batch(batch: MiniBatch, assembler: Assembler, make: Callable[[MiniBatch, Assembler], Batch]) -> MiniBatch:
    """Have the target join the subgraph and the seeds' labels into the `Batch` that a model takes."""
    with batch.cost.timing("fetch"):
        return replace(batch, batch=make(batch, assembler))


def move_positions(batch: MiniBatch, assembler: Assembler) -> MiniBatch:
    """Move each needed node's output row to the device, where evaluation picks the outputs by it."""
    return replace(batch, positions=assembler.mover.move(batch.output_rows))
