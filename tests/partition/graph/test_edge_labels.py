"""The labels of edges are stored as they are written, and never become an input that gives them away."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.partition.graph.readers import edge_reader
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.part import Part
from tests.partition.graph.stored import edge_table, forward_edges
from tests.support import cut_files, table


@pytest.mark.parametrize(
    ("cells", "label", "kind", "names", "expected"),
    [
        (["ok", "fraud", "", "ok"], "y", "class", ["fraud", "ok"], [1, 0, -1, 1]),
        ([0, 1, -1, 2], "y, missing_label: -1", "class", [0, 1, 2], [0, 1, -1, 2]),
        ([0.5, 2, "NaN", 4], "y", "regression", [0], [[0.5], [2], [np.nan], [4]]),
        ([1, 2, "", 4], "y, label_kind: regression", "regression", [0], [[1], [2], [np.nan], [4]]),
        ([-3, 0, "\\N", 2], "{column: y, below: 0}", "class", [0, 1], [1, 0, -1, 0]),
        ([4, 5, "", 3.5], "{column: y, above: 3}", "class", [0, 1], [1, 1, -1, 1]),
    ],
)
def test_edge_labels(tmp_path, cells, label, kind, names, expected):
    options = {"edge_split": "1,0,0", "encode": "auto"}
    parts = edge_table(tmp_path, f"reverse: true, label: {label}", options=options, y=cells, x=[1, 1, 3, 3])
    manifest, edges = read_manifest(parts), forward_edges(parts)
    assert (manifest.edge_sets[0].labels.kind, manifest.edge_sets[0].labels.names) == (kind, names)
    np.testing.assert_array_equal([edge["edge_labels"] for edge in edges], expected)
    assert [(edge["split"], edge["edge_features"]) for edge in edges] == [(1, [-1]), (1, [-1]), (0, [1]), (1, [1])]


def test_edge_labels_keep_their_numbers_with_like(tmp_path):
    old = edge_table(tmp_path, options={"edge_label": "y"}, y=["a", "b", "c"])
    new = edge_table(tmp_path, options={"edge_label": "y", "like": old}, y=["c", "b"])
    assert [edge["edge_labels"] for edge in forward_edges(new)] == [2, 1]


@given(st.permutations([(1, 2, ""), (2, 1, "a"), (1, 2, "b"), (2, 1, "b"), (3, 4, "b")]))
@settings(max_examples=8)
def test_an_undirected_pair_keeps_each_of_its_labels(tmp_path, rows):
    files = {"edges.csv": table("src,dst,y", *zip(*rows, strict=True))}
    edges = forward_edges(cut_files(tmp_path, files, undirected=True, edge_label="y"))
    assert sorted(edge["edge_labels"] for edge in edges if edge["split"]) == [0, 1, 1]


def test_a_new_minus_one_is_not_guessed_at_with_like(tmp_path):
    options = {"edge_label": "y", "like": edge_table(tmp_path, options={"edge_label": "y"}, y=[0, 1])}
    with pytest.raises(gs.InputError, match=r"--missing-label -1.* --label-kind class"):
        edge_table(tmp_path, options=options, y=[0, -1, 1])
    for remedy, number in (({"missing_label": -1}, -1), ({"label_kind": "class"}, 2)):
        edges = forward_edges(edge_table(tmp_path, options=options | remedy, y=[0, -1, 1]))
        assert [edge["edge_labels"] for edge in edges] == [0, number, 1]


def test_large_targets_are_stored_without_loss(tmp_path):
    targets = [1_700_000_000.5, 1_700_000_101.25, 1_700_000_200]
    edges = forward_edges(edge_table(tmp_path, "label: y", y=targets))
    assert [edge["edge_labels"] for edge in edges] == [[target] for target in targets]


def test_earlier_labels_are_features_fitted_on_the_training_rows(tmp_path):
    settings = "time: t, label: {column: y, below: 0}, encode: {y: number}"
    options = {"edge_split": "0.5,0.25,0.25", "split_by": "time"}
    edges = forward_edges(edge_table(tmp_path, settings, options=options, t=range(4), y=[-1, 3, 7, -3]))
    assert [edge["edge_features"] for edge in edges] == [[-1], [1], [3], [-2]]


def test_two_classes_of_nodes_from_numbers(tmp_path):
    spec = "nodes: {n: {file: n.csv, label: {column: y, above: 0}, encode: auto}}\nedges: {e: {file: e.csv}}"
    parts = cut_files(tmp_path, {"n.csv": "id,y\n1,0\n2,0.5\n3,\n", "e.csv": "src,dst\n1,2\n", "graph.yaml": spec})
    manifest = read_manifest(parts)
    assert Part(parts, manifest, 0)["labels-0"].tolist() == [0, 1, -1] and not manifest.node_types[0].features


@pytest.mark.parametrize(
    ("settings", "options", "cells", "message"),
    [
        ("", {"edge_label": "y"}, [1, 2], "--edge-label is 'y', but no edge table has"),
        ("", {"missing_label": -1}, [1, 2], "--missing-label is given, but the graph has no labels"),
        ("label: c, features: [C]", {}, [1, 2], "'c' is the label of e, so as an input"),
        ("label: c, encode: {c: number}", {}, [1, 2], "'c' is the label of e, so as an input"),
        ("label: c, weight: c", {}, [1, 2], "'c' is the label of e, so as an input"),
        ("label: c", {}, ["a|b", "a"], "several labels a row"),
        ("label: {column: c}", {}, [1, 2], "edges.e.label: give a column, or two classes like"),
        ("label: {column: c, below: low}", {}, [1, 2], "below: Input should be a valid number"),
        ("label: {column: c, below: 0}", {}, [1, "x"], "line 3: the label is 'x'"),
        ("label: {column: c, below: 0}", {"label_kind": "regression"}, [1, 2], "make two classes"),
        ("label: c, split: fold", {}, [1, ""], "line 3: the edge is in the val split, but its label is empty"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, options, cells, message):
    with pytest.raises(gs.InputError, match=message):
        edge_table(tmp_path, settings, options=options, c=cells, fold=["train", "val"])


def test_edge_labels_past_the_memory_budget_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(edge_reader, "_LABEL_BYTES", 1 << 30)
    with pytest.raises(gs.InputError, match=r"labels of about \d edges needs --memory \d{4}M"):
        edge_table(tmp_path, "label: y", options={"memory": "1G"}, y=[1, 2])
