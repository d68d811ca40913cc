"""Finds a task by its name."""

from graphshard.trainer.tasks.edge import EdgeTask
from graphshard.trainer.tasks.graph import GraphTask
from graphshard.trainer.tasks.links.task import LinkTask
from graphshard.trainer.tasks.node import NodeTask
from graphshard.trainer.tasks.task import Task

TASKS: dict[str | None, type[Task]] = {"node": NodeTask, "link": LinkTask, "edge": EdgeTask, "graph": GraphTask}
