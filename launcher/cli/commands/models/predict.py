"""`graphshard predict`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from graphshard.errors import InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.cli.flags import with_flags
from graphshard.partition.config.text_options import TextOptions


@with_flags(input=TextOptions, cluster=JobConfig)
def predict(
    run: Annotated[Path, typer.Argument(help="The folder that `train` wrote.")],
    out: Annotated[Path, typer.Option(help="The .parquet, .csv or .xlsx file to write.")],
    graph: Annotated[
        Path | None, typer.Option(help="Other parts, whose types and columns have the same names.")
    ] = None,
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
    new: Annotated[
        list[str] | None,
        typer.Option(metavar="TABLE=FILE", help="Rows that the parts lack, with that table's columns. Repeatable."),
    ] = None,
    unknown: Annotated[
        Literal["error", "skip", "new"],
        typer.Option(help="For an ID that nothing describes: stop, leave its rows out, or take it as a new node."),
    ] = "error",
    model: Annotated[str | None, typer.Option(help="FILE.py:Class, if your model's file has moved.")] = None,
    force: Annotated[bool, typer.Option(help="Replace --out.")] = False,
    allow_formulas: Annotated[
        bool, typer.Option(help="Write a .csv although a spreadsheet would run some of its cells as formulas.")
    ] = False,
    **flags: Any,
) -> None:
    """Write a trained model's predictions, under your own IDs."""
    from graphshard.launcher.workflows import prediction

    files = [table_and_file(text) for text in new or []]
    asked = prediction.Asked(
        graph, embeddings, pairs, nodes, top_k, known, model, force, allow_formulas, unknown=unknown, new=files
    )
    prediction.predict(run, out, asked, flags)


def table_and_file(text: str) -> tuple[str, str]:
    table, _, file = text.partition("=")
    if not (table and file):
        raise InputError(f"--new is {text!r}. Give the table's name in graph.yaml and a file, like orders=today.csv.")
    return table, file
