"""Scores with new rows equal those from `partition --like` on all the rows and then `predict --graph`."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import graphshard as gs
from tests.server.served.hosts import served_here
from tests.support import cli, cut, predict_here, train_here, write_atomically
from tests.trainer.overlay.conftest import HISTORY, MODELS, SMALL
from tests.trainer.overlay.shop import START, TIMED, Shop

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def cuts(tmp_path_factory):
    """From a seed, a graph.yaml and the training parts to a shop, its stored parts, and the parts of all its rows."""

    @cache
    def make(seed, spec, like):
        folder = tmp_path_factory.mktemp("cuts")
        shop = Shop(seed, spec)
        return shop, shop.parts(folder / "old", 0, count=2, like=like), shop.parts(folder / "all", 0, 1, 2, like=like)

    return make


def questions_of(name, shop):
    """Columns that ask about every customer, old and new, at several times."""
    ids = [row["id"] for _, row in shop.tables["customer"]]
    if name == "vectors":
        return {"src": ids * 3, "dst": [100 + row % 10 for row in range(3 * len(ids))]}
    if shop.spec is not TIMED:
        return {"id": ids}
    hours = np.random.default_rng(0).integers(8, 4 * 20, 4 * len(ids)) * 6
    times = [None] * len(ids) + [str(START + np.timedelta64(hour, "h")) for hour in hours]
    if name != "link":
        return {"id": ids * 5, "time": times}
    return {"src": ids * 5, "dst": [100 + row % 10 for row in range(len(times))], "time": times}


def ask(model, columns, **settings):
    if "id" in columns:
        return model.predict(columns["id"], time=columns.get("time"), **settings)
    return model.predict_pairs(columns["src"], columns["dst"], time=columns.get("time"), **settings)


def scores(rows):
    rows = rows.to_pylist() if isinstance(rows, pa.Table) else rows
    return np.array([row.get("probability", row["score"]) for row in rows])


def written(path, columns):
    pq.write_table(pa.table(columns), path)
    return path


def assert_equal(found, expected):
    np.testing.assert_allclose(scores(found), scores(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "seed"), [*((name, 1) for name in MODELS), ("link", 2)])
def test_new_rows_give_the_scores_of_new_parts(shop_runs, cuts, tmp_path, name, seed):
    run, like, spec = shop_runs(name)
    shop, stored, whole = cuts(seed, spec, like)
    columns = questions_of(name, shop)
    queries = written(tmp_path / "queries.parquet", columns)
    expected = predict_here(whole, run, queries)

    files = shop.write(tmp_path / "new", 1, 2)
    assert_equal(predict_here(stored, run, queries, new=list(files.items())), expected)
    model = gs.load(run, graph=stored)
    assert_equal(ask(model, columns, new=shop.rows(1, 2)), expected)

    # Kept rows come a few at a time, with calls between them, and a call's own rows lie on top of them.
    for table, rows in shop.rows(1).items():
        for start in range(0, len(rows), 25):
            model.keep({table: rows[start : start + 25]}, unknown="skip")
            model.warm_up()
    assert_equal(ask(model, columns, new=shop.rows(2)), expected)
    without = ask(model, columns, unknown="new")
    assert np.mean(abs(scores(without) - scores(expected)) > 1e-4) > 0.5

    # In one batch, each question sees its own rows and no other's.
    names = {"id": "ids", "src": "src", "dst": "dst", "time": "time"}
    arguments = {names[key]: values for key, values in columns.items()}
    sent = gs.Question(**arguments, new=shop.rows(2))
    first, second, third = model.answer_all([sent, gs.Question(**arguments, unknown="new"), sent])
    assert_equal(first.table, expected)
    assert_equal(second.table, without)
    assert_equal(third.table, expected)

    model.keep(shop.rows(2), unknown="skip")
    assert_equal(ask(model, columns), expected)


def test_new_orders_are_scored_at_their_own_times_beside_int8_parts(tmp_path):
    shop = Shop(7, TIMED.replace("id: number,", "id: number, label: {column: amount, above: 50},"))
    stored = shop.parts(tmp_path / "old", 0, val_from="2024-03-14", feature_dtype="int8")
    whole = shop.parts(tmp_path / "all", 0, 1, 2, like=stored)
    train_here(stored, tmp_path / "run", model="sage", fanout="4,4", sampling="latest", **SMALL, **HISTORY)
    expected = predict_here(whole, tmp_path / "run")
    model = gs.load(tmp_path / "run")
    model.keep(shop.rows(1), unknown="skip")
    assert_equal(model.predict([row["id"] for row in expected], new=shop.rows(2)), expected)
    assert any(row["placed"] is None for row in shop.rows(0)["order"])  # these stand after the last new row


def test_partners_include_new_nodes_and_leave_out_new_edges(shop_runs, cuts, tmp_path):
    run, like, spec = shop_runs("link")
    shop, stored, whole = cuts(1, spec, like)
    expected = predict_here(whole, run, top_k=2)
    ids = list(dict.fromkeys(row["src"] for row in expected))
    model = gs.load(run, graph=stored)
    model.predict([shop.rows(0)["customer"][0]["id"]], new={"product": shop.rows(1)["product"]})  # at an earlier time
    model.keep(shop.rows(1), unknown="skip")
    files = shop.write(tmp_path / "new", 1, 2)
    in_python = model.predict(ids, top_k=2, new=shop.rows(2)).to_pylist()
    for found in (in_python, predict_here(stored, run, top_k=2, new=list(files.items()))):
        assert [(row["src"], row["dst"]) for row in found] == [(row["src"], row["dst"]) for row in expected]
        assert_equal(found, expected)
    assert {row["dst"] for row in expected} - {row["id"] for row in shop.rows(0)["product"]}


def test_servers_give_the_same_scores_and_no_file_is_written(shop_runs, cuts, tmp_path, monkeypatch):
    run, like, spec = shop_runs("forecast")
    shop, stored, whole = cuts(1, spec, like)
    columns = questions_of("forecast", shop)
    expected = predict_here(whole, run, written(tmp_path / "queries.parquet", columns))
    changed = run.stat().st_mtime_ns
    with served_here(stored, 2, tmp_path) as servers:
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
        monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
        for where in ({"servers": servers}, {"graph": stored}):
            with gs.load(run, **where) as model:
                model.keep(shop.rows(1), unknown="skip")
                assert_equal(ask(model, columns, new=shop.rows(2)), expected)
                assert bool(model._scorer.graph.local.parts) == ("graph" in where)
                with open("/proc/self/maps") as maps:
                    assert f"{run}/checkpoints" in maps.read()
    assert run.stat().st_mtime_ns == changed and not (tmp_path / "absent").exists()


def test_the_command_on_two_hosts(shop_runs, cuts, tmp_path):
    run, like, spec = shop_runs("untimed")
    shop, stored, whole = cuts(1, spec, like)
    flags = [f"--new={name}={file}" for name, file in shop.write(tmp_path / "new", 1, 2).items()]
    cli("predict", run, "--graph", stored, *flags, "--local-hosts 2 --device cpu --out", tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet").sort_by("id")
    expected = pa.Table.from_pylist(predict_here(whole, run)).sort_by("id")
    assert found["id"].to_pylist() == expected["id"].to_pylist()
    assert_equal(found, expected)


def test_a_new_small_graph(molecules, tmp_path):
    parts = molecules.parts(2)
    train_here(parts, tmp_path, model="gin", hidden=8, epochs=1)
    model = gs.load(tmp_path, graph=parts)
    size = int(molecules.sizes[0])  # the first molecule is a ring
    atoms = [{"id": 1000 + index, "molecule": "twin", "one": 1.0} for index in range(size)]
    bonds = [{"src": 1000 + index, "dst": 1000 + (index + 1) % size, "order": 1.0} for index in range(size)]
    twin = model.embed(["twin"], new={"atom": atoms, "bond": bonds})
    np.testing.assert_allclose(twin, model.embed(["m0"]), atol=1e-5)
    for new, message in [
        ({"atom": atoms, "bond": [{**bonds[0], "dst": 0}]}, "does not join two new nodes of one graph"),
        ({"atom": [{**atoms[0], "molecule": "m0"}]}, "'m0' is there already"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            model.predict(["m0"], new=new)


def test_edge_tables_that_are_keys_and_dates_that_only_the_stored_rows_explain(tmp_path):
    """Lines take their order's time through an edge table. 02/03/2024 is in March, as 13/03/2024 shows."""
    old = {
        "order": "id,day,label\n" + "".join(f"o{day},{day:02}/03/2024,{day % 2}\n" for day in range(1, 21)),
        "line": "id,size\n" + "".join(f"l{day},{day}\n" for day in range(1, 21)),
        "of": "src,dst\n" + "".join(f"l{day},o{day}\n" for day in range(1, 21)),
        "item": "src,dst\n" + "".join(f"p{day % 2},l{day}\n" for day in range(1, 21)),
        "views": "src,dst\n" + "".join(f"p{day % 2},o{day}\n" for day in range(1, 21)),
    }
    new = {
        "order": [{"id": "x", "day": "02/03/2024", "label": 1}],
        "line": [{"id": "y", "size": 50}],
        "of": [{"src": "y", "dst": "x"}],
        "item": [{"src": "p1", "dst": "y"}],
    }
    spec = """
nodes: {order: {file: order.csv, time: day}, line: {file: line.csv, features: [size]}, product: {}}
edges:
  of: {file: of.csv, from: line, to: order}
  item: {file: item.csv, from: product, to: line, reverse: true}
  views: {file: views.csv, from: product, to: order}
"""
    for name, rows in (("old", {}), ("all", new)):
        (tmp_path / name).mkdir()
        for table, text in old.items():
            added = "".join(",".join(map(str, row.values())) + "\n" for row in rows.get(table, []))
            write_atomically(tmp_path / name / f"{table}.csv", text + added)
        (tmp_path / name / "graph.yaml").write_text(spec)
        cut(tmp_path / name / "graph.yaml", tmp_path / name / "parts", split="0.6,0.2,0.2")
    train_here(tmp_path / "old/parts", tmp_path / "run", model="sage", hidden=8, epochs=1, fanout="all,all")
    ids = ["o1", "o3", "o19"]
    model = gs.load(tmp_path / "run")
    found = model.embed(ids, new=new)
    np.testing.assert_allclose(found, gs.load(tmp_path / "run", graph=tmp_path / "all/parts").embed(ids), atol=1e-5)
    assert_equal(model.predict(ids, new=new), gs.load(tmp_path / "run", graph=tmp_path / "all/parts").predict(ids))
    assert (abs(scores(model.predict(ids, new=new)) - scores(model.predict(ids))) > 1e-5).tolist() == [
        False,
        True,
        True,
    ]
