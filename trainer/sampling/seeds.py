"""The seeds of a loader: their order in each epoch, and each rank's share of a step."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from graphshard.common.arrays import map_array, save_array
from graphshard.common.compiled.hashing import Purpose, shuffled_range, stream
from graphshard.common.files import fingerprint_of
from graphshard.server.client import GraphClient
from graphshard.server.host import Selection
from graphshard.trainer.config.settings import Shuffle
from graphshard.trainer.runtime.host_files import made_once
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.sampling.schedule import NO_HOME, Run, share_out

KEY, TYPE, NODE = 0, 1, 2  # the columns of a seed row
SRC, DST, EDGE = 2, 3, 4


@dataclass(frozen=True)
class Position:
    """A loader's position in training. It counts the batches handed to the user, not those prefetched."""

    epoch: int
    step: int  # over all epochs
    taken: tuple[int, ...]  # from each pool, in this epoch


@dataclass(frozen=True)
class Step:
    after: Position
    shares: list[list[Run]]  # for each rank

    def size(self, rank: int | None = None) -> int:
        shares = self.shares if rank is None else [self.shares[rank]]
        return sum(run.stop - run.start for share in shares for run in share)


@dataclass(frozen=True)
class ListedSeeds(Selection):
    """Seeds that every trainer has in memory, in place of those that the parts mark."""

    by_part: tuple[np.ndarray, ...] = field(
        default=(), compare=False, repr=False
    )  # their rows, in the order of their keys


def seed_counts(client: GraphClient, selection: Selection) -> np.ndarray:
    """How many seeds each part has."""
    if isinstance(selection, ListedSeeds):
        return np.array(list(map(len, selection.by_part)))
    return client.seed_counts(selection)


class Seeds:
    """Orders the seeds and plans the steps. Local shuffling has a pool for each part, and global shuffling one pool."""

    def __init__(
        self, client: GraphClient, placement: Placement, selection: Selection, shuffle: Shuffle, seed: int
    ) -> None:
        self._client, self._selection, self._seed = client, selection, seed
        self._rank_hosts = [rank // placement.trainers_per_host for rank in range(placement.world_size)]
        self.part_sizes: list[int] = seed_counts(client, selection).tolist()
        self.is_global = shuffle == "global"
        if self.is_global:
            name = f"seeds-{fingerprint_of({'of': repr(selection)})[:16]}"
            folder = made_once(placement.scratch / placement.job / name, self._list_by_key, placement.patience)
            self._by_key = map_array(folder / "rows.npy")
            self.sizes, self._homes = [len(self._by_key)], [NO_HOME]
        else:
            self.sizes = self.part_sizes
            self._homes = [host for host, endpoint in enumerate(placement.endpoints) for _ in endpoint.parts]

    def __len__(self) -> int:
        return sum(self.sizes)

    def epoch_start(self, epoch: int, step: int) -> Position:
        return Position(epoch, step, (0,) * len(self.sizes))

    def steps(self, position: Position, batch_size: int) -> Iterator[Step]:
        """Yield the steps from a position to the end of its epoch."""
        while sum(position.taken) < len(self):
            shares = share_out(self.sizes, position.taken, self._homes, self._rank_hosts, batch_size)
            taken = list(position.taken)
            for run in (run for share in shares for run in share):
                taken[run.pool] = max(taken[run.pool], run.stop)
            position = Position(position.epoch, position.step + 1, tuple(taken))
            yield Step(position, shares)

    def steps_onward(self, position: Position, batch_size: int) -> Iterator[Step]:
        """As `steps`, and then those of every later epoch."""
        while len(self):
            for step in self.steps(position, batch_size):
                yield step
                position = step.after
            position = self.epoch_start(position.epoch + 1, position.step)

    def rows(self, epoch: int, runs: list[Run]) -> np.ndarray:
        pieces = [np.empty((0, self._selection.row_width), np.int64)]
        for pool, start, stop in runs:
            indices = shuffled_range(stream(Purpose.SHUFFLE, self._seed, epoch, pool), self.sizes[pool], start, stop)
            pieces.append(self._by_key[indices] if self.is_global else self._of_part(pool, indices))
        return np.concatenate(pieces)

    def leading(self, epoch: int, count: int) -> np.ndarray:
        """The rows of `count` distinct seeds, or of all if there are fewer."""
        runs = [Run(pool, 0, min(size, count)) for pool, size in enumerate(self.sizes) if size]
        return self.rows(epoch, runs[:count])[:count]

    def typical(self, most: int) -> np.ndarray:
        """An even sample of at most about `most` of the seeds that this host will train on."""
        parts = [part for part in self._client.owned if self.part_sizes[part]]
        if self.is_global or not parts:
            parts = list(range(len(self.part_sizes)))
        stride = sum(self.part_sizes[part] for part in parts) // most + 1
        return np.concatenate([self._listed(part, stride) for part in parts])

    def _list_by_key(self, folder: Path) -> None:
        rows = np.concatenate([self._listed(part, 1) for part in range(len(self.part_sizes))])
        save_array(folder / "rows.npy", rows[np.argsort(rows[:, KEY])])

    def _listed(self, part: int, stride: int) -> np.ndarray:
        return self._of_part(part, np.arange(0, self.part_sizes[part], stride))

    def _of_part(self, part: int, indices: np.ndarray) -> np.ndarray:
        if isinstance(self._selection, ListedSeeds):
            return self._selection.by_part[part][indices]
        return self._client.seeds(part, self._selection, indices)
