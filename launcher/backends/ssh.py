"""The ssh back end: the hosts of a hosts file, or of DGL's ip_config.txt."""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from graphshard.common.yaml_files import read_small_file
from graphshard.errors import InputError
from graphshard.launcher.backends.config import Host, Reach

# DGL's second column is its own server's port, not ssh's. Ours need none, so it is ignored.
_LINE = re.compile(r"(?:(?P<user>\w[\w.@\\-]*)@)?(?P<host>\w[\w.-]*)(?::(?P<port>\d{1,5}))?(?:\s+\d+)*", re.ASCII)


@dataclass(frozen=True)
class Entry:
    host: str
    user: str | None = None
    port: int | None = None

    @property
    def name(self) -> str:
        return self.host if self.port is None else f"{self.host}:{self.port}"

    @property
    def line(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name

    def ssh_options(self) -> list[str]:
        options = []
        if self.user:
            options += ["-l", self.user]
        if self.port:
            options += ["-p", str(self.port)]
        return options


def parse_entry(text: str, place: str) -> Entry:
    match = _LINE.fullmatch(text)
    if not match or not 0 < int(match["port"] or 22) < 65536:
        raise InputError(
            f"{place}: {text[:80]!r} is not a host. Write one [user@]host[:port] a line, by name or IPv4 address."
        )
    return Entry(match["host"], match["user"], int(match["port"]) if match["port"] else None)


def read_hosts(path: Path) -> list[Entry]:
    try:
        lines = read_small_file(path).decode("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise InputError(f"Cannot read the hosts file {path}: {error.strerror}.") from None
    entries = []
    for number, line in enumerate(lines, 1):
        text = line.partition("#")[0].strip()
        if not text:
            continue
        entries.append(parse_entry(text, f"{path}, line {number}"))
    if not entries:
        raise InputError(f"{path} lists no hosts. Write one [user@]host[:port] a line.")
    return entries


def ssh_hosts(config: Reach, agent: list[str]) -> list[Host]:
    if not config.hosts:
        return []
    return over_ssh(read_hosts(config.hosts), config, agent)


def over_ssh(entries: list[Entry], config: Reach, agent: list[str]) -> list[Host]:
    try:
        ssh = shlex.split(config.ssh)
    except ValueError as error:
        raise InputError(f"--ssh: {error}.") from None
    if not ssh or not shutil.which(ssh[0]):
        raise InputError(f"--hosts needs an ssh client, and {config.ssh!r} was not found. Install one, or set --ssh.")
    search_path = config.environment().get("PYTHONPATH")
    if search_path:
        agent = ["env", f"PYTHONPATH={search_path}", *agent]
    # No terminal, no prompts and no escapes: the connection carries messages.
    ssh += ["-T", "-e", "none", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={max(1, int(config.timeout / 2))}"]
    return [
        Host(entry.name, [*ssh, *entry.ssh_options(), "--", entry.host, "exec " + shlex.join(agent)], login=entry.line)
        for entry in entries
    ]
