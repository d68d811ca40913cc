"""Tables that trainers write to their host's scratch folder, for its server to serve."""

import io
import os
import shutil

import numpy as np

from graphshard.common.disk import needing_room
from graphshard.common.settings import format_size
from graphshard.errors import InputError
from graphshard.server.kernels.gather import IN_ORDER, copy_rows, route
from graphshard.server.tables import Table, TableName
from graphshard.trainer.runtime.supervisor import Runtime

_PAGE_BYTES = 4096


class ScratchTable:
    """Each rank writes rows of its host's nodes, then all call `publish`. It never changes after that."""

    def __init__(self, runtime: Runtime, purpose: str, dtype: np.dtype, rows: int, node_type: int | None = None):
        """`rows` is how many this rank will write."""
        self._runtime, self._dtype, self._rows = runtime, dtype, rows
        self._name = TableName(runtime.next_table_name(purpose), node_type, runtime.placement.job)
        self._paths = {
            part: self._name.scratch_path(runtime.placement.scratch, part) for part in runtime.client.local.parts
        }
        self._maps: dict[int, np.ndarray] = {}
        self._width = 0

    def write(self, nodes: np.ndarray, rows: np.ndarray) -> None:
        if not len(nodes):
            return
        if not self._maps:
            self._open(rows.shape[1])
        for part, at in route(nodes, self._runtime.manifest.part_starts).items():
            chosen = IN_ORDER if len(at) == len(nodes) else at
            copy_rows(np.ascontiguousarray(rows), chosen, self._maps[part], nodes[at] - self._ids(part).start)

    def publish(self) -> Table:
        """A collective: when it returns, every rank's rows can be fetched."""
        self._maps.clear()
        width = int(self._runtime.ranks.max(np.array([self._width]))[0])
        return Table(self._name, self._dtype, (width,))

    def remove(self) -> None:
        """Call only after a collective that follows the last read."""
        if self._runtime.placement.local_rank == 0:
            for path in self._paths.values():
                path.unlink(missing_ok=True)

    def _ids(self, part: int) -> range:
        manifest = self._runtime.manifest
        if self._name.node_type is None:
            return range(*manifest.part_starts[part : part + 2])
        return manifest.node_range(part, self._name.node_type)

    def _open(self, width: int) -> None:
        """Every rank of the host does this alike, so the order does not matter. Unwritten rows are holes."""
        self._width, row_bytes = width, width * self._dtype.itemsize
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
        """A full disk under a memory map is a bus error, with no message."""
        all_rows = sum(len(self._ids(part)) for part in self._paths)
        host_rows = self._rows * self._runtime.placement.trainers_per_host
        needed = min(all_rows * row_bytes, host_rows * (row_bytes + _PAGE_BYTES))
        free = shutil.disk_usage(self._runtime.scratch).free
        if needed > free:
            raise InputError(
                f"Inference needs {format_size(needed)} in {self._runtime.placement.scratch}, which has "
                f"{format_size(free)} free. Give --scratch a folder on a larger local disk."
            )
