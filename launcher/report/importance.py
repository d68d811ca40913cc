"""The report's section on how much each table and column matters."""

import json
from pathlib import Path
from typing import Any

from graphshard.launcher.report.html import Html, bar_cell, table, tag, words_cell
from graphshard.trainer.run.store import IMPORTANCE_FILE

_MOST_ROWS = 30


def importance_sections(run: Path) -> list[Html]:
    """The sections that the run's importance.json gives. None if it has no such file."""
    path = run / IMPORTANCE_FILE
    if not path.exists():
        return []
    found = json.loads(path.read_bytes())
    heading = tag("h2", "What the model relies on")
    if "problem" in found:
        return [heading, tag("p", f"This could not be measured. {found['problem']}")]
    text = (
        f"How far each column moves {found['output']}, up or down, on average over {found['seeds']:,} training "
        "examples. A history's figures count for the column that they are computed from. `graphshard explain` gives "
        "the reasons for single predictions."
    )
    tables = [[entry["table"], *_figures(entry)] for entry in found["tables"][:_MOST_ROWS]]
    columns = [
        [entry["table"], words_cell(entry["column"]), *_figures(entry)] for entry in found["columns"][:_MOST_ROWS]
    ]
    sections = [
        heading,
        tag("p", text),
        table(["Table", "Mean effect", "Share"], tables),
        tag("p"),
        table(["Table", words_cell("Column", "th"), "Mean effect", "Share"], columns),
    ]
    if len(found["columns"]) > _MOST_ROWS:
        sections.append(tag("p", f"These are the {_MOST_ROWS} that matter most. {IMPORTANCE_FILE} has more."))
    return sections


def _figures(entry: dict[str, Any]) -> list[object]:
    return [f"{entry['importance']:.3g}", bar_cell(f"{entry['share']:.1%}", entry["share"])]
