"""Fills in the arguments of a model that is written as PyG's are: `forward(x, edge_index, ...)`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from graphshard.errors import InputError
from graphshard.trainer.loaders import convert
from graphshard.trainer.loaders.batch import Batch, GraphBatch, subgraph_of
from graphshard.trainer.models.encoder import Inputs


def takes_edge_index(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(name in ("edge_index", "edge_index_dict") for name in list(parameters)[1:])


def takes_data(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return list(parameters) == ["data"]


def as_data(batch: Batch, inputs: Inputs) -> Any:
    """`batch.to_pyg()`, with learned inputs in it too."""
    data = batch.to_pyg()
    for store, name in zip(data.node_stores, subgraph_of(batch).rows_of_type, strict=True):
        store.x = inputs[name]
    return data


def pyg_arguments(
    model: str, parameters: Mapping[str, inspect.Parameter], batch: Batch, inputs: Inputs
) -> dict[str, Any]:
    """The arguments for `forward`: the node inputs first, and the others chosen by parameter name."""
    subgraph, (first, *others) = subgraph_of(batch), parameters
    block = convert.one_block(subgraph)
    offered: dict[str, Callable[[], Any]] = {}
    if "edge_index_dict" in parameters:
        edges = list(convert.typed_edges(subgraph, block))
        x: Inputs | Tensor = inputs
        offered["edge_index_dict"] = lambda: {name: torch.stack([src, dst]) for name, src, dst, _ in edges}
        offered["edge_attr_dict"] = lambda: {name: values["x"] for name, _, _, values in edges if "x" in values}
    else:
        if len({rows.shape[1] for rows in inputs.values()}) > 1:
            raise InputError(f"The node types' inputs differ in width. Make {model} take `x_dict, edge_index_dict`.")
        x = subgraph.joined(inputs, len(subgraph.nodes))
        offered["edge_index"] = lambda: torch.stack([block.src, block.dst])
        offered["edge_type"] = lambda: block.edge_type if len(block.edge_type) else torch.zeros_like(block.src)
        if len(subgraph.manifest.edge_sets) == 1 and block.edge_features:
            offered["edge_attr"] = lambda: block.edge_features[0]
        if block.age is not None:
            offered["edge_age"] = lambda: block.age
    if isinstance(batch, GraphBatch):
        offered["batch"] = lambda: batch.graph_of_node
        offered["batch_dict"] = lambda: subgraph.by_type(batch.graph_of_node)
    for name in others:
        parameter = parameters[name]
        is_optional = parameter.default is not parameter.empty or parameter.kind in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        )
        if name not in offered and not is_optional:
            raise InputError(f"{model}.forward takes `{name}`, and this graph and task give only {', '.join(offered)}.")
    return {first: x, **{name: offered[name]() for name in others if name in offered}}
