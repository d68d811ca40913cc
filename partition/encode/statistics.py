"""Statistics of a stream, in bounded memory, that depend neither on the order of its values nor on who saw which."""

import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.partition.store.encoders import Profile
from graphshard.partition.workers.group import Group

_LIMB_BITS = 18  # three hold a float's mantissa, and their products can be summed over 2**24 rows
_ROWS_AT_ONCE = 1 << 24
_LEAST_EXPONENT = -1073  # that `frexp` gives
_UNITS_IN_ONE = 1 << (53 - _LEAST_EXPONENT)  # every float is a whole number of these units

_BUCKETS = 2048
_KNOT_SCORES = np.linspace(-3, 3, 25)
_DECILES = np.arange(10) / 10

_COUNTERS = 65_536
_COMMON_SHARE = 1000  # a value is common from one occurrence in this many
_RAREST_SHARE = 50_000  # and rare below one in this many, which must be less than _COUNTERS


class Mergeable(Protocol):
    def merge(self, other: Any) -> None:
        """Take in what another worker found in later rows."""


M = TypeVar("M", bound=Mergeable)


def merged(group: Group, own: list[M]) -> list[M]:
    """A collective: each of these dataclasses, merged with those of all other workers.

    Pairs of workers merge in rounds, so that none holds more than two copies.
    """
    distance = 1
    while distance < group.size:
        outgoing: list[list[M]] = [[] for _ in range(group.size)]
        if group.rank % (2 * distance) == distance:
            outgoing[group.rank - distance] = own
        for received in filter(None, group.all_to_all(outgoing)):
            for mine, theirs in zip(own, received, strict=True):
                mine.merge(theirs)
        distance *= 2
    return group.broadcast(own)


@dataclass
class Moments:
    """Mean and standard deviation from exact sums. Sums of floats would differ in their last bits by row order."""

    count: int = 0
    sum: int = 0  # in units of 1 / _UNITS_IN_ONE
    squares: int = 0  # in their square

    def add(self, values: np.ndarray) -> None:
        """`values` are finite float64."""
        self.count += len(values)
        for start in range(0, len(values), _ROWS_AT_ONCE):
            self._add_sums(values[start : start + _ROWS_AT_ONCE])

    def _add_sums(self, values: np.ndarray) -> None:
        """Sum the mantissas of each exponent as integers, in limbs that cannot overflow."""
        fraction, exponent = np.frexp(values)
        order = np.argsort(exponent.astype(np.int16), kind="stable")
        mantissa = (fraction[order] * 2.0**53).astype(np.int64)
        exponent = exponent[order]
        starts = np.flatnonzero(np.diff(exponent, prepend=exponent[0] - 1))
        shifts = (exponent[starts] - _LEAST_EXPONENT).astype(object)

        limb_mask = (1 << _LIMB_BITS) - 1
        low = mantissa & limb_mask
        middle = mantissa >> _LIMB_BITS & limb_mask
        high = mantissa >> 2 * _LIMB_BITS
        self.sum += _total([low, middle, high], starts, shifts)
        squared = [low * low, 2 * low * middle, 2 * low * high + middle * middle, 2 * middle * high, high * high]
        self.squares += _total(squared, starts, 2 * shifts)

    def merge(self, other: "Moments") -> None:
        self.count += other.count
        self.sum += other.sum
        self.squares += other.squares

    @property
    def mean(self) -> float:
        return self.sum / (max(self.count, 1) * _UNITS_IN_ONE)

    @property
    def spread(self) -> float:
        return math.isqrt(self.squares * self.count - self.sum**2) / (max(self.count, 1) * _UNITS_IN_ONE)


def _total(limbs: list[np.ndarray], starts: np.ndarray, shifts: np.ndarray) -> int:
    """The sum of numbers given as limbs, in runs that begin at `starts` and are each shifted left by `shifts`."""
    sums = (np.add.reduceat(limb, starts).astype(object) << shifts for limb in limbs)
    return sum(int(by_run.sum()) << place * _LIMB_BITS for place, by_run in enumerate(sums))


