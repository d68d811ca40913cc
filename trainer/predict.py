"""A trainer's part of `graphshard predict`: its share of the rows, sent to the launcher as Parquet."""

import io

import pyarrow.parquet as pq
import torch

from graphshard.partition.store.manifest import Manifest
from graphshard.trainer.components import Components
from graphshard.trainer.config.settings import PredictConfig, TrainConfig
from graphshard.trainer.models.wrapping import allow_zero_in_degree
from graphshard.trainer.run.checkpoint import load_state
from graphshard.trainer.tasks.registry import TASKS


def predict(own: Components, config: TrainConfig, request: PredictConfig) -> None:
    saved, exchange = own.checkpoints.choose(for_prediction=True), own.supervisor.exchange
    assert saved
    task = TASKS[config.task](own.features, own.scratch, config, Manifest.model_validate(saved.manifest["trained_on"]))
    best = own.checkpoints.restore({"model": task.network, "embeddings": task.embeddings}, saved)["best"]
    if best["epoch"]:
        load_state("model", task.network, best["weights"])
        task.embeddings.use_best()
    allow_zero_in_degree(task.network.eval())
    with torch.no_grad():
        for number, table in enumerate(task.predict(request, exchange)):
            pq.write_table(table, sink := io.BytesIO(), compression="none", use_dictionary=False)
            exchange.write(f"rows/{own.ranks.rank:06d}-{number:09d}.parquet", sink.getvalue())
    own.client.local.require_not_overwritten()
