"""Prepares a user's or a built-in model for training on samples."""

from collections.abc import Callable

import numpy as np
from torch import nn

from graphshard.common.dgl_import import dgl_for
from graphshard.common.messages import Message
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.run.events import Notice

_SWITCH = "_allow_zero_in_degree"


def allow_zero_in_degree(model: nn.Module) -> bool:
    """Switch off DGL layers' check for nodes without in-edges, and return whether any layer had it on.

    A sample's outermost nodes never have in-edges, whatever the graph. Their outputs reach no seed.
    """
    guarded = [layer for layer in model.modules() if getattr(layer, _SWITCH, True) is False]
    for layer in guarded:
        setattr(layer, _SWITCH, True)
    return bool(guarded)


def wrap(model: nn.Module, scratch: Scratch, report: Callable[[Message], object], distributed: bool) -> nn.Module:
    """A collective. Returns the model, in DDP if `distributed` and it has weights to train.

    It refuses DGL layers on a device that DGL lacks, and warns if they will meet nodes without in-edges.
    """
    if any(kind.__module__.startswith("dgl.") for layer in model.modules() for kind in type(layer).__mro__):
        for device in {parameter.device for parameter in model.parameters()}:
            dgl_for(device)
    if allow_zero_in_degree(model):
        count = _count_without_in_edges(scratch)
        if count and scratch.ranks.rank == 0:
            text = (
                f"{count:,} nodes of the graph have no in-edges, and the model's DGL layers give such a node only "
                "their bias. Add self loops to the edges, or partition with --undirected."
            )
            report(Notice(text=text))
    has_weights = any(parameter.requires_grad for parameter in model.parameters())  # plain embeddings have none
    if not (distributed and has_weights):
        return model
    # Looking for unused parameters lets a batch miss a relation. It also keeps DDP from
    # rearranging its buckets after the first step, which would change a resumed run's last bits.
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)


def _count_without_in_edges(scratch: Scratch) -> int:
    """A collective: how many of the graph's nodes have no in-edges."""
    manifest = scratch.client.manifest
    nodes = scratch.own_share()
    nodes = nodes[manifest.types_of(nodes) < len(manifest.vertex_types)]  # not the entries of small graphs
    degrees = scratch.client.local.stored_degrees(nodes)
    return int(scratch.ranks.sum(np.array([np.count_nonzero(degrees == 0)]))[0])
