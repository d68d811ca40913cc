"""Divides labelled nodes and edges into train, val and test: by time where they have times, and else at random."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from graphshard.common.compiled.hashing import Purpose, mix_each, stream
from graphshard.errors import InputError
from graphshard.partition.config.options import PartitionOptions
from graphshard.partition.graph.edges import EdgeRows, spill
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.store.manifest import ALWAYS, NEVER, Clock, Split
from graphshard.partition.targets.splits import draw_edge_split, draw_node_split
from graphshard.partition.targets.time_splits import TimePieces, TimeSplit, split_by_source, split_by_time
from graphshard.partition.work import Work
from graphshard.partition.workers.ranges import Ranges

_BYTES_TO_SPLIT_BY_SOURCE = 100  # for each row
_NO_TIMES = "Give --time, or `time` in graph.yaml."


def split_graph(
    nodes: list[NodeSet], tables: list[EdgeRows], clock: Clock | None, options: PartitionOptions, work: Work
) -> tuple[list[EdgeRows], Clock | None]:
    """Set each node type's `split`, and return the tables with theirs and the clock with its times. An exchange."""
    splitter = _Splitter(nodes, clock, options, work)
    splitter.split_nodes()
    tables = splitter.split_edges(tables)

    for node_set in nodes:
        _unsplit_undated_nodes(node_set)
    tables = [_unsplit_undated_edges(table, index, work) for index, table in enumerate(tables)]

    has_times = any(node_set.times for node_set in nodes) or any(table.times for table in tables)
    if clock is None or not has_times:
        return tables, None
    tables = [replace(table, order=None) for table in tables]  # the stored times are the clock's
    return tables, _with_split_times(clock, splitter.time_splits)


