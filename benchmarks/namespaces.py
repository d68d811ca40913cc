"""Test hosts on one machine: network namespaces joined by a bridge. Needs root and iproute2."""

import os
import secrets
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Namespace:
    name: str
    ip: str

    def command(self, *command: object) -> list[str]:
        return ["nsenter", f"--net=/run/netns/{self.name}", *map(str, command)]

    def pinned(self) -> list[str]:
        """The start of a command that runs here, on one core. Hosts take the machine's cores in turn."""
        cores = sorted(os.sched_getaffinity(0))
        return self.command("taskset", "-c", cores[(int(self.ip.rpartition(".")[2]) - 1) % len(cores)])

    def processes(self) -> list[psutil.Process]:
        inode, found = os.stat(f"/run/netns/{self.name}").st_ino, []
        for process in psutil.process_iter():
            with suppress(OSError):  # it has ended, or is a zombie
                if os.stat(f"/proc/{process.pid}/ns/net").st_ino == inode:
                    found.append(process)
        return found


def cluster_flags(hosts: list[Namespace], folder: Path) -> list[object]:
    """graphshard's flags for these hosts. A script stands in for ssh, so that start-up does not include it."""
    cases = "".join(f'{host.ip}) exec {shlex.join(host.pinned())} sh -c "$2";;\n' for host in hosts)
    (folder / "enter.sh").write_text(f'while [ "$1" != -- ]; do shift; done; shift\ncase $1 in\n{cases}esac\n')
    (folder / "hosts").write_text("".join(f"{host.ip}\n" for host in hosts))
    ssh = shlex.join(["sh", str(folder / "enter.sh")])
    return ["--hosts", folder / "hosts", "--ssh", ssh, "--device", "cpu", "--scratch", folder]


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, timeout=30)


@contextmanager
def namespaces(count: int, rate: str | None = None) -> Iterator[list[Namespace]]:
    """Hosts 10.77.0.1 and up, each on `eth0`, with no route to anywhere else. `rate` is like `1gbit`."""
    prefix = f"gs{secrets.token_hex(3)}"
    switch = f"{prefix}-switch"
    hosts = [Namespace(f"{prefix}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    made: list[Namespace] = []
    _run(f"ip netns add {switch}")
    try:
        _run(f"ip -n {switch} link add name hub up type bridge")
        for index, host in enumerate(hosts):
            _run(f"ip netns add {host.name}")
            made.append(host)
            _run(f"ip link add eth0 netns {host.name} type veth peer name port{index} netns {switch}")
            _run(f"ip -n {switch} link set port{index} master hub up")
            _run(f"ip -n {host.name} address add {host.ip}/24 dev eth0")
            for interface in ("lo", "eth0"):
                _run(f"ip -n {host.name} link set {interface} up")
            if rate:
                _run(f"tc -n {host.name} qdisc add dev eth0 root tbf rate {rate} burst 1m latency 50ms")
        yield hosts
    finally:
        for host in made:
            for process in host.processes():  # only what was started here can be in these namespaces
                with suppress(psutil.Error):
                    process.kill()
            _run(f"ip netns delete {host.name}")
        _run(f"ip netns delete {switch}")
