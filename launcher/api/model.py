"""`graphshard.load`: a trained model that answers in this process."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch

from graphshard.errors import InputError
from graphshard.launcher.api.keywords import StrPath
from graphshard.launcher.api.query_tables import Ids
from graphshard.launcher.api.scoring.opening import DEFAULT_MAX_KEPT, open_scorer
from graphshard.launcher.api.scoring.questions import Answer, Question
from graphshard.launcher.api.scoring.reasons import Reasons
from graphshard.launcher.api.scoring.scorer import Scorer
from graphshard.trainer.config.settings import DEFAULT_REASONS, Unknown


class Model:
    """A run's best model on its graph. Get it from `load`. Threads and forked processes may share it.

    Example:
        with gs.load("run/") as model:
            print(model.predict(["u17", "u42"]))
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._plan = scorer.plan
        self._reasons = Reasons(scorer)
        weakref.finalize(self, scorer.graph.stored.close)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that it was trained with, as `train` takes them."""
        return self._plan.used_settings()

    @property
    def class_names(self) -> list[int] | list[str]:
        """The name of each class or target, in the order of the outputs. Empty for a link model."""
        labels = self._plan.labels
        return labels.names.copy() if labels else []

    @property
    def encoders(self) -> dict[str, list[dict[str, Any]]]:
        """For each node type and edge table with encoded columns: each `column`, its `kind`, and what was fitted."""
        graph = self._plan.graph
        tables = [(kind.name, kind.features) for kind in graph.node_types]
        tables += [(edge_set.name, edge_set.features) for edge_set in graph.edge_sets]
        return {
            name: [encoder.model_dump() for encoder in features.encoders]
            for name, features in tables
            if features and features.encoders
        }

    @property
    def module(self) -> torch.nn.Module:
        """The layers, in eval mode: your own class, or the built-in ones."""
        return self._scorer.task.encoder.own_module()

    @property
    def graph_fingerprint(self) -> str:
        """That of the parts that it predicts on."""
        return self._scorer.graph.manifest.fingerprint

    @property
    def kept_count(self) -> int:
        """How many rows it keeps."""
        return self._scorer.kept.count

    def predict(
        self,
        ids: Ids,
        *,
        time: Any = None,
        top_k: int | None = None,
        relation: str | Sequence[str] | None = None,
        new: Mapping[str, Any] | None = None,
        unknown: Unknown = "error",
    ) -> pa.Table:
        """Return a table with the columns of `graphshard predict`, and a row for each ID in their order.

        Only the nodes within reach of the IDs are computed. For a link model it gives each ID's best partners, and so
        computes all nodes that could be one.

        Args:
            ids: Your IDs of nodes, or of small graphs.
            time: For a node model with times: when to forecast, for all IDs or for each.
            top_k: For a link model: how many partners. By default 10.
            relation: For a link model of several edge types: the type, for all IDs or for each.
            new: Rows that the parts lack, by their table's name in graph.yaml. Only this call sees them. Each is a list
                of dicts, a dict of columns, a DataFrame or an Arrow table, with that table's columns.
            unknown: For an ID that nothing describes: raise, `skip` its rows, or score it as a `new` node.

        Example:
            model.predict(["u17"], new={"orders": [{"id": 901, "customer": "u17", "placed": "2024-06-01 12:00"}]})
        """
        return self._answer(Question(ids=ids, time=time, relation=relation, top_k=top_k, new=new, unknown=unknown))

    def predict_pairs(
        self,
        src: Ids,
        dst: Ids,
        *,
        time: Any = None,
        relation: str | Sequence[str] | None = None,
        new: Mapping[str, Any] | None = None,
        unknown: Unknown = "error",
    ) -> pa.Table:
        """Return a link or edge model's table for these pairs, as `graphshard predict --pairs` writes it.

        Args:
            src: Each pair's source.
            dst: Each pair's destination.
            time: For a model with times: when to forecast, for all pairs or for each.
            relation: For a model of several edge types: the type, for all pairs or for each.
            new: As for `predict`.
            unknown: As for `predict`.

        Example:
            model.predict_pairs(["u17", "u17"], ["m3", "m8"])["score"]
        """
        return self._answer(Question(src=src, dst=dst, time=time, relation=relation, new=new, unknown=unknown))

    def explain(
        self,
        ids: Ids,
        *,
        time: Any = None,
        reasons: int = DEFAULT_REASONS,
        label: str | int | None = None,
        new: Mapping[str, Any] | None = None,
        unknown: Unknown = "error",
    ) -> pa.Table:
        """Return the table of `graphshard explain`: the columns and rows that moved each node's prediction most.

        Args:
            ids: Your IDs of nodes.
            time: As for `predict`.
            reasons: The most for each prediction.
            label: The class, label or target to explain. By default the positive, likeliest or first one.
            new: As for `predict`.
            unknown: As for `predict`.

        Example:
            model.explain(["u17"], reasons=3).to_pylist()
        """
        return self._reasons.of(Question(ids=ids, time=time, new=new, unknown=unknown), reasons, label)

    def explain_pairs(
        self,
        src: Ids,
        dst: Ids,
        *,
        time: Any = None,
        relation: str | Sequence[str] | None = None,
        reasons: int = DEFAULT_REASONS,
        label: str | int | None = None,
        new: Mapping[str, Any] | None = None,
        unknown: Unknown = "error",
    ) -> pa.Table:
        """Return the table of `graphshard explain --pairs`, for a link or edge model.

        Args:
            src: Each pair's source.
            dst: Each pair's destination.
            time: As for `predict_pairs`.
            relation: As for `predict_pairs`.
            reasons: As for `explain`.
            label: As for `explain`.
            new: As for `predict`.
            unknown: As for `predict`.

        Example:
            model.explain_pairs(["u17"], ["m3"])["column"]
        """
        question = Question(src=src, dst=dst, time=time, relation=relation, new=new, unknown=unknown)
        return self._reasons.of(question, reasons, label)

    def embed(
        self,
        ids: Ids,
        *,
        node_type: str | None = None,
        time: Any = None,
        new: Mapping[str, Any] | None = None,
        unknown: Literal["error", "new"] = "error",
    ) -> np.ndarray:
        """Return a float32 row for each ID: a link or edge model's output, or any other model's last hidden layer.

        Args:
            ids: Your IDs of nodes, or of small graphs.
            node_type: For a link or edge model on a graph with several: the type of these nodes.
            time: For a model with times: the moment to describe, for all IDs or for each.
            new: As for `predict`.
            unknown: As for `predict`, but no ID can be skipped.

        Example:
            vectors = model.embed(["u17", "u42"])
        """
        if unknown not in ("error", "new"):
            raise InputError('`embed` gives a row for each ID, so `unknown` must be "error" or "new".')
        question = Question(ids=ids, time=time, new=new, unknown=unknown, embeds=True, node_type=node_type)
        column = self._answer(question)["embedding"].combine_chunks()
        return np.array(column.flatten()).reshape(len(column), -1)

    def answer_all(self, questions: Sequence[Question]) -> list[Answer | InputError]:
        """Answer several calls in one pass of the model. A bad one gets its error in place of an answer.

        Each answer is what the question would get alone: no question sees another's new rows.

        Args:
            questions: The arguments of each call.

        Example:
            first, second = model.answer_all([gs.Question(ids=["u17"]), gs.Question(ids=["u42"])])
        """
        return self._scorer.answer_all(questions)

    def keep(self, new: Mapping[str, Any], unknown: Unknown = "error") -> None:
        """Keep rows that the parts lack, so that every later call sees them. If one is bad, none is kept.

        Args:
            new: As for `predict`.
            unknown: For a key or an edge's end that names no row: raise, `skip` that edge, or make a `new` node.

        Example:
            model.keep({"payments": [{"src": "u17", "dst": "u42", "time": "2024-06-01 12:00"}]})
        """
        for remark in self.keep_rows(new, unknown):
            warnings.warn(remark, stacklevel=2)

    def keep_rows(self, new: Mapping[str, Any], unknown: Unknown = "error") -> list[str]:
        """As `keep`, but return its remarks, and do not warn of them.

        Args:
            new: As for `keep`.
            unknown: As for `keep`.

        Example:
            remarks = model.keep_rows({"payments": today})
        """
        return self._scorer.keep(new, unknown)

    def keep_from(self, other: "Model") -> int:
        """Keep those of another model's kept rows that this one's parts lack, and return how many they are.

        The other model can go on answering meanwhile. A second call takes only what it has kept since.

        Args:
            other: The model that this one replaces. It may be closed.

        Example:
            gs.load("next-run/").keep_from(model)
        """
        if other is self:
            raise InputError("A model has its own kept rows already. Give the one that it replaces.")
        return self._scorer.carry(other._scorer.kept_snapshot())  # noqa: SLF001

    def forget(self) -> None:
        """Drop all kept rows."""
        self._scorer.forget()

    def warm_up(self) -> None:
        """Answer one question about a stored node, so that no real call waits for kernels or indexes."""
        (answer,) = self.answer_all([self._scorer.some_question()])
        if isinstance(answer, InputError):
            raise answer

    def close(self) -> None:
        """End the connections to any servers, and refuse further calls. Leaving the `with` block does this."""
        self._scorer.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, question: Question) -> pa.Table:
        (answer,) = self._scorer.answer_all([question])
        if isinstance(answer, InputError):
            raise answer
        for remark in answer.remarks:
            warnings.warn(remark, stacklevel=3)
        return answer.table


def load(
    run: StrPath,
    *,
    graph: StrPath | None = None,
    servers: StrPath | None = None,
    model: str | None = None,
    checkpoints: StrPath | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    timeout: float = 60,
    max_kept: int = DEFAULT_MAX_KEPT,
) -> Model:
    """Load a run's best model in this process. It maps all of the parts, or else asks `servers`, and writes no file.

    Args:
        run: The folder that `train` wrote.
        graph: Other parts than those that it was trained on, or those in another place.
        servers: The file of a running `graphshard serve`, whose parts it then predicts on.
        model: FILE.py:Class, if your model's file has moved.
        checkpoints: Their folder or URL, if they have moved.
        device: Where the model runs. By default on a GPU if there is one.
        timeout: The seconds for which a call waits for a server that is silent or restarting.
        max_kept: The most rows that `Model.keep` takes.

    Example:
        gs.load("run/").predict(["u17", "u42"])
    """
    return Model(open_scorer(run, graph, servers, model, checkpoints, device, timeout, max_kept))
