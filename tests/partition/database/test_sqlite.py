"""SQLite's tables come out as they were stored, in an order that depends on their values alone."""

import random
import sqlite3
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

import graphshard as gs
from graphshard.partition import pipeline
from graphshard.partition.config.options import AllOptions
from graphshard.partition.database import copies
from graphshard.partition.database.sorting import in_order
from graphshard.partition.work import Watcher
from tests.databases import described, export, keys_of, read_table, sqlite_file, stored_arrays
from tests.support import cut, read_back
from tests.workers import on_workers

SHOP = """
CREATE TABLE customers (id TEXT PRIMARY KEY, city TEXT, joined DATETIME, photo BLOB);
CREATE TABLE orders (order_id INT PRIMARY KEY, customer_id TEXT REFERENCES customers, order_date, total NUMERIC);
CREATE TABLE lines (order_id INT REFERENCES orders, price REAL, note TEXT);
"""


def shop(path, order=list):
    draw = random.Random(0)
    names = ["ann", "Bob", "émile", "Zoe", "10", "9", "NA", "a b"]
    customers = [(name, draw.choice(["Oslo", "Rome", None]), f"2023-0{i + 1}-05", None) for i, name in enumerate(names)]
    orders = [(i * 7, draw.choice(names), f"2024-01-{i % 28 + 1:02} 10:30:00", i / 4) for i in range(60)]
    lines = [(draw.randrange(60) * 7, draw.choice([9.5, 10.5, 0.1, None]), draw.choice("xyz")) for _ in range(200)]
    return sqlite_file(path, SHOP, customers=order(customers), orders=order(orders), lines=order(lines))


def shuffled(rows):
    return random.Random(1).sample(rows, len(rows))


def test_the_same_rows_give_the_same_parts_in_any_order_and_from_an_export(tmp_path):
    first = shop(tmp_path / "first.db")
    sources = [first, shop(tmp_path / "second.db", shuffled), export(first, tmp_path / "export", shuffled)]
    parts = [cut(described(source), tmp_path / f"parts-{index}", 2) for index, source in enumerate(sources)]
    assert stored_arrays(parts[0])
    assert stored_arrays(parts[0]) == stored_arrays(parts[1]) == stored_arrays(parts[2])
    customers = [node.id for node in read_back(parts[0]).nodes if node.type == "customers"]
    assert customers == ["10", "9", "Bob", "Zoe", "a b", "ann", "émile", "NA"]


def test_a_sorted_files_mistakes_are_named_by_their_line(tmp_path):
    (tmp_path / "nodes.csv").write_text("id,parent,x\n3,1,5\n1,,oops\n2,1,7\n")
    entry = {"file": str(tmp_path / "nodes.csv"), "sort": True, "links": {"parent": "node"}}
    with pytest.raises(gs.InputError, match=r"nodes\.csv, line 3: column 'x' has 'oops'"):
        cut({"nodes": {"node": {**entry, "features": ["x"]}}}, tmp_path / "parts")
    with pytest.raises(gs.InputError, match=r"x\.npy follow the file's own order"):
        cut({"nodes": {"node": {**entry, "features": "x.npy"}}}, tmp_path / "parts")


@pytest.mark.parametrize("run_bytes", [300, 2000, 10**6])
def test_sorting_beyond_memory_equals_pythons(tmp_path, monkeypatch, run_bytes):
    monkeypatch.setattr(copies, "SEGMENT_BYTES", 250)
    draw = random.Random(run_bytes)
    rows = [(draw.choice([None, *range(5)]), str(draw.randrange(-9, 30) / 2), draw.choice("aBé")) for _ in range(150)]
    table = pa.table(list(zip(*rows, strict=True)), ["0", "1", "2"])
    empty = copies.CopiedFile("rows", ["a", "b", "c"], [pa.int64(), pa.large_string(), pa.large_string()])
    copy = empty.holding([table.cast(empty.schema)], tmp_path)

    result = in_order(copy, [0, 1, 2], tmp_path, run_bytes)
    found = [tuple(row.values()) for piece in result.tables() for row in piece.to_pylist()]
    assert found == sorted(rows, key=lambda row: (row[0] is None, row[0], float(row[1]), row[2].encode()))
    assert in_order(result, [0, 1, 2], tmp_path, run_bytes) is result


