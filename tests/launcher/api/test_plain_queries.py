"""The short way to read a few plain times gives what the long way does, or steps aside."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from graphshard.partition.config.sources import Frame
from graphshard.partition.store.manifest import Clock
from graphshard.partition.tables.table import Table
from graphshard.partition.values.seed_times import plain_ticks, read_seed_ticks

NOW = 1_700_000_000
TIMES = [
    *(0, 1, 7, -3, 0.1, 2.5, 1234567.891, 20240131, 20240131120000, float("nan"), float("inf"), True),
    *(NOW, NOW + 0.1, NOW + 1 / 3, NOW * 1000 + 1, NOW * 1000 + 0.5, NOW * 10**9 + 1, 253402300799),
    *("2024-06-01", "2024-06-01 12:30", "2024-06-01T12:30:05.25Z", "2024-06-01T12:30:05.000001", "2024-06-01T24:00"),
    *("2024-02-30", "2024-06-01 12:30:00+02:00", "2038-01-19", "1970-01-01", "01/06/2024", "17", ""),
]


@pytest.mark.parametrize(
    ("kind", "unit", "decimals", "latest", "plain"),
    [
        ("date", "s", 0, NOW, 7),
        ("date", "s", 6, NOW, 7),
        ("number", "s", 5, NOW, 7),
        ("number", "ms", 0, NOW * 1000, 6),
        ("number", "ns", 0, NOW * 10**9, 5),
        ("number", None, 2, 100, 5),
        ("number", "ms", 15, 100, 4),
    ],
)
def test_plain_times(kind, unit, decimals, latest, plain):
    ticks = latest * 10**decimals
    clock = Clock(kind=kind, unit=unit, decimals=decimals, earliest=ticks * 9 // 10, latest=ticks)
    taken = [time for time in TIMES if plain_ticks([time], clock) is not None]
    assert len(taken) == plain
    for time in taken:
        table = Table(Path(), Frame(pa.table({"time": [time]})), ["time"], None)
        (chunk,) = table.chunks(["time"])
        assert np.array_equal(plain_ticks([time], clock), read_seed_ticks(chunk, "time", clock)), time
        assert not table.remarks()
