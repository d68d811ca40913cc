"""Fetches a sample's features, degrees and labels, and moves them to the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphshard.partition.store.manifest import ALWAYS, UNKNOWN_MARK, Labels
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import Table, edge_features_table, edge_labels_table, features_table, labels_table
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.features.mover import Mover, map_tensors
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.remote_sums import Folded, Scale, fetch_sums, fold, gives_same_bits
from graphshard.trainer.loaders.subgraph import Block, Subgraph, Summed, TypeRuns
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.device import to_device
from graphshard.trainer.sampling.neighbourhood import Hop, Neighbourhood


@dataclass(frozen=True)
class Needs:
    """What a model reads besides node features, and in what form. Only that is fetched."""

    degrees: bool = False
    edge_types: bool | None = None  # by default, if there are several. True also groups edges by type
    edge_features: bool = True
    dtype: torch.dtype = torch.float32
    normalize_features: bool = False
    degree_inputs: int = 0  # if not 0: nodes without features get their in-degree, in a code of this width
    least_seeds: int = 1  # a smaller share is padded with seeds of zero weight
    alignment: Alignment | None = None  # None: the model was trained on this graph
    takes_sums: bool = False  # whether the first layer needs only a sum of its neighbours' features
    source_scale: Scale | None = None

    @property
    def degree_tables(self) -> bool:
        return self.degrees or bool(self.degree_inputs)


class Assembler:
    """Turns samples into subgraphs on the device. Safe in several threads, each inside `mover.side_stream()`."""

    def __init__(self, features: FeatureStack, needs: Needs, degrees: Sequence[Table | Query] = ()) -> None:
        """If `needs` asks for degrees: for each hop from the seeds, their table or, with times, the query to count."""
        self.features, self._client, self.needs, self._degrees = features, features.client, needs, degrees
        self._manifest = manifest = features.client.manifest
        self.alignment = needs.alignment or Alignment.identity(manifest)
        self._model = model = self.alignment.model
        self.mover = Mover(features.device, features.threads + 1)
        sets = enumerate(model.edge_sets)
        self._featured_sets = [index for index, edge_set in sets if edge_set.features and needs.edge_features]
        wants_types = len(model.edge_types) > 1 if needs.edge_types is None else needs.edge_types
        self.wants_details = wants_types or bool(self._featured_sets)
        self.stored_features = {
            index: features_table(manifest, index) for index, kind in enumerate(manifest.vertex_types) if kind.features
        }

    def gains_from_sums(self) -> bool:
        """Whether to `fold` training samples."""
        needs, table, features = self.needs, self.stored_features.get(0), self.features
        return bool(
            table
            and needs.takes_sums
            and not needs.normalize_features
            and (self._client.remote_owners >= 0).any()
            and gives_same_bits(needs.source_scale, table.row_shape[0], needs.dtype, features.device)
        )

    def fold(self, sample: Neighbourhood) -> tuple[Neighbourhood, Folded]:
        table = self.stored_features[0]
        least = self.needs.dtype.itemsize // table.dtype.itemsize + 1
        return fold(sample, self._client, least, partial(self.features.is_near, table))

    def with_sums(self, subgraph: Subgraph, folded: Folded, cost: BatchCost) -> Subgraph:
        """Complete the subgraph of a folded sample."""
        weights = torch.empty(0, dtype=self.needs.dtype)
        with cost.timing("fetch"):
            if scale := self.needs.source_scale:
                degrees = self._degree_rows(self._degrees[-1], folded.src, None)
                weights = scale(torch.from_numpy(degrees).to(weights.dtype)[:, 1]).contiguous()
            rows = fetch_sums(self._client, self.stored_features[0], folded, weights)
        cost.rows["remote"] += len(rows)
        with cost.timing("copy", self.mover.device):
            columns = folded.dst, folded.counts, rows, folded.rest, folded.order, folded.indptr
            summed = Summed(*map(self.mover.move, columns))
        return replace(subgraph, blocks=[replace(subgraph.blocks[0], summed=summed), *subgraph.blocks[1:]])

    def subgraph(
        self,
        sample: Neighbourhood,
        cost: BatchCost,
        tables: Mapping[int, Table] | None = None,
        first_hop: int = 0,
        step: int = -1,
    ) -> Subgraph:
        """The sample with its inputs. `tables` has those by stored node type; by default the stored features.

        `first_hop` says how far from the seeds the sample's first hop is. `step` is as for the feature stack.
        """
        subgraph, tables = (
            self.without_inputs(sample, cost, first_hop),
            self.stored_features if tables is None else tables,
        )
        for kind, stored, at in self._by_type(sample.nodes):
            if stored in tables:
                subgraph.features[kind] = self.rows(tables[stored], sample.nodes[at], cost, step)
            elif self.needs.degree_inputs:
                subgraph.features[kind] = self._degree_code(sample, at)
        return subgraph

    def without_inputs(self, sample: Neighbourhood, cost: BatchCost, first_hop: int) -> Subgraph:
        tables = self._degrees[first_hop : first_hop + len(sample.hops)] if self.needs.degrees else ()
        with cost.timing("fetch"):
            fetched = {table: self._degree_rows(table, sample.nodes, sample.times) for table in set(tables)}
        degrees = {table: self.mover.move(rows).to(self.needs.dtype) for table, rows in fetched.items()}
        none = torch.empty((0, 2), dtype=self.needs.dtype, device=self.mover.device)
        blocks = [self._block(hop, degrees[tables[i]] if tables else none, cost) for i, hop in enumerate(sample.hops)]
        if (times := sample.times) is not None:
            blocks = [
                replace(block, age=self._ages(hop, times)) for block, hop in zip(blocks, sample.hops, strict=True)
            ]
        rows_of_type = {
            kind: self.mover.move(np.arange(len(sample.nodes))[at]) for kind, _, at in self._by_type(sample.nodes)
        }
        return Subgraph(self._model, sample.nodes, blocks[::-1], rows_of_type, {})

    def timed(self, subgraph: Subgraph, times: np.ndarray | None) -> Subgraph:
        """The subgraph with its seeds' times, if they have some."""
        return subgraph if times is None else replace(subgraph, seed_times=self.mover.move(self._in_units(times)))

    def _in_units(self, ticks: np.ndarray) -> np.ndarray:
        """Stored times as seconds, or in the user's own unit. What has no time is at minus infinity."""
        assert self._manifest.clock
        return np.where(ticks == ALWAYS, -np.inf, ticks / 10**self._manifest.clock.decimals)

    def _ages(self, hop: Hop, times: np.ndarray) -> Tensor:
        elapsed = np.repeat(times[: len(hop.indptr) - 1], np.diff(hop.indptr)) - hop.edge_time
        return self.mover.move(np.where(hop.edge_time == ALWAYS, np.inf, self._in_units(elapsed))).to(self.needs.dtype)

    def _by_type(self, nodes: np.ndarray) -> list[tuple[str, int, np.ndarray | slice]]:
        """Each node type in the model's order: its name, its stored number, and its positions among `nodes`."""
        kinds = list(zip(self._model.vertex_types, self.alignment.stored_node_type, strict=False))
        if len(kinds) == 1:
            return [(kinds[0][0].name, kinds[0][1], slice(None))]
        types = self._manifest.types_of(nodes)
        return [(kind.name, stored, np.flatnonzero(types == stored)) for kind, stored in kinds]

    def _degree_rows(self, source: Table | Query, nodes: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Rows of (in-degree, out-degree). Out-edges are not stored by time, so with times the in-degree is both."""
        if isinstance(source, Table):
            return self._client.fetch(source, nodes)
        assert times is not None
        return np.repeat(self._client.degrees(nodes, source, times)[:, None], 2, axis=1)

    def _degree_code(self, sample: Neighbourhood, at: np.ndarray | slice) -> Tensor:
        """Encode in-degrees as rows whose entry j is 1 if the degree is at least j.

        Unseen degrees then resemble seen ones.
        """
        times = None if sample.times is None else sample.times[at]
        degree = self.mover.move(self._degree_rows(self._degrees[-1], sample.nodes[at], times))[:, :1]
        return (degree >= torch.arange(self.needs.degree_inputs, device=degree.device)).to(self.needs.dtype)

    def rows(self, table: Table, ids: np.ndarray, cost: BatchCost, step: int = -1) -> Tensor:
        """A table of floats, on the device and in the model's precision."""
        rows = self.features.rows(table, ids, self.mover, cost, step)
        with cost.timing("copy", self.mover.device):
            if (columns := self._columns_of(table)) is not None:
                rows = rows.index_select(1, self.mover.move(columns))
            rows = rows.to(self.needs.dtype)
            if self.needs.normalize_features and table.name.name == "features":
                rows /= torch.linalg.vector_norm(rows, 1, dim=1, keepdim=True).clamp_(min=1e-12)
        return rows

    def _columns_of(self, table: Table) -> np.ndarray | None:
        name, alignment = table.name, self.alignment
        by_index = alignment.edge_columns if name.is_by_edge else {} if name.job else alignment.node_columns
        return by_index.get(name.index or 0)

    def labels(self, node_type: int, ids: np.ndarray) -> Tensor:
        """Class numbers as int64, -1 where unknown; other labels as rows of floats, NaN in a missing cell."""
        labels = self._manifest.node_types[node_type].labels
        if labels is None:
            return self.mover.move(np.empty((len(ids), 0), np.float32))
        return self.as_labels(labels, self._client.fetch(labels_table(self._manifest, node_type), ids))

    def edge_labels(self, edge_set: int, ids: np.ndarray) -> Tensor:
        labels = self._manifest.edge_sets[edge_set].labels
        assert labels
        return self.as_labels(labels, self._client.fetch(edge_labels_table(self._manifest, edge_set), ids))

    def as_labels(self, labels: Labels, stored: np.ndarray) -> Tensor:
        values = self.mover.move(stored)
        if labels.kind == "multilabel":
            return values.to(self.needs.dtype).masked_fill_(values == UNKNOWN_MARK, torch.nan)
        return values.to(torch.int64 if labels.kind == "class" else self.needs.dtype)

    def _edge_features(self, edge_set: int, ids: np.ndarray, cost: BatchCost) -> Tensor:
        if (stored := self.alignment.stored_edge_set.get(edge_set)) is not None:
            return self.rows(edge_features_table(self._manifest, stored), ids, cost)
        shape = (0, *edge_features_table(self._model, edge_set).row_shape)  # this graph has no such edges
        return torch.empty(shape, dtype=self.needs.dtype, device=self.mover.device)

    def _block(self, hop: Hop, degree: Tensor, cost: BatchCost) -> Block:
        move, columns = self.mover.move, (hop.indptr, hop.src, hop.edge_type, hop.edge_id, hop.type_share)
        indptr, src, types, ids, share = map(torch.as_tensor, columns)
        if self.needs.alignment and len(types):
            types = to_device(self.alignment.model_edge_type, types.device)[types]
        edge_features, edge_rows = {}, {}
        if self._featured_sets:
            sets, on_host = self._model.set_of_type[types.cpu().numpy()], ids.cpu().numpy()
            edge_features = {i: self._edge_features(i, on_host[sets == i], cost) for i in self._featured_sets}
            edge_rows = {i: move(np.flatnonzero(sets == i)) for i in self._featured_sets}
        runs = map_tensors(TypeRuns.of(indptr, types), move) if self.needs.edge_types else None
        with cost.timing("copy", self.mover.device):
            indptr, src, types, share = map(move, (indptr, src, types, share))
        share = share.to(self.needs.dtype)
        return Block(
            indptr, src, hop.num_src, types, share, degree[: hop.num_src], edge_features, runs=runs, edge_rows=edge_rows
        )
