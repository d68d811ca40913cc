"""Reads a CSV or TSV file with every cell as text, so that `007` and `NA` stay what they are."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from graphshard.errors import InputError

MAX_LINE_BYTES = 4 << 20
_GZIP_MAGIC = b"\x1f\x8b"


class DelimitedFile:
    def __init__(self, path: Path, keys: list[str], header: list[str] | None) -> None:
        self.path = path
        with self._stream() as stream:
            sample = stream.read(MAX_LINE_BYTES).decode("utf-8-sig", errors="replace")
        line = io.StringIO(sample, newline=None).readline()
        self._separator = max(",\t;", key=line.count)
        self._header_lines = 0 if header else 1
        try:
            self.names = header or next(csv.reader([line], delimiter=self._separator), [])
        except csv.Error:
            raise InputError(f"{path} does not start with a header line. Is it a CSV file?") from None

    def _stream(self) -> pa.NativeFile:
        with open(self.path, "rb") as file:
            is_gzip = file.read(2) == _GZIP_MAGIC
        return pa.input_stream(self.path, compression="gzip" if is_gzip else None)

    def read(self, names: list[str]) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
        bad_rows: list[arrow_csv.InvalidRow] = []

        def refuse(row: arrow_csv.InvalidRow) -> str:
            bad_rows.append(row)
            return "error"

        # The header is read as a row, because Arrow refuses a file that has nothing after it.
        options = {
            "read_options": arrow_csv.ReadOptions(
                column_names=self.names, block_size=MAX_LINE_BYTES, use_threads=False
            ),
            "parse_options": arrow_csv.ParseOptions(
                delimiter=self._separator, newlines_in_values=True, invalid_row_handler=refuse
            ),
            "convert_options": arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), include_columns=names
            ),
        }
        done = 0
        try:
            with self._stream() as stream:
                for batch in arrow_csv.open_csv(stream, **options):
                    rows = np.arange(done + 1, done + len(batch) + 1)
                    skip = max(0, self._header_lines - done)
                    done += len(batch)
                    if len(batch) > skip:
                        yield rows[skip:], [batch[name][skip:] for name in names]
        except pa.ArrowInvalid:
            if not bad_rows:
                raise
            row = bad_rows[0]
            raise InputError(
                f"{self.path}, line {row.number} has {row.actual_columns} cells, not {row.expected_columns}: "
                f"{row.text[:80]!r}. Put quotes around a value that holds the separator."
            ) from None
