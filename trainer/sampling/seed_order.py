"""Orders a split's seeds for each epoch, and gives each rank its seeds of a step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from graphshard.common.arrays import map_array, save_array
from graphshard.common.compiled.hashing import Purpose, shuffled_range, stream
from graphshard.trainer.config.settings import Shuffle
from graphshard.trainer.runtime.host_files import made_once
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.sampling.schedule import NO_HOME, Run, share_out
from graphshard.trainer.sampling.seed_batch import SeedBatch


class SeedSource(Protocol):
    """The seeds of one split, numbered from 0 within each part."""

    @property
    def name(self) -> str:
        """A file name that no other seeds of this job have."""

    def counts(self) -> list[int]:
        """How many seeds each part has."""

    def take(self, part: int, indices: np.ndarray) -> SeedBatch:
        """The seeds of a part that have these numbers."""

    def empty(self) -> SeedBatch:
        """No seeds, in the arrays that `take` gives."""


@dataclass(frozen=True)
class Position:
    """A loader's position in training. It counts the batches handed to the user, not those prefetched."""

    epoch: int
    step: int  # over all epochs
    taken: tuple[int, ...]  # how many seeds from each pool, in this epoch


@dataclass(frozen=True)
class Step:
    """One step of an epoch: the position after it, and for each rank the runs of seeds that it takes."""

    after: Position
    runs: list[list[Run]]

    def size(self, rank: int | None = None) -> int:
        """The number of seeds of one rank, or of all."""
        runs = self.all_runs() if rank is None else self.runs[rank]
        return sum(run.stop - run.start for run in runs)

    def all_runs(self) -> list[Run]:
        return [run for of_rank in self.runs for run in of_rank]


class SeedOrder:
    """Shuffles seeds and plans the steps. Local shuffling has a pool for each part, and global shuffling one pool."""

    def __init__(
        self,
        source: SeedSource,
        placement: Placement,
        shuffle: Shuffle,
        seed: int,
        step_size: int | None = None,
        trainers: int | None = None,
    ) -> None:
        """A step has at most `step_size` seeds. They go to the first `trainers` ranks, by default to all."""
        self._step_size = step_size
        self.seed = seed
        self.shuffle = shuffle
        self._source = source
        self._placement = placement
        self._part_sizes = source.counts()
        self._host_of_rank = [rank // placement.trainers_per_host for rank in range(trainers or placement.world_size)]
        if shuffle == "global":
            self._by_key = self._map_sorted_seeds()
            self._pool_sizes = [len(self._by_key)]
            self._host_of_pool = [NO_HOME]
        else:
            self._pool_sizes = self._part_sizes
            self._host_of_pool = [host for host, endpoint in enumerate(placement.endpoints) for _ in endpoint.parts]

    def __len__(self) -> int:
        return sum(self._pool_sizes)

    def step_count(self, batch_size: int) -> int:
        """The number of steps in an epoch, with at most `batch_size` seeds for a rank."""
        room = batch_size * len(self._host_of_rank)
        return -(-len(self) // min(room, self._step_size or room))

    def epoch_start(self, epoch: int, step: int) -> Position:
        return Position(epoch, step, (0,) * len(self._pool_sizes))

    def steps(self, position: Position, batch_size: int) -> Iterator[Step]:
        """Yield the steps from a position to the end of its epoch."""
        while sum(position.taken) < len(self):
            runs = share_out(
                self._pool_sizes, position.taken, self._host_of_pool, self._host_of_rank, batch_size, self._step_size
            )
            runs += [[] for _ in range(len(runs), self._placement.world_size)]
            taken = list(position.taken)
            for of_rank in runs:
                for run in of_rank:
                    taken[run.pool] = max(taken[run.pool], run.stop)
            position = Position(position.epoch, position.step + 1, tuple(taken))
            yield Step(position, runs)

    def steps_onward(self, position: Position, batch_size: int) -> Iterator[Step]:
        """As `steps`, and then those of every later epoch."""
        while len(self):
            for step in self.steps(position, batch_size):
                yield step
                position = step.after
            position = self.epoch_start(position.epoch + 1, position.step)

    def seeds(self, epoch: int, runs: Sequence[Run]) -> SeedBatch:
        """The seeds in these runs of an epoch's shuffled pools."""
        pieces = [self._source.empty()]
        for pool, start, stop in runs:
            state = stream(Purpose.SHUFFLE, self.seed, epoch, pool)
            indices = shuffled_range(state, self._pool_sizes[pool], start, stop)
            pieces.append(self._by_key[indices] if self.shuffle == "global" else self._source.take(pool, indices))
        return SeedBatch.concatenate(pieces)

    def padded(self, seeds: SeedBatch, epoch: int, count: int) -> SeedBatch:
        """`seeds`, followed by other seeds until there are `count` or no more."""
        if len(seeds) >= count:
            return seeds
        runs = [Run(pool, 0, min(size, count)) for pool, size in enumerate(self._pool_sizes) if size]
        spare = self.seeds(epoch, runs[:count])[:count]
        spare = spare[~np.isin(spare.keys, seeds.keys)]
        return SeedBatch.concatenate([seeds, spare])[:count]

    def even_share(self) -> SeedBatch:
        """This rank's seeds if all, or `step_size`, are shared out in one step. Its own host's come first."""
        if not len(self):
            return self._source.empty()
        step = next(self.steps(self.epoch_start(0, 0), len(self)))
        return self.seeds(0, step.runs[self._placement.rank])

    def typical(self, most: int) -> SeedBatch:
        """An even sample of at most about `most` of the seeds that this host will train on."""
        own_parts = self._placement.endpoints[self._placement.host].parts
        parts = [part for part in own_parts if self._part_sizes[part]]
        if self.shuffle == "global" or not parts:
            parts = list(range(len(self._part_sizes)))
        stride = sum(self._part_sizes[part] for part in parts) // most + 1
        return self._every_nth(parts, stride)

    def _every_nth(self, parts: Sequence[int], stride: int) -> SeedBatch:
        pieces = [self._source.take(part, np.arange(0, self._part_sizes[part], stride)) for part in parts]
        return SeedBatch.concatenate(pieces)

    def _map_sorted_seeds(self) -> SeedBatch:
        """All seeds in the order of their keys, in files that the host's trainers share."""

        def write(folder: Path) -> None:
            seeds = self._every_nth(range(len(self._part_sizes)), 1)
            order = np.argsort(seeds.keys)
            for name, array in seeds.arrays().items():
                save_array(folder / f"{name}.npy", array[order])

        placement = self._placement
        folder = made_once(placement.scratch / placement.job / f"seeds-{self._source.name}", write, placement.patience)
        return SeedBatch(**{name: map_array(folder / f"{name}.npy") for name in self._source.empty().arrays()})
