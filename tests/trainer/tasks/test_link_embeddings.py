"""--model embedding, ComplEx, shared negatives, Adagrad and a source's latest edges, each against its formula."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.server.tables import key_table
from graphshard.trainer.features.embeddings import EmbeddingTable
from graphshard.trainer.models.wrapping import wrap
from graphshard.trainer.run import timing
from graphshard.trainer.sampling.negatives import ByDegree, Population
from tests.scripts import trainings
from tests.support import cut_files, keys_of, losses, predict_here, read_back, result_of, table, train_here
from tests.trainer.models.test_models import task_of
from tests.trainer.tasks.test_links import cut_rows, random_rows
from tests.trainer.test_cluster_shapes import assert_alike, launch

USERS, ITEMS, EDGES = 20, 30, 400
VECTORS = {"task": "link", "model": "embedding", "hidden": 8, "optimizer": "adagrad", "lr": 0.1, "epochs": 2}
SHARED = {**VECTORS, "shared_negatives": True, "negatives": 12, "cubic_penalty": 0.01, "batch_size": 64}
COMPLEX = {**SHARED, "decoder": "complex", "fanout": "none"}
IN_ORDER = {**SHARED, "fanout": [{"rev_e": 3, "*": 0}], "sampling": "latest", "negatives_from": "degree"}


def complex_rows(rows):
    real, imaginary = np.split(np.asarray(rows, np.float64), 2, axis=-1)
    return real + 1j * imaginary


def embeddings_of(parts, run):
    """By key: users before items."""
    rows = sorted(predict_here(parts, run, embeddings=True), key=lambda row: (row.get("type") == "item", row["id"]))
    return np.array([row["embedding"] for row in rows], np.float64)


def shop(folder, parts=2, late_seed=1, split=True, timed=True):
    """Each user has 20 purchases, two at a time, in no order in the file. `late_seed` draws the last four's items."""
    random = np.random.default_rng(0)
    user, place = np.divmod(random.permutation(EDGES), 20)
    time = 1000 * (user % 3) + place // 2
    item = random.integers(ITEMS - 10, size=EDGES)
    item[place >= 16] = np.random.default_rng(late_seed).integers(ITEMS - 10, ITEMS, size=4 * USERS)
    x = random.random((ITEMS, 3)).astype(np.float32) + 1
    files = {
        "users.csv": table("id", range(USERS)),
        "items.csv": table("id", range(ITEMS)),
        "x.npy": x,
        "e.csv": table("src,dst,time", user, item, time),
        "graph.yaml": "nodes: {user: {file: users.csv}, item: {file: items.csv, features: x.npy}}\n"
        f"edges: {{e: {{file: e.csv, from: user, to: item, reverse: true, {'time: time' * timed}}}}}",
    }
    cut = cut_files(folder, files, parts, **{"edge_split": "0.8,0.1,0.1", "split_by": "source-time"} if split else {})
    return SimpleNamespace(parts=cut, user=user, item=item, time=time, x=x, is_training=place < (16 if split else 20))


def latest_items(graph, user, before, count=3):
    rows = np.flatnonzero((graph.user == user) & graph.is_training & (graph.time < before))
    return graph.item[rows[np.argsort(graph.time[rows], kind="stable")]][-count:].tolist()


@pytest.fixture(scope="module")
def purchases(tmp_path_factory):
    return shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    """A trained ComplEx, with every score by [relation][anchor, answer], and those of the reciprocals."""
    rows = random_rows()
    parts = cut_rows(tmp_path_factory.mktemp("facts"), rows, 30, "reverse: true")
    run = parts.parent / "run"
    relations = complex_rows(train_here(parts, run, **COMPLEX)._task.decoder.relations.detach().cpu())
    nodes = complex_rows(embeddings_of(parts, run))
    scores = np.einsum("ak,rk,bk->rab", nodes, relations, nodes.conj()).real
    tails, heads = dict(zip("ab", scores[:2], strict=True)), dict(zip("ab", scores[4:6], strict=True))
    return SimpleNamespace(rows=rows, parts=parts, run=run, tails=tails, heads=heads)


