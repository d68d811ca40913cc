"""`OwnModel`: fits a user's DGL, PyG or plain torch model to the built-in loop."""

import inspect
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from graphshard.common.dgl_import import dgl_for
from graphshard.errors import InputError
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.schema import schema_of
from graphshard.trainer.loaders import convert
from graphshard.trainer.loaders.assembler import Needs
from graphshard.trainer.loaders.batch import Batch, GraphBatch, node_batch, subgraph_of, without_labels
from graphshard.trainer.loaders.stored_hop import HopRequest, NeighbourColumns
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.models.encoder import Encoder, Inputs
from graphshard.trainer.models.own_class import construct, load_class
from graphshard.trainer.models.own_loss import OwnLoss, defines_loss, first_output
from graphshard.trainer.models.pyg_arguments import pyg_arguments, pyg_data
from graphshard.trainer.runtime.placement import Placement

_BATCH_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm, nn.LazyBatchNorm1d)


class _Takes(Enum):
    """The form in which a model's `forward` takes a batch."""

    EDGE_INDEX = auto()
    PYG_DATA = auto()
    BATCH = auto()
    DGL_GRAPH = auto()
    DGL_BLOCKS = auto()


class OwnModel(Encoder):
    """The user's module, called as the names of its arguments ask.

    Attributes:
        has_layer_step: Whether it can be run one hop at a time.
        splits_edge_types: Whether it may take each edge type as a graph of its own.
        is_pyg: Whether it takes edges as a list, and so counts any degrees from that list.
        own_loss: Its `loss` method, if it has one.
        node_types: The names of the graph's node types.
    """

    def __init__(self, plan: RunPlan, placement: Placement, widths: dict[str, int], outputs: int) -> None:
        """`widths` are those of each node type's inputs."""
        super().__init__()
        config = plan.config
        self.name = config.model or ""
        model_class = load_class(self.name, placement)
        reduction = getattr(model_class, "stored_hop", None)
        stored_hop = None if reduction is None else HopRequest.of_user(reduction, config.stored_hop)
        self._depth = _depth(self.name, model_class, len(config.fanout), stored_hop is not None)
        schema = schema_of(plan.graph)
        self._neighbour_columns = NeighbourColumns(schema) if stored_hop else None
        if self._neighbour_columns:
            widths = self._neighbour_columns.widths(widths)
        offered = {
            "in_features": widths if len(widths) > 1 else next(iter(widths.values())),
            "hidden": config.hidden,
            "out_features": outputs,
            "layers": self._depth,
            "dropout": config.dropout,
            "schema": schema,
        }
        self.model: Any = construct(self.name, model_class, offered, config.model_args)

        self.own_loss = OwnLoss(self.name, self.model) if defines_loss(self.model) else None
        self.node_types = list(widths)
        self._outputs = outputs
        self._pools = config.task == "graph"
        self._is_typed = len(widths) > 1 or len(schema.edge_types) > 1
        self._flattens = bool(getattr(model_class, "homogeneous", False))
        self._parameters_of_forward = inspect.signature(self.model.forward).parameters
        self._takes = _form_of(self.name, self._parameters_of_forward, self._pools)
        self.has_layer_step = hasattr(self.model, "layer_step")
        self.splits_edge_types = self._is_typed and not self._flattens
        self.is_pyg = self._takes in (_Takes.EDGE_INDEX, _Takes.PYG_DATA)
        has_batch_norm = any(isinstance(layer, _BATCH_NORMS) for layer in self.model.modules())
        self.needs = Needs(
            outermost_hop=stored_hop, least_seeds=2 if has_batch_norm else 1, index=self._takes is _Takes.BATCH
        )

    def require_support(self, device: torch.device) -> None:
        """Raise now, not at the first batch, if the model takes DGL graphs and DGL cannot make them on `device`."""
        if self._takes in (_Takes.DGL_GRAPH, _Takes.DGL_BLOCKS):
            dgl_for(device)

    def own_module(self) -> nn.Module:
        return self.model

    def forward(self, batch: Batch, inputs: Inputs) -> Tensor:
        return self.with_returned(batch, inputs)[0]

    def with_returned(self, batch: Batch, inputs: Inputs) -> tuple[Tensor, Any]:
        """The output that the task scores, and all that the user's `forward` returned."""
        subgraph = subgraph_of(batch)
        returned = self._call(batch, self._all_columns(subgraph, inputs))
        out = first_output(returned, self.node_types)
        self._require_tensors(out)
        if self._pools:
            rows = len(batch.index)
        else:
            rows = subgraph.num_outputs
            out = subgraph.joined(out, rows)
        if out.shape != (rows, self._outputs):
            raise InputError(
                f"{self.name} returned shape {tuple(out.shape)}, and this task needs ({rows}, {self._outputs}): "
                f"a row for each {'graph' if self._pools else 'seed'}, `out_features` wide."
            )
        return out, returned

    def layer_step(self, hop: int, subgraph: Subgraph, h: Inputs | Tensor) -> Tensor:
        """One hop, counted from the inputs, over a subgraph with one block. Hop 0 gets the inputs by node type."""
        block = convert.dgl_block(subgraph, subgraph.blocks[0], self._flattens)
        if isinstance(h, dict):
            h = self._all_columns(subgraph, h)
        out = self.model.layer_step(hop, block, self._in_models_form(subgraph, h, self._is_typed))
        return subgraph.joined(out, subgraph.num_outputs).flatten(1)

    def embeddings(self, last_input: Inputs | Tensor, outputs: Tensor) -> Tensor:
        """The input of the last `layer_step`. In a model of one layer that may hold the raw inputs, so its outputs."""
        if self._depth == 1:
            return outputs
        assert isinstance(last_input, Tensor)
        return last_input[: len(outputs)]

    def _all_columns(self, subgraph: Subgraph, inputs: Inputs) -> Inputs:
        """The nodes' own inputs, and then any history or stored hop."""
        inputs = subgraph.with_history(inputs)
        return self._neighbour_columns.added_to(inputs, subgraph) if self._neighbour_columns else inputs

    def _call(self, batch: Batch, inputs: Inputs) -> Any:
        if self._takes is _Takes.EDGE_INDEX:
            return self.model(**pyg_arguments(self.name, self._parameters_of_forward, batch, inputs))
        if self._takes is _Takes.PYG_DATA:
            return self.model(pyg_data(batch, inputs))
        structure: Any
        if self._takes is _Takes.BATCH:
            # It gets what `predict` could give it: no labels, and no pairs of nodes.
            structure = without_labels(batch) if isinstance(batch, GraphBatch) else node_batch(subgraph_of(batch))
        elif self._takes is _Takes.DGL_GRAPH:
            structure = batch.dgl_graph(homogeneous=self._flattens)
        else:
            structure = batch.dgl_blocks(homogeneous=self._flattens)
        if len(self._parameters_of_forward) == 1:
            return self.model(structure)
        as_dict = self._is_typed and self._takes is not _Takes.BATCH
        return self.model(structure, self._in_models_form(subgraph_of(batch), inputs, as_dict))

    def _in_models_form(self, subgraph: Subgraph, h: Inputs | Tensor, as_dict: bool) -> Inputs | Tensor:
        """The inputs as the user's model takes them: a dict by node type for heterograph blocks, else one matrix."""
        if (as_dict or len(subgraph.rows_of_type) > 1) and not self._flattens:
            return h if isinstance(h, dict) else subgraph.by_type(h)
        return subgraph.joined(h, len(subgraph.nodes))

    def _require_tensors(self, out: Any) -> None:
        if isinstance(out, Tensor):
            return
        is_by_type = isinstance(out, dict) and out and all(isinstance(rows, Tensor) for rows in out.values())
        if is_by_type and not self._pools:
            return
        allowed = "a tensor" if self._pools else "a tensor, or a dict of tensors by node type"
        raise InputError(
            f"{self.name}.forward returned a {type(out).__name__}, and must return {allowed}. "
            "Further outputs may follow that in a tuple."
        )


