"""`Learner`: a model with its optimizer and loader. A run and each candidate of its trial are one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from graphshard.common.compiled.hashing import Purpose, stream
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Split
from graphshard.trainer.components import Components
from graphshard.trainer.config.plan import RunPlan
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.buffers import Workspace
from graphshard.trainer.loaders.batch import Batch
from graphshard.trainer.models.fused.outputs import outputs_in
from graphshard.trainer.models.wrapping import wrap
from graphshard.trainer.run.events import Metrics
from graphshard.trainer.run.lr_schedule import lr_scale
from graphshard.trainer.run.timing import BatchCost, StepClock
from graphshard.trainer.runtime.device import has_fast_bf16
from graphshard.trainer.runtime.torch_seeds import set_seed
from graphshard.trainer.sampling.seed_order import Step
from graphshard.trainer.tasks.factory import make_task
from graphshard.trainer.tasks.task import Task

_AVERAGE_WARMUP = 10  # early on, the average spans about a tenth of the steps so far
_SLOW_CPU_STEP_SECONDS = 0.05  # a quicker step is mostly Python, which no precision speeds up


class Learner:
    """One rank's part in taking steps and in scoring a split. Making it is a collective, and so are its methods."""

    def __init__(self, components: Components, config: TrainConfig, on_first_rank: bool = False) -> None:
        """With `on_first_rank`, rank 0 gets all the seeds of each step."""
        self._components = components
        self._config = config
        self._ranks = components.ranks
        self._supervisor = components.supervisor
        self._device = components.features.device

        self._task = _new_task(components, config)
        self._sizes = {split: self._task.target.size(split) for split in (Split.TRAIN, Split.VAL, Split.TEST)}
        if not self._sizes[Split.TRAIN]:
            raise InputError("Nothing of the target's type is in the train split. Check the split and --target.")
        if config.patience and not self._sizes[Split.VAL]:
            raise InputError("--patience needs a validation split, and this graph has none. Drop it, or add one.")
        self._task.fit()
        self._task.encoder.fit(components.client)

        network = self._task.network
        self._model = wrap(network, components.scratch, self._supervisor.report, torch.distributed.is_initialized())
        self._loader = self._task.loader(self._before_step, on_first_rank)
        self._optimizer = _new_optimizer(network, config)
        self._average = WeightAverage(network, config.weight_averaging)
        self._clock = StepClock(network, self._device)
        self._workspace = Workspace()

    def _epochs_done(self, step: Step) -> float:
        """How far the learning rate's schedule has come when `step` begins."""
        seeds_done = sum(step.after.taken) - step.size()
        return step.after.epoch + seeds_done / self._sizes[Split.TRAIN]

    def _before_step(self, step: Step, cost: BatchCost) -> None:
        """Set the learning rate and torch's seed from the step alone, so that a checkpoint needs neither."""
        self._step = step
        self._lr_scale = lr_scale(self._config, step.after.step, self._epochs_done(step))
        self._optimizer.param_groups[0]["lr"] = self._config.lr * self._lr_scale
        self._clock.cost.add(cost)
        set_seed(stream(Purpose.TORCH, self._config.seed, step.after.step, self._ranks.rank), self._device)

    def _train_step(self, batch: Batch) -> Tensor:
        """Update the weights and the learned embeddings on one batch, and return its loss."""
        with outputs_in(self._workspace):
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._config.precision == "bf16"):
                loss = batch.mean(self._model(batch, self._task.inputs(batch)))
            self._optimizer.zero_grad()
            loss.backward()
        self._clock.end_backward()
        self._task.embeddings.step(self._lr_scale)
        self._clock.end("sync")
        self._optimizer.step()
        self._average.update(self._step.after.step)
        self._clock.end("compute")
        return loss

    def _faster_precision(self, step_seconds: float) -> str | None:
        """A collective: the --precision that would make a step much faster, if any. It now computes for this long."""
        lacks_bf16 = self._ranks.largest(not has_fast_bf16(self._device))  # the slowest rank sets the pace
        is_on_cpu = self._device.type == "cpu"
        if is_on_cpu and (step_seconds < _SLOW_CPU_STEP_SECONDS or not self._task.encoder.is_built_in):
            return None
        if self._config.precision == "bf16":
            return "float32" if lacks_bf16 else None
        if self._config.precision == "float32":
            return None if lacks_bf16 else "bf16"
        return "float32"

    def _measure(self, split: Split) -> Metrics:
        """The metrics of the network's present weights on a split. Empty if the split is."""
        self._workspace.clear()
        if not self._sizes[split]:
            return {}
        self._task.network.eval()
        for buffer in self._task.network.buffers():  # batch norm's statistics differ a little among ranks
            self._ranks.copy_from_first(buffer)
        with torch.no_grad():
            return self._task.evaluate(split)


class WeightAverage:
    """An exponential moving average of a network's parameters. With a `decay` of 0 it keeps nothing."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self._decay = decay
        self._weights = dict(network.named_parameters()) if decay else {}
        self._averages = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Take in the weights after step number `step`, from 1. The initial weights never count."""
        decay = min(self._decay, (step - 1) / (step - 1 + _AVERAGE_WARMUP))
        for name, weight in self._weights.items():
            self._averages[name].lerp_(weight, 1 - decay)

    @contextmanager
    def in_network(self) -> Iterator[None]:
        """Within the context, the network has the averages for its weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:
        return self._averages

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, average in self._averages.items():
            average.copy_(state[name])

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self._weights.items():
            average = self._averages[name]
            self._averages[name] = weight.detach().clone()
            weight.copy_(average)


def _new_optimizer(network: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    # A group may be empty, as it is for a model that has only learned embeddings.
    groups: list[dict[str, Any]] = [{"params": list(network.parameters())}]
    if config.optimizer == "adagrad":
        return torch.optim.Adagrad(groups, config.lr, weight_decay=config.weight_decay)
    kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, config.lr, weight_decay=config.weight_decay, fused=True)


def _new_task(components: Components, config: TrainConfig) -> Task:
    if not config.labels:
        return make_task(RunPlan(config, components.manifest), components.features, components.scratch)
    from graphshard.trainer.run.run_labels import RunLabels  # loads pyarrow, which other training does without

    listed = RunLabels.read(components.supervisor.checkpoints)
    plan = RunPlan(config, listed.applied_to(components.manifest))
    return make_task(plan, components.features, components.scratch, listed)
