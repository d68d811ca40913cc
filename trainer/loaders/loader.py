"""What all loaders share: the epoch's steps, the threads that run ahead, and exact resume."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.server.host import Selection
from graphshard.trainer.config.choices import require_count
from graphshard.trainer.config.settings import Shuffle
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.loaders.assembler import Assembler
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.prefetch import run_ahead
from graphshard.trainer.runtime.torch_seeds import TORCH_SEEDS
from graphshard.trainer.sampling.device_sampler import DeviceSampler
from graphshard.trainer.sampling.sampler import NeighbourSampler, Sampler
from graphshard.trainer.sampling.seeds import KEY, Position, Seeds, Step
from graphshard.trainer.sampling.seen_graph import SeenGraph

B = TypeVar("B", bound=Batch)
_PLACEHOLDER_SEEDS = 2  # batch norm refuses one


@dataclass(frozen=True)
class Share:
    """One rank's seeds for one step, and what is needed to make their batch."""

    rows: np.ndarray
    size: int  # how many of the rows count; 0 for a placeholder
    scale: float = 1
    cost: BatchCost = field(default_factory=BatchCost)
    key: tuple[int, int] = (0, 0)  # the random seed, and the step
    whole_batch: Callable[[], np.ndarray] | None = None  # under global shuffling: the rows of all ranks


class BatchMaker(ABC, Generic[B]):
    """Samples and fetches one kind of batch."""

    def __init__(self, assembler: Assembler, selection: Selection, seen: SeenGraph, details: bool = False) -> None:
        self.assembler, self.selection, self._client = assembler, selection, assembler.features.client
        self._queries = [replace(q, details=details or assembler.wants_details) for q in seen.training_queries()]
        self._sampler: Sampler = NeighbourSampler(self._client, self._queries)

    def sample_on_device(self) -> None:
        """Copy this host's edges to the device, and draw the same samples there."""
        self._sampler = DeviceSampler(self._client, self._queries, self.assembler.mover.device)

    def get_ready(self, seeds: Seeds, batch_size: int) -> None:
        """Called once, before the first batch."""
        if self.selection.split == Split.TRAIN:
            self.assembler.features.warm_up(seeds, batch_size, self._queries)

    @abstractmethod
    def _make(self, share: Share) -> B: ...

    def make(self, share: Share) -> InFlight[B]:
        """Sample and fetch the share's batch. Safe to call from several threads."""
        with self.assembler.mover.side_stream():
            return self.assembler.mover.finish(self._make(share))


class Loader(Generic[B]):
    """Each pass is an epoch. All ranks take the same number of steps, and every seed is used once."""

    def __init__(
        self,
        maker: BatchMaker[B],
        batch_size: int,
        shuffle: Shuffle,
        seed: int,
        on_step: Callable[[Step, BatchCost], None] | None = None,
    ) -> None:
        """`on_step` is called before each batch is handed out. By default a training loader seeds torch there."""
        if shuffle not in ("local", "global"):
            raise InputError(f"shuffle must be 'local' or 'global', not {shuffle!r}.")
        self._maker, self._features, self._on_step = maker, maker.assembler.features, on_step or self._seed_torch
        self._batch_size, self._seed = require_count("batch_size", batch_size, 1), require_count("seed", seed, 0)
        self._placement = self._features.placement
        self._seeds = Seeds(self._features.client, self._placement, maker.selection, shuffle, self._seed)
        self._position = self._seeds.epoch_start(0, 0)
        self._pass: object | None = None  # identifies the pass that is under way
        maker.get_ready(self._seeds, self._batch_size)

    @property
    def epoch(self) -> int:
        """The number of finished epochs. A restored loop goes on from here."""
        return self._position.epoch

    def __len__(self) -> int:
        """The number of steps in a whole epoch."""
        return -(-len(self._seeds) // (self._batch_size * self._placement.world_size))

    def __iter__(self) -> Iterator[B]:
        if self._pass:  # its iterator is still held somewhere
            self._end_epoch()
        self._pass = this_pass = object()
        made = run_ahead(self._prepare, self._seeds.steps(self._position, self._batch_size), self._features.threads)
        for step, cost, in_flight in made:
            self._position, self._pass = step.after, this_pass
            self._on_step(step, cost)
            try:
                yield in_flight.claim()
            except GeneratorExit:  # the loop was left, as by `break`
                if self._pass is not this_pass:  # a later pass or a restore has taken over
                    return
                break
            del in_flight  # or its buffers would be held while the next batch is awaited
        self._end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The position within the epoch, as plain values. `job.save` calls this."""
        position = self._position
        return {"epoch": position.epoch, "step": position.step, "taken": list(position.taken), **self._identity()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to the position in `state`, from `state_dict`. The next pass yields the rest of that epoch."""
        for name, value in self._identity().items():
            if state[name] != value:
                raise InputError(
                    f"The saved loader has {name} {state[name]}, and this one has {value}. Make them agree."
                )
        self._move_to(Position(state["epoch"], state["step"], tuple(state["taken"])))

    def _identity(self) -> dict[str, Any]:
        return {"seed": self._seed, "shuffle": "global" if self._seeds.is_global else "local", "size": len(self._seeds)}

    def _end_epoch(self) -> None:
        self._move_to(self._seeds.epoch_start(self._position.epoch + 1, self._position.step))

    def _move_to(self, position: Position) -> None:
        TORCH_SEEDS.end_pass(id(self), self._features.device)
        self._position, self._pass = position, None

    def _prepare(self, step: Step) -> tuple[Step, BatchCost, InFlight[B]]:
        rank, epoch, cost = self._placement.rank, step.after.epoch, BatchCost()
        with cost.timing("sample"):
            rows = self._seeds.rows(epoch, step.shares[rank])
            if len(rows) < (least := self._maker.assembler.needs.least_seeds if len(rows) else _PLACEHOLDER_SEEDS):
                spare = self._seeds.leading(epoch, least)
                rows = np.concatenate([rows, spare[~np.isin(spare[:, KEY], rows[:, KEY])]])[:least]
        whole = partial(self._seeds.rows, epoch, [run for runs in step.shares for run in runs])
        key, scale = (self._seed, step.after.step), self._placement.world_size / step.size()
        share = Share(rows, step.size(rank), scale, cost, key, whole if self._seeds.is_global else None)
        return step, cost, self._maker.make(share)

    def _seed_torch(self, step: Step, _: BatchCost) -> None:
        if self._maker.selection.split == Split.TRAIN:
            TORCH_SEEDS.seed_step(id(self), self._features.device, self._seed, step.after.step, self._placement.rank)
