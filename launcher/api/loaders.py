"""The loaders that users' scripts iterate. Each pass over one is an epoch."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

from graphshard.common.dgl_import import dgl_for
from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.launcher.api.listed_labels import ListedLabels
from graphshard.partition.store.manifest import Labels, Split
from graphshard.trainer.api.job import Job, components_of
from graphshard.trainer.components import Components
from graphshard.trainer.config import choices
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.config.settings import MAX_NEGATIVES, Exclusion, NegativeSource, Sampling, Shuffle, TrainConfig
from graphshard.trainer.config.times import are_timed, history_windows, require_times
from graphshard.trainer.history.layout import layout_for
from graphshard.trainer.history.reader import History
from graphshard.trainer.loaders.assembler import Needs
from graphshard.trainer.loaders.batch import Batch, GraphBatch, LinkBatch
from graphshard.trainer.loaders.loader import B, Loader
from graphshard.trainer.loaders.stored_hop import HopRequest, UserReduction
from graphshard.trainer.sampling.seed_order import SeedOrder
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.targets.base import Target
from graphshard.trainer.targets.graph import GraphTarget
from graphshard.trainer.targets.link import LinkTarget, PairSettings
from graphshard.trainer.targets.node import NodeTarget
from graphshard.trainer.targets.pipelines import LoaderSettings, make_assembler, training_pipeline
from graphshard.trainer.targets.times import SeedTimes, edge_times, in_time, node_times

UserFanout = Sequence[int | str | Mapping[str, int | str]]
HistoryChoice = bool | Literal["exact"]


class _TargetLoader(Loader[B]):
    """A loader of one split of a target, made from a user's arguments."""

    def __init__(
        self,
        components: Components,
        target: Target,
        split: str,
        batch_size: int,
        shuffle: Shuffle,
        seed: int,
        ignore_time: bool,
        sampling: Sampling = "uniform",
        stored_hop: UserReduction | None = None,
    ) -> None:
        chosen_split = choices.choose_split(split)
        batch_size = choices.require_count("batch_size", batch_size, 1)
        seed = choices.require_count("seed", seed, 0)
        choices.check_sampling(sampling, target.seen.weighted)
        if shuffle not in get_args(Shuffle):
            raise InputError(f"shuffle must be 'local' or 'global', not {shuffle!r}.")
        require_times(components.manifest, target.timed, ignore_time, switch="ignore_time=True")
        _warn_of_dgl_without_cuda(components)

        features = components.features
        is_training = chosen_split == Split.TRAIN
        order = SeedOrder(target.source(chosen_split), features.placement, shuffle, seed)
        settings = LoaderSettings(batch_size, sampling, is_training=is_training)
        needs = Needs(outermost_hop=None if stored_hop is None else HopRequest.of_user(stored_hop))
        assembler = make_assembler(target, target.seen.training_queries(), needs, features, components.scratch)
        pipeline = training_pipeline(target, order, assembler, components.ranks, settings)
        super().__init__(order, pipeline, features, batch_size, on_step=self._seed_torch if is_training else None)


def _warn_of_dgl_without_cuda(components: Components) -> None:
    """Say so before the cache is filled. It is no error: a script may use DGL on the CPU."""
    if sys.modules.get("dgl"):
        try:
            dgl_for(components.features.device)
        except InputError as error:
            components.tell(str(error))


def _history(
    components: Components,
    times: SeedTimes,
    history: HistoryChoice,
    windows: Sequence[str | float] | None,
    fanout: UserFanout,
    pair_types: Sequence[int] = (),
    labels: Labels | None = None,
) -> History | None:
    """The history that a loader's arguments ask for."""
    graph = components.manifest
    if history not in (False, True, "exact"):
        raise InputError(f"history must be False, True or 'exact', not {history!r}.")
    if not history and windows:
        raise InputError("history_windows needs history=True.")
    if not history:
        return None
    if not (graph.clock and times.timed):
        raise InputError("History needs seeds that have times. Partition with a `time` column on the target's table.")
    spans = validate(TrainConfig, {"history_windows": windows}, "the loader").history_windows
    layout = layout_for(graph, spans or history_windows(graph.clock, labels), fanout, pair_types)
    return History(layout, components.client, Alignment.identity(graph), scaled=history != "exact")


def _history_names(history: History | None) -> dict[str, list[str]]:
    by_type = history.layout.node_figures() if history else {}
    return {name: [str(figure) for figure in figures] for name, figures in by_type.items()}


