"""Nothing in a file is dropped, merged or reinterpreted without a word, whatever the order of its rows."""

import re
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.partition.tables import text
from graphshard.partition.tables.delimited import text_layout
from tests.graphs import write_table
from tests.support import cli, cut, cut_files, read_back, read_with_remarks, table

NO_EDGES = {"edges.csv": "src,dst\n"}


def pairs(stored):
    return [(edge.src, edge.dst) for edge in stored.edges]


@pytest.mark.parametrize(
    "files",
    [
        {"edges.csv": "src,dst\n1,2.0\n2,10.0\n4,1.0\n"},
        {"edges.csv": "1.0,2.0\n2.0,10.0\n4.0,1.0\n"},
        {"edges.csv": "src,dst\n1,2.0\n2,10.0\n4,1.0\n", "nodes.csv": "id\n1\n2\n4\n10\n"},
        {"edges.csv": "src,dst\n1,2\n2,10\n4,1\n", "nodes.csv": "id\n1.0\n2.0\n4.0\n10.0\n"},
    ],
)
def test_integer_ids_that_pandas_wrote_as_floats(tmp_path, files):
    stored, remarks = read_with_remarks(tmp_path, files)
    assert [node.id for node in stored.nodes] == [1, 2, 4, 10] and pairs(stored) == [(1, 2), (2, 10), (4, 1)]
    assert "written like 2.0 as integers" in remarks


@pytest.mark.parametrize("ids", [["2", "2.0"], ["2", "2.0", "v3"], ["1.0", "1.1", "1.10"]])
def test_ids_that_only_look_like_floats_stay_text(tmp_path, ids):
    stored, remarks = read_with_remarks(tmp_path, {"nodes.csv": table("id", ids), **NO_EDGES})
    assert [node.id for node in stored.nodes] == ids and ("kept as two nodes" in remarks) == ("2" in ids)


@pytest.mark.parametrize(
    ("names", "is_remarked"),
    [([f"nodes_{i}" for i in range(12)], True), (["nodes_0f", "nodes_12b", "nodes_9c"], False)],
)
def test_files_are_read_in_the_order_of_their_numbers(tmp_path, names, is_remarked):
    files = {f"{name}.csv": table("id", [i]) for i, name in enumerate(names)} | NO_EDGES
    files["x.npy"] = np.arange(len(names), dtype=np.float32)
    files["graph.yaml"] = "nodes: {n: {file: nodes_*.csv, features: x.npy}}\nedges: {e: {file: edges.csv}}"
    stored, remarks = read_with_remarks(tmp_path, files)
    assert all(node.x == [node.id] for node in stored.nodes) and ("order of their numbers" in remarks) == is_remarked


def test_skipped_and_repeated_files_are_named(tmp_path):
    files = {
        "a.csv": "src,dst\n1,2\n",
        "_b.csv": "src,dst\n2,3\n",
        "graph.yaml": "edges: {e: {file: ['*.csv', a.csv]}}",
    }
    remarks = read_with_remarks(tmp_path, files)[1]
    assert "skipped _b.csv" in remarks and "a.csv is listed more than once" in remarks


@pytest.mark.parametrize(
    ("content", "options", "expected", "remark"),
    [
        ("src dst\n#ml ann\nann bob\n", {}, [("#ml", "ann"), ("ann", "bob")], "kept 1 row(s) that start with #"),
        ("src dst\n#ml ann\n", {}, [("#ml", "ann")], "kept 1 row(s)"),
        ('src,dst\n"# z",a\na,b\n', {}, [("# z", "a"), ("a", "b")], ""),
        ("src,dst\na,b\n# checked\n#ragged\n", {}, [("a", "b")], "skipped 2 comment line(s), from line 3"),
        ("src,dst\na,b\n# 1 Nails,c\n% 9,d\n", {}, [("a", "b"), ("# 1 Nails", "c"), ("% 9", "d")], "kept 2 row(s)"),
        ("src,dst\n1,2\n#N/A,3\n", {}, [("1", "2"), ("#N/A", "3")], ""),
        ('src,dst\n#a,b\n"#c",d\n', {"comment": "#"}, [("#c", "d")], "skipped 1 comment"),
        ("src,dst\n1,2\n\ufeffsrc,dst\n", {}, [(1, 2)], "1 repeat(s) of the header"),
        ("src,dst\n# z,a\n", {"comment": "none"}, [("# z", "a")], ""),
        ("src dst\n#ml ann\nann bob\n", {"comment": "#"}, [("ann", "bob")], "skipped 1 comment"),
        ("! title\nsrc,dst\n!a,b\n# c,d\n", {"comment": "!"}, [("# c", "d")], "skipped 1 comment"),
        ("#From To\n1 2\n#3 4\n", {}, [(1, 2)], "skipped 1 comment"),
        ("My graph\nsrc,dst\na,b\nsrc,dst\n", {}, [("a", "b")], "1 line(s) above the header"),
        ("src,dst\na,b\nsrc,dst\n", {}, [("a", "b")], "1 repeat(s) of the header, from line 3"),
        ("src:dst\na,1:b\n", {"delimiter": ":"}, [("a,1", "b")], ""),
        ("src\tdst\na b\tc\n", {"delimiter": "tab"}, [("a b", "c")], ""),
        ("node_1,node_2\n1,2\n", {}, [(1, 2)], ""),
        ("id1,id2\n1,2\n", {}, [(1, 2)], ""),
        ("id1,source,target\n9,1,2\n", {}, [(1, 2)], "id1"),
    ],
)
def test_rows_and_comments(tmp_path, content, options, expected, remark):
    stored, remarks = read_with_remarks(tmp_path, {"edges.csv": content}, **options)
    assert pairs(stored) == expected and remark in remarks and bool(remark) == bool(remarks)


