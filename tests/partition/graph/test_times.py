"""Stored times, their order, views and splits by time equal a plain Python account of them."""

import shutil
from decimal import ROUND_CEILING, Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.partition.store.manifest import ALWAYS, NEVER, Clock, read_manifest
from graphshard.partition.store.part import Part
from graphshard.partition.store.window import parse_window
from graphshard.partition.tables.table import Table
from graphshard.partition.targets.time_splits import split_by_time
from graphshard.partition.values.times import read_times, scaled_ticks
from graphshard.partition.workers.group import Group
from graphshard.trainer.config.alignment import align
from graphshard.trainer.config.settings import TrainConfig
from tests.partition.graph.stored import edge_table, forward_edges, stored
from tests.support import DATA, ROOT, cut, cut_files, needs_data, table

SPLITS = ["", "train", "val", "test"]
TIME = st.one_of(st.none(), st.integers(-2, 4), st.integers(-2, 4))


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
    found = scaled_ticks(read_times(chunk, "t", "number"), chunk, "t", decimals)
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
    assert scaled_ticks(read_times(chunk, "t", kind), chunk, "t", 3).tolist() == expected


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
        ("time: c", BY_TIME, [5, 5], "leaves no edges for train"),
        ("", BY_TIME, [1, 2], "needs an edge table that has times"),
        ("", {"split_by": "time"}, [1, 2], "needs the shares"),
        ("", {"time": "when"}, [1, 2], "--time is 'when', but no table has"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, options, cells, message):
    with pytest.raises(gs.InputError, match=message):
        edge_table(tmp_path, settings, options=options, c=cells)


def test_labelled_nodes_need_times_to_be_split_by_them(tmp_path):
    files = {"edges.csv": "src,dst,t\n1,2,3\n", "nodes.csv": "id,label\n1,a\n2,b\n"}
    with pytest.raises(gs.InputError, match="--split-by time needs times for node"):
        cut_files(tmp_path, files, time="t", split="0.5,0,0.5", split_by="time")


def test_a_new_graph_needs_the_same_kind_of_times(tmp_path):
    dated, counted = (edge_table(tmp_path, "time: t", t=[time]) for time in ("2024-01-01", 5))
    with pytest.raises(gs.InputError, match="the times of the --like graph are dates"):
        edge_table(tmp_path, "time: t", options={"like": dated}, t=[5])
    with pytest.raises(gs.InputError, match="trained on times that are dates, and this graph has numbers"):
        align(read_manifest(dated), read_manifest(counted), TrainConfig())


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
