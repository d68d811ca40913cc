"""What the labels' metrics would be without the graph: a linear model on each seed's own columns."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from graphshard.common.compiled.hashing import Purpose, mix_each, stream
from graphshard.partition.store.layout import layout_of
from graphshard.partition.store.manifest import Features, Split
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.features.columns.codes import ColumnEmbeddings
from graphshard.trainer.loaders.assembler import Assembler, Needs
from graphshard.trainer.objectives.base import Objective
from graphshard.trainer.run.events import Baseline, Metrics
from graphshard.trainer.run.timing import BatchCost
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.tasks.task import Task

# The work is bounded: it is fitted on a sample of the seeds.
_MOST_SEEDS = 20_000
_LEAST_SEEDS = 2000
_MOST_CELLS = 1 << 24  # of the inputs or the outputs in memory
_MOST_PRODUCTS = 1 << 28  # in one pass over the sample
_MOST_CODES = 20_000  # over all columns
_GRAPHS_AT_ONCE = 128
_ITERATIONS = 30
_PENALTIES = (1.0, 30.0, 0.03)  # on the squared weights, beside the summed loss. Without validation, the first.

Sample = tuple[list[Tensor], Tensor]  # the stored rows of each end that has features, and the labels


class LinearModel(nn.Module):
    """A linear map of standardised columns. Large categories reach it through embeddings."""

    def __init__(self, features: list[Features], sample: Sample, outputs: int) -> None:
        super().__init__()
        rows, y = sample
        coded_columns = sum(len(layout_of(of_end).coded) for of_end in features)
        most_codes = _MOST_CODES // max(coded_columns, 1)
        embeddings = [ColumnEmbeddings(of_end, most_codes) for of_end in features]
        self.columns = nn.ModuleList(embeddings)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.weight = nn.Parameter(torch.zeros(sum(columns.width for columns in embeddings), outputs))
        with torch.no_grad():
            inputs = self._joined(rows, len(y))
            self._mean = inputs.mean(0)
            # Dividing a rare flag by its own spread would give it the most weight.
            spread = torch.maximum((inputs - self._mean).square().mean(0).sqrt(), inputs.abs().amax(0).clamp(max=1))
            self._spread = spread.masked_fill(spread == 0, 1)
            generator = torch.Generator().manual_seed(0)
            for vectors in self.columns.parameters():
                vectors.normal_(std=0.1, generator=generator)  # with zeros on both sides, neither would get a gradient

    def forward(self, rows: list[Tensor], count: int) -> Tensor:
        weight = self.weight / self._spread[:, None]
        return self._joined(rows, count) @ weight + (self.bias - self._mean @ weight)

    def _joined(self, rows: list[Tensor], count: int) -> Tensor:
        pieces = [columns(of_end) for columns, of_end in zip(self.columns, rows, strict=True)]
        return pieces[0] if len(pieces) == 1 else torch.cat([torch.empty(count, 0), *pieces], 1)

    def fit(self, sample: Sample, objective: Objective, penalty: float) -> None:
        rows, y = sample
        optimizer = torch.optim.LBFGS(
            self.parameters(), max_iter=_ITERATIONS, history_size=8, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            squares = sum(weight.square().sum() for weight in (self.weight, *self.columns.parameters()))
            total = (_losses(objective, self(rows, len(y)), y).sum() + penalty / 2 * squares) / len(y)
            total.backward()
            return total.detach()

        optimizer.step(loss)


def _losses(objective: Objective, outputs: Tensor, y: Tensor) -> Tensor:
    return objective(outputs.double() if y.dtype == torch.float64 else outputs, y)


class OwnColumns:
    """Fits and scores the baseline of a task with labels. `baseline` is a collective."""

    def __init__(self, task: Task, objective: Objective, seeds_of: Callable[[Split], SeedBatch]) -> None:
        """`objective` is like the task's, and is changed. `seeds_of` gives this rank's share of a split."""
        self._task = task
        self._objective = objective
        self._seeds_of = seeds_of
        self._reader = _GraphSums(task) if task.config.task == "graph" else _Ends(task)
        self._features = self._reader.features
        self._width = sum(features.width for features in self._features)
        self._rows_at_once = _MOST_CELLS // max(self._width, len(objective.names)) + 1

    def baseline(self) -> Baseline | None:
        """Its scores on validation and test. None if they are not finite."""
        training = self._sample(Split.TRAIN)
        model = self._best_model(training)
        with torch.no_grad():
            val = self._measure(model, Split.VAL)
            test = self._measure(model, Split.TEST)
        if not all(map(math.isfinite, [*val.values(), *test.values()])):
            return None
        return Baseline(name=self._name(len(training[1])), val=val, test=test)

    def _name(self, seeds: int) -> str:
        if not self._features:
            return "a constant guess"
        name = f"a linear model on {self._reader.name}"
        if seeds < self._task.target.size(Split.TRAIN):
            name += f", fitted on {seeds:,} of the training seeds,"
        return name

    def _best_model(self, training: Sample) -> LinearModel:
        """Rank 0 fits a model for each penalty, and all ranks get the one with the least validation loss."""
        ranks = self._task.ranks
        outputs = len(self._objective.names)
        val_rows, val_y = self._sample(Split.VAL)
        best = LinearModel(self._features, training, outputs)
        least_loss = math.inf
        penalties = _PENALTIES if self._features and len(val_y) else _PENALTIES[:1]
        if ranks.rank == 0:
            for penalty in penalties:
                model = LinearModel(self._features, training, outputs)
                model.fit(training, self._objective, penalty)
                with torch.no_grad():
                    loss = float(_losses(self._objective, model(val_rows, len(val_y)), val_y).sum())
                if loss < least_loss:
                    best = model
                    least_loss = loss
        for weight in best.parameters():
            ranks.copy_from_first(weight.detach())
        return best

    def _sample(self, split: Split) -> Sample:
        """Some of the split's seeds, the same on every rank and any cluster shape."""
        ranks = self._task.ranks
        affordable = _MOST_PRODUCTS // max(self._width * len(self._objective.names), 1)
        most = min(max(affordable, _LEAST_SEEDS), _MOST_SEEDS, self._rows_at_once)
        seeds = self._seeds_of(split)
        draws = mix_each(stream(Purpose.EVALUATION, self._task.config.seed), np.ascontiguousarray(seeds.keys))
        is_drawn = draws * 2.0**-63 <= most / max(self._task.target.size(split), 1)
        rows, y = self._read(seeds[is_drawn])
        order = np.argsort(ranks.concatenate(draws[is_drawn]), kind="stable")
        *rows, y = [torch.from_numpy(ranks.concatenate(values.numpy())[order]) for values in (*rows, y)]
        return rows, y

    def _read(self, seeds: SeedBatch) -> Sample:
        return self._reader.rows(seeds), self._task.target.labels(seeds, self._task.assembler).cpu()

    def _measure(self, model: LinearModel, split: Split) -> Metrics:
        if not self._task.target.size(split):
            return {}
        seeds = self._seeds_of(split)

        def results() -> Iterator[tuple[Tensor, Tensor]]:
            for start in range(0, len(seeds), self._rows_at_once):
                rows, y = self._read(seeds[start : start + self._rows_at_once])
                yield model(rows, len(y)).to(self._task.needs.dtype), y

        return self._objective.measure(results(), self._task.ranks, is_validation=split == Split.VAL)