class NodeLoader(_TargetLoader[Batch]):
    """Yields batches of a split's nodes, each with a sampled neighbourhood.

    Args:
        job: From `connect`.
        split: "train", "val", "test" or "all".
        fanout: For each hop from the seeds outward, the neighbours to draw: a count, "all", or a dict by edge type.
        stored_hop: "mean", "sum" or "max", if the last fan-out is "all". That hop is then computed once for the graph,
            and a batch has it as `neighbour_x` in place of its outermost block. Every rank must make the loader.
        node_type: The seeds' type. By default the one that has labels.
        inductive: Use only edges among training nodes.
        weighted: Draw edges in proportion to their stored weight.
        sampling: "labor" makes the seeds' samples overlap, so a batch has fewer nodes. Every rank must then make it.
            "latest" takes the newest edges, for seeds that have times.
        window: For seeds that have times: use only edges from this long before each, such as "30d".
        batch_size: Seeds in a step, for each trainer.
        shuffle: "local" gives each trainer seeds of its own host. "global" gives the same batches on any cluster shape.
        seed: The random seed of the shuffles and samples.
        ignore_time: Take seeds without times in a graph with times, although they then see all of it.
        labels: A file or a table in memory, as for `train --labels`. Its rows are then the seeds, and every rank must
            make the loader.
        label_kind: Of `labels`: "class", "multilabel" or "regression". By default, what they look like.
        label_window: Of `labels`: how long after its time a label is known, such as "90d". It is then history.
        history: For seeds that have times: give each batch its `history`, scaled for a model or, with "exact", as it
            is. Every rank must then make the loader.
        history_windows: Its spans of time, such as ["7d", "30d"]. By default five that suit the training period.

    Attributes:
        label_names: The name of each class, or of each column of `y`.
        history_names: For each node type of `batch.history`, the name of each column.

    Example:
        for batch in gs.NodeLoader(job, "train", fanout=[10, 10]):
            losses = F.cross_entropy(model(batch.dgl_blocks(), batch.x), batch.y, reduction="none")
    """

    def __init__(
        self,
        job: Job,
        split: str = "train",
        *,
        fanout: UserFanout,
        stored_hop: UserReduction | None = None,
        batch_size: int = 1000,
        node_type: str | None = None,
        shuffle: Shuffle = "local",
        seed: int = 0,
        inductive: bool = False,
        weighted: bool = False,
        sampling: Sampling = "uniform",
        window: str | float | None = None,
        ignore_time: bool = False,
        labels: Any = None,
        label_kind: str | None = None,
        label_window: str | float | None = None,
        history: HistoryChoice = False,
        history_windows: Sequence[str | float] | None = None,
    ) -> None:
        components = components_of(job)
        features = components.features
        graph = components.manifest
        if labels is None and (label_kind or label_window):
            raise InputError("label_kind and label_window describe `labels`. Give those too, or leave them out.")
        if labels is None:
            listed = None
            index = choices.choose_node_type(graph, node_type)
            times = node_times(components.client, are_timed(graph, [index], edges=False))
        else:
            listed = ListedLabels.read(components, labels, node_type, label_kind, inductive, ignore_time)
            index = listed.rows.node_type
            times = listed.times
            graph = listed.rows.applied_to(graph)
        known = graph.node_types[index].labels
        self.label_names = list(known.names) if known else []

        past = _history(components, times, history, history_windows, fanout, labels=known)
        if listed and label_window:
            past = listed.added_to(past, str(label_window))
        self.history_names = _history_names(past)
        seen = SeenGraph.for_nodes(graph, fanout, inductive, weighted)
        seen = in_time(seen, graph, times, sampling, window, past)
        target = listed.target(features, seen) if listed else NodeTarget(features, (index,), seen, times)
        super().__init__(components, target, split, batch_size, shuffle, seed, ignore_time, sampling, stored_hop)