def test_a_column_takes_the_type_that_all_of_its_cells_need(tmp_path):
    """The odd cells come long after the rows from which the driver would guess."""
    script = (
        "CREATE TABLE t (late, widens INT, mixed INT, gaps INT, whole REAL, padded TEXT, picture BLOB, broken TEXT)"
    )
    rows = [(None, 1, 1, 2**62, 2.0, "7", b"\x89PNG", "fine")] * 3000
    rows.append(("here", 0.1 + 0.2, "n/a", "", None, "007", None, None))
    database = sqlite_file(tmp_path / "t.db", script, t=rows)
    sqlite_file(database, "UPDATE t SET broken = CAST(x'636166e9' AS TEXT) WHERE late = 'here'")

    table = read_table(database, "t", tmp_path)
    assert table.take([0, 3000]).to_pydict() == {
        "late": [None, "here"],
        "widens": [1.0, 0.1 + 0.2],
        "mixed": ["1", "n/a"],
        "gaps": [2**62, None],
        "whole": [2, None],
        "padded": ["7", "007"],
        "broken": ["fine", "caf\\xe9"],
    }
    assert table["whole"].type == pa.int64()


def test_dates_may_be_text_unix_times_and_julian_days(tmp_path):
    script = "CREATE TABLE t (mixed DATETIME, created_at REAL, date_key REAL, unix DATETIME)"
    moments = ["2024-01-31 12:00:00.000", 1706702400, 1706702400000, 2460341.0]
    database = sqlite_file(tmp_path / "t.db", script, t=[(each, 2460341.0, 2460341.5, 1706702400) for each in moments])
    found = {name: set(cells) for name, cells in read_table(database, "t", tmp_path).to_pydict().items()}
    assert found == {"mixed": {moments[0]}, "created_at": {moments[0]}, "date_key": {2460341.5}, "unix": {1706702400}}

    sqlite_file(database, "CREATE TABLE votes (candidate)", votes=[(1706702400,), ("none of them",)])
    assert read_table(database, "votes", tmp_path)["candidate"].to_pylist() == ["1706702400", "none of them"]


def test_composite_keys_and_keys_of_bytes_give_their_edges(tmp_path):
    script = """
    CREATE TABLE vendors (id BLOB PRIMARY KEY);
    CREATE TABLE offers (part TEXT, vendor BLOB REFERENCES vendors, price, PRIMARY KEY (part, vendor));
    CREATE TABLE sales (seller BLOB, item TEXT, FOREIGN KEY (seller, item) REFERENCES OFFERS (VENDOR, PART));
    """
    one, two = bytes(range(16)), bytes(16)
    offers = [("a|b", one, 1), ("a|b", two, 2), ("c", one, 3)]
    sales = [(one, "c"), (two, "a|b"), (None, "c")]
    graph = described(sqlite_file(tmp_path / "t.db", script, vendors=[(one,), (two,)], offers=offers, sales=sales))
    assert keys_of(graph) == {"offers.vendor -> vendors", "sales.item|seller -> offers"}
    edges = read_back(cut(graph, tmp_path / "parts")).edges
    assert [(edge.src, edge.dst) for edge in edges if edge.type == "sales_item|seller"] == [
        (0, "a\\|b|00000000-0000-0000-0000-000000000000"),
        (1, "c|00010203-0405-0607-0809-0a0b0c0d0e0f"),
    ]


class Writer(Watcher):
    """Commits a new customer and her order once the customers have been copied."""

    def __init__(self, connection):
        self.connection = connection

    def stage(self, name, total):
        if name == "Copying lines":
            with self.connection:
                self.connection.execute("INSERT INTO customers VALUES ('new', 'Oslo', '2024-02-01', NULL)")
                self.connection.execute("INSERT INTO orders VALUES (1, 'new', '2024-02-02', 5)")


