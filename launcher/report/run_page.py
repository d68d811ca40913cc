"""report.html: a run's curves, metrics, time, traffic and settings, from the files in its folder."""

import json
from pathlib import Path
from typing import Any

from graphshard.common.files import write_atomically
from graphshard.common.settings import flag, format_size, format_value
from graphshard.errors import InputError
from graphshard.launcher.report.breakdown import breakdown_sections
from graphshard.launcher.report.chart import line_chart
from graphshard.launcher.report.html import Html, bar_cell, page, table, tag
from graphshard.trainer.config.choices import unused_settings
from graphshard.trainer.run.store import EPOCH_LOG, METRICS_FILE, REPORT_FILE, RUN_FILE, STEP_LOG

Record = dict[str, Any]
_STEP_STAGES = {"compute": "Compute", "sync": "Gradient sync", "wait": "Waiting for batches"}
_LOADER_STAGES = {"sample": "Sampling", "fetch": "Fetching", "copy": "Copying"}


def write_report(run: Path) -> None:
    """Write report.html, if the run has taken at least one step."""
    steps, epochs = read_records(run / STEP_LOG), read_records(run / EPOCH_LOG)
    if not steps:
        return
    about = json.loads((run / RUN_FILE).read_bytes())
    try:
        sections = [
            *_result(run / METRICS_FILE, steps[-1]),
            *breakdown_sections(run),
            tag("h2", "Curves"),
            *_curves(steps, epochs),
        ]
        sections += _work(epochs) if epochs else []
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
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records += [json.loads(line)] if line.endswith(b"\n") else []
        except ValueError:
            raise InputError(f"{path}, line {number} is damaged, so there is no report. Delete that line.") from None
    return records


def _result(path: Path, last: Record) -> list[Html]:
    if not path.exists():
        return [tag("p", f"This run stopped at step {last['step']:,}. The same command resumes it.")]
    result = json.loads(path.read_bytes())
    text = f"Trained for {last['epoch']:,} epoch(s) and {last['step']:,} steps, and kept epoch {result['epoch']}."
    if "ranked_against" in result:
        text += f" Edges were ranked against {result['ranked_against']}."
    names = list(dict.fromkeys([*result["val"], *result["test"]]))
    rows = [
        [split, *(f"{result[split][name]:.4f}" if name in result[split] else "" for name in names)]
        for split in ("val", "test")
        if result[split]
    ]
    return [tag("p", text), *([table(["Split", *names], rows)] if rows else [])]


def _curves(steps: list[Record], epochs: list[Record]) -> list[Html]:
    charts = [line_chart("Training loss", "step", ([s["step"] for s in steps], [s["loss"] for s in steps]))]
    for name in dict.fromkeys(name for epoch in epochs for name in epoch["val"]):
        x, y = zip(*((epoch["epoch"], epoch["val"][name]) for epoch in epochs if name in epoch["val"]), strict=True)
        charts.append(line_chart(f"Validation {name}", "epoch", (x, y)))
    if epochs:
        speeds = [epoch["seeds_per_second"] for epoch in epochs]
        charts.append(line_chart("Seeds a second", "epoch", ([epoch["epoch"] for epoch in epochs], speeds)))
    return charts


def _work(epochs: list[Record]) -> list[Html]:
    """Means over the epochs that ran on the last epoch's number of ranks."""
    alike = [epoch for epoch in epochs if len(epoch["ranks"]) == len(epochs[-1]["ranks"])]
    ranks = [
        {name: sum(record[name] for record in records) / len(alike) for name in records[0]}
        for records in zip(*(epoch["ranks"] for epoch in alike), strict=True)
    ]
    stages = _STEP_STAGES | _LOADER_STAGES
    longest = max(rank[stage] for rank in ranks for stage in stages) or 1
    times = ([i, *(bar_cell(f"{rank[s]:.2f}", rank[s] / longest) for s in stages)] for i, rank in enumerate(ranks))
    traffic = (
        [
            index,
            *(f"{rank[source]:,.0f}" for source in ("local", "cached", "remote")),
            bar_cell(f"{(hits := rank['cached'] / (rank['cached'] + rank['remote'] or 1)):.1%}", hits),
            format_size(rank["bytes_received"]),
        ]
        for index, rank in enumerate(ranks)
    )
    validation = sum(epoch["val_seconds"] for epoch in alike) / len(alike)
    return [
        tag("h2", "Where the time went"),
        tag("p", tag("strong", epochs[-1]["bottleneck"])),
        tag(
            "p",
            "Seconds in a mean epoch. The first three add up to its steps; the rest run beside them in loader "
            f"threads. Validation took another {validation:.2f}.",
        ),
        table(["Rank", *stages.values()], times),
        tag("h2", "Traffic"),
        tag("p", "Feature rows in a mean epoch, by where they came from."),
        table(["Rank", "Own parts", "Cache", "Network", "Cache hits", "Received"], traffic),
    ]


def shown_settings(about: Record) -> dict[str, str]:
    """From run.json: each flag that the run uses, and its value as it would be typed."""
    settings = about["config"] | about["cluster"]
    unused = unused_settings(settings["task"], settings["model"])
    return {
        flag(k): format_value(value) for k, value in settings.items() if value not in (None, {}) and k not in unused
    }
