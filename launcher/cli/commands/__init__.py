"""One module for each command, with a function of the same name."""

from importlib import import_module

import typer

_COMMANDS_IN = {
    "graphs": ("describe", "labels", "partition", "inspect"),
    "models": ("train", "tune", "evaluate", "predict", "explain", "endpoint", "compare"),
    "clusters": ("launch", "serve", "slurm", "kubernetes", "doctor", "demo"),
}
_FOLDER_OF = {name: folder for folder, names in _COMMANDS_IN.items() for name in names}
COMMANDS = tuple(_FOLDER_OF)


def add_command(app: typer.Typer, name: str) -> None:
    """Import the command `name`, and add it to `app`."""
    app.command()(getattr(import_module(f"{__name__}.{_FOLDER_OF[name]}.{name}"), name))
