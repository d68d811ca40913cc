"""The training loop of `graphshard train`, the same for every task."""

import copy
import math
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from graphshard.errors import STOPPED_EXIT_CODE, InputError
from graphshard.partition.store.manifest import Split
from graphshard.trainer.api.job import Job
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.run import checkpoint
from graphshard.trainer.run.logs import EpochWork, Logs
from graphshard.trainer.run.metrics import Metrics, merit
from graphshard.trainer.run.store import METRICS_FILE, MODEL_FILE
from graphshard.trainer.run.timing import BatchCost, StepClock
from graphshard.trainer.tasks.registry import TASKS


@dataclass
class Best:
    """The best validation epoch so far."""

    epoch: int = 0
    val: Metrics = field(default_factory=dict)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)


class Training:
    def __init__(self, job: Job, config: TrainConfig) -> None:
        self._config, self._runtime = config, job._runtime
        self._task = task = TASKS[config.task](job, config, self._runtime.manifest)
        self._sizes = {split: task.size(split) for split in (Split.TRAIN, Split.VAL, Split.TEST)}
        if not self._sizes[Split.TRAIN]:
            raise InputError("Nothing of the target's type is in the train split. Check the split and --target.")
        if config.patience and not self._sizes[Split.VAL]:
            raise InputError("--patience needs a validation split, and this graph has none. Drop it, or add one.")
        self._loader = task.loader()
        self._model = job.wrap(task.network)
        self._optimizer = torch.optim.Adam(
            task.network.parameters(), config.lr, weight_decay=config.weight_decay, fused=True
        )
        self._clock = StepClock(task.network, job.device)
        self._logs = Logs(self._runtime, config.epochs, len(self._loader))
        self._best = Best()

    def run(self) -> None:
        config = self._config
        self._resume()
        while self._loader.epoch < config.epochs and not self._has_stalled():
            work = self._train_epoch()
            epoch = self._loader.epoch
            is_due = epoch % config.eval_every == 0 or epoch == config.epochs
            val = self._evaluate(Split.VAL) if is_due else {}
            if val and (
                not self._best.epoch or merit(val, config.metric or "") > merit(self._best.val, config.metric or "")
            ):
                self._best = Best(epoch, val, copy.deepcopy(self._task.network.state_dict()))
                self._task.embeddings._keep_as_best()
            self._logs.end_epoch(epoch, work, val)
            self._checkpoint()
        self._finish()

    def _has_stalled(self) -> bool:
        config, epoch = self._config, self._loader.epoch
        was_validated = bool(self._best.epoch) and epoch % config.eval_every == 0
        return bool(config.patience and was_validated and epoch - self._best.epoch >= config.patience)

    def _train_epoch(self) -> EpochWork:
        config, runtime, loader, clock = self._config, self._runtime, self._loader, self._clock
        embeddings = self._task.embeddings
        loader._cost = cost = BatchCost()
        start, received, seeds = time.perf_counter(), runtime.client.bytes_received, 0
        self._model.train()
        for batch in loader:
            clock.start()
            with torch.autocast(runtime.device.type, torch.bfloat16, enabled=config.precision == "bf16"):
                loss = batch.mean(self._model(batch, embeddings(batch)))
            self._optimizer.zero_grad()
            loss.backward()
            clock.end_backward()
            embeddings.step()
            clock.end("sync")
            self._optimizer.step()
            clock.end("compute")

            size, step = round(runtime.ranks.size / batch._scale), loader._position.step
            seeds += size
            del batch  # its buffers are free for the loader from here
            self._logs.add_step(loader.epoch + 1, step, size, loss)
            if self._logs.stop_requested or (config.checkpoint_every and step % config.checkpoint_every == 0):
                self._checkpoint()
        self._logs.flush()
        clock.drain(cost)
        end = time.perf_counter()
        return EpochWork(cost, seeds, end - start, end, runtime.client.bytes_received - received)

    def _evaluate(self, split: Split) -> Metrics:
        if not self._sizes[split]:
            return {}
        self._task.network.eval()
        for buffer in self._task.network.buffers():  # batch norm's statistics differ a little among ranks
            self._runtime.ranks.copy_from_first(buffer)
        with torch.no_grad():
            metrics = self._task.evaluate(split)
        if not all(map(math.isfinite, metrics.values())):
            raise InputError(f"The model's outputs on the {split.name.lower()} split are not finite. Lower --lr.")
        return metrics

    def _objects(self) -> dict[str, Any]:
        return {
            "model": self._task.network,
            "optimizer": self._optimizer,
            "loader": self._loader,
            "embeddings": self._task.embeddings,
            "logs": self._logs,
        }

    def _checkpoint(self) -> None:
        self._logs.flush()
        manifest = self._runtime.manifest
        notes = {
            "step": self._loader._position.step,
            "best_epoch": self._best.epoch,
            "config": self._config.model_dump(),
            "trained_on": {**manifest.model_dump(exclude={"parts"}), "parts": []},
        }
        checkpoint.save(self._runtime, {**self._objects(), "best": vars(self._best)}, notes)
        if self._logs.stop_requested:
            sys.exit(STOPPED_EXIT_CODE)

    def _resume(self) -> None:
        runtime = self._runtime
        values = checkpoint.restore(runtime, checkpoint.choose(runtime), self._objects())
        if values:
            self._best = Best(**values["best"])
        else:
            self._logs.load_state_dict({})
        if runtime.ranks.rank == 0:
            for stale in (METRICS_FILE, MODEL_FILE):
                runtime.run.remove(stale)
            if values:
                runtime.supervisor.report({"kind": "resumed", "step": self._loader._position.step})

    def _finish(self) -> None:
        task, runtime = self._task, self._runtime
        if self._best.epoch:
            task.network.load_state_dict(self._best.weights)
            task.embeddings._use_best()
        result = {
            "val": self._best.val,
            "test": self._evaluate(Split.TEST),
            "epoch": self._best.epoch or self._loader.epoch,
        }
        runtime.client.local.require_not_overwritten()
        if result["val"] or result["test"]:
            result |= task.notes()
        if runtime.ranks.rank == 0:
            network = task.network.cpu()
            weights = {"model": network.encoder.own_module().state_dict(), "head": network.head.state_dict()}
            checkpoint.write_tensors(runtime.run, MODEL_FILE, weights)
            runtime.run.write_json(METRICS_FILE, result)
            runtime.supervisor.report({"kind": "result", **result})
