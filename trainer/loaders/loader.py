"""What all loaders share: the epoch's steps, the threads that run ahead, and exact resume."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar, cast

from graphshard.errors import InputError
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders.batch import Batch, prepare_dgl_blocks
from graphshard.trainer.loaders.early_exit import is_left_by_exception
from graphshard.trainer.loaders.mini_batch import MiniBatch, Pipeline
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.overlap import Overlap
from graphshard.trainer.runtime.prefetch import Once, run_ahead
from graphshard.trainer.runtime.torch_seeds import TORCH_SEEDS
from graphshard.trainer.sampling.seed_order import Position, SeedOrder, Step

B = TypeVar("B", bound=Batch)
OnStep = Callable[[Step, BatchCost], None]
_Sample = Once[InFlight[MiniBatch]]
_PLACEHOLDER_SEEDS = 2  # batch norm refuses one


@dataclass(frozen=True)
class _Work:
    """What a loader thread needs to make one step's batch."""

    step: Step
    samples: list[_Sample]  # the step's own, and then those of the later steps that the cache is to know of by then
    previous_fetched: threading.Event
    fetched: threading.Event


class Loader(Generic[B]):
    """Each pass is an epoch. All ranks take the same number of steps, and every seed is used once."""

    def __init__(
        self,
        order: SeedOrder,
        pipeline: Pipeline,
        features: FeatureStack,
        batch_size: int,
        least_seeds: int = 1,
        on_step: OnStep | None = None,
    ) -> None:
        """A batch is padded to `least_seeds`. `on_step` is called before each batch is handed out."""
        self._order = order
        self._pipeline = pipeline
        self._features = features
        self._placement = features.placement
        self._batch_size = batch_size
        self._least_seeds = least_seeds
        self._on_step = on_step
        self._overlap = Overlap(features.placement, features.device)
        self._dgl_forms: set[bool] = set()  # those in which the loop has taken a batch's DGL blocks
        self._position = order.epoch_start(0, 0)
        self._pass: object | None = None  # identifies the pass that is under way
        self._samples_ahead: dict[Position, _Sample] = {}  # of the next steps, even of the next epoch

    @property
    def epoch(self) -> int:
        """The number of finished epochs. A restored loop goes on from here."""
        return self._position.epoch

    def __len__(self) -> int:
        """The number of steps in a whole epoch."""
        return self._order.step_count(self._batch_size)

    def __iter__(self) -> Iterator[B]:
        """Yield the batches that are left in the epoch. `break` ends the epoch, and an exception only pauses it."""
        if self._pass:  # its iterator is still held somewhere
            self._end_pass_at(self._next_epoch())
        this_pass = object()
        self._pass = this_pass
        ends_epoch = False
        try:
            batches = run_ahead(self._make_batch, self._work_left(), self._features.threads, self._overlap)
            for step, cost, in_flight in batches:
                self._position = step.after
                self._pass = this_pass
                if self._on_step:
                    self._on_step(step, cost)
                yield in_flight.claim()
                del in_flight  # or its buffers would be held while the next batch is awaited
            ends_epoch = True
        except GeneratorExit:
            ends_epoch = not is_left_by_exception(inspect.currentframe())
        finally:
            if self._pass is this_pass:  # else a later pass or a restore has taken over
                self._end_pass_at(self._next_epoch() if ends_epoch else self._position)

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
        self._end_pass_at(Position(state["epoch"], state["step"], tuple(state["taken"])))

    def _identity(self) -> dict[str, Any]:
        """What must be equal for a saved position to mean the same."""
        return {"seed": self._order.seed, "shuffle": self._order.shuffle, "size": len(self._order)}

    def _next_epoch(self) -> Position:
        return self._order.epoch_start(self._position.epoch + 1, self._position.step)

    def _end_pass_at(self, position: Position) -> None:
        TORCH_SEEDS.end_pass(id(self), self._features.device)
        self._position = position
        self._pass = None

    def _seed_torch(self, step: Step, _: BatchCost) -> None:
        """An `on_step` for a user's training loop, so that its dropout repeats after a resume."""
        counters = (self._order.seed, step.after.step, self._placement.rank)
        TORCH_SEEDS.seed_step(id(self), self._features.device, *counters)

    def _work_left(self) -> Iterator[_Work]:
        """Yield the work of each step that is left in the epoch."""
        onward = self._order.steps_onward(self._position, self._batch_size)
        window = deque(islice(onward, self._pipeline.steps_ahead))
        previous_fetched = threading.Event()
        previous_fetched.set()
        for step in self._order.steps(self._position, self._batch_size):
            window.append(next(onward))
            self._samples_ahead = {coming.after: self._sample_of(coming) for coming in window}
            window.popleft()
            fetched = threading.Event()
            samples = [self._samples_ahead.pop(step.after), *self._samples_ahead.values()]
            yield _Work(step, samples, previous_fetched, fetched)
            previous_fetched = fetched

    def _sample_of(self, step: Step) -> _Sample:
        """The step's sample, which the first thread to ask for it draws."""
        return self._samples_ahead.get(step.after) or Once(partial(self._sample, step))

    def _sample(self, step: Step) -> InFlight[MiniBatch]:
        """Start a `MiniBatch` with this rank's seeds, and run the stages that sample."""
        epoch = step.after.epoch
        size = step.size(self._placement.rank)
        cost = BatchCost()
        with cost.timing("sample"):
            seeds = self._order.seeds(epoch, step.runs[self._placement.rank])
            seeds = self._order.padded(seeds, epoch, self._least_seeds if size else _PLACEHOLDER_SEEDS)
        scale = self._placement.world_size / step.size()
        random_key = (self._order.seed, step.after.step)
        return self._pipeline.sample(MiniBatch(seeds, seeds.nodes, size, scale, random_key, step, cost))

    def _make_batch(self, work: _Work) -> tuple[Step, BatchCost, InFlight[B]]:
        """Draw the samples that are not yet drawn, and run the stages that fetch for the step's own."""
        try:
            for later in reversed(work.samples[1:]):  # other threads are already at the nearer ones
                later.result()
            sampled = work.samples[0].result()
            work.samples.clear()
            if self._features.device.type == "cpu":  # a later step must not take the buffer that this one needs
                work.previous_fetched.wait(self._placement.patience)
            self._pipeline.mover.keeps_spare = self._overlap.is_on
            done = self._pipeline.fetch(sampled)
            self._overlap.batch_bytes = sum(rows.nbytes for rows in done.value.batch.features.values())
            prepare_dgl_blocks(done.value.batch, self._dgl_forms, self._overlap.has_core_for_loader)
            return work.step, done.value.cost, InFlight(cast(B, done.value.batch), done.copied)
        finally:
            work.fetched.set()


def warm_up(loader: Loader[Any]) -> None:
    """Make the next batch and drop it, so that compiling its kernels, here and on the servers, is not timed."""
    for work in islice(loader._work_left(), 1):  # noqa: SLF001
        work.samples[0].result()  # before the later steps' samples, which are kept with their costs
        loader._make_batch(work)  # noqa: SLF001
