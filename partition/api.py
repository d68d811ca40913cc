"""`graphshard.partition_graph`."""

import os
import warnings
from pathlib import Path
from typing import Any

from graphshard.common.settings import validate
from graphshard.partition import pipeline
from graphshard.partition.config.options import AllOptions
from graphshard.partition.store.summary import summarize


def partition_graph(graph: Any, *, parts: int, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Cut a graph into parts, and return the figures that `graphshard inspect --json` prints.

    Args:
        graph: A DGLGraph, a list of small ones, or any path that `graphshard partition` takes.
        parts: The number of parts.
        out: The folder to write.
        **options: That command's other flags, with underscores for hyphens.

    Example:
        gs.partition_graph("graph.yaml", parts=4, out="parts/", undirected=True, split=[0.6, 0.2, 0.2])
    """
    for switch in ("undirected", "reverse"):  # here, False leaves it to the graph's own files
        if not options.get(switch, True):
            del options[switch]
    settings = validate(AllOptions, {"parts": parts, **options}, "partition_graph")
    source = Path(graph) if isinstance(graph, str | os.PathLike) else graph
    outcome = pipeline.partition(source, Path(out), settings)
    for remark in outcome.remarks:
        warnings.warn(remark, stacklevel=2)
    return summarize(outcome.manifest)
