"""log.jsonl and epochs.jsonl: what all ranks did, gathered and written by rank 0."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
_RANK_COLUMNS = (*STAGES, *ROW_SOURCES, "bytes_received")


@dataclass(frozen=True)
class EpochWork:
    """What this rank did in an epoch's steps, since the job last started."""

    cost: BatchCost
    seeds: int
    steps: int
    seconds: float
    ended: float
    bytes_received: int


class _PendingStep(NamedTuple):
    epoch: int
    step: int
    seeds: int
    loss: torch.Tensor  # this rank's, still on its device


class Logs:
    """Writes the run's two logs, and reports their lines to the supervisor. Its state goes in checkpoints."""

    def __init__(self, ranks: Ranks, supervisor: Supervisor, epochs: int, steps_per_epoch: int) -> None:
        self._ranks = ranks
        self._supervisor = supervisor
        self._total_epochs = epochs
        self._total_steps = epochs * steps_per_epoch
        self._files = (STEP_LOG, EPOCH_LOG) if ranks.rank == 0 else ()
        self._pending: list[_PendingStep] = []
        self._epoch_loss_sum = 0.0
        self._epoch_seeds = 0
        self.stop_requested = False

    def state_dict(self) -> dict[str, Any]:
        assert not self._pending
        sizes = {name: self._supervisor.run.truncate(name, None) for name in self._files}
        return {"sizes": sizes, "loss_sum": self._epoch_loss_sum, "seeds": self._epoch_seeds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Truncate the logs to their size at the checkpoint, so that no step is logged twice. {} empties them."""
        self._epoch_loss_sum = state.get("loss_sum", 0.0)
        self._epoch_seeds = state.get("seeds", 0)
        for name in self._files:
            self._supervisor.run.truncate(name, state.get("sizes", {}).get(name, 0))

    def add_step(self, epoch: int, step: int, seeds: int, loss: torch.Tensor) -> None:
        """Record a step. `seeds` is the global batch size, and `loss` is this rank's `batch.mean`."""
        self._pending.append(_PendingStep(epoch, step, seeds, loss.detach()))
        if not loss.is_cuda or len(self._pending) >= _GPU_STEPS_PER_FLUSH:
            self.flush()

    def flush(self) -> None:
        """A collective that writes the pending steps. In it all ranks also agree on whether to stop."""
        own_losses = torch.stack([pending.loss for pending in self._pending]).tolist() if self._pending else []
        own_stop = float(self._supervisor.stop_requested.is_set())
        *loss_sums, stops = self._ranks.sum(np.array([*own_losses, own_stop])).tolist()
        self.stop_requested = stops > 0
        lines = []
        for (epoch, step, seeds, _), loss_sum in zip(self._pending, loss_sums, strict=True):
            loss = loss_sum / self._ranks.size
            if not math.isfinite(loss):
                raise InputError(
                    f"The loss is {loss} at step {step}. Lower --lr, or scale the features (--normalize-features)."
                )
            self._epoch_loss_sum += loss * seeds
            self._epoch_seeds += seeds
            lines.append(StepDone(epoch=epoch, step=step, seeds=seeds, loss=loss, total_steps=self._total_steps))
        self._pending.clear()
        self._write(STEP_LOG, lines)

    def end_epoch(self, epoch: int, work: EpochWork, val: Metrics, on_gpu: bool, precision: str | None) -> None:
        """A collective that writes the epoch's line. `precision` is one that would make the model much faster."""
        by_rank = self._work_by_rank(work)
        totals = {column: sum(rank[column] for rank in by_rank) for column in _RANK_COLUMNS}
        stage_seconds = {stage: totals[stage] / len(by_rank) for stage in STAGES}
        foreign_rows = totals["cached"] + totals["remote"]
        remote_share = foreign_rows / max(totals["local"] + foreign_rows, 1)
        hit_rate = totals["cached"] / max(foreign_rows, 1)
        input_nodes = self._ranks.sum(np.array([work.cost.input_nodes]))[0]
        line = EpochDone(
            epoch=epoch,
            loss=self._epoch_loss_sum / self._epoch_seeds,
            val=val,
            seconds=work.seconds,
            val_seconds=time.perf_counter() - work.ended,
            seeds_per_second=work.seeds / work.seconds,
            stage_seconds=stage_seconds,
            remote_share=remote_share,
            cache_hit_rate=hit_rate,
            input_nodes=input_nodes / max(work.steps * len(by_rank), 1),
            received_bytes=int(totals["bytes_received"]),
            bottleneck=bottleneck(stage_seconds, remote_share, hit_rate, on_gpu, precision),
            ranks=by_rank,
            total_epochs=self._total_epochs,
        )
        self._epoch_loss_sum = 0.0
        self._epoch_seeds = 0
        self._write(EPOCH_LOG, [line])

    def _work_by_rank(self, work: EpochWork) -> list[dict[str, float]]:
        """A collective. Returns each rank's seconds in each stage, rows from each source, and bytes received."""
        seconds = [work.cost.seconds[stage] for stage in STAGES]
        rows = [work.cost.rows[source] for source in ROW_SOURCES]
        table = self._ranks.concatenate(np.array([[*seconds, *rows, work.bytes_received]], np.float64))
        return [dict(zip(_RANK_COLUMNS, row, strict=True)) for row in table.tolist()]

    def _write(self, name: str, events: Sequence[Message]) -> None:
        if not (events and self._files):
            return
        records = [event.model_dump(exclude={"total_steps", "total_epochs"}) for event in events]
        text = "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)
        self._supervisor.run.append(name, text.encode())
        for event in events:
            self._supervisor.report(event)
