"""The calls that a server answers for a client that holds no part: finding IDs, and writing timelines."""

import shutil
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphshard.common.files import needing_room, partial_name
from graphshard.errors import ClusterError
from graphshard.partition.store.manifest import MAX_TICKS, Features, Manifest, View
from graphshard.partition.store.part import Part
from graphshard.server.client import GraphClient
from graphshard.server.host import HostParts
from graphshard.server.kernels.timelines import Column, TimelineSpec, write_timeline
from graphshard.server.rpc import graph_pb2, wire
from graphshard.server.rpc.service import Calls
from graphshard.server.served.files import OtherHosts
from graphshard.server.tables import BadRequest, features_table, timeline_folder

if TYPE_CHECKING:  # a server that only trains does without pyarrow
    import pyarrow as pa

_NOT_DONE = wire.pack_arrays([])
_WAIT_SECONDS = 0.05  # for work in the background, before the client is told to ask again


class ScoringService:
    """Each call takes its parsed request and returns its serialised reply. graph.proto describes them."""

    def __init__(self, host: HostParts, token: str) -> None:
        """`token` is that of the other hosts' servers too."""
        self._host = host
        self._manifest = host.manifest
        self._token = token
        self._indexing = _Background()
        self._writing = _Background()

    def calls(self) -> Calls:
        return {
            "Find": (self.find, graph_pb2.FindRequest),
            "WriteTimelines": (self.write_timelines, graph_pb2.TimelinesRequest),
        }

    def find(self, request: graph_pb2.FindRequest) -> bytes:
        node_type = request.node_type
        if node_type >= len(self._manifest.node_types):
            raise BadRequest("the node type is out of range")
        ids = _unpack_ids(request.ids)
        if not self._indexing.is_done(node_type, partial(self._index, node_type)):
            return _NOT_DONE
        found = np.full(len(ids), -1, np.int64)
        for part in self._host.parts.values():
            rows = part.id_index(node_type).rows_of(ids).astype(np.int64)
            found[rows >= 0] = rows[rows >= 0] + self._manifest.node_range(part.index, node_type).start
        return wire.pack_arrays([found])

    def write_timelines(self, request: graph_pb2.TimelinesRequest) -> bytes:
        are_done: list[bool] = []
        for timeline in request.timelines:
            spec = _unpack_timeline(timeline, self._manifest)
            node_type = self._manifest.edge_types[spec.edge_types[0]].dst
            for part in self._host.parts.values():
                folder = timeline_folder(self._host.scratch, request.job, timeline.name, node_type, part.index)
                are_done.append(self._writing.is_done(folder, partial(self._write, part, spec, folder), all(are_done)))
        return wire.pack_arrays([np.array(list(self._host.parts), np.int64)]) if all(are_done) else _NOT_DONE

    def _index(self, node_type: int) -> None:
        for part in self._host.parts.values():
            part.id_index(node_type).rows_of(part.user_ids(node_type)[:1])

    def _write(self, part: Part, spec: TimelineSpec, folder: Path) -> None:
        """Write a timeline unless it is there. If several of the server's processes do, the first to finish wins."""
        if folder.exists():
            return
        peers = OtherHosts.read(self._host.scratch).peers(self._token, self._manifest.fingerprint)
        unfinished = partial_name(folder)
        try:
            with closing(GraphClient(self._host, peers)) as client, needing_room(f"{folder}, for --scratch"):
                unfinished.mkdir(parents=True, exist_ok=True)
                write_timeline(part, spec, partial(_features, client), unfinished)
            with suppress(OSError):
                unfinished.rename(folder)
        except ClusterError as error:
            raise BadRequest(f"it needs another host's rows. {error}".rstrip(".")) from None
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


class _Background:
    """Does each piece of work once, in one thread, so that a call returns long before its deadline."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "graphshard-indexing")
        self._lock = threading.Lock()
        self._started: dict[Hashable, Future[None]] = {}

    def is_done(self, name: Hashable, work: Callable[[], None], waits: bool = True) -> bool:
        """Start `work` unless it was started under this `name`. Raises its error, and then tries anew the next time."""
        with self._lock:
            if name not in self._started:
                self._started[name] = self._thread.submit(work)
            outcome = self._started[name]
        if not outcome.done() and not (waits and wait([outcome], _WAIT_SECONDS).done):
            return False
        error = outcome.exception()
        if error:
            with self._lock:
                self._started.pop(name, None)
            raise error
        return True


def _features(client: GraphClient, node_type: int, nodes: np.ndarray) -> np.ndarray:
    return client.fetch(features_table(client.manifest, node_type), nodes)


def _unpack_ids(packed: bytes) -> "pa.Array":
    import pyarrow as pa

    try:
        ids = wire.unpack_user_ids(wire.unpack_arrays(packed))
    except (ValueError, TypeError, pa.ArrowException):
        raise BadRequest("the IDs are malformed") from None
    if not (pa.types.is_integer(ids.type) or pa.types.is_large_string(ids.type)):
        raise BadRequest("IDs are integers or text")
    return ids


def pack_timeline(spec: TimelineSpec) -> graph_pb2.TimelinesRequest.Timeline:
    def packed(columns: Iterable[Column]) -> list[graph_pb2.TimelinesRequest.Column]:
        return [graph_pb2.TimelinesRequest.Column(position=column.position, bound=column.bound) for column in columns]

    return graph_pb2.TimelinesRequest.Timeline(
        name=spec.name,
        edge_types=spec.edge_types,
        view=int(spec.view),
        weighted=spec.weighted,
        day=spec.day,
        edge_columns=packed(spec.edge_columns),
        source_columns=packed(spec.source_columns),
        by_partner=spec.by_partner,
    )


def _unpack_timeline(timeline: graph_pb2.TimelinesRequest.Timeline, manifest: Manifest) -> TimelineSpec:
    """The timeline's spec. Raises BadRequest unless it fits the graph."""
    if not manifest.clock or not 0 < timeline.day <= MAX_TICKS or timeline.view >= len(View):
        raise BadRequest("a timeline needs a graph with times, and a day and a view that are in range")
    if not timeline.edge_types or max(timeline.edge_types) >= len(manifest.edge_types):
        raise BadRequest("give one or more of the graph's edge types")
    kinds = [manifest.edge_types[index] for index in timeline.edge_types]
    if len({(kind.edge_set, kind.src, kind.dst) for kind in kinds}) > 1:
        raise BadRequest("a timeline's edge types share their table and the types of their ends")
    if timeline.weighted and not any(edge_set.weighted for edge_set in manifest.edge_sets):
        raise BadRequest("this graph has no edge weights")
    return TimelineSpec(
        edge_types=tuple(timeline.edge_types),
        view=View(timeline.view),
        weighted=timeline.weighted,
        day=timeline.day,
        edge_columns=_unpack_columns(timeline.edge_columns, manifest.edge_sets[kinds[0].edge_set].features),
        source_columns=_unpack_columns(timeline.source_columns, manifest.node_types[kinds[0].src].features),
        by_partner=timeline.by_partner,
    )


def _unpack_columns(
    columns: Iterable[graph_pb2.TimelinesRequest.Column], features: Features | None
) -> tuple[Column, ...]:
    width = features.width if features else 0
    if any(column.position >= width for column in columns):
        raise BadRequest("a timeline names a column that its table lacks")
    return tuple(Column(column.position, column.bound) for column in columns)
