"""Exact inference, one hop at a time: each node's output at each hop is computed once, on its own host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from torch import Tensor

from graphshard.server.kernels.sampling import Neighbours, Query
from graphshard.server.tables import Table
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.features.scratch import Scratch, ScratchTable
from graphshard.trainer.inference.base import Inference, wanted_columns
from graphshard.trainer.inference.chunks import Chunk, InputTables, Source, Surroundings, fetch_chunk, run_all_hops
from graphshard.trainer.inference.full_batches import fixed_groups, full_batches
from graphshard.trainer.inference.probe import Probe
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.models.encoder import Encoder
from graphshard.trainer.models.own_model import OwnModel
from graphshard.trainer.models.stack import Stack
from graphshard.trainer.runtime.prefetch import run_ahead
from graphshard.trainer.sampling.neighbourhood import Neighbourhood, add_hop, type_shares
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.targets.base import Target
from graphshard.trainer.targets.pipelines import queries_for

CHUNK_VALUES = 1 << 24  # edges times row width, in one chunk
_REACH_EDGES = 1 << 21
_ROWS_AT_ONCE = 1 << 15
_BUILDS_FROM = 0.1  # the share of all nodes as seeds, from which one call is worth building the stored hop for

Plan = list[np.ndarray]  # for each hop from the inputs: the nodes whose outputs this rank computes
Piece = tuple[Neighbourhood, bool]  # a sample, and whether the next has more edges of the same hub


@dataclass(frozen=True)
class _Computed:
    """One hop's outputs for some nodes. After the last hop, `hidden` has their embeddings if the model shows any."""

    nodes: np.ndarray
    rows: Tensor
    hidden: Tensor | None = None

    def only(self, wanted: np.ndarray) -> "_Computed":
        """Those of the nodes that are `wanted`, which is sorted."""
        nearest = np.searchsorted(wanted[:-1], self.nodes)
        kept = np.flatnonzero(wanted[nearest] == self.nodes) if len(wanted) else nearest[:0]
        return _Computed(self.nodes[kept], self.rows[kept], None if self.hidden is None else self.hidden[kept])


