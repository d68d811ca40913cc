"""Opens the tables that graph.yaml names: files where they lie, and a database's tables from copies of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.config.spec import EdgeSpec, GraphSpec, NodeSpec
from graphshard.partition.database.address import Address
from graphshard.partition.database.connection import Database, Definition, Relation
from graphshard.partition.database.copies import CopiedFile, spread
from graphshard.partition.database.reading import connect, copy_relation, readable_definition
from graphshard.partition.database.sorting import in_order
from graphshard.partition.tables.dialect import matching_columns
from graphshard.partition.tables.storage.location import reading
from graphshard.partition.tables.table import Table
from graphshard.partition.tables.table_file import KEY_JOINER
from graphshard.partition.values.cells import TEXT
from graphshard.partition.work import Watcher, Work
from graphshard.partition.workers.group import Group

Entry = NodeSpec | EdgeSpec
_MOST_RUN_BYTES = 256 << 20
_RUNS_IN_MEMORY = 8


@dataclass(frozen=True)
class GraphTables:
    base: Path  # the folder that the entries' paths start from
    group: Group = field(default_factory=Group)
    copies: dict[str, CopiedFile] = field(default_factory=dict)  # by `_copy_name`

    def open(self, entry: Entry, keys: list[str]) -> list[Table]:
        """The entry's table, or one for each split, or none. Each must have the columns `keys`. An exchange."""
        sources: list[Any] = []
        if entry.table is not None or (entry.sort and _copy_name(entry) in self.copies):
            sources = [self.copies[_copy_name(entry)]]
        elif isinstance(entry.file, dict):
            sources = list(entry.file.values())
        elif entry.file is not None:
            sources = [entry.file]
        return [Table(self.base, source, keys, entry.columns, entry, self.group) for source in sources]


def copy_tables(graph: GraphSpec, base: Path, entries: Sequence[Entry], folder: Path, memory: int) -> GraphTables:
    """The tables of some of the graph's `entries`, in no fixed order. Those of its database are copied to `folder`."""
    in_database = [entry for entry in entries if entry.table is not None]
    with Snapshot(graph, base, Work(folder, memory), in_database) as snapshot:
        return GraphTables(base, copies=snapshot.unsorted_copies(folder))


