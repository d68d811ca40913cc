"""The whole graph as a trainer sees it: this host's parts by memory map, all others from their servers."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from graphshard.common.arrays import windows
from graphshard.server.host import HostParts, Selection
from graphshard.server.kernels.gather import IN_ORDER, Routed, route_sorted
from graphshard.server.kernels.history import NO_PARTNERS, HistoryQuery
from graphshard.server.kernels.sampling import (
    ONE_STEP,
    UNTIMED,
    Neighbours,
    Query,
    concatenated_ranges,
    merge,
    steps_at,
    times_at,
)
from graphshard.server.rpc.bulk import Sums
from graphshard.server.rpc.peer import Peer
from graphshard.server.rpc.remote import RemoteParts
from graphshard.server.sources import FeatureSource, HeldRows, LocalParts, RowCounts, Wanted
from graphshard.server.tables import Table, TableName

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
MESSAGE_BYTES = 4 << 20  # larger ones leave the CPU's cache while gRPC copies them several times
_MESSAGES_PER_FETCH = 8  # a bulk answer is streamed, and is split only to use several cores
_CALLS_PER_PEER = 2
_BYTES_PER_USER_ID = 1024  # a generous guess


class GraphClient:
    """Samples and fetches from any part. Safe to use from several threads. IDs are int64 arrays.

    Each part has one owner: the host that has its files, trains on its seeds, and holds the tables that the job writes
    for it. Calls to other hosts start before this host's own share of a request, so that the two overlap.
    """

    def __init__(self, local: HostParts, peers: Sequence[Peer], message_bytes: int = MESSAGE_BYTES) -> None:
        """`local` has this host's parts, and each peer's endpoint names those of another host."""
        self.local = local
        self.manifest = local.manifest
        self.owned = local.parts
        self._message_bytes = message_bytes
        self._peers = [peer for peer in peers if peer.endpoint.parts]
        remotes = [RemoteParts(peer, self.manifest, message_bytes) for peer in self._peers]
        self._owner_of = {part: remote for remote in remotes for part in remote.peer.endpoint.parts}
        self._threads = ThreadPoolExecutor(min(64, _CALLS_PER_PEER * len(peers) + 1), "graphshard-rpc")
        self._held: dict[TableName, list[weakref.ref[HeldRows]]] = {}
        self._held_lock = threading.Lock()

    @property
    def other_hosts(self) -> int:
        """How many other hosts have parts."""
        return len(self._peers)

    @property
    def bytes_received(self) -> int:
        return sum(peer.bytes_received for peer in self._peers)

    @property
    def calls(self) -> int:
        return sum(peer.calls for peer in self._peers)

    @cached_property
    def remote_owners(self) -> np.ndarray:
        """For each part, a number for the host that owns it, or -1 for this host. The number is that of a part."""
        owners = np.full(len(self.manifest.parts), -1, np.int64)
        for part, remote in self._owner_of.items():
            owners[part] = remote.peer.endpoint.parts[0]
        return owners

    def shake_hands(self) -> None:
        """Call each server once, so that a wrong token, graph or address is reported now."""
        _wait_for([self._start(peer.shake_hands) for peer in self._peers])

    def close(self) -> None:
        if any(peer.is_inherited for peer in self._peers):
            return  # the connections and the threads are the parent process's
        for peer in self._peers:
            peer.close()
        self._threads.shutdown(cancel_futures=True)

    def is_local(self, nodes: np.ndarray) -> np.ndarray:
        """For each node, whether this host owns it."""
        return np.isin(self._parts_of(nodes), list(self.owned))

    def sample(self, nodes: np.ndarray, query: Query, before: np.ndarray = UNTIMED) -> Neighbours:
        """The in-edges that `query` draws for each node. `before` has each node's time, for a timed query."""
        return self.sample_steps(nodes, query, before, ONE_STEP)

    def sample_steps(self, nodes: np.ndarray, query: Query, before: np.ndarray, steps: np.ndarray) -> Neighbours:
        """As `sample`, for the nodes of several steps. `steps` has each node's index into `query.states`, as uint8."""
        local, remote = self._route(nodes)
        calls = [
            (at, self._start(owner.sample, ids, query, times_at(query, before, at), steps_at(steps, at)))
            for owner, (at, ids) in remote.items()
        ]
        pieces = self._sample_own(local, query, before, steps)
        pieces += [(at, call.result()) for at, call in calls]
        return merge(len(nodes), pieces, query)

    def sample_with(
        self, nodes: np.ndarray, query: Query, before: np.ndarray, ask: Callable[[np.ndarray, np.ndarray], Neighbours]
    ) -> Neighbours:
        """As `sample`, but the other hosts' share comes from one call of `ask`, with its nodes and their times."""
        by_part = route_sorted(nodes, self.manifest.part_starts)
        local = {part: by_part.pop(part) for part in self.owned if part in by_part}
        at, ids = np.concatenate([np.empty((2, 0), np.int64), *by_part.values()], axis=1)
        pieces = [(at, ask(ids, times_at(query, before, at)))]
        pieces += self._sample_own(local, query, before, ONE_STEP)
        return merge(len(nodes), pieces, query)

    def _sample_own(
        self, by_part: dict[int, Routed], query: Query, before: np.ndarray, steps: np.ndarray
    ) -> list[tuple[np.ndarray, Neighbours]]:
        return [
            (at, self.local.sample_part(part, ids, query, times_at(query, before, at), steps_at(steps, at)))
            for part, (at, ids) in by_part.items()
        ]

    def degrees(self, nodes: np.ndarray, query: Query, before: np.ndarray = UNTIMED) -> np.ndarray:
        """How many in-edges of each node the query could draw, without self loops. `before` is as for `sample`."""
        local, remote = self._route(nodes)
        calls = [
            (at, self._start(owner.degrees, ids, query, times_at(query, before, at)))
            for owner, at, ids in self._requests(remote, bytes_per_id=16)
        ]
        degrees = np.empty(len(nodes), np.int64)
        for at, ids in local.values():
            degrees[at] = self.local.degrees(ids, query, times_at(query, before, at))
        for at, call in calls:
            degrees[at] = call.result()
        return degrees

    def history(
        self, nodes: np.ndarray, before: np.ndarray, query: HistoryQuery, partners: np.ndarray = NO_PARTNERS
    ) -> np.ndarray:
        """A row of figures for each node at its time or, with `partners`, for the edges from each to its node."""

        if not query.timelines:
            return np.empty((len(nodes), 0))

        def partners_at(positions: np.ndarray) -> np.ndarray:
            return partners[positions] if len(partners) else NO_PARTNERS

        local, remote = self._route(nodes)
        calls = [
            (at, self._start(owner.history, ids, before[at], query, partners_at(at)))
            for owner, at, ids in self._requests(remote, bytes_per_id=8 * query.width + 24)
        ]
        rows = np.empty((len(nodes), query.width))
        for at, ids in local.values():
            rows[at] = self.local.history(ids, before[at], query, partners_at(at))
        for at, call in calls:
            rows[at] = call.result()
        return rows

    def fetch(self, table: Table, ids: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The rows of `ids`, written into `out` if that is given."""
        if out is None:
            out = np.empty((len(ids), *table.row_shape), table.dtype)
        self.fill(self.wanted(table, ids), out, RowCounts())
        return out

    def wanted(self, table: Table, ids: np.ndarray) -> Wanted:
        """The rows of `ids`, grouped by part for `fill`."""
        starts = self.manifest.edge_starts if table.name.is_by_edge else self.manifest.part_starts
        return Wanted(table, route_sorted(ids, starts))

    def fill(
        self, wanted: Wanted, out: np.ndarray, counts: RowCounts, caches: Sequence[FeatureSource[np.ndarray]] = ()
    ) -> None:
        """Write the rows into `out`: from this host's parts, held rows and `caches`, and the rest from their owners."""
        table = wanted.table
        writes = []
        sources: list[FeatureSource[np.ndarray]] = [LocalParts(self.local), *self.held(table.name), *caches]
        for source in sources:
            write, wanted = source.supply(wanted, counts)
            writes.append(write)
        calls = []
        bytes_per_id = max(table.row_bytes // _MESSAGES_PER_FETCH, 8)
        for owner, at, ids in self._requests(self._by_owner(wanted.by_part), bytes_per_id):
            counts["remote"] += len(at)
            calls.append(self._start(owner.fetch, table.name, ids, out, at))
        for write in writes:
            write(out)
        _wait_for(calls)

    def hold(self, table: TableName, rows: HeldRows) -> None:
        """Let `fill` take from `rows`, for as long as the caller keeps them."""
        with self._held_lock:
            self._held[table] = [weakref.ref(each) for each in (*self.held(table), rows)]

    def held(self, table: TableName) -> list[HeldRows]:
        """What is held of a table now, the oldest first."""
        alive = (reference() for reference in self._held.get(table, ()))
        return [rows for rows in alive if rows]

    def sums(self, table: Table, ids: np.ndarray, sums: Sums) -> np.ndarray:
        """The sum of each run of rows, made by the host that has them. Each run's rows are on one other host."""
        run_starts = np.concatenate([[0], np.cumsum(sums.counts)])
        owners = self.remote_owners[self._parts_of(ids[run_starts[:-1]])]
        out = np.empty((len(sums.counts), *table.row_shape), sums.weights.dtype)
        calls = []
        for owner in np.unique(owners).tolist():
            runs = np.flatnonzero(owners == owner)
            rows_before = np.append(0, np.cumsum(sums.counts[runs]))
            for first, stop in windows(rows_before, self._ids_per_message(8)):
                at = runs[first:stop]
                rows = concatenated_ranges(run_starts[at], run_starts[at + 1])
                weights = sums.weights[rows] if len(sums.weights) else sums.weights
                asked = Sums(sums.counts[at], weights)
                calls.append(self._start(self._owner_of[owner].fetch, table.name, ids[rows], out, at, asked))
        _wait_for(calls)
        return out

    def user_ids(self, node_type: int, nodes: np.ndarray) -> "pa.Array":
        """The user's ID of each of `nodes`, which all have this type."""
        import pyarrow as pa

        if not len(nodes):
            return pa.array([], pa.int64())
        local, remote = self._route(nodes)
        calls = [
            (at, self._start(owner.user_ids, node_type, ids))
            for owner, at, ids in self._requests(remote, _BYTES_PER_USER_ID)
        ]
        found = [(at, self.local.user_ids(node_type, ids)) for at, ids in local.values()]
        found += [(at, call.result()) for at, call in calls]
        positions, pieces = zip(*found, strict=True)
        return pa.concat_arrays(pieces).take(np.argsort(np.concatenate(positions)))

    def seed_counts(self, selection: Selection) -> np.ndarray:
        """How many seeds each part has."""
        calls = {part: self._start(owner.seeds, part, selection, IN_ORDER) for part, owner in self._owner_of.items()}
        counts = np.zeros(len(self.manifest.parts), np.int64)
        for part in self.owned:
            counts[part], _ = self.local.seeds(part, selection, IN_ORDER)
        for part, call in calls.items():
            counts[part], _ = call.result()
        return counts

    def seeds(self, part: int, selection: Selection, indices: np.ndarray) -> np.ndarray:
        """The rows of the part's seeds at `indices`. `Selection.row_width` says what a row holds."""
        owner = self.local if part in self.owned else self._owner_of[part]
        step = self._ids_per_message(8 * selection.row_width)
        pages = []
        for start in range(0, max(len(indices), 1), step):
            _, rows = owner.seeds(part, selection, indices[start : start + step])
            pages.append(rows)
        return np.concatenate(pages)

    def _parts_of(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.manifest.part_starts, nodes, side="right") - 1

    def _route(self, nodes: np.ndarray) -> tuple[dict[int, Routed], dict[RemoteParts, Routed]]:
        """This host's nodes by part, and the others by owner."""
        by_part = route_sorted(nodes, self.manifest.part_starts)
        local = {part: by_part.pop(part) for part in self.owned if part in by_part}
        return local, self._by_owner(by_part)

    def _by_owner(self, by_part: dict[int, Routed]) -> dict[RemoteParts, Routed]:
        """Join the positions and IDs of all the parts of each other host, for one call."""
        pieces = defaultdict(list)
        for part, routed in by_part.items():
            pieces[self._owner_of[part]].append(routed)
        joined = {}
        for owner, routed_parts in pieces.items():
            positions, ids = np.concatenate(routed_parts, axis=1)
            joined[owner] = (positions, ids)
        return joined

    def _requests(
        self, by_owner: dict[RemoteParts, Routed], bytes_per_id: int
    ) -> Iterator[tuple[RemoteParts, np.ndarray, np.ndarray]]:
        """Each owner with its positions and IDs, in pieces that fit a message."""
        step = self._ids_per_message(bytes_per_id)
        for owner, (positions, ids) in by_owner.items():
            for start in range(0, len(ids), step):
                yield owner, positions[start : start + step], ids[start : start + step]

    def _ids_per_message(self, bytes_per_id: int) -> int:
        return max(1, self._message_bytes // bytes_per_id)

    def _start(self, call: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start a call to another host in a thread."""
        self._peers[0].require_no_fork()  # a forked process lacks the threads, and would wait for ever
        return self._threads.submit(call, *arguments)


def _wait_for(calls: list[Future[None]]) -> None:
    for call in calls:
        call.result()