class ByLayer(Inference):
    """Each hop's outputs go to a table in the scratch folder, from which the next hop reads.

    A user's model without `layer_step` counts as one layer that spans all hops.
    """

    def __init__(
        self,
        target: Target,
        assembler: Assembler,
        scratch: Scratch,
        encoder: Encoder,
        embeddings: EmbeddingTable,
        output_types: Sequence[int],
    ) -> None:
        super().__init__(target, assembler, scratch, encoder, embeddings, output_types)
        self._queries = queries_for(target.evaluation_queries, assembler)
        # A built-in model's first layer still runs on a stored hop. A user's model takes it as part of its inputs.
        self._has_stored_layer = isinstance(encoder, Stack) and assembler.stored_hop is not None
        self._hops = len(self._queries) + self._has_stored_layer
        self._probe = None
        self._has_steps = True
        if isinstance(encoder, OwnModel):
            self._probe = Probe(encoder, assembler, scratch, self._queries, output_types)
            self._has_steps = encoder.has_layer_step
        self.shows_hidden = self._has_steps
        self._kept: tuple[InputTables, Surroundings] | None = None
        self._reused_plan: Plan | None = None

    def keep_inputs(self) -> None:
        if self._assembler.stored_hop:
            self._assembler.stored_hop.prepare(may_build=False)
        inputs, _ = self._publish_inputs()
        self._kept = inputs, self._surroundings(inputs)

    def surroundings(self) -> Surroundings:
        if self._probe is None:
            return Surroundings()
        if self._kept is None:
            self.keep_inputs()
        assert self._kept
        return self._kept[1]

    def outputs(
        self, seeds: SeedBatch, width: int, with_hidden: bool = False, reuse: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        with self.published(seeds.nodes.ravel(), width, with_hidden, reuse) as embed:
            for start in range(0, len(seeds), _ROWS_AT_ONCE):
                span = slice(start, start + _ROWS_AT_ONCE)
                nodes = seeds.nodes[span]
                yield span, embed(nodes.ravel()).unflatten(0, nodes.shape)

    def outputs_by_owner(
        self, seeds: SeedBatch, width: int, with_hidden: bool = False, reuse: bool = False
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        in_use: list[ScratchTable] = []
        if self._kept:
            inputs, surroundings = self._kept
        else:
            self._prepare_stored_hop(len(seeds), reuse)
            inputs, in_use = self._publish_inputs()
            surroundings = self._surroundings(inputs)
        if not self._hops:
            results = self._without_hops(self._plan(seeds.ids, reuse)[-1], inputs)
        elif not self._has_steps:
            results = self._all_hops(self._plan(seeds.ids, reuse)[-1], inputs, surroundings)
        elif surroundings.fixed_batches:
            results = self._every_node_by_hop(seeds.ids, inputs, in_use, surroundings)
        else:
            results = self._by_hop(self._plan(seeds.ids, reuse), inputs, in_use, surroundings)
        for computed in results:
            if len(computed.nodes):
                yield computed.nodes, wanted_columns(computed.rows, computed.hidden, width, with_hidden)
        self._ranks.barrier()
        _remove_all(in_use)

    def _prepare_stored_hop(self, seeds: int, reuse: bool) -> None:
        """A few seeds that are asked for once have their rows computed, unless the hop is stored already."""
        hop = self._assembler.stored_hop
        if hop and not hop.is_stored:
            all_seeds = self._ranks.sum(np.array([seeds]))[0]
            hop.prepare(may_build=reuse or all_seeds >= _BUILDS_FROM * self._client.manifest.num_nodes)

    def _publish_inputs(self) -> tuple[InputTables, list[ScratchTable]]:
        """The input table of each node type, and the scratch files behind those of learned embeddings."""
        embeddings = self._embeddings
        tables = dict(self._assembler.stored_features)
        files = []
        types = self._client.manifest.types_of(embeddings.nodes)
        for node_type in embeddings.types:
            positions = np.flatnonzero(types == node_type)
            file = self._scratch.new_table("embedding", self._dtype, len(positions), node_type)
            for some in np.array_split(positions, len(positions) * embeddings.width // CHUNK_VALUES + 1):
                file.write(embeddings.nodes[some], embeddings.own_rows(some))
            tables[node_type] = replace(file.publish(), row_shape=(embeddings.width,))
            files.append(file)
        return tables, files

    def _surroundings(self, inputs: InputTables) -> Surroundings:
        if self._probe is None:
            return Surroundings()
        found = self._probe.surroundings(inputs)
        # `layer_step` gets one block, to which a boundary would add nothing.
        return replace(found, boundary=False) if self._has_steps else found

    def _plan(self, wanted: np.ndarray, reuse: bool) -> Plan:
        """This rank's share of the nodes to compute at each hop, so that every rank's `wanted` get their outputs."""
        if reuse and self._reused_plan is not None:
            return self._reused_plan
        plan = [self._scratch.share_of([wanted])]
        if self._has_steps:
            for query in self._queries[: self._hops - 1]:
                windows = self._scratch.in_windows(plan[0], _REACH_EDGES)
                sources = (self._client.sample(nodes, replace(query, details=False)).src for nodes in windows)
                plan.insert(0, self._scratch.share_of(chain([plan[0]], sources)))
        if reuse:
            self._reused_plan = plan
        return plan

    def _without_hops(self, nodes: np.ndarray, inputs: InputTables) -> Iterator[_Computed]:
        """The outputs of a built-in model that reads only each node's own inputs."""
        stack = self._encoder
        assert isinstance(stack, Stack)
        pieces = _without_edges(nodes, self._edge_budget(inputs))
        for chunk in self._fetch_ahead(pieces, inputs, 0, Surroundings(), self._assembler.features.threads):
            h = stack.enter(chunk.subgraph, chunk.h)
            yield _Computed(chunk.outputs, *stack.finish(h, h))

    def _by_hop(
        self, plan: Plan, inputs: InputTables, in_use: list[ScratchTable], surroundings: Surroundings
    ) -> Iterator[_Computed]:
        """The last hop's outputs. `in_use` holds the files that the current hop reads; earlier ones are removed."""
        source: Source = inputs
        for hop, nodes in enumerate(plan[:-1]):
            file = self._scratch.new_table("layer", self._dtype, len(nodes))
            for computed in self._one_hop(hop, nodes, source, surroundings):
                file.write(computed.nodes, computed.rows.cpu().numpy())
            source = file.publish()
            _remove_all(in_use)
            in_use.append(file)
        yield from self._one_hop(len(plan) - 1, plan[-1], source, surroundings)

    def _every_node_by_hop(
        self, wanted: np.ndarray, inputs: InputTables, in_use: list[ScratchTable], surroundings: Surroundings
    ) -> Iterator[_Computed]:
        """As `_by_hop`, for layers that mix the nodes of a chunk. All are computed, so the chunks never change."""
        own = self._scratch.own_share()
        everyone = own[np.isin(self._client.manifest.types_of(own), self._output_types)]
        wanted = np.unique(self._ranks.concatenate(wanted))
        for computed in self._by_hop(self._plan(everyone, reuse=False), inputs, in_use, surroundings):
            yield computed.only(wanted)

    def _one_hop(self, hop: int, nodes: np.ndarray, source: Source, surroundings: Surroundings) -> Iterator[_Computed]:
        depth = self._hops - 1 - hop
        budget = self._edge_budget(source)
        encoder = self._encoder
        splits_hubs = isinstance(encoder, Stack)
        if hop == 0 and self._has_stored_layer:
            pieces = self._stored_pieces(nodes, budget)
        else:
            pieces = (
                piece
                for window in self._scratch.in_windows(nodes, budget)
                for piece in self._pieces(window, self._queries[depth], budget if splits_hubs else None)
            )
        chunks = self._fetch_ahead(pieces, source, depth, surroundings, self._assembler.features.threads)
        if isinstance(encoder, Stack):
            yield from _stack_hop(encoder, hop, chunks)
            return
        assert isinstance(encoder, OwnModel)
        for chunk in chunks:
            rows = encoder.layer_step(hop, chunk.subgraph, chunk.h)
            yield _Computed(chunk.outputs, rows, None if depth else encoder.embeddings(chunk.h, rows))

    def _stored_pieces(self, nodes: np.ndarray, budget: int) -> Iterator[Piece]:
        """`nodes` in pieces for the stored hop. Where its rows are computed, their edges count too."""
        hop = self._assembler.stored_hop
        assert hop
        if hop.is_stored:
            return _without_edges(nodes, min(budget, _ROWS_AT_ONCE))
        return ((Neighbourhood(window, []), False) for window in self._scratch.in_windows(nodes, budget))

    def _pieces(self, nodes: np.ndarray, query: Query, budget: int | None) -> Iterator[Piece]:
        """The one-hop sample of `nodes`. A hub with more than `budget` edges comes as several, each with some."""
        edges = self._client.sample(nodes, query)
        num_nodes = self._client.manifest.num_nodes
        if budget is None or len(edges.src) <= budget:
            reached, hop = add_hop(nodes, edges, num_nodes, query.undrawn)
            yield Neighbourhood(reached, [hop]), False
            return
        shares = type_shares(edges) if query.details else np.empty(0)
        for start in range(0, len(edges.src), budget):
            columns = [column[start : start + budget] for column in edges.columns]
            some = Neighbours(np.array([len(columns[0])]), columns)
            reached, hop = add_hop(nodes, some, num_nodes, query.undrawn)
            hop = replace(hop, type_share=shares[start : start + budget])
            yield Neighbourhood(reached, [hop]), start + budget < len(edges.src)

    def _all_hops(self, nodes: np.ndarray, inputs: InputTables, surroundings: Surroundings) -> Iterator[_Computed]:
        """Run the whole model on batches with every neighbour. `nodes` are sorted."""
        budget = 4 * self._edge_budget(inputs)
        boundary = surroundings.boundary
        samples = full_batches(self._client, nodes, self._queries, budget, boundary)
        if surroundings.fixed_batches:
            samples = (
                sample
                for group in fixed_groups(self._client, nodes)
                for sample in full_batches(self._client, group, self._queries, budget, boundary, len(group))
            )
        pieces = ((sample, False) for sample in samples)
        for chunk in self._fetch_ahead(pieces, inputs, 0, surroundings, threads=2):
            computed = _Computed(chunk.outputs, run_all_hops(self._encoder, self._assembler, chunk.subgraph))
            yield computed.only(nodes) if surroundings.fixed_batches else computed

    def _fetch_ahead(
        self, pieces: Iterator[Piece], source: Source, depth: int, surroundings: Surroundings, threads: int
    ) -> Iterator[Chunk]:
        def fetch(piece: Piece) -> InFlight[Chunk]:
            sample, has_more = piece
            return fetch_chunk(self._assembler, sample, source, depth, surroundings, has_more)

        return (in_flight.claim() for in_flight in run_ahead(fetch, pieces, threads))

    def _edge_budget(self, source: Source) -> int:
        """How many edges one chunk may have, given the width of the rows that it reads."""
        tables = [source] if isinstance(source, Table) else source.values()
        widths = [self._embeddings.width, *(table.row_shape[0] for table in tables)]
        hop = self._assembler.stored_hop
        if hop and not isinstance(source, Table):
            widths.append(hop.recipe.most_values)
        return max(1, CHUNK_VALUES // max(widths))


def _without_edges(nodes: np.ndarray, size: int) -> Iterator[Piece]:
    return ((Neighbourhood(nodes[start : start + size], []), False) for start in range(0, len(nodes), size))


def _stack_hop(stack: Stack, hop: int, chunks: Iterator[Chunk]) -> Iterator[_Computed]:
    """One hop of a built-in model. The chunks of one hub follow each other, and their messages are merged."""
    layer = stack.layers[hop]
    is_last = hop == len(stack.layers) - 1
    collected = None
    for chunk in chunks:
        block = stack.blocks_of(chunk.subgraph)[0]
        h = stack.enter(chunk.subgraph, chunk.h)
        messages = layer.collect(block, h)
        collected = messages if collected is None else layer.merge(collected, messages)
        if chunk.has_more:
            continue
        own = h[: block.num_dst]
        rows = stack.activate(hop, layer.update(collected, block, own))
        collected = None
        if is_last:
            yield _Computed(chunk.outputs, *stack.finish(own, rows))
        else:
            yield _Computed(chunk.outputs, rows)


def _remove_all(files: list[ScratchTable]) -> None:
    """Remove the files, and empty the list."""
    while files:
        files.pop().remove()
