"""Foreign keys as edges: from each row of a node table to the node that one of its columns names."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.common.arrays import ArrayWriter
from graphshard.errors import InputError
from graphshard.partition.config.spec import EdgeSpec, link_name
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.ids.finder import IdFinder, answering
from graphshard.partition.graph.nodes import NodeSet, key_starts
from graphshard.partition.graph.readers.edge_reader import Finders
from graphshard.partition.graph.readers.key_columns import Keys
from graphshard.partition.graph.readers.node_reader import NodeReader
from graphshard.partition.store.manifest import Split, index_dtype
from graphshard.partition.tables import ids
from graphshard.partition.tables.table import place_among
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges

_NO_KEY = -2
_DANGLING = -1
_MOST_DANGLING = 0.9  # of a column's keys; with more, it is taken for the wrong column
_TELLING_KEYS = 20


class LinkReader:
    """Turns one entry of `links` into edges, once its node table has been read. Reading it is an exchange."""

    def __init__(self, source: NodeReader, column: str, ends: tuple[int, int], is_target: bool) -> None:
        """Only with `is_target` are the edges split, and so learned by link prediction."""
        assert source.table is not None
        self.name = link_name(source.name, column)
        self.ends = ends
        self.spec = EdgeSpec.model_validate({"file": source.table.name, "reverse": True})
        self.is_text = source.is_text
        self.about_rows = source.about_rows
        self.is_splittable = is_target
        self._source = source
        self._table = source.table
        self._column = column
        self._source_keys = np.zeros(0, np.int64)
        self._first_own_key = 0

    def place(self, position: int) -> str:
        """The file and line of one of this worker's edges. It reads them again, so use it only for errors."""
        return self._place_of(int(self._source_keys[position]) - self._first_own_key)

    def end_ids(self, node_type: int) -> Iterator[pa.Array]:
        """Yield every ID of this node type that the column names in this worker's rows."""
        if node_type == self.ends[1]:
            for _, keys in self._source.keys.given(self._column):
                yield keys

    def read(self, nodes: list[NodeSet], finders: Finders, work: Work, stage: str) -> EdgeRows:
        """The edges from this worker's nodes, from this run or from the finished `stage` of an earlier one."""
        source_type = self.ends[0]
        self._first_own_key = int(key_starts(nodes)[source_type]) + nodes[source_type].rows.first
        edges = work.stages.run(stage, partial(self._read, nodes, finders, work))
        self._source_keys = edges.pairs[:, 0]
        return edges

    def _read(self, nodes: list[NodeSet], finders: Finders, work: Work, folder: Path) -> EdgeRows:
        source_type, target_type = self.ends
        sources = nodes[source_type].rows
        target_row = self._look_up(sources, nodes[target_type], finders(target_type), work)
        starts = key_starts(nodes)
        writer = ArrayWriter(folder / "pairs.npy", index_dtype(starts[-1]), (2,))
        for piece in sources.slices():
            linked = piece.start + np.flatnonzero(target_row[piece] >= 0)
            target_keys = target_row[linked].astype(np.int64) + starts[target_type]
            writer.append(np.column_stack([linked + self._first_own_key, target_keys]))

        split = Split.TRAIN if self.is_splittable else Split.NONE
        return EdgeRows(
            name=self.name,
            spec=self.spec,
            ends=self.ends,
            rows=Ranges.of(work.group, writer.rows),
            relations=[self.name],
            pairs=writer.finish(),
            relation=np.zeros(writer.rows, np.uint16),
            split=np.full(writer.rows, split, np.uint8),
            is_splittable=self.is_splittable,
            is_link=True,
            dangling=np.flatnonzero(target_row == _DANGLING) + self._first_own_key,
        )

    def _place_of(self, position: int) -> str:
        return place_among(self._table.own_chunks([self._column]), position)

    def _look_up(self, sources: Ranges, targets: NodeSet, finder: IdFinder, work: Work) -> np.ndarray:
        """For each own row of the table: the row of `targets` that its key names, `_NO_KEY` or `_DANGLING`."""
        target_row = np.full(sources.own_count, _NO_KEY, np.int32)
        lost: list[pa.Array] = []
        with answering(finder) as requests:
            for rows, keys in self._source.keys.given(self._column):
                found = finder.rows_of(keys, requests)
                target_row[rows] = found
                if (found < 0).any():
                    lost.append(keys.filter(found < 0))
            if targets.ids.is_text:
                for rows, keys in self._source.keys.doubtful(self._column):
                    found = finder.rows_of(keys, requests)
                    target_row[rows[found >= 0]] = found[found >= 0]
        work.advance(sources.own_count)

        empty = sources.count(target_row == _NO_KEY)
        if work.group.any(bool(lost)):
            dangling = (np.flatnonzero(target_row == _DANGLING), ids.concatenate(lost, work.group))
            work.remarks.append(self._review_dangling(dangling, sources.total - empty, targets))
        if empty:
            work.remarks.append(f"{self._table.name}: {empty:,} row(s) have no {self._column!r}, and so no such edge.")
        return target_row

    def _review_dangling(self, dangling: Keys, given: int, targets: NodeSet) -> str:
        """A remark on the keys that point at nothing. Raises if they seem to be miswritten, and not stale."""
        rows, keys = dangling
        lost = Ranges.of(targets.rows.group, len(rows))

        def describe(index: int) -> tuple[str, int | str]:
            return self._place_of(int(rows[index])), keys[index].as_py()

        near = IdFinder(_plain_spelling(targets.ids.own), targets.rows).rows_of_all(_plain_spelling(keys))
        first = lost.first_where(near >= 0)
        if first is not None:
            place, key = lost.about(first, describe)
            meant = targets.ids.at(lost.about(first, lambda index: int(near[index])))
            raise InputError(
                f"{place}: {self._column} is {key!a}, and {targets.origin} has {meant!a} ({lost.count(near >= 0):,} "
                "such key(s) in all). IDs must match exactly. If they are the same, write them alike; if not, leave "
                "the key empty."
            )
        place, key = lost.about(0, describe)
        count = f"{lost.total:,} of {given:,} keys in column {self._column!r} point at no {targets.name}"
        example = f"The first is {key!r}, at {place}."
        if lost.total >= _TELLING_KEYS and lost.total > _MOST_DANGLING * given:
            raise InputError(
                f"{count}. {example} Check that `links` and `id` name the right columns. If those rows are really "
                "gone, leave the keys empty, or drop the link."
            )
        return f"{count}, and give no edge. {example}"


def _plain_spelling(column: pa.Array) -> pa.Array:
    """IDs as text without what exports tend to change: case, Unicode form, outer spaces, and zeros around a number."""
    text = pc.utf8_normalize(column.cast(pa.large_string()), "NFKD")
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    return pc.replace_substring_regex(text, r"^\+?0*(\d+?)(?:\.0*)?$", r"\1")
