"""KONECT's edge lists, whose first line says whether the graph is undirected, bipartite or weighted."""

import re
from pathlib import Path
from typing import Any

from graphshard.errors import InputError
from graphshard.partition.tables.text import open_text

HEADER = re.compile(r"%\s*(sym|asym|bip)\s+(\w+)")
_COLUMNS = ["src", "dst", "value", "time"]  # a file may lack the last two
_WEIGHTED = ("posweighted", "multiposweighted", "positive")


def spec_of(path: Path) -> dict[str, Any]:
    """The content of a graph.yaml for the file."""
    text = open_text(path)
    header = HEADER.match(text.first_lines(1)[0])
    if not header:
        raise InputError(f"{path} must start with a line such as `% sym unweighted`.")
    shape, values = header.groups()
    width = next((len(words[0]) for _, words in text.word_chunks()), 2)
    columns = _COLUMNS[: max(width, 2)] + [str(number) for number in range(len(_COLUMNS) + 1, width + 1)]
    edges: dict[str, Any] = {"file": str(path), "columns": columns, "undirected": shape == "sym"}
    if "value" in columns and values in _WEIGHTED:
        edges["weight"] = "value"
    elif "value" in columns and values != "unweighted":
        edges["features"] = ["value"]
    if "time" in columns:
        edges["time"] = "time"
    if shape == "bip":  # both sides count from 1
        edges |= {"from": "left", "to": "right"}
    return {"edges": {"edge": edges}}
