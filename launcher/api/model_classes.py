"""Turns a class that is given as `model` into the name by which the trainers load it."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphshard.errors import InputError

_MODEL_MODULE = "graphshard_user_model"  # the name under which a trainer runs a model's file


def with_named_model(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with a `model` that is a class replaced by FILE.py:Class or, in a package, by MODULE:Class."""
    _refuse_from_model_file()
    model = settings.get("model")
    if not isinstance(model, type):
        return dict(settings)
    home = model.__module__
    module = sys.modules.get(home)
    name = model.__name__
    file = getattr(module, "__file__", None)
    if not (file and file.endswith(".py") and getattr(module, name, None) is model):
        raise InputError(
            f"The trainers are processes of their own, and cannot import {model.__qualname__}. Define it at the top "
            "level of a .py file, not in a notebook, a function or another class."
        )
    path = Path(file).absolute()
    if home == "__main__" or not getattr(module, "__package__", None):
        return {**settings, "model": f"{path}:{name}"}
    root = path.parents[home.count(".") + (path.name == "__init__.py")]
    return {**settings, "model": f"{home}:{name}", "env": _with_path(settings.get("env"), root)}


def _with_path(env: Mapping[str, str] | None, root: Path) -> dict[str, str]:
    """`env`, with the folder of a package that is not installed added to the trainers' PYTHONPATH."""
    variables = dict(env or {})
    if root != Path(sysconfig.get_path("purelib")):
        earlier = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [earlier, str(root)]))
    return variables


def _refuse_from_model_file() -> None:
    """A script that defines its model would otherwise start a job from each trainer of its job."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == _MODEL_MODULE and frame.f_code.co_name == "<module>":
            raise InputError(
                f"Each trainer runs {frame.f_code.co_filename} to find the model, and that file starts training. Put "
                'its calls under `if __name__ == "__main__":`, or move the class to a file of its own.'
            )
