"""Any cut and any number of hosts give the same reasons, and the same importance."""

import json

import pyarrow.parquet as pq
import pytest

from tests.support import cli, train_here
from tests.trainer.explain.shops import assert_same_reasons, by_prediction, explain_here


def test_another_cut_and_the_real_command_on_two_hosts(typed, tmp_path):
    shares = []
    for parts in (3, 2):
        run = tmp_path / f"run-{parts}"
        train_here(typed.parts(parts), run, hidden=8, epochs=1, dropout=0, shuffle="global")
        columns = json.loads((run / "importance.json").read_text())["columns"]
        shares.append({(entry["table"], entry["column"]): entry["share"] for entry in columns})
    assert shares[0] == pytest.approx(shares[1], abs=2e-3)

    # One rank has a batch more than the other, which must go on serving the authors' learned vectors.
    ids = [row % 90 for row in range(129)]
    (tmp_path / "ids.csv").write_text("id\n" + "\n".join(map(str, ids)))
    flags = "--nodes ids.csv --reasons 1000 --out why.parquet --html why.html --local-hosts 2 --device cpu"
    assert "raises the log odds of the predicted class" in cli("explain", run, flags, cwd=tmp_path).stderr
    found = by_prediction(pq.read_table(tmp_path / "why.parquet"))
    assert_same_reasons(found, explain_here(run, {"id": ids}, reasons=1000), tolerance=1e-2)
    assert (tmp_path / "why.html").read_text().count("Probability of") == len(ids)
