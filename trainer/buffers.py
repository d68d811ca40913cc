"""Reuses the large buffers that features are gathered into: fresh pages cost more than the gather."""

import math
import weakref
from collections import deque

import numpy as np

_SMALLEST = 1 << 20
_HEADROOM = 1.25  # batches differ a little in size, and untouched pages cost nothing
_ALIGNMENT = 64


class _Lease:
    """The base of every view of a lent buffer, so it lives exactly as long as the last of them."""

    def __init__(self, buffer: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> None:
        address = buffer.ctypes.data + -buffer.ctypes.data % _ALIGNMENT
        self.buffer = buffer
        self.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": dtype.str, "version": 3}


class BufferPool:
    def __init__(self, keep: int) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=keep)  # no lock: a finaliser may run at any moment

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize + _ALIGNMENT
        if size < _SMALLEST:
            return np.empty(shape, dtype)
        buffer = self._take(size)
        lease = _Lease(buffer, shape, dtype)
        weakref.finalize(lease, self._free.append, buffer).atexit = False
        return np.asarray(lease)

    def _take(self, size: int) -> np.ndarray:
        while True:
            try:
                buffer = self._free.pop()
            except IndexError:
                return np.empty(int(size * _HEADROOM), np.uint8)
            if len(buffer) >= size:
                return buffer
