"""`partition` on hosts with disks of their own, and training on what they wrote."""

import os
import shlex
import shutil

import pytest

from graphshard.partition.store.manifest import read_manifest
from tests.cluster.test_slurm import TEMPLATES, path_with, sbatch, submit
from tests.cluster.test_torchrun import finished, pods
from tests.support import SCRIPTS, cli, flip_bit, losses, result_of, wait_for

pytestmark = pytest.mark.cluster
TRAINING = "--model sage --hidden 8 --fanout 3,3 --epochs 1 --device cpu"


def parts_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("part-*"))


def with_mishap(**variables):
    search_path = os.pathsep.join(filter(None, [str(SCRIPTS / "mishaps"), os.environ.get("PYTHONPATH")]))
    variables["PYTHONPATH"] = search_path
    return [word for name, value in variables.items() for word in ("--env", f"{name}={value}")]


@pytest.fixture
def small_disk(cluster):
    """A folder that is on a disk of 16 MiB on host 1, and the path by which this process sees that disk."""
    folder = cluster.private / "small"
    cluster.disk_of(1).joinpath("small").mkdir()

    def on_host(*command):
        cluster.run(cluster.ssh, "-p 2222", cluster.hosts[1].ip, [shlex.join(map(str, command))], check=True)

    on_host("mount", "-t", "tmpfs", "-o", "size=16m", "none", folder)
    yield folder, cluster.seen_from(1, folder)
    on_host("umount", "--lazy", folder)
    shutil.rmtree(cluster.disk_of(0) / "small", ignore_errors=True)


def test_over_ssh_through_a_kill_and_a_full_disk_to_training(cluster, plain, small_disk, tmp_path):
    folder, on_host_1 = small_disk
    out = folder / "my parts"
    copies = [out, cluster.disk_of(0) / "small/my parts", on_host_1 / "my parts"]
    earlier = read_manifest(plain.parts(2))
    for copy in copies:
        shutil.copytree(plain.parts(2), copy)
    command = ["partition", plain.folder / "graph.yaml", "--parts 4 --force --out", out, cluster.over_ssh(2)]
    second = f"{cluster.hosts[1].ip}:2222"

    killed = cli(*command, with_mishap(KILL_AT="worker-1/stages/cut"), status=1, **cluster.on_head)
    assert f"Rank 1 on host {second} (parts 2 to 3) died (signal 9)" in killed.stderr
    wait_for(lambda: not cluster.job_processes(), 15)
    fill = with_mishap(FILL_AT="part-0003", FILLER=folder / "filler")
    full = cli(*command, fill, status=2, **cluster.on_head)
    assert f"on host {second}: the disk is full" in full.stderr and full.stderr.count("graphshard:") == 1
    wait_for(lambda: not cluster.job_processes(), 15)
    for copy in copies:
        assert read_manifest(copy) == earlier and parts_in(copy) == [0, 1]
        assert not list(copy.parent.glob(".*/**/manifest.json"))

    (on_host_1 / "filler").unlink()
    assert "Going on from the stages" in cli(*command, **cluster.on_head).stdout
    assert [parts_in(copy) for copy in copies] == [[], [0, 1], [2, 3]]
    for copy in copies:
        assert read_manifest(copy).fingerprint == read_manifest(plain.parts(4)).fingerprint
        assert [path.name for path in copy.parent.iterdir()] == ["my parts"]

    # The hosts file has them in the other order.
    (tmp_path / "hosts").write_text("".join(f"root@{host.ip}:2222\n" for host in cluster.hosts[1::-1]))
    reach = ["--ssh", cluster.ssh, "--hosts", tmp_path / "hosts"]
    cli("train", out, "--out", tmp_path / "run", TRAINING, reach, **cluster.on_head)
    assert losses(tmp_path / "run") and "accuracy" in result_of(tmp_path / "run")["test"]

    # Another host gets the parts from those that cut them, though the launcher has none.
    (tmp_path / "hosts").write_text(f"root@{cluster.hosts[2].ip}:2222\n")
    stage = cluster.private / "fetched"
    cli("doctor", out, reach, "--stage", stage, **cluster.on_head)
    (fetched,) = cluster.disk_of(2).glob("fetched/*")
    assert "Every checksum matches" in cli("inspect --verify", fetched).stdout
    shutil.rmtree(fetched.parent)

    assert "Every checksum matches" in cli("inspect --verify", out, reach, **cluster.on_head).stdout
    flip_bit(copies[2] / "part-0003/src.npy", 2000)
    damaged = cli("inspect --verify", out, reach, status=2, **cluster.on_head)
    assert f"Host {second}: {out}/part-0003/src.npy does not match its checksum" in damaged.stderr


def test_the_slurm_template_cuts_onto_the_nodes_disks_and_trains(slurm, plain, tmp_path):
    stage = slurm.private / "graphs"
    cutting = [plain.folder / "graph.yaml", "--parts", 4, "--out", "parts", "--stage", stage]
    submit(slurm, tmp_path, "partition-train", cutting, "-- parts --out run", TRAINING).finish()
    fingerprint = read_manifest(plain.parts(4)).fingerprint
    assert read_manifest(tmp_path / "parts").fingerprint == fingerprint
    on_nodes = [slurm.disk_of(index) / "graphs" for index in range(2)]
    assert [parts_in(folder / fingerprint[:16]) for folder in on_nodes] == [[0, 1], [2, 3]]
    assert not parts_in(tmp_path / "parts") and not list(tmp_path.glob(".*"))
    assert "accuracy" in result_of(tmp_path / "run")["test"]
    for folder in on_nodes:
        shutil.rmtree(folder)


def test_the_slurm_template_requeues_itself_on_the_same_nodes(slurm, tmp_path):
    path = path_with(slurm, tmp_path, "graphshard", 'echo "$@"; [ "$1" = partition ] || exit 75')
    job = sbatch(slurm, tmp_path, "--nodes=1", TEMPLATES / "partition-train.sbatch", "a b -- c", PATH=path)
    try:
        wait_for(lambda: (job.field("State"), job.field("RestartCnt")) == ("PENDING", "1"), 60)
        assert job.field("ReqNodes") in ("n0", "n1"), job.printed()
        assert job.printed().startswith("partition a b\ntrain c\n")
        assert (tmp_path / f".graphshard-cut-{job.id}").exists()
    finally:
        slurm.run("scancel", job.id)


def test_the_pods_command_cuts_under_torchrun(cluster, plain, tmp_path):
    flags = ["partition --image graphshard:1 --volume data --mount", tmp_path, "--", plain.folder / "graph.yaml"]
    manifest = cli("kubernetes", *flags, "--parts 4 --out parts").stdout
    with pods(cluster, manifest, tmp_path) as hosts:
        assert ["Wrote parts" in printed for printed in finished(cluster, hosts)] == [True, False]
    assert read_manifest(tmp_path / "parts").fingerprint == read_manifest(plain.parts(4)).fingerprint
    assert sorted(path.name for path in (tmp_path / "parts").iterdir())[:2] == ["manifest.json", "part-0000"]
    assert parts_in(tmp_path / "parts") == [0, 1, 2, 3]
