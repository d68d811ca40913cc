"""Each mistake gets one message that names its place, and nothing is overwritten or left behind."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import graphshard as gs
from graphshard.common import machine
from graphshard.partition import work
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.synthetic import write_graph
from tests.support import cli, cut, cut_files, running

EDGES, NODES = "src,dst\na,b\nb,c\n", "id,label,split\na,x,train\nb,y,val\nc,x,\n"
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9)) + "edges: *a9"
NAN_LABELS = np.array([[np.nan], [1], [np.nan]])


def spec(edges="", nodes=""):
    return f"nodes: {{n: {{file: nodes.csv, {nodes}}}}}\nedges: {{e: {{file: edges.csv, {edges}}}}}\n"


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"edges.csv": EDGES + "\nc,zz\n"}, {}, r"edges.csv, line 5: dst 'zz' is not a node in .*nodes.csv"),
        ({"edges.csv": EDGES + "c,\n"}, {}, r"edges.csv, line 4: the ID in column 'dst' is empty"),
        ({"edges.csv": EDGES + "c\n"}, {}, r"edges.csv, line 4 has 1 cell"),
        ({"edges.csv": EDGES + 'c,"a\nb,a\n'}, {}, r"edges.csv, line 4.*quote"),
        ({"edges.csv": "u,v\na,b\n"}, {}, r"no header that names 'src' and 'dst'"),
        ({"edges.csv": ""}, {}, r"edges.csv is empty"),
        ({"edges.csv": b"\x1f\x8b\x08\x00broken"}, {}, r"Cannot read .*edges.csv"),
        ({"edges.csv": b"PAR1 cut short"}, {}, r"Cannot read .*edges.csv"),
        ({"edges.csv": b"PK\x03\x04...."}, {}, r"zip archive or an Excel workbook"),
        ({"edges.csv": "src,dst\n" + "a" * (21 << 20)}, {}, r"line 2 is over 16 MiB"),
        ({"nodes.csv": NODES + "a,x,\n"}, {}, r"nodes.csv, line 5: ID 'a' is already at .*line 2"),
        ({"nodes.csv": NODES + ",x,\n"}, {}, r"nodes.csv, line 5: the ID in column 'id' is empty"),
        ({"nodes.csv": NODES + "d,,train\n"}, {}, r"line 5: node 'd' is in the train split, but its label is empty"),
        ({"nodes.csv": NODES + "d,x,dev\n"}, {}, r"line 5: 'dev' is not a split"),
        ({"nodes.csv": NODES + 'd,x,"\ne,x,\n'}, {}, r"line 5"),
        ({"y.npy": NAN_LABELS}, {}, r"node 'a' is in the train split, but its label is empty or NaN"),
        ({"x.npy": np.ones((4, 2))}, {}, r"x.npy has 4 rows, but there are 3 nodes"),
        ({"x.npy": np.array([[1, 2], [3, np.nan], [5, 6]])}, {}, r"x.npy has nan at row 1, column 1"),
        ({"x.npy": np.full((3, 1), 1e6)}, {"feature_dtype": "float16"}, r"too large for float16"),
        ({"x.npy": np.array([{}, {}, {}])}, {}, r"x.npy is truncated or is not an array of numbers"),
        ({}, {"parts": 4}, r"--parts is 4, but the graph has only 3 nodes"),
        ({}, {"parts": 5000}, r"parts: .*4096"),
        ({}, {"split": "0.5,0.5,0.5"}, r"split: give three shares"),
        ({}, {"split": "0.6,0.2,0.2"}, r"has a split already"),
        ({}, {"memory": "100M"}, r"needs --memory \d+M or more"),
        ({"graph.yaml": spec("revers: true")}, {}, r"edges.e.revers: no such setting; did you mean `reverse`"),
        ({"graph.yaml": spec("graph: y")}, {}, r"edges.e.graph: no such setting. Here there are .*weight"),
        ({"graph.yaml": "edges: " + "[" * 5000 + "]" * 5000}, {}, r"graph.yaml, line 1: the YAML is nested over 32"),
        ({"graph.yaml": ALIASES}, {}, r"graph.yaml, line \d: .*aliases expand to over 1,000,000"),
        ({"graph.yaml": spec("from: m")}, {}, r"edges.e.from is 'm', but the node types are n"),
        ({"graph.yaml": spec(nodes="features: [label]")}, {}, r"line 2: column 'label' has 'x', which is not a finite"),
        ({"graph.yaml": spec(nodes="label: venue")}, {}, r"nodes.csv has no column 'venue'; it has 'id', 'label'"),
        ({"graph.yaml": spec() + "edges: {}"}, {}, r"'edges' is given twice"),
        ({"graph.yaml": "edges: [unclosed"}, {}, r"graph.yaml is not valid YAML"),
        ({"graph.yaml": "#" * (2 << 20)}, {}, r"over 1 MiB"),
        ({"graph.yaml": "edges: {e: {file: missing/*.csv}}"}, {}, r"No file matches .*missing"),
        (
            {"graph.yaml": spec("weight: w"), "edges.csv": "src,dst,w\na,b,-1\n"},
            {},
            r"line 2: the weight .* zero or more",
        ),
        ({"graph.yaml": spec(nodes="graph: label")}, {}, r"edges.csv, line 2: the edge joins two graphs"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_mistake_is_named(tmp_path, files, options, message):
    with pytest.raises(gs.InputError, match=message):
        cut_files(tmp_path, {"edges.csv": EDGES, "nodes.csv": NODES, **files}, **options)
    assert not list(tmp_path.glob("*/*parts*"))


def test_the_command_exits_with_2_and_one_line(tmp_path):
    (tmp_path / "e.csv").write_text("src,dst\n1,\n")
    done = cli("partition --edges e.csv --parts 1 --out parts", status=2, cwd=tmp_path)
    assert done.stderr == "graphshard: e.csv, line 2: the ID in column 'dst' is empty. Fill it or drop the row.\n"


def test_force_replaces_only_parts(plain, tmp_path):
    out, source = tmp_path / "out", plain.folder / "graph.yaml"
    cut(source, out, 1)
    with pytest.raises(gs.InputError, match="already exists"):
        cut(source, out, 2)
    with pytest.raises(gs.InputError, match="only 240 nodes"):
        cut(source, out, 300, force=True)
    assert len(read_manifest(out).parts) == 1
    assert len(read_manifest(cut(source, out, 2, force=True)).parts) == 2
    (out / "notes.txt").write_text("mine")
    for folder, message in ((out, "also holds notes.txt"), (tmp_path, "not a folder of parts")):
        with pytest.raises(gs.InputError, match=message):
            cut(source, folder, 2, force=True)
    assert (out / "notes.txt").read_text() == "mine"


def test_damaged_parts_are_named(plain, tmp_path):
    parts = shutil.copytree(plain.parts(2), tmp_path / "parts")
    assert "Every checksum matches" in cli("inspect", parts, "--verify").stdout
    features = parts / "part-0001" / "features-0.npy"
    features.write_bytes(features.read_bytes()[:-4] + b"\1\2\3\4")
    assert f"{features} does not match its checksum" in cli("inspect", parts, "--verify", status=2).stderr
    os.truncate(features, 200)
    with pytest.raises(gs.InputError, match=r"features-0\.npy has 200 bytes.*truncated"):
        gs.connect(parts)
    manifest = json.loads((parts / "manifest.json").read_text())
    (parts / "manifest.json").write_text(json.dumps({**manifest, "format_version": 99}))
    with pytest.raises(gs.InputError, match=r"format version 99.*Upgrade"):
        gs.connect(parts)


def test_a_small_disk_is_refused_up_front(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(work.shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(gs.InputError, match=r"needs about \d+\.\d KiB on the disk of .*1000 B free"):
        cut(plain.folder / "graph.yaml", tmp_path / "parts", 2)


def test_a_killed_run_leaves_no_output_and_the_next_clears_up(tmp_path):
    source, out = write_graph(tmp_path / "graph", 20_000, 4), tmp_path / "parts"
    with running("partition", source, "--parts 2 --out", out, "--scratch", tmp_path / "spill") as command:
        command.until(lambda: list(tmp_path.glob("spill/*/worker-0/*/edges-0")))
        command.process.kill()
        assert command.finish()[0] == -signal.SIGKILL
    assert not out.exists()
    cut(source, out, 2, method="random", scratch=tmp_path / "spill")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph", "parts", "spill"]
    assert not list((tmp_path / "spill").iterdir())


def test_limits_of_an_enclosing_cgroup_apply(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    for name, text in {"memory.max": "5000", "memory.stat": "anon 1000\nfile 3000", "cpu.max": "50000 100000"}.items():
        (tmp_path / "job" / name).write_text(text)
    (tmp_path / "job" / "step" / "memory.max").write_text("max")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    assert (machine.free_memory(), machine.usable_cores()) == (4000, 1)
