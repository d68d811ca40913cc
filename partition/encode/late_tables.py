"""Lets a table that begins late keep its features, where the end of the training period is not known yet."""

from dataclasses import replace

import numpy as np

from graphshard.partition.encode.rows import RowFacts
from graphshard.partition.store.manifest import MAX_TICKS
from graphshard.partition.workers.group import Group

_ENOUGH_ROWS = 500


def with_first_rows(facts: RowFacts, known: np.ndarray, group: Group) -> RowFacts:
    """A collective: if the table has hardly any row to fit on, take its earliest rows, and leave those blank.

    A row that has features then comes after all the rows that they depend on, wherever validation will begin.
    `known` has the time after which each row is known.
    """
    assert facts.fitted is not None
    wanted = min(_ENOUGH_ROWS, group.sum(len(known)) // 4)
    if 4 * group.sum(np.count_nonzero(facts.fitted)) >= wanted:
        return facts
    earliest = np.concatenate(group.all_gather(_least(known, wanted)))
    last = int(_least(earliest, wanted).max())
    has_later_rows = group.any(bool(((known > last) & (known < MAX_TICKS)).any()))
    if not has_later_rows:
        return facts
    return replace(facts, fitted=known <= last, blank_until=last)


def _least(values: np.ndarray, count: int) -> np.ndarray:
    return np.partition(values, count)[:count] if len(values) > count else np.asarray(values)
