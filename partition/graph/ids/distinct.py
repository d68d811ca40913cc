"""The nodes of a type that has no table: the distinct IDs that edges name, in sorted order across the workers."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.partition.graph.ids.hash_table import indices_by_hash
from graphshard.partition.tables import ids
from graphshard.partition.workers.group import Group

_SAMPLES_PER_WORKER = 256


def sorted_ids(mentions: Iterable[pa.Array], group: Group, reserve: ids.Reserve | None = None) -> pa.Array:
    """This worker's run of the distinct IDs in all workers' `mentions`. An exchange.

    `reserve` is told now and then how many this worker holds so far.
    """
    if group.size == 1:
        return ids.sorted_distinct(mentions, reserve)
    distinct = ids.sorted_distinct(_dealt_by_hash(mentions, group), reserve)
    kind = ids.common_type([distinct] if len(distinct) else [], group)
    if distinct.type != kind:
        distinct = ids.sorted_distinct([distinct.cast(kind)])
    bounds = [0, *(_count_below(distinct, first) for first in _first_ids(distinct, group)), len(distinct)]
    # 7 and "7" had different hashes, and meet only here.
    return ids.sorted_distinct(group.all_to_all([distinct[start:stop] for start, stop in pairwise(bounds)]))


def _dealt_by_hash(mentions: Iterable[pa.Array], group: Group) -> Iterator[pa.Array]:
    """The pieces of all workers' `mentions` whose hash names this one."""
    for column in group.in_step((ids.distinct([each]) for each in mentions), pa.array([], pa.int64())):
        received = group.all_to_all([column.take(indices) for indices in indices_by_hash(column, group.size)])
        yield from filter(len, received)


def _first_ids(distinct: pa.Array, group: Group) -> list[pa.Scalar]:
    """The IDs at which the runs of all workers but the first begin, from samples of each one's sorted `distinct`."""
    sample = distinct.take(np.arange(0, len(distinct), len(distinct) // _SAMPLES_PER_WORKER + 1))
    samples = pa.concat_arrays(group.all_gather(sample)).sort()
    if not len(samples):
        return [pa.scalar(None, distinct.type)] * (group.size - 1)
    return [samples[group.share(len(samples), rank).start] for rank in range(1, group.size)]


def _count_below(column: pa.Array, bound: pa.Scalar) -> int:
    return int(pc.less(column, bound).true_count)
