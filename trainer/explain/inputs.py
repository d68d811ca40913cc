"""Takes a sample apart into the inputs that have gradients, and runs the model with other values in their place."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphshard.trainer.explain.columns import AGE_KINDS, Kind, Source, seed_table
from graphshard.trainer.explain.samples import Sample
from graphshard.trainer.features.columns.codes import ColumnEmbeddings
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.inference.chunks import Surroundings, fetch_chunk
from graphshard.trainer.loaders.batch import node_batch
from graphshard.trainer.loaders.mini_batch import MiniBatch
from graphshard.trainer.loaders.subgraph import Block, Subgraph
from graphshard.trainer.models.edge_inputs import WithEdgeInputs
from graphshard.trainer.models.encoder import Encoder
from graphshard.trainer.models.stack import Stack
from graphshard.trainer.sampling.neighbourhood import Hop
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.targets.pipelines import evaluation_pipeline
from graphshard.trainer.tasks.task import Task


@dataclass(frozen=True)
class Input:
    """Rows of one source, as the model reads them.

    Attributes:
        values: A row for each. Codes of categories have become their vectors, and ages their logarithms.
        seeds: The position of the seed that each row belongs to.
        rows: The stored ID of each one's node. For edges, three columns: the edge's ID, and its ends in its table.
        block: For what a block holds: the block's index.
        edges: For ages: the positions of their edges in that block.
    """

    source: Source
    values: Tensor
    seeds: np.ndarray
    rows: np.ndarray
    block: int | None = None
    edges: Tensor | None = None


@dataclass(frozen=True)
class InputBatch:
    """Some seeds, their neighbourhoods on the device, and all that the model reads of those but their shape."""

    seeds: SeedBatch
    subgraph: Subgraph
    inputs: list[Input]


class OpenModel:
    """A task's encoder, as a function of a list of `Input` values. Making it is a collective."""

    def __init__(self, task: Task, surroundings: Surroundings) -> None:
        self._task = task
        self._manifest = task.client.manifest
        self._assembler = task.assembler.without_stored_hop()
        self._surroundings = surroundings
        self._stack = task.encoder if isinstance(task.encoder, Stack) else None
        self._encoder = _taking_vectors(self._stack) if self._stack else task.encoder
        self._pipeline = evaluation_pipeline(task.target, self._assembler, task.ranks)

    def fetch(self, sample: Sample) -> InputBatch:
        """A collective. A rank that has no sample calls `fetch_nothing`."""
        subgraph = self._subgraph(sample)
        learned = self._task.embeddings.look_up(subgraph.nodes, for_inference=True)
        inputs = list(self._node_inputs(sample, subgraph, learned))
        hops = sample.neighbourhood.hops[: len(subgraph.blocks)][::-1]
        for index, (block, hop) in enumerate(zip(subgraph.blocks, hops, strict=True)):
            inputs += self._edge_features(sample, index, block, hop)
            inputs += self._ages(sample, index, block, hop)
        if subgraph.pair_history is not None:
            source = Source(Kind.PAIR_HISTORY, seed_table(self._task.plan))
            seeds = np.arange(len(sample.seeds))
            inputs.append(Input(source, subgraph.pair_history[:, 0], seeds, seeds))
        return InputBatch(sample.seeds, subgraph, inputs)

    def fetch_nothing(self) -> None:
        """Serve the learned embeddings that other ranks look up in `fetch`."""
        self._task.embeddings.look_up(np.empty(0, np.int64), for_inference=True)

    def outputs(self, batch: InputBatch, values: Sequence[Tensor], width: int) -> Tensor:
        """What `Inference.outputs` would give, if the batch's inputs had these values."""
        features = {}
        learned = {}
        history = {}
        neighbours = {}
        pair_history = None
        blocks = list(batch.subgraph.blocks)
        for each, rows in zip(batch.inputs, values, strict=True):
            kind, table, edge_type = each.source
            if each.block is not None:
                blocks[each.block] = self._with_values(blocks[each.block], each, rows)
            elif kind is Kind.PAIR_HISTORY:
                pair_history = rows[:, None]
            elif kind is Kind.HISTORY:
                history[table] = rows
            elif kind is Kind.STORED_HOP:
                neighbours[edge_type] = rows
            elif kind is Kind.LEARNED:
                learned[table] = rows
            else:
                features[table] = rows
        subgraph = replace(batch.subgraph, features=features, history=history, blocks=blocks)
        if subgraph.stored_hop and subgraph.stored_hop.stored:
            stored = [replace(each, values=neighbours[each.edge_name]) for each in subgraph.stored_hop.stored]
            subgraph = replace(subgraph, stored_hop=replace(subgraph.stored_hop, stored=stored))
        outputs = self._encoder(node_batch(subgraph), {**features, **learned})
        outputs = outputs[:, :width].unflatten(0, batch.seeds.nodes.shape)
        if pair_history is None:
            return outputs
        return torch.cat([outputs, F.pad(pair_history, (0, 0, 1, 0))], 2)

    def _subgraph(self, sample: Sample) -> Subgraph:
        assembler = self._assembler
        seeds = sample.seeds
        roots = seeds.nodes.ravel()
        if seeds.times is None:
            chunk = fetch_chunk(assembler, sample.neighbourhood, assembler.stored_features, 0, self._surroundings)
            subgraph = chunk.claim().subgraph
        else:
            sampled = MiniBatch(
                seeds,
                seeds.nodes,
                len(seeds),
                roots=roots,
                root_times=np.repeat(seeds.times, seeds.nodes.shape[1]),
                output_rows=np.arange(len(roots)).reshape(seeds.nodes.shape),
                sample=sample.neighbourhood,
            )
            subgraph = self._pipeline.fetch(InFlight(sampled)).claim().subgraph
        return replace(subgraph, index=assembler.index(roots))

    def _node_inputs(self, sample: Sample, subgraph: Subgraph, learned: dict[str, Tensor]) -> Iterator[Input]:
        types = self._manifest.types_of(subgraph.nodes)
        graph = self._task.plan.graph
        neighbours = subgraph.neighbour_features
        for index, node_type in enumerate(graph.vertex_types):
            name = node_type.name
            is_of_type = types == self._task.alignment.stored_node_type[index]
            given = subgraph.features.get(name)
            if given is not None and self._stack:
                given = self._stack.columns[index](given)
            by_source = {
                Source(Kind.FEATURES if node_type.features else Kind.DEGREE, name): given,
                Source(Kind.LEARNED, name): learned.get(name),
                Source(Kind.HISTORY, name): subgraph.history.get(name),
            }
            for kind in graph.edge_types:
                if kind.dst == index and kind.name in neighbours:
                    by_source[Source(Kind.STORED_HOP, name, kind.name)] = neighbours[kind.name]
            for source, values in by_source.items():
                if values is not None:
                    yield Input(source, values, sample.seed_of_node[is_of_type], subgraph.nodes[is_of_type])

    def _edge_features(self, sample: Sample, index: int, block: Block, hop: Hop) -> Iterator[Input]:
        layer = self._stack.layers[index] if self._stack else None
        if layer is not None and not isinstance(layer, WithEdgeInputs):
            return
        for edge_set, values in block.edge_features.items():
            if layer is not None:
                values = layer.columns[str(edge_set)](values)
            edges = block.edge_rows[edge_set].cpu().numpy()
            source = Source(Kind.EDGE_FEATURES, self._task.plan.graph.edge_sets[edge_set].name)
            seeds = sample.seed_of_node[hop.src[edges]]
            yield Input(source, values, seeds, self._edge_rows(sample, hop, edges), index)

    def _ages(self, sample: Sample, index: int, block: Block, hop: Hop) -> Iterator[Input]:
        """An edge of a table without times, such as a foreign key, is as old as its source node."""
        if block.age is None:
            return
        manifest = self._manifest
        logarithms = block.age.log()[:, None]
        has_age = logarithms[:, 0].isfinite().cpu().numpy()
        types = np.asarray(hop.edge_type)
        tables = {}
        for edge_type in np.unique(types[has_age]).tolist():
            kind = manifest.edge_types[edge_type]
            edge_set = manifest.edge_sets[kind.edge_set]
            if edge_set.timed:
                tables[edge_type] = Source(Kind.EDGE_AGE, edge_set.name)
            else:
                tables[edge_type] = Source(Kind.AGE, manifest.node_types[kind.src].name)
        for source in dict.fromkeys(tables.values()):
            its_types = [edge_type for edge_type, table in tables.items() if table == source]
            edges = np.flatnonzero(has_age & np.isin(types, its_types))
            src = hop.src[edges]
            rows = sample.neighbourhood.nodes[src] if source.kind is Kind.AGE else self._edge_rows(sample, hop, edges)
            positions = self._assembler.mover.move(edges)
            yield Input(source, logarithms[positions], sample.seed_of_node[src], rows, index, positions)

    def _edge_rows(self, sample: Sample, hop: Hop, edges: np.ndarray) -> np.ndarray:
        """`Input.rows` for these of the hop's edges. A reverse edge has its ends the other way round in its table."""
        types = np.asarray(hop.edge_type)[edges]
        dst = np.searchsorted(hop.indptr, edges, side="right") - 1
        ends = sample.neighbourhood.nodes[np.stack([hop.src[edges], dst], axis=1)]
        origins = self._manifest.relation_of_type[types]
        is_reverse = (origins != types) & (self._manifest.set_of_type[origins] == self._manifest.set_of_type[types])
        ends[is_reverse] = ends[is_reverse, ::-1]
        return np.column_stack([hop.edge_id[edges], ends])

    def _with_values(self, block: Block, replaced: Input, values: Tensor) -> Block:
        if replaced.source.kind in AGE_KINDS:
            assert block.age is not None and replaced.edges is not None
            ages = block.age.index_copy(0, replaced.edges, values[:, 0].exp())
            return replace(block, edge_data={**block.edge_data, "age": ages})
        names = [edge_set.name for edge_set in self._task.plan.graph.edge_sets]
        return replace(block, edge_features={**block.edge_features, names.index(replaced.source.table): values})


def _taking_vectors(stack: Stack) -> Encoder:
    """The same model with the same weights, for rows whose codes are already vectors. A code has no gradient."""
    replacements: dict[int, object] = {id(tensor): tensor for tensor in (*stack.parameters(), *stack.buffers())}
    for module in stack.modules():
        if isinstance(module, ColumnEmbeddings):
            replacements[id(module)] = ColumnEmbeddings(None)
    return copy.deepcopy(stack, replacements)
