"""`--model FILE.py:Class` or `MODULE:Class`: loads the user's class, and constructs it."""

import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from torch import nn

from graphshard.common.dgl_import import prepare_dgl
from graphshard.common.yaml_files import require_bounded
from graphshard.errors import InputError
from graphshard.trainer.runtime.placement import Placement

_PYG_NAMES = {
    "in_channels": "in_features",
    "hidden_channels": "hidden",
    "out_channels": "out_features",
    "num_layers": "layers",
}


def load_class(name: str, placement: Placement) -> type[nn.Module]:
    """The class that --model names. This runs the user's file, or imports the module."""
    source, _, class_name = name.rpartition(":")
    prepare_dgl()
    module = _run_file(placement.user_file(Path(source))) if source.endswith(".py") else _import(source)
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"{source} defines no torch.nn.Module named {class_name!r}.")
    return found


def _import(module: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))  # trainers start without it, and the user's own Python has it
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import the model's module {module} on this host: {error}. Install it on every host, or give "
            "--model as FILE.py:Class."
        ) from None


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no model file {path} on this host. Put it on a shared disk, or use --stage.")
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    spec = importlib.util.spec_from_file_location("graphshard_user_model", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def construct(name: str, model_class: type[nn.Module], offered: dict[str, Any], extra: dict[str, Any]) -> nn.Module:
    """Make the model with those of the `offered` arguments that it names, and with --model-args as `extra`."""
    signature = inspect.signature(model_class)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    required = [key for key, parameter in signature.parameters.items() if parameter.default is parameter.empty]
    arguments |= {key: offered[_PYG_NAMES[key]] for key in required if key in _PYG_NAMES}
    arguments |= {key: _typed(value) for key, value in extra.items()}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"Cannot construct {name}: {error}. It is given those of {', '.join(offered)} that it names; "
            "pass others with --model-args NAME=VALUE."
        ) from None
    return model_class(**arguments)


def _typed(value: Any) -> Any:
    """Convert a --model-args value from text to the number, boolean or list that it spells."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    for parse in (int, float, _from_yaml):
        try:
            return parse(value)
        except (ValueError, yaml.YAMLError):
            continue
    return value


def _from_yaml(text: str) -> Any:
    require_bounded(text, "--model-args")
    return yaml.safe_load(text)
