"""`--init-from`, and learned embeddings on a newer graph."""

import json
import shutil
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.common.files import scratch_folder
from graphshard.launcher.workflows.trained_run import open_run
from graphshard.trainer.alone import open_alone
from graphshard.trainer.predict import trained_task
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.run.supervisor import Supervisor
from tests.support import (
    DATA,
    ROOT,
    assert_same_weights,
    cli,
    cut_files,
    losses,
    needs_data,
    predict_here,
    read_back,
    result_of,
    table,
    train_here,
)

LINKS = {"task": "link", "hidden": 8, "fanout": "all", "dropout": 0, "batch_size": 100, "epochs": 1}
SPEC = """
nodes: {user: {file: users.csv}, item: {file: items.csv}}
edges: {buys: {file: buys.csv, from: user, to: item, reverse: true}}
"""


def shop(folder, users, items, parts=2, spec=SPEC):
    """A user's purchases depend on its ID alone. Users and items have some IDs in common."""
    pairs = [(u, i) for u in sorted(users, key=str) for i in sorted(items) if (int(str(u).lstrip("u")) + i) % 3 == 0]
    split = ["val" if at % 7 == 0 else "train" for at in range(len(pairs))]
    files = {"users.csv": table("id", users), "items.csv": table("id", items), "graph.yaml": spec}
    return cut_files(folder, {**files, "buys.csv": table("src,dst,split", *zip(*pairs, strict=True), split)}, parts)


def vectors(task):
    """Each learned row, by type and user's ID."""
    table, manifest = task.embeddings, task.client.manifest
    types = manifest.types_of(table.nodes)
    return {
        (manifest.node_types[kind].name, str(task.client.user_ids(kind, table.nodes[[at]])[0])): row.tolist()
        for at, (kind, row) in enumerate(zip(types, table.tables["weight"], strict=True))
    }


def loaded_vectors(run, parts=None):
    """`vectors` of a run's best weights, as `predict` and a warm start load them."""
    with open_run(run) as trained, scratch_folder(None) as scratch, ExitStack() as cleanup:
        graph = trained.graph(parts)
        trained.supply_old_ids(graph.manifest, scratch)
        supervisor = Supervisor(FolderStore(None), FolderStore(scratch), source=FolderStore(run))
        return vectors(trained_task(open_alone(graph.folder, scratch, supervisor, cleanup, "cpu"), trained.plan.config))


