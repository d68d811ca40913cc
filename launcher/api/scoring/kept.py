"""The new rows that a loaded model keeps from call to call."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.launcher.api.scoring.given_rows import GivenRows, read_given
from graphshard.partition.new_rows.reader import columns_of
from graphshard.partition.tables.dialect import matching_columns
from graphshard.trainer.config.settings import Unknown
from graphshard.trainer.on_demand.carrying import still_new
from graphshard.trainer.overlay.adding.resolving import Rules, resolve
from graphshard.trainer.overlay.graph import Overlay

_NUMBER = "\0number"  # a column that counts the kept rows; no table of the user's has that name
_LOOSE_PIECES = 256  # are joined, since a table of one row takes many times the memory of its cells

Piece = tuple[str, pa.Table]  # a table's full name, and some of its rows as they were given


class KeptRowsFull(InputError):
    """A model cannot keep more rows."""


@dataclass(frozen=True)
class Snapshot:
    """The rows that were kept at one moment.

    Attributes:
        series: Stays the same object until the rows are forgotten.
        fingerprint: Of the parts that they were kept beside.
        makes_nodes: Whether any were kept with `unknown="new"`.
    """

    pieces: list[Piece]
    count: int
    series: object
    fingerprint: str
    makes_nodes: bool


class KeptRows:
    """Puts rows in an overlay, and also keeps them as they were given, for a model with other encoders.

    Attributes:
        count: How many rows there are.
    """

    def __init__(self, graph: Overlay, most: int) -> None:
        self._graph = graph
        self._most = most
        self.forget()

    def forget(self) -> None:
        self._graph.clear()
        self.count = 0
        self._joined: list[Piece] = []
        self._loose: list[Piece] = []
        self._series = object()
        self._makes_nodes = False
        self._carried: Snapshot | None = None

    def keep(self, given: Sequence[GivenRows], unknown: Unknown) -> list[str]:
        """Keep all rows or none. Returns remarks."""
        self._require_room(sum(len(table.rows) for table in given))
        return self._add(given, Rules(unknown, refuses_dangling=True))

    def snapshot(self) -> Snapshot:
        fingerprint = self._graph.manifest.fingerprint
        return Snapshot([*self._joined, *self._loose], self.count, self._series, fingerprint, self._makes_nodes)

    def carry(self, earlier: Snapshot) -> int:
        """Keep those of another model's rows that the parts lack, and that no earlier call took. Returns how many."""
        if self._carried and self._carried.series is not earlier.series:
            self.forget()
        done = self._carried.count if self._carried else 0
        manifest = self._graph.manifest
        given = []
        for name, table in earlier.pieces:
            table = table.filter(table[_NUMBER].to_numpy() >= done).drop_columns(_NUMBER)
            given += read_given(manifest, {name: table})[0]
        has_other_parts = earlier.fingerprint != manifest.fingerprint
        if has_other_parts:
            lacking = still_new(self._graph, [table.rows for table in given])
            given = [replace(table, rows=rows) for table, rows in zip(given, lacking, strict=True) if len(rows)]
        before = self.count
        self._add(given, Rules("new" if earlier.makes_nodes else "skip", skips_stored_edges=has_other_parts))
        self._carried = replace(earlier, pieces=[])
        return self.count - before

    def _add(self, given: Sequence[GivenRows], rules: Rules) -> list[str]:
        if not given:
            return []
        addition = resolve(self._graph, [table.rows for table in given], rules)
        self._require_room(sum(map(len, addition.lines)))
        pieces = []
        count = self.count
        for table, lines in zip(given, addition.lines, strict=True):
            raw = self._used_columns(table).take(lines - 1)
            pieces.append((table.name, raw.append_column(_NUMBER, pa.array(np.arange(count, count + len(raw))))))
            count += len(raw)

        self._graph.add(addition)
        self.count = count
        self._makes_nodes |= rules.unknown == "new"
        self._loose += pieces
        if len(self._loose) >= _LOOSE_PIECES:
            self._join_loose_pieces()
        return addition.remarks

    def _used_columns(self, table: GivenRows) -> pa.Table:
        header = table.raw.schema.names
        names = columns_of(self._graph.manifest, table.rows.index)
        parts = [part for name in names for part in {name, *name.split("|")}]  # a key may span several columns
        return table.raw.select(sorted({index for part in parts for index in matching_columns(header, part)}))

    def _require_room(self, rows: int) -> None:
        if self.count + rows > self._most:
            raise KeptRowsFull(
                f"The model keeps {self.count:,} rows, and {rows:,} more would pass its limit of {self._most:,}. "
                "Partition again with --like and load those parts, or raise `max_kept`."
            )

    def _join_loose_pieces(self) -> None:
        alike = defaultdict(list)
        for name, table in self._loose:
            alike[name, table.schema.remove_metadata()].append(table)
        self._joined += [(name, pa.concat_tables(tables).combine_chunks()) for (name, _), tables in alike.items()]
        self._loose = []
