"""Which node types of a run have a vector for each node, and how wide those are."""

import numpy as np
import torch

from graphshard.partition.store.manifest import Manifest
from graphshard.server.client import GraphClient
from graphshard.trainer.config.choices import choose_fanouts
from graphshard.trainer.config.models import model_spec
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.runtime.ranks import Ranks

_SHORT = 0.01  # the first length of vectors that are scored as they are, where noise would outlast training


def embeddings_for(
    plan: RunPlan, client: GraphClient, ranks: Ranks, dtype: torch.dtype, device: torch.device, is_empty: bool = False
) -> EmbeddingTable:
    """A collective: the table of a run. It has no rows if the run learns none, or if it `is_empty`."""
    config = plan.config
    types = [] if is_empty else learned_types(plan, client.manifest)
    are_scored = plan.model.embeds_every_node or (config.task == "link" and not config.fanout)
    return EmbeddingTable(
        client,
        ranks,
        types,
        embedding_width(config),
        config.lr,
        config.seed,
        dtype,
        device,
        uses_adagrad=config.optimizer == "adagrad",
        length=_SHORT if are_scored else 1,
        is_fixed=config.featureless == "spectral",
    )


def learned_types(plan: RunPlan, manifest: Manifest) -> list[int]:
    """The node types of `manifest` that have a learned vector for each node."""
    if plan.model.embeds_every_node:
        pooled = {plan.graph.node_types[index].name for index in pooled_types(plan)}
        return [index for index, kind in enumerate(manifest.vertex_types) if kind.name not in pooled]
    return [] if plan.config.featureless == "degree" else manifest.featureless_types


def pooled_types(plan: RunPlan) -> list[int]:
    """The node types that --model embedding describes by their neighbours alone, such as a recommender's users.

    They are no destination of an edge to predict, and they have sampled neighbours without being any.
    """
    if not plan.config.fanout:
        return []
    ends = plan.graph.end_types
    (counts,) = choose_fanouts(plan.graph, plan.config.fanout)
    sampled = ends[np.resize(counts, len(ends)) != 0]
    needing_vectors = np.concatenate([sampled[:, 0], ends[list(plan.edge_types), 1]])
    return list(np.setdiff1d(sampled[:, 1], needing_vectors).tolist())


def embedding_width(config: TrainConfig) -> int:
    """The width of a run's learned rows. With a hop, those of --model embedding hold two vectors."""
    if model_spec(config.model).embeds_every_node:
        return config.hidden * (1 + len(config.fanout))
    return config.hidden
