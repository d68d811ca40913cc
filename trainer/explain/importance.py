"""How much each table and column moves a model's outputs, for the run's report."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from graphshard.errors import ClusterError
from graphshard.trainer.explain.columns import Kind, Names, Source, seed_table
from graphshard.trainer.explain.examples import training_examples
from graphshard.trainer.explain.gradients import IntegratedGradients
from graphshard.trainer.explain.inputs import InputBatch, OpenModel
from graphshard.trainer.explain.outputs import make_output
from graphshard.trainer.explain.samples import BoundedSampler
from graphshard.trainer.inference.chunks import Surroundings
from graphshard.trainer.run.store import IMPORTANCE_FILE, FileStore, as_json
from graphshard.trainer.tasks.task import Task

_VALUES_PER_SEED = 1 << 14  # in the budget of the one batch
_LEAST_VALUES = 1 << 20
_LEAST_SEEDS = 16
_MOST_SEEDS = 256
_LEAST_STEPS = 2
_MOST_STEPS = 8
_TRAINED_PER_STEP = 1000  # a model that has hardly been trained is nearly linear, and needs few steps
_TRAINED_PER_EXAMINED = 20  # seeds that training took, for each seed and step of the integral
_MOST_COLUMNS = 2000


def write_importance(task: Task, labels: FileStore, run: FileStore, seeds_trained: int) -> None:
    """A collective: write importance.json in `run`. If the model cannot be explained, the file says why.

    Args:
        task: With the weights to examine. A model of small graphs gets no file.
        labels: Holds the labels of --labels, if the run has any.
        run: The run folder.
        seeds_trained: Over all epochs. The work is a small share of that, and has a limit.
    """
    if task.config.task == "graph":
        return
    steps = int(np.clip(seeds_trained // _TRAINED_PER_STEP, _LEAST_STEPS, _MOST_STEPS))
    seeds = int(np.clip(seeds_trained // (_TRAINED_PER_EXAMINED * steps), _LEAST_SEEDS, _MOST_SEEDS))
    task.network.eval()
    try:
        with torch.no_grad():
            # Every rank fetches the same batch, and the model runs after the last collective. So a failure leaves no
            # rank waiting for another.
            model, batch = _examples(task, labels, seeds)
            if task.ranks.rank:
                return
            content = as_json(_importance(task, model, batch, steps))
    except ClusterError:
        raise
    except Exception as error:  # a user's model may raise anything, and the training is finished all the same
        content = as_json({"problem": str(error) or type(error).__name__})
    if task.ranks.rank == 0:
        run.write(IMPORTANCE_FILE, content)


def _examples(task: Task, labels: FileStore, most: int) -> tuple[OpenModel, InputBatch]:
    listed = None
    if task.config.labels:
        from graphshard.trainer.run.run_labels import RunLabels  # loads pyarrow, which other training does without

        listed = RunLabels.read(labels)
    model = OpenModel(task, Surroundings())
    budget = max(most * _VALUES_PER_SEED, _LEAST_VALUES)
    sample = BoundedSampler(task).largest(training_examples(task, listed, most), budget)
    return model, model.fetch(sample)


def _importance(task: Task, model: OpenModel, batch: InputBatch, steps: int) -> dict[str, Any]:
    """A column's importance is the mean size of its contribution to a seed, through all rows and figures together."""
    names = Names(task.plan, task.client.manifest)
    output = make_output(task)
    found = IntegratedGradients(task, model, names, batch).attribute(batch, output, None, steps)

    (links,) = names.columns(Source(Kind.LINKS, seed_table(task.plan)))
    by_column: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(len(batch.seeds)))
    by_column[links.table, links.name] += found.start - found.baseline
    for each, cells in zip(batch.inputs, found.cells, strict=True):
        by_seed = cells.new_zeros((len(batch.seeds), cells.shape[1])).index_add_(0, torch.from_numpy(each.seeds), cells)
        for column, contributions in zip(names.columns(each.source), by_seed.numpy().T, strict=True):
            by_column[column.origin or (column.table, column.name)] += contributions

    sizes = {name: float(abs(contributions).mean()) for name, contributions in by_column.items()}
    of_tables: dict[str, float] = defaultdict(float)
    for (table, _), size in sizes.items():
        of_tables[table] += size
    total = sum(sizes.values()) or 1
    columns = [{"table": table, "column": name, **_figures(size, total)} for (table, name), size in sizes.items()]
    tables = [{"table": table, **_figures(size, total)} for table, size in of_tables.items()]
    return {
        "output": output.description,
        "seeds": len(batch.seeds),
        "tables": _largest_first(tables),
        "columns": _largest_first(columns)[:_MOST_COLUMNS],
    }


def _figures(size: float, total: float) -> dict[str, float]:
    return {"importance": float(f"{size:.4g}"), "share": round(size / total, 4)}


def _largest_first(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without those that have no share to speak of."""
    return sorted((entry for entry in entries if entry["share"]), key=lambda entry: -entry["share"])
