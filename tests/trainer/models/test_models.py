"""The built-in models against DGL's layers with the same weights, on a whole directed graph."""

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.partition.store.manifest import Split
from graphshard.server.tables import key_table
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.inference import by_layer as inference
from graphshard.trainer.models.ops import relu_dropout
from graphshard.trainer.tasks.factory import make_task


def task_of(job, **settings):
    own = job._components
    plan = plan_run(TrainConfig(hidden=8, precision="float64", **settings), own.manifest)
    task = make_task(plan, own.features, own.scratch)
    task.embeddings.tables["updates"] += 1  # or inference would read the untrained rows as zeros
    with torch.no_grad():
        for parameter in task.network.parameters():  # biases start at zero, which would hide a mistake
            parameter += torch.randn_like(parameter) / 10
    task.network.eval()
    return task


@torch.no_grad()
def layer_wise(task, nodes):
    computed, rows = zip(*task.inference.outputs_by_owner(task.target.seeds_at(nodes), 3), strict=True)
    keys = task.client.fetch(key_table(task.client.manifest), np.concatenate(computed))
    return torch.cat(rows)[np.argsort(keys)].cpu()


@torch.no_grad()
def batched(task):
    results = [(batch.index, task.encoder(batch, task.inputs(batch))) for batch in task.loader()]
    index, rows = (torch.cat(pieces).cpu() for pieces in zip(*results, strict=True))
    return rows[index.argsort()]


def with_weights(module, **weights):
    module = module.double()
    module.load_state_dict({name.replace("__", "."): value for name, value in weights.items()}, strict=False)
    assert {name for name, _ in module.named_parameters()} == {name.replace("__", ".") for name in weights}
    return module


def reference_layer(dgl, model, layer, graph, h):
    one_loop = graph.remove_self_loop().add_self_loop()
    if model == "sage":
        own = {"fc_self__weight": layer.own.weight, "fc_self__bias": layer.own.bias}
        conv = dgl.nn.SAGEConv(h.shape[1], layer.own.out_features, "mean")
        return with_weights(conv, fc_neigh__weight=layer.neighbours.weight, **own)(graph, h)
    if model == "gcn":
        conv = dgl.nn.GraphConv(h.shape[1], layer.linear.out_features)
        return with_weights(conv, weight=layer.linear.weight.T, bias=layer.linear.bias)(one_loop, h)
    if model == "gat":
        conv = dgl.nn.GATConv(h.shape[1], layer.attend_src.shape[1], layer.heads)
        attention = {"attn_l": layer.attend_src[None], "attn_r": layer.attend_dst[None]}
        return with_weights(conv, fc__weight=layer.project.weight, bias=layer.bias, **attention)(one_loop, h).flatten(1)
    return dgl.nn.GINConv(layer.mlp, "sum").double()(graph, h)


