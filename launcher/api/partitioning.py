"""`graphshard.describe`, `graphshard.partition_graph` and `graphshard.inspect`."""

import os
import warnings
from pathlib import Path
from typing import Any

from graphshard.common.settings import validate
from graphshard.launcher.api.commands import public_errors
from graphshard.launcher.api.keywords import StrPath
from graphshard.launcher.backends.config import CutConfig, InspectConfig
from graphshard.launcher.report.cut_progress import CutProgress
from graphshard.launcher.workflows import cutting, verifying
from graphshard.launcher.workflows.settings import settings_from
from graphshard.partition.config.describe_options import DescribeOptions
from graphshard.partition.config.options import AllOptions
from graphshard.partition.store.summary import summarize


def describe(source: StrPath, *, out: StrPath | None = None, **options: Any) -> dict[str, Any]:
    """Find the keys and times of some tables, and return a dict like graph.yaml, which `partition_graph` takes.

    Args:
        source: A SQLite file, a database's URL, or a folder with a file or a subfolder for each table.
        out: A graph.yaml to write, with a comment on each guess.
        **options: The other flags of `graphshard describe`, with underscores for hyphens.

    Example:
        gs.describe("shop.db", out="graph.yaml")
    """
    from graphshard.partition.describe import describing  # only this needs the kernels

    settings = validate(DescribeOptions, options, "describe")
    with public_errors():
        outcome = describing.describe(os.fspath(source), None if out is None else Path(out), settings)
    for remark in outcome.remarks:
        warnings.warn(remark, stacklevel=2)
    return outcome.document.content()


def partition_graph(graph: Any = None, *, parts: int, out: StrPath, **options: Any) -> dict[str, Any]:
    """Cut a graph into parts, and return the figures that `graphshard inspect --json` prints.

    Files are cut where `graphshard partition` would cut them, so under torchrun every rank must call it, unless it has
    `local_hosts=1`. A graph in memory is cut by this process, unless `hosts` or `local_hosts` says otherwise.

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
    cluster = settings_from(CutConfig, {name: options.pop(name, None) for name in CutConfig.model_fields})
    settings = validate(AllOptions, {"parts": parts, **options}, "partition_graph")
    with public_errors(), CutProgress(has_bars=False) as progress:
        result = cutting.cut(graph, Path(out), settings, cluster, progress)
    for remark in result.remarks:
        warnings.warn(remark, stacklevel=2)
    return summarize(result.manifest)


def inspect(parts: StrPath, *, verify: bool = False, **settings: Any) -> dict[str, Any]:
    """Return the figures that `graphshard inspect --json` prints.

    Args:
        parts: The folder that `partition` wrote.
        verify: First check every file's checksum, on the host that has it.
        **settings: That command's flags for reaching the hosts, with underscores for hyphens.

    Example:
        print(gs.inspect("parts/", verify=True)["cut"])
    """
    with public_errors():
        return summarize(verifying.inspect(Path(parts), verify, settings_from(InspectConfig, settings)))
