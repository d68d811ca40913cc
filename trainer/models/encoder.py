"""Encoders turn a subgraph's inputs into a row for each seed. The built-in ones are stacks of layers."""

from torch import Tensor, nn

from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.loaders.assembler import Needs
from graphshard.trainer.loaders.batch import Batch, subgraph_of
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.models import layers
from graphshard.trainer.models.edge_inputs import WithEdgeInputs
from graphshard.trainer.models.layers import Layer
from graphshard.trainer.models.ops import relu_dropout

Inputs = dict[str, Tensor]  # by node type


class Encoder(nn.Module):
    needs = Needs()
    has_hop_steps = True
    splits_edge_types = False  # whether it may take each edge type as a DGL graph of its own

    def forward(self, batch: Batch, inputs: Inputs) -> Tensor:
        raise NotImplementedError

    def hop_step(self, hop: int, subgraph: Subgraph, h: Inputs | Tensor) -> Tensor:
        """One hop, counted from the inputs, over a subgraph with one block. Hop 0 gets the inputs.

        Inference drives a `Stack`'s layers directly instead, since those can take a hub in chunks.
        """
        raise NotImplementedError

    def last_hidden(self, h: Tensor) -> Tensor:
        """The rows that `predict --embeddings` writes, given the input to the last hop."""
        return h

    def shows_hidden(self, timed: bool) -> bool:
        """Whether inference has such rows."""
        return True

    def own_module(self) -> nn.Module:
        """The module to save in model.pt: the user's own, or else this one."""
        return self


class Stack(Encoder):
    def __init__(self, config: TrainConfig, widths: dict[str, int], outputs: int, graph: Manifest, timed: bool) -> None:
        super().__init__()
        edge_types = len(graph.edge_types)
        self.dropout = config.dropout
        # Node types differ in width and meaning, so each has its own linear map to the hidden width.
        self.entries = nn.ModuleList(nn.Linear(width, config.hidden) for width in widths.values() if len(widths) > 1)
        self.type_names = list(widths)
        hops_per_layer = config.order - 1 if config.model == "cheb" else 1
        depth = len(config.fanout) // hops_per_layer
        sizes = [
            config.hidden if self.entries else next(iter(widths.values())),
            *[config.hidden] * (depth - 1),
            outputs,
        ]
        self.hidden_width = sizes[-2]
        self.layers: list[Layer] = [
            layer for i in range(depth) for layer in _layers(config, sizes[i], sizes[i + 1], edge_types, i == depth - 1)
        ]
        if reads_edges := timed or config.edge_features:
            for hop, width in zip(range(hops_per_layer - 1, len(self.layers), hops_per_layer), sizes[1:], strict=True):
                self.layers[hop] = WithEdgeInputs(self.layers[hop], width, graph, timed, config.edge_features)
        self.hops = nn.ModuleList(self.layers)
        first = self.layers[0]
        self.needs = Needs(
            degrees=first.reads_degrees,
            edge_types=first.reads_edge_types,
            edge_features=config.edge_features,
            takes_sums=first.sums_inputs and not self.entries and not reads_edges,
            source_scale=first.source_scale,
        )

    def enter(self, subgraph: Subgraph, h: Inputs | Tensor) -> Tensor:
        if isinstance(h, dict) and self.entries:
            h = {name: entry(h[name]) for name, entry in zip(self.type_names, self.entries, strict=True)}
        return subgraph.joined(h, len(subgraph.nodes))

    def activate(self, hop: int, h: Tensor) -> Tensor:
        if hop == len(self.layers) - 1 or not self.layers[hop].is_activated:
            return h
        return relu_dropout(h, self.dropout if self.training else 0)

    def forward(self, batch: Batch, inputs: Inputs) -> Tensor:
        return self.last_two(subgraph_of(batch), inputs)[1]

    def last_two(self, subgraph: Subgraph, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The last hop's input and output."""
        before = h = self.enter(subgraph, inputs)
        for hop, (layer, block) in enumerate(zip(self.layers, subgraph.blocks, strict=True)):
            before, h = h, self.activate(hop, layer(block, h))
        return before, h

    def last_hidden(self, h: Tensor) -> Tensor:
        return h[:, : self.hidden_width]


def least_parameters(config: TrainConfig, inputs: int, edge_types: int) -> int:
    """A lower bound on the weights of a built-in model, to refuse one that cannot fit before it is made."""
    depth = len(config.fanout) // (config.order - 1 if config.model == "cheb" else 1)
    relations = 1 + (config.bases or edge_types) // (config.blocks or 1)
    matrices = {"sage": 2, "cheb": config.order, "rgcn": relations}.get(config.model or "", 1)
    hidden_layers = depth - (config.task == "node")  # a node model's last layer is only as wide as its labels
    return matrices * (inputs * (config.hidden if hidden_layers else 1) + max(hidden_layers - 1, 0) * config.hidden**2)


def _layers(config: TrainConfig, inputs: int, outputs: int, edge_types: int, is_last: bool) -> list[Layer]:
    match config.model:
        case "sage":
            return [layers.Sage(inputs, outputs)]
        case "gcn" | "vgae":
            return [layers.Gcn(inputs, outputs)]
        case "gat":
            return [layers.Gat(inputs, outputs, 1 if is_last else config.heads)]
        case "gin":
            return [layers.Gin(inputs, config.hidden, outputs)]
        case "cheb":
            return [layers.ChebHop(inputs, outputs, hop, config.order) for hop in range(config.order - 1)]
        case "rgcn":
            return [layers.Rgcn(inputs, outputs, edge_types, config.bases, config.blocks)]
    raise AssertionError(config.model)
