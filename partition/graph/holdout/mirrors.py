"""Finds edge types that hold each other's edges again, mostly reversed, although graph.yaml does not say so."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphshard.common.compiled.hashing import mix, unit
from graphshard.common.compiled.kernel import kernel
from graphshard.errors import InputError
from graphshard.partition.graph.edge_types import EdgeTypes, with_reverses
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.store.manifest import Split, relations
from graphshard.partition.work import Work
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.ranges import Ranges

_SAMPLED_ROWS = 1 << 19
_TELLING_PAIRS = 20  # fewer may be shared by chance
_MOST_REMARKS = 3
# The shares of pairs from which one type is taken for another's mirror.
_SAME_EDGES = 0.5
_OTHER_WAY = 0.1  # between two node types, where a table has few other reasons to run backwards
_WITHIN_A_TABLE = 0.8  # in a knowledge graph, one relation often implies another


@dataclass(frozen=True)
class _Overlap:
    """What two edge types have in common, in distinct pairs of nodes."""

    first: int
    second: int
    shared: float  # in either direction
    flipped: float  # in opposite directions
    parallel: float  # in the same direction
    smaller: float  # the pairs of the type that has fewer
    larger: float

    @property
    def is_same_edges(self) -> bool:
        return self.shared >= _SAME_EDGES * self.larger

    @property
    def is_reversed(self) -> bool:
        """Two symmetric relations on the same nodes are not each other's reverses."""
        return self.flipped > 2 * self.parallel


def with_mirrors(numbering: EdgeTypes, tables: list[EdgeRows], test_from: int | None, work: Work) -> EdgeTypes:
    """`numbering`, changed so that a held-out edge takes its pair out of training in the types that mirror it.

    A type that is little but the reverse of another becomes its `reverse_of`. Rows from `test_from` on have no say.
    An exchange.
    """
    grouped = _with_groups(numbering, tables, test_from, work)
    return replace(grouped, facts=_fact_types(grouped, tables))


def _fact_types(numbering: EdgeTypes, tables: list[EdgeRows]) -> tuple[int, ...]:
    """The relations of knowledge graphs, except those that mirror another or have a reverse among the given rows.

    There a to b and b to a are two facts, and the user has given each its split. In any other table, both directions
    of a pair may well be one tie that is stored twice.
    """
    given = np.concatenate([np.empty(0, np.int64), *numbering.forward])
    is_alone = np.bincount(numbering.group[given], minlength=len(numbering.types))[numbering.group] == 1
    facts = []
    for table, forward in zip(tables, numbering.forward, strict=True):
        is_plain = not (table.spec.undirected or table.times or table.labels)
        if len(table.relations) > 1 and table.has_given_split and is_plain:
            facts += forward[is_alone[forward]].tolist()
    return tuple(facts)


def _with_groups(numbering: EdgeTypes, tables: list[EdgeRows], test_from: int | None, work: Work) -> EdgeTypes:
    types = numbering.types
    ends = Counter(frozenset((kind.src, kind.dst)) for kind in types if kind.reverse_of is None)
    if max(ends.values(), default=0) < 2:
        return numbering
    has_held_out = work.group.all_reduce(_types_with_held_out_edges(numbering, tables), np.logical_or)
    if not has_held_out.any():
        return numbering

    group = numbering.group.copy()
    origins: dict[int, int] = {}
    remarks = []
    for overlap in _overlaps(numbering, tables, test_from, work.group):
        origin, mirror = sorted((overlap.first, overlap.second), key=lambda index: not has_held_out[index])
        origin_table = tables[types[origin].edge_set]
        mirror_table = tables[types[mirror].edge_set]
        if not has_held_out[origin] or not _is_mirror(overlap, origin_table, mirror_table):
            continue
        found = f"Edge type {types[mirror].name!r} mirrors {types[origin].name!r}"
        if (origin_table.times is None) != (mirror_table.times is None):
            if overlap.is_same_edges and not (origin_table.is_link or mirror_table.is_link):
                raise InputError(
                    f"{found}, but only one of the two has times, so the other gives its future away. Give both a "
                    "`time`, or drop one of them."
                )
            continue
        group[group == group[mirror]] = group[origin]
        # A reverse is no target of its own, so a type stays one if the user gave it held-out edges.
        is_dispensable = not has_held_out[mirror] or (overlap.is_same_edges and not mirror_table.has_given_split)
        is_free = origin not in origins and mirror not in (*origins, *origins.values())
        if is_dispensable and is_free and _can_be_reverse(overlap, origin_table, mirror_table):
            origins[mirror] = origin
            remarks.append(f"{found}, so it is taken for its reverse, and held out with it.")
        else:
            remarks.append(f"{found}, so a pair that is held out in one is held out in both.")
    work.remarks += remarks[:_MOST_REMARKS]
    if len(remarks) > _MOST_REMARKS:
        work.remarks.append(f"So do {len(remarks) - _MOST_REMARKS:,} more pairs of edge types.")
    return replace(numbering, types=with_reverses(types, origins), group=group)


