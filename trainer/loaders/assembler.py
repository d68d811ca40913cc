"""Fetches a sample's features, degrees and labels, and moves them to the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from graphshard.partition.store.layout import Layout, layout_of
from graphshard.partition.store.manifest import UNKNOWN_MARK, Features, Labels
from graphshard.server.client import GraphClient
from graphshard.server.tables import Table, edge_features_table, features_table, key_table, labels_table
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.features.columns.codes import normalize_magnitudes, with_fixed_vectors
from graphshard.trainer.features.mover import Mover, map_tensors
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.remote_sums import Scale
from graphshard.trainer.loaders.subgraph import Block, Subgraph, TypeRuns
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.device import to_device
from graphshard.trainer.sampling.neighbourhood import Hop, Neighbourhood


@dataclass(frozen=True)
class Needs:
    """What a model reads besides node features, and in what form. Only that is fetched."""

    degrees: bool = False
    edge_types: bool | None = None  # by default, if there are several. True also groups edges by type
    edge_features: bool = True
    undrawn: bool = False  # how many edges of each destination and type the sample leaves out
    index: bool = False  # each output node's row in its input table
    dtype: torch.dtype = torch.float32
    normalize_features: bool = False
    node_codes: bool = False  # whether it embeds the codes of nodes' categories itself. If not, they become vectors
    edge_codes: bool = False  # the same for edges
    degree_inputs: int = 0  # if not 0: nodes without features get their in-degree, in a code of this width
    history_types: tuple[str, ...] = ()  # the node types whose history, which has their counts, stands in for that code
    least_seeds: int = 1  # a smaller batch is padded with seeds of zero weight
    alignment: Alignment | None = None  # None: the model was trained on this graph
    takes_sums: bool = False  # whether the first layer needs only a sum of its neighbours' features
    source_scale: Scale | None = None

    @property
    def degree_tables(self) -> bool:
        return self.degrees or bool(self.degree_inputs)


class DegreeSource(Protocol):
    """Gives degrees over the edges that one hop could draw. Equal sources give equal degrees."""

    def of(self, sample: Neighbourhood, rows: np.ndarray | slice) -> np.ndarray:
        """(in-degree, out-degree) of the nodes at these positions of the sample."""


@dataclass(frozen=True)
class StoredDegrees:
    """A `DegreeSource` that reads a table."""

    client: GraphClient
    table: Table

    def of(self, sample: Neighbourhood, rows: np.ndarray | slice) -> np.ndarray:
        return self.client.fetch(self.table, sample.nodes[rows])


@dataclass(frozen=True)
class _NodesOfType:
    name: str
    stored_type: int
    rows: np.ndarray | slice  # their positions in the sample


def _layouts(alignment: Alignment) -> dict[tuple[str, int | None], Layout]:
    """The layout of the model's columns, by the name and index of the stored table that they come from."""
    model = alignment.model
    features: dict[tuple[str, int | None], Features | None] = {}
    for kind, stored in zip(model.node_types, alignment.stored_node_type, strict=True):
        features["features", stored] = kind.features
    for edge_set, stored in alignment.stored_edge_set.items():
        features["edge_features", stored] = model.edge_sets[edge_set].features
    return {table: layout_of(columns) for table, columns in features.items() if columns}