@pytest.mark.parametrize(
    "content",
    [
        "src,dst\n1,2\n# 3,4\n",  # among integers
        "src,dst\n# note\n# a,b\nc,d\n",  # beside a real comment
        "src dst\na b\n# c\n",
    ],
)
def test_a_line_that_may_be_a_row_or_a_comment_needs_a_decision(tmp_path, content):
    with pytest.raises(gs.InputError, match=r"line 3 starts as a comment does.*--comment none.*--comment '#'"):
        cut_files(tmp_path, {"edges.csv": content})
    assert len(read_back(cut_files(tmp_path, {"edges.csv": content}, comment="#")).edges) == 1


def test_a_ragged_row_with_a_marked_id_is_no_comment(tmp_path):
    with pytest.raises(gs.InputError, match=r"line 3 has 3 cell\(s\), not 2"):
        cut_files(tmp_path, {"edges.csv": "src,dst\na,b\n#ml,c,d\n"})


@pytest.mark.parametrize("separator", " ,")
def test_a_marked_row_may_come_first_in_a_file_with_no_header(tmp_path, separator):
    files = {
        "e.txt": "#ml ann\nann bob\n".replace(" ", separator),
        "graph.yaml": "edges: {e: {file: e.txt, columns: [src, dst]}}",
    }
    assert pairs(read_back(cut_files(tmp_path, files))) == [("#ml", "ann"), ("ann", "bob")]


@pytest.mark.parametrize(("encoding", "ids"), [("shift_jis", ["東京", "大阪"]), ("cp1251", ["Иван", "Мария"])])
def test_an_encoding_can_be_given_and_a_guess_is_shown(tmp_path, encoding, ids):
    files = {"edges.csv": f"src,dst\n{ids[0]},{ids[1]}\n".encode(encoding)}
    spec = {"graph.yaml": f"edges: {{e: {{file: edges.csv, encoding: {encoding}}}}}"}
    for stored, remarks in (
        read_with_remarks(tmp_path, files, encoding=encoding),
        read_with_remarks(tmp_path, files | spec),
    ):
        assert pairs(stored) == [tuple(ids)] and not remarks
    try:
        said = read_with_remarks(tmp_path, files)[1]
    except gs.InputError as error:  # some bytes mean nothing in Windows-1252
        said = str(error)
    assert re.search(r"(is not UTF-8. It was read as Windows-1252, so line 2|line 2 is not Windows).*--encoding", said)


@pytest.mark.parametrize("start", [-1, 0, 200])
def test_utf8_stays_utf8_wherever_its_first_accent_lies(tmp_path, start):
    """`start` is that letter's place, counted from the end of a block and of the encoding's sample."""
    rows = b"src,dst\n" + (b"a" * 99_997 + b",b\n") * (text.BLOCK_BYTES // 100_000)
    content = rows + b"c" * (text.BLOCK_BYTES + start - len(rows) - 4) + ",José\nZoë,b\n".encode()
    assert content.index("é".encode()) == text.ENCODING_SAMPLE_BYTES + start
    stored, remarks = read_with_remarks(tmp_path, {"edges.csv": content})
    assert [node.id for node in stored.nodes[:2]] == ["José", "Zoë"] and not remarks


def test_another_encoding_that_shows_only_after_the_sample_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "ENCODING_SAMPLE_BYTES", 64)
    files = {"edges.csv": ("src,dst\n" + "a,b\n" * 100 + "b,Zoë\n").encode("cp1252")}
    with pytest.raises(gs.InputError, match=r"line 102 is not utf-8 text.*--encoding"):
        cut_files(tmp_path, files)
    assert read_back(cut_files(tmp_path, files, encoding="cp1252")).nodes[0].id == "Zoë"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "klingon"}, "'klingon' is not an encoding"),
        ({"encoding": "euc_kr"}, "line 2 is not euc_kr text"),
        ({"delimiter": "::"}, "give one ASCII character"),
        ({"comment": "//"}, "give the character that starts a comment"),
        ({"comment": "none"}, "line 3 has 1 cell"),
    ],
)
def test_a_wrong_text_option_is_named(tmp_path, options, message):
    with pytest.raises(gs.InputError, match=message):
        cut_files(tmp_path, {"edges.csv": "src,dst\n€,b\n# note\n"}, **options)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1;1.200;1.234,5\n2;950;0,5\n", [[1200, 1234.5], [950, 0.5]]),
        ("1;1.200;2.5\n2;3.125;1\n", [[1.2, 2.5], [3.125, 1]]),
    ],
)
def test_points_are_read_as_the_whole_file_shows(tmp_path, rows, expected):
    stored, remarks = read_with_remarks(tmp_path, {"nodes.csv": "id;a;b\n" + rows, **NO_EDGES}, features="a,b")
    assert np.allclose([node.x for node in stored.nodes], expected)
    assert ("column 'a' with decimal commas, so 1.200 is 1200" in remarks) == ("," in rows)


