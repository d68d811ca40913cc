"""A trainer's part of `graphshard predict` and `explain`: its share of the rows, sent to the launcher as Parquet."""

import io
from collections.abc import Iterable
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from graphshard.errors import InputError
from graphshard.partition.store.new_rows import unpack_rows
from graphshard.trainer.components import Components
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import NEW_ROWS_FILE, QUERIES_FILE, ExplainConfig, PredictConfig, TrainConfig
from graphshard.trainer.explain.explainer import Explainer
from graphshard.trainer.models.trained import SavedIds, load_best, read_old_ids, remark_on_new_nodes
from graphshard.trainer.models.wrapping import allow_zero_in_degree
from graphshard.trainer.on_demand.embeddings import vectors_of_new_nodes
from graphshard.trainer.on_demand.task import require_own_outputs, use_vectors, without_stored_hop
from graphshard.trainer.on_demand.unknown_ids import settle
from graphshard.trainer.on_demand.vectors import VectorsBesideNewNodes
from graphshard.trainer.overlay.adding.resolving import Rules, resolve
from graphshard.trainer.overlay.graph import Overlay
from graphshard.trainer.overlay.lookup import lookup_of
from graphshard.trainer.run.checkpoint import Checkpoints
from graphshard.trainer.run.checkpoint_index import Saved
from graphshard.trainer.run.run_labels import RunLabels
from graphshard.trainer.targets.queries import find_ends
from graphshard.trainer.targets.times import given_times
from graphshard.trainer.tasks.factory import make_task
from graphshard.trainer.tasks.population import every_source
from graphshard.trainer.tasks.task import Task


def trained_task(components: Components, config: TrainConfig) -> Task:
    """A collective: the task of the supervisor's `source` run, with its best weights, in eval mode."""
    supervisor = components.supervisor
    checkpoints, saved = _source_of(components)
    plan = RunPlan(config, saved.plan.graph)
    earlier = RunLabels.read(supervisor.source) if supervisor.source and config.label_window else None
    task = make_task(plan, components.features, components.scratch, earlier=earlier)
    counts = load_best(task.network, task.embeddings, plan, checkpoints, saved, supervisor.exchange)
    components.tell(remark_on_new_nodes(counts))
    allow_zero_in_degree(task.network.eval())
    return task


def predict(components: Components, config: TrainConfig, request: PredictConfig) -> None:
    """A collective: write this rank's predictions to the exchange folder, where the launcher merges them."""
    task, asked = _prepare(components, config, request)
    if request.top_k and not request.queries:
        asked = every_source(task.plan, task.client, task.alignment)
        request = request.model_copy(update={"queries": "the graph"})
    components.tell(task.remark())
    with torch.no_grad():
        _send(components, task.predict(request, asked))


def explain(components: Components, config: TrainConfig, request: ExplainConfig) -> None:
    """A collective: as `predict`, for the predictions' reasons."""
    task, asked = _prepare(components, config, request)
    assert asked is not None
    source = components.supervisor.source
    with torch.no_grad():
        explainer = Explainer(task, RunLabels.read(source) if source and config.labels else None)
        components.tell(explainer.meaning(request))
        _send(components, explainer.explain(request, asked))
    components.tell(explainer.remark())


def _prepare(components: Components, config: TrainConfig, request: PredictConfig) -> tuple[Task, pa.Table | None]:
    """A collective: the trained task on the graph with any new rows, and the user's queries if there are any."""
    exchange = components.supervisor.exchange
    if request.has_new_rows or request.unknown == "new":
        components = components.with_overlay()
        task = trained_task(components, without_stored_hop(config))
        _add_new_rows(components, task, request)
    else:
        task = trained_task(components, config)
    asked = None
    if request.queries:
        asked = _with_nodes(components, task, request, pq.read_table(pa.BufferReader(exchange.read(QUERIES_FILE))))
    if isinstance(task.client, Overlay):
        _adopt_vectors_of_new_nodes(components, task, task.client)
    components.tell(task.target.times.remark(given_times(asked)))
    return task, asked


def _send(components: Components, tables: Iterable[pa.Table]) -> None:
    exchange = components.supervisor.exchange
    for number, table in enumerate(tables):
        content = io.BytesIO()
        pq.write_table(table, content, compression="none", use_dictionary=False)
        exchange.write(f"rows/{components.ranks.rank:06d}-{number:09d}.parquet", content.getvalue())
    components.client.local.require_not_overwritten()


def _add_new_rows(components: Components, task: Task, request: PredictConfig) -> None:
    """A collective: give this rank's overlay all rows of --new."""
    graph = components.client
    assert isinstance(graph, Overlay)
    if task.embeddings.types:
        use_vectors(task, components.scratch, VectorsBesideNewNodes(graph, task.embeddings))
    with torch.no_grad():
        task.inference.keep_inputs()  # what it prepares is of the stored nodes, so it comes first
    require_own_outputs(task.inference)
    if request.has_new_rows:
        tables = unpack_rows(components.supervisor.exchange.read(NEW_ROWS_FILE))
        addition = resolve(graph, tables, Rules(request.unknown))
        graph.add(addition)
        for remark in addition.remarks:
            components.tell(remark)


def _adopt_vectors_of_new_nodes(components: Components, task: Task, graph: Overlay) -> None:
    """A collective. A node that these parts lack has a learned vector if those of training had it."""
    has_new_nodes = any(len(graph.new_nodes(node_type)) for node_type in task.embeddings.types)
    if not has_new_nodes or task.plan.graph.fingerprint == graph.manifest.fingerprint:
        return
    checkpoints, saved = _source_of(components)
    header = checkpoints.state(saved)["sharded"]["embeddings"]
    ids = SavedIds(partial(read_old_ids, components.supervisor.exchange))
    shards = checkpoints.shards(saved, 0, None)
    embeddings = task.embeddings
    graph.saved_vectors = vectors_of_new_nodes(graph, embeddings.types, embeddings.width, header, shards, ids.of)


def _source_of(components: Components) -> tuple[Checkpoints, Saved]:
    """A collective: the checkpoints of the supervisor's `source` run, and the one to predict with."""
    supervisor = components.supervisor
    checkpoints = Checkpoints(components.ranks, supervisor, components.client.local, supervisor.source)
    saved = checkpoints.choose(for_prediction=True)
    assert saved
    return checkpoints, saved


def _with_nodes(components: Components, task: Task, request: PredictConfig, asked: pa.Table) -> pa.Table:
    """A collective: the queries with their nodes, once unknown IDs have been dealt with."""
    assert request.queries
    ends = find_ends(asked, task.plan, task.alignment, lookup_of(task.client, task.ranks).find)
    settled = settle(task.client, asked, ends, request.unknown, request.queries)
    if not len(settled.table):
        raise InputError(f"{settled.remark} No row is left. Check the IDs, or give --unknown new.")
    components.tell(settled.remark)
    return settled.table
