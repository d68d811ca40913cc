"""Encoded columns equal what scikit-learn and the standard library make of them, in any row order."""

import datetime as dt
import math
import re
import statistics
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphshard as gs
from graphshard.partition.encode import statistics as streamed
from graphshard.partition.encode import table_encoding
from graphshard.partition.encode.words import hashed_words
from graphshard.partition.tables import text as text_files
from tests.support import cli, cut, cut_files, predict_here, read_back, read_with_remarks, table, train_here

ROWS = 300
RANDOM = np.random.default_rng(0)
COLUMNS = {
    "age": [str(n) if n % 7 else ["", "\\N", "NULL", "NA"][n % 4] for n in RANDOM.integers(90, size=ROWS)],
    "member": RANDOM.choice(["yes", "No", "TRUE", "false"], ROWS),
    "city": RANDOM.choice(["Oslo", "oslo", "Lima", "Pune", ""], ROWS),
    "genres": ["|".join(RANDOM.choice(list("abcd"), n, replace=False)) for n in RANDOM.integers(4, size=ROWS)],
    "note": [" ".join(f"w{w}" for w in RANDOM.integers(500, size=4)) for _ in range(ROWS)],
    "born": [dt.date(1990, 1, 1) + dt.timedelta(int(days)) for days in RANDOM.integers(9000, size=ROWS)],
}
KINDS = {"age": "number", "member": "boolean", "city": "category", "genres": "tags", "note": "text", "born": "date"}


def people(columns=COLUMNS, order=slice(None), encode="auto", more="", label=None):
    count = len(next(iter(columns.values())))
    label = np.resize(list("pqqpp") * 3 + ["q"] * 2 if label is None else label, count)
    cells = [np.arange(count), label, ["train"] * count, *columns.values()]
    return {
        "nodes.csv": table(",".join(["id,label,split", *columns]), *(np.array(c, object)[order] for c in cells)),
        "edges.csv": "src,dst\n0,1\n1,0\n",
        "graph.yaml": f"nodes: {{n: {{file: nodes.csv, encode: {encode}, {more}}}}}\nedges: {{e: {{file: edges.csv}}}}",
    }


def by_column(graph):
    features, rows = graph.manifest.node_types[0].features, np.array([n.x for n in sorted(graph.nodes, key=id_of)])
    pieces = np.split(rows, np.cumsum([width for _, width in features.columns])[:-1], axis=1)
    return {name: piece for (name, _), piece in zip(features.columns, pieces, strict=True)}


def id_of(node):
    return node.id


def kinds(graph):
    features = graph.manifest.node_types[0].features
    return {encoder.column: encoder.kind for encoder in features.encoders} if features else {}


def words_by_hand(text, buckets=64):
    row = np.zeros(buckets)
    for word in re.findall(r"[^\W_]+", text.lower()):
        z = 0xCBF29CE484222325
        for byte in word.encode():
            z = (z ^ byte) * 0x100000001B3 % 2**64
        z = ((z >> 1) + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        z = (z ^ z >> 31) >> 1
        row[(z >> 1) % buckets] += 1 if z & 1 else -1
    return row / (np.linalg.norm(row) or 1)


@pytest.mark.parametrize("encode", ["auto", KINDS], ids=["auto", "named"])
def test_each_kind_equals_its_reference(tmp_path, encode):
    from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

    graph = read_back(cut_files(tmp_path, people(encode=encode), 2))
    found = by_column(graph)
    assert list(found) == [f"{name}:{kind}" for name, kind in KINDS.items()]

    age = np.array([[float(cell) if cell.isdigit() else np.nan] for cell in COLUMNS["age"]])
    seconds = np.array([[(day - dt.date(1970, 1, 1)).days * 86400.0] for day in COLUMNS["born"]])
    cycles = [f(2 * np.pi * seconds / 86400 / days) for days in (365.2425, 7) for f in (np.sin, np.cos)]
    expected = [
        np.hstack([np.nan_to_num(StandardScaler().fit_transform(age)), np.isnan(age)]),
        np.isin(COLUMNS["member"], ["yes", "TRUE"])[:, None],
        np.char.lower(COLUMNS["city"])[:, None] == np.array(["lima", "oslo", "pune", "other"]),
        MultiLabelBinarizer(classes=list("abcdz")).fit_transform([c.replace("|", "") for c in COLUMNS["genres"]]),
        np.array([words_by_hand(note) for note in COLUMNS["note"]]),
        np.hstack([StandardScaler().fit_transform(seconds), *cycles]),
    ]
    for (name, rows), reference in zip(found.items(), expected, strict=True):
        np.testing.assert_allclose(rows, reference, atol=1e-5, err_msg=name)


def test_row_order_chunks_and_the_cut_change_no_bit(tmp_path, monkeypatch):
    columns = {**COLUMNS, "x": RANDOM.lognormal(0, 5, ROWS), "shop": [f"s{n}" for n in RANDOM.zipf(1.3, ROWS)]}
    first = read_back(cut_files(tmp_path, people(columns)))
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(table_encoding, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(table_encoding, "_ENOUGH_ROWS", 70)
    second = read_back(cut_files(tmp_path, people(columns, RANDOM.permutation(ROWS)), 3))
    assert first.manifest.node_types[0].features == second.manifest.node_types[0].features
    assert {node.id: node.x for node in first.nodes} == {node.id: node.x for node in second.nodes}


def test_parquet_types_give_what_text_gives(tmp_path):
    files = people()
    typed = {
        "id": np.arange(ROWS),
        "age": [float(cell) if cell.isdigit() else math.nan for cell in COLUMNS["age"]],
        "member": np.isin(COLUMNS["member"], ["yes", "TRUE"]),
        "city": pa.array([cell or None for cell in COLUMNS["city"].tolist()]).dictionary_encode(),
        "genres": [cell.split("|") if cell else None for cell in COLUMNS["genres"]],
        "note": COLUMNS["note"],
        "born": COLUMNS["born"],
        "vector": [[0.5, 1.5]] * ROWS,
    }
    pq.write_table(pa.table(typed), sink := pa.BufferOutputStream())
    graph, remarks = read_with_remarks(tmp_path, {**files, "nodes.csv": sink.getvalue().to_pybytes()})
    assert [node.x for node in graph.nodes] == [node.x for node in read_back(cut_files(tmp_path, files)).nodes]
    assert "vector (holds list<" in remarks


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=40), st.integers(0, 40), st.sampled_from([0, 1e9]))
def test_moments_are_exact(values, at, offset):
    values, moments = np.array(values) + offset, streamed.Moments()
    moments.add(values[at:])
    moments.add(values[:at])
    assert moments.mean == statistics.mean(values.tolist())
    assert moments.spread == pytest.approx(statistics.pstdev(values.tolist()), rel=1e-14, abs=1e-150)