def test_whole_numbers_that_float32_rounds_are_pointed_out(tmp_path):
    remarks = read_with_remarks(tmp_path, {"nodes.csv": "id,t\n1,1700000001\n", **NO_EDGES}, features="t")[1]
    assert "column 't' has whole numbers that float32 rounds, such as 1700000001" in remarks


def labelled(folder, labels, **options):
    given = {"y.npy": labels, "nodes.csv": table("id", range(len(labels)))}
    files = given if isinstance(labels, np.ndarray) else {"nodes.csv": table("id,label", range(len(labels)), labels)}
    stored, remarks = read_with_remarks(folder, files | NO_EDGES, **options)
    return stored.manifest.node_types[0].labels.names, stored.nodes, remarks


def test_minus_one_in_a_given_split_is_a_class(tmp_path):
    stored, remarks = read_with_remarks(
        tmp_path, {"nodes.csv": "id,label,split\n1,-1,train\n2,0,val\n3,1,\n", **NO_EDGES}
    )
    assert [node.label for node in stored.nodes] == [-1, 0, 1] and "kept -1 as a class" in remarks


@pytest.mark.parametrize("gap", [np.nan, -1])
def test_a_missing_cell_keeps_its_row(tmp_path, gap):
    _, nodes, remarks = labelled(tmp_path, np.array([[1, gap, 0], [gap] * 3, [0, 1, 1]], float), split="1,0,0")
    assert [(node.label, node.split) for node in nodes] == [([1, 255, 0], 1), ([0, 0, 0], 0), ([0, 1, 1], 1)]
    assert "1 cell(s) of labelled rows are missing" in remarks


def test_rows_of_marks_in_a_table_are_not_taken_as_names(tmp_path):
    names, nodes, _ = labelled(tmp_path, ["0|1|0", "1||1"])
    assert (names, [node.label for node in nodes]) == ([0, 1, 2], [[0, 1, 0], [1, 255, 1]])
    write_table(tmp_path / "n.parquet", id=[1, 2], label=[[0.5, 2.0], [1.5, 3.0]])
    stored = read_back(cut_files(tmp_path, NO_EDGES, nodes=str(tmp_path / "n.parquet")))
    assert [node.label for node in stored.nodes] == [[0.5, 2], [1.5, 3]]
    assert labelled(tmp_path, ["0|1", "1|2"])[1][0].label == [1, 1, 0]


def test_labels_that_look_like_a_mistake_are_pointed_out(tmp_path):
    assert "nearly every node is its own class: 9 classes for 10" in labelled(tmp_path, [*"abcdefghi", "a"])[2]
    assert not labelled(tmp_path, list("abcde" * 4))[2]
    files = {"nodes.csv": "id;label\n1;0,5\n2;NA\n", **NO_EDGES}
    assert read_back(cut_files(tmp_path, files)).nodes[0].label == [0.5]


@pytest.mark.parametrize("source", ["tags", "sparse"])
def test_wide_labels_are_never_whole_in_memory(tmp_path, source):
    nodes, tags = 20_000, 8_000
    (tmp_path / "e.csv").write_text("src,dst\n0,1\n")
    (tmp_path / "n.csv").write_text(table("id,label", range(nodes), [f"{i % tags}|0" for i in range(nodes)]))
    marks = scipy.sparse.csr_array((np.ones(nodes, np.uint8), (np.arange(nodes), np.arange(nodes) % tags)))
    scipy.sparse.save_npz(tmp_path / "y.npz", marks)
    files = {"edges": "e.csv", "nodes": "n.csv"} | ({"labels": "y.npz"} if source == "sparse" else {})
    tracemalloc.start()
    try:
        parts = cut(None, tmp_path / "parts", **{flag: str(tmp_path / name) for flag, name in files.items()})
        assert tracemalloc.get_traced_memory()[1] < nodes * tags * 0.6
    finally:
        tracemalloc.stop()
    stored = np.load(parts / "part-0000/labels-0.npy", mmap_mode="r")
    assert stored.shape == (nodes, tags) and stored[np.arange(nodes), np.arange(nodes) % tags].all()
    assert stored.sum() == (nodes if source == "sparse" else 2 * nodes - 3)


