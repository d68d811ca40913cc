"""Computes rows of a stored hop from the graph's edges and features.

A node's neighbours are added one by one, in float64 and in the order of its edges. So a row has the same bits whatever
the cut, the cluster, the memory budget and the other nodes that are computed with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from graphshard.common.compiled.kernel import kernel
from graphshard.server.client import GraphClient
from graphshard.server.sources import FeatureSource, RowCounts
from graphshard.server.tables import Table, features_table
from graphshard.trainer.features.hop.recipe import Recipe, Relation
from graphshard.trainer.sampling.neighbourhood import Excluded

PIECE_BYTES = 8 << 20  # of the neighbours' inputs at one time. A hub takes several pieces


@dataclass(frozen=True)
class HopRows:
    """Computes the rows of any nodes. Safe to use from several threads.

    Attributes:
        client: Reads the graph.
        recipe: What to compute.
        degrees: The table of in- and out-degrees, if the recipe weighs its sources.
        copies: For some types of source, copies of other hosts' features.
    """

    client: GraphClient
    recipe: Recipe
    degrees: Table | None
    copies: Mapping[int, FeatureSource[np.ndarray]] = field(default_factory=dict)

    def of(self, node_type: int, nodes: np.ndarray, excluded: Excluded | None = None) -> np.ndarray:
        """A row of bytes for each of `nodes`, which have this type. The `excluded` edges do not count."""
        manifest = self.recipe.manifest
        record = self.recipe.records[node_type]
        rows = np.zeros(len(nodes), record)
        if manifest.node_types[node_type].features:
            rows["own"] = self.client.fetch(features_table(manifest, node_type), nodes)

        is_typed = len(manifest.edge_types) > 1
        edges = self.client.sample(nodes, replace(self.recipe.query, details=is_typed or excluded is not None))
        if excluded:
            edges = excluded.remove_from(edges, nodes)
        dst = np.repeat(np.arange(len(nodes)), edges.counts)
        for relation in self.recipe.relations_into(node_type):
            chosen = np.isin(edges.columns[1], relation.edge_types) if is_typed else slice(None)
            for name, values in self._fields(relation, nodes, edges.src[chosen], dst[chosen]).items():
                if relation.field(name) in (record.names or ()):
                    rows[relation.field(name)] = values
        return rows.view(np.uint8).reshape(len(nodes), record.itemsize)

    def _fields(self, relation: Relation, nodes: np.ndarray, src: np.ndarray, dst: np.ndarray) -> dict[str, np.ndarray]:
        """One relation's results and figures. Its edges lead from the IDs `src` to the positions `dst` in `nodes`."""
        aggregation = self.recipe.aggregation
        fields = {}
        if aggregation.skips_loops:
            is_loop = src == nodes[dst]
            fields["loops"] = np.bincount(dst[is_loop], minlength=len(nodes))
            src = src[~is_loop]
            dst = dst[~is_loop]
        weights = self._weights(src)
        fields["count"] = np.bincount(dst, minlength=len(nodes))
        fields["weight"] = np.bincount(dst, weights, minlength=len(nodes)).astype(np.float64)

        scales = self.recipe.narrow_scales.get(relation.src)
        divisors = np.ones(len(nodes)) if aggregation.reduction == "sum" and not scales else fields["weight"]
        results = self._aggregate(relation.src, src, dst, weights, divisors)
        fields["results"] = scales.narrow(results) if scales else results
        return fields

    def _weights(self, sources: np.ndarray) -> np.ndarray:
        scale = self.recipe.aggregation.source_scale
        if scale is None:
            return np.ones(len(sources))
        assert self.degrees
        out_degrees = self.client.fetch(self.degrees, sources)[:, 1].astype(np.float64)
        return scale(torch.from_numpy(out_degrees)).numpy()

    def _aggregate(
        self, source_type: int, src: np.ndarray, dst: np.ndarray, weights: np.ndarray, divisors: np.ndarray
    ) -> np.ndarray:
        """For each destination, its sources' weighted sum over its divisor, or their maximum, or both. Else zeros."""
        width = self.recipe.forms[source_type].layout.input_width
        names = self.recipe.aggregation.results
        out = np.zeros((len(divisors), len(names) * width), self.recipe.dtype)
        total = np.zeros(width)
        size = max(1, PIECE_BYTES // (width * self.recipe.dtype.itemsize))
        for start in range(0, len(src), size):
            inputs = self._inputs(source_type, src[start : start + size])
            if names[0] != "max":
                _add_sums(inputs, start, dst, weights, divisors, total, out)
            if names[-1] == "max":
                _add_maxima(inputs, start, dst, out)
        return out

    def _inputs(self, node_type: int, nodes: np.ndarray) -> np.ndarray:
        table = features_table(self.recipe.manifest, node_type)
        stored = np.empty((len(nodes), *table.row_shape), table.dtype)
        copies = [self.copies[node_type]] if node_type in self.copies else []
        self.client.fill(self.client.wanted(table, nodes), stored, RowCounts(), copies)
        return self.recipe.forms[node_type].inputs(torch.from_numpy(stored)).numpy()


@kernel
def _add_sums(
    inputs: np.ndarray,
    first_edge: int,
    dst: np.ndarray,
    weights: np.ndarray,
    divisors: np.ndarray,
    total: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the `inputs` of the edges from `first_edge` on to `total`. A node's last edge moves that into `out`."""
    for row in range(len(inputs)):
        edge = first_edge + row
        weight = weights[edge]
        for column in range(len(total)):
            total[column] += weight * inputs[row, column]
        node = dst[edge]
        if edge + 1 == len(dst) or dst[edge + 1] != node:
            share = 1 / divisors[node]
            for column in range(len(total)):
                out[node, column] = total[column] * share
                total[column] = 0


@kernel
def _add_maxima(inputs: np.ndarray, first_edge: int, dst: np.ndarray, out: np.ndarray) -> None:
    """Raise the last columns of each destination's row of `out` to the `inputs` of the edges from `first_edge` on."""
    width = inputs.shape[1]
    for row in range(len(inputs)):
        edge = first_edge + row
        maxima = out[dst[edge], out.shape[1] - width :]
        if edge == 0 or dst[edge - 1] != dst[edge]:
            maxima[:] = -np.inf
        for column in range(width):
            maxima[column] = max(maxima[column], inputs[row, column])
