"""Link prediction: nothing leaks, and rankings equal those worked out by brute force."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import chisquare

import graphshard as gs
from graphshard.common.compiled.hashing import Purpose, shuffled_range, stream
from graphshard.partition.store.manifest import Split, View
from graphshard.server.tables import key_table
from graphshard.trainer.links.decoder import Decoder
from graphshard.trainer.links.predictor import LinkPredictor
from graphshard.trainer.links.ranking import Ranker, ranking_metrics
from graphshard.trainer.sampling.seen_graph import SeenGraph
from tests.support import cut_files, keys_of, losses, predict_here, read_back, read_with_remarks, train_here
from tests.trainer.models.test_models import task_of

Rows = st.lists(
    st.tuples(st.integers(0, 6), st.integers(0, 6), st.sampled_from("ab"), st.sampled_from(["train", "val", "test"])),
    max_size=40,
)
LEAKY = [(0, 1, "a", "train"), (1, 0, "a", "test"), (0, 1, "a", "train"), (1, 2, "a", "train"), (2, 1, "a", "train")]


def cut_rows(folder, rows, nodes=7, settings="", **options):
    files = {
        "n.csv": "id\n" + "".join(f"{node}\n" for node in range(nodes)),
        "e.csv": "src,dst,rel,split\n" + "".join(",".join(map(str, row)) + "\n" for row in rows),
        "graph.yaml": f"nodes: {{n: {{file: n.csv}}}}\nedges: {{e: {{file: e.csv, relation: rel, {settings}}}}}",
    }
    return cut_files(folder, files, 2, **options)


def leaks(folder, rows, settings="reverse: true", **options):
    """The forbidden (relation, pair)s that some block holds. Fails if an allowed edge at a seed is missing."""
    rows = [(5, 6, "c", "train"), *rows]
    pair = lambda relation, *ends: (relation.removeprefix("rev_"), frozenset(ends))  # noqa: E731
    held_out = {pair(rel, src, dst) for src, dst, rel, split in rows if split != "train"}
    are_facts = settings != "undirected: true"
    forbidden = {(rel, src, dst) for src, dst, rel, split in rows if split != "train"}
    forbidden |= set() if are_facts else {(rel, dst, src) for rel, src, dst in forbidden}
    found = set()
    with gs.connect(cut_rows(folder, rows, settings=settings)) as job:
        own, names = job._components, [name for _, name, _ in job.schema.edge_types]
        for batch in gs.LinkLoader(job, fanout=["all", "all"], batch_size=3, negatives=1, **options):
            keys = own.client.fetch(key_table(own.manifest), batch._subgraph.nodes)
            targets = {pair(rows[i][2], *rows[i][:2]) for i in batch.index.tolist()}
            assert forbidden.isdisjoint((rows[i][2], *rows[i][:2]) for i in batch.index.tolist())
            for block in batch._subgraph.blocks:
                ends = zip(block.edge_type.tolist(), block.src.tolist(), block.dst.tolist(), strict=True)
                present = {pair(names[kind], keys[src], keys[dst]) for kind, src, dst in ends}
                found |= present & (held_out | targets)
                reached = keys[: block.num_dst]
                assert present >= {pair(r, s, d) for s, d, r, _ in rows if d in reached} - held_out - targets
    return found


@given(Rows, st.sampled_from(["", "reverse: true", "undirected: true"]), st.sampled_from(["local", "global"]))
@example(LEAKY, "reverse: true", "local")
def test_no_block_holds_a_target_or_held_out_edge(tmp_path, rows, settings, shuffle):
    assert not leaks(tmp_path, rows, settings, shuffle=shuffle)


def test_without_exclusion_targets_leak(tmp_path):
    assert ("a", frozenset({1, 2})) in leaks(tmp_path, LEAKY, exclude_targets="none")


def unguard(monkeypatch, **views):
    guarded = SeenGraph.for_links
    monkeypatch.setattr(SeenGraph, "for_links", lambda *arguments: replace(guarded(*arguments), **views))


def test_without_the_training_view_held_out_edges_leak(tmp_path, monkeypatch):
    unguard(monkeypatch, training_view=View.ALL)
    assert ("a", frozenset({0, 1})) in leaks(tmp_path, LEAKY)


def random_rows(test_seed=0):
    """Held-out edges join an even node to an odd one, and training edges do not, so that no pair is in both."""
    random, rewiring = np.random.default_rng(0), np.random.default_rng(test_seed)
    rows = [
        (2 * s + i % 2, 2 * d + i % 2, "ab"[i % 3 == 0], "train")
        for i, (s, d) in enumerate(random.integers(15, size=(200, 2)))
    ]
    rows += [(2 * s, 2 * d + 1, "a", "val") for s, d in random.integers(15, size=(10, 2))]
    return rows + [(2 * s, 2 * d + 1, "ab"[s % 2], "test") for s, d in rewiring.integers(15, size=(20, 2))]


def trained(folder, rows, **settings):
    np.save(folder / "cut.npy", np.arange(30) % 2)
    parts = cut_rows(folder, rows, 30, "reverse: true", assignment=folder / "cut.npy")
    run = parts.parent / "run"
    training = train_here(parts, run, task="link", hidden=8, fanout=[3, 3], batch_size=64, epochs=1, **settings)
    embedded = sorted(predict_here(parts, run, embeddings=True), key=lambda row: row["id"])
    return parts, run, training, np.array([row["embedding"] for row in embedded], np.float64)


def rewiring_changes(folder, model):
    (_, first, _, before), (_, second, _, after) = (trained(folder, random_rows(seed), model=model) for seed in (1, 2))
    return losses(first) != losses(second), not np.array_equal(before, after)


@pytest.mark.parametrize("model", ["rgcn", "gcn", "vgae"])
def test_rewiring_test_edges_changes_neither_losses_nor_embeddings(tmp_path, model):
    assert rewiring_changes(tmp_path, model) == (False, False)


def test_rewiring_shows_when_a_guard_is_removed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        unguard(patch, evaluation_view=View.ALL)
        assert rewiring_changes(tmp_path, "rgcn") == (False, True)
    unguard(monkeypatch, training_view=View.ALL)
    assert rewiring_changes(tmp_path, "rgcn") == (True, True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With every score, by [relation][src, dst]."""
    rows = random_rows()
    parts, run, training, embedded = trained(tmp_path_factory.mktemp("links"), rows)
    relations = training._task.decoder.relations.detach().cpu().numpy()
    return rows, parts, run, {name: embedded * relations[i] @ embedded.T for i, name in enumerate("ab")}


