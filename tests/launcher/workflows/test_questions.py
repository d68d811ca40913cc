"""From the file of `graphshard labels` to `train`, `predict` and `evaluate`."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference

import graphshard as gs
from graphshard.partition.store.manifest import read_manifest
from tests import support
from tests.shops import DAY, START, askable, make_labels, make_shop, write_shop
from tests.support import cli, evaluate_here, losses, predict_here, result_of, train_here

CHURN = {"for_": "customers", "from_": "orders", "label": "count(*) = 0", "within": "5d", "active": "4d", "every": "5d"}
QUICK = {"defaults": True, "epochs": 1, "fanout": "none", "hidden": 8, "device": "cpu"}
cut = partial(support.cut, method="random")  # METIS runs in a process of its own


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("churn")
    graph = write_shop(make_shop(1), folder)
    labels = folder / "labels.parquet"
    make_labels(graph, labels, **CHURN)
    train_here(cut(graph, folder / "parts", 2), folder / "run", labels=labels, **QUICK)
    return SimpleNamespace(graph=graph, labels=labels, parts=folder / "parts", run=folder / "run")


@pytest.fixture(scope="module")
def newer(churn, tmp_path_factory):
    """Another shop, of a longer time, in parts like those of `churn`."""
    folder = tmp_path_factory.mktemp("newer")
    shop = make_shop(8, days=200)
    graph = write_shop(shop, folder)
    return SimpleNamespace(shop=shop, graph=graph, parts=cut(graph, folder / "parts", 3, like=churn.parts))


def settings_of(run):
    return json.loads((run / "run.json").read_text())["config"]


def now_of(parts):
    clock = read_manifest(parts).clock
    return pd.Timestamp(clock.format(clock.latest + 1))


def test_train_takes_the_target_the_window_and_the_kind_from_the_file(churn, tmp_path):
    assert (settings_of(churn.run)["target"], settings_of(churn.run)["label_window"]) == (["customers"], "5d")
    make_labels(churn.graph, tmp_path / "counts.parquet", **CHURN | {"label": "count(*)"})
    for epochs in (1, 2):  # the second resumes
        settings = QUICK | {"epochs": epochs, "label_window": "none"}
        train_here(churn.parts, tmp_path / "run", labels=tmp_path / "counts.parquet", **settings)
    assert "mae" in result_of(tmp_path / "run")["test"] and settings_of(tmp_path / "run")["label_window"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"label_window": "4d"}, "a seed would see its future"), ({"target": "products"}, "are for customers")],
)
def test_settings_that_contradict_the_question_are_refused(churn, tmp_path, settings, message):
    with pytest.raises(gs.InputError, match=message):
        train_here(churn.parts, tmp_path / "run", labels=churn.labels, **QUICK | settings)


def test_the_values_and_keys_of_the_held_out_rows_change_no_loss(churn, tmp_path):
    """`partition` is not told the splits. The times stay, since the encoders stop at the middle row."""
    shop = make_shop(1)
    held_out = pd.read_parquet(churn.labels).query("split != 'train'").time.min()
    is_late = shop.orders.placed >= held_out
    shop.orders.loc[is_late, "amount"] *= 1000
    shop.orders.loc[is_late, "buyer"] = shop.orders.buyer[is_late].to_numpy()[::-1]
    shop.lines.loc[shop.lines.order.isin(shop.orders.number[is_late]), "position"] += 50
    graph = write_shop(shop, tmp_path)
    make_labels(graph, tmp_path / "labels.parquet", **CHURN)
    train_here(cut(graph, tmp_path / "parts", 2), tmp_path / "run", labels=tmp_path / "labels.parquet", **QUICK)
    assert losses(tmp_path / "run") == losses(churn.run)
    assert result_of(tmp_path / "run")["test"] != result_of(churn.run)["test"]


def test_validation_waits_for_the_middle_row_of_a_table_that_begins_late(tmp_path):
    shop = make_shop(1, orders=300)
    late = shop.views.assign(seen=START + DAY * (92 + np.arange(300) % 10))
    shop.views = pd.concat([late] * 10)
    graph = write_shop(shop, tmp_path)
    _, summary = make_labels(graph, tmp_path / "labels.parquet", **CHURN)
    manifest = read_manifest(cut(graph, tmp_path / "parts"))
    fitted_before = pd.Timestamp(manifest.clock.format(manifest.fitted_before))
    assert START + 92 * DAY < fitted_before <= pd.Timestamp(summary["val_from"])
    remarks = []
    make_labels(graph, tmp_path / "labels.parquet", remarks, **CHURN, val_from="2024-03-01", test_from="2024-04-01")
    assert any("Give `partition` --val-from 2024-03-01 --test-from 2024-04-01" in remark for remark in remarks)


@pytest.mark.parametrize(
    ("target", "source", "active"),
    [("customers", "orders", None), ("customers", "lines", 4), ("customers", "views", 4), ("products", "orders", 1)],
)
def test_predict_answers_for_those_whom_the_question_applies_to_now(churn, newer, tmp_path, target, source, active):
    question = CHURN | {"for_": target, "from_": source, "active": active and f"{active}d", "every": "20d"}
    via = "lines.order,item" if target == "products" else None
    make_labels(churn.graph, tmp_path / "labels.parquet", **question, via=via)
    train_here(churn.parts, tmp_path / "run", labels=tmp_path / "labels.parquet", **QUICK)
    sizes = []
    for shop, parts in [(make_shop(1), churn.parts), (newer.shop, newer.parts)]:
        expected = askable(shop, target, source, now_of(parts), active and active * DAY)
        assert sorted(row["id"] for row in predict_here(parts, tmp_path / "run")) == sorted(expected)
        sizes.append(len(expected) / len(getattr(shop, target)))
    assert 0 < min(sizes) < 1


def test_evaluate_scores_newer_labels_as_predict_answers_them(churn, newer, tmp_path):
    parts = newer.parts
    rows, _ = make_labels(newer.graph, tmp_path / "labels.parquet", **CHURN)
    scores = evaluate_here(churn.run, graph=parts, labels=tmp_path / "labels.parquet")
    for split in ("val", "test"):
        asked = rows[rows.split == split]
        asked[["id", "time"]].to_parquet(tmp_path / "asked.parquet")
        answers = pd.DataFrame(predict_here(parts, churn.run, tmp_path / "asked.parquet"))
        assert scores[split]["roc_auc"] == pytest.approx(
            reference.roc_auc_score(asked.label, answers.probability), abs=1e-3
        )
        assert scores[split]["accuracy"] == pytest.approx(reference.accuracy_score(asked.label, answers.prediction))
    assert evaluate_here(churn.run) == result_of(churn.run)


@pytest.mark.manual
def test_the_commands_on_two_hosts(churn, tmp_path):
    flags = "--for customers --from orders --within 5d --every 5d --active 4d --label"
    printed = cli("labels", churn.graph, flags, ["count(*) = 0"], "--out", tmp_path / "labels.parquet").stdout
    training = pd.read_parquet(tmp_path / "labels.parquet").query("split == 'train'")
    assert f"train: {len(training):,} labels" in printed and f"{training.label.mean():.1%} positive" in printed

    scores = json.loads(cli("evaluate", churn.run, "--json --local-hosts 2 --device cpu").stdout)
    assert scores["test"] == pytest.approx(result_of(churn.run)["test"], abs=1e-5)
    gs.predict(churn.run, out=tmp_path / "now.parquet", local_hosts=2, device="cpu")
    expected = askable(make_shop(1), "customers", "orders", now_of(churn.parts), 4 * DAY)
    assert sorted(pd.read_parquet(tmp_path / "now.parquet").id) == sorted(expected)
