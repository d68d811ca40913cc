"""Stored times, their order, views, splits by time and edge labels equal a plain Python account of them."""

import json
import shutil
from decimal import ROUND_CEILING, Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.partition.graph.readers import edge_reader
from graphshard.partition.store.manifest import ALWAYS, NEVER, SPLIT_SHIFT, Clock, Manifest, read_manifest
from graphshard.partition.store.part import Part
from graphshard.partition.store.window import parse_window
from graphshard.partition.tables.table import Table
from graphshard.partition.targets.time_splits import split_by_time
from graphshard.partition.values.times import read_ticks
from graphshard.partition.workers.group import Group
from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.settings import TrainConfig
from tests.support import DATA, ROOT, cut, cut_files, needs_data, table

SPLITS = ["", "train", "val", "test"]
TIME = st.one_of(st.none(), st.integers(-2, 4), st.integers(-2, 4))


def stored(folder):
    """By the user's IDs: each node's time and split, and its in-edges in stored order."""
    manifest = read_manifest(folder)
    parts = [Part(folder, manifest, index) for index in range(len(manifest.parts))]
    names = [own for part in parts for t in range(len(manifest.node_types)) for own in part.user_ids(t).to_pylist()]
    nodes = {}
    for part in parts:
        for row in range(part.stop - part.start):
            edges = []
            for at in range(*part["indptr"][row : row + 2]):
                kind, flags = manifest.edge_types[part["edge_type"][at]], int(part["edge_flags"][at])
                edge = {"type": kind.name, "src": names[part["src"][at]], "key": int(part["edge_key"][at])}
                edge |= {"split": flags >> SPLIT_SHIFT, "in_training": bool(flags & 1)}
                edge |= {name: int(part[name][at]) for name in ("edge_time", "edge_own_time") if part.has(name)}
                for name in ("edge_labels", "edge_features"):
                    if part.has(f"{name}-{kind.edge_set}"):
                        edge[name] = part[f"{name}-{kind.edge_set}"][part["edge_row"][at]].tolist()
                edges.append(edge)
            time = int(part["node_time"][row]) if manifest.clock else None
            nodes[names[part.start + row]] = {"time": time, "split": int(part["split"][row]), "edges": edges}
    return nodes


def forward_edges(folder):
    edges = (edge for node in stored(folder).values() for edge in node["edges"] if not edge["type"].startswith("rev_"))
    return sorted(edges, key=lambda edge: edge["key"])


def edge_table(tmp_path, settings="", remarks=None, options=None, **columns):
    rows = np.arange(len(next(iter(columns.values()))))
    files = {"e.csv": table(",".join(["src,dst", *columns]), rows, rows + 1, *columns.values())}
    files["graph.yaml"] = f"edges: {{e: {{file: e.csv, {settings}}}}}"
    return cut_files(tmp_path, files, 2, remarks=remarks, **(options or {}))


def cell(time):
    return "" if time is None else time


def ticks(time):
    return NEVER if time is None else time


