"""`graphshard.load`: a trained model that answers in this process."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from graphshard.common.files import scratch_folder
from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.launcher.api.keywords import StrPath
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.predictions.files import best_rows
from graphshard.launcher.predictions.queries import write_queries
from graphshard.launcher.workflows.settings import settings_from
from graphshard.launcher.workflows.trained_run import open_run
from graphshard.launcher.workflows.warm_start import used_settings
from graphshard.partition.store.manifest import manifest_lock
from graphshard.trainer.alone import open_alone
from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.choices import choose_node_type, labelled_type, target_labels
from graphshard.trainer.config.settings import QUERIES_FILE, PredictConfig
from graphshard.trainer.predict import trained_task
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.run.url_store import open_store
from graphshard.trainer.tasks.task import Task

Ids: TypeAlias = Sequence[int] | Sequence[str] | np.ndarray | pa.Array
_ORIGIN = "The IDs given"


class Model:
    """A run's best model on its graph. Get it from `load`. Threads may share it, and take turns.

    Example:
        with gs.load("run/") as model:
            print(model.predict(["u17", "u42"]))
    """

    def __init__(self, task: Task, scratch: Path, cleanup: ExitStack) -> None:
        self._task, self._scratch, self._turn = task, scratch, threading.Lock()
        self._close = weakref.finalize(self, cleanup.close)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that it was trained with, as `train` takes them."""
        return used_settings(self._task.config)

    @property
    def class_names(self) -> list[int] | list[str]:
        """The name of each class or target, in the order of the outputs. Empty for a link model."""
        labels = target_labels(self._task.trained_on, self._task.config)
        return labels.names.copy() if labels else []

    @property
    def encoders(self) -> dict[str, list[dict[str, Any]]]:
        """For each node type and edge table with encoded columns: each `column`, its `kind`, and what was fitted."""
        graph = self._task.trained_on
        owners = [(kind.name, kind.features) for kind in graph.node_types] + [
            (table.name, table.features) for table in graph.edge_sets
        ]
        return {name: [e.model_dump() for e in own.encoders] for name, own in owners if own and own.encoders}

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
        task = self._task.config.task
        if task == "edge":
            raise InputError("An edge model labels pairs of nodes. Call predict_pairs(src, dst).")
        if task == "link":
            if time is not None:
                raise InputError("Partners are found as of the graph's last time. Leave `time` out.")
            top_k = 10 if top_k is None else top_k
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
        if (task := self._task.config.task) not in ("link", "edge"):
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
        graph, config, chosen = self._task.trained_on, self._task.config, None
        if config.task in ("link", "edge"):
            if node_type is None and len(graph.vertex_types) > 1:
                raise InputError(f"Give node_type: one of {', '.join(kind.name for kind in graph.vertex_types)}.")
            chosen = choose_node_type(graph, node_type)
        elif node_type not in (None, target := graph.node_types[labelled_type(graph, config)].name):
            raise InputError(f"This model embeds the nodes that it labels, of type {target!r}. Leave node_type out.")
        column = self._answer({"id": ids}, {"time": time}, chosen, embeddings=True)["embedding"].combine_chunks()
        return np.array(column.flatten()).reshape(len(column), -1)

    def close(self) -> None:
        """Release the parts and the scratch folder. Leaving the `with` block does this."""
        with self._turn:
            self._close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(
        self, ends: dict[str, Ids], extras: dict[str, Any], node_type: int | None = None, **wanted: Any
    ) -> pa.Table:
        task, request = self._task, validate(PredictConfig, {"queries": _ORIGIN, **wanted}, "predict")
        if extras["time"] is not None and not task.is_timed:
            raise InputError("This model was trained without times. Leave `time` out.")
        given, read = self._scratch / "given.parquet", self._scratch / QUERIES_FILE
        with self._turn, torch.no_grad():
            if not self._close.alive:
                raise InputError("This model is closed. Load it again.")
            pq.write_table(_as_table(ends, extras), given)
            clock = task.client.manifest.clock
            try:  # the reader of the command's files, so that both take the same IDs and times
                remarks = write_queries(
                    given, "dst" in ends, task.trained_on, task.config, read, None, clock, node_type
                )
            except InputError as error:
                raise InputError(str(error).replace(str(given), _ORIGIN)) from None
            with pq.ParquetFile(read) as file:
                tables = list(task.predict(request, file.read()))
            task.client.local.require_not_overwritten()
        for remark in remarks:
            warnings.warn(remark.replace(str(given), _ORIGIN), stacklevel=3)
        if not tables:
            raise InputError("Every node that could be a partner of these already is one.")
        return best_rows(iter(tables), request.top_k) if request.top_k else pa.concat_tables(tables)


def _as_table(ends: dict[str, Ids], extras: dict[str, Any]) -> pa.Table:
    """An extra that is one value holds for every row."""
    columns = {name: _as_column(name, values) for name, values in ends.items()}
    if not (count := len(next(iter(columns.values())))):
        raise InputError("Give at least one ID.")
    for name, values in extras.items():
        if values is not None:
            columns[name] = _as_column(name, values if np.ndim(values) else _repeated(values, count))
    if other := next((name for name, column in columns.items() if len(column) != count), None):
        raise InputError(f"There are {count} IDs, and {len(columns[other])} values of `{other}`. Give one for each.")
    return pa.table(columns)


def _repeated(value: Any, count: int) -> Any:
    return np.full(count, value) if isinstance(value, np.generic) else [value] * count


def _as_column(name: str, values: Any) -> pa.Array:
    if isinstance(values, str | int):
        raise InputError(f"Give a list of IDs, like [{values!r}].")
    if getattr(values, "ndim", 1) != 1:
        raise InputError(f"The values of `{name}` must be one list or column, not of shape {tuple(values.shape)}.")
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":  # Arrow has no hours, minutes or months
        values = values.astype(np.promote_types(values.dtype, "M8[s]"))
    try:
        return pa.array(values.cpu().numpy() if isinstance(values, torch.Tensor) else values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The values of `{name}` must be a list of one type: {error}.") from None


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
        (config, _), parts = trained.with_model(model), trained.graph(None if graph is None else Path(graph))
        for remark in align(trained.trained_on, parts.manifest, config).remarks + trained.remarks:
            warnings.warn(remark, stacklevel=2)
        scratch = cleanup.enter_context(scratch_folder(None))
        trained.supply_old_ids(parts.manifest, scratch)
        supervisor = Supervisor(FolderStore(None), FolderStore(scratch), source=open_store(trained.source.location))
        with manifest_lock(parts.folder), torch.random.fork_rng(range(torch.cuda.device_count())):
            task = trained_task(open_alone(parts.folder, scratch, supervisor, cleanup, cluster.device), config)
        task.inference.keep_inputs()
        return Model(task, scratch, cleanup.pop_all())
