"""The defaults for untimed labels: what they choose at any size, and that they solve the generated graphs."""

import math
from dataclasses import replace

import pytest

from benchmarks.planted import KINDS, write_planted
from graphshard.partition.store.manifest import Features
from graphshard.trainer.config.rules.facts import EdgeFacts, Facts, NodeFacts
from graphshard.trainer.config.rules.untimed import propose
from graphshard.trainer.config.settings import ALL, TrainConfig
from tests.support import cut, result_of, train_here


def facts(nodes, degree, labels, columns=128, classes=40, relations=1):
    features = Features(width=columns, dtype="float32") if columns else None
    plain = {"undirected": False, "timed": False, "is_reverse": False, "relation": 0, "ordered": False}
    relation = EdgeFacts("edge", 0, 0, nodes * degree // relations, feature_width=0, **plain)
    return Facts(
        task="node",
        timed=False,
        label_kind="class",
        label_width=classes,
        train_seeds=labels,
        validation_seeds=labels // 5,
        node_types=(NodeFacts(nodes, features, timed=False),),
        edge_types=(relation,) * relations,
        target_types=(0,),
        training_edges=nodes * degree,
        graphs=0,
    )


def candidates(graph, **given):
    """Each candidate's settings, by name."""
    proposal = propose(graph, TrainConfig(**given))
    found = {}
    for candidate in proposal.candidates:
        choices = [*proposal.choices, *candidate.choices]
        found[candidate.name] = TrainConfig(
            **{name: value for each in choices for name, value in each.settings.items()}
        )
    return found


@pytest.mark.parametrize("labels", [50, 1_200_000, 100_000_000])
@pytest.mark.parametrize(("degree", "relations"), [(30, 1), (300, 26), (300, 1000)])
@pytest.mark.parametrize("columns", [0, 128, 768])
def test_a_huge_graph_gets_bounded_samples_and_few_epochs(labels, degree, relations, columns):
    for config in candidates(facts(100_000_000, degree, labels, columns, relations=relations)).values():
        assert ALL not in config.fanout
        edges_per_seed = math.prod(min(count * relations, degree) for count in config.fanout)
        assert edges_per_seed <= 1000
        assert config.epochs <= (400 if labels == 50 else 20)


def test_few_labels_on_words_start_with_smoothing_and_get_hundreds_of_steps():
    name, config = next(iter(candidates(facts(3000, 4, 140, columns=1500, classes=7)).items()))
    assert name == config.model == "appnp"
    assert config.epochs >= 200 and config.input_dropout >= 0.5


def test_many_labels_start_with_three_residual_hops_and_keep_their_inputs():
    found = candidates(facts(1_000_000, 20, 50_000))
    assert list(found) == ["residual", "one hop", "no hops"]
    assert found["residual"].fanout == [15, 10, ALL] and found["residual"].input_dropout == 0


@pytest.mark.parametrize(
    ("graph", "given"),
    [
        (facts(1_000_000, 20, 50_000, columns=0), {}),
        (facts(1_000_000, 20, 50_000, columns=300), {}),  # the first block would not read them directly
        (facts(1_000_000, 20, 25_000, columns=256), {}),  # they are dropped
        (facts(1_000_000, 20, 50_000, relations=3), {}),
        (facts(1_000_000, 20, 1000), {}),  # an epoch draws fewer edges than the build reads
        *((facts(1_000_000, 20, 50_000), {name: True}) for name in ("weighted", "edge_features")),
        (facts(1_000_000, 20, 50_000), {"input_dropout": 0.1}),
        (facts(1_000_000, 20, 50_000), {"stored_hop": False}),
    ],
)
def test_the_last_hop_is_sampled_where_it_cannot_be_stored_or_that_would_not_pay(graph, given):
    assert not any(ALL in config.fanout for config in candidates(graph, **given).values())


def test_nodes_without_features_start_with_spectral_vectors_and_never_go_without_hops():
    found = candidates(facts(10_000, 60, 6000, columns=0))
    assert [config.featureless for config in found.values()] == ["spectral", None, None, "degree"]
    assert all(config.fanout for config in found.values())


def test_weighted_sampling_has_something_to_sample():
    small = facts(3000, 4, 1000)
    assert ALL in candidates(small)["residual"].fanout
    assert not any(ALL in config.fanout for config in candidates(small, weighted=True).values())


def test_edge_features_are_tried_where_there_are_some():
    graph = facts(3000, 4, 1000)
    with_features = replace(graph, edge_types=(replace(graph.edge_types[0], feature_width=3),))
    assert not any(config.edge_features for config in candidates(graph).values())
    assert candidates(with_features)["edge features"].edge_features


@pytest.mark.parametrize("kind", KINDS)
def test_the_defaults_solve_a_small_generated_graph(kind, tmp_path):
    """`make accuracy` has them at full size and length. Chance is at most 0.55."""
    parts = cut(write_planted(kind, tmp_path / "graph", nodes=2000), tmp_path / "parts")
    train_here(parts, tmp_path / "run", defaults=True, epochs=70, hidden=32)
    assert result_of(tmp_path / "run")["test"]["accuracy"] > 0.8