class _Splitter:
    def __init__(self, nodes: list[NodeSet], clock: Clock | None, options: PartitionOptions, work: Work) -> None:
        self._nodes = nodes
        self._clock = clock
        self._options = options
        self._work = work
        self._at_given_times = clock is not None and clock.held_out_from is not None
        self.time_splits: list[TimeSplit] = []

    def split_nodes(self) -> None:
        options = self._options
        labelled = [node_set for node_set in self._nodes if node_set.labels]
        if self._at_given_times:
            self._split_nodes_by_time([each for each in labelled if each.times and not each.has_split()], None)
        if not options.split:
            return
        by_time = []
        for node_set in labelled:
            assert node_set.labels
            if node_set.has_split():
                raise InputError(f"{node_set.origin} has a split already. Drop --split, or drop that split.")
            if node_set.times and options.split_by != "random":
                by_time.append(node_set)
            elif options.split_by == "time":
                raise InputError(f"--split-by time needs times for {node_set.name}. {_NO_TIMES}")
            else:
                eligible = node_set.labels.known
                if node_set.times:
                    eligible = eligible & (node_set.times.own != NEVER)
                state = stream(Purpose.NODE_SPLIT, options.seed)
                node_set.split = draw_node_split(eligible, options.split, state, self._work.group)
        self._split_nodes_by_time(by_time, options.split)

    def split_edges(self, tables: list[EdgeRows]) -> list[EdgeRows]:
        shares = self._options.edge_split
        split_by = self._options.split_by
        if not shares and not self._at_given_times:
            return tables
        chosen = [table for table in tables if table.is_splittable]
        has_own_times = any(table.times for table in chosen)
        has_timed_ends = any(self._nodes[end].times for table in chosen for end in table.ends)
        if self._at_given_times or (split_by in (None, "time") and (has_own_times or has_timed_ends)):
            return self._split_edges_by_time(tables, has_own_times, has_timed_ends)

        assert shares
        if split_by == "source-time" and has_own_times:
            return [self._split_by_source(table, index, shares) for index, table in enumerate(tables)]
        if split_by in ("time", "source-time"):
            raise InputError(
                f"--split-by {split_by} with --edge-split needs an edge table that has times and no split yet. "
                + _NO_TIMES
            )
        state = stream(Purpose.EDGE_SPLIT, self._options.seed)
        ends = np.cumsum(shares)
        return self._with_splits(tables, lambda index, rows: draw_edge_split(tables[index].pairs[rows], ends, state))

    def _choose_times(self, pieces: TimePieces, shares: list[float] | None, what: str) -> TimeSplit:
        """The times at which to cut `pieces`: those that give `shares`, or else --val-from and --test-from."""
        clock = self._clock
        assert clock
        group = self._work.group
        split = split_by_time(pieces, shares, clock, what, group) if shares else TimeSplit.of_clock(clock)
        sizes = split.sizes(pieces, group)
        if any(sizes) and not sizes[0] and not shares:
            raise InputError(
                f"None of the {what} precede {clock.format(split.train_end)}, so there is nothing to train on. The "
                f"graph's times begin at {clock.format(clock.earliest)}. Give a later --val-from or --test-from."
            )
        self._work.remarks.append(split.describe(sizes, clock, what))
        self.time_splits.append(split)
        return split

    def _split_nodes_by_time(self, chosen: list[NodeSet], shares: list[float] | None) -> None:
        """All types are cut at the same times, or one would show another's future."""
        if not chosen:
            return
        split = self._choose_times(lambda: chain(*map(_labelled_times, chosen)), shares, "labelled nodes")
        for node_set in chosen:
            node_set.split = np.concatenate([np.zeros(0, np.uint8), *map(split.of, _labelled_times(node_set))])

    def _split_edges_by_time(self, tables: list[EdgeRows], has_own_times: bool, has_timed_ends: bool) -> list[EdgeRows]:
        """All tables are cut at the same times. If none has times of its own, an edge is as old as its newer end."""
        assert self._clock
        scratch = self._work.scratch
        with_ends = [table.times_with_ends(self._nodes, scratch / f"ends-{i}.npy") for i, table in enumerate(tables)]
        if not has_own_times and not has_timed_ends:
            return self._hide_from(self._clock.held_out_from, tables, with_ends)

        def times_of(index: int, rows: slice) -> np.ndarray:
            return tables[index].own_times(rows) if has_own_times else with_ends[index][rows]

        chosen = [i for i, table in enumerate(tables) if table.is_splittable and (table.times or not has_own_times)]
        labelled = [index for index in chosen if tables[index].labels]

        def pieces() -> Iterator[np.ndarray]:
            for index in labelled or chosen:
                labels = tables[index].labels
                for rows in tables[index].slices():
                    times = times_of(index, rows)
                    yield times[labels.known[rows]] if labels else times

        split = self._choose_times(pieces, self._options.edge_split, "labelled edges" if labelled else "edges")
        tables = self._with_splits(tables, lambda index, rows: split.of(times_of(index, rows)))
        return self._hide_from(split.train_end, tables, with_ends)

    def _with_splits(self, tables: list[EdgeRows], split_of: Callable[[int, slice], np.ndarray]) -> list[EdgeRows]:
        """`tables`, where each that may be split has the splits that `split_of` gives for its index and some rows."""
        changed = list(tables)
        for index, table in enumerate(tables):
            if table.is_splittable:
                changed[index] = table.with_split(partial(split_of, index), self._work.scratch / f"split-{index}.npy")
        return changed

    def _hide_from(self, time: int | None, tables: list[EdgeRows], with_ends: list[np.ndarray]) -> list[EdgeRows]:
        """Hide every row from `time` on from training, in tables that are only context too: degrees would count it."""

        def hidden_rows(index: int) -> Iterator[np.ndarray]:
            table = tables[index]
            has_real_split = table.is_splittable or table.has_given_split
            for rows in table.slices():
                is_target = (table.split[rows] == Split.TRAIN) & has_real_split
                yield (with_ends[index][rows] >= time) & ~is_target

        return [
            replace(table, hidden=spill(hidden_rows(index), self._work.scratch / f"hidden-{index}.npy", np.bool_))
            for index, table in enumerate(tables)
        ]

    def _split_by_source(self, table: EdgeRows, index: int, shares: list[float]) -> EdgeRows:
        """One source's held-out edges may be older than another's training edges, so times become a mere order."""
        work = self._work
        path = work.scratch / f"split-{index}.npy"
        if not table.is_splittable:
            return table
        if table.times is None:
            return table.with_split(lambda rows: np.zeros_like(table.split[rows]), path)
        work.require_spare(_BYTES_TO_SPLIT_BY_SOURCE * len(table), f"{table.name} for --split-by source-time")
        split = _split_at_sources(table, shares)
        counts = _counts(split, table.rows)[Split.TRAIN :]
        if (np.array(shares) > 0)[counts == 0].any():
            raise InputError(
                f"--split-by source-time leaves a split of {table.name} empty: each source has too few distinct "
                "times. Change the shares, or use --split-by time."
            )
        work.remarks.append(
            f"Split each source's {table.name} edges by time: train/val/test {'/'.join(f'{n:,}' for n in counts)}. "
            "A model sees the training edges and their order, and no others."
        )
        hidden = spill([split != Split.TRAIN], work.scratch / f"hidden-{index}.npy", np.bool_)
        ordered = replace(table, times=None, time_column="", order=table.times.own, hidden=hidden)
        return ordered.with_split(split.__getitem__, path)


