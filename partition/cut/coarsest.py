"""Gathers the coarsest level on one worker, which cuts it with METIS and refines that cut."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphshard.common.arrays import windows
from graphshard.common.compiled.hashing import Purpose, mix_each, stream
from graphshard.partition.config.options import PartitionOptions
from graphshard.partition.cut.assignment import PART_DTYPE, deal_out
from graphshard.partition.cut.level import Level, read_only
from graphshard.partition.cut.metis import MetisGraph, run_metis
from graphshard.partition.cut.refine import part_loads, refine
from graphshard.partition.work import Work
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.ranges import Ranges

_WINDOW_ENTRIES = 1 << 20
_LOPSIDED = 1.1  # a part with this much of its fair share of training nodes calls for a second try


def cut_coarsest(level: Level, room: int, options: PartitionOptions, work: Work) -> np.ndarray:
    """The part of each of the level's nodes. A level larger than `room` is thinned out to a sample of its edges."""
    keep_rate = 1.0
    if level.size > room:
        own_weight = level.edge_weight.sum(dtype=np.int64) if len(level.edge_weight) else len(level.neighbour)
        keep_rate = room / 2 / max(work.group.sum(int(own_weight)), 1)
    pieces = work.group.gather((*_own_edges(level, keep_rate, work), level.loads))
    owner = None
    if pieces:
        whole = _joined(pieces, level.neighbour.dtype)
        del pieces
        owner = _cut_alone(whole, options, replace(work, group=Group()))
    return np.array(work.group.broadcast(owner))


def _own_edges(level: Level, keep_rate: float, work: Work) -> tuple[np.ndarray, np.ndarray]:
    """A number for the pair of each of this worker's entries, and its weight. Loops are left out.

    An entry stays with probability `keep_rate` for each unit of its weight. Both of its ends draw the same number.
    """
    pairs = [np.zeros(0, np.int64)]
    weights = [np.zeros(0, np.int32)]
    for start, stop in windows(level.indptr, _WINDOW_ENTRIES):
        entries = slice(level.indptr[start], level.indptr[stop])
        node = np.repeat(np.arange(start, stop) + level.nodes.first, np.diff(level.indptr[start : stop + 1]))
        other = level.neighbour[entries]
        weight = level.edge_weight[entries] if len(level.edge_weight) else np.ones(len(other), np.int32)
        is_kept = node != other
        if keep_rate < 1:
            draws = mix_each(0, np.minimum(node, other) * level.nodes.total + np.maximum(node, other))
            is_kept &= draws < keep_rate * 2.0**63 * weight.astype(np.float64)
        pairs.append((node * level.nodes.total + other)[is_kept])
        weights.append(weight[is_kept])
    return np.concatenate(pairs), np.concatenate(weights)


def _joined(pieces: Sequence[tuple[np.ndarray, ...]], dtype: np.dtype) -> Level:
    """All workers' pairs, weights and loads as a level without repeats, which METIS requires but does not check."""
    pairs, weights, loads = (np.concatenate(column) for column in zip(*pieces, strict=True))
    pairs, merged_into = np.unique(pairs, return_inverse=True)
    node, neighbour = np.divmod(pairs, len(loads))
    return Level(
        nodes=Ranges.even(Group(), len(loads)),
        entries=len(pairs),
        indptr=read_only(np.searchsorted(node, np.arange(len(loads) + 1))),
        neighbour=read_only(neighbour.astype(dtype)),
        edge_weight=read_only(np.bincount(merged_into, weights).astype(np.int32)),
        loads=read_only(loads),
    )


def _cut_alone(level: Level, options: PartitionOptions, work: Work) -> np.ndarray:
    """The better of one or two cuts. METIS balances one weight only, so it gets a sum of the loads."""
    parts = options.parts
    shares = level.loads * (parts / np.maximum(level.loads.sum(axis=0), 1))
    nodes, edges, seeds = shares.T
    owners = [_metis_cut(level, nodes + edges + seeds, options, work)]
    seed_counts = part_loads(level, owners[0], parts, work)[:, 2]
    if seed_counts.max() > max(_LOPSIDED * seed_counts.mean(), np.ceil(seed_counts.mean())):
        # The training nodes sit together. Moving just them afterwards may cut less than weighting them did.
        owners.append(_metis_cut(level, nodes + edges, options, work))
    qualities = [refine(level, owner, parts, stream(Purpose.CUT, options.seed), work) for owner in owners]
    return owners[qualities.index(min(qualities))]


def _metis_cut(level: Level, weight: np.ndarray, options: PartitionOptions, work: Work) -> np.ndarray:
    """The part of each node, with an even `weight` in each part, and a node in every one."""
    if not level.entries:
        return deal_out(np.argsort(weight, kind="stable"), options.parts)
    integer_weight = np.ceil(weight * (10 * len(weight) / options.parts))
    arrays = MetisGraph(level.indptr, level.neighbour, level.edge_weight, integer_weight)
    owner = run_metis(arrays, options.parts, options.seed, work.scratch).astype(PART_DTYPE)
    _fill_empty_parts(owner, level.loads[:, 1], options.parts)
    return owner


def _fill_empty_parts(owner: np.ndarray, degree: np.ndarray, parts: int) -> None:
    """Give each empty part a node of low degree, but never another part's first node."""
    empty = np.flatnonzero(np.bincount(owner, minlength=parts) == 0)
    if len(empty):
        _, firsts = np.unique(owner, return_index=True)
        spare = np.delete(np.arange(len(owner)), firsts)
        by_degree = spare[np.argsort(degree[spare], kind="stable")]
        owner[by_degree[: len(empty)]] = empty