class LinkLoader(_TargetLoader[LinkBatch]):
    """Yields batches of a split's edges with their negatives. Without times, no sample has a held-out edge.

    Args:
        job: From `connect`.
        split: "train", "val", "test" or "all".
        fanout: As for `NodeLoader`, counted from both ends of each edge.
        stored_hop: As for `NodeLoader`. It leaves out the same edges as a sample does.
        edge_types: The types to predict. By default all that are not reverses.
        negatives: For each edge. A negative replaces one end by another node of its type; with times, the destination.
        negatives_from: How that node is drawn: "uniform", "degree", or "batch" for an end of another of its edges.
        exclude_targets: "batch" keeps the batch's own edges out of its sample, and "none" does not.
        weighted: Draw edges in proportion to their stored weight.
        sampling: "labor" makes the seeds' samples overlap, so a batch has fewer nodes. Every rank must then make it.
            "latest" takes the newest edges, for seeds that have times.
        window: For seeds that have times: use only edges from this long before each, such as "30d".
        batch_size: Seeds in a step, for each trainer.
        shuffle: "local" gives each trainer seeds of its own host. "global" gives the same batches on any cluster shape.
        seed: The random seed of the shuffles and samples.
        ignore_time: Take seeds without times in a graph with times, although they then see all of it.
        history: For seeds that have times: give each batch its `history`, scaled for a model or, with "exact", as it
            is. Every rank must then make the loader.
        history_windows: Its spans of time, such as ["7d", "30d"]. By default five that suit the training period.

    Attributes:
        history_names: As for `NodeLoader`.
        pair_history_names: The name of each figure of `batch.pair_history`.

    Example:
        for batch in gs.LinkLoader(job, fanout=[10], negatives=5):
            src, dst = batch.endpoints(model(batch.dgl_blocks(), batch.x))
            losses = -(src * dst).sum(2).log_softmax(1)[:, 0]
    """

    def __init__(
        self,
        job: Job,
        split: str = "train",
        *,
        fanout: UserFanout,
        stored_hop: UserReduction | None = None,
        batch_size: int = 1000,
        edge_types: Sequence[str] | None = None,
        negatives: int = 5,
        exclude_targets: Exclusion = "batch",
        shuffle: Shuffle = "local",
        seed: int = 0,
        weighted: bool = False,
        sampling: Sampling = "uniform",
        window: str | float | None = None,
        negatives_from: NegativeSource = "uniform",
        ignore_time: bool = False,
        history: HistoryChoice = False,
        history_windows: Sequence[str | float] | None = None,
    ) -> None:
        if negatives_from not in get_args(NegativeSource):
            raise InputError(f"negatives_from must be 'uniform', 'degree' or 'batch', not {negatives_from!r}.")
        if exclude_targets not in ("batch", "none"):
            raise InputError(f"exclude_targets must be 'batch' or 'none', not {exclude_targets!r}.")
        negatives = choices.require_count("negatives", negatives, 0, MAX_NEGATIVES)
        pairs = PairSettings(negatives, negatives_from, excludes_seeds=exclude_targets == "batch")
        components = components_of(job)
        manifest = components.manifest
        types = choices.choose_edge_types(manifest, edge_types)
        times = edge_times(components.client, are_timed(manifest, types, edges=True))
        past = _history(components, times, history, history_windows, fanout, pair_types=types)
        self.history_names = _history_names(past)
        self.pair_history_names = [str(figure) for figure in past.layout.pair_figures()] if past else []
        seen = SeenGraph.for_links(manifest, fanout, weighted)
        seen = in_time(seen, manifest, times, sampling, window, past)
        if split in ("val", "test"):
            seen = replace(seen, training_view=seen.evaluation_view)
        target = LinkTarget(components.features, types, seen, times, pairs)
        super().__init__(components, target, split, batch_size, shuffle, seed, ignore_time, sampling, stored_hop)


class GraphLoader(_TargetLoader[GraphBatch]):
    """Yields batches of a split's small graphs, each with all of its nodes and edges.

    Args:
        job: From `connect`.
        split: "train", "val", "test" or "all".
        batch_size: Seeds in a step, for each trainer.
        shuffle: "local" gives each trainer seeds of its own host. "global" gives the same batches on any cluster shape.
        seed: The random seed of the shuffles and samples.
        ignore_time: Take seeds without times in a graph with times, although they then see all of it.

    Example:
        for batch in gs.GraphLoader(job, batch_size=32):
            logits = model(batch.dgl_graph(), batch.x)
    """

    def __init__(
        self,
        job: Job,
        split: str = "train",
        *,
        batch_size: int = 128,
        shuffle: Shuffle = "local",
        seed: int = 0,
        ignore_time: bool = False,
    ) -> None:
        components = components_of(job)
        super().__init__(components, GraphTarget(components.features), split, batch_size, shuffle, seed, ignore_time)
