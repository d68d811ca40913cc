"""The whole graph, read from the servers of `graphshard serve` by a process that holds no part."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from google.protobuf.message import Message

from graphshard.errors import ClusterError
from graphshard.server.client import GraphClient
from graphshard.server.host import HostParts
from graphshard.server.kernels.timelines import TimelineSpec
from graphshard.server.rpc import graph_pb2, wire
from graphshard.server.rpc.peer import Peer
from graphshard.server.served.files import RunningServers
from graphshard.server.served.service import pack_timeline

_INDEXING_SECONDS = 3600  # for a server that keeps answering that it is not done
_LONGEST_PAUSE = 0.5


class ServedGraph(GraphClient):
    """A client whose every part is on a server. It adds what a trainer does with its own parts."""

    def find(self, node_type: int, ids: pa.Array) -> np.ndarray:
        """The stored ID of each of the user's `ids`, which are integers or text, or -1 where there is no such node."""
        positions = np.flatnonzero(ids.is_valid())
        found = np.full(len(ids), -1, np.int64)
        for at, some in self._in_messages(positions, ids.drop_null()):
            request = graph_pb2.FindRequest(node_type=node_type, ids=wire.pack_user_ids(some))
            found[at] = np.max(self._ask_all("Find", request), axis=0)
        return found

    def prepare_timelines(self, job: str, timelines: Sequence[tuple[int, TimelineSpec]]) -> None:
        """Have every host write these timelines, each given with its node type, unless it has them.

        They stay in the hosts' scratch folders until `serve` ends, so a server that is restarted has them too.
        """
        wanted = [pack_timeline(spec) for _, spec in timelines if spec.edge_types]
        if wanted:
            self._ask_all("WriteTimelines", graph_pb2.TimelinesRequest(job=job, timelines=wanted))

    def _in_messages(self, positions: np.ndarray, ids: pa.Array) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """The IDs with their positions, in pieces that fit a message."""
        if len(ids) > 1 and ids.nbytes > self._message_bytes:
            half = len(ids) // 2
            yield from self._in_messages(positions[:half], ids[:half])
            yield from self._in_messages(positions[half:], ids[half:])
        elif len(ids):
            yield positions, ids

    def _ask_all(self, method: str, request: Message) -> list[np.ndarray]:
        calls = [self._start(_ask_until_done, peer, method, request) for peer in self._peers]
        return [call.result() for call in calls]


def _ask_until_done(peer: Peer, method: str, request: Message) -> np.ndarray:
    """The array that the server replies with, once it has done what the call needs."""
    started = time.monotonic()
    while time.monotonic() - started < _INDEXING_SECONDS:
        try:
            arrays = wire.unpack_arrays(peer.call(method, request))
        except ValueError as error:
            raise ClusterError(f"The server on {peer.endpoint} sent a malformed reply: {error}.") from None
        if arrays:
            return arrays[0]
        time.sleep(min((time.monotonic() - started) / 10, _LONGEST_PAUSE))
    raise ClusterError(f"The server on {peer.endpoint} did not index its parts in {_INDEXING_SECONDS} seconds.")


def open_served(servers_file: Path, timeout: float) -> ServedGraph:
    """Connect to the servers in a file of `serve --out`. A call fails if a server is silent for `timeout` seconds."""
    servers = RunningServers.read(servers_file)
    no_parts = HostParts(Path(), servers.manifest, (), Path())
    graph = ServedGraph(no_parts, servers.peers(timeout))
    try:
        graph.shake_hands()
    except BaseException:
        graph.close()
        raise
    return graph
