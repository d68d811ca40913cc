"""Finds the row of any ID, whichever worker has read it. Each ID is known to the worker that its hash names."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers, is_text
from graphshard.partition.graph.ids.hash_table import HashTable, indices_by_hash
from graphshard.partition.store.id_index import ZERO_FRACTION, IdIndex
from graphshard.partition.workers.ranges import ROWS_AT_ONCE, Ranges
from graphshard.partition.workers.requests import Requests, Service

_TEXT = pa.large_string()
_ANY_INTEGER = pa.decimal128(38, 0)


class IdFinder:
    """Making one is an exchange. `own` are the IDs of this worker's `rows`, in one type on all workers.

    Attributes:
        distinct: How many IDs all workers have together, without their repeats.
        first_repeat: The first row whose ID came before, with that earlier row in front. None if there is none.
    """

    def __init__(self, own: pa.Array, rows: Ranges) -> None:
        self.group = rows.group
        self.distinct = rows.total
        self.first_repeat: tuple[int, int] | None = None
        self._own = own
        self._count = rows.total
        self._lowest = _start_of_run(own, rows)
        if self._lowest is not None:
            return

        known, self._rows = _by_hash(own, rows)
        self._table = HashTable(known)
        repeats = self._table.repeats
        self.distinct -= self.group.sum(len(repeats))
        own_first = []
        if len(repeats):
            repeat = int(repeats[0] if self._rows is None else self._rows[repeats[0]])
            own_first = [(repeat, int(self._own_rows_of(known.take(repeats[:1]))[0]))]
        firsts = [pair for pairs in self.group.all_gather(own_first) for pair in pairs]
        if firsts:
            repeat, original = min(firsts)
            self.first_repeat = (original, repeat)

    @property
    def services(self) -> list[Service]:
        """The questions that this worker answers for the others."""
        return [self._own_rows_of, self._own_near_miss]

    def rows_of(self, column: pa.Array, requests: Requests) -> np.ndarray:
        """The first row that has each ID, or -1. Among integer IDs, `2.0` is found as 2."""
        column = _converted(column, self._own.type)
        if column.null_count:
            rows = np.full(len(column), -1, np.int32)
            rows[np.asarray(column.is_valid())] = self.rows_of(column.drop_null(), requests)
            return rows
        if self._lowest is not None:
            return self._rows_in_run(np.asarray(column), self._lowest)
        if self.group.size == 1:
            return self._own_rows_of(column)
        by_holder = indices_by_hash(column, self.group.size)
        answers = requests.ask(self._own_rows_of, [column.take(indices) for indices in by_holder])
        rows = np.empty(len(column), np.int32)
        for indices, answer in zip(by_holder, answers, strict=True):
            rows[indices] = answer
        return rows

    def rows_of_all(self, column: pa.Array) -> np.ndarray:
        """As `rows_of`, for a column of any length. An exchange."""
        rows = np.empty(len(column), np.int32)
        with answering(self) as requests:
            for start in range(0, len(column), ROWS_AT_ONCE):
                rows[start : start + ROWS_AT_ONCE] = self.rows_of(column[start : start + ROWS_AT_ONCE], requests)
        return rows

    def near_miss(self, value: int | str, requests: Requests) -> int | str | None:
        """A known ID that differs from `value` only in Unicode form, spaces, case or number format."""
        found = requests.ask(self._own_near_miss, [value] * self.group.size)
        return IdIndex(pa.array(found, self._own.type).drop_null()).near_miss(value)

    def _rows_in_run(self, values: np.ndarray, lowest: int) -> np.ndarray:
        rows = (values - lowest).astype(np.int32)
        highest = lowest + self._count - 1
        if len(values) and (values.min() < lowest or values.max() > highest):
            rows[(values < lowest) | (values > highest)] = -1
        return rows

    def _own_rows_of(self, column: pa.Array) -> np.ndarray:
        indices = self._table.indices_of(column)
        return indices if self._rows is None else self._rows[indices]

    def _own_near_miss(self, value: int | str) -> int | str | None:
        return IdIndex(self._own).near_miss(value)


def answering(*finders: IdFinder) -> Requests:
    """The block in which `finders` may be asked. Every worker enters it, even one that has nothing to ask."""
    return Requests(finders[0].group, [service for finder in finders for service in finder.services])


def _start_of_run(own: pa.Array, rows: Ranges) -> int | None:
    """The first ID, if each of the others is one more than the last. A subtraction then finds any."""
    if own.type != pa.int64() or not rows.total:
        return None
    values = np.asarray(own)
    lowest = rows.about(0, lambda position: int(values[position]))
    if lowest + rows.total > np.iinfo(np.int64).max:
        return None
    is_run = all(np.array_equal(values[piece], rows.numbers(piece) + lowest) for piece in rows.slices())
    return None if rows.group.any(not is_run) else lowest


def _by_hash(own: pa.Array, rows: Ranges) -> tuple[pa.Array, np.ndarray | None]:
    """The IDs whose hash names this worker, in the order of their rows; and those rows, followed by -1.

    A single worker gets its own IDs, and None.
    """
    group = rows.group
    if group.size == 1:
        return own, None
    rounds = []
    for piece in rows.slices():
        ids = own[piece]
        numbers = rows.numbers(piece).astype(np.int32)
        rounds.append(group.all_to_all([(ids.take(at), numbers[at]) for at in indices_by_hash(ids, group.size)]))
    received = [each[sender] for sender in range(group.size) for each in rounds]
    known = pa.concat_arrays([own[:0], *(ids for ids, _ in received)])
    return known, np.concatenate([*(numbers for _, numbers in received), np.full(1, -1, np.int32)])


def _converted(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """IDs as another type of IDs, with null for those that it cannot hold."""
    if column.type == kind:
        return column
    if kind == _TEXT:
        return column.cast(_TEXT)
    text = pc.replace_substring_regex(column, ZERO_FRACTION, r"\1") if is_text(column) else column.cast(_TEXT)
    whole = exact_integers(text)
    if whole is not None and whole.type == kind:
        return whole
    numbers = pc.if_else(pc.match_substring_regex(text, r"^(0|-?[1-9]\d{0,19})$"), text, None).cast(_ANY_INTEGER)
    limits = np.iinfo(str(kind))
    least, most = (pa.scalar(Decimal(limit), _ANY_INTEGER) for limit in (limits.min, limits.max))
    fits = pc.and_(pc.greater_equal(numbers, least), pc.less_equal(numbers, most))
    return pc.if_else(fits, numbers, None).cast(kind)