@settings(max_examples=40)
@given(
    st.lists(TIME, min_size=3, max_size=3),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), TIME, st.integers(0, 3)), min_size=1, max_size=25),
    st.sampled_from(["reverse: false", "reverse: true", "undirected: true"]),
    st.integers(1, 3),
)
def test_times_order_and_views(tmp_path, node_times, rows, direction, parts):
    node_times = [0, *node_times]
    rows = [(a, b, time, 0 if time is None else split) for a, b, time, split in rows]
    src, dst, times, splits = zip(*rows, strict=True)
    files = {
        "n.csv": table("id,t", range(4), map(cell, node_times)),
        "e.csv": table("src,dst,t,split", src, dst, map(cell, times), [SPLITS[split] for split in splits]),
        "graph.yaml": f"nodes: {{n: {{file: n.csv}}}}\nedges: {{e: {{file: e.csv, {direction}}}}}",
    }
    remarks = []
    found = stored(cut_files(tmp_path, files, parts, remarks=remarks, time="t"))

    expected = []  # destination, type, source, key, own time, split, whether in training
    for key, (a, b, time, split) in enumerate(rows):
        twins = [i for i, row in enumerate(rows) if {*row[:2]} == {a, b} and row[2] == time]
        strictest = max(splits[i] for i in twins)
        if direction == "undirected: true":
            if twins[0] != key:
                continue
            split = strictest
        expected.append((b, "e", a, key, time, 0 if strictest > 1 >= split else split, strictest < 2))
        if direction == "reverse: true" or (direction == "undirected: true" and a != b):
            expected.append((a, "rev_e" if "reverse" in direction else "e", b, key, time, 0, strictest < 2))
    starts = [(ticks(node_times[edge[2]]), ticks(edge[4])) for edge in expected]
    is_delayed = any(NEVER > born > own for born, own in starts)
    has_own_times = any(born > own or own == NEVER for born, own in starts)
    now = max(time for time in (*node_times, *times) if time is not None) + 1

    for node, time in enumerate(node_times):
        edges = [
            {"type": kind, "src": a, "key": key, "split": split, "in_training": in_training}
            | {"edge_time": max(ticks(own), ticks(node_times[a]))}
            | ({"edge_own_time": min(ticks(own), now)} if has_own_times else {})
            for b, kind, a, key, own, split, in_training in expected
            if b == node
        ]
        edges.sort(key=lambda e: (e["type"], e["edge_time"], e["key"]))
        assert found[node] == {"time": ticks(time), "split": 0, "edges": edges}
    assert any("older than a node" in remark for remark in remarks) == is_delayed


def test_a_given_reverse_is_held_out_only_at_its_own_time(tmp_path):
    spec = "edges: {e: {file: e.csv, time: t}, back: {file: b.csv, reverse_of: e, time: t}}"
    files = {"e.csv": "src,dst,t,split\n1,2,5,train\n1,2,6,test\n", "b.csv": "src,dst,t\n2,1,6\n2,1,5\n"}
    found = stored(cut_files(tmp_path, {**files, "graph.yaml": spec}))
    assert [(edge["edge_time"], edge["in_training"]) for edge in found[1]["edges"]] == [(5, True), (6, False)]
    with pytest.raises(gs.InputError, match="only one of the two has times"):
        cut_files(tmp_path, {**files, "graph.yaml": spec.replace("e, time: t}}", "e, time: none}}")})


@pytest.mark.parametrize(
    ("cells", "kind", "decimals", "expected"),
    [
        (["1289241911.72836", "-0.5", "1e3"], "number", 5, [128924191172836, -50000, 100000000]),
        (["1700000000123456789", "\\N", "-7"], "number", 0, [1700000000123456789, NEVER, -7]),
        (['"2,50"', "3"], "number", 1, [25, 30]),
        (["1969-12-31 23:59:59.75", "2 Jan 1970 0:01", "1970-01-01T02:00+01:00"], "date", 2, [-25, 8646000, 360000]),
        (["19700103", "5"], "number", 0, [19700103, 5]),
    ],
)
def test_the_clock_is_exact(tmp_path, cells, kind, decimals, expected):
    parts = edge_table(tmp_path, "time: t", t=cells)
    manifest, real = read_manifest(parts), [time for time in expected if time != NEVER]
    clock = manifest.clock
    assert (clock.kind, clock.decimals, clock.earliest, clock.latest) == (kind, decimals, min(real), max(real))
    assert [edge["edge_time"] for edge in forward_edges(parts)] == expected
    assert manifest.edge_sets[0].timed and not manifest.node_types[0].timed
    again = edge_table(tmp_path, "time: t", t=[manifest.clock.format(time) for time in real])
    assert [edge["edge_time"] for edge in forward_edges(again)] == real


