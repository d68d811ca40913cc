"""log.jsonl and epochs.jsonl: what all ranks did, gathered and written by rank 0."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphshard.errors import InputError
from graphshard.trainer.run.metrics import Metrics
from graphshard.trainer.run.store import EPOCH_LOG, STEP_LOG
from graphshard.trainer.run.timing import ROW_SOURCES, STAGES, BatchCost, bottleneck
from graphshard.trainer.runtime.supervisor import Runtime

_GPU_STEPS_PER_FLUSH = 25  # reading a loss makes the host wait for the GPU


@dataclass(frozen=True)
class EpochWork:
    """What this rank did in an epoch's steps, since the job last started."""

    cost: BatchCost
    seeds: int
    seconds: float
    ended: float
    bytes_received: int


class Logs:
    def __init__(self, runtime: Runtime, epochs: int, steps_per_epoch: int) -> None:
        self._runtime = runtime
        self._is_writer = runtime.ranks.rank == 0
        self._totals = {"epochs": epochs, "steps": steps_per_epoch}
        self._pending: list[tuple[dict[str, Any], torch.Tensor]] = []
        self._loss_sum, self._seeds = 0.0, 0  # of the epoch so far
        self.stop_requested = False

    def state_dict(self) -> dict[str, Any]:
        assert not self._pending
        sizes = {name: self._runtime.run.durable_size(name) for name in (STEP_LOG, EPOCH_LOG) if self._is_writer}
        return {"sizes": sizes, "loss_sum": self._loss_sum, "seeds": self._seeds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Cut the files back to the checkpoint, so that no step is in them twice."""
        self._loss_sum, self._seeds = state.get("loss_sum", 0.0), state.get("seeds", 0)
        for name in (STEP_LOG, EPOCH_LOG) if self._is_writer else ():
            self._runtime.run.truncate(name, state.get("sizes", {}).get(name, 0))

    def add_step(self, epoch: int, step: int, seeds: int, loss: torch.Tensor) -> None:
        """`seeds` counts the global batch, and `loss` is this rank's `batch.mean`."""
        self._pending.append(({"epoch": epoch, "step": step, "seeds": seeds}, loss.detach()))
        if not loss.is_cuda or len(self._pending) >= _GPU_STEPS_PER_FLUSH:
            self.flush()

    def flush(self) -> None:
        """A collective. It also lets all ranks agree on whether the job was asked to stop."""
        ranks, supervisor = self._runtime.ranks, self._runtime.supervisor
        losses = torch.stack([loss for _, loss in self._pending]).tolist() if self._pending else []
        *sums, stop = ranks.sum(np.array([*losses, float(supervisor.stop_requested.is_set())])).tolist()
        self.stop_requested = stop > 0
        records = [
            {**record, "loss": total / ranks.size} for (record, _), total in zip(self._pending, sums, strict=True)
        ]
        self._pending.clear()
        for record in records:
            if not math.isfinite(record["loss"]):
                raise InputError(
                    f"The loss is {record['loss']} at step {record['step']}. Lower --lr, or scale the features "
                    "(--normalize-features)."
                )
            self._loss_sum += record["loss"] * record["seeds"]
            self._seeds += record["seeds"]
        if records and self._is_writer:
            self._runtime.run.append_lines(STEP_LOG, records)
            for record in records:
                supervisor.report({"kind": "step", **record, **self._totals})

    def end_epoch(self, epoch: int, work: EpochWork, val: Metrics) -> None:
        """A collective."""
        cost, ranks = work.cost, self._runtime.ranks
        own = [cost.seconds[stage] for stage in STAGES] + [getattr(cost.rows, source) for source in ROW_SOURCES]
        table = ranks.concatenate(np.array([[*own, work.bytes_received]], np.float64))
        seconds = dict(zip(STAGES, table.mean(0).tolist(), strict=False))
        local, cached, remote = table.sum(0)[len(STAGES) : -1].tolist()
        remote_share, hit_rate = ((cached + remote) / max(local + cached + remote, 1), cached / max(cached + remote, 1))
        record = {
            "epoch": epoch,
            "loss": self._loss_sum / self._seeds,
            "val": val,
            "seconds": work.seconds,
            "val_seconds": time.perf_counter() - work.ended,
            "seeds_per_second": work.seeds / work.seconds,
            "stage_seconds": seconds,
            "remote_share": remote_share,
            "cache_hit_rate": hit_rate,
            "bottleneck": bottleneck(seconds, remote_share, hit_rate, self._runtime.device.type == "cuda"),
            "ranks": [dict(zip((*STAGES, *ROW_SOURCES, "bytes_received"), row, strict=True)) for row in table.tolist()],
        }
        self._loss_sum, self._seeds = 0.0, 0
        if self._is_writer:
            self._runtime.run.append_lines(EPOCH_LOG, [record])
            self._runtime.supervisor.report({"kind": "epoch", **record, **self._totals})
