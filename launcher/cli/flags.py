"""Turns typed settings into command-line flags, so that each setting is declared once."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from graphshard.common.settings import Settings, flag
from graphshard.launcher.workflows.settings import metavar_of

F = TypeVar("F", bound=Callable[..., Any])


def with_flags(**panels: type[Settings]) -> Callable[[F], F]:
    """Give a command a flag for each field. It gets them in `**flags`, as None unless they were given."""

    def add(command: F) -> F:
        parameters = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        for panel, model in panels.items():
            for name, field in model.model_fields.items():
                metavar, default = metavar_of(field.annotation), field.default
                shown = ",".join(map(str, default)) if isinstance(default, list) else str(default)
                has_default = not field.is_required() and default is not False and default not in (None, {})
                kind: Any = bool if field.annotation is bool else list[str] if metavar == "NAME=VALUE" else str
                option = typer.Option(
                    f"{flag(name)}/{flag(f'no_{name}')}" if kind is bool else flag(name),
                    help=(field.description or "") + (f" Default: {shown}." if has_default else ""),
                    metavar=None if kind is bool else metavar,
                    rich_help_panel=panel.capitalize(),
                    show_default=False,
                )
                annotation = Annotated[kind | None, option]
                parameters.append(
                    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add