def brute_force_ranks(rows, scores, candidates):
    known, ranks = {row[:3] for row in rows}, []
    for src, dst, rel, _ in (row for row in rows if row[3] == "test"):
        for others in ([(node, dst) for node in candidates], [(src, node) for node in candidates]):
            rivals = np.array([scores[rel][pair] for pair in others if (*pair, rel) not in known])
            ranks.append(1 + (rivals > scores[rel][src, dst]).sum())
    return np.array(ranks)


def test_filtered_ranks_equal_brute_force(model):
    rows, _, run, scores = model
    metrics, ranks = json.loads((run / "metrics.json").read_text()), brute_force_ranks(rows, scores, range(30))
    assert metrics["ranked_against"] == "all candidates"
    assert metrics["test"]["mrr"] == pytest.approx((1 / ranks).mean())
    assert metrics["test"]["hits@10"] == pytest.approx((ranks <= 10).mean())


def test_pairs_are_scored_in_order(model, tmp_path):
    _, parts, run, scores = model
    (tmp_path / "pairs.csv").write_text("src,dst,relation\n3,4,b\n29,0,a\n3,4,b\n")
    found = predict_here(parts, run, tmp_path / "pairs.csv")
    assert [(row["src"], row["dst"], row["relation"]) for row in found] == [(3, 4, "b"), (29, 0, "a"), (3, 4, "b")]
    expected = [scores["b"][3, 4], scores["a"][29, 0], scores["b"][3, 4]]
    assert [row["score"] for row in found] == pytest.approx(expected, abs=1e-5)
    (tmp_path / "pairs.csv").write_text("src,dst,relation\n3,4,b\n3,77,a\n")
    with pytest.raises(gs.InputError, match=r"pairs\.csv, row 3: the graph has no n 77"):
        predict_here(parts, run, tmp_path / "pairs.csv")


