"""The arguments that the commands on a trained run share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from graphshard.errors import InputError

RunFolder = Annotated[Path, typer.Argument(help="The folder that `train` wrote.")]
OutFile = Annotated[Path, typer.Option(help="The .parquet, .csv or .xlsx file to write.")]
OtherGraph = Annotated[Path | None, typer.Option(help="Other parts, whose types and columns have the same names.")]
NewRows = Annotated[
    list[str] | None,
    typer.Option(metavar="TABLE=FILE", help="Rows that the parts lack, with that table's columns. Repeatable."),
]
UnknownIds = Annotated[
    Literal["error", "skip", "new"],
    typer.Option(help="For an ID that nothing describes: stop, leave its rows out, or take it as a new node."),
]
MovedModel = Annotated[str | None, typer.Option(help="FILE.py:Class, if your model's file has moved.")]
AllowFormulas = Annotated[
    bool, typer.Option(help="Write a .csv although a spreadsheet would run some of its cells as formulas.")
]


def table_and_file(text: str) -> tuple[str, str]:
    table, _, file = text.partition("=")
    if not (table and file):
        raise InputError(f"--new is {text!r}. Give the table's name in graph.yaml and a file, like orders=today.csv.")
    return table, file
