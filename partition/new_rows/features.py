"""The features of new rows, from the stored encoders."""

import numpy as np
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.encode.features import feature_writer
from graphshard.partition.encode.rows import Piece, RowFacts
from graphshard.partition.encode.scalar_fit import ScalarCheck
from graphshard.partition.encode.scalars import read_cells
from graphshard.partition.encode.sentences import with_text_model
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.store.manifest import Features, InputTable
from graphshard.partition.store.new_rows import dated_encoders, encoder_spans
from graphshard.partition.store.scales import to_stored
from graphshard.partition.tables.numbers import numbers
from graphshard.partition.tables.table import Chunk
from graphshard.partition.values.cells import is_numeric

MATRIX_COLUMN = "features"  # of new rows, if the stored rows' features came from a .npy or .npz file


def feature_inputs(features: Features | None, roles: InputTable) -> list[str]:
    """The columns that a table's features are made from."""
    if features is None:
        return []
    return [name for name, _ in _plain_columns(features, roles)] + [encoder.column for encoder in features.encoders]


def read_features(chunk: Chunk, features: Features, roles: InputTable) -> dict[str, pa.Array]:
    """The columns `features` and `dates` of `NewRows`. `features_at` later applies what depends on the rows' times."""
    rows = np.zeros((len(chunk), features.width), np.float32)
    start = 0
    for name, width in _plain_columns(features, roles):
        rows[:, start : start + width] = _plain_values(chunk, name, width)
        start += width
    piece = Piece.of(chunk, 0, RowFacts())
    for encoder, span in encoder_spans(features):
        _check(piece, encoder)
        feature_writer(piece, encoder)(0, rows[:, span])

    with np.errstate(over="ignore"):
        stored = to_stored(features, rows)
    for row in np.flatnonzero(~np.isfinite(stored).all(axis=1))[:1]:
        raise InputError(f"{chunk.place(row)}: a number is too large for {features.dtype} features. Correct it.")
    columns = {"features": _vectors(stored)}
    dates = [read_cells(chunk, encoder).values for encoder, _ in dated_encoders(features)]
    if dates:
        columns["dates"] = _vectors(np.column_stack(dates))
    return columns


def _plain_columns(features: Features, roles: InputTable) -> list[tuple[str, int]]:
    """The name and width of each column that is a feature as it is."""
    if roles.features:
        return features.columns[: len(roles.features)]
    width = features.width - sum(encoder.width for encoder in features.encoders)
    return [(MATRIX_COLUMN, width)] if width else []


def _plain_values(chunk: Chunk, name: str, width: int) -> np.ndarray:
    values = numbers(chunk, name)
    if values.shape[1] != width:
        raise InputError(
            f"{chunk.place(0)}: column {name!r} has {values.shape[1]} value(s), and the stored rows have {width}. "
            "Give as many."
        )
    return values


def _check(piece: Piece, encoder: Encoder) -> None:
    """Refuse what `partition --like` would: cells that the encoder cannot read, or a text model that has changed."""
    name = encoder.column
    if encoder.text_model:
        with_text_model(encoder, None, is_earlier=True)
    if encoder.kind not in ("number", "boolean", "date"):
        return
    if encoder.kind == "number" and is_numeric(piece.chunk.columns[name]):
        return
    check = ScalarCheck(encoder, is_named=False)
    check.add(piece)
    if check.unreadable.count and not encoder.flags_odd:
        piece.chunk.table.remark(check.remarks(piece.chunk.table.name)[0], topic=f"unreadable {name}")


def _vectors(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
