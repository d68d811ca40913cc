"""Small questions about Arrow columns."""

import pyarrow as pa
import pyarrow.compute as pc


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_large_string(column.type))


def first_true(mask: pa.Array) -> int | None:
    index = pc.index(mask, True).as_py()
    return None if index < 0 else int(index)


def exact_integers(column: pa.Array) -> pa.Array | None:
    """The column as int64, if that gives back the very same values: `7` does and `007` does not."""
    try:
        integers = column.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    if is_text(column) and pc.any(pc.not_equal(integers.cast(pa.large_string()), column)).as_py():
        return None
    return integers