def _is_mirror(overlap: _Overlap, origin: EdgeRows, mirror: EdgeRows) -> bool:
    is_telling = overlap.flipped >= _TELLING_PAIRS
    if origin is mirror:
        return is_telling and overlap.is_reversed and overlap.flipped >= _WITHIN_A_TABLE * overlap.larger
    src, dst = origin.ends
    least_share = _SAME_EDGES if src == dst else _OTHER_WAY
    return overlap.is_same_edges or (is_telling and overlap.flipped >= least_share * overlap.smaller)


def _can_be_reverse(overlap: _Overlap, origin: EdgeRows, mirror: EdgeRows) -> bool:
    is_directed = not (origin.spec.undirected or mirror.spec.undirected)
    return overlap.is_reversed and is_directed and origin.ends == mirror.ends[::-1] and not mirror.is_link


def _types_with_held_out_edges(numbering: EdgeTypes, tables: list[EdgeRows]) -> np.ndarray:
    """For each edge type, whether it or one of its reverses has a val or test edge among this worker's rows."""
    relation = relations(numbering.types)
    has_held_out = np.zeros(len(relation), np.bool_)
    for table, forward in zip(tables, numbering.forward, strict=True):
        for rows in table.slices():
            held_out = table.relation[rows][table.split[rows] >= Split.VAL]
            has_held_out[relation[forward[held_out]]] = True
    return has_held_out


def _overlaps(numbering: EdgeTypes, tables: list[EdgeRows], test_from: int | None, group: Group) -> list[_Overlap]:
    """The overlap of each two types that share pairs, largest first, from a sample that is the same for all types."""
    rate = min(_SAMPLED_ROWS / sum(table.rows.total for table in tables), 1.0)
    is_forward = np.array([kind.reverse_of is None for kind in numbering.types])
    sampled = []
    for table, forward in zip(tables, numbering.forward, strict=True):
        rows = _sampled_rows(table.pairs, rate, 4 * _SAMPLED_ROWS)
        earlier = Ranges.of(group, len(rows)).first
        rows = rows[: max(4 * _SAMPLED_ROWS - earlier, 0)]
        if table.times and test_from is not None:
            rows = rows[table.times.own[rows] < test_from]
        sampled += group.all_gather(np.column_stack([forward[table.relation[rows]], table.pairs[rows]]))
    edges = np.concatenate(sampled)
    edge_type, src, dst = edges[is_forward[edges[:, 0]]].T
    if not len(edge_type):
        return []

    pair = np.unique(np.minimum(src, dst) << 32 ^ np.maximum(src, dst), return_inverse=True)[1]
    shape = (len(is_forward), 2 * len(pair))
    unordered = _incidence(edge_type, pair, shape)
    as_given = _incidence(edge_type, 2 * pair + (src < dst), shape)
    reversed_ = _incidence(edge_type, 2 * pair + (src > dst), shape)
    sizes = np.ravel(unordered.sum(axis=1)) / rate
    shared = (unordered @ unordered.T).tocoo()
    flipped = (as_given @ reversed_.T).todok()
    parallel = (as_given @ as_given.T).todok()

    # Most relations of a knowledge graph share a few pairs.
    is_notable = shared.data / rate >= _OTHER_WAY * np.minimum(sizes[shared.row], sizes[shared.col])
    chosen = np.flatnonzero((shared.row < shared.col) & is_notable)
    overlaps = []
    for index in chosen[np.argsort(-shared.data[chosen], kind="stable")]:
        first = int(shared.row[index])
        second = int(shared.col[index])
        smaller, larger = sorted(sizes[[first, second]])
        overlap = _Overlap(
            first=first,
            second=second,
            shared=shared.data[index] / rate,
            flipped=flipped[first, second] / rate,
            parallel=parallel[first, second] / rate,
            smaller=smaller,
            larger=larger,
        )
        overlaps.append(overlap)
    return overlaps


def _incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Any:
    """A sparse matrix with a 1 at each of the positions, however often it is given."""
    import scipy.sparse

    return scipy.sparse.csr_array((np.ones(len(rows), np.bool_), (rows, columns)), shape).astype(np.int32)


@kernel
def _sampled_rows(pairs: np.ndarray, rate: float, most: int) -> np.ndarray:
    """Up to `most` rows that are no self loops. Whether a row is chosen depends on its unordered pair alone."""
    rows = np.empty(min(len(pairs), most), np.int64)
    count = 0
    for row in range(len(pairs)):
        low = min(pairs[row, 0], pairs[row, 1])
        high = max(pairs[row, 0], pairs[row, 1])
        if count < most and low != high and unit(mix(mix(0, low), high)) < rate:
            rows[count] = row
            count += 1
    return rows[:count]
