"""What all loaders share: the epoch's steps, the threads that run ahead, and exact resume."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from graphshard.common.hashing import Purpose, stream
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.server.host import Selection
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.config.settings import Shuffle
from graphshard.trainer.features.degrees import Degrees
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.features.stack import warm_up
from graphshard.trainer.loaders.assembler import Assembler, Needs
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.prefetch import run_ahead
from graphshard.trainer.runtime.torch_seeds import TORCH_SEEDS, set_seed
from graphshard.trainer.sampling.seeds import KEY, Position, Seeds, Step
from graphshard.trainer.sampling.seen_graph import SeenGraph

if TYPE_CHECKING:
    from graphshard.trainer.api.job import Job

B = TypeVar("B", bound=Batch)
UserFanout = Sequence[int | str | Mapping[str, int | str]]
_PLACEHOLDER_SEEDS = 2  # batch norm refuses one


@dataclass(frozen=True)
class Share:
    """One rank's part of a step, on its way to becoming a batch."""

    step: Step
    rows: np.ndarray
    size: int  # 0 if the rows are a placeholder
    scale: float
    cost: BatchCost


def require_count(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


class Loader(ABC, Generic[B]):
    """Each pass is an epoch. All ranks take the same number of steps, and every seed is used once."""

    def __init__(
        self,
        job: "Job",
        selection: Selection,
        seen: SeenGraph,
        batch_size: int,
        shuffle: Shuffle,
        seed: int,
        needs: Needs | None,
    ) -> None:
        """Only the built-in loop gives `needs`."""
        if shuffle not in ("local", "global"):
            raise InputError(f"shuffle must be 'local' or 'global', not {shuffle!r}.")
        self._runtime = runtime = job._runtime
        self._batch_size = require_count("batch_size", batch_size, 1)
        self._seed = require_count("seed", seed, 0)
        self._is_in_script, self._needs = needs is None, needs or Needs()
        self._is_training = selection.split == Split.TRAIN
        self._seeds = Seeds(runtime, selection, shuffle, self._seed)
        queries = seen.training_queries()
        degrees = Degrees(runtime).in_and_out(queries) if self._needs.degree_tables else ()
        self._assembler = Assembler(runtime, self._needs, degrees)
        self._hops = [replace(query, details=self._assembler.wants_details) for query in queries]
        self._position = self._seeds.epoch_start(0, 0)
        self._pass: object | None = None  # stands for the pass that is under way
        self._cost = BatchCost()

    @property
    def epoch(self) -> int:
        """How many epochs are finished, which is where a restored loop goes on."""
        return self._position.epoch

    def __len__(self) -> int:
        """Steps in a whole epoch."""
        return -(-len(self._seeds) // (self._batch_size * self._runtime.ranks.size))

    def __iter__(self) -> Iterator[B]:
        if self._pass:  # its iterator is still held somewhere
            self._end_epoch()
        self._pass = this_pass = object()
        steps = self._seeds.steps(self._position, self._batch_size)
        made = run_ahead(self._prepare, steps, self._runtime.loader_threads)
        while True:
            with self._cost.timing("wait"):
                share, in_flight = next(made, (None, None))
            if share is None or in_flight is None:
                break
            self._cost.add(share.cost)
            self._position, self._pass = share.step.after, this_pass
            if self._is_training:
                self._seed_torch()
            try:
                yield in_flight.claim()
            except GeneratorExit:  # the loop was left, as by `break`
                if self._pass is not this_pass:  # a later pass or a restore has taken over
                    return
                break
            del in_flight  # or its buffers would be held while the next batch is awaited
        self._end_epoch()

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        return {"epoch": position.epoch, "step": position.step, "taken": list(position.taken), **self._identity()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass yields what was left of the saved epoch, on any number of ranks."""
        for name, value in self._identity().items():
            if state[name] != value:
                raise InputError(
                    f"The saved loader has {name} {state[name]}, and this one has {value}. Make them agree."
                )
        self._position = Position(state["epoch"], state["step"], tuple(state["taken"]))
        self._end_pass()

    @abstractmethod
    def _make(self, share: Share) -> B:
        """Sample and fetch. Runs in a loader thread."""

    def _identity(self) -> dict[str, Any]:
        shuffle = "global" if self._seeds.is_global else "local"
        return {"seed": self._seed, "shuffle": shuffle, "size": len(self._seeds)}

    def _end_epoch(self) -> None:
        self._position = self._seeds.epoch_start(self._position.epoch + 1, self._position.step)
        self._end_pass()

    def _end_pass(self) -> None:
        TORCH_SEEDS.end_pass(id(self), self._runtime.device)
        self._pass = None

    def _warm_up(self) -> None:
        if self._is_training:
            warm_up(self._runtime, self._seeds, self._batch_size, self._hops)

    def _queries(self, step: Step) -> list[Query]:
        states = (stream(Purpose.SAMPLE, self._seed, step.after.step, hop) for hop in range(len(self._hops)))
        return [replace(query, state=state) for query, state in zip(self._hops, states, strict=True)]

    def _prepare(self, step: Step) -> tuple[Share, InFlight[B]]:
        ranks, cost = self._runtime.ranks, BatchCost()
        with cost.timing("sample"):
            rows = self._seeds.rows(step.after.epoch, step.shares[ranks.rank])
            least = self._needs.least_seeds if len(rows) else _PLACEHOLDER_SEEDS
            if len(rows) < least:
                spare = self._seeds.leading(step.after.epoch, least)
                rows = np.concatenate([rows, spare[~np.isin(spare[:, KEY], rows[:, KEY])]])[:least]
        share = Share(step, rows, step.size(ranks.rank), ranks.size / step.size(), cost)
        with self._assembler.mover.side_stream():
            return share, self._assembler.mover.finish(self._make(share))

    def _seed_torch(self) -> None:
        """Dropout then depends on the seeds, the step and the rank alone, so it repeats after a resume."""
        counters = self._seed, self._position.step, self._runtime.ranks.rank
        if self._is_in_script:
            TORCH_SEEDS.seed_step(id(self), self._runtime.device, *counters)
        else:
            set_seed(stream(Purpose.TORCH, *counters), self._runtime.device)
