"""Gets rows onto a trainer's device from the nearest source: the GPU, this host's parts, its cache, or a peer."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from graphshard.common.settings import budget_bytes
from graphshard.server.client import GraphClient
from graphshard.server.kernels.sampling import Query
from graphshard.server.tables import Table, TableName
from graphshard.trainer.features.cache import CachedRows
from graphshard.trainer.features.mover import Mover
from graphshard.trainer.features.popularity import own_feature_bytes, reach_hazards, shared_cache
from graphshard.trainer.features.resident import ResidentRows, load_resident
from graphshard.trainer.run.timing import BatchCost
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
        with cost.timing("copy"):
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

        @cache
        def hazards() -> np.ndarray:
            rows = seeds.typical(_SEEDS_CONSIDERED)
            return reach_hazards(client, rows[:, NODE:].ravel(), batch_size / max(len(rows), 1), hops)

        budget = budget_bytes(placement.cache, own_feature_bytes(client))
        if budget and len(client.readable()) < len(client.manifest.parts):
            folder = placement.scratch / placement.job / "cache"
            self.cache = shared_cache(client, hazards, budget, folder, _FILL_TIMEOUTS * placement.timeout)
        free = torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0
        if free and (budget := budget_bytes(placement.gpu_cache, free)):
            self.resident = load_resident(client, self.cache, hazards(), budget, Mover(self.device, 0))
        hazards.cache_clear()
