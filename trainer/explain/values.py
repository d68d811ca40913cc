"""Turns a model's inputs back into the user's own values, as text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.partition.store.encoders import CODE_BASE, TAIL_START, Encoder
from graphshard.partition.store.manifest import UNIT_DECIMALS, Clock
from graphshard.trainer.explain.columns import Column

TEXT = pa.large_string()
_MISSING = "(missing)"
_OTHER = "(other)"
_NO_EVENTS = "(none)"
_DAY = 86_400
_SPANS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": _DAY}


def feature_text(column: Column, rows: np.ndarray, digits: int) -> pa.Array:
    """The column's value in each stored row, good to so many digits. Null for text and for vectors."""
    cells = rows[:, column.span.start : column.span.stop].astype(np.float64)
    encoder = column.encoder
    if encoder is None:
        return number_text(cells[:, 0], digits) if len(column.span) == 1 else pa.nulls(len(rows), TEXT)
    if encoder.kind == "text":
        return pa.nulls(len(rows), TEXT)
    if encoder.kind in ("category", "tags"):
        return _terms(encoder, cells)
    text = _scalars(encoder, cells[:, 0], digits)
    is_unclear = (cells[:, encoder.value_width : encoder.width - encoder.flags_missing] > 0.5).any(1)  # such as `<5`
    if encoder.kind != "boolean":
        is_unclear |= ~cells.any(1)  # without a flag, a missing cell is stored as the mean is
    text = _where(is_unclear, None, text)
    return _where(cells[:, -1] > 0.5, _MISSING, text) if encoder.flags_missing else text


def figure_text(column: Column, rows: np.ndarray, count_at: int, windows: list[int], clock: Clock) -> pa.Array:
    """The figure in each row, before `history.reader.scaled`. `count_at` is the position of its period's count."""
    assert column.figure
    scaled = rows[:, column.span.start].astype(np.float64)
    if column.figure.statistic in ("count", "active days"):
        return number_text(np.expm1(2 * scaled).round(1), 6)
    if column.figure.statistic == "mean":
        means = np.sinh(scaled)
        encoder = column.encoder
        text = number_text(means.round(4), 3) if encoder is None else _numbers(encoder, means, 4)
    else:
        youngest = min(windows) / 100
        ticks = (2 * max(windows) + youngest) / np.exp(4 * scaled) - youngest
        text = duration_text(ticks.clip(0) / 10**clock.decimals, clock)
        text = pc.if_else(scaled == 0, joined("over", text, separator=" "), text)
    return _where(rows[:, count_at] == 0, _NO_EVENTS, text)


def duration_text(spans: np.ndarray, clock: Clock) -> pa.Array:
    """Spans of time in the clock's unit, in the largest of the usual units of which each has two."""
    if clock.unit is None:
        return number_text(spans, 4)
    seconds = spans / 10 ** UNIT_DECIMALS[clock.unit]
    lengths = np.array(list(_SPANS.values()))
    units = (np.searchsorted(2 * lengths, seconds, side="right") - 1).clip(0)
    return joined(number_text(seconds / lengths[units], 3), pa.array(list(_SPANS), TEXT).take(units), separator=" ")


def number_text(numbers: np.ndarray, digits: int) -> pa.Array:
    """Numbers to so many significant digits, with no exponent unless they are very large or small."""
    rounded = np.char.mod(f"%.{digits}g", numbers).astype(np.float64)
    return pa.array(rounded + 0.0).cast(TEXT)  # adding 0 takes the sign off -0


def joined(*pieces: str | pa.Array, separator: str = "") -> pa.Array:
    """Each row's pieces as one text."""
    texts = [pa.scalar(piece, TEXT) if isinstance(piece, str) else piece for piece in (*pieces, separator)]
    return pc.binary_join_element_wise(*texts)


def _where(is_replaced: np.ndarray | np.bool_, replacement: str | None, text: pa.Array) -> pa.Array:
    return pc.if_else(is_replaced, pa.scalar(replacement, TEXT), text)


def _scalars(encoder: Encoder, scores: np.ndarray, digits: int) -> pa.Array:
    if encoder.compresses_tails:
        beyond = (abs(scores) - TAIL_START).clip(0)
        scores = scores + np.sign(scores) * (np.expm1(beyond) - beyond)
    if encoder.kind == "number":
        return _numbers(encoder, scores, digits)
    values = scores * encoder.spread + encoder.mean
    if encoder.kind == "boolean":
        return pa.array(values > 0.5).cast(TEXT)
    days = np.floor(values / _DAY) if encoder.has_time_of_day else np.round(values / _DAY)
    return pa.array(days.astype(np.int32), pa.date32()).cast(TEXT)


def _numbers(encoder: Encoder, scores: np.ndarray, digits: int) -> pa.Array:
    """Standardised numbers in the user's units. They are good to so many digits of the spread, not of the value."""
    decimals = digits - 2 - int(np.floor(np.log10(encoder.spread)))
    return number_text((scores * encoder.spread + encoder.mean).round(decimals), 12)


def _terms(encoder: Encoder, cells: np.ndarray) -> pa.Array:
    """Each row's category, or its tags. A mean row has the commonest category, and the tags of over half."""
    flags = cells[:, : encoder.plain_width]
    has_flag = flags > 0.5
    if encoder.kind == "category":
        has_flag = (np.arange(flags.shape[1]) == flags.argmax(1)[:, None]) & (flags > 0)
    digits = cells[:, encoder.plain_width :].reshape(len(cells), encoder.code_slots, encoder.code_digits)
    codes = digits.round().astype(np.int64) @ CODE_BASE ** np.arange(encoder.code_digits)
    has_flag[:, -1] &= ~codes.any(1)  # a value with a code has the flag of all others too

    shared = len(encoder.values)
    terms = np.hstack([np.broadcast_to(np.arange(shared + 1), flags.shape), shared + codes])
    is_present = np.hstack([has_flag, codes > 0])
    used, positions = np.unique(terms[is_present], return_inverse=True)
    names = pa.array([_term_name(encoder, term) for term in used.tolist()], TEXT)
    offsets = np.append(0, is_present.sum(1).cumsum())
    text = pc.binary_join(pa.LargeListArray.from_arrays(offsets, names.take(positions)), pa.scalar(", ", TEXT))
    return _where(~is_present.any(1), _MISSING if encoder.kind == "category" else _NO_EVENTS, text)


def _term_name(encoder: Encoder, term: int) -> str:
    """Terms are numbered: those with a flag, then all unknown ones, then those with a code."""
    code = term - len(encoder.values)
    if code < 0:
        return encoder.values[term]
    return encoder.coded_values[code - 1] if code else _OTHER
