"""What all databases share: one read-only transaction, tables found by name, and their rows as Arrow tables."""

import difflib
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.database.address import Address

WAIT_SECONDS = 60  # for a lock that a writer holds
# What drivers add to the database's own message.
_DRIVER_MARKS = re.compile(
    r"\b[A-Z_]{2,}: |\[(libpq|SQLite|Driver Manager)\] |Failed to [\w ]+: |Execution error \[\w+\]: |fe_sendauth: "
    r"|(\. SQLSTATE:|\. Vendor code:| Query was:| query:|: dlopen| Is the server running).*"
)

Tables = Generator[pa.Table, None, None]


@dataclass(frozen=True)
class Relation:
    """A table or a view."""

    name: str  # as graph.yaml has it: with its schema, unless the database finds it without
    path: tuple[str, ...]  # its schema, if it has one, and its own name
    is_view: bool = False
    is_internal: bool = False  # a partition, or a table of an index or an extension


@dataclass(frozen=True)
class ForeignKey:
    columns: tuple[str, ...]
    target: str  # the `name` of a relation
    target_columns: tuple[str, ...]  # empty for its primary key


@dataclass(frozen=True)
class Definition:
    """What the database declares of a relation."""

    columns: dict[str, str]  # each one's type, in the database's words
    primary_key: tuple[str, ...] = ()
    foreign_keys: list[ForeignKey] = field(default_factory=list)


@dataclass(frozen=True)
class Selected:
    """How one column is read. Bytes are read as text."""

    name: str
    expression: str
    type: pa.DataType
    is_binary: bool = False


