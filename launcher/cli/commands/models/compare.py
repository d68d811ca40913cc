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
    _print_aligned(rows)
    if html:
        write_atomically(html, comparison_page(compared))
        print(f"Wrote {html}")


def _print_aligned(rows: list[list[str]]) -> None:
    """Print the first column to the left, and the others to the right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        print("  ".join([name.ljust(name_width), *aligned]).rstrip())
