"""Real jobs of several ranks, against the same runs in one process."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

import graphshard as gs
from tests import graphs
from tests.scripts import trainings
from tests.support import SCRIPTS, assert_same_weights, cli, cut_files, losses, read_lines, result_of, table

SAME = {"shuffle": "global", "dropout": 0, "hidden": 8, "fanout": [3, 2], "lr": 0.01, "predict": True}
EXACT = {**SAME, "precision": "float64"}


DEFAULTS = {"defaults": True, "precision": "float64", "dropout": 0, "hidden": 8, "predict": True}
RIVALS = [
    {"model": "gcn", "fanout": [3], "global_batch_size": 21, "dropout": 0.5},
    {"model": "sage", "fanout": [3, 2], "global_batch_size": 21, "dropout": 0.3, "weight_averaging": 0.9},
]


def launch(parts, out, runs, hosts=2, trainers=2):
    cluster = f"--local-hosts {hosts} --trainers-per-host {trainers} --cache 30% --device cpu"
    cli("launch", parts, cluster, "--", SCRIPTS / "trainings.py", out, [json.dumps(runs)])


def both_ways(graph, folder, runs, ranks=4, **options):
    """Each run on 2 hosts and 4 parts, and then alone on 1 part with the same global batch."""
    launch(graph.parts(4, **options), folder / "many", runs, trainers=ranks // 2)
    alone = {
        name: {**run, "batch_size": run["batch_size"] * ranks} if "batch_size" in run else run
        for name, run in runs.items()
        if run.get("shuffle") == "global" or "batch_size" not in run
    }
    with gs.connect(graph.parts(1, **options)) as job:
        trainings.run(job, folder / "one", alone)
    return SimpleNamespace(many=folder / "many", one=folder / "one")


def steps_of(run):
    """For each step, every rank's batch."""
    return list(zip(*(read_lines(path) for path in sorted(run.glob("batches-*"))), strict=True))


def seeds_of(steps):
    return sorted(seed for step in steps for batch in step for seed in batch["seeds"])


def rows_of(run):
    rows = [row for path in run.glob("rows-*") for row in pq.read_table(path).to_pylist()]
    return sorted(rows, key=lambda row: (row.get("type"), row["id"]))


def assert_alike(runs, name):
    many, one = runs.many / name, runs.one / name
    assert losses(many) and losses(many) == pytest.approx(losses(one), abs=1e-9, rel=0)
    ours, alone = (json.loads((run / "metrics.json").read_text()) for run in (many, one))
    for split in ("val", "test"):
        assert ours[split] == pytest.approx(alone[split], abs=1e-7)
        if "baseline" in alone:
            assert ours["baseline"][split] == pytest.approx(alone["baseline"][split], abs=1e-4)
    assert rows_of(one)
    for row, expected in zip(rows_of(many), rows_of(one), strict=True):
        assert (row["id"], row.get("prediction")) == (expected["id"], expected.get("prediction"))
        for column in row.keys() & {"embedding", "probability", "probabilities"}:
            assert row[column] == pytest.approx(expected[column], abs=1e-5)


def assert_same_trial(runs, name):
    many, one = (json.loads((folder / name / "choices.json").read_text()) for folder in (runs.many, runs.one))
    assert len(one["candidates"]) > 1 and many["kept"] == one["kept"]
    for ours, alone in zip(many["candidates"], one["candidates"], strict=True):
        assert alone["val"] and ours.pop("val") == pytest.approx(alone.pop("val"), abs=1e-7)
        assert ours == alone


@pytest.fixture(scope="module")
def nodes(plain, tmp_path_factory):
    dropout = {"hidden": 8, "fanout": [3, 2], "batch_size": 7, "epochs": 2}
    runs = {
        "float32": {**SAME, "batch_size": 3, "epochs": 1},
        "long": {**EXACT, "batch_size": 1, "epochs": 7, "eval_every": 7, "model": "gat"},
        **{model: {**EXACT, "model": model, "batch_size": 8, "epochs": 1} for model in ("gcn", "gat", "gin", "cheb")},
        "labor": {**EXACT, "sampling": "labor", "batch_size": 8, "epochs": 1},
        "inductive": {**EXACT, "inductive": True, "batch_size": 8, "epochs": 1},
        "averaged": {**EXACT, "global_batch_size": 27, "epochs": 2, "weight_averaging": 0.9, "optimizer": "adamw"},
        "residual": {**EXACT, "model": "residual", "batch_size": 8, "epochs": 1},
        "stored hop": {**EXACT, "model": "gcn", "fanout": [3, "all"], "batch_size": 8, "epochs": 1},
        "trial": {"precision": "float64", "hidden": 8, "epochs": 8, "eval_every": 2, "rivals": RIVALS},
        "defaults": {**DEFAULTS, "epochs": 3},
        "cached": dropout,
        "uncached": {**dropout, "cache": False},
        "broken": {**dropout, "checkpoint_every": 3, "die_at": 7},
        "resumed": {**dropout, "folder": "broken"},
        "half": {**dropout, "epochs": 1, "checkpoint_every": 2, "die_at": 3},
    }
    return both_ways(plain, tmp_path_factory.mktemp("nodes"), runs)


