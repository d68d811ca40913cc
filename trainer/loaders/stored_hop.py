"""Gives a batch its outermost hop as an input: each node's neighbours, already aggregated.

The rows come from the stored hop's tables. Where there are none, the same rows are computed for the batch's nodes.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest
from graphshard.server.kernels.sampling import ALL, Query
from graphshard.server.tables import Table, TableName
from graphshard.trainer.config.schema import Schema
from graphshard.trainer.features.columns.inputs import InputForm
from graphshard.trainer.features.columns.widening import widen
from graphshard.trainer.features.hop.build import store
from graphshard.trainer.features.hop.compute import HopRows
from graphshard.trainer.features.hop.recipe import Aggregation, Recipe, Relation, relations_of
from graphshard.trainer.features.mover import Mover
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.subgraph import Aggregate, Subgraph
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.sampling.neighbourhood import Excluded
from graphshard.trainer.sampling.seen_graph import every_edge

MOST_RELATIONS = 16  # into one node type. A row has room for each, though most nodes then have edges of few
UserReduction = Literal["mean", "sum", "max"]


@dataclass(frozen=True)
class HopRequest:
    """What a model would take in place of its outermost hop.

    Attributes:
        aggregation: None if it needs that hop's edges.
        obstacle: Why training needs them, if it does. Evaluation then still takes any `aggregation`.
        is_input: Whether it is a user's model, which cannot take the edges instead.
        may_store: If not, such a model's rows are computed for each batch.
    """

    aggregation: Aggregation | None
    obstacle: str = ""
    is_input: bool = False
    may_store: bool = True

    @classmethod
    def of_user(cls, reduction: UserReduction, may_store: bool = True) -> "HopRequest":
        """From the `stored_hop` of a user's loader or model."""
        if reduction not in get_args(UserReduction):
            raise InputError(f"stored_hop must be 'mean', 'sum' or 'max', not {reduction!r}.")
        return cls(Aggregation(reduction, by_edge_type=True), is_input=True, may_store=may_store)


@dataclass(frozen=True)
class Hidden:
    """Edges that one step must not see, and the nodes at their ends, whose stored rows count them."""

    edges: Excluded
    ends: np.ndarray


class StoredHop:
    """One recipe's rows, for one model. `prepare` is a collective, and the rest is safe in several threads.

    Attributes:
        recipe: What the rows hold.
        tables: For each stored node type that has rows, their table. They can be fetched once `is_stored`.
    """

    def __init__(self, recipe: Recipe, scratch: Scratch, degrees: Table | None, may_store: bool) -> None:
        job = scratch.ranks.placement.job
        self.recipe = recipe
        self.tables = {
            node_type: Table(TableName(f"hop_{recipe.key}", node_type, job), np.dtype(np.uint8), (record.itemsize,))
            for node_type, record in recipe.records.items()
        }
        self.is_stored = False
        self._may_store = may_store
        self._scratch = scratch
        self._computed = HopRows(scratch.client, recipe, degrees)

    def prepare(self, may_build: bool) -> None:
        """A collective: open the tables that an earlier run kept, or else build them if that is worth its time."""
        if self.is_stored or not self._may_store:
            return
        outcome = store(self._computed, self.tables, self._scratch, may_build)
        self.is_stored = outcome.is_stored
        self._may_store = not may_build  # a build that failed is not tried again
        if outcome.account:
            _log(outcome.account, self._scratch)

    def rows(
        self,
        node_type: int,
        nodes: np.ndarray,
        features: FeatureStack,
        mover: Mover,
        cost: BatchCost,
        step: int,
        hidden: Hidden | None,
    ) -> Tensor:
        """The rows of `nodes` on the device, as bytes. The rows at the ends of `hidden` edges are computed anew."""
        excluded = hidden.edges if hidden else None
        if not len(nodes):
            return torch.empty((0, self.tables[node_type].row_bytes), dtype=torch.uint8, device=mover.device)
        if not self.is_stored:
            with cost.timing("fetch"):
                return mover.move(self._computed.of(node_type, nodes, excluded))
        rows = features.rows(self.tables[node_type], nodes, mover, cost, step)
        if hidden:
            with cost.timing("fetch"):
                changed = np.flatnonzero(np.isin(nodes, hidden.ends))
                fresh = self._computed.of(node_type, nodes[changed], excluded)
                rows.index_copy_(0, mover.move(changed), mover.move(fresh))
        return rows

    def own_features(self, node_type: int, rows: Tensor) -> Tensor | None:
        """The stored features in these rows, as a view. None if the type has none."""
        return _field(rows, self.recipe.records[node_type], "own")

    def aggregates(
        self, node_type: int, rows: Tensor, positions: Tensor, model_edge_type: np.ndarray, mover: Mover
    ) -> Iterator[Aggregate]:
        """Each relation's share of these rows. `positions` are those of their nodes in the batch."""
        manifest = self.recipe.manifest
        record = self.recipe.records[node_type]
        for relation in self.recipe.relations_into(node_type):
            count, weight, loops = (
                _figure(rows, record, relation.field(name)) for name in ("count", "weight", "loops")
            )
            values = _field(rows, record, relation.field("results"))
            assert values is not None
            if values.dtype == torch.int8:
                assert count is not None
                values = self._widened(values, relation, count, weight, mover)
            first_type = relation.edge_types[0]
            yield Aggregate(
                source=manifest.node_types[relation.src].name,
                edge_name=manifest.edge_types[first_type].name,
                edge_type=mover.move(model_edge_type[[first_type]]),
                positions=positions if len(manifest.vertex_types) > 1 else None,
                values=values,
                count=count,
                weight=weight,
                loops=loops,
            )

    def _widened(
        self, narrow: Tensor, relation: Relation, count: Tensor, weight: Tensor | None, mover: Mover
    ) -> Tensor:
        out = mover.empty(relation, narrow.shape, torch.float32)
        values = widen(narrow, self.recipe.narrow_scales[relation.src], out)
        if weight is not None:
            return values.mul_(weight[:, None])  # a sum was stored as a mean
        if values.is_cuda:  # finding the rows would make the host wait
            return values.masked_fill_(count[:, None] == 0, 0)
        return values.index_fill_(0, (count == 0).nonzero()[:, 0], 0)


