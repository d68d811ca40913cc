"""`partition --like` names the columns whose distribution has moved most."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

from graphshard.partition import pipeline
from graphshard.partition.config.options import AllOptions
from graphshard.partition.graph import drift
from graphshard.partition.tables.delimited import text_layout
from graphshard.partition.workers.site import Site
from tests.support import ROOT, cut
from tests.workers import on_workers

SPEC = "edges: {pays: {file: pays.csv, time: day, features: [fee], encode: auto}}"


def payments(seed, count, first_day):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "src": random.integers(50, size=count),
            "dst": random.integers(50, size=count),
            "day": np.datetime64(first_day) + random.integers(7, size=count),
            "fee": random.random(count),
            "amount": random.lognormal(3, 1, count),
            "refund": random.random(count) * (random.random(count) < 0.05),
            "age": random.normal(40, 10, count),
            "city": random.choice(["oslo", "rome", "bern"], count),
            "tags": random.choice(["a|b", "b", "a|c"], count),
            "born": np.datetime64("1970-06-01") + random.integers(9000, size=count),
        }
    )


def write(folder, *weeks):
    pd.concat(weeks).to_csv(folder / "pays.csv", index=False)
    (folder / "graph.yaml").write_text(SPEC)
    return folder / "graph.yaml"


def report(graph, like, hosts=1):
    """The remark on the columns, and each column's distance in it."""
    options = AllOptions(parts=3, method="random", like=like, force=True)
    outcomes = on_workers(
        hosts, lambda group: pipeline.partition(graph, graph.parent / "new", options, None, Site(group))
    )
    (remark,) = {remark for outcome in outcomes for remark in outcome.remarks if "has moved" in remark}
    return remark, {name: int(percent) / 100 for name, percent in re.findall(r"^  \w+\.(\w+): (\d+)%", remark, re.M)}


@pytest.fixture(scope="module")
def last_week(tmp_path_factory):
    folder = tmp_path_factory.mktemp("last-week")
    return cut(write(folder, payments(0, 6000, "2024-01-01")), folder / "parts")


def test_new_rows_like_the_old_ones_have_not_moved(last_week, tmp_path):
    graph = write(tmp_path, payments(0, 6000, "2024-01-01"), payments(1, 100, "2024-01-08"))
    assert report(graph, last_week)[0].startswith("None of the 7 column(s)")


def test_the_new_rows_moves_are_ranked_alike_on_any_hosts(last_week, tmp_path, monkeypatch):
    monkeypatch.setattr(text_layout, "SEGMENT_BYTES", 60_000)
    monkeypatch.setattr(drift, "_MOST_ROWS", 600)
    new = payments(1, 1000, "2024-01-08")
    new["amount"] *= 10**4
    new["fee"] += 0.8
    new.loc[:599, "city"] = "lima"
    new.loc[:399, "born"] = None
    new.loc[:249, "refund"] = 0.5
    graph = write(tmp_path, payments(0, 6000, "2024-01-01"), new)
    remark, distances = report(graph, last_week)
    assert list(distances) == ["amount", "fee", "city", "born", "refund"]
    assert list(distances.values()) == pytest.approx([1, 0.8, 0.6, 0.4, 0.24], abs=0.05)
    assert "(new or rare values 0%, now 60%)" in remark and "(missing 0%, now 40%)" in remark
    assert report(graph, last_week, hosts=3)[0] == remark


def test_parts_of_an_earlier_format_are_compared_by_their_encoders(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-3/labels-over-time", tmp_path / "copy")
    orders = pd.read_csv(folder / "orders.csv")
    new = pd.DataFrame({"id": 1000 + np.arange(50), "customer": "c0", "placed": "2025-01-01"})
    amounts = np.resize(orders.amount, 50)
    for shift, moved in [(0, []), (500, ["amount"])]:
        pd.concat([orders, new.assign(amount=amounts + shift)]).to_csv(folder / "orders.csv", index=False)
        assert list(report(folder / "graph.yaml", folder / "parts")[1]) == moved
