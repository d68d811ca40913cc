"""`graphshard partition`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.common.settings import format_size
from graphshard.launcher.backends.config import CutConfig
from graphshard.launcher.cli.commands.graphs.inspect import print_summary
from graphshard.launcher.cli.flags import with_flags
from graphshard.launcher.job.signals import handling_signals
from graphshard.launcher.workflows.settings import settings_from
from graphshard.partition.config.options import AllOptions, InputOptions, PartitionOptions


@with_flags(input=InputOptions, cut=PartitionOptions, cluster=CutConfig)
def partition(
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    graph: Annotated[
        str | None,
        typer.Argument(
            help="A graph.yaml, a table of edges, or a DGL, PyG, OGB, TU, JODIE, METIS or Matrix Market graph."
        ),
    ] = None,
    **flags: Any,
) -> None:
    """Cut a graph into parts, here or on a cluster."""
    cluster = settings_from(CutConfig, {name: flags.pop(name, None) for name in CutConfig.model_fields})
    options = settings_from(AllOptions, flags)
    from graphshard.launcher.report.cut_progress import CutProgress
    from graphshard.launcher.workflows import cutting

    with handling_signals() as stop_requested, CutProgress(has_bars=True, stop_requested=stop_requested) as progress:
        result = cutting.cut(graph, out, options, cluster, progress)
    if not result.is_for_user:
        return
    for remark in result.remarks:
        print(remark)
    print_summary(result.manifest)
    if result.bytes_sent:
        per_edge = result.bytes_sent / max(result.manifest.num_edges, 1)
        print(f"The hosts sent each other {format_size(result.bytes_sent)}: {per_edge:,.1f} bytes a stored edge")
    print(f"Wrote {out}")
