"""No encoder depends on held-out rows or on the future, and `auto` takes no column that gives the answer away."""

import numpy as np
import pytest

from tests.partition.encode.test_encode import by_column, kinds
from tests.partition.values.test_labels import node_table
from tests.support import cut_files, read_back, read_with_remarks

ROWS = 200
SPLIT = np.array(["train"] * 120 + ["val"] * 40 + ["test"] * 40)
DAYS = np.datetime64("2024-01-01") + np.arange(ROWS)
COINS = np.random.default_rng(0).integers(2, size=ROWS)


def with_encode(files, encode, more=""):
    nodes = f"nodes: {{n: {{file: nodes.csv, encode: {encode}, {more}}}}}"
    return {**files, "graph.yaml": nodes + "\nedges: {e: {file: edges.csv}}"}


@pytest.mark.parametrize("is_timed", [False, True])
def test_held_out_rows_change_no_encoder(tmp_path, is_timed):
    random = np.random.default_rng(1)
    past = {
        "amount": random.integers(100, size=ROWS),
        "size": random.integers(100, size=ROWS),
        "brand": random.choice(["a", "b", "c"], ROWS),
        "genres": random.choice(["a|b", "b", "c|a"], ROWS),
        "member": random.choice(["yes", "no"], ROWS),
        "born": DAYS - random.integers(9000, 9900, size=ROWS),
        "constant": ["x"] * ROWS,
        "empty": [""] * ROWS,
    }
    future = {
        "amount": ["1e9", "", "inf", "<5"],
        "size": ["007", "large"],
        "brand": ["d", "NA", ""],
        "genres": ["x,y", "z"],
        "member": ["", "maybe"],
        "born": ["1999-01-01 10:30", "9999-12-31", "2030-01-01"],
        "constant": ["y"],
        "empty": ["1", "2"],
    }
    changed = {name: [*cells[:120], *np.resize(future[name], 80)] for name, cells in past.items()}
    roles = {"label": COINS, "t": DAYS} if is_timed else {"label": COINS, "split": SPLIT}
    options = {"time": "t", "val_from": str(DAYS[120]), "test_from": str(DAYS[160])} if is_timed else {}
    first, second = (
        read_back(cut_files(tmp_path, node_table(**roles, **columns), encode="auto", **options))
        for columns in (past, changed)
    )
    assert list(kinds(first)) == ["amount", "size", "brand", "genres", "member", "born"]
    assert first.manifest.node_types[0].features == second.manifest.node_types[0].features
    assert [node.x for node in first.nodes[:120]] == [node.x for node in second.nodes[:120]]
    assert first.manifest.node_types[0].features.encoders[0].mean == past["amount"][:120].mean()


def test_odd_cells_that_only_held_out_rows_have(tmp_path):
    files = node_table(label=COINS, split=SPLIT, amount=[*range(ROWS - 3), "<5", "inf", "unknown"])
    graph, remarks = read_with_remarks(tmp_path, files, encode="auto")
    rows = by_column(graph)["amount:number"]
    assert rows[-3:].tolist() == [rows[5].tolist(), rows[119].tolist(), [0]]
    assert "line 201: column 'amount' has 'unknown', which is not a number" in remarks


def test_auto_leaves_out_a_date_after_its_rows_time(tmp_path):
    later_if_held_out = np.where(SPLIT == "train", DAYS - 5, DAYS + 5)
    files = node_table(
        label=COINS,
        split=SPLIT,
        rented=DAYS,
        returned=DAYS + (np.arange(ROWS) == 7),
        paid=[f"{day} 18:30" for day in DAYS],
        due=later_if_held_out,
    )
    graph, remarks = read_with_remarks(tmp_path, with_encode(files, "auto", "time: rented"))
    assert kinds(graph) == {"paid": "date", "due": "date"}
    assert "returned (has dates after its rows' own time)" in remarks
    assert by_column(graph)["due:date"].any(axis=1).tolist() == (SPLIT == "train").tolist()

    named = read_back(cut_files(tmp_path, with_encode(files, "{returned: auto, due: date}", "time: rented")))
    assert kinds(named) == {"returned": "date", "due": "date"}
    assert by_column(named)["due:date"].any(axis=1).all()


