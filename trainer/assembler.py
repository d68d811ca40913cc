"""Fetches what a neighbourhood's nodes and edges carry, and puts it all on the device."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphshard.partition.manifest import View
from graphshard.server.tables import Table, degree_table, edge_features_table, features_table, labels_table
from graphshard.trainer.device import Mover
from graphshard.trainer.neighbourhood import Hop, Neighbourhood
from graphshard.trainer.runtime import Runtime
from graphshard.trainer.subgraph import Block, Subgraph
from graphshard.trainer.timing import BatchCost


@dataclass(frozen=True)
class Needs:
    """What a model reads besides node features. Only that is fetched."""

    degrees: bool = False
    edge_types: bool | None = None  # by default, if there are several
    edge_features: bool = True
    dtype: torch.dtype = torch.float32
    normalize_features: bool = False


class Assembler:
    """Safe to use from several threads, each inside `mover.side_stream()`."""

    def __init__(self, runtime: Runtime, needs: Needs, view: View) -> None:
        self._runtime, self._client, self._needs, self._view = runtime, runtime.client, needs, view
        self._manifest = manifest = runtime.manifest
        self.mover = Mover(runtime.device, runtime.loader_threads + 1)
        sets = enumerate(manifest.edge_sets)
        self._featured_sets = [index for index, edge_set in sets if edge_set.features and needs.edge_features]
        wants_types = len(manifest.edge_types) > 1 if needs.edge_types is None else needs.edge_types
        self.wants_details = wants_types or bool(self._featured_sets)
        self.stored_features = {
            index: features_table(manifest, index) for index, kind in enumerate(manifest.vertex_types) if kind.features
        }

    def subgraph(self, sample: Neighbourhood, cost: BatchCost, tables: Mapping[int, Table] | None = None) -> Subgraph:
        """`tables` gives the input rows of each node type; by default its stored features."""
        tables = self.stored_features if tables is None else tables
        nodes, kinds = sample.nodes, self._manifest.vertex_types
        if len(kinds) == 1:
            rows, ids = [np.arange(len(nodes))], [nodes]
        else:
            types = self._manifest.types_of(nodes)
            rows = [np.flatnonzero(types == index) for index in range(len(kinds))]
            ids = [nodes[at] for at in rows]
        features = {kinds[index].name: self.rows(table, ids[index], cost) for index, table in tables.items()}
        with cost.timing("fetch"):
            wanted = nodes if self._needs.degrees else nodes[:0]
            degree = self._client.fetch(degree_table(self._view), wanted)
        degrees = self.mover.move(degree).to(self._needs.dtype)
        blocks = [self._block(hop, degrees, cost) for hop in reversed(sample.hops)]
        rows_of_type = {kind.name: self.mover.move(at) for kind, at in zip(kinds, rows, strict=True)}
        return Subgraph(self._manifest, nodes, blocks, rows_of_type, features)

    def rows(self, table: Table, ids: np.ndarray, cost: BatchCost) -> Tensor:
        """A table of floats, on the device and in the model's precision."""
        is_features = table.name.name == "features" and not table.name.job
        resident = self._runtime.resident.get(table.name.node_type or 0) if is_features else None
        if resident:
            with cost.timing("fetch"):
                slots = resident.index.ranks_of(ids)
                missing = np.flatnonzero(slots < 0)
                cost.count_resident(self._client, ids[slots >= 0])
                ids = ids[missing]
        staging = self.mover.staging(table.name.node_type, (len(ids), *table.row_shape), table.dtype)
        with staging as staged, cost.timing("fetch"):
            self._client.fetch(table, ids, staged.numpy(), cost.rows)
        with cost.timing("copy"):
            rows = self.mover.move(staged)
            if resident:
                rows, fetched = resident.rows.index_select(0, self.mover.move(np.maximum(slots, 0))), rows
                rows.index_copy_(0, self.mover.move(missing), fetched)
            rows = rows.to(self._needs.dtype)
            if is_features and self._needs.normalize_features:
                rows /= torch.linalg.vector_norm(rows, 1, dim=1, keepdim=True).clamp_(min=1e-12)
        return rows

    def labels(self, node_type: int, ids: np.ndarray) -> Tensor:
        """Class numbers as int64, -1 where unknown; other labels as rows of floats."""
        labels = self._manifest.node_types[node_type].labels
        if labels is None:
            return self.mover.move(np.empty((len(ids), 0), np.float32))
        values = self.mover.move(self._client.fetch(labels_table(self._manifest, node_type), ids))
        return values.to(torch.int64 if labels.kind == "class" else self._needs.dtype)

    def _block(self, hop: Hop, degree: Tensor, cost: BatchCost) -> Block:
        sets = self._manifest.set_of_type[hop.edge_type]
        edge_features = {
            index: self.rows(edge_features_table(self._manifest, index), hop.edge_id[sets == index], cost)
            for index in self._featured_sets
        }
        with cost.timing("copy"):
            indptr, src, types, share = map(self.mover.move, (hop.indptr, hop.src, hop.edge_type, hop.type_share))
        share = share.to(self._needs.dtype)
        return Block(indptr, src, hop.num_src, types, share, degree[: hop.num_src], edge_features)
