"""JODIE's CSV of timed interactions (Kumar, Zhang and Leskovec, KDD 2019). Users and items both count from 0."""

import re
from pathlib import Path
from typing import Any

from graphshard.partition.tables.text import open_text

_FEATURES = "comma_separated_list_of_features"  # this one name stands for all the cells that follow
HEADER = re.compile(rf"user_id, ?item_id, ?timestamp, ?state_label, ?{_FEATURES}\s*$")


def spec_of(path: Path) -> dict[str, Any]:
    """The content of a graph.yaml for the file."""
    edges: dict[str, Any] = {
        "file": str(path),
        "from": "user",
        "to": "item",
        "src": "user_id",
        "dst": "item_id",
        "time": "timestamp",
        "label": "state_label",
    }
    first_row = open_text(path).first_lines(2)[-1]
    if any(cell.strip() for cell in first_row.split(",")[4:]):
        edges["features"] = [_FEATURES]
    return {"edges": {"interacts": edges}}
