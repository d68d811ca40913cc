"""Keeps the rows of --from in DuckDB, each with the node that it counts for, and answers for one window at a time."""

from collections.abc import Iterable

import duckdb
import numpy as np
import pyarrow as pa

from graphshard.partition.questions.rows import Events, Links
from graphshard.partition.questions.sql import LabelSql, quoted
from graphshard.partition.store.manifest import ALWAYS, NEVER

# Our own columns beside the user's.
_ROW = "graphshard row"
_NODE = "graphshard node"
_TIME = "graphshard time"
_KNOWN = "graphshard known"
_OWN = pa.schema(dict.fromkeys([_ROW, _NODE, _TIME, _KNOWN], pa.int64()))
_LINKS = pa.schema(dict.fromkeys(["start_node", "end_node", "known"], pa.int64()))
_SAMPLED_ROWS = 100_000


class Windows:
    """Call `add_rows`, then `link`, and then ask about windows.

    Attributes:
        rows: How many rows --from has.
        undated: How many of them have no time.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, schema: pa.Schema) -> None:
        """`schema` has the columns that the label reads."""
        self.rows = 0
        self.undated = 0
        self._database = database
        self._schema = pa.schema([*_OWN, *schema])
        self._has_two_ends = False

    def add_rows(self, pieces: Iterable[Events]) -> None:
        """Store the rows that have a time."""
        self._create("input", self._schema)
        for events in pieces:
            count = len(events.times.own)
            is_dated = events.times.own != NEVER
            own = {_ROW: np.arange(self.rows, self.rows + count), _TIME: events.times.own, _KNOWN: events.times.known}
            for nodes in events.nodes:
                table = pa.table({**own, _NODE: nodes.astype(np.int64), **events.columns})
                self._insert("input", table.select(self._schema.names).filter(is_dated))
            self._has_two_ends = len(events.nodes) > 1
            self.rows += count
            self.undated += count - int(np.count_nonzero(is_dated))

    def sampled_times(self) -> np.ndarray:
        """The times of evenly spaced rows. Call it before `link`."""
        stride = (self.rows - self.undated) // _SAMPLED_ROWS + 1
        return self._column(f"select {quoted(_TIME)} from input where rowid % {stride} = 0")

    def times_between(self, low: int, high: int) -> tuple[int, int, int]:
        """The first and the last time from `low` to `high`, and how many rows lie outside. Call it before `link`."""
        time = quoted(_TIME)
        inside = f"filter (where {time} between {low} and {high})"
        outside = f"filter (where {time} not between {low} and {high})"
        query = (
            f"select min({time}) {inside}, max({time}) {inside}, count(distinct {quoted(_ROW)}) {outside} from input"
        )
        ((first, last, strays),) = self._database.execute(query).fetchall()
        return first, last, strays

    def link(self, hops: list[Iterable[Links]], first_key: int, count: int) -> int:
        """Take each row along `hops` to the `count` nodes from `first_key` on. Returns how many rows reach none.

        From here on those nodes are numbered from 0. A row counts once for each that it reaches.
        """
        database = self._database
        database.execute(
            f"create table reach as select range + {first_key} as node, range as target, ({ALWAYS})::bigint as known "
            f"from range({count})"
        )
        for links in reversed(hops):
            self._extend_reach(links)

        row, node, time, known = map(quoted, _OWN.names)
        unlinked = self._column(f"select count(distinct {row}) from input anti join reach on {node} = reach.node")
        once = f"qualify row_number() over (partition by {row}, reach.target order by reach.known) = 1"
        database.execute(
            f"create table events as select input.* replace (reach.target as {node}, "
            f"greatest({known}, reach.known) as {known}) from input join reach on {node} = reach.node "
            f"{once if self._has_two_ends else ''} order by {time}, {row}"
        )
        database.execute("drop table input")
        database.execute("drop table reach")
        # One thread takes the rows in order. So sums are the same each time, and `first` and `last` go by time.
        database.execute("set threads = 1")
        database.execute("set lock_configuration = true")
        return int(unlinked[0])

    def labels(self, label: LabelSql, start: int, end: int) -> tuple[np.ndarray, pa.Array]:
        """The nodes that have rows from `start` up to `end`, and the label of each."""
        row, node, time, known = map(quoted, _OWN.names)
        rows = f"(select * exclude ({row}, {time}, {known}) from events where {time} >= {start} and {time} < {end})"
        with label.blamed():
            nodes, labels = self._database.sql(label.select(rows, node)).to_arrow_table().columns
        return nodes.to_numpy(), labels.combine_chunks()

    def active(self, start: int, end: int) -> np.ndarray:
        """The nodes that have a row from `start` on which is known before `end`."""
        _, node, time, known = map(quoted, _OWN.names)
        period = f"{time} >= {start} and {time} < {end} and {known} < {end}"
        return self._column(f"select distinct {node} from events where {period}")

    def _extend_reach(self, links: Iterable[Links]) -> None:
        """Make `reach` begin one hop earlier. Of several ways to one target, the first to be known counts."""
        self._create("hop", _LINKS)
        for piece in links:
            self._insert("hop", pa.table([piece.start, piece.end, piece.known], names=_LINKS.names))
        self._database.execute(
            "create or replace table reach as select start_node as node, target, min(greatest(hop.known, reach.known)) "
            "as known from hop join reach on end_node = reach.node group by start_node, target"
        )
        self._database.execute("drop table hop")

    def _create(self, name: str, schema: pa.Schema) -> None:
        self._database.from_arrow(schema.empty_table()).create(name)

    def _insert(self, name: str, table: pa.Table) -> None:
        self._database.from_arrow(table).insert_into(name)

    def _column(self, query: str) -> np.ndarray:
        return np.asarray(self._database.sql(query).to_arrow_table().column(0))
