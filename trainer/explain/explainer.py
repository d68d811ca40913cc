"""`Explainer`: from the user's queries to a table of reasons."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from graphshard.errors import InputError
from graphshard.server.kernels.sampling import UNTIMED
from graphshard.server.tables import edge_draw_key_table
from graphshard.trainer.config.settings import ExplainConfig
from graphshard.trainer.explain.citations import Citations
from graphshard.trainer.explain.columns import EDGE_KINDS, Kind, Names, Source, seed_table
from graphshard.trainer.explain.examples import training_examples
from graphshard.trainer.explain.gradients import Attribution, IntegratedGradients
from graphshard.trainer.explain.inputs import Input, InputBatch, OpenModel
from graphshard.trainer.explain.outputs import Output, make_output
from graphshard.trainer.explain.ranking import Cells, gather_families, largest_reasons
from graphshard.trainer.explain.samples import BoundedSampler, Sample
from graphshard.trainer.explain.values import TEXT
from graphshard.trainer.inference.probe import differ
from graphshard.trainer.run.run_labels import RunLabels
from graphshard.trainer.sampling.neighbourhood import distinct
from graphshard.trainer.sampling.seed_batch import SeedBatch
from graphshard.trainer.targets.queries import Queries
from graphshard.trainer.targets.times import given_times
from graphshard.trainer.tasks.task import Task

MOST_VALUES = 1 << 24  # the budget of a seed that is examined alone. A batch of several has an eighth of it.
_EXAMPLES = 256
_FIRST_SEEDS = 64  # in a batch
_MOST_SEEDS = 512
_WINDOW = 2048  # seeds whose reasons make one table
_STEPS = (16, 64, 256)  # a seed whose contributions do not add up gets the next number
_TOLERANCE = 0.02  # of its whole change or its largest contribution
_LAST_TOLERANCE = 0.1  # beyond it, the fault is not in the number of steps
_TRIAL_SEEDS = 8
_ROUNDING = 1e-4


class Explainer:
    """Making it is a collective, and so is `explain`. Use it in eval mode, with gradients off.

    Attributes:
        inexact: How many of this rank's predictions in the last call have contributions that do not add up.
    """

    def __init__(self, task: Task, listed: RunLabels | None) -> None:
        """`listed` are the labels of a run with --labels."""
        surroundings = task.inference.surroundings()
        self.inexact = 0
        self._task = task
        self._names = Names(task.plan, task.client.manifest)
        self._sampler = BoundedSampler(task, surroundings.boundary)
        self._model = OpenModel(task, surroundings)
        examples = training_examples(task, listed, _EXAMPLES)
        if not len(examples):
            raise InputError("This graph has nothing of the target's type to compare with. Check --graph.")
        reference = self._model.fetch(self._sampler.largest(examples, MOST_VALUES))
        self._method = IntegratedGradients(task, self._model, self._names, reference)
        self._typical_links = torch.tensor([self._links(examples).mean()])
        self._citations = Citations(task, self._names, self._typical)
        self._most_seeds = 1 if surroundings.fixed_batches or self._mixes_seeds(examples) else _MOST_SEEDS

    def explain(self, request: ExplainConfig, asked: pa.Table) -> Iterator[pa.Table]:
        """Yield the reasons for this rank's share of the queries, in their order."""
        task = self._task
        output = make_output(task, request.label)
        queries = Queries(asked, request.queries, task.client, task.alignment, task.ranks)
        own_rows = queries.own_rows()
        seeds = task.target.seeds_at(task.target.query_nodes(queries), given_times(asked))[own_rows]
        edge_types = queries.types[own_rows] if task.plan.seeds_are_edges else seeds.types
        choices, predicted = self._predictions(seeds, edge_types, output)
        self.inexact = 0
        for first in range(0, task.ranks.largest(len(seeds)), _WINDOW):
            window = np.arange(first, min(first + _WINDOW, len(seeds)))
            tables = list(self._reasons(seeds, window, output, choices, predicted, request.reasons))
            if tables:
                table = pa.concat_tables(tables).sort_by([("seed", "ascending"), ("rank", "ascending")])
                columns = {name: table[name] for name in table.column_names if name != "seed"}
                yield queries.answered(own_rows[table["seed"].to_numpy()], columns)

    def meaning(self, request: ExplainConfig) -> str:
        """A sentence on what the signs refer to."""
        return f"A positive contribution raises {make_output(self._task, request.label).description}."

    def remark(self) -> str | None:
        """A collective, after `explain`: a warning, if some contributions do not add up."""
        count = int(self._task.ranks.sum(np.array([self.inexact]))[0])
        if not count:
            return None
        return (
            f"For {count:,} prediction(s), the contributions miss the model's change by over {_LAST_TOLERANCE:.0%}. "
            "The model has jumps or inputs without a gradient, whose effect no reason shows."
        )

    def _typical(self, source: Source) -> Tensor | None:
        return self._typical_links if source.kind is Kind.LINKS else self._method.typical(source)

    def _links(self, seeds: SeedBatch) -> np.ndarray:
        """How many edges each seed's own nodes have that the model may see. NaN for a model without hops."""
        queries = self._task.target.evaluation_queries
        if not queries:
            return np.full(len(seeds), np.nan)
        times = UNTIMED if seeds.times is None else np.repeat(seeds.times, seeds.nodes.shape[1])
        return self._task.client.degrees(seeds.nodes.ravel(), queries[0], times).reshape(seeds.nodes.shape).sum(1)

    def _predictions(self, seeds: SeedBatch, edge_types: np.ndarray, output: Output) -> tuple[np.ndarray, np.ndarray]:
        """Each seed's choice and its value, by the very inference that `predict` runs."""
        choices = np.empty(len(seeds), np.int64)
        values = np.empty(len(seeds))
        for span, rows in self._task.inference.outputs(seeds, output.width):
            choices[span] = output.choices(rows, edge_types[span])
            values[span] = output.values(rows, choices[span]).cpu().numpy()
        return choices, values

    def _reasons(
        self, seeds: SeedBatch, left: np.ndarray, output: Output, choices: np.ndarray, predicted: np.ndarray, top: int
    ) -> Iterator[pa.Table]:
        """Yield the reasons for the seeds at the positions `left`, in any order. Column `seed` has those positions."""
        for steps in _STEPS:
            again = [left[:0]]
            for span, batch in self._batches(seeds[left]):
                positions = left[span]
                found = self._method.attribute(batch, output, choices[positions], steps)
                is_done = _adds_up(batch, found, _TOLERANCE)
                if steps == _STEPS[-1]:
                    self.inexact += int(np.count_nonzero(~_adds_up(batch, found, _LAST_TOLERANCE)))
                    is_done[:] = True
                again.append(positions[~is_done])
                if is_done.any():
                    names = pa.array(output.names, TEXT).take(choices[positions])
                    table = self._table(batch, found, positions, names, predicted[positions], top)
                    yield table.filter(np.isin(table["seed"].to_numpy(), positions[is_done]))
            left = np.concatenate(again)

    def _batches(self, seeds: SeedBatch) -> Iterator[tuple[slice, InputBatch]]:
        """A collective: yield the seeds in order. One whose neighbourhood is large comes alone."""
        done = 0
        most = _FIRST_SEEDS
        while self._task.ranks.largest(done < len(seeds)):
            if done == len(seeds):
                self._model.fetch_nothing()
                continue
            sample = self._sample_of_first(seeds[done : done + min(most, self._most_seeds)])
            size = len(sample.seeds)
            yield slice(done, done + size), self._model.fetch(sample)
            done += size
            most = 4 * size

    def _sample_of_first(self, seeds: SeedBatch) -> Sample:
        """The sample of some leading seeds. Each gets the same one in any company."""
        while len(seeds) > 1:
            sample = self._sampler.whole(seeds, MOST_VALUES // 8)
            if sample:
                return sample
            seeds = seeds[: len(seeds) // 2]
        return self._sampler.largest(seeds, MOST_VALUES)

    def _mixes_seeds(self, examples: SeedBatch) -> bool:
        """A collective: whether a trial shows that a seed's outputs depend on the others of its batch."""
        if self._task.encoder.is_built_in:
            return False
        width = make_output(self._task).width
        outputs = []
        for count in (_TRIAL_SEEDS // 2, _TRIAL_SEEDS):
            batch = self._model.fetch(self._sampler.smallest(examples[:count]))
            outputs.append(self._model.outputs(batch, [each.values for each in batch.inputs], width))
        alone, in_company = outputs
        return differ(in_company[: len(alone)], alone)

    def _table(
        self,
        batch: InputBatch,
        found: Attribution,
        positions: np.ndarray,
        names: pa.Array,
        predicted: np.ndarray,
        top: int,
    ) -> pa.Table:
        by_source = defaultdict(list)
        for each, cells in zip(batch.inputs, found.cells, strict=True):
            if len(cells):
                by_source[each.source].append((each, cells))
        sources = [
            self._of_whole_seeds(Kind.LINKS, found.start - found.baseline, self._links(batch.seeds), found),
            self._of_whole_seeds(Kind.UNEXAMINED, predicted - found.end, predicted, found),
            *(self._merged(source, pieces) for source, pieces in by_source.items()),
        ]
        reasons = largest_reasons(sources, len(positions), top)
        cited = self._citations.of(reasons, sources)
        return pa.table(
            {
                "seed": positions[reasons.seeds],
                "rank": reasons.ranks,
                **{name: cited[name] for name in ("table", "column", "row")},
                "contribution": reasons.contributions,
                "value": cited["value"],
                "typical": cited["typical"],
                "rows": reasons.counts,
                "output": names.take(reasons.seeds),
                "baseline": found.baseline[reasons.seeds],
                "predicted": predicted[reasons.seeds],
            }
        )

    def _of_whole_seeds(self, kind: Kind, change: np.ndarray, values: np.ndarray, found: Attribution) -> Cells:
        """A change of each seed's output that no single input makes."""
        change[abs(change) <= _ROUNDING * _scale(found)] = 0
        seeds = np.arange(len(change))
        return Cells(Source(kind, seed_table(self._task.plan)), seeds, seeds, values[:, None], change[:, None])

    def _merged(self, source: Source, pieces: list[tuple[Input, Tensor]]) -> Cells:
        """Add up the copies of each row: from both ends of a pair, from each hop, and an edge's two directions."""
        seeds = np.concatenate([each.seeds for each, _ in pieces])
        rows = np.concatenate([each.rows for each, _ in pieces])
        keys = rows
        if source.kind in EDGE_KINDS:
            client = self._task.client
            keys = client.fetch(edge_draw_key_table(client.manifest), np.ascontiguousarray(rows[:, 0]))
        # Rows stay in the order in which they were reached, so that the cut breaks no tie.
        by_seed = np.argsort(seeds, kind="stable")
        codes = keys.astype(np.int64) * (seeds.max() + 1) + seeds
        _, merged_row = distinct(codes[by_seed], int(codes.max()) + 1)
        first = by_seed[np.unique(merged_row, return_index=True)[1]]

        cells = torch.cat([cells for _, cells in pieces])[by_seed]
        sums = cells.new_zeros((len(first), cells.shape[1])).index_add_(0, torch.from_numpy(merged_row), cells)
        gather_families(sums.numpy(), self._names.families(source))
        values = torch.cat([each.values for each, _ in pieces]).cpu().numpy()
        return Cells(source, seeds[first], rows[first], values[first], sums.numpy())


def _scale(found: Attribution) -> np.ndarray:
    """For each seed, a size beside which a difference may be mere rounding."""
    return abs(found.end - found.start) + abs(found.start - found.baseline)


def _adds_up(batch: InputBatch, found: Attribution, tolerance: float) -> np.ndarray:
    """For each seed, whether the integral is close enough."""
    change = found.end - found.start
    total = np.zeros(len(change))
    largest = abs(change)
    for each, cells in zip(batch.inputs, found.cells, strict=True):
        np.add.at(total, each.seeds, cells.sum(1, dtype=torch.float64).numpy())
        np.maximum.at(largest, each.seeds, cells.abs().amax(1).numpy())
    return abs(total - change) <= tolerance * largest + _ROUNDING * _scale(found)
