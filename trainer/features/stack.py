"""Gets rows onto a trainer's device from the nearest source: the GPU, this host's parts, its cache, or a peer."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from graphshard.common.arrays import map_array, save_array
from graphshard.common.settings import budget_bytes
from graphshard.server.client import GraphClient
from graphshard.server.kernels.gather import within
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import Table, TableName
from graphshard.trainer.features.cache import RowCache, fill
from graphshard.trainer.features.cache_sets import ALONE, SHARED
from graphshard.trainer.features.mover import Mover
from graphshard.trainer.features.popularity import by_popularity, fill_cache, own_feature_bytes, reach_hazards
from graphshard.trainer.features.resident import ResidentRows, load_resident
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.device import free_memory_on
from graphshard.trainer.runtime.host_files import made_once
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.sampling.seeds import EDGE, NODE, Seeds

_SEEDS_CONSIDERED = 1 << 20


class FeatureStack:
    """One for each trainer. `rows` is safe to use from several threads."""

    def __init__(self, client: GraphClient, placement: Placement, device: torch.device) -> None:
        self.client, self.placement, self.device = client, placement, device
        # On a CPU the model needs the cores, and two threads hide the network's delay.
        self.threads = 2 if device.type == "cpu" else min(8, max(3, placement.cores))
        self.cache: dict[TableName, RowCache] = {}
        self.resident: dict[TableName, ResidentRows] = {}
        self.window = ALONE if placement.trainers_per_host == 1 else SHARED
        self._is_warm = False

    def rows(self, table: Table, ids: np.ndarray, mover: Mover, cost: BatchCost, step: int = -1) -> Tensor:
        """The rows of `ids` on the device, in their stored dtype. Give `step` if its loader announces its steps."""
        count, resident = len(ids), self.resident.get(table.name)
        with cost.timing("fetch"):
            wanted = self.client.wanted(table, ids)
            if resident:
                write_resident, lacking = resident.supply(wanted, cost.rows)
                missing, wanted = lacking.packed()
                count = len(missing)
        with (
            mover.staging(table.name.node_type, (count, *table.row_shape), table.dtype) as staged,
            cost.timing("fetch"),
        ):
            fill(self.client, self.cache.get(table.name), wanted, staged.numpy(), cost.rows, step)
        with cost.timing("copy", self.device):
            fetched = mover.move(staged)
            if not resident:
                return fetched
            write_resident(rows := fetched.new_empty((len(ids), *table.row_shape)))
            return rows.index_copy_(0, mover.move(missing), fetched)

    def is_near(self, table: Table, ids: np.ndarray) -> np.ndarray:
        """For each remote node, whether its row is now in the cache or on the GPU."""
        cache, resident = self.cache.get(table.name), self.resident.get(table.name)
        found = cache.holds(ids) if cache else np.zeros(len(ids), np.bool_)
        return found | resident.holds(ids) if resident else found

    def announce(self, nodes: np.ndarray, step: int) -> list[Callable[[], object]]:
        """Tell the cache that `step` will want these nodes' features. Call the results when that step begins."""
        manifest, announced = self.client.manifest, []
        for name, cache in self.cache.items():
            is_cached = (self.client.remote_owners >= 0)[:, None] & (np.arange(len(manifest.node_types)) == name.index)
            ids = within(nodes, manifest.range_starts, is_cached.ravel())
            announced.append(
                cache.announce(ids[~self.resident[name].holds(ids)] if name in self.resident else ids, step)
            )
        return announced

    def warm_up(self, seeds: Seeds, batch_size: int, hops: Sequence[Query]) -> None:
        """Fill the cache and the GPU's rows with what these seeds are likeliest to reach. Only the first call does."""
        client, placement = self.client, self.placement
        if self._is_warm or not any(node_type.features for node_type in client.manifest.node_types):
            return
        self._is_warm = True

        folder, patience = placement.scratch / placement.job, placement.patience

        def rank_nodes(into: Path) -> None:
            rows = seeds.typical(_SEEDS_CONSIDERED)
            hazards = reach_hazards(client, rows[:, NODE:EDGE].ravel(), batch_size / max(len(rows), 1), hops)
            save_array(into / "nodes.npy", by_popularity(hazards))

        def popular() -> np.ndarray:
            return map_array(made_once(folder / "popular", rank_nodes, patience) / "nodes.npy")

        budget = budget_bytes(placement.cache, own_feature_bytes(client))
        if budget and len(client.readable()) < len(client.manifest.parts):
            filled = made_once(folder / "cache", lambda into: fill_cache(client, popular(), budget, into), patience)
            for each in filled.iterdir():
                self.cache[TableName("features", int(each.name))] = RowCache(each, self.window, placement.timeout)
        if self.device.type == "cuda" and (on_gpu := budget_bytes(placement.gpu_cache, free_memory_on(self.device))):
            self.resident = load_resident(client, self.cache, popular(), on_gpu, self.device)
