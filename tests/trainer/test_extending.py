"""The examples of a new model and a new kind of label work as the page gives them: one file and one line each."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.trainer.config import label_kinds, models
from tests.support import ROOT, cut_files, predict_here, result_of, table, train_here

PAGE = ROOT / "CONTRIBUTING.md"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Does what the section under a heading says: saves its file, and adds its line to the registry."""
    added = []

    def follow_section(heading, registry_module, registry):
        section = re.search(rf"^#+ {heading}\n(.*?)(?=^## |\Z)", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]
        code, line = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
        assert len(line.splitlines()) == 1
        path = Path(code.splitlines()[0].removeprefix("# "))
        (tmp_path / path.name).write_text(code)
        package = importlib.import_module(".".join(["graphshard", *path.parent.parts]))
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        added.append(f"{package.__name__}.{path.stem}")
        for name, spec in eval("{" + line + "}", vars(registry_module)).items():
            monkeypatch.setitem(registry, name, spec)

    yield follow_section
    for name in added:
        sys.modules.pop(name, None)


def test_a_new_model(follow, plain, molecules, timed, tmp_path):
    follow("A new model", models, models.MODELS)
    small = {"model": "average", "hidden": 8, "epochs": 1}
    train_here(plain.parts(2), tmp_path / "run", **small | {"epochs": 10}, lr=0.05, calibrate=False)
    assert result_of(tmp_path / "run")["test"]["accuracy"] > 0.6

    joined = np.eye(240)
    np.add.at(joined, (plain.dst, plain.src), 1)
    average = torch.from_numpy(joined / joined.sum(1, keepdims=True)).float()
    with gs.load(tmp_path / "run", device="cpu") as model, torch.no_grad():
        first, second = (layer.linear for layer in model.module.layers)
        expected = second(average @ first(average @ torch.from_numpy(plain.x)).relu()).softmax(1)
        found = model.predict([f"n{row}" for row in range(240)])["probabilities"].to_pylist()
    np.testing.assert_allclose(found, expected, atol=1e-5)

    train_here(molecules.parts(2), tmp_path / "graphs", **small)
    train_here(timed.parts(2, edge_split="0.8,0.1,0.1"), tmp_path / "links", **small, task="link")
    assert "roc_auc" in result_of(tmp_path / "graphs")["test"] and "roc_auc" in result_of(tmp_path / "links")["test"]


def test_a_new_kind_of_label(follow, tmp_path):
    follow("A new kind of label", label_kinds, label_kinds.LABEL_KINDS)
    random = np.random.default_rng(0)
    rows = np.arange(300)
    x = random.normal(size=300).round(3)
    counts = random.poisson(np.exp(1 + x))
    split = np.array(["train", "val", "test"])[rows % 3]
    files = {"nodes.csv": table("id,x,label,split", rows, x, counts, split), "edges.csv": table("src,dst", rows, rows)}
    parts = cut_files(tmp_path, files, features="x", label_kind="regression")
    train_here(parts, tmp_path / "run", label_kind="count", fanout=[1], epochs=40, lr=0.1)

    by_id = {row["id"]: row["prediction"] for row in predict_here(parts, tmp_path / "run")}
    predicted = np.array([by_id[row] for row in rows])
    error = abs(predicted - counts)[split == "test"].mean()
    assert predicted.min() > 0
    assert result_of(tmp_path / "run")["test"]["mae"] == pytest.approx(error, rel=1e-4)
    assert error < 0.75 * abs(counts.mean() - counts)[split == "test"].mean()
