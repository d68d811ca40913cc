"""`graphshard.load`: a trained model that answers in this process."""

import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch

from graphshard.common.files import scratch_folder
from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.launcher.api.keywords import StrPath
from graphshard.launcher.api.query_tables import Ids, query_table
from graphshard.launcher.api.turns import Turns
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.predictions.files import best_rows
from graphshard.launcher.predictions.queries import read_queries
from graphshard.launcher.workflows.settings import settings_from
from graphshard.launcher.workflows.trained_run import open_run
from graphshard.partition.config.sources import Frame
from graphshard.partition.store.manifest import manifest_lock
from graphshard.trainer.alone import open_alone
from graphshard.trainer.components import Components
from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.choices import choose_node_type
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import DEFAULT_TOP_K, PredictConfig
from graphshard.trainer.predict import trained_task
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.run.url_store import open_store
from graphshard.trainer.targets.times import given_times
from graphshard.trainer.tasks.task import Task

_ORIGIN = "The IDs given"


class Model:
    """A run's best model on its graph. Get it from `load`. Threads and forked processes may share it.

    Example:
        with gs.load("run/") as model:
            print(model.predict(["u17", "u42"]))
    """

    def __init__(self, plan: RunPlan, task: Task, components: Components, cleanup: ExitStack) -> None:
        self._plan = plan
        self._task = task
        self._client = components.client
        self._turns = Turns(on_gpu=components.features.device.type == "cuda")
        self._close = weakref.finalize(self, cleanup.close)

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
        return self._task.encoder.own_module()

    def predict(
        self, ids: Ids, *, time: Any = None, top_k: int | None = None, relation: str | Sequence[str] | None = None
    ) -> pa.Table:
        """Return a table with the columns of `graphshard predict`, and a row for each ID in their order.

        Only the nodes within reach of the IDs are computed. For a link model it gives each ID's best partners, and so
        computes all nodes that could be one.

        Args:
            ids: Your IDs of nodes, or of small graphs.
            time: For a node model with times: when to forecast, for all IDs or for each.
            top_k: For a link model: how many partners. By default 10.
            relation: For a link model of several edge types: the type, for all IDs or for each.

        Example:
            model.predict(["u17", "u42"]).to_pylist()
        """
        task = self._plan.config.task
        if task == "edge":
            raise InputError("An edge model labels pairs of nodes. Call predict_pairs(src, dst).")
        if task == "link":
            if time is not None:
                raise InputError("Partners are found as of the graph's last time. Leave `time` out.")
            top_k = DEFAULT_TOP_K if top_k is None else top_k
        elif top_k is not None or relation is not None:
            raise InputError(f"top_k and relation are for link models, and this is a {task} model.")
        return self._answer({"id": ids}, {"time": time, "relation": relation}, top_k=top_k)

    def predict_pairs(
        self, src: Ids, dst: Ids, *, time: Any = None, relation: str | Sequence[str] | None = None
    ) -> pa.Table:
        """Return a link or edge model's table for these pairs, as `graphshard predict --pairs` writes it.

        Args:
            src: Each pair's source.
            dst: Each pair's destination.
            time: For a model with times: when to forecast, for all pairs or for each.
            relation: For a model of several edge types: the type, for all pairs or for each.

        Example:
            model.predict_pairs(["u17", "u17"], ["m3", "m8"])["score"]
        """
        if not self._plan.seeds_are_edges:
            task = self._plan.config.task
            raise InputError(f"Pairs are for link and edge models, and this is a {task} model. Call predict(ids).")
        return self._answer({"src": src, "dst": dst}, {"time": time, "relation": relation})

    def embed(self, ids: Ids, *, node_type: str | None = None, time: Any = None) -> np.ndarray:
        """Return a float32 row for each ID: a link or edge model's output, or any other model's last hidden layer.

        Args:
            ids: Your IDs of nodes, or of small graphs.
            node_type: For a link or edge model on a graph with several: the type of these nodes.
            time: For a model with times: the moment to describe, for all IDs or for each.

        Example:
            vectors = model.embed(["u17", "u42"])
        """
        chosen = self._type_to_embed(node_type)
        column = self._answer({"id": ids}, {"time": time}, chosen, embeddings=True)["embedding"].combine_chunks()
        return np.array(column.flatten()).reshape(len(column), -1)

    def close(self) -> None:
        """Release the parts and the scratch folder. Leaving the `with` block does this."""
        with self._turns.lock:
            self._close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _type_to_embed(self, name: str | None) -> int | None:
        """For a link or edge model, the index of the node type. Any other model embeds only its target."""
        graph = self._plan.graph
        if self._plan.seeds_are_edges:
            if name is None and len(graph.vertex_types) > 1:
                raise InputError(f"Give node_type: one of {', '.join(kind.name for kind in graph.vertex_types)}.")
            return choose_node_type(graph, name)
        target = graph.node_types[self._plan.node_type].name
        if name not in (None, target):
            raise InputError(f"This model embeds the nodes that it labels, of type {target!r}. Leave node_type out.")
        return None

    def _answer(
        self, ids: dict[str, Ids], extras: dict[str, Any], node_type: int | None = None, **wanted: Any
    ) -> pa.Table:
        """The rows for these columns of IDs. `wanted` are settings of `PredictConfig`."""
        request = validate(PredictConfig, {"queries": _ORIGIN, **wanted}, "predict")
        if extras["time"] is not None and not self._plan.is_timed:
            raise InputError("This model was trained without times. Leave `time` out.")
        given = Frame(query_table(ids, extras), _ORIGIN)
        plan = self._plan
        clock = self._client.manifest.clock
        with self._turns.computing():
            if not self._close.alive:
                raise InputError("This model is closed. Load it again.")
            queries, remarks = read_queries(given, "dst" in ids, plan.graph, plan.config, None, clock, node_type)
            tables = list(self._task.predict(request, queries))
            self._client.local.require_not_overwritten()
        for remark in filter(None, [*remarks, self._task.target.times.warning(given_times(queries))]):
            warnings.warn(remark, stacklevel=3)
        if not tables:
            raise InputError("Every node that could be a partner of these already is one.")
        return best_rows(iter(tables), request.top_k) if request.top_k else pa.concat_tables(tables)


