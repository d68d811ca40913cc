"""What travels between client and server: limits, IDs, and arrays as raw bytes."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from google.protobuf.message import DecodeError

from graphshard.server.rpc import graph_pb2
from graphshard.server.tables import BadRequest, TableName

if TYPE_CHECKING:
    import pyarrow as pa

SERVICE = "graphshard.v1.GraphServer"
MAX_REQUEST_BYTES = 16 << 20
MAX_REPLY_BYTES = 64 << 20
TLS_NAME = "graphshard"

# Replies are `Arrays` messages framed by hand, because protobuf would copy the data twice at each end.
# The data field comes first: its tag, then its length as a varint stretched to five bytes.
_DATA_TAG, _HEADER_BYTES, _ALIGNMENT = 0x0A, 6, 16
_uninitialised_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Credentials:
    token: str = field(repr=False)
    certificate: str = ""  # PEM; empty without TLS
    key: str = field(default="", repr=False)

    @property
    def authorization(self) -> str:
        return f"Bearer {self.token}"


def pack_ids(ids: np.ndarray, dtype: np.dtype) -> graph_pb2.Ids:
    return graph_pb2.Ids(data=ids.astype(dtype, copy=False).tobytes(), width=dtype.itemsize)


def unpack_ids(message: graph_pb2.Ids) -> np.ndarray:
    data = message.data
    if not data:
        return np.empty(0, np.int64)
    if message.width not in (4, 8) or len(data) % message.width:
        raise BadRequest(f"{len(data)} bytes are not a list of IDs of width {message.width}")
    return np.frombuffer(data, f"<i{message.width}").astype(np.int64)


def table_of(request: graph_pb2.FetchRequest) -> TableName:
    return TableName(request.table, request.index if request.HasField("index") else None, request.job)


def new_reply(layouts: Sequence[tuple[np.dtype, tuple[int, ...]]]) -> tuple[bytes, list[np.ndarray]]:
    """A reply, and writable views of its arrays. Fill them all before the bytes are used."""
    trailer, end, spans = graph_pb2.Arrays(), _HEADER_BYTES, []
    for dtype, shape in layouts:
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        trailer.arrays.add(dtype=dtype.str, shape=shape, offset=start - _HEADER_BYTES)
        spans.append((end, start, start + dtype.itemsize * math.prod(shape)))
        end = spans[-1][2]
    tail = trailer.SerializeToString()
    if end + len(tail) > MAX_REPLY_BYTES:
        raise BadRequest(f"the reply would have {end:,} bytes, and the limit is {MAX_REPLY_BYTES:,}")
    reply: bytes = _uninitialised_bytes(None, end + len(tail))
    address = np.frombuffer(reply, np.uint8).ctypes.data
    memory = np.asarray(_Writable(reply, address))
    length = end - _HEADER_BYTES
    memory[:_HEADER_BYTES] = [_DATA_TAG, *(length >> 7 * i & 0x7F | (0x80 if i < 4 else 0) for i in range(5))]
    memory[end:] = np.frombuffer(tail, np.uint8)
    views = []
    for (dtype, shape), (gap, start, stop) in zip(layouts, spans, strict=True):
        memory[gap:start] = 0
        views.append(memory[start:stop].view(dtype).reshape(shape))
    return reply, views


class _Writable:
    def __init__(self, owner: bytes, address: int) -> None:
        self._owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": (len(owner),), "typestr": "|u1", "version": 3}


def pack_arrays(arrays: Sequence[np.ndarray]) -> bytes:
    reply, views = new_reply([(array.dtype, array.shape) for array in arrays])
    for view, array in zip(views, arrays, strict=True):
        view[...] = array
    return reply


def unpack_arrays(reply: bytes) -> list[np.ndarray]:
    """Read-only views of a reply's arrays. Raises ValueError if it is malformed."""
    if len(reply) < _HEADER_BYTES or reply[0] != _DATA_TAG:
        raise ValueError("it does not start with its data")
    end = _HEADER_BYTES + sum((reply[1 + i] & 0x7F) << 7 * i for i in range(5))
    data = memoryview(reply)[_HEADER_BYTES:end]
    try:
        return [
            np.frombuffer(data, layout.dtype, math.prod(layout.shape), layout.offset).reshape(tuple(layout.shape))
            for layout in graph_pb2.Arrays.FromString(reply[end:]).arrays
        ]
    except (DecodeError, TypeError) as error:
        raise ValueError(str(error)) from None


def pack_user_ids(ids: "pa.Array") -> bytes:
    import pyarrow as pa  # only few jobs ask for IDs, and the others spare its memory

    if pa.types.is_integer(ids.type):
        return pack_arrays([ids.to_numpy()])
    text = ids.cast(pa.large_string())
    _, offsets, data = text.buffers()
    ends = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    return pack_arrays([ends - ends[0], np.frombuffer(data, np.uint8)[ends[0] : ends[-1]]])


def unpack_user_ids(arrays: list[np.ndarray]) -> "pa.Array":
    """The IDs in a reply's arrays. Raises ValueError if they are malformed."""
    import pyarrow as pa

    if len(arrays) == 1:
        return pa.array(arrays[0].copy())
    offsets, data = (array.copy() for array in arrays)  # a reply's arrays may be unaligned
    text = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
    text.validate(full=True)
    return text
