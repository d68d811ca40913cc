"""`graphshard compare`."""

from pathlib import Path
from typing import Annotated

import typer

from graphshard.common.files import write_atomically
from graphshard.errors import InputError


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Folders that `train` wrote.")],
    html: Annotated[Path | None, typer.Option(help="Also write this page, which adds the runs' curves.")] = None,
) -> None:
    """Show several runs' metrics, and the settings in which they differ."""
    from graphshard.launcher.report.comparison import comparison_page, comparison_rows, read_run

    if html and html.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html must name an .html file, not {html}.")
    compared = [read_run(run) for run in runs]
    rows = [["run", *(run.name for run in compared)], *comparison_rows(compared)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip())
    if html:
        write_atomically(html, comparison_page(compared))
        print(f"Wrote {html}")