@pytest.mark.parametrize("exponent", [1.05, 1.3, 3])
def test_the_commonest_values_are_exact_in_bounded_memory(exponent, monkeypatch):
    monkeypatch.setattr(streamed, "_COUNTERS", 4096)
    monkeypatch.setattr(streamed, "_RAREST_SHARE", 4000)
    values, common = np.random.default_rng(1).zipf(exponent, 60_000).astype(str), streamed.CommonValues()

    def add_all():
        for piece in np.array_split(values, 9):
            distinct, counts = np.unique(piece, return_counts=True)
            common.add(pa.array(distinct, pa.large_string()), counts)
            assert len(common.values) <= streamed._COUNTERS

    add_all()
    is_rough = common.start_recount()
    assert is_rough == (exponent < 3)
    if is_rough:
        add_all()
    ranked = sorted(Counter(values.tolist()).items(), key=lambda pair: (-pair[1], pair[0]))
    assert common.commonest(32) == {value: count for value, count in ranked[:32] if count >= 60}
    assert list(common.repeated().items()) == [(value, count) for value, count in ranked if count >= 15]


def test_words_ignore_case_accents_and_punctuation():
    cells = ["Amélie — (2001)", "ame\u0301lie,2001", "ПРИВЕТ мир", "北京市", None, "..."]
    expected = ["amelie 2001", "amelie 2001", "привет мир", "北 京 市", "", ""]
    found = hashed_words(pa.array(["x", *cells], pa.large_string())[1:], 64)
    np.testing.assert_allclose(found, [words_by_hand(text) for text in expected], atol=1e-6)


def test_what_auto_makes_of_odd_columns(tmp_path):
    rows = np.arange(100)
    columns = {
        "zip": [f"0{n % 5}139" for n in rows],
        "statusId": rows % 3,
        "price": [*rows[:-1], "#DIV/0!"],
        "token": [f"x{n}" for n in rows],
        "place": [n % 5 or "retired" for n in rows],
        "same": ["a"] * 100,
        "nothing": [""] * 100,
        "many": [f"v{n % 40}" for n in rows],
    }
    graph, remarks = read_with_remarks(tmp_path, people(columns))
    assert kinds(graph) == {"zip": "category", "statusId": "category", "price": "number"} | dict.fromkeys(
        ["place", "many"], "category"
    )
    assert by_column(graph)["price:number"][-1].tolist() == [0, 1, 0]
    assert by_column(graph)["many:category"].sum(axis=0)[32:].tolist() == [16, 2 * sum(range(9))]
    assert "token (hardly repeats), same (all the same), nothing (empty)" in remarks


def test_auto_takes_no_column_that_has_a_role(tmp_path):
    files = {
        "n.csv": "Key,Y,Fold,Boss,raw,free\n1,a,train,2,5,1\n2,b,train,1,6,3\n",
        "e.csv": "Source,Target,rel,w,split,label,free\n1,2,p,1,train,0,4\n2,1,q,2,train,1,8\n",
        "graph.yaml": "nodes: {n: {file: n.csv, id: key, label: y, split: fold, links: {boss: n}, features: [raw]}}\n"
        "edges: {e: {file: e.csv, relation: rel, weight: w}}",
    }
    graph = read_back(cut_files(tmp_path, files, encode="auto"))
    assert graph.manifest.node_types[0].features.columns == [("raw", 1), ("free:number", 1)]
    assert [node.x for node in graph.nodes] == [[5, -1], [6, 1]]
    assert [edge.x for edge in graph.edges[:2]] == [[-1], [1]]


