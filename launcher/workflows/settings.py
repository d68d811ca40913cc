"""Merges settings from flags or keyword arguments, a config file, and a run."""

import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from graphshard.common.settings import Settings, flag, validate
from graphshard.common.yaml_files import read_yaml
from graphshard.errors import InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.partition.config.text_options import TextOptions
from graphshard.trainer.config.settings import TrainConfig

S = TypeVar("S", bound=Settings)


class TrainFlags(TrainConfig, TextOptions, JobConfig):
    pass


class PredictFlags(TextOptions, JobConfig):
    pass


def metavar_of(annotation: Any) -> str:
    if typing.get_origin(annotation) is Literal:
        return "|".join(typing.get_args(annotation))
    if typing.get_origin(annotation) in (list, dict):
        return "LIST" if typing.get_origin(annotation) is list else "NAME=VALUE"
    if arguments := typing.get_args(annotation):
        return metavar_of(arguments[0])
    return {int: "N", float: "X", Path: "PATH"}.get(annotation, "TEXT")


def settings_from(
    model: type[S], flags: Mapping[str, Any], file: Path | None = None, saved: Mapping[str, Any] | None = None
) -> S:
    """Flags override the file, which overrides a run's `saved` settings. Paths are relative to the working folder."""
    in_file = read_yaml(file) if file else {}
    if file:
        validate(model, {name: value for name, value in in_file.items() if value is not None}, file)
    values = {**(saved or {}), **in_file}
    for name, value in flags.items():
        if name not in model.model_fields:
            validate(model, {name: value})  # names the closest setting
        kind = metavar_of(model.model_fields[name].annotation)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if kind == "NAME=VALUE" and isinstance(value, list | Mapping):
            value = {**(values.get(name) or {}), **_pairs(name, value)} or None
        if value is not None:
            # An empty value asks for the default, and so does `none` for a number or a path.
            clears = isinstance(value, str) and (not value or (value == "none" and kind in ("N", "X", "PATH")))
            values[name] = None if clears else value
    if values.get("hosts") and values.get("local_hosts") and bool(flags.get("hosts")) != bool(flags.get("local_hosts")):
        del values["local_hosts" if flags.get("hosts") else "hosts"]
    return validate(model, {name: value for name, value in values.items() if value is not None})


def _pairs(name: str, given: list[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if bad := [item for item in given if "=" not in str(item)[1:]]:
        raise InputError(f"{flag(name)} takes NAME=VALUE, not {bad[0]!r}.")
    return dict(item.split("=", 1) for item in given)
