"""Where a table's rows come from. Sources are stacked: each supplies the rows that it has, and passes on the rest."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from graphshard.server.host import HostParts
from graphshard.server.kernels.gather import Routed, copy_rows
from graphshard.server.kernels.members import index_members, positions_in, split_found
from graphshard.server.tables import Table

Out = TypeVar("Out", contravariant=True)
RowCounts = Counter[str]  # rows by where they came from: "local", "cached" or "remote"


@dataclass(frozen=True)
class Wanted:
    """Rows of one table. For each part that has some: their positions in the output, and their IDs."""

    table: Table
    by_part: dict[int, Routed]

    def packed(self) -> tuple[np.ndarray, "Wanted"]:
        """All the positions, and the same rows for an output that holds only them, in that order."""
        positions = [np.empty(0, np.int64)]
        by_part = {}
        done = 0
        for part, (at, ids) in self.by_part.items():
            by_part[part] = (np.arange(done, done + len(at)), ids)
            positions.append(at)
            done += len(at)
        return np.concatenate(positions), Wanted(self.table, by_part)


class FeatureSource(Protocol[Out]):
    def supply(self, wanted: Wanted, counts: RowCounts) -> tuple[Callable[[Out], object], Wanted]:
        """Return a function that writes this source's rows into the output, and the rows that it lacks."""


@dataclass(frozen=True)
class LocalParts:
    """The parts that this host has mapped."""

    host: HostParts

    def supply(self, wanted: Wanted, counts: RowCounts) -> tuple[Callable[[np.ndarray], None], Wanted]:
        held = {part: rows for part, rows in wanted.by_part.items() if part in self.host.parts}
        lacking = {part: rows for part, rows in wanted.by_part.items() if part not in held}
        counts["local"] += sum(len(at) for at, _ in held.values())

        def write(out: np.ndarray) -> None:
            for part, (at, ids) in held.items():
                self.host.gather_part(part, wanted.table.name, ids, out, at)

        return write, Wanted(wanted.table, lacking)


class HeldRows:
    """Remote rows of one table, fetched ahead for some steps or for a whole job. They never change."""

    def __init__(self, ids: np.ndarray, rows: np.ndarray, fresh: float) -> None:
        """`ids` are sorted. `fresh` is the rows that crossed the network, over the times that all will be wanted."""
        self._members = index_members(ids)
        self._rows = rows
        self._fresh = fresh

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """For each node, whether its row is here."""
        return positions_in(self._members, ids) >= 0

    def supply(self, wanted: Wanted, counts: RowCounts) -> tuple[Callable[[np.ndarray], None], Wanted]:
        held = []
        lacking = {}
        for part, (at, ids) in wanted.by_part.items():
            found, missed = split_found(positions_in(self._members, ids), at, ids)
            held.append(found)
            if missed.size:
                lacking[part] = missed[0], missed[1]
        hits = sum(found.shape[1] for found in held)
        remote = round(self._fresh * hits)
        counts.update(remote=remote, cached=hits - remote)

        def write(out: np.ndarray) -> None:
            for positions, at in held:
                copy_rows(self._rows, positions, out, at)

        return write, Wanted(wanted.table, lacking)
