"""The whole graph as a trainer sees it: this host's parts by memory map, all others from their servers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import Message

from graphshard.common.arrays import windows
from graphshard.errors import ClusterError
from graphshard.server.host import HostParts, Selection
from graphshard.server.kernels.gather import IN_ORDER, Routed, copy_rows, route_sorted
from graphshard.server.kernels.sampling import UNTIMED, Neighbours, Query, concatenated_ranges, merge
from graphshard.server.rpc import graph_pb2, wire
from graphshard.server.rpc.bulk import Sums, pack_request
from graphshard.server.rpc.peer import Peer
from graphshard.server.sources import FeatureSource, LocalParts, RowCounts, Wanted
from graphshard.server.tables import Table

if TYPE_CHECKING:
    import pyarrow as pa

MESSAGE_BYTES = 4 << 20  # larger ones leave the CPU's cache while gRPC copies them several times
_MESSAGES_PER_FETCH = 8  # a bulk answer is streamed, and is split only to use several cores
_CALLS_PER_PEER = 2


class GraphClient:
    """Samples and fetches from any part. Safe to use from several threads. IDs are int64 arrays.

    Each part has one *owner*: the host that trains on its seeds, and holds the tables that the job writes for it.
    Any host that has the part's files can *read* its stored data. `local` has the parts that this host can read.
    """

    def __init__(self, local: HostParts, peers: Sequence[Peer], message_bytes: int = MESSAGE_BYTES) -> None:
        """Each peer owns its endpoint's parts, and this host owns the rest."""
        self.local, self.manifest, self._message_bytes = local, local.manifest, message_bytes
        self._peers = [peer for peer in peers if peer.endpoint.parts]
        self._owner_of = {part: peer for peer in self._peers for part in peer.endpoint.parts}
        self.owned = {part: local.parts[part] for part in range(len(self.manifest.parts)) if part not in self._owner_of}
        self._calls = ThreadPoolExecutor(min(64, _CALLS_PER_PEER * len(peers) + 1), "graphshard-rpc")

    @property
    def bytes_received(self) -> int:
        return sum(peer.bytes_received for peer in self._peers)

    @property
    def calls(self) -> int:
        return sum(peer.calls for peer in self._peers)

    @cached_property
    def remote_owners(self) -> np.ndarray:
        """For each part, a number for the host that owns it, or -1 if this host can read it."""
        parts = range(len(self.manifest.parts))
        return np.array([-1 if p in self.readable() else self._owner_of[p].endpoint.parts[0] for p in parts], np.int64)

    def shake_hands(self) -> None:
        list(self._calls.map(Peer.shake_hands, self._peers))

    def close(self) -> None:
        for peer in self._peers:
            peer.close()
        self._calls.shutdown(cancel_futures=True)

    def readable(self, table: Table | None = None) -> Collection[int]:
        """The parts whose edges, or whose rows of `table`, need no network. Only its owner has a job's own table."""
        return self.owned if table and table.name.job else self.local.parts

    def can_read(self, nodes: np.ndarray) -> np.ndarray:
        """For each node, whether its part is `readable`."""
        return np.isin(np.searchsorted(self.manifest.part_starts, nodes, side="right") - 1, list(self.readable()))

    def sample(self, nodes: np.ndarray, query: Query, before: np.ndarray = UNTIMED) -> Neighbours:
        """`before` has each node's time, for a timed query."""

        def times(at: np.ndarray) -> np.ndarray:
            return before[at] if query.timed else UNTIMED

        by_part = route_sorted(nodes, self.manifest.part_starts)
        local = {
            part: by_part.pop(part) for part in (self.owned if query.labor else self.readable()) if part in by_part
        }
        calls = [
            (at, self._calls.submit(self._sample_remote, peer, ids, query, times(at)))
            for peer, at, ids in self._by_peer(by_part)
        ]
        pieces = [(at, self.local.sample_part(part, ids, query, times(at))) for part, (at, ids) in local.items()]
        return merge(len(nodes), pieces + [(at, call.result()) for at, call in calls], query)

    def degrees(self, nodes: np.ndarray, query: Query, before: np.ndarray = UNTIMED) -> np.ndarray:
        """How many in-edges of each node the query could draw, without self loops. `before` is as for `sample`."""
        degrees, step = np.empty(len(nodes), np.int64), max(1, self._message_bytes // 16)

        def count(peer: Peer | None, at: np.ndarray) -> None:
            times = before[at] if query.timed else UNTIMED
            if peer is None:
                degrees[at] = self.local.degrees(nodes[at], query, times)
                return
            request = _sample_request(query)
            request.nodes.CopyFrom(wire.pack_ids(nodes[at], self.manifest.id_dtype))
            if query.timed:
                request.before.CopyFrom(wire.pack_ids(times, np.dtype(np.int64)))
            (degrees[at],) = _call(peer, "Degrees", request)

        by_part = route_sorted(nodes, self.manifest.part_starts)
        local = [by_part.pop(part) for part in self.readable() if part in by_part]
        calls = [
            self._calls.submit(count, peer, at[start : start + step])
            for peer, at, _ in self._by_peer(by_part)
            for start in range(0, len(at), step)
        ]
        for at, _ in local:
            count(None, at)
        _finish(calls)
        return degrees

    def fetch(self, table: Table, ids: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The rows of `ids`, written into `out` if that is given."""
        out = np.empty((len(ids), *table.row_shape), table.dtype) if out is None else out
        self.fill(self.wanted(table, ids), out, RowCounts())
        return out

    def wanted(self, table: Table, ids: np.ndarray) -> Wanted:
        starts = self.manifest.edge_starts if table.name.is_by_edge else self.manifest.part_starts
        return Wanted(table, route_sorted(ids, starts))

    def fill(
        self, wanted: Wanted, out: np.ndarray, counts: RowCounts, caches: Sequence[FeatureSource[np.ndarray]] = ()
    ) -> None:
        """Write the rows into `out`: from this host's parts, then from `caches`, and the rest from their owners."""
        table, writes, calls = wanted.table, [], []
        for source in (LocalParts(self.local, self.readable(table)), *caches):
            write, wanted = source.supply(wanted, counts)
            writes.append(write)
        step = max(1, self._message_bytes // max(table.row_bytes // _MESSAGES_PER_FETCH, 8))
        for peer, at, ids in self._by_peer(wanted.by_part):  # first, so that the calls overlap the copies
            counts["remote"] += len(at)
            for span in (slice(start, start + step) for start in range(0, len(at), step)):
                calls.append(self._calls.submit(self._fetch_remote, peer, table, ids[span], out, at[span]))
        for write in writes:
            write(out)
        _finish(calls)

    def sums(self, table: Table, ids: np.ndarray, sums: Sums) -> np.ndarray:
        """The sum of each run of rows, made by the host that has them. Each run's rows are on one other host."""
        starts = np.concatenate([[0], np.cumsum(sums.counts)])
        out, calls = np.empty((len(sums.counts), *table.row_shape), sums.weights.dtype), []
        owners = self.remote_owners[np.searchsorted(self.manifest.part_starts, ids[starts[:-1]], side="right") - 1]
        for owner in np.unique(owners).tolist():
            runs = np.flatnonzero(owners == owner)
            for first, last in windows(np.append(0, np.cumsum(sums.counts[runs])), max(1, self._message_bytes // 8)):
                at = runs[first:last]
                rows = concatenated_ranges(starts[at], starts[at + 1])
                some = Sums(sums.counts[at], sums.weights[rows] if len(sums.weights) else sums.weights)
                calls.append(
                    self._calls.submit(self._fetch_remote, self._owner_of[owner], table, ids[rows], out, at, some)
                )
        _finish(calls)
        return out

    def user_ids(self, node_type: int, nodes: np.ndarray) -> "pa.Array":
        """The user's ID of each of `nodes`, which all have this type."""
        import pyarrow as pa

        def ask(peer: Peer, ids: np.ndarray) -> "pa.Array":
            request = graph_pb2.UserIdsRequest(node_type=node_type, nodes=wire.pack_ids(ids, self.manifest.id_dtype))
            return _call(peer, "UserIds", request, wire.unpack_user_ids)

        by_part, step = route_sorted(nodes, self.manifest.part_starts), max(1, self._message_bytes // 1024)
        local = [by_part.pop(part) for part in self.readable() if part in by_part]
        calls = [
            (at[start : start + step], self._calls.submit(ask, peer, ids[start : start + step]))
            for peer, at, ids in self._by_peer(by_part)
            for start in range(0, len(at), step)
        ]
        found = [(at, self.local.user_ids(node_type, ids)) for at, ids in local]
        found += [(at, call.result()) for at, call in calls]
        if not found:
            return pa.array([], pa.int64())
        places, pieces = zip(*found, strict=True)
        return pa.concat_arrays(pieces).take(np.argsort(np.concatenate(places)))

    def seed_counts(self, selection: Selection) -> np.ndarray:
        """How many seeds each part has."""
        parts = range(len(self.manifest.parts))
        return np.array(list(self._calls.map(lambda part: self._seeds(part, selection, IN_ORDER)[0], parts)))

    def seeds(self, part: int, selection: Selection, indices: np.ndarray) -> np.ndarray:
        step = max(1, self._message_bytes // (8 * selection.row_width))
        pages = range(0, max(len(indices), 1), step)
        return np.concatenate([self._seeds(part, selection, indices[start : start + step])[1] for start in pages])

    def _by_peer(self, by_part: dict[int, Routed]) -> list[tuple[Peer, np.ndarray, np.ndarray]]:
        """Each owner, with the positions and IDs of all its parts joined for one call."""
        shares = defaultdict(list)
        for part, routed in by_part.items():
            shares[self._owner_of[part]].append(routed)
        joined: dict[Peer, np.ndarray] = {peer: np.concatenate(routed, axis=1) for peer, routed in shares.items()}
        return [(peer, at, ids) for peer, (at, ids) in joined.items()]

    def _sample_remote(self, peer: Peer, nodes: np.ndarray, query: Query, before: np.ndarray) -> Neighbours:
        request = _sample_request(query)
        request.max_edges = max(1, self._message_bytes // (16 if query.details else 4))
        counts: list[np.ndarray] = []
        pages: list[list[np.ndarray]] = []
        while len(nodes):
            asked = nodes[: 1 if request.skip else max(1, self._message_bytes // 8)]
            request.nodes.CopyFrom(wire.pack_ids(asked, self.manifest.id_dtype))
            if query.timed:
                request.before.CopyFrom(wire.pack_ids(before[: len(asked)], np.dtype(np.int64)))
            page_counts, *columns = _call(peer, "Sample", request)
            pages.append(columns)
            request.skip += len(columns[0])
            if request.skip == page_counts.sum():
                counts.append(page_counts)
                nodes, before, request.skip = nodes[len(page_counts) :], before[len(page_counts) :], 0
            elif not len(columns[0]) or request.skip > page_counts.sum():
                raise ClusterError(f"The server on {peer.endpoint} sent a sample that does not add up.")
        joined = [np.concatenate(column, dtype=np.int64) for column in zip(*pages, strict=True)]
        if len(joined[0]) and not 0 <= joined[0].min() <= joined[0].max() < self.manifest.num_nodes:
            raise ClusterError(f"The server on {peer.endpoint} sent nodes that the graph does not have.")
        return Neighbours(np.concatenate(counts, dtype=np.int64), joined)

    def _fetch_remote(
        self, peer: Peer, table: Table, ids: np.ndarray, out: np.ndarray, at: np.ndarray, sums: Sums | None = None
    ) -> None:
        name = table.name
        packed = wire.pack_ids(ids, np.dtype(np.int64) if name.is_by_edge else self.manifest.id_dtype)
        request = pack_request(
            graph_pb2.FetchRequest(table=name.name, index=name.index, job=name.job, ids=packed), sums
        )
        peer.fetch(
            request, out, len(at), lambda done, rows: copy_rows(rows, IN_ORDER, out, at[done : done + len(rows)])
        )

    def _seeds(self, part: int, selection: Selection, indices: np.ndarray) -> tuple[int, np.ndarray]:
        if part in self.readable():
            return self.local.seeds(part, selection, indices)
        request = graph_pb2.SeedsRequest(
            part=part,
            edges=selection.edges,
            types=selection.types,
            split=selection.split,
            with_edge_ids=selection.with_edge_ids,
            indices=wire.pack_ids(indices, np.dtype(np.int64)),
        )
        total, rows = _call(self._owner_of[part], "Seeds", request)
        return int(total[0]), rows


def _sample_request(query: Query) -> graph_pb2.SampleRequest:
    return graph_pb2.SampleRequest(
        view=query.view,
        fanout=query.fanout,
        state=query.state,
        weighted=query.weighted,
        details=query.details,
        members=query.members,
        labor_job=query.labor,
        window=query.window,
        latest=query.latest,
    )


def _finish(calls: list[Future[None]]) -> None:
    for call in calls:
        call.result()


def _call(peer: Peer, method: str, request: Message, read: Callable[[list[np.ndarray]], Any] = list) -> Any:
    reply = peer.call(method, request)
    try:
        return read(wire.unpack_arrays(reply))
    except ValueError as error:
        raise ClusterError(f"The server on {peer.endpoint} sent a malformed reply: {error}.") from None
