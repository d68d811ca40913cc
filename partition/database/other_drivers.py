"""Any other database that has an ADBC driver, through the calls and the SQL that all of them know."""

from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import pyarrow as pa

from graphshard.partition.database.connection import Database, Definition, ForeignKey, Relation, Selected
from graphshard.partition.tables.columnar import plain
from graphshard.partition.values.cells import TEXT

_QUOTE_WITH_BACKTICKS = ("bigquery", "databricks", "mysql")
_OPTIONS = {
    "adbc.connection.readonly": "true",
    "adbc.connection.transaction.isolation_level": "adbc.connection.transaction.isolation.repeatable_read",
}


class OtherDatabase(Database):
    """The driver NAME is the Python package adbc_driver_NAME, or else one that ADBC's driver manager finds."""

    def version(self) -> list[Any] | None:
        return None

    def _connect(self) -> Any:
        address = self.address
        url = str(address.file or address.url)
        if find_spec(f"adbc_driver_{address.driver}"):
            return import_module(f"adbc_driver_{address.driver}.dbapi").connect(url)
        return import_module("adbc_driver_manager.dbapi").connect(driver=address.driver, db_kwargs={"uri": url})

    def _begin(self) -> None:
        """An ADBC connection begins a transaction by itself."""
        for name, value in _OPTIONS.items():
            with suppress(self._error):  # not every driver has it
                self._connection.adbc_connection.set_options(**{name: value})

    def _relations(self) -> list[Relation]:
        catalog = None
        self._schema = None
        with suppress(self._error):  # not every driver tells
            catalog = self._connection.adbc_current_catalog
            self._schema = self._connection.adbc_current_db_schema
        catalogs = self._connection.adbc_get_objects(catalog_filter=catalog).read_all().to_pylist()
        schemas = [schema for each in catalogs for schema in each["catalog_db_schemas"] or []]
        self._tables: dict[Relation, dict[str, Any]] = {}
        for schema in schemas:
            if (schema["db_schema_name"] or "").lower() == "information_schema":
                continue
            for table in schema["db_schema_tables"] or []:
                path = tuple(filter(None, [schema["db_schema_name"], table["table_name"]]))
                is_view = "VIEW" in table["table_type"].upper()
                self._tables[Relation(self._name_of(path), path, is_view)] = table
        return list(self._tables)

    def _name_of(self, path: tuple[str, ...]) -> str:
        return path[-1] if path[0] == self._schema else ".".join(path)

    def _definition(self, relation: Relation) -> Definition:
        table = self._tables[relation]
        columns = {column["column_name"]: column["xdbc_type_name"] or "" for column in table["table_columns"] or []}
        primary_key: tuple[str, ...] = ()
        foreign_keys = []
        for constraint in table["table_constraints"] or []:
            own = tuple(constraint["constraint_column_names"])
            targets = constraint["constraint_column_usage"]
            if constraint["constraint_type"] == "PRIMARY KEY":
                primary_key = own
            elif constraint["constraint_type"] == "FOREIGN KEY" and targets:
                target = self._name_of(tuple(filter(None, [targets[0]["fk_db_schema"], targets[0]["fk_table"]])))
                foreign_keys.append(ForeignKey(own, target, tuple(each["fk_column_name"] for each in targets)))
        return Definition(columns, primary_key, foreign_keys)

    def _selection(self, relation: Relation, types: dict[str, str], limit: int | None) -> tuple[list[Selected], int]:
        cells = [self._quoted(name) for name in types]
        with self._connection.cursor() as cursor:
            cursor.execute(self._select(cells, relation, 0))
            kinds = [_stored_type(column) for column in cursor.fetch_arrow_table().columns]
        return [
            Selected(name, cell, kind, is_binary=kind in (pa.binary(), pa.large_binary()))
            for name, cell, kind in zip(types, cells, kinds, strict=True)
        ], 0

    def _converted(self, array: pa.Array, column: Selected) -> pa.Array:
        array = plain(array)
        if pa.types.is_decimal(array.type) or array.type == pa.float32():
            array = array.cast(TEXT)  # so that 0.1 stays 0.1
        return array.cast(column.type)

    def _quoted(self, name: str) -> str:
        if self.address.driver in _QUOTE_WITH_BACKTICKS:
            if self.address.driver == "bigquery":
                return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"
            return "`" + name.replace("`", "``") + "`"
        return super()._quoted(name)

    def _remedy(self, reason: str) -> str:
        name = self.address.driver
        return f"Check the address, and that its ADBC driver is installed, as by `pip install adbc-driver-{name}`."


def _stored_type(column: pa.ChunkedArray) -> pa.DataType:
    kind = plain(column.combine_chunks()).type
    if pa.types.is_decimal(kind):
        return pa.float64() if kind.scale > 0 else TEXT
    if pa.types.is_floating(kind):
        return pa.float64()
    return pa.int64() if pa.types.is_integer(kind) and kind != pa.uint64() else kind
