"""The gRPC service: checks each request, then answers it from the host's parts."""

import hmac
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from numpy.typing import DTypeLike

from graphshard.errors import InputError
from graphshard.partition.store.manifest import MAX_TICKS, Split, View
from graphshard.server.host import HostParts, Selection
from graphshard.server.kernels.gather import copy_from
from graphshard.server.kernels.history import HistoryQuery, Periods
from graphshard.server.kernels.sampling import ALL, Query
from graphshard.server.rpc import graph_pb2, wire
from graphshard.server.rpc.bulk_server import BulkServer
from graphshard.server.rpc.wire import Credentials
from graphshard.server.tables import BadRequest

MAX_SAMPLED_EDGES = 2 << 20  # in one reply
Calls = Mapping[str, tuple[Callable[[Any], bytes], Any]]  # by name: what answers the call, and its request's class


class GraphService:
    """Each call takes its parsed request and returns its serialised reply. graph.proto describes them."""

    def __init__(self, host: HostParts, bulk_port: int) -> None:
        self._host = host
        self._manifest = host.manifest
        self._bulk_port = bulk_port

    def describe(self, request: graph_pb2.DescribeRequest) -> bytes:
        reply = graph_pb2.Description(
            fingerprint=self._manifest.fingerprint, parts=list(self._host.parts), bulk_port=self._bulk_port
        )
        return reply.SerializeToString()

    def degrees(self, request: graph_pb2.SampleRequest) -> bytes:
        query = self._query(request)
        nodes = wire.unpack_ids(request.nodes)
        before = wire.unpack_ids(request.before)
        return wire.pack_arrays([self._host.degrees(nodes, query, before)])

    def sample(self, request: graph_pb2.SampleRequest) -> bytes:
        query = self._query(request)
        if not 0 < request.max_edges <= MAX_SAMPLED_EDGES:
            raise BadRequest(f"max_edges must be in 1..{MAX_SAMPLED_EDGES}")
        nodes = self._leading_nodes(wire.unpack_ids(request.nodes), query, request.max_edges)
        if request.skip:
            nodes = nodes[:1]
        before = wire.unpack_ids(request.before)[: len(nodes)]
        steps = np.frombuffer(request.steps, np.uint8)[: len(nodes)].copy()
        sample = self._host.sample(nodes, query, before, steps)

        page = slice(request.skip, request.skip + request.max_edges)
        dtypes: list[DTypeLike] = [self._manifest.id_dtype]
        if query.details:
            dtypes += [np.uint16, np.int64]  # the edge's type and ID
        if query.timed:
            dtypes.append(np.int64)
        if query.undrawn:
            dtypes.append(np.min_scalar_type(sample.columns[-1].max(initial=0)))
        columns = [column[page].astype(dtype) for column, dtype in zip(sample.columns, dtypes, strict=True)]
        counts = sample.counts.astype(np.min_scalar_type(sample.counts.max(initial=0)))
        return wire.pack_arrays([counts, *columns])

    def _leading_nodes(self, nodes: np.ndarray, query: Query, max_edges: int) -> np.ndarray:
        """As many of the first `nodes` as surely draw no more than `max_edges` together, and at least one."""
        most = query.most_edges(len(self._manifest.edge_types))
        if most is not None and most * len(nodes) <= max_edges:
            return nodes
        degrees = self._host.stored_degrees(nodes, query.members)
        if most:
            degrees = np.minimum(degrees, most)
        fitting = int(np.searchsorted(np.cumsum(degrees), max_edges, side="right"))
        return nodes[: max(1, fitting)]

    def _query(self, request: graph_pb2.SampleRequest) -> Query:
        types = len(self._manifest.edge_types)
        if len(request.fanout) not in (1, max(types, 1)) or min(request.fanout) < ALL:
            raise BadRequest(f"give one fan-out, or {types}, each -1 or more")
        states = [request.state, *request.states]
        if request.view >= len(View) or max(states) >= 2**63 or request.window > MAX_TICKS:
            raise BadRequest("the view, the state or the window is out of range")
        return Query(
            fanout=tuple(request.fanout),
            view=View(request.view),
            state=request.state,
            weighted=request.weighted,
            details=request.details,
            members=request.members,
            labor=request.labor_job,
            timed=request.HasField("before"),
            window=request.window,
            latest=request.latest,
            undrawn=request.undrawn,
            states=tuple(request.states),
        )

    def history(self, request: graph_pb2.HistoryRequest) -> bytes:
        periods = Periods(tuple(request.latest), tuple(request.windows), request.horizon)
        if max(periods.windows, default=0) > MAX_TICKS or periods.horizon > MAX_TICKS:
            raise BadRequest("a window or the horizon is out of range")
        if len(request.columns) != len(request.timelines):
            raise BadRequest("give the number of columns of each timeline")
        query = HistoryQuery(request.job, request.node_type, tuple(request.timelines), tuple(request.columns), periods)
        nodes = wire.unpack_ids(request.nodes)
        if 8 * query.width * len(nodes) > wire.MAX_REPLY_BYTES:
            raise BadRequest(f"the reply would have over {wire.MAX_REPLY_BYTES:,} bytes")
        before = wire.unpack_ids(request.before)
        return wire.pack_arrays([self._host.history(nodes, before, query, wire.unpack_ids(request.partners))])

    def seeds(self, request: graph_pb2.SeedsRequest) -> bytes:
        if request.split >= len(Split):
            raise BadRequest("the split is out of range")
        split = Split(request.split) if request.HasField("split") else None
        selection = Selection(tuple(request.types), split, request.edges, request.with_edge_ids)
        total, rows = self._host.seeds(request.part, selection, wire.unpack_ids(request.indices))
        return wire.pack_arrays([np.array([total]), rows])

    def user_ids(self, request: graph_pb2.UserIdsRequest) -> bytes:
        return wire.pack_user_ids(self._host.user_ids(request.node_type, wire.unpack_ids(request.nodes)))

    def handler(self, more_calls: Calls) -> grpc.GenericRpcHandler:
        methods = {
            "Describe": self._method(self.describe, graph_pb2.DescribeRequest),
            "Sample": self._method(self.sample, graph_pb2.SampleRequest),
            "Degrees": self._method(self.degrees, graph_pb2.SampleRequest),
            "History": self._method(self.history, graph_pb2.HistoryRequest),
            "Seeds": self._method(self.seeds, graph_pb2.SeedsRequest),
            "UserIds": self._method(self.user_ids, graph_pb2.UserIdsRequest),
        }
        methods |= {name: self._method(*call) for name, call in more_calls.items()}
        return grpc.method_handlers_generic_handler(wire.SERVICE, methods)

    def _method(self, answer: Callable[[Any], bytes], request_type: Any) -> grpc.RpcMethodHandler:
        """A handler that checks the caller's graph, parses the request, and turns errors into status codes."""

        def call(request: bytes, context: grpc.ServicerContext) -> bytes:
            fingerprint = self._manifest.fingerprint
            if ("graph", fingerprint) not in [tuple(item) for item in context.invocation_metadata()]:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"it serves another graph ({fingerprint[:12]})")
            try:
                return answer(request_type.FromString(request))
            except DecodeError:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request is truncated or malformed")
            except BadRequest as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except InputError as error:  # a stored file is damaged, or has changed
                context.abort(grpc.StatusCode.DATA_LOSS, str(error).rstrip("."))

        return grpc.unary_unary_rpc_method_handler(call)

    def warm_up(self) -> None:
        """Load or compile the kernels now, so that no request waits for them."""
        nodes = np.array([part.start for part in self._host.parts.values()], np.int64)
        self._host.sample(nodes, Query((1,)))
        copy_from(np.empty(0, np.int64), 0, np.empty(0, np.uint8))


