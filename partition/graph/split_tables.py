"""Applies `--split-by time` and `source-time` to a graph's tables."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.graph.edges import EdgeReader, EdgeRows
from graphshard.partition.graph.links import LinkReader
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.store.manifest import Clock, Split
from graphshard.partition.targets.time_splits import TimeSplit, split_by_source, split_by_time
from graphshard.partition.work import Work

Readers = list[EdgeReader | LinkReader]
_BYTES_TO_SPLIT_BY_SOURCE = 100  # for each row


def split_nodes_by_time(nodes: list[NodeSet], shares: list[float], clock: Clock, work: Work) -> None:
    labelled = [(kind, kind.time, kind.labels.known) for kind in nodes if kind.labels and kind.time is not None]
    split = split_by_time([(time, known) for _, time, known in labelled], shares, clock, "labelled nodes")
    for kind, time, known in labelled:
        kind.split = split.of(time) * known
    work.remarks.append(split.remark)


def split_edges_by_time(
    readers: Readers, tables: list[EdgeRows], shares: list[float], clock: Clock, work: Work
) -> list[EdgeRows]:
    """All tables are cut at the same times, or one would show another's future. Labelled edges set them, if any."""
    is_open = [not reader.has_own_split for reader in readers]
    timed = [(t.time, t.labels) for t, chosen in zip(tables, is_open, strict=True) if chosen and t.time is not None]
    labelled = [(time, labels.known) for time, labels in timed if labels]
    what = "labelled edges" if labelled else "edges"
    every = [(time, None) for time, _ in timed]
    split = split_by_time(labelled if labelled else every, shares, clock, what)
    work.remarks.append(split.remark)
    return [
        table.with_split(partial(_split_of_rows, table, split), work.scratch / f"time-split-{i}.npy")
        if chosen
        else table
        for i, (table, chosen) in enumerate(zip(tables, is_open, strict=True))
    ]


def split_edges_by_source(readers: Readers, tables: list[EdgeRows], shares: list[float], work: Work) -> list[EdgeRows]:
    return [
        _split_by_source(reader, table, shares, work.scratch / f"source-split-{i}.npy", work)
        for i, (reader, table) in enumerate(zip(readers, tables, strict=True))
    ]


def _split_by_source(
    reader: EdgeReader | LinkReader, table: EdgeRows, shares: list[float], path: Path, work: Work
) -> EdgeRows:
    """One source's held-out edges may be older than another's training edges, so the table keeps no times."""
    if not isinstance(reader, EdgeReader) or reader.has_own_split:
        return table
    if table.time is None:
        return table.with_split(lambda rows: np.zeros_like(table.split[rows]), path)
    reader.forget_time()
    work.require_spare(_BYTES_TO_SPLIT_BY_SOURCE * len(table.time), f"{table.name} for --split-by source-time")
    split = split_by_source(table.pairs[:, 0], table.time, shares)
    counts = np.bincount(split, minlength=len(Split))[Split.TRAIN :]
    if (np.array(shares) > 0)[counts == 0].any():
        raise InputError(
            f"--split-by source-time leaves a split of {table.name} empty: each source has too few distinct times. "
            "Change the shares, or use --split-by time."
        )
    work.remarks.append(
        f"Split each source's {table.name} edges by time: train/val/test {'/'.join(f'{n:,}' for n in counts)}. "
        "Their times are not stored, so a model sees the training edges, and no others."
    )
    return replace(table, time=None).with_split(split.__getitem__, path)


def _split_of_rows(table: EdgeRows, split: TimeSplit, rows: slice) -> np.ndarray:
    return np.zeros_like(table.split[rows]) if table.time is None else split.of(table.time[rows])