class _Ends:
    """Reads the stored features of a seed node, or of both ends of a seed edge."""

    def __init__(self, task: Task) -> None:
        self.name = "both ends' columns" if task.plan.seeds_are_edges else "each seed's own columns"
        self.features: list[Features] = []
        self._assembler = Assembler(task.features, Needs(node_codes=True))
        self._types: dict[int, int] = {}  # the node type of each end that has features
        for end, node_type in enumerate(_end_types(task)):
            features = task.client.manifest.node_types[node_type].features
            if features:
                self._types[end] = node_type
                self.features.append(features)

    def rows(self, seeds: SeedBatch) -> list[Tensor]:
        return [_rows_on_host(self._assembler, kind, seeds.nodes[:, end]) for end, kind in self._types.items()]


class _GraphSums:
    """Sums the features of a small graph's nodes, for each node type."""

    name = "the sum of each graph's node columns"

    def __init__(self, task: Task) -> None:
        self._client = task.client
        self._assembler = Assembler(task.features, Needs())
        kinds = task.client.manifest.vertex_types
        widths = [layout_of(kind.features).input_width for kind in kinds if kind.features]
        self.features = [Features(width=width, dtype="float32") for width in widths]

    def rows(self, seeds: SeedBatch) -> list[Tensor]:
        sums = [torch.zeros(len(seeds), features.width) for features in self.features]
        for start in range(0, len(seeds), _GRAPHS_AT_ONCE):
            members = self._client.sample(seeds[start : start + _GRAPHS_AT_ONCE].ids, Query(members=True))
            graphs = start + np.repeat(np.arange(len(members.counts)), members.counts)
            types = self._client.manifest.types_of(members.src)
            for total, kind in zip(sums, self._assembler.stored_features, strict=True):
                rows = _rows_on_host(self._assembler, kind, members.src[types == kind])
                total.index_add_(0, torch.from_numpy(graphs[types == kind]), rows)
        return sums


def _rows_on_host(assembler: Assembler, node_type: int, nodes: np.ndarray) -> Tensor:
    return assembler.rows(assembler.stored_features[node_type], np.ascontiguousarray(nodes), BatchCost()).cpu()


def _end_types(task: Task) -> list[int]:
    """The node type of each of a seed's nodes. Empty if they differ from seed to seed."""
    types = list(task.target.types)
    if not task.plan.seeds_are_edges:
        return types
    ends = np.unique(task.client.manifest.end_types[types], axis=0)
    return list(ends[0].tolist()) if len(ends) == 1 else []
