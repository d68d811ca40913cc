"""Three hosts and a launching machine in network namespaces, with real sshd and SLURM daemons.

On every host the hostname resolves to 127.0.1.1, and the proxy variables point at a closed port.
"""

import os
import shlex
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.namespaces import namespaces
from tests.support import alive, wait_for, words

PROGRAMS = ("ip", "nft", "sshd", "ssh", "munged", "slurmctld", "slurmd", "sbatch")
NODES = [(4, 4), (3, 2)]  # SLURM is told that they have these cores, of two threads each, and these GPUs
PROXIES = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), "http://127.0.0.1:9")


class Cluster:
    def __init__(self, folder, machines):
        self.folder, (*self.hosts, self.head) = folder, machines
        self.private = folder / "private disk"  # each host sees a folder of its own here
        self.hidden = folder / "head's disk"  # which no host sees
        self.environment = {
            **os.environ,
            **PROXIES,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }
        self.on_head = {"prefix": self.head.command(), "env": self.environment}
        self.ssh = shlex.join(["ssh", "-F", str(folder / "ssh_config")])
        self._daemons = []
        for path in (self.private, self.hidden, *map(self.disk_of, range(len(self.hosts)))):
            path.mkdir()

    def disk_of(self, index):
        return self.folder / f"disk-{index}"

    def seen_from(self, index, path):
        """The path by which this process reaches what a host's ssh sessions see at `path`."""
        return Path(f"/proc/{self._daemons[index].pid}/root{path}")

    def hosts_file(self, count):
        path = self.folder / f"hosts-{count}"
        path.write_text("# test hosts\n" + "".join(f"root@{host.ip}:2222\n" for host in self.hosts[:count]))
        return path

    def over_ssh(self, count):
        return words("--hosts", self.hosts_file(count), "--ssh", [self.ssh])

    def run(self, *command, **options):
        options = {"env": self.environment, "capture_output": True, "text": True, "timeout": 300, **options}
        return subprocess.run(self.head.command(*words(*command)), **options)

    def job_processes(self):
        """All on the hosts that is not one of the daemons."""
        daemons = {daemon.pid for daemon in self._daemons}
        return alive(process for host in self.hosts for process in host.processes() if process.pid not in daemons)

    @contextmanager
    def link_cut(self, index):
        def nft(rules):
            subprocess.run(self.hosts[index].command("nft", "-f", "-"), input=rules, text=True, check=True, timeout=30)

        chain = "chain {0} {{ type filter hook {0} priority 0; {1} eth0 drop; }}\n"
        nft("table inet cut {\n" + chain.format("input", "iifname") + chain.format("output", "oifname") + "}\n")
        try:
            yield
        finally:
            nft("delete table inet cut\n")

    def _start(self, name, command):
        with open(self.folder / f"{name}.log", "w") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._daemons.append(subprocess.Popen(command, env=self.environment, **options))

    def _start_on_host(self, index, *command):
        names = self.folder / f"etc-hosts-{index}"
        names.write_text(f"127.0.0.1 localhost\n127.0.1.1 n{index}\n")
        steps = [
            ["hostname", f"n{index}"],
            ["mount", "--bind", names, "/etc/hosts"],
            ["mount", "--bind", self.disk_of(index), self.private],
            ["mount", "-t", "tmpfs", "none", self.hidden],
            ["exec", *command],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        self._start(f"{Path(command[0]).name}-{index}", self.hosts[index].command("unshare", "-mu", "sh", "-c", script))

    def start_sshd(self):
        folder = self.folder
        for key in ("host_key", "user_key"):
            self.run("ssh-keygen -q -t ed25519 -N", [""], "-f", folder / key, check=True)
        Path("/run/sshd").mkdir(exist_ok=True)
        proxies = " ".join(f"{name}={value}" for name, value in PROXIES.items())
        (folder / "sshd_config").write_text(
            f"Port 2222\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nPidFile none\n"
            f"PermitRootLogin prohibit-password\nStrictModes no\nUsePAM no\nSetEnv {proxies}\n"
        )
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        (folder / "ssh_config").write_text(f"IdentityFile {folder}/user_key\nUserKnownHostsFile {folder}/known_hosts\n")
        for index, host in enumerate(self.hosts):
            self._start_on_host(index, shutil.which("sshd"), "-D", "-e", "-f", folder / "sshd_config")
            wait_for(lambda host=host: not self.run(self.ssh, "-p 2222", host.ip, "true").returncode, 30)

    def start_slurm(self):
        folder = self.folder
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._start("munged", ["munged", "-F", "-f", f"--socket={folder}/munge.sock", *files])
        wait_for((folder / "munge.sock").exists, 30)
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}({self.head.ip})",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.sock,cred_expire=20",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "SelectType": "select/cons_tres",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "SlurmdParameters": "config_overrides",
            "ReturnToService": 2,
            "SelectTypeParameters": "CR_Core_Memory",
            "DefMemPerCPU": 100,
            "GresTypes": "gpu",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        devices = []
        for index, (cores, gpus) in enumerate(NODES):
            shape = f"Sockets=1 CoresPerSocket={cores} ThreadsPerCore=2 RealMemory=4000 Gres=gpu:pretend:{gpus}"
            lines.append(f"NodeName=n{index} NodeAddr={self.hosts[index].ip} {shape}")
            devices.append(f"NodeName=n{index} Name=gpu Type=pretend File={folder}/gpu{index}-[0-{gpus - 1}]\n")
            for gpu in range(gpus):
                os.mknod(folder / f"gpu{index}-{gpu}", stat.S_IFCHR, os.stat(os.devnull).st_rdev)
        (folder / "gres.conf").write_text("".join(devices))
        (folder / "slurm.conf").write_text("\n".join([*lines, "PartitionName=p Nodes=n[0-1] Default=YES State=UP\n"]))
        self._start("slurmctld", self.head.command("slurmctld", "-D"))
        for index in range(2):
            self._start_on_host(index, "slurmd", "-D", "-N", f"n{index}")
        wait_for(lambda: self.run("sinfo -h -N -o %t").stdout.split() == ["idle", "idle"], 90)

    def stop(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait(30)


@pytest.fixture(scope="session")
def cluster():
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    missing = [program for program in PROGRAMS if not shutil.which(program)]
    assert not os.geteuid() and not missing, f"these tests need root and {', '.join(PROGRAMS)}: see CONTRIBUTING.md"
    with tempfile.TemporaryDirectory(prefix="gs-") as folder, namespaces(4) as machines:
        cluster = Cluster(Path(folder), machines)
        try:
            cluster.start_sshd()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(scope="session")
def slurm(cluster):
    cluster.start_slurm()
    return cluster
