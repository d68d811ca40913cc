"""report.html: a run's curves, metrics, time, traffic and settings, from the files in its folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphshard.common.files import write_atomically
from graphshard.common.settings import flag, format_size, format_value
from graphshard.errors import InputError
from graphshard.launcher.report.breakdown import breakdown_sections
from graphshard.launcher.report.chart import Series, line_chart
from graphshard.launcher.report.choices import choice_sections
from graphshard.launcher.report.html import Html, bar_cell, page, table, tag
from graphshard.launcher.report.importance import importance_sections
from graphshard.trainer.config.plan import unused_settings
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.run.store import EPOCH_LOG, METRICS_FILE, REPORT_FILE, RUN_FILE, STEP_LOG

Record = dict[str, Any]
_STEP_STAGES = {"compute": "Compute", "sync": "Gradient sync", "wait": "Waiting for batches"}
_LOADER_STAGES = {"sample": "Sampling", "fetch": "Fetching", "copy": "Copying"}


def write_report(run: Path) -> None:
    """Write report.html, if the run has taken at least one step."""
    steps = read_records(run / STEP_LOG)
    epochs = read_records(run / EPOCH_LOG)
    if not steps:
        return
    about = json.loads((run / RUN_FILE).read_bytes())
    try:
        sections = [
            *_result(run / METRICS_FILE, steps[-1]),
            *breakdown_sections(run),
            *importance_sections(run),
            *choice_sections(run),
            tag("h2", "Curves"),
            *_curves(steps, epochs),
        ]
        if epochs:
            sections += _time_and_traffic(epochs)
    except KeyError as key:
        raise InputError(
            f"A line of {run / STEP_LOG} or {EPOCH_LOG} lacks {key}, so there is no report. Delete that line."
        ) from None
    sections += [
        tag("h2", "Settings"),
        tag("p", f"Parts: {about['parts']}"),
        table(["Setting", "Value"], shown_settings(about).items()),
    ]
    write_atomically(run / REPORT_FILE, page(f"Run: {run.name}", *sections))


def read_records(path: Path) -> list[Record]:
    """The records of a .jsonl file, if it exists. A last line that is still being written is left out."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        if not line.endswith(b"\n"):
            continue
        try:
            records.append(json.loads(line))
        except ValueError:
            raise InputError(f"{path}, line {number} is damaged, so there is no report. Delete that line.") from None
    return records


def _result(path: Path, last: Record) -> list[Html]:
    if not path.exists():
        return [tag("p", f"This run stopped at step {last['step']:,}. The same command resumes it.")]
    result = json.loads(path.read_bytes())
    kept = f"epoch {result['epoch']}" if result["epoch"] else "the starting weights, which no epoch beat"
    text = f"Trained for {last['epoch']:,} epoch(s) and {last['step']:,} steps, and kept {kept}."
    if "ranked_against" in result:
        text += f" Edges were ranked against {result['ranked_against']}."
    names = list(dict.fromkeys([*result["val"], *result["test"]]))
    if not names:
        return [tag("p", text)]
    baseline = result.get("baseline")
    rows = []
    for split in filter(result.get, ("val", "test")):
        rows.append(_score_row(split, result[split], names))
        if baseline:
            rows.append(_score_row(f"{split}, without the graph", baseline[split], names))
    if result.get("starting_val"):
        rows.append(_score_row("val, starting weights", result["starting_val"], names))
    sections = [tag("p", text), table(["Split", *names], rows)]
    if baseline:
        sections.append(tag("p", f"Without the graph, {baseline['name']} gives those scores."))
    if any("popularity_" in name for name in names):
        sections.append(
            tag("p", "A popularity score is that of ranking nodes by their number of edges, with no model.")
        )
    return sections


def _score_row(title: str, metrics: dict[str, float], names: list[str]) -> list[str]:
    return [title, *(f"{metrics[name]:.4f}" if name in metrics else "" for name in names)]


def _curves(steps: list[Record], epochs: list[Record]) -> list[Html]:
    charts = [line_chart("Training loss", "step", _series(steps, "step", "loss"))]
    for name in dict.fromkeys(name for epoch in epochs for name in epoch["val"]):
        scored = [{"epoch": epoch["epoch"], "score": epoch["val"][name]} for epoch in epochs if name in epoch["val"]]
        charts.append(line_chart(f"Validation {name}", "epoch", _series(scored, "epoch", "score")))
    if epochs:
        charts.append(line_chart("Seeds a second", "epoch", _series(epochs, "epoch", "seeds_per_second")))
    return charts


def _series(records: list[Record], x: str, y: str) -> Series:
    return [record[x] for record in records], [record[y] for record in records]


def _time_and_traffic(epochs: list[Record]) -> list[Html]:
    """Means over the epochs that ran on the last epoch's number of ranks."""
    alike = [epoch for epoch in epochs if len(epoch["ranks"]) == len(epochs[-1]["ranks"])]
    ranks = [_means(records) for records in zip(*(epoch["ranks"] for epoch in alike), strict=True)]
    validation = sum(epoch["val_seconds"] for epoch in alike) / len(alike)
    return [
        tag("h2", "Where the time went"),
        tag("p", tag("strong", epochs[-1]["bottleneck"])),
        tag(
            "p",
            "Seconds in a mean epoch. The first three add up to its steps; the rest run beside them in loader "
            f"threads. Validation took another {validation:.2f}.",
        ),
        _time_table(ranks),
        tag("h2", "Traffic"),
        tag("p", "Feature rows in a mean epoch, by where they came from."),
        _traffic_table(ranks),
    ]


def _means(records: Sequence[Record]) -> Record:
    return {name: sum(record[name] for record in records) / len(records) for name in records[0]}


def _time_table(ranks: list[Record]) -> Html:
    stages = _STEP_STAGES | _LOADER_STAGES
    longest = max(rank[stage] for rank in ranks for stage in stages) or 1
    rows = []
    for index, rank in enumerate(ranks):
        rows.append([index, *(bar_cell(f"{rank[stage]:.2f}", rank[stage] / longest) for stage in stages)])
    return table(["Rank", *stages.values()], rows)


def _traffic_table(ranks: list[Record]) -> Html:
    rows = []
    for index, rank in enumerate(ranks):
        counts = [f"{rank[source]:,.0f}" for source in ("local", "cached", "remote")]
        hit_rate = rank["cached"] / (rank["cached"] + rank["remote"] or 1)
        rows.append([index, *counts, bar_cell(f"{hit_rate:.1%}", hit_rate), format_size(rank["bytes_received"])])
    return table(["Rank", "Own parts", "Cache", "Network", "Cache hits", "Received"], rows)


def shown_settings(about: Record) -> dict[str, str]:
    """From run.json: each flag that the run uses, and its value as it would be typed. Equal values look alike."""
    defaults = TrainConfig.model_validate({}).model_dump(mode="json")  # for the settings that are newer than the run
    settings = defaults | about["config"] | about["cluster"]
    unused = unused_settings(settings["task"], settings["model"])
    if settings["global_batch_size"]:
        unused.append("batch_size")
    shown = {}
    for name, value in settings.items():
        if value in (None, {}) or name in unused:
            continue
        is_whole = isinstance(value, float) and value.is_integer()
        shown[flag(name)] = format_value(int(value) if is_whole else value)
    return shown
