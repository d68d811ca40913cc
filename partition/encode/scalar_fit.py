"""Fits the encoder of a number, a boolean or a date, and checks that it can hold every cell of its column."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.encode.guess import are_few
from graphshard.partition.encode.rows import Piece
from graphshard.partition.encode.scalars import Cells, read_cells
from graphshard.partition.encode.statistics import CommonValues, Histogram, Moments
from graphshard.partition.store.encoders import Encoder, Profile
from graphshard.partition.values.cells import describe_value
from graphshard.partition.values.date_forms import DAY
from graphshard.partition.values.placeholders import PlaceholderSearch, days_of

_MOST_MARKS = 8
_EXAMPLES = {"number": "-1234.5", "boolean": "true or false", "date": "2024-01-31 or 2024-01-31 18:30:00"}
_LEAST_UNIX_TIME = 3e8
_LEAST_FOR_QUANTILES = 20
_HEAVY_TAILS = 1.1  # the standard deviation over the interquartile range: 0.74 if normal, 0.91 if exponential


@dataclass
class _Tally:
    """Counts cells of one sort, and describes the first."""

    count: int = 0
    first: str = ""

    def merge(self, other: "_Tally") -> None:
        self.count += other.count
        self.first = self.first or other.first

    def add(self, piece: Piece, name: str, is_counted: np.ndarray) -> None:
        if not self.count and is_counted.any():
            self.first = describe_value(piece.chunk, name, int(np.argmax(is_counted)))
        self.count += int(np.count_nonzero(is_counted))


@dataclass
class _Summary:
    """What an encoder needs to know of some finite values."""

    moments: Moments = field(default_factory=Moments)
    least: float = np.inf
    greatest: float = -np.inf
    has_time_of_day: bool = False
    is_after_deadline: bool = False

    def add(self, values: np.ndarray) -> None:
        self.moments.add(values)
        self.least = float(values.min(initial=self.least))
        self.greatest = float(values.max(initial=self.greatest))

    def add_dates(self, seconds: np.ndarray, deadlines: np.ndarray) -> None:
        self.add(seconds)
        self.has_time_of_day |= bool((seconds % DAY).any())
        self.is_after_deadline |= bool((seconds > deadlines).any())

    def merge(self, other: "_Summary") -> None:
        self.moments.merge(other.moments)
        self.least = min(self.least, other.least)
        self.greatest = max(self.greatest, other.greatest)
        self.has_time_of_day |= other.has_time_of_day
        self.is_after_deadline |= other.is_after_deadline


@dataclass(eq=False)
class ScalarCheck:
    """Reads all rows of a column, to find the cells that an encoder cannot hold."""

    _is_earlier = True  # the encoder is that of the --like graph

    _encoder: Encoder
    is_named: bool  # the user gave the kind, so a cell of another kind is a mistake
    values: int = 0
    gaps: int = 0
    unreadable: _Tally = field(default_factory=_Tally)
    placeholders: _Tally = field(default_factory=_Tally)
    later: _Tally = field(default_factory=_Tally)

    def merge(self, other: Any) -> None:
        self.values += other.values
        self.gaps += other.gaps
        self.unreadable.merge(other.unreadable)
        self.placeholders.merge(other.placeholders)
        self.later.merge(other.later)

    def add(self, piece: Piece) -> None:
        self._check(piece, read_cells(piece.chunk, self._encoder))

    def _check(self, piece: Piece, cells: Cells) -> None:
        name = self._encoder.column
        has_value = ~np.isnan(cells.values)
        self.values += int(np.count_nonzero(has_value))
        self.gaps += int(np.count_nonzero(~has_value & ~cells.is_odd))
        self.placeholders.add(piece, name, cells.is_placeholder)
        if self._encoder.hides_later_dates:
            self.later.add(piece, name, cells.values > piece.deadlines)
        is_readable = np.isinf(cells.values) if self.is_named else has_value
        self.unreadable.add(piece, name, cells.is_odd & ~is_readable)
        if self.is_named and self.unreadable.count:
            raise self._refusal()

    def encoder(self) -> Encoder:
        return self._encoder

    def remarks(self, origin: str) -> list[str]:
        """What was taken as missing. Raises an InputError if an earlier encoder cannot read much of the column."""
        encoder = self.encoder()
        unreadable = self.unreadable
        remarks = []
        if unreadable.count and not encoder.flags_odd:
            if self._is_earlier and not are_few(unreadable.count, self.values):
                raise self._refusal()
            remarks.append(
                f"{unreadable.first}, which is not a {encoder.kind}. The encoder has no feature for such cells, so "
                f"a model cannot have learned what they mean. Took {unreadable.count:,} as missing."
            )
        if self.placeholders.count:
            remarks.append(
                f"{self.placeholders.first}, which stands for no date. Took {self.placeholders.count:,} such "
                "cell(s) as missing."
            )
        if encoder.placeholder_days:
            listed = ", ".join(str(np.datetime64(day, "D")) for day in encoder.placeholder_days)
            remarks.append(f"{origin}: in column {encoder.column!r}, {listed} is far from the rest, so it is missing.")
        if self.later.count:
            remarks.append(
                f"{self.later.first}, which is after its row's time. Took {self.later.count:,} such cell(s) as "
                "missing. If they were known in advance, give the column's kind in `encode`."
            )
        if self.gaps and not encoder.flags_missing:
            remarks.append(
                f"{origin}: column {encoder.column!r} lacks {self.gaps:,} value(s), and lacked none in the rows that "
                "its encoder was fitted on, so it has no flag for missing. Their features are 0."
            )
        return remarks

    def _refusal(self) -> InputError:
        kind = self._encoder.kind
        return InputError(
            f"{self.unreadable.first}, which is not a {kind}. Write it like {_EXAMPLES[kind]}, or leave it empty; "
            "or give the column another kind in `encode`."
        )


@dataclass(eq=False)
class ScalarFit(ScalarCheck):
    """Also takes the statistics of the fitted rows. It starts from a draft with the kind and the rules of reading."""

    _is_earlier = False

    common: CommonValues = field(default_factory=CommonValues)  # of the marks
    rows: int = 0
    has_gaps: bool = False
    summary: _Summary = field(default_factory=_Summary)
    histogram: Histogram = field(default_factory=Histogram)
    # Days such as 1900-01-01 are summed apart, until the other days show whether they are real.
    search: PlaceholderSearch = field(default_factory=PlaceholderSearch)
    suspects: dict[int, _Summary] = field(default_factory=dict)
    is_after_own_time: bool = False
    is_near_own_time: bool = True

    def merge(self, other: "ScalarFit") -> None:
        super().merge(other)
        self.common.merge(other.common)
        self.rows += other.rows
        self.has_gaps |= other.has_gaps
        self.summary.merge(other.summary)
        self.histogram.merge(other.histogram)
        self.search.merge(other.search)
        for day, summary in other.suspects.items():
            self.suspects.setdefault(day, _Summary()).merge(summary)
        self.is_after_own_time |= other.is_after_own_time
        self.is_near_own_time &= other.is_near_own_time

    def add(self, piece: Piece) -> None:
        cells = read_cells(piece.chunk, self._encoder)
        if self.common.is_recounting:
            cells.marks.select(piece.fitted[cells.marks.rows]).add_to(self.common)
            return
        self._check(piece, cells)
        if cells.is_odd.any():
            cells.marks.select(piece.fitted[cells.marks.rows]).add_to(self.common)
        self.rows += int(np.count_nonzero(piece.fitted))
        self.has_gaps |= bool((piece.fitted & np.isnan(cells.values) & ~cells.is_odd).any())

        rows = np.flatnonzero(piece.fitted & np.isfinite(cells.values))
        if self._encoder.kind == "date":
            self._add_dates(cells.values[rows], piece.deadlines[rows])
        else:
            self._add_numbers(cells.values[rows], piece.own_times[rows])

    def _add_dates(self, seconds: np.ndarray, deadlines: np.ndarray) -> None:
        days = days_of(seconds)
        is_suspect = self.search.add(days)
        self.summary.add_dates(seconds[~is_suspect], deadlines[~is_suspect])
        for day in np.unique(days[is_suspect]):
            self.suspects.setdefault(int(day), _Summary()).add_dates(seconds[days == day], deadlines[days == day])

    def _add_numbers(self, values: np.ndarray, own_times: np.ndarray) -> None:
        self.summary.add(values)
        self.histogram.add(values)
        if self.is_near_own_time:
            is_near = (own_times >= _LEAST_UNIX_TIME) & (values >= own_times / 2) & (values <= own_times * 2)
            self.is_near_own_time = bool((is_near | (values <= 0)).all())  # 0 and -1 are written for "not yet"
            self.is_after_own_time |= bool((values > own_times).any())

    def _total(self) -> "_Summary":
        total = _Summary()
        total.merge(self.summary)
        for day in self.suspects.keys() - self.search.placeholders():
            total.merge(self.suspects[day])
        return total

    @property
    def is_constant(self) -> bool:
        moments = self._total().moments
        return not self.common.total and moments.count in (0, self.rows) and not moments.spread

    @property
    def tells_the_future(self) -> bool:
        """Whether a fitted row has a date, or a Unix time, that lies after the row's own time."""
        return self._total().is_after_deadline or (self.is_near_own_time and self.is_after_own_time)

    def encoder(self) -> Encoder:
        total = self._total()
        placeholders = self.search.placeholders()
        fitted: dict[str, object] = {
            "values": sorted(self.common.commonest(_MOST_MARKS)),
            "flags_odd": self.common.total > 0,
            "flags_missing": self.has_gaps or bool(placeholders),
            "has_time_of_day": total.has_time_of_day,
            "placeholder_days": placeholders,
            "profile": self._profile(total),
        }
        if self._encoder.kind != "boolean" and total.moments.count:
            fitted["mean"] = total.moments.mean
            fitted["spread"] = total.moments.spread or 1.0
            fitted["extremes"] = (total.least + 0.0, total.greatest + 0.0)  # either zero may have come first
            fitted["compresses_tails"] = True
        if self._has_heavy_tails(total.moments):
            fitted["quantiles"] = self.histogram.normal_scores()
        return self._encoder.model_copy(update=fitted)

    def _profile(self, total: _Summary) -> Profile:
        missing = self.rows - total.moments.count
        if self._encoder.kind == "date":
            return Profile(counts=[total.moments.count, missing])
        return self.histogram.profile(total.greatest, total.moments.mean, missing)

    def _has_heavy_tails(self, moments: Moments) -> bool:
        """Whether a few large values set the spread, so that the others would look alike once standardised."""
        histogram = self.histogram
        if moments.count < _LEAST_FOR_QUANTILES or len(histogram.counts) <= 2:
            return False
        return moments.spread > _HEAVY_TAILS * (histogram.quantile(0.75) - histogram.quantile(0.25))
