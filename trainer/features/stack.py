"""Gets rows onto a trainer's device from the nearest source: the GPU, this host's parts, its cache, or a peer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from graphshard.common.arrays import map_array, save_array
from graphshard.common.settings import budget_bytes
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import Table, TableName
from graphshard.trainer.features.cache import CachedRows, open_cache
from graphshard.trainer.features.host_files import made_once
from graphshard.trainer.features.mover import Mover
from graphshard.trainer.features.popularity import by_popularity, fill_cache, own_feature_bytes, reach_hazards
from graphshard.trainer.features.resident import ResidentRows, load_resident
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.device import free_memory_on
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.sampling.seeds import NODE, Seeds

_SEEDS_CONSIDERED = 1 << 20
_FILL_TIMEOUTS = 60  # filling the cache takes many calls, each with a --timeout of its own


class FeatureStack:
    """One for each trainer. `rows` is safe to use from several threads."""

    def __init__(self, client: GraphClient, placement: Placement, device: torch.device) -> None:
        self.client, self.placement, self.device = client, placement, device
        # On a CPU the model needs the cores, and two threads hide the network's delay.
        self.threads = 2 if device.type == "cpu" else min(8, max(3, placement.cores))
        self.cache: dict[TableName, CachedRows] = {}
        self.resident: dict[TableName, ResidentRows] = {}
        self._is_warm = False

    def rows(self, table: Table, ids: np.ndarray, mover: Mover, cost: BatchCost) -> Tensor:
        """The rows of `ids` on the device, in their stored dtype."""
        count, resident = len(ids), self.resident.get(table.name)
        with cost.timing("fetch"):
            wanted = self.client.wanted(table, ids)
            if resident:
                write_resident, lacking = resident.supply(wanted, cost.rows)
                missing, wanted = lacking.packed()
                count = len(missing)
        caches = [self.cache[table.name]] if table.name in self.cache else []
        with (
            mover.staging(table.name.node_type, (count, *table.row_shape), table.dtype) as staged,
            cost.timing("fetch"),
        ):
            self.client.fill(wanted, staged.numpy(), cost.rows, caches)
        with cost.timing("copy", self.device):
            fetched = mover.move(staged)
            if not resident:
                return fetched
            write_resident(rows := fetched.new_empty((len(ids), *table.row_shape)))
            return rows.index_copy_(0, mover.move(missing), fetched)

    def warm_up(self, seeds: Seeds, batch_size: int, hops: Sequence[Query]) -> None:
        """Fill the cache and the GPU's rows with what these seeds are likeliest to reach. Only the first call does."""
        client, placement = self.client, self.placement
        if self._is_warm or not any(node_type.features for node_type in client.manifest.node_types):
            return
        self._is_warm = True

        folder, patience = placement.scratch / placement.job, _FILL_TIMEOUTS * placement.timeout

        def rank_nodes(into: Path) -> None:
            rows = seeds.typical(_SEEDS_CONSIDERED)
            hazards = reach_hazards(client, rows[:, NODE:].ravel(), batch_size / max(len(rows), 1), hops)
            save_array(into / "nodes.npy", by_popularity(hazards))

        def popular() -> np.ndarray:
            return map_array(made_once(folder / "popular", rank_nodes, patience) / "nodes.npy")

        budget = budget_bytes(placement.cache, own_feature_bytes(client))
        if budget and len(client.readable()) < len(client.manifest.parts):
            filled = made_once(folder / "cache", lambda into: fill_cache(client, popular(), budget, into), patience)
            self.cache = open_cache(filled, len(client.manifest.node_types))
        if self.device.type == "cuda" and (on_gpu := budget_bytes(placement.gpu_cache, free_memory_on(self.device))):
            self.resident = load_resident(client, self.cache, popular(), on_gpu, self.device)
