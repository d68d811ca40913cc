"""PostgreSQL. Numbers, booleans and times come in binary, and every other type as the text that an export has."""

import os
import re
from typing import Any
from zoneinfo import available_timezones

import pyarrow as pa

from graphshard.partition.database.connection import (
    WAIT_SECONDS,
    Database,
    Definition,
    ForeignKey,
    Relation,
    Selected,
    import_driver,
)
from graphshard.partition.values.cells import TEXT

# So that a server which is gone is noticed within about a minute. The URL may set each of them itself.
_DEADLINES = {"connect_timeout": 30, "keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}
_READ_AS = {
    "boolean": ("{}::boolean", pa.bool_()),
    "smallint": ("{}::bigint", pa.int64()),
    "integer": ("{}::bigint", pa.int64()),
    "bigint": ("{}::bigint", pa.int64()),
    "real": ("{}::text::float8", pa.float64()),  # so that 0.1 stays 0.1
    "double precision": ("{}::float8", pa.float64()),
    "money": ("{}::numeric::float8", pa.float64()),
    "date": ("CASE WHEN isfinite({0}) THEN {0}::date END", pa.date32()),
    "timestamp without time zone": ("CASE WHEN isfinite({0}) THEN {0}::timestamp END", pa.timestamp("us")),
}
_ZONED = "timestamp with time zone"
_WITH_DECIMALS = re.compile(r"numeric\(\d+,[1-9]\d*\)")

_RELATIONS = """
SELECT c.oid::bigint, n.nspname::text, c.relname::text, pg_table_is_visible(c.oid), c.relkind IN ('v', 'm'),
    c.oid IN (SELECT inhrelid FROM pg_inherits)
    OR c.oid IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'f', 'v', 'm') AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
"""
_COLUMNS = """
SELECT a.attnum::bigint, a.attname::text, has_column_privilege(a.attrelid, a.attnum, 'SELECT'),
    CASE t.typtype WHEN 'd' THEN format_type(t.typbasetype, t.typtypmod) ELSE format_type(t.oid, a.atttypmod) END
FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
WHERE a.attrelid = {oid:d} AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum
"""
_KEYS = """
SELECT k.contype = 'p', k.conkey::bigint[], k.confrelid::bigint, ARRAY(
    SELECT a.attname::text FROM unnest(k.confkey) WITH ORDINALITY AS listed(number, place)
    JOIN pg_attribute a ON a.attrelid = k.confrelid AND a.attnum = listed.number ORDER BY listed.place)
FROM pg_constraint k WHERE k.conrelid = {oid:d} AND k.contype IN ('p', 'f') AND k.conparentid = 0 ORDER BY k.conname
"""
_VERSION = """
SELECT txid_current_snapshot()::text, pg_postmaster_start_time()::text, current_database()::text, current_user::text,
    current_setting('search_path'), current_setting('TimeZone'), EXISTS (SELECT FROM pg_foreign_table)
"""


class PostgreSql(Database):
    def version(self) -> list[Any] | None:
        """The transactions that this one sees. They say nothing about the rows of a foreign table."""
        return None if self._has_foreign_tables else self._state

    def _connect(self) -> Any:
        url = self.address.url
        unset = {name: value for name, value in _DEADLINES.items() if f"{name}=" not in url}
        if "PGCONNECT_TIMEOUT" in os.environ:
            unset.pop("connect_timeout", None)
        for name, value in {**unset, "fallback_application_name": "graphshard"}.items():
            url += f"{'&' if '?' in url else '?'}{name}={value}"
        return import_driver("adbc_driver_postgresql.dbapi", self.address).connect(url, autocommit=True)

    def _begin(self) -> None:
        self._execute("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        self._execute(f"SET LOCAL lock_timeout = '{WAIT_SECONDS}s'")
        self._execute("SET LOCAL client_encoding = 'UTF8'")
        self._execute("SET LOCAL extra_float_digits = 1")
        self._execute("SET LOCAL DateStyle = 'ISO'")
        ((*self._state, self._has_foreign_tables),) = self._query(_VERSION)
        zone = self._state[-1]
        self._zone = zone if zone in available_timezones() else "UTC"

    def _relations(self) -> list[Relation]:
        self._oids: dict[Relation, int] = {}
        for oid, schema, name, is_visible, is_view, is_internal in self._query(_RELATIONS):
            self._oids[Relation(name if is_visible else f"{schema}.{name}", (schema, name), is_view, is_internal)] = oid
        return list(self._oids)

    def _definition(self, relation: Relation) -> Definition:
        oid = self._oids[relation]
        columns = self._query(_COLUMNS.format(oid=oid))
        names = {number: name for number, name, _, _ in columns}
        readable = {name: declared for _, name, may_read, declared in columns if may_read}
        ((may_enter,),) = self._query(
            f"SELECT has_schema_privilege(relnamespace, 'USAGE') FROM pg_class WHERE oid = {oid:d}"
        )
        if not (readable and may_enter):
            return Definition({})
        # This takes a lock. Without it, a later TRUNCATE would empty the table even for this transaction.
        self._execute(f"SELECT FROM {self._sql_name(relation)} LIMIT 0")

        tables = {each: other.name for other, each in self._oids.items()}
        primary_key: tuple[str, ...] = ()
        foreign_keys = []
        for is_primary, numbers, target, target_columns in self._query(_KEYS.format(oid=oid)):
            own = tuple(names[number] for number in numbers)
            if is_primary:
                primary_key = own
            else:
                foreign_keys.append(ForeignKey(own, tables[target], tuple(target_columns)))
        return Definition(readable, primary_key, foreign_keys)

    def _selection(self, relation: Relation, types: dict[str, str], limit: int | None) -> tuple[list[Selected], int]:
        ((count,),) = self._query(f"SELECT reltuples::bigint FROM pg_class WHERE oid = {self._oids[relation]:d}")
        return [self._selected(name, declared) for name, declared in types.items()], max(count, 0)

    def _selected(self, name: str, declared: str) -> Selected:
        cell = self._quoted(name)
        kind = re.sub(r"\(\d+\)", "", declared)  # without its precision
        if kind in _READ_AS:
            expression, arrow_type = _READ_AS[kind]
            return Selected(name, expression.format(cell), arrow_type)
        if kind == _ZONED:  # the session's zone tells whether a column of midnights holds days
            finite = f"CASE WHEN isfinite({cell}) THEN {cell}::timestamptz END"
            return Selected(name, finite, pa.timestamp("us", self._zone))
        if _WITH_DECIMALS.fullmatch(declared):
            return Selected(name, f"{cell}::float8", pa.float64())
        if kind == "bytea":
            digits = f"encode({cell}, 'hex')"
            text = f"CASE length({cell}) WHEN 16 THEN {digits}::uuid::text ELSE {digits} END"
            return Selected(name, text, TEXT, is_binary=True)
        return Selected(name, f"nullif({cell}::text, '')", TEXT)

    def _remedy(self, reason: str) -> str:
        if "password" in reason:
            return "Give the user's password in PGPASSWORD, or in ~/.pgpass."
        if re.search(
            "closed the connection|terminating connection|could not receive|no connection|SSL SYSCALL", reason
        ):
            return "The connection was lost, and nothing was kept of this reading. Run the command again."
        return "Check that psql can do this with the same URL."
