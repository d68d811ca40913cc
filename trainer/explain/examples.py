"""Draws some of a run's training seeds. Their neighbourhoods show what is typical."""

from typing import TYPE_CHECKING

import numpy as np

from graphshard.common.compiled.hashing import shuffled_range
from graphshard.partition.store.manifest import ALWAYS, Split, View
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import edge_time_table, id_of_draw_key_table, split_table
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.tasks.task import Task

if TYPE_CHECKING:  # it loads pyarrow, which other training does without
    from graphshard.trainer.run.run_labels import RunLabels

_CANDIDATES = 1 << 15  # nodes among which to look for training seeds


def training_examples(task: Task, listed: "RunLabels | None", most: int) -> SeedBatch:
    """A collective: up to `most` seeds with their times, the same on every rank, any cut and any test period.

    `listed` are the labels of a run with --labels. On a graph that has no training seeds, other nodes stand in.
    The `types` of seed edges are in the model's numbering.
    """
    if task.plan.seeds_are_edges:
        return _edges(task, most)
    seeds = _listed_nodes(task, listed, most) if listed else None
    return seeds or _stored_nodes(task, most)


def _listed_nodes(task: Task, listed: "RunLabels", most: int) -> SeedBatch:
    from graphshard.trainer.targets.user_ids import UserIds

    training = np.flatnonzero(listed.columns["split"].to_numpy() == Split.TRAIN)
    rows = training[_some_of(len(training), most)]
    ids = listed.columns["id"].take(rows).combine_chunks()
    nodes = UserIds(task.client, task.target.types[0]).find(ids, task.ranks)
    times = None
    if listed.labels.timed and task.target.timed:
        trained = task.plan.graph.clock
        clock = task.client.manifest.clock
        assert trained and clock
        times = np.array([clock.convert(ticks, trained) for ticks in listed.ticks[rows].tolist()])[nodes >= 0]
    return task.target.seeds_at(nodes[nodes >= 0], times)


def _stored_nodes(task: Task, most: int) -> SeedBatch:
    nodes = _random_nodes(task.client, task.target.types[0])
    is_training = task.client.fetch(split_table(), nodes) == Split.TRAIN
    if is_training.any():
        nodes = nodes[is_training]
    return task.target.seeds_at(nodes[:most])


def _edges(task: Task, most: int) -> SeedBatch:
    """Random nodes, each with one training edge of each target type that ends there."""
    client = task.client
    manifest = client.manifest
    model_type = task.alignment.model_edge_type
    is_target = np.isin(model_type, task.plan.edge_types)
    query = Query(tuple(is_target.astype(int).tolist()), View.TRAIN, details=True)
    destinations = [_random_nodes(client, kind) for kind in np.unique(manifest.end_types[is_target, 1]).tolist()]
    dst = np.concatenate([np.empty(0, np.int64), *destinations])
    edges = client.sample(dst, query)
    src, types, ids = edges.columns
    chosen = _some_of(len(src), most)
    pairs = np.stack([src, np.repeat(dst, edges.counts)], axis=1)[chosen]
    times = None
    if task.target.timed:
        assert manifest.clock
        times = client.fetch(edge_time_table(manifest), ids[chosen]).clip(ALWAYS, manifest.clock.latest)
    seeds = task.target.seeds_at(pairs, times)
    return SeedBatch(seeds.keys, model_type[types[chosen]], seeds.nodes, times=seeds.times)


def _random_nodes(client: GraphClient, node_type: int) -> np.ndarray:
    """Some nodes of a type that are not of the test period, in a random order."""
    first, end = client.manifest.draw_key_starts[node_type : node_type + 2]
    draw_keys = first + _some_of(int(end - first), _CANDIDATES)
    return client.fetch(id_of_draw_key_table(client.manifest), draw_keys).astype(np.int64)


def _some_of(count: int, most: int) -> np.ndarray:
    """Up to `most` of the numbers below `count`, in a fixed random order."""
    if not count:
        return np.empty(0, np.int64)
    return shuffled_range(0, count, 0, min(count, most))
