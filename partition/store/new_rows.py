"""Rows that the parts lack, as they are once read and encoded. Their keys still name nodes by the user's IDs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from graphshard.partition.store.encoders import Encoder
from graphshard.partition.store.manifest import ALWAYS, MAX_TICKS, NEVER, UNIT_DECIMALS, Clock, Features, Manifest
from graphshard.partition.store.scales import to_stored

_DAY = 86_400  # seconds


@dataclass(frozen=True)
class NewRows:
    """Some rows of one table.

    Attributes:
        index: Of the table in `Manifest.inputs`.
        origin: The start of a message about a row, such as "orders.csv, line".
        columns: `line`, each row's number there; `own` and `known`, its two times; and those of the following that the
            table has. IDs and keys are text. `id`; `src` and `dst`; `graph`; `key N` for the Nth foreign key, with
            `doubtful N` for a cell such as NA, which is a key only if a node has it; `type`, the edge type; `weight`;
            `features`, as parts store them; `dates`, the seconds of each of `dated_encoders`.
    """

    index: int
    origin: str
    columns: pa.Table

    def __len__(self) -> int:
        return self.columns.num_rows

    def has(self, name: str) -> bool:
        return name in self.columns.schema.names

    def text(self, name: str) -> pa.Array:
        return self.columns[name].combine_chunks()

    def numbers(self, name: str) -> np.ndarray:
        """A column of numbers, or a matrix for a column of vectors."""
        column = self.text(name)
        if pa.types.is_fixed_size_list(column.type):
            return np.asarray(column.flatten()).reshape(len(column), column.type.list_size)
        return np.asarray(column)

    def place(self, row: int) -> str:
        return f"{self.origin} {self.columns['line'][int(row)]}"

    def select(self, is_kept: np.ndarray) -> "NewRows":
        return self if is_kept.all() else replace(self, columns=self.columns.filter(is_kept))


def pack_rows(tables: Sequence[NewRows]) -> bytes:
    """The tables as Arrow streams, one after the other."""
    sink = pa.BufferOutputStream()
    for rows in tables:
        columns = rows.columns.replace_schema_metadata({"index": str(rows.index), "origin": rows.origin})
        with pa.ipc.new_stream(sink, columns.schema) as writer:
            writer.write_table(columns)
    return bytes(sink.getvalue())


def unpack_rows(content: bytes) -> list[NewRows]:
    """The inverse of `pack_rows`."""
    source = pa.BufferReader(content)
    tables = []
    while source.tell() < len(content):
        columns = pa.ipc.open_stream(source).read_all()
        about = columns.schema.metadata
        tables.append(NewRows(int(about[b"index"]), about[b"origin"].decode(), columns))
    return tables


def latest_time(tables: Sequence[NewRows]) -> int:
    """The last time after which one of the rows is known, or `ALWAYS`."""
    known = np.concatenate([[ALWAYS], *(rows.numbers("known") for rows in tables)])
    return int(known[known < NEVER].max())


def features_of(manifest: Manifest, index: int) -> Features | None:
    """Those of the table `manifest.inputs[index]`."""
    types = len(manifest.node_types)
    return manifest.node_types[index].features if index < types else manifest.edge_sets[index - types].features


def encoder_spans(features: Features) -> list[tuple[Encoder, slice]]:
    """Each encoder, with its positions in a row."""
    start = features.width - sum(encoder.width for encoder in features.encoders)
    spans = []
    for encoder in features.encoders:
        spans.append((encoder, slice(start, start + encoder.width)))
        start += encoder.width
    return spans


def dated_encoders(features: Features) -> list[tuple[Encoder, slice]]:
    """Those of `encoder_spans` that take a date after its row's own time as missing."""
    return [(encoder, span) for encoder, span in encoder_spans(features) if encoder.hides_later_dates]


def blank_row(features: Features) -> np.ndarray:
    """The stored features of a row whose cells are all empty. Columns that are not encoded are 0."""
    row = np.zeros((1, features.width), np.float32)
    for encoder, span in encoder_spans(features):
        row[0, span.stop - 1] = encoder.flags_missing
    return to_stored(features, row)[0]


def latest_known_dates(seconds: np.ndarray) -> np.ndarray:
    """The latest date that a row of each of these times can know of. Both are in seconds since 1970."""
    # A row of a whole day knows all of it. Any other knows the rest of its second, since times may be rounded.
    return np.nextafter(np.floor(seconds) + np.where(seconds % _DAY == 0, _DAY, 1), -np.inf)


def features_at(rows: NewRows, features: Features, own_times: np.ndarray, clock: Clock | None) -> np.ndarray:
    """The rows' stored features, given their own times. Those may come through keys, and so after encoding."""
    values = rows.numbers("features")
    if clock is None or not features.encoders:
        return values
    blank_until = features.encoders[0].blank_until
    if blank_until is None and not rows.has("dates"):
        return values
    values = values.copy()
    is_known = (own_times > -MAX_TICKS) & (own_times < MAX_TICKS)
    seconds = np.where(is_known, own_times / 10**clock.decimals / 10 ** UNIT_DECIMALS[clock.unit or "s"], np.nan)
    if rows.has("dates") and clock.unit:
        blank = blank_row(features)
        is_later = rows.numbers("dates") > latest_known_dates(seconds)[:, None]
        for column, (_, span) in enumerate(dated_encoders(features)):
            values[is_later[:, column], span] = blank[span]
    if blank_until is not None:
        encoded = slice(encoder_spans(features)[0][1].start, None)
        values[seconds <= blank_until, encoded] = to_stored(features, np.zeros((1, features.width)))[0, encoded]
    return values
