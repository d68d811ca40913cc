"""What every stage of the partitioner shares: its scratch folder, memory budget, threads and progress."""

import math
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphshard.common.machine import usable_cores
from graphshard.common.settings import format_size
from graphshard.errors import InputError
from graphshard.partition.tables.table import Table
from graphshard.partition.workers.group import Group

# Measured on the benchmark's graphs: see docs/scaling.md.
BASE_BYTES = 512 << 20  # Python, the libraries, and one chunk of each input
BYTES_PER_NODE = 150
METIS_BYTES_PER_ENTRY = 150
_LEAST_SPARE = 128 << 20
_REMARKS_PER_TABLE = 20
_MOST_THREADS = 3  # each holds a chunk, within BASE_BYTES


class Watcher:
    """Receives progress. This base class ignores it."""

    def stage(self, name: str, total: int) -> None:
        pass

    def advance(self, amount: int) -> None:
        pass


@dataclass
class Work:
    scratch: Path
    budget: int
    watcher: Watcher = field(default_factory=Watcher)
    held: int = BASE_BYTES  # what stays in memory throughout, nearly all of it for nodes
    remarks: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)  # those that have been read
    threads: int = field(default_factory=lambda: min(usable_cores(), _MOST_THREADS))
    group: Group = field(default_factory=Group)
    _is_abandoned: bool = False

    @property
    def spare(self) -> int:
        """The bytes of the memory budget that a stage may use for its edges."""
        return self.budget - self.held

    def side_by_side(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Run the tasks in threads and return their results. After an error or Ctrl-C, the rest stop at `advance`."""
        with ThreadPoolExecutor(self.threads) as pool:
            futures = [pool.submit(task) for task in tasks]
            try:
                for finished in wait(futures, return_when=FIRST_EXCEPTION).done:
                    finished.result()
            except BaseException:
                self._is_abandoned = True
                pool.shutdown(cancel_futures=True)
                raise
        return [future.result() for future in futures]

    def advance(self, amount: int) -> None:
        """Report progress. Raises CancelledError if a task beside this one has failed."""
        if self._is_abandoned:
            raise CancelledError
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

    def require_memory(self, nodes: int, other_bytes: int = 0) -> None:
        """Set aside memory for this many nodes and `other_bytes`, or refuse a budget that is too small for them."""
        self.held = BASE_BYTES + nodes * BYTES_PER_NODE + other_bytes
        if self.spare < _LEAST_SPARE:
            needed = _megabytes(self.held + _LEAST_SPARE)
            raise InputError(
                f"A graph of about {nodes:,} nodes needs --memory {needed}M or more, and the budget is "
                f"{format_size(self.budget)}. Raise --memory, or use a larger machine."
            )

    def require_spare(self, size: int, purpose: str) -> None:
        """Refuse a budget that has no `size` bytes to spare for reading `purpose`."""
        if size > self.spare:
            raise InputError(
                f"Reading {purpose} needs --memory {_megabytes(self.held + size)}M or more, and the budget is "
                f"{format_size(self.budget)}. Raise --memory, or use a larger machine."
            )

    def require_disk(self, out: Path, out_bytes: int, scratch_bytes: int) -> None:
        """Refuse disks that have too little room for the parts and the scratch files."""
        needs = [(out, out_bytes, "--out"), (self.scratch, scratch_bytes, "--scratch")]
        if out.stat().st_dev == self.scratch.stat().st_dev:
            needs = [(out, out_bytes + scratch_bytes, "--out or --scratch")]
        for folder, needed, flag in needs:
            free = shutil.disk_usage(folder).free
            if needed > free:
                raise InputError(
                    f"This graph needs about {format_size(needed)} on the disk of {folder.parent.parent}, which has "
                    f"{format_size(free)} free. Free some space, or choose another {flag}."
                )


def _megabytes(size: int) -> int:
    return math.ceil(size / 2**20)