class NeighbourColumns:
    """The columns that a stored hop adds to the inputs of a user's model, for each edge type from featured nodes."""

    def __init__(self, schema: Schema) -> None:
        self._widths: dict[str, dict[str, int]] = {name: {} for name in schema.num_nodes}  # by node type and edge type
        for source, edge_type, destination in schema.edge_types:
            if source in schema.feature_widths:
                self._widths[destination][edge_type] = schema.feature_widths[source]

    def widths(self, own_widths: dict[str, int]) -> dict[str, int]:
        """The width of each node type's inputs, from that without these columns."""
        return {name: width + sum(self._widths[name].values()) for name, width in own_widths.items()}

    def added_to(self, inputs: dict[str, Tensor], subgraph: Subgraph) -> dict[str, Tensor]:
        """Each node type's inputs, and then these columns. They are zeros for an edge type that the hop leaves out."""
        found = subgraph.neighbour_features
        joined = {}
        for name, own in inputs.items():
            columns = [
                found[edge_type] if edge_type in found else own.new_zeros((len(own), width))
                for edge_type, width in self._widths[name].items()
            ]
            joined[name] = torch.cat([own, *columns], 1)
        return joined


def takes_every_edge(fanout: tuple[int, ...]) -> bool:
    """Whether a hop with these counts has edges, and is the same in every step."""
    return ALL in fanout and set(fanout) <= {0, ALL}


def choose_stored_hop(
    request: HopRequest,
    query: Query,
    forms: Mapping[int, InputForm],
    degrees: Table | None,
    scratch: Scratch,
    for_evaluation: bool,
) -> StoredHop | None:
    """The stored hop that stands for the edges of `query`, or None where the model must read those.

    `forms` are those of the stored node types that have features. Training logs why it has no stored hop.
    """
    manifest = scratch.client.manifest
    aggregation = request.aggregation
    relations = relations_of(manifest, query, aggregation.by_edge_type) if aggregation else []
    obstacle = "" if for_evaluation and aggregation else request.obstacle
    if request.is_input:
        relations = [relation for relation in relations if relation.src in forms]
        if not relations:
            raise InputError("stored_hop needs edges from nodes that have features, and the last hop has none.")
    elif not obstacle:
        obstacle = _obstacle_in_graph(manifest, relations)
    if obstacle and not for_evaluation:
        _log(f"not used in training, as {obstacle}. Each step reads all of the last hop's edges", scratch)
    if obstacle or not relations:
        return None

    assert aggregation
    sources = {each.src: replace(forms[each.src], keeps_codes=False) for each in relations}
    is_double = any(form.dtype == torch.float64 for form in sources.values())
    dtype = np.dtype(np.float64 if is_double else np.float32)
    recipe = Recipe(manifest, every_edge(query), aggregation, relations, sources, dtype)
    return StoredHop(recipe, scratch, degrees, request.may_store)


def _obstacle_in_graph(manifest: Manifest, relations: list[Relation]) -> str:
    for relation in relations:
        source = manifest.node_types[relation.src]
        if not source.features:
            return f"nodes of type {source.name!r} have no stored features"
        if sum(other.dst == relation.dst for other in relations) > MOST_RELATIONS:
            return f"over {MOST_RELATIONS} edge types end at nodes of type {manifest.node_types[relation.dst].name!r}"
    return ""


def _log(text: str, scratch: Scratch) -> None:
    if scratch.ranks.rank == 0:
        print(f"Stored hop: {text}.", file=sys.stderr, flush=True)


def _field(rows: Tensor, record: np.dtype, name: str) -> Tensor | None:
    """A view of one field of rows of bytes, with a row for each. None if they have no such field."""
    if not record.fields or name not in record.fields:
        return None
    field, offset, *_ = record.fields[name]
    return rows[:, offset : offset + field.itemsize].view(getattr(torch, field.base.name))


def _figure(rows: Tensor, record: np.dtype, name: str) -> Tensor | None:
    column = _field(rows, record, name)
    return None if column is None else column[:, 0].contiguous()
