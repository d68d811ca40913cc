"""Draws the nodes that replace one end of an edge. A draw depends on keys alone, never on the cut."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from graphshard.common.arrays import map_array, save_array
from graphshard.common.compiled.hashing import mix, mix_each
from graphshard.common.compiled.kernel import kernel
from graphshard.partition.store.manifest import ALWAYS, View
from graphshard.server.client import GraphClient
from graphshard.server.tables import degree_table, id_table, node_time_table
from graphshard.trainer.config.settings import NegativeSource
from graphshard.trainer.runtime.host_files import made_once
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.sampling.seeds import DST, KEY, SRC, TYPE

_TRIES = 32  # to draw a node that exists at the edge's time
_NODES_AT_ONCE = 1 << 22
Draw = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # from edges' rows, ends and random bits, to nodes


class Negatives:
    def __init__(self, client: GraphClient, placement: Placement, count: int, source: NegativeSource) -> None:
        self._client, self.count, self._source = client, count, source
        if source == "degree":
            folder = made_once(placement.scratch / placement.job / "degree-sums", self._sum_degrees, placement.patience)
            self._sums = map_array(folder / "sums.npy")

    def pairs(
        self, rows: np.ndarray, times: np.ndarray | None, state: int, batch: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Node IDs as (2, edges, 1 + count): each edge, and then its negatives. `batch` gives the batch's edges."""
        bits, draw = _random_bits(state, rows[:, KEY].copy(), self.count), partial(uniformly, self._client)
        if self._source != "uniform":
            draw = partial(self._by_degree) if self._source == "degree" else partial(self._from_batch, batch())
        ends = bits & 1 if times is None else np.ones_like(bits)  # with times, the question is whom the source picks
        drawn = existing(self._client, draw, rows, ends, bits >> 1, times)
        pairs = np.repeat(rows[:, [SRC, DST]].T[:, :, None], 1 + self.count, axis=2)
        for end in (0, 1):
            np.copyto(pairs[end, :, 1:], drawn, where=ends == end)
        return pairs

    def _by_degree(self, rows: np.ndarray, ends: np.ndarray, bits: np.ndarray) -> np.ndarray:
        manifest = self._client.manifest
        kinds, starts = manifest.end_types[rows[:, TYPE], ends], self._sums[manifest.key_starts]
        keys = np.searchsorted(self._sums, starts[kinds] + bits % np.diff(starts)[kinds], side="right") - 1
        return self._client.fetch(id_table(manifest), keys)

    def _sum_degrees(self, folder: Path) -> None:
        """The running sum, in key order, of 1 plus each node's training edges."""
        client, sums = self._client, np.zeros(self._client.manifest.num_nodes + 1, np.int64)
        for keys in np.array_split(np.arange(len(sums) - 1), len(sums) // _NODES_AT_ONCE + 1):
            nodes = client.fetch(id_table(client.manifest), keys).astype(np.int64)
            sums[keys + 1] = 1 + client.fetch(degree_table(View.TRAIN), nodes).sum(1)
        save_array(folder / "sums.npy", np.cumsum(sums, out=sums))

    def _from_batch(self, batch: np.ndarray, rows: np.ndarray, ends: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """That end of another edge of the same type. An edge that is alone of its type draws uniformly."""
        codes, own = (each[:, TYPE] << 47 | each[:, KEY] for each in (batch, rows))
        batch, codes = batch[order := np.argsort(codes)], codes[order]
        low, high = (np.searchsorted(batch[:, TYPE], rows[:, TYPE], side=side) for side in ("left", "right"))
        pick, is_alone = low + bits % (high - low - 1).clip(1), high - low < 2
        pick += pick >= np.searchsorted(codes, own)
        nodes = batch[pick.clip(max=len(batch) - 1), SRC + ends]
        nodes[is_alone] = uniformly(self._client, rows[is_alone], ends[is_alone], bits[is_alone])
        return nodes


def uniformly(client: GraphClient, rows: np.ndarray, ends: np.ndarray, bits: np.ndarray) -> np.ndarray:
    manifest = client.manifest
    kinds = manifest.end_types[rows[:, TYPE], ends]
    return client.fetch(id_table(manifest), manifest.key_starts[kinds] + bits % np.diff(manifest.key_starts)[kinds])


def existing(
    client: GraphClient, draw: Draw, rows: np.ndarray, ends: np.ndarray, bits: np.ndarray, times: np.ndarray | None
) -> np.ndarray:
    """A node for each of `bits`, which has a row for each edge.

    One that does not exist before the edge's time is drawn again. If no other is found, the edge's own end stays.
    """
    shape, ends, bits = bits.shape, ends.ravel(), bits.ravel()
    edge = np.repeat(np.arange(len(rows)), shape[1])
    nodes = draw(rows[edge], ends, bits).astype(np.int64)
    if times is not None and any(kind.timed for kind in client.manifest.node_types):
        late, times = np.arange(len(nodes)), np.maximum(times, ALWAYS + 1)
        for turn in range(_TRIES):
            late = late[client.fetch(node_time_table(), nodes[late]) >= times[edge[late]]]
            if not len(late):
                break
            nodes[late] = draw(rows[edge[late]], ends[late], mix_each(turn, bits[late]))
        nodes[late] = rows[edge[late], SRC + ends[late]]
    return nodes.reshape(shape)


@kernel
def _random_bits(state: int, keys: np.ndarray, count: int) -> np.ndarray:
    bits = np.empty((len(keys), count), np.int64)
    for i in range(len(keys)):
        for j in range(count):
            bits[i, j] = mix(mix(state, keys[i]), j)
    return bits
