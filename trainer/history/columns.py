"""Chooses the columns whose running means are part of a history."""

import numpy as np

from graphshard.partition.store.encoders import Encoder
from graphshard.partition.store.manifest import UNKNOWN_MARK, Features, Labels
from graphshard.server.kernels.timelines import Column

MOST_COLUMNS = 24  # of a table. Each takes 8 bytes of scratch space for each edge
_MOST_CATEGORIES = 8  # of a column whose values each get their share


def numeric_columns(features: Features | None, prefix: str = "") -> dict[str, Column]:
    """By name: a table's numbers, then its flags of missing values, then its few-valued categories, as many as fit.

    A vector that is wider than the limit, such as an embedding, has no means.
    """
    if features is None:
        return {}
    columns = features.columns or [("feature", features.width)]
    encoders = [None] * (len(columns) - len(features.encoders)) + list(features.encoders)
    numbers = {}
    flags = {}
    shares: dict[str, Column] = {}
    start = 0
    for (name, width), encoder in zip(columns, encoders, strict=True):
        if encoder is None and width == 1:
            numbers[name] = Column(start)
        elif encoder is None and width <= MOST_COLUMNS:
            numbers |= {f"{name}[{i}]": Column(start + i) for i in range(width)}
        elif encoder and encoder.kind in ("number", "boolean"):
            numbers[encoder.column] = Column(start)
            if encoder.flags_missing:
                flags[f"{encoder.column} is missing"] = Column(start + width - 1)
        elif encoder and encoder.kind == "category" and len(encoder.values) <= _MOST_CATEGORIES:
            shares |= _shares(encoder, start)
        start += width
    chosen = list((numbers | flags | shares).items())[:MOST_COLUMNS]
    return {prefix + name: column for name, column in chosen}


def _shares(encoder: Encoder, start: int) -> dict[str, Column]:
    """For each value of a category whose features begin at `start`: whether a row has it."""
    return {f"{encoder.column} = {value}": Column(start + i) for i, value in enumerate(encoder.values)}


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
