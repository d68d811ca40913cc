"""Fits an encoder to each column of a table, or checks the table against encoders that were fitted before."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphshard.errors import InputError
from graphshard.partition.encode.guess import Guess
from graphshard.partition.encode.label_probe import LabelProbe
from graphshard.partition.encode.rows import Piece, RowFacts
from graphshard.partition.encode.scalar_fit import ScalarCheck, ScalarFit
from graphshard.partition.encode.statistics import merged
from graphshard.partition.encode.terms import MOST_VALUES, TermCheck, TermFit
from graphshard.partition.store.encoders import ColumnKind, Encoder
from graphshard.partition.values.cells import as_text
from graphshard.partition.workers.group import Group

TEXT_BUCKETS = 64
Passes = Callable[[str, list[str]], Iterator[Piece]]  # a stage's name and columns, to a pass over this worker's rows


@dataclass(frozen=True)
class ColumnRequest:
    """What the user asked of one column."""

    column: str
    kind: ColumnKind | None = None  # None to guess it
    is_chosen: bool = False  # named in `encode`, so it is taken even if it seems to give the answer away
    earlier: Encoder | None = None  # from --like
    prefers_text: bool = False  # phrases are text even if they repeat, as there is a model to read them


@dataclass(eq=False)
class TextFit:
    """Text needs no statistics, so this only refuses a column that cannot be text."""

    _encoder: Encoder

    def merge(self, other: "TextFit") -> None:
        pass

    def add(self, piece: Piece) -> None:
        name = self._encoder.column
        as_text(piece.chunk, name, piece.chunk.columns[name][:1])

    def encoder(self) -> Encoder:
        return self._encoder

    def remarks(self, origin: str) -> list[str]:
        return []


Fit = ScalarCheck | TermFit | TermCheck | TextFit


@dataclass
class _Column:
    """One column on its way to an encoder."""

    request: ColumnRequest
    guess: Guess
    fits: list[Fit]  # the first is the one to use. A second is kept in case a category's values hardly repeat.
    left_out: str | None = None  # why

    @property
    def is_guessed(self) -> bool:
        return self.request.kind is None and self.request.earlier is None

    def add(self, fit: Fit, piece: Piece) -> None:
        """Show the piece to one of the fits. The second is given up if it cannot read a cell."""
        if fit not in self.fits:
            return
        try:
            fit.add(piece)
        except InputError:
            if fit is self.fits[0]:
                raise
            self.fits.remove(fit)

    def merge(self, other: Any) -> None:
        """Take in another worker's fits. One that either has given up is dropped."""
        del self.fits[len(other.fits) :]
        for fit, theirs in zip(self.fits, other.fits, strict=False):
            fit.merge(theirs)


def fit_encoders(
    requests: list[ColumnRequest], passes: Passes, facts: RowFacts, origin: str, group: Group
) -> tuple[list[Encoder], list[str]]:
    """A collective: an encoder for each request, but for guessed columns that are of no use or leak; and remarks."""
    columns = [_Column(request, Guess(request.column), []) for request in requests]
    _guess_kinds(columns, passes, group)
    for column in columns:
        column.left_out = column.guess.obstacle if column.is_guessed else None
        if not column.left_out:
            column.fits = _start_fits(column, facts)

    probe = None
    if facts.labels is not None and facts.is_training is not None and any(map(_is_automatic, columns)):
        is_usable = facts.is_training & facts.fitted_in(slice(0, len(facts.is_training)))
        probe = LabelProbe(facts.labels, is_usable, len(columns), group)
    _feed([(column, fit) for column in columns for fit in column.fits], passes, "Fitting encoders", probe)
    columns = merged(group, columns)
    _recount(columns, passes, group)

    for column in columns:
        if column.is_guessed and not column.left_out:
            column.left_out = _settle_kind(column) or _leak(column, probe)
    kept = [column.fits[0] for column in columns if not column.left_out]
    remarks = [remark for fit in kept for remark in fit.remarks(origin)]
    left_out = [f"{column.request.column} ({column.left_out})" for column in columns if column.left_out]
    if left_out:
        remarks.append(
            f"Not encoded from {origin}: {', '.join(left_out)}. To use a column, name it in `encode` or `features`."
        )
    return [fit.encoder() for fit in kept], remarks


