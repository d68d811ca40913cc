"""A small seeded shop as tables in memory and as files, and its labels as pandas finds them."""

import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import yaml

import graphshard as gs

START = pd.Timestamp("2024-01-01")
DAY = pd.Timedelta(days=1)
SPELLINGS = {
    "zones": lambda times: (
        times.dt.tz_localize("UTC").dt.tz_convert("Etc/GMT-9").dt.strftime("%Y-%m-%dT%H:%M:%S+09:00")
    ),
    "days": lambda times: times.dt.strftime("%m/%d/%Y"),
    "unix": lambda times: ((times - pd.Timestamp(0)) // pd.Timedelta(milliseconds=1)).astype("Int64"),
    "parquet": lambda times: times.dt.tz_localize("UTC").dt.tz_convert("Etc/GMT+5"),
}


def make_shop(seed, days=120, customers=25, orders=500, whole_days=False):
    """Half of all times are midnights, where windows end. Some times, keys and amounts are missing, or stale."""
    random = np.random.default_rng(seed)

    def times(count, last):
        steps = random.integers(2 * last, size=count) / 2
        return pd.Series(START + DAY * (np.floor(steps) if whole_days else steps)).mask(random.random(count) < 0.03)

    def keys(ids, count, stale):
        chosen = pd.Series(random.choice(np.array([*ids, stale], object), count))
        return chosen.mask(random.random(count) < 0.03)

    names = ["NA", *(f"c{number}" for number in range(1, customers))]
    shop = SimpleNamespace(customers=pd.DataFrame({"name": names, "joined": times(customers, days // 2)}))
    shop.products = pd.DataFrame({"sku": range(100, 108), "weight": random.random(8)})
    shop.orders = pd.DataFrame(
        {
            "number": random.permutation(orders) + 1,
            "buyer": keys(names, orders, "gone"),
            "placed": times(orders, days),
            "amount": pd.Series(random.integers(1, 400, orders) / 4).mask(random.random(orders) < 0.1),
        }
    )
    shop.lines = pd.DataFrame(
        {
            "order": keys(shop.orders.number, 2 * orders, 10**6),
            "item": random.choice(shop.products.sku, 2 * orders),
            "position": random.integers(1, 9, 2 * orders),
        }
    )
    viewers = random.choice(names, orders)
    shop.views = pd.DataFrame({"src": viewers, "dst": random.choice(shop.products.sku, orders)})
    shop.views["seen"] = times(orders, days)
    return shop


def write_shop(shop, folder, spelling="zones"):
    """Write the tables and their graph.yaml, and return its path."""
    folder.mkdir(exist_ok=True)
    suffix = "parquet" if spelling == "parquet" else "csv"
    for name, rows in vars(shop).items():
        times = {column: SPELLINGS[spelling](rows[column]) for column in rows.select_dtypes("datetime")}
        rows = rows.assign(**times)
        if suffix == "parquet":
            rows.infer_objects().to_parquet(folder / f"{name}.parquet")
        else:
            rows.to_csv(folder / f"{name}.csv", index=False, na_rep="\\N")
    nodes = {
        "customers": {"id": "name", "time": "joined"},
        "products": {"id": "sku", "encode": "auto"},
        "orders": {"id": "number", "time": "placed", "encode": "auto", "links": {"buyer": "customers"}},
        "lines": {"encode": "auto", "links": {"order": "orders", "item": "products"}},
    }
    edges = {"views": {"from": "customers", "to": "products", "time": "seen"}}
    for name, entry in (nodes | edges).items():
        entry["file"] = f"{name}.{suffix}"
    (folder / "graph.yaml").write_text(yaml.safe_dump({"nodes": nodes, "edges": edges}, sort_keys=False))
    return folder / "graph.yaml"


def linked_rows(shop, target, source):
    """The rows of `source`, each with the `id` that it counts for, its `time`, and when its link is `known`."""
    joined = shop.customers.set_index("name").joined
    orders = shop.orders.assign(time=shop.orders.placed)
    orders["known"] = orders.time.mask(orders.buyer.map(joined) > orders.time, orders.buyer.map(joined))
    lines = shop.lines.merge(orders, left_on="order", right_on="number")
    if source == "views":
        rows = shop.views.assign(id=shop.views.src if target == "customers" else shop.views.dst, time=shop.views.seen)
        return rows.assign(known=np.maximum(rows.time, rows.src.map(joined)))
    if target == "customers":
        return {"orders": orders, "lines": lines}[source].rename(columns={"buyer": "id"})
    lines = lines.assign(id=lines.item, known=lines.time)
    return lines.drop_duplicates(["id", "number"]) if source == "orders" else lines


def askable(shop, target, source, time, active):
    """The IDs that the question applies to at `time`, in the table's order."""
    ids = shop.customers.name[shop.customers.joined < time] if target == "customers" else shop.products.sku
    if active is None:
        return list(ids)
    rows = linked_rows(shop, target, source)
    return list(ids[ids.isin(rows.id[(rows.time >= time - active) & (rows.known < time)])])


def make_labels(graph, out, remarks=None, **settings):
    """The file that `gs.labels` writes, and what it returns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        summary = gs.labels(graph, out=out, force=True, **settings)
    if remarks is not None:
        remarks += [str(warning.message) for warning in caught]
    return pd.read_parquet(out), summary
