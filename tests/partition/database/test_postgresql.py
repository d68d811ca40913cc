"""Reading from a real PostgreSQL server: types, names, one snapshot, failures, and passwords."""

import gzip
import re
import socket
import traceback
from datetime import UTC, date, datetime
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import graphshard as gs
from graphshard.partition import pipeline
from graphshard.partition.config.options import AllOptions
from graphshard.partition.database.address import Address
from graphshard.partition.work import Watcher
from graphshard.partition.workers.site import Site
from tests.databases import described, export, keys_of, read_table, sqlite_file, stored_arrays, times_of
from tests.support import DATA, cli, cut, needs_data, read_back
from tests.workers import on_workers

pytestmark = pytest.mark.xdist_group("postgresql")  # so that one server serves all

PASSWORD = "s3cr@t/w0rd#%zz"
SHOP = f"""
CREATE TABLE customers (id serial PRIMARY KEY, city text);
CREATE TABLE orders (id serial PRIMARY KEY, customer_id int REFERENCES customers, order_date date);
INSERT INTO customers (city) SELECT 'city ' || i % 3 FROM generate_series(1, 10) i;
INSERT INTO orders (customer_id, order_date) SELECT i % 10 + 1, '2024-01-01'::date + i FROM generate_series(1, 50) i;
CREATE TABLE salaries (id int PRIMARY KEY);
CREATE USER reader PASSWORD '{PASSWORD}';
GRANT SELECT ON customers, orders TO reader;

CREATE SEQUENCE counter;
CREATE VIEW writes AS SELECT 1 AS src, nextval('counter') AS dst;
CREATE VIEW divides AS SELECT i AS src, 1 / (i - 3) AS dst FROM generate_series(1, 5) i;
-- The connection ends after the driver has handed over its first batch.
CREATE VIEW hangs_up AS SELECT i AS src, i AS dst, repeat('x', 10000) AS filler,
    CASE i WHEN 2500 THEN pg_terminate_backend(pg_backend_pid()) END FROM generate_series(1, 3000) i;
"""
CHINOOK_KEYS = {
    *("Album.ArtistId -> Artist", "Customer.SupportRepId -> Employee", "Employee.ReportsTo -> Employee"),
    *("Invoice.CustomerId -> Customer", "InvoiceLine.InvoiceId -> Invoice", "InvoiceLine.TrackId -> Track"),
    *("PlaylistTrack.PlaylistId -> Playlist", "PlaylistTrack.TrackId -> Track", "Track.AlbumId -> Album"),
    *("Track.GenreId -> Genre", "Track.MediaTypeId -> MediaType"),
}


@pytest.fixture(scope="module")
def shop(server):
    return server.create("shop", SHOP)


@pytest.fixture(scope="module")
def chinook(server, tmp_path_factory):
    """As SQLite, on the server, and as exports of both. Each comes with its way of spelling names."""
    folder = tmp_path_factory.mktemp("chinook")
    server.sql(
        "postgres", gzip.decompress((DATA / "chinook/chinook_postgresql.sql.gz").read_bytes()).decode("utf-8-sig")
    )
    server.sql("chinook", "UPDATE track SET name = name WHERE track_id % 3 = 0")  # which moves those rows
    (folder / "copied").mkdir()
    tables = server.sql("chinook", "SELECT tablename FROM pg_tables WHERE schemaname = 'public'").split()
    server.sql("chinook", "".join(f"\\copy {name} TO '{folder}/copied/{name}.csv' CSV HEADER\n" for name in tables))
    file = DATA / "chinook/chinook.sqlite"
    return {
        "sqlite": (file, str),
        "sqlite's export": (export(file, folder / "exported"), str),
        "postgresql": (server.url("chinook"), snake_case),
        "postgresql's export": (folder / "copied", snake_case),
    }


@pytest.fixture
def deaf_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def snake_case(name):
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def edges_of(url, table):
    return {"database": url, "edges": {"edge": {"table": table}}}


@needs_data
def test_chinook_has_the_same_keys_and_parts_from_both_engines_and_their_exports(chinook, tmp_path):
    arrays = {}
    for name, (source, spelt) in chinook.items():
        graph = described(source, tmp_path / f"{name}.yaml")
        assert keys_of(graph) == set(map(spelt, CHINOOK_KEYS)), name
        assert list(graph["edges"]) == [spelt("PlaylistTrack")]
        assert times_of(graph) == {spelt("Employee"): spelt("HireDate"), spelt("Invoice"): spelt("InvoiceDate")}
        arrays[name] = stored_arrays(cut(tmp_path / f"{name}.yaml", tmp_path / name, 2, method="random"))
    assert arrays["sqlite"] and arrays["sqlite"] == arrays["sqlite's export"]
    assert arrays["postgresql"] and arrays["postgresql"] == arrays["postgresql's export"]


