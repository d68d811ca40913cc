"""The tables that a database or a folder has, and how to read the first rows or some columns of each."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from graphshard.errors import InputError
from graphshard.partition.config.text_options import TextOptions
from graphshard.partition.database.connection import Database, Definition, Relation
from graphshard.partition.database.reading import copy_relation
from graphshard.partition.describe.names import Name
from graphshard.partition.tables.storage.location import Location, open_binary, reading, size_of
from graphshard.partition.tables.table import Table
from graphshard.partition.tables.text import SQLITE_MAGIC
from graphshard.partition.work import Watcher

SAMPLE_ROWS = 5000
_TABLE_FILE = re.compile(r"(?i)(?P<name>.+?)\.(?P<kind>csv|tsv|tab|txt|parquet|pq)(\.(gz|zst|bz2|xz))?")
_OTHER_TABLE_FILE = re.compile(r"(?i).+\.(xlsx?|jsonl?|ndjson|feather|arrow|orc|avro|tbl|zip)(\.gz)?")
_SHARD_NUMBER = re.compile(r"(?i)[-_. ]*(part|chunk|shard)?[-_. ]*\d[-_\d]*(of[-_]\d+)?$")
_NO_TABLE = re.compile(r"(?i)readme|licen[cs]e|changelog|notes?$")
# What frameworks keep for themselves, beside an application's tables.
_BOOKKEEPING = re.compile(
    r"(?i)(.*\.)?(schema_migrations|ar_internal_metadata|django_migrations|django_session|alembic_version"
    r"|flyway_schema_history|databasechangelog(lock)?|__efmigrationshistory|_prisma_migrations|knex_migrations.*)"
)

LeftOut = dict[str, str]  # why, by a table's or a file's name


class SourceTable(ABC):
    """One table of the source."""

    def __init__(self, name: str, options: TextOptions, definition: Definition | None = None) -> None:
        self.name = name
        self.options = options
        self.definition = definition or Definition({})

    @abstractmethod
    def place(self) -> dict[str, Any]:
        """The setting that names it in graph.yaml."""

    @property
    def is_one_file(self) -> bool:
        return False

    @abstractmethod
    def opened(self, columns: Collection[str] | None) -> AbstractContextManager[Table]:
        """A context with a `Table` that has these columns of all rows or, for None, all columns of the first rows."""


class DatabaseTable(SourceTable):
    def __init__(
        self, database: Database, relation: Relation, options: TextOptions, scratch: Path, watcher: Watcher
    ) -> None:
        super().__init__(relation.name, options, database.definition(relation))
        self._database = database
        self._relation = relation
        self._scratch = scratch
        self._watcher = watcher

    def place(self) -> dict[str, Any]:
        return {"table": self.name}

    @contextmanager
    def opened(self, columns: Collection[str] | None) -> Iterator[Table]:
        types = self.definition.columns
        if columns is None:
            keys = [name for name, parsed in Name.of_columns(list(types)).items() if parsed.is_key]
            keys += self.definition.primary_key
            keys += [name for key in self.definition.foreign_keys for name in key.columns]
            keys += list(types)[:1]
        else:
            types = {name: declared for name, declared in types.items() if name in columns}
            keys = list(types)
        limit = SAMPLE_ROWS if columns is None else None
        copy = copy_relation(self._database, self._relation, types, keys, self._scratch, self._watcher, limit)
        yield Table(Path(), copy, [], None, self.options)
        copy.location.unlink()


class FileTable(SourceTable):
    def __init__(self, name: str, places: list[Location], options: TextOptions) -> None:
        super().__init__(name, options)
        self.places = places
        self.table = Table(Path(), [str(place) for place in places], [], None, options)

    def place(self) -> dict[str, Any]:
        places = [place if isinstance(place, Path) else str(place) for place in self.places]
        return {"file": places[0] if len(places) == 1 else places}

    @property
    def is_one_file(self) -> bool:
        return len(self.places) == len(self.table.files) == 1

    @contextmanager
    def opened(self, columns: Collection[str] | None) -> Iterator[Table]:
        self.table.options = self.options
        yield self.table


def database_tables(
    database: Database, options: TextOptions, scratch: Path, watcher: Watcher
) -> tuple[list[SourceTable], LeftOut]:
    """Views count only in a database that has nothing else."""
    relations = [relation for relation in database.relations if not relation.is_internal]
    has_tables = not all(relation.is_view for relation in relations)
    tables: list[SourceTable] = []
    left_out = {}
    for relation in relations:
        if relation.is_view and has_tables:
            left_out[relation.name] = "a view. It repeats other tables' rows, and may sum up their future"
        elif _BOOKKEEPING.fullmatch(relation.name):
            left_out[relation.name] = "a framework's own table"
        else:
            table = DatabaseTable(database, relation, options, scratch, watcher)
            if table.definition.columns:
                tables.append(table)
            else:
                left_out[relation.name] = "this user may not read it"
    return tables, left_out


def folder_tables(folder: Location, options: TextOptions) -> tuple[list[SourceTable], LeftOut]:
    """A table for each file and each subfolder. Numbered files with the same columns are one table."""
    with reading(folder):
        places = sorted((place for place in folder.iterdir() if not place.name.startswith(".")), key=str)
    tables: dict[str, FileTable] = {}
    left_out = {}
    for place in places:
        with reading(place):
            found = _open_place(place, options)
        if isinstance(found, str):
            left_out[place.name] = found
        elif found and found.name in tables:
            left_out[place.name] = f"{tables[found.name].places[0].name} has the same name"
        elif found:
            tables[found.name] = found
    if not tables:
        _refuse_folder(folder, places)
    return _with_shards_joined(tables, options), left_out


def _open_place(place: Location, options: TextOptions) -> FileTable | str | None:
    """Its table; or why it is left out; or None if nobody would take it for a table."""
    is_folder = place.is_dir()
    named = _TABLE_FILE.fullmatch(place.name)
    name = named["name"] if named else place.name
    if not (named or is_folder):
        return "save it as CSV or Parquet" if _OTHER_TABLE_FILE.fullmatch(place.name) else None
    if _BOOKKEEPING.fullmatch(name):
        return "a framework's own table"
    if not is_folder and size_of(place) == 0:
        return "it has no rows"
    if named and named["kind"].lower() != "txt":
        return FileTable(name, [place], options)
    if _NO_TABLE.match(name) and not is_folder:
        return None
    try:
        return FileTable(name, [place], options)
    except InputError as error:
        return f"it is no table: {str(error).rstrip('.')}"


def _with_shards_joined(tables: dict[str, FileTable], options: TextOptions) -> list[SourceTable]:
    groups: dict[tuple[str, ...], list[FileTable]] = defaultdict(list)
    for name, table in tables.items():
        groups[_SHARD_NUMBER.sub("", name), *table.table.names].append(table)
    joined: dict[str, SourceTable] = {}
    for (name, *_), shards in groups.items():
        if len(shards) > 1 and name and name not in joined and (name not in tables or tables[name] in shards):
            shards.sort(key=lambda shard: (len(shard.name), shard.name))
            joined[name] = FileTable(name, [shard.places[0] for shard in shards], options)
        else:
            joined |= {shard.name: shard for shard in shards}
    return list(joined.values())


def _refuse_folder(folder: Location, places: list[Location]) -> None:
    for place in places:
        if is_sqlite(place):
            raise InputError(f"{folder} has no CSV or Parquet tables. For its SQLite database, give {place}.")
    raise InputError(f"{folder} has no CSV or Parquet tables. Give a folder with a file or a subfolder for each.")


def is_sqlite(place: Location) -> bool:
    with reading(place):
        if not place.is_file():
            return False
        with open_binary(place, read_ahead=False) as file:
            return file.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
