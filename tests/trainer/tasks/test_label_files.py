"""`train --labels`, and `predict --nodes` for node models."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics as reference

import graphshard as gs
from tests.support import ROOT, cli, cut_files, losses, predict_here, result_of, table, train_here

SMALL = {"fanout": [1], "sampling": "latest", "hidden": 16, "dropout": 0, "batch_size": 100, "lr": 0.03}
DAYS = np.datetime64("2024-01-01") + np.arange(61)


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    """Each user posts a mood every day. A label says what the user's mood was the day before."""
    folder, mood = tmp_path_factory.mktemp("moods"), np.random.default_rng(0).integers(2, size=(20, 60))
    user, day = np.divmod(np.arange(1200), 60)
    files = {
        "users.csv": table("userId,joined,one", [f"u{i}" for i in range(20)], ["2023-12-01"] * 20, [1] * 20),
        "posts.csv": table("id,userId,date,mood", range(1200), [f"u{i}" for i in user], DAYS[day], mood.ravel()),
        "graph.yaml": "nodes:\n  user: {file: users.csv, id: userId, time: joined, features: [one]}\n"
        "  post: {file: posts.csv, time: date, features: [mood], links: {userId: user}}\n",
    }
    split = np.array(["train", "val", "test"])[np.digitize(day, [40, 48])]
    return cut_files(folder, files, 2), np.array([f"u{i}" for i in user]), day, mood.ravel(), split


def label_file(path, moods, delay=1, names=("sad", "glad"), header="userId,date,label,split"):
    _, users, day, mood, split = moods
    path.write_text(table(header, users, DAYS[day + delay], np.take(names, mood), split))
    return str(path)


@pytest.mark.parametrize(("delay", "low", "high"), [(1, 0.99, 1), (0, 0.38, 0.62)])
def test_a_label_is_learned_from_its_past_alone(moods, tmp_path, delay, low, high):
    parts, users, day, mood, split = moods
    train_here(parts, run := tmp_path / "run", **SMALL, epochs=3, labels=label_file(tmp_path / "l.csv", moods, delay))
    test = result_of(run)["test"]
    assert low <= test["accuracy"] <= high
    (nodes := tmp_path / "n.csv").write_text(
        table("id,timestamp", users[split == "test"], DAYS[day + delay][split == "test"])
    )
    rows = predict_here(parts, run, nodes)
    assert [row["id"] for row in rows] == users[split == "test"].tolist()
    glad = [row["score"] if row["prediction"] == "glad" else 1 - row["score"] for row in rows]
    assert test["roc_auc"] == pytest.approx(reference.roc_auc_score(mood[split == "test"], glad), abs=1e-3)
    if delay:  # with no time given, as of now
        latest = {row["id"]: row["prediction"] == "glad" for row in predict_here(parts, run)}
        assert latest == dict(zip(users[day == 59], mood[day == 59] == 1, strict=True))


def test_numbers(moods, tmp_path):
    labels = label_file(tmp_path / "l.csv", moods, names=(10, 30))
    train_here(moods[0], tmp_path / "run", **SMALL, epochs=4, labels=labels, label_kind="regression")
    assert result_of(tmp_path / "run")["test"]["mae"] < 2


