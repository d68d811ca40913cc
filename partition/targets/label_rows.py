"""The labels of a node type or an edge set, as they are stored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from graphshard.partition.store.manifest import LabelKind, Labels
from graphshard.partition.workers.ranges import Ranges

Chunks = Iterator[tuple[int, np.ndarray]]  # rows, with the number of the first
_ALLOWED_ROUNDING = 1e-4  # of a target's spread
_SUMMED_ROWS = 1 << 20


@dataclass(frozen=True)
class LabelRows:
    """The labels of a worker's own `rows`. Multi-label rows can be very wide, so they are made in chunks."""

    kind: LabelKind
    names: list[int] | list[str]
    rows: Ranges
    values: np.ndarray | Callable[[], Chunks]  # class: int32, -1 if missing. regression: rows of floats.
    known: np.ndarray
    gaps: int = 0  # missing cells in the labelled rows of all workers
    remarks: list[str] = field(default_factory=list)
    unrounded: np.ndarray | None = None  # regression only: float64 rows, until `for_storage` chooses

    @property
    def layout(self) -> tuple[np.dtype, tuple[int, ...]]:
        """The stored dtype, and the shape of a row."""
        if callable(self.values):
            return np.dtype(np.uint8), (len(self.names),)
        return self.values.dtype, self.values.shape[1:]

    def chunks(self) -> Chunks:
        return self.values() if callable(self.values) else iter([(0, self.values)])

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The labels of these rows, which are in rising order."""
        if self.unrounded is not None:
            return self.unrounded[rows]
        dtype, shape = self.layout
        pieces = [np.empty((0, *shape), dtype)]
        for start, values in self.chunks():
            first, last = np.searchsorted(rows, [start, start + len(values)])
            pieces.append(values[rows[first:last] - start])
        return np.concatenate(pieces)

    def for_storage(self, is_training: np.ndarray) -> "LabelRows":
        """These labels, as float64 if float32 would blur the training targets, as those near 1.7e9. An exchange."""
        if self.unrounded is None:
            return self
        targets = self._training_targets(self.unrounded, is_training)
        rounding = targets.greatest(np.abs(targets.own - targets.own.astype(np.float32)))
        is_varied = targets.greatest(targets.own) > -targets.greatest(-targets.own)
        _, spread = targets.mean_and_spread()
        if (is_varied & (rounding > _ALLOWED_ROUNDING * spread)).any():
            return replace(self, values=self.unrounded, unrounded=None)
        return replace(self, unrounded=None)

    def describe(self, is_training: np.ndarray) -> Labels:
        """The manifest's entry. Regression targets are standardised by their training rows. An exchange."""
        if callable(self.values) or self.kind == "class":
            return Labels(kind=self.kind, names=self.names)
        mean, spread = self._training_targets(self.values, is_training).mean_and_spread()
        return Labels(
            kind=self.kind,
            names=self.names,
            mean=mean.tolist(),
            spread=np.where(spread == 0, 1, spread).tolist(),
            dtype="float64" if self.values.dtype == np.float64 else "float32",
        )

    def _training_targets(self, values: np.ndarray, is_training: np.ndarray) -> "_Targets":
        """With no training rows, all labelled ones."""
        chosen = values[is_training if self.rows.count(is_training) else self.known]
        return _Targets(chosen, Ranges.of(self.rows.group, len(chosen)))


class _Targets:
    """Regression targets as float64, with 0 for one that no row has.

    They are moved so that workers hold whole blocks of rows. Sums go block by block, and so do not depend on the hosts.
    """

    def __init__(self, values: np.ndarray, rows: Ranges) -> None:
        self._group = rows.group
        blocks = Ranges.even(self._group, -(-rows.total // _SUMMED_ROWS))
        in_blocks = Ranges.at(self._group, np.minimum(blocks.starts * _SUMMED_ROWS, rows.total))
        self.own = rows.moved(values, in_blocks).astype(np.float64)
        is_empty = np.asarray(np.isnan(self.own).all(axis=0))
        self.own[:, self._group.all_reduce(is_empty, np.logical_and)] = 0

    def greatest(self, values: np.ndarray) -> np.ndarray:
        """The greatest in each column of all workers' `values`, leaving out NaN."""
        return self._group.all_reduce(np.fmax.reduce(values, axis=0, initial=-np.inf), np.maximum)

    def mean_and_spread(self) -> tuple[np.ndarray, np.ndarray]:
        counts = self._sum(lambda block: ~np.isnan(block))
        mean = self._sum(lambda block: block) / counts
        return mean, np.sqrt(self._sum(lambda block: (block - mean) ** 2) / counts)

    def _sum(self, term: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        starts = range(0, len(self.own), _SUMMED_ROWS)
        own = [np.nansum(term(self.own[start : start + _SUMMED_ROWS]), axis=0) for start in starts]
        return np.asarray(np.sum([each for sums in self._group.all_gather(own) for each in sums], axis=0))


def regression_rows(targets: np.ndarray, rows: Ranges, gaps: int = 0, remarks: list[str] | None = None) -> LabelRows:
    """`targets` has a row of float64 for each own node or edge, with NaN for a missing cell."""
    names = list(range(targets.shape[1]))
    known = ~np.isnan(targets).all(axis=1)
    return LabelRows("regression", names, rows, targets.astype(np.float32), known, gaps, remarks or [], targets)
