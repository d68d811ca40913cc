"""Builds the encoder that a run's settings name."""

from graphshard.common.machine import require_memory
from graphshard.common.settings import flag
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.schema import schema_of
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.history.layout import history_widths
from graphshard.trainer.models.built_in.no_hops import NoHops
from graphshard.trainer.models.encoder import Encoder
from graphshard.trainer.models.own_model import OwnModel
from graphshard.trainer.models.stack import LayerStack, Stack
from graphshard.trainer.runtime.device import free_memory_on

_BYTES_PER_WEIGHT = 16  # with its gradient and Adam's two moments


def make_encoder(plan: RunPlan, outputs: int, features: FeatureStack) -> Encoder:
    """A fresh model that gives `outputs` values for each node or small graph. It draws from torch's generator."""
    config = plan.config
    schema = schema_of(plan.graph)
    widths = {name: schema.feature_widths.get(name, config.hidden) for name in schema.num_nodes}
    for name, figures in history_widths(plan).items():
        widths[name] += figures
    if not plan.model.is_built_in:
        own_model = OwnModel(plan, features.placement, widths, outputs)
        own_model.require_support(features.device)
        return own_model
    remedy = "Lower --hidden"
    stack = _stack_class(plan)
    if stack is LayerStack and plan.model.options:
        remedy += f", or change {' or '.join(map(flag, plan.model.options))}"
    size = _BYTES_PER_WEIGHT * stack.least_parameters(plan, min(widths.values()))
    require_memory(size, f"A model of --hidden {config.hidden}", remedy, free_memory_on(features.device))
    return stack(plan, widths, outputs)


def _stack_class(plan: RunPlan) -> type[Stack]:
    if not plan.config.fanout and not plan.model.embeds_every_node:
        return NoHops
    named = plan.model.load()
    return named if issubclass(named, Stack) else LayerStack
