"""Questions about a whole column of labels, of which each worker holds some rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import exact_integers
from graphshard.partition.values.cells import matches
from graphshard.partition.workers.ranges import Ranges

Place = Callable[[int], str]  # the position of one of this worker's rows, to its file and line


@dataclass(frozen=True)
class LabelSource:
    """The rows that labels come from. Each method takes what this worker holds, answers for all, and is an exchange."""

    rows: Ranges
    place: Place

    def any(self, flag: object) -> bool:
        return self.rows.group.any(bool(flag))

    def all(self, flag: object) -> bool:
        return not self.any(not flag)

    def any_match(self, text: pa.Array, pattern: str) -> bool:
        return self.any(matches(text, pattern).any())

    def all_match(self, text: pa.Array, pattern: str) -> bool:
        """Whether every cell that is not null matches."""
        return self.all(matches(text.drop_null(), pattern).all())

    def distinct(self, column: pa.Array) -> pa.Array:
        """The distinct values but null, in order of first appearance."""
        return pc.unique(pa.concat_arrays(self.rows.group.all_gather(pc.unique(column).drop_null())))

    def integers(self, column: pa.Array) -> pa.Array | None:
        """The own cells as int64, if that gives back the very same values on every worker."""
        integers = exact_integers(column)
        return integers if self.all(integers is not None) else None

    def first_place(self, is_marked: np.ndarray | None = None) -> str:
        """The file and line of the first row, or of the first that is marked."""
        row = 0 if is_marked is None else self.rows.first_where(is_marked)
        return self.rows.about(row or 0, self.place)

    def refuse(self, is_bad: np.ndarray, problem: Callable[[int], str]) -> None:
        """Raise an InputError if any row is bad. `problem` gets the position of the first, and follows its place."""
        self.rows.refuse(is_bad, lambda row: f"{self.place(row)}: {problem(row)}")
