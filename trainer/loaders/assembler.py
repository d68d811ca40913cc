"""Fetches a sample's features, degrees and labels, and moves them to the device."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from graphshard.partition.store.layout import layout_of
from graphshard.partition.store.manifest import UNKNOWN_MARK, Labels, Manifest
from graphshard.server.client import GraphClient
from graphshard.server.tables import Table, TableName, edge_features_table, features_table, key_table, labels_table
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.features.columns.inputs import InputForm
from graphshard.trainer.features.mover import Mover, map_tensors
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.remote_sums import Scale
from graphshard.trainer.loaders.stored_hop import Hidden, HopRequest, StoredHop
from graphshard.trainer.loaders.subgraph import Aggregate, Block, Subgraph, TypeRuns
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
    outermost_hop: HopRequest | None = None  # None: it takes that hop's edges, and no reason need be given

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


def node_forms(needs: Needs, manifest: Manifest) -> dict[int, InputForm]:
    """How the model reads the features of each node type of `manifest`, the graph that it runs on."""
    alignment = needs.alignment or Alignment.identity(manifest)
    forms = {}
    for kind, index in zip(alignment.model.node_types, alignment.stored_node_type, strict=True):
        stored = manifest.node_types[index].features
        if kind.features and stored:
            columns = alignment.node_columns.get(index)
            layout = layout_of(kind.features)
            forms[index] = InputForm(stored, layout, columns, needs.dtype, needs.normalize_features, needs.node_codes)
    return forms


def _edge_forms(needs: Needs, manifest: Manifest) -> dict[int, InputForm]:
    """As `node_forms`, for each edge set."""
    alignment = needs.alignment or Alignment.identity(manifest)
    forms = {}
    for edge_set, index in alignment.stored_edge_set.items():
        trained_on = alignment.model.edge_sets[edge_set].features
        stored = manifest.edge_sets[index].features
        if trained_on and stored:
            columns = alignment.edge_columns.get(index)
            forms[index] = InputForm(stored, layout_of(trained_on), columns, needs.dtype, False, needs.edge_codes)
    return forms


def _with_empty_hop(sample: Neighbourhood) -> Neighbourhood:
    """The sample with one more hop, which has no edges."""
    nothing = np.empty(0, np.int64)
    hop = Hop(np.zeros(len(sample.nodes) + 1, np.int64), nothing, len(sample.nodes), nothing, nothing, np.empty(0))
    return replace(sample, hops=[*sample.hops, hop])


class Assembler:
    """Turns samples into subgraphs on the device. Safe in several threads, each inside `mover.side_stream()`."""

    def __init__(
        self,
        features: FeatureStack,
        needs: Needs,
        degrees: Sequence[DegreeSource] = (),
        stored_hop: StoredHop | None = None,
    ) -> None:
        """If `needs` asks for degrees, `degrees` has a source for each hop, from the seeds outward.

        With a `stored_hop`, samples stop one hop short, and their nodes' inputs come with that hop's aggregates.
        """
        manifest = features.client.manifest
        self.features = features
        self.needs = needs
        self.degrees = degrees
        self.stored_hop = stored_hop
        self.alignment = needs.alignment or Alignment.identity(manifest)
        self.mover = Mover(features.device, features.threads + 1)
        self.stored_features = {
            index: features_table(manifest, index) for index, kind in enumerate(manifest.vertex_types) if kind.features
        }
        self._client = features.client
        self._manifest = manifest
        self._trained_on = self.alignment.model
        self._forms = {TableName("features", index): form for index, form in node_forms(needs, manifest).items()}
        self._forms |= {TableName("edge_features", index): form for index, form in _edge_forms(needs, manifest).items()}
        self._featured_sets = [
            index for index, table in enumerate(self._trained_on.edge_sets) if table.features and needs.edge_features
        ]

    def without_stored_hop(self) -> "Assembler":
        """An assembler for samples that have every hop. This one, if its model cannot take the outermost's edges."""
        request = self.needs.outermost_hop
        if request is None or request.is_input:
            return self
        plain = copy.copy(self)
        plain.stored_hop = None
        return plain

    @property
    def fetched_tables(self) -> dict[int, Table]:
        """For each stored node type, the table that a batch fetches its nodes' inputs from."""
        hop = self.stored_hop
        if hop is None:
            return self.stored_features
        plain = {index: table for index, table in self.stored_features.items() if index not in hop.tables}
        return plain | hop.tables if hop.is_stored else plain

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
        hidden: Hidden | None = None,
    ) -> Subgraph:
        """The sample on the device, with its nodes' inputs.

        Args:
            sample: The nodes and edges.
            cost: Gets the time and the rows that this takes.
            tables: The inputs of each stored node type. By default the stored features.
            first_hop: How far from the seeds the sample's first hop is.
            step: The step under which the cache was told of the sample, if it was.
            hidden: The edges that the sample leaves out, and so must the stored hop.
        """
        if tables is None:
            tables = self.stored_features
        hop = self.stored_hop
        subgraph = self.without_inputs(_with_empty_hop(sample) if hop else sample, cost, first_hop)
        aggregates: list[Aggregate] = []
        for nodes in self._by_type(sample.nodes):
            own = None
            if hop and nodes.stored_type in hop.tables:
                ids = sample.nodes[nodes.rows]
                rows = hop.rows(nodes.stored_type, ids, self.features, self.mover, cost, step, hidden)
                own = hop.own_features(nodes.stored_type, rows)
                positions = subgraph.rows_of_type[nodes.name]
                with cost.timing("copy", self.mover.device):
                    aggregates += hop.aggregates(
                        nodes.stored_type, rows, positions, self.alignment.model_edge_type, self.mover
                    )
            if own is not None:
                subgraph.features[nodes.name] = self._as_inputs(own, tables[nodes.stored_type], cost)
            elif nodes.stored_type in tables:
                ids = sample.nodes[nodes.rows]
                subgraph.features[nodes.name] = self.rows(tables[nodes.stored_type], ids, cost, step)
            elif self.needs.degree_inputs and nodes.name in self.needs.history_types:
                shape = (len(sample.nodes[nodes.rows]), 0)
                subgraph.features[nodes.name] = torch.empty(shape, dtype=self.needs.dtype, device=self.mover.device)
            elif self.needs.degree_inputs:
                subgraph.features[nodes.name] = self._degree_code(sample, nodes.rows)
        if hop is None:
            return subgraph
        outermost, *inner = subgraph.blocks
        return replace(subgraph, blocks=inner, stored_hop=replace(outermost, stored=aggregates))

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
        return self._as_inputs(self.features.rows(table, ids, self.mover, cost, step), table, cost)

    def _as_inputs(self, rows: Tensor, table: Table, cost: BatchCost) -> Tensor:
        """Stored features as the model takes them. The rows of any other table only get its precision."""
        form = self._forms.get(table.name)
        with cost.timing("copy", self.mover.device):
            if form is None:
                return rows.to(self.needs.dtype)
            return form.inputs(rows, partial(self.mover.empty, table.name))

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
