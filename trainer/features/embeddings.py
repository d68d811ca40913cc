"""A learned vector for each node of some types, sharded among the trainers."""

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
from graphshard.partition.store.manifest import Manifest
from graphshard.server.client import GraphClient
from graphshard.server.tables import key_table, node_draw_key_table
from graphshard.trainer.run.checkpoint import Sharded
from graphshard.trainer.runtime.device import free_memory_on, to_device
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks

if TYPE_CHECKING:
    import pyarrow as pa

_BETAS = (0.9, 0.999)
_EPSILON = 1e-8
_ADAGRAD_EPSILON = 1e-10
_SHARD_BYTES = 64 << 20
_NO_IDS = hashlib.sha256().hexdigest()
_GPU_SHARE = 0.5  # of its free memory, which leaves the rest for the model and features


class Slots:
    """Numbers the learned nodes in ID order, and shares them out: a host's trainers split its nodes evenly.

    Attributes:
        rank_starts: The first slot of each rank, and then the number of slots.
    """

    def __init__(self, manifest: Manifest, types: list[int], placement: Placement) -> None:
        self._range_starts = manifest.range_starts  # IDs come in a range for each part and node type
        type_count = len(manifest.node_types)
        is_learned = np.isin(np.arange(len(self._range_starts) - 1) % type_count, types)
        self._slot_starts = np.cumsum([0, *np.diff(self._range_starts) * is_learned])

        parts_before = np.cumsum([0] + [len(endpoint.parts) for endpoint in placement.endpoints])
        host_starts = self._slot_starts[parts_before * type_count]
        trainers = placement.trainers_per_host
        firsts = host_starts[:-1, None] + np.diff(host_starts)[:, None] * np.arange(trainers) // trainers
        self.rank_starts = np.append(firsts.ravel(), host_starts[-1])

    def of_rank(self, rank: int) -> range:
        return range(self.rank_starts[rank], self.rank_starts[rank + 1])

    def of_nodes(self, nodes: np.ndarray) -> np.ndarray:
        ranges = np.searchsorted(self._range_starts, nodes, side="right") - 1
        return self._slot_starts[ranges] + nodes - self._range_starts[ranges]

    def nodes_in(self, slots: range) -> np.ndarray:
        numbers = np.arange(slots.start, slots.stop)
        ranges = np.searchsorted(self._slot_starts, numbers, side="right") - 1
        return self._range_starts[ranges] + numbers - self._slot_starts[ranges]


@dataclass(frozen=True)
class _Lookup:
    """One `look_up`, kept until `step` sends its gradients back the way that its rows came."""

    rows: Tensor  # the leaf that gathers the gradient, in the order sent by the owners
    sent: list[int]  # how many rows were asked of each rank
    received: list[int]  # how many each rank asked of this one
    served: Tensor  # this rank's rows that the others asked for


