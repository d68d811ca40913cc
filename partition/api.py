"""`graphshard.partition_graph`."""

import os
import warnings
from pathlib import Path
from typing import Any

from graphshard.common.settings import only, validate
from graphshard.partition import pipeline
from graphshard.partition.config.options import InputOptions, PartitionOptions
from graphshard.partition.store.summary import summarize


class _Options(InputOptions, PartitionOptions):
    pass


def partition_graph(graph: Any, *, parts: int, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Cut a DGLGraph, a list of small ones, or any path that `graphshard partition` takes.

    `options` are that command's flags, such as `undirected=True` or `split=[0.6, 0.2, 0.2]`.
    Returns the figures of `inspect --json`.
    """
    for switch in ("undirected", "reverse"):  # here, False leaves it to the graph's own files
        if not options.get(switch, True):
            del options[switch]
    settings = validate(_Options, {"parts": parts, **options}, "partition_graph")
    source = Path(graph) if isinstance(graph, str | os.PathLike) else graph
    outcome = pipeline.partition(source, Path(out), only(InputOptions, settings), only(PartitionOptions, settings))
    for remark in outcome.remarks:
        warnings.warn(remark, stacklevel=2)
    return summarize(outcome.manifest)
