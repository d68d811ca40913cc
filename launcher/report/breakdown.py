"""The report's sections on each class, and on what a constant guess would score."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.launcher.report.html import Html, bar_cell, table, tag
from graphshard.trainer.run.store import BREAKDOWN_FILE

_MOST_ROWS, _MOST_COLUMNS = 500, 30


def breakdown_sections(run: Path) -> list[Html]:
    if not (run / BREAKDOWN_FILE).exists():
        return []
    found = json.loads((run / BREAKDOWN_FILE).read_bytes())
    sections = [tag("p", _baseline(found))]
    if classes := found.get("classes"):
        counts = np.array([each["count"] for each in classes])
        sections += [tag("h2", f"Each class, on the {found['split']} split"), *_classes(classes, counts)]
        if "confusion" in found:
            sections += _confusion([each["name"] for each in classes], counts, np.array(found["confusion"]))
    return sections


def _baseline(found: dict[str, Any]) -> str:
    answer, metrics = found["baseline"]["answer"], found["baseline"]["metrics"]
    scores = " and ".join(f"{name} {value:.4f}" for name, value in metrics.items())
    if "classes" in found:
        guess = f"commonest answer, {', '.join(map(str, answer[:12])) or 'no label'},"
    else:
        guess = f"mean, {', '.join(f'{value:.6g}' for value in answer[:12])},"
    return f"Always guessing the training split's {guess} would score {scores} on the {found['split']} split."


def _largest(counts: np.ndarray, most: int) -> tuple[np.ndarray, list[Html]]:
    """The classes to show, in their own order, and a note if that is not all."""
    shown = np.sort(np.argsort(-counts, kind="stable")[:most])
    note = tag("p", f"These are the {most} largest of {len(counts):,} classes. {BREAKDOWN_FILE} has all.")
    return shown, [note] * (len(counts) > most)


def _classes(classes: list[dict[str, Any]], counts: np.ndarray) -> list[Html]:
    shown, note = _largest(counts, _MOST_ROWS)
    rows = (
        [
            each["name"],
            f"{each['count']:,}",
            *(bar_cell(f"{each[s]:.3f}", each[s]) for s in ("precision", "recall", "f1")),
        ]
        for each in (classes[at] for at in shown)
    )
    return [table(["Class", "Count", "Precision", "Recall", "F1"], rows), *note]


def _confusion(names: list[Any], counts: np.ndarray, matrix: np.ndarray) -> list[Html]:
    shown, note = _largest(counts, _MOST_COLUMNS)

    def cell(row: int, column: int) -> Html:
        shade = f"background: rgba(42, 111, 176, {0.5 * matrix[row, column] / max(counts[row], 1):.2f})"
        return tag("td", f"{matrix[row, column]:,}", style=shade)

    rows = ([names[row], *(cell(row, column) for column in shown)] for row in shown)
    heading = [tag("h2", "Confusion matrix"), tag("p", "A row is a true class, and a column a predicted one.")]
    return [*heading, table(["True class", *(names[at] for at in shown)], rows), *note]