@pytest.fixture(scope="module")
def last_week(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    parts = shop(folder, range(20), range(12))
    return parts, folder / "run", vectors(train_here(parts, folder / "run", **LINKS | {"epochs": 3, "lr": 0.05})._task)


@settings(max_examples=6)
@given(st.permutations(range(3, 26)), st.permutations(range(12)), st.booleans(), st.integers(1, 3))
def test_embeddings_follow_their_ids(last_week, tmp_path_factory, users, items, has_text_id, parts):
    _, run, before = last_week
    users = [*users, "u99"] if has_text_id else users
    swapped = SPEC.replace(
        "user: {file: users.csv}, item: {file: items.csv}", "item: {file: items.csv}, user: {file: users.csv}"
    )
    newer = shop(tmp_path_factory.mktemp("newer"), users, items, parts, swapped if parts == 2 else SPEC)
    with pytest.warns(UserWarning, match=f"user: 17 carried over, {len(users) - 17} new") as caught:
        after = loaded_vectors(run, newer)
    assert "item: 12 carried over, 0 new" in str(caught[0].message)
    assert {key: after[key] for key in before if key in after} == {key: before[key] for key in before if key in after}
    fresh = [tuple(row) for key, row in after.items() if key not in before]
    assert len(set(fresh) - set(map(tuple, before.values()))) == len(users) - 17


def test_the_command_takes_the_runs_settings_on_two_hosts_and_resumes_without_it(last_week, tmp_path):
    source, newer = shutil.copytree(last_week[1], tmp_path / "source"), shop(tmp_path, range(24, 1, -1), range(12))
    flags = ["train", newer, "--out", tmp_path / "run", "--init-from", source, "--device cpu --lr 1e-12"]
    done = cli(*flags, "--local-hosts 2 --epochs 1")
    assert "user: 18 carried over, 5 new; item: 12 carried over, 0 new" in done.stderr
    model = gs.load(tmp_path / "run")
    assert (model.settings["hidden"], model.settings["task"]) == (8, "link")
    assert loaded_vectors(tmp_path / "run")["user", "7"] == pytest.approx(last_week[2]["user", "7"], abs=1e-6)
    torch.testing.assert_close(*(torch.load(run / "model.pt") for run in (source, tmp_path / "run")))
    shutil.rmtree(source)
    assert "Resuming" in cli(*flags, "--epochs 2").stdout


def test_new_classes_keep_the_old_outputs(tmp_path):
    def graph(classes, **options):
        rows = np.arange(30)
        nodes = table("id,label,split", rows, np.array(classes)[rows % len(classes)], ["train"] * 30)
        files = {"edges.csv": table("src,dst", rows, rows[::-1]), "nodes.csv": nodes, "x.npy": np.eye(30, 4, dtype="f")}
        return cut_files(tmp_path, files, **options)

    old = graph(["b", "c"])
    then = train_here(old, tmp_path / "old", hidden=4, epochs=1)._task.encoder.state_dict()
    with pytest.raises(
        gs.InputError, match=r"labels b,c, and these are the class labels a,b,c\. Partition with --like"
    ):
        gs.train(graph(["a", "b", "c"]), out=tmp_path / "new", init_from=tmp_path / "old")
    with pytest.warns(UserWarning, match="Starting from"):
        warm = train_here(
            graph(["a", "b", "c"], like=old), tmp_path / "new", hidden=4, lr=1e-12, init_from=str(tmp_path / "old")
        )
    now = warm._task.encoder.state_dict()
    assert any(len(now[name]) == 3 for name in then)
    torch.testing.assert_close({name: now[name][: len(rows)] for name, rows in then.items()}, dict(then))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"hidden": 16}, "has --hidden 8, not 16"),
        ({"model": "gat"}, "has --model rgcn, not gat"),
        ({"fanout": "3,3"}, r"has 1 hop\(s\), not 2"),
        ({"init_from": "nowhere"}, "nowhere holds no checkpoint"),
        ({"spec": SPEC.replace(", reverse: true", "")}, "edge types buys, rev_buys, and this graph has buys"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_process_starts(last_week, tmp_path, changed, message):
    parts = shop(tmp_path, range(20), range(12), spec=changed.pop("spec", SPEC))
    with pytest.raises(gs.InputError, match=message):
        gs.train(parts, out=tmp_path / "run", **{"init_from": last_week[1], **changed})
    assert not (tmp_path / "run").exists()


def test_a_format_1_run_takes_its_ids_from_its_parts(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1/typed", tmp_path / "copy")
    old = read_back(folder / "parts")
    before = loaded_vectors(folder / "run", folder / "parts")
    names, files, spec = [kind.name for kind in old.manifest.node_types], {}, {"nodes": {}, "edges": {}}
    for kind in old.manifest.node_types:
        nodes = [node for node in old.nodes if node.type == kind.name][::-1]
        files[f"{kind.name}.csv"] = table("id", [node.id for node in nodes] + ([] if kind.features else ["newcomer"]))
        spec["nodes"][kind.name] = {"file": f"{kind.name}.csv"}
        if kind.features:
            files[f"{kind.name}.npy"] = np.array([node.x for node in nodes], np.float32)
            spec["nodes"][kind.name]["features"] = f"{kind.name}.npy"
    for kind in old.manifest.edge_types:
        edges = [edge for edge in old.edges if edge.type == kind.name]
        files[f"{kind.name}.csv"] = table("src,dst", [e.src for e in edges], [e.dst for e in edges])
        spec["edges"][kind.name] = {"file": f"{kind.name}.csv", "from": names[kind.src], "to": names[kind.dst]}
    newer = cut_files(tmp_path, {**files, "graph.yaml": json.dumps(spec)}, 2)

    (folder / "run/run.json").write_text(json.dumps({"parts": str(tmp_path / "gone")}))
    with pytest.raises(gs.InputError, match=r"kept their IDs only in its parts\. Put those back in"):
        gs.load(folder / "run", graph=newer)
    (folder / "run/run.json").write_text(json.dumps({"parts": str(folder / "parts")}))
    with pytest.warns(UserWarning, match="carried over, 1 new"):
        after = loaded_vectors(folder / "run", newer)
    assert before and {key: after[key] for key in before} == before


@needs_data
def test_one_epoch_from_last_weeks_model_beats_one_from_scratch(tmp_path):
    """The newer graph has the latest tenth of the ratings too. Both hold out the same earlier ones."""
    ratings = pd.read_csv(DATA / "movielens_small/edges_user__rates__movie.csv.gz").sort_values("timestamp")
    ratings["split"] = np.random.default_rng(0).choice(["train", "val", "test"], len(ratings), p=[0.96, 0.02, 0.02])
    spec = "edges: {rates: {file: ratings.csv, from: user, to: movie, reverse: true}}\nnodes: {user: , movie: }"
    old, new = (
        cut_files(tmp_path, {"graph.yaml": spec, "ratings.csv": rows[["src", "dst", "split"]].to_csv(index=False)}, 2)
        for rows in (ratings[: len(ratings) * 10 // 11], ratings)
    )
    chosen = LINKS | {"model": "gcn", "hidden": 32, "fanout": "10", "lr": 0.01, "batch_size": 4096, "eval_every": 9}
    train_here(old, tmp_path / "old", **chosen | {"epochs": 4})
    train_here(new, tmp_path / "cold", **chosen)
    with pytest.warns(UserWarning, match=r"user: \d+ carried over, [1-9]\d* new"):
        train_here(new, tmp_path / "warm", **chosen, init_from=str(tmp_path / "old"))
    cold, warm = (result_of(tmp_path / name)["test"] for name in ("cold", "warm"))
    assert warm["roc_auc"] > cold["roc_auc"] and warm["mrr"] > cold["mrr"]
    assert losses(tmp_path / "warm")[0] < losses(tmp_path / "cold")[0]


ROWS = np.arange(40)
FROZEN = {"lr": 1e-12, "epochs": 1, "device": "cpu"}


def events(folder, later=0):
    """A timed graph, with one more edge at time `later` if that is not 0."""
    src, dst, time = (
        np.append(column, [last] * bool(later)) for column, last in [(ROWS, 0), (ROWS[::-1], 1), (ROWS**2, later)]
    )
    edges = table("src,dst,time", *(column.astype(int) for column in (src, dst, time)))
    return cut_files(folder, {"edges.csv": edges, "x.npy": np.eye(40, 4, dtype="f")}, time="time")


def label_file(path, labels, timed=True):
    columns = ROWS, labels, np.where(ROWS < 30, "train", "val")
    path.write_text(table("id,label,split,time", *columns, [2000] * 40) if timed else table("id,label,split", *columns))
    return str(path)


def test_a_longer_history_and_shifted_targets_start_from_the_same_predictions(tmp_path):
    old, first = events(tmp_path), label_file(tmp_path / "a.csv", ROWS / 7)
    train_here(old, tmp_path / "old", labels=first, hidden=4, epochs=2, device="cpu")
    second, newer = label_file(tmp_path / "b.csv", ROWS * 3.3 + 100), events(tmp_path, 10**6)
    for epochs in (1, 2):  # the second resumes
        train_here(newer, tmp_path / "new", labels=second, init_from=tmp_path / "old", **FROZEN | {"epochs": epochs})
        then, now = (gs.load(tmp_path / run).predict(ROWS, time=2000)["prediction"] for run in ("old", "new"))
        np.testing.assert_allclose(now, then, atol=1e-5)
    baseline = json.loads((tmp_path / "new/breakdown.json").read_text())["baseline"]
    assert baseline["answer"] == pytest.approx([14.5 * 3.3 + 100])


def test_a_label_files_classes_keep_their_numbers_and_what_cannot_fit_is_named(tmp_path):
    parts, source = events(tmp_path), tmp_path / "old"
    two, three = (label_file(tmp_path / f"{names}.csv", np.resize(list(names), 40)) for names in ("bc", "abc"))
    train_here(parts, source, labels=two, hidden=4, epochs=1, device="cpu")
    for epochs in (1, 2):
        train_here(parts, tmp_path / "new", labels=three, init_from=source, **FROZEN | {"epochs": epochs})
    assert gs.load(tmp_path / "new").class_names == ["b", "c", "a"]

    untimed = label_file(tmp_path / "untimed.csv", np.resize(list("bc"), 40), timed=False)
    with pytest.raises(gs.InputError, match="had times, and these have none"):
        train_here(parts, tmp_path / "other", labels=untimed, init_from=source, ignore_time=True)
    train_here(parts, tmp_path / "blocks", labels=two, model="rgcn", blocks=2, hidden=4, **FROZEN)
    with pytest.raises(gs.InputError, match=r"--blocks 2, the last layer of .* has no place for new classes"):
        train_here(parts, tmp_path / "other", labels=three, init_from=tmp_path / "blocks")


def vectors_and_scores(run):
    return loaded_vectors(run), result_of(run)


def test_the_starting_weights_stay_unless_an_epoch_beats_them(plain, tmp_path):
    """Nodes have learned vectors alone, and the new training labels are all wrong."""

    def graph(labels):
        nodes = table("id,label,split", range(240), labels, plain.split)
        return cut_files(tmp_path, {"nodes.csv": nodes, "edges.csv": table("src,dst", plain.src, plain.dst)})

    settings = {"hidden": 8, "fanout": [5], "batch_size": 40, "lr": 0.05, "weight_averaging": 0.5, "device": "cpu"}
    right = graph(plain.label)
    train_here(right, tmp_path / "old", **settings, epochs=5)
    old_vectors, old = vectors_and_scores(tmp_path / "old")
    assert old["val"]["accuracy"] > 0.8

    wrong = graph(np.where(plain.split == "train", (plain.label + 1) % 3, plain.label))
    for epochs in (2, 3):  # the second resumes
        with pytest.warns(UserWarning, match=r"No epoch beat the starting weights \(val accuracy"):
            train_here(wrong, tmp_path / "kept", init_from=tmp_path / "old", lr=0.5, epochs=epochs)
        kept_vectors, kept = vectors_and_scores(tmp_path / "kept")
        assert (kept["epoch"], kept["starting_val"], kept["val"], kept["test"]) == (
            0,
            old["val"],
            old["val"],
            old["test"],
        )
        assert kept_vectors == old_vectors
        assert_same_weights(tmp_path / "kept", tmp_path / "old")
        assert predict_here(wrong, tmp_path / "kept") == predict_here(wrong, tmp_path / "old")

    train_here(wrong, tmp_path / "poor", **settings, epochs=2)
    with pytest.warns(UserWarning, match=r"Epoch \d beat the starting weights"):
        train_here(right, tmp_path / "better", init_from=tmp_path / "poor", epochs=6)
    better = result_of(tmp_path / "better")
    assert better["val"]["accuracy"] > better["starting_val"]["accuracy"] + 0.2
