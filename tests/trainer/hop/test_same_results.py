"""The stored hop gives what reading the outermost hop's edges gives, and is used only where it does."""

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.trainer.features.hop import compute
from tests.hop_graphs import NODES, new_task, random_graph, short_training
from tests.support import SCRIPTS, cut_files, keys_of, losses, predict_here, table, train_here

SHAPES = [(1, 1), (1, 3), (2, 3), (3, 5)]  # node types and edge types
EDGE_SPLIT = {"edge_split": "0.8,0.1,0.1"}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return {shape: random_graph(tmp_path_factory.mktemp("hop"), seed, *shape) for seed, shape in enumerate(SHAPES)}


def assert_same_as_slow_path(parts, stored=(True, True), **settings):
    fast = short_training(parts, **settings)
    slow = short_training(parts, **settings, stored_hop=False)
    assert (fast.stored, slow.stored) == (stored, (False, False))
    assert len(slow.losses) > 16 and fast.losses == pytest.approx(slow.losses, rel=1e-5, abs=1e-5)
    name = "loss" if "loss" in slow.metrics else "roc_auc"
    assert fast.metrics[name] == pytest.approx(slow.metrics[name], rel=1e-5, abs=1e-5 if name == "loss" else 1e-2)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("model", ["sage", "gcn", "gin", "cheb", "rgcn", "residual"])
def test_the_losses_are_the_slow_paths(graphs, shape, model, monkeypatch):
    monkeypatch.setattr(compute, "PIECE_BYTES", 400)  # so that a hub takes several pieces
    random = np.random.default_rng([*shape, *model.encode()])
    is_direct = model != "residual" or shape[0] == 1
    for weighted in (False, True):
        last = {"e1": 0, "*": "all"} if shape[1] > 1 and random.random() < 0.3 else "all"
        inner = [[3], [2, 3, 2]] if model == "cheb" else [[], [3], ["all"], [2, 3]]
        settings = {
            "fanout": [*inner[random.integers(len(inner))], last],
            "inductive": bool(random.random() < 0.3),
            "normalize_features": bool(random.random() < 0.3),
            "calibrate": False,
        }
        assert_same_as_slow_path(graphs[shape].parts(2), (is_direct,) * 2, model=model, weighted=weighted, **settings)


@pytest.mark.parametrize(("shape", "model"), [((1, 1), "residual"), ((1, 1), "gcn"), ((2, 3), "rgcn")])
def test_a_steps_own_edges_are_left_out_of_it(graphs, shape, model):
    assert_same_as_slow_path(graphs[shape].parts(2, **EDGE_SPLIT), task="link", model=model, shuffle="global")


@pytest.mark.parametrize(
    "settings",
    [{"model": "rgcn", "bases": 2}, {"model": "rgcn", "blocks": 2}, {"precision": "float64"}, {"sampling": "labor"}],
)
def test_other_settings_keep_the_losses(graphs, settings):
    assert_same_as_slow_path(graphs[2, 3].parts(2), calibrate=False, **settings)


@pytest.mark.parametrize(("shape", "model"), [((1, 1), "residual"), ((2, 3), "gcn"), ((2, 3), "rgcn")])
def test_in_bf16_the_losses_differ_only_by_its_rounding(graphs, shape, model):
    found = []
    for stored in (True, False):
        with gs.connect(graphs[shape].parts(2), device="cpu") as job, torch.autocast("cpu", torch.bfloat16):
            task = new_task(job, model=model, dropout=0, stored_hop=stored)
            batch = next(iter(task.loader()))
            found.append(task.network(batch, batch.features))
            found[-1].sum().backward()
    torch.testing.assert_close(*found, rtol=0.1, atol=0.1)


def test_float16_features_keep_the_losses(graphs):
    assert_same_as_slow_path(graphs[1, 1].parts(2, feature_dtype="float16"), model="gcn", calibrate=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "settings"),
    [((1, 3), {"model": "residual"}), ((2, 3), {"model": "gcn", "sample_on": "device"}), ((2, 3), {"task": "link"})],
)
def test_the_losses_are_the_slow_paths_on_a_gpu(graphs, shape, settings):
    options = EDGE_SPLIT if "task" in settings else {}
    assert_same_as_slow_path(graphs[shape].parts(2, **options), dropout=0, **settings)