def test_top_k_leaves_out_known_partners(model, tmp_path):
    rows, parts, run, scores = model
    (tmp_path / "nodes.csv").write_text("id,relation\n4,a\n9,b\n")
    found = predict_here(parts, run, tmp_path / "nodes.csv", top_k=5)
    for src, rel in ((4, "a"), (9, "b")):
        known = {src} | {d for s, d, r, _ in rows if (s, r) == (src, rel)}
        best = [node for node in np.argsort(-scores[rel][src]) if node not in known][:5]
        assert [(row["dst"], row["rank"]) for row in found if row["src"] == src] == [
            (n, i + 1) for i, n in enumerate(best)
        ]


def test_top_k_can_keep_held_out_partners(model, tmp_path):
    rows, parts, run, scores = model
    (tmp_path / "nodes.csv").write_text("id,relation\n" + "".join(f"{node},a\n" for node in range(30)))
    found = predict_here(parts, run, tmp_path / "nodes.csv", top_k=30, known="train")
    trained_on = {(src, dst) for src, dst, rel, split in rows if (rel, split) == ("a", "train")}
    expected = {(src, dst) for src in range(30) for dst in range(30) if src != dst} - trained_on
    assert {(row["src"], row["dst"]) for row in found} == expected
    assert [row["score"] for row in found] == pytest.approx([scores["a"][r["src"], r["dst"]] for r in found], abs=1e-5)


def test_ranks_among_sampled_candidates_equal_brute_force(tmp_path):
    rows = random_rows()
    _, run, training, embedded = trained(tmp_path, rows, candidates=10)
    relations = training._task.decoder.relations.detach().cpu().numpy()
    scores = {name: embedded * relations[i] @ embedded.T for i, name in enumerate("ab")}
    candidates = shuffled_range(stream(Purpose.CANDIDATES, 0), 30, 0, 10).tolist()
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["ranked_against"] == "10 sampled candidates" and len(set(candidates)) == 10
    assert metrics["test"]["sampled_mrr"] == pytest.approx((1 / brute_force_ranks(rows, scores, candidates)).mean())
    assert {"mrr", "hits@10"}.isdisjoint(metrics["test"]) and "sampled_hits@10" in metrics["test"]


def test_top_k_keeps_no_more_partners_than_there_are_candidates(model, monkeypatch):
    _, _, run, _ = model
    shapes = []
    best = LinkPredictor._best

    def recorded(*arguments):
        scores, nodes = best(*arguments)
        shapes.append(scores.shape)
        return scores, nodes

    monkeypatch.setattr(LinkPredictor, "_best", recorded)
    with gs.load(run) as loaded:
        assert loaded.predict([4, 9], top_k=10_000, relation="a") == loaded.predict([4, 9], top_k=30, relation="a")
    assert shapes == [(2, 30)] * 2