class Snapshot:
    """The tables of a graph that are read from copies: its database's, as of one moment, and files to be sorted.

    Only the first worker connects to the database. Use it as a context, which ends the connection.
    """

    def __init__(self, graph: GraphSpec, base: Path, work: Work, entries: Sequence[Entry] | None = None) -> None:
        """`entries` are by default all that need a copy."""
        if entries is None:
            entries = [entry for entry in graph.entries().values() if entry.table is not None or entry.sort]
        self.entries = entries
        self._graph = graph
        self._base = base
        self._work = work
        self._database: Database | None = None
        self._relations: dict[str, Relation] = {}  # by the name that the user gave
        self._definitions: dict[Relation, Definition] = {}

    def __enter__(self) -> "Snapshot":
        names = [entry.table for entry in self.entries if entry.table is not None]
        if not names or self._work.group.rank:
            return self
        assert self._graph.database
        database = connect(Address.parse(self._graph.database.get_secret_value(), self._base, self._graph.driver))
        try:
            self._relations = {name: database.find(name) for name in names}
            self._definitions = {each: readable_definition(database, each) for each in self._relations.values()}
        except BaseException:
            database.close()
            raise
        self._database = database
        return self

    def __exit__(self, *exception: object) -> None:
        if self._database:
            self._database.close()

    def version(self, of_files: list[Any] | None) -> list[Any] | None:
        """JSON that changes whenever the database does, or `of_files`. None if nothing can tell."""
        if self._database is None or of_files is None:
            return of_files
        own = self._database.version()
        return own and [of_files, str(self._database.address), own]

    def outline(self) -> GraphTables:
        """The files as they are, and the database's tables with no rows. That is enough to check the columns' names."""
        empty = {}
        for entry in self.entries:
            if self._database and entry.table is not None:
                relation = self._relations[entry.table]
                names = list(self._definitions[relation].columns)
                empty[_copy_name(entry)] = CopiedFile(self._database.title(relation), names)
        group = self._work.group
        return GraphTables(self._base, group, group.broadcast(empty))

    def sorted_tables(self) -> GraphTables:
        """The tables in their fixed order, from this run or from the finished stage of an earlier one. An exchange."""
        copies = self._work.stages.run("copies", self._make_copies)
        self.__exit__()
        return GraphTables(self._base, self._work.group, copies)

    def unsorted_copies(self, folder: Path) -> dict[str, CopiedFile]:
        """Copy each table to `folder`, once however many entries name it. The connection ends as soon as it can."""
        by_relation = {relation: self._copy_relation(relation, folder) for relation in self._definitions}
        self.__exit__()
        copies = {}
        for entry in self.entries:
            if entry.table is None:
                copies[_copy_name(entry)] = _copy_file(entry, self._base, folder, self._work.watcher)
            else:
                copies[_copy_name(entry)] = by_relation[self._relations[entry.table]]
        return copies

    def _make_copies(self, folder: Path) -> dict[str, CopiedFile]:
        group = self._work.group
        copies = group.broadcast(self._sorted_copies(folder) if group.rank == 0 else None)
        pa.default_memory_pool().release_unused()
        return {name: spread(copy, folder, group) for name, copy in copies.items()}

    def _sorted_copies(self, folder: Path) -> dict[str, CopiedFile]:
        work = self._work
        unsorted = self.unsorted_copies(folder)
        work.watcher.stage("Sorting rows", sum(copy.rows for copy in unsorted.values()))
        run_bytes = min(work.spare // _RUNS_IN_MEMORY, _MOST_RUN_BYTES)
        copies = {}
        for name, entry in {_copy_name(entry): entry for entry in self.entries}.items():
            copy = unsorted.pop(name)
            copies[name] = in_order(copy, _order_of(entry, copy.names), folder, run_bytes)
            if copy not in [*unsorted.values(), *copies.values()]:
                copy.location.unlink()
            work.advance(copy.rows)
        return copies

    def _copy_relation(self, relation: Relation, folder: Path) -> CopiedFile:
        assert self._database
        types = self._definitions[relation].columns
        names = list(types)
        entries = [entry for entry in self.entries if self._relations.get(entry.table or "") == relation]
        named = [name for entry in entries for name in ["id", *_key_columns(entry), *entry.encoded_columns]]
        parts = chain(named, *(name.split(KEY_JOINER) for name in named))
        keys = {names[index] for part in parts for index in matching_columns(names, part)}
        return copy_relation(self._database, relation, types, keys, folder, self._work.watcher)


def _copy_name(entry: Entry) -> str:
    """The same for entries that have the same rows in the same order."""
    return repr((entry.table, entry.file, entry.id_columns))


def _key_columns(entry: Entry) -> list[str]:
    if isinstance(entry, EdgeSpec):
        return [entry.src or "src", entry.dst or "dst"]
    return [*entry.id_columns, *entry.links] or ["id"]


def _order_of(entry: Entry, names: list[str]) -> list[int]:
    """The columns that rows are sorted by: their ID, and without one all columns from the left."""
    find = partial(matching_columns, names)
    if entry.id_columns:
        return [index for name in entry.id_columns for index in find(name)]
    return [*find("id"), *range(len(names))]


def _copy_file(entry: Entry, base: Path, folder: Path, watcher: Watcher) -> CopiedFile:
    """All columns of the entry's one file, and the number of each row there."""
    assert isinstance(entry.file, str)
    table = Table(base, entry.file, _key_columns(entry), entry.columns, entry)
    if len(table.files) != 1:
        raise InputError(f"`sort` takes a table of one file, and {table.name} has {len(table.files)}. Drop `sort`.")
    (file,) = table.files
    watcher.stage(f"Copying {file.path}", file.rows)

    def pieces() -> Iterator[pa.Table]:
        with reading(file.path):
            for rows, columns in file.read(list(range(len(file.names))), range(len(file.segments))):
                watcher.advance(len(rows))
                yield pa.table([*columns, rows], [str(index) for index in range(len(columns) + 1)])

    rest = pieces()
    first = next(rest, None)
    types = [TEXT] * len(file.names) if first is None else first.schema.types
    empty = CopiedFile(str(file.path), file.names, types, separator=file.separator)
    copy = empty.holding(chain([] if first is None else [first], rest), folder)
    copy.notes = table.remarks()
    return copy