def test_auto_leaves_out_a_later_unix_time(tmp_path):
    seconds = DAYS.astype("M8[s]").astype(int) + 60
    files = node_table(t=seconds, closed=seconds + 500, opened=seconds - 500)
    assert kinds(read_back(cut_files(tmp_path, files, encode="auto", time="t"))) == {"opened": "number"}


def test_a_table_without_times_may_not_tell_of_the_held_out_period(tmp_path):
    files = node_table(born=DAYS - 9000, last_login=DAYS)
    files["edges.csv"] = "src,dst,t\n" + "".join(f"{i},0,{day}\n" for i, day in enumerate(DAYS))
    files = with_encode(files, "auto", "time: none")
    graph = read_back(cut_files(tmp_path, files, time="t", val_from=str(DAYS[120])))
    assert kinds(graph) == {"born": "date"}


NOISE = np.random.default_rng(2).normal(size=ROWS)
DISGUISES = {
    "status": np.array(["active", "churned"])[COINS],
    "flag": np.array(["no", "yes"])[COINS],
    "reason": [f"r{row % 7}" if coin else "" for row, coin in enumerate(COINS)],
    "refund": np.round(COINS * (5 + np.abs(NOISE)), 4),
    "score": np.round(COINS * 10 + NOISE, 4),
    "left_on": [day if coin else "" for day, coin in zip(DAYS, COINS, strict=True)],
    "tags": [f"t{row % 31}|t{row % 7}" + "|gone" * coin for row, coin in enumerate(COINS)],
}


def test_auto_leaves_out_a_column_that_determines_the_label(tmp_path):
    honest = {
        "noise": np.round(NOISE, 4),
        "hint": np.round(COINS * 2 + NOISE, 4),
        "shop": [f"s{row % 30}" for row in range(ROWS)],
        "held_out_only": np.where(SPLIT == "train", np.arange(ROWS) % 2, COINS),
    }
    files = node_table(label=COINS, split=SPLIT, **DISGUISES, **honest)
    graph, remarks = read_with_remarks(tmp_path, files, encode="auto")
    assert list(kinds(graph)) == list(honest)
    assert all(f"{name} (by itself determines the label)" in remarks for name in DISGUISES)
    named = read_back(cut_files(tmp_path, with_encode(files, "{status: auto, score: number}")))
    assert kinds(named) == {"status": "category", "score": "number"}


def test_a_regression_label_in_another_unit_is_left_out(tmp_path):
    files = node_table(label=NOISE, split=SPLIT, cents=NOISE * 100, log=np.exp(-NOISE), hint=NOISE + COINS)
    assert list(kinds(read_back(cut_files(tmp_path, files, encode="auto")))) == ["hint"]


def test_a_table_that_begins_late_has_features_that_depend_on_earlier_rows_alone(tmp_path):
    def late_rows(amounts, **options):
        files = with_encode(node_table(t=DAYS[120:], amount=amounts), "auto", "time: t")
        files["edges.csv"] = "src,dst,t\n" + "".join(f"0,1,{day}\n" for day in DAYS[:100].repeat(3))
        files["graph.yaml"] = files["graph.yaml"].replace("edges.csv", "edges.csv, from: m, to: m, time: t")
        files["graph.yaml"] = files["graph.yaml"].replace("nodes: {", "nodes: {m: {}, ")
        parts = cut_files(tmp_path, files, **options)
        nodes = sorted((node for node in read_back(parts).nodes if node.type == "n"), key=lambda node: node.id)
        return parts, np.array([node.x for node in nodes])

    amounts = np.arange(80.0)
    parts, rows = late_rows(amounts)
    blank = np.flatnonzero(rows[:, 0])[0]
    assert blank in (20, 21)
    np.testing.assert_allclose(rows[blank:50, 0], (amounts[blank:50] - 9.5) / amounts[:20].std(), rtol=1e-6)
    for first_changed in (5, 30):
        changed = late_rows(np.where(amounts < first_changed, amounts, -amounts))[1]
        assert np.array_equal(changed[:first_changed], rows[:first_changed])
    assert np.array_equal(late_rows(amounts, like=parts)[1], rows)
