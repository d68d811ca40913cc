"""Numbers, booleans and dates: a standardised value, then flags for odd and missing cells."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from graphshard.common.columns import is_text
from graphshard.partition.encode.rows import Piece
from graphshard.partition.encode.terms import Terms, terms_of
from graphshard.partition.store.encoders import TAIL_START, Encoder
from graphshard.partition.tables.decimals import ACCOUNTING_ZERO
from graphshard.partition.tables.table import Chunk
from graphshard.partition.values.cells import (
    TEXT,
    Scalars,
    as_text,
    matches,
    read_booleans,
    read_numbers,
    read_rough_numbers,
)
from graphshard.partition.values.date_forms import DAY
from graphshard.partition.values.dates import read_dates
from graphshard.partition.values.placeholders import days_of, is_impossible

_YEAR = 365.2425 * DAY
_FIRST_LITERAL_YEAR = 1969  # as in POSIX


@dataclass(frozen=True)
class Cells:
    """A chunk's column of numbers, booleans or dates. An odd cell is filled, but is no ordinary one of these."""

    values: np.ndarray  # float64; NaN for none. An odd cell such as `<5` has a value too, which may be infinite.
    is_odd: np.ndarray
    marks: Terms  # of the odd cells
    is_placeholder: np.ndarray


def read_cells(chunk: Chunk, encoder: Encoder) -> Cells:
    """The encoder's column, by the encoder's rules. Dates are seconds since 1970."""
    name = encoder.column
    scalars = _read_scalars(chunk, encoder)
    values = scalars.values

    is_placeholder = np.zeros(len(chunk), np.bool_)
    if encoder.kind == "date" and not encoder.is_literal:
        days = days_of(np.nan_to_num(values))
        is_placeholder = ~np.isnan(values) & (is_impossible(days) | np.isin(days, encoder.placeholder_days))
        values[is_placeholder] = np.nan

    odd_rows = np.flatnonzero(scalars.is_stray)
    if not len(odd_rows):
        return Cells(values, scalars.is_stray, Terms(odd_rows, odd_rows, pa.array([], TEXT)), is_placeholder)
    marks = as_text(chunk, name, chunk.columns[name].take(odd_rows))
    if encoder.kind == "number" and not encoder.is_literal:
        values[odd_rows], marks = read_rough_numbers(marks)
    return Cells(values, scalars.is_stray, terms_of(marks, odd_rows), is_placeholder)


def _read_scalars(chunk: Chunk, encoder: Encoder) -> Scalars:
    name = encoder.column
    if encoder.kind == "boolean":
        return read_booleans(chunk, name)
    if encoder.kind == "date":
        dates = read_dates(chunk, name, _FIRST_LITERAL_YEAR if encoder.is_literal else None)
        return Scalars(np.where(dates.is_date, dates.seconds + dates.nanos / 1e9, np.nan), dates.is_stray)
    numbers = read_numbers(chunk, name)
    if encoder.is_literal and is_text(chunk.columns[name]):
        is_dash = matches(as_text(chunk, name, chunk.columns[name]), ACCOUNTING_ZERO)
        return Scalars(np.where(is_dash, np.nan, numbers.values), numbers.is_stray | is_dash)
    return numbers


def scalar_features(piece: Piece, encoder: Encoder) -> np.ndarray:
    """The column's features, as float32 of shape (rows, the encoder's width)."""
    cells = read_cells(piece.chunk, encoder)
    values = np.where(np.isinf(cells.values), np.clip(cells.values, *encoder.extremes), cells.values)
    if encoder.hides_later_dates:
        values[values > piece.deadlines] = np.nan

    features = [_standardised(values, encoder)]
    if encoder.quantiles:
        features.append(np.interp(values, *np.transpose(encoder.quantiles)))
    if encoder.kind == "date":
        periods = [_YEAR, 7 * DAY, DAY] if encoder.has_time_of_day else [_YEAR, 7 * DAY]
        for period in periods:
            angle = 2 * np.pi * (values / period - np.floor(values / period))
            features += [np.sin(angle), np.cos(angle)]
    is_missing = np.isnan(values)
    out = np.zeros((len(values), encoder.width), np.float32)
    with np.errstate(over="ignore"):  # reported when the rows are stored
        for index, feature in enumerate(features):
            out[:, index] = np.where(is_missing, 0, feature)

    if encoder.flags_odd:
        out[cells.marks.rows, encoder.value_width + cells.marks.slots(encoder.values)] = 1
        is_missing &= ~cells.is_odd
    if encoder.flags_missing:
        out[:, -1] = is_missing
    return out


def _standardised(values: np.ndarray, encoder: Encoder) -> np.ndarray:
    scores = (values - encoder.mean) / encoder.spread
    if encoder.compresses_tails:
        is_far = abs(scores) > TAIL_START
        far = scores[is_far]
        scores[is_far] = np.sign(far) * (TAIL_START + np.log1p(abs(far) - TAIL_START))
    return scores
