"""What all loaders share: the epoch's steps, the threads that run ahead, and exact resume."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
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
from graphshard.trainer.runtime.host_calls import HostCalls
from graphshard.trainer.runtime.overlap import Overlap
from graphshard.trainer.runtime.prefetch import Once, run_ahead
from graphshard.trainer.runtime.rounds import Round, steps_in_a_round
from graphshard.trainer.runtime.torch_seeds import TORCH_SEEDS
from graphshard.trainer.sampling.seed_order import Position, SeedOrder, Step

B = TypeVar("B", bound=Batch)
OnStep = Callable[[Step, BatchCost], None]
_Sample = Once[InFlight[MiniBatch]] | Future[InFlight[MiniBatch]]  # drawn when asked for, or by its round's threads
_PLACEHOLDER_SEEDS = 2  # batch norm refuses one
# Steps with more edges go alone: their calls are large already, and a round of them would hold much memory.
_EDGES_PER_CALLER = 400_000
_MOST_EDGES_IN_A_ROUND = 16_000_000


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
        self._host_calls = HostCalls(self._placement)
        self._round_steps = steps_in_a_round(features.client.other_hosts)
        self._in_rounds: bool | None = None  # until the first step has shown how large one is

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
            self._finish_samples()
            ends_epoch = True
        except GeneratorExit:
            ends_epoch = not is_left_by_exception(inspect.currentframe())
        except Exception:
            self._samples_ahead = {}  # a round that failed would give the next pass its error again
            raise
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
        if self._in_rounds is None:
            self._in_rounds = self._gains_from_rounds()
        steps_ahead = self._round_steps - 1 if self._in_rounds else self._pipeline.steps_ahead
        onward = self._order.steps_onward(self._position, self._batch_size)
        window: deque[tuple[Position, _Sample]] = deque()
        previous_fetched = threading.Event()
        previous_fetched.set()
        for step in self._order.steps(self._position, self._batch_size):
            while len(window) <= steps_ahead:
                window += self._next_samples(onward)
            samples = [window.popleft()[1]]
            self._samples_ahead = dict(window)
            if not self._in_rounds:
                samples += self._samples_ahead.values()
            fetched = threading.Event()
            yield _Work(step, samples, previous_fetched, fetched)
            previous_fetched = fetched

    def _gains_from_rounds(self) -> bool:
        """Whether a step's calls are so small that several steps should share them. Samples the next step to see."""
        step = next(self._order.steps_onward(self._position, self._batch_size), None)
        if step is None or not self._pipeline.may_share_calls:
            return False
        self._samples_ahead = {step.after: Once(partial(self._sample, step))}
        sample = self._samples_ahead[step.after].result().value.sample
        callers = self._features.client.other_hosts * self._placement.trainers_per_host
        edges = sum(len(hop.src) for hop in sample.hops)
        return edges <= _EDGES_PER_CALLER * callers and edges * self._round_steps <= _MOST_EDGES_IN_A_ROUND

    def _next_samples(self, onward: Iterator[Step]) -> list[tuple[Position, _Sample]]:
        """The sample of the next step or, in rounds, those up to its round's end. An earlier pass may have some."""
        steps = [next(onward)]
        while self._in_rounds and steps[-1].after.step % self._round_steps:
            steps.append(next(onward))
        new = [step for step in steps if step.after not in self._samples_ahead]
        samples = self._samples_ahead | {step.after: each for step, each in zip(new, self._start(new), strict=True)}
        return [(step.after, samples[step.after]) for step in steps]

    def _start(self, steps: list[Step]) -> Sequence[_Sample]:
        if not (self._in_rounds and steps):
            return [Once(partial(self._sample, step)) for step in steps]
        number = steps[-1].after.step // self._round_steps
        in_round = Round(number, len(steps), self._host_calls, self._placement.patience)
        return in_round.start([partial(self._sample, step, in_round) for step in steps])

    def _finish_samples(self) -> None:
        """Wait for the samples of the next epoch's first steps, so that no call outlasts a finished pass."""
        for sample in self._samples_ahead.values():
            sample.result()

    def _sample(self, step: Step, in_round: Round | None = None) -> InFlight[MiniBatch]:
        """Start a `MiniBatch` with this rank's seeds, and run the stages that sample."""
        epoch = step.after.epoch
        size = step.size(self._placement.rank)
        cost = BatchCost()
        with cost.timing("sample"):
            seeds = self._order.seeds(epoch, step.runs[self._placement.rank])
            seeds = self._order.padded(seeds, epoch, self._least_seeds if size else _PLACEHOLDER_SEEDS)
        scale = self._placement.world_size / step.size()
        random_key = (self._order.seed, step.after.step)
        sampled = self._pipeline.sample(MiniBatch(seeds, seeds.nodes, size, scale, random_key, step, cost, in_round))
        if in_round:  # its steps waited for each other, so each has timed the whole round, and the rows within that
            seconds = cast(dict[str, float], cost.seconds)
            seconds["sample"] = (seconds["sample"] - seconds["fetch"]) / in_round.size
            seconds["fetch"] /= in_round.size
        return sampled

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
    loader._finish_samples()  # noqa: SLF001