@given(st.lists(st.decimals(-(10**9), 10**9, places=12), min_size=1, max_size=9), st.integers(0, 9))
def test_a_finer_time_is_rounded_up(tmp_path, values, decimals):
    (tmp_path / "t.csv").write_text(table("id,t", range(len(values)), values))
    chunk = next(Table(tmp_path, "t.csv", ["id"], None).chunks(["t"]))
    found = read_ticks(chunk, "t", Clock(kind="number", decimals=decimals, earliest=0, latest=0))
    assert found.tolist() == [value.scaleb(decimals).to_integral_value(ROUND_CEILING) for value in values]


@pytest.mark.parametrize(
    ("column", "kind", "expected"),
    [
        (pa.array([1_000_001, None], pa.timestamp("us", "Asia/Tokyo")), "date", [1001, ALWAYS]),
        (pa.array([-1, 2], pa.date32()), "date", [-86_400_000, 172_800_000]),
        (pa.array([0.1, 1289241911.72836, float("nan")]), "number", [100, 1289241911729, ALWAYS]),
        (pa.array([3, -4], pa.int8()), "number", [3000, -4000]),
        (pa.array([Decimal("1.25")]), "number", [1250]),
    ],
)
def test_parquet_times(tmp_path, column, kind, expected):
    pq.write_table(pa.table({"id": range(len(column)), "t": column}), tmp_path / "t.parquet")
    chunk = next(Table(tmp_path, "t.parquet", ["id"], None).chunks(["t"]))
    assert read_ticks(chunk, "t", Clock(kind=kind, decimals=3, earliest=0, latest=0)).tolist() == expected


def test_times_that_are_all_like_20240131_are_dates(tmp_path):
    edges = forward_edges(edge_table(tmp_path, "time: t", t=["19700103", "19700102"]))
    assert [edge["edge_own_time"] for edge in edges] == [172800, 86400]


@pytest.mark.parametrize(
    ("times", "options", "ticks"),
    [
        ([1_700_000_000], {}, 86_400),
        ([1_700_000_000_000], {}, 86_400_000),
        ([0, 5], {"time_unit": "us"}, 86_400_000_000),
        (["2024-01-01"], {}, 86_400),
    ],
)
def test_a_day_is_a_day_in_every_unit(tmp_path, times, options, ticks):
    assert parse_window("1d", read_manifest(edge_table(tmp_path, "time: t", options=options, t=times)).clock) == ticks


def test_a_window_in_days_needs_a_known_unit(tmp_path):
    remarks = []
    clock = read_manifest(edge_table(tmp_path, "time: t", remarks, t=[45322, 45265])).clock
    assert any("such as 45265, look like a spreadsheet's day numbers" in remark for remark in remarks)
    assert parse_window("30", clock) == 30
    with pytest.raises(gs.InputError, match=r"plain number in that unit, or partition with --time-unit"):
        parse_window("30d", clock)


def test_windows():
    clock = Clock(kind="number", unit="s", decimals=2, earliest=0, latest=0)
    found = [parse_window(text, clock) for text in ("30d", "12 H", "1.5w", "15min", "90", "0.019", "9" * 30)]
    assert found == [259_200_000, 4_320_000, 90_720_000, 90_000, 9000, 1, 2**63 - 1]
    for text, message in [("6m", "not a span"), ("-1d", "not a span"), ("", "not a span"), ("0.001", "shorter than")]:
        with pytest.raises(gs.InputError, match=message):
            parse_window(text, clock)


@given(st.lists(st.integers(-8, 8), min_size=1, max_size=60), st.sampled_from([1, 70_001, 2**58 + 1]))
def test_a_split_by_time_equals_sorting(values, scale):
    times = np.array(values) * scale
    clock = Clock(kind="number", decimals=0, earliest=int(times.min()), latest=int(times.max()))
    ranked = [*sorted(times.tolist()), 2**62]
    expected = 1 + sum(times >= ranked[round(share * len(times))] for share in (0.5, 0.75))
    columns = [times[:7], np.array([ALWAYS, *times[7:], NEVER])].__iter__
    if len(set(expected)) < 3:
        with pytest.raises(gs.InputError, match="too few distinct times"):
            split_by_time(columns, [0.5, 0.25, 0.25], clock, "edges", Group())
    else:
        assert (
            split_by_time(columns, [0.5, 0.25, 0.25], clock, "edges", Group()).of(times).tolist() == expected.tolist()
        )


