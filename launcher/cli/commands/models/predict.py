"""`graphshard predict`."""

from pathlib import Path
from typing import Annotated, Any, Literal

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


@with_flags(input=TextOptions, cluster=JobConfig)
def predict(
    run: RunFolder,
    out: OutFile,
    graph: OtherGraph = None,
    embeddings: Annotated[bool, typer.Option(help="Add each node's embedding.")] = False,
    pairs: Annotated[Path | None, typer.Option(help="link, edge: score this table's `src`, `dst` pairs.")] = None,
    nodes: Annotated[
        Path | None,
        typer.Option(help="A table with `id`: the nodes or small graphs to label, or to find partners for."),
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="link: how many partners, for --nodes or else for every source. Default: 10.")
    ] = None,
    known: Annotated[
        Literal["train", "all"] | None, typer.Option(help="link: the edges whose partners to leave out. Default: all.")
    ] = None,
    new: NewRows = None,
    unknown: UnknownIds = "error",
    model: MovedModel = None,
    force: Annotated[bool, typer.Option(help="Replace --out.")] = False,
    allow_formulas: AllowFormulas = False,
    **flags: Any,
) -> None:
    """Write a trained model's predictions, under your own IDs."""
    from graphshard.launcher.workflows import prediction

    files = [table_and_file(text) for text in new or []]
    asked = prediction.Asked(
        graph=graph,
        embeddings=embeddings,
        pairs=pairs,
        nodes=nodes,
        top_k=top_k,
        known=known,
        model=model,
        force=force,
        allow_formulas=allow_formulas,
        unknown=unknown,
        new=files,
    )
    prediction.predict(run, out, asked, flags)
