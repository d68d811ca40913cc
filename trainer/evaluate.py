"""A trainer's part of `graphshard evaluate`: the metrics of a trained model as it is, on the job's graph and labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Labels, Split
from graphshard.trainer.components import Components
from graphshard.trainer.config.plan import RunPlan, metric_name
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.predict import trained_task
from graphshard.trainer.run.events import Metrics, Result
from graphshard.trainer.run.run_labels import RunLabels
from graphshard.trainer.run.store import METRICS_FILE, as_json
from graphshard.trainer.targets.listed import ListedTarget, find_listed_nodes
from graphshard.trainer.targets.times import listed_times
from graphshard.trainer.tasks.labels import LabelTask
from graphshard.trainer.tasks.task import Task


def evaluate(components: Components, config: TrainConfig, epoch: int, has_label_file: bool) -> None:
    """A collective: write the content of a metrics.json in the job's temporary run folder.

    The model is that of `predict`, with its weights of this `epoch`. Nothing of it is fitted again.
    """
    task = trained_task(components, config)
    listed = _take_label_file(components, task) if has_label_file else None
    labels = listed.labels if listed else RunPlan(config, components.manifest).labels
    if not (task.target.size(Split.VAL) or task.target.size(Split.TEST)):
        raise InputError("Nothing of the model's target is in the val or the test split, so there is nothing to score.")
    components.tell(f"Scoring {' and '.join(_describe_splits(task, listed))}.")
    if isinstance(task, LabelTask):
        assert labels
        result = _score_labels(components, task, labels, epoch)
    else:
        result = _score_links(components, task, epoch)
    components.client.local.require_not_overwritten()
    if components.ranks.rank == 0:
        components.supervisor.run.write(METRICS_FILE, as_json(result.model_dump(exclude_none=True)))
    components.ranks.barrier()  # so that any rank can then read the result


def _take_label_file(components: Components, task: Task) -> RunLabels:
    """Make the launcher's labels the seeds of `task`, and return them."""
    listed = RunLabels.read(components.supervisor.exchange)
    nodes = find_listed_nodes(components.features, components.ranks, listed)
    times = listed_times(components.client, listed, nodes, stops_at_end=task.config.history)
    task.target = ListedTarget(components.features, task.target.seen, times, listed, nodes)
    return listed


def _describe_splits(task: Task, listed: RunLabels | None) -> Iterator[str]:
    """The size of each held-out split that has seeds, and when it begins if it is of a period."""
    clock = task.client.manifest.clock
    for split in (Split.VAL, Split.TEST):
        size = task.target.size(split)
        if not size:
            continue
        start = None
        if listed and listed.labels.timed:
            start = int(listed.ticks[listed.columns["split"].to_numpy() == split].min())
        elif clock and not listed:
            start = clock.val_from if split == Split.VAL else clock.test_from
        when = f" from {clock.format(start)} on" if clock and start is not None else ""
        yield f"{size:,} {split.name.lower()} seeds{when}"


def _score_links(components: Components, task: Task, epoch: int) -> Result:
    on_this_graph = RunPlan(task.config, components.manifest)  # its size decides whether the candidates are a sample

    @torch.no_grad()
    def measure(split: Split) -> Metrics:
        metrics = task.evaluate(split) if task.target.size(split) else {}
        return {metric_name(name, on_this_graph): value for name, value in metrics.items()}

    return Result(val=measure(Split.VAL), test=measure(Split.TEST), epoch=epoch, ranked_against=task.ranked_against())


def _score_labels(components: Components, task: LabelTask, labels: Labels, epoch: int) -> Result:
    classes = _Classes.of(labels, task.objective.labels)
    if classes.unknown:
        listed = ", ".join(map(repr, classes.unknown[:5]))
        components.tell(
            f"The model never learned {len(classes.unknown):,} of these classes, so their labels are in no score: "
            f"{listed}. To teach it them, use `train --init-from`."
        )
    has_training_labels = classes.are_the_models and task.target.size(Split.TRAIN) > 0
    if has_training_labels:
        task.weigh_classes()

    @torch.no_grad()
    def measure(split: Split) -> Metrics:
        if not task.target.size(split):
            return {}
        results = (classes.as_learned(outputs, y) for outputs, y in task.results(split))
        return task.objective.measure(results, task.ranks)

    val = measure(Split.VAL)
    test = measure(Split.TEST)
    return Result(val=val, test=test, epoch=epoch, baseline=task.baseline() if has_training_labels else None)


@dataclass(frozen=True)
class _Classes:
    """Matches the classes of some labels, by name, to those that the model has learned."""

    given: Labels
    learned: Labels
    numbers: np.ndarray  # for each given class: the model's number for it, or -1

    @classmethod
    def of(cls, given: Labels, learned: Labels) -> "_Classes":
        number_of = {str(name): number for number, name in enumerate(learned.names)}
        return cls(given, learned, np.array([number_of.get(str(name), -1) for name in given.names]))

    @property
    def unknown(self) -> list[int | str]:
        return [self.given.names[index] for index in np.flatnonzero(self.numbers < 0)]

    @property
    def are_the_models(self) -> bool:
        return np.array_equal(self.numbers, np.arange(len(self.learned.names)))

    def as_learned(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """A batch with its labels in the model's numbers, and without those of unknown classes."""
        if self.are_the_models:
            return outputs, y
        numbers = torch.tensor(self.numbers, device=y.device)
        if self.given.kind == "class":
            is_known = numbers[y] >= 0
            return outputs[is_known], numbers[y][is_known]
        marks = y.new_zeros(outputs.shape)
        marks[:, numbers[numbers >= 0]] = y[:, numbers >= 0]
        return outputs, marks
