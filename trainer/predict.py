"""A trainer's part of `graphshard predict`: its share of the rows, sent to the launcher as Parquet."""

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.api.job import Job
from graphshard.trainer.config.settings import PredictConfig, TrainConfig
from graphshard.trainer.models.zero_in_degree import allow_zero_in_degree
from graphshard.trainer.run import checkpoint
from graphshard.trainer.tasks.registry import TASKS


def predict(job: Job, config: TrainConfig, request: PredictConfig) -> None:
    runtime = job._runtime
    saved = checkpoint.choose(runtime, for_prediction=True)
    assert saved
    task = TASKS[config.task](job, config, Manifest.model_validate(saved.manifest["trained_on"]))
    objects = {"model": task.network, "embeddings": task.embeddings}
    best = checkpoint.restore(runtime, saved, objects, any_graph=True)["best"]
    if best["epoch"]:
        checkpoint.load_state("model", task.network, best["weights"])
        task.embeddings._use_best()
    allow_zero_in_degree(task.network.eval())
    with torch.no_grad():
        for number, table in enumerate(task.predict(request)):
            sink = pa.BufferOutputStream()
            pq.write_table(table, sink, compression="none", use_dictionary=False)
            name = f"rows/{job.rank:06d}-{number:09d}.parquet"
            runtime.supervisor.exchange.write(name, pa.BufferReader(sink.getvalue()))
    runtime.client.local.require_not_overwritten()
