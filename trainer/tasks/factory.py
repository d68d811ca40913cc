"""Makes the `Task` of a run."""

from typing import TYPE_CHECKING

from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.targets.factory import earlier_labels, make_listed_target, make_target
from graphshard.trainer.tasks.labels import LabelTask
from graphshard.trainer.tasks.link import LinkTask
from graphshard.trainer.tasks.task import Task

if TYPE_CHECKING:
    from graphshard.trainer.run.run_labels import RunLabels


def make_task(
    plan: RunPlan,
    features: FeatureStack,
    scratch: Scratch,
    listed: "RunLabels | None" = None,
    earlier: "RunLabels | None" = None,
    maps_embeddings: bool = False,
) -> Task:
    """A collective: a task with a fresh model.

    To train on the labels of --labels, give them as `listed`. To predict with --label-window, give them as `earlier`.
    """
    alignment = align(plan.graph, features.client.manifest, plan.config)
    if listed:
        target = make_listed_target(plan, features, scratch.ranks, listed)
    else:
        history = earlier_labels(plan, features, alignment, scratch.ranks, earlier) if earlier else None
        target = make_target(plan, features, alignment, history)
    task_class = LabelTask if plan.labels else LinkTask
    return task_class(plan, target, alignment, features, scratch, maps_embeddings)
