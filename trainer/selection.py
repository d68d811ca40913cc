"""Starts a run: tries the candidates of the rules on validation, if there are several, and trains the best."""

import gc
import json
import math
import sys
from collections.abc import Iterator

from graphshard.common.files import fingerprint_of
from graphshard.errors import STOPPED_EXIT_CODE, InputError
from graphshard.partition.store.manifest import Split
from graphshard.trainer.components import Components
from graphshard.trainer.config.rules.record import Choices, Contender
from graphshard.trainer.config.rules.trial import VALIDATION_SEEDS, step_size
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.learner import Learner
from graphshard.trainer.loop import Training
from graphshard.trainer.run.events import Chosen, Metrics, Trying
from graphshard.trainer.run.metrics import LOWER_IS_BETTER, epoch_score
from graphshard.trainer.run.store import CHOICES_FILE, LABELS_FILE, TRIAL_FILE, as_json
from graphshard.trainer.sampling.seed_order import Step


def train(components: Components, config: TrainConfig, choices: Choices | None) -> Training:
    """A collective: train to the end with `config` or, given `choices`, with the best of their candidates."""
    training = Training(components, choose(components, choices) if choices else config)
    training.run()
    return training


def choose(components: Components, choices: Choices) -> TrainConfig:
    """A collective: hold the trial if there is one, write choices.json, and return the winner's settings."""
    if choices.has_trial:
        choices = _after_trial(components, choices)
    _record(components, choices)
    return choices.winner.config


class _Trial(Learner):
    """A candidate's short training.

    Rank 0 takes all the seeds of a step, in the global order. So even dropout is the same on any cluster shape.
    """

    def __init__(self, components: Components, contender: Contender) -> None:
        self._steps = contender.trial_steps
        self._validations = contender.trial_validations
        config = contender.config
        changes = {
            "shuffle": "global",
            "global_batch_size": step_size(config),
            "warmup_steps": min(config.warmup_steps, self._steps // 4),
        }
        super().__init__(components, config.model_copy(update=changes), on_first_rank=True)
        self._task.limit_validation(VALIDATION_SEEDS)

    def best_metrics(self) -> Metrics:
        """Take the steps. Returns the best validation metrics on the way, or {} if none were finite."""
        due = {self._steps * count // self._validations for count in range(1, self._validations + 1)}
        found = []
        for step in self._take_steps():
            if step in due:
                with self._average.in_network():
                    found.append(self._measure(Split.VAL))
        finite = [metrics for metrics in found if all(map(math.isfinite, metrics.values()))]
        return max(finite, key=lambda metrics: epoch_score(metrics, self._config.metric), default={})

    def _epochs_done(self, step: Step) -> float:
        """The whole schedule is squeezed into the trial's steps."""
        return self._config.epochs * (step.after.step - 1) / self._steps

    def _take_steps(self) -> Iterator[int]:
        """Yield the number of each step, once it is taken. Exits if the job is asked to stop."""
        while True:
            self._clock.start_epoch()
            for batch in self._loader:
                self._model.train()
                self._train_step(batch)
                del batch  # its buffers are free for the loader from here
                if self._ranks.largest(self._supervisor.stop_requested.is_set()):
                    sys.exit(STOPPED_EXIT_CODE)
                yield self._step.after.step
                if self._step.after.step == self._steps:
                    return


def _after_trial(components: Components, choices: Choices) -> Choices:
    """`choices` with each candidate's score, and the best one kept. None that an earlier job scored runs again."""
    progress = _Progress(components, choices)
    scores = progress.read()
    total = len(choices.candidates)
    for contender in choices.candidates[len(scores) :]:
        if components.ranks.rank == 0:
            event = Trying(name=contender.name, steps=contender.trial_steps, done=len(scores), total=total)
            components.supervisor.report(event)
        scores.append(_Trial(components, contender).best_metrics())
        gc.collect()  # a learner and its loader refer to each other, and may hold large embeddings
        progress.write(scores)

    kept = _best_position(scores, choices.winner.config.metric or "", choices.margin)
    tried = [each.model_copy(update={"val": val}) for each, val in zip(choices.candidates, scores, strict=True)]
    return Choices(candidates=tried, margin=choices.margin, kept=kept)


def _best_position(scores: list[Metrics], metric: str, margin: float) -> int:
    """The candidate with the best score, unless it beats the first by less than that share of the first one's error."""
    scored = [position for position, metrics in enumerate(scores) if metrics]
    best = max(scored, key=lambda position: epoch_score(scores[position], metric), default=0)
    first = scores[0].get(metric)
    if first is None:
        return best
    # A rate near 0, as recall often is, varies as little as one near 1.
    error = first if metric in LOWER_IS_BETTER else min(abs(first), 1 - first)
    return best if abs(scores[best][metric] - first) > margin * error else 0


class _Progress:
    """trial.json: the scores so far, beside the checkpoints. They count only for the same candidates and data."""

    def __init__(self, components: Components, choices: Choices) -> None:
        self._ranks = components.ranks
        self._supervisor = components.supervisor
        self._store = components.supervisor.checkpoints
        labels = self._store.checksum(LABELS_FILE) if choices.winner.config.labels else None
        about = {"graph": components.manifest.fingerprint, "labels": labels, **choices.model_dump(mode="json")}
        self._fingerprint = fingerprint_of(about)

    def read(self) -> list[Metrics]:
        try:
            content = json.loads(self._store.read(TRIAL_FILE))
            return list(content["scores"]) if content["of"] == self._fingerprint else []
        except (InputError, ValueError, KeyError, TypeError):
            return []  # it is absent or damaged, and the trial gives the same scores again

    def write(self, scores: list[Metrics]) -> None:
        if self._ranks.rank == 0:
            self._supervisor.before_save()
            self._store.write(TRIAL_FILE, as_json({"of": self._fingerprint, "scores": scores}))


def _record(components: Components, choices: Choices) -> None:
    """Write choices.json in the run folder and beside the checkpoints, and report the choices."""
    if components.ranks.rank != 0:
        return
    supervisor = components.supervisor
    content = as_json(choices.model_dump(mode="json"))
    supervisor.run.write(CHOICES_FILE, content)
    if supervisor.shared:
        supervisor.shared.write(CHOICES_FILE, content)
    supervisor.report(Chosen(choices=choices))
