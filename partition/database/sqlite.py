"""SQLite, where any cell may have any type. A column is read as the narrowest type that holds all of its cells."""

import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from graphshard.partition.database.connection import (
    WAIT_SECONDS,
    Database,
    Definition,
    ForeignKey,
    Relation,
    Selected,
    import_driver,
)
from graphshard.partition.values.cells import TEXT, name_words

_DATE_NAME = re.compile(r"date|time|julian|(^|_)(at|on|ts|day|created|updated|when)$")
_JULIAN_DAYS = (2_378_497, 2_524_594)  # 1800 to 2200
_UNIX_SECONDS = (1 * 10**8, 42 * 10**8)  # 1973 to 2103
_FIRST_CELLS = {pa.int64(): "0", pa.float64(): "0.5", TEXT: "''"}
_SIXTEEN_BYTES = r"^(\w{8})(\w{4})(\w{4})(\w{4})(\w{12})$"


class _Widest(IntEnum):
    """The first of these that a column's cells need. Text among bytes makes all of them text."""

    NOTHING = 0
    INTEGER = 1
    REAL = 2
    BYTES = 3
    TEXT = 4


class Sqlite(Database):
    def version(self) -> list[Any] | None:
        return self._version

    def _connect(self) -> Any:
        assert self.address.file
        file = self.address.file.resolve()
        # Before the transaction begins, so that a change in between counts as one.
        statuses = [path.stat() for path in (file, Path(f"{file}-wal")) if path.exists()]
        self._version = [str(file), *((each.st_size, each.st_mtime_ns) for each in statuses if each.st_size)]
        driver = import_driver("adbc_driver_sqlite.dbapi", self.address)
        return driver.connect(f"file:{quote(bytes(file))}?mode=ro", autocommit=True)

    def _begin(self) -> None:
        self._query(f"PRAGMA busy_timeout = {WAIT_SECONDS * 1000}")
        self._execute("BEGIN")
        self._query("SELECT count(*) FROM sqlite_master")  # the first read fixes what the transaction sees

    def _relations(self) -> list[Relation]:
        listed = self._query("SELECT name, type FROM pragma_table_list WHERE schema = 'main'")
        return [
            Relation(name, (name,), is_view=kind == "view", is_internal=kind in ("virtual", "shadow"))
            for name, kind in listed
            if not name.startswith("sqlite_")
        ]

    def _definition(self, relation: Relation) -> Definition:
        columns = self._query("SELECT name, type, pk FROM pragma_table_xinfo(?) WHERE hidden <> 1", relation.name)
        positions = {name: position for name, _, position in columns if position}
        pairs = self._query(
            'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id, seq', relation.name
        )
        tables = {each.name.lower(): each.name for each in self.relations}
        foreign_keys = []
        for (_, target), group in groupby(pairs, lambda pair: pair[:2]):
            _, _, own, theirs = zip(*group, strict=True)
            foreign_keys.append(ForeignKey(own, tables.get(target.lower(), target), theirs if all(theirs) else ()))
        primary_key = tuple(sorted(positions, key=positions.__getitem__))
        return Definition({name: declared for name, declared, _ in columns}, primary_key, foreign_keys)

    def _selection(self, relation: Relation, types: dict[str, str], limit: int | None) -> tuple[list[Selected], int]:
        dated = [name for name, declared in types.items() if _is_meant_for_dates(name, declared)]
        widest = [_widest_cell(self._quoted(name)) for name in types]
        are_dates = [_has_numbers_for_dates(self._quoted(name)) for name in dated]
        ((count, *answers),) = self._query(self._select(["count(*)", *widest, *are_dates], relation, limit))
        needs_dates = dict(zip(dated, answers[len(types) :], strict=True))

        columns = []
        for name, kind in zip(types, answers, strict=False):
            cell = self._quoted(name)
            if needs_dates.get(name):
                columns.append(Selected(name, _as_date_text(cell), TEXT))
            elif kind == _Widest.INTEGER:
                columns.append(Selected(name, f"CAST(nullif({cell}, '') AS INTEGER)", pa.int64()))
            elif kind == _Widest.REAL:
                columns.append(Selected(name, f"CAST(nullif({cell}, '') AS REAL)", pa.float64()))
            else:
                columns.append(Selected(name, _as_text(cell), TEXT, is_binary=kind == _Widest.BYTES))
        return columns, count

    def _batches(self, relation: Relation, columns: list[Selected], limit: int | None) -> Iterator[pa.RecordBatch]:
        """The driver takes each column's type from the first rows, where it may be empty. So a row is put in front."""
        first_row = ", ".join(_FIRST_CELLS[column.type] for column in columns)
        rows = self._select([column.expression for column in columns], relation, limit)
        batches = self._results(f"SELECT {first_row} UNION ALL {rows}")
        yield next(batches)[1:]
        yield from batches

    def _converted(self, array: pa.Array, column: Selected) -> pa.Array:
        if column.type != TEXT:
            return array
        text = _valid_text(array)
        return pc.replace_substring_regex(text, _SIXTEEN_BYTES, r"\1-\2-\3-\4-\5") if column.is_binary else text

    def _remedy(self, reason: str) -> str:
        if "locked" in reason:
            return "Run the command again once the writer has finished."
        if "not a database" in reason:
            return "If it is another system's file, name its ADBC driver as `driver`, or with --driver."
        return "Check that the sqlite3 shell can read it."


