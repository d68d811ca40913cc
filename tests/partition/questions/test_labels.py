"""`graphshard labels` against pandas, and what it says to mistakes."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import graphshard as gs
from graphshard.partition.tables import columnar
from graphshard.partition.tables.delimited import text_layout
from tests.shops import DAY, SPELLINGS, START, askable, linked_rows, make_labels, make_shop, write_shop

ORDERS = {"for_": "customers", "from_": "orders", "label": "count(*) = 0", "within": "10d"}
QUESTIONS = [
    ("customers", "orders", "count(*) = 0", lambda rows: rows.empty),
    ("customers", "orders", "sum(orders.Amount)", lambda rows: rows.amount.sum(min_count=1)),
    ("customers", "lines", "min(position) <= 2", lambda rows: np.nan if rows.empty else rows.position.min() <= 2),
    ("customers", "views", "count(distinct dst)", lambda rows: rows.dst.nunique()),
    ("products", "views", "count(*)", len),
    ("products", "lines", "count(*) filter (where position > 4)", lambda rows: (rows.position > 4).sum()),
    ("products", "orders", "coalesce(sum(amount), 0)", lambda rows: rows.amount.sum()),
]


def as_timestamps(times):
    return pd.to_datetime(times, unit="ms") if pd.api.types.is_integer_dtype(times) else times


@pytest.mark.parametrize("seed", range(len(QUESTIONS) * 2))
def test_labels_equal_a_pandas_computation(tmp_path, monkeypatch, seed):
    """Many rows lie exactly on a window's ends. Each table is read in several chunks."""
    monkeypatch.setattr(text_layout, "SEGMENT_BYTES", 6000)
    monkeypatch.setattr(columnar, "CHUNK_BYTES", 6000)
    random = np.random.default_rng(seed)
    target, source, label, reference = QUESTIONS[seed // 2]
    spelling = list(SPELLINGS)[seed % 2 + seed // 2 % 3]
    shop = make_shop(seed, whole_days=spelling == "days")
    within, every, active = random.integers([4, 8, 2], [15, 14, 9]).tolist()
    active = active if seed % 2 else None
    val_from, test_from = (START + DAY * day for day in (random.integers(50, 70), random.integers(86, 100)))
    found, summary = make_labels(
        write_shop(shop, tmp_path, spelling),
        tmp_path / "labels.parquet",
        for_=target,
        from_=source,
        via="lines.order,item" if (target, source) == ("products", "orders") else None,
        label=label,
        within=f"{within}d",
        every=f"{every}d",
        active=active and f"{active}d",
        val_from=val_from.date(),
        test_from=test_from.date(),
    )

    rows = linked_rows(shop, target, source)
    all_times = shop.orders.placed if source == "orders" else rows.time
    window = DAY * within
    training = pd.date_range(end=val_from - window, periods=20, freq=DAY * every)
    times = {
        "train": training[training > all_times.min()],
        "val": pd.date_range(val_from, test_from - window, freq=DAY * every),
        "test": pd.date_range(test_from, all_times.max() - window, freq=DAY * every),
    }
    expected = []
    for split in times:
        for time in times[split]:
            ahead = rows[(rows.time >= time) & (rows.time < time + window)]
            for name in askable(shop, target, source, time, active and DAY * active):
                expected.append((name, time, float(reference(ahead[ahead.id == name])), split))
    expected = [row for row in expected if not np.isnan(row[2])]
    assert len(expected) > 20
    assert list(zip(found.id, as_timestamps(found.time), found.label, found.split, strict=True)) == expected
    of_test = [value for _, _, value, split in expected if split == "test"]
    figure = "positive_rate" if "=" in label else "mean"
    assert (summary["test"]["rows"], summary["test"][figure]) == (len(of_test), pytest.approx(np.mean(of_test)))


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return write_shop(make_shop(0), tmp_path_factory.mktemp("shop"))


@pytest.mark.parametrize("given", [{}, {"val_from": "2024-03-05"}, {"test_from": "2024-04-01"}, {"within": "204h"}])
def test_chosen_times_cross_no_split_and_can_be_given_again(graph, tmp_path, given):
    found, summary = make_labels(graph, tmp_path / "a.parquet", **ORDERS | given)
    window = pd.Timedelta((ORDERS | given)["within"].replace("d", "D"))
    first, last = (found.groupby("split").time.agg(how) for how in ("min", "max"))
    assert last.train + window == first.val == pd.Timestamp(summary["val_from"])
    assert last.val + window <= first.test == pd.Timestamp(summary["test_from"])
    end = make_shop(0).orders.placed.max()
    assert end - 4 * DAY < last.test + window <= end
    assert summary["train"]["rows"] > summary["val"]["rows"] > 0
    again = {name: summary[name] for name in ("every", "val_from", "test_from")}
    assert make_labels(graph, tmp_path / "b.parquet", **ORDERS | given | again)[0].equals(found)


def test_a_mistyped_year_adds_no_silent_windows(tmp_path):
    shop = make_shop(0)
    clean, _ = make_labels(write_shop(shop, tmp_path), tmp_path / "l.parquet", **ORDERS)
    shop.orders.loc[len(shop.orders)] = [9999, "c1", pd.Timestamp("2204-03-01"), 1.0]
    remarks = []
    assert make_labels(write_shop(shop, tmp_path), tmp_path / "l.parquet", remarks, **ORDERS)[0].equals(clean)
    assert any("1 row(s) of orders lie far from all others" in remark for remark in remarks)
    assert all("row(s)" in remark for remark in remarks)  # and none is a warning of DuckDB's


def test_a_database_gives_the_labels_of_its_files_in_any_order_of_rows(graph, tmp_path):
    question = ORDERS | {"from_": "lines", "label": "last(position)"}
    spec = {
        "customers": {"id": "name", "time": "joined"},
        "orders": {"id": "number", "time": "placed", "links": {"buyer": "customers"}},
        "lines": {"links": {"order": "orders"}},
    }
    files = {name: {**entry, "file": graph.with_name(f"{name}.csv"), "sort": True} for name, entry in spec.items()}
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        for name in spec:
            rows = pd.read_csv(files[name]["file"], na_values="\\N", keep_default_na=False).convert_dtypes()
            rows.sample(frac=1, random_state=0).to_sql(name, database, index=False)
    tables = {"database": str(tmp_path / "shop.db"), "nodes": {name: {**spec[name], "table": name} for name in spec}}
    found, _ = make_labels(tables, tmp_path / "a.parquet", **question)
    assert found.equals(make_labels({"nodes": files}, tmp_path / "b.parquet", **question)[0])


def weekly(**columns):
    """A graph of one user with an event on each of 70 days, whose columns repeat these values."""
    events = {"user": "u", "day": pd.date_range(START, periods=70)}
    events |= {name: np.resize(np.array(values, object), 70) for name, values in columns.items()}
    return {"nodes": {"user": {}, "events": {"file": pd.DataFrame(events), "time": "day", "links": {"user": "user"}}}}


@pytest.mark.parametrize(
    ("label", "kind", "value"),
    [
        ("sum(price)", "regression", 1234.5 + 5 * 2),
        ("bool_or(paid)", "class", 1),
        ("max(case when price > 9 then 1 else 0 end)", "class", 1),
        ("count(*)", "regression", 7),
        ("min(zip)", "class", "00501"),
        ("list_sort(list(distinct zip))", "multilabel", ["00501", "12345"]),
        ("max(year(due)) + count(due)", "regression", 2031 + 5),
        ("date_diff('day', first(day), last(day))", "regression", 6),
        ('sum(try_cast("a ""b" as int))', "regression", 6),
    ],
)
def test_columns_are_read_as_people_write_them_and_the_kind_follows_the_label(tmp_path, label, kind, value):
    graph = weekly(
        price=["$1,234.50", "N/A", *["2"] * 5],
        paid=["false", "TRUE", *["f"] * 5],
        zip=["00501", *["12345"] * 6],
        due=["9999-12-31", "", *["31/01/2031"] * 5],
        **{'a "b': ["R", *["1"] * 6]},
    )
    found, summary = make_labels(graph, tmp_path / "l.parquet", for_="user", from_="events", label=label, within="7d")
    assert summary["kind"] == kind
    assert [np.asarray(each).tolist() for each in found.label] == [value] * len(found)


def test_of_two_ways_the_user_chooses_one(tmp_path):
    days = pd.date_range(START, periods=60)
    payments = pd.DataFrame({"payer": "a", "payee": "b", "day": days})
    links = {"payer": "account", "payee": "account"}
    graph = {
        "nodes": {
            "bank": {"file": pd.DataFrame({"id": [1, 2]})},
            "account": {"file": pd.DataFrame({"id": ["a", "b"], "bank": [1, 2]}), "links": {"bank": "bank"}},
            "payment": {"file": payments, "time": "day", "links": links},
        }
    }
    question = {"for_": "bank", "from_": "payment", "label": "count(*)", "within": "5d"}
    with pytest.raises(
        gs.InputError, match=r"2 ways .*\n  --via payer,bank \(payment -> account -> bank\)\n  --via payee"
    ):
        make_labels(graph, tmp_path / "l.parquet", **question)
    with pytest.raises(gs.InputError, match="--via payer does not lead from payment to bank"):
        make_labels(graph, tmp_path / "l.parquet", **question, via="payer")
    for via, counts in [("payer,bank", {(1, 5), (2, 0)}), ("payee,bank", {(1, 0), (2, 5)})]:
        found, _ = make_labels(graph, tmp_path / "l.parquet", **question, via=via)
        assert set(zip(found.id, found.label, strict=True)) == counts


def test_undirected_edges_count_for_both_ends_and_plain_numbers_are_times(tmp_path):
    calls = pd.DataFrame({"src": np.resize([1, 3], 200), "dst": np.resize([2, 3], 200), "at": np.arange(200) / 4})
    graph = {"edges": {"calls": {"file": calls, "time": "at", "undirected": True}}}
    found, _ = make_labels(graph, tmp_path / "l.parquet", for_="node", from_="calls", label="count(*)", within=2.5)
    assert set(zip(found.id, found.label, strict=True)) == {(1, 5), (2, 5), (3, 5)}
    assert float(found.time.max()) == 47


def test_rows_take_their_times_through_edge_tables_and_their_own_table(tmp_path):
    """A line has one order and one product, each in an edge table. A note is as old as the note that it answers."""
    orders = pd.DataFrame({"id": range(60), "day": pd.date_range(START, periods=60)})
    notes = pd.DataFrame({"id": range(120), "order": [*range(60), *[None] * 60], "answers": [*[None] * 60, *range(60)]})
    nodes = {
        "order": {"file": orders, "time": "day"},
        "product": {},
        "line": {"file": pd.DataFrame({"id": range(120)})},
        "note": {"file": notes.assign(about=7), "links": {"order": "order", "answers": "note", "about": "product"}},
    }
    edges = {
        "in": {"file": pd.DataFrame({"src": range(120), "dst": np.arange(120) // 2}), "from": "line", "to": "order"},
        "of": {"file": pd.DataFrame({"src": range(120), "dst": 7}), "from": "line", "to": "product"},
    }
    for source in ("line", "note", "of"):
        question = {"for_": "product", "from_": source, "label": "count(*)", "within": "5d"}
        found, _ = make_labels({"nodes": nodes, "edges": edges}, tmp_path / "l.parquet", **question)
        assert set(found.label) == {10}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": "count(* = 0"}, "not one SQL expression: .*syntax error"),
        ({"label": "count(*); drop table events"}, "not one SQL expression"),
        ({"label": "count(*) from customers"}, "not one SQL expression"),
        ({"label": "count(*)) as a, (count(*)"}, "not one SQL expression"),
        ({"label": "(select count(*) from events)"}, "can read only the rows of orders in its window"),
        ({"label": "count(*) + (/* */ FROM read_csv('orders.csv') select count(*))"}, "can read only the rows"),
        ({"label": "rank() over (order by count(*))"}, "takes no OVER"),
        ({"label": "sum(amout)"}, "amout.* The columns of orders are number, buyer, placed, amount"),
        ({"label": "sum(buyer)"}, r"fails: .*sum\(VARCHAR\)"),
        ({"label": "max(buyer::int)"}, "fails: Conversion Error"),
        ({"label": "amount > 5"}, "must make one value of a window's rows"),
        ({"label": "max(columns(*))"}, "must make one value of a window's rows"),
        ({"label": "max(placed)"}, "gives timestamp"),
        ({"label": "max(amount) filter (where amount < 0)"}, "No label is left for training. --label is null"),
        ({"for_": "customer"}, "--for is 'customer', but the node types are customers, products"),
        ({"from_": "order"}, "--from is 'order', but the tables are .* views"),
        ({"from_": "products"}, "The rows of products have no time"),
        ({"within": "3 months"}, "--within: '3 months' is not a span"),
        ({"within": "60d"}, "each need a window of 60d. Give a shorter --within"),
        ({"every": "1s"}, "over 100,000 times"),
        ({"val_from": "2024-04-01", "test_from": "2024-04-05"}, "the val split holds no window of 10d"),
        ({"memory": "100M"}, "needs --memory"),
    ],
)
def test_mistakes_are_named_and_nothing_is_left_behind(graph, tmp_path, changes, message):
    with pytest.raises(gs.InputError, match=message):
        make_labels(graph, tmp_path / "l.parquet", **ORDERS | changes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("query", ["select count(*) from events", "select count(*) from read_csv('{}')"])
def test_a_query_that_gets_past_the_check_of_words_finds_no_table_and_no_file(graph, tmp_path, monkeypatch, query):
    from graphshard.partition.questions import sql

    monkeypatch.setattr(sql, "_STARTS_OF_QUERIES", set())
    label = f"count(*) + ({query.format(graph.with_name('orders.csv'))})"
    with pytest.raises(gs.InputError, match=r"fails: (Catalog|Permission) Error"):
        make_labels(graph, tmp_path / "l.parquet", **ORDERS | {"label": label})


def test_a_file_is_replaced_only_on_request(graph, tmp_path):
    (tmp_path / "l.parquet").write_text("mine")
    with pytest.raises(gs.InputError, match="already exists"):
        gs.labels(graph, out=tmp_path / "l.parquet", **ORDERS)
    assert (tmp_path / "l.parquet").read_text() == "mine"