def test_a_column_that_another_entry_stores_is_not_called_unstored(tmp_path):
    spec = "edges: {a: {file: e.csv, dst: friend}, b: {file: e.csv, dst: boss}}"
    remarks = read_with_remarks(tmp_path, {"e.csv": "src,friend,boss,note\n1,2,3,x\n", "graph.yaml": spec})[1]
    assert re.findall(r"Not stored from .*e\.csv: ([^.]*)", remarks) == ["note"]


def test_a_flag_switches_off_what_graph_yaml_sets(tmp_path):
    (tmp_path / "e.csv").write_text("src,dst\n1,2\n")
    (tmp_path / "graph.yaml").write_text("edges: {e: {file: e.csv, undirected: true}}")
    cli("partition graph.yaml --no-undirected --parts 1 --out off", cwd=tmp_path)
    assert len(read_back(tmp_path / "off").edges) == 1
    assert len(read_back(cut(tmp_path / "graph.yaml", tmp_path / "also-off", undirected=False)).edges) == 1


# Each pool maps a cell as it is written to what it means. Cells of one pool never make a file ambiguous.
ID_POOLS = [
    {"1": 1, "2.0": 2, "3": 3, "10.0": 10, "-4": -4},
    {"a": "a", "#ml": "#ml", "# z": "# z", '"# y"': "# y", " c ": "c", "x7": "x7", "é": "é", "%d": "%d", ' "q"': "q"},
]
NUMBER_POOLS = [{"950": 950, "2.5": 2.5, "-3": -3}, {"950": 950, "0,5": 0.5, "1.234,5": 1234.5}]
AMBIGUOUS_NUMBERS = ["1.200", "1.234", "1,234"]


@pytest.fixture
def tiny_chunks(monkeypatch):
    """So that a few rows span several chunks, and lie beyond the sample that finds the header."""
    monkeypatch.setattr(text, "BLOCK_BYTES", 8)
    monkeypatch.setattr(text_layout, "SAMPLE_LINES", 2)


@settings(max_examples=30)
@given(data=st.data(), encoding=st.sampled_from(["utf-8", "cp1252"]))
def test_shuffling_the_rows_changes_no_id_label_or_feature(tmp_path, tiny_chunks, data, encoding):
    def read(rows):
        content = "\n".join(["id;label;x", *map(";".join, rows), ""]).encode(encoding)
        stored = read_back(cut_files(tmp_path, {"nodes.csv": content, **NO_EDGES}, features="x"))
        return {node.id: (node.label, *node.x) for node in stored.nodes}

    def read_or_refuse(rows):
        try:
            return read(rows)
        except gs.InputError as error:
            assert "could be decimal" in str(error)
            return None

    ids = data.draw(st.sampled_from(ID_POOLS))
    numbers = data.draw(st.sampled_from(NUMBER_POOLS))
    row = st.tuples(st.sampled_from(list(ids)), st.sampled_from(["cat", "dog"]), st.sampled_from(list(numbers)))
    rows = data.draw(st.lists(row, min_size=2, unique_by=lambda cells: cells[0]))
    assert read(rows) == {ids[name]: (label, numbers[x]) for name, label, x in rows}

    rows[0] = (*rows[0][:2], data.draw(st.sampled_from(AMBIGUOUS_NUMBERS)))
    assert read_or_refuse(rows) == read_or_refuse(data.draw(st.permutations(rows)))


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(*[st.sampled_from(["1", "2", "a", "#ml", "#", "%", "% x", "src", "dst"])] * 2)),
    separator=st.sampled_from(", \t"),
)
def test_every_row_is_stored_but_for_repeats_of_the_header(tmp_path, tiny_chunks, rows, separator):
    rows = [("y", "z"), *rows]
    options = {}
    if separator == " ":  # there, a cell has no spaces, and a bare mark needs a decision
        rows = [row for row in rows if "% x" not in row]
        options = {"comment": "none"} if any(row[0] in ("#", "%") for row in rows) else {}
    content = "".join(separator.join(row) + "\n" for row in [("src", "dst"), *rows])
    stored, remarks = read_with_remarks(tmp_path, {"edges.csv": content}, **options)
    assert pairs(stored) == [row for row in rows if row != ("src", "dst")]
    assert sum(map(int, re.findall(r"skipped (\d+)", remarks))) == rows.count(("src", "dst"))