def _depth(model: str, model_class: type, hops: int, has_stored_hop: bool) -> int:
    """The number of layers over the `hops` of --fanout. A stored hop is an input, and takes none."""
    if has_stored_hop and hops < 2:
        raise InputError(f"{model} has a stored_hop, so --fanout needs a hop before its last, as in 10,all.")
    hops_per_layer = getattr(model_class, "hops_per_layer", 1)
    depth, surplus = divmod(hops - has_stored_hop, hops_per_layer)
    if surplus:
        besides = ", and then `all`" if has_stored_hop else ""
        raise InputError(f"A layer of {model} spans {hops_per_layer} hops: give --fanout a multiple of that{besides}.")
    return depth


def _form_of(model: str, parameters: Mapping[str, inspect.Parameter], pools: bool) -> _Takes:
    names = list(parameters)
    if not names:
        raise InputError(f"{model}.forward must take (blocks, x), (graph, x), (x, edge_index) or (batch, x).")
    if "edge_index" in names[1:] or "edge_index_dict" in names[1:]:
        return _Takes.EDGE_INDEX
    if names == ["data"]:
        return _Takes.PYG_DATA
    if names[0] == "batch":
        return _Takes.BATCH
    if names[0] in ("graph", "g") or pools:
        return _Takes.DGL_GRAPH
    return _Takes.DGL_BLOCKS
