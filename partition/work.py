"""What every stage of the partitioner shares: its scratch folder, its memory budget and its progress."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from graphshard.errors import InputError
from graphshard.partition.settings import format_size
from graphshard.partition.tables import Table

# Measured on the benchmark's graphs: see docs/scaling.md.
BASE_BYTES = 512 << 20  # Python, the libraries, and one chunk of each input
BYTES_PER_NODE = 150
METIS_BYTES_PER_ENTRY = 150
_LEAST_SPARE = 128 << 20


class Watcher:
    """Hears of progress. This one ignores it."""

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

    @property
    def spare(self) -> int:
        """What a stage may use for a window of edges."""
        return self.budget - self.held

    def remark_unread(self, table: Table) -> None:
        if names := table.unread_columns():
            listed = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
            self.remarks.append(f"Not stored from {table.name}: {listed}. To use a column, name it in graph.yaml.")

    def require_memory(self, nodes: int, other_bytes: int = 0) -> None:
        self.held = BASE_BYTES + nodes * BYTES_PER_NODE + other_bytes
        if self.spare < _LEAST_SPARE:
            needed = -(-(self.held + _LEAST_SPARE) // 2**20)
            raise InputError(
                f"A graph of about {nodes:,} nodes needs --memory {needed}M or more, and the budget is "
                f"{format_size(self.budget)}. Raise --memory, or use a larger machine."
            )

    def require_disk(self, out: Path, out_bytes: int, scratch_bytes: int) -> None:
        needs = [(out, out_bytes, "--out"), (self.scratch, scratch_bytes, "--scratch")]
        if out.stat().st_dev == self.scratch.stat().st_dev:
            needs = [(out, out_bytes + scratch_bytes, "--out or --scratch")]
        for folder, needed, flag in needs:
            if needed > (free := shutil.disk_usage(folder).free):
                raise InputError(
                    f"This graph needs about {format_size(needed)} on the disk of {folder.parent.parent}, which has "
                    f"{format_size(free)} free. Free some space, or choose another {flag}."
                )
