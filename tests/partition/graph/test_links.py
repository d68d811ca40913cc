"""Foreign keys give the edges that a SQL join gives."""

import sqlite3

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.partition.tables.table import Table
from tests.support import cut_files, read_back, read_with_remarks, table

SHOP = """nodes:
  user: {file: users.csv, links: {boss: user}}
  order: {file: orders.csv, links: {buyer: user, seller: user}}
"""
KEY = st.one_of(st.none(), st.integers(0, 9))


def edges_of(graph):
    return sorted((edge.type, edge.src, edge.dst) for edge in graph.edges)


@settings(max_examples=15)
@given(
    st.lists(KEY, min_size=2, max_size=7),
    st.lists(st.tuples(KEY, KEY), min_size=1, max_size=12),
    st.sampled_from(["", "\\N", "NULL"]),
    st.sampled_from([int, "u{}".format]),
)
def test_links_equal_a_join(tmp_path, bosses, orders, gap, named):
    def keys(column):
        return [None if key is None else named(key) for key in column]

    tables = {
        "user": {"id": keys(range(len(bosses)))[::-1], "boss": keys(bosses)},
        "order": {"id": range(len(orders)), "buyer": keys(o[0] for o in orders), "seller": keys(o[1] for o in orders)},
    }
    database, files, expected, lost = sqlite3.connect(":memory:"), {"graph.yaml": SHOP}, [], []
    for name, columns in tables.items():
        database.execute(f"create table '{name}' ({','.join(columns)})")
        marks = ",".join("?" * len(columns))
        database.executemany(f"insert into '{name}' values ({marks})", zip(*columns.values(), strict=True))
        cells = ([gap if cell is None else cell for cell in column] for column in columns.values())
        files[f"{name}s.csv"] = table(",".join(columns), *cells)
    for name, column in (("user", "boss"), ("order", "buyer"), ("order", "seller")):
        pairs = database.execute(f"select a.id, b.id from '{name}' a join user b on a.{column} = b.id").fetchall()
        expected += [(f"{name}_{column}", a, b) for a, b in pairs] + [(f"rev_{name}_{column}", b, a) for a, b in pairs]
        (total,) = database.execute(f"select count({column}) from '{name}'").fetchone()
        lost += [f"{total - len(pairs)} of {total} keys in column '{column}'"] if total > len(pairs) else []
    database.close()

    graph, remarks = read_with_remarks(tmp_path, files, parts=2)
    assert edges_of(graph) == sorted(expected)
    assert all(text in remarks for text in lost) and remarks.count("point at no user") == len(lost)
    assert [kind.reverse_of for kind in graph.manifest.edge_types] == [None, 0, None, 2, None, 4]
    assert "Not stored" not in remarks


def test_a_key_that_looks_missing_may_be_a_node(tmp_path):
    files = {
        "a.csv": "id,country\n1,NA\n2,NULL\n3,SE\n",
        "b.csv": "id\nNA\nNO\n",
        "graph.yaml": "nodes: {a: {file: a.csv, links: {country: b}}, b: {file: b.csv}}",
    }
    graph, remarks = read_with_remarks(tmp_path, files)
    assert edges_of(graph) == [("a_country", 1, "NA"), ("rev_a_country", "NA", 1)]
    assert "The first is 'SE', at " in remarks and "a.csv, line 4" in remarks
    assert "1 row(s) have no 'country'" in remarks


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["007", "7"], "line 3: shop is '7', and .* has '007' .* write them alike; if not, leave the key empty"),
        (["7", "7"], "line 2: shop is 7, and .* has '007' .2 such"),
        (["007", "no"], "line 3: shop is 'no', and .* has 'NO'"),
        (range(100, 130), "30 of 30 keys in column 'shop' point at no shop"),
    ],
)
def test_miswritten_keys_are_refused(tmp_path, keys, message):
    files = {
        "shops.csv": "id\n007\nNO\n",
        "orders.csv": table("id,shop", range(len(keys)), keys),
        "graph.yaml": "nodes: {shop: {file: shops.csv}, order: {file: orders.csv, links: {shop: shop}}}",
    }
    with pytest.raises(gs.InputError, match=message):
        cut_files(tmp_path, files)


