"""Small databases for tests, and what is read from them."""

import csv
import sqlite3
import warnings
from contextlib import closing

import pyarrow as pa

import graphshard as gs
from graphshard.partition.config.spec import GraphSpec
from graphshard.partition.database.graph_tables import copy_tables


def sqlite_file(path, script, **rows):
    """Run `script`, and then insert each table's `rows`."""
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(f"PRAGMA synchronous = OFF; {script}")
        for name, values in rows.items():
            values = list(values)
            connection.executemany(f'INSERT INTO "{name}" VALUES ({", ".join("?" * len(values[0]))})', values)
    return path


def export(database, folder, order=list):
    """Each table of a SQLite file as a CSV file, with its rows in `order`."""
    folder.mkdir()
    with closing(sqlite3.connect(database)) as connection:
        for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            cursor = connection.execute(f'SELECT * FROM "{name}"')
            with open(folder / f"{name}.csv", "w", newline="") as file:
                csv.writer(file).writerows([[column[0] for column in cursor.description], *order(cursor.fetchall())])
    return folder


def read_table(database, table, scratch, **settings):
    """A table's columns as `partition` gets them."""
    graph = GraphSpec(database=database, edges={"rows": {"table": table}}, **settings)
    entry = graph.edges["rows"]
    (opened,) = copy_tables(graph, scratch, [entry], scratch, 1 << 30).open(entry, [])
    return pa.concat_tables(pa.table(chunk.columns) for chunk in opened.chunks(opened.names))


def described(source, out=None, remarks=None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph = gs.describe(source, out=out, **options)
    if remarks is not None:
        remarks += [str(warning.message) for warning in caught]
    return graph


def keys_of(graph):
    """Each foreign key of a graph.yaml's content, as `table.column -> target`."""
    nodes = graph["nodes"].items()
    keys = {f"{name}.{column} -> {to}" for name, entry in nodes for column, to in entry.get("links", {}).items()}
    for name, entry in graph.get("edges", {}).items():
        keys |= {f"{name}.{entry['src']} -> {entry['from']}", f"{name}.{entry['dst']} -> {entry['to']}"}
    return keys


def times_of(graph):
    entries = {**graph["nodes"], **graph.get("edges", {})}
    return {name: entry["time"] for name, entry in entries.items() if entry.get("time", "none") != "none"}


def stored_arrays(parts):
    """The bytes of every array of the parts, by its file."""
    return {str(path.relative_to(parts)): path.read_bytes() for path in sorted(parts.glob("part*/*"))}
