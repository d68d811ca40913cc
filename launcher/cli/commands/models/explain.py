"""`graphshard explain`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.cli.commands.models.options import (
    AllowFormulas,
    MovedModel,
    NewRows,
    OtherGraph,
    OutFile,
    RunFolder,
    UnknownIds,
    table_and_file,
)
from graphshard.launcher.cli.flags import with_flags
from graphshard.partition.config.text_options import TextOptions
from graphshard.trainer.config.settings import DEFAULT_REASONS


@with_flags(input=TextOptions, cluster=JobConfig)
def explain(
    run: RunFolder,
    out: OutFile,
    nodes: Annotated[Path | None, typer.Option(help="A table with `id`, such as one that `predict` wrote.")] = None,
    pairs: Annotated[Path | None, typer.Option(help="link, edge: a table of `src`, `dst` pairs.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write a page of the reasons.")] = None,
    reasons: Annotated[int, typer.Option(help="The most reasons for each prediction.")] = DEFAULT_REASONS,
    label: Annotated[
        str | None,
        typer.Option(help="The class, label or target to explain. Default: the positive, likeliest or first one."),
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="link: explain this many best partners of each of --nodes.")] = None,
    graph: OtherGraph = None,
    new: NewRows = None,
    unknown: UnknownIds = "error",
    model: MovedModel = None,
    force: Annotated[bool, typer.Option(help="Replace --out and --html.")] = False,
    allow_formulas: AllowFormulas = False,
    **flags: Any,
) -> None:
    """Write the columns and rows that moved each prediction most."""
    from graphshard.launcher.workflows import explanation

    files = [table_and_file(text) for text in new or []]
    asked = explanation.Asked(
        nodes=nodes,
        pairs=pairs,
        html=html,
        reasons=reasons,
        label=label,
        top_k=top_k,
        graph=graph,
        model=model,
        force=force,
        allow_formulas=allow_formulas,
        unknown=unknown,
        new=files,
    )
    explanation.explain(run, out, asked, flags)
