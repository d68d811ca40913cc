import json
import shutil
import signal
import sys
import time

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from tests.support import (
    ROOT,
    SCRIPTS,
    Gate,
    alive,
    assert_same_weights,
    cli,
    losses,
    processes,
    read_lines,
    running,
    wait_for,
)

pytestmark = pytest.mark.cluster


def host(cluster, index):
    return f"{cluster.hosts[index].ip}:2222"


@pytest.fixture(scope="module")
def unbroken(cluster, plain, tmp_path_factory):
    """Two jobs at once on the same hosts, which must not disturb each other."""
    first, second = (Gate(tmp_path_factory.mktemp("unbroken"), limit=2) for _ in range(2))
    with train(cluster, plain, first) as one, train(cluster, plain, second) as other:
        one.until(first.reached)
        other.until(second.reached)
        first.open()
        second.open()
        assert [one.finish()[0], other.finish()[0]] == [0, 0], one.printed() + other.printed()
    return first.run, second.run


def train(cluster, plain, gate, *flags, hosts=3):
    return running("train", plain.parts(4), gate.flags, cluster.over_ssh(hosts), *flags, **cluster.on_head)


def assert_ends_like(unbroken, job, gate):
    status, printed = job.finish()
    assert status == 0, printed
    assert losses(gate.run) == losses(unbroken[0])
    assert_same_weights(gate.run, unbroken[0])
    return printed


def test_two_jobs_share_the_hosts(unbroken):
    assert_same_weights(*unbroken)


