"""`--model FILE.py:Class`: loads a user's DGL or torch model and fits it to the built-in loop."""

import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from graphshard.common.dgl_import import dgl_for, prepare_dgl
from graphshard.common.yaml_files import require_bounded
from graphshard.errors import InputError
from graphshard.trainer.config.schema import Schema
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.loaders import convert
from graphshard.trainer.loaders.assembler import Needs
from graphshard.trainer.loaders.batch import Batch, subgraph_of
from graphshard.trainer.loaders.subgraph import Subgraph
from graphshard.trainer.models.encoder import Encoder, Inputs
from graphshard.trainer.models.pyg_arguments import as_data, pyg_arguments, takes_data, takes_edge_index
from graphshard.trainer.runtime.placement import Placement

_GRAPH_NAMES = ("graph", "g")
_PYG_NAMES = {
    "in_channels": "in_features",
    "hidden_channels": "hidden",
    "out_channels": "out_features",
    "num_layers": "layers",
}


class Custom(Encoder):
    def __init__(
        self, config: TrainConfig, placement: Placement, schema: Schema, widths: dict[str, int], outputs: int
    ) -> None:
        super().__init__()
        self.name = config.model or ""
        file, _, class_name = self.name.rpartition(":")
        model_class = _load_class(placement.user_file(Path(file)), class_name)
        hops_per_layer = getattr(model_class, "hops_per_layer", 1)
        if len(config.fanout) % hops_per_layer:
            raise InputError(f"A layer of {self.name} spans {hops_per_layer} hops: give --fanout a multiple of that.")
        self._is_typed = len(widths) > 1 or len(schema.edge_types) > 1
        self._flattens = bool(getattr(model_class, "homogeneous", False))
        offered = {
            "in_features": widths if len(widths) > 1 else next(iter(widths.values())),
            "hidden": config.hidden,
            "out_features": outputs,
            "layers": len(config.fanout) // hops_per_layer,
            "dropout": config.dropout,
            "schema": schema,
        }
        self.model: Any = _construct(self.name, model_class, offered, config.model_args)
        self.has_hop_steps = hasattr(self.model, "layer_step")
        self.splits_edge_types = self._is_typed and not self._flattens
        if any(
            isinstance(layer, nn.BatchNorm1d | nn.SyncBatchNorm | nn.LazyBatchNorm1d) for layer in self.model.modules()
        ):
            self.needs = Needs(least_seeds=2)
        self._outputs, self._hops = outputs, len(config.fanout)
        self._pools = config.task == "graph"
        self._arguments = inspect.signature(self.model.forward).parameters
        if not self._arguments:
            raise InputError(f"{self.name}.forward must take (blocks, x), (graph, x), (x, edge_index) or (batch, x).")

    def require_support(self, device: torch.device) -> None:
        """Raise now, not at the first batch, if the model takes DGL graphs and DGL cannot make them on `device`."""
        if not (
            takes_edge_index(self._arguments) or takes_data(self._arguments) or next(iter(self._arguments)) == "batch"
        ):
            dgl_for(device)

    def shows_hidden(self, timed: bool) -> bool:
        return self.has_hop_steps and self._hops > 1 and not timed

    def own_module(self) -> nn.Module:
        return self.model

    def _call(self, batch: Batch, inputs: Inputs) -> Any:
        first = next(iter(self._arguments))
        if takes_edge_index(self._arguments):
            return self.model(**pyg_arguments(self.name, self._arguments, batch, inputs))
        if takes_data(self._arguments):
            return self.model(as_data(batch, inputs))
        if first == "batch":
            structure: Any = batch
        elif first in _GRAPH_NAMES or self._pools:
            structure = batch.dgl_graph(homogeneous=self._flattens)
        else:
            structure = batch.dgl_blocks(homogeneous=self._flattens)
        x = self._as_given(subgraph_of(batch), inputs, as_dict=self._is_typed and first != "batch")
        return self.model(structure, x) if len(self._arguments) > 1 else self.model(structure)

    def forward(self, batch: Batch, inputs: Inputs) -> Tensor:
        out, subgraph = self._call(batch, inputs), subgraph_of(batch)
        rows = len(batch.index) if self._pools else subgraph.num_outputs
        out = out if self._pools else subgraph.joined(out, rows)
        if out.shape != (rows, self._outputs):
            raise InputError(
                f"{self.name} returned shape {tuple(out.shape)}, and this task needs ({rows}, {self._outputs}): "
                f"a row for each {'graph' if self._pools else 'seed'}, `out_features` wide."
            )
        return out

    def hop_step(self, hop: int, subgraph: Subgraph, h: Inputs | Tensor) -> Tensor:
        block = convert.dgl_block(subgraph, subgraph.blocks[0], self._flattens)
        out = self.model.layer_step(hop, block, self._as_given(subgraph, h, self._is_typed))
        return subgraph.joined(out, subgraph.num_outputs).flatten(1)

    def _as_given(self, subgraph: Subgraph, h: Inputs | Tensor, as_dict: bool) -> Inputs | Tensor:
        """The inputs as the user's model takes them: a dict by node type for heterograph blocks, else one matrix."""
        if (as_dict or len(subgraph.rows_of_type) > 1) and not self._flattens:
            return h if isinstance(h, dict) else subgraph.by_type(h)
        return subgraph.joined(h, len(subgraph.nodes))


def _load_class(path: Path, class_name: str) -> type[nn.Module]:
    if not path.is_file():
        raise InputError(f"There is no model file {path} on this host. Put it on a shared disk, or use --stage.")
    prepare_dgl()
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    spec = importlib.util.spec_from_file_location("graphshard_user_model", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"{path} defines no torch.nn.Module named {class_name!r}.")
    return found


def _construct(name: str, model_class: type[nn.Module], offered: dict[str, Any], extra: dict[str, Any]) -> nn.Module:
    signature = inspect.signature(model_class)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    required = [key for key, parameter in signature.parameters.items() if parameter.default is parameter.empty]
    arguments |= {key: offered[_PYG_NAMES[key]] for key in required if key in _PYG_NAMES}
    arguments |= {key: _typed(value) for key, value in extra.items()}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"Cannot construct {name}: {error}. It is given those of {', '.join(offered)} that it names; "
            "pass others with --model-args NAME=VALUE."
        ) from None
    return model_class(**arguments)


def _typed(value: Any) -> Any:
    """Convert a --model-args value from text to the number, boolean or list that it spells."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    for parse in (int, float, _from_yaml):
        try:
            return parse(value)
        except (ValueError, yaml.YAMLError):
            continue
    return value


def _from_yaml(text: str) -> Any:
    require_bounded(text, "--model-args")
    return yaml.safe_load(text)
