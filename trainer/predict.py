"""A trainer's part of `graphshard predict`: its share of the rows, sent to the launcher as Parquet."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.components import Components
from graphshard.trainer.config.settings import QUERIES_FILE, PredictConfig, TrainConfig
from graphshard.trainer.models.wrapping import allow_zero_in_degree
from graphshard.trainer.run.checkpoint import Checkpoints
from graphshard.trainer.run.events import Notice
from graphshard.trainer.tasks.registry import TASKS
from graphshard.trainer.tasks.task import Task
from graphshard.trainer.tasks.trained import describe_embeddings, load_best


def trained_task(own: Components, config: TrainConfig) -> Task:
    """A collective: the task of the supervisor's `source` run, with its best weights, in eval mode."""
    supervisor = own.supervisor
    checkpoints = Checkpoints(own.ranks, supervisor, own.client.local, supervisor.source)
    saved = checkpoints.choose(for_prediction=True)
    assert saved
    task = TASKS[config.task](own.features, own.scratch, config, Manifest.model_validate(saved.manifest["trained_on"]))
    counts = load_best(task, checkpoints, saved, supervisor.exchange)
    if any(fresh for _, fresh in counts.values()) and own.ranks.rank == 0:
        text = "A new node has an untrained vector, so its neighbours decide its result. To train it, use --init-from."
        supervisor.report(Notice(text=f"Learned embeddings of {describe_embeddings(counts)}. {text}"))
    allow_zero_in_degree(task.network.eval())
    return task


def predict(own: Components, config: TrainConfig, request: PredictConfig) -> None:
    task, exchange = trained_task(own, config), own.supervisor.exchange
    asked = pq.read_table(pa.BufferReader(exchange.read(QUERIES_FILE))) if request.queries else None
    with torch.no_grad():
        for number, table in enumerate(task.predict(request, asked)):
            pq.write_table(table, sink := io.BytesIO(), compression="none", use_dictionary=False)
            exchange.write(f"rows/{own.ranks.rank:06d}-{number:09d}.parquet", sink.getvalue())
    own.client.local.require_not_overwritten()
