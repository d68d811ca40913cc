"""Batches of edge seeds, each with its negatives."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numba import njit

from graphshard.common.hashing import Purpose, mix, stream
from graphshard.common.machine import require_memory
from graphshard.errors import InputError
from graphshard.server.host import Selection
from graphshard.server.kernels.relabel import relabel
from graphshard.server.tables import id_table
from graphshard.trainer.api.job import Job
from graphshard.trainer.config.choices import choose_edge_types, choose_split
from graphshard.trainer.config.settings import MAX_NEGATIVES, Exclusion, Shuffle
from graphshard.trainer.loaders.assembler import Needs
from graphshard.trainer.loaders.batch import LinkBatch
from graphshard.trainer.loaders.loader import Loader, Share, UserFanout, require_count
from graphshard.trainer.sampling.neighbourhood import Excluded, sample_neighbourhood
from graphshard.trainer.sampling.seeds import DST, KEY, SRC, TYPE
from graphshard.trainer.sampling.seen_graph import SeenGraph

_BYTES_PER_PAIR = 64  # the index arrays alone


class LinkLoader(Loader[LinkBatch]):
    """Samples around both ends of a split's edges. Validation and test edges are never in a sample.

    A negative replaces one end of its edge by a node drawn uniformly from that end's type.
    """

    def __init__(
        self,
        job: Job,
        split: str = "train",
        *,
        fanout: UserFanout,
        batch_size: int = 1000,
        edge_types: Sequence[str] | None = None,
        negatives: int = 5,
        exclude_targets: Exclusion = "batch",
        shuffle: Shuffle = "local",
        seed: int = 0,
        weighted: bool = False,
        _needs: Needs | None = None,
    ) -> None:
        if exclude_targets not in ("batch", "none"):
            raise InputError(f"exclude_targets must be 'batch' or 'none', not {exclude_targets!r}.")
        manifest = job._runtime.manifest
        self._negatives = require_count("negatives", negatives, 0, MAX_NEGATIVES)
        self._excludes = exclude_targets == "batch"
        self._end_types = np.array([(kind.src, kind.dst) for kind in manifest.edge_types], np.int64).reshape(-1, 2)
        self._first_keys = np.cumsum([0] + [edge_set.rows for edge_set in manifest.edge_sets])[manifest.set_of_type]
        selection = Selection(choose_edge_types(manifest, edge_types), choose_split(split), edges=True)
        super().__init__(
            job, selection, SeenGraph.for_links(manifest, fanout, weighted), batch_size, shuffle, seed, _needs
        )
        self._hops = [replace(query, details=query.details or self._excludes) for query in self._hops]
        pairs = min(self._batch_size, len(self._seeds)) * (1 + self._negatives)
        require_memory(_BYTES_PER_PAIR * pairs, "A batch's negatives", "Lower --negatives or --batch-size")
        self._warm_up()

    def _make(self, share: Share) -> LinkBatch:
        client, manifest, rows = self._runtime.client, self._runtime.manifest, share.rows
        with share.cost.timing("sample"):
            pairs = self._with_negatives(rows, share.step.after.step)
            seeds, positions = relabel(np.empty(0, np.int64), pairs.ravel(), manifest.num_nodes)
            sample = sample_neighbourhood(client, seeds, self._queries(share.step), self._excluded(share))
        move = self._assembler.mover.move
        src, dst = map(move, positions.reshape(pairs.shape))
        y, index = move(rows[:, TYPE].copy()), move(rows[:, KEY] - self._first_keys[rows[:, TYPE]])
        return LinkBatch(y, index, self._assembler.subgraph(sample, share.cost), share.size, share.scale, src, dst)

    def _with_negatives(self, rows: np.ndarray, step: int) -> np.ndarray:
        """Node IDs as (2, seeds, 1 + negatives)."""
        manifest = self._runtime.manifest
        state = stream(Purpose.NEGATIVES, self._seed, step)
        ends, keys = _draw_negatives(rows, self._end_types, manifest.key_starts, self._negatives, state)
        drawn = self._runtime.client.fetch(id_table(manifest), keys.ravel()).reshape(keys.shape)
        pairs = np.repeat(rows[:, [SRC, DST]].T[:, :, None], 1 + self._negatives, axis=2)
        for end in (0, 1):
            np.copyto(pairs[end, :, 1:], drawn, where=ends == end)
        return pairs

    def _excluded(self, share: Share) -> Excluded | None:
        if not self._excludes:
            return None
        rows = share.rows
        if self._seeds.is_global:  # or the sample would depend on how the batch is shared out
            rows = self._seeds.rows(share.step.after.epoch, [run for runs in share.step.shares for run in runs])
        _, types, src, dst = np.ascontiguousarray(rows.T)
        return Excluded(self._runtime.manifest, types, src, dst)


@njit(cache=True, nogil=True)
def _draw_negatives(
    rows: np.ndarray, end_types: np.ndarray, key_starts: np.ndarray, count: int, state: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each edge and negative: which end is replaced, and the key of the node that replaces it."""
    ends, keys = np.empty((len(rows), count), np.int64), np.empty((len(rows), count), np.int64)
    for i in range(len(rows)):
        for j in range(count):
            bits = mix(mix(state, rows[i, KEY]), j)
            kind = end_types[rows[i, TYPE], bits & 1]
            ends[i, j] = bits & 1
            keys[i, j] = key_starts[kind] + (bits >> 1) % (key_starts[kind + 1] - key_starts[kind])
    return ends, keys
