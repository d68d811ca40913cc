"""log.jsonl and epochs.jsonl: what all ranks did, gathered and written by rank 0."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphshard.common.messages import Message
from graphshard.errors import InputError
from graphshard.trainer.run.events import EpochDone, Metrics, StepDone
from graphshard.trainer.run.store import EPOCH_LOG, STEP_LOG
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.run.timing import ROW_SOURCES, STAGES, BatchCost, bottleneck
from graphshard.trainer.runtime.ranks import Ranks

_GPU_STEPS_PER_FLUSH = 25  # reading a loss makes the host wait for the GPU


@dataclass(frozen=True)
class EpochWork:
    """What this rank did in an epoch's steps, since the job last started."""

    cost: BatchCost
    seeds: int
    steps: int
    seconds: float
    ended: float
    bytes_received: int


class Logs:
    def __init__(self, ranks: Ranks, supervisor: Supervisor, epochs: int, steps_per_epoch: int) -> None:
        self._ranks, self._supervisor, self._epochs, self._steps = ranks, supervisor, epochs, epochs * steps_per_epoch
        self._files = (STEP_LOG, EPOCH_LOG) if ranks.rank == 0 else ()
        self._pending: list[tuple[int, int, int, torch.Tensor]] = []
        self._loss_sum, self._seeds = 0.0, 0  # of the epoch so far
        self.stop_requested = False

    def state_dict(self) -> dict[str, Any]:
        assert not self._pending
        sizes = {name: self._supervisor.run.truncate(name, None) for name in self._files}
        return {"sizes": sizes, "loss_sum": self._loss_sum, "seeds": self._seeds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Truncate the logs to their size at the checkpoint, so that no step is logged twice."""
        self._loss_sum, self._seeds = state.get("loss_sum", 0.0), state.get("seeds", 0)
        for name in self._files:
            self._supervisor.run.truncate(name, state.get("sizes", {}).get(name, 0))

    def add_step(self, epoch: int, step: int, seeds: int, loss: torch.Tensor) -> None:
        """Record a step. `seeds` is the global batch size, and `loss` is this rank's `batch.mean`."""
        self._pending.append((epoch, step, seeds, loss.detach()))
        if not loss.is_cuda or len(self._pending) >= _GPU_STEPS_PER_FLUSH:
            self.flush()

    def flush(self) -> None:
        """A collective that writes the pending steps. In it all ranks also agree on whether to stop."""
        losses = torch.stack([loss for *_, loss in self._pending]).tolist() if self._pending else []
        *sums, stop = self._ranks.sum(np.array([*losses, float(self._supervisor.stop_requested.is_set())])).tolist()
        self.stop_requested, steps = stop > 0, []
        for (epoch, step, seeds, _), total in zip(self._pending, sums, strict=True):
            if not math.isfinite(loss := total / self._ranks.size):
                remedy = "Lower --lr, or scale the features (--normalize-features)"
                raise InputError(f"The loss is {loss} at step {step}. {remedy}.")
            self._loss_sum, self._seeds = self._loss_sum + loss * seeds, self._seeds + seeds
            steps.append(StepDone(epoch=epoch, step=step, seeds=seeds, loss=loss, total_steps=self._steps))
        self._pending.clear()
        self._write(STEP_LOG, steps)

    def end_epoch(self, epoch: int, work: EpochWork, val: Metrics, on_gpu: bool) -> None:
        """A collective that writes the epoch's line."""
        own = [work.cost.seconds[stage] for stage in STAGES] + [work.cost.rows[source] for source in ROW_SOURCES]
        table = self._ranks.concatenate(np.array([[*own, work.bytes_received]], np.float64))
        seconds = dict(zip(STAGES, table.mean(0).tolist(), strict=False))
        local, cached, remote = table.sum(0)[len(STAGES) : -1].tolist()
        remote_share, hit_rate = (cached + remote) / max(local + cached + remote, 1), cached / max(cached + remote, 1)
        done = EpochDone(
            epoch=epoch,
            loss=self._loss_sum / self._seeds,
            val=val,
            seconds=work.seconds,
            val_seconds=time.perf_counter() - work.ended,
            seeds_per_second=work.seeds / work.seconds,
            stage_seconds=seconds,
            remote_share=remote_share,
            cache_hit_rate=hit_rate,
            input_nodes=self._ranks.sum(np.array([work.cost.input_nodes]))[0] / max(work.steps * len(table), 1),
            received_bytes=int(table[:, -1].sum()),
            bottleneck=bottleneck(seconds, remote_share, hit_rate, on_gpu),
            ranks=[dict(zip((*STAGES, *ROW_SOURCES, "bytes_received"), row, strict=True)) for row in table.tolist()],
            total_epochs=self._epochs,
        )
        self._loss_sum, self._seeds = 0.0, 0
        self._write(EPOCH_LOG, [done])

    def _write(self, name: str, events: Sequence[Message]) -> None:
        if events and self._files:
            records = (event.model_dump(exclude={"total_steps", "total_epochs"}) for event in events)
            self._supervisor.run.append(name, "".join(json.dumps(r, allow_nan=False) + "\n" for r in records).encode())
            for event in events:
                self._supervisor.report(event)
