"""What all loaders share: the epoch's steps, the threads that run ahead, and exact resume."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Generic

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.trainer.config.choices import require_count
from graphshard.trainer.config.settings import Shuffle
from graphshard.trainer.features.mover import InFlight
from graphshard.trainer.loaders.maker import B, BatchMaker, Drawn, Share
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.runtime.prefetch import Once, run_ahead
from graphshard.trainer.runtime.torch_seeds import TORCH_SEEDS
from graphshard.trainer.sampling.seeds import KEY, Position, Seeds, Step

_PLACEHOLDER_SEEDS = 2  # batch norm refuses one


@dataclass(frozen=True)
class _Window(Generic[B]):
    step: Step
    samples: list[Once[Drawn[B]]]  # its own, and then those that the cache is to know of by then
    may_fetch: threading.Event  # the step before's `fetched`
    fetched: threading.Event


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
        self._coming: dict[Position, Once[Drawn[B]]] = {}  # samples of the next steps, even of the next epoch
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
        made = run_ahead(self._prepare, self._windows(), self._features.threads)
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

    def _windows(self) -> Iterator[_Window[B]]:
        """One for each step that is left in the epoch."""
        position, size, fetched = self._position, self._batch_size, threading.Event()
        fetched.set()
        onward = self._seeds.steps_onward(position, size)
        window = deque(islice(onward, self._features.window.steps if self._maker.announces else 0))
        for step in self._seeds.steps(position, size):
            window.append(next(onward))
            known = self._coming
            self._coming = {s.after: known.get(s.after) or Once(partial(self._draw, s)) for s in window}
            del known
            samples = [self._coming.pop(window.popleft().after), *self._coming.values()]
            yield _Window(step, samples, fetched, fetched := threading.Event())

    def _prepare(self, window: _Window[B]) -> tuple[Step, BatchCost, InFlight[B]]:
        try:
            for later in reversed(window.samples[1:]):  # other threads are already at the nearer ones
                later.result()
            drawn = window.samples[0].result()
            window.samples.clear()
            if self._features.device.type == "cpu":  # a later step must not take the buffer that this one needs
                window.may_fetch.wait(self._placement.patience)
            return window.step, drawn.share.cost, self._maker.fetch(drawn)
        finally:
            window.fetched.set()

    def _draw(self, step: Step) -> Drawn[B]:
        rank, epoch, cost = self._placement.rank, step.after.epoch, BatchCost()
        with cost.timing("sample"):
            rows = self._seeds.rows(epoch, step.shares[rank])
            if len(rows) < (least := self._maker.assembler.needs.least_seeds if len(rows) else _PLACEHOLDER_SEEDS):
                spare = self._seeds.leading(epoch, least)
                rows = np.concatenate([rows, spare[~np.isin(spare[:, KEY], rows[:, KEY])]])[:least]
        whole = partial(self._seeds.rows, epoch, [run for runs in step.shares for run in runs])
        key, scale = (self._seed, step.after.step), self._placement.world_size / step.size()
        share = Share(rows, step.size(rank), scale, cost, key, whole if self._seeds.is_global else None)
        return self._maker.draw(share)

    def _seed_torch(self, step: Step, _: BatchCost) -> None:
        if self._maker.selection.split == Split.TRAIN:
            TORCH_SEEDS.seed_step(id(self), self._features.device, self._seed, step.after.step, self._placement.rank)


def rehearse(loader: Loader[Any]) -> None:
    """Make the next batch and drop it, so that compiling its kernels, here and on the servers, is not timed."""
    for window in islice(loader._windows(), 1):  # noqa: SLF001
        window.samples[0].result()  # before the later steps' samples, which are kept with their costs
        loader._prepare(window)  # noqa: SLF001
