"""The labels of `train --labels` as history. A label counts only once its window has closed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graphshard.partition.store.manifest import MAX_TICKS, Clock, Split
from graphshard.server.kernels.history import (
    NO_PARTNERS,
    Periods,
    Timeline,
    day_numbers,
    figures,
    run_heads,
    running_sums,
)
from graphshard.trainer.config.times import day_ticks, span_ticks
from graphshard.trainer.history.columns import label_values

if TYPE_CHECKING:  # they load pyarrow, which other training does without
    import pyarrow as pa

    from graphshard.partition.store.id_index import IdIndex
    from graphshard.trainer.run.run_labels import RunLabels


def known_times(times: np.ndarray, splits: np.ndarray, window: int) -> np.ndarray:
    """The time after which each label is known. A label at t tells of the rows up to, but not at, t + `window`.

    If the splits' periods overlap, a held-out label also waits for the last seed of the splits before its own.
    """
    known = np.minimum(times + (window - 1), MAX_TICKS)
    for split in (Split.VAL, Split.TEST):
        last_seed = times[splits < split].max(initial=-MAX_TICKS)
        known[splits == split] = known[splits == split].clip(min=last_seed)
    return known


def absent_nodes(absent: "IdIndex", ids: "pa.Array") -> np.ndarray:
    """A number from -2 down in place of a node for each of the `ids` that is among the `absent`, and else -1."""
    return -2 - absent.rows_of(ids).astype(np.int64)


@dataclass(frozen=True)
class EarlierLabels:
    """A timeline that every trainer has in memory, with a row for each of `nodes`, and an empty one for all others.

    Attributes:
        absent: The IDs that have labels, and that the parts lack. `absent_nodes` gives their entries of `nodes`.
    """

    nodes: np.ndarray
    timeline: Timeline
    absent: "IdIndex | None" = None

    @classmethod
    def of(cls, nodes: np.ndarray, known: np.ndarray, values: np.ndarray, day: int) -> "EarlierLabels":
        """From each label's stored node, the time after which it is known, and its row of values."""
        order = np.lexsort((known, nodes))
        is_head = run_heads(nodes[order])
        starts = np.append(np.flatnonzero(is_head), [len(nodes), len(nodes)])
        sums = running_sums(values[order], is_head, np.zeros(values.shape[1]))
        arrays = (starts, NO_PARTNERS.copy(), known[order], day_numbers(known[order], day), sums)
        for array in arrays:
            array.flags.writeable = False  # like mapped files, so that numba compiles one kernel
        return cls(nodes[order][is_head], Timeline(*arrays))

    @classmethod
    def of_run(
        cls, listed: "RunLabels", nodes: np.ndarray, window: str, windows: Sequence[str], trained: Clock, clock: Clock
    ) -> "EarlierLabels":
        """From a run's labels and their `nodes`.

        `window` is --label-window, and `windows` are --history-windows. They and the labels' times are in the clock
        that the model was `trained` on, and the result is in `clock`.
        """
        splits = listed.columns["split"].to_numpy()
        known = known_times(listed.ticks, splits, span_ticks(window, trained, "--label-window"))
        shift = clock.decimals - trained.decimals
        first_seen = (known + 1) * 10**shift if shift >= 0 else -(-(known + 1) // 10**-shift)
        values = label_values(listed.labels, listed.values())
        return cls.of(nodes, first_seen - 1, values, clock.convert(day_ticks(windows, trained), trained))

    def figures(self, nodes: np.ndarray, before: np.ndarray, periods: Periods) -> np.ndarray:
        rows = np.searchsorted(self.nodes, nodes)
        rows[rows == np.searchsorted(self.nodes, nodes, side="right")] = len(self.nodes)
        return figures(self.timeline, rows, before, periods)
