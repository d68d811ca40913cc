"""With times: reasons have the user's own values, and nothing in them depends on the future."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import logit

import graphshard as gs
from graphshard.errors import InputError
from graphshard.launcher.workflows import explanation
from tests.server.served.hosts import served_here
from tests.support import predict_here, train_here
from tests.trainer.explain.shops import (
    DAY,
    TIMED_SPEC,
    assert_same_reasons,
    by_prediction,
    explain_here,
    run_here,
    timed_shop,
    write_shop,
)
from tests.trainer.explain.test_completeness import ALL, assert_complete, predictions

pytestmark = pytest.mark.xdist_group("reasons-in-time")
SETTINGS = {"model": "residual", "hidden": 8, "epochs": 1, "fanout": [3, 2], "history_windows": "30d,200d"}
TIMES = np.array(["2021-03-05", "2021-08-20", "2021-09-01", "2021-06-11"], "M8[D]")
ASKED = {"id": ["<i>0", "<i>1", "<i>129", "<i>0"], "time": TIMES}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed-shop")
    tables = timed_shop()
    parts = write_shop(folder / "shop", tables, TIMED_SPEC)
    run = folder / "run"
    labels = str(folder / "shop/labels.parquet")
    train_here(parts, run, labels=labels, target="customers", label_window="30d", **SETTINGS)
    pq.write_table(pa.table(ASKED), folder / "asked.parquet")
    predict_here(parts, run, folder / "asked.parquet", out=folder / "said.parquet")
    reasons = explain_here(run, folder / "said.parquet", reasons=ALL, html=folder / "reasons.html")
    return SimpleNamespace(folder=folder, tables=tables, parts=parts, run=run, reasons=reasons)


def test_a_file_that_predict_wrote_is_explained(shop):
    assert_complete(shop.reasons, pq.read_table(shop.folder / "said.parquet")["prediction"].to_numpy())
    assert [reasons[0].time for reasons in shop.reasons] == TIMES.tolist()


def test_no_row_from_the_future_is_cited(shop):
    for reasons, time in zip(shop.reasons, TIMES, strict=True):
        orders = [int(reason.row) for reason in reasons if reason.table == "orders" and reason.row]
        calls = [reason.row.split(" at ")[1] for reason in reasons if reason.table == "calls" and reason.row]
        assert (shop.tables["orders"]["placed"][orders] < time).all() and (np.array(calls, "M8[s]") < time).all()
        assert orders or calls


def test_another_future_gives_the_same_reasons(shop, tmp_path):
    other = write_shop(tmp_path / "other", timed_shop(other_future=True), TIMED_SPEC, 3, like=shop.parts)
    later = {"id": ["<i>1"], "time": [np.datetime64("2021-11-20").item()]}
    assert predictions(shop.parts, shop.run, later, tmp_path) != predictions(other, shop.run, later, tmp_path)
    assert_same_reasons(shop.reasons, explain_here(shop.run, ASKED, reasons=ALL, graph=other), tolerance=1e-2)


def test_a_model_on_servers_gives_the_same_reasons_and_cites_new_rows(shop, tmp_path):
    new = {"orders": {"id": [9000], "customer": ["<i>1"], "placed": ["2021-08-19 18:00:00"], "amount": [777.0]}}
    pq.write_table(pa.table(new["orders"]), tmp_path / "new.parquet")
    asked = {name: column[1:2] for name, column in ASKED.items()}
    from_files = explain_here(shop.run, asked, reasons=ALL, new=[("orders", str(tmp_path / "new.parquet"))])
    with served_here(shop.parts, 2, tmp_path) as servers, gs.load(shop.run, servers=servers, device="cpu") as model:
        with_new = by_prediction(model.explain(asked["id"], time=asked["time"], reasons=ALL, new=new))
        assert_same_reasons(by_prediction(model.explain(ASKED["id"], time=TIMES, reasons=ALL)), shop.reasons, 1e-2)
        with pytest.raises(InputError, match="no customers 'nobody'"):
            model.explain(["nobody"])
    assert_same_reasons(with_new, from_files, 1e-2)
    assert ("amount", "9000", "777") in [(reason.column, reason.row, reason.value) for reason in with_new[0]]


def test_values_are_those_of_the_tables(shop):
    customers = pa.table(shop.tables["customers"]).to_pylist()
    orders = shop.tables["orders"]
    checked = set()
    for reasons, time in zip(shop.reasons, TIMES, strict=True):
        for reason in (reason for reason in reasons if reason.row):
            expected = None
            if reason.table == "customers" and reason.column in customers[0]:
                cell = customers[int(reason.row[3:])][reason.column]
                expected = "(missing)" if cell is None else str(cell).lower().replace("|", ", ")
                assert (
                    sorted((reason.value or "").split(", ")) == sorted(expected.split(", ")) or reason.column == "note"
                )
            elif (reason.table, reason.column) == ("orders", "amount"):
                expected = orders["amount"][int(reason.row)]
                assert float(reason.value) == expected
            elif reason.column == "placed (age)":
                expected = (time - orders["placed"][int(reason.row)]) / DAY
                assert expected < 2 or float(reason.value.removesuffix(" days")) == pytest.approx(expected, abs=0.51)
            elif reason.column.startswith("orders_customer: ") and reason.value != "(none)":
                is_counted = (orders["customer"] == reason.row) & (orders["placed"] < time)
                expected = figure(
                    reason.column, (time - orders["placed"][is_counted]) / DAY, orders["amount"][is_counted]
                )
                if expected is not None:
                    assert float(reason.value.removesuffix(" days")) == pytest.approx(expected, abs=0.51)
            if expected is not None:
                checked.add(reason.column)
    assert checked >= {"age", "city", "note", "member", "born", "hobbies", "amount", "placed (age)"}
    assert {"count", "age of first", "mean of orders.amount"} <= {re.split(": |, ", name + ", ")[1] for name in checked}


def figure(name, ages, amounts):
    """The figure of these events, or None where it is not checked."""
    number = int(re.search(r"(\d*)d?$", name)[1] or len(ages))
    latest = np.argsort(ages, kind="stable")
    counted = latest[ages[latest] < number] if ", last " in name else latest[:number]
    if ", latest " in name and len(set(ages)) < len(ages):
        return None
    ages, amounts = ages[counted], amounts[counted]
    if ": count," in name:
        return len(ages)
    if ": age of first," in name and ages.max(initial=0) > 2:
        return ages.max()
    return amounts.mean() if ": mean of orders.amount," in name and len(ages) else None


def test_the_periods_of_a_figure_are_one_reason(shop):
    for reasons in shop.reasons:
        own = [reason.column for reason in reasons if reason.row == reasons[0].id]
        assert sum(name.startswith("orders_customer: mean of orders.amount") for name in own) == 1


def test_the_importance_of_figures_goes_to_their_tables(shop):
    found = {
        (entry["table"], entry["column"]) for entry in json.loads((shop.run / "importance.json").read_text())["columns"]
    }
    assert found >= {("orders", "amount"), ("orders", "(number and times of rows)"), ("customers", "(earlier labels)")}
    assert ("calls", "minutes") in found and not any(":" in column for _, column in found)


@pytest.mark.parametrize("task", ["edge", pytest.param("link", marks=pytest.mark.gpu)])
def test_pairs_with_and_without_a_past(shop, tmp_path, task):
    run = tmp_path / "run"
    train_here(shop.parts, run, task=task, target="calls", **SETTINGS | {"fanout": [2]})
    pairs = {"src": ["<i>7", "<i>7", "<i>9"], "dst": ["<i>8", "<i>300", "<i>9"]}
    rows = predictions(shop.parts, run, pairs, tmp_path)
    found = explain_here(run, pairs, reasons=ALL)
    assert_complete(found, [row["score"] if task == "link" else logit(row["probability"]) for row in rows])
    has_past = [any("from src to dst" in reason.column for reason in reasons) for reasons in found]
    assert has_past == [True, False, False]


def test_the_page_keeps_text_as_text_and_needs_no_other_file(shop):
    page = (shop.folder / "reasons.html").read_text()
    assert "<i>" not in page and "customers &lt;i&gt;0, as of 2021-03-05" in page
    assert not re.search(r"<script|<link|src=|href=|url\(", page)
    assert page.count("<section>") == 4 and f"<strong>{shop.reasons[0][0].predicted:,.6g}</strong>" in page


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"nodes": None}, "For a node model give --nodes"),
        ({"top_k": 3}, "For a node model give --nodes"),
        ({"reasons": 0}, "--reasons"),
        ({"label": "nothing"}, "--label must be one of"),
        ({"html": "page.txt"}, "must be an .html file"),
        ({"html": "nowhere/page.html"}, "no folder"),
        ({"html": "taken.html"}, "already exists"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(shop, tmp_path, asked, message):
    (tmp_path / "ids.csv").write_text("id\n<i>1\n")
    (tmp_path / "taken.html").write_text("mine")
    arguments = {"nodes": tmp_path / "ids.csv", **asked}
    if "html" in asked:
        arguments["html"] = tmp_path / asked["html"]
    with pytest.raises(InputError, match=message):
        explanation.explain(shop.run, tmp_path / "out.csv", explanation.Asked(**arguments), {}, run_here)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ids.csv", "taken.html"]
