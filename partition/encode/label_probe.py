"""Finds the columns that by themselves determine the label, such as a `status` that was set along with it."""

import numpy as np

from graphshard.partition.encode.features import feature_writer
from graphshard.partition.encode.rows import Piece, RowLabels
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.store.manifest import LabelKind
from graphshard.partition.workers.group import Group

_MOST_ROWS = 20_000
_LEAST_ROWS = 1000
_MOST_CELLS = 2_000_000  # bounds the memory of a wide table's sample
_MOST_TARGETS = 8
_QUANTILES = 8
_ALLOWED_ERRORS = 0.02  # of the errors that guessing the commonest class makes
_LEAST_EVIDENCE = 10  # with fewer such errors, a column can agree with the label by chance


class LabelProbe:
    """Keeps evenly spaced training rows, and tests whether their features in one column give their labels.

    Making one and `is_determined_by` are collectives.
    """

    def __init__(self, labels: RowLabels, is_training: np.ndarray, columns: int, group: Group) -> None:
        rows = np.flatnonzero(is_training & labels.known)
        most = int(np.clip(_MOST_CELLS // max(columns, 1), _LEAST_ROWS, _MOST_ROWS))
        counts = group.all_gather(len(rows))
        stride = sum(counts) // most + 1
        self._rows = rows[-sum(counts[: group.rank]) % stride :: stride]
        own_labels = labels.take(self._rows) if len(self._rows) else None
        sampled = [piece for piece in group.all_gather(own_labels) if piece is not None]
        self._targets = _class_columns(np.concatenate(sampled), labels.kind) if sampled else []
        self._group = group
        self._pieces: list[Piece] = []

    def add(self, piece: Piece) -> None:
        first, last = np.searchsorted(self._rows, [piece.span.start, piece.span.stop])
        is_kept = np.zeros(len(piece.chunk), np.bool_)
        is_kept[self._rows[first:last] - piece.start] = True
        if is_kept.any():
            self._pieces.append(piece.select(is_kept))

    def is_determined_by(self, encoder: Encoder) -> bool:
        """Whether the label follows from a column's value, from ranges of its numbers, or from one of its flags.

        Ranges of dates do not count: labels may well change over time.
        """
        if not self._targets:
            return False
        features = self._features(encoder)
        as_bytes = features.view(np.dtype((np.void, features.strides[0]))).ravel()
        groupings: list[np.ndarray] = [np.unique(as_bytes, return_inverse=True)[1]]
        if encoder.kind != "text":
            groupings += [(feature != 0).astype(np.int64) for feature in features.T[_flags(encoder)]]
        if encoder.kind == "category":
            groupings.append(np.asarray(features.any(axis=1), np.int64))
        if any(_follows_groups(groups, classes) for groups in groupings for classes in self._targets):
            return True
        if encoder.kind != "number":
            return False
        values = features[:, encoder.value_width - 1]
        if encoder.flags_missing:
            values = np.where(features[:, -1] > 0, np.inf, values)
        return any(_follows_ranges(values, classes) for classes in self._targets)

    def _features(self, encoder: Encoder) -> np.ndarray:
        features = np.zeros((len(self._rows), encoder.width), np.float32)
        start = 0
        for piece in self._pieces:
            feature_writer(piece, encoder)(0, features[start : start + len(piece.chunk)])
            start += len(piece.chunk)
        return np.concatenate(self._group.all_gather(features))


def _flags(encoder: Encoder) -> slice:
    return slice(encoder.value_width if encoder.kind in ("number", "date") else 0, encoder.plain_width)


def _class_columns(labels: np.ndarray, kind: LabelKind) -> list[np.ndarray]:
    """The labels as class numbers from 0, for each of the most varied targets. Numbers go by quantile."""
    values = np.nan_to_num(labels.reshape(len(labels), -1))
    targets = []
    for index in np.argsort(-values.std(axis=0), kind="stable")[:_MOST_TARGETS]:
        column = values[:, index]
        if kind == "regression":
            bounds = np.quantile(column, np.arange(1, _QUANTILES) / _QUANTILES, method="lower")
            column = np.searchsorted(bounds, column)
        targets.append(np.unique(column, return_inverse=True)[1])
    return targets


def _majorities(groups: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each group that occurs, in order: its commonest class, and how many of its rows have that class."""
    count = int(classes.max()) + 1
    pairs, sizes = np.unique(groups * count + classes, return_counts=True)
    order = np.lexsort((sizes, pairs // count))
    is_last = np.diff(pairs[order] // count, append=-1) != 0
    return pairs[order][is_last] % count, sizes[order][is_last]


def _are_few_errors(errors: int, classes: np.ndarray) -> bool:
    sizes = np.bincount(classes)
    evidence = len(classes) - sizes.max() - (len(sizes) - 1)
    return bool(evidence >= _LEAST_EVIDENCE and errors <= _ALLOWED_ERRORS * evidence)


def _follows_groups(groups: np.ndarray, classes: np.ndarray) -> bool:
    """Whether the other rows of a row's group give its class. A row that is alone in its group shows nothing."""
    _, sizes = _majorities(groups, classes)
    return _are_few_errors(len(classes) - int(sizes[sizes > 1].sum()), classes)


def _follows_ranges(values: np.ndarray, classes: np.ndarray) -> bool:
    """Whether each class has a range of the values to itself. Infinity stands for missing, and may be any class."""
    majority, sizes = _majorities(np.unique(values, return_inverse=True)[1], classes)
    changes = int(np.count_nonzero(np.diff(majority)))
    needed_changes = int(classes.max()) + int(np.isinf(values).any())
    return _are_few_errors(len(classes) - int(sizes.sum()) + max(changes - needed_changes, 0), classes)
