"""Dates that databases write in place of "unknown" or "no end", such as 9999-12-31. All are in days since 1970."""

from dataclasses import dataclass, field

import numpy as np

from graphshard.partition.values.date_forms import DAY


def _day(date: str) -> int:
    return int(np.datetime64(date, "D").astype(np.int64))


def _days_around(*dates: str) -> np.ndarray:
    """The dates and their neighbours, which a change of zone turns them into."""
    return np.array([_day(date) + shift for date in dates for shift in (-1, 0, 1)])


_FIRST_REAL_DAY = _day("0002-01-01")
_LAST_REAL_DAY = _day("2998-12-31")
# The limits of date types, and the days that they count from. Each may also be a real date.
SUSPECT_DAYS = _days_around(
    *("1000-01-01", "1601-01-01", "1677-09-21", "1753-01-01", "1800-01-01", "1899-12-30", "1900-01-01", "1970-01-01"),
    *("2038-01-19", "2079-06-06", "2099-12-31", "2199-12-31", "2262-04-11"),
)
_LEAST_GAP = 20 * 365


def days_of(seconds: np.ndarray) -> np.ndarray:
    """The day of each time in seconds since 1970."""
    return np.floor_divide(seconds, DAY)


def is_impossible(days: np.ndarray) -> np.ndarray:
    """Which days are placeholders in any column: those of the year 1, and those from 2999 on."""
    return (days < _FIRST_REAL_DAY) | (days > _LAST_REAL_DAY)


@dataclass
class PlaceholderSearch:
    """Finds which suspect days of a column are placeholders: those that lie far from all of its other days."""

    suspects: set[int] = field(default_factory=set)
    first: float = np.inf
    last: float = -np.inf

    def add(self, days: np.ndarray) -> np.ndarray:
        """Take note of days that are not impossible. Returns which of them are suspect."""
        is_suspect = np.isin(days, SUSPECT_DAYS)
        self.suspects.update(np.unique(days[is_suspect]).astype(np.int64).tolist())
        if not is_suspect.all():
            self.first = min(self.first, float(days[~is_suspect].min()))
            self.last = max(self.last, float(days[~is_suspect].max()))
        return is_suspect

    def merge(self, other: "PlaceholderSearch") -> None:
        self.suspects |= other.suspects
        self.first = min(self.first, other.first)
        self.last = max(self.last, other.last)

    def placeholders(self) -> list[int]:
        """The suspects that are further from the other days than those span, and than 20 years."""
        if self.first > self.last:
            return []
        gap = max(_LEAST_GAP, self.last - self.first)
        return sorted(day for day in self.suspects if not self.first - gap <= day <= self.last + gap)
