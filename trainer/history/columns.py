"""Chooses the columns whose running means are part of a history."""

import numpy as np

from graphshard.partition.store.manifest import UNKNOWN_MARK, Features, Labels

MOST_COLUMNS = 24  # of a table. Each takes 8 bytes of scratch space for each edge
_MOST_CATEGORIES = 8  # of a column whose values each get their share


def numeric_columns(features: Features | None, prefix: str = "") -> dict[str, int]:
    """By name, the positions of a table's numbers, then of their further features, then of its small categories.

    Those past the limit are left out. A vector that is wider than the limit, such as an embedding, has no means.
    """
    if features is None:
        return {}
    columns = features.columns or [("feature", features.width)]
    encoders = [None] * (len(columns) - len(features.encoders)) + list(features.encoders)
    numbers = {}
    further = {}
    shares = {}
    start = 0
    for (name, width), encoder in zip(columns, encoders, strict=True):
        if encoder is None and width == 1:
            numbers[name] = start
        elif encoder is None and width <= MOST_COLUMNS:
            numbers |= {f"{name}[{i}]": start + i for i in range(width)}
        elif encoder and encoder.kind in ("number", "boolean"):
            numbers[encoder.column] = start
            if encoder.quantiles:
                further[f"{encoder.column} as a normal score"] = start + 1
            if encoder.flags_missing:
                further[f"{encoder.column} is missing"] = start + width - 1
        elif encoder and encoder.kind == "category" and len(encoder.values) <= _MOST_CATEGORIES:
            shares |= {f"{encoder.column} = {value}": start + i for i, value in enumerate(encoder.values)}
        start += width
    chosen = list((numbers | further | shares).items())[:MOST_COLUMNS]
    return {prefix + name: position for name, position in chosen}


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
