"""Fills the host's cache and the GPU's resident rows, for the first loader that trains."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from graphshard.common.settings import budget_bytes
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.features.popularity import own_feature_bytes, reach_hazards, shared_cache
from graphshard.trainer.features.resident import load_resident
from graphshard.trainer.runtime.supervisor import Runtime
from graphshard.trainer.sampling.seeds import NODE, Seeds

_SEEDS_CONSIDERED = 1 << 20
_FILL_TIMEOUTS = 60  # filling the cache takes many calls, each with a --timeout of its own


def warm_up(runtime: Runtime, seeds: Seeds, batch_size: int, hops: Sequence[Query]) -> None:
    client, placement = runtime.client, runtime.placement
    if runtime.is_warm or not any(node_type.features for node_type in runtime.manifest.node_types):
        return
    runtime.is_warm = True

    @cache
    def hazards() -> np.ndarray:
        rows = seeds.typical(_SEEDS_CONSIDERED)
        return reach_hazards(client, rows[:, NODE:].ravel(), batch_size / max(len(rows), 1), hops)

    budget = budget_bytes(placement.cache, own_feature_bytes(client))
    if budget and len(client.local.parts) < len(runtime.manifest.parts):
        client.cache = shared_cache(
            client, hazards, budget, runtime.scratch / "cache", _FILL_TIMEOUTS * placement.timeout
        )
    if runtime.device.type == "cuda":
        budget = budget_bytes(placement.gpu_cache, torch.cuda.mem_get_info(runtime.device)[0])
        if budget:
            runtime.resident = load_resident(client, hazards(), budget, runtime.device)
    hazards.cache_clear()