def test_codes_of_categories_are_never_averaged(tmp_path, capsys):
    random = np.random.default_rng(0)
    count = 1200
    kinds = [f"k{kind}" for kind in np.arange(count) % 300]
    files = {
        "n.csv": table(
            "id,kind,label,split", range(count), kinds, np.arange(count) % 2, ["train", "val"] * (count // 2)
        ),
        "e.csv": table("src,dst", *random.integers(count, size=(2, 4 * count))),
        "graph.yaml": "nodes: {n: {file: n.csv, encode: {kind: category}}}\nedges: {e: {file: e.csv}}",
    }
    parts = cut_files(tmp_path, files)
    assert_same_as_slow_path(parts, fixed_categories=True, calibrate=False)
    assert short_training(parts).stored == (False, False)
    assert "not used in training, as the vectors of categories are learned" in capsys.readouterr().err


def test_the_log_says_why_edges_are_read(graphs, typed, timed, capsys):
    plain = graphs[1, 1].parts(2)
    cases = [
        (plain, {"model": "gat"}, (False, False), "reads each edge by itself"),
        (plain, {"model": "appnp"}, (False, False), "encodes each neighbour's inputs"),
        (plain, {"model": "residual", "input_dropout": 0.2}, (False, True), "--input-dropout"),
        (typed.parts(2), {"model": "rgcn"}, (False, False), "'author' have no stored features"),
        (timed.parts(2), {"model": "sage"}, (False, False), "its own past"),
    ]
    for parts, settings, stored, reason in cases:
        assert short_training(parts, steps=1, **settings).stored == stored
        assert reason in capsys.readouterr().err
    assert short_training(plain, fanout=["all", 3]).stored == (False, False)
    assert not capsys.readouterr().err


def test_featureless_nodes_may_receive_it(typed):
    """Authors have learned inputs, which only the first hop reads."""
    fanout = [3, {"writes": 0, "haunts": 0, "*": "all"}]
    assert_same_as_slow_path(typed.parts(2), model="rgcn", fanout=fanout, calibrate=False)


def expected_aggregates(graph, name, reduction):
    """For each destination of an edge type, straight from the arrays that the graph was written from."""
    edges = graph.edges[name]
    x = graph.x[edges.ends[0]]
    neighbours = [x[edges.src[edges.dst == node]] for node in range(NODES)]
    return np.array([getattr(rows, reduction)(0) if len(rows) else np.zeros(x.shape[1]) for rows in neighbours])


@pytest.mark.parametrize("reduction", ["mean", "sum", "max"])
def test_a_users_loader_gets_each_edge_types_aggregate(graphs, reduction):
    graph = graphs[3, 5]
    with gs.connect(graph.parts(2)) as job:
        (batch,) = gs.NodeLoader(job, "all", fanout=[4, "all"], stored_hop=reduction)
        assert len(batch._subgraph.blocks) == 1 and sorted(batch.neighbour_features) == sorted(graph.edges)
        for name, found in batch.neighbour_features.items():
            node_type = graph.edges[name].ends[1]
            rows = job.ids(batch, "inputs", node_type).to_pylist()
            assert found.cpu().numpy() == pytest.approx(expected_aggregates(graph, name, reduction)[rows], abs=1e-4)
            assert batch.features[node_type].cpu().numpy() == pytest.approx(graph.x[node_type][rows], abs=1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "max"])
def test_with_int8_features_it_is_narrow_too(tmp_path, reduction, device):
    """A column of years has no byte for 0, and a mean of flags needs finer steps than the flags."""
    random = np.random.default_rng(0)
    x = np.stack(
        [random.uniform(1990, 2020, NODES), random.integers(2, size=NODES), *random.normal(size=(30, NODES))], 1
    )
    src, dst = random.integers(NODES - 5, size=(2, 300))
    files = {"nodes.csv": table("id", range(NODES)), "edges.csv": table("src,dst", src, dst), "x.npy": x}
    with gs.connect(cut_files(tmp_path, files, 2, feature_dtype="int8"), device=device) as job:
        (batch,) = gs.NodeLoader(job, "all", fanout=["all"], stored_hop=reduction)
        order = np.argsort(keys_of(job, batch))
        own, found = batch.x.cpu().numpy()[order], batch.neighbour_x.cpu().numpy()[order]
    for node in range(NODES):
        rows = own[src[dst == node]].astype(np.float64)
        expected = getattr(rows, reduction)(0) if len(rows) else 0
        steps = {"mean": min(len(rows), 1), "sum": len(rows), "max": 0}[reduction]
        assert (abs(found[node] - expected) <= steps * np.ptp(own, axis=0) / 250).all()
    assert max(path.stat().st_size for path in tmp_path.glob("*/parts/*/hops/*.npy")) < NODES * 80


