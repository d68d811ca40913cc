"""What a stored hop holds, and where each value lies in its rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from graphshard.common.compiled.intrinsics import LINE_BYTES
from graphshard.common.files import fingerprint_of
from graphshard.partition.store.manifest import Manifest
from graphshard.partition.store.scales import Scales
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.features.columns.inputs import InputForm

Reduction = Literal["mean", "sum", "max", "mean and max"]
_VERSION = 1  # of the values and their layout. Files of another are not read
_PADDED_FROM = 16 * LINE_BYTES  # rows of whole cache lines are copied faster, and from here the padding costs little


@dataclass(frozen=True)
class Aggregation:
    """What a model reads of a node's neighbours, in place of their rows.

    Attributes:
        reduction: How their inputs are combined.
        by_edge_type: Whether each edge type has a result of its own. If not, each type of source has.
        counts: Whether the number of neighbours is read too. It always comes with a sum.
        skips_loops: Of a sum: whether self loops are left out, and counted apart.
        source_scale: Of a sum: each neighbour's weight, from its out-degree.
    """

    reduction: Reduction
    by_edge_type: bool = False
    counts: bool = False
    skips_loops: bool = False
    source_scale: Callable[[Tensor], Tensor] | None = None

    @property
    def results(self) -> list[str]:
        """The reductions that lie side by side in a row."""
        return self.reduction.split(" and ")


@dataclass(frozen=True)
class Relation:
    """The edge types that are aggregated together, and the node types of their ends. All are numbered as stored."""

    src: int
    dst: int
    edge_types: tuple[int, ...]

    def field(self, name: str) -> str:
        """The name of one of its fields in a row."""
        return f"{name}_{self.edge_types[0]}"


def relations_of(manifest: Manifest, query: Query, by_edge_type: bool) -> list[Relation]:
    """The relations whose edges `query` takes. One whose type of source has no nodes is left out."""
    fanout = query.fanout_by_type(len(manifest.edge_types))
    grouped = defaultdict(list)
    for index, kind in enumerate(manifest.edge_types):
        if fanout[index] and manifest.node_types[kind.src].count:
            grouped[kind.src, kind.dst, index if by_edge_type else None].append(index)
    return [Relation(src, dst, tuple(types)) for (src, dst, _), types in grouped.items()]


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that decides a stored hop's bytes.

    Each node type that a relation ends at has one table. A row starts with the node's own stored features, so that a
    batch fetches one row for a node and not two. Each relation's results and figures follow.

    Attributes:
        manifest: Of the graph.
        query: Takes every edge that counts.
        aggregation: What is computed over those edges.
        relations: Their sources all have features.
        forms: For each type of source, how its rows become the inputs to aggregate. No codes are kept.
        dtype: Of the results, unless they are narrow, and of the figures.
    """

    manifest: Manifest
    query: Query
    aggregation: Aggregation
    relations: list[Relation]
    forms: Mapping[int, InputForm]
    dtype: np.dtype

    def relations_into(self, node_type: int) -> list[Relation]:
        return [relation for relation in self.relations if relation.dst == node_type]

    @cached_property
    def narrow_scales(self) -> dict[int, Scales]:
        """For each type of source whose results are int8 like its features: the scales of all results, side by side.

        A sum is then stored as a mean, since it has no bound.
        """
        found = {}
        for node_type, form in self.forms.items():
            if form.scales and form.is_as_stored and self.dtype == np.float32:
                of_means = Scales.of_means(form.stored)
                each = [form.scales if result == "max" else of_means for result in self.aggregation.results]
                steps = np.concatenate([scales.steps for scales in each])
                found[node_type] = Scales(steps, np.concatenate([scales.shifts for scales in each]))
        return found

    @cached_property
    def records(self) -> dict[int, np.dtype]:
        """For each node type that has a table, the structured dtype of its rows."""
        return {node_type: self._record(node_type) for node_type in sorted({each.dst for each in self.relations})}

    @property
    def most_values(self) -> int:
        """How many numbers the widest row holds."""
        records = self.records.values()
        return max(sum(math.prod(record[name].shape) for name in record.names or ()) for record in records)

    @cached_property
    def key(self) -> str:
        """A hash of all but the graph, which names the files."""
        aggregation = self.aggregation
        scale = aggregation.source_scale or torch.ones_like
        content = {
            "version": _VERSION,
            "edges": [int(self.query.view), self.query.fanout, self.query.weighted],
            "aggregation": [aggregation.reduction, aggregation.skips_loops],
            "weights": [round(weight, 9) for weight in scale(torch.arange(8, dtype=torch.float64)).tolist()],
            "relations": [relation.edge_types for relation in self.relations],
            "inputs": {node_type: _description(form) for node_type, form in self.forms.items()},
            "rows": {node_type: record.descr for node_type, record in self.records.items()},
        }
        return fingerprint_of(content)[:16]

    def _record(self, node_type: int) -> np.dtype:
        own = self.manifest.node_types[node_type].features
        fields: list[tuple[Any, ...]] = [("own", own.dtype, (own.width,))] if own else []
        for relation in self.relations_into(node_type):
            is_narrow = relation.src in self.narrow_scales
            width = len(self.aggregation.results) * self.forms[relation.src].layout.input_width
            fields.append((relation.field("results"), np.int8 if is_narrow else self.dtype, (width,)))
            fields += [(relation.field(figure), self.dtype) for figure in self._figures(is_narrow)]
        record = np.dtype(fields, align=True)
        padding = -record.itemsize % LINE_BYTES
        if padding and record.itemsize >= _PADDED_FROM:
            return np.dtype([*fields, ("padding", np.uint8, (padding,))], align=True)
        return record

    def _figures(self, is_narrow: bool) -> list[str]:
        if self.aggregation.reduction == "sum":
            return ["count", "weight", "loops"]
        # A column's bytes may have no 0, so only the count tells that a node has no neighbours.
        return ["count"] if self.aggregation.counts or is_narrow else []


def _description(form: InputForm) -> list[object]:
    """What of `form` changes the inputs, as plain values."""
    columns = None if form.columns is None else form.columns.tolist()
    return [columns, form.normalizes, repr(form.layout.coded)]
