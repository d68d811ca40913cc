"""`graphshard.labels`, `graphshard.train`, `graphshard.tune`, `graphshard.evaluate` and `graphshard.predict`."""

import os
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Unpack

from graphshard.common.files import needing_room
from graphshard.errors import ClusterError, InputError
from graphshard.launcher.api.keywords import PredictKeywords, StrPath, TrainKeywords
from graphshard.launcher.api.model_classes import with_named_model
from graphshard.launcher.job.signals import Interrupted
from graphshard.launcher.protocol.failures import Failure


@dataclass(frozen=True)
class Run:
    """A finished training run. It can stand wherever the path of a run folder can.

    Attributes:
        folder: The run folder.
        metrics: The content of its metrics.json: the best `epoch`, and its `val` and `test` metrics.

    Example:
        print(run.metrics["test"]["accuracy"])
    """

    folder: Path
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.folder)


def labels(
    graph: StrPath | Mapping[str, Any],
    *,
    for_: str,
    from_: str,
    label: str,
    within: str | float,
    out: StrPath,
    **settings: Any,
) -> dict[str, Any]:
    """Write labels over time as `graphshard labels` does, and return the figures that it prints.

    Args:
        graph: A graph.yaml, or a dict like it, where a `file` may be a DataFrame or an Arrow table.
        for_: The node type to ask about.
        from_: The table whose rows answer the question.
        label: A SQL aggregate over a node's rows in a window.
        within: The length of a window, such as `90d`.
        out: The .parquet file to write.
        **settings: The command's other flags, with underscores for hyphens.

    Returns:
        The labels' `kind`, the `every`, `val_from` and `test_from` that were used, and for each of `train`, `val` and
        `test` its `rows`, its `times`, and its `positive_rate` or `mean`.

    Example:
        gs.labels("graph.yaml", for_="customers", from_="orders", label="count(*) = 0", within="90d", out="l.parquet")
    """
    from graphshard.launcher.report.cut_progress import CutProgress
    from graphshard.launcher.workflows.settings import settings_from
    from graphshard.partition.questions.options import LabelOptions, require_duckdb

    options = settings_from(LabelOptions, {"label": label, "within": within, **settings})
    require_duckdb()
    from graphshard.partition.questions.labelling import write_labels

    with public_errors(), CutProgress(has_bars=False) as progress:
        outcome = write_labels(graph, for_, from_, Path(out), options, progress)
    for remark in outcome.remarks:
        warnings.warn(remark, stacklevel=2)
    return outcome.summary


def train(parts: StrPath, *, out: StrPath, config: StrPath | None = None, **settings: Unpack[TrainKeywords]) -> Run:
    """Train a model as `graphshard train` does, or resume training it, and return the run.

    The trainers are processes of their own, which an interrupt ends. Under torchrun, every rank must call it.

    Args:
        parts: The folder that `partition` wrote.
        out: The run folder.
        config: A YAML file of settings. Keyword arguments override it.
        **settings: The command's other flags, with underscores for hyphens. `model` may also be a class.

    Example:
        run = gs.train("parts/", out="run/", model="sage", fanout=[10, 10], epochs=5, local_hosts=2)
    """
    from graphshard.launcher.workflows import training

    with public_errors():
        metrics = training.train(Path(parts), Path(out), optional_path(config), with_named_model(settings))
    return Run(Path(out).absolute(), metrics)


def tune(
    parts: StrPath,
    *,
    out: StrPath,
    trials: int,
    space: StrPath | Mapping[str, Any] | None = None,
    config: StrPath | None = None,
    **settings: Unpack[TrainKeywords],
) -> Run:
    """Search for better settings as `graphshard tune` does, or resume the search, and return the best run.

    Args:
        parts: The folder that `partition` wrote.
        out: The search's folder.
        trials: How many runs in all. The first has the defaults.
        space: The settings to search, each with a list of values or with `low`, `high` and `log`; or a YAML file.
        config: A YAML file of fixed settings. Keyword arguments override it.
        **settings: As for `train`. Each fixes its setting for all trials.

    Example:
        best = gs.tune("parts/", out="search/", trials=20, space={"hidden": [64, 128], "fanout": [[10], [10, 10]]})
    """
    from graphshard.launcher.workflows.tuning import search
    from graphshard.launcher.workflows.tuning.record import BEST_FOLDER

    given_space = space if isinstance(space, Mapping) else optional_path(space)
    with public_errors():
        metrics = search.tune(
            Path(parts), Path(out), trials, given_space, optional_path(config), with_named_model(settings)
        )
    return Run(Path(out).absolute() / BEST_FOLDER, metrics)


