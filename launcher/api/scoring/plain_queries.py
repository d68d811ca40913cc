"""A short way to the table of `read_queries`, for a few plain values. The long one takes as long as a small model."""

from typing import Any

import numpy as np
import pyarrow as pa

from graphshard.launcher.api.scoring.given_rows import PLAIN_TYPES
from graphshard.launcher.api.scoring.requests import Request
from graphshard.partition.store.manifest import Clock
from graphshard.partition.values.seed_times import plain_ticks
from graphshard.trainer.config.plan import RunPlan

_MOST_ROWS = 1000


def plain_queries(
    ids: dict[str, list[Any]], extras: dict[str, list[Any]], request: Request, plan: RunPlan, clock: Clock | None
) -> pa.Table | None:
    """The table for these columns, each a list of one type. None if a value needs a closer look, or is wrong."""
    count = len(next(iter(ids.values())))
    if count > _MOST_ROWS:
        return None
    columns = {"src" if request.wanted.top_k else name: _id_column(values) for name, values in ids.items()}
    if request.node_type is not None:
        columns["type"] = np.full(count, request.node_type)
    elif "relation" in extras and "src" in columns:
        columns["relation"] = _id_column(extras["relation"])
        columns["type"] = _edge_types(extras["relation"], plan)
    elif "src" in columns:
        columns["type"] = np.full(count, plan.edge_types[0]) if len(plan.edge_types) == 1 else None
    if "time" in extras:
        ticks = plain_ticks(extras["time"], clock) if clock else None
        if ticks is None:
            return None
        columns["time"] = pa.array(extras["time"], PLAIN_TYPES[type(extras["time"][0])])
        columns["ticks"] = ticks
    if any(column is None for column in columns.values()):
        return None
    return pa.table(columns | {"row": np.arange(1, count + 1)})


def _id_column(values: list[Any]) -> pa.Array | None:
    if type(values[0]) is int and min(values) >= -(2**63) and max(values) < 2**63:
        return pa.array(values, pa.int64())
    if type(values[0]) is str and all(values) and "".join(values).isprintable():
        return pa.array(values, pa.large_string())
    return None


def _edge_types(relations: list[Any], plan: RunPlan) -> np.ndarray | None:
    by_name = {plan.graph.edge_types[index].name: index for index in plan.edge_types}
    if type(relations[0]) is not str or not by_name.keys() >= set(relations):
        return None
    return np.array([by_name[name] for name in relations])
