"""The trainers' part of `doctor --self-test`: short trainings, and timings of the paths that data takes."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from graphshard.common.messages import Message
from graphshard.server.tables import features_table
from graphshard.trainer.components import Components
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.loop import Training
from graphshard.trainer.run import checkpoint_index
from graphshard.trainer.run.events import Result, SelfTested, StepDone, Trained
from graphshard.trainer.runtime.device import finish_uploads

_TIMED_BYTES, _REPEATS = 16 << 20, 3


def self_test(own: Components, cases: dict[str, TrainConfig]) -> None:
    """Train each case, whose `batch_size` is shared among the ranks, and report the results from rank 0."""
    report, trained = own.supervisor.report, {}
    for name, config in cases.items():
        events: list[Message] = []
        own.supervisor.report = events.append
        batch_size = math.ceil(config.batch_size / own.ranks.size)
        Training(own, config.model_copy(update={"batch_size": batch_size})).run()
        if own.ranks.rank == 0:
            own.supervisor.run.remove(checkpoint_index.FOLDER)  # or the next case would resume from it
            losses = [event.loss for event in events if isinstance(event, StepDone)]
            test = next(event.test for event in events if isinstance(event, Result))
            trained[name] = Trained(batch_size * own.ranks.size, losses, test)
        own.ranks.barrier()
    own.supervisor.report = report
    rates = {name: own.ranks.concatenate(np.array([rate])).tolist() for name, rate in _rates(own).items()}
    if own.ranks.rank == 0:
        report(SelfTested(trained=trained, gigabytes_per_second=rates))


def _rates(own: Components) -> dict[str, float]:
    """This rank's GB/s on each path that the job has. All ranks use a path at once, as they do in training."""
    device, client, rates = own.features.device, own.client, {}

    def rate(move: Callable[[], object]) -> float:
        seconds = []
        for _ in range(_REPEATS):
            own.ranks.barrier()
            started = time.perf_counter()
            move()
            finish_uploads(device)
            seconds.append(time.perf_counter() - started)
        return _TIMED_BYTES / min(seconds) / 1e9

    on_device = torch.zeros(_TIMED_BYTES // 4, device=device)
    if device.type == "cuda":
        pinned = torch.zeros(_TIMED_BYTES // 4, pin_memory=True)
        rates["copy to the GPU"] = rate(lambda: on_device.copy_(pinned, non_blocking=True))
    if own.ranks.size > 1:
        rates["all-reduce"] = rate(lambda: dist.all_reduce(on_device))
    if len(own.ranks.placement.endpoints) > 1:
        table, others = features_table(own.manifest, 0), set(range(len(own.manifest.parts))) - set(client.readable())
        remote = np.concatenate([own.manifest.node_range(part, 0) for part in others])
        ids = np.resize(remote, _TIMED_BYTES // table.row_bytes)
        rates["row fetch between hosts"] = rate(lambda: client.fetch(table, ids))
    return rates
