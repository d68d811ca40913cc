"""`--featureless spectral`, against a dense eigendecomposition."""

import numpy as np
import pytest
import torch

import graphshard as gs
from tests.support import cut_files, predict_here, result_of, table, train_here

GROUPS = 4
SETTINGS = {"model": "residual", "featureless": "spectral", "fanout": [3], "hidden": GROUPS, "epochs": 1}


def communities(nodes=240):
    """A symmetric adjacency matrix, whose first rows and columns are the same for any number of nodes."""
    group = np.arange(300) % GROUPS
    chance = np.where(group[:, None] == group, 0.4, 0.02)
    upper = np.triu(np.random.default_rng(0).random(chance.shape) < chance, 1)
    return (upper | upper.T)[:nodes, :nodes]


def parts_of(folder, adjacency, parts=1):
    ids = np.arange(len(adjacency))
    files = {
        "nodes.csv": table("id,label,split", ids, ids % GROUPS, np.array(["train", "val", "test"])[ids % 3]),
        "edges.csv": table("src,dst", *np.nonzero(np.triu(adjacency))),
    }
    return cut_files(folder, files, parts, undirected=True)


def vectors_of(training):
    embeddings = training._task.embeddings
    return embeddings.tables["weight"].numpy()[np.argsort(embeddings._keys)]


def test_the_vectors_are_the_leading_eigenvectors_on_any_cut_and_training_leaves_them(tmp_path):
    adjacency = communities()
    degrees = adjacency.sum(1)
    scales = (degrees + degrees.mean()) ** -0.5
    values, vectors = np.linalg.eigh(scales[:, None] * adjacency * scales)
    expected = (vectors * values)[:, -GROUPS:]
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)

    whole = vectors_of(train_here(parts_of(tmp_path, adjacency), tmp_path / "whole", **SETTINGS))
    assert whole @ whole.T / GROUPS == pytest.approx(expected @ expected.T, abs=0.01)
    longer = train_here(parts_of(tmp_path, adjacency, 3), tmp_path / "cut", **{**SETTINGS, "epochs": 3})
    assert vectors_of(longer) == pytest.approx(whole, abs=1e-4)


def test_a_warm_start_gives_new_nodes_vectors_that_the_model_can_read(tmp_path):
    earlier = train_here(parts_of(tmp_path, communities()), tmp_path / "first", **{**SETTINGS, "epochs": 60}, lr=0.02)
    assert result_of(tmp_path / "first")["test"]["accuracy"] > 0.9
    grown = parts_of(tmp_path, communities(300))
    later = train_here(grown, tmp_path / "second", init_from=str(tmp_path / "first"), epochs=1, seed=5)
    similarity = torch.cosine_similarity(torch.tensor(vectors_of(later)[240:]), torch.tensor(vectors_of(earlier)[:60]))
    assert similarity.mean() > 0.8  # node 240 + i is in the community of node i
    rows = predict_here(grown, tmp_path / "second")
    assert np.mean([int(row["prediction"]) == int(row["id"]) % GROUPS for row in rows]) > 0.9


def test_fewer_nodes_than_columns_and_nodes_without_edges(tmp_path):
    adjacency = np.zeros((9, 9), bool)
    adjacency[0, 1:6] = True
    vectors = vectors_of(train_here(parts_of(tmp_path, adjacency), tmp_path / "run", **{**SETTINGS, "hidden": 32}))
    assert not vectors[6:].any()
    assert np.square(vectors[:6]).mean(1) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "reason"), [({"inductive": True}, "holds out"), ({"task": "link"}, "node labels")]
)
def test_it_is_refused_where_it_cannot_work(tmp_path, settings, reason):
    with pytest.raises(gs.InputError, match=reason):
        train_here(parts_of(tmp_path, communities(20)), tmp_path / "run", **SETTINGS, **settings)
