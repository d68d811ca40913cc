"""Values as JSON and arrays, for the network and for files. Unlike pickle, it runs nothing that the bytes name."""

import dataclasses
import json
import sys
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from pydantic import BaseModel

_ALIGNMENT = 64
_PACKAGE = "graphshard.partition."
_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Live:
    """Belongs to the running process. It is not packed, and whoever unpacks puts their own in its place."""


def to_json(value: Any, put: Callable[[np.ndarray | Path | Live], Any]) -> Any:
    """Describe a value in JSON. Each array, path and `Live` in it goes to `put`, whose answer stands in its place.

    The value may hold None, numbers, text, bytes, lists, tuples, sets and dicts; NumPy's arrays, scalars and dtypes;
    Arrow's tables, arrays and types; and the partitioner's own dataclasses, named tuples, enums, pydantic
    models, and classes with `__slots__`.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        raise TypeError("An array of Python objects cannot be packed. Use an Arrow array.")
    if isinstance(value, np.ndarray | Path | Live):
        return ["put", put(value)]
    if type(value) in _COLLECTIONS.values():
        return [type(value).__name__, [to_json(item, put) for item in value]]
    if isinstance(value, dict):
        return ["dict", to_json(list(value.items()), put)]
    for kind, (cls, to_plain, _) in _CONVERSIONS.items():
        if isinstance(value, cls):
            return [kind, to_json(to_plain(value), put)]
    cls = type(value)
    if not cls.__module__.startswith(_PACKAGE):
        raise TypeError(f"A {cls.__name__} cannot be packed.")
    return [f"{cls.__module__}:{cls.__name__}", to_json(_fields_of(value), put)]


def from_json(description: Any, get: Callable[[Any], Any]) -> Any:
    """The value that `to_json` described. `get` turns an answer of `put` back into what it stood for."""
    if not isinstance(description, list):
        return description
    kind, content = description
    if kind == "put":
        return get(content)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](from_json(item, get) for item in content)
    plain = from_json(content, get)
    if kind == "dict":
        return dict(plain)
    if kind in _CONVERSIONS:
        return _CONVERSIONS[kind][2](plain)
    return _instance_of(kind, plain)


def pack(value: Any) -> np.ndarray:
    """A value as bytes: the length of its JSON, the JSON, and its arrays."""
    arrays: list[tuple[int, np.ndarray]] = []
    end = 0

    def put(item: np.ndarray | Path | Live) -> Any:
        nonlocal end
        if isinstance(item, Live):
            return None
        if isinstance(item, Path):
            return str(item)
        start = end
        arrays.append((start, item))
        end = _aligned(start + item.nbytes)
        return [start, dtype_to_descr(item.dtype), item.shape]

    text = json.dumps(to_json(value, put), separators=(",", ":")).encode()
    head = len(text).to_bytes(8, "little") + text
    packed = np.zeros(_aligned(len(head)) + end, np.uint8)
    packed[: len(head)] = np.frombuffer(head, np.uint8)
    body = packed[_aligned(len(head)) :]
    for start, array in arrays:
        np.ndarray(array.shape, array.dtype, body.data, start)[...] = array
    return packed


def unpack(packed: np.ndarray, live: Live | None = None) -> Any:
    """The value that `pack` was given. Its arrays are views of `packed`."""
    text_end = 8 + int.from_bytes(packed[:8].tobytes(), "little")
    body = packed[_aligned(text_end) :]

    def get(reference: Any) -> Any:
        if reference is None:
            return live
        if isinstance(reference, str):
            return Path(reference)
        start, descr, shape = reference
        return np.ndarray(shape, _dtype_of(descr), body.data, start)

    return from_json(json.loads(packed[8:text_end].tobytes()), get)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _dtype_of(descr: Any) -> np.dtype:
    dtype = descr_to_dtype(descr)
    if dtype.hasobject:
        raise ValueError("An array of Python objects cannot be unpacked.")
    return dtype


def _fields_of(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, BaseModel):
        return [dict(value), value.model_fields_set]
    if isinstance(value, tuple):
        return list(value)
    names = _field_names(type(value))
    if names is None:
        raise TypeError(f"A {type(value).__name__} cannot be packed. Make it a dataclass.")
    return {name: getattr(value, name) for name in names}


def _field_names(cls: type) -> list[str] | None:
    """Those of a dataclass, or of a class with `__slots__`."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(vars(cls).get("__slots__", ())) or None


def _instance_of(name: str, fields: Any) -> Any:
    """Rebuild one of the partitioner's records, from a module that is already imported."""
    module, _, class_name = name.partition(":")
    cls = getattr(sys.modules.get(module), class_name, None)
    if isinstance(cls, type) and cls.__module__.startswith(_PACKAGE):
        if issubclass(cls, Enum):
            return cls(fields)
        if issubclass(cls, BaseModel):
            values, given = fields
            return cls.model_construct(given, **values)
        if issubclass(cls, tuple):
            return cls(*fields)
        names = _field_names(cls)
        if names is not None:
            instance: Any = object.__new__(cls)
            for field in names:
                object.__setattr__(instance, field, fields[field])
            return instance
    raise ValueError(f"{name} is not one of the partitioner's records.")


def _table_bytes(table: pa.Table) -> np.ndarray:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _table_of(content: np.ndarray) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(content)).read_all()


def _array_of(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


# For each kind: its class, how it becomes a simpler value, and how it comes back.
_CONVERSIONS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "scalar": (np.generic, np.asarray, lambda array: array[()]),
    "bytes": (bytes, lambda value: np.frombuffer(value, np.uint8), lambda array: array.tobytes()),
    "dtype": (np.dtype, dtype_to_descr, _dtype_of),
    "table": (pa.Table, _table_bytes, _table_of),
    "column": (pa.ChunkedArray, lambda column: pa.table({"": column}), lambda table: table.column(0)),
    "array": (pa.Array, lambda array: pa.chunked_array([array]), _array_of),
    "type": (pa.DataType, lambda kind: pa.nulls(0, kind), lambda array: array.type),
    "schema": (pa.Schema, lambda schema: schema.empty_table(), lambda table: table.schema),
}
