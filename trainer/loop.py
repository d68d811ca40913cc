"""The training loop of `graphshard train`, the same for every task."""

import copy
import math
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.errors import STOPPED_EXIT_CODE, InputError
from graphshard.partition.store.manifest import Split
from graphshard.trainer.components import Components
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.loaders.loader import rehearse
from graphshard.trainer.models.wrapping import wrap
from graphshard.trainer.run.checkpoint import Checkpoints, write_tensors
from graphshard.trainer.run.events import Metrics, Notice, Result, Resumed
from graphshard.trainer.run.logs import EpochWork, Logs
from graphshard.trainer.run.lr_schedule import lr_scale
from graphshard.trainer.run.metrics import merit
from graphshard.trainer.run.store import BREAKDOWN_FILE, METRICS_FILE, MODEL_FILE, RESULT_FILES, as_json
from graphshard.trainer.run.timing import BatchCost, StepClock
from graphshard.trainer.runtime.torch_seeds import set_seed
from graphshard.trainer.sampling.seeds import Step
from graphshard.trainer.tasks.registry import TASKS
from graphshard.trainer.tasks.task import Task
from graphshard.trainer.tasks.trained import describe_embeddings, load_best


@dataclass
class Best:
    """The best validation epoch so far."""

    epoch: int = 0
    val: Metrics = field(default_factory=dict)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)


def _task_for(own: Components, config: TrainConfig) -> Task:
    if not config.labels:
        return TASKS[config.task](own.features, own.scratch, config, own.manifest)
    from graphshard.trainer.run.run_labels import RunLabels  # these load pyarrow, which other training does without
    from graphshard.trainer.tasks.listed_labels import ListedLabelsTask

    return ListedLabelsTask(own.features, own.scratch, config, RunLabels.read(own.supervisor.checkpoints))


