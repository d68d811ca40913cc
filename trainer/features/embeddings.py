"""Learned input rows for node types without features, sharded among the trainers."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from graphshard.common.compiled.hashing import Purpose, mix, stream, unit
from graphshard.common.compiled.kernel import kernel
from graphshard.common.machine import require_memory
from graphshard.errors import InputError
from graphshard.server.client import GraphClient
from graphshard.server.tables import key_table
from graphshard.trainer.run.checkpoint import Sharded
from graphshard.trainer.runtime.device import free_memory_on, to_device
from graphshard.trainer.runtime.ranks import Ranks

if TYPE_CHECKING:
    import pyarrow as pa

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_SHARD_BYTES = 64 << 20
_NO_IDS = hashlib.sha256().hexdigest()
_COPIES = 4  # the weights, Adam's two moments, and the best epoch's weights
_GPU_SHARE = 0.5  # of its free memory, which leaves the rest for the model and features


@dataclass(frozen=True)
class _Lookup:
    rows: Tensor  # the leaf that gathers the gradient, in the order sent by the owners
    sent: list[int]
    received: list[int]
    served: Tensor  # this rank's rows that the others asked for


class EmbeddingTable(Sharded):
    """A vector for each node of the given types, trained by sparse Adam.

    Rows live in a trainer on the host that owns their node: on its GPU if every rank's share fits, else in host memory.
    `look_up` and `step` are collectives: every rank must make the same calls, whatever its batch holds.
    """

    def __init__(
        self,
        client: GraphClient,
        ranks: Ranks,
        types: list[int],
        width: int,
        lr: float,
        seed: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._manifest, self._ranks, self.types, self.width, self._lr = client.manifest, ranks, types, width, lr
        self._client, manifest, placement = client, client.manifest, ranks.placement
        # A slot is a node's position among the learned nodes, in ID order. A host's trainers share its slots evenly.
        is_learned = np.isin(np.arange(len(manifest.range_starts) - 1) % len(manifest.node_types), self.types)
        self._slot_starts = np.cumsum([0, *np.diff(manifest.range_starts) * is_learned])
        parts_before = np.cumsum([0] + [len(endpoint.parts) for endpoint in placement.endpoints])
        host_starts = self._slot_starts[parts_before * len(manifest.node_types)]
        trainers = placement.trainers_per_host
        firsts = host_starts[:-1, None] + np.diff(host_starts)[:, None] * np.arange(trainers) // trainers
        self._rank_starts = np.append(firsts.ravel(), host_starts[-1])
        slots = np.arange(*self._rank_starts[placement.rank : placement.rank + 2])
        ranges = np.searchsorted(self._slot_starts, slots, side="right") - 1
        self.nodes = manifest.range_starts[ranges] + slots - self._slot_starts[ranges]
        self._keys = client.fetch(key_table(manifest), self.nodes).astype(np.int64)

        size = len(slots) * self.width * dtype.itemsize
        is_too_large = _COPIES * size > _GPU_SHARE * free_memory_on(device)
        stays_on_host = not types or device.type == "cpu" or ranks.largest(is_too_large)
        self._device, self._home = device, torch.device("cpu") if stays_on_host else device
        what = f"Learned embeddings of width {self.width}"
        require_memory(size * (3 if stays_on_host else 1), what, "Lower --hidden, or use more hosts")
        weight = torch.empty((len(slots), self.width), dtype=dtype)
        _initialise(weight.numpy(), self._keys, stream(Purpose.EMBEDDING, seed))
        weight = weight.to(self._home)
        self.tables = {"weight": weight, "mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
        self._steps = 0
        self._lookups: list[_Lookup] = []

    def look_up(self, nodes: np.ndarray) -> dict[str, Tensor]:
        """For each learned type, the rows of those `nodes` that have it."""
        if not self.types:
            return {}
        manifest, ranks = self._manifest, self._ranks
        types = manifest.types_of(nodes)
        by_type = [nodes[types == index] for index in self.types]
        wanted = np.concatenate(by_type)
        ranges = np.searchsorted(manifest.range_starts, wanted, side="right") - 1
        slots = self._slot_starts[ranges] + wanted - manifest.range_starts[ranges]
        order = np.argsort(slots)
        sent = np.diff(np.searchsorted(slots[order], self._rank_starts)).tolist()
        received = ranks.exchange_counts(sent)  # between the hosts' CPUs, which must know the sizes
        served = ranks.exchange(to_device(slots[order], self._home), sent, received) - self.own_slots().start
        rows = to_device(ranks.exchange(self.tables["weight"].index_select(0, served), received, sent), self._device)
        if torch.is_grad_enabled():
            self._lookups.append(_Lookup(rows.requires_grad_(), sent, received, served))
        unsorted = rows.index_select(0, to_device(np.argsort(order), self._device))
        learned = zip(self.types, unsorted.split([len(ids) for ids in by_type]), strict=True)
        return {manifest.node_types[index].name: piece for index, piece in learned}

    @torch.no_grad()
    def step(self, lr_scale: float = 1) -> None:
        """Send the gradients since the last step to the rows' owners, which sum them and update once."""
        if not self._lookups:
            return
        ranks, rows, gradients = self._ranks, [], []
        for lookup in self._lookups:
            gradient = torch.zeros_like(lookup.rows) if lookup.rows.grad is None else lookup.rows.grad
            gradients.append(ranks.exchange(gradient.to(self._home), lookup.sent, lookup.received))
            rows.append(lookup.served)
        self._lookups.clear()
        served = torch.cat(rows)
        # `unique` would make the host wait for a GPU. There repeats stay, and all but the first get no gradient.
        touched = served.sort().values if served.is_cuda else served.unique()
        weight, mean, square = (self.tables[name] for name in ("weight", "mean", "square"))
        gradient = weight.new_zeros((len(touched), self.width))
        gradient.index_add_(0, torch.searchsorted(touched, served), torch.cat(gradients))
        gradient /= ranks.size  # as DDP does
        # Rows with a zero gradient stay as they are, so that a placeholder batch changes nothing.
        moves = gradient.any(dim=1, keepdim=True).to(weight.dtype)

        def average(table: Tensor, values: Tensor, beta: float) -> Tensor:
            old = table.index_select(0, touched)
            table.index_add_(0, touched, change := (values - old).mul_(moves * (1 - beta)))
            return old.add_(change)

        self._steps += 1
        new_mean, new_square = average(mean, gradient, _BETAS[0]), average(square, gradient.square_(), _BETAS[1])
        rate = lr_scale * self._lr * (1 - _BETAS[1] ** self._steps) ** 0.5 / (1 - _BETAS[0] ** self._steps)
        weight.index_add_(0, touched, new_mean.div_(new_square.sqrt_().add_(_EPSILON)).mul_(moves), alpha=-rate)

    def own_rows(self, positions: np.ndarray) -> np.ndarray:
        """The vectors of `self.nodes[positions]`, on the host."""
        return self.tables["weight"].index_select(0, to_device(positions, self._home)).cpu().numpy()

    def keep_as_best(self) -> None:
        self.tables["best"] = self.tables["weight"].clone()

    def use_best(self) -> None:
        self.tables["weight"] = self.tables.pop("best", self.tables["weight"])

    def header(self) -> dict[str, Any]:
        kinds = [self._manifest.node_types[index] for index in self.types]
        firsts = self._manifest.key_starts[self.types].tolist()
        nodes = {kind.name: [kind.ids_sha256, first] for kind, first in zip(kinds, firsts, strict=True)}
        return {"width": self.width, "steps": self._steps, "nodes": nodes}

    def load_header(self, header: dict[str, Any]) -> None:
        if header["width"] != self.width:
            raise InputError(f"The saved embeddings have width {header['width']}, and these have {self.width}.")
        self._steps = header["steps"]

    def own_slots(self) -> range:
        return range(*self._rank_starts[self._ranks.rank : self._ranks.rank + 2])

    def shards(self) -> Iterator[tuple[range, dict[str, Tensor]]]:
        step = _SHARD_BYTES // (4 * self.width * len(self.tables)) + 1
        for start in range(0, len(self._keys), step):
            from graphshard.trainer.features.shard_ids import pack_ids, text_ids  # loads pyarrow

            span = slice(start, start + step)
            shard = {name: table[span].to("cpu", copy=True) for name, table in self.tables.items()}
            ids = pack_ids(text_ids(self._client, self.nodes[span]))
            yield self.own_slots()[span], {"keys": torch.from_numpy(self._keys[span].copy()), "ids": ids, **shard}

    def load_shard(self, shard: dict[str, Tensor]) -> None:
        _, mine, theirs = np.intersect1d(self._keys, shard.pop("keys").numpy(), True, return_indices=True)
        shard.pop("ids", None)
        for name, rows in shard.items():
            if name not in self.tables:
                self.tables[name] = torch.zeros_like(self.tables["weight"])
            self.tables[name][mine] = rows[theirs].to(self.tables[name])

    def adopt(
        self,
        header: dict[str, Any],
        shards: Iterable[dict[str, Tensor]],
        ids_of: Callable[[dict[str, Tensor]], "pa.Array"],
    ) -> dict[str, tuple[int, int]]:
        """A collective that takes a saved table's best rows, for the nodes that have the same type and user's ID.

        `ids_of` gives a shard's IDs as text. Returns for each type how many rows were taken, and how many stay fresh.
        """
        from graphshard.partition.store.id_index import IdIndex
        from graphshard.trainer.features.shard_ids import text_ids

        manifest, weight, saved = self._manifest, self.tables["weight"], header["nodes"]
        kinds, types = [manifest.node_types[index] for index in self.types], manifest.types_of(self.nodes)
        rows = [np.flatnonzero(types == index) for index in self.types]
        renumbered = {
            kind.name: IdIndex(text_ids(self._client, self.nodes[own]))
            for kind, own in zip(kinds, rows, strict=True)
            if saved[kind.name][0] != kind.ids_sha256
        }
        taken = np.zeros(len(kinds), np.int64)
        for shard in shards:
            keys, best = shard["keys"].numpy(), shard.get("best", shard["weight"])
            ids = ids_of(shard) if renumbered else None
            for at, (index, kind, own) in enumerate(zip(self.types, kinds, rows, strict=True)):
                first = saved[kind.name][1]
                end = min((start for _, start in saved.values() if start > first), default=np.inf)
                # A type without nodes has the same first key as the next one.
                theirs = np.flatnonzero((keys >= first) & (keys < end) & (saved[kind.name][0] != _NO_IDS))
                if ids is not None and kind.name in renumbered:
                    found = renumbered[kind.name].rows_of(ids.take(theirs))
                    mine, theirs = own[found[found >= 0]], theirs[found >= 0]
                else:
                    own_keys = self._keys[own] - manifest.key_starts[index]
                    _, left, right = np.intersect1d(own_keys, keys[theirs] - first, True, return_indices=True)
                    mine, theirs = own[left], theirs[right]
                weight[mine] = best[theirs].to(weight)
                taken[at] += len(mine)
        totals = self._ranks.sum(taken).tolist()
        return {kind.name: (count, kind.count - count) for kind, count in zip(kinds, totals, strict=True)}


@kernel
def _initialise(weight: np.ndarray, keys: np.ndarray, state: int) -> None:
    """Initial rows: uniform, of about unit length, and a function of each node's key, whatever the cut."""
    bound = np.sqrt(3 / weight.shape[1])
    for i in range(len(keys)):
        row_state = mix(state, keys[i])
        for j in range(weight.shape[1]):
            weight[i, j] = bound * (2 * unit(mix(row_state, j)) - 1)
