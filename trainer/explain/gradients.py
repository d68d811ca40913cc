"""Integrated gradients (Sundararajan, Taly and Yan, ICML 2017), from typical rows to a seed's own."""

from collections.abc import Sequence
from dataclasses import dataclass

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
        starts = [self._start(each) for each in batch.inputs]
        changes = [each.values - start for each, start in zip(batch.inputs, starts, strict=True)]
        at_end = self._outputs(batch, [each.values for each in batch.inputs], output)
        if choices is None:
            choices = output.choices(at_end, batch.seeds.types)
        end = output.values(at_end, choices)
        at_start = self._typical_outputs(output) if batch is self._examples else self._outputs(batch, starts, output)
        start = output.values(at_start, choices)

        totals = [torch.zeros_like(change) for change in changes]
        for step in range(steps):
            gradients = self._gradients(batch, output, choices, starts, changes, (step + 0.5) / steps)
            for total, gradient in zip(totals, gradients, strict=True):
                if gradient is not None:
                    total.add_(gradient, alpha=1 / steps)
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
        self,
        batch: InputBatch,
        output: Output,
        choices: np.ndarray,
        starts: Sequence[Tensor],
        changes: Sequence[Tensor],
        share: float,
    ) -> Sequence[Tensor | None]:
        """For each input, its change times the gradient at this share of the way. None if it has no gradient."""
        shares = [torch.full_like(change, share).requires_grad_() for change in changes]
        # cuDNN's recurrent layers have no backward pass in eval mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            values = [torch.addcmul(*terms) for terms in zip(starts, shares, changes, strict=True)]
            try:
                total = output.values(self._model.outputs(batch, values, output.width), choices).sum()
                if not total.requires_grad:
                    return [None] * len(shares)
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
