"""Makes the `Target` that a run's settings name."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.times import follows_order
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.history.labels import EarlierLabels, absent_nodes
from graphshard.trainer.history.layout import history_layout
from graphshard.trainer.history.reader import History
from graphshard.trainer.overlay.lookup import lookup_of
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.targets.base import Target
from graphshard.trainer.targets.edge import EdgeTarget
from graphshard.trainer.targets.graph import GraphTarget
from graphshard.trainer.targets.link import LinkTarget, PairSettings, SeenInOrder
from graphshard.trainer.targets.node import NodeTarget
from graphshard.trainer.targets.times import SeedTimes, edge_times, in_time, listed_times, node_times

if TYPE_CHECKING:
    from graphshard.trainer.run.run_labels import RunLabels


def make_target(
    plan: RunPlan, features: FeatureStack, alignment: Alignment, earlier: EarlierLabels | None = None
) -> Target:
    """The target of a run whose seeds are in the parts, or of any run for `predict`.

    A run with --label-window needs its `earlier` labels, from `earlier_labels`.
    """
    config = plan.config
    history = _history(plan, features, alignment, earlier)
    if config.task == "graph":
        return GraphTarget(features)
    if config.task == "node":
        assert plan.labels
        times = node_times(features.client, plan.is_timed, plan.labels.timed, stops_at_end=config.history)
        node_type = alignment.stored_node_type[plan.node_type]
        return NodeTarget(features, (node_type,), _seen_graph(plan, features, times, history), times)
    times = edge_times(features.client, plan.is_timed, stops_at_end=config.history)
    seen = _seen_graph(plan, features, times, history)
    if config.task == "edge":
        return EdgeTarget(features, plan.edge_types, seen, times)
    pairs = PairSettings.of(config, follows_order(plan.graph, config))
    return LinkTarget(features, plan.edge_types, seen, times, pairs)


def make_listed_target(plan: RunPlan, features: FeatureStack, ranks: Ranks, listed: "RunLabels") -> Target:
    """A collective: the target of training on the labels of --labels."""
    from graphshard.trainer.targets.listed import ListedTarget, find_listed_nodes  # loads pyarrow

    nodes = find_listed_nodes(features, ranks, listed)
    times = listed_times(features.client, listed, nodes, stops_at_end=plan.config.history)
    alignment = Alignment.identity(features.client.manifest)
    history = _history(plan, features, alignment, _as_history(plan, features, listed, nodes))
    return ListedTarget(features, _seen_graph(plan, features, times, history), times, listed, nodes)


def earlier_labels(
    plan: RunPlan, features: FeatureStack, alignment: Alignment, ranks: Ranks, listed: "RunLabels"
) -> EarlierLabels | None:
    """A collective, for `predict`: the run's labels as history.

    A new row may bring a node that the parts lack.
    """
    from graphshard.partition.store.id_index import IdIndex  # loads pyarrow

    ids = listed.columns["id"].combine_chunks()
    nodes = lookup_of(features.client, ranks).find(alignment.stored_node_type[listed.node_type], ids)
    is_absent = nodes < 0
    absent = IdIndex(ids.filter(is_absent)) if is_absent.any() else None
    if absent:
        nodes[is_absent] = absent_nodes(absent, absent.ids)
    labels = _as_history(plan, features, listed, nodes)
    return labels and replace(labels, absent=absent)


def _as_history(plan: RunPlan, features: FeatureStack, listed: "RunLabels", nodes: np.ndarray) -> EarlierLabels | None:
    config = plan.config
    if not config.label_window:
        return None
    assert plan.graph.clock and features.client.manifest.clock and config.history_windows
    clocks = (plan.graph.clock, features.client.manifest.clock)
    return EarlierLabels.of_run(listed, nodes, config.label_window, config.history_windows, *clocks)


def _history(
    plan: RunPlan, features: FeatureStack, alignment: Alignment, earlier: EarlierLabels | None
) -> History | None:
    layout = history_layout(plan)
    return History(layout, features.client, alignment, earlier) if layout else None


def _seen_graph(plan: RunPlan, features: FeatureStack, times: SeedTimes, history: History | None) -> SeenGraph:
    config = plan.config
    manifest = features.client.manifest
    if plan.seeds_are_edges:
        seen = SeenGraph.for_links(manifest, config.fanout, config.weighted, plan.graph)
    else:
        seen = SeenGraph.for_nodes(manifest, config.fanout, config.inductive, config.weighted, plan.graph)
    if follows_order(plan.graph, config):
        return SeenInOrder.of(seen, manifest)
    return in_time(seen, manifest, times, config.sampling, config.window, history)
