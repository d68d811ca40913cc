"""What a table's first rows show: which of its columns may be keys or times, and how its dates are written."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.columns import is_text
from graphshard.partition.describe.names import Name
from graphshard.partition.describe.sources import SAMPLE_ROWS, SourceTable
from graphshard.partition.store.manifest import TimeUnit
from graphshard.partition.tables.decimals import NUMBER
from graphshard.partition.tables.dialect import matching_columns
from graphshard.partition.tables.numbers import as_floats
from graphshard.partition.targets.splits import SPLIT_NAMED
from graphshard.partition.values.cells import TEXT, filled, is_numeric, matches
from graphshard.partition.values.date_choices import order_signs
from graphshard.partition.values.date_forms import ANY_DATE, COMPACT_DATE, UNORDERED_DATE, fields_of
from graphshard.partition.values.dates import is_temporal
from graphshard.partition.values.seed_times import unix_unit

ROW_NUMBERS = ("index", "Unnamed: 0", "__index_level_0__")  # as pandas saves its index
_MOST = 0.9  # of the filled cells
_SPREADSHEET_DAYS = (32_874, 55_000)  # 1990 to 2050
_TRIED_CELLS = 300
_IDENTIFIER = r"^[\w.:@/-]{1,64}$"


@dataclass
class Sample:
    source: SourceTable
    name: Name
    columns: dict[str, Name]  # those that can be read
    is_empty: bool = False
    times: dict[str, TimeUnit | None] = field(default_factory=dict)  # the unit of Unix times, and None for dates
    identifiers: list[str] = field(default_factory=list)  # columns of text that is neither words nor numbers
    seems_timed: bool = False  # `partition` may ask for its time
    has_splits: bool = False
    date_orders: set[str] = field(default_factory=set)  # what `order_signs` finds

    @classmethod
    def of(cls, source: SourceTable) -> "Sample":
        with source.opened(None) as table:
            sample = cls(source, Name.of_table(source.name), Name.of_columns(table.names))
            chunk = next(table.chunks(table.names), None) if table.names else None
        if chunk is None:
            sample.is_empty = True
            return sample
        for name, column in chunk.select(slice(SAMPLE_ROWS)).columns.items():
            sample.seems_timed |= sample.columns[name].has_time_word
            cells = filled(column).drop_null()
            if len(cells):
                sample.look_at(name, cells[:: len(cells) // _TRIED_CELLS + 1])
        return sample

    @property
    def binary_columns(self) -> list[str]:
        return [name for name in self.source.definition.columns if name not in self.columns]

    def column_named(self, name: str) -> str | None:
        """The column that `partition` would take `name` for."""
        names = list(self.columns)
        return next((names[index] for index in matching_columns(names, name)), None)

    def look_at(self, name: str, cells: pa.Array) -> None:
        """Take note of some of a column's filled cells."""
        if is_temporal(cells):
            self._add_dates(name)
        elif is_numeric(cells) or (is_text(cells) and _are_mostly(cells, NUMBER)):
            self._look_at_numbers(name, cells.cast(TEXT))
        elif is_text(cells):
            self._look_at_text(name, cells)

    def _look_at_numbers(self, name: str, cells: pa.Array) -> None:
        is_named_so = self.columns[name].has_time_word
        numbers = as_floats(cells.filter(matches(cells, NUMBER)))
        typical = float(np.median(numbers)) if len(numbers) else 0
        unit = unix_unit(typical)
        self.seems_timed |= unit is not None
        unit = self.source.options.time_unit or unit
        if is_named_so and _are_mostly(cells, COMPACT_DATE):
            self._add_dates(name)
        elif is_named_so and unit:
            self.times[name] = unit
        elif self.columns[name].has_date_word and _SPREADSHEET_DAYS[0] <= typical < _SPREADSHEET_DAYS[1]:
            self._add_dates(name)  # reading them as dates gives the message that says how to save them

    def _look_at_text(self, name: str, cells: pa.Array) -> None:
        if name == self.column_named("split"):
            self.has_splits = set(pc.utf8_lower(pc.unique(cells)).to_pylist()) <= set(SPLIT_NAMED)
        if _are_mostly(cells, r"\d\d") and _are_mostly(cells, ANY_DATE):  # the first pattern is far cheaper
            self._add_dates(name)
            unordered = cells.filter(matches(cells, UNORDERED_DATE))
            signs = order_signs(fields_of(unordered, UNORDERED_DATE))
            self.date_orders |= {sign for sign, is_shown in signs.items() if is_shown.any()}
        elif matches(cells, _IDENTIFIER).all():
            self.identifiers.append(name)

    def _add_dates(self, name: str) -> None:
        self.times[name] = None
        self.seems_timed = True


def _are_mostly(cells: pa.Array, pattern: str) -> bool:
    return bool(matches(cells, pattern).mean() >= _MOST)
