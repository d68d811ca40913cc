"""Collects the labels of each time, decides their kind, and writes them with their question."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphshard.common.files import atomic_writer, write_error
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Clock, LabelKind, Split
from graphshard.partition.store.question import QUESTION_KEY, Question
from graphshard.partition.tables.columnar import plain
from graphshard.partition.tables.numbers import as_floats, is_list
from graphshard.partition.values.cells import TEXT, is_numeric

_GROUP_ROWS = 1 << 19


def as_labels(values: pa.Array) -> pa.Array:
    """What DuckDB gives, as integers, floats, text or lists of text. NaN, infinity and empty text become null."""
    values = plain(values)
    if pa.types.is_boolean(values.type):
        return values.cast(pa.int8())
    if pa.types.is_signed_integer(values.type):
        return values.cast(pa.int64())
    if is_numeric(values):
        numbers = as_floats(values)
        return pa.array(numbers, mask=~np.isfinite(numbers))
    if values.type == TEXT:
        return pc.if_else(pc.equal(values, ""), None, values)
    if is_list(values) and values.type.value_type in (pa.string(), TEXT):
        return values.cast(pa.large_list(TEXT))
    raise InputError(
        f"--label gives {values.type}, and a label is true or false, a number, text, or a list of text. Convert it: "
        "`epoch(x)` gives the seconds of a date or an interval, and `x::text` makes a class of anything."
    )


@dataclass
class SplitTally:
    """What one split has. `total` is the sum of its labels, if they are numbers."""

    rows: int = 0
    total: float = 0
    times: list[int] = field(default_factory=list)  # those that have any label


class LabelWriter:
    """Keeps the labels in a scratch file, since their kind is known only once all are. Use it as a context.

    Attributes:
        tallies: For each split.
        left_out: How many labels were null.
    """

    def __init__(self, ids: pa.Array, label_type: pa.DataType, clock: Clock, times: list[int], scratch: Path) -> None:
        """`ids` are those of all nodes of the target, and `times` all that labels may have."""
        self.tallies = {split: SplitTally() for split in (Split.TRAIN, Split.VAL, Split.TEST)}
        self.left_out = 0
        self._ids = ids
        self._times = _as_column(times, clock)
        self._position_of = {time: position for position, time in enumerate(times)}
        self._path = scratch / "labels.arrow"
        self._schema = pa.schema({"node": pa.int32(), "time": pa.int32(), "label": label_type, "split": pa.uint8()})
        self._file = pa.ipc.new_stream(str(self._path), self._schema)
        self._are_zeros_and_ones = True

    def __enter__(self) -> "LabelWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    @property
    def has_numbers(self) -> bool:
        return is_numeric(pa.nulls(0, self._schema.field("label").type))

    @property
    def kind(self) -> LabelKind:
        if self.has_numbers:
            return "class" if self._are_zeros_and_ones else "regression"
        return "class" if self._schema.field("label").type == TEXT else "multilabel"

    def add(self, time: int, split: Split, nodes: np.ndarray, labels: pa.Array) -> None:
        """Take the labels of one time. The null ones are left out."""
        self.left_out += labels.null_count
        nodes = nodes[np.asarray(labels.is_valid())]
        labels = labels.drop_null()
        if not len(labels):
            return
        tally = self.tallies[split]
        tally.rows += len(labels)
        tally.times.append(time)
        if self.has_numbers:
            numbers = as_floats(labels)
            tally.total += float(numbers.sum())
            self._are_zeros_and_ones &= bool(((numbers == 0) | (numbers == 1)).all())
        positions = np.full(len(nodes), self._position_of[time], np.int32)
        columns = [nodes.astype(np.int32), positions, labels, np.full(len(nodes), split, np.uint8)]
        self._file.write_table(pa.table(columns, schema=self._schema), _GROUP_ROWS)

    def write(self, out: Path, question: Question) -> None:
        """Write the Parquet file `out`, once the context has ended."""
        schema = self._named(self._schema.empty_table()).schema.with_metadata(
            {QUESTION_KEY: question.model_dump_json()}
        )
        try:
            with atomic_writer(out) as file, pq.ParquetWriter(file, schema) as writer:
                for group in self._row_groups():
                    writer.write_table(self._named(group))
        except OSError as error:
            raise write_error(error, out) from None

    def _row_groups(self) -> Iterator[pa.Table]:
        waiting = []
        rows = 0
        with pa.OSFile(str(self._path)) as file:
            for batch in pa.ipc.open_stream(file):
                waiting.append(batch)
                rows += len(batch)
                if rows >= _GROUP_ROWS:
                    yield pa.Table.from_batches(waiting)
                    waiting = []
                    rows = 0
        if waiting:
            yield pa.Table.from_batches(waiting)

    def _named(self, rows: pa.Table) -> pa.Table:
        """Rows of the scratch file as the user gets them."""
        split_names = pa.array([split.name.lower() for split in Split])
        columns = {"id": self._ids.take(rows["node"]), "time": self._times.take(rows["time"])}
        return pa.table({**columns, "label": rows["label"], "split": split_names.take(rows["split"])})


def _as_column(ticks: list[int], clock: Clock) -> pa.Array:
    """Times as the graph has them: as dates in UTC, or as numbers."""
    texts = pa.array([clock.format(time) for time in ticks], pa.string())
    if clock.kind == "date":
        return texts.cast(pa.timestamp("us" if clock.decimals <= 6 else "ns"))
    are_whole = all(time % 10**clock.decimals == 0 for time in ticks)
    return texts.cast(pa.int64() if are_whole else pa.decimal128(38, clock.decimals))