def test_nodes_and_edges_are_split_by_time(tmp_path):
    files = {
        "nodes.csv": table("id,label,t", range(7), ["a", "b", "", "a", "b", "a", "b"], [9, 1, 1, 2, 5, "", 2]),
        "early.csv": table("src,dst,t", [0] * 4, [1] * 4, [10, 11, 12, 16]),
        "late.csv": table("src,dst,t", [0] * 6, [1] * 6, [13, 14, 15, 17, 18, 19]),
        "graph.yaml": "nodes: {n: {file: nodes.csv}}\n"
        "edges: {early: {file: early.csv}, late: {file: late.csv}, fixed: {file: fixed.csv}}",
        "fixed.csv": "src,dst\n3,4\n",
    }
    remarks, shares = [], "0.6,0.2,0.2"
    parts = cut_files(tmp_path, files, 2, remarks=remarks, time="t", split=shares, edge_split=shares, split_by="time")
    assert [node["split"] for _, node in sorted(stored(parts).items())] == [3, 1, 0, 1, 2, 0, 1]
    assert [edge["split"] for edge in forward_edges(parts)] == [1, 1, 1, 2, 1, 1, 1, 2, 3, 3, 0]
    assert "Split the edges by time: train/val/test 6/2/2, val from 16, test from 18." in remarks
    assert any("1 row(s) have no time in column 't'" in remark for remark in remarks)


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
    edges = forward_edges(edge_table(tmp_path, settings, options=options, t=range(4), y=[-1, 3, 101, -9]))
    assert [edge["edge_features"] for edge in edges] == [[-1], [1], [50], [-5]]


def test_two_classes_of_nodes_from_numbers(tmp_path):
    spec = "nodes: {n: {file: n.csv, label: {column: y, above: 0}, encode: auto}}\nedges: {e: {file: e.csv}}"
    parts = cut_files(tmp_path, {"n.csv": "id,y\n1,0\n2,0.5\n3,\n", "e.csv": "src,dst\n1,2\n", "graph.yaml": spec})
    manifest = read_manifest(parts)
    assert Part(parts, manifest, 0)["labels-0"].tolist() == [0, 1, -1] and not manifest.node_types[0].features


BY_TIME = {"split_by": "time", "edge_split": "0.5,0,0.5"}


