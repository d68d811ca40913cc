"""Fits an encoder to each column of a table, or checks the table against encoders that were fitted before."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.encode.columns import read_scalars, read_terms, slots_of
from graphshard.partition.encode.guess import Guess, are_few
from graphshard.partition.encode.statistics import CommonValues, Moments
from graphshard.partition.store.encoders import ColumnKind, Encoder
from graphshard.partition.tables.table import Chunk
from graphshard.partition.values.cells import as_text
from graphshard.partition.values.dates import DAY

MOST_VALUES = {"category": 32, "tags": 64}
TEXT_BUCKETS = 64
_EXAMPLES = {"number": "-1234.5", "boolean": "true or false", "date": "2024-01-31 or 2024-01-31 18:30:00"}
Passes = Callable[[str, list[str]], Iterator[Chunk]]  # a stage's name and columns, to a pass over the table


@dataclass(frozen=True)
class Wish:
    """What the user asked of one column."""

    column: str
    kind: ColumnKind | None = None  # None to guess it
    earlier: Encoder | None = None  # from --like


class _ScalarFit:
    def __init__(self, wish: Wish, kind: ColumnKind) -> None:
        self._wish, self._kind, self._moments = wish, kind, Moments()
        self._rows, self._strays, self._first_stray, self._has_time_of_day = 0, 0, "", False

    def add(self, chunk: Chunk) -> None:
        name = self._wish.column
        scalars = read_scalars(chunk, name, self._kind)
        for row in np.flatnonzero(scalars.is_stray)[:1] if not self._strays else ():
            self._first_stray = f"{chunk.place(row)}: column {name!r} has {str(chunk.columns[name][row])[:60]!r}"
            if self._wish.kind:
                raise self._unreadable()
        values = scalars.values[~np.isnan(scalars.values)]
        self._moments.add(values)
        self._rows, self._strays = self._rows + len(chunk), self._strays + int(scalars.is_stray.sum())
        self._has_time_of_day = self._has_time_of_day or (self._kind == "date" and bool((values % DAY).any()))

    def _unreadable(self) -> InputError:
        return InputError(
            f"{self._first_stray}, which is not a {self._kind}. Write it like {_EXAMPLES[self._kind]}, or leave it "
            "empty; or give the column another kind in `encode`."
        )

    @property
    def is_constant(self) -> bool:
        return self._moments.count == self._rows and not self._moments.spread

    def finish(self, origin: str, remarks: list[str]) -> Encoder:
        moments, earlier = self._moments, self._wish.earlier
        if not are_few(self._strays, moments.count):
            raise self._unreadable()
        if self._strays:
            remarks.append(
                f"{self._first_stray}, which is not a {self._kind}. Took {self._strays:,} such cell(s) as missing."
            )
        missing = self._rows - moments.count
        if earlier and missing and not earlier.flags_missing:
            remarks.append(
                f"{origin}: column {earlier.column!r} lacks {missing:,} value(s), and lacked none in the --like "
                "graph, so it has no flag for missing. Their features are 0."
            )
        scale = {} if self._kind == "boolean" else {"mean": moments.mean, "spread": moments.spread or 1}
        return earlier or Encoder.model_validate(
            {"column": self._wish.column, "kind": self._kind, "flags_missing": missing > 0, **scale}
            | {"has_time_of_day": self._has_time_of_day}
        )


class _TermFit:
    def __init__(self, wish: Wish, kind: ColumnKind) -> None:
        self._wish, self._kind, self.common = wish, kind, CommonValues()
        self._occurrences, self._unseen, self._has_gaps = 0, 0, False

    def add(self, chunk: Chunk) -> None:
        terms = read_terms(chunk, self._wish.column, self._kind)
        if earlier := self._wish.earlier:
            self._occurrences += len(terms.codes)
            self._unseen += int(np.count_nonzero(slots_of(terms, earlier) == len(earlier.values)))
        else:
            self.common.add(terms.values, np.bincount(terms.codes, minlength=len(terms.values)))
            self._has_gaps = self._has_gaps or not np.bincount(terms.rows, minlength=len(chunk)).all()

    @property
    def is_constant(self) -> bool:
        return not self._has_gaps and list(self._commonest().values()) == [self.common.total]

    @property
    def coverage(self) -> float:
        """The share of occurrences whose value repeats and has a slot of its own."""
        return sum(count for count in self._commonest().values() if count > 1) / max(self.common.total, 1)

    def _commonest(self) -> dict[str, int]:
        return self.common.commonest(MOST_VALUES[self._kind])

    def finish(self, origin: str, remarks: list[str]) -> Encoder:
        name, earlier = self._wish.column, self._wish.earlier
        shared = self._unseen if earlier else self.common.total - sum(self._commonest().values())
        if shared:
            remarks.append(
                f"{origin}: {shared:,} of {self._occurrences or self.common.total:,} values in column {name!r} are "
                f"{'new or rare' if earlier else 'rare'}, and share one feature."
            )
        return earlier or Encoder(column=name, kind=self._kind, values=sorted(self._commonest()))


class _TextFit:
    is_constant = False

    def __init__(self, wish: Wish) -> None:
        self._wish = wish

    def add(self, chunk: Chunk) -> None:
        """Hashing needs no statistics, so this only refuses a column that cannot be text."""
        as_text(chunk, self._wish.column, chunk.columns[self._wish.column][:1])

    def finish(self, origin: str, remarks: list[str]) -> Encoder:
        return self._wish.earlier or Encoder(column=self._wish.column, kind="text", buckets=TEXT_BUCKETS)


_Fit = _ScalarFit | _TermFit | _TextFit


def fit_encoders(
    wishes: list[Wish], passes: Passes, origin: str, remarks: list[str], fitted_rows: Mapping[str, np.ndarray]
) -> list[Encoder]:
    """An encoder for each wish, but for guessed columns of no use. `fitted_rows` masks the rows of some columns."""
    guesses = {wish.column: Guess(wish.column) for wish in wishes if not (wish.kind or wish.earlier)}
    for chunk in passes("Guessing columns", list(guesses)) if guesses else ():
        for name, guess in guesses.items():
            guess.add(chunk.columns[name])
    left_out = {name: guess.obstacle for name, guess in guesses.items() if guess.obstacle}

    fits: dict[str, _Fit] = {}
    for wish in (wish for wish in wishes if wish.column not in left_out):
        kind = wish.earlier.kind if wish.earlier else wish.kind or guesses[wish.column].kind
        fits[wish.column] = (
            _TextFit(wish) if kind == "text" else (_TermFit if kind in MOST_VALUES else _ScalarFit)(wish, kind)
        )
    _feed(fits, passes, "Fitting encoders", fitted_rows)
    rough = {name: fit for name, fit in fits.items() if isinstance(fit, _TermFit) and fit.common.start_recount()}
    _feed(rough, passes, "Counting values", fitted_rows)

    for name in (name for name in guesses if name in fits):
        fit = fits[name]
        if fit.is_constant:
            left_out[name] = "all the same"
        elif isinstance(fit, _TermFit) and fit.coverage < 0.5 and guesses[name].has_phrases:
            fits[name] = _TextFit(Wish(name))
        elif isinstance(fit, _TermFit) and fit.coverage < 0.1:
            left_out[name] = "hardly repeats"
        if name not in left_out and (doubt := guesses[name].doubt):
            remarks.append(
                f"{origin}: took column {name!r} for words, since {doubt}. If that is wrong, correct the rest."
            )
    if left_out:
        listed = ", ".join(f"{name} ({reason})" for name, reason in left_out.items())
        remarks.append(f"Not encoded from {origin}: {listed}. To use a column, name it in `encode` or `features`.")
    return [fit.finish(origin, remarks) for name, fit in fits.items() if name not in left_out]


def _feed(fits: Mapping[str, _Fit], passes: Passes, stage: str, fitted_rows: Mapping[str, np.ndarray]) -> None:
    done = 0
    for chunk in passes(stage, list(fits)) if fits else ():
        for name, fit in fits.items():
            fit.add(chunk.select(fitted_rows[name][done : done + len(chunk)]) if name in fitted_rows else chunk)
        done += len(chunk)
