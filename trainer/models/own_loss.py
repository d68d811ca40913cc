"""Several outputs of a user's model, and its own `loss`."""

import inspect
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from graphshard.errors import InputError

_OFFERED = ("y", "task_loss", "rows", "batch")


def first_output(returned: Any, node_types: Collection[str]) -> Any:
    """The output that the task scores, out of all that `forward` returned."""
    if isinstance(returned, tuple | list) and returned:
        return returned[0]
    if _is_by_name(returned, node_types):
        return next(iter(returned.values()))
    return returned


def with_first_output(returned: Any, first: Tensor, node_types: Collection[str]) -> Any:
    """What `forward` returned, with `first` in place of its first output."""
    if isinstance(returned, tuple | list):
        outputs = [first, *returned[1:]]
        is_named_tuple = hasattr(returned, "_fields")
        return type(returned)(*outputs) if is_named_tuple else tuple(outputs)
    if _is_by_name(returned, node_types):
        return {**returned, next(iter(returned)): first}
    return first


def _is_by_name(returned: Any, node_types: Collection[str]) -> bool:
    """Whether it is a dict of several outputs, and not one output by node type."""
    return isinstance(returned, dict) and bool(returned) and set(returned).isdisjoint(node_types)


def defines_loss(model: nn.Module) -> bool:
    """Whether the model's class has a `loss` method. A layer that it keeps under that name is none."""
    return inspect.isfunction(getattr(type(model), "loss", None))


class OwnLoss:
    """Calls a model's `loss` with the outputs, and with what else it names.

    Attributes:
        wanted: The names of its further arguments that graphshard fills in.
    """

    def __init__(self, name: str, model: Any) -> None:
        self._name = name
        self._model = model
        signature = inspect.signature(model.loss)
        self.wanted = [argument for argument in list(signature.parameters)[1:] if argument in _OFFERED]
        try:
            signature.bind(None, **dict.fromkeys(self.wanted))
        except TypeError as error:
            raise InputError(
                f"Cannot call {name}.loss: {error}. It is given the outputs, and those of {', '.join(_OFFERED)} that "
                "it names. To train with the built-in loss, give the method another name."
            ) from None

    def require_task_loss(self) -> None:
        """Raise unless it takes the built-in loss, which alone reaches the weights of graphshard's own head."""
        if "task_loss" not in self.wanted:
            raise InputError(
                f"In this task a head with weights of its own follows {self._name}, and its loss would leave them "
                "untrained. Give `loss` an argument `task_loss`, and add your terms to that."
            )

    def __call__(self, outputs: Any, offered: dict[str, Any], seeds: int) -> Tensor:
        """A loss for each of the batch's `seeds`. One value for the whole batch counts as the loss of each."""
        losses = self._model.loss(outputs, **{argument: offered[argument] for argument in self.wanted})
        if isinstance(losses, Tensor) and losses.shape in ((), (seeds,)):
            return losses.expand(seeds)
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise InputError(
            f"{self._name}.loss returned {found}, and must return a tensor with one value, or one for each of the "
            f"{seeds} seeds."
        )
