"""Checks a question against its model, and finds the questions that can be read as one table."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, get_args

from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.launcher.api.scoring.questions import ORIGIN, Question
from graphshard.partition.values.seed_times import unix_unit
from graphshard.trainer.config.choices import choose_node_type
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import DEFAULT_TOP_K, PredictConfig, Unknown

_SCORES = PredictConfig(queries=ORIGIN, top_k=None)
_EMBEDDINGS = PredictConfig(queries=ORIGIN, top_k=None, embeddings=True)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+(Z|[-+][\d:]+)?)?")


@dataclass(frozen=True)
class Request:
    """A question that suits its model.

    Attributes:
        position: Among the questions of its batch.
        wanted: What it asks of the task.
        node_type: For a link or edge model's embeddings, the type of the nodes.
    """

    position: int
    question: Question
    wanted: PredictConfig
    node_type: int | None = None

    @classmethod
    def of(cls, position: int, question: Question, plan: RunPlan) -> "Request":
        """Raises an InputError if the model has no such answer."""
        require_choice(question.unknown)
        if question.time is not None and not plan.is_timed:
            raise InputError("This model was trained without times. Leave `time` out.")
        are_pairs = question.src is not None or question.dst is not None
        if are_pairs == (question.ids is not None) or (question.src is None) != (question.dst is None):
            raise InputError("Give `ids`, or both `src` and `dst`.")
        if question.embeds and not are_pairs:
            return cls(position, question, _EMBEDDINGS, _type_to_embed(plan, question.node_type))
        return cls(position, question, _of_pairs(question, plan) if are_pairs else _of_ids(question, plan))

    @property
    def ids(self) -> dict[str, Any]:
        """The columns of IDs, by name."""
        question = self.question
        return {"src": question.src, "dst": question.dst} if question.ids is None else {"id": question.ids}

    @property
    def extras(self) -> dict[str, Any]:
        return {"time": self.question.time, "relation": self.question.relation}

    @property
    def output(self) -> Hashable:
        """Equal for requests that the task can answer together."""
        return self.wanted.top_k, self.wanted.embeddings, self.node_type, self.question.time is None

    @cached_property
    def spelling(self) -> Hashable | None:
        """Equal for requests that read the same in one table as each would alone. None if that is not sure.

        A column's unit of time, or the order in its dates, follows from all of its cells.
        """
        columns = list(self.ids.values())
        if any(type(ids) is not list or len(ids) != len(columns[0]) for ids in columns):
            return None
        columns += [value if type(value) is list else [value] * len(columns[0]) for value in self.extras.values()]
        kinds = [set(map(type, column)) for column in columns]
        if any(len(column) != len(columns[0]) or len(kind) != 1 for column, kind in zip(columns, kinds, strict=True)):
            return None
        forms = set(map(_form_of_time, columns[-2]))
        if len(forms) > 1 or "other" in forms:
            return None
        return self.output, *(kind.pop() for kind in kinds), forms.pop()


def require_choice(unknown: object) -> None:
    if unknown not in get_args(Unknown):
        raise InputError(f"`unknown` is {unknown!r}, and must be one of {', '.join(get_args(Unknown))}.")


def joined(requests: Sequence[Request]) -> tuple[dict[str, Any], dict[str, Any], list[int]]:
    """For requests with one `spelling`: the columns of IDs, the other columns, and how many rows each request has."""
    first = requests[0]
    ids = {name: list(chain.from_iterable(request.ids[name] for request in requests)) for name in first.ids}
    sizes = [len(next(iter(request.ids.values()))) for request in requests]
    extras: dict[str, list[Any]] = {name: [] for name, value in first.extras.items() if value is not None}
    for request, size in zip(requests, sizes, strict=True):
        for name, column in extras.items():
            value = request.extras[name]
            column += value if type(value) is list else [value] * size
    return ids, extras, sizes


def _form_of_time(time: object) -> str | None:
    if time is None:
        return None
    if type(time) is int or type(time) is float:
        return unix_unit(time)
    return "iso" if isinstance(time, str) and _ISO_TIME.fullmatch(time) else "other"


def _of_pairs(question: Question, plan: RunPlan) -> PredictConfig:
    if not plan.seeds_are_edges:
        task = plan.config.task
        raise InputError(f"Pairs are for link and edge models, and this is a {task} model. Give `ids`.")
    if question.top_k is not None or question.embeds:
        raise InputError("Pairs get one score each. For partners or embeddings, give `ids`.")
    return _SCORES


def _of_ids(question: Question, plan: RunPlan) -> PredictConfig:
    task = plan.config.task
    if task == "edge":
        raise InputError("An edge model labels pairs of nodes. Give `src` and `dst`, in Python to predict_pairs.")
    if task == "link":
        if question.time is not None:
            raise InputError("Partners are found as of the graph's last time. Leave `time` out.")
        top_k = DEFAULT_TOP_K if question.top_k is None else question.top_k
        return validate(PredictConfig, {"queries": ORIGIN, "top_k": top_k}, "predict")
    if question.top_k is not None or question.relation is not None:
        raise InputError(f"top_k and relation are for link models, and this is a {task} model.")
    return _SCORES


def _type_to_embed(plan: RunPlan, name: str | None) -> int | None:
    """For a link or edge model, the index of the node type. Any other model embeds only its target."""
    graph = plan.graph
    if plan.seeds_are_edges:
        if name is None and len(graph.vertex_types) > 1:
            raise InputError(f"Give node_type: one of {', '.join(kind.name for kind in graph.vertex_types)}.")
        return choose_node_type(graph, name)
    target = graph.node_types[plan.node_type].name
    if name not in (None, target):
        raise InputError(f"This model embeds the nodes that it labels, of type {target!r}. Leave node_type out.")
    return None
