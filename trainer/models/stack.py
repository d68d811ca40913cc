"""`Stack`: what all built-in models share. `LayerStack`: one that is nothing but layers of one kind."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from graphshard.server.client import GraphClient
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.features.columns.codes import ColumnEmbeddings
from graphshard.trainer.features.columns.scales import ColumnScales, raw_columns
from graphshard.trainer.loaders.assembler import Needs
from graphshard.trainer.loaders.batch import Batch, GraphBatch, subgraph_of
from graphshard.trainer.loaders.stored_hop import HopRequest
from graphshard.trainer.loaders.subgraph import Aggregate, Block, Subgraph
from graphshard.trainer.models.edge_inputs import with_edge_inputs
from graphshard.trainer.models.encoder import Encoder, Inputs
from graphshard.trainer.models.layer import Layer, LayerShape, Linear
from graphshard.trainer.models.ops import dropout, relu_dropout, scale_columns


class Stack(Encoder):
    """A built-in model: `enter`, a `Layer` for each hop, and `finish`. Inference can run it one hop at a time.

    Attributes:
        widths: The width of each node type's inputs.
        columns: For each node type, the learned embeddings of its categories and tags.
        scales: For each node type, what brings its input columns to one size, if the model `scales_inputs`.
        entries: A module for each node type, which maps its inputs to rows of one width. Empty if none is needed.
    """

    is_built_in = True
    scales_inputs = False

    def __init__(self, plan: RunPlan, widths: dict[str, int], outputs: int) -> None:
        super().__init__()
        self.widths = widths
        self.dropout = plan.config.dropout
        self.input_dropout = plan.config.input_dropout
        is_fixed = plan.config.fixed_categories
        self.columns = nn.ModuleList(
            ColumnEmbeddings(kind.features, is_fixed=is_fixed) for kind in plan.graph.vertex_types
        )
        self.scales = nn.ModuleList()
        for kind in plan.graph.vertex_types:
            is_scaled = self.scales_inputs and raw_columns(kind) and not plan.config.normalize_features
            self.scales.append(ColumnScales(widths[kind.name]) if is_scaled else nn.Identity())
        self.entries = nn.ModuleList()
        self.layers: list[Layer] = []
        self.needs = Needs(edge_types=False, edge_features=False, node_codes=True)

    @classmethod
    def least_parameters(cls, plan: RunPlan, inputs: int) -> int:
        """A lower bound on the model's weights, if its narrowest inputs have this width."""
        return inputs * plan.config.hidden

    def set_layers(self, layers: Sequence[Layer], plan: RunPlan, takes_sums: bool = False) -> None:
        """Take a layer for each hop, from the inputs toward the seeds, and ask the loader for what they read."""
        self.layers = list(layers)
        self.hops = nn.ModuleList(layers)
        first = layers[0]
        may_store = plan.config.stored_hop and not plan.model.embeds_every_node
        self.needs = Needs(
            degrees=first.reads_degrees,
            edge_types=first.reads_edge_types,
            edge_features=plan.config.edge_features,
            node_codes=True,
            edge_codes=True,
            takes_sums=takes_sums and not any(columns.has_codes for columns in self.columns),
            source_scale=first.source_scale,
            outermost_hop=self._hop_request(first) if may_store else None,
        )

    def _hop_request(self, first: Layer) -> HopRequest:
        """What the first layer can take in place of its edges, with the same result."""
        aggregation = first.aggregation
        if not all(isinstance(entry, nn.Linear) for entry in self.entries):
            return HopRequest(None, "the model encodes each neighbour's inputs before it aggregates them")
        if aggregation is None:
            return HopRequest(None, "the first layer reads each edge by itself")
        if list(self.columns.parameters()):
            return HopRequest(None, "the vectors of categories are learned, which --fixed-categories turns off")
        aggregation = replace(aggregation, counts=aggregation.counts or bool(self.entries))
        return HopRequest(aggregation, "--input-dropout differs in each step" if self.input_dropout else "")

    def fit(self, client: GraphClient) -> None:
        for node_type, scales in enumerate(self.scales):
            if isinstance(scales, ColumnScales):
                scales.fit(client, node_type)

    def forward(self, batch: Batch, inputs: Inputs) -> Tensor:
        return self.with_hidden(batch, inputs)[0]

    def with_hidden(self, batch: Batch, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        subgraph = subgraph_of(batch)
        h = self.enter(subgraph, inputs)
        if not isinstance(batch, GraphBatch):
            return self._apply_layers(self.blocks_of(subgraph), h)
        # Small graphs come whole, as one block that every layer reuses.
        of_nodes, _ = self._apply_layers(subgraph.blocks * len(self.layers), h)
        pooled = self.pool(of_nodes, batch.graph_of_node, len(batch.index))
        return pooled, pooled

    def enter(self, subgraph: Subgraph, h: Inputs | Tensor) -> Tensor:
        """One matrix for all of the subgraph's nodes. Inputs by node type go through their entries first."""
        if isinstance(h, Tensor):
            return h
        h = {name: columns(h[name]) for name, columns in zip(self.widths, self.columns, strict=True)}
        h = subgraph.with_history(h)
        h = {name: _scaled(h[name], scales) for name, scales in zip(self.widths, self.scales, strict=True)}
        if self.training and self.input_dropout:
            h = {name: dropout(h[name], self.input_dropout) for name in self.widths}
        if self.entries:
            h = {name: entry(h[name]) for name, entry in zip(self.widths, self.entries, strict=True)}
        return subgraph.joined(h, len(subgraph.nodes))

    def blocks_of(self, subgraph: Subgraph) -> list[Block]:
        """The subgraph's blocks, after that of any stored hop, whose aggregates are of the rows that `enter` gives."""
        hop = subgraph.stored_hop
        if hop is None:
            return subgraph.blocks
        assert hop.stored
        return [replace(hop, stored=[self._enter_aggregate(each) for each in hop.stored]), *subgraph.blocks]

    def _enter_aggregate(self, aggregate: Aggregate) -> Aggregate:
        index = list(self.widths).index(aggregate.source)
        scales = self.scales[index]
        if isinstance(scales, ColumnScales):
            aggregate = _through_scales(aggregate, scales)
        if self.entries:
            aggregate = _through_linear(aggregate, self.entries[index])
        return aggregate

    def activate(self, hop: int, h: Tensor) -> Tensor:
        """The input of the next hop, from the output of this one."""
        rate = self._rate_after(hop)
        return h if rate is None else relu_dropout(h, rate)

    def _rate_after(self, hop: int) -> float | None:
        """The rate of the dropout that follows this hop's ReLU, or None if it has no ReLU."""
        if hop == len(self.layers) - 1 or not self.layers[hop].is_activated:
            return None
        return self.dropout if self.training else 0

    def finish(self, last_input: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """Some nodes' outputs and embeddings, from their rows before and after the last hop."""
        return h, h

    def pool(self, of_nodes: Tensor, graph_of_node: Tensor, graphs: int) -> Tensor:
        """A row for each small graph, from the outputs of its nodes, which follow each other."""
        pooled = of_nodes.new_zeros((graphs, of_nodes.shape[1]))
        return pooled.index_add(0, graph_of_node, of_nodes.relu())

    def _apply_layers(self, blocks: list[Block], h: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of the last block's destinations, and their embeddings."""
        last_input = h
        for hop, (layer, block) in enumerate(zip(self.layers, blocks, strict=True)):
            last_input = h
            h = layer(block, h, self._rate_after(hop))
        return self.finish(last_input[: len(h)], h)


class LayerStack(Stack):
    """Layers of the class that the model's spec names, with a ReLU and dropout between them."""

    def __init__(self, plan: RunPlan, widths: dict[str, int], outputs: int) -> None:
        super().__init__(plan, widths, outputs)
        config = plan.config
        inputs = next(iter(self.widths.values()))
        if len(widths) > 1:
            # Node types differ in width and meaning, so each has its own linear map to the hidden width.
            self.entries.extend(Linear(width, config.hidden) for width in self.widths.values())
            inputs = config.hidden

        depth = _depth(plan)
        sizes = [inputs, *[config.hidden] * (depth - 1), outputs]
        shapes = [LayerShape(sizes[i], sizes[i + 1], len(plan.graph.edge_types), i == depth - 1) for i in range(depth)]
        hops_of_layers = [plan.model.load().build(shape, config) for shape in shapes]
        for hops, shape in zip(hops_of_layers, shapes, strict=True):
            hops[-1] = with_edge_inputs(hops[-1], shape.outputs, plan)
        takes_sums = all(hop.sums_inputs for hop in hops_of_layers[0]) and not self.entries
        self.set_layers([hop for hops in hops_of_layers for hop in hops], plan, takes_sums)
        self._depth = depth
        self._hidden_width = config.hidden

    @classmethod
    def least_parameters(cls, plan: RunPlan, inputs: int) -> int:
        hidden = plan.config.hidden
        matrices = plan.model.load().matrices(plan.config, len(plan.graph.edge_types))
        wide_layers = _depth(plan)
        if plan.config.task == "node":
            wide_layers -= 1  # the last is only as wide as the labels
        if not wide_layers:
            return matrices * inputs
        return matrices * (inputs * hidden + (wide_layers - 1) * hidden**2)

    def finish(self, last_input: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """Embeddings are the last hidden layer. A model of one layer has none, and must not give its inputs away."""
        if self._depth == 1:
            return h, h
        return h, last_input[:, : self._hidden_width]


def _scaled(rows: Tensor, scales: nn.Module) -> Tensor:
    return scale_columns(rows, scales.scale, scales.shift) if isinstance(scales, ColumnScales) else rows


def _through_scales(aggregate: Aggregate, scales: ColumnScales) -> Aggregate:
    """The aggregate of the neighbours' scaled inputs. Scales are positive, so this holds for a maximum too."""
    results = aggregate.values.shape[1] // len(scales.scale)
    scale = scales.scale.repeat(results)
    shift = scales.shift.repeat(results)
    return replace(aggregate, values=scale_columns(aggregate.values, scale, shift, _offsets_in(aggregate)))


def _through_linear(aggregate: Aggregate, entry: nn.Module) -> Aggregate:
    """The sum or mean of `entry`, a linear map, of the neighbours' inputs."""
    values = entry(aggregate.values)  # it has the bias once
    bias = entry(aggregate.values.new_zeros((1, aggregate.values.shape[1])))
    further = (_offsets_in(aggregate) - 1)[:, None].to(values.dtype)
    return replace(aggregate, values=values.addcmul_(further, bias))


def _offsets_in(aggregate: Aggregate) -> Tensor:
    """How often each row holds what is added to every neighbour: a sum once for each, and an empty row never."""
    assert aggregate.count is not None
    return aggregate.count.clamp(max=1) if aggregate.weight is None else aggregate.weight


def _depth(plan: RunPlan) -> int:
    return len(plan.config.fanout) // plan.model.hops_per_layer(plan.config)
