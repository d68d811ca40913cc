"""The `labels` of a `NodeLoader`: a table as for `train --labels`, which each rank reads for itself."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.trainer.components import Components
from graphshard.trainer.config.label_kinds import stored_kind
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.history.labels import EarlierLabels
from graphshard.trainer.history.reader import History
from graphshard.trainer.sampling.seen_graph import SeenGraph
from graphshard.trainer.targets.base import Target
from graphshard.trainer.targets.times import SeedTimes, listed_times

if TYPE_CHECKING:  # this and the imports below load pyarrow, which other loaders do without
    from graphshard.trainer.run.run_labels import RunLabels


@dataclass(frozen=True)
class ListedLabels:
    """The table's rows that have a split, with their stored nodes and their times."""

    rows: "RunLabels"
    nodes: np.ndarray
    times: SeedTimes

    @classmethod
    def read(
        cls,
        components: Components,
        labels: Any,
        node_type: str | None,
        kind: str | None,
        inductive: bool,
        ignore_time: bool,
    ) -> "ListedLabels":
        """A collective. The arguments are the loader's."""
        from graphshard.launcher.job.label_file import read_labels
        from graphshard.partition.config.sources import Frame, is_frame
        from graphshard.partition.config.text_options import TextOptions
        from graphshard.trainer.targets.listed import find_listed_nodes

        if inductive:
            raise InputError("inductive=True follows the split in the parts, so it does not go with `labels`.")
        is_path = isinstance(labels, str | os.PathLike)
        if not is_path and not is_frame(labels):
            raise InputError(f"labels must be a path, a DataFrame or an Arrow table, not a {type(labels).__name__}.")
        given = {"labels": str(labels) if is_path else None, "label_kind": kind, "ignore_time": ignore_time}
        config = validate(TrainConfig, {**given, "task": "node", "target": node_type and [node_type]}, "the loader")
        config = config.model_copy(update={"label_kind": stored_kind(config.label_kind)})
        frame = None if is_path else Frame(labels, "labels")
        rows, remarks = read_labels(components.manifest, config, TextOptions(), frame=frame)
        for remark in remarks:
            components.tell(remark)
        nodes = find_listed_nodes(components.features, components.ranks, rows)
        _require_one_label_each(rows, nodes)
        return cls(rows, nodes, listed_times(components.client, rows, nodes))

    def added_to(self, history: History | None, window: str) -> History:
        """`history`, with the labels whose `window` has closed."""
        if history is None or not self.rows.labels.timed:
            raise InputError("label_window needs history=True, and labels that have a `time` column.")
        graph = self.rows.applied_to(history.layout.graph)
        layout = replace(history.layout, graph=graph, labelled_type=self.rows.node_type)
        earlier = EarlierLabels.of_run(self.rows, self.nodes, window, layout.windows, history.clock, history.clock)
        return replace(history, layout=layout, labels=earlier)

    def target(self, features: FeatureStack, seen: SeenGraph) -> Target:
        from graphshard.trainer.targets.listed import ListedTarget

        return ListedTarget(features, seen, self.times, self.rows, self.nodes)


def _require_one_label_each(rows: "RunLabels", nodes: np.ndarray) -> None:
    """A model gives one output for a node at a time, and a user's loop pairs the outputs with `y` by position."""
    times = rows.ticks if rows.labels.timed else np.zeros_like(nodes)
    order = np.lexsort((times, nodes))
    repeats = order[1:][(np.diff(nodes[order]) == 0) & (np.diff(times[order]) == 0)]
    if len(repeats):
        first = int(repeats.min())
        when = " at that time" if rows.labels.timed else ""
        raise InputError(
            f"{rows.origin}, row {rows.rows[first]}: ID {rows.columns['id'][first].as_py()!r} already has a label"
            f"{when} ({len(repeats):,} such row(s)). A loader takes one for each. Drop the repeats, or merge them."
        )
