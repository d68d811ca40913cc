"""A connection to one graph server, with deadlines, retries and errors that name the host."""

import os
import threading
import time
from dataclasses import dataclass

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from graphshard.errors import ClusterError, InputError
from graphshard.server.rpc import graph_pb2, wire
from graphshard.server.rpc.wire import Credentials

_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
_RETRY_PAUSE = 0.1


class ServerUnreachable(ClusterError):
    """A server gave no answer in time."""


@dataclass(frozen=True)
class Endpoint:
    host: str  # as the user names it
    address: str  # IP:PORT
    parts: tuple[int, ...]  # those that the host owns

    def __str__(self) -> str:
        return f"host {self.host} ({self.address}, {describe_parts(self.parts)})"


def describe_parts(parts: tuple[int, ...]) -> str:
    if len(parts) < 2:
        return f"part {parts[0]}" if parts else "no parts"
    return f"parts {parts[0]} to {parts[-1]}"


class Peer:
    def __init__(self, endpoint: Endpoint, credentials: Credentials, fingerprint: str, timeout: float) -> None:
        self.endpoint = endpoint
        self.bytes_received = 0
        self._timeout = timeout
        self._metadata = (("authorization", credentials.authorization), ("graph", fingerprint))
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._count_lock = threading.Lock()
        options: list[tuple[str, int | str]] = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.max_receive_message_length", wire.MAX_REPLY_BYTES),
            ("grpc.http2.max_frame_size", (1 << 24) - 1),
            # By default a restarted server may go unnoticed for two minutes.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
        ]
        target = f"ipv4:{endpoint.address}"
        if credentials.certificate:
            trust = grpc.ssl_channel_credentials(credentials.certificate.encode())
            options.append(("grpc.ssl_target_name_override", wire.TLS_NAME))
            self._channel = grpc.secure_channel(target, trust, options)
        else:
            self._channel = grpc.insecure_channel(target, options)

    def call(self, method: str, request: Message) -> bytes:
        """Call the server and return its reply.

        Servers are read-only, so failed calls are retried until the timeout.
        """
        if os.getpid() != self._pid:
            raise InputError(
                "graphshard was used in a forked process, where gRPC cannot work. Its loaders already "
                "run ahead in threads: iterate them directly, and give a DataLoader num_workers=0."
            )
        send: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(f"/{wire.SERVICE}/{method}")
        payload = request.SerializeToString()
        deadline = time.monotonic() + self._timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                reply = send(payload, timeout=left, metadata=self._metadata, wait_for_ready=True)
            except grpc.RpcError as error:
                if error.code() not in _RETRIED:
                    raise ClusterError(f"The server on {self.endpoint} refused a call: {error.details()}.") from None
                if self._closed.wait(_RETRY_PAUSE):
                    break
            else:
                with self._count_lock:
                    self.bytes_received += len(reply)
                return reply
        raise ServerUnreachable(
            f"The server on {self.endpoint} did not answer within {self._timeout:g} seconds. "
            "Check that host and its link, or raise --timeout."
        )

    def shake_hands(self) -> None:
        """Make one call, so that a wrong token or graph is reported now. The server checks both on every call."""
        served = tuple(graph_pb2.Description.FromString(self.call("Describe", graph_pb2.DescribeRequest())).parts)
        if served != self.endpoint.parts:
            raise ClusterError(f"The server on {self.endpoint} holds {describe_parts(served)} instead.")

    def is_healthy(self, timeout: float) -> bool:
        check = health_pb2_grpc.HealthStub(self._channel).Check
        try:
            reply = check(health_pb2.HealthCheckRequest(), timeout, self._metadata, wait_for_ready=True)
        except grpc.RpcError:
            return False
        return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)

    def close(self) -> None:
        self._closed.set()
        self._channel.close()