def _is_meant_for_dates(name: str, declared: str) -> bool:
    """A key such as `sold_date_sk` may hold Julian days too, and must stay as it is."""
    words = name_words(name)
    is_named_so = _DATE_NAME.search(words) and not words.endswith(("id", "key", "_sk"))
    return bool(is_named_so or _DATE_NAME.search(declared.lower()))


def _widest_cell(cell: str) -> str:
    """An aggregate that gives a `_Widest`. Empty text is a gap: that is how SQLite imports one from a CSV file."""
    return (
        f"max(CASE typeof({cell}) WHEN 'integer' THEN {_Widest.INTEGER} WHEN 'real' THEN {_Widest.REAL} "
        f"WHEN 'text' THEN {_Widest.TEXT} * ({cell} <> '') WHEN 'blob' THEN {_Widest.BYTES} ELSE 0 END)"
    )


def _has_numbers_for_dates(cell: str) -> str:
    """An aggregate: whether all cells are Julian days, or there are numbers among dates that are text."""
    all_julian = f"min(nullif({cell}, '') BETWEEN {_JULIAN_DAYS[0]} AND {_JULIAN_DAYS[1]})"
    has_numbers = f"typeof(min({cell})) IN ('integer', 'real')"  # they sort before text
    has_dates = f"max(typeof({cell}) = 'text' AND {cell} GLOB '[0-9][0-9][0-9][0-9]-[0-9][0-9]-*')"
    return f"({all_julian} OR ({has_numbers} AND {has_dates}))"


def _as_text(cell: str) -> str:
    return f"CASE typeof({cell}) WHEN 'blob' THEN lower(hex({cell})) ELSE nullif(CAST({cell} AS TEXT), '') END"


def _as_date_text(cell: str) -> str:
    """Julian days and Unix times in seconds or milliseconds as ISO text. Any other cell stays as it is."""
    iso = "'%Y-%m-%d %H:%M:%f'"
    first, last = _UNIX_SECONDS
    return (
        f"CASE WHEN typeof({cell}) NOT IN ('integer', 'real') THEN {_as_text(cell)} "
        f"WHEN {cell} BETWEEN {_JULIAN_DAYS[0]} AND {_JULIAN_DAYS[1]} THEN strftime({iso}, {cell}) "
        f"WHEN {cell} BETWEEN {first} AND {last} THEN strftime({iso}, {cell}, 'unixepoch') "
        f"WHEN {cell} / 1000 BETWEEN {first} AND {last} THEN strftime({iso}, {cell} / 1000.0, 'unixepoch') "
        f"ELSE {_as_text(cell)} END"
    )


def _valid_text(array: pa.Array) -> pa.Array:
    r"""SQLite stores any bytes as text. Those that are no UTF-8 are written like \xe9."""
    cells = array.view(pa.binary())
    try:
        return cells.cast(TEXT)
    except pa.ArrowInvalid:
        return pa.array([cell and cell.decode(errors="backslashreplace") for cell in cells.to_pylist()], TEXT)