@pytest.mark.xdist_group("nodes")
class TestNodes:
    def test_the_same_edges_are_sampled_at_every_step(self, nodes):
        def edges(step, hop):
            return {tuple(edge) for batch in step if batch["seeds"] for edge in batch["edges"][hop]}

        for many, one in zip(steps_of(nodes.many / "long"), steps_of(nodes.one / "long"), strict=True):
            assert seeds_of([many]) == seeds_of([one])
            assert [edges(many, hop) for hop in (0, 1)] == [edges(one, hop) for hop in (0, 1)]

    def test_float32_losses_agree_at_first(self, nodes):
        many, one = (losses(folder / "float32")[:10] for folder in (nodes.many, nodes.one))
        assert len(many) == 10 and many == pytest.approx(one, abs=1e-4, rel=0)

    def test_float64_losses_agree_for_200_steps(self, nodes):
        assert len(losses(nodes.many / "long")) >= 200
        assert_alike(nodes, "long")

    @pytest.mark.parametrize(
        "name", ["gcn", "gat", "gin", "cheb", "residual", "labor", "inductive", "averaged", "defaults", "stored hop"]
    )
    def test_every_model_agrees(self, nodes, name):
        assert_alike(nodes, name)

    def test_a_global_batch_is_shared_out_whole(self, plain, nodes):
        sizes = [[len(batch["seeds"]) for batch in step] for step in steps_of(nodes.many / "averaged")]
        assert sizes[0] == [7, 7, 7, 6]
        assert sum(map(sum, sizes)) == 2 * (plain.split == "train").sum()

    def test_the_trial_agrees_even_with_dropout(self, nodes):
        assert_same_trial(nodes, "trial")

    def test_the_cache_changes_no_result(self, nodes):
        cached, uncached = nodes.many / "cached", nodes.many / "uncached"
        (first, _), (second, _) = (read_lines(run / "epochs.jsonl") for run in (cached, uncached))
        assert first["cache_hit_rate"] > second["cache_hit_rate"] > 0  # steps share rows even without a cache
        assert first["received_bytes"] > 0 and 7 < first["input_nodes"] <= 7 * 4 * 3
        assert losses(cached) == losses(uncached)
        assert_same_weights(cached, uncached)

    def test_a_resumed_run_equals_an_unbroken_one(self, nodes):
        assert losses(nodes.many / "broken") == losses(nodes.many / "cached")
        assert_same_weights(nodes.many / "broken", nodes.many / "cached")

    def test_the_rest_of_an_epoch_is_used_once_on_another_shape(self, plain, nodes, tmp_path):
        done = seeds_of(steps_of(nodes.many / "half")[:2])
        run = shutil.copytree(nodes.many / "half", tmp_path / "half", ignore=shutil.ignore_patterns("batches-*"))
        with gs.connect(plain.parts(4)) as job:
            trainings.run(job, tmp_path, {"half": {"hidden": 8, "fanout": [3, 2], "batch_size": 9, "epochs": 1}})
        assert sorted(done + seeds_of(steps_of(run))) == np.flatnonzero(plain.split == "train").tolist()
        assert [line["step"] for line in read_lines(run / "log.jsonl")] == list(range(1, len(losses(run)) + 1))

    def test_a_host_maps_only_its_own_parts(self, nodes):
        mapped = [json.loads((nodes.many / f"mapped-{rank}.json").read_text()) for rank in range(4)]
        assert mapped == [["part-0000", "part-0001"]] * 2 + [["part-0002", "part-0003"]] * 2