@pytest.mark.manual
@needs_data
@pytest.mark.timeout(900)
def test_chinook_goes_through_the_five_commands(chinook, tmp_path):
    predictions = {}
    for name in ("sqlite", "postgresql", "postgresql's export"):
        source, spelt = chinook[name]
        folder = tmp_path / name
        folder.mkdir()
        (folder / "at-risk.csv").write_text("id\n1\n2\n")
        question = ["--for", spelt("Customer"), "--from", spelt("Invoice"), "--label", "count(*) = 0"]
        cli("describe", [source], "--out graph.yaml", cwd=folder)
        cli("labels graph.yaml", question, "--within 90d --active 365d --out labels.parquet", cwd=folder)
        hosts = 2 if name == "postgresql" else 1
        cli(f"partition graph.yaml --parts 2 --out parts --local-hosts {hosts}", cwd=folder)
        cli("train parts --labels labels.parquet --out run --epochs 2", cwd=folder)
        if name != "postgresql's export":
            cli("explain run --nodes at-risk.csv --out reasons.parquet --html reasons.html", cwd=folder)
            reasons = pq.read_table(folder / "reasons.parquet").to_pydict()
            assert set(reasons["id"]) == {1, 2}
            assert any(spelt("Invoice") in table for table in reasons["table"])
        if name != "sqlite":
            cli("predict run --out forecast.parquet", cwd=folder)
            predictions[name] = pq.read_table(folder / "forecast.parquet").to_pydict()
    assert len(set(predictions["postgresql"]["probability"])) > 1
    assert predictions["postgresql"] == predictions["postgresql's export"]


def test_both_engines_give_the_same_parts(server, tmp_path):
    """SQLite holds these dates as text and these prices as floats and integers, and a collation has its own order."""
    script = """
    CREATE TABLE shops (code varchar(9) {collation} PRIMARY KEY, rent numeric(8, 3));
    CREATE TABLE sales (price numeric, code varchar(9) REFERENCES shops, sale_date timestamp, share real);
    INSERT INTO shops VALUES ('b', 1.234), ('B', 2.5), ('a', 3), ('é', NULL);
    INSERT INTO sales VALUES (10.5, 'b', '2024-01-02 10:00:00', 0.1), (9, 'B', '2024-01-01 09:00:00', 0.3),
        (9, 'a', '2024-01-01 08:00:00.5', 0.7), (NULL, 'é', '2024-01-05 00:00:00', NULL),
        (9.5, NULL, '2024-01-04 12:00:00', 1);
    """
    sources = [server.create("engines", script.format(collation='COLLATE "und-x-icu"'))]
    sources.append(sqlite_file(tmp_path / "shop.db", script.format(collation="")))
    first, second = (stored_arrays(cut(described(each), tmp_path / str(at))) for at, each in enumerate(sources))
    assert any("features" in name for name in first)
    assert first == second


def test_every_type_comes_out_right(server, tmp_path):
    cases = {
        "numeric(10, 3)": ("1.234", 1.234),
        "numeric(30, 0)": ("123456789012345678901234567890", "123456789012345678901234567890"),
        "numeric": ("42", 42),
        "money": ("1234.5", 1234.5),
        "real": ("0.1", 0.1),
        "smallint": ("-7", -7),
        "positive": ("5", 5),
        "boolean": ("yes", True),
        "uuid": ("123E4567-E89B-12D3-A456-426614174000", "123e4567-e89b-12d3-a456-426614174000"),
        "mood": ("glad", "glad"),
        "jsonb": ('{"a": [1]}', '{"a": [1]}'),
        "text[]": ('{a,"b c"}', '{a,"b c"}'),
        "float8[]": ("{0.5,1}", "{0.5,1}"),
        "char(5)": ("é", "é"),
        "date": ("2024-02-29", date(2024, 2, 29)),
        "timestamp(3)": ("2024-01-31 18:30:05.25", datetime(2024, 1, 31, 18, 30, 5, 250000)),
        "timestamp": ("infinity", None),
        "timestamptz": ("2024-01-31 18:30+05:30", datetime(2024, 1, 31, 13, tzinfo=UTC)),
        "interval": ("36 hours", "36:00:00"),
        "point": ("(1,2)", "(1,2)"),
    }
    columns = ", ".join(f'"{kind}" {kind}' for kind in cases)
    values = ", ".join(f"'{written}'" for written, _ in cases.values())
    script = f"""
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE DOMAIN positive AS int CHECK (VALUE > 0);
    CREATE TABLE kinds ({columns}, picture bytea);
    INSERT INTO kinds VALUES ({values}, '\\xff00'), (NULL {", NULL" * len(cases)});
    ALTER DATABASE kinds SET timezone = 'Asia/Tokyo';
    """
    rows = read_table(server.create("kinds", script), "kinds", tmp_path).to_pylist()
    assert rows == [{kind: read for kind, (_, read) in cases.items()}, dict.fromkeys(cases)]


