"""`graphshard.partition_graph`."""

import os
import warnings
from pathlib import Path
from typing import Any

from graphshard.common.settings import validate
from graphshard.partition import pipeline
from graphshard.partition.config.options import AllOptions
from graphshard.partition.store.summary import summarize


def partition_graph(graph: Any = None, *, parts: int, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Cut a graph into parts, and return the figures that `graphshard inspect --json` prints.

    Args:
        graph: Any path or URL that `graphshard partition` takes; a DataFrame or Arrow table of edges; a dict like
            graph.yaml, where a `file` may be such a table; a DGL or PyG graph; or a list or data set of small ones.
            Leave it out if `edges` is given.
        parts: The number of parts.
        out: The folder to write.
        **options: That command's other flags, with underscores for hyphens. `edges` and `nodes` may be tables.

    Example:
        gs.partition_graph("graph.yaml", parts=4, out="parts/", undirected=True, split=[0.6, 0.2, 0.2])
    """
    settings = validate(AllOptions, {"parts": parts, **options}, "partition_graph")
    outcome = pipeline.partition(graph, Path(out), settings)
    for remark in outcome.remarks:
        warnings.warn(remark, stacklevel=2)
    return summarize(outcome.manifest)