@pytest.fixture(scope="module")
def links(typed, tmp_path_factory):
    link = {"task": "link", "batch_size": 30, "epochs": 2}
    dropout = {**link, "hidden": 8, "fanout": [2, 2]}
    vectors = {"model": "embedding", "hidden": 8, "fanout": [], "decoder": "complex", "optimizer": "adagrad"}
    vectors |= {"shared_negatives": True, "negatives": 16, "cubic_penalty": 0.05, "weight_averaging": 0.9}
    runs = {
        "link": {**EXACT, **link, "bases": 2},
        "bipartite": {**EXACT, **link, "model": "sage", "target": ["writes"], "weighted": True},
        "rgcn": {**EXACT, "batch_size": 1, "epochs": 2, "blocks": 2},  # `shown` has one edge, so one rank sees it
        "hidden edges": {**EXACT, **link, "model": "gcn", "fanout": [{"cites": 0, "*": 2}, 2], "epochs": 1},
        "trial": {"task": "link", "precision": "float64", "hidden": 8, "epochs": 2, "rivals": RIVALS},
        "complex": {**EXACT, **link, **vectors},
        "spectral": {**EXACT, "model": "residual", "featureless": "spectral", "batch_size": 8, "epochs": 1},
        "stored hop": {**EXACT, **link, "fanout": [2, {"writes": 0, "*": "all"}], "epochs": 1},
        "recommender": {**DEFAULTS, "task": "link", "target": ["writes"], "epochs": 2},
        "unbroken vectors": {**link, **vectors},
        "broken vectors": {**link, **vectors, "checkpoint_every": 3, "die_at": 7},
        "resumed vectors": {**link, **vectors, "folder": "broken vectors"},
        "unbroken": dropout,
        "broken": {**dropout, "checkpoint_every": 3, "die_at": 7},
        "resumed": {**dropout, "folder": "broken"},
        "half": {**EXACT, **link, "bases": 2, "checkpoint_every": 3, "die_at": 7, "predict": False},
    }
    return both_ways(typed, tmp_path_factory.mktemp("links"), runs, edge_split="0.8,0.1,0.1")


@pytest.mark.xdist_group("links")
class TestTypedGraphsWithEmbeddings:
    @pytest.mark.parametrize(
        "name", ["link", "bipartite", "rgcn", "hidden edges", "complex", "recommender", "spectral", "stored hop"]
    )
    def test_losses_metrics_and_embeddings_agree(self, links, name):
        assert_alike(links, name)

    def test_a_resumed_run_equals_an_unbroken_one(self, links):
        assert losses(links.many / "broken") == losses(links.many / "unbroken")
        assert_same_weights(links.many / "broken", links.many / "unbroken")
        assert losses(links.many / "broken vectors") == losses(links.many / "unbroken vectors")
        assert result_of(links.many / "broken vectors") == result_of(links.many / "unbroken vectors")

    def test_the_trial_agrees_even_with_dropout(self, links):
        assert_same_trial(links, "trial")

    def test_sharded_rows_resume_on_another_shape(self, typed, links, tmp_path):
        shutil.copytree(links.many / "half", tmp_path / "half", ignore=shutil.ignore_patterns("batches-*"))
        with gs.connect(typed.parts(4, edge_split="0.8,0.1,0.1")) as job:
            trainings.run(
                job, tmp_path, {"half": {**EXACT, "task": "link", "batch_size": 120, "epochs": 2, "bases": 2}}
            )
        assert losses(tmp_path / "half") == pytest.approx(losses(links.one / "link"), abs=1e-9, rel=0)

    def test_no_rank_holds_the_whole_table(self, links):
        import torch

        newest = max((links.many / "link" / "checkpoints").iterdir())
        keys = [torch.load(path, weights_only=True)["keys"].tolist() for path in newest.glob("shard-*")]
        assert len(keys) == 4 and max(map(len, keys)) < 20
        assert sorted(key for shard in keys for key in shard) == list(range(90, 135))


def test_shares_of_no_graph_and_of_one(molecules, tmp_path):
    runs = both_ways(molecules, tmp_path, {"gin": {**EXACT, "model": "gin", "batch_size": 3, "epochs": 2}})
    assert Counter(len(batch["seeds"]) for batch in steps_of(runs.many / "gin")[2]) == {0: 3, 1: 1}
    assert_alike(runs, "gin")


