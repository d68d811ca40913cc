"""What every stage of the partitioner shares: its scratch folder, memory budget, threads and progress."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from graphshard.common.machine import usable_cores
from graphshard.common.settings import format_size
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest
from graphshard.partition.tables.table import Table
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.stages import Stages

# See docs/guides/papers100m.md.
BASE_BYTES = 512 << 20  # Python, the libraries, and one chunk of each input
BYTES_PER_NODE = 13  # of the whole graph, on every worker: a cluster, its weight and a flag
BYTES_PER_OWN_NODE = 45  # its ID, label and split, and their copies while they are sorted
METIS_BYTES_PER_ENTRY = 150
_LEAST_SPARE = 128 << 20
_REMARKS_PER_TABLE = 20


class Shortage(InputError):
    """Too little memory or disk. The input is sound, so the finished stages are kept."""


@dataclass(frozen=True)
class Output:
    """Where a worker's parts go.

    Attributes:
        folder: Where it writes them.
        publish: Gives them their name.
        on_host: For messages: " on host NAME", or nothing on one machine.
        sharers: How many workers write their parts to the same disk.
        scratch_sharers: How many keep their scratch files on the same disk.
    """

    folder: Path
    publish: Callable[[Manifest], None]
    on_host: str
    sharers: int
    scratch_sharers: int


class Watcher:
    """Receives progress. This base class ignores it."""

    def stage(self, name: str, total: int) -> None:
        """A stage begins. `total` is what all workers' calls of `advance` will add up to, about."""

    def advance(self, amount: int) -> None:
        """This worker has done `amount` more. It is called from any thread."""

    def resumed(self, name: str) -> None:
        """An earlier run has finished the stage with this key."""

    def estimate(self, memory: int, out_bytes: int, scratch_bytes: int) -> None:
        """The least memory budget that this worker needs, and its bytes of parts and of scratch files."""


@dataclass
class Work:
    """One worker's means. `open_work` in write/output.py makes it for a whole run."""

    scratch: Path  # empty at the start of each run
    budget: int
    watcher: Watcher = field(default_factory=Watcher)
    held: int = BASE_BYTES  # what stays in memory throughout, nearly all of it for nodes
    remarks: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)  # those that have been read
    cores: int = field(default_factory=usable_cores)
    group: Group = field(default_factory=Group)
    output: Output | None = None
    kept_stages: Stages | None = None

    def __post_init__(self) -> None:
        self.stages = self.kept_stages or Stages(self.scratch / "stages", self.scratch, self.group, self.remarks)

    @property
    def folder(self) -> Path:
        """Where this worker writes its parts, each in a folder."""
        assert self.output
        return self.output.folder

    def publish(self, manifest: Manifest) -> None:
        """Make the written parts the result. Every worker calls it, with the same manifest."""
        assert self.output
        self.output.publish(manifest)

    @property
    def spare(self) -> int:
        """The bytes of the memory budget that a stage may use for its edges."""
        return self.budget - self.held

    def threads_for(self, bytes_each: int) -> int:
        """A thread for each core, or as many of that size as the memory budget has room for."""
        return max(1, min(self.cores, self.spare // bytes_each))

    def advance(self, amount: int) -> None:
        self.watcher.advance(amount)

    def all_remarks(self) -> list[str]:
        """What was skipped, merged or assumed, each once. Call it when all tables have been read."""
        found = []
        read = set().union(*(table.columns_read for table in self.tables))
        for table in self.tables:
            own = table.remarks()
            found += own[:_REMARKS_PER_TABLE]
            if len(own) > _REMARKS_PER_TABLE:
                found.append(f"{table.name}: and {len(own) - _REMARKS_PER_TABLE:,} more such remarks.")
            unread = list(dict.fromkeys(name for file, name in table.columns() if (file, name) not in read))
            if unread:
                listed = ", ".join(unread[:10]) + (", ..." if len(unread) > 10 else "")
                found.append(f"Not stored from {table.name}: {listed}. To use a column, name it in graph.yaml.")
        return list(dict.fromkeys([*found, *self.remarks]))

    def require_memory(self, nodes: int, other_bytes: int = 0, total: int | None = None) -> None:
        """Set aside memory for this worker's `nodes` and `other_bytes`, or refuse a budget that is too small for them.

        `total` is the number of all workers' nodes, once that is known.
        """
        total = total or nodes
        self.held = BASE_BYTES + total * BYTES_PER_NODE + nodes * BYTES_PER_OWN_NODE + other_bytes
        if self.spare < _LEAST_SPARE:
            share = "" if self.group.size == 1 else f", with {nodes:,} on this host,"
            raise self.memory_shortage(f"A graph of about {total:,} nodes{share}", self.held + _LEAST_SPARE)

    def require_spare(self, size: int, purpose: str) -> None:
        """Refuse a budget that has no `size` bytes to spare for reading `purpose`."""
        if size > self.spare:
            raise self.memory_shortage(f"Reading {purpose}", self.held + size)

    def memory_shortage(self, subject: str, needed: int) -> Shortage:
        """The error for `subject`, which needs a budget of `needed` bytes."""
        remedy = "a larger machine" if self.group.size == 1 else "more or larger hosts"
        return Shortage(
            f"{subject} needs --memory {_megabytes(needed)}M or more, and the budget{self._on_host} is "
            f"{format_size(self.budget)}. Raise --memory, or use {remedy}."
        )

    def require_disk(self, out: Path, out_bytes: int, scratch_bytes: int) -> None:
        """Refuse disks with too little room for this worker's parts and scratch files, and as much for each sharer."""
        self.watcher.estimate(self.held + _LEAST_SPARE, out_bytes, scratch_bytes)
        scratch_bytes = max(0, scratch_bytes - self.stages.kept_bytes)
        if self.output:
            out_bytes *= self.output.sharers
            scratch_bytes *= self.output.scratch_sharers
        needs = [(out, out_bytes, "--out"), (self.scratch, scratch_bytes, "--scratch")]
        if out.stat().st_dev == self.scratch.stat().st_dev:
            needs = [(out, out_bytes + scratch_bytes, "--out or --scratch")]
        for folder, needed, flag in needs:
            free = shutil.disk_usage(folder).free
            if needed > free:
                raise Shortage(
                    f"This graph needs about {format_size(needed)} on the disk of {_named_by_user(folder)}"
                    f"{self._on_host}, which has {format_size(free)} free. Free some space, or choose another {flag}."
                )

    @property
    def _on_host(self) -> str:
        return self.output.on_host if self.output else ""


def _named_by_user(folder: Path) -> Path:
    """The folder above our hidden one."""
    return next((above.parent for above in folder.parents if above.name.startswith(".")), folder)


def _megabytes(size: int) -> int:
    return math.ceil(size / 2**20)
