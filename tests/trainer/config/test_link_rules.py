"""The defaults for links follow the graph, give way to flags, and learn what they are chosen for."""

import numpy as np
import pytest

from graphshard.partition.store.manifest import read_manifest
from graphshard.trainer.config.rules import links
from graphshard.trainer.config.rules.choosing import plan_with_rules
from graphshard.trainer.config.rules.facts import EdgeFacts, Facts, NodeFacts
from graphshard.trainer.config.settings import TrainConfig
from tests.support import cut_files, result_of, table, train_here
from tests.trainer.tasks.test_link_embeddings import shop
from tests.trainer.tasks.test_links import cut_rows, random_rows


def chosen(parts, *names, **flags):
    """For each candidate, its values of the named settings."""
    _, choices = plan_with_rules(TrainConfig(task="link", **flags), read_manifest(parts))
    return [tuple(getattr(candidate.config, name) for name in names) for candidate in choices.candidates]


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    return cut_rows(tmp_path_factory.mktemp("facts"), random_rows(), 30, "reverse: true")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("embedding", [], "complex", True, "adagrad")),
        ({"fanout": "none", "decoder": "distmult"}, ("embedding", [], "distmult", True, "adagrad")),
        ({"negatives": 5, "lr": 0.001}, ("embedding", [], "complex", False, "adam")),
        ({"fanout": [3]}, ("rgcn", [3], "complex", True, "adam")),
        ({"model": "residual"}, ("residual", [5, 5], "complex", True, "adam")),
    ],
)
def test_a_knowledge_graph_gets_complex_unless_a_flag_needs_another(facts, flags, expected):
    assert chosen(facts, "model", "fanout", "decoder", "shared_negatives", "optimizer", **flags) == [expected]


def test_users_are_pooled_from_their_latest_items(tmp_path):
    found = chosen(shop(tmp_path).parts, "model", "fanout", "sampling", "metric")
    assert found == [("embedding", [{"rev_e": 80, "*": 0}], "latest", "recall@10")]


@pytest.mark.parametrize(("undirected", "decoders"), [(True, ["dot", "dot"]), (False, ["directed", "complex"])])
def test_with_features_a_gnn_is_tried_first(plain, undirected, decoders):
    parts = plain.parts(1, edge_split="0.8,0.1,0.1", undirected=undirected)
    assert chosen(parts, "model", "decoder") == list(zip(["gcn", "embedding"], decoders, strict=True))


def test_a_huge_graph_gets_narrow_vectors_large_steps_and_few_epochs():
    edge_types = tuple(EdgeFacts(f"r{i}", 0, 0, 10**6, 0, False, False, False, i, False) for i in range(1000))
    nodes = (NodeFacts(10**8, None, False),)
    huge = Facts("link", False, None, 0, 10**9, 10**6, nodes, edge_types, tuple(range(1000)), 10**9, 0)
    (candidate,) = links.propose(huge, TrainConfig()).candidates
    settings = {name: value for choice in candidate.choices for name, value in choice.settings.items()}
    assert [settings[name] for name in ("hidden", "global_batch_size", "epochs")] == [64, 32_768, 5]


def test_the_default_tells_a_to_b_from_b_to_a(tmp_path):
    """Each of five groups links to the next. A symmetric score would rank the previous group as high."""
    src, dst = np.divmod(np.arange(60 * 60), 60)
    is_edge = (dst - src) % 5 == 1
    parts = cut_files(tmp_path, {"edges.csv": table("src,dst", src[is_edge], dst[is_edge])}, edge_split="0.8,0.1,0.1")
    train_here(parts, tmp_path / "run", defaults=True, task="link", epochs=20)
    assert result_of(tmp_path / "run")["test"]["mrr"] > 0.8


def test_the_default_recommender_learns_what_comes_next(tmp_path):
    """Each user walks ten items along a ring. Only the order tells the next item from the one before the first."""
    user, place = np.divmod(np.arange(2000), 10)
    files = {
        "e.csv": table("src,dst,time", user, (user + place) % 40, place),
        "graph.yaml": "edges: {e: {file: e.csv, from: user, to: item, time: time, reverse: true}}",
    }
    parts = cut_files(tmp_path, files, edge_split="0.9,0,0.1", split_by="source-time")
    train_here(parts, tmp_path / "run", defaults=True, task="link", epochs=10, metric="recall@1")
    assert result_of(tmp_path / "run")["test"]["recall@1"] > 0.8