def test_all_tables_are_of_one_moment(tmp_path):
    graph = described(shop(tmp_path / "shop.db"))
    with closing(sqlite3.connect(graph["database"])) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        outcome = pipeline.partition(graph, tmp_path / "parts", AllOptions(parts=1), Writer(connection))
        assert connection.execute("SELECT count(*) FROM orders").fetchone() == (61,)
        later = pipeline.partition(graph, tmp_path / "later", AllOptions(parts=1))
    assert [kind.count for kind in outcome.manifest.node_types] == [8, 200, 60]
    assert [kind.count for kind in later.manifest.node_types] == [9, 200, 61]


def test_a_host_that_cannot_see_the_copy_is_sent_it(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "CHUNK_BYTES", 100)
    rows = pa.table({"0": np.arange(500) ** 3})
    copy = copies.CopiedFile("rows", ["x"], [pa.int64()]).holding([rows], tmp_path)

    def receive(group):
        folder = tmp_path / str(group.rank)
        folder.mkdir()
        seen = copies.replace(copy, location=tmp_path / "other disk" / "copy") if group.rank == 2 else copy
        own = copies.spread(seen, folder, group)
        return own.location.parent, pa.concat_tables(own.tables())

    assert on_workers(3, receive) == [(tmp_path, rows), (tmp_path, rows), (tmp_path / "2", rows)]


def test_mistakes_are_named_and_nothing_is_written(tmp_path):
    folder = tmp_path / "a ?#% folder"
    folder.mkdir()
    database = shop(folder / "shop.db")
    sqlite_file(database, "CREATE TABLE gone (src, dst); CREATE VIEW broken AS SELECT * FROM gone; DROP TABLE gone")
    before = database.read_bytes()
    (folder / "cut.db").write_bytes(before[:5000])

    def graph(table, file=database):
        return {"database": file, "edges": {"edge": {"table": table, "src": "order_id", "dst": "order_id"}}}

    for source, message in [
        (graph("order"), "shop.db has no table 'order'. Did you mean 'orders'?"),
        (graph("orders; DROP TABLE orders"), "has no table 'orders; DROP TABLE orders'"),
        (graph("customers"), "table customers of .*shop.db has no column 'order_id'"),
        (graph("broken"), "Cannot read table broken of .*no such table: main.gone"),
        (graph("orders", folder / "absent.db"), "There is no database at .*absent.db"),
        (graph("orders", folder / "cut.db"), "Cannot (open|read) .*cut.db: .*malformed"),
        (graph("orders", None), "edges.edge names a `table`, so give `database`"),
        (database, "shop.db is a SQLite database. Run `graphshard describe`"),
        ({"edges": {"edge": {"file": database}}}, "shop.db is a SQLite database. Run `graphshard describe`"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            cut(source, tmp_path / "parts")
    assert len(read_back(cut(graph("ORDERS"), tmp_path / "parts")).edges) == 60
    assert database.read_bytes() == before
    assert sorted(path.name for path in folder.iterdir()) == ["cut.db", "shop.db"]


def test_another_driver_is_named_and_gives_the_same_parts(tmp_path):
    duckdb = pytest.importorskip("duckdb")
    script = """
    CREATE TABLE "the ""big"" shops" (code INT PRIMARY KEY, rent DECIMAL(6, 2));
    CREATE TABLE sales (id INT PRIMARY KEY, place INT REFERENCES "the ""big"" shops" (code), day DATE);
    INSERT INTO "the ""big"" shops" VALUES (5, 0.1), (3, 2.5);
    INSERT INTO sales VALUES (2, 5, '2024-01-02'), (1, 3, '2024-01-01'), (3, 3, '2024-01-03');
    """
    with duckdb.connect(tmp_path / "shop.duckdb") as connection:
        connection.execute(script)
    graph = described(tmp_path / "shop.duckdb", driver="duckdb")
    assert keys_of(graph) == {'sales.place -> the "big" shops'}
    reference = described(sqlite_file(tmp_path / "shop.db", script))
    assert stored_arrays(cut(graph, tmp_path / "parts")) == stored_arrays(cut(reference, tmp_path / "reference"))
    with pytest.raises(gs.InputError, match=r"Cannot open nosuch://me@host/db: .*pip install adbc-driver-nosuch"):
        described("nosuch://me:hunter2@host/db")
