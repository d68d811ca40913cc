"""`partition` on local hosts, and parts that are not in the launcher's folder."""

import shutil
import threading
import warnings

import pyarrow.parquet as pq
import pytest

import graphshard as gs
from graphshard.errors import STOPPED_EXIT_CODE
from graphshard.launcher.backends.choice import find_hosts, host_of
from graphshard.launcher.backends.config import Reach
from graphshard.launcher.protocol.failures import Failure
from graphshard.launcher.report.cut_progress import CutProgress
from graphshard.partition.store.holders import Holder, Holders
from graphshard.partition.store.manifest import read_manifest
from tests.support import cli, cut, flip_bit, table


def test_a_table_in_memory_is_cut_on_local_hosts_into_their_own_folder(plain, tmp_path):
    edges = pq.read_table(plain.folder / "edges.parquet")
    remarks = [[], []]
    alone = cut(edges, tmp_path / "alone", 3, remarks[0], undirected=True)
    out = cut(edges, tmp_path / "parts", 3, remarks[1], undirected=True, local_hosts=2, stage=tmp_path / "stage")
    assert read_manifest(out).fingerprint == read_manifest(alone).fingerprint
    assert remarks[0] == remarks[1] and remarks[0]
    assert sorted(path.name for path in out.iterdir()) == ["hosts.json", "manifest.json"]
    assert gs.inspect(out, verify=True) == gs.inspect(alone)
    with pytest.raises(gs.InputError, match=r"lacks part 0\. `partition` left that on local-0, in .*stage"):
        gs.connect(out)

    (file,) = tmp_path.glob("stage/*/part-0002/src.npy")
    flip_bit(file, 2000)
    with pytest.raises(gs.InputError, match=r"part-0002/src\.npy does not match its checksum"):
        gs.inspect(out, verify=True)
    shutil.rmtree(file.parent)
    with pytest.raises(gs.InputError, match="only on host local-1, which cut them and is not among these hosts"):
        gs.inspect(out, verify=True)


def test_bad_input_on_one_worker_gives_one_machines_message_once(tmp_path, monkeypatch):
    (tmp_path / "edges").mkdir()
    for name, weights in {"a.csv": [1, 2, 3], "b.csv": [1, "heavy", 3]}.items():
        (tmp_path / "edges" / name).write_text(table("src,dst,weight", [0, 1, 2], [1, 2, 0], weights))
    (tmp_path / "graph.yaml").write_text("edges: {e: {file: edges, weight: weight}}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gs.InputError, match=r"b\.csv") as alone:
        cut("graph.yaml", "parts", 2)
    done = cli("partition graph.yaml --parts 2 --out parts --local-hosts 2", status=2)
    assert done.stderr == f"graphshard: {alone.value}\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["edges", "graph.yaml"]


def test_a_graph_in_memory_stays_here_inside_an_allocation(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[0-1]")
    monkeypatch.setenv("PATH", str(tmp_path))
    with warnings.catch_warnings(action="ignore"):
        edges = pq.read_table(plain.folder / "edges.parquet")
        assert gs.partition_graph(edges, parts=2, out=tmp_path / "parts")["edges"] == len(edges)
    with pytest.raises(gs.InputError, match="The allocation has 2 nodes, and srun is not on PATH"):
        gs.partition_graph(plain.folder / "graph.yaml", parts=2, out=tmp_path / "other")


def test_hosts_come_in_the_order_in_which_they_cut(tmp_path):
    (tmp_path / "hosts").write_text("b\nme@a:22\n")
    config = Reach(hosts=tmp_path / "hosts", ssh="true")
    holders = Holders(folder=tmp_path, hosts=[Holder(name="a:22"), Holder(name="b")])
    assert [host.login for host in find_hosts(config, holders)] == ["me@a:22", "b"]
    assert host_of(Holder(name="c", login="you@c"), [], config).command[-5:-1] == ["-l", "you", "--", "c"]
    with pytest.raises(gs.InputError, match=r"hosts\.json: '-oProxyCommand=x' is not a host"):
        host_of(Holder(name="c", login="-oProxyCommand=x"), [], config)


def test_a_log_shows_the_stage_and_its_time_left_until_a_stop_is_requested(capsys):
    stop = threading.Event()
    with CutProgress(has_bars=False, stop_requested=stop) as progress:
        progress.estimate(3 << 30, 5 << 30, 1 << 29)
        progress.stage("Reading edges", 400)
        progress.advance(100)
        task = progress._bars.tasks[-1]
        task.stop_time = task.start_time + 70
        assert progress.line() == "Reading edges: 25% after 0:01:10, about 0:03:30 left"
        stop.set()
        with pytest.raises(Failure) as stopped:
            progress.advance(1)
    assert stopped.value.exit_code == STOPPED_EXIT_CODE
    assert (
        "at least 3.0 GiB of memory, and about 5.0 GiB of disk for its parts and 512.0 MiB" in capsys.readouterr().out
    )
