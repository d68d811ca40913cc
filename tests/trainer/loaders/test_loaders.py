import gc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graphshard as gs
from graphshard.trainer.features import buffers
from graphshard.trainer.sampling.schedule import NO_HOME, share_out
from tests.support import cut_files, keys_of, table


@pytest.fixture(scope="module")
def job(plain):
    with gs.connect(plain.parts(4)) as job:
        yield job


def rows_of(x):
    return (x[:, 0] * 1000).round().long().cpu()


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(NO_HOME, 2)), min_size=1, max_size=6),
    st.integers(1, 3),
    st.integers(1, 9),
)
def test_every_seed_is_dealt_once_and_shares_are_even(pools, trainers, batch_size):
    (sizes, homes), hosts = zip(*pools, strict=True), [rank // trainers for rank in range(3 * trainers)]
    taken, dealt, steps = [0] * len(sizes), [], 0
    while taken != list(sizes):
        shares = share_out(sizes, taken, homes, hosts, batch_size)
        counts = [sum(run.stop - run.start for run in share) for share in shares]
        assert max(counts) <= batch_size and max(counts) - min(counts) <= 1 and counts[0]
        for host in range(3):  # a host gives seeds away only if it takes in none
            runs = [
                (hosts[rank] == host, homes[run.pool] == host) for rank, share in enumerate(shares) for run in share
            ]
            assert not ((True, False) in runs and (False, True) in runs)
        for run in (run for share in shares for run in share):
            dealt += [(run.pool, at) for at in range(run.start, run.stop)]
            taken[run.pool] = max(taken[run.pool], run.stop)
        steps += 1
    assert sorted(dealt) == [(pool, at) for pool, size in enumerate(sizes) for at in range(size)]
    assert steps == -(-sum(sizes) // (batch_size * len(hosts)))


def test_blocks_hold_true_edges_with_their_features(dgl, plain, job):
    degree = np.bincount(plain.dst, minlength=240)
    for batch in gs.NodeLoader(job, "all", fanout=[4, 2], batch_size=64):
        rows = rows_of(batch.x)
        assert np.array_equal(batch.x, plain.x[keys_of(job, batch)])
        assert rows[: len(batch)].tolist() == batch.index.tolist()
        assert batch.y.tolist() == plain.label[batch.index].tolist()
        for block, fanout in zip(batch.dgl_blocks(), (2, 4), strict=True):
            src, dst = block.edges(order="eid")
            edge = block.edata["x"][:, 0].long()
            assert len(edge.unique()) == len(edge)
            assert (rows[src].tolist(), rows[dst].tolist()) == (plain.src[edge].tolist(), plain.dst[edge].tolist())
            assert block.in_degrees().tolist() == np.minimum(degree[rows[: block.num_dst_nodes()]], fanout).tolist()


def test_one_graph_and_pyg_data_hold_each_edge_once(dgl, plain, job):
    pytest.importorskip("torch_geometric")
    batch = next(iter(gs.NodeLoader(job, fanout=["all", "all"], batch_size=3)))
    graph, data, rows = batch.dgl_graph(), batch.to_pyg(), rows_of(batch.x)
    near = {*batch.index.tolist(), *plain.src[np.isin(plain.dst, batch.index)]}
    edge = graph.edata["x"][:, 0].long()
    assert sorted(edge.tolist()) == np.flatnonzero(np.isin(plain.dst, list(near))).tolist()
    assert rows[torch.stack(graph.edges())].tolist() == [plain.src[edge].tolist(), plain.dst[edge].tolist()]
    assert torch.equal(data.edge_index, torch.stack(graph.edges())) and torch.equal(data.edge_attr, graph.edata["x"])


@pytest.mark.parametrize("large", [0, buffers._LARGE])
def test_views_of_every_batch_stay_unchanged_and_freed_buffers_are_reused(plain, job, monkeypatch, large):
    monkeypatch.setattr(buffers, "_LARGE", large)
    monkeypatch.setattr(buffers, "_SMALLEST", 0)
    loader = gs.NodeLoader(job, "all", fanout=["all"], batch_size=8)
    kept = [(batch.x[1:, 1:].numpy()[::2], batch.x.detach().view(-1)[:8], keys_of(job, batch)) for batch in loader]
    gc.collect()
    assert len({batch.x.data_ptr() for _ in range(3) for batch in loader}) < len(loader)
    for array, tensor, rows in kept:
        assert np.array_equal(array, plain.x[rows][1::2, 1:]) and np.array_equal(tensor, plain.x[rows[0]])


@pytest.mark.parametrize("shuffle", ["local", "global"])
def test_epochs_differ_and_a_break_starts_the_next(plain, job, shuffle):
    loader = gs.NodeLoader(job, fanout=[1], batch_size=50, shuffle=shuffle)
    first = [batch.index.tolist() for batch in loader]
    next(iter(loader))
    third = [batch.index.tolist() for batch in loader]
    assert (loader.epoch, len(loader)) == (3, len(first))
    assert first != third
    for epoch in (first, third):
        assert sorted(seed for batch in epoch for seed in batch) == np.flatnonzero(plain.split == "train").tolist()


def test_each_hop_and_step_draws_anew(plain, job):
    loader, draws = gs.NodeLoader(job, "all", fanout=[5, 5]), []
    for _ in range(2):
        (batch,) = loader
        hub = batch.index.tolist().index(5)
        for block in batch._subgraph.blocks:
            draws.append(frozenset(keys_of(job, batch)[block.src[block.dst == hub].cpu()].tolist()))
    assert len(set(draws)) == 4


def test_an_inductive_sample_has_only_training_nodes(plain, job):
    (batch,) = gs.NodeLoader(job, fanout=["all"], inductive=True)
    is_training = plain.split == "train"
    assert is_training[rows_of(batch.x)].all()
    assert len(batch._subgraph.blocks[0].src) == (is_training[plain.src] & is_training[plain.dst]).sum()


def test_heterograph_blocks_train_a_hetero_graph_conv(dgl, typed):
    with gs.connect(typed.parts(4)) as job:
        embeddings, schema = gs.Embeddings(job, 4), job.schema
        widths = {name: schema.feature_widths.get(name, 4) for name in schema.num_nodes}
        convs = {name: dgl.nn.SAGEConv((widths[src], widths[dst]), 3, "mean") for src, name, dst in schema.edge_types}
        for batch in gs.NodeLoader(job, fanout=[{"writes": "all", "*": 1}], batch_size=20):
            (block,) = batch.dgl_blocks()
            assert set(block.canonical_etypes) == set(schema.edge_types)
            rows = block.edges["writes"].data["x"][:, 0].long()
            assert sorted(rows.tolist()) == np.flatnonzero(np.isin(typed.paper, batch.index)).tolist()
            assert batch.index[block.edges(etype="writes")[1]].tolist() == typed.paper[rows].tolist()
            assert block.in_degrees(etype="cites").max() == 1
            out = dgl.nn.HeteroGraphConv(convs)(block, embeddings(batch))["paper"]
            batch.mean(torch.nn.functional.cross_entropy(out, batch.y, reduction="none")).backward()
            embeddings.step()
        assert embeddings._table.tables["mean"].any()


def test_embeddings_learn_as_torchs_sparse_adam_does(typed):
    from graphshard.server.tables import key_table

    with gs.connect(typed.parts(3)) as job:
        ours, own = gs.Embeddings(job, 4, lr=0.1), job._components
        order = np.argsort(ours._table._keys)
        theirs = torch.nn.Embedding.from_pretrained(ours._table.tables["weight"][order], freeze=False, sparse=True)
        optimizer = torch.optim.SparseAdam(theirs.parameters(), 0.1)
        for batch in gs.NodeLoader(job, fanout=[2], batch_size=8):
            nodes = batch._subgraph.nodes[batch._subgraph.rows_of_type["author"].cpu()]
            rows = torch.from_numpy(own.client.fetch(key_table(own.manifest), np.atleast_1d(nodes)) - 90)
            ours(batch)["author"].sin().sum().backward()
            ours.step()
            optimizer.zero_grad()
            theirs(rows.long()).sin().sum().backward()
            optimizer.step()
        torch.testing.assert_close(ours._table.tables["weight"][order], theirs.weight.detach())


def test_small_graphs_come_whole_as_dgl_would_batch_them(dgl, molecules):
    with gs.connect(molecules.parts(3)) as job:
        seen = Counter()
        for batch in gs.GraphLoader(job, "all", batch_size=7):
            graph = batch.dgl_graph()
            graph.ndata["end"] = batch.node_y["atom"]
            for row, label, small in zip(batch.index.tolist(), batch.y, dgl.unbatch(graph), strict=True):
                size, is_ring = molecules.sizes[row], molecules.is_ring[row]
                assert (small.num_nodes(), small.num_edges()) == (size, 2 * (size - 1 + is_ring))
                assert job.schema.label_names["graph"][label] == ("ring" if is_ring else "chain")
                assert torch.equal(small.ndata["end"] == 1, small.in_degrees() == 1)
                seen[row] += 1
        assert seen == dict.fromkeys(range(41), 1)


def test_the_whole_graph_is_the_input(dgl, plain, job):
    graph = job.whole_graph()
    edge = graph.edata["x"][:, 0].long()
    assert sorted(edge.tolist()) == list(range(len(plain.src)))
    assert torch.stack(graph.edges()).tolist() == [plain.src[edge].tolist(), plain.dst[edge].tolist()]
    assert np.array_equal(graph.ndata["x"], plain.x) and np.array_equal(graph.ndata["y"], plain.label)
    assert np.array_equal(graph.ndata["val_mask"], plain.split == "val")


def test_resident_rows_change_no_batch(plain):
    """The GPU's resident rows, here on the CPU."""
    from graphshard.trainer.features.popularity import feature_tables
    from graphshard.trainer.features.resident import load_resident

    with gs.connect(plain.parts(2)) as job:
        features = job._components.features
        tables = feature_tables(features.client.manifest)
        features.resident = load_resident(features.client, tables, {}, np.arange(239, 170, -1), 3200, job.device)
        assert [len(resident.rows) for resident in features.resident.values()] == [100]
        for batch in gs.NodeLoader(job, "all", fanout=[3], batch_size=50):
            assert np.array_equal(batch.x.cpu(), plain.x[keys_of(job, batch)])


def test_break_ends_the_epoch_at_once_and_a_resume_agrees(plain, tmp_path):
    def run(out, stop_after=None):
        with gs.connect(plain.parts(2), out=out) as job:
            loader, passes = gs.NodeLoader(job, fanout=[1], batch_size=10), []
            job.restore(loader=loader)
            while loader.epoch < 3 and len(passes) != stop_after:
                for batch in loader:
                    passes.append(batch.index.tolist())
                    break
                job.save(loader=loader)
            return passes

    unbroken = run(tmp_path / "unbroken")
    assert len(unbroken) == 3 and run(tmp_path / "broken", 1) + run(tmp_path / "broken") == unbroken


def test_an_iterator_that_is_dropped_late_ends_no_other_epoch(job):
    loader = gs.NodeLoader(job, fanout=[1], batch_size=10)
    next(early := iter(loader))
    next(later := iter(loader))
    del early
    assert loader.epoch == 1 and len(list(later)) == len(loader) - 1 and loader.epoch == 2


def masks(job, seed, loaders=1):
    torch.manual_seed(seed)
    passes = zip(*(gs.NodeLoader(job, fanout=[1], batch_size=50) for _ in range(loaders)), strict=True)
    return [torch.nn.functional.dropout(torch.ones(40, device=job.device)).tolist() for _ in passes]


@pytest.mark.parametrize("loaders", [1, 2])
def test_dropout_follows_the_scripts_seed_and_the_generator_is_handed_back(job, loaders):
    first = masks(job, 1, loaders)
    after = torch.rand(3)
    assert first == masks(job, 1, loaders) != masks(job, 2, loaders) and first[0] != first[1]
    torch.manual_seed(1)
    assert torch.equal(after, torch.rand(3))


def test_models_that_are_built_after_an_epoch_differ(job):
    def model_after_an_epoch():
        list(gs.NodeLoader(job, fanout=[1]))
        return torch.nn.Linear(4, 4).weight

    assert not torch.equal(model_after_an_epoch(), model_after_an_epoch())


def test_a_script_with_no_seed_resumes_its_random_numbers(plain, tmp_path):
    def rest_of_run(job, loader):
        return [torch.rand(1).item(), *(torch.rand(1).item() for _ in loader), torch.rand(1).item()]

    with gs.connect(plain.parts(2), out=tmp_path) as job:
        torch.seed()
        list(loader := gs.NodeLoader(job, fanout=[1], batch_size=50))
        job.save(loader=loader)
        unbroken = rest_of_run(job, loader)
        torch.seed()
        assert job.restore(loader=loader) == {} and rest_of_run(job, loader) == unbroken


def test_save_and_restore_go_on_in_mid_epoch(plain, tmp_path):
    def run(out, stop_at=None):
        with gs.connect(plain.parts(2), out=out) as job:
            torch.manual_seed(0)
            model = job.wrap(torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(8, 1)))
            state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
            state["loader"] = loader = gs.NodeLoader(job, fanout=[2], batch_size=30)
            steps = job.restore(**state).get("steps", 0)
            for _ in range(loader.epoch, 3):
                for batch in loader:
                    state["optimizer"].zero_grad()
                    batch.mean(model(batch.x[: len(batch)]).square()).backward()
                    state["optimizer"].step()
                    job.save(steps=(steps := steps + 1), **state)
                    if steps == stop_at:
                        return None
            return steps, model[1].weight.tolist()

    run(tmp_path / "broken", stop_at=6)
    assert run(tmp_path / "broken") == run(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda job: gs.NodeLoader(job, "dev", fanout=[1]), "split must be"),
        (lambda job: gs.NodeLoader(job, fanout=[-5]), "a fan-out is a count"),
        (lambda job: gs.NodeLoader(job, fanout=[{"cites": 1}]), "names edge type 'cites'"),
        (lambda job: gs.NodeLoader(job, fanout=[1], batch_size=0), "batch_size"),
        (lambda job: gs.NodeLoader(job, fanout=[1], weighted=True), "needs weights"),
        (lambda job: gs.NodeLoader(job, fanout=[1], node_type="user"), "no node type 'user'"),
        (lambda job: gs.Embeddings(job, 10**9), "width must be a whole number from 1 to"),
        (lambda job: gs.LinkLoader(job, fanout=[1], negatives=10**9), "negatives must be a whole number from 0 to"),
        (lambda job: gs.GraphLoader(job), "one graph, not many"),
        (lambda job: next(iter(gs.NodeLoader(job, fanout=[1]))).mean(torch.tensor(1.0)), "reduction='none'"),
        (lambda job: job.save(step=1), "no run folder"),
        (lambda job: job.save(step=np.int64(1)), "Cannot save step"),
        (lambda job: gs.connect(), "graphshard launch"),
    ],
)
def test_a_mistake_in_a_script_is_named(job, mistake, message):
    with pytest.raises(gs.InputError, match=message):
        mistake(job)