class Assembler:
    """Turns samples into subgraphs on the device. Safe in several threads, each inside `mover.side_stream()`."""

    def __init__(self, features: FeatureStack, needs: Needs, degrees: Sequence[DegreeSource] = ()) -> None:
        """If `needs` asks for degrees, `degrees` has a source for each hop, from the seeds outward."""
        manifest = features.client.manifest
        self.features = features
        self.needs = needs
        self.degrees = degrees
        self.alignment = needs.alignment or Alignment.identity(manifest)
        self.mover = Mover(features.device, features.threads + 1)
        self.stored_features = {
            index: features_table(manifest, index) for index, kind in enumerate(manifest.vertex_types) if kind.features
        }
        self._client = features.client
        self._manifest = manifest
        self._trained_on = self.alignment.model
        self._layouts = _layouts(self.alignment)
        self._featured_sets = [
            index for index, table in enumerate(self._trained_on.edge_sets) if table.features and needs.edge_features
        ]

    @property
    def wants_details(self) -> bool:
        """Whether samples must come with their edges' types and IDs."""
        if self._featured_sets:
            return True
        if self.needs.edge_types is None:
            return len(self._trained_on.edge_types) > 1
        return self.needs.edge_types

    def subgraph(
        self,
        sample: Neighbourhood,
        cost: BatchCost,
        tables: Mapping[int, Table] | None = None,
        first_hop: int = 0,
        step: int = -1,
    ) -> Subgraph:
        """The sample on the device, with its nodes' inputs.

        Args:
            sample: The nodes and edges.
            cost: Gets the time and the rows that this takes.
            tables: The inputs of each stored node type. By default the stored features.
            first_hop: How far from the seeds the sample's first hop is.
            step: The step under which the cache was told of the sample, if it was.
        """
        if tables is None:
            tables = self.stored_features
        subgraph = self.without_inputs(sample, cost, first_hop)
        for nodes in self._by_type(sample.nodes):
            if nodes.stored_type in tables:
                ids = sample.nodes[nodes.rows]
                subgraph.features[nodes.name] = self.rows(tables[nodes.stored_type], ids, cost, step)
            elif self.needs.degree_inputs and nodes.name in self.needs.history_types:
                shape = (len(sample.nodes[nodes.rows]), 0)
                subgraph.features[nodes.name] = torch.empty(shape, dtype=self.needs.dtype, device=self.mover.device)
            elif self.needs.degree_inputs:
                subgraph.features[nodes.name] = self._degree_code(sample, nodes.rows)
        return subgraph

    def without_inputs(self, sample: Neighbourhood, cost: BatchCost, first_hop: int) -> Subgraph:
        """As `subgraph`, but with no node features."""
        degrees = self._degrees_by_hop(sample, cost, first_hop)
        blocks = [self._block(hop, degree, cost) for hop, degree in zip(sample.hops, degrees, strict=True)]
        rows_of_type = {
            nodes.name: self.mover.move(np.arange(len(sample.nodes))[nodes.rows])
            for nodes in self._by_type(sample.nodes)
        }
        index = self.index(sample.roots) if self.needs.index else None
        return Subgraph(self._trained_on, sample.nodes, blocks[::-1], rows_of_type, {}, index=index)

    def rows(self, table: Table, ids: np.ndarray, cost: BatchCost, step: int = -1) -> Tensor:
        """Rows of a table of floats, on the device, with the model's columns and precision."""
        rows = self.features.rows(table, ids, self.mover, cost, step)
        with cost.timing("copy", self.mover.device):
            columns = self._model_columns(table)
            if columns is not None:
                rows = rows.index_select(1, self.mover.move(columns))
            rows = rows.to(self.needs.dtype)
            return self._as_inputs(rows, table)

    def _as_inputs(self, rows: Tensor, table: Table) -> Tensor:
        """Stored features as the model takes them. The rows of any other table stay as they are."""
        layout = None if table.name.job else self._layouts.get((table.name.name, table.name.index))
        if layout is None:
            return rows
        is_of_nodes = not table.name.is_by_edge
        if is_of_nodes and self.needs.normalize_features:
            normalize_magnitudes(rows, layout)
        keeps_codes = self.needs.node_codes if is_of_nodes else self.needs.edge_codes
        return rows if keeps_codes else with_fixed_vectors(rows, layout)

    def index(self, nodes: np.ndarray) -> Tensor:
        """Each node's row in its input table."""
        keys = self._client.fetch(key_table(self._manifest), nodes)
        return self.mover.move(keys - self._manifest.key_starts[self._manifest.types_of(nodes)])

    def node_labels(self, node_type: int, ids: np.ndarray) -> Tensor:
        """The stored labels of these nodes, as `as_labels` gives them. Of width 0 if the type has none."""
        labels = self._manifest.node_types[node_type].labels
        if labels is None:
            return self.mover.move(np.empty((len(ids), 0), np.float32))
        return self.as_labels(labels, self._client.fetch(labels_table(self._manifest, node_type), ids))

    def as_labels(self, labels: Labels, stored: np.ndarray) -> Tensor:
        """Class numbers as int64, -1 where unknown; other labels as rows of floats, NaN in a missing cell."""
        values = self.mover.move(stored)
        if labels.kind == "class":
            return values.to(torch.int64)
        if labels.kind == "multilabel":
            return values.to(self.needs.dtype).masked_fill_(values == UNKNOWN_MARK, torch.nan)
        if values.dtype == torch.float64:  # stored so because float32 cannot tell them apart
            return values
        return values.to(self.needs.dtype)

    def _by_type(self, nodes: np.ndarray) -> list[_NodesOfType]:
        """The nodes of each type, in the model's order of types."""
        names = [kind.name for kind in self._trained_on.vertex_types]
        stored_types = self.alignment.stored_node_type
        if len(names) == 1:
            return [_NodesOfType(names[0], stored_types[0], slice(None))]
        types = self._manifest.types_of(nodes)
        return [
            _NodesOfType(name, stored_type, np.flatnonzero(types == stored_type))
            for name, stored_type in zip(names, stored_types, strict=False)
        ]

    def _degrees_by_hop(self, sample: Neighbourhood, cost: BatchCost, first_hop: int) -> list[Tensor]:
        """For each hop, the degrees of all of the sample's nodes. They have no rows if the model reads none."""
        hops = len(sample.hops)
        if not self.needs.degrees:
            return [torch.empty((0, 2), dtype=self.needs.dtype, device=self.mover.device)] * hops
        sources = self.degrees[first_hop : first_hop + hops]
        with cost.timing("fetch"):
            fetched = {source: source.of(sample, slice(None)) for source in set(sources)}
        moved = {source: self.mover.move(rows).to(self.needs.dtype) for source, rows in fetched.items()}
        return [moved[source] for source in sources]

    def _degree_code(self, sample: Neighbourhood, rows: np.ndarray | slice) -> Tensor:
        """In-degrees as rows whose entry j is 1 if the degree is at least j. Unseen degrees then resemble seen ones."""
        in_degree = self.mover.move(self.degrees[-1].of(sample, rows))[:, :1]
        thresholds = torch.arange(self.needs.degree_inputs, device=in_degree.device)
        return (in_degree >= thresholds).to(self.needs.dtype)

    def _model_columns(self, table: Table) -> np.ndarray | None:
        """The table's columns in the model's order, or None if they are in that order."""
        if table.name.job:
            return None
        columns = self.alignment.edge_columns if table.name.is_by_edge else self.alignment.node_columns
        return columns.get(table.name.index or 0)

    def _block(self, hop: Hop, degree: Tensor, cost: BatchCost) -> Block:
        move = self.mover.move
        indptr = torch.as_tensor(hop.indptr)
        types = torch.as_tensor(hop.edge_type)
        if self.needs.alignment and len(types):
            types = to_device(self.alignment.model_edge_type, types.device)[types]
        edge_features, edge_rows = self._edge_features(types, torch.as_tensor(hop.edge_id), cost)
        runs = map_tensors(TypeRuns.of(indptr, types), move) if self.needs.edge_types else None
        with cost.timing("copy", self.mover.device):
            return Block(
                indptr=move(indptr),
                src=move(hop.src),
                num_src=hop.num_src,
                edge_type=move(types),
                type_share=move(hop.type_share).to(self.needs.dtype),
                degree=degree[: hop.num_src],
                edge_features=edge_features,
                edge_rows=edge_rows,
                runs=runs,
                undrawn=None if hop.undrawn is None else move(hop.undrawn),
            )

    def _edge_features(
        self, types: Tensor, ids: Tensor, cost: BatchCost
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """For each edge set whose features the model reads: those of its edges here, and the edges' positions."""
        features: dict[int, Tensor] = {}
        positions: dict[int, Tensor] = {}
        if not self._featured_sets:
            return features, positions
        sets = self._trained_on.set_of_type[types.cpu().numpy()]
        host_ids = ids.cpu().numpy()
        for edge_set in self._featured_sets:
            edges = np.flatnonzero(sets == edge_set)
            features[edge_set] = self._features_of_set(edge_set, host_ids[edges], cost)
            positions[edge_set] = self.mover.move(edges)
        return features, positions

    def _features_of_set(self, edge_set: int, ids: np.ndarray, cost: BatchCost) -> Tensor:
        stored_set = self.alignment.stored_edge_set.get(edge_set)
        if stored_set is None:  # this graph has no such edges
            features = self._trained_on.edge_sets[edge_set].features
            assert features
            shape = (0, features.width if self.needs.edge_codes else layout_of(features).input_width)
            return torch.empty(shape, dtype=self.needs.dtype, device=self.mover.device)
        return self.rows(edge_features_table(self._manifest, stored_set), ids, cost)
