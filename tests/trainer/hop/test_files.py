"""A stored hop is built once, with the same bits on any cluster, and a file that is stale or damaged is never read."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.part import Part
from graphshard.partition.store.verify import check_contents
from graphshard.server.rpc.peer import Endpoint
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.hop import build, compute
from graphshard.trainer.features.hop.files import HopFile
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.tasks.factory import make_task
from tests.hop_graphs import random_graph
from tests.support import cut, flip_bit, served


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return random_graph(tmp_path_factory.mktemp("hop"), 0, 1, 1)


@pytest.fixture
def parts(graph, tmp_path):
    return shutil.copytree(graph.parts(2), tmp_path / "parts", ignore=shutil.ignore_patterns("hops"))


def means(parts, **settings):
    """Every node's mean of its neighbours, in the order of the node table."""
    with gs.connect(parts, device="cpu", **settings) as job:
        (batch,) = gs.NodeLoader(job, "all", fanout=["all"], stored_hop="mean")
        return batch.neighbour_x[batch.index.argsort()].tolist()


def kept(folder):
    """Each file of a stored hop under `folder`, with its inode."""
    return {path: path.stat().st_ino for path in sorted(folder.rglob("*.hop_*"))}


def test_it_is_built_once_and_the_parts_stay_intact(graph, parts, capsys):
    first = means(parts)
    files = kept(parts)
    assert len(files) == 2 and "Stored hop: built" in capsys.readouterr().err
    assert means(parts) == first and kept(parts) == files
    assert "built before" in capsys.readouterr().err
    for index in range(2):
        check_contents(parts, read_manifest(parts), index, reread=True)
    cut(graph.folder / "graph.yaml", parts, 1, force=True)
    assert not kept(parts)


@pytest.mark.parametrize("damage", [lambda path: flip_bit(path, -40), lambda path: os.truncate(path, 200)])
def test_a_damaged_file_is_built_again(parts, capsys, damage):
    expected = means(parts)
    (damaged, _), (other, inode) = kept(parts).items()
    content = damaged.read_bytes()
    damage(damaged)
    assert means(parts) == expected
    assert "a file was damaged, so it was built again" in capsys.readouterr().err
    assert damaged.read_bytes() == content and kept(parts)[other] == inode


def test_a_changed_graph_does_not_read_the_files_of_the_earlier_one(graph, parts, tmp_path):
    """As when a new graph is copied over the parts. It differs only in its features, so the files have one size."""
    earlier = means(parts)
    stale = kept(parts)
    source = shutil.copytree(graph.folder, tmp_path / "source", ignore=shutil.ignore_patterns("parts*"))
    np.save(source / "x0.npy", 2 * np.load(source / "x0.npy"))
    shutil.copytree(cut(source / "graph.yaml", tmp_path / "new", 2), parts, dirs_exist_ok=True)
    assert means(parts) == (2 * np.array(earlier)).tolist()
    assert len(kept(parts)) == 2 and not kept(parts).keys() & stale


def block_parts(parts):
    """Permissions do not stop root, so a file takes the folder's name."""
    for part in parts.glob("part-*"):
        (part / "hops").touch()


def test_read_only_parts_have_it_kept_beside_scratch(parts, tmp_path, capsys):
    block_parts(parts)
    unused = tmp_path / "scratch" / f"graphshard-hops-{os.getuid()}" / "another-graph"
    unused.parent.mkdir(0o700, parents=True)
    unused.mkdir()
    os.utime(unused, (0, 0))
    first = means(parts, scratch=tmp_path / "scratch")
    files = kept(tmp_path / "scratch")
    assert len(files) == 2 and not unused.exists()
    assert means(parts, scratch=tmp_path / "scratch") == first and kept(tmp_path / "scratch") == files
    assert "built before" in capsys.readouterr().err

    unused.parent.chmod(0o777)  # anyone could now have put those files there
    assert means(parts, scratch=tmp_path / "scratch") == first
    assert "each batch computes it" in capsys.readouterr().err


@pytest.mark.parametrize("failing", [(os, "posix_fallocate"), (HopFile, "write")])
def test_a_full_disk_changes_no_result_and_leaves_nothing(graph, parts, tmp_path, monkeypatch, capsys, failing):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = means(graph.parts(2))
    monkeypatch.setattr(*failing, fail)
    assert means(parts, scratch=tmp_path / "scratch") == expected
    assert "(no space left on device), so each batch computes it" in capsys.readouterr().err
    assert not list(parts.glob("*/hops/*")) and not [
        path for path in (tmp_path / "scratch").rglob("*") if path.is_file()
    ]


def test_the_draft_of_a_killed_build_is_removed(graph, parts):
    script = "import os, sys, pathlib; from graphshard.common.files import locked_folder\n"
    script += "with locked_folder(pathlib.Path(sys.argv[1]), '.building-') as f: (f / 'rows').touch(); os._exit(9)"
    assert subprocess.run([sys.executable, "-c", script, parts / "part-0000" / "hops"], timeout=120).returncode == 9
    assert list(parts.glob("*/hops/.building-*/rows"))
    assert means(parts) == means(graph.parts(2))
    assert sorted(parts.glob("*/hops/*")) == list(kept(parts))


def test_two_jobs_may_build_it_at_once(graph, parts, monkeypatch):
    expected = means(graph.parts(2))
    both_have_written = threading.Barrier(2, timeout=120)
    finish = HopFile.finish
    monkeypatch.setattr(HopFile, "finish", lambda file: (both_have_written.wait(), finish(file)))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(means, [parts, parts])) == [expected, expected]
    assert sorted(parts.glob("*/hops/*")) == list(kept(parts)) and len(kept(parts)) == 2


def built_by_first_host(parts, hosts, scratch, model):
    """The rows that host 0 builds, by node key, and the bytes that it received for that."""
    for folder in parts.glob("*/hops"):
        shutil.rmtree(folder)
    scratch.mkdir()
    with served(parts, hosts, scratch) as cluster:
        client = cluster.client
        placement = Placement(parts, scratch, "job", "", (Endpoint("h0", "", tuple(client.owned)),))
        features = FeatureStack(client, placement, torch.device("cpu"))
        plan = plan_run(TrainConfig(model=model, fanout=["all"], hidden=8), client.manifest)
        make_task(plan, features, Scratch(client, Ranks(placement))).assembler.stored_hop.prepare(may_build=True)
        received = client.bytes_received
    rows = {}
    for path in kept(parts):
        keys = Part(parts, cluster.manifest, int(path.parents[1].name[-4:]))["node_key"]
        rows |= dict(zip(keys.tolist(), map(bytes, np.load(path)), strict=True))
    return rows, received


@pytest.mark.parametrize("model", ["gcn", "residual"])
def test_its_bits_depend_on_neither_the_cluster_nor_the_memory(graph, tmp_path, monkeypatch, model):
    alone, _ = built_by_first_host(graph.parts(1), 1, tmp_path / "alone", model)
    monkeypatch.setattr(compute, "PIECE_BYTES", 100)
    monkeypatch.setattr(build, "PIECE_BYTES", 1000)
    received = []
    for budget in (0, 24, 1 << 20):
        monkeypatch.setattr(build, "MOST_COPIED_BYTES", budget)
        rows, size = built_by_first_host(graph.parts(3), 3, tmp_path / str(budget), model)
        assert len(rows) > 10 and rows.items() <= alone.items()
        received.append(size)
    assert received[0] > received[1] > received[2]