def test_a_loader_refuses_a_stored_hop_that_cannot_be(graphs, timed):
    with gs.connect(graphs[1, 1].parts(2)) as job:
        with pytest.raises(gs.InputError, match="ends with `all`"):
            gs.NodeLoader(job, fanout=["all", 5], stored_hop="mean")
        with pytest.raises(gs.InputError, match="'mean', 'sum' or 'max', not True"):
            gs.NodeLoader(job, fanout=["all"], stored_hop=True)
        with pytest.raises(gs.InputError, match="no stored hop"):
            _ = next(iter(gs.NodeLoader(job, fanout=["all"]))).neighbour_x
    with gs.connect(timed.parts(2)) as job, pytest.raises(gs.InputError, match="its own past"):
        gs.NodeLoader(job, fanout=[2, "all"], stored_hop="mean")


def test_a_users_model_takes_it_as_further_columns(graphs, dgl):
    """`OnStoredMean` is GraphSAGE, so with the built-in one's weights it has the slow path's outputs."""
    with gs.connect(graphs[1, 1].parts(2)) as job, torch.no_grad():
        built_in = new_task(job, model="sage", stored_hop=False, dropout=0)
        first, second = built_in.encoder.layers
        seeds = built_in.target.seeds_at(np.arange(NODES))
        for name, stored in (("OnStoredMean", True), ("OnStoredMeanByLayer", True), ("OnStoredMean", False)):
            task = new_task(job, model=f"{SCRIPTS / 'stored_mean.py'}:{name}", stored_hop=stored)
            model = task.encoder.model
            model.first.weight.copy_(torch.cat([first.own.weight, first.neighbours.weight], 1))
            model.second.fc_self.weight.copy_(second.own.weight)
            model.second.fc_neigh.weight.copy_(second.neighbours.weight)
            for bias in (model.first.bias, model.second.fc_self.bias):
                bias.zero_()
            found, expected = ([each.network(b, b.features) for b in each.loader()] for each in (task, built_in))
            torch.testing.assert_close(found, expected)
            found, expected = ([rows for _, rows in each.inference.outputs(seeds, 3)] for each in (task, built_in))
            torch.testing.assert_close(found, expected)
            assert task.assembler.stored_hop.is_stored == stored


def test_a_run_resumes_and_predicts_on_a_graph_with_other_columns(tmp_path):
    random = np.random.default_rng(0)
    columns = (range(NODES), *random.normal(size=(2, NODES)), np.arange(NODES) % 2, ["train", "val"] * (NODES // 2))
    files = {
        "n.csv": table("id,a,b,label,split", *columns),
        "e.csv": table("src,dst", *random.integers(50, size=(2, 200))),
    }
    spec = "nodes: {n: {file: n.csv, features: [%s]}}\nedges: {e: {file: e.csv}}"
    parts, swapped = (cut_files(tmp_path, {**files, "graph.yaml": spec % order}) for order in ("a, b", "b, a"))
    settings = {"model": "gcn", "fanout": [3, "all"], "hidden": 8, "batch_size": 8}
    train_here(parts, tmp_path / "whole", epochs=2, **settings)
    train_here(parts, tmp_path / "run", epochs=1, **settings)
    for path in parts.glob("*/hops/*.npy"):
        path.unlink()
    train_here(parts, tmp_path / "run", epochs=2)
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")

    scores = [[row["probability"] for row in predict_here(graph, tmp_path / "run")] for graph in (parts, swapped)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-6) and np.ptp(scores[0]) > 1e-4
    assert list(swapped.glob("*/hops/*.npy"))