def load(
    run: StrPath,
    *,
    graph: StrPath | None = None,
    model: str | None = None,
    checkpoints: StrPath | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> Model:
    """Load a run's best model in this process, with no cluster. All of the parts must be readable here.

    Args:
        run: The folder that `train` wrote.
        graph: Other parts than those that it was trained on, or those in another place.
        model: FILE.py:Class, if your model's file has moved.
        checkpoints: Their folder or URL, if they have moved.
        device: Where the model runs. By default on a GPU if there is one.

    Example:
        gs.load("run/").predict(["u17", "u42"])
    """
    cluster = settings_from(JobConfig, {"checkpoints": checkpoints, "device": device})
    with open_run(Path(run), cluster.checkpoints) as trained, ExitStack() as cleanup:
        plan = trained.plan_with_model(model)
        parts = trained.graph(None if graph is None else Path(graph))
        for remark in align(plan.graph, parts.manifest, plan.config).remarks + trained.remarks:
            warnings.warn(remark, stacklevel=2)
        scratch = cleanup.enter_context(scratch_folder(None))
        trained.supply_old_ids(parts.manifest, scratch)
        supervisor = Supervisor(FolderStore(None), FolderStore(scratch), source=open_store(trained.source.location))
        with manifest_lock(parts.folder), torch.random.fork_rng(range(torch.cuda.device_count())):
            components = open_alone(parts.folder, scratch, supervisor, cleanup, cluster.device)
            task = trained_task(components, plan.config)
        task.inference.keep_inputs()
        return Model(plan, task, components, cleanup.pop_all())