def filtered_mrr(rows, tails, heads):
    known, ranks = {row[:3] for row in rows}, []
    for src, dst, rel, _ in (row for row in rows if row[3] == "test"):
        of_tails = tails[rel][src, dst], [tails[rel][src, n] for n in range(30) if (src, n, rel) not in known]
        of_heads = heads[rel][dst, src], [heads[rel][dst, n] for n in range(30) if (n, dst, rel) not in known]
        for true, rivals in (of_tails, of_heads):
            ranks.append(1 + np.greater(rivals, true).sum() + np.equal(rivals, true).sum() / 2)
    return np.mean(1 / np.array(ranks))


def test_complex_ranks_sources_by_the_reciprocal_relation(facts):
    assert result_of(facts.run)["test"]["mrr"] == pytest.approx(filtered_mrr(facts.rows, facts.tails, facts.heads))


def test_the_baseline_ranks_nodes_by_their_training_edges(facts):
    degrees = np.zeros(30)
    for src, dst, _, split in facts.rows:
        if split == "train" and src != dst:
            degrees[[src, dst]] += 1  # each edge has its reverse
    scores = dict.fromkeys("ab", np.tile(degrees, (30, 1)))
    assert result_of(facts.run)["test"]["popularity_mrr"] == pytest.approx(filtered_mrr(facts.rows, scores, scores))


def test_complex_scores_pairs_and_partners_with_their_direction(facts, tmp_path):
    (tmp_path / "pairs.csv").write_text("src,dst,relation\n3,4,b\n4,3,b\n29,0,a\n")
    found = [row["score"] for row in predict_here(facts.parts, facts.run, tmp_path / "pairs.csv")]
    assert found == pytest.approx([facts.tails["b"][3, 4], facts.tails["b"][4, 3], facts.tails["a"][29, 0]], abs=1e-5)
    assert abs(found[0] - found[1]) > 1e-4
    known = {4} | {dst for src, dst, rel, _ in facts.rows if (src, rel) == (4, "a")}
    with gs.load(facts.run) as loaded:
        listed = loaded.predict([4], top_k=5, relation="a")["dst"].to_pylist()
    assert listed == [node for node in np.argsort(-facts.tails["a"][4]) if node not in known][:5]


def test_a_warm_start_begins_with_the_same_vectors(facts, tmp_path):
    train_here(facts.parts, tmp_path / "warm", init_from=facts.run, epochs=1, lr=1e-9)
    assert embeddings_of(facts.parts, tmp_path / "warm") == pytest.approx(
        embeddings_of(facts.parts, facts.run), abs=1e-6
    )
    assert result_of(tmp_path / "warm")["test"] == pytest.approx(result_of(facts.run)["test"])


def as_complex(rows):
    return torch.complex(*rows.chunk(2, -1))


def first_batch(job, **settings):
    """A task's decoder and first batch, random outputs for that, and the stored ID of each output."""
    task = task_of(job, task="link", model="embedding", fanout="none", batch_size=40, **settings)
    batch = next(iter(task.loader()))
    nodes = batch._subgraph.nodes
    return task.decoder, batch, torch.randn(len(nodes), 8, dtype=torch.float64, requires_grad=True), nodes


def assert_same_losses_and_gradients(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    weights = torch.rand_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(each @ weights, inputs) for each in (found, expected)))


