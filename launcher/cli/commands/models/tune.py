"""`graphshard tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.cli.flags import with_flags
from graphshard.partition.config.text_options import TextOptions
from graphshard.trainer.config.settings import TrainConfig


@with_flags(training=TrainConfig, input=TextOptions, cluster=JobConfig)
def tune(
    parts: Annotated[Path, typer.Argument(help="The folder that `partition` wrote.")],
    out: Annotated[Path, typer.Option(help="The search's folder. The best run is OUT/best. A search there goes on.")],
    trials: Annotated[int, typer.Option(help="How many runs in all. The first has the defaults.")],
    space: Annotated[
        Path | None,
        typer.Option(help="A YAML file of the settings to search. By default --lr, --hidden and the regularisation."),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of fixed settings. Flags override it.")] = None,
    **flags: Any,
) -> None:
    """Search for the settings that score best on validation. A flag fixes its setting."""
    from graphshard.launcher.workflows.tuning import search

    search.tune(parts, out, trials, space, config, flags)
