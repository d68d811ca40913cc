"""Each class's scores, held to scikit-learn's, and `compare`."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from graphshard.launcher.report.breakdown import breakdown_sections
from graphshard.partition.store.manifest import Labels
from graphshard.trainer.tasks.tally import Tally
from tests.support import cli, cut_files, predict_here, result_of, table, train_here


class Alone:
    sum = staticmethod(np.array)


def breakdown(run):
    return json.loads((run / "breakdown.json").read_text())


def test_classes_confusion_and_baseline(typed, tmp_path):
    train_here(typed.parts(2), tmp_path, hidden=8, epochs=2)
    names, found = np.array(["db", "ml", "os"]), breakdown(tmp_path)
    said = {row["id"]: row["prediction"] for row in predict_here(typed.parts(2), tmp_path)}
    test = np.flatnonzero(typed.split == "test")
    truth, predicted = names[typed.label[test]], [said[row] for row in test]
    assert found["confusion"] == metrics.confusion_matrix(truth, predicted).tolist()
    expected = metrics.precision_recall_fscore_support(truth, predicted, zero_division=0)
    np.testing.assert_allclose(
        [[c[k] for c in found["classes"]] for k in ("precision", "recall", "f1", "count")], expected
    )
    usual = names[np.bincount(typed.label[typed.split == "train"]).argmax()]
    assert found["baseline"] == {"answer": [usual], "metrics": {"accuracy": pytest.approx((truth == usual).mean())}}


@given(st.integers(0, 1000))
def test_several_labels_and_numbers(seed):
    random = np.random.default_rng(seed)
    outputs, (truth, training) = random.normal(size=(30, 3)), (random.random((2, 30, 3)) < [0.2, 0.5, 0.8]) * 1.0
    tally = Tally(Labels(kind="multilabel", names=["a", "b", "c"]))
    for span in (slice(0, 7), slice(7, None)):
        tally.add(outputs[span], truth[span])
    found, guess = tally.summary(tally.frequencies(training), Alone), np.tile(training.mean(0) > 0.5, (30, 1))
    assert [c["f1"] for c in found["classes"]] == pytest.approx(metrics.f1_score(truth, outputs > 0, average=None))
    assert found["baseline"]["metrics"]["micro_f1"] == pytest.approx(metrics.f1_score(truth, guess, average="micro"))

    tally, truth[0, 0] = Tally(Labels(kind="regression", names=["a", "b", "c"], mean=[1, 2, 3], spread=[1] * 3)), np.nan
    tally.add(outputs, truth)
    errors = truth - [1, 2, 3]
    expected = {"rmse": np.nanmean(errors**2) ** 0.5, "mae": np.nanmean(abs(errors))}
    assert tally.summary(tally.frequencies(training), Alone)["baseline"]["metrics"] == pytest.approx(expected)


def test_many_classes_with_markup_in_their_names_and_no_test_split(tmp_path):
    rows = np.arange(160)
    nodes = table("id,label,split", rows, [f"<b>{row % 40}" for row in rows], np.where(rows < 120, "train", "val"))
    parts = cut_files(tmp_path, {"edges.csv": table("src,dst", rows, rows[::-1]), "nodes.csv": nodes})
    train_here(parts, run := tmp_path / "run", hidden=4, epochs=3, lr=0.5)
    assert np.trace(breakdown(run)["confusion"]) / 40 == pytest.approx(result_of(run)["val"]["accuracy"])
    page = "".join(breakdown_sections(run))
    assert "<b>" not in page and "&lt;b&gt;0, would score accuracy 0.0250 on the val split" in page
    assert "the 30 largest of 40 classes" in page


def test_compare(plain, tmp_path):
    runs = [tmp_path / name for name in ("<small>", "wide", "stopped")]
    for run, hidden in zip(runs, (4, 16, 4), strict=True):
        config = train_here(plain.parts(2), run, hidden=hidden, epochs=2)._config.model_dump()
        (run / "run.json").write_text(json.dumps({"parts": "parts", "config": config, "cluster": {}}))
    (runs[2] / "metrics.json").unlink()
    printed = cli("compare", [run.name for run in runs], "--html page.html", cwd=tmp_path).stdout
    accuracies = [f"{result_of(run)['test']['accuracy']:.4f}" for run in runs[:2]]
    rows = [re.split(r"  +", line) for line in printed.splitlines()]
    assert ["--hidden", "4", "16", "4"] in rows and ["test accuracy", *accuracies] in rows
    assert "--lr" not in printed and "unfinished" in printed
    page = (tmp_path / "page.html").read_text()
    assert "<small>" not in page and "&lt;small&gt;" in page and f"<td>{accuracies[1]}</td>" in page
    assert (page.count("<svg"), page.count("<polyline")) == (3, 9)
    assert "holds no run.json" in cli("compare", runs[0], tmp_path, status=2).stderr
    assert "an .html file" in cli("compare --html", runs[0], runs[1], status=2).stderr
