"""Several runs side by side: their metrics, the settings in which they differ, and their curves."""

import json
from dataclasses import dataclass
from pathlib import Path

from graphshard.errors import InputError
from graphshard.launcher.report.chart import COLOURS, Series, line_chart
from graphshard.launcher.report.html import Html, page, table, tag
from graphshard.launcher.report.run_page import Record, read_records, shown_settings
from graphshard.trainer.run.store import EPOCH_LOG, METRICS_FILE, RUN_FILE


@dataclass(frozen=True)
class Compared:
    name: str
    settings: dict[str, str]
    results: dict[str, str]
    curves: dict[str, Series]


def read_run(run: Path) -> Compared:
    if not (run / RUN_FILE).is_file():
        raise InputError(f"{run} holds no {RUN_FILE}. Give folders that were the --out of `graphshard train`.")
    try:
        about, epochs = json.loads((run / RUN_FILE).read_bytes()), read_records(run / EPOCH_LOG)
        result = json.loads((run / METRICS_FILE).read_bytes()) if (run / METRICS_FILE).exists() else None
        settings = {"parts": about["parts"], **shown_settings(about)}
        return Compared(str(run), settings, _results(result, epochs), _curves(epochs))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the run in {run}: {error!r}. Restore its files, or leave it out.") from None


def _results(result: Record | None, epochs: list[Record]) -> dict[str, str]:
    found = {"epochs": str(len(epochs)), "kept epoch": str(result["epoch"]) if result else "unfinished"}
    if epochs:
        found["seconds an epoch"] = f"{sum(epoch['seconds'] for epoch in epochs) / len(epochs):.1f}"
    for split in ("val", "test") if result else ():
        found |= {f"{split} {name}": f"{value:.4f}" for name, value in (result or {})[split].items()}
    return found


def _curves(epochs: list[Record]) -> dict[str, Series]:
    curves: dict[str, tuple[list[float], list[float]]] = {}
    for epoch in epochs:
        values = {"Training loss": epoch["loss"], **{f"Validation {n}": value for n, value in epoch["val"].items()}}
        for title, value in values.items():
            x, y = curves.setdefault(title, ([], []))
            x.append(epoch["epoch"])
            y.append(value)
    return dict(curves)


def comparison_rows(runs: list[Compared]) -> list[list[str]]:
    """A row for each result and for each setting that differs, with its name and then a cell for each run."""

    def rows(of_each: list[dict[str, str]]) -> list[list[str]]:
        names = dict.fromkeys(name for own in of_each for name in own)
        return [[name, *(own.get(name, "") for own in of_each)] for name in names]

    differing = [row for row in rows([run.settings for run in runs]) if len(set(row[1:])) > 1]
    return rows([run.results for run in runs]) + differing


def comparison_page(runs: list[Compared]) -> str:
    colours = [COLOURS[at % len(COLOURS)] for at in range(len(runs))]
    legend = (tag("span", f"■ {r.name} ", style=f"color: {colour}") for r, colour in zip(runs, colours, strict=True))
    charts: list[Html] = []
    for title in dict.fromkeys(title for run in runs for title in run.curves):
        having = [at for at, run in enumerate(runs) if title in run.curves]
        series = (runs[at].curves[title] for at in having)
        charts.append(line_chart(title, "epoch", *series, colours=[colours[at] for at in having]))
    summary = table(["Run", *(run.name for run in runs)], comparison_rows(runs))
    note = tag("p", "Settings that all runs share are left out.")
    return page(f"{len(runs)} runs compared", summary, note, tag("h2", "Curves"), tag("p", *legend), *charts)
