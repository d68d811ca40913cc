"""Asks Optuna for a trial's settings, and whether to prune it. No other module imports Optuna."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from graphshard.errors import InputError
from graphshard.launcher.workflows.tuning.record import Trial
from graphshard.launcher.workflows.tuning.space import Range, Space

Curve = Mapping[int, float]  # for each validated epoch, the best score up to it

_RANDOM_TRIALS = 5  # before the sampler learns from the scores
_FINISHED_BEFORE_PRUNING = 3
_SAFE_SHARE = 0.25  # of the first trial's epochs, in which no trial is pruned


def require_optuna() -> None:
    try:
        import optuna  # noqa: F401
    except ImportError:
        raise InputError("`tune` needs Optuna. Install it with `pip install 'graphshard[tune]'`.") from None


class NextTrial:
    """The trial after the `earlier` ones, each given with its curve.

    The study is built anew from them, so a resumed search goes on as an unbroken one does, and no database is kept.

    Attributes:
        settings: Its value of each setting in the space.
    """

    def __init__(self, space: Space, earlier: Sequence[tuple[Trial, Curve]], lower_is_better: bool, seed: int) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space = space
        self._distributions = {name: _distribution(values) for name, values in space.items()}
        first_epochs = max(earlier[0][1], default=0)
        study = optuna.create_study(
            direction="minimize" if lower_is_better else "maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed + len(earlier)),
            pruner=optuna.pruners.MedianPruner(_FINISHED_BEFORE_PRUNING, int(_SAFE_SHARE * first_epochs) + 1),
        )
        study.add_trials([self._frozen(trial, curve) for trial, curve in earlier])
        self._trial = study.ask(self._distributions)
        self._last_reported = 0
        self.settings = {
            name: value if isinstance(space[name], Range) else json.loads(value)
            for name, value in self._trial.params.items()
        }

    def lags_behind(self, curve: Curve) -> bool:
        """Whether the trial, with this curve so far, is worse than the median of the finished ones at its epoch."""
        for epoch, score in curve.items():
            if epoch > self._last_reported:
                self._trial.report(score, epoch)
                self._last_reported = epoch
        return bool(self._trial.should_prune())

    def _frozen(self, trial: Trial, curve: Curve) -> Any:
        import optuna

        states = optuna.trial.TrialState
        params = {
            name: value if isinstance(self._space[name], Range) else _as_text(value)
            for name, value in trial.settings.items()
        }
        # The sampler ignores a failure, and would try its settings again. It avoids a pruned trial's.
        return optuna.trial.create_trial(
            state=states.COMPLETE if trial.state == "finished" else states.PRUNED,
            value=trial.score,
            params=params,
            distributions={name: self._distributions[name] for name in params},
            intermediate_values={} if trial.state == "failed" else dict(curve),
        )


def _distribution(values: Range | list[Any]) -> Any:
    from optuna import distributions

    if not isinstance(values, Range):
        return distributions.CategoricalDistribution([_as_text(value) for value in values])
    if values.is_whole:
        return distributions.IntDistribution(int(values.low), int(values.high), log=values.log)
    return distributions.FloatDistribution(values.low, values.high, log=values.log)


def _as_text(value: Any) -> str:
    """Optuna's categories cannot be lists, as a fan-out is."""
    return json.dumps(value, sort_keys=True)
