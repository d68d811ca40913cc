"""`residual`, `appnp` and models without hops, against their formulas on the whole graph, one node at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import graphshard as gs
from graphshard.server.kernels.sampling import Query
from graphshard.trainer.features.columns.scales import centre_and_spread
from graphshard.trainer.inference import by_layer
from graphshard.trainer.models.built_in import relations
from graphshard.trainer.models.ops import dropout, mean_and_max
from tests.support import cut_files, losses, predict_here, served, table, train_here
from tests.trainer.models.test_models import assert_both_paths_give, task_of


@pytest.fixture(params=["whole", "hubs in chunks"])
def chunking(request, monkeypatch):
    if request.param != "whole":
        edges = 5 if "typed" in request.fixturenames else 40
        monkeypatch.setattr(by_layer, "CHUNK_VALUES", 8 * edges)


def neighbours_term(maps, relation, rows):
    """What one relation's neighbours add to a node."""
    count = len(rows)
    summary = torch.cat([rows.mean(0), relations.MAXIMUM_SCALE * rows.amax(0)])
    of_count = torch.tensor([1, np.log(count), 1 / count]) @ maps.counts[relation]
    if isinstance(maps, relations.SharedSummaryMap):
        return (summary * maps.scales[relation]) @ maps.weight[0] + of_count
    return summary @ maps.weight[relation] + of_count


def whole_graph(model, h, edges_by_type):
    """The residual model's outputs. `h` has been through any input encoders."""
    for block in model.layers:
        rows = []
        for node, own in enumerate(h):
            sources = [np.asarray(src)[np.asarray(dst) == node] for src, dst in edges_by_type]
            terms = [neighbours_term(block.relations, at, h[src]) for at, src in enumerate(sources) if len(src)]
            is_shared = isinstance(block.relations, relations.SharedSummaryMap)
            total = block.own(own) + sum(terms) / (max(len(terms), 1) ** 0.5 if is_shared else 1)
            rows.append(total if block.is_encoder else total + own)
        h = F.layer_norm(torch.stack(rows), (8,), block.norm.weight, block.norm.bias).relu()
    return model.head(h)


@pytest.mark.parametrize("hops", [1, 3])
def test_residual_on_one_type(plain, hops, chunking):
    with gs.connect(plain.parts(4)) as job:
        task = task_of(job, model="residual", fanout=["all"] * hops, batch_size=50)
        assert not task.encoder.entries
        expected = whole_graph(task.encoder.cpu(), torch.from_numpy(plain.x).double(), [(plain.src, plain.dst)])
        task.encoder.to(job.device)
        assert_both_paths_give(task, expected, plain.split == "train", np.arange(240))


@pytest.mark.parametrize("most_full_relations", [6, 5])
def test_residual_on_six_edge_types(typed, monkeypatch, most_full_relations, chunking):
    monkeypatch.setattr(relations, "MOST_FULL_RELATIONS", most_full_relations)
    author, venue = typed.author + 90, 135
    edges = [(author, typed.paper), (typed.paper, author), typed.cites, ([7], [venue]), ([venue], [7])]
    with gs.connect(typed.parts(4)) as job:
        task = task_of(job, model="residual", fanout="all,all")
        learned = task.embeddings.tables["weight"][np.argsort(task.embeddings._keys)].cpu()
        inputs = [torch.from_numpy(typed.x).double(), learned, torch.tensor([[3.0, 1.0]]).double()]
        h = torch.cat([entry(rows) for entry, rows in zip(task.encoder.cpu().entries, inputs, strict=False)])
        expected = whole_graph(task.encoder, h, edges)
        task.encoder.to(job.device)
        assert_both_paths_give(task, expected[:90], typed.split == "train", task.target.own_seeds(None).ids)


def test_residual_on_small_graphs(molecules):
    with gs.connect(molecules.parts(2)) as job, torch.no_grad():
        task = task_of(job, model="residual", fanout="all,all", batch_size=7)
        batch = next(iter(task.loader()))
        found = task.encoder(batch, task.inputs(batch)).cpu()
        model = task.encoder.cpu()
        for graph, row in zip(batch.index.tolist(), found, strict=True):
            size = molecules.sizes[graph]
            src = np.arange(size if molecules.is_ring[graph] else size - 1)
            dst = (src + 1) % size
            atoms = whole_graph(model, torch.ones(size, 1).double(), [(np.r_[src, dst], np.r_[dst, src])])
            readout = model.readout
            torch.testing.assert_close(row, readout.norm(readout.bias + neighbours_term(readout.members, 0, atoms)))


def test_appnp_equals_the_power_iteration(plain, chunking):
    adjacency = np.eye(240)
    np.add.at(adjacency, (plain.dst, plain.src), plain.src != plain.dst)
    smoothing = torch.from_numpy(adjacency / np.sqrt(adjacency.sum(1, keepdims=True) * adjacency.sum(0)))
    with gs.connect(plain.parts(4)) as job:
        task = task_of(job, model="appnp", fanout="all,all,all")
        h = encoded = task.encoder.cpu().entries[0](torch.from_numpy(plain.x).double())
        for _ in range(3):
            h = 0.9 * smoothing @ h + 0.1 * encoded
        expected = task.encoder.head(h)
        task.encoder.to(job.device)
        assert_both_paths_give(task, expected, plain.split == "train", np.arange(240))


