"""Unknown IDs, bad rows, batches of questions, and kept rows."""

import shutil

import numpy as np
import pandas as pd
import pytest

import graphshard as gs
from tests.support import ROOT, predict_here
from tests.trainer.overlay.shop import Shop

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RATING = {"who": "c1", "what": 100, "at": "2024-03-19 06:00:00", "how": "likes", "stars": 5}
CUSTOMER = {"id": "new", "joined": "2024-03-02", "segment": "trade", "age": 30, "referrer": None}
ORDER = {"number": 5000, "placed": "2024-03-19 06:00:00", "buyer": "c1", "amount": 3.0, "quoted": None}


@pytest.fixture(scope="module")
def loaded(shop_runs):
    with gs.load(shop_runs("forecast")[0], max_kept=600) as model:
        yield model


@pytest.fixture
def model(loaded):
    yield loaded
    loaded.forget()


def probabilities(table):
    return table["probability"].to_pylist()


def test_unknown_ids_are_counted_skipped_or_new(shop_runs, model, tmp_path):
    ids = ["x", "c1", "y", "x"]
    with pytest.raises(gs.InputError, match=r"row 1: .* 2 ID\(s\) in 3 of 4 row\(s\).*--unknown skip.*--unknown new"):
        model.predict(ids)
    with pytest.warns(UserWarning, match=r"skipped 3 of 4 row\(s\), for 2 unknown ID\(s\): 'x', 'y'"):
        assert model.predict(ids, unknown="skip") == model.predict(["c1"])
    assert model.predict(["x"], unknown="skip") == model.predict(["c1"])[:0]
    empty_row = {"customer": [dict.fromkeys(CUSTOMER) | {"id": "x"}]}
    blank, known = probabilities(model.predict(["x", "c1"], new=empty_row))
    assert probabilities(model.predict(ids, unknown="new")) == pytest.approx([blank, known, blank, blank], abs=1e-6)

    run, parts, _ = shop_runs("forecast")
    (tmp_path / "ids.csv").write_text("\n".join(["id", *ids]))
    with pytest.warns(UserWarning, match="ids.csv: skipped 3 of 4"):
        assert [row["id"] for row in predict_here(parts, run, tmp_path / "ids.csv", unknown="skip")] == ["c1"]
    rows = predict_here(parts, run, tmp_path / "ids.csv", unknown="new")
    assert [row["probability"] for row in rows] == pytest.approx([blank, known, blank, blank], abs=1e-6)


def test_an_unknown_end_of_a_new_edge(model):
    new = {"rates": [RATING, RATING | {"what": 777}]}
    with pytest.raises(gs.InputError, match="new rows of rates, row 2: the graph has no product '777'"):
        model.predict(["c1"], new=new)
    assert model.predict(["c1"], new=new, unknown="skip") == model.predict(["c1"], new={"rates": [RATING]})
    blank = {"product": [{"id": 777, "price": 0, "title": None, "tags": None}]}
    assert model.predict(["c1"], new=new, unknown="new") == model.predict(["c1"], new=new | blank)


def test_rows_in_any_form_give_one_answer(model):
    expected = model.predict(["c1"], new={"rates": [RATING]})
    assert expected != model.predict(["c1"]) == model.predict(["c1"], new={"rates": []})
    for rows in (
        pd.DataFrame([RATING]).assign(at=pd.Timestamp(RATING["at"])),
        {name: [value] for name, value in RATING.items()},
        [{name: str(value) for name, value in RATING.items()} | {"what": "100.0", "note": "unused"}],
        [RATING | {"at": 1710828000_000}],
    ):
        assert model.predict(["c1"], new={"edges.rates": rows}) == expected


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"ratings": [RATING]}, "no table 'ratings' for new rows. It has customer, product"),
        ({"edges": [RATING]}, "edges.follows or edges.knows or edges.rates"),
        ({"rates": [{"who": "c1", "what": 100}]}, "no column 'how'. New rows of rates need who, what, how, at, stars"),
        ({"rates": [RATING | {"at": "soon"}]}, "row 1: the time in column 'at' is 'soon'"),
        ({"rates": [RATING | {"stars": "many"}]}, "row 1: column 'stars' has 'many'"),
        ({"rates": [RATING, RATING | {"how": "hates"}]}, "row 2: the parts have no relation 'hates'"),
        ({"rates": [RATING | {"how": [1]}]}, "column 'how' holds list"),
        ({"rates": [RATING | {"who": None}]}, "row 1: the ID in column 'who' is empty"),
        ({"rates": [RATING, RATING | {"what": "x"}]}, "column 'what' must hold values of one type"),
        ({"rates": RATING}, "Give a list of rows"),
        ({"rates": "rates.csv"}, "must be a list of dicts"),
        ({"knows": [{"src": "c1", "dst": "c2", "since": "2024-03-02", "strength": -1}]}, "zero or more"),
        ({"product": [{"id": 7, "price": [1, 2], "title": "", "tags": ""}]}, "2 value.s., and the stored rows have 1"),
        ({"customer": [CUSTOMER | {"id": "c1"}]}, "already has customer 'c1'"),
        ({"customer": [CUSTOMER, CUSTOMER]}, "row 2: ID 'new' is already at .* row 1"),
    ],
)
def test_bad_rows_are_named_and_change_nothing(model, bad, message):
    before = model.predict(["c1"])
    for call in (model.keep, lambda new: model.predict(["c1"], new=new)):
        with pytest.raises(gs.InputError, match=message):
            call({"order": [ORDER]} | bad)
    assert model.kept_count == 0 and model.predict(["c1"]) == before


