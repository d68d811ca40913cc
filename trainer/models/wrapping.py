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
    """A collective. Returns the model, in DDP if `distributed`.

    It refuses DGL layers on a device that DGL lacks, and warns if they will meet nodes without in-edges.
    """
    if any(kind.__module__.startswith("dgl.") for layer in model.modules() for kind in type(layer).__mro__):
        for device in {parameter.device for parameter in model.parameters()}:
            dgl_for(device)
    if allow_zero_in_degree(model):
        manifest, own = scratch.client.manifest, scratch.own_share()
        degrees = scratch.client.local.stored_degrees(own[manifest.types_of(own) < len(manifest.vertex_types)])
        if (total := scratch.ranks.sum(np.array([np.count_nonzero(degrees == 0)]))[0]) and scratch.ranks.rank == 0:
            text = f"{total:,} nodes of the graph have no in-edges, and the model's DGL layers give such a node only "
            report(Notice(text=text + "their bias. Add self loops to the edges, or partition with --undirected."))
    if not distributed:
        return model
    # Looking for unused parameters lets a batch miss a relation. It also keeps DDP from
    # rearranging its buckets after the first step, which would change a resumed run's last bits.
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