@dataclass(eq=False)
class Histogram:
    """Counts numbers by their leading bits: by as many as give at most `_BUCKETS` buckets, whatever their range."""

    least: np.ndarray = field(default_factory=lambda: np.zeros(0))  # each bucket's least value, in order
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    dropped_bits: int = 0

    def add(self, values: np.ndarray) -> None:
        """`values` are finite float64."""
        distinct, counts = np.unique(values + 0.0, return_counts=True)  # -0.0 becomes 0.0
        self.merge(Histogram(distinct, counts))

    def merge(self, other: "Histogram") -> None:
        values = np.concatenate([self.least, other.least])
        if not len(values):
            return
        order = np.argsort(values, kind="stable")
        values = values[order]
        changed_bits = values[1:].view(np.uint64) ^ values[:-1].view(np.uint64)
        self.dropped_bits = max(self.dropped_bits, other.dropped_bits)
        if len(values) > _BUCKETS:
            surplus = int(np.partition(changed_bits, -_BUCKETS)[-_BUCKETS])
            self.dropped_bits = max(self.dropped_bits, surplus.bit_length())
        starts = np.append(0, 1 + np.flatnonzero(changed_bits >> np.uint64(self.dropped_bits)))
        self.least = values[starts]
        self.counts = np.add.reduceat(np.concatenate([self.counts, other.counts])[order], starts)

    def quantile(self, share: float) -> float:
        """The least value of the bucket in which this share of the numbers is reached."""
        reached = np.cumsum(self.counts)
        return float(self.least[np.searchsorted(reached, share * reached[-1])])

    def profile(self, greatest: float, mean: float, missing: int) -> Profile:
        """The counts between the deciles, and none beyond the extremes. `greatest` is the largest of the numbers."""
        if not len(self.counts):
            return Profile(counts=[0, missing])
        reached = np.cumsum(self.counts)
        firsts = np.unique(np.searchsorted(reached, _DECILES * reached[-1], side="right"))
        # A value that fills a tenth of the cells, as 0 often does, gets a bin to itself.
        after_ties = firsts[10 * self.counts[firsts] >= reached[-1]] + 1
        firsts = np.union1d(firsts, after_ties[after_ties < len(self.counts)])
        counts = [0, *np.add.reduceat(self.counts, firsts).tolist(), 0, missing]
        bounds = [*self.least[firsts].tolist(), math.nextafter(greatest, math.inf)]
        return Profile(counts=counts, bounds=bounds, mean=mean)

    def normal_scores(self) -> list[tuple[float, float]]:
        """Some values in order, each with the place that its quantile has in a standard normal distribution."""
        normal = NormalDist()
        middles = (np.cumsum(self.counts) - self.counts / 2) / self.counts.sum()
        after = np.searchsorted(middles, [round(normal.cdf(score), 6) for score in _KNOT_SCORES])
        chosen = np.unique(np.clip([0, *(after - 1), *after, len(middles)], 0, len(middles) - 1))
        return [(float(self.least[at]), round(normal.inv_cdf(middles[at]), 4)) for at in chosen]


@dataclass(eq=False)
class CommonValues:
    """Finds the values that are not rare (Misra and Gries, 1982). If `start_recount` says so, add them all again."""

    total: int = 0
    is_recounting: bool = False
    values: pa.Array = field(default_factory=lambda: pa.array([], pa.large_string()))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    undercount: int = 0  # the most that any count lacks

    def add(self, values: pa.Array, counts: np.ndarray) -> None:
        """`values` are distinct, and `counts` says how often each occurs."""
        if self.is_recounting:
            found = pc.index_in(values, value_set=self.values)
            self.counts[np.asarray(found.drop_null())] += counts[np.asarray(found.is_valid())]
            return
        self.total += int(counts.sum())
        self._count(values.filter(counts > 0), counts[counts > 0])

    def merge(self, other: "CommonValues") -> None:
        if self.is_recounting:
            self.counts += other.counts
            return
        self.total += other.total
        self.undercount += other.undercount
        self._count(other.values, other.counts)

    def _count(self, values: pa.Array, counts: np.ndarray) -> None:
        both = pa.concat_arrays([self.values, values]).dictionary_encode()
        sums = np.zeros(len(both.dictionary), np.int64)
        np.add.at(sums, np.asarray(both.indices), np.concatenate([self.counts, counts]))
        if len(sums) > _COUNTERS:
            excess = int(np.partition(sums, -_COUNTERS - 1)[-_COUNTERS - 1])
            sums -= excess
            self.undercount += excess
        self.values = both.dictionary.filter(sums > 0)
        self.counts = sums[sums > 0]

    def _least_count(self, share: int) -> int:
        return max(2, -(-self.total // share))

    def start_recount(self) -> bool:
        """Whether the counts are too rough to choose by."""
        if self.undercount:
            may_be_kept = self.counts + self.undercount >= self._least_count(_RAREST_SHARE)
            self.values = self.values.filter(may_be_kept)
            self.counts = np.zeros(len(self.values), np.int64)
            self.is_recounting = len(self.values) > 0
        return self.is_recounting

    def commonest(self, most: int) -> dict[str, int]:
        """Every value and its count, if there are at most `most`. Else the commonest that are common."""
        is_complete = not self.undercount and len(self.values) <= most
        counted = self._ranked(1 if is_complete else self._least_count(_COMMON_SHARE))
        return dict(list(counted.items())[:most])

    def repeated(self) -> dict[str, int]:
        """Every value that is not rare, with its count. The commonest come first."""
        return self._ranked(self._least_count(_RAREST_SHARE))

    def _ranked(self, least_count: int) -> dict[str, int]:
        table = pa.table({"value": self.values, "count": self.counts}).filter(self.counts >= least_count)
        table = table.sort_by([("count", "descending"), ("value", "ascending")])
        return dict(zip(table["value"].to_pylist(), table["count"].to_pylist(), strict=True))