class EmbeddingTable(Sharded):
    """A vector for each node of the given types, trained by sparse Adam or Adagrad.

    Rows live in a trainer on the host that owns their node: on its GPU if every rank's share fits, else in host memory.
    `look_up` and `step` are collectives: every rank must make the same calls, whatever its batch holds.

    A row that was never updated is only noise. Inference reads it as zeros, so such nodes differ only by their edges.

    Attributes:
        nodes: The stored IDs of this rank's rows.
        tables: This rank's `weight`, the optimizer's `square` and with Adam its `mean`, each row's number of
            `updates`, and the `best` epoch's weights once there are some.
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
        uses_adagrad: bool = False,
        length: float = 1,
        is_fixed: bool = False,
    ) -> None:
        """The vectors start at about this `length`. If the table `is_fixed`, only `fill` and loading change them."""
        self.manifest = client.manifest
        self.types = types
        self.width = width
        self.numpy_dtype = torch.empty(0, dtype=dtype).numpy().dtype
        self._is_fixed = is_fixed
        self._is_filled = False
        self._client = client
        self._ranks = ranks
        self._lr = lr
        self._uses_adagrad = uses_adagrad
        self._device = device
        self._slots = Slots(self.manifest, types, ranks.placement)
        self.nodes = self._slots.nodes_in(self.own_slots())
        self._keys = client.fetch(key_table(self.manifest), self.nodes).astype(np.int64)
        moments = ["square"] if uses_adagrad else ["mean", "square"]
        if is_fixed:
            moments = []
        self._home = self._choose_home(len(self.nodes) * width * dtype.itemsize, 1 + len(moments))

        weight = torch.from_numpy(random_rows(client, self.nodes, width, seed, self.numpy_dtype, length)).to(self._home)
        self.tables = {
            "weight": weight,
            **{name: torch.zeros_like(weight) for name in moments},
            "updates": weight.new_zeros((len(weight), 1)),
        }
        self._steps = 0
        self._lookups: list[_Lookup] = []

    def fill(self, rows: np.ndarray) -> None:
        """Take a row for each of `self.nodes`."""
        self.tables["weight"] = torch.from_numpy(rows).to(self._home)
        self.tables["updates"].fill_(1)
        self._is_filled = True

    def look_up(self, nodes: np.ndarray, for_inference: bool = False) -> dict[str, Tensor]:
        """For each learned type, the rows of those `nodes` that have it."""
        if not self.types:
            return {}
        ranks = self._ranks
        types = self.manifest.types_of(nodes)
        by_type = [nodes[types == index] for index in self.types]
        slots = self._slots.of_nodes(np.concatenate(by_type))
        order = np.argsort(slots)
        sent = np.diff(np.searchsorted(slots[order], self._slots.rank_starts)).tolist()
        received = ranks.exchange_counts(sent)  # between the hosts' CPUs, which must know the sizes
        served = ranks.exchange(to_device(slots[order], self._home), sent, received) - self.own_slots().start
        own_rows = self._trained_rows(served) if for_inference else self.tables["weight"].index_select(0, served)
        rows = to_device(ranks.exchange(own_rows, received, sent), self._device)
        if torch.is_grad_enabled() and not self._is_fixed:
            self._lookups.append(_Lookup(rows.requires_grad_(), sent, received, served))
        in_given_order = rows.index_select(0, to_device(np.argsort(order), self._device))
        names = [self.manifest.node_types[index].name for index in self.types]
        return dict(zip(names, in_given_order.split([len(ids) for ids in by_type]), strict=True))

    @torch.no_grad()
    def step(self, lr_scale: float = 1) -> None:
        """Send the gradients since the last step to the rows' owners, which sum them and update once."""
        if not self._lookups:
            return
        touched, gradient = self._collect_gradients()
        # Rows with a zero gradient stay as they are, so that a placeholder batch changes nothing.
        moves = gradient.abs().amax(dim=1, keepdim=True).sign_()
        self._steps += 1
        if self._uses_adagrad:
            self._adagrad_step(touched, gradient, lr_scale)
        else:
            self._adam_step(touched, gradient, moves, lr_scale)
        self.tables["updates"].index_add_(0, touched, moves)

    def _adagrad_step(self, touched: Tensor, gradient: Tensor, lr_scale: float) -> None:
        self.tables["square"].index_add_(0, touched, gradient.square())
        spread = self.tables["square"].index_select(0, touched).sqrt_().add_(_ADAGRAD_EPSILON)
        self.tables["weight"].index_add_(0, touched, gradient.div_(spread).mul_(-lr_scale * self._lr))

    def _adam_step(self, touched: Tensor, gradient: Tensor, moves: Tensor, lr_scale: float) -> None:
        def update_average(name: str, values: Tensor, beta: float) -> Tensor:
            old = self.tables[name].index_select(0, touched)
            change = (values - old).mul_(moves * (1 - beta))
            self.tables[name].index_add_(0, touched, change)
            return old.add_(change)

        mean = update_average("mean", gradient, _BETAS[0])
        square = update_average("square", gradient.square_(), _BETAS[1])
        rate = lr_scale * self._lr * (1 - _BETAS[1] ** self._steps) ** 0.5 / (1 - _BETAS[0] ** self._steps)
        direction = mean.div_(square.sqrt_().add_(_EPSILON)).mul_(moves)
        self.tables["weight"].index_add_(0, touched, direction, alpha=-rate)

    def own_rows(self, positions: np.ndarray) -> np.ndarray:
        """The vectors of `self.nodes[positions]`, on the host, for inference."""
        return self._trained_rows(to_device(positions, self._home)).cpu().numpy()

    def keep_as_best(self) -> None:
        if not self._is_fixed:
            self.tables["best"] = _trained_only(self.tables["weight"], self.tables["updates"])

    def use_best(self) -> None:
        """Go back to the rows that `keep_as_best` kept, if it was called."""
        self.tables["weight"] = self.tables.pop("best", self.tables["weight"])

    def header(self) -> dict[str, Any]:
        nodes = {}
        for index in self.types:
            kind = self.manifest.node_types[index]
            nodes[kind.name] = [kind.ids_sha256, int(self.manifest.key_starts[index])]
        return {"width": self.width, "steps": self._steps, "nodes": nodes}

    def load_header(self, header: dict[str, Any]) -> None:
        if header["width"] != self.width:
            raise InputError(f"The saved embeddings have width {header['width']}, and these have {self.width}.")
        self._steps = header["steps"]

    def own_slots(self) -> range:
        return self._slots.of_rank(self._ranks.rank)

    def shards(self) -> Iterator[tuple[range, dict[str, Tensor]]]:
        step = _SHARD_BYTES // (4 * sum(table.shape[1] for table in self.tables.values())) + 1
        for start in range(0, len(self._keys), step):
            from graphshard.trainer.features.shard_ids import pack_ids, text_ids  # loads pyarrow

            span = slice(start, start + step)
            keys = torch.from_numpy(self._keys[span].copy())
            ids = pack_ids(text_ids(self._client, self.nodes[span]))
            rows = {name: table[span].to("cpu", copy=True) for name, table in self.tables.items()}
            yield self.own_slots()[span], {"keys": keys, "ids": ids, **rows}

    def load_shard(self, shard: dict[str, Tensor]) -> None:
        mine, theirs = _matching(self._keys, shard.pop("keys").numpy())
        shard.pop("ids", None)
        shard["updates"] = _updates_of(shard)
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

        A table that was filled keeps its own rows, and only rotates them to lie closest to the saved ones.
        `ids_of` gives a shard's IDs as text. Returns for each type how many rows were taken, and how many are new.
        """
        from graphshard.partition.store.id_index import IdIndex
        from graphshard.trainer.features.shard_ids import text_ids

        types = self.manifest.types_of(self.nodes)
        rows_of_type = {index: np.flatnonzero(types == index) for index in self.types}
        kinds = {index: self.manifest.node_types[index] for index in self.types}
        key_ranges = {index: saved_keys(header, kind.name) for index, kind in kinds.items()}
        # Where the IDs have changed, so have the keys. Those types are matched by ID.
        id_indices = {
            index: IdIndex(text_ids(self._client, self.nodes[rows_of_type[index]]))
            for index, kind in kinds.items()
            if header["nodes"][kind.name][0] != kind.ids_sha256
        }
        taken = dict.fromkeys(self.types, 0)
        filled = self.tables["weight"]
        if self._is_filled:
            self.tables["weight"] = torch.zeros_like(filled)
        for shard in shards:
            keys = shard["keys"].numpy()
            ids = ids_of(shard) if id_indices else None
            best = shard["best"] if "best" in shard else _trained_only(shard["weight"], _updates_of(shard))
            for index, own in rows_of_type.items():
                first, end = key_ranges[index]
                saved = np.flatnonzero((keys >= first) & (keys < end))
                if ids is not None and index in id_indices:
                    found = id_indices[index].rows_of(ids.take(saved))
                    theirs = np.flatnonzero(found >= 0)
                    mine = found[theirs]
                else:
                    mine, theirs = _matching(self._keys[own] - self.manifest.key_starts[index], keys[saved] - first)
                self._take_over(own[mine], best[saved[theirs]])
                taken[index] += len(mine)
        if self._is_filled:
            self.tables["weight"] = _rotated_toward(filled, self.tables["weight"], self._ranks)
        totals = self._ranks.sum(np.array(list(taken.values()), np.int64)).tolist()
        return {kind.name: (count, kind.count - count) for kind, count in zip(kinds.values(), totals, strict=True)}

    def _take_over(self, positions: np.ndarray, rows: Tensor) -> None:
        """Copy in the rows that an earlier run has trained. It has left the others at zero."""
        is_trained = rows.any(dim=1)
        positions = positions[is_trained.numpy()]
        self.tables["weight"][positions] = rows[is_trained].to(self.tables["weight"])
        self.tables["updates"][positions] = 1

    def _trained_rows(self, positions: Tensor) -> Tensor:
        rows = self.tables["weight"].index_select(0, positions)
        return _trained_only(rows, self.tables["updates"].index_select(0, positions))

    def _choose_home(self, size: int, copies: int) -> torch.device:
        """A collective: where the tables live. Training needs `copies` of `size` bytes, and the best epoch one more."""
        is_too_large = (copies + 1) * size > _GPU_SHARE * free_memory_on(self._device)
        stays_on_host = not self.types or self._device.type == "cpu" or self._ranks.largest(is_too_large)
        copies_on_host = copies if stays_on_host else 1
        what = f"Learned embeddings of width {self.width}"
        require_memory(size * copies_on_host, what, "Lower --hidden, or use more hosts")
        return torch.device("cpu") if stays_on_host else self._device

    def _collect_gradients(self) -> tuple[Tensor, Tensor]:
        """A collective: this rank's rows that were looked up, and the mean of all ranks' gradients for each."""
        gradients = []
        for lookup in self._lookups:
            gradient = torch.zeros_like(lookup.rows) if lookup.rows.grad is None else lookup.rows.grad
            gradients.append(self._ranks.exchange(gradient.to(self._home), lookup.sent, lookup.received))
        served = torch.cat([lookup.served for lookup in self._lookups])
        self._lookups.clear()
        # `unique` would make the host wait for a GPU. There repeats stay, and all but the first get no gradient.
        touched = served.sort().values if served.is_cuda else served.unique()
        total = self.tables["weight"].new_zeros((len(touched), self.width))
        total.index_add_(0, torch.searchsorted(touched, served), torch.cat(gradients))
        total /= self._ranks.size  # as DDP does
        return touched, total


def random_rows(
    client: GraphClient, nodes: np.ndarray, width: int, seed: int, dtype: np.dtype, length: float = 1
) -> np.ndarray:
    """A random row of about this `length` for each node, the same on any cut."""
    rows = np.empty((len(nodes), width), dtype)
    draw_keys = client.fetch(node_draw_key_table(client.manifest), nodes).astype(np.int64)
    _initialise(rows, draw_keys, stream(Purpose.EMBEDDING, seed), float(length))
    return rows


def _rotated_toward(rows: Tensor, goal: Tensor, ranks: Ranks) -> Tensor:
    """A collective: `rows` times the orthogonal matrix that brings all ranks' rows closest to `goal` (Procrustes)."""
    left, _, right = np.linalg.svd(ranks.sum((rows.T @ goal).cpu().double().numpy()))
    return rows @ torch.from_numpy(left @ right).to(rows)