def test_four_ranks_with_three_seeds_and_with_4097(tmp_path):
    splits = {"few": ["train"] * 3 + ["val", ""], "many": ["train"] * 4097 + ["val", "test"]}
    files = {
        f"{name}.csv": "id,label,split,x\n" + "".join(f"{i},{i % 2},{s},{i % 2}\n" for i, s in enumerate(column))
        for name, column in splits.items()
    }
    files["e.csv"] = "src,dst\n" + "".join(f"{i},{i % 5}\n" for i in range(200))
    files["graph.yaml"] = (
        "nodes: {few: {file: few.csv, features: [x]}, many: {file: many.csv, features: [x]}}\n"
        "edges: {e: {file: e.csv, from: many, to: few, reverse: true}}"
    )
    settings, parts = {"batch_size": 1024, "epochs": 1, "hidden": 4}, cut_files(tmp_path, files, 4)
    runs = {name: {**settings, "target": [name], "predict": True} for name in splits}
    runs["norm"] = {**runs["few"], "model": f"{SCRIPTS / 'models.py'}:SeedNorm", "predict": False}
    launch(parts, tmp_path, runs)
    assert seeds_of(steps_of(tmp_path / "norm")) == [0, 1, 2] and np.isfinite(losses(tmp_path / "norm")).all()
    assert [batch["rows"] for batch in steps_of(tmp_path / "few")[0]] == [1, 1, 1, 2]  # the last is a placeholder
    for name, seeds, steps in (("few", 3, 1), ("many", 4097, 2)):
        run = tmp_path / name
        assert len(steps_of(run)) == steps
        assert seeds_of(steps_of(run)) == list(range(seeds))
        assert np.isfinite(losses(run)).all()
        (row,) = (row for row in rows_of(run) if row["id"] == str(seeds))  # the one validation node
        chance = row["score"] if row["prediction"] == seeds % 2 else 1 - row["score"]
        expected = {"accuracy": float(chance > 0.5), "loss": -np.log(chance)}
        assert json.loads((run / "metrics.json").read_text())["val"] == pytest.approx(expected, rel=1e-4)


def test_timed_tasks_agree_on_any_shape_and_resume(tmp_path):
    timed = {**EXACT, "predict": False, "epochs": 2, "batch_size": 40}
    past = {"model": "residual", "history": True}
    noisy = {**past, "task": "edge", "hidden": 8, "fanout": [2], "batch_size": 20, "epochs": 2, "weight_averaging": 0.9}
    (labels := tmp_path / "labels.csv").write_text(
        table(
            "id,time,label,split", np.arange(90) % 25, np.arange(90), np.arange(90) % 2, ["train", "val", "test"] * 30
        )
    )
    runs = {
        "listed": {**timed, "batch_size": 4, "labels": str(labels), "model": "gcn", "predict": True},
        "node": {**timed, "batch_size": 3, "predict": True, "window": "40"},
        "link": {**timed, "task": "link", "sampling": "latest", "predict": True, "metric": "ndcg@5"},
        "batch": {**timed, "task": "link", "negatives_from": "batch", "epochs": 1},
        "degree": {**timed, "task": "link", "negatives_from": "degree", "epochs": 1},
        "edge": {**timed, "task": "edge", "class_weights": "balanced"},
        "earlier labels": {**timed, **past, "batch_size": 4, "labels": str(labels), "label_window": "5"},
        "edge history": {**timed, **past, "task": "edge", "epochs": 1},
        "link defaults": {**DEFAULTS, "task": "link", "epochs": 1, "predict": False},
        "unbroken": noisy,
        "broken": {**noisy, "checkpoint_every": 3, "die_at": 7},
        "resumed": {**noisy, "folder": "broken"},
    }
    shapes = both_ways(graphs.timed(tmp_path), tmp_path, runs, ranks=2, edge_split="0.7,0.15,0.15")
    assert_alike(shapes, "node")
    assert_alike(shapes, "link")
    assert_alike(shapes, "listed")
    for name in ("edge", "batch", "degree", "earlier labels", "edge history", "link defaults"):
        assert losses(shapes.many / name) == pytest.approx(losses(shapes.one / name), abs=1e-9, rel=0)
        assert result_of(shapes.many / name)["test"] == pytest.approx(result_of(shapes.one / name)["test"], abs=1e-7)
    assert_same_weights(shapes.many / "broken", shapes.many / "unbroken")