class Training:
    def __init__(self, own: Components, config: TrainConfig) -> None:
        self._config, self._ranks, self._supervisor = config, own.ranks, own.supervisor
        self._client, self._device, self._checkpoints = own.client, own.features.device, own.checkpoints
        self._task = task = _task_for(own, config)
        self._sizes = {split: task.size(split) for split in (Split.TRAIN, Split.VAL, Split.TEST)}
        if not self._sizes[Split.TRAIN]:
            raise InputError("Nothing of the target's type is in the train split. Check the split and --target.")
        if config.patience and not self._sizes[Split.VAL]:
            raise InputError("--patience needs a validation split, and this graph has none. Drop it, or add one.")
        self._model = wrap(task.network, own.scratch, own.supervisor.report, torch.distributed.is_initialized())
        self._loader = task.loader(self._before_step)
        self._optimizer = torch.optim.Adam(
            task.network.parameters(), config.lr, weight_decay=config.weight_decay, fused=True
        )
        self._clock = StepClock(task.network, self._device)
        self._logs = Logs(own.ranks, own.supervisor, config.epochs, len(self._loader))
        self._best = Best()

    def run(self) -> None:
        config = self._config
        self._resume()
        rehearse(self._loader)
        while self._loader.epoch < config.epochs and not self._has_stalled():
            work = self._train_epoch()
            epoch = self._loader.epoch
            is_due = epoch % config.eval_every == 0 or epoch == config.epochs
            val = self._evaluate(Split.VAL) if is_due else {}
            if val and (not self._best.epoch or merit(val, config.metric) > merit(self._best.val, config.metric)):
                self._best = Best(epoch, val, copy.deepcopy(self._task.network.state_dict()))
                self._task.embeddings.keep_as_best()
            self._logs.end_epoch(epoch, work, val, self._device.type == "cuda")
            self._checkpoint()
        self._finish()

    def _has_stalled(self) -> bool:
        config, epoch = self._config, self._loader.epoch
        was_validated = bool(self._best.epoch) and epoch % config.eval_every == 0
        return bool(config.patience and was_validated and epoch - self._best.epoch >= config.patience)

    def _before_step(self, step: Step, cost: BatchCost) -> None:
        """Sets the learning rate and torch's seed from the step alone, so that a checkpoint needs neither."""
        self._step, after = step, step.after
        done = after.epoch + (sum(after.taken) - step.size()) / self._sizes[Split.TRAIN]
        self._lr_scale = lr_scale(self._config, after.step, done)
        self._optimizer.param_groups[0]["lr"] = self._config.lr * self._lr_scale
        self._clock.cost.add(cost)
        set_seed(stream(Purpose.TORCH, self._config.seed, step.after.step, self._ranks.rank), self._device)

    def _train_epoch(self) -> EpochWork:
        config, clock = self._config, self._clock
        start, received, seeds, steps = time.perf_counter(), self._client.bytes_received, 0, 0
        self._model.train()
        clock.start_epoch()
        for batch in self._loader:
            clock.end("wait")
            with torch.autocast(self._device.type, torch.bfloat16, enabled=config.precision == "bf16"):
                loss = batch.mean(self._model(batch, self._task.inputs(batch)))
            self._optimizer.zero_grad()
            loss.backward()
            clock.end_backward()
            self._task.embeddings.step(self._lr_scale)
            clock.end("sync")
            self._optimizer.step()
            clock.end("compute")

            size, step = self._step.size(), self._step.after.step
            seeds, steps = seeds + size, steps + 1
            del batch  # its buffers are free for the loader from here
            self._logs.add_step(self._loader.epoch + 1, step, size, loss)
            if self._logs.stop_requested or (config.checkpoint_every and step % config.checkpoint_every == 0):
                self._checkpoint()
            clock.end("sync")
        self._logs.flush()
        clock.cost.read_events(self._device)
        end = time.perf_counter()
        return EpochWork(clock.cost, seeds, steps, end - start, end, self._client.bytes_received - received)

    def _evaluate(self, split: Split) -> Metrics:
        if not self._sizes[split]:
            return {}
        self._task.network.eval()
        for buffer in self._task.network.buffers():  # batch norm's statistics differ a little among ranks
            self._ranks.copy_from_first(buffer)
        with torch.no_grad():
            metrics = self._task.evaluate(split)
        if not all(map(math.isfinite, metrics.values())):
            raise InputError(f"The model's outputs on the {split.name.lower()} split are not finite. Lower --lr.")
        return metrics

    def _objects(self) -> dict[str, Any]:
        learned = {"model": self._task.network, "optimizer": self._optimizer, "embeddings": self._task.embeddings}
        return {**learned, "loader": self._loader, "logs": self._logs}

    def _checkpoint(self) -> None:
        self._logs.flush()
        notes = {
            "step": self._loader.state_dict()["step"],
            "best_epoch": self._best.epoch,
            "config": self._config.model_dump(),
            "trained_on": {**self._task.trained_on.model_dump(exclude={"parts"}), "parts": []},
        }
        self._checkpoints.save({**self._objects(), "best": vars(self._best)}, notes)
        if self._logs.stop_requested:
            sys.exit(STOPPED_EXIT_CODE)

    def _resume(self) -> None:
        if values := self._checkpoints.restore(self._objects()):
            self._best = Best(**values["best"])
        else:
            self._logs.load_state_dict({})
            if self._config.init_from:
                self._start_from_source()
        if self._ranks.rank == 0:
            for stale in RESULT_FILES:
                self._supervisor.run.remove(stale)
            if values:
                self._supervisor.report(Resumed(step=self._loader.state_dict()["step"]))

    def _start_from_source(self) -> None:
        supervisor = self._supervisor
        source = Checkpoints(self._ranks, supervisor, self._client.local, supervisor.source)
        if not (supervisor.source and (saved := source.choose(for_prediction=True))):
            raise InputError("The run's checkpoints are gone. Give --init-from again, with another --out.")
        counts = load_best(self._task, source, saved, supervisor.exchange)
        if self._ranks.rank == 0:
            text = f" Learned embeddings of {describe_embeddings(counts)}." if counts else ""
            supervisor.report(Notice(text=f"Starting from the best weights of {self._config.init_from}.{text}"))

    def _finish(self) -> None:
        task, best = self._task, self._best
        if best.epoch:
            task.network.load_state_dict(best.weights)
            task.embeddings.use_best()
        test = self._evaluate(Split.TEST)
        breakdown = self._breakdown(Split.TEST if test else Split.VAL)
        candidates = task.ranked_against() if best.val or test else None
        result = Result(val=best.val, test=test, epoch=best.epoch or self._loader.epoch, ranked_against=candidates)
        self._client.local.require_not_overwritten()
        if self._ranks.rank == 0:
            network = task.network.cpu()
            head = {name: weight.detach() for name, weight in network.head.named_parameters()}
            weights = {"model": network.encoder.own_module().state_dict(), "head": head}
            write_tensors(self._supervisor.run, MODEL_FILE, weights)
            network.to(self._device)
            if breakdown:
                self._supervisor.run.write(BREAKDOWN_FILE, as_json(breakdown))
            self._supervisor.run.write(METRICS_FILE, as_json(result.model_dump(exclude_none=True)))
            self._supervisor.report(result)
        self._ranks.barrier()  # so that any rank can then read the result

    def _breakdown(self, split: Split) -> dict[str, Any] | None:
        """Each class's scores and the baseline's, for a task with labels. The test split has just been evaluated."""
        if not (self._task.objective and self._sizes[split]):
            return None
        if split != Split.TEST:
            self._evaluate(split)
        return {"split": split.name.lower(), **self._task.breakdown()}
