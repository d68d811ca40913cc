"""Passes times along foreign keys: a row exists no earlier than the rows that it points at."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from graphshard.common.arrays import ArrayWriter
from graphshard.common.compiled.descendants import Children
from graphshard.partition.graph.clock import RowTimes
from graphshard.partition.graph.edges import EdgeRows, spill
from graphshard.partition.graph.nodes import NodeSet, key_starts, node_keys, own_starts, times_by_key
from graphshard.partition.store.manifest import ALWAYS, NEVER, index_dtype
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges

_BYTES_PER_LINK = 8


def timed_types(own: set[int], links: list[tuple[int, int]]) -> set[int]:
    """The node types that have times: those in `own`, and those whose `links`, as (from, to), lead to one of them."""
    timed = set(own)
    while True:
        heirs = {child for child, parent in links if parent in timed} - timed
        if not heirs:
            return timed
        timed |= heirs


def inherit_times(nodes: list[NodeSet], tables: list[EdgeRows], work: Work) -> None:
    """Set the `times` of every node type whose links lead to a type with times.

    A row with no time column takes the latest time that its keys lead to. That is unknown if one of those times is, if
    a key points at nothing, or if no key leads to a time. A row with a time of its own keeps it as a seed, but others
    see it only once all rows that it points at are known. An exchange.
    """
    links = [table for table in tables if table.is_link] + keys_of_junctions(nodes, tables)
    with_own_times = {index for index, node_set in enumerate(nodes) if node_set.times}
    timed = timed_types(with_own_times, [link.ends for link in links])
    links = [link for link in links if link.ends[1] in timed]
    if not links:
        return
    work.require_spare(_BYTES_PER_LINK * sum(map(len, links)), "the times that foreign keys pass on")

    starts = own_starts(nodes)
    keys = node_keys(nodes)
    before = times_by_key(nodes)
    heirs = timed - with_own_times
    is_heir = np.repeat([index in heirs for index in range(len(nodes))], np.diff(starts))
    own = _own_times(before.own, is_heir, [link for link in links if link.ends[0] in heirs], keys, work.scratch)

    # An unknown time says nothing about the rows that have one of their own.
    parents = _Parents(links, keys, work.scratch / "parents")
    known = parents.pass_on(np.where(before.known == NEVER, ALWAYS, before.known))
    known[own == NEVER] = NEVER

    for index in sorted({link.ends[0] for link in links}):
        span = slice(starts[index], starts[index + 1])
        node_set = nodes[index]
        node_set.times = RowTimes(
            spill([own[span]], work.scratch / f"inherited-own-{index}.npy", np.int64),
            spill([known[span]], work.scratch / f"inherited-known-{index}.npy", np.int64),
        )
        if index in heirs:
            work.remarks.append(_remark_on_heirs(node_set.name, node_set.rows.count(own[span] == NEVER)))
            continue
        delayed = node_set.rows.count(known[span] > before.known[span])
        if delayed:
            work.remarks.append(
                f"{delayed:,} row(s) of {node_set.name} point at a later row, so other seeds see them only after it."
            )


def keys_of_junctions(nodes: list[NodeSet], tables: list[EdgeRows]) -> list[EdgeRows]:
    """Foreign keys that were exported as edge tables, each turned to run from the row to its parent.

    They are those of an untimed table whose rows each have at most one edge to each of two or more other types, as an
    order line has one order and one product.
    """
    if not any(node_set.times for node_set in nodes):
        return []
    untimed = [table for table in tables if not (table.is_link or table.times) and len(set(table.ends)) == 2]
    flipped = [replace(table, pairs=table.pairs[:, ::-1], ends=table.ends[::-1]) for table in untimed]
    starts = key_starts(nodes)
    keys = []
    for index, node_set in enumerate(nodes):
        leaving = [table for table in (*untimed, *flipped) if table.ends[0] == index]
        if node_set.times or not node_set.has_table or len(leaving) < 2:
            continue
        to_one = [table for table in leaving if _is_to_one(table, int(starts[index]), node_set.rows)]
        if len({table.ends[1] for table in to_one}) >= 2:
            keys += to_one
    return keys


def _is_to_one(table: EdgeRows, first_source: int, sources: Ranges) -> bool:
    """Whether `table` has edges, and no two of them have the same source."""
    if not 0 < table.rows.total <= sources.total:
        return False
    is_source = np.zeros(sources.own_count, np.bool_)
    for rows in table.slices():
        source_rows = table.pairs[rows, 0] - first_source
        sources.reduce_at(np.logical_or, is_source, source_rows, np.ones(len(source_rows), np.bool_))
    return sources.count(is_source) == table.rows.total


def _own_times(own: np.ndarray, is_heir: np.ndarray, links: list[EdgeRows], keys: Ranges, scratch: Path) -> np.ndarray:
    """`own`, with a time for each row of a type that has no time column. `links` are those of such types."""
    if not links:
        return own
    parents = _Parents(links, keys, scratch / "parents-of-heirs")
    own = own.copy()
    for link in links:
        own[keys.positions(link.dangling)] = NEVER
    own = parents.pass_on(own)
    reaches_no_time = is_heir & (own == ALWAYS)
    if not keys.count(reaches_no_time):
        return own
    own[reaches_no_time] = NEVER
    return parents.pass_on(own)


def _remark_on_heirs(name: str, unknown: int) -> str:
    remark = f"Each row of {name} has the time of the latest row that its keys lead to."
    if unknown:
        remark += f" For {unknown:,} row(s) that is unknown: they are in no split, and no seed with a time sees them."
    return remark


class _Parents:
    """The nodes that each of this worker's nodes points at: near ones, which it holds too, and far ones."""

    def __init__(self, links: list[EdgeRows], keys: Ranges, folder: Path) -> None:
        """An exchange. The links go to scratch files in the new `folder`."""
        folder.mkdir()
        near = ArrayWriter(folder / "near.npy", index_dtype(keys.total), (2,))  # the positions of child and parent
        far = ArrayWriter(folder / "far.npy", index_dtype(keys.total), (2,))  # the child's, and the parent's key
        for link in links:
            for rows in link.slices():
                (pairs,) = keys.group.shuffle(keys.holders(link.pairs[rows, 0]), link.pairs[rows])
                is_near = keys.holders(pairs[:, 1]) == keys.group.rank
                near.append(keys.positions(pairs[is_near]))
                far.append(np.column_stack([keys.positions(pairs[~is_near, 0]), pairs[~is_near, 1]]))
        self._keys = keys
        self._far = far.finish()
        self._far_rows = Ranges.of(keys.group, len(self._far))
        self._near = Children(near.finish(), keys.own_count)

    def pass_on(self, times: np.ndarray) -> np.ndarray:
        """For each own node, the latest of `times` among itself and all nodes that its keys lead to. An exchange.

        Each round takes the times through any number of near links, and then through one far link.
        """
        raised = times.copy()
        is_news = times != ALWAYS
        while self._keys.count(is_news):
            self._near.raise_descendants(raised, is_news)
            is_news[:] = False
            for rows in self._far_rows.slices():
                children, parent_keys = self._far[rows].T
                parent_times = self._keys.take(raised, parent_keys)
                is_news[children[parent_times > raised[children]]] = True
                np.maximum.at(raised, children, parent_times)
        return raised
