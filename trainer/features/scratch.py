"""Tables that trainers write to their host's scratch folder, for its server to serve."""

import io
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator

import numpy as np

from graphshard.common.arrays import windows
from graphshard.common.files import needing_room
from graphshard.common.settings import format_size
from graphshard.errors import InputError
from graphshard.server.client import GraphClient
from graphshard.server.kernels.gather import IN_ORDER, copy_rows, route
from graphshard.server.tables import Table, TableName
from graphshard.trainer.runtime.ranks import Ranks

_PAGE_BYTES = 4096


class Scratch:
    """Makes tables in the job's scratch folder, and divides this host's nodes among its trainers."""

    def __init__(self, client: GraphClient, ranks: Ranks) -> None:
        self.client = client
        self.ranks = ranks
        self._numbers = itertools.count(1)
        self.folder = ranks.placement.scratch / ranks.placement.job
        self.folder.mkdir(parents=True, exist_ok=True)

    def new_table(self, purpose: str, dtype: np.dtype, rows: int, node_type: int | None = None) -> "ScratchTable":
        """`rows` is how many this rank will write. All ranks must make their tables in the same order."""
        stem = f"{purpose}_{next(self._numbers)}"
        if self.ranks.size == 1:  # processes that were forked from a lone trainer share its folder and its numbers
            stem += f"_{os.getpid()}"
        name = TableName(stem, node_type, self.ranks.placement.job)
        return ScratchTable(self.client, self.ranks, name, dtype, rows)

    def own_share(self, marks: np.ndarray | None = None) -> np.ndarray:
        """This rank's share of its host's nodes, or of those set in `marks`.

        Shares have about equal numbers of edges.
        """
        by_part = [np.empty(0, np.int64)]
        for part in self.client.owned.values():
            if marks is None:
                by_part.append(np.arange(part.start, part.stop))
            else:
                by_part.append(np.flatnonzero(marks[part.start : part.stop]) + part.start)
        nodes = np.concatenate(by_part)
        work = self._work_before(nodes)
        placement = self.ranks.placement
        local_ranks = work[:-1] * placement.trainers_per_host // max(work[-1], 1)
        return nodes[local_ranks == placement.local_rank]

    def share_of(self, pieces: Iterable[np.ndarray]) -> np.ndarray:
        """A collective: this rank's share, in order, of the nodes that any rank has in one of its `pieces`."""
        marks = np.zeros(self.client.manifest.part_starts[-1], np.bool_)
        for nodes in pieces:
            marks[nodes] = True
        if self.ranks.size > 1:
            marks = np.unpackbits(self.ranks.union(np.packbits(marks)), count=len(marks)).view(np.bool_)
        return self.own_share(marks)

    def in_windows(self, nodes: np.ndarray, edges: int) -> Iterator[np.ndarray]:
        """Split `nodes`, which this host owns, into slices with at most `edges` in-edges.

        A hub gets a slice of its own.
        """
        return (nodes[start:stop] for start, stop in windows(self._work_before(nodes), edges))

    def _work_before(self, nodes: np.ndarray) -> np.ndarray:
        """The running count of nodes and their in-edges, from 0."""
        return np.concatenate([[0], np.cumsum(self.client.local.stored_degrees(nodes) + 1)])


class ScratchTable:
    """Each rank writes rows of its host's nodes, then all call `publish`. It never changes after that."""

    def __init__(self, client: GraphClient, ranks: Ranks, name: TableName, dtype: np.dtype, rows: int) -> None:
        self._manifest = client.manifest
        self._ranks = ranks
        self._name = name
        self._dtype = dtype
        self._rows = rows
        self._paths = {part: name.scratch_path(ranks.placement.scratch, part) for part in client.owned}
        self._maps: dict[int, np.ndarray] = {}
        self._width = 0

    def write(self, nodes: np.ndarray, rows: np.ndarray) -> None:
        """Store a row for each of `nodes`, which this host owns."""
        if not len(nodes):
            return
        if not self._maps:
            self._open(rows.shape[1])
        for part, at in route(nodes, self._manifest.part_starts).items():
            chosen = IN_ORDER if len(at) == len(nodes) else at
            copy_rows(np.ascontiguousarray(rows), chosen, self._maps[part], nodes[at] - self._ids(part).start)

    def publish(self) -> Table:
        """A collective: when it returns, every rank's rows can be fetched."""
        self._maps.clear()
        return Table(self._name, self._dtype, (self._ranks.largest(self._width),))

    def remove(self) -> None:
        """Delete the files. Call it only after a collective that follows the last read."""
        if self._ranks.placement.local_rank == 0:
            for path in self._paths.values():
                path.unlink(missing_ok=True)

    def _ids(self, part: int) -> range:
        if self._name.node_type is None:
            return range(*self._manifest.part_starts[part : part + 2])
        return self._manifest.node_range(part, self._name.node_type)

    def _open(self, width: int) -> None:
        """Create and map the files. Every rank of the host does the same, in any order. Unwritten rows take no disk."""
        self._width = width
        row_bytes = width * self._dtype.itemsize
        self._require_space(row_bytes)
        for part, path in self._paths.items():
            shape = (len(self._ids(part)), width)
            header = io.BytesIO()
            np.lib.format.write_array_header_1_0(
                header, {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
            )
            with needing_room(path), open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                file.write(header.getvalue())
                file.truncate(header.tell() + shape[0] * row_bytes)
                self._maps[part] = np.memmap(file, np.uint8, "r+")[header.tell() :].view(self._dtype).reshape(shape)

    def _require_space(self, row_bytes: int) -> None:
        """Check for disk space first: a full disk under a memory map is a bus error, with no message."""
        all_rows = sum(len(self._ids(part)) for part in self._paths)
        host_rows = self._rows * self._ranks.placement.trainers_per_host
        needed = min(all_rows * row_bytes, host_rows * (row_bytes + _PAGE_BYTES))
        free = shutil.disk_usage(self._ranks.placement.scratch).free
        if needed > free:
            raise InputError(
                f"Inference needs {format_size(needed)} in {self._ranks.placement.scratch}, which has "
                f"{format_size(free)} free. Give --scratch a folder on a larger local disk."
            )
