"""Reuses large buffers, for gathered features and for activations: fresh pages can cost more than filling them."""

import math
import queue
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from graphshard.common.mailbox import Mailbox

_SMALLEST = 1 << 20
_LARGE = 32 << 20
_FAULTED_BYTES_PER_SECOND = 256 << 20  # as slow as a virtual machine can be
_HEADROOM = 1.25  # batches differ a little in size, and untouched pages cost nothing
_ALIGNMENT = 64
_SIZE_RANGE = 3  # a small array must not take the buffer that a large one is about to need


class _Lease:
    """Owns a buffer on behalf of its views. When the last view is freed, the buffer returns to the pool."""

    def __init__(self, buffer: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> None:
        address = buffer.ctypes.data + -buffer.ctypes.data % _ALIGNMENT
        self.buffer = buffer
        self.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": dtype.str, "version": 3}


class BufferPool:
    """A pool of host buffers. A training loop needs two large ones: one in use and one being filled.

    To stay at two, large buffers are filled one at a time, and the next briefly waits for the last batch to be freed.
    """

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._largest = 0  # about the most bytes that were asked for: threads write it without a lock
        self._free: Mailbox[np.ndarray] = Mailbox()  # safe in a finaliser, which may run anywhere
        self._lent: weakref.WeakSet[_Lease] = weakref.WeakSet()
        self._turn = threading.Lock()
        self._latest_return: weakref.finalize | None = None  # gives back the buffer that was lent last

    @contextmanager
    def filling(self, shape: tuple[int, ...], dtype: np.dtype, keeps_spare: bool = True) -> Iterator[np.ndarray]:
        """Yield an uninitialised array to fill. It stays valid after the context ends.

        Unless it `keeps_spare`, an earlier large buffer that is still in use will go back to the system, not the pool.
        """
        size = math.prod(shape) * dtype.itemsize + _ALIGNMENT
        if size < _SMALLEST:
            yield np.empty(shape, dtype)
            return
        # An epoch's short last batch takes a large buffer too. One of its own size would push a large one out.
        self._largest = max(self._largest, size)
        if self._largest < _LARGE:
            yield self._lend(self._take(size, 0), shape, dtype)
            return
        with self._turn:
            if self._latest_return and not keeps_spare:
                self._latest_return.detach()
            if len(self._lent) < 2 < len(self._lent) + len(self._free):
                self._take(0, 0)  # drop a third buffer that was needed only once
            # Wait no longer than a new buffer would take: the user may be keeping every batch.
            patience = size / _FAULTED_BYTES_PER_SECOND if len(self._lent) == 2 and keeps_spare else 0
            yield self._lend(self._take(size, patience), shape, dtype)

    def _lend(self, buffer: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        lease = _Lease(buffer, shape, dtype)
        self._lent.add(lease)
        self._latest_return = weakref.finalize(lease, self._give_back, buffer)
        self._latest_return.atexit = False
        return np.asarray(lease)

    def _take(self, size: int, patience: float) -> np.ndarray:
        """A free buffer of at least `size` bytes, or a new one if none is free within `patience` seconds."""
        while True:
            try:
                buffer = self._free.get(timeout=patience)
            except queue.Empty:
                return np.empty(int(max(size, self._largest) * _HEADROOM), np.uint8)
            if len(buffer) >= size:
                return buffer
            patience = 0

    def _give_back(self, buffer: np.ndarray) -> None:
        if len(self._free) < self._keep:
            self._free.put(buffer)


class Workspace:
    """Host buffers of any sizes, for one thread. A step asks for the same few each time, and gets the last step's."""

    def __init__(self) -> None:
        self._buffers: list[tuple[np.ndarray, weakref.ref[_Lease]]] = []  # each with its latest lease

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An uninitialised array, whose memory is reused once its last view is freed."""
        size = math.prod(shape) * dtype.itemsize + _ALIGNMENT
        lease = _Lease(self._take(size), shape, dtype)
        self._buffers.append((lease.buffer, weakref.ref(lease)))
        return np.asarray(lease)

    def clear(self) -> None:
        """Give the buffers back to the system. One that is in use goes when it is freed."""
        self._buffers.clear()

    def _take(self, size: int) -> np.ndarray:
        """Of the free buffers of about this size: the smallest that fits, or a new one in place of the largest."""
        free = sorted(
            (len(buffer), at)
            for at, (buffer, lease) in enumerate(self._buffers)
            if lease() is None and size / _SIZE_RANGE < len(buffer) < size * _SIZE_RANGE
        )
        for length, at in free:
            if length >= size:
                return self._buffers.pop(at)[0]
        if free:
            del self._buffers[free[-1][1]]
        return np.empty(int(size * _HEADROOM), np.uint8)
