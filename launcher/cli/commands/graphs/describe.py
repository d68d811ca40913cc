"""`graphshard describe`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.launcher.cli.flags import with_flags
from graphshard.launcher.workflows.settings import settings_from
from graphshard.partition.config.describe_options import DescribeOptions


@with_flags(input=DescribeOptions)
def describe(
    source: Annotated[
        str, typer.Argument(help="A SQLite file, a URL like postgresql://host/shop, or a folder of tables.")
    ],
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("graph.yaml"),
    **flags: Any,
) -> None:
    """Write the graph.yaml of a database, with its keys and times."""
    options = settings_from(DescribeOptions, flags)
    from graphshard.launcher.report.cut_progress import CutProgress
    from graphshard.partition.describe import describing

    with CutProgress(has_bars=True) as progress:
        outcome = describing.describe(source, out, options, progress)
    for remark in outcome.remarks:
        print(remark)
    print(outcome.summary)
    print(f"Wrote {out}. Check the lines there that say `guess`.")
