"""Partitions a shop's tables from PostgreSQL, and from their CSV export. See docs/databases.md."""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks.common import GRAPHSHARD, WORK, check, print_table
from benchmarks.usage import Usage, measure
from graphshard.common.settings import parse_size
from graphshard.partition.store.manifest import read_manifest
from tests import postgres

TABLES = ("customers", "products", "orders")
# The orders are stored out of order, as after years of updates, so they have to be sorted.
SHOP = """
CREATE TABLE customers AS SELECT i AS customer_id, 'town ' || i % 500 AS town,
    '2015-01-01'::date + i % 1000 AS signup_date FROM generate_series(1, {customers}) i;
CREATE TABLE products AS SELECT i AS product_id, 'kind ' || i % 30 AS kind FROM generate_series(1, {products}) i;
CREATE TABLE orders AS SELECT i AS order_id, 1 + (random() * ({customers} - 1))::int AS customer_id,
    1 + (random() * ({products} - 1))::int AS product_id, '2020-01-01'::timestamp + i * interval '7 s' AS order_date,
    (random() * 500)::numeric(10, 2) AS amount, (ARRAY['web', 'app', 'shop'])[1 + i % 3] AS channel
    FROM generate_series(1, {orders}) i ORDER BY random();
VACUUM ANALYZE;
"""


def describe_and_cut(source: object, folder: Path, memory: str) -> tuple[Usage, Usage]:
    """One part, so that no cut is timed. A file is read in its own order, which is the least that it can cost."""
    folder.mkdir()
    graph = folder / "graph.yaml"
    describing = measure([*GRAPHSHARD, "describe", source, "--out", graph], folder)
    graph.write_text(graph.read_text().replace("sort: true", "sort: false"))
    flags = ["--parts", 1, "--memory", memory, "--out", folder / "parts", "--force"]
    return describing, measure([*GRAPHSHARD, "partition", graph, *flags], folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders", type=int, default=10_000_000)
    parser.add_argument("--memory", default="2G")
    arguments = parser.parse_args()
    if not postgres.PROGRAMS:
        sys.exit(postgres.ABSENT)
    folder = WORK / "databases"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "export").mkdir(parents=True)

    with postgres.running_server() as server:
        small = server.create("small", SHOP.format(orders=1000, customers=50, products=10))
        describe_and_cut(small, folder / "warm-up", arguments.memory)  # compiles the kernels
        orders = arguments.orders
        url = server.create("shop", SHOP.format(orders=orders, customers=orders // 20, products=orders // 100))
        server.sql("shop", "".join(f"\\copy {name} TO '{folder}/export/{name}.csv' CSV HEADER\n" for name in TABLES))
        results = {
            "PostgreSQL": describe_and_cut(url, folder / "PostgreSQL", arguments.memory),
            "CSV": describe_and_cut(folder / "export", folder / "CSV", arguments.memory),
        }
    edges = {read_manifest(folder / name / "parts").num_edges for name in results}
    assert edges == {4 * orders}, edges
    shutil.rmtree(folder)

    print_table(
        ["Source", "`describe`, s", "Its peak memory, GB", "`partition`, s", "Its peak memory, GB"],
        [
            [name, *(cell for usage in pair for cell in (f"{usage.seconds:.1f}", f"{usage.peak_bytes / 1e9:.2f}"))]
            for name, pair in results.items()
        ],
    )
    (_, database), (_, files) = results.values()
    ratio = database.seconds / files.seconds
    met = [
        check(f"PostgreSQL takes at most 1.5 times as long as its export ({ratio:.2f})", ratio <= 1.5),
        check(f"it is read within --memory {arguments.memory}", database.peak_bytes <= parse_size(arguments.memory)),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