@pytest.mark.parametrize("stamp", [str, "2024-01-{:02}".format])
def test_a_basket_of_one_time_does_not_count_against_its_own_items(tmp_path, stamp):
    """Each user buys its 5 of 20 items at every time, so the model that knows them is perfect."""
    rows = "".join(f"{u},{u % 4 * 5 + k},{stamp(t)}\n" for t in range(1, 11) for u in range(8) for k in range(5))
    files = {
        "users.csv": "id\n" + "".join(f"{user}\n" for user in range(8)),
        "items.csv": "id\n" + "".join(f"{item}\n" for item in range(20)),
        "buys.csv": "src,dst,t\n" + rows,
        "graph.yaml": "nodes: {user: {file: users.csv}, item: {file: items.csv}}\n"
        "edges: {buys: {file: buys.csv, from: user, to: item, time: t}}",
    }
    with gs.connect(cut_files(tmp_path, files, 2, edge_split="0.6,0.2,0.2", split_by="time")) as job, torch.no_grad():
        task = task_of(job, task="link", fanout=[1])
        keys = job._components.client.fetch(key_table(job._components.manifest), np.arange(28))
        groups = torch.from_numpy(np.eye(8)[np.where(keys < 8, keys % 4, (keys - 8) // 5)]).to(job.device)

        def knows_the_groups(batch, inputs):
            return groups[batch._subgraph.nodes[: len(batch.index)]], None

        task.encoder.with_hidden = knows_the_groups
        found = task.evaluate(Split.TEST)
    assert (found["sampled_mrr"], found["sampled_hits@1"], found["roc_auc"]) == (1, 1, 1)
    assert "mrr" not in found


def test_a_partner_of_another_time_is_a_negative(tmp_path):
    """One user buys two items in turn. A model that scores both alike cannot rank either first."""
    files = {
        "buys.csv": "src,dst,t\n" + "".join(f"u,{t % 2},{t}\n" for t in range(40)),
        "graph.yaml": "edges: {buys: {file: buys.csv, from: user, to: item, time: t}}",
    }
    with gs.connect(cut_files(tmp_path, files, edge_split="0.5,0.25,0.25", split_by="time")) as job, torch.no_grad():
        task = task_of(job, task="link", fanout=[1])
        task.encoder.with_hidden = lambda batch, _: (torch.ones(len(batch.index), 8, device=job.device).double(), None)
        found = task.evaluate(Split.TEST)
    assert found["sampled_hits@1"] < 0.2 and found["roc_auc"] == 0.5


def shop(reverse_of=""):
    """Random purchases, which nothing can predict, in a table for each direction."""
    pairs = np.unique(np.random.default_rng(0).integers(150, size=(1500, 2)), axis=0)
    splits = np.random.default_rng(1).choice(["train", "val", "test"], len(pairs), p=[0.8, 0.1, 0.1])
    return {
        "buys.csv": "src,dst,split\n" + "".join(f"u{u},i{i},{s}\n" for (u, i), s in zip(pairs, splits, strict=True)),
        "bought.csv": "src,dst\n" + "".join(f"i{item},u{user}\n" for user, item in pairs[::-1]),
        "graph.yaml": "edges:\n  buys: {file: buys.csv, from: user, to: item}\n"
        f"  bought_by: {{file: bought.csv, from: item, to: user, {reverse_of}}}",
    }


@pytest.mark.parametrize(("setting", "flag"), [("reverse_of: buys", {}), ("", {"reverse_of": {"bought_by": "buys"}})])
def test_a_given_reverse_is_held_out_with_its_edge(tmp_path, setting, flag):
    stored, remarks = read_with_remarks(tmp_path, shop(setting), **flag)
    held_out = {(edge.src, edge.dst) for edge in stored.edges if edge.type == "buys" and edge.split > 1}
    hidden = {(edge.dst, edge.src) for edge in stored.edges if edge.type == "bought_by" and not edge.views}
    assert hidden == held_out != set() and "mirrors" not in remarks
    with gs.connect(stored.folder) as job:
        for batch in gs.LinkLoader(job, fanout=["all"], batch_size=10**4, negatives=0):
            assert set(batch.y.tolist()) == {0} and not len(batch._subgraph.blocks[0].src)


def test_a_random_graph_with_given_reverses_scores_at_chance(tmp_path):
    parts = cut_files(tmp_path, shop("reverse_of: buys"), 2)
    train_here(parts, tmp_path / "run", task="link", hidden=32, fanout=["all"], epochs=8, lr=0.02, dropout=0)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test"]["roc_auc"] == pytest.approx(0.5, abs=0.07)


def test_tables_that_mirror_each_other_are_pointed_out(tmp_path):
    assert "'bought_by' mirrors 'buys'" in read_with_remarks(tmp_path, shop())[1]
    unrelated = shop() | {"bought.csv": "src,dst\n" + "".join(f"i{i % 150},u{i // 7}\n" for i in range(1000))}
    assert "mirrors" not in read_with_remarks(tmp_path, unrelated)[1]


def test_relations_of_one_table_can_be_each_others_reverses(tmp_path):
    rows = [(0, 1, "a", "test"), (1, 0, "b", "train"), (2, 3, "a", "train"), (3, 2, "b", "train")]
    stored = read_back(cut_rows(tmp_path, rows, settings="reverse_of: {b: a}, reverse: true"))
    assert {(edge.key, bool(edge.views)) for edge in stored.edges} == {(0, False), (1, False), (2, True), (3, True)}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("reverse_of: sells", "there is no edge type 'sells'"),
        ("reverse_of: bought_by", "that is a reverse itself"),
        ("reverse_of: {a: b}", "with a `relation` column"),
    ],
)
def test_a_wrong_reverse_is_named(tmp_path, setting, message):
    with pytest.raises(gs.InputError, match=message):
        cut_files(tmp_path, shop(setting))


def test_negatives_replace_one_end_uniformly_within_its_type(typed):
    with gs.connect(typed.parts(3)) as job:
        (batch,) = gs.LinkLoader(job, fanout=[0], edge_types=["writes"], negatives=20)
        keys = job._components.client.fetch(key_table(job._components.manifest), batch._subgraph.nodes)
        src, dst = (
            end[..., 0].cpu().numpy() for end in batch.endpoints(torch.tensor(keys, device=job.device)[:, None])
        )
    rows = batch.index.cpu()
    assert (src[:, 0].tolist(), dst[:, 0].tolist()) == ((typed.author[rows] + 90).tolist(), typed.paper[rows].tolist())
    new_src, new_dst = src != src[:, :1], dst != dst[:, :1]
    assert not (new_src & new_dst).any()
    assert (set(src.ravel()), set(dst.ravel())) == (set(range(90, 135)), set(range(90)))
    assert (
        chisquare(np.bincount(src[new_src] - 90)).pvalue > 0.01 and chisquare(np.bincount(dst[new_dst])).pvalue > 0.01
    )


def test_an_edge_gets_new_negatives_in_each_epoch(typed):
    with gs.connect(typed.parts(3)) as job:
        loader, drawn = gs.LinkLoader(job, fanout=[0], edge_types=["writes"]), []
        for _ in range(2):
            (batch,) = loader
            ends = batch.endpoints(torch.tensor(keys_of(job, batch), device=job.device)[:, None])
            drawn.append(torch.cat(ends, 2)[batch.index.argsort()])
    is_same = (drawn[0] == drawn[1]).all(2)
    assert is_same[:, 0].all() and is_same[:, 1:].float().mean() < 0.05


def test_the_loss_is_a_softmax_over_the_pairs_distmult_scores(typed):
    with gs.connect(typed.parts(3)) as job:
        batch = next(iter(gs.LinkLoader(job, fanout=[0], batch_size=64)))
    outputs, decoder = torch.randn(len(batch._subgraph.nodes), 4, device=job.device), Decoder(4, 6).to(job.device)
    src, dst = batch.endpoints(outputs)
    scores = (src * decoder.relations[batch.y, None] * dst).sum(2)
    torch.testing.assert_close(decoder(outputs, batch), -scores.log_softmax(1)[:, 0])


@pytest.mark.parametrize(("is_blind", "mrr", "roc_auc"), [(False, 1, 1), (True, 1 / 15.5, 0.5)])
def test_a_perfect_model_ranks_first_and_one_that_scores_all_alike_in_the_middle(tmp_path, is_blind, mrr, roc_auc):
    rows = [(node, node + 15, "a", "test") for node in range(15)]
    with gs.connect(cut_rows(tmp_path, [(0, 1, "b", "train"), *rows], 30)) as job:
        task = task_of(job, task="link", target="a", decoder="distmult")
        keys = job._components.client.fetch(key_table(job._components.manifest), np.arange(30))
        vectors = np.ones((30, 30)) if is_blind else np.eye(30)[keys]
        flip = np.roll(np.eye(30), 15, 1)
        task.decoder.queries = lambda rows, *_, **__: rows @ torch.from_numpy(flip).to(rows.device)
        embed = lambda nodes: torch.from_numpy(vectors[nodes]).to(job.device)  # noqa: E731
        ranked = Ranker(task.client, task.target.types, 30).rank(task.target.own_seeds(Split.TEST), embed, task.decoder)
        found = ranking_metrics(ranked, task.ranks)
    assert (found["mrr"], found["roc_auc"]) == pytest.approx((mrr, roc_auc))