def test_the_whole_graph_has_held_out_edges_only_if_asked(dgl, tmp_path):
    splits = ["train"] * 6 + ["val"] * 2 + ["test"] * 2
    parts = cut_files(tmp_path, {"edges.csv": table("src,dst,split", range(10), range(1, 11), splits)})
    with gs.connect(parts) as job:
        assert sorted(job.whole_graph().edges()[0].tolist()) == list(range(6))
        assert sorted(job.whole_graph(edges="all").edges()[0].tolist()) == list(range(10))


def test_the_whole_graph_shows_no_label_its_future_unasked(dgl, timed):
    with gs.connect(timed.parts(3, edge_split="0.7,0.15,0.15")) as job:
        with pytest.raises(gs.InputError, match=r"Use a NodeLoader.*ignore_time=True"):
            job.whole_graph()
        assert job.whole_graph(edges="all", ignore_time=True).num_edges() == len(timed.edge_time)


def test_seeds_that_pad_a_batch_have_no_weight(plain, job):
    loader = gs.NodeLoader(job, fanout=[1], batch_size=int((plain.split == "train").sum()) - 1)
    loader._least_seeds = 3
    _, last = loader
    assert len(last) == 1 and len(last.index.unique()) == 3
    assert last.mean(torch.tensor([2.0, 30.0, 400.0], device=job.device)).item() == 2
