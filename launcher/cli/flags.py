"""Turns typed settings into command-line flags, so that each setting is declared once."""

import inspect
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from graphshard.common.settings import Settings, flag, validate
from graphshard.common.yaml_files import read_yaml
from graphshard.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound=Settings)


def _metavar(annotation: Any) -> str:
    if typing.get_origin(annotation) is Literal:
        return "|".join(typing.get_args(annotation))
    if typing.get_origin(annotation) in (list, dict):
        return "LIST" if typing.get_origin(annotation) is list else "NAME=VALUE"
    if arguments := typing.get_args(annotation):
        return _metavar(arguments[0])
    return {int: "N", float: "X", Path: "PATH"}.get(annotation, "TEXT")


def with_flags(**panels: type[Settings]) -> Callable[[F], F]:
    """Give a command a flag for each field. It gets them in `**flags`, as None unless they were given."""

    def add(command: F) -> F:
        parameters = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        for panel, model in panels.items():
            for name, field in model.model_fields.items():
                metavar, default = _metavar(field.annotation), field.default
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


def settings_from(
    model: type[S], flags: Mapping[str, Any], file: Path | None = None, saved: Mapping[str, Any] | None = None
) -> S:
    """Flags override the file, which overrides a run's `saved` settings. Paths are relative to the working folder."""
    in_file = read_yaml(file) if file else {}
    if file:
        validate(model, {name: value for name, value in in_file.items() if value is not None}, file)
    values = {**(saved or {}), **in_file}
    for name, value in flags.items():
        if isinstance(value, list):
            if bad := [item for item in value if "=" not in item[1:]]:
                raise InputError(f"{flag(name)} takes NAME=VALUE, not {bad[0]!r}.")
            value = {**(values.get(name) or {}), **dict(item.split("=", 1) for item in value)} or None
        if value is not None:
            values[name] = None if _clears(model, name, value) else value
    if values.get("hosts") and values.get("local_hosts") and bool(flags.get("hosts")) != bool(flags.get("local_hosts")):
        del values["local_hosts" if flags.get("hosts") else "hosts"]
    return validate(model, {name: value for name, value in values.items() if value is not None})


def _clears(model: type[Settings], name: str, value: Any) -> bool:
    """Whether a flag's value asks for the default: an empty one does, and `none` for a number or a path."""
    return value == "" or (value == "none" and _metavar(model.model_fields[name].annotation) in ("N", "X", "PATH"))
