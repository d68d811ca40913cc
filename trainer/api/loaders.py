"""The loaders that users' scripts iterate. Each pass over one is an epoch."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

from graphshard.common.dgl_import import dgl_for
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.server.host import Selection
from graphshard.trainer.api.job import Job, components_of
from graphshard.trainer.components import Components
from graphshard.trainer.config import choices
from graphshard.trainer.config.settings import MAX_NEGATIVES, Exclusion, NegativeSource, Sampling, Shuffle
from graphshard.trainer.loaders.assembler import Assembler, Needs
from graphshard.trainer.loaders.batch import Batch, GraphBatch, LinkBatch
from graphshard.trainer.loaders.kinds import GraphBatches, LinkBatches, NodeBatches
from graphshard.trainer.loaders.loader import Loader
from graphshard.trainer.loaders.maker import B, BatchMaker
from graphshard.trainer.run.events import Notice
from graphshard.trainer.sampling.labor_codes import publish_labor_codes
from graphshard.trainer.sampling.seen_graph import SeenGraph

UserFanout = Sequence[int | str | Mapping[str, int | str]]


def _assembler(own: Components) -> Assembler:
    """Warns of a DGL without CUDA before the cache is filled. It is no error: a script may use it on the CPU."""
    if sys.modules.get("dgl") and own.ranks.rank == 0:
        try:
            dgl_for(own.features.device)
        except InputError as error:
            own.supervisor.report(Notice(text=str(error)))
    return Assembler(own.features, Needs())


def _in_time(seen: SeenGraph, own: Components, seeds: Selection, sampling: str, window: object) -> SeenGraph:
    timed = choices.are_timed(own.manifest, seeds.types, seeds.edges)
    seen = seen.in_time(own.manifest, timed, sampling, None if window is None else str(window))
    has_history = timed and seeds.edges and seeds.split in (Split.VAL, Split.TEST)
    return replace(seen, training_view=seen.evaluation_view) if has_history else seen


def _sampling_by(batches: BatchMaker[B], own: Components, sampling: Sampling, weighted: bool) -> BatchMaker[B]:
    choices.check_sampling(sampling, weighted)
    if sampling == "labor":
        batches.sample_by_labor(publish_labor_codes(own.client, own.ranks))
    return batches


class NodeLoader(Loader[Batch]):
    """Yields batches of a split's nodes, each with a sampled neighbourhood.

    Args:
        job: From `connect`.
        split: "train", "val", "test" or "all".
        fanout: For each hop from the seeds outward, the neighbours to draw: a count, "all", or a dict by edge type.
        node_type: The seeds' type. By default the one that has labels.
        inductive: Use only edges among training nodes.
        weighted: Draw edges in proportion to their stored weight.
        sampling: "labor" makes the seeds' samples overlap, so a batch has fewer nodes. Every rank must then make it.
            "latest" takes the newest edges, for seeds that have times.
        window: For seeds that have times: use only edges from this long before each, such as "30d".
        batch_size: Seeds in a step, for each trainer.
        shuffle: "local" gives each trainer seeds of its own host. "global" gives the same batches on any cluster shape.
        seed: The random seed of the shuffles and samples.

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
        batch_size: int = 1000,
        node_type: str | None = None,
        shuffle: Shuffle = "local",
        seed: int = 0,
        inductive: bool = False,
        weighted: bool = False,
        sampling: Sampling = "uniform",
        window: str | float | None = None,
    ) -> None:
        own = components_of(job)
        selection = Selection((choices.choose_node_type(own.manifest, node_type),), choices.choose_split(split))
        seen = SeenGraph.for_nodes(own.manifest, fanout, inductive, weighted)
        seen = _in_time(seen, own, selection, sampling, window)
        batches = NodeBatches(_assembler(own), selection, seen)
        super().__init__(_sampling_by(batches, own, sampling, weighted), batch_size, shuffle, seed)


class LinkLoader(Loader[LinkBatch]):
    """Yields batches of a split's edges with their negatives. Without times, no sample has a held-out edge.

    Args:
        job: From `connect`.
        split: "train", "val", "test" or "all".
        fanout: As for `NodeLoader`, counted from both ends of each edge.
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
    ) -> None:
        if negatives_from not in get_args(NegativeSource):
            raise InputError(f"negatives_from must be 'uniform', 'degree' or 'batch', not {negatives_from!r}.")
        if exclude_targets not in ("batch", "none"):
            raise InputError(f"exclude_targets must be 'batch' or 'none', not {exclude_targets!r}.")
        own, negatives = components_of(job), choices.require_count("negatives", negatives, 0, MAX_NEGATIVES)
        selection = Selection(
            choices.choose_edge_types(own.manifest, edge_types), choices.choose_split(split), edges=True
        )
        seen = SeenGraph.for_links(own.manifest, fanout, weighted)
        seen = _in_time(seen, own, selection, sampling, window)
        batches = LinkBatches(_assembler(own), selection, seen, negatives, exclude_targets == "batch", negatives_from)
        super().__init__(_sampling_by(batches, own, sampling, weighted), batch_size, shuffle, seed)


class GraphLoader(Loader[GraphBatch]):
    """Yields batches of a split's small graphs, each with all of its nodes and edges.

    Args:
        job: From `connect`.
        split: "train", "val", "test" or "all".
        batch_size: Seeds in a step, for each trainer.
        shuffle: "local" gives each trainer seeds of its own host. "global" gives the same batches on any cluster shape.
        seed: The random seed of the shuffles and samples.

    Example:
        for batch in gs.GraphLoader(job, batch_size=32):
            logits = model(batch.dgl_graph(), batch.x)
    """

    def __init__(
        self, job: Job, split: str = "train", *, batch_size: int = 128, shuffle: Shuffle = "local", seed: int = 0
    ) -> None:
        own, seen = components_of(job), SeenGraph.for_small_graphs()
        selection = Selection((choices.require_graphs(own.manifest),), choices.choose_split(split))
        super().__init__(GraphBatches(_assembler(own), selection, seen), batch_size, shuffle, seed)
