"""The registry of built-in models: what each one needs, stated without importing torch."""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphshard.errors import InputError


@dataclass(frozen=True)
class ModelSpec:
    """What a run must know about a model before the model is built.

    Attributes:
        layer: Its file in `trainer/models/built_in` and its class there, like `sage:Sage`: a `Layer` to stack, or a
            whole `Stack`. None for a user's own model.
        options: The settings that belong to it. Other models refuse them.
        divisors: Those of its options that must divide --hidden.
        exclusive: Those of its options of which only one may be given.
        hops_per_layer: Given the `TrainConfig`, how many entries of --fanout one layer spans.
        reads_edge_types: Whether its weights depend on the graph's edge types.
        is_variational: Whether it outputs a mean and a variance, and so needs the variational decoder.
        embeds_every_node: Whether it learns a vector for each node, even for one that has features.
        task: The only task that it can learn, if there is only one.
        defaults: Its own defaults of settings whose default otherwise depends on the task.
    """

    layer: str | None
    options: tuple[str, ...] = ()
    divisors: tuple[str, ...] = ()
    exclusive: tuple[str, ...] = ()
    hops_per_layer: Callable[[Any], int] = lambda config: 1
    reads_edge_types: bool = False
    is_variational: bool = False
    embeds_every_node: bool = False
    task: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_built_in(self) -> bool:
        return self.layer is not None

    def load(self) -> Any:
        """Import the class that `layer` names, and with it torch."""
        return pkgutil.resolve_name(f"graphshard.trainer.models.built_in.{self.layer}")


MODELS = {
    "residual": ModelSpec("residual:Residual", options=("input_dropout",), reads_edge_types=True),
    "appnp": ModelSpec("appnp:Appnp", options=("input_dropout",)),
    "sage": ModelSpec("sage:Sage"),
    "gcn": ModelSpec("gcn:Gcn"),
    "gat": ModelSpec("gat:Gat", options=("heads",), divisors=("heads",)),
    "gin": ModelSpec("gin:Gin"),
    "cheb": ModelSpec("cheb:ChebHop", options=("order",), hops_per_layer=lambda config: config.order - 1),
    "rgcn": ModelSpec(
        "rgcn:Rgcn",
        options=("bases", "blocks"),
        divisors=("blocks",),
        exclusive=("bases", "blocks"),
        reads_edge_types=True,
    ),
    "embedding": ModelSpec("embedding:Embedding", embeds_every_node=True, task="link"),
    "vgae": ModelSpec(
        "gcn:Gcn", is_variational=True, task="link", defaults={"exclude_targets": "none", "metric": "roc_auc"}
    ),
}
OWN_MODEL = ModelSpec(None, options=("model_args",), reads_edge_types=True)
WIDEST_DIRECT_INPUTS = 2  # times --hidden: up to here, the first block of `residual` reads the inputs as they are
DEFAULT_MODEL = "sage"
DEFAULT_TYPED_MODEL = "rgcn"


def model_spec(name: str | None) -> ModelSpec:
    """The spec of a --model: a built-in name, FILE.py:Class or MODULE:Class."""
    if name in MODELS:
        return MODELS[name]
    if name and (".py:" in name or re.fullmatch(r"[A-Za-z_][\w.]*:\w+", name)):
        return OWN_MODEL
    raise InputError(f"--model must be one of {', '.join(MODELS)}, or FILE.py:Class or MODULE:Class; not {name!r}.")


def options_of_other_models(spec: ModelSpec) -> dict[str, str]:
    """Each setting that belongs to a built-in model and not to this one, with the name of a model that has it."""
    return {option: name for name, other in MODELS.items() for option in other.options if option not in spec.options}
