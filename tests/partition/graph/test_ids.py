"""An ID's row, from whichever worker has it, is the one that a Python dict gives."""

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from graphshard.partition.graph.ids import hash_table
from graphshard.partition.graph.ids.distinct import sorted_ids
from graphshard.partition.graph.ids.finder import IdFinder
from graphshard.partition.workers.ranges import Ranges
from tests.workers import on_workers

INTEGERS = st.lists(st.one_of(st.integers(-3, 8), st.sampled_from([-(2**63), 2**63 - 1])), max_size=12)
RUNS = st.builds(lambda first, count: list(range(first, first + count)), st.integers(-3, 3), st.integers(0, 8))
TEXTS = st.lists(st.sampled_from(["1", "2", "02", "-3", "a", "ab", "é", str(2**63), str(2**70)]), max_size=12)
COLUMNS = st.one_of(
    st.one_of(INTEGERS, RUNS).map(lambda values: pa.array(values, pa.int64())),
    TEXTS.map(lambda values: pa.array(values, pa.large_string())),
    st.lists(st.sampled_from([1, 2, 2**63, 2**64 - 1])).map(lambda values: pa.array(values, pa.uint64())),
)


def own_share(column, group):
    share = group.share(len(column))
    return column[share.start : share.stop]


@settings(max_examples=80)
@given(COLUMNS, COLUMNS, st.sampled_from([1, 3]))
def test_rows_and_repeats(known, asked, hosts):
    def find(group):
        own = own_share(known, group)
        finder = IdFinder(own, Ranges.of(group, len(own)))
        return finder.rows_of_all(asked[group.rank :]).tolist(), finder.distinct, finder.first_repeat

    names = [str(name) for name in known.to_pylist()]
    rows = [names.index(name) if name in names else -1 for name in map(str, asked.to_pylist())]
    repeat = next(((names.index(name), row) for row, name in enumerate(names) if names.index(name) < row), None)
    assert on_workers(hosts, find) == [(rows[rank:], len(set(names)), repeat) for rank in range(hosts)]


def test_texts_with_the_same_hash_are_told_apart(monkeypatch):
    monkeypatch.setattr(hash_table, "_hash_text", lambda offsets, letters: np.zeros(len(offsets) - 1, np.int64))
    table = hash_table.HashTable(pa.array(["a", "ab", "b", "ab"], pa.large_string()))
    assert table.indices_of(pa.array(["b", "ab", "ac", "a"], pa.large_string())).tolist() == [2, 1, -1, 0]
    assert table.repeats.tolist() == [3]


@settings(max_examples=40)
@given(st.lists(COLUMNS.filter(len), min_size=3, max_size=3))
def test_mentioned_ids_are_sorted_across_the_workers(columns):
    values = [value for column in columns for value in column.to_pylist()]
    has_text = any(isinstance(value, str) for value in values)
    is_text = has_text or (min(values) < 0 and pa.uint64() in {column.type for column in columns})
    runs = on_workers(3, lambda group: sorted_ids([columns[group.rank]], group))
    assert pa.concat_arrays(runs).to_pylist() == sorted(set(map(str, values) if is_text else values))
