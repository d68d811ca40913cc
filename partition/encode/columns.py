"""Reads a column as one kind, and turns it into features with a fitted encoder."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.partition.encode.words import hashed_words
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.store.id_index import ZERO_FRACTION
from graphshard.partition.tables.table import Chunk
from graphshard.partition.values.cells import TEXT, Scalars, as_text, filled, is_list, read_booleans, read_numbers
from graphshard.partition.values.dates import DAY, read_dates

MAX_VALUE_LENGTH = 100  # keeps the manifest small
_YEAR = 365.2425 * DAY


@dataclass(frozen=True)
class Terms:
    """The categories or tags in a chunk: for each occurrence, its row and its index in `values`."""

    rows: np.ndarray
    codes: np.ndarray
    values: pa.Array


def read_scalars(chunk: Chunk, name: str, kind: str) -> Scalars:
    """A column of numbers, of booleans, or of dates as seconds since 1970."""
    if kind != "date":
        return read_numbers(chunk, name) if kind == "number" else read_booleans(chunk, name)
    dates = read_dates(chunk, name)
    return Scalars(np.where(dates.is_date, dates.seconds + dates.nanos / 1e9, np.nan), dates.is_stray)


def read_terms(chunk: Chunk, name: str, kind: str) -> Terms:
    """Values that differ only in case, Unicode form or a final `.0` are one."""
    column, rows = chunk.columns[name], np.arange(len(chunk))
    if kind == "tags":
        lists = column if is_list(column) else pc.split_pattern(as_text(chunk, name, column), "|")
        column, rows = lists.flatten(), np.repeat(rows, np.asarray(pc.list_value_length(lists).fill_null(0)))
    spelt = (column if column.type == TEXT else as_text(chunk, name, column)).fill_null("").dictionary_encode()
    values = pc.utf8_lower(pc.utf8_normalize(filled(spelt.dictionary), "NFD"))
    values = pc.utf8_slice_codeunits(pc.replace_substring_regex(values, ZERO_FRACTION, r"\1"), 0, MAX_VALUE_LENGTH)
    folded = values.dictionary_encode()
    codes = np.asarray(folded.indices.fill_null(-1))[np.asarray(spelt.indices)]
    return Terms(rows[codes >= 0], codes[codes >= 0], folded.dictionary)


def slots_of(terms: Terms, encoder: Encoder) -> np.ndarray:
    """Each occurrence's feature."""
    slots = pc.index_in(terms.values, value_set=pa.array(encoder.values, TEXT)).fill_null(len(encoder.values))
    return np.asarray(slots)[terms.codes]


def encode(chunk: Chunk, encoder: Encoder, out: np.ndarray) -> None:
    """Write the column's features into `out`, which holds zeros and has the shape (rows, the encoder's width)."""
    name = encoder.column
    if encoder.kind == "text":
        out[:] = hashed_words(as_text(chunk, name, chunk.columns[name]), encoder.buckets)
    elif encoder.kind in ("category", "tags"):
        terms = read_terms(chunk, name, encoder.kind)
        out[terms.rows, slots_of(terms, encoder)] = 1
    else:
        values = read_scalars(chunk, name, encoder.kind).values
        features = [(values - encoder.mean) / encoder.spread]
        for period in (_YEAR, 7 * DAY, DAY)[: 2 + encoder.has_time_of_day] if encoder.kind == "date" else ():
            angle = 2 * np.pi * (values / period - np.floor(values / period))
            features += [np.sin(angle), np.cos(angle)]
        is_missing = np.isnan(values)
        with np.errstate(over="ignore"):  # reported when the rows are stored
            for index, feature in enumerate(features):
                out[:, index] = np.where(is_missing, 0, feature)
        if encoder.flags_missing:
            out[:, -1] = is_missing
