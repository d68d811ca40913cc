"""`graphshard labels`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.launcher.cli.flags import with_flags
from graphshard.launcher.job.signals import handling_signals
from graphshard.launcher.workflows.settings import settings_from
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.questions.options import LabelOptions, QuestionOptions, ResourceOptions, require_duckdb


@with_flags(question=QuestionOptions, input=TextOptions, resources=ResourceOptions)
def labels(
    graph: Annotated[str, typer.Argument(help="The graph.yaml.")],
    target: Annotated[str, typer.Option("--for", help="The node type to ask about, such as customers.")],
    source: Annotated[str, typer.Option("--from", help="The table whose rows answer it, such as orders.")],
    out: Annotated[Path, typer.Option(help="The .parquet file to write, for `train --labels`.")],
    **flags: Any,
) -> None:
    """Make labels over time from a question about the future."""
    options = settings_from(LabelOptions, flags)
    require_duckdb()
    from graphshard.launcher.report.cut_progress import CutProgress
    from graphshard.partition.questions.labelling import write_labels

    with handling_signals(), CutProgress(has_bars=True) as progress:
        outcome = write_labels(graph, target, source, out, options, progress)
    for remark in outcome.remarks:
        print(remark, file=sys.stderr)
    print("\n".join(outcome.lines))
    print(f"Wrote {out}")
