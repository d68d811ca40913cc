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
from graphshard.trainer.features.mover import Mover
from graphshard.trainer.features.popularity import by_popularity, fill_cache, own_feature_bytes, reach_hazards
from graphshard.trainer.features.resident import ResidentRows, load_resident
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.device import free_memory_on
from graphshard.trainer.runtime.host_files import made_once
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.sampling.seeds import NODE, Seeds

_SEEDS_CONSIDERED = 1 << 20


class FeatureStack:
    """One for each trainer. `rows` is safe to use from several threads."""

    def __init__(self, client: GraphClient, placement: Placement, device: torch.device) -> None:
        self.client, self.placement, self.device = client, placement, device
        # On a CPU the model needs the cores, and two threads hide the network's delay.
        self.threads = 2 if device.type == "cpu" else min(8, max(3, placement.cores))
        self.cache: dict[TableName, RowCache] = {}
        self.resident: dict[TableName, ResidentRows] = {}
        self.expected_hit_rate = 0.0  # of the cache as it is first filled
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

    def announce(self, nodes: np.ndarray, step: int) -> list[Callable[[], object]]:
        """Tell the cache that `step` will want these nodes' features. Call the results when that step begins."""
        manifest, announced = self.client.manifest, []
        for name, cache in self.cache.items():
            is_cached = (self.client.remote_owners >= 0)[:, None] & (np.arange(len(manifest.node_types)) == name.index)
            ids = within(nodes, manifest.range_starts, is_cached.ravel())
            announced.append(cache.announce(self.resident[name].lacking(ids) if name in self.resident else ids, step))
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
            hazards = reach_hazards(client, rows[:, NODE:].ravel(), batch_size / max(len(rows), 1), hops)
            save_array(into / "nodes.npy", nodes := by_popularity(hazards))
            save_array(into / "chances.npy", -np.expm1(-hazards[nodes]))

        def popular(name: str = "nodes") -> np.ndarray:
            return map_array(made_once(folder / "popular", rank_nodes, patience) / f"{name}.npy")

        def write_cache(into: Path) -> None:
            fill_cache(client, popular(), popular("chances"), budget, into)

        budget = budget_bytes(placement.cache, own_feature_bytes(client))
        if budget and len(client.readable()) < len(client.manifest.parts):
            filled = made_once(folder / "cache", write_cache, patience)
            for each in filled.glob("[0-9]*"):
                self.cache[TableName("features", int(each.name))] = RowCache(each, placement.timeout)
            self.expected_hit_rate = float(map_array(filled / "hit-rate.npy")[0])
        if self.device.type == "cuda" and (on_gpu := budget_bytes(placement.gpu_cache, free_memory_on(self.device))):
            self.resident = load_resident(client, self.cache, popular(), on_gpu, self.device)
