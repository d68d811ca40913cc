"""A search's report.html: its trials, the best first, and the leading ones' curves. It shows no test score."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from graphshard.common.files import write_atomically
from graphshard.common.settings import format_value
from graphshard.launcher.report.chart import COLOURS
from graphshard.launcher.report.comparison import curve_sections, read_run
from graphshard.launcher.report.html import Html, page, table, tag
from graphshard.launcher.workflows.tuning.record import SearchRecord, Trial, trial_folder
from graphshard.trainer.run.metrics import LOWER_IS_BETTER
from graphshard.trainer.run.store import REPORT_FILE


def describe_settings(trial: Trial) -> str:
    return ", ".join(f"{name} {_shown(value)}" for name, value in trial.settings.items()) or "the defaults"


def write_search_page(folder: Path, record: SearchRecord) -> None:
    sign = 1 if record.metric in LOWER_IS_BETTER else -1

    def rank(number: int) -> tuple[bool, bool, float]:
        trial = record.trials[number]
        return trial.state != "finished", trial.score is None, sign * (trial.score or 0)

    ranked = sorted(range(len(record.trials)), key=rank)
    header = ["Trial", f"Validation {record.metric}", "State", *record.space]
    rows = [_row(folder, record, number) for number in ranked]
    leading = [number for number in ranked if record.trials[number].state == "finished"][: len(COLOURS)]
    runs = [replace(read_run(trial_folder(folder, number)), name=f"Trial {number}") for number in leading]
    summary = (
        f"Trial {record.best} has the best validation {record.metric}, and the folder best/ is a copy of it. Trial 0 "
        "ran with the defaults. Test scores play no part."
    )
    errors = [tag("p", f"Trial {number}: {trial.error}") for number, trial in enumerate(record.trials) if trial.error]
    sections = [tag("p", summary), table(header, rows), *errors, *curve_sections(runs)]
    write_atomically(folder / REPORT_FILE, page(f"Search: {folder.resolve().name}", *sections))


def _row(folder: Path, record: SearchRecord, number: int) -> list[Html | str]:
    trial = record.trials[number]
    report = trial_folder(folder, number) / REPORT_FILE
    name = tag("a", number, href=report.relative_to(folder)) if report.exists() else number
    score = "" if trial.score is None else f"{trial.score:.4f}"
    values = [_shown(trial.settings.get(setting, "default")) for setting in record.space]
    return [tag("td", name), score, trial.state, *values]


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else format_value(value)
