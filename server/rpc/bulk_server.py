"""Serves rows on bulk connections, each from a thread of its own. The copies and the sends run without the GIL."""

import hmac
import math
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from google.protobuf.message import DecodeError

from graphshard.common.arrays import windows
from graphshard.errors import InputError
from graphshard.partition.store.scales import Scales
from graphshard.server.host import HostParts
from graphshard.server.kernels.gather import copy_from, sum_runs
from graphshard.server.rpc import bulk, graph_pb2, wire
from graphshard.server.tables import BadRequest

_GREETING_BYTES = 1024
_GREETING_SECONDS = 30
_IDLE_SECONDS = 3600  # a client whose connection was closed opens another
_RETRY_PAUSE = 0.05
_RECOVERED_AFTER = 1.0  # seconds without a failure to take a connection

Pieces = Iterator[bytes | memoryview]


class BulkServer:
    """Listens on a free port of `ip` until it is stopped."""

    def __init__(self, host: HostParts, ip: str, credentials: wire.Credentials) -> None:
        self._host = host
        self._authorization = credentials.authorization.encode()
        self._tls = _tls_context(credentials) if credentials.certificate else None
        self._listener = socket.create_server((ip, 0), backlog=4096)
        self.port: int = self._listener.getsockname()[1]
        self._sockets = {self._listener}
        self._stopped = threading.Event()
        self._last_failure = -math.inf
        self._acceptor = threading.Thread(target=self._accept_all, daemon=True)
        self._acceptor.start()

    @property
    def is_serving(self) -> bool:
        """Whether new connections are being taken."""
        return self._acceptor.is_alive() and time.monotonic() - self._last_failure > _RECOVERED_AFTER

    def stop(self) -> None:
        self._stopped.set()
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept_all(self) -> None:
        with self._listener:
            while not self._stopped.is_set():
                try:
                    self._accept()
                except ConnectionError:
                    continue  # that client has gone already
                except (OSError, RuntimeError, MemoryError):  # out of files, threads or memory, perhaps not for long
                    self._last_failure = time.monotonic()
                    self._stopped.wait(_RETRY_PAUSE)

    def _accept(self) -> None:
        """Wait for one connection, and start its thread."""
        connection, _ = self._listener.accept()
        try:
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
        except BaseException:
            connection.close()
            raise

    def _serve(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(_GREETING_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Bytes that queue in the kernel leave the CPU's cache.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, bulk.CHUNK_BYTES)
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True)
            self._sockets.add(connection)
            self._answer_all(connection)
        except OSError:
            pass  # the client has gone or timed out, and it retries if it can
        finally:
            self._sockets.discard(connection)
            connection.close()

    def _answer_all(self, connection: socket.socket) -> None:
        """Answer requests until one is refused. The client then gets the reason."""
        try:
            self._check_greeting(connection)
            connection.settimeout(_IDLE_SECONDS)
            while True:
                frames = [_frame(connection, wire.MAX_REQUEST_BYTES) for _ in range(4)]
                for piece in self._answer(*frames):
                    connection.sendall(piece)
        except (BadRequest, InputError, DecodeError) as error:
            text = str(error).rstrip(".").encode()
            connection.sendall(bulk.SIZE.pack(-len(text)) + text)

    def _check_greeting(self, connection: socket.socket) -> None:
        authorization, _, fingerprint = _frame(connection, _GREETING_BYTES).partition(b"\n")
        if not hmac.compare_digest(authorization, self._authorization):
            raise BadRequest("the token is missing, or is another job's")
        if fingerprint != self._host.manifest.fingerprint.encode():
            raise BadRequest(f"it serves another graph ({self._host.manifest.fingerprint[:12]})")
        connection.sendall(bulk.SIZE.pack(0))

    def _answer(self, message: bytes, dtype: bytes, counts: bytes, weights: bytes) -> Pieces:
        """The answer's size, then its rows a chunk at a time. Any error is raised before the first piece."""
        request = graph_pb2.FetchRequest.FromString(message)
        table = wire.table_of(request)
        # `arrays` keeps the memory at `addresses` mapped until the last piece is out.
        addresses, arrays = self._host.locate(table, wire.unpack_ids(request.ids))
        sums = bulk.unpack_sums(dtype, counts, weights, len(addresses))
        if not arrays or (sums and arrays[0].ndim != 2):
            raise BadRequest("there are no rows to send, or they cannot be summed")
        if sums:
            yield from _summed_rows(addresses, arrays[0], sums, self._host.scales(table))
        else:
            yield from _rows(addresses, arrays[0])


def _rows(addresses: np.ndarray, like: np.ndarray) -> Pieces:
    """The size, and then the rows at `addresses`. They have the shape and dtype of the rows of `like`."""
    row_bytes = like[:1].nbytes
    step = max(bulk.CHUNK_BYTES // max(row_bytes, 1), 1)
    chunk = np.empty(min(step, len(addresses)) * row_bytes, np.uint8)
    yield bulk.SIZE.pack(len(addresses) * row_bytes)
    for start in range(0, len(addresses), step):
        some = addresses[start : start + step]
        copy_from(some, row_bytes, chunk)
        yield chunk[: len(some) * row_bytes].data


def _summed_rows(addresses: np.ndarray, like: np.ndarray, sums: bulk.Sums, scales: Scales | None) -> Pieces:
    """The size, and then the sum of each run of the rows at `addresses`. Rows of int8 come with their `scales`."""
    row_bytes = like[:1].nbytes
    width = like.shape[1]
    step = max(bulk.CHUNK_BYTES // max(row_bytes, 1), bulk.LONGEST_RUN)
    chunk = np.empty((min(step, len(addresses)), width), like.dtype)
    raw = chunk.reshape(-1).view(np.uint8)
    dtype = sums.weights.dtype
    weights = sums.weights if len(sums.weights) else np.ones(len(addresses), dtype)
    run_starts = np.concatenate([[0], np.cumsum(sums.counts)])
    yield bulk.SIZE.pack(len(sums.counts) * width * dtype.itemsize)
    for first, stop in windows(run_starts, step):
        span = slice(run_starts[first], run_starts[stop])
        copy_from(addresses[span], row_bytes, raw)
        stored = chunk[: span.stop - span.start]
        rows = (scales.widen(stored) if scales else stored).astype(dtype, copy=False)
        yield sum_runs(rows, sums.counts[first:stop], weights[span]).data.cast("B")


def _frame(connection: socket.socket, limit: int) -> bytes:
    """Receive one frame of at most `limit` bytes."""
    size = bulk.receive_size(connection)
    if not 0 <= size <= limit:
        raise BadRequest(f"a request may have {limit:,} bytes")
    return bulk.receive(connection, size)


def _tls_context(credentials: wire.Credentials) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with open(os.memfd_create("key"), "w") as file:  # ssl reads keys only from files, and this one is never on a disk
        print(credentials.key, credentials.certificate, file=file, flush=True, sep="\n")
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
