"""Generated shops whose labels have known causes, and `explain` with its trainer in this process."""

import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphshard.common.files import scratch_folder
from graphshard.launcher.host.programs import run_program
from graphshard.launcher.workflows import explanation
from graphshard.trainer.alone import open_alone
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.run.supervisor import Supervisor
from graphshard.trainer.run.url_store import open_store
from tests.support import cut

DAY = np.timedelta64(1, "D")
START = np.datetime64("2021-01-01T12:00:00")


def run_here(graph, cluster, program):
    supervisor = Supervisor(FolderStore(None), FolderStore(program.exchange))
    supervisor.source = open_store(program.source.location)
    with scratch_folder(None) as scratch, ExitStack() as cleanup:
        run_program(open_alone(graph.folder, scratch, supervisor, cleanup, cluster.device), program.order)
    program.on_success()


def explain_here(run, queries, **asked):
    """For each row of `queries`, a file or a dict of columns: the list of its reasons."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(queries, dict):
            pq.write_table(pa.table(queries), f"{folder}/queries.parquet")
            queries = Path(folder) / "queries.parquet"
        flag = "pairs" if "src" in pq.read_schema(queries).names else "nodes"
        out = Path(folder) / "reasons.parquet"
        explanation.explain(run, out, explanation.Asked(**{flag: queries}, **asked), {}, run_here)
        return by_prediction(pq.read_table(out))


def by_prediction(table):
    found = defaultdict(list)
    for number, reason in zip(np.cumsum(table["rank"].to_numpy() == 1), table.to_pylist(), strict=True):
        found[number].append(SimpleNamespace(**reason))
    return list(found.values())


def assert_same_reasons(first, second, tolerance=1e-4):
    """But for the order of nearly equal ones, and for those too small to be sure of."""
    for one, other in zip(first, second, strict=True):
        sums = [defaultdict(float), defaultdict(float)]
        for reasons, by_column in zip((one, other), sums, strict=True):
            for reason in reasons:
                by_column[reason.table, reason.column] += reason.contribution
        assert max(abs(sums[0][name] - sums[1][name]) for name in {*sums[0], *sums[1]}) < tolerance
        assert (one[0].table, one[0].column, one[0].row) == (other[0].table, other[0].column, other[0].row)
        assert abs(one[0].baseline - other[0].baseline) < tolerance


def write_shop(folder, tables, spec, parts=2, **options):
    folder.mkdir(parents=True)
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    (folder / "graph.yaml").write_text(spec)
    return cut(folder / "graph.yaml", folder / "parts", parts, **options)


PLANTED_SPEC = """
nodes:
  customers: {file: customers.parquet, id: customer, encode: auto}
  orders: {file: orders.parquet, encode: auto, links: {customer: customers, product: products}}
  products: {file: products.parquet, id: sku, encode: auto}
"""


def planted(seed, customers=600, products=300):
    """A customer leaves if they are in debt, or if a product in one of their orders was recalled."""
    random = np.random.default_rng(seed)
    buyer = np.repeat(np.arange(customers), 3)
    product = random.integers(products, size=len(buyer))
    is_recalled = random.random(products) < 0.1
    is_in_debt = random.random(customers) < 0.2
    recalls = np.bincount(buyer, is_recalled[product])
    tables = {
        "customers": {
            "customer": [f"c{row}" for row in range(customers)],
            "debt": random.uniform(0, 100, customers).round() + 400 * is_in_debt,
            "age": random.integers(18, 80, customers),
            "plan": random.choice(["free", "basic", "gold"], customers),
            "label": np.where(is_in_debt | (recalls > 0), "leaves", "stays"),
            "split": np.resize(["train", "train", "train", "val", "test"], customers),
        },
        "orders": {
            "id": np.arange(len(buyer)),
            "customer": [f"c{row}" for row in buyer],
            "product": [f"p{row}" for row in product],
            "amount": random.gamma(4, 10, len(buyer)).round(2),
        },
        "products": {
            "sku": [f"p{row}" for row in range(products)],
            "recalled": is_recalled,
            "weight": random.normal(5, 1, products).round(1),
        },
    }
    causes = {f"c{row}": ("customers", "debt", f"c{row}") for row in np.flatnonzero(is_in_debt & (recalls == 0))}
    for order in np.flatnonzero(is_recalled[product] & (recalls[buyer] == 1) & ~is_in_debt[buyer]):
        causes[f"c{buyer[order]}"] = ("products", "recalled", f"p{product[order]}")
    return tables, causes


TIMED_SPEC = """
val_from: 2021-07-01
test_from: 2021-09-01
nodes:
  customers:
    file: customers.parquet
    encode: {age: number, city: category, note: text, member: boolean, born: date, hobbies: tags}
  orders: {file: orders.parquet, time: placed, encode: {amount: number}, links: {customer: customers}}
edges:
  calls:
    {file: calls.parquet, from: customers, to: customers, time: at, reverse: true, label: rude,
     encode: {minutes: number, tower: category}}
"""


def timed_shop(other_future=False, customers=400):
    """Every kind of column, with categories enough for codes. With `other_future`, rows from September on differ."""
    random = np.random.default_rng(0)
    ids = np.array([f"<i>{row}" for row in range(customers)])

    def events(count):
        times = START + random.integers(330, size=count) * DAY
        drawn = random.integers(customers, size=(2, 3, count))
        return times, np.where(other_future & (times >= np.datetime64("2021-09-01")), *drawn)

    placed, (buyer, cents, _) = events(3000)
    at, (caller, called, minutes) = events(2500)
    called = np.where(np.arange(len(at)) % 2, called, (caller + 1) % customers)  # so that some pairs have a past
    tables = {
        "customers": {
            "id": ids,
            "age": pa.array(random.integers(18, 80, customers), mask=np.arange(customers) % 7 == 0),
            "city": [f"city {row % 130}" for row in range(customers)],
            "note": random.choice(["likes long letters", "never picks up the phone"], customers),
            "member": np.arange(customers) % 3 == 0,
            "born": np.datetime64("1960-01-01") + random.integers(15_000, size=customers) * DAY,
            "hobbies": random.choice(["chess|golf", "golf", "chess|judo"], customers),
        },
        "orders": {"id": np.arange(len(placed)), "customer": ids[buyer], "placed": placed, "amount": cents / 4},
        "calls": {
            "src": ids[caller],
            "dst": ids[called],
            "at": at,
            "minutes": minutes,
            "tower": [f"t{row % 140}" for row in minutes],
            "rude": minutes % 2 == 0,
        },
    }
    dates = np.array(["2021-04-01", "2021-05-01", "2021-07-01", "2021-09-01"], "M8[D]")
    tables["labels"] = {
        "id": np.tile(ids, len(dates)),
        "time": np.repeat(dates, customers),
        "label": np.tile(np.arange(customers) % 3 * 100.5, len(dates)),
        "split": np.repeat(["train", "train", "val", "test"], customers),
    }
    return tables
