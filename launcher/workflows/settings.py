"""Reads what the user asked for from flags or keyword arguments, and from a config file."""

import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from graphshard.common.settings import Settings, flag, only, validate
from graphshard.common.yaml_files import read_yaml
from graphshard.errors import InputError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.workflows.checkpoints.place import checkpoints_of
from graphshard.partition.config.text_options import TextOptions
from graphshard.trainer.config.settings import TrainConfig

S = TypeVar("S", bound=Settings)
# The flag for a key replaces a config file's setting for its value.
_RIVALS = {
    "hosts": "local_hosts",
    "local_hosts": "hosts",
    "batch_size": "global_batch_size",
    "global_batch_size": "batch_size",
}


class TrainFlags(TrainConfig, TextOptions, JobConfig):
    """Every flag of `train`."""


class PredictFlags(TextOptions, JobConfig):
    """The flags of `predict` that say how to read its file, and where to run."""


@dataclass(frozen=True)
class TrainRequest:
    """What one call of `train` asks for, checked but with no default filled in.

    Attributes:
        training: The settings of `TrainConfig` that the user named. None asks for a setting's default.
        text: How to read the file of --labels.
        cluster: Where the job runs. Its `checkpoints` are the run's earlier ones unless the user named others.
    """

    training: dict[str, Any]
    text: TextOptions
    cluster: JobConfig

    @classmethod
    def read(cls, flags: Mapping[str, Any], file: Path | None, out: Path) -> "TrainRequest":
        """Flags override the config `file`. `out` is the run folder."""
        values = {"checkpoints": checkpoints_of(out), **_named_values(TrainFlags, flags, file)}
        checked = validate(TrainFlags, _without_none(values))
        training = {
            name: None if values[name] is None else getattr(checked, name)
            for name in TrainConfig.model_fields
            if name in values
        }
        text = only(TextOptions, checked)
        if text.model_fields_set and not checked.labels:
            raise InputError(f"{flag(min(text.model_fields_set))} describes the file of --labels, and none is given.")
        if training.get("batch_size") and training.get("global_batch_size"):
            raise InputError("Give --batch-size, for each trainer, or --global-batch-size, for all together; not both.")
        if training.get("batch_size"):
            training["global_batch_size"] = None  # or that of an earlier run would prevail
        return cls(training, text, only(JobConfig, checked))

    def over(self, inherited: Mapping[str, Any]) -> TrainConfig:
        """The named settings, with another run's for the rest."""
        values = {**inherited, **self.training}
        if self.training.get("model_args"):
            values["model_args"] = {**inherited.get("model_args", {}), **self.training["model_args"]}
        return validate(TrainConfig, _without_none(values))


def settings_from(model: type[S], flags: Mapping[str, Any], file: Path | None = None) -> S:
    """Checked settings from `flags`, which override the config `file`. Paths are relative to the working folder."""
    return validate(model, _without_none(_named_values(model, flags, file)))


def metavar_of(annotation: Any) -> str:
    """What --help shows for the value of a flag of this type."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return "|".join(arguments)
    if origin is list:
        return "LIST"
    if origin is dict:
        return "NAME=VALUE"
    if arguments:
        return metavar_of(arguments[0])
    return {int: "N", float: "X", Path: "PATH"}.get(annotation, "TEXT")


def _named_values(model: type[Settings], flags: Mapping[str, Any], file: Path | None) -> dict[str, Any]:
    """The unchecked value of each setting that the flags or the file name. None asks for the default."""
    values = {}
    if file:
        values = dict(read_yaml(file))
        validate(model, _without_none(values), file)
    for name, value in flags.items():
        if name not in model.model_fields:
            validate(model, {name: value})  # names the closest setting
        if value is None:
            continue
        kind = metavar_of(model.model_fields[name].annotation)
        if kind == "NAME=VALUE" and isinstance(value, list | Mapping):
            if value:
                values[name] = {**(values.get(name) or {}), **_pairs(name, value)}
        elif isinstance(value, os.PathLike):
            values[name] = os.fspath(value)
        else:
            values[name] = None if _asks_for_default(value, kind) else value
    for chosen, other in _RIVALS.items():
        if flags.get(chosen) and values.get(chosen) and not flags.get(other):
            values.pop(other, None)
    return values


def _asks_for_default(value: Any, kind: str) -> bool:
    """An empty value does, and so does `none` for a number or a path."""
    return isinstance(value, str) and (value == "" or (value == "none" and kind in ("N", "X", "PATH")))


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _pairs(name: str, given: list[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    for item in given:
        if "=" not in str(item)[1:]:
            raise InputError(f"{flag(name)} takes NAME=VALUE, not {item!r}.")
    return dict(item.split("=", 1) for item in given)