def _split_at_sources(table: EdgeRows, shares: list[float]) -> np.ndarray:
    """The own rows' split by each source's times. All edges of a source go to one worker, which splits them."""
    assert table.times
    group = table.rows.group
    if not table.rows.total:
        return np.zeros(0, np.uint8)
    received = []
    for rows in table.slices():
        sources = table.pairs[rows, 0]
        holders = mix_each(0, sources.astype(np.int64)) % group.size
        received.append(group.shuffle(holders, table.rows.numbers(rows), sources, table.times.own[rows]))
    numbers, sources, times = map(np.concatenate, zip(*received, strict=True))
    received.clear()
    found = split_by_source(sources, times, shares)
    split = np.zeros(len(table), np.uint8)
    for rows in Ranges.of(group, len(found)).slices():
        table.rows.reduce_at(np.maximum, split, numbers[rows], found[rows])
    return split


def _labelled_times(nodes: NodeSet) -> Iterator[np.ndarray]:
    """In pieces, each node's own time if it has a label, and else `ALWAYS`, which no split takes."""
    assert nodes.times and nodes.labels
    for rows in nodes.rows.slices():
        yield np.where(nodes.labels.known[rows], nodes.times.own[rows], ALWAYS)


def _unsplit_undated_nodes(nodes: NodeSet) -> None:
    """A node whose time is unknown has no past to learn from or to be judged on."""
    if nodes.times:
        split = nodes.split * (nodes.times.own != NEVER)
        _require_same_splits(_counts(nodes.split, nodes.rows), _counts(split, nodes.rows), nodes.origin)
        nodes.split = split


def _unsplit_undated_edges(table: EdgeRows, index: int, work: Work) -> EdgeRows:
    if table.times is None:
        return table
    if not work.group.any(any((table.own_times(rows) == NEVER).any() for rows in table.slices())):
        return table
    path = work.scratch / f"dated-split-{index}.npy"
    dated = table.with_split(lambda rows: table.split[rows] * (table.own_times(rows) != NEVER), path)
    if table.has_given_split:
        _require_same_splits(_counts(table.split, table.rows), _counts(dated.split, table.rows), table.name)
    return dated


def _counts(split: np.ndarray, rows: Ranges) -> np.ndarray:
    """How many rows of all workers each split has."""
    counts = np.zeros(len(Split), np.int64)
    for piece in rows.slices():
        counts += np.bincount(split[piece], minlength=len(Split))
    return rows.group.all_reduce(counts)


def _require_same_splits(before: np.ndarray, after: np.ndarray, origin: str) -> None:
    """Raise if leaving out the rows with no time has emptied a split. Both arrays count the rows of each."""
    for split in (Split.TRAIN, Split.VAL, Split.TEST):
        if before[split] and not after[split]:
            raise InputError(
                f"No row in the {split.name.lower()} split of {origin} has a time, so nothing is known to precede "
                "them. Fill in their times, or partition without times."
            )


def _with_split_times(clock: Clock, splits: list[TimeSplit]) -> Clock:
    """`clock`, with the times at which the first of `splits` begins validation and test."""
    if clock.held_out_from is not None:
        return clock
    val_from = min((split.train_end for split in splits if split.train_end < split.val_end), default=None)
    test_from = min((split.val_end for split in splits if split.val_end < split.test_end), default=None)
    if val_from is not None and test_from is not None:
        val_from = min(val_from, test_from)
    return clock.model_copy(update={"val_from": val_from, "test_from": test_from})
