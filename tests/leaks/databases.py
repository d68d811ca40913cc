"""Generated shop databases whose past and future come from separate seeds, so that one can change alone."""

import csv
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import yaml

START = datetime(2023, 1, 1)
VAL_DAY = 60
TEST_DAY = 80
END_DAY = 100
DAY = 86_400
LAST_SECOND = 1 - 1 / DAY
WORDS = ["red", "green", "blue", "large", "small", "wooden", "steel", "cheap", "rare", "old", "new", "soft"]
COLUMN_KINDS = ["amount", "flag", "born", "city", "tags", "note"]


def day(number):
    return (START + timedelta(days=number)).date().isoformat()


@dataclass
class Row:
    cells: dict
    days: float  # when it came to exist, whatever its own cells say
    is_future: bool


class Period:
    """Draws the rows of the past, or those of the test period, which has values that the past never had."""

    def __init__(self, seed, is_future, date_only):
        self.random = np.random.default_rng([seed, is_future])
        self.is_future = is_future
        self.date_only = date_only
        self.prefix = f"f{seed}x" if is_future else "p"
        self.first_day = TEST_DAY if is_future else 0
        self.last_day = END_DAY - seed % 5 if is_future else TEST_DAY

    def count(self, in_past):
        return int(self.random.integers(in_past // 8, in_past // 2)) if self.is_future else in_past

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def columns(self):
        """A cell of every kind that can be encoded."""
        random = self.random
        surprise = self.is_future and random.random() < 0.5
        cities = [f"{self.prefix}-town", "Aa"] if surprise else [f"city{random.zipf(1.3) % 45}"]
        cells = {
            "amount": f"{random.normal(5000 if surprise else 50, 10):.2f}",
            "flag": self.pick(["yes", "no"]),
            "born": day(-int(random.integers(400, 900 if surprise else 9000))),
            "city": self.pick(cities),
            "tags": "|".join([*random.choice(WORDS, 2, replace=False), *([self.prefix] if surprise else [])]),
            "note": " ".join(random.choice(WORDS, 5)),
        }
        if surprise:
            cells[self.pick(COLUMN_KINDS)] = ""
        return cells

    def moment(self, table, earliest=0):
        """A time in this period, in days and as the table writes it. Some of the future's are left empty."""
        days = self.random.uniform(max(self.first_day, earliest), self.last_day)
        if self.is_future and self.random.random() < 0.15:
            return END_DAY, ""
        if table in self.date_only and self.random.random() < 0.9:  # a column may mix the two
            return int(days) + LAST_SECOND, day(int(days))
        moment = START + timedelta(seconds=round(days * DAY, 3 if self.is_future else 0))
        return (moment - START) / timedelta(days=1), moment.isoformat(" ")

    def existing(self, rows):
        """One of `rows` that leaves room in this period for a later row to point at it."""
        return self.pick([row for row in rows if row.days < self.last_day - 1])

    def row(self, days, **cells):
        return Row(cells, days, self.is_future)

    def add_rows(self, tables):
        self._add_customers(tables)
        self._add_orders(tables)
        self._add_views(tables)
        self._add_labels(tables)

    def _add_customers(self, tables):
        for number in range(self.count(30)):
            days, joined = self.moment("customers") if number >= 8 or self.is_future else self._first_moment()
            tables["customers"].append(self.row(days, id=f"{self.prefix}c{number}", joined=joined, **self.columns()))

    def _first_moment(self):
        return (LAST_SECOND, day(0)) if "customers" in self.date_only else (0.5, f"{day(0)} 12:00:00")

    def _add_orders(self, tables):
        """Orders have times. Their lines, and the lines' notes, have none."""
        for number in range(self.count(90)):
            customer = self.existing(tables["customers"])
            days, placed = self.moment("orders", customer.days)
            order = f"{self.prefix}o{number}"
            keys = {"id": order, "customer": customer.cells["id"]}
            status = self.pick(["kept", "returned"])
            tables["orders"].append(self.row(days, **keys, placed=placed, status=status, **self.columns()))
            for position in range(self.random.integers(1, 4)):
                line = f"{order}l{position}"
                product = self.pick(tables["products"]).cells["id"]
                tables["lines"].append(self.row(days, id=line, order=order, product=product, **self.columns()))
                if self.random.random() < 0.4:
                    tables["notes"].append(self.row(days, line=line, **self.columns()))

    def _add_views(self, tables):
        for _ in range(self.count(240)):
            customer = self.existing(tables["customers"])
            days, seen = self.moment("views", customer.days)
            ends = {"src": customer.cells["id"], "dst": self.pick(tables["products"]).cells["id"]}
            stars = f"{self.random.normal(30 if self.is_future else 3):.3f}"
            tables["views"].append(self.row(days, **ends, seen=seen, stars=stars, **self.columns()))
        for _ in range(self.count(120)):
            first, second = self.existing(tables["customers"]), self.existing(tables["customers"])
            days, since = self.moment("follows", max(first.days, second.days))
            tables["follows"].append(self.row(days, src=first.cells["id"], dst=second.cells["id"], since=since))

    def _add_labels(self, tables):
        for days in range(self.first_day + 10, self.last_day, 15):
            split = ["train", "val", "test"][(days >= VAL_DAY) + (days >= TEST_DAY)]
            for customer in [row for row in tables["customers"] if row.days < days]:
                label = self.pick(["stay", "leave"])
                cells = {"id": customer.cells["id"], "time": day(days), "label": label, "split": split}
                tables["labels"].append(self.row(days, **cells))


SPEC = {
    "nodes": {
        "customers": {"time": "joined", "encode": "auto"},
        "orders": {"time": "placed", "label": "status", "encode": "auto", "links": {"customer": "customers"}},
        "lines": {"encode": "auto", "links": {"order": "orders", "product": "products"}},
        "notes": {"encode": "auto", "links": {"line": "lines"}},
        "products": {},
    },
    "edges": {
        "views": {
            "from": "customers",
            "to": "products",
            "time": "seen",
            "label": "stars",
            "encode": "auto",
            "reverse": True,
        },
        "follows": {"from": "customers", "to": "customers", "time": "since"},
    },
}


def write_rows(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def interleaved(rows, random):
    """The future's rows at random places among the past's, which keep their order."""
    mixed = [row.cells for row in rows if not row.is_future]
    for row in rows:
        if row.is_future:
            mixed.insert(random.integers(len(mixed) + 1), row.cells)
    return mixed


def write_shop(folder, past_seed, future_seed):
    """Write the tables, labels.csv and graph.yaml in `folder`. known.json has each ID's Unix time."""
    random = np.random.default_rng(past_seed)
    date_only = {name for name in ("customers", "orders", "views", "follows") if random.random() < 0.5}
    tables = {name: [] for name in [*SPEC["nodes"], *SPEC["edges"], "labels"]}
    tables["products"] = [Row({"id": f"item{number}"}, 0, False) for number in range(random.integers(8, 20))]
    Period(past_seed, False, date_only).add_rows(tables)
    future = Period(future_seed, True, date_only)
    future.add_rows(tables)

    folder.mkdir(parents=True)
    for name, rows in tables.items():
        write_rows(folder / f"{name}.csv", interleaved(rows, future.random))
    spec = {part: {name: {"file": f"{name}.csv", **SPEC[part][name]} for name in SPEC[part]} for part in SPEC}
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    dated = [*tables["customers"], *tables["orders"], *tables["lines"]]
    start = START.replace(tzinfo=UTC).timestamp()
    (folder / "known.json").write_text(json.dumps({row.cells["id"]: round(start + row.days * DAY, 3) for row in dated}))
    return folder


def write_catalogue(folder, past_seed, future_seed, test_edges=True):
    """A graph without times. Its test nodes' labels, any test edges and their mirror rows come from `future_seed`."""
    past = Period(past_seed, False, set())
    future = Period(future_seed, True, set())
    splits = ["train", "train", "train", "val", "test"]
    users = []
    for number in range(40):
        split = splits[number % 5]
        period = future if split == "test" else past
        users.append({"id": f"u{number}", "label": period.pick(["a", "b"]), "split": split, **past.columns()})

    pairs = [(f"u{user}", f"i{item}") for user in range(40) for item in range(25)]
    pairs = [pairs[index] for index in past.random.permutation(len(pairs))]
    known, unused = pairs[:240], pairs[240:]
    held_out = [unused[index] for index in future.random.permutation(len(unused))[: future.count(200)]]
    likes = [(past, pair, splits[index % 4]) for index, pair in enumerate(known)]
    if test_edges:
        likes += [(future, pair, "test") for pair in held_out]
    rows = [{"src": src, "dst": dst, "split": split, **period.columns()} for period, (src, dst), split in likes]
    mirrors = [{"src": dst, "dst": src} for period, (src, dst), _ in likes if period.random.random() < 0.7]

    folder.mkdir(parents=True)
    write_rows(folder / "users.csv", users)
    write_rows(folder / "items.csv", [{"id": f"i{item}"} for item in range(25)])
    write_rows(folder / "likes.csv", rows)
    write_rows(folder / "liked_by.csv", mirrors)
    (folder / "graph.yaml").write_text(
        "nodes: {user: {file: users.csv, encode: auto}, item: {file: items.csv}}\n"
        "edges:\n"
        "  likes: {file: likes.csv, from: user, to: item, encode: auto}\n"
        "  liked_by: {file: liked_by.csv, from: item, to: user}\n"
    )
    return folder