def _is_automatic(column: _Column) -> bool:
    return column.is_guessed and not column.request.is_chosen


def _guess_kinds(columns: list[_Column], passes: Passes, group: Group) -> None:
    """Show their cells to the guesses of the columns that lack a kind, or the separator of their tags."""
    open_columns = [each for each in columns if each.request.kind in (None, "tags") and not each.request.earlier]
    if not open_columns:
        return
    for piece in passes("Guessing columns", [column.request.column for column in open_columns]):
        for column in open_columns:
            column.guess.add(piece)
    for column, guess in zip(open_columns, merged(group, [column.guess for column in open_columns]), strict=True):
        column.guess = guess


def _start_fits(column: _Column, facts: RowFacts) -> list[Fit]:
    request = column.request
    if request.earlier:
        return [_check_against(request.earlier, is_named=request.kind is not None)]
    kinds = [request.kind or column.guess.kind]
    if column.is_guessed and kinds == ["category"] and column.guess.second_kind:
        kinds.append(column.guess.second_kind)
    return [_fit_of(column, kind, facts) for kind in kinds]


def _check_against(earlier: Encoder, is_named: bool) -> Fit:
    if earlier.kind == "text":
        return TextFit(earlier)
    return TermCheck(earlier) if earlier.kind in MOST_VALUES else ScalarCheck(earlier, is_named)


def _fit_of(column: _Column, kind: ColumnKind, facts: RowFacts) -> Fit:
    name = column.request.column
    if kind == "text":
        return _text_fit(name)
    if kind == "category":
        return TermFit(Encoder(column=name, kind=kind))
    if kind == "tags":
        return TermFit(Encoder(column=name, kind=kind, separator=column.guess.separator))
    hides_later_dates = kind == "date" and _is_automatic(column) and facts.ticks is not None
    draft = Encoder(column=name, kind=kind, is_literal=False, hides_later_dates=hides_later_dates)
    return ScalarFit(draft, is_named=not column.is_guessed)


def _text_fit(name: str) -> TextFit:
    return TextFit(Encoder(column=name, kind="text", buckets=TEXT_BUCKETS))


def _feed(fits: Sequence[tuple[_Column, Fit]], passes: Passes, stage: str, probe: LabelProbe | None) -> None:
    if not fits:
        return
    for piece in passes(stage, [column.request.column for column, _ in fits]):
        for column, fit in fits:
            column.add(fit, piece)
        if probe:
            probe.add(piece)


def _recount(columns: list[_Column], passes: Passes, group: Group) -> None:
    """Count values exactly, in the columns that have too many for one pass."""
    counting = [(column, fit) for column in columns for fit in column.fits if isinstance(fit, TermFit | ScalarFit)]
    rough = [(column, fit) for column, fit in counting if fit.common.start_recount()]
    _feed(rough, passes, "Counting values", None)
    for (_, fit), common in zip(rough, merged(group, [fit.common for _, fit in rough]), strict=True):
        fit.common = common


def _settle_kind(column: _Column) -> str | None:
    """Put the fit that suits a guessed column first. Returns the reason to leave the column out, if there is one."""
    fit = column.fits[0]
    if isinstance(fit, TermFit | ScalarFit) and fit.is_constant:
        return "all the same"
    if not isinstance(fit, TermFit):
        return None
    is_list_of_names = fit.learnable_share >= 0.9 and not column.request.prefers_text
    if len(column.fits) > 1 and fit.coverage < 0.9:
        column.fits.reverse()
    elif fit.coverage < 0.5 and column.guess.has_phrases and not is_list_of_names:
        column.fits = [_text_fit(column.request.column)]
    elif fit.learnable_share < 0.1:
        return "hardly repeats"
    return None


def _leak(column: _Column, probe: LabelProbe | None) -> str | None:
    """How a column that `auto` chose would give away the future or the answer, if it would."""
    if not _is_automatic(column):
        return None
    if any(isinstance(fit, ScalarFit) and fit.tells_the_future for fit in column.fits):
        return "has dates after its rows' own time"
    if probe and probe.is_determined_by(column.fits[0].encoder()):
        return "by itself determines the label"
    return None
