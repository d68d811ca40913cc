"""Chooses the columns whose running means are part of a history."""

import numpy as np

from graphshard.partition.store.encoders import Encoder
from graphshard.partition.store.manifest import UNKNOWN_MARK, Features, Labels
from graphshard.server.kernels.timelines import Column

MOST_COLUMNS = 24  # of a table. Each takes 8 bytes of scratch space for each edge
_MOST_CATEGORIES = 8  # of a column whose values each get their share
_MOST_FOR_TAILS = 12  # columns, the shares of low and high values among them
_TAIL = 0.5  # in standard deviations from the mean

Columns = dict[str, Column]  # by name


def numeric_columns(features: Features | None, prefix: str = "") -> Columns:
    """A table's numbers, then their flags of missing values, then its small categories, as many as the limit allows.

    If that leaves room, each encoded number adds whether it is low and whether it is high, which a mean hides.
    """
    if features is None:
        return {}
    numbers = _plain_numbers(features)
    flags: Columns = {}
    tails: Columns = {}
    categories: Columns = {}
    start = features.width - sum(encoder.width for encoder in features.encoders)
    for encoder in features.encoders:
        if encoder.kind in ("number", "boolean"):
            numbers[encoder.column] = Column(start)
        if encoder.kind in ("number", "boolean") and encoder.flags_missing:
            flags[f"{encoder.column} is missing"] = Column(start + encoder.width - 1)
        if encoder.kind == "number":
            tails |= _tails(encoder, start)
        if encoder.kind == "category" and len(encoder.values) <= _MOST_CATEGORIES:
            categories |= {f"{encoder.column} = {value}": Column(start + i) for i, value in enumerate(encoder.values)}
        start += encoder.width
    chosen = numbers | flags | categories
    if len(chosen) + len(tails) <= _MOST_FOR_TAILS:
        chosen |= tails
    return {prefix + name: column for name, column in list(chosen.items())[:MOST_COLUMNS]}


def _plain_numbers(features: Features) -> Columns:
    """Those of the `features` columns or matrix. A vector wider than the limit, such as an embedding, has no means."""
    columns = features.columns or [("feature", features.width)]
    found = {}
    start = 0
    for name, width in columns[: len(columns) - len(features.encoders)]:
        if width == 1:
            found[name] = Column(start)
        elif width <= MOST_COLUMNS:
            found |= {f"{name}[{i}]": Column(start + i) for i in range(width)}
        start += width
    return found


def _tails(encoder: Encoder, start: int) -> Columns:
    """What tells more of the spread of a standardised number whose features begin at `start`."""
    found = {f"{encoder.column} is low": Column(start, -_TAIL), f"{encoder.column} is high": Column(start, _TAIL)}
    if encoder.quantiles:
        found[f"{encoder.column} as a normal score"] = Column(start + 1)
    return found


def label_columns(labels: Labels) -> list[str]:
    """The names of the values that `label_values` gives."""
    names = labels.names[:MOST_COLUMNS]
    if labels.kind == "class":
        return [f"label = {name}" for name in names[:_MOST_CATEGORIES]]
    return [str(name) for name in names]


def label_values(labels: Labels, stored: np.ndarray) -> np.ndarray:
    """Stored labels as float64 rows: a flag for each class, or standardised numbers. A missing cell is 0."""
    width = len(label_columns(labels))
    if labels.kind == "class":
        return (stored[:, None] == np.arange(width)).astype(np.float64)
    values = stored[:, :width].astype(np.float64)
    if labels.kind == "multilabel":
        return np.where(values == UNKNOWN_MARK, 0, values)
    return np.nan_to_num((values - labels.mean[:width]) / labels.spread[:width])
