"""The settings that `tune` searches, each with its values: the user's, or a few around the defaults."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import model_validator

from graphshard.common.settings import Settings, flag, validate
from graphshard.common.yaml_files import read_yaml
from graphshard.errors import InputError
from graphshard.trainer.config.settings import ALL, TrainConfig

MODEL_ARGUMENT = "model_args."  # followed by the name of an argument of the user's own model
# With another value of any of these, a trial's score would answer another question.
_DEFINE_THE_SCORE = (
    "task",
    "target",
    "labels",
    "label_kind",
    "missing_label",
    "metric",
    "positive",
    "candidates",
    "ignore_time",
)
_FACTOR = 5  # the default space goes this far above and below a rate


class Range(Settings):
    """The numbers from `low` to `high`. With `log`, each power of ten is as likely as any other."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _check(self) -> "Range":
        if self.low >= self.high:
            raise ValueError("`low` must be less than `high`")
        if self.log and self.low <= 0:
            raise ValueError("with `log`, `low` must be above 0")
        return self

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


Space = dict[str, Range | list[Any]]


def read_space(given: Path | Mapping[str, Any]) -> Space:
    """The checked space in a YAML file or a mapping. Each setting has a list of values, or `low`, `high` and `log`."""
    origin = str(given) if isinstance(given, Path) else "space"
    entries = dict(read_yaml(given) if isinstance(given, Path) else given)
    arguments = entries.pop("model_args", {})
    if not isinstance(arguments, Mapping):
        raise InputError(f"{origin}: model_args needs a name for each argument, like `model_args: {{depth: [2, 3]}}`.")
    entries |= {f"{MODEL_ARGUMENT}{name}": values for name, values in arguments.items()}
    if not entries:
        raise InputError(f"{origin} names no setting. Write a line such as `hidden: [64, 128]`.")
    return {str(name): _checked_values(str(name), values, origin) for name, values in entries.items()}


def default_space(config: TrainConfig, fixed: Collection[str]) -> Space:
    """A few settings around their values in `config`, without those that the user has `fixed`."""
    space: Space = {"lr": _around(config.lr)}
    if config.cubic_penalty:
        space["cubic_penalty"] = _around(config.cubic_penalty)
    if config.fanout or config.task != "link":  # a link model without hops has no layer to regularise
        space["dropout"] = Range(low=0.0, high=0.7)
        space["weight_decay"] = _around(config.weight_decay) if config.weight_decay else [0, 1e-5, 1e-4, 1e-3]
    if not config.init_from:
        # A narrower `residual` may need an input encoder, and would then read every edge of its stored hop.
        keeps_width = config.model == "residual" and config.stored_hop and config.fanout[-1:] == [ALL]
        narrower = [config.hidden // 2] if config.hidden % 16 == 0 and not keeps_width else []
        space["hidden"] = [*narrower, config.hidden, 2 * config.hidden]
    return {name: values for name, values in space.items() if name not in fixed}


def _around(value: float) -> Range:
    return Range(low=value / _FACTOR, high=value * _FACTOR, log=True)


def _checked_values(name: str, values: Any, origin: str) -> Range | list[Any]:
    if name in _DEFINE_THE_SCORE:
        raise InputError(f"{origin}: trials with another {flag(name)} cannot be compared. Give it as a flag.")
    if isinstance(values, Mapping):
        span = validate(Range, values, f"{origin}: {name}")
        ends = [_checked_value(name, end, origin) for end in (span.low, span.high)]
        if not all(type(end) in (int, float) for end in ends):
            raise InputError(f"{origin}: {name} is no number, so give it a list of values.")
        return Range(low=ends[0], high=ends[1], log=span.log)
    if not (isinstance(values, list | tuple) and values):
        raise InputError(f"{origin}: {name} needs a list of values, or a range like {{low: 0.1, high: 0.5}}.")
    checked = [_checked_value(name, value, origin) for value in values]
    return [value for position, value in enumerate(checked) if value not in checked[:position]]


def _checked_value(name: str, value: Any, origin: str) -> Any:
    """`value` in the type of its setting."""
    if name.startswith(MODEL_ARGUMENT):
        return value
    return validate(TrainConfig, {name: value}, origin).model_dump(mode="json")[name]
