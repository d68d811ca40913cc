"""Several runs side by side: their metrics, the settings in which they differ, and their curves."""

import json
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from graphshard.errors import InputError
from graphshard.launcher.report.chart import COLOURS, Series, line_chart
from graphshard.launcher.report.html import Html, page, table, tag
from graphshard.launcher.report.run_page import Record, read_records, shown_settings
from graphshard.trainer.run.store import EPOCH_LOG, METRICS_FILE, RUN_FILE


@dataclass(frozen=True)
class Compared:
    """What is shown of one run."""

    name: str
    settings: dict[str, str]
    results: dict[str, str]
    curves: dict[str, Series]


def read_run(run: Path) -> Compared:
    if not (run / RUN_FILE).is_file():
        raise InputError(f"{run} holds no {RUN_FILE}. Give folders that were the --out of `graphshard train`.")
    try:
        about = json.loads((run / RUN_FILE).read_bytes())
        epochs = read_records(run / EPOCH_LOG)
        result = json.loads((run / METRICS_FILE).read_bytes()) if (run / METRICS_FILE).exists() else None
        settings = {"parts": about["parts"], **shown_settings(about)}
        return Compared(str(run), settings, _results(result, epochs), _curves(epochs))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the run in {run}: {error!r}. Restore its files, or leave it out.") from None


def _results(result: Record | None, epochs: list[Record]) -> dict[str, str]:
    found = {"epochs": str(len(epochs)), "kept epoch": str(result["epoch"]) if result else "unfinished"}
    if epochs:
        found["seconds an epoch"] = f"{sum(epoch['seconds'] for epoch in epochs) / len(epochs):.1f}"
    if not result:
        return found
    for split in ("val", "test"):
        found |= {f"{split} {name}": f"{value:.4f}" for name, value in result[split].items()}
    if result.get("baseline"):
        split = "test" if result["test"] else "val"
        scores = result["baseline"][split]
        found |= {f"{split} {name} without the graph": f"{value:.4f}" for name, value in scores.items()}
    if result.get("ranked_against"):  # ranks among different candidates cannot be compared
        found["ranked against"] = result["ranked_against"]
    return found


def _curves(epochs: list[Record]) -> dict[str, Series]:
    curves: dict[str, tuple[list[float], list[float]]] = {}
    for epoch in epochs:
        values = {"Training loss": epoch["loss"]}
        values |= {f"Validation {name}": value for name, value in epoch["val"].items()}
        for title, value in values.items():
            x, y = curves.setdefault(title, ([], []))
            x.append(epoch["epoch"])
            y.append(value)
    return dict(curves)


def comparison_rows(runs: list[Compared]) -> list[list[str]]:
    """A row for each result and for each setting that differs, with its name and then a cell for each run."""
    results = _side_by_side([run.results for run in runs])
    settings = _side_by_side([run.settings for run in runs])
    return results + [row for row in settings if len(set(row[1:])) > 1]


def _side_by_side(columns: list[dict[str, str]]) -> list[list[str]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [[name, *(column.get(name, "") for column in columns)] for name in names]


def comparison_page(runs: list[Compared]) -> str:
    """An HTML page with the rows of `comparison_rows`, and a chart for each curve."""
    summary = table(["Run", *(run.name for run in runs)], comparison_rows(runs))
    note = tag("p", "Settings that all runs share are left out.")
    return page(f"{len(runs)} runs compared", summary, note, *curve_sections(runs))


def curve_sections(runs: list[Compared]) -> list[Html]:
    """A heading, a legend, and a chart of all the runs for each curve."""
    coloured = list(zip(runs, cycle(COLOURS)))
    legend = [tag("span", f"■ {run.name} ", style=f"color: {colour}") for run, colour in coloured]
    charts: list[Html] = []
    for title in dict.fromkeys(title for run in runs for title in run.curves):
        series = [run.curves[title] for run in runs if title in run.curves]
        colours = [colour for run, colour in coloured if title in run.curves]
        charts.append(line_chart(title, "epoch", *series, colours=colours))
    return [tag("h2", "Curves"), tag("p", *legend), *charts]