def test_a_kept_key_must_name_a_row_and_kept_rows_have_a_limit(model):
    with pytest.raises(gs.InputError, match="buyer 'new' is no customer"):
        model.keep({"order": [ORDER | {"buyer": "new"}]})
    before = model.predict(["c1"])
    model.keep({"rates": [RATING] * 599})
    with pytest.raises(gs.InputError, match="keeps 599 rows, and 2 more would pass its limit of 600"):
        model.keep({"rates": [RATING], "order": [ORDER]})
    assert model.kept_count == 599 and model.predict(["c1"]) != before
    model.forget()
    assert model.predict(["c1"]) == before


def test_a_batch_gives_each_question_its_own_answer(model):
    questions = [
        *(gs.Question(ids=[f"c{index}", "c0"][: 1 + index % 2], time="2024-03-15") for index in range(8)),
        gs.Question(ids=["nobody"], time="2024-03-15"),
        gs.Question(ids=["c2", "nobody"], time="2024-03-15", unknown="skip"),
        gs.Question(ids=["c2"], time="2024-02-31"),
        gs.Question(ids=["c2"], time="2031-01-01"),
        gs.Question(ids=["c2", "c3"], time=["2024-03-15"]),
        gs.Question(ids=["c2"], time="13/03/2024"),
        gs.Question(ids=["c2"], time="04/03/2024"),
        gs.Question(ids=["c2"], time=1710400000),
        gs.Question(ids=["c2"], time=1710400000_000),
        gs.Question(ids=["c1"]),
        gs.Question(ids=["c1"], embeds=True),
        gs.Question(ids=["c1"], new={"rates": [RATING | {"at": "2024-04-30 01:00"}]}),
        gs.Question(ids=["new"], new={"customer": [CUSTOMER]}),
        gs.Question(ids=["new"], new={"customer": [CUSTOMER | {"age": 70}]}),
        gs.Question(ids=["new"]),
        gs.Question(ids=["c1", "nobody"], new={"rates": [RATING]}),
        gs.Question(src=["c1"], dst=[100]),
    ]
    failed = []
    for position, found in enumerate(model.answer_all(questions)):
        (alone,) = model.answer_all([questions[position]])
        if isinstance(alone, gs.InputError):
            assert str(found) == str(alone)
            failed.append(position)
        else:
            assert (found.remarks, found.skipped, found.table.schema) == (
                alone.remarks,
                alone.skipped,
                alone.table.schema,
            )
            assert found.table["id"] == alone.table["id"]
            assert probabilities(found.table) == pytest.approx(probabilities(alone.table), abs=1e-6)
    assert failed == [8, 10, 12, 14, 22, 23, 24]


def test_a_later_model_takes_the_kept_rows_that_its_parts_lack(shop_runs, tmp_path, monkeypatch):
    monkeypatch.setattr("graphshard.launcher.api.scoring.kept._LOOSE_PIECES", 8)
    run, like, _ = shop_runs("forecast")
    shop = Shop(3)
    later = "2024-03-26 12:00:00"
    today = {
        "customer": [CUSTOMER],
        "order": [ORDER | {"placed": later}],
        "line": [{"order": 5000, "product": 100, "count": 2.0, "made": None}],
        "follows": [{"src": "c1", "dst": "fresh"}],
        "rates": [RATING | {"at": later}] * 2,
    }
    first = gs.load(run, graph=shop.parts(tmp_path / "first", 0, like=like))
    first.keep(shop.rows(1), unknown="skip")
    first.keep(today)
    parts = shop.parts(tmp_path / "second", 0, 1, like=like)
    second = gs.load(run, graph=parts)
    assert second.keep_from(first) == 6
    for _ in range(9):
        first.keep({"rates": [RATING | {"at": later, "who": "new"}]})
    first.close()
    assert (second.keep_from(first), second.keep_from(first), second.kept_count) == (9, 0, 15)
    ids = ["new", "c0", "c1", "c2"]
    assert probabilities(second.predict(ids)) == pytest.approx(
        probabilities(
            gs.load(run, graph=parts).predict(
                ids, new=today | {"rates": today["rates"] + [RATING | {"at": later, "who": "new"}] * 9}
            )
        ),
        abs=1e-6,
    )
    assert gs.load(run, graph=parts).keep_from(second) == 15


def test_earlier_parts_take_unknown_ids_and_refuse_new_rows(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1/typed", tmp_path / "copy")
    model = gs.load(folder / "run", graph=folder / "parts")
    assert np.isfinite(model.predict(["nobody"], unknown="new")["score"]).all()
    with pytest.raises(gs.InputError, match=r"earlier release.*--like"):
        model.keep({"paper": [{"id": 1}]})