def test_without_hops_a_node_gets_an_mlp_of_its_own_inputs(plain, chunking):
    with gs.connect(plain.parts(4)) as job:
        task = task_of(job, model="sage", fanout="none")
        expected = task.encoder.cpu().entries[0](torch.from_numpy(plain.x).double())
        task.encoder.to(job.device)
        assert_both_paths_give(task, expected, plain.split == "train", np.arange(240))


def test_a_sample_gives_the_true_count_of_each_relation(typed):
    expected = np.stack([np.bincount(ends, minlength=90) for ends in (typed.paper, typed.cites[1])], 1)
    assert expected.max(0).min() > 2
    with gs.connect(typed.parts(3)) as job:
        batch = next(iter(task_of(job, model="residual", fanout=[2]).loader()))
    (block,) = batch._subgraph.blocks
    summary = relations.summarise(block, torch.ones(block.num_src, 1, device=block.src.device))
    found = torch.zeros(block.num_dst, 6, dtype=torch.int64)
    found[block.dst[block.runs.indptr[:-1]].cpu(), summary.types.cpu()] = (summary.drawn + summary.undrawn).cpu()
    assert summary.drawn.max() == 2
    assert found[:, [0, 2]].tolist() == expected[batch.index.cpu()].tolist()


def test_other_hosts_count_the_edges_that_they_leave_out(plain, tmp_path):
    with served(plain.parts(4), 4, tmp_path) as cluster:
        degrees = cluster.client.sample(np.arange(240), Query()).counts
        edges = cluster.client.sample(np.arange(240), Query((3,), undrawn=True))
    assert edges.columns[-1].tolist() == np.repeat(np.maximum(degrees - 3, 0), np.minimum(degrees, 3)).tolist()


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.integers(1, 19), st.integers(0, 99))
def test_mean_and_max_equal_torchs_in_values_and_gradients(sizes, width, seed):
    torch.manual_seed(seed)
    rows = torch.randn(7, width, dtype=torch.float64, requires_grad=True)
    index = torch.randint(7, (sum(sizes),))
    indptr = torch.tensor([0, *np.cumsum(sizes)])
    found = mean_and_max(rows, index, indptr)
    expected = torch.cat([F.embedding_bag(index, rows, indptr[:-1], mode=mode) for mode in ("mean", "max")], 1)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, rows, weights)[0] for each in (found, expected)))


def test_input_dropout_keeps_negative_values_and_its_input():
    torch.manual_seed(0)
    rows = torch.full((500, 200), -3.0)
    dropped = dropout(rows, 0.25)
    assert dropped.unique().tolist() == [-4, 0] and (rows == -3).all()
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.01)


def test_measurements_are_standardised_and_flags_and_zeros_stay():
    columns = [[2000, 2002, 2000, 2002], [1, 1, 1, 0], [0, 0, 0, 50], [7, 7, 7, 7], [0, 0, 0, 0]]
    centre, spread = centre_and_spread(np.array(columns, np.float64).T)
    assert centre.tolist() == [2001, 0, 0, 7, 0]
    assert spread.tolist() == [1, 1, 50, 7, 1]


def first_losses(folder, x, name, **settings):
    rows = np.arange(len(x))
    split = np.array(["train", "train", "val", "test"])[rows % 4]
    files = {"nodes.csv": table("id,label,split", rows, rows % 3, split), "x.npy": x.astype(np.float32)}
    files["edges.csv"] = table("src,dst", rows, np.roll(rows, 1))
    parts = cut_files(folder, files)
    train_here(parts, folder / name, model="residual", hidden=8, fanout=[2], epochs=2, **settings)
    return losses(folder / name)


def test_a_columns_unit_changes_nothing(tmp_path):
    x = np.random.default_rng(0).integers(1, 50, (40, 3))
    in_other_units = x * [1000, 1 / 1024, 1] + [0, 0, 1990]
    assert first_losses(tmp_path, in_other_units, "a") == pytest.approx(first_losses(tmp_path, x, "b"), rel=1e-3)


def test_held_out_nodes_do_not_change_the_scales(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3))
    altered = np.where(np.arange(40)[:, None] % 4 >= 2, 1000 * x, x)
    assert first_losses(tmp_path, altered, "a", inductive=True) == first_losses(tmp_path, x, "b", inductive=True)


def test_a_stored_run_keeps_its_scales(plain, tmp_path):
    training = train_here(plain.parts(2), tmp_path, model="residual", hidden=8, fanout=["all"], epochs=1)
    model = training._task.encoder.cpu().eval().double()
    seen = plain.x[plain.split == "train"].astype(np.float64)
    standardised = torch.from_numpy((plain.x - seen.mean(0)) / seen.std(0))
    expected = whole_graph(model, standardised, [(plain.src, plain.dst)]).softmax(1).detach()
    rows = sorted(predict_here(plain.parts(2), tmp_path), key=lambda row: int(row["id"][1:]))
    assert [row["prediction"] for row in rows] == expected.argmax(1).tolist()
