"""The reasons for a loaded model's predictions."""

import warnings

import pyarrow as pa

from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.launcher.api.scoring.questions import ORIGIN, Question
from graphshard.launcher.api.scoring.scorer import Scorer
from graphshard.launcher.workflows.explanation import require_explainable
from graphshard.trainer.config.settings import ExplainConfig
from graphshard.trainer.explain.explainer import Explainer
from graphshard.trainer.run.run_labels import RunLabels
from graphshard.trainer.run.url_store import open_store
from graphshard.trainer.targets.times import given_times


class Reasons:
    """Finds what is typical at the first call, so that a model which only predicts pays nothing."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._explainer: Explainer | None = None

    def of(self, question: Question, reasons: int, label: str | int | None) -> pa.Table:
        """The table of `graphshard explain`, for the IDs or pairs of `question`."""
        scorer = self._scorer
        require_explainable(scorer.plan)
        if scorer.plan.seeds_are_edges and question.ids is not None:
            raise InputError("This model predicts pairs of nodes. Call explain_pairs(src, dst).")
        request = validate(ExplainConfig, {"queries": ORIGIN, "reasons": reasons, "label": label}, "explain")
        explainer = self._explainer or self._new_explainer()
        with scorer.prepared(question) as asked:
            if not len(asked.table):
                raise InputError(f"{' '.join(asked.remarks)} No row is left to explain. Check the IDs.")
            tables = list(explainer.explain(request, asked.table))
            remarks = [*asked.remarks, scorer.task.target.times.warning(given_times(asked.table)), explainer.remark()]
        for remark in filter(None, remarks):
            warnings.warn(remark, stacklevel=3)
        return pa.concat_tables(tables)

    def _new_explainer(self) -> Explainer:
        scorer = self._scorer
        listed = RunLabels.read(open_store(scorer.location)) if scorer.plan.config.labels else None
        with scorer.prepared(scorer.some_question()):  # a turn with the model, without any call's new rows
            self._explainer = Explainer(scorer.task, listed)
        return self._explainer
