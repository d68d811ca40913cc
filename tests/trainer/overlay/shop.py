"""A seeded shop whose rows come in three stages: stored, kept, and sent with a call. No row points at a later stage.

A row's stage has nothing to do with its time, so new rows fall between stored ones, and many times tie.
"""

import csv

import numpy as np

from tests.support import cut

START = np.datetime64("2024-03-01T00:00:00")
TIMED = """
nodes:
  customer: {file: customer.csv, time: joined, encode: {segment: category, age: number}, links: {referrer: customer}}
  product: {file: product.csv, features: [price], encode: {title: text, tags: tags}}
  order: {file: order.csv, id: number, time: placed, encode: auto, links: {buyer: customer}}
  line: {file: line.csv, encode: auto, links: {order: order, product: product}}
  topic:
edges:
  follows: {file: follows.csv, from: customer, to: topic, reverse: true}
  knows: {file: knows.csv, from: customer, to: customer, time: since, weight: strength, undirected: true}
  rates:
    {file: rates.csv, from: customer, to: product, src: who, dst: what, time: at, relation: how, reverse: true,
     encode: {stars: number}}
"""
UNTIMED = """
nodes:
  customer: {file: customer.csv, encode: {segment: category, age: number}, links: {referrer: customer}}
  product: {file: product.csv, features: [price]}
  topic:
edges:
  follows: {file: follows.csv, from: customer, to: topic, reverse: true}
  knows: {file: knows.csv, from: customer, to: customer, weight: strength, undirected: true}
  rates: {file: rates.csv, from: customer, to: product, src: who, dst: what, features: [stars]}
"""


class Shop:
    """`tables` has each table's rows as (stage, row)."""

    def __init__(self, seed, spec=TIMED):
        self.spec = spec
        self._random = random = np.random.default_rng(seed)
        self.tables = tables = {
            name: [] for name in ("customer", "product", "order", "line", "follows", "knows", "rates")
        }
        for index in range(16):
            stage = self._stage() * (index > 3)
            earlier = [row["id"] for own, row in tables["customer"] if own <= stage]
            row = {
                "id": f"c{index}",
                "joined": self._maybe(self._time(8)[:10], 0.9 if index > 3 else 1),
                "segment": self._maybe(self._one_of(["retail", "trade", "staff"])),
                "age": self._maybe(int(random.integers(18, 80))),
                "referrer": self._maybe(self._one_of(earlier), 0.4) if earlier else None,
            }
            tables["customer"].append((stage, row))
        for index in range(10):
            title = " ".join(random.choice(["red", "oak", "lamp", "desk"], 2))
            tags = "|".join(random.choice(["new", "sale", "eco"], 2, replace=False))
            row = {"id": 100 + index, "price": index / 4, "title": title, "tags": tags}
            tables["product"].append((self._stage() * (index > 2), row))
        for index in range(120):
            stage, (buyer,) = self._parents("customer")
            placed = self._time(20 + 2 * stage)
            paid = str(np.datetime64(placed) - random.integers(-2 * bool(stage), 9) * np.timedelta64(1, "D"))[:10]
            row = {"number": index, "placed": self._maybe(placed, 0.97), "buyer": self._maybe(buyer, 0.97)}
            tables["order"].append((stage, row | {"amount": float(random.integers(99)), "quoted": paid}))
        for _ in range(150):
            stage, (order, product) = self._parents("order", "product")
            row = {"order": self._maybe(order, 0.95) if random.random() < 0.97 else 999, "product": product}
            made = str(START - random.integers(-25 * bool(stage), 9) * np.timedelta64(1, "D"))[:10]
            tables["line"].append((stage, row | {"count": float(random.integers(30)) / 4, "made": made}))
        for _ in range(40):
            stage, (customer,) = self._parents("customer")
            tables["follows"].append((stage, {"src": customer, "dst": f"t{random.integers(3 + 3 * stage)}"}))
        for _ in range(260):
            stage, (src, dst) = self._parents("customer", "customer")
            row = {"src": src, "dst": dst, "since": self._time(6), "strength": self._one_of([0.0, 1.0, 1.0, 2.5])}
            tables["knows"].append((stage, row))
        for _ in range(600):
            stage, (who, what) = self._parents("customer", "product")
            row = {"who": who, "what": what, "at": self._time(20), "how": self._one_of(["likes"] * 5 + ["buys"])}
            tables["rates"].append((stage, row | {"stars": float(random.integers(1, 6))}))
        if spec is UNTIMED:
            del tables["order"], tables["line"]

    def rows(self, *stages):
        """The rows of these stages, one stage after the other, by table."""
        return {
            name: [row for stage in stages for own, row in rows if own == stage] for name, rows in self.tables.items()
        }

    def write(self, folder, *stages):
        """Write the rows of these stages as CSV files, and return each table's."""
        folder.mkdir(parents=True)
        for name, rows in self.rows(*stages).items():
            with open(folder / f"{name}.csv", "w", newline="") as file:
                writer = csv.DictWriter(file, self.tables[name][0][1])
                writer.writeheader()
                writer.writerows(rows)
        return {name: str(folder / f"{name}.csv") for name in self.tables}

    def parts(self, folder, *stages, count=1, **options):
        self.write(folder, *stages)
        (folder / "graph.yaml").write_text(self.spec)
        return cut(folder / "graph.yaml", folder / "parts", count, **options)

    def _stage(self):
        return int(self._random.choice(3, p=[0.6, 0.2, 0.2]))

    def _one_of(self, values):
        return values[self._random.integers(len(values))]

    def _maybe(self, value, chance=0.8):
        return value if self._random.random() < chance else None

    def _time(self, days):
        """Midnight or noon."""
        return str(START + self._random.integers(2 * days) * np.timedelta64(12, "h")).replace("T", " ")

    def _parents(self, *names):
        """A stage, and the IDs of rows of these tables from no later one."""
        stage = self._stage()
        chosen = [self._one_of([row for own, row in self.tables[name] if own <= stage]) for name in names]
        return stage, [row.get("id", row.get("number")) for row in chosen]