def test_schemas_letter_case_partitions_and_hostile_names(server, tmp_path):
    script = """
    CREATE SCHEMA "Sales";
    CREATE TABLE "a""; drop" ("x""; drop table people; --" int PRIMARY KEY);
    CREATE TABLE people (id int PRIMARY KEY);
    CREATE TABLE "People" (id int PRIMARY KEY, twin int REFERENCES people);
    CREATE TABLE "Sales".people (id int PRIMARY KEY, "$1 %s ?" int REFERENCES "a""; drop", at timestamptz)
        PARTITION BY RANGE (id);
    CREATE TABLE "Sales".low PARTITION OF "Sales".people FOR VALUES FROM (0) TO (10);
    CREATE TABLE "Sales".high PARTITION OF "Sales".people DEFAULT;
    CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM people;
    INSERT INTO "a""; drop" VALUES (4), (5);
    INSERT INTO people VALUES (1);
    INSERT INTO "People" VALUES (2, 1), (3, 1);
    INSERT INTO "Sales".people VALUES (20, 4, '2024-01-02 10:00Z'), (6, 5, '2024-01-01 10:00Z');
    """
    url = server.create("names", script)
    transactions = server.sql("names", "SELECT txid_current_snapshot()")
    graph = described(url, tmp_path / "graph.yaml")
    assert set(graph["nodes"]) == {'a"; drop', "people", "People", "Sales.people"}
    assert keys_of(graph) == {"People.twin -> people", 'Sales.people.$1 %s ? -> a"; drop'}
    edges = read_back(cut(tmp_path / "graph.yaml", tmp_path / "parts")).edges
    assert {(edge.src, edge.dst) for edge in edges if not edge.type.startswith("rev_")} == {
        (2, 1),
        (3, 1),
        (20, 4),
        (6, 5),
    }

    for name, rows in {"public.people": 1, '"public"."People"': 2, "sales.PEOPLE": 2, "Totals": 1}.items():
        assert len(read_table(url, name, tmp_path)) == rows
    with pytest.raises(gs.InputError, match=r'"public"."People" and "public"."people", and each could be'):
        read_table(url, "PEOPLE", tmp_path)
    assert server.sql("names", "SELECT txid_current_snapshot()") == transactions


class Interfering(Watcher):
    """Calls `act` as the stage named `at` begins."""

    def __init__(self, at=None, act=None):
        self.at = at
        self.act = act

    def stage(self, name, total):
        if name == self.at:
            self.act()


def test_tables_are_read_once_from_one_snapshot_on_any_hosts_and_after_a_failure(server, shop, tmp_path):
    graph = described(shop, tmp_path / "graph.yaml") and tmp_path / "graph.yaml"

    def order_as_a_new_customer():
        new = "WITH new AS (INSERT INTO customers (city) VALUES ('x') RETURNING id)"
        server.sql("shop", f"{new} INSERT INTO orders (customer_id, order_date) SELECT id, '2024-03-01' FROM new")

    def fail():
        raise ConnectionError

    def cut_on(hosts, watcher=None):
        """The numbers of customers and orders, the fingerprint, and how often the server was asked for the orders."""
        logged = server.log.stat().st_size
        options = AllOptions(parts=2, method="random", force=True)
        outcomes = on_workers(
            hosts, lambda group: pipeline.partition(graph, tmp_path / "parts", options, watcher, Site(group))
        )
        reads = re.findall(
            r'COPY \(SELECT .*"order_date".* FROM "public"."orders"', server.log.read_bytes()[logged:].decode()
        )
        manifest = outcomes[0].manifest
        return [kind.count for kind in manifest.node_types], manifest.fingerprint, len(reads)

    alone = cut_on(1, Interfering("Copying orders", order_as_a_new_customer))
    assert (alone[0], alone[2]) == ([10, 50], 1)
    counts, fingerprint, reads = cut_on(3)
    assert (counts, reads) == ([11, 51], 1)

    with pytest.raises(ConnectionError):
        cut_on(2, Interfering("Reading edges", fail))
    assert cut_on(2) == (counts, fingerprint, 0)

    with pytest.raises(ConnectionError):
        cut_on(1, Interfering("Reading edges", fail))
    order_as_a_new_customer()
    assert cut_on(1)[0] == [12, 52]