@pytest.mark.parametrize("negatives", [7, 1000])
@pytest.mark.parametrize("metric", ["mrr", "recall@5"])
def test_the_shared_loss_is_a_weighted_softmax_with_a_cubic_penalty(typed, negatives, metric):
    """With more negatives than nodes, it is the exact softmax over each type."""
    with gs.connect(typed.parts(2, edge_split="0.8,0.1,0.1"), device="cpu") as job:
        settings = {"decoder": "complex", "shared_negatives": True, "cubic_penalty": 0.1, "metric": metric}
        decoder, batch, outputs, nodes = first_batch(job, negatives=negatives, **settings)
        manifest = job._components.manifest
    types, rows = manifest.types_of(nodes), as_complex(outputs)
    forward, backward = as_complex(decoder.relations).chunk(2)
    drawn = {types[rivals.rows[0]]: rivals.rows.tolist() for rivals in batch.rivals}
    counts = [kind.count for kind in manifest.node_types]
    assert all(len(set(found)) == min(negatives, counts[kind]) for kind, found in drawn.items())
    assert len(drawn) == (2 if metric == "mrr" else 1)

    def end_loss(anchor, answer, relation):
        scores = (rows[anchor] * relation * rows.conj()).sum(1).real
        others = [row for row in drawn[types[answer]] if row not in (anchor, answer)]
        exact = list({anchor, answer} if types[anchor] == types[answer] else {answer})
        weight = counts[types[answer]] / len(drawn[types[answer]])
        return (scores[exact].exp().sum() + weight * scores[others].exp().sum()).log() - scores[answer]

    expected = []
    for src, dst, kind in zip(batch._src[:, 0].tolist(), batch._dst[:, 0].tolist(), batch.y, strict=True):
        loss = end_loss(src, dst, forward[kind])
        if metric == "mrr":
            loss = (loss + end_loss(dst, src, backward[kind])) / 2
        cubes = [vector.abs().pow(3).sum() for vector in (rows[src], rows[dst], forward[kind], backward[kind])]
        expected.append(loss + 0.1 * (cubes[0] + cubes[1] + (cubes[2] + cubes[3]) / 2))
    assert_same_losses_and_gradients(decoder(outputs, batch), torch.stack(expected), [outputs, decoder.relations])


def test_with_its_own_negatives_an_edge_is_compared_in_each_ones_direction(typed):
    with gs.connect(typed.parts(2, edge_split="0.8,0.1,0.1"), device="cpu") as job:
        decoder, batch, outputs, _ = first_batch(job, decoder="complex", negatives=6)
    src, dst = map(as_complex, batch.endpoints(outputs))
    forward, backward = (half[batch.y, None] for half in as_complex(decoder.relations).chunk(2))
    tails, heads = (src * forward * dst.conj()).sum(2).real, (dst * backward * src.conj()).sum(2).real
    margins = torch.where(batch._src != batch._src[:, :1], heads - heads[:, :1], tails - tails[:, :1])
    assert_same_losses_and_gradients(decoder(outputs, batch), margins.logsumexp(1), [outputs, decoder.relations])


def test_each_node_weighs_one_on_average_among_negatives_drawn_by_degree(purchases):
    with gs.connect(purchases.parts) as job:
        own = job._components
        distribution = ByDegree(Population.everyone(own.client), own.ranks.placement)
        weights, draws = np.zeros((2, USERS + ITEMS))
        for state in range(500):
            drawn = distribution.shared(1, 1000, state, None)
            keys = own.client.fetch(key_table(own.manifest), drawn.nodes)
            weights[keys] += np.exp(drawn.log_weights) / 500
            draws[keys] += 1
    assert weights == pytest.approx([0] * USERS + [1] * ITEMS, abs=0.2)
    assert draws[USERS : USERS + 20].min() > draws[USERS + 20 :].max()  # the last ten have only held-out edges


def test_shared_negatives_from_the_batch_are_ends_of_its_edges(facts):
    with gs.connect(facts.parts, device="cpu") as job:
        _, batch, _, _ = first_batch(job, shared_negatives=True, negatives_from="batch", negatives=1000)
    ends = {*batch._src.flatten().tolist(), *batch._dst.flatten().tolist()}
    assert [sorted(rivals.rows.tolist()) for rivals in batch.rivals] == [sorted(ends)] * 2


