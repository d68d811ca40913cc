"""Integrated gradients (Sundararajan, Taly and Yan, ICML 2017), from typical rows to a seed's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from graphshard.errors import InputError
from graphshard.trainer.explain.columns import AGE_KINDS, Kind, Names, Source
from graphshard.trainer.explain.inputs import Input, InputBatch, OpenModel
from graphshard.trainer.explain.outputs import Output
from graphshard.trainer.inference.probe import differ
from graphshard.trainer.runtime.device import to_device
from graphshard.trainer.tasks.task import Task

# A link's score jumps as soon as its pair has any past, and no gradient shows a jump. So the path starts just after it.
_HARDLY_ANY = 1e-6
_LEAST_CHANGE = 1e-4  # so that rounding does not place the steps of an output that stays the same


@dataclass(frozen=True)
class Attribution:
    """How each seed's output comes about. `cells` add up to `end - start`, but for the error of the integral.

    Attributes:
        baseline: The mean output for the training examples, if all of their rows were typical.
        start: The output for the seed's neighbourhood, if all of its rows were typical.
        end: The output for that neighbourhood as it is.
        cells: For each of the batch's inputs, a matrix on the host: each row's contribution through each column.
    """

    baseline: np.ndarray
    start: np.ndarray
    end: np.ndarray
    cells: list[Tensor]


class _Path:
    """The straight line from `starts` to a batch's inputs."""

    def __init__(self, batch: InputBatch, starts: list[Tensor]) -> None:
        self.starts = starts
        self.changes = [each.values - start for each, start in zip(batch.inputs, starts, strict=True)]
        self._seeds = [each.seeds for each in batch.inputs]

    def values(self, share: float) -> list[Tensor]:
        """The inputs at this share of the way."""
        return [start.add(change, alpha=share) for start, change in zip(self.starts, self.changes, strict=True)]

    def shares(self, of_seeds: np.ndarray) -> list[Tensor]:
        """For each input, a leaf of its shape that holds each row's seed's share of the way."""
        found = []
        for seeds, change in zip(self._seeds, self.changes, strict=True):
            of_rows = to_device(of_seeds[seeds, None], change.device).to(change.dtype)
            found.append(of_rows.expand_as(change).clone().requires_grad_())
        return found


