"""Puts the IDs that a caller holds in lists, arrays or tensors into one Arrow table."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch

from graphshard.errors import InputError

Ids: TypeAlias = Sequence[int] | Sequence[str] | np.ndarray | pa.Array


def query_table(ids: dict[str, Ids], extras: dict[str, Any]) -> pa.Table:
    """A table with these columns of IDs, and each of the `extras` that is not None. One value holds for every row."""
    columns = {name: _as_column(name, values) for name, values in ids.items()}
    count = len(next(iter(columns.values())))
    if not count:
        raise InputError("Give at least one ID.")
    for name, values in extras.items():
        if values is not None:
            columns[name] = _as_column(
                name, values if isinstance(values, list) or np.ndim(values) else _repeated(values, count)
            )
    for name, column in columns.items():
        if len(column) != count:
            raise InputError(f"There are {count} IDs, and {len(column)} values of `{name}`. Give one for each.")
    return pa.table(columns)


def _repeated(value: Any, count: int) -> Any:
    return np.full(count, value) if isinstance(value, np.generic) else [value] * count


def _as_column(name: str, values: Any) -> pa.Array:
    if isinstance(values, str | int):
        raise InputError(f"Give a list of IDs, like [{values!r}].")
    if getattr(values, "ndim", 1) != 1:
        raise InputError(f"The values of `{name}` must be one list or column, not of shape {tuple(values.shape)}.")
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":  # Arrow has no hours, minutes or months
        values = values.astype(np.promote_types(values.dtype, "M8[s]"))
    try:
        with suppress(OverflowError):
            return pa.array(values.cpu().numpy() if isinstance(values, torch.Tensor) else values, from_pandas=True)
        return pa.array(values, pa.uint64())  # hashed IDs need all 64 bits
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The values of `{name}` must be a list of one type: {error}.") from None
