"""Builds the task of a trained run for this process alone."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch

from graphshard.common.machine import usable_cores
from graphshard.errors import InputError
from graphshard.server.client import GraphClient
from graphshard.server.rpc.peer import Endpoint
from graphshard.server.tables import Table, TableName
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.embedded_types import embedding_width, learned_types
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.inference.base import Inference
from graphshard.trainer.inference.factory import make_inference
from graphshard.trainer.models.trained import SavedIds, load_best_weights, remark_on_new_nodes
from graphshard.trainer.models.wrapping import allow_zero_in_degree
from graphshard.trainer.on_demand.embeddings import MappedEmbeddings
from graphshard.trainer.on_demand.vectors import FetchedVectors
from graphshard.trainer.overlay.graph import Overlay
from graphshard.trainer.overlay.lookup import Lookup
from graphshard.trainer.overlay.scratch import MemoryScratch
from graphshard.trainer.run.checkpoint import Checkpoints
from graphshard.trainer.run.run_labels import RunLabels
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.run.url_store import open_store
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.tasks.factory import make_task
from graphshard.trainer.tasks.task import Task


@dataclass(frozen=True)
class LoadedTask:
    """A task in eval mode, on the stored graph and two overlays.

    Attributes:
        kept: Has the rows that every call sees.
        passing: Lies on `kept`, and has the rows of the calls that are under way. It is the task's client.
    """

    task: Task
    kept: Overlay
    passing: Overlay
    scratch: MemoryScratch
    remark: str | None

    def end_call(self) -> None:
        """Drop all that one call has left."""
        self.scratch.drop_tables()
        if not self.passing.is_empty:
            self.passing.clear()


def load_task(
    stored: GraphClient,
    location: str,
    config: TrainConfig,
    device: torch.device,
    old_ids: Callable[[], pa.Table | None],
) -> LoadedTask:
    """The best weights of the run whose checkpoints are at `location`. `old_ids` is as for `SavedIds`.

    `stored` must be a `Lookup` too.
    """
    assert isinstance(stored, Lookup)
    manifest = stored.manifest
    everything = Endpoint("local", "", tuple(range(len(manifest.parts))))
    placement = Placement(Path(), Path(), "local", manifest.fingerprint, (everything,), cores=usable_cores())
    ranks = Ranks(placement)
    kept = Overlay(stored, stored, placement)
    passing = Overlay(kept, kept, placement)
    scratch = MemoryScratch(passing, ranks)

    source = open_store(location)
    checkpoints = Checkpoints(ranks, Supervisor(FolderStore(None), FolderStore(None)), stored.local, source)
    saved = checkpoints.choose(for_prediction=True)
    if saved is None:
        raise InputError(f"{location} no longer holds a checkpoint.")
    plan = RunPlan(without_stored_hop(config), saved.plan.graph)
    earlier = RunLabels.read(source) if config.label_window else None
    task = make_task(plan, FeatureStack(passing, placement, device), scratch, earlier=earlier, maps_embeddings=True)
    header = load_best_weights(task.network, plan, checkpoints, saved)
    allow_zero_in_degree(task.network.eval())

    types = learned_types(plan, manifest)
    counts = {}
    if types:
        width = embedding_width(config)
        embeddings = MappedEmbeddings(kept, types, placement, location, saved, width)
        if saved.manifest["graph"] != manifest.fingerprint:
            counts = embeddings.match(header, SavedIds(old_ids).of)
            kept.saved_vectors = passing.saved_vectors = embeddings.of_absent
        for node_type in types:
            table = Table(TableName("learned", node_type, placement.job), embeddings.dtype, (width,))
            kept.serve(table.name, embeddings.of_nodes)
            scratch.learned_tables[node_type] = table
        use_vectors(task, scratch, FetchedVectors(passing, scratch.learned_tables, width, device))

    with torch.no_grad():
        task.inference.keep_inputs()
    scratch.keep_tables()
    return LoadedTask(task, kept, passing, scratch, remark_on_new_nodes(counts))


def use_vectors(task: Task, scratch: Scratch, vectors: EmbeddingTable) -> None:
    """A collective: make the task read `vectors` in place of its own embeddings."""
    task.embeddings = vectors
    task.inference = make_inference(task.target, task.assembler, scratch, task.encoder, vectors, task.plan)


def without_stored_hop(config: TrainConfig) -> TrainConfig:
    """The same model, which samples its outermost hop. A stored one would not know of new edges."""
    return config.model_copy(update={"stored_hop": False})


def require_own_outputs(inference: Inference) -> None:
    """Refuse new nodes and edges for a model that is always run on the same batches of stored nodes."""
    if inference.surroundings().fixed_batches:
        raise InputError(
            "This model's output for a node depends on the other nodes of its batch, as with a norm over all of them, "
            "so it takes no new rows or nodes. Partition again with --like, and predict on that (--graph)."
        )