class IntegratedGradients:
    """A typical row of a table is the mean of those in the neighbourhoods of the `examples`. It runs no collective."""

    def __init__(self, task: Task, model: OpenModel, names: Names, examples: InputBatch) -> None:
        self._task = task
        self._model = model
        self._names = names
        self._examples = examples
        self._means = {(each.source, each.block): each.values.mean(0) for each in examples.inputs if len(each.values)}
        self._example_outputs: Tensor | None = None

    def typical(self, source: Source) -> Tensor | None:
        """The source's typical row, if the examples show one. Of edges, that of the hop nearest to the seeds."""
        found = [mean for (of_source, _), mean in self._means.items() if of_source == source]
        return found[-1] if found and source.kind is not Kind.PAIR_HISTORY else None

    def attribute(self, batch: InputBatch, output: Output, choices: np.ndarray | None, steps: int) -> Attribution:
        """Integrate by the midpoint rule. Without `choices`, the output makes its own."""
        path = _Path(batch, [self._start(each) for each in batch.inputs])
        at_end = self._outputs(batch, [each.values for each in batch.inputs], output)
        if choices is None:
            choices = output.choices(at_end, batch.seeds.types)
        end = output.values(at_end, choices)
        start = output.values(self._outputs(batch, path.starts, output), choices)

        def output_at(values: Sequence[Tensor]) -> Tensor:
            return output.values(self._model.outputs(batch, values, output.width), choices)

        on_the_way = [output_at(path.values(share)) for share in np.linspace(0, 1, steps // 2 + 1)[1:-1].tolist()]
        bounds = _step_bounds(torch.stack([start, *on_the_way, end], 1).cpu().numpy(), steps)
        totals = [torch.zeros_like(each.values) for each in batch.inputs]
        for low, high in pairwise(bounds):
            gradients = self._gradients(path, output_at, low, high)
            for total, gradient in zip(totals, gradients, strict=True):
                if gradient is not None:
                    total.add_(gradient)
            if all(gradient is None for gradient in gradients) and differ(start, end):
                raise self._no_gradient("its outputs have no gradient with respect to its inputs")

        cells = [self._by_column(each, total) for each, total in zip(batch.inputs, totals, strict=True)]
        host_start = start.cpu().numpy()
        return Attribution(self._baseline(batch, output, choices, host_start), host_start, end.cpu().numpy(), cells)

    def _start(self, of: Input) -> Tensor:
        if of.source.kind is Kind.PAIR_HISTORY:
            return of.values * _HARDLY_ANY
        mean = self._means.get((of.source, of.block))
        if mean is not None:
            return mean.expand_as(of.values)
        return of.values if of.source.kind in AGE_KINDS else torch.zeros_like(of.values)

    def _outputs(self, batch: InputBatch, values: Sequence[Tensor], output: Output) -> Tensor:
        copies = [rows.clone(memory_format=torch.contiguous_format) for rows in values]  # a model may overwrite them
        return self._model.outputs(batch, copies, output.width)

    def _gradients(
        self, path: _Path, output_at: Callable[[Sequence[Tensor]], Tensor], low: np.ndarray, high: np.ndarray
    ) -> Sequence[Tensor | None]:
        """Each input's contributions in each seed's step from `low` to `high`. None if it has no gradient."""
        shares = path.shares((low + high) / 2)
        # cuDNN's recurrent layers have no backward pass in eval mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            values = [torch.addcmul(*terms) for terms in zip(path.starts, shares, path.changes, strict=True)]
            try:
                outputs = output_at(values)
                if not outputs.requires_grad:
                    return [None] * len(shares)
                total = (outputs * to_device(high - low, outputs.device)).sum()
                return torch.autograd.grad(total, shares, allow_unused=True)
            except RuntimeError as error:
                if self._task.encoder.is_built_in or isinstance(error, torch.cuda.OutOfMemoryError):
                    raise
                raise self._no_gradient(f"taking its gradient failed ({str(error).splitlines()[0]})") from error

    def _no_gradient(self, problem: str) -> InputError:
        return InputError(
            f"Cannot explain {self._task.config.model}: {problem}. In eval mode, its `forward` must not detach its "
            "inputs or switch gradients off."
        )

    def _by_column(self, of: Input, by_position: Tensor) -> Tensor:
        columns = self._names.column_of_positions(of.source, by_position.shape[1])
        cells = by_position.new_zeros((len(by_position), len(self._names.columns(of.source))))
        return cells.index_add_(1, to_device(columns, cells.device), by_position).cpu()

    def _typical_outputs(self, output: Output) -> Tensor:
        """The encoder's outputs for the examples, if all of their rows were typical."""
        if self._example_outputs is None:
            starts = [self._start(each) for each in self._examples.inputs]
            self._example_outputs = self._outputs(self._examples, starts, output)
        return self._example_outputs

    def _baseline(self, batch: InputBatch, output: Output, choices: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Only examples with the seed's types of nodes count. If there are none, the baseline is the `start`."""
        baseline = start.copy()
        rows = self._typical_outputs(output)
        example_types = self._node_types(self._examples)
        types = self._node_types(batch)
        for choice, first in zip(*np.unique(choices, return_index=True), strict=True):
            is_alike = (example_types == types[first]).all(1)
            if is_alike.any():
                values = output.values(rows, np.full(len(rows), choice)).cpu().numpy()
                baseline[choices == choice] = values[is_alike].mean()
        return baseline

    def _node_types(self, batch: InputBatch) -> np.ndarray:
        nodes = batch.seeds.nodes
        return self._task.client.manifest.types_of(nodes.ravel()).reshape(nodes.shape)


def _step_bounds(outputs: np.ndarray, steps: int) -> np.ndarray:
    """The shares of the way at which each seed's steps meet, as (steps + 1, seeds).

    `outputs` has a row for each seed, at even distances. A trained model's output often changes within a small part of
    the way, so half of the steps go where it does, and half are spread evenly.
    """
    seeds, points = outputs.shape
    changes = abs(np.diff(outputs)) + _LEAST_CHANGE
    density = (changes / changes.sum(1, keepdims=True) + 1 / (points - 1)) / 2
    # Set side by side, all seeds' distributions are one rising function, which one call inverts.
    offsets = np.arange(seeds)[:, None]
    reached = np.pad(density.cumsum(1), ((0, 0), (1, 0))) + 2 * offsets
    wanted = np.linspace(0, 1, steps + 1) + 2 * offsets
    positions = np.linspace(0, 1, points) + 2 * offsets
    return (np.interp(wanted, reached.ravel(), positions.ravel()) - 2 * offsets).T