def test_no_shared_disk_then_fewer_hosts(cluster, typed):
    folder, stage = cluster.hidden / "my work", cluster.private / "my stage"
    shutil.copytree(typed.parts(8), folder / "parts")
    settings = "--model rgcn --hidden 8 --batch-size 6 --lr 0.02 --device cpu"
    environment = {**cluster.environment, "STAGE": str(stage), "SSH": cluster.ssh, "INTERFACE": "eth0"}
    script = ROOT / "deploy/launch-cluster.sh"
    done = cluster.run(script, cluster.hosts_file(3), "parts run --epochs 2", settings, cwd=folder, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(pq.read_table(folder / "run/predictions.parquet")["id"].to_pylist()) == list(range(90))
    held = [sorted(int(path.name[5:]) for path in cluster.disk_of(i).glob("*/*/part-*")) for i in range(3)]
    assert held == [[0, 1, 2], [3, 4, 5], [6, 7]]

    before = losses(folder / "run")
    for index in range(3):
        shutil.rmtree(cluster.disk_of(index) / "my stage")
    flags = [*cluster.over_ssh(2), "--stage", stage, "--scratch", stage / "scratch", "--tls"]
    done = cli("train parts --out run --epochs 4", settings, flags, cwd=folder, **cluster.on_head)
    assert f"Resuming from the checkpoint at step {len(before)}" in done.stdout
    steps = read_lines(folder / "run/log.jsonl")
    assert [step["loss"] for step in steps[: len(before)]] == before
    for epoch in range(1, 5):
        assert sum(step["seeds"] for step in steps if step["epoch"] == epoch) == (typed.split == "train").sum()
    assert not list(cluster.disk_of(0).glob("my stage/scratch/*"))


def test_killed_processes_change_no_bit(cluster, plain, unbroken, tmp_path):
    gate = Gate(tmp_path, limit=3)
    with train(cluster, plain, gate) as job:
        job.until(gate.reached)
        trainers = processes(gate.run, "trainer")
        processes(gate.run, "server", host(cluster, 1))[0].kill()
        gate.hold_at(10)
        job.until(gate.reached)
        assert len(trainers) == 3 and processes(gate.run, "trainer") == trainers

        trainers[2].kill()
        job.until(lambda: "Resuming from the checkpoint at step 8" in job.printed())
        gate.hold_at(14)
        job.until(gate.reached)

        (tmp_path / "hold-manifest").touch()
        gate.open()
        job.until((tmp_path / "holding").exists)
        assert [path.name for path in max((gate.run / "checkpoints").iterdir()).iterdir()] == ["state.pt"]
        processes(gate.run, "agent", host(cluster, 0))[0].kill()
        job.until(lambda: "(2 of 3)" in job.printed())
        (tmp_path / "hold-manifest").unlink()
        printed = assert_ends_like(unbroken, job, gate)
    assert "Resuming from the checkpoint at step 12" in printed
    wait_for(lambda: not cluster.job_processes(), 30)


@pytest.mark.parametrize("victim", ["launcher", "ssh"])
def test_nothing_outlives_the_launcher_or_a_connection(cluster, plain, tmp_path, victim):
    gate = Gate(tmp_path, limit=2)
    with train(cluster, plain, gate, "--max-restarts 0", hosts=2) as job:
        job.until(gate.reached)
        launcher = psutil.Process(job.process.pid)
        clients = launcher.children()
        assert len(cluster.job_processes()) >= 8
        (launcher if victim == "launcher" else clients[1]).kill()
        wait_for(lambda: not cluster.job_processes() and not alive(clients), 30)
        status, printed = job.finish()
    if victim == "ssh":
        assert status == 1 and f"{host(cluster, 1)} (parts 2 to 3) died, or its connection closed" in printed


def test_dropped_packets_and_a_stopped_server_lose_no_step(cluster, plain, unbroken, tmp_path):
    gate = Gate(tmp_path, limit=5)
    with train(cluster, plain, gate, "--max-restarts 0 --timeout 40") as job:
        job.until(gate.reached)
        with cluster.link_cut(1):
            gate.hold_at(10)
            time.sleep(10)  # the fault's length
            assert len(losses(gate.run)) == 5
        job.until(gate.reached)
        processes(gate.run, "server", host(cluster, 2))[0].send_signal(signal.SIGSTOP)
        gate.open()
        wait_for(lambda: "Restarting it" in job.printed(), 40)
        assert f"host {host(cluster, 2)}" in assert_ends_like(unbroken, job, gate)


def test_a_link_cut_for_good_is_named_and_its_host_cleans_up(cluster, plain, tmp_path):
    gate = Gate(tmp_path, limit=2)
    with train(cluster, plain, gate, "--timeout 20", hosts=2) as job:
        job.until(gate.reached)
        listed = processes(gate.run)
        with cluster.link_cut(1):
            gate.open()
            assert job.process.wait(20) == 1
            wait_for(lambda: not alive(listed), 5)
        printed = job.printed()
    assert f"host {host(cluster, 1)} (" in printed and "parts 2 to 3" in printed and "Traceback" not in printed
    wait_for(lambda: not cluster.job_processes(), 120)  # sshd's own, once it hears that the connection is gone


def test_a_job_outlives_a_host_and_uses_each_seed_once(cluster, plain, tmp_path):
    """The lost host is the first, with rank 0. The hosts have no shared disk, so the others are sent its parts."""
    gate, parts = Gate(tmp_path, limit=6), shutil.copytree(plain.parts(4), cluster.hidden / "parts")
    (tmp_path / "seeds").mkdir()
    flags = [
        *gate.flags,
        *cluster.over_ssh(3),
        "--min-hosts",
        "2",
        "--timeout",
        "15",
        "--stage",
        cluster.private / "lost",
    ]
    with running("train", parts, flags, "--max-restarts 0", **cluster.on_head) as job:
        job.until(gate.reached)
        with cluster.link_cut(0):
            gate.open()
            status, printed = job.finish()
    assert status == 0 and f"Without {host(cluster, 0)}, 2 host(s) are left. Going on" in printed, printed
    assert "Resuming from the checkpoint at step 4" in printed
    used = {1: [], 2: []}
    for line in read_lines(gate.run / "log.jsonl"):
        for path in tmp_path.glob(f"seeds/{line['step']}-{3 if line['step'] <= 4 else 2}-*"):
            used[line["epoch"]] += json.loads(path.read_text())
    assert sorted(used[1]) == sorted(used[2]) == np.flatnonzero(plain.split == "train").tolist()
    wait_for(lambda: not cluster.job_processes(), 120)


def test_too_few_hosts_and_checkpoints_that_are_not_shared(cluster, plain, tmp_path):
    (tmp_path / "hosts").write_text(f"{host(cluster, 0)}\n{cluster.hosts[1].ip}\n")  # no sshd on the default port
    flags = ["train", plain.parts(4), "--out", tmp_path / "run"]
    done = cli(*flags, "--min-hosts 2 --hosts", tmp_path / "hosts", "--ssh", [cluster.ssh], status=1, **cluster.on_head)
    assert f"Without {cluster.hosts[1].ip}, 1 host(s) are left, and --min-hosts is 2" in done.stderr
    done = cli(*flags, cluster.over_ssh(2), "--checkpoints", cluster.private / "own", status=2, **cluster.on_head)
    assert "do not see each other's files in --checkpoints" in done.stderr


def test_servers_refuse_bad_calls_and_go_on_to_serve_a_job(cluster, plain, tmp_path):
    file, parts, hosts = tmp_path / "servers.json", plain.parts(4), cluster.over_ssh(2)
    with running("serve", parts, "--out", file, hosts, **cluster.on_head) as servers:
        servers.until(file.exists)
        done = cluster.run([sys.executable], SCRIPTS / "bad_calls.py", file)
        assert json.loads(done.stdout or "null") == {
            "wrong token": "UNAUTHENTICATED",
            "another graph": "FAILED_PRECONDITION",
            "out of range": "INVALID_ARGUMENT",
            "truncated": "INVALID_ARGUMENT",
            "oversized": "RESOURCE_EXHAUSTED",
            "good": "OK",
        }, done.stderr
        cli(
            "train",
            parts,
            "--out",
            tmp_path / "run",
            "--model sage --epochs 1 --servers",
            file,
            hosts,
            **cluster.on_head,
        )
        assert read_lines(tmp_path / "run/epochs.jsonl")[0]["remote_share"] > 0
        assert "Restarting" not in servers.printed()


def test_an_unreachable_host_and_a_wrong_interface_are_named(cluster, plain, tmp_path):
    (tmp_path / "ip_config.txt").write_text(f"{cluster.hosts[0].ip} 30050\n")  # no sshd on the default port
    done = cli("doctor --hosts", tmp_path / "ip_config.txt", "--ssh", [cluster.ssh], status=1, **cluster.on_head)
    assert f"Cannot start graphshard on host {cluster.hosts[0].ip}" in done.stdout
    assert "Connection refused" in done.stdout
    flags = [*cluster.over_ssh(2), "--interface", "ib0"]
    done = cli("train", plain.parts(4), "--out", tmp_path / "run", flags, status=2, **cluster.on_head)
    assert "no interface 'ib0'" in done.stderr and "eth0 (10.77.0.1)" in done.stderr
