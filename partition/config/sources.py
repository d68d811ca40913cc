"""What a `file` setting may hold: paths, URLs, or a table that is already in memory."""

import os
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BeforeValidator, InstanceOf


class Frame:
    """A table in memory: a pandas or Polars DataFrame, an Arrow table, or anything else that exports Arrow."""

    __slots__ = ("name", "table")  # so that it can be packed. pydantic would dump a dataclass as a dict.

    def __init__(self, data: Any, name: str | None = None) -> None:
        """`name` stands for the table in messages. Raises ValueError if Arrow cannot hold a column."""
        try:
            self.table = _to_arrow(data)
        except pa.ArrowException as error:
            reasons = "; ".join(map(str, error.args))
            raise ValueError(f"each column of a table must hold values of one type ({reasons})") from None
        self.name = name or f"the {type(data).__name__} with columns ({', '.join(self.table.column_names[:4])})"

    def __str__(self) -> str:
        return self.name


def is_frame(value: Any) -> bool:
    """Whether `value` is a table in memory that `Frame` takes."""
    return hasattr(value, "__arrow_c_stream__") or _is_pandas(value)


def is_url(name: str) -> bool:
    return "://" in name


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def _to_arrow(data: Any) -> pa.Table:
    if not _is_pandas(data):
        return pa.table(data)
    has_named_index = any(name is not None for name in data.index.names)
    return pa.Table.from_pandas(data, preserve_index=has_named_index)


def _as_source(value: Any) -> Any:
    if is_frame(value):
        return Frame(value)
    if isinstance(value, list | tuple):
        return [_as_source(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Files = Annotated[str | list[str] | InstanceOf[Frame], BeforeValidator(_as_source)]
