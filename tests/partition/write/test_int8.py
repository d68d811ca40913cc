"""int8 features: what stays exact, what an outlier costs, and which rows the scales depend on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphshard import InputError
from graphshard.partition import pipeline
from graphshard.partition.config.options import AllOptions
from graphshard.partition.store.layout import layout_of
from graphshard.partition.store.manifest import Features, read_manifest
from graphshard.partition.store.scales import Scales, from_stored, to_stored
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.site import Site
from graphshard.partition.write.column_ranges import fit_scales, summarize
from tests.leaks import databases
from tests.support import cut, cut_files, read_back, table
from tests.workers import on_workers

PERIODS = {"val_from": databases.day(databases.VAL_DAY), "test_from": databases.day(databases.TEST_DAY)}
EDGES = "src,dst\n0,1\n"


def fitted(rows, is_fitted=None):
    rows = np.asarray(rows, np.float32)
    is_fitted = np.ones(len(rows), bool) if is_fitted is None else is_fitted
    scales = fit_scales(summarize([(0, rows)], rows.shape[1], is_fitted, Group()))
    return Features(width=rows.shape[1], dtype="int8", scales=list(map(tuple, scales.tolist())))


def round_trip(features, rows):
    return from_stored(features, to_stored(features, rows))


def test_flags_counts_and_rare_words_are_exact():
    random = np.random.default_rng(0)
    is_rare = np.arange(5000) == 17
    columns = [
        random.random(5000) < 0.5,
        is_rare,
        is_rare * 0.37,
        random.choice([-0.3, 0, 0.3], 5000),
        random.poisson(0.01, 5000) + 255 * is_rare,
        random.integers(1900, 2030, 5000),
        random.integers(1, 11, 5000) / 2,
        np.full(5000, -1e9 - 64),
        np.arange(5000) >= 4000,  # no fitted row has this flag
    ]
    rows = np.stack(columns, axis=1).astype(np.float32)
    assert np.array_equal(round_trip(fitted(rows, np.arange(5000) < 4000), rows), rows)


@given(st.integers(0, 999), st.integers(-20, 20), st.sampled_from([0, 3, -1000]), st.sampled_from([0.02, 0.5, 1]))
def test_an_outlier_costs_the_other_values_little(seed, exponent, centre, density):
    random = np.random.default_rng(seed)
    size = 10.0**exponent
    is_set = random.random((3000, 1)) < density
    clean = ((random.normal(size=(3000, 1)) + centre) * size * is_set).astype(np.float32)
    width = np.ptp(clean)
    errors = abs(round_trip(fitted(clean), clean) - clean)
    assert errors.max() <= width / 200 and not errors[~is_set].any()

    spoiled = np.concatenate([clean, np.float32([[1e9 * size], [-1e7 * size]])])
    back = round_trip(fitted(spoiled), spoiled)
    assert abs(back[:-2] - clean).max() <= width / 30 and not back[:-2][~is_set].any()
    assert back[-1] < back[:-2].min() and back[:-2].max() < back[-2]


def test_a_mean_of_flags_has_finer_scales():
    features = fitted(np.eye(4))
    means = np.float32([[0, 0.1, 0.5, 1]])
    scales = Scales.of_means(features)
    assert scales.widen(scales.narrow(means)) == pytest.approx(means, abs=1 / 255)


def test_held_out_rows_change_no_scale_and_are_clipped_with_a_remark(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    nodes = table("id,label,split", range(100), [0, 1] * 50, ["train"] * 60 + ["val"] * 20 + ["test"] * 20)
    shifted = x + np.float32([0, 1000, 0]) * (np.arange(100) >= 60)[:, None]
    found = []
    for rows in (x, shifted):
        remarks = []
        files = {"edges.csv": EDGES, "nodes.csv": nodes, "x.npy": rows}
        parts = cut_files(tmp_path, files, remarks=remarks, feature_dtype="int8")
        found.append((read_manifest(parts).node_types[0].features, " ".join(remarks)))
    assert found[0][0] == found[1][0] and "clips" not in found[0][1]
    assert "int8 clips 40.0% of the values in column 1 (counted from 0)" in found[1][1]


def test_a_table_with_no_row_to_fit_on_stays_float32(tmp_path):
    remarks = []
    nodes = table("id,label,split", [0, 1], [0, 1], ["val", "test"])
    files = {"edges.csv": EDGES, "nodes.csv": nodes, "x.npy": np.float32([[1e3], [0.1]])}
    graph = read_back(cut_files(tmp_path, files, remarks=remarks, feature_dtype="int8"))
    assert [node.x for node in graph.nodes] == np.float32([[1e3], [0.1]]).tolist()
    assert "stay float32" in " ".join(remarks)


def test_a_value_that_is_not_finite_is_refused(tmp_path):
    with pytest.raises(InputError, match="has nan at row 1, column 0"):
        cut_files(tmp_path, {"edges.csv": EDGES, "x.npy": np.float32([[1], [np.nan]])}, feature_dtype="int8")


def customers(count, seed, columns="[a, b]"):
    random = np.random.default_rng(seed)
    numbers = random.normal(size=(3, count)) * [[1], [100], [0.01]] * (1 + seed)
    cities = [f"city{number % 200}" for number in range(count)]
    nodes = f"{{file: nodes.csv, features: {columns}, encode: {{city: category}}}}"
    return {
        "graph.yaml": f"nodes: {{customer: {nodes}}}\nedges: {{knows: {{file: edges.csv}}}}\n",
        "nodes.csv": table("id,a,b,c,city", range(count), *numbers, cities),
        "edges.csv": EDGES,
    }


def node_features(parts):
    graph = read_back(parts)
    return graph.manifest.node_types[0].features, np.array([node.x for node in graph.nodes])


def test_codes_pass_unchanged_and_like_carries_the_scales_over(tmp_path):
    first = cut_files(tmp_path, customers(2000, 0), feature_dtype="int8")
    features, _ = node_features(first)
    later, stored = node_features(cut_files(tmp_path, customers(300, 1), like=first))
    _, floats = node_features(cut_files(tmp_path, customers(300, 1), like=first, feature_dtype="float32"))
    assert later == features and np.array_equal(stored, to_stored(features, floats))

    (coded,) = layout_of(features).coded
    assert floats[:, coded.span].max() == 127
    assert np.array_equal(stored[:, coded.span], floats[:, coded.span])
    assert np.array_equal(from_stored(features, stored.astype(np.int8))[:, 2:], floats[:, 2:])

    moved, _ = node_features(cut_files(tmp_path, customers(300, 1, "[c, b, a]"), like=first))
    assert moved.scales[1:] == [features.scales[1], features.scales[0], *features.scales[2:]]
    assert moved.scales[0][0] < 0.002  # the new column has its own


def test_the_scales_are_the_same_for_any_test_period_and_any_hosts(tmp_path):
    manifests = []
    for future in (0, 1):
        databases.write_shop(tmp_path / str(future), 0, future)
        parts = cut(
            tmp_path / str(future) / "graph.yaml", tmp_path / f"parts-{future}", **PERIODS, feature_dtype="int8"
        )
        manifests.append(read_manifest(parts))
    first, second = ([each.features for each in (*m.node_types, *m.edge_sets) if each.features] for m in manifests)
    assert first == second and all(features.scales for features in first)

    options = AllOptions(parts=3, method="random", feature_dtype="int8", **PERIODS)

    def on_each(group):
        return pipeline.partition(tmp_path / "0/graph.yaml", tmp_path / "spread", options, None, Site(group, cores=1))

    spread = on_workers(3, on_each)[0].manifest
    assert [each.features for each in (*spread.node_types, *spread.edge_sets) if each.features] == first


def test_a_sample_of_many_rows_is_the_same_on_any_workers():
    rows = np.random.default_rng(0).standard_cauchy((6000, 3)).astype(np.float32)
    is_fitted = np.arange(6000) % 3 > 0

    def on_each(group):
        own = slice(*[0, 100, 100, 6000][group.rank : group.rank + 2])
        return fit_scales(summarize([(0, rows[own])], 3, is_fitted[own], group))

    alone = fitted(rows[is_fitted]).scales
    assert all(np.array_equal(scales, alone) for scales in on_workers(3, on_each))


def test_scales_record_the_time_that_they_were_fitted_before(tmp_path):
    nodes = table("id,time,a", range(40), range(40), np.arange(40) / 3)
    spec = "nodes: {item: {file: nodes.csv, time: time, features: [a]}}\nedges: {cites: {file: edges.csv}}\n"
    files = {"graph.yaml": spec, "nodes.csv": nodes, "edges.csv": EDGES}
    first = cut_files(tmp_path, files, feature_dtype="int8")
    manifest = read_manifest(first)
    assert manifest.fitted_before == 21
    assert manifest.node_types[0].features.scales[0][3] == pytest.approx(20 / 3)
    assert read_manifest(cut_files(tmp_path, files, like=first)).fitted_before == 21
