"""Opens a database with the driver that its address names, and copies its tables to scratch files."""

from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.database.address import POSTGRESQL, SQLITE, Address
from graphshard.partition.database.connection import Database, Definition, Relation
from graphshard.partition.database.copies import CopiedFile
from graphshard.partition.database.other_drivers import OtherDatabase
from graphshard.partition.database.postgresql import PostgreSql
from graphshard.partition.database.sqlite import Sqlite
from graphshard.partition.work import Watcher

_DATABASES: dict[str, type[Database]] = {SQLITE: Sqlite, POSTGRESQL: PostgreSql}


def connect(address: Address) -> Database:
    """The caller closes it."""
    return _DATABASES.get(address.driver, OtherDatabase)(address)


def readable_definition(database: Database, relation: Relation) -> Definition:
    definition = database.definition(relation)
    if not definition.columns:
        raise InputError(f"Cannot read {database.title(relation)}: permission denied. Have SELECT on it granted.")
    return definition


def copy_relation(
    database: Database,
    relation: Relation,
    types: dict[str, str],
    keys: Collection[str],
    folder: Path,
    watcher: Watcher | None = None,
    limit: int | None = None,
) -> CopiedFile:
    """A copy in `folder` of what `Database.read` gives for the same arguments."""
    progress = watcher or Watcher()
    columns, count, tables = database.read(relation, types, keys, limit)
    progress.stage(f"Copying {relation.name}", count)

    def counted() -> Iterator[pa.Table]:
        for table in tables:
            progress.advance(len(table))
            yield table

    title = database.title(relation)
    names = [column.name for column in columns]
    binary = [name for name in types if name not in names]
    notes = [f"Not read from {title}, since they hold bytes: {', '.join(binary)}."] if binary else []
    empty = CopiedFile(title, names, [column.type for column in columns], notes=notes)
    with closing(tables):  # a connection cannot end while it has a result open
        return empty.holding(counted(), folder).narrowed()