def test_the_sharded_adagrad_equals_torchs(facts):
    with gs.connect(facts.parts, device="cpu") as job:
        own = job._components
        ours = EmbeddingTable(own.client, own.ranks, [0], 4, 0.1, 0, torch.float64, job.device, uses_adagrad=True)
        theirs = ours.tables["weight"].clone().requires_grad_()
        optimizer = torch.optim.Adagrad([theirs], 0.1)
        for nodes in np.random.default_rng(0).integers(25, size=(6, 12)):
            optimizer.zero_grad()
            for rows in (ours.look_up(nodes)["n"], theirs[nodes]):
                (rows - 1).pow(4).sum().backward()
            ours.step()
            optimizer.step()
    torch.testing.assert_close(ours.tables["weight"], theirs.detach())


def test_a_source_sees_its_latest_edges_from_strictly_before_the_seed(purchases):
    with gs.connect(purchases.parts, device="cpu") as job:
        settings = {name: value for name, value in IN_ORDER.items() if name != "hidden"}
        seen = {}
        for batch in task_of(job, **settings, exclude_targets="none").loader():
            (block,) = batch._subgraph.blocks
            items = keys_of(job, batch)[block.src] - USERS
            for row, output in zip(batch.index.tolist(), batch._src[:, 0], strict=True):
                seen[row] = items[block.indptr[output] : block.indptr[output + 1]].tolist()
    rows = np.flatnonzero(purchases.is_training).tolist()
    assert seen == {row: latest_items(purchases, purchases.user[row], purchases.time[row]) for row in rows}


@pytest.mark.parametrize("case", ["latest", "uniform", "on a later graph"])
def test_a_users_embedding_is_pooled_from_their_items(purchases, tmp_path, case):
    sampling = "uniform" if case == "uniform" else "latest"
    task = train_here(purchases.parts, tmp_path / "run", **{**IN_ORDER, "sampling": sampling})._task
    if case == "on a later graph":
        with pytest.raises(gs.InputError, match="this graph's edges have no times"):
            embeddings_of(shop(tmp_path, split=False, timed=False).parts, tmp_path / "run")
        purchases = shop(tmp_path, split=False)
    of_items = task.embeddings.own_rows(np.argsort(task.embeddings._keys)[-ITEMS:])
    learned = np.concatenate([np.tile(task.encoder.common_rows[0].tolist(), (USERS, 1)), of_items])
    weight = task.encoder.entries[0].weight.detach().cpu().numpy()
    learned[USERS:] += purchases.x / purchases.x.sum(1, keepdims=True) @ weight.T
    expected = learned[:, :8].copy()
    for user in range(USERS):
        items = latest_items(purchases, user, np.inf, 3 if sampling == "latest" else EDGES)
        weights = np.sqrt([5 / 7, 5 / 6, 1]) if sampling == "latest" else np.full(len(items), 3 / len(items))
        expected[user] += (
            weights @ learned[USERS:][items, 8:] / (np.linalg.norm(weights) if len(items) == 3 else 3**0.5)
        )
    assert embeddings_of(purchases.parts, tmp_path / "run") == pytest.approx(expected, abs=1e-5)


def test_other_held_out_items_change_no_loss(purchases, tmp_path):
    for name, graph in (("first", purchases), ("second", shop(tmp_path, late_seed=2))):
        train_here(graph.parts, tmp_path / name, **IN_ORDER, shuffle="global", precision="float64")
    assert losses(tmp_path / "first") == pytest.approx(losses(tmp_path / "second"), abs=1e-12)
    assert result_of(tmp_path / "first")["test"] != result_of(tmp_path / "second")["test"]


@pytest.fixture(params=["complex", "in order"])
def case(request, facts, purchases):
    return (facts.parts, COMPLEX) if request.param == "complex" else (purchases.parts, IN_ORDER)


