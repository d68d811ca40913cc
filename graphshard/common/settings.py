"""Typed settings from YAML files and flags, with errors that name the setting."""

import difflib
import re
import reprlib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from graphshard.errors import InputError

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


class Settings(pydantic.BaseModel):
    """Base of every group of settings: a misspelt key is an error."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


S = TypeVar("S", bound=Settings)


def validate(model: type[S], values: Mapping[str, Any], origin: str | Path | None = None) -> S:
    """Check `values`, which come from the file `origin` or, without one, from flags."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as failure:
        errors = failure.errors()
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        error = next((e for e in errors if e["type"] == "extra_forbidden"), errors[0])
    steps = [str(step) for step in error["loc"]]
    location = [step for step in steps if re.fullmatch(r"[^\[]+", step)]  # without pydantic's own, such as list[str]
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        if steps[-1:] != location[-1:]:
            location.append(steps[-1])
        problem = _unknown_key(location[-1], _keys_at(model, location[:-1]))
    elif error["type"] not in ("missing", "value_error"):
        problem += f", not {reprlib.repr(error['input'])}"
    if not problem.endswith(("?", ".")):
        problem += "."
    raise InputError(_place(origin, location) + problem)


def _unknown_key(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    if close:
        return f"no such setting; did you mean `{close[0]}`?"
    return f"no such setting. Here there are {', '.join(known)}"


def _place(origin: str | Path | None, location: list[str]) -> str:
    """The start of a message: the flag, or the file and the path of keys in it."""
    if origin is None:
        return f"{flag(location[0])}: " if location else ""
    if location:
        return f"{origin}: {'.'.join(location)}: "
    return f"{origin}: "


def only(model: type[S], settings: Settings) -> S:
    """The part of `settings` that `model` declares, remembering which of it the user gave."""
    return model(**settings.model_dump(include=set(model.model_fields), exclude_unset=True))


def _keys_at(annotation: Any, location: list[str]) -> list[str]:
    """The keys that are allowed in the group of settings at `location`."""
    if typing.get_origin(annotation) is dict:
        return _keys_at(typing.get_args(annotation)[1], location[1:])
    arguments = typing.get_args(annotation)
    if arguments:  # optional or annotated
        return _keys_at(arguments[0], location)
    fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
    if not location:
        return list(fields)
    return _keys_at(fields[location[0]].annotation, location[1:])


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def format_value(value: Any) -> str:
    """A setting as it would be typed after its flag."""
    if not isinstance(value, list):
        return str(value)
    return ",".join("all" if item == -1 else str(item) for item in value)


def split_commas(value: Any) -> Any:
    """Let a list be written as `15,10,5`, or as one bare value."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def parse_size(text: str) -> int:
    """The bytes in a size such as `512M` or `4 GiB`. Raises ValueError for anything else."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 512M or 4G")
    return int(float(match[1]) * _UNITS[match[2]])


def budget_bytes(setting: str, whole: int) -> int:
    """A size such as `2G`, or a percentage of `whole`. Raises ValueError for anything else."""
    if not setting.endswith("%"):
        return parse_size(setting)
    if not setting[:-1].replace(".", "", 1).isdecimal():
        raise ValueError(f"{setting!r} is not a percentage; write it like 15%")
    return int(whole * float(setting[:-1]) / 100)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
