"""Picks each seed's largest reasons from the contributions of all of its rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphshard.trainer.explain.columns import Source

NAMED_ROWS = 3  # of each column. Its other rows are one reason together, so that many small effects still show.
NO_ROW = -1
_ROUNDING = 1e-5  # of a seed's largest reason


@dataclass(frozen=True)
class Cells:
    """The distinct rows of one source, in the order of their seeds.

    Attributes:
        seeds: The position of the seed that each row belongs to.
        rows: As in `Input`.
        values: The rows, as the model reads them.
        contributions: Of each row, through each column.
    """

    source: Source
    seeds: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    contributions: np.ndarray


@dataclass(frozen=True)
class Reasons:
    """Arrays with an entry for each reason, seed after seed and the largest first."""

    seeds: np.ndarray
    ranks: np.ndarray
    sources: np.ndarray  # the position of its `Cells`
    columns: np.ndarray
    rows: np.ndarray  # its position among those cells' rows, or NO_ROW if it is of several
    counts: np.ndarray  # how many rows it is of
    contributions: np.ndarray


def gather_families(contributions: np.ndarray, families: Sequence[Sequence[int]]) -> None:
    """In each row, move the sum of each family of columns to the member that adds most to it.

    Apart, a history's many periods would each be too small to rank beside a plain column.
    """
    rows = np.arange(len(contributions))
    for family in families:
        members = contributions[:, family]
        totals = members.sum(1)
        leaders = np.array(family)[(members * np.sign(totals)[:, None]).argmax(1)]
        contributions[:, family] = 0
        contributions[rows, leaders] = totals


def largest_reasons(sources: Sequence[Cells], seeds: int, most: int) -> Reasons:
    """At least one and up to `most` reasons for each seed. Of equal ones, that of the earlier source comes first."""
    found = [_candidates(cells, seeds) for cells in sources]
    contributions, rows, counts = (np.concatenate(arrays, axis=1) for arrays in zip(*found, strict=True))
    widths = [cells.contributions.shape[1] for cells in sources]
    source_of_candidate = np.repeat(np.arange(len(sources)), np.array(widths) * (NAMED_ROWS + 1))
    column_of_candidate = np.concatenate([np.tile(np.arange(width), NAMED_ROWS + 1) for width in widths])

    order = np.argsort(-abs(contributions), axis=1, kind="stable")[:, :most]
    sizes = abs(np.take_along_axis(contributions, order, axis=1))
    is_kept = sizes > _ROUNDING * sizes[:, :1]
    is_kept[:, 0] = True
    seed, place = np.nonzero(is_kept)
    chosen = order[seed, place]
    return Reasons(
        seeds=seed,
        ranks=place + 1,
        sources=source_of_candidate[chosen],
        columns=column_of_candidate[chosen],
        rows=rows[seed, chosen],
        counts=counts[seed, chosen],
        contributions=contributions[seed, chosen],
    )


def _candidates(cells: Cells, seeds: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each seed, the contribution, the row and the count of each column's largest rows, and then of its others."""
    left = cells.contributions.copy()
    shape = (seeds, NAMED_ROWS + 1, left.shape[1])
    contributions = np.zeros(shape)
    rows = np.full(shape, NO_ROW)
    counts = np.ones(shape, np.int64)
    present, starts, run_of_row = np.unique(cells.seeds, return_index=True, return_inverse=True)
    columns = np.arange(left.shape[1])

    for place in range(NAMED_ROWS):
        largest = _largest_rows(left, starts, run_of_row)
        rows[present, place] = largest
        contributions[present, place] = left[largest, columns]
        left[largest, columns] = 0

    others = np.add.reduceat(left != 0, starts, dtype=np.int64)
    contributions[present, -1] = np.add.reduceat(left, starts, dtype=np.float64)
    counts[present, -1] = others
    rows[present, -1] = np.where(others == 1, _largest_rows(left, starts, run_of_row), NO_ROW)
    return contributions.reshape(seeds, -1), rows.reshape(seeds, -1), counts.reshape(seeds, -1)


def _largest_rows(values: np.ndarray, starts: np.ndarray, run_of_row: np.ndarray) -> np.ndarray:
    """For each run of rows and each column, the first row with the largest magnitude."""
    sizes = abs(values)
    is_smaller = sizes < np.maximum.reduceat(sizes, starts)[run_of_row]
    positions = np.arange(len(values), dtype=np.int32)[:, None]
    return np.minimum.reduceat(np.where(is_smaller, np.int32(len(values)), positions), starts)