def test_a_matrix_may_stand_beside_encoded_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(table_encoding, "CHUNK_BYTES", 1000)
    x = RANDOM.normal(size=(ROWS, 3)).astype(np.float32)
    files = {**people(encode="{city: auto}", more="features: x.npy"), "x.npy": x}
    found = by_column(read_back(cut_files(tmp_path, files, 2)))
    assert list(found) == ["features", "city:category"] and np.array_equal(found["features"], x)


def test_the_command_prints_what_each_column_became(tmp_path):
    for name, text in people().items():
        (tmp_path / name).write_text(text)
    printed = cli("partition --edges edges.csv --nodes nodes.csv --encode auto --parts 1 --out p", cwd=tmp_path).stdout
    assert all(f"    {name} -> {kind}" in printed for name, kind in KINDS.items())
    assert "city -> category (lima, oslo, pune): 4 feature(s)" in printed


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        ("{city: number}", r"nodes.csv, line \d+: column 'city' has '\w+', which is not a number"),
        ("{city: boolean}", "which is not a boolean"),
        ("{age: date}", "which is not a date. Write it like 2024-01-31"),
        ("{town: category}", "has no column 'town'"),
        ("{city: words}", "nodes.n.encode: the kind of 'city' is 'words', and must be one of number"),
        ("[city]", "give `auto`, or a kind for each column"),
        ("{Label: category}", "'Label' is the label of n"),
    ],
)
def test_mistakes_are_named(tmp_path, encode, message):
    with pytest.raises(gs.InputError, match=message):
        cut_files(tmp_path, people(encode=encode))


def test_like_gives_the_same_features_for_the_same_cells(tmp_path):
    old = cut_files(tmp_path, people())
    later = {name: list(cells[:40]) for name, cells in reversed(COLUMNS.items())} | {"extra": range(40)}
    later["city"][0], later["born"][0] = "Quito", ""
    graph, remarks = read_with_remarks(tmp_path, people(later, encode="null", label=["q", "new"]), like=old)
    found, before = by_column(graph), by_column(read_back(old))
    assert list(found) == list(before) and all(np.array_equal(found[name][1:], before[name][1:40]) for name in found)
    assert found["city:category"][0].tolist() == [0, 0, 0, 1] and not found["born:date"][0].any()
    assert graph.manifest.node_types[0].labels.names == ["p", "q", "new"]
    assert [node.label for node in graph.nodes[:2]] == ["q", "new"]
    for expected in ("'city' are new or rare", "'born' lacks 1 value", "come after its own: 'new'", ": extra."):
        assert expected in remarks


@pytest.mark.parametrize(
    ("before", "after", "names", "labels"),
    [
        (["a|b", "c"], ["c", "b"], ["a", "b", "c"], [[0, 0, 1], [0, 1, 0]]),
        ([0, 1, 2], [2, 2], [0, 1, 2], [2, 2]),
        ([0.5, 1.5], [1, 2], [0], [[1], [2]]),
    ],
)
def test_like_keeps_the_kind_and_names_of_labels(tmp_path, before, after, names, labels):
    old = cut_files(tmp_path, people({"x": range(6)}, label=before))
    graph = read_back(cut_files(tmp_path, people({"x": range(2)}, label=after), like=old))
    assert graph.manifest.node_types[0].labels.names == names and [node.label for node in graph.nodes] == labels


def test_like_refuses_what_it_cannot_repeat(tmp_path):
    old = cut_files(tmp_path, people())
    renamed = people()
    renamed["graph.yaml"] = renamed["graph.yaml"].replace("{n:", "{person:")
    for files, message in [
        (people({"age": COLUMNS["age"]}), "encoded column 'member' of n, and .*nodes.csv has no such column"),
        (people(encode="{age: category}"), "a category, but in the --like graph it was a number"),
        (people({**COLUMNS, "age": COLUMNS["note"]}), "column 'age' has .*, which is not a number"),
        (renamed, "no node type 'person' to take encoders from; it has n"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            cut_files(tmp_path, files, like=old)
    with pytest.raises(gs.InputError, match=r"holds no manifest\.json"):
        cut(old.parent / "graph.yaml", tmp_path / "out", like=tmp_path)


def test_a_model_refuses_columns_that_were_encoded_differently(tmp_path):
    old, fewer = cut_files(tmp_path, people()), people(order=slice(0, 200))
    train_here(old, tmp_path / "run", hidden=4, fanout=[2], epochs=1)
    with pytest.raises(gs.InputError, match=r"'age' of n as a number, and this graph encoded it differently.*--like"):
        predict_here(cut_files(tmp_path, fewer), tmp_path / "run")
    before, after = (
        {row["id"]: row["score"] for row in predict_here(parts, tmp_path / "run") if row["id"] < 200}
        for parts in (old, cut_files(tmp_path, fewer, like=old))
    )
    assert len(after) == 200 and after == pytest.approx(before, abs=1e-6)
