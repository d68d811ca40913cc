"""Under the defaults, a planted cause is the first reason, and the one whose removal matters."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest

from graphshard.launcher.report.run_page import write_report
from tests.support import predict_here, train_here
from tests.trainer.explain.shops import PLANTED_SPEC, explain_here, planted, write_shop

pytestmark = pytest.mark.xdist_group("planted-causes")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    tables, causes = planted(seed=0)
    parts = write_shop(folder / "shop", tables, PLANTED_SPEC)
    run = folder / "run"
    train_here(parts, run, defaults=True, epochs=25, hidden=16)
    reasons = dict(zip(causes, explain_here(run, {"id": list(causes)}, label="leaves"), strict=True))
    return SimpleNamespace(tables=tables, causes=causes, parts=parts, run=run, reasons=reasons)


@pytest.mark.parametrize("table", ["customers", "products"], ids=["in a column", "in a row two hops away"])
def test_the_cause_ranks_first(shop, table):
    firsts = [(shop.reasons[customer][0], cause) for customer, cause in shop.causes.items() if cause[0] == table]
    hits = [(first.table, first.column, first.row) == cause and first.contribution > 0 for first, cause in firsts]
    assert len(hits) > 50 and np.mean(hits) >= 0.9


def test_removing_the_first_reason_moves_predictions_more_than_removing_another(shop, tmp_path):
    """A cell is removed by giving it its column's median. The others are drawn from all cells that have an effect."""
    customers = list(shop.causes)[::4]
    everything = explain_here(shop.run, {"id": customers}, reasons=1000)
    cells = [[reason for reason in reasons if reason.row and reason.column != "plan"] for reasons in everything]
    random = np.random.default_rng(0)

    def probabilities(name, removed):
        tables = copy.deepcopy(shop.tables)
        for reason in removed:
            column = tables[reason.table][reason.column]
            column[int(reason.row.lstrip("cp"))] = np.median(column.astype(float))
        parts = write_shop(tmp_path / name, tables, PLANTED_SPEC, 1, like=shop.parts)
        found = {row["id"]: row["probability"] for row in predict_here(parts, shop.run)}
        return np.array([found[customer] for customer in customers])

    before = probabilities("same", [])
    without_first = probabilities("first", [reasons[0] for reasons in cells])
    without_any = probabilities("any", [reasons[random.integers(len(reasons))] for reasons in cells])
    assert abs(without_first - before).mean() > 3 * abs(without_any - before).mean()


def test_the_report_puts_both_causes_on_top(shop):
    found = json.loads((shop.run / "importance.json").read_text())
    assert {entry["column"] for entry in found["columns"][:2]} == {"debt", "recalled"}
    assert [entry["table"] for entry in found["tables"]][-1] == "orders"
    assert sum(entry["share"] for entry in found["tables"]) == pytest.approx(1, abs=0.01)
    write_report(shop.run)
    assert f"{found['columns'][0]['share']:.1%}</td>" in (shop.run / "report.html").read_text()