@pytest.mark.parametrize(("key", "expected"), [("", [0, 1, 2]), ("id: [order, no], ", ["a|1", "a|b\\|c", "a\\|b|c"])])
def test_a_table_with_a_composite_key_or_none_has_links(tmp_path, key, expected):
    files = {
        "items.csv": "order,no,product\na,1,x\na,b|c,y\na|b,c,x\n",
        "graph.yaml": f"nodes: {{item: {{file: items.csv, {key}links: {{product: product}}}}, product: {{}}}}",
    }
    graph = read_back(cut_files(tmp_path, files))
    assert [(edge.src, edge.dst) for edge in graph.edges if edge.type == "item_product"] == [
        *zip(expected, "xyx", strict=True)
    ]


def test_a_table_is_parsed_once_for_all_its_keys(tmp_path, monkeypatch):
    passes = []
    chunks = Table._chunks
    monkeypatch.setattr(Table, "_chunks", lambda self, names, own: passes.append(names) or chunks(self, names, own))
    files = {
        "a.csv": "id,x,y,z\n1,2,3,4\n",
        "graph.yaml": "nodes: {b: {}, a: {file: a.csv, links: {x: b, y: b, z: b}}}",
    }
    assert len(read_back(cut_files(tmp_path, files)).edges) == 6
    assert passes == [["id", "x", "y", "z"]]


@pytest.mark.parametrize("as_parquet", [False, True])
def test_float_keys_make_the_nodes_of_a_type_without_a_table(tmp_path, as_parquet):
    pq.write_table(pa.table({"id": [1, 2, 3], "shop": [7.0, float("nan"), 9.0]}), sink := pa.BufferOutputStream())
    content = sink.getvalue().to_pybytes() if as_parquet else "id,shop\n1,7.0\n2,\n3,9.0\n"
    spec = "nodes: {shop: {}, a: {file: a.table, links: {shop: shop}}}"
    graph = read_back(cut_files(tmp_path, {"a.table": content, "graph.yaml": spec}))
    assert edges_of(graph)[:2] == [("a_shop", 1, 7), ("a_shop", 3, 9)] and len(graph.nodes) == 5


@pytest.mark.parametrize(("edges", "splits"), [("", {1, 2, 3}), ("edges: {e: {file: e.csv}}", {0})])
def test_links_are_split_only_if_there_are_no_other_edges(tmp_path, edges, splits):
    files = {
        "a.csv": table("id,up", range(60), [n // 2 for n in range(60)]),
        "e.csv": "src,dst\n1,2\n",
        "graph.yaml": "nodes: {a: {file: a.csv, links: {up: a}}}\n" + edges,
    }
    graph = read_back(cut_files(tmp_path, files, edge_split="0.4,0.3,0.3"))
    assert {edge.split for edge in graph.edges if edge.type == "a_up"} == splits


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nodes: {a: {file: a.csv}}", "the graph has no edges"),
        ("nodes: {a: {file: a.csv, links: {up: b}}}", "nodes.a.links.up is 'b', but the node types are a"),
        ("nodes: {a: {file: a.csv, links: {down: a}}}", "has no column 'down'"),
        ("nodes: {a: {links: {up: a}}}", "no table that holds them"),
        ("nodes: {a: {file: a.csv, links: {up: a}}}\nedges: {a_up: {file: a.csv}}", "has the name of a link's edges"),
        ("nodes: {a: {file: a.csv, links: {up: a}, graph: g}}", "a.csv, line 3: the edge joins two graphs"),
    ],
)
def test_mistakes_are_named(tmp_path, spec, message):
    with pytest.raises(gs.InputError, match=message):
        cut_files(tmp_path, {"a.csv": "id,up,g\n1,,x\n2,1,y\n", "graph.yaml": spec})
