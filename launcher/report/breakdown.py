"""The report's sections on each class, on the probabilities, and on what a constant guess would score."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.launcher.report.chart import COLOURS, line_chart
from graphshard.launcher.report.html import Html, bar_cell, table, tag
from graphshard.trainer.run.store import BREAKDOWN_FILE

_MOST_ROWS = 500
_MOST_COLUMNS = 30
_MOST_ANSWERS = 12


def breakdown_sections(run: Path) -> list[Html]:
    """The sections that the run's breakdown.json gives. None if it has no such file."""
    path = run / BREAKDOWN_FILE
    if not path.exists():
        return []
    breakdown = json.loads(path.read_bytes())
    sections = [tag("p", _baseline(breakdown))]
    classes = breakdown.get("classes")
    if not classes:
        return sections
    counts = np.array([entry["count"] for entry in classes])
    sections.append(tag("h2", f"Each class, on the {breakdown['split']} split"))
    if "positive" in breakdown:
        sections.append(tag("p", f"The positive class is {breakdown['positive']}."))
    sections += _class_scores(classes, counts)
    if "confusion" in breakdown:
        names = [entry["name"] for entry in classes]
        sections += _confusion(names, counts, np.array(breakdown["confusion"]))
    if breakdown.get("calibration", {}).get("count"):
        sections += _probabilities(breakdown)
    return sections


def _probabilities(breakdown: dict[str, Any]) -> list[Html]:
    """The calibration curve and the table of thresholds."""
    if "positive" in breakdown:
        subject = f"that a seed is {breakdown['positive']}"
    elif breakdown["kind"] == "multilabel":
        subject = "that a seed has a label, over all labels"
    else:
        subject = "that the predicted class is right"
    calibration = breakdown["calibration"]
    predicted = [point["predicted"] for point in calibration["curve"]]
    observed = [point["observed"] for point in calibration["curve"]]
    diagonal = [0, max(predicted + observed)]
    return [
        tag("h2", f"Probabilities, on the {breakdown['split']} split"),
        tag(
            "p",
            f"These are the probabilities {subject}. Their mean is {calibration['predicted']:.4f}, and the observed "
            f"rate is {calibration['observed']:.4f}. The curve is on average {calibration['error']:.4f} from the "
            "diagonal, on which the two agree.",
        ),
        line_chart(
            "Observed rate",
            "predicted probability",
            (diagonal, diagonal),
            (predicted, observed),
            colours=["#b8c0ca", COLOURS[0]],
            least_x_step=0,
        ),
        tag("h2", "Thresholds"),
        tag("p", "What you get by acting on each probability that is at least the threshold."),
        table(["Threshold", "Count", "Share", "Precision", "Recall", "F1"], map(_threshold, breakdown["thresholds"])),
    ]


def _threshold(row: dict[str, Any]) -> list[object]:
    return [f"{row['threshold']:g}", f"{row['count']:,}", f"{row['share']:.1%}", *_score_cells(row)]


def _score_cells(entry: dict[str, Any]) -> list[Html]:
    return [bar_cell(f"{entry[score]:.3f}", entry[score]) for score in ("precision", "recall", "f1")]


def _baseline(breakdown: dict[str, Any]) -> str:
    answer = breakdown["baseline"]["answer"][:_MOST_ANSWERS]
    scores = " and ".join(f"{name} {value:.4f}" for name, value in breakdown["baseline"]["metrics"].items())
    if "classes" in breakdown:
        guess = f"commonest answer, {', '.join(map(str, answer)) or 'no label'},"
    else:
        guess = f"mean, {', '.join(f'{value:.6g}' for value in answer)},"
    return f"Always guessing the training split's {guess} would score {scores} on the {breakdown['split']} split."


def _largest(counts: np.ndarray, most: int) -> tuple[np.ndarray, list[Html]]:
    """The classes to show, in their own order, and a note if that is not all."""
    shown = np.sort(np.argsort(-counts, kind="stable")[:most])
    if len(counts) <= most:
        return shown, []
    return shown, [tag("p", f"These are the {most} largest of {len(counts):,} classes. {BREAKDOWN_FILE} has all.")]


def _class_scores(classes: list[dict[str, Any]], counts: np.ndarray) -> list[Html]:
    shown, note = _largest(counts, _MOST_ROWS)
    rows = []
    for index in shown:
        entry = classes[index]
        rows.append([entry["name"], f"{entry['count']:,}", *_score_cells(entry)])
    return [table(["Class", "Count", "Precision", "Recall", "F1"], rows), *note]


def _confusion(names: list[Any], counts: np.ndarray, matrix: np.ndarray) -> list[Html]:
    shown, note = _largest(counts, _MOST_COLUMNS)

    def cell(row: int, column: int) -> Html:
        share = matrix[row, column] / max(counts[row], 1)
        return tag("td", f"{matrix[row, column]:,}", style=f"background: rgba(42, 111, 176, {0.5 * share:.2f})")

    rows = [[names[row], *(cell(row, column) for column in shown)] for row in shown]
    return [
        tag("h2", "Confusion matrix"),
        tag("p", "A row is a true class, and a column a predicted one."),
        table(["True class", *(names[index] for index in shown)], rows),
        *note,
    ]
