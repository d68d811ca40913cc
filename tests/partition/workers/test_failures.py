"""A cut that fails at any point spoils no earlier parts, and the same call goes on to the same result."""

import errno
import os
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import pytest

from graphshard.errors import InputError
from graphshard.partition import pipeline, work
from graphshard.partition.config.options import AllOptions
from graphshard.partition.store.holders import folder_with, read_holders, share_parts
from graphshard.partition.store.manifest import read_manifest
from graphshard.partition.store.verify import check_contents
from graphshard.partition.work import Watcher
from graphshard.partition.workers import publishing
from graphshard.partition.workers.folders import WorkerFolders
from graphshard.partition.workers.site import Site
from graphshard.partition.write import output
from tests import graphs
from tests.workers import on_workers

# The folder of --out on the launching machine and on each host.
DISKS = {"one machine": "aa", "shared": "aaa", "separate": "abc", "mixed": "baba"}


class Killed(BaseException):
    pass


class Mishap(Watcher):
    """Notes the stages, and raises `error` as the one named `at` begins."""

    def __init__(self, at=None, error=None):
        self.stages = []
        self.resumed_stages = []
        self._at = at
        self._error = error

    def stage(self, name, total):
        if name == self._at:
            raise self._error
        self.stages.append(name)

    def resumed(self, name):
        self.resumed_stages.append(name)


class Hosts:
    def __init__(self, folder, source, disks):
        self.folder = folder
        self.source = source
        self.launcher, *self.outs = (folder / disk / "parts" for disk in disks)

    def cut(self, watcher=None, **options):
        """`watcher` is the last worker's."""
        settings = AllOptions(**{"parts": 3, "force": True, **options})

        def cut_share(group):
            site = Site(group, commit=partial(publishing.commit, self.launcher, settings.force))
            own_watcher = watcher if group.rank == group.size - 1 else None
            return pipeline.partition(self.source, self.outs[group.rank], settings, own_watcher, site)

        return on_workers(len(self.outs), cut_share)[0].manifest.fingerprint

    def whole_graph(self):
        """The launcher's fingerprint, once each host has been seen to hold its parts of that graph."""
        publishing.check_target(self.launcher, force=True)  # as the next cut would
        manifest = read_manifest(self.launcher)
        for out, parts in zip(self.outs, share_parts(len(manifest.parts), len(self.outs)), strict=True):
            folder = folder_with([out], manifest.fingerprint, parts)
            assert folder
            for part in parts:
                check_contents(folder, manifest, part)
        return manifest.fingerprint

    def litter(self):
        return sorted(self.folder.glob("?/.*"))


@pytest.fixture
def no_clean_up(monkeypatch):
    """A worker that raises anything but an InputError leaves its files as SIGKILL would."""
    release = WorkerFolders.release

    def release_unless_killed(folders, keep_stages):
        if isinstance(sys.exception(), InputError | None):
            release(folders, keep_stages)
        folders._locks.close()

    monkeypatch.setattr(WorkerFolders, "release", release_unless_killed)


@pytest.mark.parametrize(
    ("disks", "error"),
    [("one machine", Killed()), ("shared", Killed()), ("separate", OSError(errno.ENOSPC, "No space left on device"))],
    ids=["one machine", "shared", "separate"],
)
def test_a_failure_at_each_stage(typed, tmp_path, no_clean_up, disks, error):
    hosts = Hosts(tmp_path, typed.folder / "graph.yaml", DISKS[disks])
    unbroken = Mishap()
    expected = hosts.cut(unbroken)
    assert expected == read_manifest(typed.parts(3)).fingerprint
    earlier = hosts.cut(method="random", parts=2)
    for at in dict.fromkeys(unbroken.stages):
        with pytest.raises(Killed if isinstance(error, Killed) else InputError) as caught:
            hosts.cut(Mishap(at, error))
        assert isinstance(error, Killed) or "on host worker-1: the disk is full" in str(caught.value)
        assert hosts.whole_graph() == earlier and not list(tmp_path.glob("?/.*/**/manifest.json"))
    rerun = Mishap()
    assert hosts.cut(rerun) == hosts.whole_graph() == expected
    assert {"nodes-0", "edges-0", "sort", "cut"} <= set(rerun.resumed_stages) and not hosts.litter()


