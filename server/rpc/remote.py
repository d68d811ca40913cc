"""Another host's parts, read through its server: builds each request, and checks each reply."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from google.protobuf.message import Message

from graphshard.errors import ClusterError
from graphshard.partition.store.manifest import Manifest
from graphshard.server.host import Selection
from graphshard.server.kernels.gather import IN_ORDER, copy_rows
from graphshard.server.kernels.history import HistoryQuery
from graphshard.server.kernels.sampling import ONE_STEP, Neighbours, Query
from graphshard.server.rpc import graph_pb2, wire
from graphshard.server.rpc.bulk import Sums, pack_request
from graphshard.server.rpc.peer import Peer
from graphshard.server.tables import TableName

if TYPE_CHECKING:
    import pyarrow as pa

_INT64 = np.dtype(np.int64)


class RemoteParts:
    """The methods give what those of `HostParts` give on that host."""

    def __init__(self, peer: Peer, manifest: Manifest, message_bytes: int) -> None:
        self.peer = peer
        self._manifest = manifest
        self._message_bytes = message_bytes

    def sample(self, nodes: np.ndarray, query: Query, before: np.ndarray, steps: np.ndarray = ONE_STEP) -> Neighbours:
        """Takes as many calls as the edges need. A reply covers some leading nodes, or a page of one hub's edges."""
        counts = []
        pages = []
        received = 0  # of the first node's edges, if they come in several pages
        while len(nodes):
            asked = 1 if received else max(1, self._message_bytes // 8)
            request = self._sample_request(nodes[:asked], query, before[:asked])
            request.max_edges = max(1, self._message_bytes // ((16 if query.details else 4) + 4 * query.undrawn))
            request.skip = received
            request.steps = steps[:asked].tobytes()
            page_counts, *columns = self._call("Sample", request)
            pages.append(columns)
            received += len(columns[0])
            if received == page_counts.sum():
                counts.append(page_counts)
                nodes = nodes[len(page_counts) :]
                before = before[len(page_counts) :]
                steps = steps[len(page_counts) :]
                received = 0
            elif not len(columns[0]) or received > page_counts.sum():
                raise ClusterError(f"The server on {self.peer.endpoint} sent a sample that does not add up.")
        columns = [np.concatenate(column, dtype=np.int64) for column in zip(*pages, strict=True)]
        src = columns[0]
        if len(src) and (src.min() < 0 or src.max() >= self._manifest.num_nodes):
            raise ClusterError(f"The server on {self.peer.endpoint} sent nodes that the graph does not have.")
        return Neighbours(np.concatenate(counts, dtype=np.int64), columns)

    def degrees(self, nodes: np.ndarray, query: Query, before: np.ndarray) -> np.ndarray:
        (degrees,) = self._call("Degrees", self._sample_request(nodes, query, before))
        return degrees

    def history(self, nodes: np.ndarray, before: np.ndarray, query: HistoryQuery, partners: np.ndarray) -> np.ndarray:
        request = graph_pb2.HistoryRequest(
            job=query.job,
            node_type=query.node_type,
            timelines=query.timelines,
            columns=query.columns,
            nodes=wire.pack_ids(nodes, self._manifest.id_dtype),
            before=wire.pack_ids(before, _INT64),
            partners=wire.pack_ids(partners, self._manifest.id_dtype),
            latest=query.periods.latest,
            windows=query.periods.windows,
            horizon=query.periods.horizon,
        )
        (rows,) = self._call("History", request)
        return rows

    def seeds(self, part: int, selection: Selection, indices: np.ndarray) -> tuple[int, np.ndarray]:
        request = graph_pb2.SeedsRequest(
            part=part,
            edges=selection.edges,
            types=selection.types,
            split=selection.split,
            with_edge_ids=selection.with_edge_ids,
            indices=wire.pack_ids(indices, _INT64),
        )
        total, rows = self._call("Seeds", request)
        return int(total[0]), rows

    def user_ids(self, node_type: int, nodes: np.ndarray) -> "pa.Array":
        request = graph_pb2.UserIdsRequest(node_type=node_type, nodes=wire.pack_ids(nodes, self._manifest.id_dtype))
        arrays = self._call("UserIds", request)
        with self._reading_reply():
            return wire.unpack_user_ids(arrays)

    def fetch(
        self, table: TableName, ids: np.ndarray, out: np.ndarray, at: np.ndarray, sums: Sums | None = None
    ) -> None:
        """Set `out[at]` to the rows of `ids` or, with `sums`, to the sums of their runs."""

        def take(offset: int, rows: np.ndarray) -> None:
            copy_rows(rows, IN_ORDER, out, at[offset : offset + len(rows)])

        packed = wire.pack_ids(ids, _INT64 if table.is_by_edge else self._manifest.id_dtype)
        request = graph_pb2.FetchRequest(table=table.name, index=table.index, job=table.job, ids=packed)
        self.peer.fetch(pack_request(request, sums), out, len(at), take)

    def _sample_request(self, nodes: np.ndarray, query: Query, before: np.ndarray) -> graph_pb2.SampleRequest:
        return graph_pb2.SampleRequest(
            nodes=wire.pack_ids(nodes, self._manifest.id_dtype),
            view=query.view,
            fanout=query.fanout,
            state=query.state,
            weighted=query.weighted,
            details=query.details,
            members=query.members,
            labor_job=query.labor,
            before=wire.pack_ids(before, _INT64) if query.timed else None,
            window=query.window,
            latest=query.latest,
            undrawn=query.undrawn,
            states=query.states,
        )

    def _call(self, method: str, request: Message) -> list[np.ndarray]:
        reply = self.peer.call(method, request)
        with self._reading_reply():
            return wire.unpack_arrays(reply)

    @contextmanager
    def _reading_reply(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ClusterError(f"The server on {self.peer.endpoint} sent a malformed reply: {error}.") from None