class Database(ABC):
    """A connection, whose every query sees the database as it was when this object was made."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._error = import_driver("adbc_driver_manager", address).Error
        with self._failing(f"Cannot open {address}"):
            self._connection = self._connect()
            try:
                self._begin()
            except BaseException:
                self.close()
                raise

    @abstractmethod
    def version(self) -> list[Any] | None:
        """JSON that differs after any change to the data. None if nothing can tell."""

    @abstractmethod
    def _connect(self) -> Any:
        """An ADBC connection."""

    @abstractmethod
    def _begin(self) -> None:
        """Start the transaction."""

    @abstractmethod
    def _relations(self) -> list[Relation]: ...

    @abstractmethod
    def _definition(self, relation: Relation) -> Definition: ...

    @abstractmethod
    def _selection(self, relation: Relation, types: dict[str, str], limit: int | None) -> tuple[list[Selected], int]:
        """How to read the columns with these declared `types`, and about how many rows there are."""

    @cached_property
    def relations(self) -> list[Relation]:
        """All tables and views but the database's own, by name."""
        with self._failing(f"Cannot list the tables of {self.address}"):
            return sorted(self._relations(), key=lambda relation: relation.name)

    def find(self, name: str) -> Relation:
        """The relation that `name` means: exactly, or with its schema, or in any case. No SQL is made of `name`."""
        spellings = {relation: [".".join(relation.path), self._sql_name(relation)] for relation in self.relations}
        exact = [relation for relation in self.relations if relation.name == name]
        qualified = [relation for relation in self.relations if name in spellings[relation]]
        in_any_case = [
            relation
            for relation in self.relations
            if name.casefold() in map(str.casefold, [relation.name, *spellings[relation]])
        ]
        found = exact or qualified or in_any_case
        if len(found) > 1:
            both = " and ".join(map(self._sql_name, found))
            raise InputError(f"{self.address} has the tables {both}, and each could be {name!r}. Write one of those.")
        if not found:
            raise InputError(f"{self.address} has no table {name!r}. {self._nearest(name)}")
        return found[0]

    def title(self, relation: Relation) -> str:
        """What messages call it."""
        return f"table {relation.name} of {self.address}"

    def definition(self, relation: Relation) -> Definition:
        with self._failing(f"Cannot read {self.title(relation)}"):
            return self._definition(relation)

    def read(
        self, relation: Relation, types: dict[str, str], keys: Collection[str], limit: int | None = None
    ) -> tuple[list[Selected], int, Tables]:
        """Stream the columns that `types` names, of all rows or of the first `limit`, in the database's own order.

        Binary columns are left out, unless they are among `keys`. Returns the columns that are read, about how many
        rows there are, and the rows.
        """
        with self._failing(f"Cannot read {self.title(relation)}"):
            columns, count = self._selection(relation, types, limit)
        columns = [column for column in columns if column.name in keys or not column.is_binary]
        if not columns:
            raise InputError(f"Cannot read {self.title(relation)}: it has no column but binary ones. Leave it out.")
        return columns, count, self._stream(relation, columns, limit)

    def close(self) -> None:
        """End the transaction. It may be called again."""
        with suppress(self._error):
            self._connection.close()

    def _stream(self, relation: Relation, columns: list[Selected], limit: int | None) -> Tables:
        with self._failing(f"Cannot read {self.title(relation)}"):
            for batch in self._batches(relation, columns, limit):
                arrays = [self._converted(array, column) for array, column in zip(batch.columns, columns, strict=True)]
                yield pa.table(arrays, [str(index) for index in range(len(arrays))])

    def _batches(self, relation: Relation, columns: list[Selected], limit: int | None) -> Iterator[pa.RecordBatch]:
        return self._results(self._select([column.expression for column in columns], relation, limit))

    def _converted(self, array: pa.Array, column: Selected) -> pa.Array:
        return array.cast(column.type)

    def _select(self, expressions: Iterable[str], relation: Relation, limit: int | None) -> str:
        rows = self._sql_name(relation)
        if limit is not None:
            rows = f"(SELECT * FROM {rows} LIMIT {limit:d}) AS first_rows"
        return f"SELECT {', '.join(expressions)} FROM {rows}"

    def _results(self, sql: str, *parameters: str) -> Iterator[pa.RecordBatch]:
        cursor = self._connection.cursor()
        try:
            cursor.execute(sql, parameters or None)
            yield from cursor.fetch_record_batch()
        finally:
            with suppress(self._error):  # the first error says more
                cursor.close()

    def _query(self, sql: str, *parameters: str) -> list[tuple[Any, ...]]:
        """The rows of a small result."""
        batches = self._results(sql, *parameters)
        return [row for batch in batches for row in zip(*(array.to_pylist() for array in batch.columns), strict=True)]

    def _execute(self, sql: str) -> None:
        with self._connection.cursor() as cursor:
            cursor.adbc_statement.set_sql_query(sql)
            cursor.adbc_statement.execute_update()

    def _quoted(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def _sql_name(self, relation: Relation) -> str:
        return ".".join(map(self._quoted, relation.path))

    def _nearest(self, name: str) -> str:
        names = [relation.name for relation in self.relations if not relation.is_internal]
        in_other_schemas = [relation.name for relation in self.relations if relation.path[-1] == name]
        close = in_other_schemas or difflib.get_close_matches(name, names, n=1)
        if close:
            return f"Did you mean {close[0]!r}?"
        return f"It has {', '.join(map(repr, names[:20])) or 'none'}{', ...' if len(names) > 20 else '.'}"

    def _remedy(self, reason: str) -> str:
        """What to do about the driver's message."""
        return "Check the database's address and your rights to it."

    @contextmanager
    def _failing(self, failure: str) -> Iterator[None]:
        """Turn the driver's errors into an InputError that starts with `failure`, and has no password."""
        try:
            yield
        except (self._error, OSError, pa.ArrowException) as error:
            if isinstance(error, MemoryError):
                raise
            message = " ".join(self.address.censored(str(error)).split())
            reason = _DRIVER_MARKS.sub("", message).rstrip(". ")
            raise InputError(f"{failure}: {reason}. {self._remedy(reason)}") from None


def import_driver(module: str, address: Address) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"To read {address}, install its driver: `pip install 'graphshard[database]'`.") from None
