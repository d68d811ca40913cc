"""A trainer's part of `graphshard predict`: its share of the rows, sent to the launcher as Parquet."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from graphshard.trainer.components import Components
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import QUERIES_FILE, PredictConfig, TrainConfig
from graphshard.trainer.models.trained import describe_embeddings, load_best
from graphshard.trainer.models.wrapping import allow_zero_in_degree
from graphshard.trainer.run.checkpoint import Checkpoints
from graphshard.trainer.run.run_labels import RunLabels
from graphshard.trainer.targets.times import given_times
from graphshard.trainer.tasks.factory import make_task
from graphshard.trainer.tasks.task import Task


def trained_task(components: Components, config: TrainConfig) -> Task:
    """A collective: the task of the supervisor's `source` run, with its best weights, in eval mode."""
    supervisor = components.supervisor
    checkpoints = Checkpoints(components.ranks, supervisor, components.client.local, supervisor.source)
    saved = checkpoints.choose(for_prediction=True)
    assert saved
    plan = RunPlan(config, saved.plan.graph)
    earlier = RunLabels.read(supervisor.source) if supervisor.source and config.label_window else None
    task = make_task(plan, components.features, components.scratch, earlier=earlier)
    counts = load_best(task.network, task.embeddings, plan, checkpoints, saved, supervisor.exchange)
    if any(new for _, new in counts.values()):
        components.tell(
            f"Learned embeddings of {describe_embeddings(counts)}. A new node has no learned vector, so only its "
            "neighbours decide its result. To train one, use --init-from."
        )
    allow_zero_in_degree(task.network.eval())
    return task


def predict(components: Components, config: TrainConfig, request: PredictConfig) -> None:
    """A collective: write this rank's predictions to the exchange folder, where the launcher merges them."""
    exchange = components.supervisor.exchange
    task = trained_task(components, config)
    asked = pq.read_table(pa.BufferReader(exchange.read(QUERIES_FILE))) if request.queries else None
    components.tell(task.target.times.remark(given_times(asked)))
    components.tell(task.remark())
    with torch.no_grad():
        for number, table in enumerate(task.predict(request, asked)):
            content = io.BytesIO()
            pq.write_table(table, content, compression="none", use_dictionary=False)
            exchange.write(f"rows/{components.ranks.rank:06d}-{number:09d}.parquet", content.getvalue())
    components.client.local.require_not_overwritten()