def _trained_only(rows: Tensor, updates: Tensor) -> Tensor:
    """A copy of `rows`, with zeros in those that had no update."""
    return rows.masked_fill(updates == 0, 0)


def _updates_of(shard: dict[str, Tensor]) -> Tensor:
    """A saved shard's counts of updates. Without any, every row counts as trained."""
    return shard.get("updates", torch.ones((len(shard["weight"]), 1)))


def _matching(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions in each of two arrays, which have no repeats, of the values that both have."""
    _, in_first, in_second = np.intersect1d(first, second, assume_unique=True, return_indices=True)
    return in_first, in_second


def saved_keys(header: dict[str, Any], node_type: str) -> tuple[int, float]:
    """The first key of a node type in a saved table, and a bound on its last."""
    ids_sha256, first = header["nodes"][node_type]
    if ids_sha256 == _NO_IDS:  # a type without nodes has the same first key as the next one
        return first, first
    later_firsts = [start for _, start in header["nodes"].values() if start > first]
    return first, min(later_firsts, default=np.inf)


@kernel
def _initialise(weight: np.ndarray, keys: np.ndarray, state: int, length: float) -> None:
    """Initial rows: uniform, of about this length, and a function of each node's draw key, whatever the cut."""
    bound = length * np.sqrt(3 / weight.shape[1])
    for i in range(len(keys)):
        row_state = mix(state, keys[i])
        for j in range(weight.shape[1]):
            weight[i, j] = bound * (2 * unit(mix(row_state, j)) - 1)
