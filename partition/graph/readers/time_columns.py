"""Chooses each table's time column, makes sure that none is passed over, and keeps the times that are read."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphshard.common.arrays import ArrayWriter
from graphshard.common.columns import is_text
from graphshard.errors import InputError
from graphshard.partition.config.spec import NO_TIME, TableSpec
from graphshard.partition.graph.clock import RowTimes
from graphshard.partition.store.manifest import UNIT_DECIMALS, Clock
from graphshard.partition.tables.table import Chunk, Table
from graphshard.partition.values.cells import is_numeric, read_numbers
from graphshard.partition.values.dates import is_temporal
from graphshard.partition.values.seed_times import unix_unit
from graphshard.partition.values.times import kinds_of
from graphshard.partition.workers.group import Group

_SAMPLED_ROWS = 200
_MOST = 0.9  # of the filled cells
_TIME_WORDS = {"t", "ts", "time", "timestamp", "date", "datetime", "day", "at", "when", "created"}
_OWN_TIME_WORDS = {*_TIME_WORDS, "on", "event", "creation", "utc"}


class TimeSpill:
    """Collects the times of a worker's rows in scratch files."""

    def __init__(self, folder: Path) -> None:
        self._own = ArrayWriter(folder / "own-time.npy", np.int64)
        self._known = ArrayWriter(folder / "known-time.npy", np.int64)
        self._differ = False

    def add(self, times: RowTimes) -> None:
        self._own.append(times.own)
        self._known.append(times.known)
        self._differ |= times.known is not times.own

    def finish(self, group: Group) -> RowTimes:
        """The two times are one array unless they differ on some worker. An exchange."""
        own = self._own.finish()
        if group.any(self._differ):
            return RowTimes(own, self._known.finish())
        self._known.path.unlink()
        return RowTimes(own, own)


def flag_columns(tables: list[Table], flag: str) -> list[str]:
    """The columns that `--time flag` names: one, or several with commas between them."""
    if any(table.has(flag) for table in tables):
        return [flag]
    return [name.strip() for name in flag.split(",")]


def choose_time_column(tables: list[Table], spec: TableSpec, flag: str | None) -> str | None:
    """The time column of one node type or edge set: the first that --time names and it has, or else its `time`."""
    if spec.time == NO_TIME:
        return None
    if flag:
        for name in flag_columns(tables, flag):
            if any(table.has(name) for table in tables):
                return name
    return spec.time


def refuse_unused_time_column(
    owner: str, table: Table, used: list[str], graph_columns: list[str], clock: Clock, any_name: bool
) -> None:
    """Raise if `table`, which was given no time column, seems to have one.

    Args:
        owner: The table's node type or edge set.
        table: The table.
        used: The columns that the user gave another role.
        graph_columns: The time columns of the graph's other tables.
        clock: The graph's clock.
        any_name: Whether any column of times counts, or only one that is named like the row's own time.
    """
    names = [name for name in table.names if name.strip() and not table.is_among(name, used)]
    if not any_name:
        names = [name for name in names if table.is_among(name, graph_columns) or _names_own_time(name, owner)]
    chunk = _first_rows(table, names)
    if chunk is None:
        return
    for name in names:
        is_named_so = not any_name or table.is_among(name, graph_columns) or bool(_TIME_WORDS & set(_words(name)))
        if _holds_times(chunk, name, clock, is_named_so):
            both = ",".join(dict.fromkeys([graph_columns[0], name]))
            raise InputError(
                f"The graph has times, but {owner} has none, so earlier seeds could see its rows. Its column {name!r} "
                f"in {table.name} looks like one. If that is when a row came to exist, give "
                f"--time {both}, or set `time: {name}` in graph.yaml. If not, set `time: none` on "
                "the table, or name the column in `features` or `encode`."
            )


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def _names_own_time(name: str, owner: str) -> bool:
    """Whether a column is named like `created_at`, or like `order_date` in the table `orders`."""
    words = _words(name)
    own_words = {word.rstrip("s") for word in _words(owner)}
    others = [word for word in words if word not in _OWN_TIME_WORDS]
    is_about_the_row = all(word.removesuffix("ed").rstrip("s") in own_words for word in others)
    return len(others) < len(words) and is_about_the_row


def _first_rows(table: Table, names: list[str]) -> Chunk | None:
    """The first rows of some columns, which do not thereby count as stored."""
    if not names:
        return None
    already_read = set(table.names_read)
    chunk = next(table.chunks(names), None)
    table.names_read &= already_read
    return chunk.select(slice(_SAMPLED_ROWS)) if chunk else None


def _holds_times(chunk: Chunk, name: str, clock: Clock, is_named_so: bool) -> bool:
    """Whether a column holds dates, Unix times from the graph's period, or numbers that its name calls times."""
    column: pa.Array = chunk.columns[name]
    if not (is_text(column) or is_numeric(column) or is_temporal(column)):
        return False
    cells = kinds_of(chunk, name)
    dates = np.count_nonzero(cells["date"] | cells["either"])
    numbers = np.count_nonzero(cells["number"])
    if dates > _MOST * (dates + numbers):
        return True
    if not numbers:
        return False
    if is_named_so and clock.kind == "number":
        return True

    typical = float(np.nanmedian(read_numbers(chunk, name).values))
    unit = unix_unit(typical)
    if unit is None or clock.unit is None:
        return False
    ticks = typical * 10.0 ** (UNIT_DECIMALS[clock.unit] + clock.decimals - UNIT_DECIMALS[unit])
    return is_named_so or clock.earliest <= ticks <= clock.latest
