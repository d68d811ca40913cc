"""Gets rows onto a trainer's device from the nearest source: the GPU, this host's parts, its cache, or a peer."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from graphshard.common.arrays import map_array, save_array
from graphshard.common.files import fingerprint_of
from graphshard.common.settings import budget_bytes
from graphshard.server.client import GraphClient
from graphshard.server.kernels.gather import within
from graphshard.server.kernels.sampling import Query
from graphshard.server.sources import HeldRows
from graphshard.server.tables import Table, TableName
from graphshard.trainer.features.cache.bookkeeping import ALONE, SHARED
from graphshard.trainer.features.cache.changing import RowCache, fill
from graphshard.trainer.features.cache.fixed import open_fixed_cache
from graphshard.trainer.features.mover import Mover
from graphshard.trainer.features.popularity import (
    Tables,
    by_popularity,
    feature_tables,
    fill_cache,
    own_bytes,
    reach_hazards,
)
from graphshard.trainer.features.resident import ResidentRows, load_resident
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.device import free_memory_on
from graphshard.trainer.runtime.host_files import made_once
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.sampling.seed_batch import SeedBatch

_SEEDS_CONSIDERED = 1 << 20


class FeatureStack:
    """One for each trainer. `rows` is safe to use from several threads."""

    def __init__(self, client: GraphClient, placement: Placement, device: torch.device) -> None:
        self.client = client
        self.placement = placement
        self.device = device
        # On a CPU the model needs the cores, and two threads hide the network's delay.
        self.threads = 2 if device.type == "cpu" else min(8, max(3, placement.cores))
        self.cache: dict[TableName, RowCache] = {}
        self._fixed_cache: dict[TableName, HeldRows] = {}  # in place of that, on a fast link
        self.resident: dict[TableName, ResidentRows] = {}
        self.window = ALONE if placement.trainers_per_host == 1 else SHARED
        self._cached_tables: Tables = {}

    def rows(self, table: Table, ids: np.ndarray, mover: Mover, cost: BatchCost, step: int = -1) -> Tensor:
        """The rows of `ids` on the device, in their stored dtype. Give `step` if its loader announces its steps."""
        resident = self.resident.get(table.name)
        count = len(ids)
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
            rows = fetched.new_empty((len(ids), *table.row_shape))
            write_resident(rows)
            return rows.index_copy_(0, mover.move(missing), fetched)

    def is_near(self, table: Table, ids: np.ndarray) -> np.ndarray:
        """For each remote node, whether this host has its row now."""
        return self.is_cached(table, ids) | self.is_held(table, ids)

    def is_held(self, table: Table, ids: np.ndarray) -> np.ndarray:
        """For each remote node, whether its row is in a fixed cache, or held for a round that is under way."""
        found = np.zeros(len(ids), np.bool_)
        for held in self.client.held(table.name):
            found |= held.holds(ids)
        return found

    def is_cached(self, table: Table, ids: np.ndarray) -> np.ndarray:
        """For each remote node, whether its row is now in the cache or on the GPU."""
        found = np.zeros(len(ids), np.bool_)
        for source in (self.cache.get(table.name), self._fixed_cache.get(table.name), self.resident.get(table.name)):
            if source:
                found |= source.holds(ids)
        return found

    def remote_among(self, nodes: np.ndarray, node_type: int | None) -> np.ndarray:
        """Those of `nodes` that other hosts own, and that are of `node_type` if one is given."""
        manifest = self.client.manifest
        is_of_type = [node_type in (None, index) for index in range(len(manifest.node_types))]
        is_chosen = np.outer(self.client.remote_owners >= 0, is_of_type)
        return within(nodes, manifest.range_starts, is_chosen.ravel())

    def announce(self, nodes: np.ndarray, step: int) -> list[Callable[[], object]]:
        """Tell the cache that `step` will want these nodes' features. Call the results when that step begins."""
        announced = []
        for name, cache in self.cache.items():
            ids = self.remote_among(nodes, name.index)
            if name in self.resident:
                ids = ids[~self.resident[name].holds(ids)]
            announced.append(cache.announce(ids, step))
        return announced

    def fill_caches(
        self,
        typical_seeds: Callable[[int], SeedBatch],
        batch_size: int,
        hops: Sequence[Query],
        tables: Tables | None = None,
    ) -> None:
        """Fill the cache and the GPU's rows with the rows of `tables` that a batch is likeliest to reach.

        `typical_seeds` gives up to that many of the seeds that this host will train on. A later call does nothing,
        unless it has other tables. Their rows then take the place of the earlier ones.
        """
        client = self.client
        placement = self.placement
        if tables is None:
            tables = feature_tables(client.manifest)
        if not tables or tables == self._cached_tables:
            return
        self._cached_tables = dict(tables)
        self.cache = {}
        self._fixed_cache = {}
        self.resident = {}
        name = fingerprint_of({"of": [table.name.stem for table in tables.values()]})[:16]
        folder = placement.scratch / placement.job / f"rows-{name}"
        folder.mkdir(exist_ok=True)

        def write_popular(into: Path) -> None:
            seeds = typical_seeds(_SEEDS_CONSIDERED)
            hazards = reach_hazards(client, seeds.nodes.ravel(), batch_size / max(len(seeds), 1), hops)
            save_array(into / "nodes.npy", by_popularity(hazards))

        def popular() -> np.ndarray:
            return map_array(made_once(folder / "popular", write_popular, placement.patience) / "nodes.npy")

        host_budget = budget_bytes(placement.cache, own_bytes(client, tables))
        if host_budget and len(client.owned) < len(client.manifest.parts):
            cores = min(placement.cores, self.threads) * placement.trainers_per_host
            write = partial(fill_cache, client, tables, popular(), host_budget, cores)
            for of_type in made_once(folder / "cache", write, placement.patience).iterdir():
                self._open_cache(tables[int(of_type.name)].name, of_type)
        if self.device.type == "cuda":
            gpu_budget = budget_bytes(placement.gpu_cache, free_memory_on(self.device))
            if gpu_budget:
                self.resident = load_resident(client, tables, self.cache, popular(), gpu_budget, self.device)

    def _open_cache(self, table: TableName, folder: Path) -> None:
        fixed = open_fixed_cache(folder)
        if fixed:
            self._fixed_cache[table] = fixed
            self.client.hold(table, fixed)
        else:
            self.cache[table] = RowCache(folder, self.window, self.placement.timeout)