def test_a_resumed_run_equals_an_unbroken_one(case, tmp_path):
    parts, settings = case
    train_here(parts, tmp_path / "unbroken", **settings, device="cpu")
    run = shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
    shutil.rmtree(run / "checkpoints/000002")
    train_here(parts, run, device="cpu")
    assert len(losses(run)) >= 8 and losses(run) == losses(tmp_path / "unbroken")
    assert np.array_equal(embeddings_of(parts, run), embeddings_of(parts, tmp_path / "unbroken"))


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_results(case, tmp_path):
    parts, settings = case
    for device, precision in (("cuda", "float64"), ("cpu", "float64"), ("cuda", "bf16")):
        training = train_here(parts, tmp_path / f"{device}-{precision}", **settings, device=device, precision=precision)
        assert training._device.type == device
    expected = tmp_path / "cpu-float64"
    assert losses(tmp_path / "cuda-float64") == pytest.approx(losses(expected), abs=1e-8)
    assert result_of(tmp_path / "cuda-float64")["test"] == pytest.approx(result_of(expected)["test"], abs=1e-6)
    assert losses(tmp_path / "cuda-bf16") == pytest.approx(losses(expected), rel=0.1)


def test_two_hosts_give_the_results_of_one(tmp_path):
    """The last step of an epoch has one edge, so one host has only a placeholder."""
    exact = {"shuffle": "global", "precision": "float64", "predict": True, "records": False, "global_batch_size": 29}
    runs = {"complex": COMPLEX, "in order": IN_ORDER, "from the batch": {**COMPLEX, "negatives_from": "batch"}}
    runs = {name: {**settings, **exact} for name, settings in runs.items()}
    for settings in runs.values():
        del settings["batch_size"]
    launch(shop(tmp_path, 4).parts, tmp_path / "many", runs, trainers=1)
    with gs.connect(shop(tmp_path, 1).parts, device="cpu") as job:
        trainings.run(job, tmp_path / "one", runs)
    for name in runs:
        assert_alike(SimpleNamespace(many=tmp_path / "many", one=tmp_path / "one"), name)


def test_a_model_of_embeddings_alone_needs_no_ddp_and_its_step_counts_as_compute(monkeypatch):
    model = torch.nn.Identity()
    assert wrap(model, None, print, distributed=True) is model

    ticks = iter([0.0, 5.0, 6.0])
    monkeypatch.setattr(timing, "_now", lambda device: next(ticks))
    clock = timing.StepClock(model, torch.device("cpu"))
    clock.end_backward()
    assert {stage: seconds for stage, seconds in clock.cost.seconds.items() if seconds} == {"compute": 5}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({**COMPLEX, "hidden": 7}, "needs an even --hidden"),
        ({**COMPLEX, "fanout": [2, 2]}, "at most one hop"),
        ({**COMPLEX, "featureless": "degree"}, "Leave out --featureless degree"),
        ({**SHARED, "model": "vgae"}, "has its own loss"),
        ({**IN_ORDER, "shared_negatives": False}, "needs --shared-negatives and one hop"),
    ],
)
def test_settings_that_cannot_work_are_named(purchases, tmp_path, settings, message):
    with pytest.raises(gs.InputError, match=message):
        train_here(purchases.parts, tmp_path / "run", **settings)


OPPOSITES = [(0, 1, "a", "train"), (1, 0, "a", "test"), (2, 3, "a", "train"), (2, 3, "a", "val"), (4, 5, "b", "train")]


@pytest.mark.parametrize(
    ("rows", "settings", "targets"),
    [
        (OPPOSITES, "", {0}),
        (OPPOSITES, "reverse: true", {0}),
        (OPPOSITES, "undirected: true", set()),
        (OPPOSITES, "reverse_of: {b: a}", set()),
        ([(src, dst, "a", split) for src, dst, _, split in OPPOSITES], "reverse: true", set()),
    ],
    ids=["facts", "with reverses", "undirected", "a given reverse", "one relation"],
)
def test_only_a_knowledge_graph_trains_on_the_opposite_of_a_held_out_edge(tmp_path, rows, settings, targets):
    edges = read_back(cut_rows(tmp_path, rows, settings=settings)).edges
    assert {edge.key for edge in edges if edge.split == 1} - {4} == targets
    assert {edge.key for edge in edges if edge.views} == {4}
