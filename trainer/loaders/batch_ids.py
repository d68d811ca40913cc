"""Turns a batch's nodes into the user's IDs."""

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.server.client import GraphClient
from graphshard.server.tables import id_table
from graphshard.trainer.config.choices import choose_node_type, require_graphs
from graphshard.trainer.features.shard_ids import text_ids
from graphshard.trainer.loaders.batch import Batch, GraphBatch, LinkBatch, pairs_of, subgraph_of


def batch_ids(client: GraphClient, batch: Batch, of: str, node_type: str | None) -> pa.Array:
    allowed = ("src", "dst", "inputs") if isinstance(batch, LinkBatch) else ("seeds", "inputs")
    if of not in allowed:
        raise InputError(f"For a {type(batch).__name__}, `of` must be {' or '.join(map(repr, allowed))}, not {of!r}.")
    if node_type is not None and of != "inputs":
        raise InputError("node_type chooses among the input nodes. Give of='inputs' too, or leave it out.")
    manifest, nodes = client.manifest, subgraph_of(batch).nodes
    if of == "inputs":
        if node_type is not None:
            nodes = nodes[manifest.types_of(nodes) == choose_node_type(manifest, node_type)]
    elif isinstance(batch, LinkBatch):
        nodes = nodes[pairs_of(batch)[of == "dst"][: len(batch), 0].cpu().numpy()]
    elif isinstance(batch, GraphBatch):
        keys = batch.index[: len(batch)].cpu().numpy() + manifest.key_starts[require_graphs(manifest)]
        nodes = client.fetch(id_table(manifest), keys).astype(np.int64)
    else:
        nodes = nodes[: len(batch)]
    types = manifest.types_of(nodes)
    pieces = [client.user_ids(index, nodes[types == index]) for index in np.unique(types).tolist() or [0]]
    if len({piece.type for piece in pieces}) > 1:
        return text_ids(client, nodes)
    return pa.concat_arrays(pieces).take(np.argsort(np.argsort(types, kind="stable")))
