"""The `graphshard` and `partition` commands. Commands import what is heavy only when they run."""

import sys
from typing import Annotated

import typer

import graphshard
from graphshard.common.files import needing_room
from graphshard.common.startup import collect_garbage_seldom
from graphshard.errors import GraphshardError
from graphshard.launcher.cli.commands import (
    compare,
    demo,
    doctor,
    inspect,
    kubernetes,
    launch,
    partition,
    predict,
    serve,
    slurm,
    train,
)

_WORKFLOW = (partition.partition, inspect.inspect, train.train, predict.predict, launch.launch, compare.compare)
_HELPERS = (serve.serve, slurm.slurm, kubernetes.kubernetes, doctor.doctor, demo.demo)


def _new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["--help", "-h"]},
    )


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"graphshard {graphshard.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train graph neural networks on graphs too large for one machine."""


def build_app() -> typer.Typer:
    app = _new_app()
    app.callback()(_root)
    for command in _WORKFLOW + _HELPERS:
        app.command()(command)
    return app


def _run(app: typer.Typer, name: str) -> None:
    collect_garbage_seldom()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with needing_room("a file"):  # writers name their own file; this is for those inside libraries
            app(prog_name=name)
    except GraphshardError as error:
        print(f"{name}: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def main() -> None:
    _run(build_app(), "graphshard")


def partition_main() -> None:
    app = _new_app()
    app.command()(partition.partition)
    _run(app, "partition")