@pytest.mark.parametrize(
    ("settings", "options", "cells", "message"),
    [
        ("time: c", {}, ["2024-01-01", "17"], "line 3: .* '17', which is not a date. .* all dates or all numbers"),
        ("time: c", {}, ["17", "2024-01-01"], "line 3: .* not a number. .* all dates or all numbers"),
        ("time: c", {}, ["2024-01-01", "2024-02-30"], "line 3: .* not a date. Write it like"),
        ("time: c", {}, ["01/02/2024", "02/02/2024"], "day and month could be swapped"),
        ("time: c", {}, ["", ""], "holds no time"),
        ("time: c", {}, ["1e30", "1"], "line 2: .* does not fit 64 bits"),
        ("time: c", {}, ["1e17", "0.123456789012"], "12 decimals, which together do not fit"),
        ("time: c", {"time_unit": "s"}, ["2024-01-01", "2024-01-02"], "--time-unit is for times that are numbers"),
        ("", {"val_from": 1}, [1, 2], "--val-from or --test-from needs times"),
        ("", {"missing_label": -1}, [1, 2], "--missing-label is given, but the graph has no labels"),
        ("time: c", BY_TIME, [5, 5], "leaves no edges for train"),
        ("", BY_TIME, [1, 2], "needs an edge table that has times"),
        ("", {"split_by": "time"}, [1, 2], "needs the shares"),
        ("", {"time": "when"}, [1, 2], "--time is 'when', but no table has"),
        ("", {"edge_label": "y"}, [1, 2], "--edge-label is 'y', but no edge table has"),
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


def test_labelled_nodes_need_times_to_be_split_by_them(tmp_path):
    files = {"edges.csv": "src,dst,t\n1,2,3\n", "nodes.csv": "id,label\n1,a\n2,b\n"}
    with pytest.raises(gs.InputError, match="--split-by time needs times for node"):
        cut_files(tmp_path, files, time="t", split="0.5,0,0.5", split_by="time")


def test_edge_labels_past_the_memory_budget_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(edge_reader, "_LABEL_BYTES", 1 << 30)
    with pytest.raises(gs.InputError, match=r"labels of about \d edges needs --memory \d{4}M"):
        edge_table(tmp_path, "label: y", options={"memory": "1G"}, y=[1, 2])


def test_a_new_graph_needs_the_same_kind_of_times(tmp_path):
    dated, counted = (edge_table(tmp_path, "time: t", t=[time]) for time in ("2024-01-01", 5))
    with pytest.raises(gs.InputError, match="the times of the --like graph are dates"):
        edge_table(tmp_path, "time: t", options={"like": dated}, t=[5])
    with pytest.raises(gs.InputError, match="trained on times that are dates, and this graph has numbers"):
        align(read_manifest(dated), read_manifest(counted), TrainConfig())


def test_released_parts_of_format_3_open_and_encode_a_new_graph_alike(tmp_path):
    """The fixture must never be made again."""
    folder = ROOT / "tests/fixtures/format-3/timed"
    expected = json.loads((folder / "expected.json").read_text())
    assert stored(folder / "parts") == expected
    again = cut(folder / "graph.yaml", tmp_path / "again", like=folder / "parts")

    def edges(nodes):
        fields = ("type", "src", "key", "edge_labels", "edge_features")
        return {name: sorted(str([e.get(field) for field in fields]) for e in nodes[name]["edges"]) for name in nodes}

    assert edges(stored(again)) == edges(expected)
    before, after = (Part(parts, read_manifest(parts), 0) for parts in (folder / "parts", again))
    np.testing.assert_allclose(after["features-0"], before["features-0"], atol=1e-6)


@pytest.mark.parametrize("name", ["format-1/typed", "format-1/small-graphs", "format-2/missing-cells"])
def test_earlier_manifests_are_read_whole(name):
    folder = ROOT / "tests/fixtures" / name / "parts"
    written = json.loads((folder / "manifest.json").read_text())
    assert json.loads(read_manifest(folder).model_dump_json(exclude_unset=True)) == written


def test_numbers_of_earlier_formats_are_seconds():
    written = json.loads((ROOT / "tests/fixtures/format-3/timed/parts/manifest.json").read_text())
    written["clock"]["kind"] = "number"
    assert Manifest.model_validate(written).clock.unit == "s"
    assert Manifest.model_validate(written | {"format_version": 4}).clock.unit is None


@needs_data
@pytest.mark.parametrize(
    ("name", "kind", "nodes", "edges"),
    [
        ("formula1", "date", 74_061, 2 * (820 + 3 * (20_323 + 4_082) + 2 * (28_115 + 9_403 + 10_170))),
        ("college_msg", "number", 1_899, 2 * 59_835),
        ("bitcoin_otc", "number", 5_881, 2 * 35_592),
        ("movielens", "number", 610 + 9_742, 2 * 100_836),
    ],
)
def test_the_examples_partition_from_their_raw_files(tmp_path, name, kind, nodes, edges):
    (tmp_path / "data").symlink_to(DATA)
    spec = shutil.copy(ROOT / f"examples/{name}.yaml", tmp_path)
    manifest = read_manifest(cut(spec, tmp_path / "parts"))
    assert (manifest.clock.kind, manifest.num_nodes, manifest.num_edges) == (kind, nodes, edges)
    if name == "bitcoin_otc":
        assert Part(tmp_path / "parts", manifest, 0)["edge_labels-0"].sum() == 2 * 3_563