def test_they_train_as_the_same_labels_in_the_parts_do(tmp_path):
    random = np.random.default_rng(0)
    split, label = random.choice(["train", "val", "test", ""], 50), random.choice(["a|b", "a", "b|c"], 50)
    files = {
        "edges.csv": table("src,dst", *random.integers(50, size=(2, 300))),
        "nodes.csv": table("id,label,split", range(50), label, split),
        "x.npy": random.normal(size=(50, 4)),
    }
    (tmp_path / "nodes.csv").write_text(files["nodes.csv"])
    parts, settings = cut_files(tmp_path, files, 2), {"fanout": [3, 3], "hidden": 8, "dropout": 0, "epochs": 3}
    train_here(parts, stored := tmp_path / "stored", **settings, precision="float64")
    train_here(
        parts, listed := tmp_path / "listed", **settings, precision="float64", labels=str(tmp_path / "nodes.csv")
    )
    assert losses(listed) == pytest.approx(losses(stored), abs=1e-9)
    assert result_of(listed)["test"] == pytest.approx(result_of(stored)["test"])
    (nodes := tmp_path / "n.csv").write_text("id\n7\n3\n7\n")
    every = {row["id"]: row for row in predict_here(parts, stored, embeddings=True)}
    for row, node in zip(predict_here(parts, listed, nodes, embeddings=True), (7, 3, 7), strict=True):
        assert row["id"] == node and row["prediction"] == every[node]["prediction"]
        assert row["embedding"] == pytest.approx(every[node]["embedding"], abs=1e-6)


def test_released_parts_take_them_and_an_id_may_repeat(tmp_path):
    parts = shutil.copytree(next((ROOT / "tests/fixtures/format-1").glob("**/part-0000")).parent, tmp_path / "parts")
    ids = pq.read_table(parts / "part-0000/ids-0.parquet")["id"].to_pylist()[:1] * 4
    (labels := tmp_path / "l.csv").write_text(table("name,label,split", ids, "xxxy", ["train"] * 4))
    with gs.connect(parts) as job:
        target = next(iter(job.schema.num_nodes))
    train_here(
        parts, run := tmp_path / "run", labels=str(labels), target=target, hidden=8, dropout=0, epochs=40, lr=0.02
    )
    (row,) = (row for row in predict_here(parts, run) if row["id"] == ids[0])
    assert row["prediction"] == "x" and row["score"] == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "userId,date,label,split\nu1,2024-01-05,1,train\nnobody,2024-01-05,0,val\n",
            "row 3: the graph has no user 'nobody'",
        ),
        ("userId,date,label,split\nu1,2023-01-05,1,train\n", "row 2: the label is of 2023-01-05, and its node exists"),
        ("userId,date,label,split\nu1,,1,train\n", "line 2: the label has no time"),
        ("userId,date,label,split\nu1,2024-01-05,1,train\nu2,2024-01-05,,val\n", "line 3: the row is in the val split"),
        ("userId,date,label,split\nu1,17,1,train\n", "which is not a date"),
        ("userId,date,time,label,split\nu1,2024-01-05,9,1,train\n", "both 'time' and 'date'"),
        ("userId,label,split\nu1,1,test\n", "no row whose `split` is train"),
        ("postId,label,split\n1,1,train\n", "no column of user IDs. Name that column id or userId"),
        ("userId,label\nu1,1\n", "split"),
    ],
)
def test_mistakes_are_named(moods, tmp_path, text, message):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(gs.InputError, match=message):
        train_here(moods[0], tmp_path / "run", labels=str(tmp_path / "l.csv"), target="user")


def test_a_run_keeps_its_labels(moods, tmp_path):
    labels, run = tmp_path / "l.csv", tmp_path / "run"
    label_file(labels, moods)
    train = ["train", moods[0], "--out", run, "--local-hosts 2 --model rgcn --fanout 1 --hidden 8"]
    cli(*train, "--epochs 1 --labels", labels)
    label_file(labels, moods, delay=0)
    assert "holds a run on other labels" in cli(*train, "--labels", labels, status=2).stderr
    labels.unlink()
    assert "Resuming" in cli(*train, "--epochs 2").stdout
    (nodes := tmp_path / "n.csv").write_text("userId;date\nu7;2024-02-01\nu3;\n")
    cli("predict", run, "--local-hosts 2 --nodes", nodes, "--out", out := tmp_path / "out.parquet")
    found = pq.read_table(out)
    assert found.column_names == ["id", "time", "prediction", "score", "probability"] and found["id"].to_pylist() == [
        "u7",
        "u3",
    ]