def test_failures_get_a_clear_message_and_nothing_is_written(server, shop, deaf_port, tmp_path):
    transactions = server.sql("shop", "SELECT txid_current_snapshot()")
    reader = server.url("shop", f"reader:{PASSWORD}")
    for graph, message in [
        (edges_of(server.url("shop", "reader:wr0ng"), "orders"), "password authentication failed.*PGPASSWORD"),
        (edges_of(server.url("absent"), "orders"), 'Cannot open .*database "absent" does not exist'),
        (edges_of(f"postgresql://127.0.0.1:{deaf_port}/shop", "orders"), "Cannot open .*Connection refused"),
        (edges_of(shop, "order"), "has no table 'order'. Did you mean 'orders'?"),
        (edges_of(reader, "salaries"), "Cannot read table salaries of .*permission denied"),
        (edges_of(shop, "divides"), "Cannot read table divides of .*division by zero"),
        (edges_of(shop, "writes"), "Cannot read table writes of .*read-only transaction"),
        (edges_of(shop, "hangs_up"), "Cannot read table hangs_up of .*The connection was lost"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            cut(graph, tmp_path / "parts")
    assert not list(tmp_path.iterdir())
    assert server.sql("shop", "SELECT txid_current_snapshot()") == transactions
    assert server.sql("shop", "SELECT is_called FROM counter") == "f"


def test_a_password_reaches_no_file_or_message(server, shop, tmp_path, monkeypatch):
    url = server.url("shop", f"reader:{PASSWORD}")
    said = []
    graph = described(url, tmp_path / "graph.yaml", said)
    assert graph["database"] == server.url("shop", "reader")
    assert "Left out salaries: this user may not read it." in said
    with pytest.raises(gs.InputError, match=r"no password supplied.*PGPASSWORD"):
        cut(tmp_path / "graph.yaml", tmp_path / "parts")

    with pytest.raises(ZeroDivisionError):  # which leaves its stages behind
        pipeline.partition(
            {**graph, "database": url},
            tmp_path / "failed",
            AllOptions(parts=1),
            Interfering("Reading edges", lambda: 1 / 0),
        )
    cut({**graph, "database": url}, tmp_path / "by url", remarks=said)
    monkeypatch.setenv("SHOP_SECRET", PASSWORD)
    cut({**graph, "database": server.url("shop", "reader:${SHOP_SECRET}")}, tmp_path / "by variable", remarks=said)
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    cut(tmp_path / "graph.yaml", tmp_path / "parts", remarks=said)
    assert list(tmp_path.glob(".failed*/**/stage.json"))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"w0rd" in path.read_bytes()]

    (tmp_path / "bad.yaml").write_text(f"database: {url}: x\n")
    mistakes = [url, tmp_path / "bad.yaml", {"edges": {"edge": {"file": url}}}, {**graph, "database": [url]}]
    mistakes += [edges_of(url + ending, "orders") for ending in ("x", "?nonsense", "?sslmode=never")]
    mistakes.append(edges_of(f"host=127.0.0.1 password={PASSWORD}", "orders"))
    for mistake in mistakes:
        with pytest.raises(gs.InputError) as caught:
            cut(mistake, tmp_path / "mistaken")
        said += traceback.format_exception(caught.value)
    assert not re.search("s3cr|w0rd", "".join(said))


@pytest.mark.parametrize(
    ("given", "shown", "for_the_driver"),
    [
        ("postgres://h:5432/db?user=me@x", "postgres://h:5432/db?user=me@x", "postgresql://h:5432/db?user=me@x"),
        ("postgresql+psycopg://u:a@b@h/db", "postgresql+psycopg://u@h/db", "postgresql://u:a%40b@h/db"),
        ("postgresql://u:a%40b@h/db?x=c@d", "postgresql://u@h/db?x=c@d", "postgresql://u:a%40b@h/db?x=c@d"),
        ("postgresql://h/db?password=p&a=1", "postgresql://h/db?a=1", "postgresql://h/db?password=p&a=1"),
        ("postgresql://[::1]:5432/db", "postgresql://[::1]:5432/db", "postgresql://[::1]:5432/db"),
    ],
)
def test_a_url_is_shown_without_its_password(given, shown, for_the_driver):
    address = Address.parse(given, Path())
    assert (address.driver, str(address), address.url) == ("postgresql", shown, for_the_driver)
