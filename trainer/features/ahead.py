"""Fetches the remote rows of a round's steps in one call to each host, each row once."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from graphshard.common.machine import free_memory
from graphshard.server.client import GraphClient
from graphshard.server.rpc.bulk import Sums
from graphshard.server.sources import HeldRows
from graphshard.server.tables import Table
from graphshard.trainer.features.buffers import BufferPool
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.runtime.host_calls import Arrays
from graphshard.trainer.runtime.rounds import Round, steps_in_a_round

_BYTES_PER_HOST = 32 << 20  # with more, each step's own call is large enough
_MOST_BYTES_PER_STEP = 64 << 20
_SHARE_OF_MEMORY = 1 / 16  # of what is free, for one round of all the host's trainers


class RowsAhead:
    """One loader's. It gives up for good at the first round whose rows are too many to hold."""

    def __init__(self, features: FeatureStack, tables: Sequence[Table]) -> None:
        """`tables` are those that a batch reads for each of its nodes."""
        self._features = features
        self._client = features.client
        self._buffers = {table: BufferPool(keep=1) for table in tables}
        hosts = self._client.other_hosts
        room = _SHARE_OF_MEMORY * free_memory() / features.placement.trainers_per_host
        self._most_bytes = min(_BYTES_PER_HOST * hosts, _MOST_BYTES_PER_STEP * steps_in_a_round(hosts), room)
        self._fits = True

    def hold(self, nodes: np.ndarray, in_round: Round) -> list[HeldRows]:
        """The rows that this step and the others of its round lack. Any fetch finds them while the result is kept."""
        return in_round.together(nodes, lambda of_steps: [self._hold_all(of_steps, in_round)] * len(of_steps))

    def _hold_all(self, of_steps: list[np.ndarray], in_round: Round) -> list[HeldRows]:
        if not self._fits:
            return []
        lacking = {table: self._lacking(table, of_steps) for table in self._buffers}
        if sum(len(ids) * table.row_bytes for table, (ids, _) in lacking.items()) > self._most_bytes:
            self._fits = False
            return []
        held = []
        for table, request in lacking.items():
            (ids, rows, fresh), _ = in_round.with_host("rows", repr(table), request, partial(self._fetch, table))
            held.append(HeldRows(np.array(ids), rows, float(fresh[0])))
            self._client.hold(table.name, held[-1])
        return held

    def _lacking(self, table: Table, of_steps: list[np.ndarray]) -> Arrays:
        """The sorted IDs of the steps' rows that this host does not have, and how often they are wanted in all."""
        remote = [self._features.remote_among(nodes, table.name.node_type) for nodes in of_steps]
        ids, uses = np.unique(np.concatenate(remote, dtype=self._client.manifest.id_dtype), return_counts=True)
        ids = ids.astype(np.int64)
        is_far = ~self._features.is_cached(table, ids)
        return [ids[is_far], np.array([uses[is_far].sum()])]

    def _fetch(self, table: Table, requests: list[Arrays]) -> Arrays:
        """The IDs of all `requests`, their rows, and `HeldRows.fresh`. Rows that an earlier round holds are copied."""
        ids = requests[0][0]
        if len(requests) > 1:
            ids = np.unique(np.concatenate([ids for ids, _ in requests]))
        fetched = np.count_nonzero(~self._features.is_held(table, ids))
        with self._buffers[table].filling((len(ids), *table.row_shape), table.dtype) as rows:
            self._client.fetch(table, ids, rows)
        uses = sum(int(count[0]) for _, count in requests)
        return [ids, rows, np.array([fetched / max(uses, 1)])]


def sum_jointly(client: GraphClient, in_round: Round, table: Table, ids: np.ndarray, sums: Sums) -> np.ndarray:
    """What `client.sums` gives, from one call to each host for all of the round's steps."""

    def for_steps(of_steps: list[Arrays]) -> Arrays:
        all_ids, counts, weights = (np.concatenate(arrays) for arrays in zip(*of_steps, strict=True))
        rows = client.sums(table, all_ids, Sums(counts, weights))
        return np.split(rows, np.cumsum([len(own_counts) for _, own_counts, _ in of_steps])[:-1])

    return in_round.together([ids, sums.counts, sums.weights], for_steps)
