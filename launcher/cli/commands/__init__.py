"""One module for each command, with a function of the same name."""

from importlib import import_module

import typer


def add_command(app: typer.Typer, name: str) -> None:
    """Import the command `name`, and add it to `app`."""
    app.command()(getattr(import_module(f"{__name__}.{name}"), name))
