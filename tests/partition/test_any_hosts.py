"""The parts, the remarks and the message for bad input are the same on any number of hosts."""

import gzip
import re
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from graphshard.errors import InputError
from graphshard.partition import pipeline
from graphshard.partition.config.options import AllOptions
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.verify import check_contents
from graphshard.partition.tables import columnar
from graphshard.partition.tables.delimited import text_layout
from graphshard.partition.tables.table import Table
from graphshard.partition.targets import label_rows
from graphshard.partition.work import Shortage, Watcher
from graphshard.partition.workers import ranges
from graphshard.partition.workers.site import Site
from tests import graphs
from tests.workers import on_workers

ROWS = 60
SHOP = """
nodes:
  customer: {{file: {customers}, time: joined, label: tier, encode: auto, links: {{referrer: customer}}}}
  product: {{file: {products}, features: products.npz}}
  order: {{file: {orders}, time: placed, label: total, encode: auto, links: {{customer: customer, coupon: coupon}}}}
  line: {{file: {lines}, features: [count], links: {{order: order, product: product}}}}
  coupon:
edges:
  rates: {{file: {rates}, from: customer, to: product, time: at, relation: via, label: stars, encode: auto,
    reverse: true}}
  knows: {{file: {knows}, from: customer, to: customer, weight: strength, undirected: true}}
"""
SPLITS = [
    {"val_from": "2024-07-01", "test_from": "2024-10-01"},
    {"split": "0.6,0.2,0.2", "edge_split": "0.7,0.1,0.2"},
    {"split": "0.5,0.2,0.2", "edge_split": "0.8,0.1,0.1", "split_by": "random"},
    {"edge_split": "0.6,0.2,0.2", "split_by": "source-time"},
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tables of a few rows have many segments, and take many rounds."""
    monkeypatch.setattr(text_layout, "SEGMENT_BYTES", 150)
    monkeypatch.setattr(columnar, "CHUNK_BYTES", 400)
    monkeypatch.setattr(ranges, "ROWS_AT_ONCE", 40)
    monkeypatch.setattr(label_rows, "_SUMMED_ROWS", 7)


def cut_on(hosts, source, watcher=None, cores=1, **options):
    """Returns the fingerprint and the remarks, which every host must agree on."""
    out = source.parent / f"parts-{hosts}"
    settings = AllOptions(**{"parts": 3, "method": "random", "force": True, **options})
    outcomes = on_workers(
        hosts, lambda group: pipeline.partition(source, out, settings, watcher, Site(group, cores=cores))
    )
    results = {(outcome.manifest.fingerprint, tuple(outcome.remarks)) for outcome in outcomes}
    assert len(results) == 1
    manifest = read_manifest(out)
    for part in range(settings.parts):
        check_contents(out, manifest, part)
    return results.pop()


def assert_same_on_any_hosts(source, counts, **options):
    alone = cut_on(1, source, **options)
    for hosts in counts:
        assert cut_on(hosts, source, cores=hosts, **options) == alone
    return alone


def save(folder, name, layout, columns):
    """Write a table in one of the ways that it can be cut into segments, or not. Returns its `file` setting."""
    rows = pa.table(columns)
    if layout == 0:
        pq.write_table(rows, folder / f"{name}.parquet", row_group_size=9)
        return f"{name}.parquet"
    if layout == 1:
        pyarrow.csv.write_csv(rows, folder / f"{name}.csv")
        return f"{name}.csv"
    if layout == 2:
        with gzip.open(folder / f"{name}.csv.gz", "wb") as file:
            pyarrow.csv.write_csv(rows, file)
        return f"{name}.csv.gz"
    (folder / name).mkdir()
    for number, piece in enumerate([rows[:5], rows[5:5], rows[5:]]):
        pq.write_table(piece, folder / name / f"{number}.parquet")
    return name


def write_shop(folder, seed):
    """A typed graph with times, text IDs, raw columns and foreign keys, some of which are empty or point at nothing."""
    random = np.random.default_rng(seed)

    def pick(values, count, gaps=0.0):
        return pa.array(random.choice(values, count), mask=random.random(count) < gaps)

    def days(count):
        return pick((np.datetime64("2024-01-01") + np.arange(365)).astype(str), count, gaps=0.03)

    customers = [f"c{number}" for number in random.permutation(50)]
    products = random.permutation(1000)[:20] * 7
    orders = [f"o-{number}" for number in range(90)]
    tables = {
        "customers": {
            "id": customers,
            "joined": days(50),
            "tier": pick(["gold", "Gold", "silver", "none"], 50, gaps=0.1),
            "city": pick(["Oslo", "Lima", "Pune"], 50),
            "age": pick(np.arange(18, 90), 50, gaps=0.1),
            "referrer": pick(customers, 50, gaps=0.4),
        },
        "products": {"id": products},
        "orders": {
            "id": orders,
            "placed": days(90),
            "total": random.gamma(2, 30, 90),
            "note": pick(["leave at the door", "ring twice please", "a gift for you"], 90),
            "customer": pick([*customers, "gone"], 90),
            "coupon": pick([f"save{number}" for number in range(30)], 90, gaps=0.5),
        },
        "lines": {"order": pick(orders, 150, gaps=0.05), "product": pick(products, 150), "count": pick([1, 2, 3], 150)},
        "rates": {
            "src": pick(customers, 300),
            "dst": pick(products, 300),
            "at": days(300),
            "via": pick(["app", "web", "mail"], 300),
            "stars": pick([1, 2, 3, 4, 5], 300, gaps=0.1),
            "words": random.integers(200, size=300),
        },
        "knows": {"src": pick(customers, 120), "dst": pick(customers, 120), "strength": pick([0.5, 1.0], 120)},
    }
    files = {name: save(folder, name, (seed + i) % 4, columns) for i, (name, columns) in enumerate(tables.items())}
    scipy.sparse.save_npz(folder / "products.npz", scipy.sparse.csr_array(random.poisson(0.5, (20, 6))))
    (folder / "graph.yaml").write_text(SHOP.format(**files))
    return folder / "graph.yaml"


@pytest.mark.parametrize(("seed", "counts"), [(0, (2, 3, 5)), (1, (5,)), (2, (2,)), (3, (3,))])
def test_a_typed_graph_with_times_has_the_same_parts(tmp_path, monkeypatch, seed, counts):
    """With five hosts, some get no part. A compressed file goes to one host, so the others get none of it."""
    monkeypatch.setattr(text_layout, "SEGMENT_BYTES", 900)
    method = "random" if seed else "auto"
    _, remarks = assert_same_on_any_hosts(write_shop(tmp_path, seed), counts, method=method, **SPLITS[seed])
    assert any("Each row of line has the time" in remark for remark in remarks)


@pytest.mark.parametrize(("write", "options"), [(graphs.typed, {}), (graphs.molecules, {"method": "auto"})])
def test_empty_types_and_small_graphs_have_the_same_parts(tmp_path, write, options):
    write(tmp_path)
    for path in tmp_path.glob("*.parquet"):
        pq.write_table(pq.read_table(path), path, row_group_size=10)
    assert_same_on_any_hosts(tmp_path / "graph.yaml", [4], **options)


def write_ring(folder, nodes=None, edges=None, node_settings="", edge_settings=""):
    """A ring of `ROWS` nodes in two text files. `nodes` and `edges` give a column's cell for each row's number."""
    tables = {
        "nodes.csv": {"id": "n{}".format, **(nodes or {})},
        "edges.csv": {"src": "n{}".format, "dst": lambda row: f"n{(row + 1) % ROWS}", **(edges or {})},
    }
    for name, columns in tables.items():
        lines = [",".join(columns), *(",".join(str(cell(row)) for cell in columns.values()) for row in range(ROWS))]
        (folder / name).write_text("\n".join(lines) + "\n")
    listed = "" if node_settings is None else f"nodes: {{n: {{file: nodes.csv, {node_settings}}}}}\n"
    (folder / "graph.yaml").write_text(f"{listed}edges: {{e: {{file: edges.csv, {edge_settings}}}}}\n")
    return folder / "graph.yaml"


def but(usual, changed):
    """A column with the cells `changed` at some rows."""
    return lambda row: changed.get(row, usual.format(row))


@pytest.mark.parametrize(
    ("label", "kind", "names"),
    [
        (but("1", {55: "0.5"}), "regression", [0]),
        (but("1", {55: "007"}), "class", ["007", "1"]),
        (but("", {55: "b", 58: "a"}), "class", ["a", "b"]),
        (but("a", {55: "b|c"}), "multilabel", ["a", "b", "c"]),
        (but('"[0, 1]"', {55: '"[1, 1]"'}), "multilabel", [0, 1]),
        (lambda row: "cat" if row < 25 else "Cat", "class", ["Cat"]),
        (lambda row: 1.7e9 + row / 4, "regression", [0]),
    ],
)
def test_the_rows_of_one_host_decide_the_labels_of_all(tmp_path, label, kind, names):
    assert_same_on_any_hosts(write_ring(tmp_path, {"label": label}), [3])
    labels = read_manifest(tmp_path / "parts-3").node_types[0].labels
    assert (labels.kind, labels.names) == (kind, names)


@pytest.mark.parametrize("has_table", [True, False])
@pytest.mark.parametrize("odd", ["55", "55.0", "x", "-55", str(2**63 + 5)])
def test_the_rows_of_one_host_decide_the_type_of_all_ids(tmp_path, odd, has_table):
    ids = but("{}", {55: odd})
    edges = {"src": ids, "dst": lambda row: ids((row * 7) % ROWS), "filler": lambda row: "padding"}
    source = write_ring(tmp_path, {"id": ids, "filler": edges["filler"]}, edges, "" if has_table else None)
    assert_same_on_any_hosts(source, [3])
    assert read_manifest(tmp_path / "parts-3").num_nodes == ROWS


def test_a_time_passes_along_a_chain_of_keys_that_crosses_the_hosts(tmp_path):
    nodes = {"t": but("1", {7: 99}), "parent": lambda row: f"n{(row + 23) % ROWS}" if row != 7 else ""}
    _, remarks = assert_same_on_any_hosts(write_ring(tmp_path, nodes, None, "time: t, links: {parent: n}"), [3])
    assert "59 row(s) of n point at a later row, so other seeds see them only after it." in remarks


@pytest.mark.parametrize(
    ("ring", "message"),
    [
        ({"edges": {"src": but("n{}", {28: "x", 31: "y", 59: "z"})}}, r"edges.csv, line 30: src 'x' is not a node"),
        ({"edges": {"src": but("n{}", {57: "N3"})}}, r"line 59: src 'N3' is not a node .* That has 'n3'"),
        ({"edges": {"src": but("n{}", {18: "x", 20: "n1,n2", 42: ""})}}, r"edges.csv, line 22 has 3 cell"),
        ({"edges": {"src": but("n{}", {50: '"n1'})}}, r"edges.csv, line 52 opens a quote"),
        ({"edges": {"w": but("1", {40: -1, 59: -2})}, "edge_settings": "weight: w"}, r"line 42: the weight"),
        ({"edges": {"t": but("{}", {45: "soon"})}, "edge_settings": "time: t"}, r"line 47: .* 'soon'"),
        ({"nodes": {"id": but("n{}", {50: "n30", 58: "n2"})}}, r"line 52: ID 'n30' is already at .*line 32"),
        ({"nodes": {"id": but("{}", {59: "Total"}), "x": but("{:9}", {})}}, r"line 61: ID 'Total' comes last"),
        ({"nodes": {"label": but("{}.5", {44: "#N/A!"})}}, r"line 46: the label is '#N/A!', and most are numbers"),
        ({"nodes": {"label": but("m", {50: "M"})}}, r"line 2: the label is 'm', and another is 'M'"),
        ({"nodes": {"label": but("a", {30: "", 55: ""}), "split": but("val", {})}}, r"line 32: .*\(2 in all\)"),
        (
            {"nodes": {"up": but("n{}", {33: "N1", 58: "N2"})}, "node_settings": "links: {up: n}"},
            r"line 35: .*\(2 such",
        ),
        ({"nodes": {"g": but("a", {45: "b"})}, "node_settings": "graph: g"}, r"line 46: the edge joins two graphs"),
        ({"nodes": {"x": but("$1", {59: "£1"})}, "node_settings": "features: [x]"}, r"amounts in \$ and £"),
        ({"nodes": {"x": but("1", {59: "a"})}, "node_settings": "encode: {x: date}"}, r"nodes.csv, line 2"),
        ({"node_settings": "features: x.npy"}, r"x.npy has nan at row 37, column 1"),
    ],
)
def test_bad_input_on_any_host_gives_the_message_of_one_machine(tmp_path, ring, message):
    features = np.ones((ROWS, 2))
    features[[37, 58], [1, 0]] = np.nan
    np.save(tmp_path / "x.npy", features)
    source = write_ring(tmp_path, **ring)
    messages = set()
    for hosts in (1, 2, 5):
        with pytest.raises(InputError, match=message) as caught:
            cut_on(hosts, source, method="auto" if "graph" in message else "random")
        messages.add(str(caught.value))
    assert len(messages) == 1
    assert not list(tmp_path.glob("*parts*"))


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
@pytest.mark.parametrize(("cell", "is_cut"), [("plain", True), ('"a, ""b"""', True), ('"two\nlines"', False)])
def test_hosts_share_the_lines_of_one_text_file(tmp_path, line_break, cell, is_cut):
    lines = ["# a title", "id,text", *(f"{row},{cell}" for row in range(ROWS))]
    lines.insert(40, "# a comment")
    (tmp_path / "t.csv").write_bytes(line_break.join(lines).encode())

    def read(group):
        table = Table(tmp_path, "t.csv", ["id"], None, group=group)
        chunks = list(table.own_chunks(["id"]))
        table.agree()
        ids = [int(own) for chunk in chunks for own in chunk.columns["id"].to_pylist()]
        return ids, [line for chunk in chunks for line in chunk.rows], table.remarks()

    ids, numbers, remarks = zip(*on_workers(3, read), strict=True)
    all_lines = line_break.join(lines).splitlines()
    assert list(chain(*ids)) == list(range(ROWS))
    assert list(chain(*numbers)) == [number for number, line in enumerate(all_lines, 1) if line[0].isdigit()]
    assert max(map(len, ids)) <= ROWS * 0.6 if is_cut else ROWS in map(len, ids)
    comment = all_lines.index("# a comment") + 1
    assert all(re.search(rf"skipped 1 comment line\(s\), from line {comment}\.", own[0]) for own in remarks)


@pytest.mark.parametrize(
    ("name", "message"), [("t.csv", "t.csv is not the same on hosts 0 and 1"), ("u.csv", "On host 1.*No file matches")]
)
def test_hosts_that_see_other_files_are_refused(tmp_path, name, message):
    for rank, own_name in enumerate(["t.csv", name]):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / own_name).write_text("id\n" + "1\n" * (rank + 1))
    with pytest.raises(InputError, match=f"{message}.* Every host must see the same input"):
        on_workers(2, lambda group: Table(tmp_path / str(group.rank), "t.csv", ["id"], None, group=group))


class Stopper(Watcher):
    """Lists the stages that were kept, and may stop the run as a full disk would, before the parts are written."""

    def __init__(self, stops):
        self.kept = set()
        self._stops = stops

    def stage(self, name, total):
        if self._stops and name.startswith("Writing"):
            raise Shortage("The disk is full.")

    def resumed(self, name):
        self.kept.add(name)


def test_a_rerun_goes_on_from_the_finished_stages_unless_the_input_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(text_layout, "SEGMENT_BYTES", 2000)
    source = write_shop(tmp_path, 1)
    expected = cut_on(1, source, **SPLITS[0])

    def stop_and_rerun(between):
        with pytest.raises(InputError, match="disk is full"):
            cut_on(2, source, Stopper(stops=True), **SPLITS[0])
        between()
        watcher = Stopper(stops=False)
        assert cut_on(2, source, watcher, **SPLITS[0]) == expected
        return watcher.kept

    assert stop_and_rerun(lambda: None) >= {"clock", "nodes-0", "nodes-4", "edges-1", "links-0", "sort", "cut"}
    assert not stop_and_rerun((tmp_path / "products.npz").touch)
