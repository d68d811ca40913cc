"""Serves rows on bulk connections, each from a thread of its own. The copies and the sends run without the GIL."""

import hmac
import os
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from google.protobuf.message import DecodeError

from graphshard.common.arrays import windows
from graphshard.errors import InputError
from graphshard.server.host import HostParts
from graphshard.server.kernels.gather import copy_from, sum_runs
from graphshard.server.rpc import bulk, graph_pb2, wire
from graphshard.server.tables import BadRequest

_GREETING_BYTES, _GREETING_SECONDS = 1024, 30
_IDLE_SECONDS = 3600  # a client whose connection was closed opens another


class BulkServer:
    def __init__(self, host: HostParts, ip: str, credentials: wire.Credentials) -> None:
        self._host, self._authorization = host, credentials.authorization.encode()
        self._tls = _tls_context(credentials) if credentials.certificate else None
        self._listener = socket.create_server((ip, 0), backlog=4096)
        self._open = {self._listener}
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def stop(self) -> None:
        for each in list(self._open):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                with suppress(ConnectionError):
                    threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError):  # the client has gone or timed out, and it retries if it can
            connection.settimeout(_GREETING_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Bytes that queue in the kernel leave the CPU's cache.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, bulk.CHUNK_BYTES)
            self._open.add(connection := self._tls.wrap_socket(connection, True) if self._tls else connection)
            try:
                self._check_greeting(connection)
                connection.settimeout(_IDLE_SECONDS)
                while True:
                    for piece in self._answer(*(_frame(connection, wire.MAX_REQUEST_BYTES) for _ in range(4))):
                        connection.sendall(piece)
            except (BadRequest, InputError, DecodeError) as error:
                text = str(error).rstrip(".").encode()
                connection.sendall(bulk.SIZE.pack(-len(text)) + text)
        self._open.discard(connection)
        connection.close()

    def _check_greeting(self, connection: socket.socket) -> None:
        authorization, _, fingerprint = _frame(connection, _GREETING_BYTES).partition(b"\n")
        if not hmac.compare_digest(authorization, self._authorization):
            raise BadRequest("the token is missing, or is another job's")
        if fingerprint != self._host.manifest.fingerprint.encode():
            raise BadRequest(f"it serves another graph ({self._host.manifest.fingerprint[:12]})")
        connection.sendall(bulk.SIZE.pack(0))

    def _answer(self, message: bytes, *runs: bytes) -> Iterator[bytes | memoryview]:
        """The answer's size, then its rows a chunk at a time. Any error is raised before the first piece."""
        request = graph_pb2.FetchRequest.FromString(message)
        addresses, arrays = self._host.locate(wire.table_of(request), wire.unpack_ids(request.ids))
        sums = bulk.unpack_sums(runs[0], runs[1], runs[2], len(addresses))
        if not arrays or (sums and arrays[0].ndim != 2):
            raise BadRequest("there are no rows to send, or they cannot be summed")
        example, size = arrays[0], arrays[0][:1].nbytes
        step = max(bulk.CHUNK_BYTES // max(size, 1), bulk.LONGEST_RUN if sums else 1)
        chunk = np.empty((min(step, len(addresses)), *example.shape[1:]), example.dtype)
        raw = chunk.reshape(-1).view(np.uint8)
        if not sums:
            yield bulk.SIZE.pack(len(addresses) * size)
            for start in range(0, len(addresses), step):
                copy_from(some := addresses[start : start + step], size, raw)
                yield raw[: len(some) * size].data
            return
        dtype, starts = sums.weights.dtype, np.concatenate([[0], np.cumsum(sums.counts)])
        weights = sums.weights if len(sums.weights) else np.ones(len(addresses), dtype)
        yield bulk.SIZE.pack(len(sums.counts) * example.shape[1] * dtype.itemsize)
        for first, last in windows(starts, step):
            copy_from(some := addresses[(span := slice(starts[first], starts[last]))], size, raw)
            rows = chunk[: len(some)].astype(dtype, copy=False)
            yield sum_runs(rows, sums.counts[first:last], weights[span]).data.cast("B")


def _frame(connection: socket.socket, limit: int) -> bytes:
    if not 0 <= (size := bulk.receive_size(connection)) <= limit:
        raise BadRequest(f"a request may have {limit:,} bytes")
    return bulk.receive(connection, size)


def _tls_context(credentials: wire.Credentials) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with open(os.memfd_create("key"), "w") as file:  # ssl reads keys only from files, and this one is never on a disk
        print(credentials.key, credentials.certificate, file=file, flush=True, sep="\n")
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
