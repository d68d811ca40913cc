"""The page of `explain --html`: each prediction with its reasons, for whoever must act on it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from graphshard.launcher.report.html import Html, bar_cell, page, table, tag, words_cell
from graphshard.partition.store.question import Question

if TYPE_CHECKING:
    import pyarrow as pa

MOST_PREDICTIONS = 500
_COMMONEST = 8
_STYLE = """
section { border-top: 2px solid #e3e7ec; margin-top: 2rem }
section h2 { margin: .8rem 0 .2rem } section p { margin: .2rem 0 .6rem } section table { width: 100% }
section td:not(.words) { white-space: nowrap }
.note, .rest td { color: #5a6675 }
.effect { width: 12rem; min-width: 8rem }
.effect div { height: .9rem; border-radius: 2px }
.up { background: #d95f02; margin-left: 50% } .down { background: #2a6fb0; margin: 0 50% 0 auto }
"""

Reason = dict[str, Any]  # a row of the file that `explain` writes


@dataclass(frozen=True)
class Subject:
    """What the predictions are about.

    Attributes:
        run: The run's name.
        table: The name of the predicted nodes' table, if they are nodes.
        has_log_odds: Whether the outputs are the log odds of classes, which the page gives as probabilities.
        question: What the labels answer, if `graphshard labels` made them.
    """

    run: str
    table: str | None
    has_log_odds: bool
    question: Question | None = None


def reasons_page(tables: Iterable["pa.Table"], subject: Subject) -> str:
    """The page of the first predictions in `tables`, each of which has whole predictions."""
    predictions = list(islice(_by_prediction(tables), MOST_PREDICTIONS + 1))
    shown = predictions[:MOST_PREDICTIONS]
    sections = _introduction(subject)
    if len(predictions) > len(shown):
        sections.append(tag("p", f"These are the first {len(shown):,} predictions. The file of reasons has all."))
    if len(shown) > 1:
        sections += _commonest(shown)
    sections += [_prediction(reasons, subject) for reasons in shown]
    return page(f"Reasons: {subject.run}", *sections, style=_STYLE)


def _by_prediction(tables: Iterable["pa.Table"]) -> Iterator[list[Reason]]:
    for some in tables:
        predictions: list[list[Reason]] = []
        for reason in some.to_pylist():
            if reason["rank"] == 1:
                predictions.append([])
            predictions[-1].append(reason)
        yield from predictions


def _introduction(subject: Subject) -> list[Html]:
    unit = ""
    if subject.has_log_odds:
        unit = " Effects are in log odds: +0.7 doubles the odds, and -0.7 halves them."
    how_to_read = (
        "Each prediction is compared with a typical case from training. A reason is a value that differs from the "
        f"typical one, and its effect is how far that moved the prediction up (orange) or down (blue).{unit}"
    )
    caution = "Reasons show what the model relied on. They do not show that changing a value would change the outcome."
    asked = [tag("p", f"The question is: {subject.question.describe()}.")] if subject.question else []
    return [*asked, tag("p", how_to_read), tag("p", caution, class_="note")]


def _commonest(predictions: list[list[Reason]]) -> list[Html]:
    firsts = Counter(
        (first["table"], first["column"], "up" if first["contribution"] > 0 else "down") for first, *_ in predictions
    )
    rows = [
        [name, words_cell(column), direction, bar_cell(f"{count:,}", count / len(predictions))]
        for (name, column, direction), count in firsts.most_common(_COMMONEST)
    ]
    return [
        tag("h2", f"The commonest main reasons of these {len(predictions):,} predictions"),
        table(["Table", words_cell("Column", "th"), "Moves it", "Predictions"], rows),
    ]


def _prediction(reasons: list[Reason], subject: Subject) -> Html:
    first = reasons[0]
    rest = first["predicted"] - first["baseline"] - sum(reason["contribution"] for reason in reasons)
    largest = max(abs(first["contribution"]), abs(rest)) or 1
    header = [words_cell(name, "th") for name in ("Table", "Row", "Column")]
    lines = [tag("tr", *header, *(tag("th", name) for name in ("Value", "Typical", "Effect", "")))]
    for reason in reasons:
        cells = [words_cell(text) for text in (reason["table"], _row_text(reason), reason["column"])]
        cells += [tag("td", _shortened(reason[name] or "")) for name in ("value", "typical")]
        lines.append(tag("tr", *cells, *_effect(reason["contribution"], largest)))
    others = tag("td", "All smaller reasons together", colspan=5)
    lines.append(tag("tr", others, *_effect(rest, largest), class_="rest"))
    reasons_table = tag("div", tag("table", *lines), class_="wide")
    return tag("section", tag("h2", _title(first, subject)), _verdict(first, subject), reasons_table)


def _title(reason: Reason, subject: Subject) -> str:
    title = f"{subject.table} {reason['id']}" if "id" in reason else f"{reason['src']} \u2192 {reason['dst']}"
    if "relation" in reason:
        title += f" ({reason['relation']})"
    if reason.get("time") is not None:
        title += f", as of {reason['time']}"
    return title


def _verdict(reason: Reason, subject: Subject) -> Html:
    what = f"Predicted {reason['output']}"
    predicted = f"{reason['predicted']:,.6g}"
    typical = f"{reason['baseline']:,.6g}"
    if subject.has_log_odds:
        what = f"Probability of \u201c{reason['output']}\u201d"
        if subject.question and subject.question.kind == "class" and reason["output"] == "1":
            what = f"Probability that {subject.question.label} in the next {subject.question.within}"
        predicted = _probability(reason["predicted"])
        typical = _probability(reason["baseline"])
    return tag("p", f"{what}: ", tag("strong", predicted), f". A typical case gets {typical}.")


def _probability(log_odds: float) -> str:
    probability = (1 + math.tanh(log_odds / 2)) / 2
    if probability < 0.001:
        return "under 0.1%"
    return "over 99.9%" if probability > 0.999 else f"{probability:.1%}"


def _row_text(reason: Reason) -> str:
    return f"{reason['rows']:,}\u00a0others" if reason["rows"] > 1 else reason["row"] or ""


def _shortened(text: str) -> str:
    return text if len(text) <= 40 else text[:39] + "\u2026"


def _effect(contribution: float, largest: float) -> list[Html]:
    """The number, and a bar to the right or left of the middle. Numbers of one table have the same decimals."""
    decimals = max(2 - math.floor(math.log10(largest)), 0)
    width = 50 * abs(contribution) / largest
    bar = tag("div", class_="up" if contribution > 0 else "down", style=f"width: {width:.1f}%")
    return [tag("td", f"{contribution:+z,.{decimals}f}"), tag("td", bar, class_="effect")]
