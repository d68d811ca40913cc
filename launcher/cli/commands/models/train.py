"""`graphshard train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.cli.flags import with_flags
from graphshard.partition.config.text_options import TextOptions
from graphshard.trainer.config.settings import TrainConfig


@with_flags(training=TrainConfig, input=TextOptions, cluster=JobConfig)
def train(
    parts: Annotated[Path, typer.Argument(help="The folder that `partition` wrote.")],
    out: Annotated[
        Path, typer.Option(help="The run folder. If it holds a checkpoint, the run goes on from it, with its settings.")
    ],
    config: Annotated[Path | None, typer.Option(help="A YAML file of these settings. Flags override it.")] = None,
    **flags: Any,
) -> None:
    """Train a model, or resume training it."""
    from graphshard.launcher.workflows import training

    training.train(parts, out, config, flags)