class _RequireToken(grpc.ServerInterceptor):
    """Refuses every call that lacks the job's token."""

    def __init__(self, credentials: Credentials) -> None:
        self._expected = credentials.authorization.encode()

        def refuse(requests: Any, context: grpc.ServicerContext) -> Any:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing, or is another job's")

        # Declared as streaming, so that it answers without reading the request.
        self._refusal: grpc.RpcMethodHandler = grpc.stream_unary_rpc_method_handler(refuse)

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if hmac.compare_digest(given.encode(), self._expected):
            return continuation(handler_call_details)
        return self._refusal


class _Health(health.HealthServicer):
    """Says that the server is healthy, unless it cannot take connections for rows.

    It has a thread of its own, so that a server that is busy with data does not look frozen.
    """

    def __init__(self, rows: BulkServer | None) -> None:
        super().__init__()
        self._rows = rows

    def Check(self, request: Any, context: grpc.ServicerContext) -> Any:
        if self._rows and not self._rows.is_serving:
            return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.NOT_SERVING)
        return super().Check(request, context)

    Check.experimental_thread_pool = ThreadPoolExecutor(1)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Server:
    """A running server: gRPC for samples and seeds, and the bulk socket for rows."""

    calls: grpc.Server
    rows: BulkServer | None

    def wait_until_stuck(self, seconds: float) -> None:
        """Return once the server has been unable to take connections for rows for `seconds`. It must serve rows.

        Where several processes share a port, a health check reaches only one of them, so each must watch itself.
        """
        assert self.rows
        last_served = time.monotonic()
        while time.monotonic() - last_served < seconds:
            time.sleep(seconds / 10)
            if self.rows.is_serving:
                last_served = time.monotonic()

    def stop(self) -> None:
        if self.rows:
            self.rows.stop()
        self.calls.stop(None).wait(60)


def start_server(
    host: HostParts | None,
    address: str,
    credentials: Credentials,
    threads: int,
    shares_port: bool = False,
    more_calls: Calls | None = None,
) -> tuple[Server, int]:
    """Serve on `address`, which is IP:PORT. Returns the server and its port.

    Without `host` it answers only health checks, which is enough to test a cluster's links. With `shares_port`,
    other processes may serve the same parts there too, and the kernel spreads the clients over them.
    """
    options = [
        ("grpc.so_reuseport", int(shares_port)),
        ("grpc.max_receive_message_length", wire.MAX_REQUEST_BYTES),
        ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ]
    server = grpc.server(ThreadPoolExecutor(threads), interceptors=[_RequireToken(credentials)], options=options)
    try:
        if credentials.certificate:
            pair = (credentials.key.encode(), credentials.certificate.encode())
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(f"Cannot listen on {address}: the port is taken, or the address is not this host's.") from None
    rows = None
    if host:
        rows = BulkServer(host, address.partition(":")[0], credentials)
        service = GraphService(host, rows.port)
        service.warm_up()
        server.add_generic_rpc_handlers([service.handler(more_calls or {})])
    health_pb2_grpc.add_HealthServicer_to_server(_Health(rows), server)
    server.start()
    return Server(server, rows), port