@pytest.mark.parametrize("disks", DISKS)
def test_a_kill_while_publishing_leaves_one_whole_graph(plain, tmp_path, no_clean_up, monkeypatch, disks):
    """The kill comes at each renaming in turn, on whichever host does it."""
    hosts = Hosts(tmp_path, plain.folder / "graph.yaml", DISKS[disks])
    manifests = [read_manifest(plain.parts(3, method="random", seed=seed)) for seed in (0, 1)]
    renamings_left = iter(())
    rename = os.rename

    def rename_or_die(source, target):
        if os.path.exists(source) and next(renamings_left, None) == 0:
            raise Killed
        rename(source, target)

    def publish(manifest, seed):
        def copy_share(group):
            site = Site(group, commit=partial(publishing.commit, hosts.launcher, True))
            with output.open_work(hosts.outs[group.rank], AllOptions(parts=3, force=True), None, site) as own:
                for part in group.parts_of(3):
                    name = manifest.parts[part].folder
                    shutil.copytree(plain.parts(3, method="random", seed=seed) / name, own.folder / name)
                own.publish(manifest)

        on_workers(len(hosts.outs), copy_share)

    monkeypatch.setattr(os, "rename", rename_or_die)
    outcomes = []
    has_finished = False
    while not has_finished:
        publish(manifests[0], 0)
        assert not hosts.litter()
        renamings_left = iter(range(len(outcomes), -1, -1))
        try:
            publish(manifests[1], 1)
            has_finished = True
        except Killed:
            pass
        outcomes.append([manifest.fingerprint for manifest in manifests].index(hosts.whole_graph()))
    assert outcomes == sorted(outcomes) and outcomes[0] == 0 and outcomes[-1] == 1
    assert (read_holders(hosts.launcher) is None) == (disks in ("one machine", "shared"))


@pytest.fixture
def broken_off(tmp_path):
    """Hosts whose cut has stopped as it began to write."""
    (tmp_path / "input").mkdir()
    graph = graphs.plain(tmp_path / "input")
    hosts = Hosts(tmp_path, graph.folder / "graph.yaml", DISKS["separate"])
    with pytest.raises(Killed):
        hosts.cut(Mishap("Writing parts", Killed()))
    assert len(hosts.litter()) == 2
    return hosts


@pytest.mark.parametrize("change", ["memory", "seed", "file", "hosts"])
def test_what_changes_the_result_starts_afresh(broken_off, change):
    options = {"memory": {"memory": "3G"}, "seed": {"seed": 1}}.get(change, {})
    if change == "file":
        graphs.plain(broken_off.source.parent, edges=1700)
    if change == "hosts":
        broken_off.outs.append(broken_off.outs[0])
    rerun = Mishap()
    fingerprint = broken_off.cut(rerun, **options)
    assert bool(rerun.resumed_stages) == (change == "memory") and not broken_off.litter()
    fresh = pipeline.partition(broken_off.source, broken_off.folder / "fresh", AllOptions(parts=3, **options))
    assert fingerprint == fresh.manifest.fingerprint


def test_bad_input_leaves_nothing_and_a_small_disk_leaves_the_stages(broken_off, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"needs about .* on host worker-0, which has"):
        patch.setattr(work.shutil, "disk_usage", lambda folder: SimpleNamespace(free=10))
        broken_off.cut()
    assert list(broken_off.folder.glob("c/.*/worker-1/stages/cut"))
    graphs.write_table(broken_off.source.parent / "edges.parquet", src=["n0", "n1"], dst=["n1", "x"], row=[0, 1])
    with pytest.raises(InputError, match="'x'"):
        broken_off.cut()
    assert not broken_off.litter() and not list(broken_off.folder.glob("?/parts"))


def test_two_jobs_cannot_write_one_folder(plain, tmp_path):
    with output.open_work(tmp_path / "parts", AllOptions(parts=1)) as first:
        (first.folder / "mine").touch()
        with pytest.raises(InputError, match="Another job is writing"):
            pipeline.partition(plain.folder / "graph.yaml", tmp_path / "parts", AllOptions(parts=1))
        assert (first.folder / "mine").exists()
