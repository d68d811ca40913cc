"""KONECT's edge lists, whose first line says whether the graph is undirected, bipartite or weighted."""

import re
from pathlib import Path
from typing import Any

from graphshard.partition.tables.text import TextFile

HEADER = re.compile(r"%\s*(sym|asym|bip)\s+(\w+)")


def spec_of(path: Path) -> dict[str, Any]:
    text = TextFile(path)
    header = HEADER.match(text.first_lines(1)[0])
    assert header
    shape, weights = header.groups()
    width = next((len(words[0]) for _, words in text.word_chunks()), 2)
    columns = ["src", "dst", "value", "time", *map(str, range(5, width + 1))][: max(width, 2)]
    edges: dict[str, Any] = {"file": str(path), "columns": columns, "undirected": shape == "sym"}
    if width > 2 and weights != "unweighted":
        edges |= {"weight": "value"} if weights in ("posweighted", "positive") else {"features": ["value"]}
    if shape == "bip":  # both sides count from 1
        edges |= {"from": "left", "to": "right"}
    return {"edges": {"edge": edges}}
