"""Turns a column into features with a fitted encoder."""

from collections.abc import Callable

import numpy as np

from graphshard.partition.encode.rows import Piece
from graphshard.partition.encode.scalars import scalar_features
from graphshard.partition.encode.sentences import text_model
from graphshard.partition.encode.terms import term_slots
from graphshard.partition.encode.words import hashed_words
from graphshard.partition.store.encoders import CODE_BASE, Encoder
from graphshard.partition.values.cells import as_text

# Writes the features of the rows from a first one into an array of zeros, of shape (rows, the encoder's width).
FeatureWriter = Callable[[int, np.ndarray], None]


def feature_writer(piece: Piece, encoder: Encoder) -> FeatureWriter:
    """Read the piece's column once. Its features can be far larger than its cells, so they are written in slices."""
    if encoder.kind == "text":
        return _text_writer(piece, encoder)
    if encoder.kind in ("category", "tags"):
        return _term_writer(piece, encoder)
    features = scalar_features(piece, encoder)

    def write(first: int, out: np.ndarray) -> None:
        out[:] = features[first : first + len(out)]

    return write


def _text_writer(piece: Piece, encoder: Encoder) -> FeatureWriter:
    cells = as_text(piece.chunk, encoder.column, piece.chunk.columns[encoder.column])

    def write(first: int, out: np.ndarray) -> None:
        some = cells[first : first + len(out)]
        if encoder.text_model:
            out[:] = text_model(encoder.text_model).vectors(some)
        else:
            out[:] = hashed_words(some, encoder.buckets)

    return write


def _term_writer(piece: Piece, encoder: Encoder) -> FeatureWriter:
    rows, slots = term_slots(piece.chunk, encoder)
    shared = len(encoder.values)

    def write(first: int, out: np.ndarray) -> None:
        span = slice(*np.searchsorted(rows, [first, first + len(out)]))
        out[rows[span] - first, np.minimum(slots[span], shared)] = 1
        if encoder.coded_values:
            _write_codes(rows[span] - first, slots[span] - shared + 1, encoder, out[:, encoder.plain_width :])

    return write


def _write_codes(rows: np.ndarray, codes: np.ndarray, encoder: Encoder, out: np.ndarray) -> None:
    """Write the digits of each row's distinct codes, the least first. Numbers that are no codes are passed over."""
    limit = len(encoder.coded_values) + 1
    is_code = (codes > 0) & (codes < limit)
    rows, codes = np.divmod(np.unique(rows[is_code].astype(np.int64) * limit + codes[is_code]), limit)
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    fits = slots < encoder.code_slots
    for place in range(encoder.code_digits):
        out[rows[fits], slots[fits] * encoder.code_digits + place] = codes[fits] // CODE_BASE**place % CODE_BASE
