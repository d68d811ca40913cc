"""The whole graph as a trainer sees it: this host's parts by memory map, all others by gRPC."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import Message

from graphshard.errors import ClusterError
from graphshard.server.host import HostParts, Selection
from graphshard.server.kernels.gather import IN_ORDER, Routed, copy_rows, route_sorted
from graphshard.server.kernels.sampling import Neighbours, Query, merge, sample_part
from graphshard.server.rpc import graph_pb2, wire
from graphshard.server.rpc.peer import Peer
from graphshard.server.tables import Table
from graphshard.trainer.features.cache import FeatureCache

# Smaller messages cost more calls. Larger ones leave the CPU's cache while gRPC copies them several times.
MESSAGE_BYTES = 4 << 20
_CALLS_PER_PEER = 2


@dataclass
class RowCounts:
    """Where fetched rows came from."""

    local: int = 0
    cached: int = 0
    remote: int = 0


class GraphClient:
    """Safe to use from several threads. IDs are int64 arrays."""

    def __init__(self, local: HostParts, peers: Sequence[Peer], message_bytes: int = MESSAGE_BYTES) -> None:
        self.local = local
        self.manifest = local.manifest
        self.cache = FeatureCache({})
        self._peers = [peer for peer in peers if peer.endpoint.parts]
        self._peer_of = {part: peer for peer in self._peers for part in peer.endpoint.parts}
        self._message_bytes = message_bytes
        self._calls = ThreadPoolExecutor(min(64, _CALLS_PER_PEER * len(peers) + 1), "graphshard-rpc")
        assert sorted([*local.parts, *self._peer_of]) == list(range(len(self.manifest.parts)))

    @property
    def bytes_received(self) -> int:
        return sum(peer.bytes_received for peer in self._peers)

    def shake_hands(self) -> None:
        list(self._calls.map(Peer.shake_hands, self._peers))

    def close(self) -> None:
        for peer in self._peers:
            peer.close()
        self._calls.shutdown(cancel_futures=True)

    def sample(self, nodes: np.ndarray, query: Query) -> Neighbours:
        local, remote = self._split(nodes, self.manifest.part_starts)
        calls = [(at, self._calls.submit(self._sample_remote, peer, own, query)) for peer, (at, own) in remote]
        pieces = [(at, sample_part(self.local.parts[part], own, query)) for part, (at, own) in local]
        pieces += [(at, call.result()) for at, call in calls]
        return merge(len(nodes), pieces, query)

    def fetch(
        self, table: Table, ids: np.ndarray, out: np.ndarray | None = None, counts: RowCounts | None = None
    ) -> np.ndarray:
        """The rows of `ids`, written into `out` if that is given."""
        out = np.empty((len(ids), *table.row_shape), table.dtype) if out is None else out
        counts = counts or RowCounts()
        starts = self.manifest.edge_starts if table.name.is_by_edge else self.manifest.part_starts
        local, remote = self._split(ids, starts)
        step = max(1, self._message_bytes // max(table.row_bytes, 8))
        calls: list[Future[None]] = []
        hits = []
        for peer, (at, own) in remote:
            if cached := self.cache.tables.get(table.name):
                slots = cached.index.ranks_of(own)
                hit, missed = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
                hits.append((cached.rows, slots[hit], at[hit]))
                at, own = at[missed], own[missed]
            counts.remote += len(at)
            for span in (slice(start, start + step) for start in range(0, len(at), step)):
                calls.append(self._calls.submit(self._fetch_remote, peer, table, own[span], out, at[span]))
        for rows, slots, at in hits:
            copy_rows(rows, slots, out, at)
            counts.cached += len(at)
        for part, (at, own) in local:
            self.local.gather_part(part, table.name, own, out, at)
            counts.local += len(at)
        for call in calls:
            call.result()
        return out

    def seed_counts(self, selection: Selection) -> np.ndarray:
        """How many seeds each part has."""
        parts = range(len(self.manifest.parts))
        return np.array(list(self._calls.map(lambda part: self._seeds(part, selection, IN_ORDER)[0], parts)))

    def seeds(self, part: int, selection: Selection, indices: np.ndarray) -> np.ndarray:
        step = max(1, self._message_bytes // (8 * selection.row_width))
        pages = range(0, max(len(indices), 1), step)
        return np.concatenate([self._seeds(part, selection, indices[start : start + step])[1] for start in pages])

    def _split(self, ids: np.ndarray, starts: np.ndarray) -> tuple[list[tuple[int, Routed]], list[tuple[Peer, Routed]]]:
        """The share of `ids` of each local part, and of each peer."""
        local, remote = [], defaultdict(list)
        for part, routed in route_sorted(ids, starts).items():
            if part in self.local.parts:
                local.append((part, routed))
            else:
                remote[self._peer_of[part]].append(routed)
        joined: dict[Peer, np.ndarray] = {peer: np.concatenate(shares, axis=1) for peer, shares in remote.items()}
        return local, [(peer, (rows[0], rows[1])) for peer, rows in joined.items()]

    def _sample_remote(self, peer: Peer, nodes: np.ndarray, query: Query) -> Neighbours:
        request = graph_pb2.SampleRequest(
            view=query.view,
            fanout=query.fanout,
            state=query.state,
            weighted=query.weighted,
            details=query.details,
            members=query.members,
            max_edges=max(1, self._message_bytes // (16 if query.details else 4)),
        )
        counts: list[np.ndarray] = []
        pages: list[list[np.ndarray]] = []
        while len(nodes):
            asked = nodes[: 1 if request.skip else max(1, self._message_bytes // 8)]
            request.nodes.CopyFrom(wire.pack_ids(asked, self.manifest.id_dtype))
            page_counts, *columns = _call(peer, "Sample", request)
            pages.append(columns)
            request.skip += len(columns[0])
            if request.skip == page_counts.sum():
                counts.append(page_counts)
                nodes, request.skip = nodes[len(page_counts) :], 0
            elif not len(columns[0]) or request.skip > page_counts.sum():
                raise ClusterError(f"The server on {peer.endpoint} sent a sample that does not add up.")
        joined = [np.concatenate(column, dtype=np.int64) for column in zip(*pages, strict=True)]
        if len(joined[0]) and not 0 <= joined[0].min() <= joined[0].max() < self.manifest.num_nodes:
            raise ClusterError(f"The server on {peer.endpoint} sent nodes that the graph does not have.")
        return Neighbours(np.concatenate(counts, dtype=np.int64), joined)

    def _fetch_remote(self, peer: Peer, table: Table, ids: np.ndarray, out: np.ndarray, at: np.ndarray) -> None:
        name = table.name
        packed = wire.pack_ids(ids, np.dtype(np.int64) if name.is_by_edge else self.manifest.id_dtype)
        (rows,) = _call(
            peer, "Fetch", graph_pb2.FetchRequest(table=name.name, index=name.index, job=name.job, ids=packed)
        )
        copy_rows(rows, IN_ORDER, out, at)

    def _seeds(self, part: int, selection: Selection, indices: np.ndarray) -> tuple[int, np.ndarray]:
        if part in self.local.parts:
            return self.local.seeds(part, selection, indices)
        request = graph_pb2.SeedsRequest(
            part=part,
            edges=selection.edges,
            types=selection.types,
            split=selection.split,
            indices=wire.pack_ids(indices, np.dtype(np.int64)),
        )
        total, rows = _call(self._peer_of[part], "Seeds", request)
        return int(total[0]), rows


def _call(peer: Peer, method: str, request: Message) -> list[np.ndarray]:
    reply = peer.call(method, request)
    try:
        return wire.unpack_arrays(reply)
    except ValueError as error:
        raise ClusterError(f"The server on {peer.endpoint} sent a malformed reply: {error}.") from None
