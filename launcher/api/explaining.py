"""`graphshard.explain`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Unpack

from graphshard.launcher.api.commands import optional_path, public_errors
from graphshard.launcher.api.keywords import PredictKeywords, StrPath
from graphshard.trainer.config.settings import DEFAULT_REASONS


def explain(
    run: StrPath,
    *,
    out: StrPath,
    nodes: StrPath | None = None,
    pairs: StrPath | None = None,
    html: StrPath | None = None,
    reasons: int = DEFAULT_REASONS,
    label: str | int | None = None,
    top_k: int | None = None,
    graph: StrPath | None = None,
    new: Mapping[str, StrPath] | None = None,
    unknown: Literal["error", "skip", "new"] = "error",
    model: str | None = None,
    force: bool = False,
    allow_formulas: bool = False,
    **settings: Unpack[PredictKeywords],
) -> Path:
    """Write the reasons for a trained model's predictions as `graphshard explain` does, and return the file's path.

    Under torchrun, every rank must call it. For IDs in memory, use `load(run).explain`.

    Args:
        run: The folder that `train` wrote.
        out: The .parquet, .csv or .xlsx file to write.
        nodes: A table with `id`, such as one that `predict` wrote.
        pairs: For link and edge models: a table of `src`, `dst` pairs.
        html: Also write a page of the reasons in this file.
        reasons: The most reasons for each prediction.
        label: The class, label or target to explain. By default the positive, likeliest or first one.
        top_k: For link models: explain this many best partners of each of `nodes`.
        graph: Other parts, whose types and columns have the same names.
        new: A file of rows that the parts lack, for each of some tables of graph.yaml.
        unknown: For an ID that nothing describes: raise, `skip` its rows, or take it as a `new` node.
        model: FILE.py:Class, if your model's file has moved.
        force: Replace `out` and `html`.
        allow_formulas: Write a .csv although a spreadsheet would run some of its cells as formulas.
        **settings: The command's other flags, with underscores for hyphens.

    Example:
        gs.explain("run/", nodes="at-risk.csv", out="reasons.parquet", html="reasons.html")
    """
    from graphshard.launcher.workflows import explanation

    asked = explanation.Asked(
        nodes=optional_path(nodes),
        pairs=optional_path(pairs),
        html=optional_path(html),
        reasons=reasons,
        label=label,
        top_k=top_k,
        graph=optional_path(graph),
        model=model,
        force=force,
        allow_formulas=allow_formulas,
        unknown=unknown,
        new=[(table, str(optional_path(file))) for table, file in (new or {}).items()],
    )
    with public_errors():
        explanation.explain(Path(run), Path(out), asked, settings)
    return Path(out).absolute()
