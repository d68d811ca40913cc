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
from graphshard.trainer.components import Components
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.explain.importance import write_importance
from graphshard.trainer.learner import Learner
from graphshard.trainer.loaders.loader import warm_up
from graphshard.trainer.models.trained import describe_embeddings, load_best
from graphshard.trainer.run.checkpoint import Checkpoints, write_tensors
from graphshard.trainer.run.events import MANY_EPOCHS, Metrics, Result, Resumed
from graphshard.trainer.run.logs import EpochWork, Logs
from graphshard.trainer.run.metrics import epoch_score
from graphshard.trainer.run.store import BREAKDOWN_FILE, METRICS_FILE, MODEL_FILE, RESULT_FILES, as_json

_CHECKPOINT_SECONDS = 5  # the least time between two epochs' checkpoints, in a run of many epochs


@dataclass
class Best:
    """The best validation epoch so far. Epoch 0 stands for a warm start's starting weights or, without `val`, none."""

    epoch: int = 0
    val: Metrics = field(default_factory=dict)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def exists(self) -> bool:
        return bool(self.epoch or self.val)

    @property
    def is_start(self) -> bool:
        return self.exists and not self.epoch


class Training(Learner):
    """One rank's part of a run. Making it is a collective, and so is `run`."""

    def __init__(self, components: Components, config: TrainConfig) -> None:
        super().__init__(components, config)
        self._client = components.client
        self._checkpoints = components.checkpoints
        self._next_checkpoint_time = 0.0
        self._logs = Logs(self._ranks, self._supervisor, config.epochs, len(self._loader))
        self._best = Best()
        self._starting_val: Metrics = {}  # of the weights of --init-from

    def run(self) -> None:
        """Resume if there is a checkpoint, train the epochs that are left, and write the results."""
        config = self._config
        self._resume()
        self._components.tell(self._task.remark())
        warm_up(self._loader)
        while not self._is_over():
            work = self._train_epoch()
            epoch = self._loader.epoch
            is_due = epoch % config.eval_every == 0 or epoch == config.epochs
            val = self._validate() if is_due else {}
            faster = self._faster_precision(work.cost.seconds["compute"] / max(work.steps, 1))
            self._logs.end_epoch(epoch, work, val, self._device.type == "cuda", faster)
            if self._wants_checkpoint():
                self._checkpoint()
        self._finish()

    def _validate(self) -> Metrics:
        """Score the weights on the validation split, and keep them if they are the best so far."""
        with self._average.in_network():
            val = self._evaluate(Split.VAL)
            # With no validation split the last weights are the result, and their average needs a place.
            is_kept = self._is_best(val) if val else self._config.weight_averaging > 0
            if is_kept:
                self._keep_as_best(val)
        return val

    def _keep_as_best(self, val: Metrics) -> None:
        self._best = Best(self._loader.epoch, val, copy.deepcopy(self._task.network.state_dict()))
        self._task.embeddings.keep_as_best()

    def _is_over(self) -> bool:
        return self._loader.epoch >= self._config.epochs or self._has_stalled()

    def _wants_checkpoint(self) -> bool:
        """A collective: whether to save at the end of this epoch. A run of many epochs skips the quick ones."""
        if self._config.epochs <= MANY_EPOCHS or self._is_over() or self._logs.stop_requested:
            return True
        return bool(self._ranks.largest(time.monotonic() >= self._next_checkpoint_time))

    def _is_best(self, val: Metrics) -> bool:
        metric = self._config.metric
        return not self._best.exists or epoch_score(val, metric) > epoch_score(self._best.val, metric)

    def _has_stalled(self) -> bool:
        """Whether --patience has run out at a validation."""
        patience = self._config.patience
        epoch = self._loader.epoch
        if not patience or not self._best.exists or epoch % self._config.eval_every:
            return False
        return epoch - self._best.epoch >= patience

    def _train_epoch(self) -> EpochWork:
        """Train on what is left of the epoch, and return what that took."""
        every = self._config.checkpoint_every
        start = time.perf_counter()
        bytes_before = self._client.bytes_received
        seeds = 0
        steps = 0
        self._model.train()
        self._clock.start_epoch()
        for batch in self._loader:
            self._clock.end("wait")
            loss = self._train_step(batch)
            del batch  # its buffers are free for the loader from here
            size = self._step.size()
            number = self._step.after.step
            seeds += size
            steps += 1
            self._logs.add_step(self._loader.epoch + 1, number, size, loss)
            if self._logs.stop_requested or (every and number % every == 0):
                self._checkpoint()
            self._clock.end("sync")
        self._logs.flush()
        self._clock.cost.read_events(self._device)
        end = time.perf_counter()
        return EpochWork(self._clock.cost, seeds, steps, end - start, end, self._client.bytes_received - bytes_before)

    def _evaluate(self, split: Split) -> Metrics:
        metrics = self._measure(split)
        if not all(map(math.isfinite, metrics.values())):
            raise InputError(f"The model's outputs on the {split.name.lower()} split are not finite. Lower --lr.")
        return metrics

    def _objects(self) -> dict[str, Any]:
        """All that a checkpoint saves and restores through `state_dict`."""
        objects = {
            "model": self._task.network,
            "optimizer": self._optimizer,
            "embeddings": self._task.embeddings,
            "loader": self._loader,
            "logs": self._logs,
        }
        if self._config.weight_averaging:
            objects["average"] = self._average
        return objects

    def _checkpoint(self) -> None:
        """Save a checkpoint, and exit if the job was asked to stop."""
        self._logs.flush()
        notes = {
            "step": self._loader.state_dict()["step"],
            "best_epoch": self._best.epoch,
            "keeps_starting_weights": self._best.is_start,
            "config": self._config.model_dump(),
            "trained_on": {**self._task.plan.graph.model_dump(exclude={"parts"}), "parts": []},
        }
        values = {"best": vars(self._best), "starting_val": self._starting_val}
        self._checkpoints.save({**self._objects(), **values}, notes)
        self._next_checkpoint_time = time.monotonic() + _CHECKPOINT_SECONDS
        if self._logs.stop_requested:
            sys.exit(STOPPED_EXIT_CODE)

    def _resume(self) -> None:
        """Go on from the last checkpoint, or else from the weights of --init-from."""
        values = self._checkpoints.restore(self._objects())
        if values:
            self._best = Best(**values["best"])
            self._starting_val = values.get("starting_val", {})
        else:
            self._logs.load_state_dict({})
            if self._config.init_from:
                self._start_from_source()
                self._validate_start()
        if self._ranks.rank == 0:
            for stale in RESULT_FILES:
                self._supervisor.run.remove(stale)
            if values:
                self._supervisor.report(Resumed(step=self._loader.state_dict()["step"]))

    def _start_from_source(self) -> None:
        supervisor = self._supervisor
        task = self._task
        source = Checkpoints(self._ranks, supervisor, self._client.local, supervisor.source)
        saved = source.choose(for_prediction=True) if supervisor.source else None
        if not saved:
            raise InputError("The run's checkpoints are gone. Give --init-from again, with another --out.")
        counts = load_best(task.network, task.embeddings, task.plan, source, saved, supervisor.exchange)
        text = f"Starting from the best weights of {self._config.init_from}."
        if counts:
            text += f" Learned embeddings of {describe_embeddings(counts)}."
        self._components.tell(text)

    def _validate_start(self) -> None:
        """Score a warm start's weights before the first step. They stay the best until an epoch beats them."""
        self._starting_val = self._evaluate(Split.VAL)
        if not self._starting_val:
            self._components.tell("There is no validation split to compare them on, so the last epoch's will be kept.")
            return
        self._keep_as_best(self._starting_val)
        self._components.tell(f"They score {self._in_words(self._starting_val)}, and stay unless an epoch beats that.")

    def _tell_of_start(self) -> None:
        """Say whether training has improved on the weights of --init-from."""
        start = self._in_words(self._starting_val)
        if self._best.is_start:
            self._components.tell(f"No epoch beat the starting weights ({start}), so this run keeps those.")
        else:
            self._components.tell(f"Epoch {self._best.epoch} beat the starting weights ({start}).")

    def _in_words(self, val: Metrics) -> str:
        """The validation metric that picks the best epoch, or all of them if it is undefined on this split."""
        names = [name for name in val if name == self._config.metric] or list(val)
        return "val " + ", ".join(f"{name} {val[name]:.4f}" for name in names)

    def _finish(self) -> None:
        """Test the best epoch's weights, and write the run's results."""
        best = self._best
        if self._starting_val:
            self._tell_of_start()
        if best.exists:
            self._task.network.load_state_dict(best.weights)
            self._task.embeddings.use_best()
        test = self._evaluate(Split.TEST)
        breakdown = self._breakdown(Split.TEST if test else Split.VAL)
        candidates = self._task.ranked_against() if best.val or test else None
        result = Result(
            val=best.val,
            test=test,
            epoch=best.epoch if best.exists else self._loader.epoch,
            ranked_against=candidates,
            starting_val=self._starting_val or None,
        )
        if best.val or test:
            result = result.model_copy(update={"baseline": self._task.baseline()})
        self._client.local.require_not_overwritten()
        if self._ranks.rank == 0:
            self._write_results(result, breakdown)
        seeds_trained = self._loader.epoch * self._sizes[Split.TRAIN]
        write_importance(self._task, self._supervisor.checkpoints, self._supervisor.run, seeds_trained)
        self._ranks.barrier()  # so that any rank can then read the result

    def _breakdown(self, split: Split) -> dict[str, Any]:
        """The content of breakdown.json, if the task has any. The test split has just been evaluated."""
        if not (self._task.plan.labels and self._sizes[split]):
            return {}
        if split != Split.TEST:
            self._evaluate(split)
        scores = self._task.breakdown()
        return {"split": split.name.lower(), **scores} if scores else {}

    def _write_results(self, result: Result, breakdown: dict[str, Any]) -> None:
        run = self._supervisor.run
        self._task.network.cpu()
        write_tensors(run, MODEL_FILE, self._task.exported())
        self._task.network.to(self._device)
        if breakdown:
            run.write(BREAKDOWN_FILE, as_json(breakdown))
        run.write(METRICS_FILE, as_json(result.model_dump(exclude_none=True)))
        self._supervisor.report(result)
