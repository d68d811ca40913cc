"""Exact inference, one hop at a time: each node's output at each hop is computed once, on its own host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from graphshard.server.kernels.sampling import Neighbours, Query
from graphshard.server.tables import Table
from graphshard.trainer.features.degrees import Degrees
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.features.scratch import Scratch, ScratchTable
from graphshard.trainer.inference.full_batches import full_batches, split_off_rim, try_degree_reads, with_out_degrees
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.models.encoder import Encoder, Inputs, Stack
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.prefetch import run_ahead
from graphshard.trainer.sampling.neighbourhood import Neighbourhood, add_hop, type_shares

CHUNK_VALUES = 1 << 24  # edges times row width, in one chunk
_REACH_EDGES, _ROWS_AT_ONCE = 1 << 21, 1 << 15
Embed = Callable[[np.ndarray], Tensor]
Plan = list[np.ndarray]  # for each hop from the inputs: the nodes whose outputs this rank computes


@dataclass(frozen=True)
class Outputs:
    nodes: np.ndarray
    rows: Tensor
    hidden: Tensor | None  # the last hidden layer, if the model shows it

    def columns(self, width: int, with_hidden: bool) -> Tensor:
        """The first `width` outputs, and after them the last hidden layer if that is asked for."""
        if not with_hidden:
            return self.rows[:, :width]
        assert self.hidden is not None
        return torch.cat([self.rows[:, :width], self.hidden], 1)


@dataclass(frozen=True)
class _Chunk:
    subgraph: Subgraph
    h: Inputs | Tensor
    has_more: bool  # further chunks hold more edges of the same hub


class Inference:
    """Computes a model's outputs. Every public method is a collective. Use it in eval mode, with gradients off."""

    def __init__(
        self, assembler: Assembler, scratch: Scratch, encoder: Encoder, embeddings: EmbeddingTable, queries: list[Query]
    ) -> None:
        """`queries` give each hop's edges, from the seeds outward."""
        self._assembler, self._scratch, self._encoder, self._embeddings = assembler, scratch, encoder, embeddings
        self._client, self._ranks, self._degrees = scratch.client, scratch.ranks, Degrees(scratch)
        self._queries = [replace(query, details=query.details or assembler.wants_details) for query in queries]
        self._hops, self._width = len(queries), embeddings.width
        self._dtype = torch.empty(0, dtype=assembler.needs.dtype).numpy().dtype
        # What a user's model needs beyond the batch. `_find_degree_reads` sets both before each pass.
        self._with_rim = False
        self._out_degrees: list[Table] = []
        self._kept_inputs: dict[int, Table] | None = None
        self._planned_hops = self._hops if encoder.has_hop_steps else 1

    def keep_inputs(self) -> None:
        """Publish the learned embeddings once for all later passes. They must not change any more."""
        self._kept_inputs = self._publish_inputs()[1]

    def plan(self, wanted: np.ndarray) -> Plan:
        """For each hop, this rank's share of the nodes to compute so that every rank gets its `wanted` outputs."""
        marks = np.zeros(self._client.manifest.num_nodes, np.bool_)
        marks[wanted] = True
        plan: Plan = []
        for depth in range(self._planned_hops):
            for nodes in self._scratch.in_windows(plan[0], _REACH_EDGES) if plan else ():
                marks[self._client.sample(nodes, replace(self._queries[depth - 1], details=False)).src] = True
            if self._ranks.size > 1:
                marks = np.unpackbits(self._ranks.union(np.packbits(marks)), count=len(marks)).view(np.bool_)
            plan.insert(0, self._scratch.own_share(marks))
        return plan

    def outputs(self, plan: Plan) -> Iterator[Outputs]:
        """The model's outputs for this rank's share of the wanted nodes. Consume all of it."""
        in_use, inputs = self._publish_inputs() if self._kept_inputs is None else ([], self._kept_inputs)
        if not isinstance(self._encoder, Stack):
            self._find_degree_reads(plan[-1], inputs)
        source: dict[int, Table] | Table = inputs
        for hop, nodes in enumerate(plan[:-1]):
            scratch = self._scratch.new_table("layer", self._dtype, len(nodes))
            for result in self._one_hop(hop, nodes, source):
                scratch.write(result.nodes, result.rows.cpu().numpy())
            source = scratch.publish()
            for table in in_use:
                table.remove()
            in_use = [scratch]
        if self._encoder.has_hop_steps:
            yield from self._one_hop(self._hops - 1, plan[-1], source)
        else:
            yield from self._all_hops(plan[-1], inputs)
        self._ranks.barrier()
        for table in in_use:
            table.remove()

    @contextmanager
    def published(self, plan: Plan, width: int, with_hidden: bool = False) -> Iterator[Embed]:
        """Compute the outputs, and yield a function that fetches `Outputs.columns` for any planned nodes."""
        scratch = self._scratch.new_table("output", self._dtype, len(plan[-1]))
        for result in self.outputs(plan):
            scratch.write(result.nodes, result.columns(width, with_hidden).contiguous().cpu().numpy())
        table, device = scratch.publish(), self._assembler.mover.device
        yield lambda nodes: torch.from_numpy(self._client.fetch(table, nodes)).to(device)
        self._ranks.barrier()
        scratch.remove()

    def rows_at(
        self, nodes: np.ndarray, times: np.ndarray | None, width: int, with_hidden: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """`Outputs.columns` for a matrix of nodes, some rows at a time. Each rank gives its own.

        `times` has a time for each row, which only a timed model reads. Consume all of it.
        """
        with self.published(self.plan(nodes.ravel()), width, with_hidden) as embed:
            for span in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(nodes), _ROWS_AT_ONCE)):
                yield span, embed(nodes[span].ravel()).unflatten(0, nodes[span].shape)

    def _publish_inputs(self) -> tuple[list[ScratchTable], dict[int, Table]]:
        """The input table of each node type. Learned embeddings are written to scratch, to be fetched like features."""
        made, tables, embeddings = [], dict(self._assembler.stored_features), self._embeddings
        types = self._client.manifest.types_of(embeddings.nodes)
        for node_type in embeddings.types:
            rows = np.flatnonzero(types == node_type)
            made.append(self._scratch.new_table("embedding", self._dtype, len(rows), node_type))
            for some in np.array_split(rows, len(rows) * self._width // CHUNK_VALUES + 1):
                made[-1].write(embeddings.nodes[some], embeddings.own_rows(some))
            tables[node_type] = replace(made[-1].publish(), row_shape=(embeddings.width,))
        return made, tables

    def _find_degree_reads(self, nodes: np.ndarray, inputs: dict[int, Table]) -> None:
        def assemble(sample: Neighbourhood) -> Subgraph:
            return self._assembler.subgraph(sample, BatchCost(), inputs)

        budget = self._edge_budget(list(inputs.values()))
        reads = try_degree_reads(self._client, nodes, self._queries, budget, assemble, self._forward)
        self._with_rim, self._out_degrees = reads.outermost_in and not self._encoder.has_hop_steps, []
        if self._ranks.largest(reads.out):
            self._out_degrees = [self._degrees.out_by_type(q, self._encoder.splits_edge_types) for q in self._queries]

    def _edge_budget(self, tables: list[Table]) -> int:
        return max(1, CHUNK_VALUES // max([self._width, *(table.row_shape[0] for table in tables)]))

    def _one_hop(self, hop: int, nodes: np.ndarray, source: dict[int, Table] | Table) -> Iterator[Outputs]:
        budget = self._edge_budget([source] if isinstance(source, Table) else list(source.values()))
        depth = self._hops - 1 - hop
        query = self._queries[depth]
        samples = (p for some in self._scratch.in_windows(nodes, budget) for p in self._pieces(some, query, budget))
        encoder, collected = self._encoder, None
        hidden: Tensor | None
        for in_flight in run_ahead(
            lambda piece: self._fetch(*piece, source, depth), samples, self._assembler.features.threads
        ):
            chunk = in_flight.claim()
            subgraph, block = chunk.subgraph, chunk.subgraph.blocks[0]
            if isinstance(encoder, Stack):
                layer, h = encoder.layers[hop], encoder.enter(subgraph, chunk.h)
                part = layer.collect(block, h)
                collected = part if collected is None else layer.merge(collected, part)
                if chunk.has_more:
                    continue
                hidden = h[: block.num_dst]
                rows, collected = encoder.activate(hop, layer.update(collected, block, hidden)), None
            else:
                hidden = chunk.h[: block.num_dst] if isinstance(chunk.h, Tensor) else None
                rows = encoder.hop_step(hop, subgraph, chunk.h)
            yield Outputs(
                subgraph.nodes[: block.num_dst], rows, None if hidden is None else encoder.last_hidden(hidden)
            )

    def _pieces(self, nodes: np.ndarray, query: Query, budget: int) -> Iterator[tuple[Neighbourhood, bool]]:
        """Yield the nodes' one-hop sample.

        A hub is yielded once for each chunk of its edges, with whether more follow.
        """
        edges, num_nodes = self._client.sample(nodes, query), self._client.manifest.num_nodes
        if len(edges.src) <= budget or not isinstance(self._encoder, Stack):
            reached, hop = add_hop(nodes, edges, num_nodes)
            yield Neighbourhood(reached, [hop]), False
            return
        shares = type_shares(edges)
        for start in range(0, len(edges.src), budget):
            columns = [column[start : start + budget] for column in edges.columns]
            reached, hop = add_hop(nodes, Neighbours(np.array([len(columns[0])]), columns), num_nodes)
            hop = replace(hop, type_share=shares[start : start + budget])
            yield Neighbourhood(reached, [hop]), start + budget < len(edges.src)

    def _fetch(
        self, sample: Neighbourhood, has_more: bool, source: dict[int, Table] | Table, depth: int
    ) -> InFlight[_Chunk]:
        """Fetch the sample's inputs from `source`. `depth` is the number of hops between the seeds and this sample."""
        assembler, cost = self._assembler, BatchCost()
        h: Inputs | Tensor
        with assembler.mover.side_stream():
            if isinstance(source, Table):
                subgraph, h = assembler.without_inputs(sample, cost, depth), assembler.rows(source, sample.nodes, cost)
            else:
                subgraph = assembler.subgraph(sample, cost, source, depth)
                h = subgraph.features
            subgraph = split_off_rim(subgraph) if self._with_rim else subgraph
            if tables := self._out_degrees[depth : depth + len(subgraph.blocks)]:
                rows = {table: self._fetch_out_degrees(table, sample.nodes) for table in set(tables)}
                subgraph = with_out_degrees(subgraph, [rows[table] for table in tables])
            return assembler.mover.finish(_Chunk(subgraph, h, has_more))

    def _fetch_out_degrees(self, table: Table, nodes: np.ndarray) -> Tensor:
        stored = self._client.fetch(table, nodes).astype(np.int64)
        if not self._encoder.splits_edge_types:
            return self._assembler.mover.move(stored)
        rows = np.zeros((len(nodes), len(self._assembler.alignment.model.edge_types)), np.int64)
        rows[:, self._assembler.alignment.model_edge_type] = stored
        return self._assembler.mover.move(rows)

    def _forward(self, subgraph: Subgraph) -> Tensor:
        seeds = subgraph.num_outputs
        blank = torch.zeros(seeds, dtype=torch.int64, device=self._assembler.mover.device)
        return self._encoder(Batch(blank, blank, subgraph, seeds, 1 / seeds), subgraph.features)

    def _all_hops(self, nodes: np.ndarray, inputs: dict[int, Table]) -> Iterator[Outputs]:
        """For a model with no per-layer step: batches with every neighbour, kept under the edge budget."""
        budget = 4 * self._edge_budget(list(inputs.values()))
        samples = full_batches(self._client, nodes, self._queries, budget, self._with_rim)
        for in_flight in run_ahead(lambda sample: self._fetch(sample, False, inputs, 0), samples, 2):
            subgraph = in_flight.claim().subgraph
            yield Outputs(subgraph.nodes[: subgraph.num_outputs], self._forward(subgraph), None)
