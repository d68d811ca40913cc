"""Encoders and remarks are the same however a table's rows are divided among workers."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from graphshard.partition.encode import label_probe, statistics
from graphshard.partition.encode.fit import ColumnRequest, fit_encoders
from graphshard.partition.encode.rows import Piece, RowFacts
from graphshard.partition.tables.table import Table
from tests.partition.values.test_labels import node_table
from tests.workers import on_workers

ROWS = 900


def mixed_columns(random, labels):
    days = np.datetime64("2015-01-01") + random.integers(900, size=ROWS)
    return {
        "amount": np.where(random.random(ROWS) < 0.01, "<5", random.lognormal(0, 3, ROWS).round(4).astype(str)),
        "age": np.where(np.arange(ROWS) == 700, "", random.integers(90, size=ROWS).astype(str)),
        "shop": [f"s{shop}" for shop in random.zipf(1.3, ROWS)],
        "tags": ["|".join(f"t{tag}" for tag in random.integers(90, size=n)) for n in random.poisson(2, ROWS)],
        "note": [f"a {word}" for word in random.integers(10**6, size=ROWS)],
        "born": np.where(
            random.random(ROWS) < 0.02, random.choice(["1900-01-01", "9999-12-31"], ROWS), days.astype(str)
        ),
        "status": np.array(["open", "closed"])[labels],
        "late": [""] * (ROWS - 40) + ["yes", "no"] * 20,
    }


@pytest.mark.parametrize("seed", range(3))
def test_any_division_gives_the_same_encoders(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(statistics, "_COUNTERS", 100)
    monkeypatch.setattr(statistics, "_RAREST_SHARE", 99)
    monkeypatch.setattr(statistics, "_COMMON_SHARE", 40)
    monkeypatch.setattr(statistics, "_BUCKETS", 64)
    monkeypatch.setattr(label_probe, "_MOST_ROWS", 300)
    monkeypatch.setattr(label_probe, "_LEAST_ROWS", 300)
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=ROWS)
    is_fitted = random.random(ROWS) < 0.8
    columns = mixed_columns(random, labels)
    (tmp_path / "nodes.csv").write_text(node_table(**columns)["nodes.csv"])
    (whole,) = Table(tmp_path, "nodes.csv", ["id"], None).chunks(list(columns))

    def fitted(starts):
        spans = [slice(first, last) for first, last in pairwise([0, *starts, ROWS])]

        def fit(group):
            span = spans[group.rank]
            own = SimpleNamespace(kind="class", known=labels[span] >= 0, take=labels[span].__getitem__)
            facts = RowFacts(fitted=is_fitted[span], labels=own, is_training=is_fitted[span])
            pieces = [Piece.of(whole.select(span), 0, facts)] if span.stop > span.start else []
            return fit_encoders(list(map(ColumnRequest, columns)), lambda *_: iter(pieces), facts, "nodes", group)

        return on_workers(len(spans), fit)

    ((encoders, remarks),) = fitted([])
    by_name = {encoder.column: encoder for encoder in encoders}
    assert by_name["amount"].quantiles and by_name["shop"].coded_values and by_name["born"].placeholder_days
    assert "status (by itself determines the label)" in remarks[-1]
    for starts in ([0], [301, 302], [0, *sorted(random.integers(ROWS, size=2)), ROWS]):
        assert fitted(starts) == [(encoders, remarks)] * (len(starts) + 1)