def evaluate(
    run: StrPath,
    *,
    graph: StrPath | None = None,
    labels: StrPath | None = None,
    model: str | None = None,
    **settings: Unpack[PredictKeywords],
) -> dict[str, Any]:
    """Score a trained model as `graphshard evaluate` does, and return what its metrics.json would hold.

    Nothing in the run changes. Under torchrun, every rank must call it.

    Args:
        run: The folder that `train` wrote.
        graph: Other parts, whose types and columns have the same names.
        labels: Other labels, as for `train`. Without a `split` column, all are of the test.
        model: FILE.py:Class, if your model's file has moved.
        **settings: The command's other flags, with underscores for hyphens.

    Example:
        print(gs.evaluate("run/", graph="this-week/")["test"]["roc_auc"])
    """
    from graphshard.launcher.workflows import evaluation

    with public_errors():
        return evaluation.evaluate(
            Path(run), evaluation.Scored(optional_path(graph), optional_path(labels), model), settings
        )


def predict(
    run: StrPath,
    *,
    out: StrPath,
    graph: StrPath | None = None,
    embeddings: bool = False,
    pairs: StrPath | None = None,
    nodes: StrPath | None = None,
    top_k: int | None = None,
    known: Literal["train", "all"] | None = None,
    new: Mapping[str, StrPath] | None = None,
    unknown: Literal["error", "skip", "new"] = "error",
    model: str | None = None,
    force: bool = False,
    allow_formulas: bool = False,
    **settings: Unpack[PredictKeywords],
) -> Path:
    """Write a trained model's predictions as `graphshard predict` does, and return the file's path.

    Under torchrun, every rank must call it. None returns before rank 0 has written the file.

    Args:
        run: The folder that `train` wrote.
        out: The .parquet, .csv or .xlsx file to write.
        graph: Other parts, whose types and columns have the same names.
        embeddings: Add each node's embedding.
        pairs: For link and edge models: a table of the `src`, `dst` pairs to score.
        nodes: A table with `id`: the nodes to label, or to find partners for.
        top_k: For link models: how many partners. By default 10. Without `nodes`, every source gets them.
        known: For link models: the edges whose partners to leave out. By default all.
        new: A file of rows that the parts lack, for each of some tables of graph.yaml.
        unknown: For an ID that nothing describes: raise, `skip` its rows, or score it as a `new` node.
        model: FILE.py:Class, if your model's file has moved.
        force: Replace `out`.
        allow_formulas: Write a .csv although a spreadsheet would run some of its cells as formulas.
        **settings: The command's other flags, with underscores for hyphens.

    Example:
        gs.predict("run/", out="predictions.parquet", local_hosts=2)
    """
    from graphshard.launcher.workflows import prediction

    asked = prediction.Asked(
        graph=optional_path(graph),
        embeddings=embeddings,
        pairs=optional_path(pairs),
        nodes=optional_path(nodes),
        top_k=top_k,
        known=known,
        model=model,
        force=force,
        allow_formulas=allow_formulas,
        unknown=unknown,
        new=[(table, os.fspath(file)) for table, file in (new or {}).items() if optional_path(file)],
    )
    with public_errors():
        prediction.predict(Path(run), Path(out), asked, settings)
    return Path(out).absolute()


def optional_path(given: StrPath | None) -> Path | None:
    if not isinstance(given, str | os.PathLike | None):
        raise InputError(f"Expected a path, not a {type(given).__name__}. For IDs in memory, use gs.load(run).predict.")
    return None if given is None else Path(given)


@contextmanager
def public_errors() -> Iterator[None]:
    """Raise another process's error as its public class, and hand a signal on once the job has cleaned up."""
    try:
        with needing_room("a file"):
            yield
    except Failure as failure:
        kind = InputError if failure.exit_code == InputError.exit_code else ClusterError
        error = kind(str(failure))
        error.exit_code = failure.exit_code
        raise error from None
    except Interrupted as interrupted:
        if interrupted.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        signal.raise_signal(interrupted.number)
        raise
