"""The real commands on two hosts give what one process does."""

import json

import pyarrow.parquet as pq
import pytest

from tests.support import cli, train_here
from tests.trainer.explain.shops import assert_same_reasons, by_prediction, explain_here


def test_reasons_and_importance_are_the_same_on_two_hosts(typed, tmp_path):
    """Authors have learned vectors, which each rank must serve while it has nothing to explain."""
    settings = {"model": "rgcn", "hidden": 8, "epochs": 1, "dropout": 0, "shuffle": "global", "global_batch_size": 32}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
    train_here(typed.parts(3), tmp_path / "alone", **settings)
    cli("train", typed.parts(2), "--out run --local-hosts 2 --device cpu", flags, cwd=tmp_path)
    alone, spread = (
        json.loads((tmp_path / run / "importance.json").read_text())["columns"] for run in ("alone", "run")
    )
    shares = [{(entry["table"], entry["column"]): entry["share"] for entry in found} for found in (alone, spread)]
    assert shares[0] == pytest.approx(shares[1], abs=2e-3)

    ids = list(range(0, 51, 3))  # 9 for one rank, which takes two batches, and 8 for the other, which takes one
    (tmp_path / "ids.csv").write_text("id\n" + "\n".join(map(str, ids)))
    flags = "--nodes ids.csv --reasons 1000 --out why.parquet --html why.html --local-hosts 2 --device cpu"
    printed = cli("explain run", flags, cwd=tmp_path)
    assert "raises the log odds of the predicted class" in printed.stderr
    found = by_prediction(pq.read_table(tmp_path / "why.parquet"))
    assert_same_reasons(found, explain_here(tmp_path / "run", {"id": ids}, reasons=1000))
    assert (tmp_path / "why.html").read_text().count("Probability of") == len(ids)