@pytest.fixture(params=["whole", "hubs in chunks"])
def chunking(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(inference, "CHUNK_VALUES", 8 * 40)


def assert_both_paths_give(task, expected, is_training, nodes):
    expected = expected.detach()
    torch.testing.assert_close(layer_wise(task, nodes), expected, rtol=1e-6, atol=1e-6)  # DGL's norms are float32
    torch.testing.assert_close(batched(task), expected[is_training], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gin"])
def test_a_model_equals_dgl(dgl, plain, model, chunking):
    graph, h = dgl.graph((plain.src, plain.dst), num_nodes=240), torch.from_numpy(plain.x).double()
    with gs.connect(plain.parts(4)) as job:
        task = task_of(job, model=model, fanout="all,all,all", batch_size=50)
        for hop, layer in enumerate(task.encoder.cpu().layers):
            h = reference_layer(dgl, model, layer, graph, h.relu() if hop else h)
        task.encoder.to(job.device)
        assert_both_paths_give(task, h, plain.split == "train", np.arange(240))


@pytest.mark.parametrize("order", [2, 3, 4])
def test_chebnet_equals_the_matrix_polynomial(plain, order, chunking):
    adjacency = np.zeros((240, 240))
    np.add.at(adjacency, (plain.dst, plain.src), plain.src != plain.dst)
    scale = [np.maximum(adjacency.sum(axis, keepdims=True), 1) ** -0.5 for axis in (0, 1)]
    laplacian, h = torch.from_numpy(-adjacency * scale[0] * scale[1]), torch.from_numpy(plain.x).double()
    with gs.connect(plain.parts(4)) as job:
        task = task_of(job, model="cheb", order=order, fanout=["all"] * 2 * (order - 1))
        for depth, layer in enumerate(task.encoder.cpu().layers[order - 2 :: order - 1]):
            terms = [h.relu() if depth else h]
            terms.append(laplacian @ terms[0])
            while len(terms) < order:
                terms.append(2 * laplacian @ terms[-1] - terms[-2])
            h = layer.linear(torch.cat(terms, 1))
        task.encoder.to(job.device)
        assert_both_paths_give(task, h, plain.split == "train", np.arange(240))


@pytest.mark.parametrize("sharing", [{}, {"bases": 2}, {"blocks": 2}])
def test_rgcn_equals_the_sum_over_relations(typed, sharing, chunking):
    author, venue = typed.author + 90, 135
    pairs = [(author, typed.paper), (typed.paper, author), typed.cites, ([7], [venue]), ([venue], [7])]
    means = np.zeros((6, 136, 136))
    for relation, (src, dst) in enumerate(pairs):
        np.add.at(means[relation], (dst, src), 1)
    means = torch.from_numpy(means / np.maximum(means.sum(2, keepdims=True), 1))
    with gs.connect(typed.parts(4)) as job:
        task = task_of(job, fanout="all,all", **sharing)
        learned = task.embeddings.tables["weight"][np.argsort(task.embeddings._keys)]
        inputs = [torch.from_numpy(typed.x).double(), learned, torch.tensor([[3.0, 1.0]]).double()]
        h = torch.cat([entry(rows) for entry, rows in zip(task.encoder.cpu().entries, inputs, strict=False)])
        for hop, layer in enumerate(task.encoder.layers):
            h = h.relu() if hop else h
            weights = (
                layer.weight if layer.mixing is None else torch.einsum("rb,bkio->rkio", layer.mixing, layer.weight)
            )
            h = layer.own(h) + sum(mean @ h @ torch.block_diag(*w) for mean, w in zip(means, weights, strict=True))
        task.encoder.to(job.device)
        assert_both_paths_give(task, h[:90], typed.split == "train", task.target.own_seeds(None).ids)


def test_a_sampled_gcn_layer_is_unbiased(plain):
    with gs.connect(plain.parts(2)) as job:
        sampled, whole = (task_of(job, model="gcn", fanout=[fanout]) for fanout in (4, "all"))
        loader = sampled.loader()
        sampled.loader = lambda: loader  # each pass is a new epoch
        draws, exact = torch.stack([batched(sampled) for _ in range(150)]), batched(whole)
    assert (draws.mean(0) - exact).abs().mean() < 0.15 * (draws - exact).abs().mean()


def test_validation_computes_only_what_its_seeds_reach(plain):
    with gs.connect(plain.parts(2)) as job:
        task, own = task_of(job, fanout="all,all"), job._components
        keys = own.client.fetch(key_table(own.manifest), np.arange(240))
        with torch.no_grad():
            task.evaluate(Split.VAL)
        first, last = (set(keys[nodes].tolist()) for nodes in task.inference._reused_plan)
    assert last == set(np.flatnonzero(plain.split == "val").tolist())
    assert first == last | set(plain.src[np.isin(plain.dst, list(last))].tolist())


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_the_mean_and_its_gradient_is_its_mask(rate):
    torch.manual_seed(0)
    h = torch.randn(999, 301, requires_grad=True)
    out = relu_dropout(h.clone(), rate)
    out.backward(torch.ones_like(out))
    assert (out[h > 0] == 0).float().mean() == pytest.approx(rate, abs=0.005)
    torch.testing.assert_close(out, h * (out > 0) / (1 - rate), rtol=1e-4, atol=0)
    torch.testing.assert_close(h.grad, (out > 0) / (1 - rate), rtol=1e-4, atol=0)


@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gin", "cheb", "rgcn", "residual", "appnp"])
def test_gradients_equal_finite_differences(plain, model):
    with gs.connect(plain.parts(2)) as job:
        task = task_of(job, model=model, fanout=[2] * 4, batch_size=8, dropout=0.3)
        batch = next(iter(task.loader()))
    task.network.train()

    def losses(x):
        torch.manual_seed(0)
        return task.network(batch, {"node": x})

    assert torch.autograd.gradcheck(losses, batch.x.requires_grad_(), fast_mode=True, nondet_tol=1e-9)
